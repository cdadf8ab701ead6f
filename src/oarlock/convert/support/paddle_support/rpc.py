"""PyTorch's RPC on Paddle's.

In Paddle, an exception or a timeout in a call ends both processes, and a call holds one of the server's few threads.
So Paddle only delivers: one short call takes a request there, and another brings the reply back.
"""

from __future__ import annotations

import itertools
import os
import pickle
import socket
import threading
import time
import traceback
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle.distributed import rpc

from . import launch
from .futures import Future

_POLL_SECONDS = 0.05


class WorkerInfo(NamedTuple):
    name: str
    id: int

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


class TensorPipeRpcBackendOptions(types.SimpleNamespace):
    """It holds any argument. These two have an effect."""

    init_method, rpc_timeout = "env://", 60.0


class BackendType:
    TENSORPIPE = "TENSORPIPE"


class _Agent:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.workers: list[WorkerInfo] = []
        self.me = WorkerInfo("", -1)
        self.ready, self.closing, self.finished = threading.Event(), threading.Event(), threading.Event()
        self.numbers = itertools.count()
        self.waiting: dict[int, tuple[Future, str, float]] = {}
        self.serving: set[tuple[str, int]] = set()
        self.served = 0
        self.watcher = threading.Thread(target=_watch, args=(self,), daemon=True)


# Kept on Paddle, since a project may hold several copies of this package.
_agents: list[_Agent] = vars(rpc).setdefault("_torch_agents", [])


def _agent() -> _Agent:
    if not _agents:
        raise RuntimeError("RPC has not been initialized: call init_rpc first")
    _agents[0].ready.wait()
    return _agents[0]


def is_available() -> bool:
    return hasattr(paddle.base.core, "init_and_set_agent_instance")


def init_rpc(name: str, rank: int | None = None, world_size: int | None = None) -> None:
    init_rpc_with_options(name, None, rank, world_size)


def init_rpc_with_options(
    name: str,
    backend: Any = None,
    rank: int | None = -1,
    world_size: int | None = None,
    rpc_backend_options: Any = None,
) -> None:
    """With PyTorch's arguments, for programs whose options say where to meet or how long to wait."""
    if not is_available():
        raise RuntimeError(f"this build of Paddle {paddle.__version__} has no RPC; paddlepaddle 2.6.2 has")
    if _agents:
        raise RuntimeError("RPC is already initialized")
    rank, world_size = launch.setting("RANK", rank), launch.setting("WORLD_SIZE", world_size)
    options = rpc_backend_options or TensorPipeRpcBackendOptions(rpc_timeout=0)
    paddles = None if options.init_method.startswith("tcp://") else os.environ.get("PADDLE_MASTER_ENDPOINT")
    # MASTER_PORT itself is left for a process group.
    master = paddles or launch.master(options.init_method, shift=1)
    if master.startswith("127.") and "PADDLE_WORKER_ENDPOINT" not in os.environ:
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ["PADDLE_WORKER_ENDPOINT"] = f"127.0.0.1:{free.getsockname()[1]}"
    _agents.append(agent := _Agent(options.rpc_timeout))
    rpc.init_rpc(name, rank, world_size, master)
    agent.workers = [WorkerInfo(w.name, w.rank) for w in sorted(rpc.get_all_worker_infos(), key=lambda w: w.rank)]
    agent.me = agent.workers[rank]
    agent.ready.set()
    agent.watcher.start()


def get_worker_info(name: str | int | WorkerInfo | None = None) -> WorkerInfo:
    agent = _agent()
    for worker in agent.workers:
        if (agent.me if name is None else name) in (worker, worker.name, worker.id):
            return worker
    raise RuntimeError(f"Unknown worker {name!r}")


def async_execution(fn: Callable[..., Future]) -> Callable[..., Future]:
    """The reply is the result of the future that `fn` returns."""
    fn._replies_later = True  # type: ignore[attr-defined]
    return fn


def rpc_async(to: Any, fn: Callable[..., Any], args: Any = None, kwargs: Any = None, timeout: float = -1.0) -> Future:
    agent, worker = _agent(), get_worker_info(to)
    request, number, future = pickle.dumps((fn, args or (), kwargs or {})), next(agent.numbers), Future[Any]()
    timeout = agent.timeout if timeout < 0 else timeout
    agent.waiting[number] = future, worker.name, time.monotonic() + (timeout if timeout > 0 else float("inf"))
    rpc.rpc_sync(worker.name, _accept, (agent.me.name, number, request))
    return future


def rpc_sync(to: Any, fn: Callable[..., Any], args: Any = None, kwargs: Any = None, timeout: float = -1.0) -> Any:
    return rpc_async(to, fn, args, kwargs, timeout).wait()


def rpc_async_adapter(to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = -1.0) -> Future:
    """With PyTorch's names, for callers that the converter could not see."""
    return rpc_async(to, func, args, kwargs, timeout)


def rpc_sync_adapter(to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = -1.0) -> Any:
    return rpc_sync(to, func, args, kwargs, timeout)


def get_worker_info_adapter(worker_name: Any = None) -> WorkerInfo:
    return get_worker_info(worker_name)


def _accept(caller: str, number: int, request: bytes) -> None:
    _agents[0].serving.add((caller, number))
    _agents[0].served += 1
    threading.Thread(target=_serve, args=(caller, number, request), daemon=True).start()


def _serve(caller: str, number: int, request: bytes) -> None:
    agent = _agent()
    try:
        fn, args, kwargs = pickle.loads(request)
        value = fn(*args, **kwargs)
        reply = pickle.dumps((None, value.wait() if getattr(fn, "_replies_later", False) else value))
    except BaseException as error:
        # PyTorch keeps these two types alone.
        kind = next((kind for kind in (ValueError, TypeError) if isinstance(error, kind)), RuntimeError)
        reply = pickle.dumps((kind, f"On {agent.me}:\n{error!r}\n{traceback.format_exc()}"))
    rpc.rpc_sync(caller, _answered, (number, reply))
    agent.serving.discard((caller, number))


def _answered(number: int, reply: bytes) -> None:
    # Not on Paddle's thread, since callbacks may block.
    _agents[0].serving.add(("", number))
    threading.Thread(target=_settle, args=(_agents[0], number, reply), daemon=True).start()


def _settle(agent: _Agent, number: int, reply: bytes) -> None:
    if entry := agent.waiting.pop(number, None):
        try:
            failure, value = pickle.loads(reply)
            error = failure and failure(value)
        except Exception as unreadable:
            error = unreadable
        entry[0].set_exception(error) if error else entry[0].set_result(value)
    agent.serving.discard(("", number))


def _watch(agent: _Agent) -> None:
    """End calls that time out, and probe their workers: if one has died, Paddle ends this process."""
    for turn in itertools.count(1):
        if agent.finished.wait(_POLL_SECONDS):
            return
        waiting = agent.waiting.copy()
        for number, (_, name, deadline) in waiting.items():
            if time.monotonic() > deadline:
                _answered(number, pickle.dumps((RuntimeError, f"RPC to {name} ran for more than set timeout")))
        for name in {name for _, name, _ in waiting.values()} if turn % 20 == 0 else ():
            rpc.rpc_sync(name, int)


def _idle() -> int | None:
    """The number of calls served, if this worker wants to stop and has nothing to do."""
    agent = _agents[0]
    return agent.served if agent.closing.is_set() and not agent.waiting and not agent.serving else None


def _finished() -> bool:
    return _agents[0].finished.is_set()


def shutdown() -> None:
    """Serve until every worker has called this, and no call is left. A call may start another, hence two rounds."""
    agent = _agent()
    agent.closing.set()
    last = None
    while True:
        if agent.me.id:
            done = rpc.rpc_sync(agent.workers[0].name, _finished)
        else:
            counts = [rpc.rpc_sync(worker.name, _idle) for worker in agent.workers]
            done, last = None not in counts and counts == last, counts
        if done:
            break
        time.sleep(_POLL_SECONDS)
    agent.finished.set()
    agent.watcher.join()
    rpc.shutdown()
    _agents.clear()
