"""Train on Paddle's own parameter servers, and keep what they save: `python server_cases.py CASE FOLDER`, once a role.

New rows start at zero, and the trainer waits for each push, so that a run can be repeated exactly.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle.distributed import CountFilterEntry, ProbabilityEntry, ShowClickEntry, fleet

STEPS, BATCH = 6, 8
RULES = ("std_adagrad", "naive", "adam", "adagrad")  # not in the order of their names, which numbers the tables
static_nn = paddle.static.nn


def _rows(ids, name, width, **settings):
    attribute = paddle.ParamAttr(name, paddle.nn.initializer.Constant(0))
    return static_nn.sparse_embedding(ids, [1000, width], param_attr=attribute, **settings)


def _configured(rule, embedx_dim):
    settings = {"optimizer": rule, "embedx_dim": embedx_dim, "embedx_threshold": 2, "shard_num": 5}
    settings |= {"learning_rate": 0.1, "initial_range": 0, "weight_bounds": [-0.2, 0.2], "delete_threshold": 0.25}
    return {f"sparse_{name}": value for name, value in settings.items()}


def rules(user, items, show, label):
    """A table for each rule, under SparseAccessor. The clicks are computed after the lookups that count them."""
    entry, features = ShowClickEntry("shown", "click"), []
    for rule in RULES:
        features.append(_rows(user, rule, 4, padding_idx=0, entry=entry, slot=7))
        features.append(static_nn.sequence_pool(_rows(items, rule, 4, padding_idx=0, entry=entry, slot=7), "sum"))
    click = paddle.static.default_main_program().global_block().create_var(name="click", dtype="float32")
    paddle.assign(label.astype("float32"), click).stop_gradient = True
    return features, {"use_cvm": False} | {rule: _configured(rule, 3) for rule in RULES}


def counted(user, items, show, label):
    """CtrCommonAccessor, whose rows begin with their shows and clicks, and get new ones from the gradient of cvm."""
    counts = paddle.concat([show, label.astype("float32")], 1)
    counts.stop_gradient = True
    pooled = static_nn.sequence_pool(_rows(items, "pooled", 6, slot=2), "sum")
    each = static_nn.continuous_value_model(_rows(items, "each", 6, slot=3), counts, True)
    features = [
        static_nn.continuous_value_model(_rows(user, "users", 6, slot=1), counts, True),
        static_nn.continuous_value_model(pooled, counts, False),
        static_nn.sequence_pool(each, "average"),
    ]
    return features, {name: _configured("adagrad", 3) for name in ("each", "pooled", "users")}


def unconfigured(user, items, show, label):
    """What a job gets without settings: Adam, and SparseAccessor. Its entries have no effect on these servers."""
    pooled = static_nn.sequence_pool(_rows(items, "pooled", 3, entry=CountFilterEntry(1000)), "average")
    return [_rows(user, "users", 5, entry=ProbabilityEntry(0.01)), pooled], {}


SERVERS = {rules: 2, counted: 1, unconfigured: 1}


def _batch(random):
    ids = np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 2**40 + 1, 2**63 + 3, 2**64 - 2], np.uint64).view(np.int64)
    lengths = random.integers(1, 4, BATCH)
    return np.cumsum([0, *lengths]), {
        "user": random.choice(ids, (BATCH, 1)),
        "items": random.choice(ids, (lengths.sum(), 1)) + (random.random((lengths.sum(), 1)) < 0.3) * 100,
        "shown": random.integers(1, 3, (BATCH, 1)).astype("float32"),
        "label": random.integers(0, 2, (BATCH, 1)),
    }


def _write_programs(folder):
    folder.mkdir()
    (folder / "main.pdmodel").write_bytes(paddle.static.default_main_program().desc.serialize_to_string())
    (folder / "startup.pdmodel").write_bytes(paddle.static.default_startup_program().desc.serialize_to_string())


def _network(case):
    data = paddle.static.data
    user, items = data("user", [-1, 1], "int64"), data("items", [-1, 1], "int64", lod_level=1)
    show, label = data("shown", [-1, 1]), data("label", [-1, 1], "int64")
    features, settings = case(user, items, show, label)
    logit = static_nn.fc(static_nn.fc(paddle.concat(features, 1), 5, activation="tanh"), 1)
    return logit, paddle.nn.functional.binary_cross_entropy_with_logits(logit, label.astype("float32")), settings


def run_role(case, folder):
    paddle.enable_static()
    paddle.seed(1)
    fleet.init()
    if fleet.is_worker():
        programs = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(*programs), paddle.utils.unique_name.guard():
            paddle.optimizer.SGD(0.1).minimize(_network(case)[1])
            _write_programs(folder / "before_fleet")
    logit, loss, settings = _network(case)
    strategy = fleet.DistributedStrategy()
    strategy.a_sync, strategy.fleet_desc_configs = True, settings
    if not settings:  # the default is 1000, and a save starts gzip for each
        strategy.sparse_table_configs = {x: {f"table_parameters.{x}.shard_num": 3} for x in ("pooled", "users")}
    fleet.distributed_optimizer(paddle.optimizer.SGD(0.1), strategy).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return
    _write_programs(folder / "after_fleet")
    executor, main, scope = (
        paddle.static.Executor("cpu"),
        paddle.static.default_main_program(),
        paddle.static.global_scope(),
    )
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    runtime, random, arrays = fleet.fleet._runtime_handle, np.random.default_rng(0), {}
    dense = paddle.distributed.ps.the_one_ps.get_the_one_recv_context(runtime.context)

    def note_dense(label):
        for name in runtime._pull_all_dense([scope], runtime._send_ctx, dense):
            arrays[f"{label}:{name}"] = np.array(scope.find_var(name).get_tensor())

    for step in range(STEPS):
        note_dense(f"dense{step}")
        if mode := {2: 2, 3: 1, 4: 1}.get(step):
            fleet.save_persistables(executor, str(folder / f"mode{mode}_step{step}"), mode=mode)
        if step == STEPS - 1:
            feeds = ["user", "items", *(["shown", "label"] if case is counted else [])]
            fleet.save_inference_model(executor, str(folder / "saved"), feeds, [logit])
        offsets, feeds = _batch(random)
        arrays |= {f"in{step}:{name}": value for name, value in feeds.items()} | {f"lod{step}:items": offsets}
        feeds["items"] = paddle.base.create_lod_tensor(feeds["items"], [np.diff(offsets).tolist()], paddle.CPUPlace())
        arrays[f"out{step}:0"], arrays[f"logit{step}"] = executor.run(main, feeds, [loss, logit])
        runtime._worker.client_flush()
    note_dense("final")
    fleet.save_persistables(executor, str(folder / "final"), mode=3)
    fleet.shrink()
    fleet.save_persistables(executor, str(folder / "shrunk"))
    np.savez(folder / "arrays.npz", **arrays)
    fleet.stop_worker()


def record_servers(case, folder, random):
    """Run the roles in a network of their own, where any port is free. They all end with the trainer."""
    ports = range(23160, 23160 + SERVERS[case])
    common = {"PADDLE_PSERVERS_IP_PORT_LIST": ",".join(f"127.0.0.1:{port}" for port in ports), "POD_IP": "127.0.0.1"}
    common |= {"PADDLE_TRAINERS_NUM": "1", "PADDLE_TRAINER_ID": "0", "PADDLE_TRAINER_ENDPOINTS": "127.0.0.1:23159"}
    role = shlex.join([sys.executable, os.path.abspath(__file__), case.__name__, str(folder.resolve())])
    lines = ["set -e", "ip link set lo up", "hostname localhost"]
    lines += [f"TRAINING_ROLE=PSERVER PADDLE_PORT={port} {role} &" for port in ports]
    isolated = ["unshare", "--net", "--uts", "--pid", "--kill-child", *["--map-root-user"] * bool(os.geteuid())]
    command = [*isolated, "bash", "-c", "\n".join([*lines, f"TRAINING_ROLE=TRAINER PADDLE_PORT=23159 {role}"])]
    with (folder / "log.txt").open("w") as log:
        subprocess.run(command, env=os.environ | common, cwd=folder, stdout=log, stderr=log, timeout=300, check=True)
    return dict(np.load(folder / "arrays.npz"))


if __name__ == "__main__":
    run_role(globals()[sys.argv[1]], Path(sys.argv[2]))
