"""Decorators for functions that are called over RPC."""

import functools
from collections.abc import Callable
from typing import Any

from oarlock import _torch

__all__ = ["async_execution"]


def async_execution(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function as returning a `torch.futures.Future`, whose value is the call's result.

    No thread of the worker that serves the call waits for it. Put this inside `@staticmethod` or `@classmethod`.

    Args:
        fn: The function. A call of it raises TypeError if it returns anything but a future.

    Example:
        >>> @ol.rpc.functions.async_execution
        ... def relay(x):
        ...     return ol.rpc.rpc_async("worker0", abs, args=(x,))
        >>> ol.rpc.init_rpc(f"worker{ol.rank()}")
        >>> ol.rpc.rpc_sync("worker1", relay, args=(-3,))
        3
        >>> ol.rpc.shutdown()
    """
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(async_execution(fn.__func__))

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    setattr(wrapper, _torch.distributed.ASYNC_RPC_MARK, fn)
    return wrapper
