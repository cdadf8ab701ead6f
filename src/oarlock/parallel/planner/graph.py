"""Fold a trace into the decision nodes of the ILP.

A decision node is a parameter, an input, a compute-heavy operation, or one whose operands stem from different decision
nodes. Any other call follows one decision node, by the sharding propagation of eager dispatch. Repeated blocks share
their decision nodes, so eighty layers are one layer counted eighty times.
"""

import math
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from oarlock.parallel.planner.trace import PARAMETER, Node, Value

LONG_LOOP = 6
_NUMBER = re.compile(r"\d+")


class Port(NamedTuple):
    """One result of a unit."""

    unit: "Unit"
    result: int

    @property
    def value(self) -> Value:
        return self.unit.node.results[self.result]

    @property
    def is_weight(self) -> bool:
        """Whether it is a parameter, or as good as one: its transpose, say."""
        root = self.unit.root.node
        return root.kind is PARAMETER and math.prod(self.value.shape) == math.prod(root.results[0].shape)


class Unit:
    """Calls that share a strategy. `node` is the first, and `root` the decision node that they follow, or this unit."""

    def __init__(self, node: Node, root: "Unit | None") -> None:
        self.node, self.root, self.count = node, root or self, 0
        self.sources: list[dict[Port, None]] = [{} for _ in node.operands]
        """For each operand, where it comes from. A follower has at most one each, and a constant has none."""
        self.followers: list[Unit] = []
        if root is not None:
            root.followers.append(self)


class Use(NamedTuple):
    decision: Unit
    position: int
    saves: int | None
    """As in `Node.saves`, or None."""


class Fanout(NamedTuple):
    """A value and the decision nodes that read it. Those that need it in one layout share one reshard."""

    port: Port
    uses: tuple[Use, ...]


class Graph:
    def __init__(self, nodes: list[Node], pins: Mapping[str, Any]) -> None:
        self.nodes, self.unit_of = nodes, dict[Node, Unit]()
        repeats = _repeats(nodes, pins)
        units: dict[Hashable, Unit] = {}
        readers: dict[Value, list[Use]] = {}
        origin_of: dict[Node, Node] = {}  # by call, not by unit: where two layers' results meet is a decision too
        for node in nodes:
            ports = [self.port(value) for value in node.operands]
            origins = {origin_of[value.node] for value in node.operands if value.node}
            follows = len(origins) == 1 and node.kind.reading is not None and not node.kind.is_heavy
            origin = origin_of[node] = origins.pop() if follows else node
            key = (node.kind, *ports, *_autograd_signature(node)) if follows else repeats.find(node)
            if (unit := units.get(key)) is None:
                unit = units[key] = Unit(node, self.unit_of[origin] if follows else None)
            self.unit_of[node] = unit
            unit.count += 1
            for position, (value, port) in enumerate(zip(node.operands, ports, strict=True)):
                if port is not None:
                    unit.sources[position][port] = None
                    if not follows:
                        readers.setdefault(value, []).append(Use(unit, position, node.saves.get(position)))
        self.units = list(units.values())
        self.decisions = [unit for unit in self.units if unit.root is unit]
        self.fanouts = Counter(Fanout(self.port(value), tuple(dict.fromkeys(uses))) for value, uses in readers.items())  # type: ignore[arg-type]

    def port(self, value: Value) -> Port | None:
        return None if value.node is None else Port(self.unit_of[value.node], value.index)


def _autograd_signature(node: Node) -> tuple:
    tracked = tuple(value.tracked for value in (*node.operands, *node.results))
    return tracked, tuple(node.saves.items()), tuple(node.saves_results.items()), node.scratch


class _UnionFind:
    """Disjoint sets of nodes."""

    def __init__(self) -> None:
        self._parents: dict[Node, Node] = {}

    def find(self, node: Node) -> Node:
        while node in self._parents:
            node = self._parents[node]
        return node

    def join(self, first: Node, other: Node) -> None:
        if (first := self.find(first)) is not (other := self.find(other)):
            self._parents[other] = first


def _repeats(nodes: list[Node], pins: Mapping[str, Any]) -> _UnionFind:
    """Join the calls of sibling modules that are numbered and do the same, and a module's calls each time it runs."""
    sets, blocks = _UnionFind(), dict[str, list[Node]]()
    firsts: dict[Hashable, Node] = {}
    for node in nodes:
        sets.join(firsts.setdefault((node.site, _signature(node)), node), node)
        words = node.site.module.split(".")
        for end, word in enumerate(words[: len(words) - (not node.operands)], start=1):
            if _NUMBER.search(word):
                blocks.setdefault(".".join(words[:end]), []).append(node)
    _join_loops(nodes, sets)
    alike: dict[Hashable, list[Node]] = {}
    for name, members in blocks.items():
        # Single layers in a row must stay free to alternate, as column and row do.
        if sum(node.kind is PARAMETER and len(node.results[0].shape) > 1 for node in members) > 1:
            parent, _, own = name.rpartition(".")
            calls = tuple((n.site.module[len(name) :], _signature(n), str(pins.get(n.site.module))) for n in members)
            for first, node in zip(
                alike.setdefault((parent, _NUMBER.sub("", own), calls), members), members, strict=True
            ):
                sets.join(first, node)
    return sets


def _join_loops(nodes: list[Node], sets: _UnionFind) -> None:
    """Join the iterations of a long loop, such as a recurrent cell's, if they use the same weights."""
    weights = {node.results[0].storage for node in nodes if node.kind is PARAMETER}
    iterations: dict[Hashable, list[Node]] = {}
    for node in nodes:
        used = tuple(value.storage in weights and value.storage for value in node.operands)
        iterations.setdefault((node.site.module, node.line, used, _signature(node)), []).append(node)
    for members in iterations.values():
        for node in members if len(members) >= LONG_LOOP else ():
            sets.join(members[0], node)


def _signature(node: Node) -> Hashable:
    values = (*node.operands, *node.results)
    return node.kind, tuple((v.shape, v.itemsize, v.tracked, v.node is None) for v in values)
