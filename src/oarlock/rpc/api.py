"""Start and end RPC, make calls, and look workers up."""

import atexit
import enum
import math
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from oarlock.errors import UnsupportedError
from oarlock.rpc import state
from oarlock.rpc.errors import RpcError, RpcTypeError, RpcValueError
from oarlock.rpc.options import RpcBackendOptions, WorkerInfo
from oarlock.rpc.runtime.agent import Agent, Destination
from oarlock.rpc.transport.connections import Mesh
from oarlock.rpc.transport.pool import Pool
from oarlock.rpc.transport.rendezvous import Job

_starting = threading.Lock()


class BackendType(enum.Enum):
    """For programs written for PyTorch that name its backend. There is nothing to choose."""

    TENSORPIPE = "tensorpipe"


def init_rpc(
    name: str,
    rank: int | None = None,
    world_size: int | None = None,
    master_endpoint: str | None = None,
    *,
    rpc_backend_options: RpcBackendOptions | None = None,
    backend: BackendType | None = None,
) -> None:
    """Make this process the worker `name`, and wait until every worker of the job has joined.

    `rank`, `world_size` and `master_endpoint` ("HOST:PORT") default to the launcher's RANK, WORLD_SIZE, MASTER_ADDR
    and MASTER_PORT. With none of them, the job is this worker alone.
    """
    if sys.platform != "linux":
        raise UnsupportedError(f"oarlock.rpc needs Linux; this is {sys.platform}.")
    if not isinstance(name, str) or not name:
        raise RpcValueError(f"init_rpc: name must be a string that is not empty; got {name!r}.")
    options = rpc_backend_options or RpcBackendOptions()
    if not isinstance(options, RpcBackendOptions):
        raise RpcTypeError(f"init_rpc: rpc_backend_options must be an oarlock.rpc.RpcBackendOptions; got {options!r}.")
    options.check()
    rank, world_size = _place(rank, world_size)
    if master_endpoint is None and options.init_method != "env://":
        master_endpoint = options.init_method
    with _starting:
        if state.running is not None:
            raise RpcError(
                f"init_rpc: this process is already worker {state.running.me.name!r}. Call shutdown() first."
            )
        pool = Pool(int(options.num_worker_threads))
        try:
            mesh = Mesh(name, Job(rank, world_size, master_endpoint, options.init_timeout), pool, options)
        except BaseException:
            pool.close()
            raise
        state.running = Agent(mesh, rank, pool, options)
        state.running.start()


def _place(rank: Any, world_size: Any) -> tuple[int, int]:
    if world_size is None:
        world_size = _from_environment("WORLD_SIZE", 1)
    if rank is None or rank == -1:
        rank = 0 if world_size == 1 else _from_environment("RANK", None)
    if not (hasattr(rank, "__index__") and hasattr(world_size, "__index__") and 0 <= rank < world_size):
        raise RpcValueError(
            f"init_rpc: rank must be an integer from 0 to world_size - 1; got rank={rank!r}, "
            f"world_size={world_size!r}. Pass both, or start the program with `oarlock run`."
        )
    return int(rank), int(world_size)


def _from_environment(name: str, default: int | None) -> int | str | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else text or default


def shutdown(graceful: bool = True, timeout: float | None = None) -> None:
    """End RPC in this process.

    If `graceful`, first wait until every living worker has called this and all calls everywhere have ended, those
    that they go on to make included. After `timeout` seconds, end it anyway and raise TimeoutError.
    """
    agent = state.agent()
    if graceful and state.thread.runner:
        raise RpcError("shutdown() inside a call or its callback would wait for itself. Call it from the main thread.")
    limit = agent.seconds(timeout) if timeout else math.inf
    # Everyone has read the store. Once they leave here, they must not find this one when they look for the next.
    agent.mesh.job.leave_store()
    try:
        if graceful:
            agent.rounds.wait_for_quiet(agent.is_idle, limit)
    finally:
        with _starting:
            is_first = state.running is agent
            state.running = None if is_first else state.running
        if is_first:
            agent.stop(patience=1.0)


def is_available() -> bool:
    """Whether RPC runs on this system."""
    return sys.platform == "linux"


def is_initialized() -> bool:
    """Whether this process is between `init_rpc` and `shutdown`."""
    return state.running is not None


def function_of(fn: Any, func: Any) -> Any:
    """The function, under Paddle's keyword or PyTorch's."""
    if fn is not None and func is not None:
        raise RpcTypeError("fn and func are two names for one argument. Pass one of them.")
    return func if fn is None else fn


def rpc_sync(
    to: Destination,
    fn: Callable[..., Any] | None = None,
    args: tuple | list | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float | None = None,
    *,
    func: Callable[..., Any] | None = None,
) -> Any:
    """Run `fn(*args, **kwargs)` on the worker `to`, and return its result or raise its exception."""
    agent = state.agent()
    return agent.wait(*agent.prepare(to, fn if func is None else function_of(fn, func), args, kwargs, timeout))


def rpc_async(
    to: Destination,
    fn: Callable[..., Any] | None = None,
    args: tuple | list | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float | None = None,
    *,
    func: Callable[..., Any] | None = None,
) -> torch.futures.Future:
    """Start `fn(*args, **kwargs)` on the worker `to`. The arguments have been copied by the time this returns."""
    agent = state.agent()
    return agent.begin(*agent.prepare(to, fn if func is None else function_of(fn, func), args, kwargs, timeout))


def get_worker_info(name: Destination | None = None, *, worker_name: str | None = None) -> WorkerInfo:
    """The worker called `name`, or this one. `worker_name` is PyTorch's keyword for it."""
    agent, name = state.agent(), worker_name if name is None else name
    return agent.me if name is None else agent.link_to(name).peer


def get_all_worker_infos() -> list[WorkerInfo]:
    """Every worker, by rank."""
    return list(state.agent().workers)


def get_current_worker_info() -> WorkerInfo:
    return state.agent().me


@atexit.register
def _at_exit() -> None:
    # A thread that is inside torch when the interpreter ends aborts the process.
    if state.running is not None:
        shutdown(graceful=False)


def _in_forked_child() -> None:
    # A child that kept the sockets open would hide its parent's death from the other workers.
    global _starting
    agent, state.running, _starting = state.running, None, threading.Lock()
    state.thread.runner = state.thread.context = None
    if agent is not None:
        agent.close_descriptors()
        _inherited.append(agent)


# Freeing the store in a child would wait for a thread that only the parent has.
_inherited: list[Agent] = []
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_in_forked_child)
