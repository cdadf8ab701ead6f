"""Save every case with real Paddle, beside the results that Paddle gives: `python record.py FOLDER [CASE...]`.

Cases already in the folder are kept. Runs in Paddle's environment, which has no oarlock.
"""

import functools
import inspect
import sys
import traceback
import zlib
from pathlib import Path

import numpy as np
import paddle
from model_cases import MODELS, OPTIMIZERS, loss_and_metrics, training_loss
from operator_cases import CASES, INPUTS
from server_cases import SERVERS, record_servers

OFFSETS = {2: [0, 1, 2], 5: [0, 2, 2, 5]}


def sample(random, spec, batch):
    shape, dtype, low, high = spec
    shape = [size if size >= 0 else batch + 2 * axis for axis, size in enumerate(shape)]
    return (random.integers if dtype == "int64" else random.uniform)(low, high, shape).astype(dtype)


def placeholders(names):
    extra = {"rows": {"lod_level": 1}}
    return [paddle.static.data(name, *INPUTS[name][:2], **extra.get(name, {})) for name in names]


def record_operators(function, folder, random):
    names = list(inspect.signature(function).parameters)
    main, startup, executor = paddle.static.Program(), paddle.static.Program(), paddle.static.Executor("cpu")
    with paddle.static.program_guard(main, startup):
        inputs = placeholders(names)
        outputs = paddle.utils.flatten(function(*inputs))
    executor.run(startup)
    for parameter in main.global_block().all_parameters():
        stored = paddle.static.global_scope().find_var(parameter.name).get_tensor()
        stored.set(np.array(stored) + random.uniform(0, 0.3, stored.shape()).astype("float32"), paddle.CPUPlace())
    paddle.static.save_inference_model(str(folder / "model"), inputs, outputs, executor, program=main)
    program, used, fetched = paddle.static.load_inference_model(str(folder / "model"), executor)
    arrays = {}
    for run, batch in enumerate(OFFSETS):
        feeds = {name: sample(random, INPUTS[name], batch) for name in used}
        arrays |= {f"in{run}:{name}": value for name, value in feeds.items()}
        if "rows" in feeds:
            arrays[f"lod{run}:rows"] = np.array(OFFSETS[batch])
            lengths = [np.diff(OFFSETS[batch]).tolist()]
            feeds["rows"] = paddle.base.create_lod_tensor(feeds["rows"], lengths, paddle.CPUPlace())
        results = executor.run(program, feeds, fetched, return_numpy=False)
        arrays |= {f"out{run}:{index}": np.array(value) for index, value in enumerate(results)}
    return arrays


def record_model(build, specs, folder, random):
    model = build()
    # Fresh statistics would let the signal of a deep network fade, and then any translation would pass.
    for layer in model.sublayers():
        if hasattr(layer, "_variance"):
            layer._momentum = 0.0
    with paddle.no_grad():
        model(*(paddle.to_tensor(sample(random, spec, 4)) for spec in specs))
        for layer in model.sublayers():
            if hasattr(layer, "_variance"):
                layer._variance.set_value(layer._variance + layer._variance.mean())
        model.eval()
        arrays = {}
        for run, batch in enumerate((1, 2)):
            feeds = [sample(random, spec, batch) for spec in specs]
            results = paddle.utils.flatten(model(*map(paddle.to_tensor, feeds)))
            arrays |= {f"in{run}:x{index}": value for index, value in enumerate(feeds)}
            arrays |= {f"out{run}:{index}": value.numpy() for index, value in enumerate(results)}
    named = [paddle.static.InputSpec(*spec[:2], f"x{index}") for index, spec in enumerate(specs)]
    paddle.jit.save(model, str(folder / "model"), named)
    return arrays


def record_training(make_optimizer, build, folder, random):
    names = ["mat", "ids", "label"]
    main, startup, executor = paddle.static.Program(), paddle.static.Program(), paddle.static.Executor("cpu")
    with paddle.static.program_guard(main, startup):
        outputs = build(*placeholders(names))
        make_optimizer().minimize(outputs[0])
    (folder / "main.pdmodel").write_bytes(main.desc.serialize_to_string())
    (folder / "startup.pdmodel").write_bytes(startup.desc.serialize_to_string())
    executor.run(startup)

    def state(label):
        stored = [variable.name for variable in main.list_vars() if variable.persistable]
        return {
            f"{label}:{name}": np.array(paddle.static.global_scope().find_var(name).get_tensor()) for name in stored
        }

    arrays = state("init") | {"fetch": [output.name for output in outputs]}
    for step in range(4):
        feeds = {name: sample(random, INPUTS[name], 5) for name in names}
        feeds["ids"] += 2 * step
        arrays |= {f"in{step}:{name}": value for name, value in feeds.items()}
        arrays |= {f"out{step}:{index}": value for index, value in enumerate(executor.run(main, feeds, outputs))}
    return arrays | state("final")


def main(root, *chosen):
    jobs = {f"op_{name}": functools.partial(record_operators, case) for name, case in CASES.items()}
    if paddle.__version__ < "3":
        for name, make in OPTIMIZERS.items():
            jobs[f"train_{name}"] = functools.partial(record_training, make, training_loss)
        for name in ("adagrad", "momentum"):
            build = functools.partial(training_loss, sparse=True)
            jobs[f"train_sparse_{name}"] = functools.partial(record_training, OPTIMIZERS[name], build)
        jobs["train_metrics"] = functools.partial(record_training, OPTIMIZERS["momentum"], loss_and_metrics)
        jobs |= {f"servers_{case.__name__}": functools.partial(record_servers, case) for case in SERVERS}
    jobs |= {f"model_{name}": functools.partial(record_model, *case) for name, case in MODELS.items()}
    failed = []
    for name, job in jobs.items():
        folder = Path(root) / name
        if (folder / "io.npz").exists() or (chosen and not name.startswith(chosen)):
            continue
        folder.mkdir(parents=True, exist_ok=True)
        (paddle.disable_static if name.startswith("model") else paddle.enable_static)()
        paddle.seed(1)
        try:
            with paddle.static.scope_guard(paddle.static.Scope()), paddle.utils.unique_name.guard():
                np.savez(folder / "io.npz", **job(folder, np.random.default_rng(zlib.crc32(name.encode()))))
        except Exception:
            print(f"FAILED {name}:\n{traceback.format_exc()}", file=sys.stderr)
            failed.append(name)
    sys.exit(f"Paddle could not record {failed}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
