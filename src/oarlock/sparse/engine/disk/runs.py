"""Rows on disk, as a small log-structured merge tree for each partition of the ids.

A write appends a sorted run, and a newer run hides an older one's rows. Nothing is overwritten, and a new run counts
only once it is whole, so a failed write loses nothing.
"""

import functools
import os
import resource
import threading
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from oarlock.sparse.engine.disk import records
from oarlock.sparse.engine.disk.scratch import Scratch, failure
from oarlock.sparse.engine.index import Index, ranges
from oarlock.sparse.engine.memory import pages
from oarlock.sparse.engine.spec import Layout
from oarlock.sparse.engine.store import Rows

# Records in a bucket. The oldest run is asked last, so its filter seldom saves a read.
_BUCKET, _OLDEST_BUCKET = 5, 10
_MOST_RUNS = 16
# A partition is rewritten when it has grown to so many times its oldest run. Each has its own, so they take turns.
_LEAST_GROWTH, _MOST_GROWTH = 1.75, 2.5
_MOST_READERS, _LEAST_SHARE = 8, 1024
_NO_PLAN = np.empty((0, 3), np.int64)


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MOST_READERS)


def _at_once(calls: list[Callable[[], bool]]) -> list[bool]:
    """Run calls on threads that end with them, so that a fork or an exit never meets one. One that raises is False."""
    results, threads = [False] * len(calls), []

    def run(number: int) -> None:
        results[number] = calls[number]()

    try:
        for number in range(1, len(calls)):
            try:
                (thread := threading.Thread(target=run, args=(number,))).start()
                threads.append(thread)
            except RuntimeError:  # Python is exiting, or the system has no thread to give
                run(number)
        run(0)
    finally:
        for thread in threads:
            thread.join()
    return results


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
        self.longest = 0  # no bucket has more words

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
        self.directory, self.shift, self.longest = new, self.shift + 1, int(np.diff(new[:, 0]).max())


class Runs:
    """`room` is the bytes that directories may take, and `block_rows` the rows that are copied at once."""

    def __init__(self, folder: str, layout: Layout, index: Index, parts: int, room: int, block_rows: int) -> None:
        self._folder, self._layout, self._room, self._block_rows = folder, layout, room, block_rows
        self._index = index
        self._form = index.salt, records.HEADER + len(layout.blank), records.HEADER + len(layout.narrow)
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
        self._longest = max((run.longest for run in runs), default=0)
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
        bucket = _OLDEST_BUCKET if file is None else _BUCKET
        file = Scratch(self._folder) if file is None or file.is_inherited else file
        run = Run(file, version, min(most // bucket, self._room // 16 // len(self.parts)) + 1)

        def described() -> Iterator[np.ndarray]:
            for words in blocks:
                run.count += records.describe(words, self._form, run.buckets, run.directory)
                yield words

        file.append(described())
        run.longest = int(run.directory[1:, 0].max())
        np.cumsum(run.directory[:, 0], out=run.directory[:, 0])
        while len(run.directory) > 2 and run.count < 0.7 * bucket * (len(run.directory) - 1):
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
        growth = _LEAST_GROWTH + (_MOST_GROWTH - _LEAST_GROWTH) * part / len(self.parts)
        if len(runs) > 1 and sum(file.size for file in {run.file for run in runs}) > growth * runs[0].size:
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

    def fetch(self, ids: np.ndarray) -> list[tuple[np.ndarray, Rows]]:
        """Blocks of the rows of those ids that are here, with their positions among the ids."""
        # A read is a system call and a chain of cache misses, which only other threads can overlap. Each thread takes
        # its own partitions, since those that share a file contend for it.
        readers = max(min(_cores(), len(self.parts), len(ids) // _LEAST_SHARE), 1)
        reader = (
            (self._index.hashes(ids) & np.uint64(len(self.parts) - 1)).astype(np.uint8) * readers // len(self.parts)
        )
        shares = [np.flatnonzero(reader == number) for number in range(readers)]
        calls = []
        for share in shares:
            is_found, words = np.empty(len(share), np.bool_), np.empty(len(share) * self._form[1], np.int32)
            calls.append((self._table[0], ids[share], self._form, np.empty(self._longest, np.int32), is_found, words))
        sectors = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        for call in calls if self._is_slow and hasattr(os, "posix_fadvise") else ():
            # A device serves many reads at once, if it hears of them.
            records.fetch(*call, plan := np.zeros((len(call[1]), 3), np.int64))
            for descriptor, offset, size in plan[plan[:, 2] > 0].tolist():
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        if not all(_at_once([functools.partial(records.fetch, *call, _NO_PLAN) for call in calls])):
            raise failure(self._folder, "read", "the system reported an error")
        # A page is eight sectors, so this is when about one read in thirty was not in the system's cache.
        self._is_slow = 4 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - sectors) > len(ids)
        return [
            (share[is_found], self.decode(words, int(is_found.sum())))
            for share, (*_, is_found, words) in zip(shares, calls, strict=True)
        ]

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
