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

from oarlock._util import launch
from oarlock.errors import UnsupportedError
from oarlock.rpc import state
from oarlock.rpc.errors import RpcError, RpcTypeError, RpcValueError
from oarlock.rpc.options import RpcBackendOptions, WorkerInfo
from oarlock.rpc.runtime.agent import Agent, Destination
from oarlock.rpc.transport.connections import Connections
from oarlock.rpc.transport.pool import Pool
from oarlock.rpc.transport.rendezvous import Rendezvous

_starting = threading.Lock()
before_shutdown: list[Callable[[], None]] = []
"""Called at the start of a graceful `shutdown`, while calls can still be made."""


class BackendType(enum.Enum):
    """PyTorch's names of backends, which a worker may pass to `init_rpc`. There is nothing to choose."""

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
    """Make this process a worker, and wait until every worker of the job has joined.

    Every rank calls it. With no launcher and only a name, the job is this worker alone.

    Args:
        name: What other workers call this one. Unique in the job.
        rank: This worker's rank. By default, the launcher's RANK.
        world_size: The number of workers. By default, the launcher's WORLD_SIZE.
        master_endpoint: "HOST:PORT" of the rendezvous store. By default, MASTER_ADDR and MASTER_PORT.
        rpc_backend_options: Threads, timeouts and limits.
        backend: Accepted for PyTorch's sake, and ignored.

    Raises:
        ValueError: An argument is wrong, two workers share a name, or the job spans hosts without OARLOCK_SECRET.
        TimeoutError: Some worker did not join within `init_timeout`.
        RpcError: RPC is running here already, or a worker cannot be reached or holds another secret.

    Example:
        >>> ol.rpc.init_rpc(f"worker{ol.rank()}")
        >>> [worker.name for worker in ol.rpc.get_all_worker_infos()]
        ['worker0', 'worker1']
        >>> ol.rpc.shutdown()
    """
    if sys.platform != "linux":
        raise UnsupportedError(f"oarlock.rpc needs Linux; this is {sys.platform}.")
    if not isinstance(name, str) or not name:
        raise RpcValueError(f"init_rpc: name must be a string that is not empty; got {name!r}.")
    options = rpc_backend_options or RpcBackendOptions()
    if not isinstance(options, RpcBackendOptions):
        raise RpcTypeError(f"init_rpc: rpc_backend_options must be an oarlock.rpc.RpcBackendOptions; got {options!r}.")
    options.check()
    rank, world_size = _rank_and_size(rank, world_size)
    if master_endpoint is None and options.init_method != "env://":
        master_endpoint = options.init_method
    with _starting:
        if state.running is not None:
            raise RpcError(
                f"init_rpc: this process is already worker {state.running.me.name!r}. Call shutdown() first."
            )
        pool = Pool(int(options.num_worker_threads))
        try:
            connections = Connections(
                name, Rendezvous(rank, world_size, master_endpoint, options.init_timeout), pool, options
            )
        except BaseException:
            pool.close()
            raise
        state.running = Agent(connections, rank, pool, options)
        state.running.start()


def _rank_and_size(rank: Any, world_size: Any) -> tuple[int, int]:
    if world_size is None:
        launch.export()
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
    """End RPC in this process. Every worker calls it, and serves calls while it waits.

    Args:
        graceful: First wait until every living worker has called this and all calls everywhere have ended, those
            that they go on to make included.
        timeout: Seconds after which to end RPC anyway. By default there is no limit.

    Raises:
        TimeoutError: The timeout passed.
        WorkerLostError: A worker was frozen. RPC has ended here all the same.
    """
    agent = state.agent()
    if graceful and state.thread.pool_thread:
        raise RpcError("shutdown() inside a call or its callback would wait for itself. Call it from the main thread.")
    limit = agent.seconds(timeout) if timeout else math.inf
    # Everyone has read the store. Once they leave here, they must not find this one when they look for the next.
    agent.connections.rendezvous.leave_store()
    try:
        if graceful:
            try:
                for hook in before_shutdown:
                    hook()
            finally:
                agent.termination.wait_until_all_idle(agent.is_idle, limit)
    finally:
        with _starting:
            is_first = state.running is agent
            state.running = None if is_first else state.running
        if is_first:
            agent.stop(grace=1.0)


def is_available() -> bool:
    """Whether a process on this system can use RPC, which needs Linux."""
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
    """Run `fn(*args, **kwargs)` on a worker, and return its result or raise its exception.

    Any worker calls it, on its own.

    Args:
        to: The callee's name, rank or `WorkerInfo`. It may be this worker.
        fn: The function.
        args: Its positional arguments, which are copied.
        kwargs: Its keyword arguments, which are copied.
        timeout: Seconds to wait, or 0 for no limit. By default, the `rpc_timeout` option.
        func: PyTorch's name for `fn`.

    Raises:
        TimeoutError: No answer came in time. The call may still run.
        WorkerLostError: The callee died or was cut off.
        TypeError: An argument or the result cannot be sent.
        ValueError: The worker is unknown, or the message is past `max_message_bytes`.

    Example:
        >>> ol.rpc.init_rpc(f"worker{ol.rank()}")
        >>> ol.rpc.rpc_sync("worker1", torch.add, args=(torch.ones(2), 1))
        tensor([2., 2.])
        >>> ol.rpc.shutdown()
    """
    agent = state.agent()
    return agent.send_sync(*agent.prepare(to, fn if func is None else function_of(fn, func), args, kwargs, timeout))


def rpc_async(
    to: Destination,
    fn: Callable[..., Any] | None = None,
    args: tuple | list | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float | None = None,
    *,
    func: Callable[..., Any] | None = None,
) -> torch.futures.Future:
    """Start `fn(*args, **kwargs)` on a worker. The arguments have been copied by the time this returns.

    Any worker calls it, on its own.

    Args:
        to: The callee's name, rank or `WorkerInfo`.
        fn: The function.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        timeout: Seconds until the future fails, or 0 for no limit. By default, the `rpc_timeout` option.
        func: PyTorch's name for `fn`.

    Returns:
        A future of the result. Its `wait` raises what `rpc_sync` would, except for errors in sending the call,
        which are raised here.

    Example:
        >>> ol.rpc.init_rpc(f"worker{ol.rank()}")
        >>> futures = [ol.rpc.rpc_async(rank, pow, args=(3, rank)) for rank in range(2)]
        >>> torch.futures.wait_all(futures)
        [1, 3]
        >>> ol.rpc.shutdown()
    """
    agent = state.agent()
    return agent.send_async(*agent.prepare(to, fn if func is None else function_of(fn, func), args, kwargs, timeout))


def get_worker_info(name: Destination | None = None, *, worker_name: str | None = None) -> WorkerInfo:
    """Look up a worker. Any worker calls it, and nothing is sent.

    Args:
        name: The worker's name or rank. By default, this worker.
        worker_name: PyTorch's keyword for `name`.

    Raises:
        ValueError: The job has no such worker.
    """
    agent, name = state.agent(), worker_name if name is None else name
    return agent.me if name is None else agent.link_to(name).peer


def get_all_worker_infos() -> list[WorkerInfo]:
    """Every worker, by rank. Any worker calls it, and nothing is sent."""
    return list(state.agent().workers)


def get_current_worker_info() -> WorkerInfo:
    """The worker that calls it."""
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
    state.thread.pool_thread = state.thread.context = None
    if agent is not None:
        agent.close_descriptors()
        _inherited.append(agent)


# Freeing the store in a child would wait for a thread that only the parent has.
_inherited: list[Agent] = []
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_in_forked_child)
