"""Symbolic floats, like torch's SymFloat: an optimizer's hyperparameters, and what `item()` gives.

Their arithmetic is recorded, and a branch on one becomes a guard. `SymbolicFloat` is no subclass of float, or
`math.sqrt` could read it unseen.
"""

import functools
import math
import numbers
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from oarlock import _torch
from oarlock.static.ir.graph import ARITHMETIC, aten, read_number
from oarlock.static.tracing.recorder import BRANCH_FIX, Recorder

Formula = Callable[[], Any]
_FIRST_TAG, _TAG_STEP = 0.6180339887, 2.0**-30


class Scalars:
    """The symbolic floats of one trace."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.conditions: dict[tuple, tuple[Formula, Any]] = {}
        """Guards: each expression of hyperparameters that the function evaluated, and the value that it had."""
        self._steps: dict[tuple, fx.Node] = {}
        self._alive: list[weakref.ref] = []

    def make(self, node: fx.Node, formula: Formula | None) -> "SymbolicFloat":
        self._alive.append(weakref.ref(number := SymbolicFloat(self, node, formula)))
        return number

    def alive(self) -> list["SymbolicFloat"]:
        return [number for ref in self._alive if (number := ref()) is not None]

    def read(self, tensor: Tensor) -> "SymbolicFloat":
        with _torch.dispatch.unobserved():
            return self.make(self.recorder.add(read_number, [self.recorder.node_of(tensor)], float), None)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(x, SymbolicFloat | numbers.Real) for x in operands):
            return NotImplemented
        key = (function, *map(_operand, operands))
        if key not in self._steps:
            self._steps[key] = self.recorder.add(function, key[1:], float)
        return self.make(self._steps[key], _formula(function, operands))

    def guard(self, function: Callable[..., Any], *operands: Any) -> Any:
        if any(isinstance(x, Tensor) for x in operands):
            return NotImplemented
        if (formula := _formula(function, operands)) is None:
            self.recorder.refuse("this needs the value of a number that depends on data", BRANCH_FIX)
        key = (function, *(x.node if isinstance(x, SymbolicFloat) else repr(x) for x in operands))
        return self.conditions.setdefault(key, (formula, formula()))[1]

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run a torch function with a unique float, a tag, for each symbolic one. The recorder maps tags to nodes."""
        leaves = _torch.tree.leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if func is Tensor.__setitem__:  # it would put a tag into a tensor without dispatching
            return func(*_replaced(lambda number: self._as_tensor(number, torch.float64), args))
        if torch.is_grad_enabled() and (tracked := [x for x in tensors if x.requires_grad]):
            # Backward would do arithmetic on a tag.
            dtype = torch.float64 if tracked[0].ndim else tracked[0].dtype
            args, kwargs = _replaced(lambda number: self._as_tensor(number, dtype), (args, kwargs))
            return func(*args, **kwargs)
        nodes = dict.fromkeys(x.node for x in leaves if isinstance(x, SymbolicFloat))
        tags = {node: _FIRST_TAG + i * _TAG_STEP for i, node in enumerate(nodes)}
        by_tag, given = {tag: node for node, tag in tags.items()}, [x for x in leaves if isinstance(x, float)]
        unseen, derived = set(by_tag), []

        def substitute(value: float) -> Any:
            unseen.discard(value)
            if value not in by_tag and value not in given and math.isfinite(value) and value != round(value):
                derived.append(value)
            return by_tag.get(value, value)

        args, kwargs = _replaced(lambda number: tags[number.node], (args, kwargs))
        self.recorder.substitute = substitute
        try:
            result = func(*args, **kwargs)
        finally:
            self.recorder.substitute = None
        if derived or (unseen and not any(x.is_meta for x in _torch.tree.leaves(result) if isinstance(x, Tensor))):
            self.recorder.refuse(
                f"{getattr(func, '__name__', func)} cannot take a number that changes from call to call",
                "Keep the value as a tensor, without item(), or pass a constant.",
            )
        return result

    def _as_tensor(self, number: "SymbolicFloat", dtype: torch.dtype) -> Tensor:
        return aten.scalar_tensor.default(0.0, dtype=dtype).fill_(number)


def _replaced(change: Callable[["SymbolicFloat"], Any], values: Any) -> Any:
    return _torch.tree.map_leaves(lambda x: change(x) if isinstance(x, SymbolicFloat) else x, values)


def _operand(value: Any) -> Any:
    return value.node if isinstance(value, SymbolicFloat) else float(value)


def _formula(function: Callable[..., Any], operands: tuple) -> Formula | None:
    parts = [x.formula if isinstance(x, SymbolicFloat) else functools.partial(lambda x: x, x) for x in operands]
    if not all(parts):
        return None
    return lambda: function(*[part() for part in parts])  # type: ignore[misc]


class SymbolicFloat:
    """`formula` gives its present value, unless that depends on data."""

    __array_ufunc__ = None

    def __init__(self, owner: Scalars, node: fx.Node, formula: Formula | None) -> None:
        self.owner, self.node, self.formula = owner, node, formula

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        first = next(x for x in _torch.tree.leaves((args, kwargs)) if isinstance(x, SymbolicFloat))
        return first.owner.call(func, args, kwargs or {})

    def __repr__(self) -> str:
        return "<a number that is known when the program runs>"

    def __format__(self, spec: str) -> str:
        return self.owner.guard(format, self, spec) if spec else repr(self)

    def __pos__(self) -> "SymbolicFloat":
        return self

    def __deepcopy__(self, memo: dict) -> "SymbolicFloat":
        return self


def _install() -> None:
    for name, function in ARITHMETIC.items():
        setattr(SymbolicFloat, f"__{name}__", lambda self, *rest, f=function: self.owner.compute(f, self, *rest))
        setattr(SymbolicFloat, f"__r{name}__", lambda self, other, f=function: self.owner.compute(f, other, self))
    guarded: dict[str, Any] = {"bool": bool, "float": float, "int": int, "round": round, "hash": hash}
    guarded |= {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "mod", "floordiv")}
    for name, function in guarded.items():
        setattr(SymbolicFloat, f"__{name}__", lambda self, *rest, f=function: self.owner.guard(f, self, *rest))


_install()
