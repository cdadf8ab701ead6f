"""The integer linear program: pick one strategy for each decision node, for the least time within a cap on memory.

    minimise    the strategies' seconds + the seconds of each distinct reshard that the picks imply
    subject to  one strategy for each decision node                                     (`_Matrix.__init__`)
                each reader of a value reshards it from the layout that its source gives
                to the layout that its own strategy needs                               (`_Matrix._add_edge`)
                a reshard is paid for if any reader makes it, and kept if any saves it  (`_Matrix._add_edge`)
                the strategies' memory + that of the kept reshards <= the cap           (`Ilp.fastest`)

Only the picks are integers. This module knows numbers, and nothing of tensors.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, sparse

GAP = 5e-3
"""How far from the best the solver may stop, as a share of the time that some pick could have avoided."""
NODES = 100
"""It also stops after this many branches. A time limit would let ranks disagree."""

Picks = list[int]


@dataclass(eq=False)
class Reader:
    decision: int
    wants: np.ndarray
    """For each of its strategies, the number of the layout that it needs."""
    seconds: np.ndarray
    """By the layout given and the layout needed. They are its own, and not shared."""
    keeps: bool
    """Whether it saves the value for backward."""


@dataclass
class Edge:
    decision: int
    gives: np.ndarray
    seconds: np.ndarray
    memory: np.ndarray
    """Of the reshard, and of keeping its result: both by the layout given and the layout needed."""
    readers: list[Reader]

    def cost(self, picks: Picks) -> np.ndarray:
        given = self.gives[picks[self.decision]]
        wants = {reader: reader.wants[picks[reader.decision]] for reader in self.readers}
        seconds = sum(reader.seconds[given, want] for reader, want in wants.items())
        seconds += sum(self.seconds[given, want] for want in set(wants.values()))
        kept = {want for reader, want in wants.items() if reader.keeps}
        return np.array([seconds, sum(self.memory[given, want] for want in kept)])


@dataclass
class Ilp:
    seconds: list[np.ndarray]
    memory: list[np.ndarray]
    """Both for each strategy of each decision node."""
    edges: list[Edge]

    def cost(self, picks: Picks) -> np.ndarray:
        """Seconds and memory."""
        own = [(s[pick], m[pick]) for s, m, pick in zip(self.seconds, self.memory, picks, strict=True)]
        return sum((edge.cost(picks) for edge in self.edges), np.sum([(0, 0), *own], axis=0))

    @cached_property
    def _matrix(self) -> "_Matrix":
        return _Matrix(self)

    def fastest(self, cap: float = np.inf) -> Picks | None:
        """None if no picks were found within the cap."""
        matrix = self._matrix
        capped = [optimize.LinearConstraint(matrix.memory / cap * 1e3, ub=1e3)] if 0 < cap < np.inf else []
        picks = matrix.solve(matrix.seconds, sum(s.min() for s in self.seconds) / 100, capped) if cap > 0 else None
        return picks if picks is None else self._local_search(picks, cap)

    def smallest(self) -> Picks:
        matrix = self._matrix
        # Time breaks the many ties, which the solver would otherwise search through.
        memory, seconds = (sum(table.min() for table in side) for side in (self.memory, self.seconds))
        picks = matrix.solve(matrix.memory + matrix.seconds * (1e-6 * memory / (seconds or 1)), memory, [], gap=1e-4)
        assert picks is not None, "without a cap any picks will do"
        return self._local_search(picks, self.cost(picks)[1])

    def _local_search(self, picks: Picks, cap: float) -> Picks:
        """Change one pick at a time while that helps. It removes the needless small reshards that fit in the gap."""
        touching: list[list[Edge]] = [[] for _ in picks]
        for edge in self.edges:
            for decision in {edge.decision, *(reader.decision for reader in edge.readers)}:
                touching[decision].append(edge)

        def local(decision: int, strategy: int) -> np.ndarray:
            picks[decision] = strategy
            own = np.array([self.seconds[decision][strategy], self.memory[decision][strategy]])
            return sum((edge.cost(picks) for edge in touching[decision]), own)

        room, improved = max(cap - self.cost(picks)[1], 0), True
        while improved:
            improved = False
            for decision, best in enumerate(picks):
                now = local(decision, best)
                for strategy in range(len(self.seconds[decision])):
                    then = local(decision, strategy)
                    if then[0] < now[0] * (1 - 1e-9) and then[1] - now[1] <= room:
                        room, now, best, improved = room - (then[1] - now[1]), then, strategy, True
                picks[decision] = best
        return picks


class _Matrix:
    """The variables are the picks, then for each edge its readers' pairs of layouts, and its shared reshards."""

    def __init__(self, ilp: Ilp) -> None:
        self._seconds: list[np.ndarray] = []
        self._memory: list[np.ndarray] = []
        self._entries: list[tuple[np.ndarray, np.ndarray, float]] = []
        self._bounds: list[tuple[float, float]] = []
        self._size = 0
        self.picks = [self._variables(s - s.min(), m) for s, m in zip(ilp.seconds, ilp.memory, strict=True)]
        self._integers = self._size
        for variables in self.picks:
            self._rows(1, (1, 1), (np.zeros_like(variables), variables, 1))
        for edge in ilp.edges:
            self._add_edge(edge)
        self.seconds, self.memory = (np.concatenate([[], *side]) for side in (self._seconds, self._memory))

    def _variables(self, seconds: np.ndarray, memory: np.ndarray) -> np.ndarray:
        self._seconds.append(seconds.ravel())
        self._memory.append(memory.ravel())
        self._size += seconds.size
        return np.arange(self._size - seconds.size, self._size).reshape(seconds.shape)

    def _rows(self, count: int, bounds: tuple[float, float], *terms: tuple[np.ndarray, np.ndarray, float]) -> None:
        """Each term is the rows, counted from the first new one, the variables in them, and their coefficient."""
        self._entries += [(rows.ravel() + len(self._bounds), columns.ravel(), c) for rows, columns, c in terms]
        self._bounds += [bounds] * count

    def _add_edge(self, edge: Edge) -> None:
        alone, keepers = len(edge.readers) == 1, sum(reader.keeps for reader in edge.readers)
        nothing = np.zeros_like(edge.seconds)
        reshards = None if alone else self._variables(edge.seconds, nothing)
        kept = None if keepers < 2 else self._variables(nothing, edge.memory)
        for reader in edge.readers:
            wanted, wants = np.unique(reader.wants, return_inverse=True)
            seconds, memory = reader.seconds + edge.seconds * alone, edge.memory * (reader.keeps and keepers == 1)
            pairs = self._variables(seconds[:, wanted], memory[:, wanted])
            rows = np.arange(pairs.size)
            given, needed = np.divmod(rows, pairs.shape[1])
            self._rows(pairs.shape[0], (0, 0), (given, pairs, 1), (edge.gives, self.picks[edge.decision], -1))
            self._rows(pairs.shape[1], (0, 0), (needed, pairs, 1), (wants, self.picks[reader.decision], -1))
            for shared in (reshards, kept if reader.keeps else None):
                if shared is not None:
                    self._rows(pairs.size, (0, np.inf), (rows, shared[:, wanted], 1), (rows, pairs, -1))

    def solve(self, objective: np.ndarray, scale: float, constraints: list, gap: float = GAP) -> Picks | None:
        """`scale` is about the objective's least value, since the solver's tolerances are absolute."""
        if not self.picks:
            return []
        rows, columns = (np.concatenate([entry[side] for entry in self._entries]) for side in (0, 1))
        values = np.concatenate([np.full(len(own), coefficient) for own, _, coefficient in self._entries])
        matrix = sparse.csr_array((values, (rows, columns)), shape=(len(self._bounds), self._size))
        result = optimize.milp(
            objective * (1e3 / (scale or 1e-3)),
            integrality=np.arange(self._size) < self._integers,
            bounds=optimize.Bounds(0, 1),
            constraints=[optimize.LinearConstraint(matrix, *np.array(self._bounds).T), *constraints],
            options={"mip_rel_gap": gap, "node_limit": NODES},
        )
        return None if result.x is None else [int(result.x[variables].argmax()) for variables in self.picks]
