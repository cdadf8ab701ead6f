"""Stream a click log as batches of tensors, with each batch split among the trainers."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock import comm
from oarlock.sparse.engine.spec import check_integer
from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs.columns import Columns
from oarlock.sparse.logs.layout import Layout, Rows
from oarlock.sparse.logs.lines import Lines, read_lines
from oarlock.sparse.logs.slots import ORDERS, Slots, looks_like_slots

_SAMPLE_LINES = 200
_MAX_COUNT = 2**62


class Batch(NamedTuple):
    """This trainer's rows of one batch of a `ClickLog`.

    Attributes:
        labels: float32 [rows], 0 or 1.
        dense: float32 [rows, dense columns].
        ids: int64 [rows, slots], or flat for PaddleRec's lines.
        offsets: For PaddleRec's lines, [rows, slots]: the start of each bag, as `EmbeddingBag` takes them. Else None.
        total: The rows of the batch over all trainers.
    """

    labels: Tensor
    dense: Tensor
    ids: Tensor
    offsets: Tensor | None
    total: int


def _batch(parts: list[Rows], total: int) -> Batch:
    labels, dense, ids = (torch.from_numpy(np.concatenate([part[field] for part in parts])) for field in range(3))
    if parts[0].lengths is None:
        return Batch(labels, dense, ids, None, total)
    lengths = np.concatenate([part.lengths for part in parts])
    return Batch(labels, dense, ids, torch.from_numpy(lengths.cumsum().reshape(lengths.shape) - lengths), total)


class ClickLog:
    """Stream a click log. Each trainer opens it for itself, and nothing is communicated. `len` counts its rows.

    Args:
        path: A file in Criteo's layout, CSV, or PaddleRec's slots, perhaps gzipped.
        label, dense, slots: Choose columns by name or position, or slots by name. By default they are inferred.
        layout: "columns", "slot:id" or "id:slot". By default it is inferred from the first lines.
        skip_bad_lines: Leave out malformed lines. The attribute `skipped` counts those met so far.

    Raises:
        ClickLogError: The file cannot be read, is not a click log, or lacks a chosen column.

    >>> from pathlib import Path
    >>> path = Path(f"clicks-{ol.rank()}.csv")
    >>> _ = path.write_text("label,user,I1\\n1,ann,3\\n0,bob,5")
    >>> log = ol.sparse.ClickLog(path)
    >>> log.slots, log.dense, [batch.total for batch in log.batches(2)]
    (['user'], ['I1'], [2])
    """

    def __init__(
        self,
        path: str | os.PathLike,
        *,
        label: int | str | None = None,
        dense: Sequence[int | str] | None = None,
        slots: Sequence[int | str] | None = None,
        layout: str | None = None,
        skip_bad_lines: bool = False,
    ) -> None:
        if layout not in (None, "columns", *ORDERS):
            raise ClickLogError(f"ClickLog: layout is {layout!r}. Give 'columns', 'slot:id' or 'id:slot', or None.")
        self.path, self.skipped = Path(path), 0
        self._skips, self._checked_line = skip_bad_lines, 0
        self._length: int | None = None
        sample, name = self._sample(), str(self.path)
        dense, slots = ([names] if isinstance(names, str) else names for names in (dense, slots))
        self._layout: Layout
        if layout in ORDERS or (layout is None and looks_like_slots(sample)):
            self._layout = Slots(name, sample, layout, label, dense, slots, lambda: read_lines(self.path))
        else:
            self._layout = Columns(name, sample, label, dense, slots)
        self.dense, self.slots = self._layout.dense, self._layout.slots

    def _sample(self) -> Lines:
        text, spans = b"", np.empty((0, 3), np.int64)
        for lines in read_lines(self.path):
            if len(more := lines.spans[: _SAMPLE_LINES - len(spans)]):
                spans = np.concatenate([spans, more + np.array([len(text), len(text), 0])])
                text += lines.text[: more[-1, 1] + 1]
            if len(spans) == _SAMPLE_LINES:
                break
        if not len(spans):
            raise ClickLogError(f"{self.path} is empty.")
        if b"\0" in text[:200]:
            raise ClickLogError(f"{self.path} is not text. Save it as UTF-8, or compress that with gzip.")
        return Lines(text, spans)

    def _lines(self) -> Iterator[Lines]:
        """The lines that are rows."""
        for lines in read_lines(self.path):
            lines = lines.part(lines.spans[:, 2] >= self._layout.first_line)
            if self._skips and len(lines.spans):
                # Every trainer checks every line, or they would not agree where a batch ends.
                bad, numbers = list(self._layout.parse(lines)[1]), lines.spans[:, 2]
                self.skipped += int((numbers[bad] > self._checked_line).sum())
                self._checked_line = max(self._checked_line, int(numbers[-1]))
                lines = Lines(lines.text, np.delete(lines.spans, bad, axis=0))
            yield lines

    def __len__(self) -> int:
        if self._length is None:
            self._length = sum(len(lines.spans) for lines in self._lines())
        return self._length

    def _parse(self, lines: Lines) -> Rows:
        rows, problems = self._layout.parse(lines)
        for position, problem in problems.items():
            raise ClickLogError(
                f"{self.path}, line {lines.spans[position, 2]}: {problem}. Mend the line, or ask to skip bad lines."
            )
        return rows

    def batches(
        self,
        batch_size: int,
        start: int = 0,
        stop: int | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> Iterator[Batch]:
        """Yield this trainer's share of each batch, in the file's order. Each trainer parses only its own rows.

        All trainers get the same number of batches, and a share of the last may be empty.

        Args:
            batch_size: Rows over all trainers.
            start, stop: The range of rows. By default, all.
            rank, world_size: This trainer's number, and how many there are. By default, the job's ranks.

        Raises:
            ClickLogError: A line is malformed. The message has its number.
        """
        if (rank is None) != (world_size is None):
            raise ClickLogError("batches: give both rank and world_size, or neither.")
        size = check_integer("world_size", comm.world_size() if world_size is None else world_size, 1, _MAX_COUNT)
        rank = check_integer("rank", comm.rank() if rank is None else rank, 0, size - 1)
        batch_size, start = (
            check_integer("batch_size", batch_size, 1, _MAX_COUNT),
            check_integer("start", start, 0, _MAX_COUNT),
        )
        stop = _MAX_COUNT if stop is None else check_integer("stop", stop, 0, _MAX_COUNT)
        return (self._share(group, rank, size) for group in self._groups(batch_size, start, stop))

    def _groups(self, batch_size: int, start: int, stop: int) -> Iterator[list[Lines]]:
        group, room, seen = [], batch_size, 0
        for block in self._lines():
            lines, seen = block.part(slice(max(start - seen, 0), max(stop - seen, 0))), seen + len(block.spans)
            while len(lines.spans):
                group.append(lines.part(slice(room)))
                lines, room = lines.part(slice(room, None)), room - len(group[-1].spans)
                if not room:
                    yield group
                    group, room = [], batch_size
            if seen >= stop:
                break
        if group:
            yield group

    def _share(self, group: list[Lines], rank: int, size: int) -> Batch:
        total = sum(len(lines.spans) for lines in group)
        first, last, parts = -(-total * rank // size), -(-total * (rank + 1) // size), []
        for lines in group:
            parts.append(self._parse(lines.part(slice(max(first, 0), max(last, 0)))))
            first, last = first - len(lines.spans), last - len(lines.spans)
        return _batch(parts, total)
