"""Pickle functions and classes: by name where the receiver has them, and by value where it has not.

cloudpickle sends everything in the main script by value. But a server keeps its state in the script's globals, and
a copy of a function would see only a copy of those. So between workers that run one script, its names are used.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import cloudpickle

from oarlock.rpc.errors import RpcError, RpcTypeError
from oarlock.rpc.serialize import copies

SCRIPT_MODULES = "__main__", "__mp_main__"

# For each class that has travelled by value, whether it was defined in this process.
_defined_here: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()


def this_script() -> tuple[str, list[str]]:
    """What identifies the program that is running, and the functions and classes that it has defined so far."""
    main = sys.modules["__main__"]
    names = [name for name, value in list(vars(main).items()) if _is_in_script(value)]
    try:
        source = Path(main.__file__).read_bytes()  # type: ignore[arg-type]
    except (AttributeError, OSError, TypeError):
        # With `python -c`, the program is the last of the interpreter's own arguments.
        source = os.fsencode("".join(sys.orig_argv[-len(sys.argv) :][:1])) if sys.argv[:1] == ["-c"] else b""
    return hashlib.sha256(source).hexdigest() if source else "", names


def _is_in_script(value: Any) -> bool:
    """Whether `value` is a function or class that its own name finds in the main script."""
    if not issubclass(type(value), types.FunctionType | type) or value.__module__ not in SCRIPT_MODULES:
        return False
    try:
        return look_up(value.__qualname__) is value
    except RpcError:
        return False


def look_up(qualname: str, copy: bytes | None = None) -> Any:
    """What the main script calls `qualname`, or else the pickled `copy`."""
    try:
        return functools.reduce(getattr, qualname.split("."), sys.modules["__main__"])
    except AttributeError:
        if copy is None:
            raise RpcError(f"This worker has not defined {qualname}. Define it before init_rpc.") from None
    return pickle.loads(copy)


def _fill_class(fill: Callable[[type, Any], Any], kind: type, state: Any) -> None:
    # cloudpickle would give a class that is sent back the copies of its methods, which see copies of its globals.
    if not _defined_here.setdefault(kind, False):
        fill(kind, state)
        copies.note_arrival(kind)


class Pickler(cloudpickle.Pickler):
    """`names` are those that the receiver's script had defined at init_rpc; None if it runs another script."""

    def __init__(self, file: io.BytesIO, names: Container[str] | None, buffer_callback: Any = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._names = names
        self._is_copying = False

    def reducer_override(self, obj: Any) -> Any:
        if self._names is not None and _is_in_script(obj):
            if obj.__qualname__.partition(".")[0] in self._names:
                return look_up, (obj.__qualname__,)
            if not self._is_copying:
                # The receiver may or may not have come to its definition by now.
                return look_up, (obj.__qualname__, self._copy(obj))
        recipe = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(recipe, tuple) and len(recipe) == 6:
            _defined_here.setdefault(obj, True)
            return *recipe[:5], functools.partial(_fill_class, recipe[5])
        if isinstance(obj, types.FunctionType) and isinstance(recipe, tuple):
            if name := copies.assigned_global(obj.__code__):
                raise RpcTypeError(
                    f"{obj.__qualname__} goes by value, so its write to the global {name!r} would be lost. {copies.FIX}"
                )
            return *recipe[:5], functools.partial(copies.fill_function, recipe[5])
        return recipe

    def _copy(self, obj: Any) -> bytes | None:
        copier = Pickler(file := io.BytesIO(), self._names)
        copier._is_copying = True
        with contextlib.suppress(Exception):
            copier.dump(obj)
            return file.getvalue()
        return None
