"""From a function, a method, an operator or an ATen overload to the one operation that it stands for, and its rule."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from oarlock import _torch
from oarlock.rules.elementwise import is_pointwise, pointwise
from oarlock.rules.table import RULES, Rule

_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"}
_OPERATORS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_OPERATORS |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_OPERATORS |= {name: name for name in ("add", "sub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge", "matmul")}

_user_rules: dict[Any, Rule] = {}


@dataclass(frozen=True)
class Operation:
    name: str
    """The ATen name of the out-of-place form. Other libraries' operations have a namespace or module before it."""
    inplace: bool
    rule: Rule | None
    schemas: tuple
    composite: bool
    """Written in Python over other operations, which have their own rules."""


def describe(func: Any) -> Operation:
    if has_user_rule(func):
        name = _torch.dispatch.qualified_name(func) if _is_operator(func) else func.__name__
        return Operation(name, False, _user_rules[_identity(func)], tuple(_torch.dispatch.schemas(func)), False)
    spelling, schemas = _spelling(func), _torch.dispatch.schemas(func)
    name, inplace = _normalise(spelling)
    if not _is_operator(func):
        packet = getattr(torch.ops.aten, f"{name}_", None) if inplace else None
        schemas = _torch.dispatch.schemas(packet or getattr(torch.ops.aten, name, None))
    rule = RULES.get(name) or (pointwise if is_pointwise(name) else None)
    if isinstance(func, _torch.dispatch.OpOverload) and schemas[0].is_mutable and not inplace:
        rule = None
    # Python functions have signatures of their own, which rules do not know, except those that only wrap a method.
    wraps_method = _torch.tensors.is_python_method(func) and rule is not None and name != "norm"
    composite = inspect.isfunction(func) and not wraps_method and name not in _OPERATORS
    return Operation(name, inplace, rule, tuple(schemas), composite)


def add_user_rule(func: Any, rule: Rule) -> None:
    _user_rules[_identity(func)] = rule


def has_user_rule(func: Any) -> bool:
    return _identity(func) in _user_rules


def _is_operator(func: Any) -> bool:
    return isinstance(func, _torch.dispatch.OpOverload | _torch.dispatch.OpOverloadPacket)


def _identity(func: Any) -> Any:
    func = _torch.dispatch.operator_of(func)
    return _torch.dispatch.qualified_name(func) if _is_operator(func) else func


def _spelling(func: Any) -> str:
    if _is_operator(func):
        return _torch.dispatch.qualified_name(func).removeprefix("aten::")
    name = getattr(func, "__name__", type(func).__name__)
    if name == "__get__":
        return func.__self__.__name__
    module = getattr(func, "__module__", None) or "torch"
    return name if module.partition(".")[0] == "torch" else f"{module}.{name}"


def _normalise(spelling: str) -> tuple[str, bool]:
    """`__iadd__` and `add_` are both add, in place."""
    if not (spelling.startswith("__") and spelling.endswith("__")):
        return spelling.removesuffix("_"), spelling.endswith("_")
    word = spelling[2:-2]
    if word in _OPERATORS:
        return _OPERATORS[word], False
    if word[0] == "i" and word[1:] in _OPERATORS:
        return _OPERATORS[word[1:]], True
    if word[0] == "r" and word[1:] in _OPERATORS:
        commutes = word in ("radd", "rmul", "rand", "ror", "rxor")
        return _OPERATORS[word[1:]] if commutes else f"reflected_{_OPERATORS[word[1:]]}", False
    return spelling, word == "setitem"
