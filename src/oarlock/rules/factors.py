"""What a rule says of one call: which dimensions of the operands and results are one and the same factor.

Splitting a factor splits every dimension that carries it. That is legal if the factor passes through to every result,
or is summed (the results are Partial), or is merged (the rule's kernel communicates, and the results are whole).
Any other factor, and any dimension labelled None, must be whole.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from oarlock.layout import FANNED, REPLICATE, SUM, Placement, Shard
from oarlock.rules.call import Call

Labels = Sequence[Hashable]


@dataclass(frozen=True)
class Within:
    """The label of a dimension that reads as `[outer, factor, inner]`."""

    factor: Hashable
    outer: int = 1
    inner: int = 1


@dataclass(frozen=True)
class Option:
    """One legal way to place the operands and results along one axis."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    factor: Hashable = None


@dataclass
class Factors:
    inputs: Mapping[Tensor, Labels]
    """An operand that is left out is whole."""
    outputs: Sequence[Labels]
    """One entry for each result, or a single one for them all."""
    summed: Collection[Hashable] = ()
    merged: Collection[Hashable] = ()
    added: Tensor | None = None
    """An operand that is added to a sum, so must be counted once."""
    linear: Sequence[Tensor] = ()
    """If all of these are partial sums, so is the result."""
    kernel: str | Callable[[Any], Any] | None = None
    """What runs on the shards, where the operation itself would not do: a builder of `local_kernels`, or its name."""
    empty_ok: bool = False
    """Whether the operation is known to run, and to build the same graph, on an empty shard."""

    def options(self, call: Call, operand: Tensor, shard: Shard, parts: int) -> Iterator[Option]:
        """The options that keep `operand` split along the dimension that `shard` splits."""
        if operand in self.inputs:
            yield from self._splitting(call, self.inputs[operand][shard.dim], shard)

    def options_giving(self, call: Call, result: int, shard: Shard, parts: int) -> Iterator[Option]:
        """The options under which that result is split along the dimension that `shard` splits."""
        labels = self.outputs[result if len(self.outputs) > 1 else 0]
        if shard.dim < len(labels):
            yield from self._splitting(call, labels[shard.dim], shard)

    def _splitting(self, call: Call, label: Hashable, shard: Shard) -> Iterator[Option]:
        if label is None:
            return
        own = _within(label)
        outputs = list(self.outputs) * len(call.outputs) if len(self.outputs) == 1 else self.outputs
        tensors = [*((t, self.inputs.get(t, ())) for t in call.operands), *zip(call.outputs, outputs, strict=True)]
        carriers = [_carriers(labels, own.factor) for _, labels in tensors]
        sizes = {
            t.shape[dim] / (at.outer * at.inner)
            for (t, _), found in zip(tensors, carriers, strict=True)
            for dim, at in found
        }
        if len(sizes) > 1 or any(len(found) > 1 for found in carriers):
            return
        groups, unit = 1, 1
        if shard.groups % own.outer == 0:
            groups, unit = shard.groups // own.outer, shard.unit // math.gcd(shard.unit, own.inner)
        split = [next((Shard(d, groups * at.outer, unit * at.inner) for d, at in found), None) for found in carriers]
        ins, outs = split[: len(call.operands)], split[len(call.operands) :]
        summed = own.factor in self.summed
        results: tuple[Placement, ...]
        if summed or own.factor in self.merged:
            results = (SUM if summed else REPLICATE,) * len(outs)
        elif all(outs):
            results = tuple(shard for shard in outs if shard)
        else:
            return
        rest = [SUM if summed and t is self.added else FANNED for t in call.operands]
        yield Option(tuple(s or other for s, other in zip(ins, rest, strict=True)), results, own.factor)


def _within(label: Hashable) -> Within:
    return label if isinstance(label, Within) else Within(label)


def _carriers(labels: Labels, factor: Hashable) -> list[tuple[int, Within]]:
    return [(dim, at) for dim, at in enumerate(map(_within, labels)) if at.factor == factor]


def all_but(ndim: int, whole: Collection[int] = ()) -> list[Hashable]:
    """Label each dimension by its position, except those that must be whole."""
    return [None if dim in whole else dim for dim in range(ndim)]


def broadcast(shape: Sequence[int], result: Sequence[int], labels: Labels | None = None) -> list[Hashable]:
    """The labels of an operand that is broadcast to `result`. A dimension that is stretched has none."""
    labels = range(len(result)) if labels is None else labels
    offset = len(result) - len(shape)
    return [
        labels[dim + offset] if dim + offset >= 0 and size == result[dim + offset] else None
        for dim, size in enumerate(shape)
    ]


def padded(labels: Labels, tensor: Tensor) -> list[Hashable]:
    """`labels` for the leading dimensions, and the rest whole."""
    return [*labels, *[None] * (tensor.ndim - len(labels))]
