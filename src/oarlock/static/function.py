"""`to_static`: run a function from a cache of its traces, and retrace when the guards of all of them fail."""

import collections
import contextlib
import copy
import functools
import gc
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from oarlock import _torch
from oarlock.static.backends.inductor import compile_graph
from oarlock.static.errors import ProgramError, RetraceWarning
from oarlock.static.passes.pairing import Agreements
from oarlock.static.program import Program
from oarlock.static.replay import Trace
from oarlock.static.tracing import missing_ranks
from oarlock.static.tracing.arguments import CallArguments, in_order, parameter_names
from oarlock.static.tracing.tracer import is_tracing, record
from oarlock.tensor.resharding import grad_buckets

MAX_SIGNATURES, MAX_TRACES_EACH = 64, 4
WARN_AFTER = 8
"""Traces in a row, with no call in between that could reuse one."""


def to_static(function: Any = None, backend: str | None = None) -> Any:
    """Run a function, a module or a whole training step as a static `Program`, with eager's results.

    It is traced at the first call, and again when the arguments' shapes or the Python state that it reads change. All
    ranks of a group must call it if it makes that group's collectives. Also a decorator, with or without arguments.

    Args:
        function: A callable or an `nn.Module`.
        backend: `"inductor"` compiles the work between collectives. By default each operator runs as it does eagerly.

    Returns:
        A callable like `function`, whose `program` is that of its last call. For a module it is a module, with the
        same parameters. A call raises `TraceError` for code that a program cannot repeat, such as a branch on data.

    Raises:
        ProgramError: If `function` is not callable, or `backend` is unknown.

    Example:
        >>> @ol.to_static
        ... def total(x):
        ...     y = x * 2
        ...     ol.all_reduce(y)
        ...     return y
        >>> total(torch.ones(2))
        tensor([4., 4.])
        >>> [op.name for op in total.program.ops]
        ['mul', 'all_reduce_']
    """
    if backend not in (None, "inductor"):
        raise ProgramError(f"to_static: there is no backend {backend!r}. Use 'inductor', or leave it out.")
    if function is None:
        return functools.partial(to_static, backend=backend)
    if not callable(function):
        raise ProgramError(f"to_static takes a function or an nn.Module, not a {type(function).__name__}.")
    return StaticModule(function, backend) if isinstance(function, nn.Module) else StaticFunction(function, backend)


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """Return the `Program` of one call, without running it or changing anything.

    Any rank may call it alone, so its collectives stay as they were written.

    Args:
        function: A callable or an `nn.Module`.
        *args: Its arguments. Tensors become inputs of the program, and other values constants.
        **kwargs: Its keyword arguments, likewise.

    Raises:
        TraceError: If it does something that a program cannot repeat, such as a branch on data.

    Example:
        >>> program = ol.static.trace(lambda x: x.relu() + 1, torch.empty(2))
        >>> program(torch.tensor([-1.0, 2.0]))
        tensor([1., 3.])
    """
    recording = record(function, call := CallArguments(args, in_order(kwargs, parameter_names(function))))
    try:
        return Trace(_name(function), recording, call, None, None, []).program
    finally:
        recording.abandon(call)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """A trace makes many objects that last, and scanning them again and again would take time that is not linear."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


class StaticFunction:
    def __init__(self, function: Callable[..., Any], backend: str | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._backend, self._names = function, backend, parameter_names(function)
        self._traces: collections.OrderedDict[Any, list[Trace]] = collections.OrderedDict()
        self._agreements, self._roll_call = Agreements(), missing_ranks.RollCall(function)
        self._last: Trace | None = None
        self._misses = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: dict) -> "StaticFunction":
        return StaticFunction(copy.deepcopy(self._function, memo), self._backend)

    @property
    def _last_trace(self) -> Trace:
        if self._last is None:
            raise ProgramError(f"{_name(self._function)} has no program yet. Call it once first.")
        return self._last

    @property
    def program(self) -> Program:
        """The program of the last call."""
        return self._last_trace.program

    @property
    def backward_program(self) -> Program | None:
        """What runs when autograd reaches the last call's results, once it has done so."""
        return vars(self._last_trace).get("backward_program")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self._function(*args, **kwargs)
        grad_buckets.flush_accumulated()
        call = CallArguments(args, in_order(kwargs, self._names))
        reason = "its arguments change in shape, layout, value or identity"
        for found in self._traces.get(call.key, ()):
            if not isinstance(values := found.inputs(call), str):
                self._traces.move_to_end(call.key)
                self._last, self._misses = found, 0
                return found.run(call, values)
            reason = values
        return self._trace_and_run(call, reason)

    def _trace_and_run(self, call: CallArguments, reason: str) -> Any:
        compiler = compile_graph if self._backend else None
        with _gc_paused():
            recording = record(self._function, call)
        try:
            with _gc_paused():
                idle = self._roll_call.groups_expecting_us(recording)
                made = Trace(_name(self._function), recording, call, compiler, self._agreements, idle)
            result = made.run(call, made.first_inputs(call))
        except BaseException:
            recording.abandon(call)
            raise
        self._last, self._misses = made, self._misses + 1
        if not recording.once:
            self._traces[call.key] = [made, *self._traces.pop(call.key, ())][:MAX_TRACES_EACH]
            if len(self._traces) > MAX_SIGNATURES:
                self._traces.popitem(last=False)
        if self._misses == WARN_AFTER:
            warnings.warn(
                f"{made.name} has been traced {WARN_AFTER} times in a row, because {recording.once or reason}. Its"
                " results are right, but slow. Keep what changes in a tensor, or outside the function.",
                RetraceWarning,
                stacklevel=3,
            )
        return result


class StaticModule(nn.Module):
    """Has the very parameters, buffers and children of the module that it runs, under the same names."""

    def __init__(self, module: nn.Module, backend: str | None) -> None:
        super().__init__()
        vars(self).update(_torch.modules.module_contents(module), _static=StaticFunction(module, backend))
        del vars(self)["training"]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._static(*args, **kwargs)

    def train(self, mode: bool = True) -> "StaticModule":
        self._static._function.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        if (static := vars(self).get("_static")) is None or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(static if name in ("program", "backward_program") else static._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_static" in vars(self) and name not in vars(self):
            setattr(self._static._function, name, value)
        else:
            super().__setattr__(name, value)
