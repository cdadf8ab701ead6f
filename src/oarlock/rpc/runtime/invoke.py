"""Run a function for another worker, and name it in errors."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oarlock import _torch
from oarlock.rpc.errors import RpcTypeError
from oarlock.rpc.serialize import copies

# PyTorch's async_execution sets the same attribute as oarlock's, so a function marked with either is understood.
_MARK = _torch.distributed.ASYNC_RPC_MARK


class AsyncResult:
    """What a served function returns to say that its result is the value of `future`."""

    def __init__(self, future: torch.Future) -> None:
        self.future = future


def run(fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any], arrived: Sequence[Any] = ()) -> Any:
    """Call `fn` for another worker. The future of an `async_execution` function comes back as an `AsyncResult`.

    `arrived` are the functions and classes that came by value with the call.
    """
    if type(fn) is types.MethodType and copies.is_copy(fn.__func__):
        arrived = [*arrived, fn.__func__]  # its class came with an earlier call
    result = copies.call_watched(arrived, lambda: fn(*args, **kwargs)) if arrived else fn(*args, **kwargs)
    while type(fn) is functools.partial:
        fn = fn.func
    if not hasattr(fn, _MARK):
        return result
    if not isinstance(result, torch.Future):
        raise RpcTypeError(
            f"{describe(fn)} is marked async_execution, so it must return a torch.futures.Future; "
            f"it returned {type(result).__name__}."
        )
    return AsyncResult(result)


def describe(fn: Any) -> str:
    """The name that errors give `fn`."""
    try:
        return str(fn.__qualname__).removeprefix(_torch.dispatch.FUNCTION_PREFIX)
    except AttributeError:
        return describe(fn.func) if isinstance(fn, functools.partial) else type(fn).__qualname__
