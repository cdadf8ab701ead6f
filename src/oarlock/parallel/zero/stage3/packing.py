"""Where each rank's piece lies in a gathered weight, and in a buffer that several weights share for one collective."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import comm
from oarlock.layout import Step

BATCH_BYTES = 16 << 20
"""The most that is gathered ahead at a time, unless one weight is larger."""
LARGE_BYTES = 4 << 20
"""From this size, packing a tensor costs more than a collective of its own."""
LARGE_ON_HOST_BYTES = 256 << 10
"""The same in shared memory, where calls are cheap, for a tensor that would otherwise not be copied at all."""


def overlaps(group: comm.Group, device: torch.device) -> bool:
    """Whether its collectives can run beside computation. In shared memory they take the very cores that compute."""
    return device.type != "cpu" or group.transport not in (None, "shared memory")


class Tiling:
    """All-gathers along one or more mesh dimensions, as one collective of all the ranks that they involve."""

    def __init__(self, steps: Sequence[Step]) -> None:
        whole = steps[-1].after
        mesh, self.axes = whole.mesh, sorted(step.axis for step in steps)
        self.group = comm.group_of(mesh.submesh(self.axes, comm.rank()).ranks)
        self.shape = whole.local_shape(mesh.coordinate(comm.rank()) or ())
        self.elements = whole.largest
        """Those of the fullest rank's gathered tensor, so that all ranks decide alike by it."""
        self.key = f"{whole.shape} {whole.placements} {steps[0].before.placements} {steps[0].before.order}"
        self._boxes = [self._box(steps, mesh.coordinate(rank)) for rank in self.group.ranks]
        self.shapes = [tuple(side.stop - side.start for side in box) for box in self._boxes]
        self.sizes = list(map(math.prod, self.shapes))
        shard: Any = steps[0].before.placements[steps[0].axis]
        self.even_dim: int | None = shard.dim if len(steps) == len(set(self.shapes)) == 1 else None
        """Set if the pieces are equal slices of one dimension."""

    @staticmethod
    def of(steps: Sequence[Step]) -> "Tiling | None":
        """None unless the route does nothing but gather, and each piece is one box."""
        shards: list[Any] = [step.before.placements[step.axis] for step in steps if step.kind == "all_gather"]
        return Tiling(steps) if 0 < len(steps) == len(shards) and all(s.groups == 1 for s in shards) else None

    def _box(self, steps: Sequence[Step], coordinate: Any) -> tuple[slice, ...]:
        box = [slice(0, size) for size in self.shape]
        for step in reversed(steps):
            shard: Any = step.before.placements[step.axis]
            side = box[shard.dim]
            start, length = shard.span(side.stop - side.start, step.before.mesh.shape[step.axis], coordinate[step.axis])
            box[shard.dim] = slice(side.start + start, side.start + start + length)
        return tuple(box)

    def pieces(self, whole: Tensor) -> list[Tensor]:
        return [whole[box] for box in self._boxes]

    def gather(self, shard: Tensor, async_op: bool = False) -> tuple[Tensor, Any]:
        """The whole, and the `Work` that fills it."""
        whole = shard.new_empty(self.shape)
        return whole, self.group.all_gather_into(self.pieces(whole), shard, async_op)


class Pack:
    """A buffer with a row for each member of a group, which holds that member's pieces of several tensors."""

    def __init__(self, parts: Sequence[tuple[Tiling, torch.dtype]], like: Tensor) -> None:
        self._parts, self._group = parts, parts[0][0].group
        dtypes = {dtype for _, dtype in parts}
        unit = parts[0][1] if len(dtypes) == 1 else torch.uint8
        self._starts: dict[int, list[int]] = {}
        self._widths = [dtype.itemsize // unit.itemsize for _, dtype in parts]
        ends = [0] * self._group.size
        # The widest come first, and rows are padded to them, so that every piece is aligned.
        for i in sorted(range(len(parts)), key=lambda i: -self._widths[i]):
            self._starts[i] = ends
            ends = [end + size * self._widths[i] for end, size in zip(ends, parts[i][0].sizes, strict=True)]
        lengths = [end + -end % max(self._widths) for end in ends]
        buffer = like.new_empty(sum(lengths), dtype=unit)
        self.rows = list(buffer.split_with_sizes(lengths))
        is_even = all(tiling.even_dim is not None for tiling, _ in parts)
        self._table = buffer.view(len(lengths), lengths[0]) if is_even else None

    def piece(self, i: int, member: int, row: Tensor | None = None) -> Tensor:
        """Of the `i`th tensor, in this member's row or in one that is laid out like it."""
        return self._cut(i, member, self.rows[member] if row is None else row)

    def _cut(self, i: int, member: int, rows: Tensor) -> Tensor:
        tiling, dtype = self._parts[i]
        flat = rows.narrow(-1, self._starts[i][member], tiling.sizes[member] * self._widths[i])
        return (flat if flat.dtype is dtype else flat.view(dtype)).view(*rows.shape[:-1], *tiling.shapes[member])

    def pairs(self, i: int, whole: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of the buffer, each with the part of the `i`th tensor that it stands for."""
        tiling = self._parts[i][0]
        if self._table is None or (dim := tiling.even_dim) is None:
            return [(self.piece(i, member), piece) for member, piece in enumerate(tiling.pieces(whole))]
        stacked = whole.unflatten(dim, (self._group.size, tiling.shapes[0][dim])).movedim(dim, 0)
        return [(self._cut(i, 0, self._table), stacked)]
