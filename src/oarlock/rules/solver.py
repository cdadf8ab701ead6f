"""Turn a rule's factors into the legal layouts of a call, and pick the one that reshards the fewest bytes."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from oarlock.layout import FANNED, REPLICATE, SUM, Layout, Mesh, Shard, find_route
from oarlock.rules.call import Call
from oarlock.rules.factors import Factors, Option


@dataclass(frozen=True)
class Choice:
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    factors: tuple[Hashable, ...]
    """For each axis, the factor that it splits, or None."""


def solve(
    call: Call,
    factors: Factors,
    layouts: Sequence[Layout],
    inplace: bool = False,
    hinted: Sequence[Layout] | None = None,
) -> Choice | None:
    """In place, the first operand keeps its shards. None if no choice allows that.

    With `hinted`, the choice is made as if the operands had those layouts already.
    """
    start = hinted or layouts
    choices = [c for c in legal_choices(call, factors, start) if not inplace or _stays(layouts[0], c)]
    if hinted and not choices:
        return solve(call, factors, layouts, inplace)

    def cost(choice: Choice) -> float:
        return sum(find_route(a, b).cost * t.itemsize for a, b, t in zip(start, choice.inputs, call.operands))  # noqa: B905

    # Ties go to the first, and choices that keep a split come before those that drop it.
    return min(choices, key=cost, default=None)


def is_best_at_any_size(call: Call, factors: Factors, layouts: Sequence[Layout], choice: Choice) -> bool:
    """Whether it moves only what every choice must, so that no comparison of sizes could favour another."""
    for position, (layout, wanted) in enumerate(zip(layouts, choice.inputs, strict=True)):
        for step in find_route(layout, wanted).steps:
            if step.kind not in ("keep_shard", "keep_term"):
                options = _options(call, factors, layouts, step.axis)
                if any(option.inputs[position] not in (REPLICATE, FANNED) for option in options):
                    return False
    return True


def legal_choices(call: Call, factors: Factors, layouts: Sequence[Layout]) -> Iterator[Choice]:
    """Each way to run the call in which every axis splits a factor that some operand has split already, or none."""
    mesh = layouts[0].mesh
    nestings = [(layout, dim) for layout in layouts for dim, split in enumerate(layout.splits) if len(split) > 1]
    known = {_nesting(layout, dim) for layout, dim in nestings}
    even = {_even_axes(mesh, *nesting) for nesting in known} - {None}
    order = tuple(axis for layout, dim in nestings for axis, _ in layout.splits[dim])
    for options in itertools.product(*(_options(call, factors, layouts, axis) for axis in range(mesh.ndim))):
        placements = zip(*(option.inputs + option.outputs for option in options), strict=True)
        tensors = [*call.operands, *call.outputs]
        placed = [Layout(mesh, tuple(t.shape), p, order) for t, p in zip(tensors, placements, strict=True)]
        # An inner split is relative to the outer one's piece, so it carries over only where nothing else changes,
        # or where each rank has the same fraction of the dimension before and after.
        nested = {_nesting(layout, d) for layout in placed for d, split in enumerate(layout.splits) if len(split) > 1}
        carries = nested <= known or all(_even_axes(mesh, *nesting) in even for nesting in nested)
        if not carries or any(layout.misfit() for layout in placed):
            continue
        if factors.empty_ok or not any(layout.has_empty_shard for layout in placed):
            count = len(layouts)
            yield Choice(tuple(placed[:count]), tuple(placed[count:]), tuple(option.factor for option in options))


def _options(call: Call, factors: Factors, layouts: Sequence[Layout], axis: int) -> list[Option]:
    placements = [layout.placements[axis] for layout in layouts]
    options = [
        option
        for operand, placement in zip(call.operands, placements, strict=True)
        if isinstance(placement, Shard)
        for option in factors.options(call, operand, placement, layouts[0].mesh.shape[axis])
    ]
    linear = [call.position(operand) for operand in factors.linear]
    # Rounding is not linear, so a cast needs the sum first.
    same_dtype = len({t.dtype for t in (*factors.linear, *call.outputs)}) == 1
    if linear and same_dtype and all(placements[i] == SUM for i in linear):
        inputs = tuple(SUM if i in linear else FANNED for i in range(len(layouts)))
        options.append(Option(inputs, (SUM,) * len(call.outputs)))
    options.append(Option((REPLICATE,) * len(layouts), (REPLICATE,) * len(call.outputs)))
    return list(dict.fromkeys(options))


def _nesting(layout: Layout, dim: int) -> tuple:
    return layout.shape[dim], tuple((axis, shard.groups, shard.unit) for axis, shard in layout.splits[dim])


def _even_axes(mesh: Mesh, size: int, split: tuple[tuple[int, int, int], ...]) -> tuple[int, ...] | None:
    """The axes of a nesting, if it cuts the dimension into equal runs."""
    axes, groups, units = zip(*split, strict=True)
    parts = math.prod(mesh.shape[axis] for axis in axes)
    return axes if set(groups) == {1} and size % (parts * math.lcm(*units)) == 0 else None


def _stays(target: Layout, choice: Choice) -> bool:
    return choice.inputs[0] in (target, target.reduced()) and choice.outputs[0] == choice.inputs[0]
