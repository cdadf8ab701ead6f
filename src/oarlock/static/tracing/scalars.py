"""Python floats that change from call to call: an optimizer's settings, and what `item()` gives.

While tracing, such a float is a `Number`, whose arithmetic is recorded. It is no subclass of float, or `math.sqrt`
could read it unseen.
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


class Numbers:
    """The numbers of one trace."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.conditions: dict[tuple, tuple[Formula, Any]] = {}
        """What the function asked about its settings, and the answers. The program holds while they stay so."""
        self._steps: dict[tuple, fx.Node] = {}
        self._alive: list[weakref.ref] = []

    def make(self, node: fx.Node, formula: Formula | None) -> "Number":
        self._alive.append(weakref.ref(number := Number(self, node, formula)))
        return number

    def kept(self) -> list["Number"]:
        return [number for ref in self._alive if (number := ref()) is not None]

    def read(self, tensor: Tensor) -> "Number":
        with _torch.dispatch.unobserved():
            return self.make(self.recorder.add(read_number, [self.recorder.node_of(tensor)], float), None)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(x, Number | numbers.Real) for x in operands):
            return NotImplemented
        key = (function, *map(_operand, operands))
        if key not in self._steps:
            self._steps[key] = self.recorder.add(function, key[1:], float)
        return self.make(self._steps[key], _formula(function, operands))

    def ask(self, function: Callable[..., Any], *operands: Any) -> Any:
        if any(isinstance(x, Tensor) for x in operands):
            return NotImplemented
        if (formula := _formula(function, operands)) is None:
            self.recorder.refuse("this needs the value of a number that depends on data", BRANCH_FIX)
        key = (function, *(x.node if isinstance(x, Number) else repr(x) for x in operands))
        return self.conditions.setdefault(key, (formula, formula()))[1]

    def call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run a torch function with a tag, a float that nothing else has, for each Number, and find it again below."""
        leaves = _torch.tree.leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if func is Tensor.__setitem__:  # it would put a tag into a tensor without dispatching
            return func(*_replaced(lambda number: self._as_tensor(number, torch.float64), args))
        if torch.is_grad_enabled() and (tracked := [x for x in tensors if x.requires_grad]):
            # Backward would do arithmetic on a tag.
            dtype = torch.float64 if tracked[0].ndim else tracked[0].dtype
            args, kwargs = _replaced(lambda number: self._as_tensor(number, dtype), (args, kwargs))
            return func(*args, **kwargs)
        nodes = dict.fromkeys(x.node for x in leaves if isinstance(x, Number))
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

    def _as_tensor(self, number: "Number", dtype: torch.dtype) -> Tensor:
        return aten.scalar_tensor.default(0.0, dtype=dtype).fill_(number)


def _replaced(change: Callable[["Number"], Any], values: Any) -> Any:
    return _torch.tree.map_leaves(lambda x: change(x) if isinstance(x, Number) else x, values)


def _operand(value: Any) -> Any:
    return value.node if isinstance(value, Number) else float(value)


def _formula(function: Callable[..., Any], operands: tuple) -> Formula | None:
    parts = [x.formula if isinstance(x, Number) else functools.partial(lambda x: x, x) for x in operands]
    if not all(parts):
        return None
    return lambda: function(*[part() for part in parts])  # type: ignore[misc]


class Number:
    """`formula` gives its present value, unless that depends on data."""

    __array_ufunc__ = None

    def __init__(self, owner: Numbers, node: fx.Node, formula: Formula | None) -> None:
        self.owner, self.node, self.formula = owner, node, formula

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        first = next(x for x in _torch.tree.leaves((args, kwargs)) if isinstance(x, Number))
        return first.owner.call(func, args, kwargs or {})

    def __repr__(self) -> str:
        return "<a number that is known when the program runs>"

    def __format__(self, spec: str) -> str:
        return self.owner.ask(format, self, spec) if spec else repr(self)

    def __pos__(self) -> "Number":
        return self

    def __deepcopy__(self, memo: dict) -> "Number":
        return self


def _install() -> None:
    for name, function in ARITHMETIC.items():
        setattr(Number, f"__{name}__", lambda self, *rest, f=function: self.owner.compute(f, self, *rest))
        setattr(Number, f"__r{name}__", lambda self, other, f=function: self.owner.compute(f, other, self))
    questions: dict[str, Any] = {"bool": bool, "float": float, "int": int, "round": round, "hash": hash}
    questions |= {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "mod", "floordiv")}
    for name, function in questions.items():
        setattr(Number, f"__{name}__", lambda self, *rest, f=function: self.owner.ask(f, self, *rest))


_install()
