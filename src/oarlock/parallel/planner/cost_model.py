"""The cost of a call or a reshard on the busiest rank: seconds, backward included, and bytes saved for backward."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.layout import Layout, Mesh, Partial, Shard, Step, find_route
from oarlock.layout.routes import LATENCY
from oarlock.parallel.planner.speeds import Speeds
from oarlock.parallel.planner.trace import INPUT, Node, Value

LOCAL_STEP = 5e-6
"""Seconds for a step that only takes a view, so that no plan holds one that it does not need."""
CALL = 2e-5
"""Seconds that any call costs, in any layout."""
CACHED = 1 << 20
"""So many bytes of a tensor are taken to be in a cache, which is four times as fast. Splitting them gains little."""
OPTIMIZER_PASSES = 12
"""How often a step of Adam, and clearing the gradient, read or write a parameter's bytes."""


class Cost(NamedTuple):
    seconds: float
    memory: float


def share(layout: Layout) -> float:
    return layout.largest / max(math.prod(layout.shape), 1)


class Costs:
    def __init__(self, mesh: Mesh, speeds: Speeds) -> None:
        self.mesh, self.speeds, self.links = mesh, speeds, speeds.links(mesh)
        self._route = functools.cache(self._measure_route)

    def reshard(self, value: Value, source: Layout, target: Layout, is_leaf: bool) -> float:
        forward = self._route(source, target, value.itemsize, False)[0]
        if not value.tracked:
            return forward
        return forward + self._route(target.dual(), source.dual(), value.itemsize, is_leaf)[0]

    def saved_bytes(self, value: Value, source: Layout, target: Layout, saves: int | None) -> float:
        """The memory of an operand that its call saves: a resharded copy is new, and a slice holds on to the whole."""
        if saves is None:
            return 0.0
        if self._route(source, target, value.itemsize, False)[1]:
            return value.nbytes * share(target)
        return saves * share(source)

    def _measure_route(self, source: Layout, target: Layout, itemsize: int, bucketed: bool) -> tuple[float, bool]:
        """Its seconds, and whether it copies. With `bucketed`, all-reduces are bucketed, and share their latency."""
        steps = find_route(source, target).steps
        bucketed = bucketed and all(step.kind == "all_reduce" for step in steps)
        return sum(self._step(step, itemsize, bucketed) for step in steps), any(step.cost >= LATENCY for step in steps)

    def _step(self, step: Step, itemsize: int, bucketed: bool) -> float:
        if step.cost < LATENCY:
            written = 0 if step.kind == "keep_shard" else step.after.largest * itemsize
            return LOCAL_STEP + written / self.speeds.memory_bandwidth
        latency, bandwidth = self.links[step.axis]
        # All but an all-reduce cut their tensor into pieces, or join it from them.
        copied = 0 if step.kind == "all_reduce" else max(step.before.largest, step.after.largest) * itemsize
        seconds = (step.cost - LATENCY) * itemsize / bandwidth + copied / self.speeds.memory_bandwidth
        return seconds + (LOCAL_STEP if bucketed else latency)

    def call(self, node: Node, inputs: Sequence[Layout], outputs: Sequence[Layout], merged: Sequence[int]) -> Cost:
        """`merged` are the axes along which the call's kernel communicates by itself."""
        kind, work = node.kind, self._work(inputs)
        values = list(zip((*node.operands, *node.results), (*inputs, *outputs), strict=False))
        traffic = 0.0 if kind.is_view or not kind.reading else sum(_uncached(v.nbytes * share(at)) for v, at in values)
        seconds = kind.flops * work / self.speeds.flops + traffic / self.speeds.memory_bandwidth
        if any(value.tracked for value in node.results):
            seconds *= 1 + sum(value.tracked for value in node.operands[:2]) if kind.flops else 2.5
        seconds += sum(self.links[axis][0] for axis in merged)
        memory = node.scratch * work + sum(nbytes * share(outputs[i]) for i, nbytes in node.saves_results.items())
        return Cost(seconds, memory)

    def tie_break_cost(self, node: Node, layout: Layout) -> float:
        """Of a parameter or an input. It breaks ties, so that "dp", or the first axis, splits the batch."""
        mesh, parameter = self.mesh, node.results[0]
        axis = mesh.axis("dp") if "dp" in mesh.names else 0
        if node.kind is INPUT:
            return LOCAL_STEP / 2 * (isinstance(p := layout.placements[axis], Shard) and p.dim > 0)
        if mesh.shape[axis] in (1, len(mesh.ranks)) or not isinstance(layout.placements[axis], Shard):
            return 0.0
        return layout.largest * parameter.itemsize / self.links[axis][1] / 2

    def optimizer_step(self, nbytes: float) -> float:
        return OPTIMIZER_PASSES * nbytes / self.speeds.memory_bandwidth

    def _work(self, inputs: Sequence[Layout]) -> float:
        """The share of a call's arithmetic that the busiest rank does."""
        work = 1.0
        for axis, parts in enumerate(self.mesh.shape):
            splits = [(p, at.shape[p.dim]) for at in inputs if isinstance(p := at.placements[axis], Shard)]
            work *= max((shard.length(size, parts, 0) / max(size, 1) for shard, size in splits), default=1.0)
        # Two axes on one short dimension do not divide it as far as each would alone.
        return max(work, min(map(share, inputs), default=1.0)) if any(map(_is_nested, inputs)) else work


def _uncached(nbytes: float) -> float:
    return nbytes - 0.75 * min(nbytes, CACHED)


def _is_nested(layout: Layout) -> bool:
    dims = [p.dim for p in layout.placements if isinstance(p, Shard)]
    return len(dims) > 1 and len(set(dims)) == 1


def makes_partial(source: Layout, target: Layout) -> bool:
    """Whether a reshard turns a value into a partial one, which eager dispatch does to nothing but a bias."""
    return any(isinstance(b, Partial) and a != b for a, b in zip(source.placements, target.placements, strict=True))
