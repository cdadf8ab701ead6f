"""Price every way to run each anchor, and every move between two of them, by the rules that eager dispatch uses."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from oarlock import rules
from oarlock.layout import Layout, Partial, Placement, find_route
from oarlock.parallel.dry_run.run import COPIES
from oarlock.parallel.planner.cost_model import Cost, Costs, makes_terms
from oarlock.parallel.planner.graph import Fan, Graph, Port, Unit
from oarlock.parallel.planner.ilp import Edge, Program, Reader
from oarlock.parallel.planner.splits import Placing
from oarlock.parallel.planner.trace import INPUT, OUTPUT, PARAMETER, Kind, Node, Value
from oarlock.tensor.dispatch.hooks import fitted


@dataclass
class Way:
    """One way to run an anchor, with all that follows from it."""

    placings: tuple[Placing, ...]
    """One for each axis."""
    hinted: tuple[Layout, ...]
    inputs: tuple[Layout, ...]
    layouts: dict[Port, Layout] = field(default_factory=dict)
    """Of its results and its followers'."""
    seconds: float = 0.0
    memory: float = 0.0

    def add(self, cost: Cost, count: int) -> None:
        self.seconds += cost.seconds * count
        self.memory += cost.memory * count


Solution = dict[Unit, Way]


class Pricing:
    def __init__(self, graph: Graph, costs: Costs, pins: Mapping[str, Layout]) -> None:
        self.graph, self.mesh, self.costs, self.pins = graph, costs.mesh, costs, pins
        work = sum(costs.call(node, [], list(map(self.whole, node.results)), []).seconds for node in graph.nodes)
        self._barred = 1e-2 + 2 * work
        self._choices: dict[tuple, rules.Choice | None] = {}
        self._ways: dict[tuple, Way | None] = {}
        self._updates = _updates(graph)

    def whole(self, value: Value) -> Layout:
        return Layout.replicated(self.mesh, value.shape)

    def operand_layouts(self, node: Node, solution: Solution) -> tuple[Layout, ...]:
        ports = [(self.graph.port(value), value) for value in node.operands]
        return tuple(solution[port.unit.root].layouts[port] if port else self.whole(value) for port, value in ports)

    def choose(self, kind: Kind, layouts: tuple[Layout, ...]) -> rules.Choice | None:
        """What eager dispatch does with operands in these layouts. None is the fallback."""
        if kind.reading is not None and (kind, layouts) not in self._choices:
            self._choices[kind, layouts] = rules.solve(kind.reading.call, kind.reading.factors, layouts, kind.inplace)
        return self._choices.get((kind, layouts))

    def ways(self, anchor: Unit, placings: Sequence[Sequence[Placing]], most: int | None = None) -> list[Way]:
        """Those among the products of each axis's placings that are legal and distinct."""
        found: dict[tuple, Way] = {}
        for product in itertools.product(*placings):
            if (anchor, product) not in self._ways:
                self._ways[anchor, product] = self._way(anchor, product)
            if (way := self._ways[anchor, product]) is not None:
                found.setdefault(way.inputs or way.hinted, way)
            if len(found) == most:
                break
        return list(found.values())

    def _way(self, anchor: Unit, placings: tuple[Placing, ...]) -> Way | None:
        node = anchor.node
        is_source = node.kind in (PARAMETER, INPUT)
        placements: list[tuple[Placement, ...]] = list(zip(*placings, strict=True))
        hinted = []
        for value, own in zip(node.results if is_source else node.operands, placements, strict=True):
            # A pin is taken as it is, even if it leaves a rank nothing.
            layout = fitted(self.whole(value), own) or (is_source and self._pinned(node, own))
            if not layout:
                return None
            hinted.append(layout)
        way = Way(placings, tuple(hinted), ())
        if is_source:
            value, layout = node.results[0], hinted[0]
            way.layouts[Port(anchor, 0)] = layout
            copies = 0 if node.kind is INPUT else COPIES if value.tracked else 1
            way.memory = copies * layout.largest * value.itemsize * anchor.count
            way.seconds = self.costs.reluctance(node, layout) * anchor.count
        elif node.kind is OUTPUT:
            way.inputs = way.hinted
        else:
            way.inputs = self._run(way, anchor, way.hinted)
            if any(find_route(a.reduced(), b.reduced()).steps for a, b in zip(way.hinted, way.inputs, strict=True)):
                return None
            for position, (value, target) in enumerate(zip(node.operands, way.inputs, strict=True)):
                if not anchor.sources[position]:
                    way.add(self._operand(node, position, value, self.whole(value), target, False), anchor.count)
        self._follow(way, anchor)
        return way

    def _pinned(self, node: Node, placements: tuple[Placement, ...]) -> Layout | None:
        pin = self.pins.get(node.site.module) if node.kind is PARAMETER else None
        return pin if pin is not None and pin.placements == placements else None

    def _run(self, way: Way, unit: Unit, layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
        """Add a call's own cost and its results' layouts, and return the layouts in which it needs its operands."""
        node = unit.node
        if (choice := self.choose(node.kind, layouts)) is None or node.kind.reading is None:
            inputs, outputs = (tuple(map(self.whole, values)) for values in (node.operands, node.results))
            outputs, merged = layouts[:1] if node.kind.inplace else outputs, []
        else:
            factors = node.kind.reading.factors
            inputs, outputs = choice.inputs, choice.outputs
            merged = [axis for axis, factor in enumerate(choice.factors) if factor in factors.merged]
            if not node.kind.inplace and not outputs[0].shape:  # a scalar is summed at once
                merged += [axis for axis, p in enumerate(outputs[0].placements) if isinstance(p, Partial)]
                outputs = tuple(layout if layout.shape else layout.reduced() for layout in outputs)
        way.add(self.costs.call(node, inputs, outputs, merged), unit.count)
        way.layouts |= {Port(unit, position): layout for position, layout in enumerate(outputs)}
        return inputs

    def _follow(self, way: Way, anchor: Unit) -> None:
        made = set()
        for unit in anchor.followers:
            node, ports = unit.node, [next(iter(ports), None) for ports in unit.sources]
            pairs = list(zip(ports, node.operands, strict=True))
            layouts = tuple(way.layouts[port] if port else self.whole(value) for port, value in pairs)
            for position, target in enumerate(self._run(way, unit, layouts)):
                port, value = pairs[position]
                if port is None or (port, target, unit.count) not in made or node.saves.get(position):
                    way.add(self._operand(node, position, value, layouts[position], target, _is_leaf(port)), unit.count)
                made.add((port, target, unit.count))

    def _operand(self, node: Node, position: int, value: Value, source: Layout, target: Layout, leaf: bool) -> Cost:
        seconds = self.costs.move(value, source, target, leaf) + self._surcharge(node, position, value, source, target)
        return Cost(seconds, self.costs.kept(value, source, target, node.saves.get(position)))

    def _surcharge(self, node: Node, position: int, value: Value, source: Layout, target: Layout) -> float:
        """Steering cannot move what is written to, and should make no terms. A pin may force either, at a price."""
        reading = node.kind.reading
        if reading is None or reading.call.operands[position] is reading.factors.added:
            return 0.0
        stuck = node.kind.inplace and position == 0 and target not in (source, source.reduced())
        return self._barred if stuck or makes_terms(source, target) else 0.0

    def program(self, ways: Mapping[Unit, list[Way]]) -> Program:
        numbers = {anchor: number for number, anchor in enumerate(ways)}
        return Program(
            [np.array([way.seconds for way in own]) for own in ways.values()],
            [np.array([way.memory for way in own]) for own in ways.values()],
            [self._edge(fan, count, ways, numbers) for fan, count in self.graph.fans.items()],
        )

    def _edge(self, fan: Fan, count: int, ways: Mapping[Unit, list[Way]], numbers: Mapping[Unit, int]) -> Edge:
        port, root = fan.port, fan.port.unit.root
        value, leaf = port.value, _is_leaf(port)
        sources: dict[Layout, int] = {}
        targets: dict[Layout, int] = {}
        gives = _numbered(sources, [way.layouts[port] for way in ways[root]])
        wants = [_numbered(targets, [way.inputs[use.position] for way in ways[use.anchor]]) for use in fan.uses]
        seconds = np.array([[self.costs.move(value, s, t, leaf) for t in targets] for s in sources])
        saves = max((use.saves for use in fan.uses if use.saves is not None), default=None)
        memory = np.array([[self.costs.kept(value, s, t, saves) for t in targets] for s in sources])
        updated = value.itemsize * self._updates.get(root, 0) * (port.is_weight and value.tracked)
        # Splitting a weight only to save on its update is ZeRO's job, so that earns nothing here.
        update = np.array([[self.costs.update(updated * max(s.largest, t.largest)) for t in targets] for s in sources])
        readers = []
        for use, own in zip(fan.uses, wants, strict=True):
            node = use.anchor.node
            extra = np.array([[self._surcharge(node, use.position, value, s, t) for t in targets] for s in sources])
            readers.append(Reader(numbers[use.anchor], own, (extra + update) * count, use.saves is not None))
        return Edge(numbers[root], gives, seconds * count, memory * count, readers)


def _numbered(numbers: dict[Layout, int], layouts: list[Layout]) -> np.ndarray:
    return np.array([numbers.setdefault(layout, len(numbers)) for layout in layouts])


def _is_leaf(port: Port | None) -> bool:
    return port is not None and port.unit.node.kind is PARAMETER


def _updates(graph: Graph) -> dict[Unit, float]:
    """For each trained parameter, the share of its update that each use of it bears."""
    uses: Counter[Unit] = Counter()
    for fan, count in graph.fans.items():
        uses[fan.port.unit.root] += count * len(fan.uses) * (fan.port.is_weight and fan.port.value.tracked)
    return {root: root.count / total for root, total in uses.items() if total}
