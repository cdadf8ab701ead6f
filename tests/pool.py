"""Real ranks that outlive a test, so that the suite pays for starting a job once."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import time
import traceback
from pathlib import Path

import cloudpickle

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ["torch", "torch._dynamo", "numba", "pytest"]
_CONTEXT.set_forkserver_preload(_PRELOADED)


def preload(*modules):
    """Import these once, for all ranks to come. Too late once a pool has started."""
    _CONTEXT.set_forkserver_preload([*_PRELOADED, *modules])


def freeze(pid):
    """SIGSTOP arrives later than `kill` returns, and other threads run on until then."""
    os.kill(pid, signal.SIGSTOP)
    while any(f.read_text().rpartition(") ")[2][0] != "T" for f in Path(f"/proc/{pid}/task").glob("*/stat")):
        time.sleep(0.001)


class RankError(Exception):
    """A rank raised, died or did not answer."""


def _serve(pipe, environment):
    os.environ.update(environment)
    import torch

    torch.set_num_threads(1)
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = cloudpickle.loads(message)
            torch.manual_seed(0)
            reply = cloudpickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = cloudpickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Pool:
    """A job of `size` ranks on loopback, with the environment that torchrun would give them."""

    def __init__(self, size, environment=None):
        import torch.distributed as dist

        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            self._store = dist.TCPStore(
                "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo",
            **(environment or {}),
        }
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = _CONTEXT.Process(target=_serve, args=(theirs, own))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, args=(), kwargs=None, timeout=300):
        """Call `function` on every rank and return the results by rank. After a RankError, close the pool."""
        message = cloudpickle.dumps((function, args, kwargs or {}))
        for pipe in self._pipes:
            pipe.send_bytes(message)
        deadline, results = time.monotonic() + timeout, {}
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                raise RankError(f"no answer in {timeout} s from ranks {[self._pipes.index(p) for p in waiting]}")
            rank = self._pipes.index(ready[0])
            try:
                succeeded, results[rank] = cloudpickle.loads(ready[0].recv_bytes())
            except (EOFError, ConnectionError):
                raise RankError(f"rank {rank} died") from None
            if not succeeded:
                raise RankError(f"rank {rank} raised:\n{results[rank]}")
        return [results[rank] for rank in range(len(self._pipes))]

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
