"""Price each strategy of each decision node, and each reshard between two, by the rules that eager dispatch uses."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from oarlock import rules
from oarlock.layout import Layout, Partial, Placement, find_route
from oarlock.parallel.dry_run.run import COPIES
from oarlock.parallel.planner.cost_model import Cost, Costs, makes_partial
from oarlock.parallel.planner.graph import Fanout, Graph, Port, Unit
from oarlock.parallel.planner.ilp import Edge, Ilp, Reader
from oarlock.parallel.planner.splits import AxisStrategy
from oarlock.parallel.planner.trace import INPUT, OUTPUT, PARAMETER, Kind, Node, Value
from oarlock.tensor.dispatch.hooks import fitted


@dataclass
class Strategy:
    """The layouts in which a decision node and its followers run, and what that costs."""

    by_axis: tuple[AxisStrategy, ...]
    hinted: tuple[Layout, ...]
    """What a plan would ask for the operands, or for the parameter or input itself."""
    inputs: tuple[Layout, ...]
    """What the rule then makes of the operands."""
    layouts: dict[Port, Layout] = field(default_factory=dict)
    """Of its results and its followers'."""
    seconds: float = 0.0
    memory: float = 0.0

    def add(self, cost: Cost, count: int) -> None:
        self.seconds += cost.seconds * count
        self.memory += cost.memory * count


Solution = dict[Unit, Strategy]


class Pricing:
    def __init__(self, graph: Graph, costs: Costs, pins: Mapping[str, Layout]) -> None:
        self.graph, self.mesh, self.costs, self.pins = graph, costs.mesh, costs, pins
        work = sum(costs.call(node, [], list(map(self.whole, node.results)), []).seconds for node in graph.nodes)
        self._prohibitive = 1e-2 + 2 * work
        self._choices: dict[tuple, rules.Choice | None] = {}
        self._strategies: dict[tuple, Strategy | None] = {}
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

    def strategies(
        self, decision: Unit, candidates: Sequence[Sequence[AxisStrategy]], most: int | None = None
    ) -> list[Strategy]:
        """Those among the products of each axis's candidates that are legal and distinct."""
        found: dict[tuple, Strategy] = {}
        for product in itertools.product(*candidates):
            if (decision, product) not in self._strategies:
                self._strategies[decision, product] = self._strategy(decision, product)
            if (strategy := self._strategies[decision, product]) is not None:
                found.setdefault(strategy.inputs or strategy.hinted, strategy)
            if len(found) == most:
                break
        return list(found.values())

    def _strategy(self, decision: Unit, by_axis: tuple[AxisStrategy, ...]) -> Strategy | None:
        node = decision.node
        is_source = node.kind in (PARAMETER, INPUT)
        placements: list[tuple[Placement, ...]] = list(zip(*by_axis, strict=True))
        hinted = []
        for value, own in zip(node.results if is_source else node.operands, placements, strict=True):
            # A pin is taken as it is, even if it leaves a rank nothing.
            layout = fitted(self.whole(value), own) or (is_source and self._pinned(node, own))
            if not layout:
                return None
            hinted.append(layout)
        strategy = Strategy(by_axis, tuple(hinted), ())
        if is_source:
            value, layout = node.results[0], hinted[0]
            strategy.layouts[Port(decision, 0)] = layout
            copies = 0 if node.kind is INPUT else COPIES if value.tracked else 1
            strategy.memory = copies * layout.largest * value.itemsize * decision.count
            strategy.seconds = self.costs.tie_break_cost(node, layout) * decision.count
        elif node.kind is OUTPUT:
            strategy.inputs = strategy.hinted
        else:
            strategy.inputs = self._run(strategy, decision, strategy.hinted)
            if any(
                find_route(a.reduced(), b.reduced()).steps
                for a, b in zip(strategy.hinted, strategy.inputs, strict=True)
            ):
                return None
            for position, (value, target) in enumerate(zip(node.operands, strategy.inputs, strict=True)):
                if not decision.sources[position]:
                    strategy.add(self._operand(node, position, value, self.whole(value), target, False), decision.count)
        self._follow(strategy, decision)
        return strategy

    def _pinned(self, node: Node, placements: tuple[Placement, ...]) -> Layout | None:
        pin = self.pins.get(node.site.module) if node.kind is PARAMETER else None
        return pin if pin is not None and pin.placements == placements else None

    def _run(self, strategy: Strategy, unit: Unit, layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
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
        strategy.add(self.costs.call(node, inputs, outputs, merged), unit.count)
        strategy.layouts |= {Port(unit, position): layout for position, layout in enumerate(outputs)}
        return inputs

    def _follow(self, strategy: Strategy, decision: Unit) -> None:
        made = set()
        for unit in decision.followers:
            node, ports = unit.node, [next(iter(ports), None) for ports in unit.sources]
            pairs = list(zip(ports, node.operands, strict=True))
            layouts = tuple(strategy.layouts[port] if port else self.whole(value) for port, value in pairs)
            for position, target in enumerate(self._run(strategy, unit, layouts)):
                port, value = pairs[position]
                if port is None or (port, target, unit.count) not in made or node.saves.get(position):
                    strategy.add(
                        self._operand(node, position, value, layouts[position], target, _is_leaf(port)), unit.count
                    )
                made.add((port, target, unit.count))

    def _operand(self, node: Node, position: int, value: Value, source: Layout, target: Layout, leaf: bool) -> Cost:
        seconds = self.costs.reshard(value, source, target, leaf) + self._penalty(node, position, value, source, target)
        return Cost(seconds, self.costs.saved_bytes(value, source, target, node.saves.get(position)))

    def _penalty(self, node: Node, position: int, value: Value, source: Layout, target: Layout) -> float:
        """A hint cannot reshard what is written to, and should make no partial value. A pin may force either."""
        reading = node.kind.reading
        if reading is None or reading.call.operands[position] is reading.factors.added:
            return 0.0
        stuck = node.kind.inplace and position == 0 and target not in (source, source.reduced())
        return self._prohibitive if stuck or makes_partial(source, target) else 0.0

    def ilp(self, strategies: Mapping[Unit, list[Strategy]]) -> Ilp:
        numbers = {decision: number for number, decision in enumerate(strategies)}
        return Ilp(
            [np.array([strategy.seconds for strategy in own]) for own in strategies.values()],
            [np.array([strategy.memory for strategy in own]) for own in strategies.values()],
            [self._edge(fanout, count, strategies, numbers) for fanout, count in self.graph.fanouts.items()],
        )

    def _edge(
        self, fanout: Fanout, count: int, strategies: Mapping[Unit, list[Strategy]], numbers: Mapping[Unit, int]
    ) -> Edge:
        port, root = fanout.port, fanout.port.unit.root
        value, leaf = port.value, _is_leaf(port)
        sources: dict[Layout, int] = {}
        targets: dict[Layout, int] = {}
        gives = _numbered(sources, [strategy.layouts[port] for strategy in strategies[root]])
        wants = [
            _numbered(targets, [strategy.inputs[use.position] for strategy in strategies[use.decision]])
            for use in fanout.uses
        ]
        seconds = np.array([[self.costs.reshard(value, s, t, leaf) for t in targets] for s in sources])
        saves = max((use.saves for use in fanout.uses if use.saves is not None), default=None)
        memory = np.array([[self.costs.saved_bytes(value, s, t, saves) for t in targets] for s in sources])
        updated = value.itemsize * self._updates.get(root, 0) * (port.is_weight and value.tracked)
        # Splitting a weight only to save on its update is ZeRO's job, so that earns nothing here.
        update = np.array(
            [[self.costs.optimizer_step(updated * max(s.largest, t.largest)) for t in targets] for s in sources]
        )
        readers = []
        for use, own in zip(fanout.uses, wants, strict=True):
            node = use.decision.node
            extra = np.array([[self._penalty(node, use.position, value, s, t) for t in targets] for s in sources])
            readers.append(Reader(numbers[use.decision], own, (extra + update) * count, use.saves is not None))
        return Edge(numbers[root], gives, seconds * count, memory * count, readers)


def _numbered(numbers: dict[Layout, int], layouts: list[Layout]) -> np.ndarray:
    return np.array([numbers.setdefault(layout, len(numbers)) for layout in layouts])


def _is_leaf(port: Port | None) -> bool:
    return port is not None and port.unit.node.kind is PARAMETER


def _updates(graph: Graph) -> dict[Unit, float]:
    """For each trained parameter, the share of its update that each use of it bears."""
    uses: Counter[Unit] = Counter()
    for fanout, count in graph.fanouts.items():
        uses[fanout.port.unit.root] += count * len(fanout.uses) * (fanout.port.is_weight and fanout.port.value.tracked)
    return {root: root.count / total for root, total in uses.items() if total}
