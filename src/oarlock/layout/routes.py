"""Plan a reshard: the cheapest sequence of one-axis steps from one layout to another on the same mesh.

A step changes one axis's placement, and costs the elements that the busiest rank receives. Only the innermost split
of a dimension can be undone, and a new split goes innermost, so nested splits may force a detour through Replicate.
"""

import functools
import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from oarlock.layout.layout import Layout
from oarlock.layout.placements import REPLICATE, Fanned, Partial, Placement, Replicate, Shard

LATENCY = 256
"""What starting a collective costs, in elements. It makes one large step win over two that add up to as much."""

# (before, after): the step, and how many times it receives the other ranks' share of the larger side.
_STEPS: dict[tuple[type, type], tuple[str, int]] = {
    (Shard, Replicate): ("all_gather", 1),
    (Shard, Shard): ("all_to_all", 1),
    (Shard, Partial): ("pad_shard", 0),
    (Partial, Replicate): ("all_reduce", 2),
    (Partial, Shard): ("reduce_scatter", 1),
    (Replicate, Shard): ("keep_shard", 0),
    (Replicate, Partial): ("keep_term", 0),
}


@dataclass(frozen=True)
class Step:
    kind: str
    axis: int
    before: Layout
    after: Layout

    @functools.cached_property
    def cost(self) -> float:
        rounds = _STEPS[type(self.before.placements[self.axis]), type(self.after.placements[self.axis])][1]
        share = 1 - 1 / self.before.mesh.shape[self.axis]
        # Local steps are nearly free, but not quite, so that no route takes one that it does not need.
        return LATENCY + rounds * share * max(self.before.largest, self.after.largest) if rounds else 1e-3

    def resized(self, shape: tuple[int, ...]) -> "Step":
        return Step(self.kind, self.axis, self.before.resized(shape), self.after.resized(shape))


@dataclass(frozen=True)
class Route:
    steps: tuple[Step, ...]

    @property
    def cost(self) -> float:
        return sum(step.cost for step in self.steps)


@functools.lru_cache(maxsize=2048)
def find_route(source: Layout, target: Layout) -> Route:
    """No steps means that every rank holds the right elements already."""
    source, target = _normalized(source), _normalized(target)
    ties = itertools.count()
    frontier: list[tuple[float, int, Layout, tuple[Step, ...]]] = [(0.0, next(ties), source, ())]
    done = set()
    while True:  # gathering everything and then splitting always leads to the target
        cost, _, layout, steps = heapq.heappop(frontier)
        if layout == target:
            return Route(steps)
        if layout not in done:
            done.add(layout)
            for step in _steps_from(layout, target):
                heapq.heappush(frontier, (cost + step.cost, next(ties), step.after, (*steps, step)))


def _normalized(layout: Layout) -> Layout:
    """Drop the differences in spelling that make no difference to the data."""
    placements = list(layout.placements)
    for axis, placement in enumerate(placements):
        if layout.mesh.shape[axis] == 1 or isinstance(placement, Fanned):
            placements[axis] = REPLICATE
    for size, split in zip(layout.shape, layout.splits, strict=True):
        for axis, shard in [s for s in split if layout.mesh.shape[s[0]] > 1][:1]:
            placements[axis] = shard.canonical(size, layout.mesh.shape[axis])
    return replace(layout, placements=tuple(placements))


def _steps_from(layout: Layout, target: Layout) -> Iterator[Step]:
    for axis, before in enumerate(layout.placements):
        if isinstance(before, Shard) and layout.splits[before.dim][-1][0] != axis:
            continue
        for after in dict.fromkeys((target.placements[axis], REPLICATE)):
            if after == before or (type(before), type(after)) not in _STEPS:
                continue
            result = layout.with_placement(axis, after)
            if _is_allowed(before, after, result, target):
                yield Step(_STEPS[type(before), type(after)][0], axis, layout, result)


def _is_allowed(before: Placement, after: Placement, result: Layout, target: Layout) -> bool:
    if isinstance(after, Shard):
        split = result.splits[after.dim]
        return split == target.splits[after.dim][: len(split)]
    if isinstance(after, Partial):
        # Zeros pad a sum alone, and reductions of different kinds do not commute.
        others = {p for p in result.placements if isinstance(p, Partial)} - set(target.placements)
        return not others and (after.op == "sum" or not isinstance(before, Shard))
    return True
