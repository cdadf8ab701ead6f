"""Rows of floats, numbered from 0 without gaps, and an index from any int64 id to its row."""

import math
from collections.abc import Iterator

import numpy as np

from oarlock.sparse.engine import kernels
from oarlock.sparse.engine.memory import pages
from oarlock.sparse.errors import TableError

MAX_ROWS = 2**31 - 1
# The index takes 64 bytes for five ids. Between these loads that is 16 to 22.5 bytes a row.
_MAX_LOAD, _MIN_LOAD = 0.8, 0.57
ROW_OVERHEAD_BYTES = 24
_BUCKETS_AT_ONCE = 1 << 14


def _new_index(rows: int) -> np.ndarray:
    buckets = max(math.ceil(rows / _MIN_LOAD / kernels.BUCKET_IDS), 64)
    return np.ndarray((buckets, 16), np.int32, pages(64 * buckets))


def _entries(index: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids and their rows, a block at a time."""
    for start in range(0, len(index), _BUCKETS_AT_ONCE):
        block = index[start : start + _BUCKETS_AT_ONCE]
        buckets, places = np.nonzero(np.arange(kernels.BUCKET_IDS) < block[:, kernels.COUNT, None])
        yield block.view(np.int64)[buckets, places], block[buckets, kernels.FIRST_ROW + places]


class Store:
    """Keep no view of `data` or `changed` across a call that adds or removes rows."""

    data: np.ndarray
    changed: np.ndarray  # the version in which each row last changed, which moves with it

    def __init__(self, width: int) -> None:
        self.width, self.count = width, 0
        self._index = _new_index(0)
        self._row_memory, self._flag_memory = pages(0), pages(0)
        self._resize(0)

    def _resize(self, capacity: int) -> None:
        self.data = self.changed = np.empty(0)
        try:
            self._row_memory = pages(4 * self.width * capacity, self._row_memory)
            self._flag_memory = pages(4 * capacity, self._flag_memory)
        except OSError as error:
            raise MemoryError(f"There is no memory for {capacity:,} rows of {4 * self.width} bytes.") from error
        finally:
            capacity = min(len(self._row_memory) // (4 * self.width), len(self._flag_memory) // 4)
            self.data = np.ndarray((capacity, self.width), np.float32, self._row_memory)
            self.changed = np.ndarray(capacity, np.int32, self._flag_memory)

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """The row of each id, or -1, and how many have none."""
        rows = np.empty(len(ids), np.int32)
        return rows, kernels.find(self._index, ids, rows)

    def add(self, ids: np.ndarray) -> np.ndarray:
        """Give rows, of unspecified content, to distinct ids that have none."""
        count = self.count + len(ids)
        if count > MAX_ROWS:
            raise TableError(f"One process holds at most {MAX_ROWS:,} rows of a table. Split it over more servers.")
        if count > len(self.data):
            self._resize(count + count // 4)
        if count > _MAX_LOAD * kernels.BUCKET_IDS * len(self._index):
            index = _new_index(count)
            for old_ids, old_rows in _entries(self._index):
                kernels.insert(index, index.view(np.int64), old_ids, old_rows)
            self._index = index
        rows = np.arange(self.count, count, dtype=np.int32)
        self.count = count
        kernels.insert(self._index, self._index.view(np.int64), ids, rows)
        return rows

    def ids(self) -> np.ndarray:
        """The id of each row."""
        ids = np.empty(self.count, np.int64)
        for block_ids, rows in _entries(self._index):
            ids[rows] = block_ids
        return ids

    def compaction(self, evicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The trailing rows that move, and the gaps that they fill, once the rows masked by `evicted` are gone."""
        count = self.count - int(evicted.sum())
        return count + np.flatnonzero(~evicted[count:]), np.flatnonzero(evicted[:count])

    def remove(self, evicted: np.ndarray) -> np.ndarray:
        """Remove the rows under a mask, give their memory back, and return their ids."""
        ids, (movers, gaps) = self.ids(), self.compaction(evicted)
        removed = ids[evicted]
        count = self.count - len(removed)
        index = _new_index(count)
        ids[gaps] = ids[movers]
        kernels.insert(index, index.view(np.int64), ids[:count], np.arange(count, dtype=np.int32))
        for start in range(0, len(gaps), 1 << 16):
            part = slice(start, start + (1 << 16))
            self.data[gaps[part]], self.changed[gaps[part]] = self.data[movers[part]], self.changed[movers[part]]
        self._index, self.count = index, count
        self._resize(count)
        return removed
