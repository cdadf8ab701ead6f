"""Take a call's arguments, or its results, apart into tensors and the rest."""

import enum
import inspect
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch
from oarlock.layout import Mesh, Partial, Replicate, Shard
from oarlock.static.tracing.guards.reachable import VALUES, metadata
from oarlock.tensor import DistTensor
from oarlock.tensor.local import is_linked, shard_of, spec_of
from oarlock.tensor.ops import random

BY_VALUE = (*VALUES, enum.Enum, Mesh, Replicate, Shard, Partial, torch.Size)
_WHOLE = (Tensor, *BY_VALUE, type, torch.nn.Module)


def flatten(value: Any) -> tuple[list[Any], _torch.tree.Structure]:
    return _torch.tree.flatten(value, _WHOLE)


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


class CallArguments:
    """One call's arguments, flattened. Calls with equal keys can share a trace, if its guards hold too."""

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
        return spec_of(leaf), is_linked(leaf), metadata(shard_of(leaf))
    if isinstance(leaf, Tensor):
        return metadata(leaf)
    if isinstance(leaf, float):
        return type(leaf), leaf.hex()
    return (type(leaf), leaf) if isinstance(leaf, BY_VALUE) else id(leaf)


def _modes() -> tuple:
    casts = _torch.dispatch.any_autocast() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")
    )
    grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return grad, casts, torch.get_default_dtype(), random._Mode.exact
