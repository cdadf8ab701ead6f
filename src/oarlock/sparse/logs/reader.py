"""Stream a click log as batches of tensors, with each batch split among the trainers."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock._util.callsite import user_stacklevel
from oarlock.comm import world
from oarlock.sparse.engine.spec import check_integer
from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs.columns import CRITEO, Columns
from oarlock.sparse.logs.layout import Layout, Rows, listed
from oarlock.sparse.logs.lines import Lines, read_lines
from oarlock.sparse.logs.slots import ORDERS, Slots, looks_like_slots
from oarlock.sparse.logs.workers import own_turns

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


def _sample(path: Path) -> Lines:
    text, spans = b"", np.empty((0, 3), np.int64)
    for lines in read_lines(path):
        if len(more := lines.spans[: _SAMPLE_LINES - len(spans)]):
            spans = np.concatenate([spans, more + np.array([len(text), len(text), 0])])
            text += lines.text[: more[-1, 1] + 1]
        if len(spans) == _SAMPLE_LINES:
            break
    if not len(spans):
        raise ClickLogError(f"{path} is empty.")
    if b"\0" in text[:200]:
        raise ClickLogError(f"{path} is not text. Save it as UTF-8, or compress that with gzip.")
    return Lines(text, spans)


def _suffix(path: Path) -> str:
    """`log.1` and `log.2.gz` have the same."""
    return re.sub(r"\.(\d+|a[a-z])$", "", Path(path.name.lower().removesuffix(".gz")).suffix)


def _check_guessed_names(path: Path, names: list[str]) -> None:
    """Of a log's parts, or its training and test files, only one may have kept the header."""
    is_confirmed = False
    for sibling in sorted(other for other in path.parent.glob("*") if _suffix(other) == _suffix(path)):
        with contextlib.suppress(OSError):
            status = sibling.stat()
            header = _header_in(sibling.absolute(), (status.st_mtime_ns, status.st_size))
            if len(header) == len(names):
                if [name.casefold() for name in header] != [name.casefold() for name in names]:
                    raise ClickLogError(
                        f"{path} has no header, so its values would get other ids than they have in {sibling.name}. "
                        f"Pass names={header}, or names={names} if the two are unrelated."
                    )
                is_confirmed = True
    if names != CRITEO and not is_confirmed:
        warnings.warn(
            f"{path} has no header, so its columns are called {listed(names)}. Ids depend on these names. "
            "Pass names= to give it the ids of a file that has a header, or to keep these.",
            stacklevel=user_stacklevel(),
        )


@functools.lru_cache(1 << 16)
def _header_in(path: Path, version: tuple[int, int]) -> list[str]:
    """Cached for each `version` of the file, or opening every part of a log would read each as many times."""
    with contextlib.suppress(ClickLogError):
        columns = Columns(str(path), _sample(path), 0, [], [])
        return columns.names if columns.has_header else []
    return []


class ClickLog:
    """Stream a click log. Each trainer opens it for itself, and nothing is communicated. `len` counts its rows.

    Args:
        path: A file in Criteo's layout, CSV, or PaddleRec's slots, perhaps gzipped.
        label, dense, slots: Choose columns by name or position, or slots by name. By default they are inferred.
        names: The columns' names, for a file without a header. Ids depend on them, so give a part file its siblings'.
        decimal: "." or ",", the mark before decimals. The other may part thousands. By default it is inferred.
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
        names: Sequence[str] | None = None,
        decimal: str | None = None,
        layout: str | None = None,
        skip_bad_lines: bool = False,
    ) -> None:
        if layout not in (None, "columns", *ORDERS):
            raise ClickLogError(f"ClickLog: layout is {layout!r}. Give 'columns', 'slot:id' or 'id:slot', or None.")
        if decimal not in (None, ".", ","):
            raise ClickLogError(f"ClickLog: decimal is {decimal!r}. Give '.' or ',', or None.")
        if names is not None and (isinstance(names, str) or {type(name) for name in names} != {str}):
            raise ClickLogError(f"ClickLog: names is {names!r}. Give a list with a string for each column.")
        self.path, self.skipped = Path(path), 0
        self._skips, self._checked_line = skip_bad_lines, 0
        self._length: int | None = None
        sample, name = _sample(self.path), str(self.path)
        dense, slots = ([chosen] if isinstance(chosen, str) else chosen for chosen in (dense, slots))
        self._layout: Layout
        if layout in ORDERS or (layout is None and looks_like_slots(sample)):
            if names is not None:
                raise ClickLogError(f"{name} holds slot:id tokens, which name themselves. Leave names= out.")
            self._layout = Slots(name, sample, layout, label, dense, slots, lambda: read_lines(self.path))
        else:
            self._layout = columns = Columns(name, sample, label, dense, slots, names, decimal)
            if columns.guesses_names:
                _check_guessed_names(self.path, columns.names)
        self.dense, self.slots = self._layout.dense, self._layout.slots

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
        split_workers: bool | None = None,
    ) -> Iterator[Batch]:
        """Yield this trainer's share of each batch, in the file's order. Each trainer parses only its own rows.

        All trainers get the same number of batches, and a share of the last may be empty.

        Args:
            batch_size: Rows over all trainers.
            start, stop: The range of rows. By default, all.
            rank, world_size: This trainer's number, and how many there are. By default, the job's ranks.
            split_workers: True gives each worker of a DataLoader only its own turns, and False every batch. By default
                the loader gives what it would without workers, unless the dataset has looked at `get_worker_info()`.

        Raises:
            ClickLogError: A line is malformed. The message has its number.
        """
        if (rank is None) != (world_size is None):
            raise ClickLogError("batches: give both rank and world_size, or neither.")
        given = None if rank is None else (rank, world_size)
        rank, size = given or world.position()
        size = check_integer("world_size", size, 1, _MAX_COUNT)
        rank = check_integer("rank", rank, 0, size - 1)
        batch_size, start = (
            check_integer("batch_size", batch_size, 1, _MAX_COUNT),
            check_integer("start", start, 0, _MAX_COUNT),
        )
        stop = _MAX_COUNT if stop is None else check_integer("stop", stop, 0, _MAX_COUNT)
        has_own_rank = given is not None and size > world.position()[1]
        share = functools.partial(self._share, rank=rank, size=size)
        return own_turns(self._groups(batch_size, start, stop), share, split_workers, has_own_rank)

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
