"""Compile each kernel when it is first called, in one process at a time, into numba's cache."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numba

Kernel = Callable[..., Any]


@contextlib.contextmanager
def _alone_in(folder: str | None) -> Iterator[None]:
    """Numba writes a function's index and its code apart, and ranks that start together would each compile it."""
    with contextlib.ExitStack() as held:
        if folder is not None:
            with contextlib.suppress(OSError):  # some file systems have no locks
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a child forked meanwhile shares the lock
        yield


def _compile(function: Kernel, signature: str) -> Kernel:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder can be written
        compiled = numba.njit(**options)(function)
    with _alone_in(compiled.stats.cache_path):
        compiled.compile(signature)
    compiled.disable_compile()
    return compiled


def kernel(signature: str) -> Callable[[Kernel], Kernel]:
    """Kernels check no bounds: their callers do. Numba's cache follows only the kernel's own file."""

    def decorate(function: Kernel) -> Kernel:
        compiled = functools.cache(lambda: _compile(function, signature))
        return functools.wraps(function)(lambda *args: compiled()(*args))

    return decorate
