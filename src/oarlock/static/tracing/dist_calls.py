"""What a replay needs for a fingerprint: the calls on DistTensors that were traced, and the inputs that they read."""

from torch import fx

from oarlock.static.ir.graph import Memory, calls, traits

Ranks = tuple[int, ...]


class DistCalls:
    """Kept for each mesh, by its ranks."""

    def __init__(self) -> None:
        self.digests: dict[Ranks, int] = {}
        """Of the operations and their numbers."""
        self._operands: dict[Ranks, list[fx.Node]] = {}

    def add(self, ranks: Ranks, digest: int, plain_operands: list[fx.Node]) -> None:
        self.digests[ranks] = hash((self.digests.get(ranks, 0), digest))
        self._operands.setdefault(ranks, []).extend(plain_operands)

    def origins(self, ranks: Ranks, graph: fx.Graph) -> list[fx.Node]:
        """The nodes that plain operands stem from. What a collective or a table has touched may well start unequal."""
        memory = Memory(graph)
        owner = memory.owner
        touched: set[fx.Node] = set()
        writers: dict[fx.Node, list[fx.Node]] = {}
        for node in calls(graph):
            for target in memory.writes[node]:
                writers.setdefault(target, []).append(node)
            if set(traits(node.target).effects) - {"random"} or memory.touched(node) & touched:
                touched.update((owner[node], *memory.writes[node]))
        seen: set[fx.Node] = set()
        pending = [node for node in self._operands.get(ranks, ()) if node in owner]
        while pending:
            if (node := pending.pop()) not in seen and owner[node] not in touched:
                seen.add(node)
                pending += (*node.all_input_nodes, *writers.get(owner[node], ()))
        return [node for node in graph.nodes if node in seen]
