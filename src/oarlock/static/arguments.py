"""Take a call's arguments, or its results, apart into tensors and the rest."""

import dataclasses
import enum
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oarlock.layout import Mesh, Partial, Replicate, Shard
from oarlock.static import private
from oarlock.static.watch import VALUES, facts
from oarlock.tensor import DistTensor
from oarlock.tensor import random as spread_random

BY_VALUE = (*VALUES, enum.Enum, Mesh, Replicate, Shard, Partial)


@dataclasses.dataclass(frozen=True)
class Structure:
    """`records` describes each leaf of torch's tree: None, or the class and contents of an object that it leaves whole."""

    tree: Any
    records: tuple["tuple[type, Structure] | None", ...]

    def fill(self, leaves: Iterator[Any], plain: bool = False) -> Any:
        """With `plain`, dataclasses come back as dicts."""
        filled = []
        for record in self.records:
            value = next(leaves) if record is None else record[1].fill(leaves, plain)
            if record is not None and not plain:
                fields, value = value, object.__new__(record[0])
                vars(value).update(fields)
            filled.append(value)
        return private.tree_unflatten(filled, self.tree)


def flatten(value: Any) -> tuple[list[Any], Structure]:
    items, tree = private.tree_flatten(value)
    leaves: list[Any] = []
    records: list[tuple[type, Structure] | None] = []
    for item in items:
        if isinstance(item, Tensor) or not _is_record(item):
            leaves.append(item)
            records.append(None)
        else:
            inner, structure = flatten(vars(item))
            leaves += inner
            records.append((type(item), structure))
    return leaves, Structure(tree, tuple(records))


def _is_record(item: Any) -> bool:
    if isinstance(item, (type, torch.nn.Module, *BY_VALUE)) or not hasattr(item, "__dict__"):
        return False
    return dataclasses.is_dataclass(item) or isinstance(item, UserDict)


def argument_keys(args: tuple, kwargs: dict[str, Any]) -> tuple[list[Any], tuple[str, ...]]:
    """The leaves of a call, and for each tensor among them the keywords and dict keys that lead to it."""
    leaves, structure = flatten((args, dict(sorted(kwargs.items()))))
    paths = private.tree_flatten_with_path(structure.fill(iter(leaves), plain=True))[0]
    keys = [".".join(str(step.key) for step in path if hasattr(step, "key")) for path, _ in paths]
    return leaves, tuple(key for key, leaf in zip(keys, leaves, strict=True) if isinstance(leaf, Tensor))


def shard_of(tensor: Tensor) -> Tensor:
    return tensor._local if isinstance(tensor, DistTensor) else tensor


class Call:
    """Calls with equal keys can share a trace, as far as their arguments and torch's modes go."""

    def __init__(self, args: tuple, kwargs: dict[str, Any]) -> None:
        self.leaves, self.structure = flatten((args, dict(sorted(kwargs.items()))))
        self.keywords = list(kwargs)
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.shards = [shard_of(tensor) for tensor in self.tensors]
        firsts: dict[int, int] = {}
        repeats = tuple([firsts.setdefault(id(shard), i) for i, shard in enumerate(self.shards)])
        self.key = (self.structure, tuple(self.keywords), tuple(map(_key, self.leaves)), repeats, _modes())

    def rebuild(self, leaves: list[Any]) -> tuple[tuple, dict[str, Any]]:
        args, kwargs = self.structure.fill(iter(leaves))
        return args, {name: kwargs[name] for name in self.keywords}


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
