"""Flatten split rows and a split sequence into tokens, and back, with no communication.

The rule carries each axis's split across a reshape by itself, so it cannot put two of them in one dimension. Here each
axis is carried across the reshape of the piece that the axes before it have left.
"""

import itertools
from collections.abc import Sequence

from oarlock.layout import REPLICATE, SUM, Layout, Shard, find_route
from oarlock.rules.shapes import Reshape, carried_splits
from oarlock.tensor.dispatch.op_plan import OpPlan, PlanRequest
from oarlock.tensor.sequence import layouts

Shape = tuple[int, ...]


def plan(request: PlanRequest) -> OpPlan | None:
    call, source = request.reading.call, request.layouts[0]
    axes = [axis for axis in source.order if source.mesh.shape[axis] > 1]
    if len(axes) < 2 or not isinstance(request.reading.factors, Reshape) or call.out.numel() == 0:
        return None
    pending = {placement for placement in source.placements if not isinstance(placement, Shard)} - {REPLICATE, SUM}
    usual = request.solve(request.layouts)
    if pending or source.has_empty_shard or usual is None or not find_route(source, usual.inputs[0]).steps:
        return None
    nestings = [layouts.axes_of(source, dim) for dim in range(len(source.shape))]
    for order in itertools.permutations(axes):
        is_outer_first = all([axis for axis in order if axis in nesting] == nesting for nesting in nestings)
        if is_outer_first and (output := _carry(source, tuple(call.out.shape), order)):
            return layouts.plan_with(request, [source], output)
    return None


def _carry(source: Layout, shape: Shape, order: Sequence[int]) -> Layout | None:
    output = Layout(source.mesh, shape, tuple(REPLICATE if isinstance(p, Shard) else p for p in source.placements))
    pieces = {(source.shape, shape)}
    for axis in order:
        shard, parts = source.placements[axis], source.mesh.shape[axis]
        assert isinstance(shard, Shard)
        offers = [
            [b for a, b in carried_splits(old, new, shard, parts) if a == shard.canonical(old[shard.dim], parts)]
            for old, new in sorted(pieces)
        ]
        if (after := next((offer for offer in offers[0] if all(offer in others for others in offers)), None)) is None:
            return None
        output = output.with_placement(axis, after)
        pieces = {
            (_piece(old, shard, parts, index), _piece(new, after, parts, index))
            for old, new in pieces
            for index in range(parts)
        }
    return output


def _piece(shape: Shape, shard: Shard, parts: int, index: int) -> Shape:
    return (*shape[: shard.dim], shard.length(shape[shard.dim], parts, index), *shape[shard.dim + 1 :])
