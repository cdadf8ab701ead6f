"""A global shape placed on a mesh, and the arithmetic that says which elements each rank holds."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from oarlock.errors import LayoutError, MeshError
from oarlock.layout.mesh import Mesh
from oarlock.layout.placements import REPLICATE, Partial, Placement, Replicate, Shard, dual

Placements = Sequence[Placement] | Mapping[str, Placement]
EVEN, UNEVEN = 0, -1


@dataclass(frozen=True)
class Layout:
    """Where several axes split one dimension, each splits the piece that the one before it in `order` left."""

    mesh: Mesh
    shape: tuple[int, ...]
    placements: tuple[Placement, ...]
    order: tuple[int, ...] = ()
    """The axes that shard, sorted by tensor dimension and then from outer to inner. By default in mesh order."""

    def __post_init__(self) -> None:
        dims = {axis: p.dim for axis, p in enumerate(self.placements) if isinstance(p, Shard)}
        axes = dict.fromkeys(axis for axis in (*self.order, *dims) if axis in dims)
        object.__setattr__(self, "order", tuple(sorted(axes, key=dims.__getitem__)))

    @cached_property
    def _hash(self) -> int:
        return hash((self.mesh, self.shape, self.placements, self.order))

    def __hash__(self) -> int:
        return self._hash

    @classmethod
    def replicated(cls, mesh: Mesh, shape: Iterable[int]) -> "Layout":
        return cls(mesh, tuple(shape), (REPLICATE,) * mesh.ndim)

    @classmethod
    def parse(cls, mesh: Mesh, shape: Iterable[int], placements: Placements) -> "Layout":
        """The layout that a user asked for, or an error that says why there is none."""
        shape = tuple(shape)
        layout = cls(mesh, shape, tuple(_place(p, shape) for p in read_placements(mesh, placements)))
        if misfit := layout.misfit():
            shard, size = misfit
            raise LayoutError(
                f"{shard} does not fit shape {list(shape)}: it must split {size} elements of dimension {shard.dim}, "
                f"which is no multiple of groups * unit = {shard.groups * shard.unit}. Change groups or unit."
            )
        return layout

    def resized(self, shape: tuple[int, ...]) -> "Layout":
        """The same placements of a shape with as many dimensions."""
        layout = object.__new__(Layout)
        layout.__dict__.update(
            mesh=self.mesh, shape=shape, placements=self.placements, order=self.order, splits=self.splits
        )
        return layout

    @cached_property
    def splits(self) -> tuple[tuple[tuple[int, Shard], ...], ...]:
        """For each tensor dimension, the axes that split it, outermost first."""
        shards = [(axis, p) for axis in self.order if isinstance(p := self.placements[axis], Shard)]
        return tuple(tuple(s for s in shards if s[1].dim == dim) for dim in range(len(self.shape)))

    @cached_property
    def is_whole(self) -> bool:
        """Whether every rank holds the full value."""
        return not any(
            parts > 1 and isinstance(p, Shard | Partial)
            for parts, p in zip(self.mesh.shape, self.placements, strict=True)
        )

    @cached_property
    def has_partial(self) -> bool:
        return any(isinstance(p, Partial) for p in self.placements)

    @property
    def has_empty_shard(self) -> bool:
        return any(0 in pieces and self.shape[shard.dim] > 0 for shard, _, pieces in self._cuts())

    @cached_property
    def largest(self) -> int:
        """The number of elements on the rank that holds the most."""
        return math.prod(self.local_shape((0,) * self.mesh.ndim))

    def evenness(self, dim: int) -> int:
        """How the length of a split dimension divides. Lengths with equal answers are resharded by the same steps.

        It is `EVEN`, `UNEVEN` for a plain split that leaves no rank empty, or else the length itself.
        """
        size, split, step = self.shape[dim], self.splits[dim], 1
        for axis, shard in split:
            step *= self.mesh.shape[axis] * shard.groups * shard.unit
        if size % step == 0:
            return EVEN
        is_plain = len(split) == 1 and step == self.mesh.shape[split[0][0]]
        return UNEVEN if is_plain and -(-size // step) * (step - 1) < size else size

    def misfit(self) -> tuple[Shard, int] | None:
        """A Shard, and a size that it would have to split but cannot."""
        return next(((shard, size) for shard, size, _ in self._cuts() if not shard.fits(size)), None)

    def _cuts(self) -> Iterator[tuple[Shard, int, set[int]]]:
        """Each Shard, each length that it splits on some rank, and the lengths of the pieces."""
        for whole, split in zip(self.shape, self.splits, strict=True):
            sizes = {whole}
            for axis, shard in split:
                parts = self.mesh.shape[axis]
                pieces = {size: {shard.length(size, parts, i) for i in range(parts)} for size in sizes}
                yield from ((shard, size, lengths) for size, lengths in pieces.items())
                sizes = set().union(*pieces.values())

    def local_shape(self, coordinate: Sequence[int]) -> tuple[int, ...]:
        shape = list(self.shape)
        for axis in self.order:
            shard: Any = self.placements[axis]
            shape[shard.dim] = shard.length(shape[shard.dim], self.mesh.shape[axis], coordinate[axis])
        return tuple(shape)

    def indices(self, dim: int, coordinate: Sequence[int]) -> np.ndarray:
        """The positions along `dim` that a rank holds, ascending. It costs the shard's length, not the dimension's."""
        size, spans = self.shape[dim], []
        for axis, shard in self.splits[dim]:
            start, length = shard.span(size, self.mesh.shape[axis], coordinate[axis])
            spans.append((start, length, size // shard.groups))
            size = shard.groups * length
        positions = np.arange(size, dtype=np.int64)
        for start, length, period in reversed(spans if size else []):
            positions = positions // length * period + start + positions % length
        return positions

    def with_placement(self, axis: int, placement: Placement) -> "Layout":
        """A new Shard goes innermost."""
        placements = (*self.placements[:axis], placement, *self.placements[axis + 1 :])
        return replace(self, placements=placements, order=(*(a for a in self.order if a != axis), axis))

    def map(self, change: Callable[[Placement], Placement]) -> "Layout":
        return replace(self, placements=tuple(change(p) for p in self.placements))

    def dual(self) -> "Layout":
        """The layout in which autograd holds this value's gradient."""
        return self.map(dual)

    def on_parent(self) -> "Layout":
        """Ranks disagree on a sub-mesh's members, but all can call its tensor replicated over the parent's others."""
        mesh, parent = self.mesh, self.mesh.parent
        if parent is None:
            return self
        placed = tuple(self.placements[mesh.axis(name)] if name in mesh.names else REPLICATE for name in parent.names)
        return Layout(parent, self.shape, placed, tuple(parent.axis(mesh.names[axis]) for axis in self.order))

    def reduced(self) -> "Layout":
        """The same shards with partial values reduced: also the layout in which a user sees this value's gradient."""
        return self.map(lambda p: p if isinstance(p, Shard) else REPLICATE)


def read_placements(mesh: Mesh, placements: Placements) -> tuple[Placement, ...]:
    """One placement an axis, from a list or from a dict by name."""
    if not isinstance(mesh, Mesh):
        raise MeshError(f"expected a ProcessMesh, got {mesh!r}. Make one with ol.ProcessMesh or ol.init_mesh.")
    if isinstance(placements, Mapping):
        by_axis = {mesh.axis(name): placement for name, placement in placements.items()}
        placements = [by_axis.get(axis, REPLICATE) for axis in range(mesh.ndim)]
    if not isinstance(placements, list | tuple) or not all(
        isinstance(p, Replicate | Shard | Partial) for p in placements
    ):
        raise LayoutError(
            f"{placements!r} is not a list of placements. Give ol.Replicate(), ol.Shard(dim) or ol.Partial() for each "
            f"mesh dimension, in a list, or in a dict such as {{{mesh.names[0]!r}: ol.Shard(0)}}."
        )
    if len(placements) != mesh.ndim:
        raise LayoutError(
            f"got {len(placements)} placements, {list(placements)}, for a mesh with {mesh.ndim} dimensions, "
            f"{mesh.dim_names}. Give one for each mesh dimension, or a dict by name."
        )
    reductions = {p.op for p in placements if isinstance(p, Partial)}
    if len(reductions) > 1 and reductions != {"sum", "avg"}:
        raise LayoutError(f"the value of {list(placements)} depends on which is reduced first. Use one reduction.")
    return tuple(placements)


def _place(placement: Placement, shape: tuple[int, ...]) -> Placement:
    if not isinstance(placement, Shard):
        return placement
    ndim = len(shape)
    if not -ndim <= placement.dim < ndim:
        fix = f"Use a dimension from {-ndim} to {ndim - 1}." if ndim else "Use Replicate() for a scalar."
        raise LayoutError(f"{placement} is out of range for a tensor of shape {list(shape)}. {fix}")
    return replace(placement, dim=placement.dim % ndim)
