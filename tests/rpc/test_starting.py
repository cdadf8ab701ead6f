"""Every way to start a job, and the errors of starting one wrongly."""

import contextlib
import functools
import io
import os
import re
import runpy
import socket
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import oarlock as ol
from oarlock import rpc
from oarlock.rpc.transport import connections
from tests.pool import Pool
from tests.rpc.jobs import Process, echo, environment, free_endpoint, job, serve

BIN = Path(sys.executable).parent


@pytest.fixture(autouse=True)
def no_launcher():
    with environment({}):
        yield


def test_calls_before_init_rpc():
    for call in (rpc.shutdown, rpc.get_worker_info, lambda: rpc.rpc_sync(0, echo), lambda: rpc.RRef(1)):
        with pytest.raises(rpc.RpcError, match=r"call oarlock.rpc.init_rpc\(name\) first"):
            call()


def test_a_world_of_one_calls_itself_with_copies():
    x = torch.zeros(2)
    with job(1):
        assert rpc.rpc_sync("w0", lambda t: t.add_(1), (x,)).tolist() == [1, 1]
        assert x.tolist() == [0, 0]
        with pytest.raises(rpc.RpcError, match="already worker 'w0'"):
            rpc.init_rpc("again")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("",), "name must be"),
        (("w", 2, 2), "rank must be"),
        (("w", None, 2), "rank=None"),
        (("w", 0, 2), "no address to meet at"),
        (("w", 0, 2, "127.0.0.1"), "must be HOST:PORT"),
        (("w", 0, 2, "127.0.0.1:99999"), "must be HOST:PORT"),
        (("w", 0, 2, "0.0.0.0:8003"), "will not listen beyond loopback without a secret"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        rpc.init_rpc(*arguments)
    assert not rpc.is_initialized()


def test_a_busy_port_and_missing_workers():
    brief = rpc.RpcBackendOptions(init_timeout=0.2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"127.0.0.1:{taken.getsockname()[1]}"
        with Process(serve, "w0", 0, 2, endpoint) as other:
            assert "rank 0 cannot listen on 127.0.0.1" in other.outcome()
    with pytest.raises(TimeoutError, match="nothing answered"):
        rpc.init_rpc("w1", 1, 2, endpoint, rpc_backend_options=brief)
    errors = []  # held, as an `except` block or a notebook holds them, while the worker tries again
    for _ in range(2):
        with pytest.raises(TimeoutError, match=r"ranks \[1, 2\] of 3 did not join") as caught:
            rpc.init_rpc("w0", 0, 3, endpoint, rpc_backend_options=brief)
        errors.append(caught.value)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("w0", 2, "ranks 0 and 1 are both named 'w0'"), ("w1", 3, "disagree on world_size: {'w0': 2, 'w1': 3}")],
)
def test_every_worker_hears_of_a_mismatch(name, size, message):
    endpoint = free_endpoint()
    with Process(serve, "w0", 0, 2, endpoint) as zero, Process(serve, name, 1, size, endpoint) as one:
        assert message in zero.outcome()
        assert message in one.outcome()


def serve_another_protocol(*arguments):
    connections.PeerInfo = functools.partial(connections.PeerInfo, protocol=0)
    return serve(*arguments)


def test_workers_of_different_versions_are_refused():
    endpoint = free_endpoint()
    with Process(serve, "w0", 0, 2, endpoint) as zero, Process(serve_another_protocol, "w1", 1, 2, endpoint) as one:
        assert "Install the same version of oarlock" in zero.outcome()
        assert "disagree on protocol" in one.outcome()


def beside_collectives(order):
    """Collectives before, during and after two jobs of RPC, all meeting at one port."""

    def sum_of_ranks():
        total = torch.tensor(ol.rank() + 1.0)
        ol.all_reduce(total)
        return total.item()

    sums = []
    if order == "torch first":
        dist.init_process_group("gloo")
    if order != "rpc first":
        sums.append(sum_of_ranks())
    for _ in range(2):
        rpc.init_rpc(f"w{rank_of_process()}")
        future = rpc.rpc_async(1 - rank_of_process(), rank_of_process)
        sums.append(sum_of_ranks())
        assert future.wait() == 1 - ol.rank()
        rpc.shutdown()
    return {*sums, sum_of_ranks()}


def rank_of_process():
    return int(os.environ["RANK"])


@pytest.mark.parametrize("order", ["rpc first", "collectives first", "torch first"])
def test_by_hand_beside_collectives(order):
    host, port = free_endpoint().split(":")
    shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with (
        Process(beside_collectives, order, extra=shared | {"RANK": "0"}) as zero,
        Process(beside_collectives, order, extra=shared | {"RANK": "1"}) as one,
    ):
        assert zero.outcome() == one.outcome() == {3.0}


def send_a_dist_tensor():
    x = ol.shard_tensor(torch.arange(4.0), ol.init_mesh(dp=-1), [ol.Shard(0)])
    rpc.init_rpc(f"w{ol.rank()}")
    for argument in (x, {"deep": [x]}):
        with pytest.raises(TypeError, match=r"DistTensor.*x\.full_tensor\(\)"):
            rpc.rpc_sync(1 - ol.rank(), echo, (argument,))
    got = rpc.rpc_sync(1 - ol.rank(), echo, (x.full_tensor(),))
    rpc.shutdown()
    return got.tolist()


def test_with_a_launchers_store_and_dist_tensors():
    with Pool(2) as pool:
        assert pool.run(beside_collectives, ("rpc first",)) == [{3.0}, {3.0}]
        assert pool.run(send_a_dist_tensor) == [[0, 1, 2, 3]] * 2


SCRIPT = """
import os, sys, threading
from oarlock import rpc

lock, count = threading.Lock(), 0

class Refused(Exception):
    pass

def bump():
    global count
    with lock:
        count += 1
    return count

def refuse():
    raise Refused()

rpc.init_rpc("w" + os.environ["RANK"])
if os.environ["RANK"] == "0":
    def only_here(n):
        return only_here(n - 1) if n else bump()

    class Local:
        def read(self):
            return count

    print(rpc.rpc_sync(1, bump), rpc.rpc_sync(1, lambda: bump()), rpc.rpc_sync(1, only_here, (2,)), count)
    returned = rpc.rpc_sync(1, lambda x: x, (Local(),))
    count = 9
    print(type(returned) is Local, returned.read())
    try:
        rpc.rpc_sync(1, refuse)
    except Refused:
        print("caught", bool(os.environ["OARLOCK_SECRET"]), sorted({"numba", "cryptography"} & set(sys.modules)))
rpc.shutdown()
"""


def test_a_script_under_oarlock_run_uses_the_callees_globals(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [BIN / "oarlock", "run", "-n", "2", tmp_path / "script.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "1 2 3 0\nTrue 9\ncaught True []\n"), done.stderr


def run_renamed(path):
    """With no file to its name, the script is taken to differ between workers, and its functions go by value."""
    source = re.sub(r"torch\.distributed\.(autograd|optim)", r"oarlock.rpc.\1", path.read_text())
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(source.replace("torch.distributed", "oarlock"), vars(main))
    return output.getvalue()


def test_pytorch_programs_run_once_renamed(shared):
    with Pool(2) as pool:
        for name in ("rpc_hello", "rref_param_server", "dist_autograd"):
            path = shared / "convert" / f"{name}.py"
            assert "".join(pool.run(run_renamed, (path,))) == path.with_suffix(".expected").read_text()


def run_example():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "parameter_server.py"), run_name="__main__")
    return output.getvalue()


def test_the_example_finds_the_line():
    with Pool(3) as pool:
        assert pool.run(run_example) == ["weight: 2.000 -3.000 0.500\n", "", ""]
