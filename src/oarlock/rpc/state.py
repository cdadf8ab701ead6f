"""The state that RPC keeps outside its objects: this process's agent, and what each thread is doing."""

import threading
from typing import TYPE_CHECKING

from oarlock.rpc.errors import RpcError

if TYPE_CHECKING:
    from oarlock.rpc.runtime.agent import Agent
    from oarlock.rpc.runtime.contexts import Context
    from oarlock.rpc.transport.pool import Runner


class _ThreadState(threading.local):
    runner: "Runner | None" = None  # set on the threads of the pool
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
    """Say that this thread will wait for another, so that the pool goes on without it."""
    if runner := thread.runner:
        runner.step_aside()
        runner.hand_over()
