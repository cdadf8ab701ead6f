"""Slices, padding and convolutions along a split sequence: ranks exchange the few positions at their edges (a halo).

This is how a loss shifts its labels or its logits by one token, and how a layer mixes a token with those before it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.layout import FANNED, Layout
from oarlock.tensor.dispatch.local_kernels import Site
from oarlock.tensor.dispatch.op_plan import OpPlan, PlanRequest
from oarlock.tensor.sequence import layouts
from oarlock.tensor.sequence.exchange import Exchange, Ring, Runs, runs_of, stays_local


def _sequence_of(layout: Layout) -> tuple[int, list[int]] | None:
    """The dimension that "cp" splits, and its axes, if each rank holds one run of it."""
    for dim, split in enumerate(layout.splits):
        if (axes := layouts.context_axes(layout, dim)) and all(shard.groups == 1 for _, shard in split):
            return None if layout.has_empty_shard or 0 in layout.shape else (dim, axes)
    return None


def _with_splits(layout: Layout, source: Layout, axes: Sequence[int]) -> Layout:
    for axis in axes:
        layout = layout.with_placement(axis, source.placements[axis])
    return layout


def _shifted(whole: Layout, dim: int, axes: list[int], start: int) -> tuple[Layout, list[Runs]]:
    """The layout of a result that begins at the operand's `start`, and what each rank wants of the operand.

    One that is too short for every rank to have a piece stays whole.
    """
    if (output := layouts.split(whole, axes, dim)).has_empty_shard:
        return whole, [[range(start, start + whole.shape[dim])]] * math.prod(whole.mesh.shape[a] for a in axes)
    return output, [[range(run.start + start, run.stop + start)] for (run,) in runs_of(output, dim, axes)]


def _slices(request: PlanRequest) -> list | None:
    """The call as a subscript without an ellipsis, if it is one of slices, numbers and None."""
    call, ndim = request.reading.call, request.reading.call.x.ndim
    if call.name == "narrow":
        if len(call.operands) > 1:
            return None
        dim = call["dim"] % ndim
        start = call["start"] + call.x.shape[dim] * (call["start"] < 0)
        return [slice(start, start + call["length"]) if d == dim else slice(None) for d in range(ndim)]
    items = list(call.args[1]) if isinstance(call.args[1], tuple) else [call.args[1]]
    if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
        return None
    at, used = items.index(...) if ... in items else len(items), sum(type(item) in (int, slice) for item in items)
    return [*items[:at], *[slice(None)] * (ndim - used), *items[at + 1 :]]


def plan_slice(request: PlanRequest) -> OpPlan | None:
    source = request.layouts[request.reading.call.position(request.reading.call.x)]
    if (sequence := _sequence_of(source)) is None or (items := _slices(request)) is None:
        return None
    dim, axes = sequence
    at = [i for i, item in enumerate(items) if item is not None][dim]
    if type(items[at]) is not slice:
        return None
    size, out_dim = source.shape[dim], sum(type(item) is not int for item in items[:at])
    taken = range(size)[items[at]]
    # Short slices from the middle come from loops, which one cached gather serves better.
    is_shift = taken.start == 0 or taken.stop == size or 2 * len(taken) > size
    if taken.step != 1 or not is_shift or len(taken) == size or request.reading.call.out.numel() == 0:
        return None
    if (rest := layouts.solve_rest(request, axes)) is None:
        return None
    operand = _with_splits(rest[0][0], source, axes)
    held, (output, wanted) = runs_of(operand, dim, axes), _shifted(rest[1], out_dim, axes, taken.start)
    others, is_local = (*items[:at], slice(None), *items[at + 1 :]), stays_local(held, wanted)

    def build(site: Site) -> layouts.Kernel:
        ring = Ring(operand, axes)
        if is_local:
            (have,), (want,) = held[ring.index], wanted[ring.index]
            return lambda x: x[others].narrow(out_dim, want.start - have.start, len(want))
        exchange = Exchange(ring, held, wanted, is_replicated=output is rest[1])
        return lambda x: exchange(x[others], out_dim)

    return layouts.plan_with(request, [operand], output, build, copies=not is_local)


def plan_write(request: PlanRequest) -> OpPlan | None:
    """`x[:, t] = y`, as a recurrence fills its result, and `x[:, a:b] = 0`. Only those who hold the positions write."""
    call, target = request.reading.call, request.layouts[0]
    if (sequence := _sequence_of(target)) is None or target.has_partial or (items := _slices(request)) is None:
        return None
    (dim, axes), number = sequence, call.args[2] if len(call.operands) == 1 else None
    at = [i for i, item in enumerate(items) if item is not None][dim]
    taken, out_dim = range(target.shape[dim])[items[at]], sum(type(item) is not int for item in items[:at])
    if isinstance(taken, range) and (number is None or taken.step != 1 or len(taken) == target.shape[dim]):
        return None
    if (rest := layouts.solve_rest(request, axes)) is None or _with_splits(rest[1], target, axes) != target:
        return None
    others, run = (
        (*items[:at], slice(None), *items[at + 1 :]),
        taken if isinstance(taken, range) else range(taken, taken + 1),
    )

    def build(site: Site) -> layouts.Kernel:
        (have,) = runs_of(target, dim, axes)[Ring(target, axes).index]
        own = slice(max(run.start - have.start, 0), max(run.stop - have.start, 0))

        def kernel(x: Tensor, value: Any = number) -> Any:
            # The others write to nothing, and so build the same graph.
            x[others].movedim(out_dim, 0)[own] = value

        return kernel

    values = [layouts.placed(value, axes, FANNED) for value in rest[0][1:]]
    return layouts.plan_with(request, [target, *values], target, build)


def plan_pad(request: PlanRequest) -> OpPlan | None:
    call, source = request.reading.call, request.layouts[0]
    if (sequence := _sequence_of(source)) is None or call.get("mode", "constant") != "constant":
        return None
    (dim, axes), amounts, fill = sequence, list(call["pad"]), call["value"] or 0
    at = 2 * (call.x.ndim - 1 - dim)
    if not any(amounts[at : at + 2]) or call.out.numel() == 0 or (rest := layouts.solve_rest(request, axes)) is None:
        return None
    operand = _with_splits(rest[0][0], source, axes)
    output, wanted = _shifted(rest[1], dim, axes, -amounts[at])
    amounts[at : at + 2] = 0, 0

    def build(site: Site) -> layouts.Kernel:
        exchange = Exchange(Ring(operand, axes), runs_of(operand, dim, axes), wanted, is_replicated=output is rest[1])
        return lambda x: exchange(F.pad(x, amounts, value=fill) if any(amounts) else x, dim, fill)

    return layouts.plan_with(request, [operand], output, build)


def plan_convolution(request: PlanRequest) -> OpPlan | None:
    call, source = request.reading.call, layouts.operand_layouts(request)[0]
    x, weight = call.tensors[:2]
    if (sequence := _sequence_of(source)) is None or sequence[0] != x.ndim - 1 or isinstance(call["padding"], str):
        return None
    axes = sequence[1]
    # ZeRO's shards of the weight are gathered here and kept for backward, which pays only beside a larger input.
    if not request.layouts[call.position(weight)].is_whole and weight.numel() > x.numel():
        return None
    if (rest := layouts.solve_rest(request, axes)) is None or rest[1].has_partial:
        return None
    operand, output = _with_splits(rest[0][0], source, axes), layouts.split(rest[1], axes, -1)
    if output.has_empty_shard:
        return None
    stride, padding, dilation = (_one(call[name]) for name in ("stride", "padding", "dilation"))
    reach = dilation * (weight.shape[-1] - 1) + 1
    wanted = [
        [range(run[0] * stride - padding, run[-1] * stride - padding + reach)] for (run,) in runs_of(output, -1, axes)
    ]

    def build(site: Site) -> layouts.Kernel:
        exchange, groups = Exchange(Ring(operand, axes), runs_of(operand, -1, axes), wanted), call["groups"]
        return lambda x, weight, bias=None: torch.conv1d(exchange(x, -1), weight, bias, stride, 0, dilation, groups)

    inputs = [operand, *(layouts.placed(at, axes, FANNED) for at in rest[0][1:])]
    return layouts.plan_with(request, inputs, output, build)


def _one(value: int | Sequence[int]) -> int:
    return value[0] if isinstance(value, Sequence) else value
