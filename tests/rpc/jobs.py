"""Real workers for the tests. The test's own process is rank 0, and the others are forked."""

import contextlib
import multiprocessing
import os
import time
from pathlib import Path
from unittest import mock

import torch

import tests.pool  # noqa: F401  (has the fork server load torch once)
from oarlock import rpc
from tests.ports import free_port

CONTEXT = multiprocessing.get_context("forkserver")
TCP = {"OARLOCK_RPC_TRANSPORT": "zmq", "OARLOCK_SECRET": "only for this test"}
TRANSPORTS = {"direct": {}, "tcp": TCP}
_OUTSIDE = ("OARLOCK_SECRET", "OARLOCK_RPC_TRANSPORT", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def free_endpoint():
    return f"127.0.0.1:{free_port()}"


def environment(extra):
    return mock.patch.dict(os.environ, {k: v for k, v in os.environ.items() if k not in _OUTSIDE} | extra, clear=True)


def _main(pipe, extra, function, args):
    torch.set_num_threads(1)
    with environment(extra):
        try:
            pipe.send(function(*args))
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}")


class Process:
    """`function(*args)` in another process. Its outcome is the result, or the text of its exception."""

    def __init__(self, function, *args, extra=None):
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_main, args=(theirs, extra or {}, function, args))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def outcome(self):
        assert self._pipe.poll(120), "the process did not finish"
        return self._pipe.recv()

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()


def serve(name, rank, size, endpoint, options=None):
    rpc.init_rpc(name, rank, size, endpoint, rpc_backend_options=rpc.RpcBackendOptions(**options or {}))
    rpc.shutdown()
    return "done"


@contextlib.contextmanager
def job(size, extra=None, **options):
    """Workers w0 (this process), w1 and so on. Yields the others' processes."""
    endpoint = free_endpoint()
    with contextlib.ExitStack() as stack:
        others = [
            stack.enter_context(Process(serve, f"w{rank}", rank, size, endpoint, options, extra=extra))
            for rank in range(1, size)
        ]
        with environment(extra or {}):
            rpc.init_rpc("w0", 0, size, endpoint, rpc_backend_options=rpc.RpcBackendOptions(**options))
        try:
            yield others
        finally:
            if rpc.is_initialized():
                rpc.shutdown(graceful=False)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def echo(value):
    return value


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
