"""A store that keeps within a memory budget: its rows in memory are a cache of those on disk.

An operation makes room before it changes anything, and then has all its rows in memory, so it is the same operation
as without a budget. The clock algorithm picks the rows that leave, a partition at a time.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.disk.runs import Runs
from oarlock.sparse.engine.disk.scratch import Scratch
from oarlock.sparse.engine.index import MISSING
from oarlock.sparse.engine.spec import Layout
from oarlock.sparse.engine.store import DIRTY, FLAG_BITS, NARROW, USED, Change, Rows, Store, Watcher
from oarlock.sparse.errors import TableError, TableFileError

_LEAST_MEMORY, _LEAST_ROWS = 32 << 10, 64


class Cache(Store):
    def __init__(self, layout: Layout, budget: Budget) -> None:
        super().__init__(layout)
        self._folder, self._memory = budget.folder, budget.memory
        if self._memory < (least := max(_LEAST_MEMORY, _LEAST_ROWS * self.wide.row_bytes)):
            raise TableError(
                f"Table: memory is {self._memory:,} bytes, which is too little to work in. Give at least {least:,},"
                " and for speed enough for the rows of many batches."
            )
        self._limit = self._memory - self._memory // 16  # the rest is for blocks on their way to and from the disk
        self.block_rows = max(min(self._memory // 128, 1 << 20), 1 << 16) // layout.blank.nbytes + 1
        parts = 1 << min(max((self._memory >> 22).bit_length(), 1), 4)
        self._cold = Runs(self._folder, layout, self.index, parts, self._memory // 4, self.block_rows)
        # A file for each snapshot: one that they shared would grow for as long as any two overlapped.
        self._aside: weakref.WeakKeyDictionary[Watcher, weakref.ref[Scratch]] = weakref.WeakKeyDictionary()
        self._hand = self._lacked = 0
        Scratch(self._folder)  # a folder that cannot be written fails now, and not hours later

    def _bytes(self, with_gaps: bool = False) -> int:
        rows = sum(pool.row_bytes * (pool.end if with_gaps else pool.count) for pool in self.pools)
        return rows + self.index.nbytes + self._cold.nbytes

    def _evict(self) -> None:
        """Write out the rows of the next partition that were not used again since its last turn."""
        leaving = []
        for ids, places in self.index.entries(parts=len(self._cold.parts), part=self._hand):
            tags = self.retag(places, ~USED)
            is_idle = tags & USED == 0
            leaving.append((ids[is_idle], places[is_idle], tags[is_idle] & DIRTY > 0))

        def blocks() -> Iterator[Rows]:
            for ids, places, is_dirty in leaving:
                order = np.flatnonzero(is_dirty)[np.argsort(self.index.hashes(ids[is_dirty]))]
                for start in range(0, len(order), self.block_rows):
                    which = order[start : start + self.block_rows]
                    yield self.get(ids[which], places[which])

        if count := sum(int(is_dirty.sum()) for *_, is_dirty in leaving):
            self._cold.add(self._hand, blocks(), count, self.version)
        for ids, places, _ in leaving:
            self._drop(ids, places)
        self._hand = (self._hand + 1) % len(self._cold.parts)

    def _trim(self, limit: float) -> None:
        while self._bytes() > limit and self.index.count:
            self._evict()
            self.index.fit()
        if self._bytes(with_gaps=True) > self._memory:
            self._compact()

    def settle(self) -> None:
        # The operation is done. If the disk is full, the next one says so before it changes anything.
        with contextlib.suppress(TableFileError):
            self._trim(self._memory)

    def vacate(self, nbytes: float = math.inf) -> None:
        with contextlib.suppress(TableFileError):
            self._trim(self._memory - nbytes)
        self._compact()

    def _find(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        self._recent = None
        # Room for as many rows as the last batch lacked. If more come, `settle` sees to it.
        self._trim(self._limit - min(min(len(ids), self._lacked) * self.wide.row_bytes, self._limit // 4))
        places, missing = self.index.find(ids)
        self.retag(places, added=USED)
        self._lacked, absent = missing, np.flatnonzero(places == MISSING)
        for start in range(0, len(absent) if self.count > self.index.count else 0, 4 * self.block_rows):
            asked = absent[start : start + 4 * self.block_rows]
            for which, rows in self._cold.fetch(ids[asked]):
                places[asked[which]], missing = self._bring_in(rows), missing - len(which)
        return places, missing

    def _bring_in(self, rows: Rows) -> np.ndarray:
        places = np.empty(len(rows.ids), np.int32)
        for pool in self.pools[: 1 + self.has_narrow]:
            own = np.flatnonzero(rows.tags & NARROW == pool.flag) if self.has_narrow else slice(None)
            places[own] = pool.flip(self._claim(pool, rows.ids[own]))
            self.set(places[own], rows.tags[own] & ~(DIRTY | USED), rows.values[own])
        return places

    def _is_cold(self, rows: Rows) -> np.ndarray:
        """A row that is in memory too may be stale on disk."""
        return self.index.find(rows.ids)[0] == MISSING

    def read(self, start: int, stop: int, after: int, until: int) -> Iterator[Rows]:
        yield from super().read(start, stop, after, until)
        for rows in self._cold.read(start, stop, after):
            versions = rows.tags >> FLAG_BITS
            yield rows.part(self._is_cold(rows) & (after < versions) & (versions <= until))

    def scan(self, look: Change) -> None:
        super().scan(look)
        for rows in self._cold.scan():
            is_cold = self._is_cold(rows)
            look(rows.ids[is_cold], rows.values[is_cold])

    def sweep(self, change: Change | None, is_doomed: Change | None = None) -> None:
        for watcher in self.watchers.values():
            watcher.preserve_all()
        kept = 0

        def edit(rows: Rows) -> Rows:
            nonlocal kept
            rows = rows.part(self._is_cold(rows))
            if change:
                change(rows.ids, rows.values)
                rows.tags[:] = rows.tags & NARROW | self.version << FLAG_BITS
            rows = rows.part(~is_doomed(rows.ids, rows.values)) if is_doomed else rows
            kept += len(rows.ids)
            return rows

        # The disk comes first, since only that can fail. It keeps no copy of the rows in memory, so they are dirty.
        for pool in self.pools:
            pool.tags[: pool.end] |= DIRTY
        self._cold.rewrite(edit, self.version)
        self.count = kept + self.index.count
        super().sweep(change, is_doomed)

    def set_aside(self, owner: Watcher, rows: Rows) -> Callable[[], Rows]:
        file = self._aside[owner]() if owner in self._aside else None
        if file is None or file.is_inherited:
            file = Scratch(self._folder)
            self._aside[owner] = weakref.ref(file)  # it goes with the last of its rows
        words, start, count = self._cold.encode(rows), file.size, len(rows.ids)
        file.append([words])
        size = len(words)

        def get_back() -> Rows:
            file.read(start, words := np.empty(size, np.int32))
            return self._cold.decode(words, count)

        return get_back
