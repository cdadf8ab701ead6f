"""What variables hold while a model runs, and how an operator's parameters are made from that or from attributes.

Paddle computes shapes with tensors. Those stay Python numbers here, as `Known`, so that a reshape costs no tensor
arithmetic and `torch.export` sees sizes where it would otherwise see data.
"""

import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from oarlock.paddle.description import DTYPES

MAX_KNOWN = 16
Ints = list[int] | tuple[int, ...]
Floats = Sequence[float]
Tensors = Sequence[Tensor]
Scalar = float | Tensor  # stays a tensor if it is computed, so that gradients reach it


@dataclass(frozen=True)
class Run:
    """The circumstances of one call. An operator gets it by having a parameter `run`."""

    device: torch.device
    training: bool = False
    stepping: bool = False  # the program's own optimizer follows
    rings: Mapping[int, Sequence[int]] = field(default_factory=dict)
    counts: Mapping[str, Tensor] = field(default_factory=dict)  # shows and clicks that the program itself lacks


@dataclass(slots=True)
class Known:
    """A short vector, or with `scalar` a 0-D value, that does not depend on any tensor's contents."""

    items: tuple[Any, ...]
    dtype: torch.dtype
    scalar: bool = False


def tensor(value: Any, device: torch.device) -> Tensor:
    if type(value) is not Known:
        return value
    if len(value.items) == 1:
        return torch.full(() if value.scalar else (1,), value.items[0], dtype=value.dtype, device=device)
    return torch.tensor(value.items, dtype=value.dtype, device=device)


def flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def tensors(value: Any, device: torch.device) -> list[Tensor]:
    return [tensor(item, device) for item in flat(value)]


def numbers(value: Any, device: torch.device | None = None) -> list[Any]:
    if type(value) is Known:
        return list(value.items)
    if isinstance(value, Tensor):
        return value.reshape(-1).tolist()
    return [item for part in value for item in numbers(part)]


def number(value: Any, device: torch.device | None = None) -> Any:
    (item,) = numbers(value)
    return item


def _whole(item: Any) -> Any:
    return int(item) if isinstance(item, float) else item


def _scalar(value: Any, device: torch.device) -> Any:
    return value.reshape(()) if isinstance(value, Tensor) else number(value)


class Kind(NamedTuple):
    """`constant` checks an attribute, raising ValueError; `operand` converts a variable's value at each call."""

    constant: Callable[[Any], Any]
    operand: Callable[[Any, torch.device], Any] | None = None
    is_data: bool = False


def _one_of(*allowed: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not isinstance(value, allowed):
            raise ValueError
        return value

    return check


def _list_of(*allowed: type) -> Callable[[Any], list[Any]]:
    return lambda value: [_one_of(*allowed)(item) for item in (value if isinstance(value, list) else [value])]


def _dtype(value: Any) -> torch.dtype | None:
    if value in (-1, "Undefined(ALL_DTYPE)", "undefined"):
        return None
    if not isinstance(value, int | str) or value not in DTYPES:
        raise ValueError
    return DTYPES[value]


def _among(options: tuple[Any, ...]) -> Callable[[Any], Any]:
    return lambda value: options[options.index(value)]


_KINDS: dict[Any, Kind] = {
    Tensor: Kind(_one_of(), tensor, is_data=True),
    Tensors: Kind(_one_of(), tensors, is_data=True),
    Any: Kind(lambda value: value, lambda value, device: value),
    Ints: Kind(_list_of(int), lambda value, device: [_whole(item) for item in numbers(value)]),
    Floats: Kind(_list_of(int, float), numbers),
    Scalar: Kind(_one_of(int, float), _scalar),
    int: Kind(_one_of(int), lambda value, device: _whole(number(value))),
    float: Kind(_one_of(int, float), number),
    bool: Kind(_among((False, True))),
    str: Kind(_one_of(str)),
    Sequence[str]: Kind(_list_of(str)),
    torch.dtype: Kind(_dtype),
}


def kind_of(annotation: Any) -> Kind:
    """How to fill a parameter with this annotation. A `Literal` lists the attribute values that are implemented."""
    if typing.get_origin(annotation) is Literal:
        return Kind(_among(typing.get_args(annotation)))
    if annotation not in _KINDS and typing.get_origin(annotation) in (typing.Union, types.UnionType):
        options = [option for option in typing.get_args(annotation) if option is not type(None)]
        return _KINDS[options[0] if len(options) == 1 else Scalar]
    return _KINDS[annotation]
