"""Whose code a function is, and which names its bytecode uses."""

import dis
import functools
import os
import sys
import sysconfig
import types
from typing import Any

import oarlock

OPAQUE_PACKAGES = {*sys.stdlib_module_names, "torch", "sympy", "numpy", "oarlock"}
"""Their globals are not guarded."""
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    oarlock.__path__[0] + os.sep,
    "<frozen",
)


def is_users_code(code: types.CodeType) -> bool:
    return not code.co_filename.startswith(_LIBRARIES)


def is_users(thing: Any) -> bool:
    """Whether a module or a class is outside every installed library."""
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(thing.__module__)
    if file := getattr(module, "__file__", None):
        return not file.startswith(_LIBRARIES)
    return getattr(module, "__name__", "").split(".")[0] not in OPAQUE_PACKAGES


def _nested(code: types.CodeType) -> list[types.CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, types.CodeType) for each in _nested(inner))]


@functools.lru_cache(maxsize=4096)
def names_of(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All names in the code and in the functions that it defines, and those of them that are globals."""
    steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
    used = frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"))
    return frozenset(name for each in _nested(code) for name in each.co_names), used


@functools.lru_cache(maxsize=4096)
def imports_of(code: types.CodeType) -> frozenset[str]:
    """The modules that the code imports as it runs, a relative one with its dots."""
    steps = [step for each in _nested(code) for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
    return frozenset("." * steps[i - 2].argval + s.argval for i, s in enumerate(steps) if s.opname == "IMPORT_NAME")
