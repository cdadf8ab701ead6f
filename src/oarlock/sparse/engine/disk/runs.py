"""Rows on disk, as a small log-structured merge tree for each partition of the ids.

A write appends a sorted run, and a newer run hides an older one's rows. Nothing is overwritten, and a new run counts
only once it is whole, so a failed write loses nothing.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from oarlock.sparse.engine.disk import records
from oarlock.sparse.engine.disk.scratch import Scratch, failure
from oarlock.sparse.engine.index import ranges
from oarlock.sparse.engine.memory import pages
from oarlock.sparse.engine.spec import Layout
from oarlock.sparse.engine.store import Rows

_BUCKET_RECORDS, _MOST_RUNS = 5, 16
# A partition is rewritten when its file has grown to this many times its oldest run.
_GROWTH = 2.5
_SLOW_READ = 8e-6  # seconds: a read that took this long went to the device


def _new_directory(buckets: int) -> np.ndarray:
    # The allocator would keep a large one's memory after it has gone.
    if buckets < 1 << 12:
        return np.zeros((buckets + 1, 2), np.int64)
    return np.ndarray((buckets + 1, 2), np.int64, pages(16 * (buckets + 1)))


class Run:
    def __init__(self, file: Scratch, version: int, buckets: int) -> None:
        self.file, self.count, self.version = file, 0, version  # no row of it has changed in a later version
        self.buckets, self.shift, self.directory = buckets, 0, _new_directory(buckets)
        self.directory[0, 0] = file.size

    @property
    def size(self) -> int:
        return int(self.directory[-1, 0] - self.directory[0, 0])

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """The words that hold a range of hashes."""
        first, last = ((hashed * self.buckets >> 32) >> self.shift for hashed in (start, stop - 1))
        return int(self.directory[first, 0]), int(self.directory[last + 1, 0])

    def coarsen(self) -> None:
        """Halve the directory. A lookup then reads more, and more often in vain."""
        old, new = self.directory, _new_directory(len(self.directory) // 2)
        new[:-1], new[-1] = old[:-1:2], old[-1]
        new[: len(old[1::2]), 1] |= old[1::2, 1]
        self.directory, self.shift = new, self.shift + 1


class Runs:
    """`room` is the bytes that directories may take, and `block_rows` the rows that are copied at once."""

    def __init__(self, folder: str, layout: Layout, salt: int, parts: int, room: int, block_rows: int) -> None:
        self._folder, self._layout, self._room, self._block_rows = folder, layout, room, block_rows
        self._form = salt, records.HEADER + len(layout.blank), records.HEADER + len(layout.narrow)
        self._is_slow = False
        self._adopt([[] for _ in range(parts)])

    def _adopt(self, parts: list[list[Run]]) -> None:
        runs = [run for part in parts for run in part]
        while (nbytes := sum(run.directory.nbytes for run in runs)) > max(self._room, 32 * len(runs)):
            max(runs, key=lambda run: len(run.directory)).coarsen()
        table = np.zeros((len(parts), max(map(len, parts)), 4), np.int64)
        for lines, part in zip(table, parts, strict=True):
            for line, run in zip(lines, reversed(part), strict=False):
                line[:] = run.file.descriptor, run.directory.ctypes.data, run.buckets, run.shift
        # The table holds addresses, so what they point to must live as long as it does.
        self.parts, self.nbytes, self._table = parts, nbytes, (table, [run.directory for run in runs])

    def _with(self, part: int, runs: list[Run]) -> None:
        self._adopt([runs if number == part else own for number, own in enumerate(self.parts)])

    def encode(self, rows: Rows) -> np.ndarray:
        words = np.empty(len(rows.ids) * self._form[1], np.int32)
        return words[: records.encode(*rows, self._layout.narrow, words)]

    def decode(self, words: np.ndarray, count: int) -> Rows:
        layout = self._layout
        rows = Rows(
            np.empty(count, np.int64), np.empty(count, np.int32), np.empty((count, len(layout.blank)), np.float32)
        )
        records.decode(words, layout.narrow, layout.blank, *rows)
        return rows

    def _write(self, file: Scratch | None, blocks: Iterable[np.ndarray], most: int, version: int) -> list[Run]:
        """A run of at most so many records, or none if there are none."""
        file = Scratch(self._folder) if file is None or file.is_inherited else file
        run = Run(file, version, min(most // _BUCKET_RECORDS, self._room // 16 // len(self.parts)) + 1)
        try:
            for words in blocks:
                file.append(words)
                run.count += records.describe(words, self._form, run.buckets, run.directory)
        except BaseException:
            file.cut(int(run.directory[0, 0]))
            raise
        np.cumsum(run.directory[:, 0], out=run.directory[:, 0])
        while len(run.directory) > 2 and run.count < 0.7 * _BUCKET_RECORDS * (len(run.directory) - 1):
            run.coarsen()
        return [run] if run.count else []

    def _merged(self, runs: list[Run], start: int, stop: int) -> tuple[np.ndarray, int]:
        """The newest record of each id in a range of hashes, and their number."""
        spans = [run.span(start, stop) for run in runs]
        bounds = np.cumsum([0, *(last - first for first, last in spans)], dtype=np.int64)
        words, out = np.empty(bounds[-1], np.int32), np.empty(bounds[-1], np.int32)
        for run, (first, last), at in zip(runs, spans, bounds, strict=False):
            run.file.read(first, words[at : at + last - first])
        count, size = records.merge(words, bounds, self._form, start, stop, out)
        return out[:size], count

    def _all_merged(self, runs: list[Run]) -> Iterator[tuple[np.ndarray, int]]:
        pieces = sum(run.count for run in runs) // self._block_rows + 1
        return (self._merged(runs, start, stop) for start, stop in ranges(pieces))

    def _tidy(self, part: int) -> None:
        runs = self.parts[part]
        if len(runs) > 1 and max(runs[-1].file.size, sum(run.size for run in runs)) > _GROWTH * runs[0].size:
            first, file = 0, None
        elif len(runs) >= _MOST_RUNS:
            sizes, file = [run.size for run in runs], runs[-1].file
            first = next((n for n in range(1, len(runs) - 2) if sizes[n] <= sum(sizes[n + 1 :])), len(runs) - 2)
        else:
            return
        blocks, most = (words for words, _ in self._all_merged(runs[first:])), sum(run.count for run in runs[first:])
        self._with(part, runs[:first] + self._write(file, blocks, most, runs[-1].version))

    def add(self, part: int, blocks: Iterable[Rows], count: int, version: int) -> None:
        """Write rows of one partition, which come in the order of their hashes."""
        self._tidy(part)
        runs = self.parts[part]
        self._with(part, runs + self._write(runs[-1].file if runs else None, map(self.encode, blocks), count, version))

    def fetch(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, Rows]]:
        """Blocks of the rows of those ids that are here, with their positions among the ids."""
        which, spans = np.arange(len(ids)), np.zeros((len(ids), 4), np.int64)
        while True:
            records.locate(self._table[0], self._form[0], ids, spans)
            if not (maybe := spans[:, 3] > 0).any():
                return
            if not maybe.all():
                which, ids, spans = which[maybe], ids[maybe], spans[maybe]
            is_found = np.empty(len(ids), np.bool_)
            for start in range(0, len(ids), self._block_rows):
                block = slice(start, start + self._block_rows)
                rows = self._read(ids[block], spans[block], is_found[block])
                yield which[block][is_found[block]], rows
            which, ids, spans = which[~is_found], ids[~is_found], spans[~is_found]

    def _read(self, ids: np.ndarray, spans: np.ndarray, is_found: np.ndarray) -> Rows:
        if self._is_slow and hasattr(os, "posix_fadvise"):  # a device serves many reads at once
            for _, descriptor, first, size in spans.tolist():
                os.posix_fadvise(descriptor, 4 * first, 4 * size, os.POSIX_FADV_WILLNEED)
        bucket, words = np.empty(spans[:, 3].max(), np.int32), np.empty(len(ids) * self._form[1], np.int32)
        began = time.perf_counter()
        if records.fetch(ids, spans, self._form, bucket, is_found, words) < 0:
            raise failure(self._folder, "read", "the system reported an error")
        self._is_slow = time.perf_counter() - began > _SLOW_READ * len(ids)
        return self.decode(words, np.count_nonzero(is_found))

    def read(self, start: int, stop: int, after: int) -> Iterator[Rows]:
        """The rows in a range of hashes, but perhaps not those whose versions are at most `after`."""
        for runs in self.parts:
            if newer := [run for run in runs if run.version > after]:
                yield self.decode(*self._merged(newer, start, stop))

    def scan(self) -> Iterator[Rows]:
        return (self.decode(*block) for runs in self.parts if runs for block in self._all_merged(runs))

    def rewrite(self, edit: Callable[[Rows], Rows], version: int) -> None:
        """Replace every block of rows by what `edit` makes of it, or none if a write fails."""
        parts = []
        for runs in self.parts:
            blocks = (self.encode(edit(self.decode(*block))) for block in self._all_merged(runs))
            parts.append(self._write(None, blocks, sum(run.count for run in runs), version) if runs else [])
        self._adopt(parts)
