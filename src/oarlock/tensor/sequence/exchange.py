"""Move runs of positions among the ranks that split a sequence: to whoever wants them, or round a ring."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.layout import Layout

Runs = Sequence[range]
"""The positions that one rank holds, in the order in which it holds them."""


def _like(tensor: Tensor, dim: int, length: int) -> list[int]:
    shape = list(tensor.shape)
    shape[dim] = length
    return shape


def length_of(runs: Runs) -> int:
    return sum(map(len, runs))


def placed_runs(runs: Runs) -> Iterator[tuple[int, range]]:
    """Each run, with where it starts in the rank's own tensor."""
    offset = 0
    for run in runs:
        yield offset, run
        offset += len(run)


def runs_of(layout: Layout, dim: int, axes: Sequence[int]) -> list[Runs]:
    """What each member of a `Ring` holds of a dimension that has no groups. It is the same in all rings of a mesh."""
    runs = [range(layout.shape[dim])]
    for axis in axes:
        shard: Any = layout.placements[axis]
        parts = layout.mesh.shape[axis]
        spans = [(run, shard.span(len(run), parts, index)) for run in runs for index in range(parts)]
        runs = [run[start : start + length] for run, (start, length) in spans]
    return [[run] for run in runs]


class Ring:
    """This rank and those that differ from it along `axes` alone, in the order of the sequence."""

    def __init__(self, layout: Layout, axes: Sequence[int]) -> None:
        self.group = comm.group_of(layout.mesh.submesh(axes, comm.rank()).ranks)
        self.size, self.index = self.group.size, self.group.index

    def pass_on(self, block: Tensor, length: int) -> Tensor:
        """Give the next rank a block of rows, and return the previous one's, which has `length` of them."""
        received = block.new_empty(_like(block, -2, length))
        outs, ins = [block.new_empty(0)] * self.size, [block.new_empty(0)] * self.size
        outs[self.index - 1], ins[(self.index + 1) % self.size] = received, block
        self.group.all_to_all_into(outs, ins)
        return received

    def circulate(self, blocks: list[Tensor], held: Sequence[Runs]) -> Iterator[tuple[int, list[Tensor]]]:
        """Each rank's index and blocks in turn, beginning with this one's."""
        for step in range(self.size):
            owner = (self.index - step) % self.size
            if step:
                blocks = [self.pass_on(block, length_of(held[owner])) for block in blocks]
            yield owner, blocks


class _Move(NamedTuple):
    source: int
    target: int
    source_start: int
    target_start: int
    length: int


def _moves(held: Sequence[Runs], wanted: Sequence[Runs], members: Sequence[tuple[int, int]]) -> Iterator[_Move]:
    for source, target in members:
        for offset, have in placed_runs(held[source]):
            for place, want in placed_runs(wanted[target]):
                if shared := range(max(have.start, want.start), min(have.stop, want.stop)):
                    starts = offset + shared.start - have.start, place + shared.start - want.start
                    yield _Move(source, target, *starts, len(shared))


def stays_local(held: Sequence[Runs], wanted: Sequence[Runs]) -> bool:
    """Whether no rank wants a position that another holds."""
    members = range(len(held))
    return not any(_moves(held, wanted, [(a, b) for a in members for b in members if a != b]))


class Exchange:
    """Give each rank the positions that it wants along one dimension. Backward is the exchange the other way.

    Gradients add up where several ranks want a position, unless `is_replicated` says that they all have the same one.
    """

    def __init__(self, ring: Ring, held: Sequence[Runs], wanted: Sequence[Runs], is_replicated: bool = False) -> None:
        self.ring = ring
        self.transposed: Exchange = object.__new__(Exchange)
        self.transposed.ring, self.transposed.transposed = ring, self
        communicates = not stays_local(held, wanted)
        self._prepare(held, wanted, communicates)
        self.transposed._prepare(wanted, held, communicates and not is_replicated)

    def _prepare(self, held: Sequence[Runs], wanted: Sequence[Runs], communicates: bool) -> None:
        own, members = self.ring.index, range(self.ring.size)
        self._length, self._communicates = length_of(wanted[own]), communicates
        self._kept = list(_moves(held, wanted, [(own, own)]))
        self._sent = [list(_moves(held, wanted, [(own, other)] * (other != own))) for other in members]
        self._received = [list(_moves(held, wanted, [(other, own)] * (other != own))) for other in members]
        arrivals = [*self._kept, *(move for moves in self._received if communicates for move in moves)]
        ends = sorted((move.target_start, move.target_start + move.length) for move in arrivals)
        self._overlaps = any(start < stop for (_, stop), (start, _) in itertools.pairwise(ends))
        self._covers = not self._overlaps and sum(move.length for move in arrivals) == self._length

    def __call__(self, local: Tensor, dim: int, fill: Any = 0) -> Tensor:
        """Positions that nobody holds get `fill`."""
        return _differentiable(local, self, dim, fill)

    def run(self, local: Tensor, dim: int, fill: Any) -> Tensor:
        pieces = [(move, local.narrow(dim, move.source_start, move.length)) for move in self._kept]
        if self._communicates:
            ins = [self._packed(local, dim, moves) for moves in self._sent]
            outs = [local.new_empty(_like(local, dim, sum(m.length for m in moves))) for moves in self._received]
            self.ring.group.all_to_all_into(outs, ins)
            for moves, out in zip(self._received, outs, strict=True):
                pieces += zip(moves, out.split([move.length for move in moves], dim) if moves else (), strict=True)
        shape = _like(local, dim, self._length)
        result = local.new_empty(shape) if self._covers else local.new_full(shape, fill)
        for move, piece in pieces:
            place = result.narrow(dim, move.target_start, move.length)
            place.add_(piece) if self._overlaps else place.copy_(piece)
        return result

    @staticmethod
    def _packed(local: Tensor, dim: int, moves: list[_Move]) -> Tensor:
        pieces = [local.narrow(dim, move.source_start, move.length) for move in moves] or [local.narrow(dim, 0, 0)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, exchange: Exchange, dim: int, fill: Any) -> Tensor:
        ctx.exchange, ctx.dim = exchange, dim
        with _torch.dispatch.outside_selective_checkpoint():
            return exchange.run(local, dim, fill)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.exchange.transposed(grad, ctx.dim), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return ctx.exchange(tangent, ctx.dim)


_differentiable = _torch.autograd.native_apply(_Exchange)
