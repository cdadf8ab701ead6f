"""What every format gives: a file as pieces that can be read apart, and each piece as blocks that parse on demand."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs.rows import Problems, Rows
from oarlock.sparse.logs.schema import Schema, shown

SAMPLE_ROWS = 200
"""What is inferred of a file comes from so many of its first rows."""


class Source(Protocol):
    def rows(self, first: int, last: int) -> list[Rows]:
        """Calls go forward only."""


class Span(NamedTuple):
    """Rows that cost nothing until they are asked for."""

    source: Source
    first: int
    last: int


class Signs:
    """Whether each label's miss is written 0 or -1. Both together may mean a third class, so the first decides."""

    def __init__(self, parts: Sequence["Part"]) -> None:
        self._parts = parts
        self._misses: dict[int, int] = {}

    def _miss(self, column: int) -> int:
        if column not in self._misses:
            samples = (labels[:, column] for part in self._parts for labels in part.labels())
            first = next((sample for sample in samples if np.isin(sample, (0, -1)).any()), np.zeros(1))
            self._misses[column] = 0 if (first == 0).any() else -1
        return self._misses[column]

    def settle(self, labels: np.ndarray, names: Sequence[str]) -> Problems:
        """Turn -1 into 0, in place."""
        problems: Problems = {}
        for column, values in enumerate(labels.T):
            if (values <= 0).any():
                other = -1 - (miss := self._miss(column))
                problem = f"{shown(names[column])} is {other} here, and {miss} in other rows, so it has three values"
                problems |= dict.fromkeys(np.flatnonzero(values == other).tolist(), problem)
        np.maximum(labels, 0, out=labels)
        return problems


class Part:
    """One file of a log."""

    schema: Schema
    signs: Signs
    typed_slots: Sequence[str] = ()
    """Those that it stores as booleans or times."""

    def __init__(self, path: Path, skips: bool) -> None:
        self.path, self.skips, self.skipped = path, skips, 0

    def counts(self) -> list[int]:
        """The rows of each piece."""
        raise NotImplementedError

    def blocks(self, piece: int) -> Iterator[Span]:
        raise NotImplementedError

    def labels(self) -> Iterator[np.ndarray]:
        """As they are written, `SAMPLE_ROWS` at a time."""
        raise NotImplementedError

    def spans(self) -> Iterator[Span]:
        """All rows, in order."""
        return (Span(Cursor(self, piece), 0, count) for piece, count in enumerate(self.counts()))

    def changed(self) -> ClickLogError:
        return ClickLogError(f"{self.path} has changed since its rows were counted. Open the log again.")


class Cursor:
    """A piece, opened when its rows are first asked for."""

    def __init__(self, part: Part, piece: int) -> None:
        self.part, self.piece = part, piece
        self._blocks: Iterator[Span] | None = None
        self._start = self._end = 0

    def rows(self, first: int, last: int) -> list[Rows]:
        self._blocks, found = self._blocks or self.part.blocks(self.piece), []
        while first < last:
            while self._end <= first:
                if (block := next(self._blocks, None)) is None:
                    raise self.part.changed()
                self._block, self._start, self._end = block, self._end, self._end + block.last
            found += self._block.source.rows(first - self._start, min(last, self._end) - self._start)
            first = self._end
        return found
