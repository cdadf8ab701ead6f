"""Enumerate the candidate strategies of each decision node along one mesh dimension.

A useful split may look odd far from where it is needed: attention's heads are `Shard(1, groups=3, unit=64)` of a fused
weight. So each compute-heavy operation seeds its plain splits, and the rules propagate them up and down the graph.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from oarlock.layout import REPLICATE, SUM, Layout, Placement, Shard
from oarlock.parallel.planner.graph import Graph, Port, Unit
from oarlock.parallel.planner.trace import INPUT, OUTPUT, PARAMETER
from oarlock.rules.factors import Option

MAX_VARIANTS = 3
"""The most splits of one dimension of one value that are kept."""
ROUNDS = 4

AxisStrategy = tuple[Placement, ...]
"""The placements along one axis: of each operand of a call, or of the one tensor that a parameter or an input is."""


def enumerate_strategies(graph: Graph, parts: int, pins: Mapping[str, Layout]) -> dict[Unit, list[AxisStrategy]]:
    """The first of each list keeps everything whole."""
    search = _Search(parts)
    if parts > 1:
        for unit in graph.units:
            search.seed(unit, pins)
        for _ in range(ROUNDS):
            for unit in (*reversed(graph.units), *graph.units):
                search.visit(unit)
    return {unit: list(dict.fromkeys(search.of(unit))) for unit in graph.decisions}


class _Search:
    def __init__(self, parts: int) -> None:
        self.parts = parts
        self.shards: dict[Port, list[Shard]] = defaultdict(list)
        self.options: dict[Unit, dict[Option, None]] = defaultdict(dict)
        self._tried: set[tuple] = set()

    def of(self, unit: Unit) -> Iterator[AxisStrategy]:
        node = unit.node
        if node.kind in (PARAMETER, INPUT):
            shards = [*self.shards[Port(unit, 0)], *self._plain(node.results[0].shape[: 1 + (node.kind is PARAMETER)])]
            yield from ((placement,) for placement in (REPLICATE, *shards))
            return
        yield (REPLICATE,) * len(node.operands)
        if node.kind is OUTPUT:
            yield from ((shard,) for port in unit.sources[0] for shard in self.shards[port])
        for option in self.options[unit]:
            yield tuple(p if isinstance(p, Shard) else REPLICATE for p in option.inputs)
        if self.parts > 1 and (reading := node.kind.reading) and reading.factors.linear:
            linear = [reading.call.position(operand) for operand in reading.factors.linear]
            yield tuple(SUM if position in linear else REPLICATE for position in range(len(node.operands)))

    def _plain(self, shape: tuple[int, ...]) -> list[Shard]:
        return [Shard(dim) for dim, size in enumerate(shape) if self._fills_every_rank(Shard(dim), size)]

    def _fills_every_rank(self, shard: Shard, size: int) -> bool:
        return shard.fits(size) and shard.length(size, self.parts, self.parts - 1) > 0

    def seed(self, unit: Unit, pins: Mapping[str, Layout]) -> None:
        node = unit.node
        if node.kind is PARAMETER and node.site.module in pins:
            self._offer(Port(unit, 0), pins[node.site.module].placements)
        if node.kind is INPUT:
            self._offer(Port(unit, 0), self._plain(node.results[0].shape[:1]))
        if node.kind.is_heavy and (reading := node.kind.reading):
            for operand in reading.call.operands:
                for shard in self._plain(tuple(operand.shape)):
                    self._take(unit, reading.factors.options(reading.call, operand, shard, self.parts))

    def visit(self, unit: Unit) -> None:
        if (reading := unit.node.kind.reading) is None:
            return
        call, factors = reading.call, reading.factors
        for position, ports in enumerate(unit.sources):
            for shard in [shard for port in ports for shard in self.shards[port]]:
                if self._is_new(unit, "operand", position, shard):
                    self._take(unit, factors.options(call, call.operands[position], shard, self.parts))
        for position in range(min(len(call.outputs), len(unit.node.results))):
            for shard in list(self.shards[Port(unit, position)]):
                if self._is_new(unit, "result", position, shard):
                    self._take(unit, factors.options_giving(call, position, shard, self.parts))

    def _is_new(self, *key: object) -> bool:
        count = len(self._tried)
        self._tried.add(key)
        return len(self._tried) > count

    def _take(self, unit: Unit, options: Iterable[Option]) -> None:
        assert unit.node.kind.reading is not None
        call = unit.node.kind.reading.call
        shapes = [t.shape for t in (*call.operands, *call.outputs)]
        for option in options:
            placed = list(zip((*option.inputs, *option.outputs), shapes, strict=True))
            if not all(self._fills_every_rank(p, shape[p.dim]) for p, shape in placed if isinstance(p, Shard)):
                continue
            canonical = [p.canonical(shape[p.dim], self.parts) if isinstance(p, Shard) else p for p, shape in placed]
            inputs, outputs = tuple(canonical[: len(call.operands)]), tuple(canonical[len(call.operands) :])
            self.options[unit][Option(inputs, outputs)] = None
            ends = [*unit.sources, *([Port(unit, position)] for position in range(len(outputs)))]
            for ports, placement in zip(ends, canonical, strict=True):
                for port in ports if isinstance(placement, Shard) else ():
                    self._offer(port, [placement])

    def _offer(self, port: Port, shards: Iterable[Placement]) -> None:
        known = self.shards[port]
        for shard in shards:
            if (
                isinstance(shard, Shard)
                and shard not in known
                and sum(s.dim == shard.dim for s in known) < MAX_VARIANTS
            ):
                known.append(shard)
