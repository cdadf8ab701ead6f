"""One call of an operation as a rule sees it: meta tensors of global shape, and arguments by their ATen names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "input": "self", "x": "self", "a": "self"}


class Unbound(Exception):
    """The arguments fit none of the operation's signatures, so no rule can be trusted with them."""


@dataclass
class Call:
    name: str
    schemas: Sequence[Any]
    args: tuple
    kwargs: dict[str, Any]
    operands: list[Tensor]
    """Each tensor in `args` and `kwargs`, in the order written."""
    outputs: list[Tensor] = field(default_factory=list)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        for schema in self.schemas:
            if (bound := _bind(schema, self.args, self.kwargs)) is not None:
                return bound
        raise Unbound(self.name)

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The operands in the signature's order, however the keywords were written."""
        if not any(isinstance(value, Tensor | list | tuple) for value in self.kwargs.values()) or not self.schemas:
            return self.operands
        groups = [value if isinstance(value, list | tuple) else [value] for value in self.arguments.values()]
        return [value for group in groups for value in group if isinstance(value, Tensor)]

    @property
    def x(self) -> Tensor:
        return self.tensors[0]

    @property
    def out(self) -> Tensor:
        return self.outputs[0]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(name, default)

    def dims(self, *names: str) -> set[int]:
        """The dimensions of `x` that these arguments name. Naming none means all of them."""
        values = [self.get(name) for name in names]
        dims = [d for value in values if value is not None for d in (value if _is_list(value) else [value])]
        return {d % max(self.x.ndim, 1) for d in dims} or set(range(self.x.ndim))

    def position(self, operand: Tensor) -> int:
        return next(i for i, other in enumerate(self.operands) if other is operand)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_int(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _bind(schema: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    positional = [a for a in schema.arguments if not a.kwarg_only]
    if len(positional) == 2 and len(args) > 2 and str(positional[1].type) == "List[int]":
        args = (args[0], args[1:])  # x.permute(0, 2, 1)
    names = {a.name for a in schema.arguments}
    given = {key if key in names else _SYNONYMS.get(key, key): value for key, value in kwargs.items()}
    if len(args) > len(positional) or not names.issuperset(given):
        return None
    given.update(zip((a.name for a in positional), args, strict=False))
    bound = {}
    for argument in schema.arguments:
        if argument.name in given and _accepts(str(argument.type), given[argument.name]):
            bound[argument.name] = given[argument.name]
        elif argument.name not in given and argument.has_default_value():
            bound[argument.name] = argument.default_value
        else:
            return None
    return bound


def _accepts(kind: str, value: Any) -> bool:
    if kind.startswith("Optional["):
        return value is None or _accepts(kind[9:-1], value)
    if kind.startswith("List["):
        # A list of sizes may be given as one number.
        return all(_accepts(kind[5:-1], v) for v in value) if _is_list(value) else _is_int(value) and "int" in kind
    if kind == "int":
        return _is_int(value) or isinstance(value, torch.dtype | torch.layout | torch.memory_format)
    if kind in ("bool", "str"):
        return type(value).__name__ == kind
    return isinstance(value, Tensor) == (kind == "Tensor") and not _is_list(value)
