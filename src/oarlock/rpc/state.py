"""The state that RPC keeps outside its objects: this process's agent, and what each thread is doing."""

import threading
from typing import TYPE_CHECKING

from oarlock.rpc.errors import RpcError

if TYPE_CHECKING:
    from oarlock.rpc.runtime.agent import Agent
    from oarlock.rpc.runtime.contexts import Context
    from oarlock.rpc.transport.pool import PoolThread


class _ThreadState(threading.local):
    pool_thread: "PoolThread | None" = None  # set on the threads of the pool
    context: "Context | None" = None  # the autograd context that this thread's calls are recorded in


thread = _ThreadState()
running: "Agent | None" = None


def agent() -> "Agent":
    if running is None:
        raise RpcError(
            "RPC is not running in this process: call oarlock.rpc.init_rpc(name) first. "
            "It ends at shutdown(), and a forked child does not inherit it."
        )
    return running


def about_to_block() -> None:
    """Say that this thread will wait for another, so that it gives up its slot in the pool and its leadership."""
    if pool_thread := thread.pool_thread:
        pool_thread.release_slot()
        pool_thread.yield_leadership()
