"""Decorators for functions that are called over RPC."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from oarlock import _torch
from oarlock.rpc.errors import RpcTypeError
from oarlock.rpc.runtime.futures import Later

__all__ = ["async_execution"]

# PyTorch's decorator sets the same attribute, so a function marked with either one is understood.
_MARK = _torch.distributed.ASYNC_RPC_MARK


def async_execution(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `fn` as returning a `torch.futures.Future`, whose value is the answer. No thread waits for it.

    Put it inside `@staticmethod` or `@classmethod`.
    """
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(async_execution(fn.__func__))

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    setattr(wrapper, _MARK, fn)
    return wrapper


def run(fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Call `fn` for another worker. The future of an `async_execution` function comes back as a `Later`."""
    result = fn(*args, **kwargs)
    while type(fn) is functools.partial:
        fn = fn.func
    if not hasattr(fn, _MARK):
        return result
    if not isinstance(result, torch.Future):
        raise RpcTypeError(
            f"{describe(fn)} is marked async_execution, so it must return a torch.futures.Future; "
            f"it returned {type(result).__name__}."
        )
    return Later(result)


def describe(fn: Any) -> str:
    """The name that errors give `fn`."""
    try:
        return str(fn.__qualname__).removeprefix(_torch.dispatch.FUNCTION_PREFIX)
    except AttributeError:
        return describe(fn.func) if isinstance(fn, functools.partial) else type(fn).__qualname__
