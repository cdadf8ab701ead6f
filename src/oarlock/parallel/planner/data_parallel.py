"""The baseline that any other solution must beat: shard the batch, replicate parameters, and propagate greedily."""

from collections.abc import Mapping

from oarlock.layout import FANNED, REPLICATE, Layout, Shard
from oarlock.parallel.planner.graph import Unit
from oarlock.parallel.planner.splits import AxisStrategy
from oarlock.parallel.planner.strategies import Pricing, Solution
from oarlock.parallel.planner.trace import INPUT, Node, Value
from oarlock.tensor.dispatch.hooks import fitted

_ROWS = (Shard(0),)


def data_parallel(pricing: Pricing, candidates: Mapping[Unit, list[list[AxisStrategy]]]) -> Solution:
    """The batch is the first input's first dimension. Each list of `candidates` starts replicated or pinned."""
    solution: Solution = {}
    batch: Layout | None = None
    for unit, own in candidates.items():
        node, offered = unit.node, [along[:1] for along in own]
        if node.kind is INPUT and (batch is None or node.results[0].shape[0] == batch.shape[0]):
            offered = [[_ROWS] * (_ROWS in along) + along[:1] for along in own]
        elif node.operands:
            hinted = _greedy(pricing, node, pricing.operand_layouts(node, solution), batch)
            offered = [[tuple(at.placements[axis] for at in hinted), *rest] for axis, rest in enumerate(offered)]
        (solution[unit],) = pricing.strategies(unit, offered, most=1)
        if node.kind is INPUT and batch is None:
            (batch,) = solution[unit].hinted
    return solution


def _greedy(pricing: Pricing, node: Node, actual: tuple[Layout, ...], batch: Layout | None) -> list[Layout]:
    def given(value: Value, layout: Layout) -> Layout:
        """Ids that the model makes for itself, such as token types, are rows of the batch too."""
        if node.kind.name != "embedding" or value is node.operands[0] or batch is None or not layout.is_whole:
            return layout
        return (value.shape[:1] == batch.shape[:1] and fitted(layout, batch.placements)) or layout

    choice = pricing.choose(node.kind, tuple(map(given, node.operands, actual)))
    if choice is not None and any(layout.has_partial for layout in actual):
        return [layout.map(lambda p: REPLICATE if p == FANNED else p) for layout in choice.inputs]
    return [layout.reduced() for layout in (choice.inputs if choice else actual)]
