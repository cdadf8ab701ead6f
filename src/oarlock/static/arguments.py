"""Take a call's arguments, or its results, apart into tensors and the rest."""

import dataclasses
import enum
import inspect
import zlib
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock.layout import Mesh, Partial, Replicate, Shard
from oarlock.static import private
from oarlock.static.watch import VALUES, facts
from oarlock.tensor import DistTensor
from oarlock.tensor import random as spread_random

BY_VALUE = (*VALUES, enum.Enum, Mesh, Replicate, Shard, Partial, torch.Size)
_WHOLE = (Tensor, *BY_VALUE, type, torch.nn.Module)


class Structure(NamedTuple):
    """A leaf has no `kind`. Any other is tuple, list, dict, a dataclass, or torch's description of one container."""

    kind: Any = None
    keys: tuple | None = None
    children: tuple["Structure", ...] = ()

    def fill(self, leaves: Iterator[Any], plain: bool = False) -> Any:
        """With `plain`, only tuples, lists and dicts are made."""
        kind, keys = self.kind, self.keys
        if kind is None:
            return next(leaves)
        items = [child.fill(leaves, plain) for child in self.children]
        if kind is tuple or kind is list:
            return kind(items)
        if kind is dict or plain:
            return tuple(items) if keys is None else dict(zip(keys, items, strict=True))
        if not isinstance(kind, type):
            return private.tree_unflatten(items, kind)
        record: Any = object.__new__(kind)
        vars(record).update(zip(keys or (), items, strict=True))
        return record

    def paths(self, prefix: str = "") -> Iterator[str]:
        """For each leaf, the keys that lead to it."""
        if self.kind is None:
            yield prefix.removeprefix(".")
        for i, child in enumerate(self.children):
            yield from child.paths(prefix if self.keys is None else f"{prefix}.{self.keys[i]}")


_LEAF = Structure()


def flatten(value: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves)


def _flatten(value: Any, leaves: list[Any]) -> Structure:
    kind: Any = type(value)
    keys, items = None, None
    if kind is tuple or kind is list:
        items = value
    elif kind is dict:
        keys, items = tuple(value), value.values()
    elif not isinstance(value, _WHOLE):
        parts, tree = private.tree_flatten(value, lambda part: part is not value)
        if not tree.is_leaf():
            kind, keys, items = tree, tuple(value) if isinstance(value, Mapping) else None, parts
        elif hasattr(value, "__dict__") and (dataclasses.is_dataclass(value) or isinstance(value, UserDict)):
            keys, items = tuple(vars(value)), vars(value).values()
    if items is None:
        leaves.append(value)
        return _LEAF
    return Structure(kind, keys, tuple([_flatten(item, leaves) for item in items]))


def argument_keys(args: tuple, kwargs: dict[str, Any]) -> tuple[list[Any], tuple[str, ...]]:
    """The leaves of a call, and for each tensor among them the keywords and dict keys that lead to it."""
    leaves, structure = flatten((args, kwargs))
    return leaves, tuple(key for key, leaf in zip(structure.paths(), leaves, strict=True) if isinstance(leaf, Tensor))


def constants_of(args: tuple, kwargs: dict[str, Any]) -> tuple[str, ...]:
    """A call's leaves that are no tensors, as text. Those by position come first, and the others by their keys."""
    leaves, structure = flatten((args, kwargs))
    found = [(key, leaf) for key, leaf in zip(structure.paths(), leaves, strict=True) if not isinstance(leaf, Tensor)]
    return tuple(f"{key}={_text(leaf)}" if key else _text(leaf) for key, leaf in sorted(found, key=lambda x: x[0]))


def _text(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray):  # its repr leaves out digits and elements
        return f"<NumPy {leaf.dtype}{list(leaf.shape)} with checksum {zlib.crc32(leaf.tobytes()):08x}>"
    return repr(leaf)


def parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(getattr(function, "forward", function)).parameters)
    except (TypeError, ValueError):
        return ()


def in_order(kwargs: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Keywords as the function declares them, since that is the order in which its program takes them by position."""
    return kwargs if len(kwargs) < 2 else {name: kwargs[name] for name in names if name in kwargs} | kwargs


def shard_of(tensor: Tensor) -> Tensor:
    return tensor._local if isinstance(tensor, DistTensor) else tensor


class Call:
    """Calls with equal keys can share a trace, as far as their arguments and torch's modes go."""

    def __init__(self, args: tuple, kwargs: dict[str, Any]) -> None:
        self.leaves, self.structure = flatten((args, kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.shards = [shard_of(tensor) for tensor in self.tensors]
        firsts: dict[int, int] = {}
        repeats = tuple([firsts.setdefault(id(shard), i) for i, shard in enumerate(self.shards)])
        self.key = (self.structure, tuple(map(_key, self.leaves)), repeats, _modes())

    def rebuild(self, leaves: list[Any]) -> tuple[tuple, dict[str, Any]]:
        return self.structure.fill(iter(leaves))


def _key(leaf: Any) -> Any:
    if isinstance(leaf, DistTensor):
        return leaf._spec, leaf._link is None, facts(leaf._local)
    if isinstance(leaf, Tensor):
        return facts(leaf)
    if isinstance(leaf, float):
        return type(leaf), leaf.hex()
    return (type(leaf), leaf) if isinstance(leaf, BY_VALUE) else id(leaf)


def _modes() -> tuple:
    casts = private.any_autocast() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")
    )
    grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return grad, casts, torch.get_default_dtype(), spread_random._Mode.exact
