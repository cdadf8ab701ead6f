"""Branches and loops. They run as Python on real tensors, and as torch's own `cond` and `while_loop` under export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.paddle.interpreter.steps import Scope, Step, execute
from oarlock.paddle.interpreter.values import Known, Run, number, tensor


@dataclass
class Body:
    """Steps, after which each variable of `targets` takes the value of its partner in `results`."""

    steps: list[Step] = field(default_factory=list)
    results: Sequence[str] = ()
    targets: Sequence[str] = ()

    @property
    def reads(self) -> list[str]:
        return [*(name for step in self.steps for name in step.reads), *self.results]

    @property
    def writes(self) -> list[str]:
        return [*(name for step in self.steps for name in step.writes), *self.targets]

    def __call__(self, scope: Scope, run: Run) -> None:
        execute(self.steps, scope, run)
        scope.update(zip(self.targets, [scope[name] for name in self.results], strict=True))


def _is_symbolic(value: Any) -> bool:
    return not isinstance(value.items[0], int | float) if type(value) is Known else _torch.compiler.holds_fake(value)


def _fresh(value: Any, run: Run) -> Tensor:
    """torch's control flow takes only tensors, with equal strides on all paths and no aliases among them."""
    if not isinstance(value, Tensor | Known):
        raise UnsupportedError("A tensor array that changes under a traced condition cannot be exported. Run eagerly.")
    return tensor(value, run.device).clone(memory_format=torch.contiguous_format)


def _functional(body: Body, scope: Scope, run: Run, inputs: list[str], outputs: list[str]) -> Callable[..., Any]:
    def function(*values: Tensor) -> tuple[Tensor, ...]:
        inner = scope | dict(zip(inputs, values, strict=True))
        body(inner, run)
        return tuple(_fresh(inner[name], run) for name in outputs)

    return function


def _lift(names: Sequence[str], scope: Scope, run: Run) -> list[str]:
    """The variables among `names` that a traced body must be given as arguments."""
    present = [name for name in dict.fromkeys(names) if name in scope]
    for name in present:
        if type(value := scope[name]) is Known and not all(isinstance(item, int | float) for item in value.items):
            scope[name] = tensor(value, run.device)
    return [name for name in present if isinstance(scope[name], Tensor)]


@dataclass(eq=False)
class Branch(Step):
    """`visible` are the variables that it writes and that others read."""

    condition: str
    then: Body
    otherwise: Body
    visible: list[str]

    @property
    def reads(self) -> list[str]:
        return [self.condition, *self.then.reads, *self.otherwise.reads]

    @property
    def writes(self) -> list[str]:
        return [*self.then.writes, *self.otherwise.writes]

    def __call__(self, scope: Scope, run: Run) -> None:
        if not _is_symbolic(scope[self.condition]):
            (self.then if number(scope[self.condition]) else self.otherwise)(scope, run)
            return
        if unset := [name for name in self.visible if name not in scope and name not in self.otherwise.writes]:
            # The legacy format leaves these unwritten when the branch is not taken, but `cond` needs a value.
            with disable_proxy_modes_tracing():
                samples = _functional(self.then, scope, run, [], unset)()
            scope.update(
                (name, torch.zeros(x.shape, dtype=x.dtype, device=x.device))
                for name, x in zip(unset, samples, strict=True)
            )
        inputs = _lift([*self.reads, *self.visible], scope, run)
        paths = [_functional(body, scope, run, inputs, self.visible) for body in (self.then, self.otherwise)]
        condition = tensor(scope[self.condition], run.device).reshape(())
        results = torch.ops.higher_order.cond(condition, *paths, tuple(_fresh(scope[name], run) for name in inputs))
        scope.update(zip(self.visible, results, strict=True))


@dataclass(eq=False)
class Loop(Step):
    """`enter`, then `body` for as long as the variable `condition` holds, then `leave`."""

    condition: str
    enter: Body
    body: Body
    leave: Body

    @property
    def reads(self) -> list[str]:
        return [*self.enter.reads, self.condition, *self.body.reads, *self.leave.reads]

    @property
    def writes(self) -> list[str]:
        return [*self.enter.writes, *self.body.writes, *self.leave.writes]

    def __call__(self, scope: Scope, run: Run) -> None:
        self.enter(scope, run)
        while not (symbolic := _is_symbolic(scope[self.condition])) and number(scope[self.condition]):
            self.body(scope, run)
        if symbolic:
            self._trace(scope, run)
        self.leave(scope, run)

    def _trace(self, scope: Scope, run: Run) -> None:
        carried = [name for name in dict.fromkeys([self.condition, *self.body.writes]) if name in scope]
        fixed = _lift([name for name in self.body.reads if name not in carried], scope, run)
        results = torch.ops.higher_order.while_loop(
            lambda condition, *rest: condition.reshape(()).clone(),
            _functional(self.body, scope, run, carried + fixed, carried),
            tuple(_fresh(scope[name], run) for name in carried),
            tuple(_fresh(scope[name], run) for name in fixed),
        )
        scope.update(zip(carried, results, strict=True))


@dataclass(eq=False)
class Select(Step):
    """Pass on the one of `choices` that `index` picks. The others may never have been written."""

    index: str
    choices: list[str]
    target: str

    @property
    def reads(self) -> list[str]:
        return [self.index, *self.choices]

    @property
    def writes(self) -> list[str]:
        return [self.target]

    def __call__(self, scope: Scope, run: Run) -> None:
        if _is_symbolic(scope[self.index]):
            index = tensor(scope[self.index], run.device).reshape(1).long()
            scope[self.target] = torch.stack([_fresh(scope[name], run) for name in self.choices]).index_select(
                0, index
            )[0]
        else:
            scope[self.target] = scope[self.choices[number(scope[self.index])]]
