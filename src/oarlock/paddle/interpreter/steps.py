"""A translated program is a list of steps over a scope, a dictionary from variable names to values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.paddle.description import shown
from oarlock.paddle.interpreter.values import Kind, Known, Run

Scope = dict[str, Any]


class Operand(NamedTuple):
    parameter: str
    names: tuple[str, ...]
    kind: Kind


@dataclass(eq=False)
class Step:
    name: str
    frees: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def reads(self) -> list[str]:
        raise NotImplementedError

    @property
    def writes(self) -> list[str]:
        raise NotImplementedError

    def __call__(self, scope: Scope, run: Run) -> None:
        raise NotImplementedError


def _is_known(value: Any) -> bool:
    return type(value) is Known or (type(value) is list and all(map(_is_known, value)))


@dataclass(eq=False)
class Call(Step):
    """One function of the table. An output with several names takes a list apart."""

    function: Callable[..., Any]
    constants: dict[str, Any]
    operands: list[Operand]
    outputs: list[tuple[str, ...]]
    takes_run: bool = False
    fold: Callable[..., Any] | None = None

    @property
    def reads(self) -> list[str]:
        return [name for operand in self.operands for name in operand.names]

    @property
    def writes(self) -> list[str]:
        return [name for names in self.outputs for name in names]

    def folded(self, scope: Scope, run: Run) -> Any:
        assert self.fold
        arguments = {}
        for parameter, names, kind in self.operands:
            value = scope[names[0]] if len(names) == 1 else [scope[name] for name in names]
            if kind.is_data and not _is_known(value):
                return None
            arguments[parameter] = value if kind.is_data else kind.operand(value, run.device)  # type: ignore[misc]
        return self.fold(**self.constants, **arguments)

    def __call__(self, scope: Scope, run: Run) -> None:
        result = self.folded(scope, run) if self.fold else None
        if result is None:
            arguments, device = self.constants.copy(), run.device
            for parameter, names, kind in self.operands:
                value = scope[names[0]] if len(names) == 1 else [scope[name] for name in names]
                arguments[parameter] = kind.operand(value, device)  # type: ignore[misc]
            result = self.function(**arguments, run=run) if self.takes_run else self.function(**arguments)
        for names, value in zip(self.outputs, result if len(self.outputs) > 1 else (result,), strict=False):
            if len(names) == 1:
                # A legacy list of one tensor has a single name too. Arrays are tuples, and stay whole.
                scope[names[0]] = value[0] if type(value) is list and len(value) == 1 else value
            elif names:
                scope.update(zip(names, value, strict=True))


def execute(steps: Sequence[Step], scope: Scope, run: Run) -> None:
    for step in steps:
        try:
            step(scope, run)
        except Exception as error:
            error.add_note(f"In the Paddle operator {shown(step.name)}, reading {shown(', '.join(step.reads))}.")
            raise
        for name in step.frees:
            scope.pop(name, None)


def release_early(steps: Sequence[Step], keep: set[str]) -> None:
    """Have each step free the variables that no later one uses, so that memory does not grow with depth."""
    needed = set(keep)
    for step in reversed(steps):
        step.frees = tuple({*step.reads, *step.writes} - needed)
        needed.update(step.frees)
