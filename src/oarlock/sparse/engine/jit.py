"""Compile each kernel when it is first called, in one process at a time, into numba's cache."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import numba

from oarlock._util.files import locked

Kernel = Callable[..., Any]
compiling = threading.RLock()
"""Held while numba works, so that a fork can wait for it."""


def _compile(function: Kernel, signature: str) -> Kernel:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder can be written
        compiled = numba.njit(**options)(function)
    with compiling, contextlib.ExitStack() as stack:
        # Numba writes a function's index and its code apart, and ranks that start together would each compile it.
        if compiled.stats.cache_path is not None:
            with contextlib.suppress(OSError):
                stack.enter_context(locked(compiled.stats.cache_path))
        compiled.compile(signature)
    compiled.disable_compile()
    return compiled


def kernel(signature: str) -> Callable[[Kernel], Kernel]:
    """Kernels check no bounds: their callers do. Numba's cache follows only the kernel's own file."""

    def decorate(function: Kernel) -> Kernel:
        compiled = functools.cache(lambda: _compile(function, signature))
        return functools.wraps(function)(lambda *args: compiled()(*args))

    return decorate
