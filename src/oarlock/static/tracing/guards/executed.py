"""Guard what only running shows: the state of the libraries that a trace runs, the environment, clocks and files.

Guarding all that a function might reach would make a new trace for every log line that its class writes elsewhere. So
this sees each Python function start, as a debugger does, and looks at those alone.
"""

import datetime
import functools
import io
import os
import sys
import time
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from oarlock import _torch
from oarlock.static.tracing.guards.bytecode import OPAQUE_PACKAGES, imports_of, is_users_code
from oarlock.static.tracing.guards.reachable import Globals, Guards

_CLOCKS = "time monotonic perf_counter process_time thread_time clock_gettime"
_VOLATILE = [
    *(getattr(time, name + unit) for name in _CLOCKS.split() for unit in ("", "_ns")),
    *(time.localtime, time.gmtime, time.strftime, time.ctime),
    *(vars(datetime.datetime)["now"], vars(datetime.datetime)["utcnow"], vars(datetime.date)["today"]),
    *(open, input, os.open, os.read, os.stat, os.lstat, os.access, os.listdir, os.scandir, os.urandom, os.pipe),
    *(np.fromfile, np.random.default_rng, torch.load, torch.save, torch.from_file, torch.initial_seed),
]
"""Functions that may answer differently at each call, whatever Python's state."""
_VOLATILE_IDS = set(map(id, _VOLATILE))
_QUIET = {"importlib", "logging", "warnings", "inspect", "linecache", "traceback", "typing", "abc"}
"""What runs beneath these gives no value to a trace."""
_READS_VARIABLE = (type(os.environ).__getitem__.__code__, type(os.environ).__setitem__.__code__)
_READS_ENVIRONMENT = (type(os.environ).__iter__.__code__, type(os.environ).__len__.__code__)


class ExecutedCode:
    """A context, in which each function that starts adds to the guards."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._seen: set[types.CodeType] = set()
        self._variables: set[str] = set()
        self._ran: set[str] = set()
        self._outer: list[Any] = []

    def __enter__(self) -> None:
        self._outer.append(sys.gettrace())
        sys.settrace(self._started)

    def __exit__(self, *_: Any) -> None:
        outer = self._outer.pop()
        if sys.gettrace() == self._started:
            sys.settrace(outer)
        else:
            self._guards.unguardable = "a debugger took over while it was traced"

    def _started(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if frame.f_code not in self._seen:
            with _torch.dispatch.unobserved():
                self._look_at(frame)
        if (outer := self._outer[0]) is None:
            return None
        local = outer(frame, event, argument)
        sys.settrace(self._started)  # coverage's tracer installs itself when it is called
        return local

    def _look_at(self, frame: types.FrameType) -> None:
        code, guards = frame.f_code, self._guards
        if _package(frame) in ("oarlock", "sympy") or frame.f_globals.get("__name__", "").startswith("torch._"):
            self._seen.add(code)
        elif not _serves_the_program(frame):
            return
        elif code in _READS_VARIABLE:
            if (name := frame.f_locals["key"]) not in self._variables and isinstance(name, str):
                self._variables.add(name)
                guards.add_probe(f"the environment variable {name}", functools.partial(os.environ.get, name))
        else:
            self._seen.add(code)
            if code in _READS_ENVIRONMENT:
                guards.add_probe("the environment", os.environ.copy)
            if _is_watched(frame):
                guards.extend([("", Globals(code, frame.f_globals))])
            self._open_objects(frame.f_globals.get("__name__", ""))
            if _package(frame) != "torch" and (name := next(_volatile_names(frame), None)):
                guards.unguardable = f"{code.co_qualname} uses {name}, which may answer differently at each call"

    def _open_objects(self, module: str) -> None:
        """Guard the insides of the opaque objects whose methods may be running."""
        self._ran.add(module)
        opaque = self._guards.opaque
        while running := [
            i for i, (_, x) in enumerate(opaque) if any(c.__module__ in self._ran for c in type(x).__mro__)
        ]:
            self._guards.extend([(label, vars(value)) for label, value in [opaque.pop(i) for i in reversed(running)]])


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_watched(frame: types.FrameType) -> bool:
    """Whether it is the user's code, or that of a library such as `transformers`."""
    code = frame.f_code
    return _package(frame) not in OPAQUE_PACKAGES or (is_users_code(code) and not code.co_filename.startswith("<"))


def _serves_the_program(frame: types.FrameType) -> bool:
    """Whether it is watched code or torch's, or a helper that watched code called, outside any import or log call."""
    caller: types.FrameType | None = frame
    while caller and not _is_watched(caller) and _package(caller) not in ("torch", "oarlock", "sympy", *_QUIET):
        caller = caller.f_back
    if caller is None or not (_is_watched(caller) or caller is frame):
        return False
    while caller and caller.f_globals.get("__name__") != "oarlock.static.tracing.tracer":
        if _package(caller) in _QUIET:
            return False
        caller = caller.f_back
    return True


def _volatile_names(frame: types.FrameType) -> Iterator[str]:
    """The clocks and files that a function names, directly or as attributes of its variables."""
    names = frame.f_code.co_names
    imported = {name: sys.modules.get(name) for name in imports_of(frame.f_code)}
    level = [(name, frame.f_globals.get(name, frame.f_builtins.get(name))) for name in names]
    level += [*frame.f_locals.items(), *imported.items()]
    for _ in range(3):
        for label, value in level:
            is_file = issubclass(type(value), io.IOBase) and value is not sys.stdout and value is not sys.stderr
            if is_file or id(value) in _VOLATILE_IDS:
                yield label
        spaces = [(label, space) for label, value in level for space in _namespaces(value)]
        level = [(f"{label}.{name}", space[name]) for label, space in spaces for name in names if name in space]


def _namespaces(value: Any) -> list[Any]:
    """Where its attributes are, without running any of its code."""
    if issubclass(type(value), type):
        return [vars(base) for base in value.__mro__]
    try:
        return [object.__getattribute__(value, "__dict__")]
    except AttributeError:
        return []
