"""A shard's rows in memory, and the index to them.

A row that the accessor has not admitted is narrow: it keeps only `Layout.narrow`, in a pool of its own. A row's
*place* is its number in the wide pool, or -2 minus its number in the narrow one. Its *tag* is the version in which it
last changed, above three flags.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numba.extending import register_jitable

from oarlock.sparse.engine.index import HASHES, MISSING, Index
from oarlock.sparse.engine.jit import kernel
from oarlock.sparse.engine.memory import pages
from oarlock.sparse.engine.simd import Lanes, along_row, floats_at, ints_at, prefetch
from oarlock.sparse.engine.spec import Layout
from oarlock.sparse.errors import TableError

MAX_ROWS = 2**31 - 1
NARROW, DIRTY, USED, FLAG_BITS = 1, 2, 4, 3  # dirty: not on disk as it is; used: looked up again of late
_AHEAD = 16
_POOLS = "UniTuple(i8, 6)"  # for each pool: the addresses of its rows and its tags, and the bytes of a row

Change = Callable[[np.ndarray, np.ndarray], Any]
"""Takes ids and their rows, which may be narrow: either way the counters end them."""


class Rows(NamedTuple):
    """Copies of rows, at full width whatever their tags say."""

    ids: np.ndarray
    tags: np.ndarray
    values: np.ndarray

    def part(self, which: Any) -> "Rows":
        return Rows(self.ids[which], self.tags[which], self.values[which])


class Watcher(Protocol):
    def preserve(self, ids: np.ndarray, places: np.ndarray) -> None:
        """These rows are about to change or go."""

    def preserve_all(self) -> None: ...


@along_row
def copy_floats(target: Lanes, source: Lanes) -> Any:
    return (source,)


@register_jitable(forceinline=True)
def _locate(pools: Any, place: int) -> tuple[int, int, int]:
    """The addresses of a row and of its tag, and the row's bytes."""
    row, (data, tags, size) = (place, pools[:3]) if place >= 0 else (-2 - place, pools[3:])
    return data + row * size, tags + 4 * row, size


@kernel(f"void({_POOLS}, i4[::1], i4[::1], f4[::1], i4[::1], f4[:, ::1], b1)")
def _transfer(pools: Any, places: Any, narrow: Any, blank: Any, tags: Any, values: Any, is_read: bool) -> None:
    width = len(blank)
    for i in range(len(places)):
        if i + _AHEAD < len(places):
            row, tag, size = _locate(pools, places[i + _AHEAD])
            prefetch(tag, 0)
            for offset in range(0, min(size, 512) + 60, 64):
                prefetch(row, min(offset, size - 4))
        row, tag, _ = _locate(pools, places[i])
        copy = np.int64(values.ctypes.data) + 4 * width * i
        if is_read:
            tags[i] = ints_at(tag)[0]
            copy_floats(width, (copy, row if places[i] >= 0 else np.int64(blank.ctypes.data)), ())
            for column in range(0 if places[i] >= 0 else len(narrow)):
                floats_at(copy)[narrow[column]] = floats_at(row)[column]
        else:
            ints_at(tag)[0] = tags[i]
            copy_floats(width if places[i] >= 0 else 0, (row, copy), ())
            for column in range(0 if places[i] >= 0 else len(narrow)):
                floats_at(row)[column] = floats_at(copy)[narrow[column]]


@kernel(f"void({_POOLS}, i4[::1], i4, i4, i4[::1])")
def _retag(pools: Any, places: Any, kept: int, added: int, before: Any) -> None:
    for i in range(len(places)):
        if i + 2 * _AHEAD < len(places):
            prefetch(_locate(pools, places[i + 2 * _AHEAD])[1], 0)
        if places[i] != MISSING:
            tag = ints_at(_locate(pools, places[i])[1])
            before[i] = tag[0]
            tag[0] = tag[0] & kept | added


@kernel("void(f4[:, ::1], i4[::1], i4[::1], f4[::1], i4)")
def _fill(data: Any, tags: Any, rows: Any, blank: Any, tag: int) -> None:
    for row in rows:
        copy_floats(len(blank), (np.int64(data.ctypes.data) + data.strides[0] * row, np.int64(blank.ctypes.data)), ())
        tags[row] = tag


@kernel("i8(i4[::1], i4[::1], i4[::1])")
def _by_pool(places: Any, which: Any, rows: Any) -> int:
    wide, narrow = 0, len(places) - 1
    for i in range(len(places)):
        is_narrow: Any = np.int64(places[i]) >> 63  # a mask, since the kind cannot be predicted
        at = np.uint64(wide + ((narrow - wide) & is_narrow))
        which[at], rows[at] = i, (places[i] ^ is_narrow) + is_narrow
        wide, narrow = wide + 1 + is_narrow, narrow + is_narrow
    return wide


class Pool:
    """Rows of one width. Keep no view of `data` or `tags` across a call that takes rows or resizes."""

    data: np.ndarray
    tags: np.ndarray
    _gaps: np.ndarray

    def __init__(self, blank: np.ndarray, flag: int) -> None:
        self.blank, self.flag = blank, flag
        self.count = self.end = 0  # the rows in use, and those with the gaps between them
        self.row_bytes = blank.nbytes + 4
        self._memory = [pages(0) for _ in range(3)]
        self.resize(0)

    def resize(self, capacity: int) -> None:
        self.data = self.tags = self._gaps = np.empty(0)
        width, sizes = len(self.blank), (self.blank.nbytes, 4, 4)
        try:
            for number, size in enumerate(sizes):
                self._memory[number] = pages(size * capacity, self._memory[number])
        except OSError as error:
            raise MemoryError(f"There is no memory for {capacity:,} rows of {sizes[0]} bytes.") from error
        finally:
            capacity = min(len(memory) // size for memory, size in zip(self._memory, sizes, strict=True))
            # Unlike `np.ndarray`, `frombuffer` pins the memory, so a view that outlives this call never dangles.
            self.data = np.frombuffer(self._memory[0], np.float32, capacity * width).reshape(-1, width)
            self.tags, self._gaps = (np.frombuffer(memory, np.int32, capacity) for memory in self._memory[1:])

    @property
    def gaps(self) -> np.ndarray:
        return self._gaps[: self.end - self.count]

    def flip(self, numbers: np.ndarray) -> np.ndarray:
        """The places of rows, or the rows at places."""
        return -2 - numbers if self.flag else numbers

    def holds(self, places: np.ndarray) -> np.ndarray:
        return places < MISSING if self.flag else places > MISSING

    def take(self, count: int) -> np.ndarray:
        """Rows of unspecified content."""
        end = max(self.end, self.count + count)
        if end > len(self.data):
            self.resize(end + end // 4)
        rows = np.concatenate([self.gaps[max(len(self.gaps) - count, 0) :], np.arange(self.end, end, dtype=np.int32)])
        self.count, self.end = self.count + count, end
        return rows

    def give_back(self, rows: np.ndarray) -> None:
        self.count -= len(rows)
        self.gaps[len(self.gaps) - len(rows) :] = rows


class Store:
    """Places stay good until the next call of `find`, `settle`, `scan` or `sweep`."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.index, self.count, self.version = layout, Index(), 0, 0
        self.pools = self.wide, self.narrow = Pool(layout.blank, 0), Pool(layout.blank[layout.narrow], NARROW)
        self.has_narrow = len(layout.narrow) < len(layout.blank)
        self.block_rows = max((2 << 20) // layout.blank.nbytes, 1)  # how many to copy at once
        self.is_tracked = False  # whether a change must be tagged
        self.watchers: dict[str, Watcher] = {}
        self._recent: tuple[np.ndarray, np.ndarray, int] | None = None

    @property
    def _where(self) -> tuple[int, ...]:
        return tuple(
            x for pool in self.pools for x in (pool.data.ctypes.data, pool.tags.ctypes.data, pool.blank.nbytes)
        )

    def find(self, ids: np.ndarray, create: Change | None = None, wide: bool = False) -> tuple[np.ndarray, int]:
        """The place of each of some distinct ids, or MISSING, and how many have none.

        With `create`, missing rows are made blank, narrow unless `wide`, and their ids and places passed to it.
        """
        # A push is nearly always for the ids of the last pull.
        if self._recent and np.array_equal(self._recent[0], ids):
            known, places, missing = self._recent
        else:
            known, (places, missing) = ids.copy(), self._find(ids)
        if missing and create:
            self._recent, absent = None, np.flatnonzero(places == MISSING)
            pool, new_ids = self.narrow if self.has_narrow and not wide else self.wide, ids[absent]
            rows = self._claim(pool, new_ids)
            self.count, places[absent], missing = self.count + missing, pool.flip(rows), 0
            _fill(pool.data, pool.tags, rows, pool.blank, self.version << FLAG_BITS | DIRTY | pool.flag)
            create(new_ids, pool.flip(rows))
        self._recent = known, places, missing
        return places, missing

    def _find(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        return self.index.find(ids)

    def _claim(self, pool: Pool, ids: np.ndarray) -> np.ndarray:
        if self.index.count + len(ids) > MAX_ROWS:
            raise TableError(f"One process holds at most {MAX_ROWS:,} rows of a table. Split it over more servers.")
        rows = pool.take(len(ids))
        try:
            self.index.add(ids, pool.flip(rows))
        except MemoryError:
            pool.give_back(rows)
            raise
        return rows

    def settle(self) -> None:
        """Call this at the end of an operation."""

    def by_pool(self, places: np.ndarray) -> Iterator[tuple[Pool, np.ndarray, np.ndarray]]:
        """Each pool, with the positions of the places that are in it, and their rows there."""
        which, rows = np.empty_like(places), np.empty_like(places)
        wide = _by_pool(places, which, rows)
        return iter([(self.wide, which[:wide], rows[:wide]), (self.narrow, which[wide:], rows[wide:])])

    def get(self, ids: np.ndarray, places: np.ndarray) -> Rows:
        rows = Rows(ids, np.empty_like(places), np.empty((len(ids), len(self.layout.blank)), np.float32))
        _transfer(self._where, places, self.layout.narrow, self.layout.blank, rows.tags, rows.values, True)
        return rows

    def set(self, places: np.ndarray, tags: np.ndarray, values: np.ndarray) -> None:
        _transfer(self._where, places, self.layout.narrow, self.layout.blank, tags, values, False)

    def retag(self, places: np.ndarray, kept: int = -1, added: int = 0) -> np.ndarray:
        """Keep some bits of the rows' tags and add others. Returns the tags as they were."""
        before = np.empty_like(places)
        _retag(self._where, places, kept, added, before)
        return before

    def before_change(self, ids: np.ndarray, places: np.ndarray) -> None:
        for watcher in self.watchers.values():
            watcher.preserve(ids, places)
        if self.is_tracked:
            self.retag(places, NARROW | USED, self.version << FLAG_BITS | DIRTY)

    def widen(self, ids: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Make rows wide, and return their places."""
        if not len(which := np.flatnonzero(places < MISSING)):
            return places
        self._recent, rows, moved = None, self.get(ids[which], places[which]), self.wide.take(len(which))
        self.set(moved, rows.tags & ~NARROW, rows.values)
        self.index.replace(rows.ids, moved)
        self.narrow.give_back(self.narrow.flip(places[which]))
        places = places.copy()
        places[which] = moved
        return places

    def load(self, ids: np.ndarray, values: np.ndarray) -> None:
        """Set whole rows. Those that lose nothing by it are kept narrow."""
        is_wide = np.ones(len(ids), np.bool_)
        if self.has_narrow:
            differs = values.view(np.int32) != self.layout.blank.view(np.int32)
            differs[:, self.layout.narrow[:-1]] = False  # the last is the flag of admission
            is_wide = differs.any(1)
        for wide in (True, False):
            own_ids, own_values = ids[is_wide == wide], values[is_wide == wide]
            places, _ = self.find(own_ids, lambda *_: None, wide)
            places = self.widen(own_ids, places) if wide else places
            self.set(places, (places < MISSING).astype(np.int32) * NARROW | DIRTY, own_values)

    def _drop(self, ids: np.ndarray, places: np.ndarray) -> None:
        self._recent = None
        self.index.remove(ids)
        for pool, _, rows in self.by_pool(places):
            pool.give_back(rows)

    def remove(self, ids: np.ndarray, places: np.ndarray) -> None:
        """Remove rows that have no copy on disk."""
        self._drop(ids, places)
        self.count -= len(ids)

    def _compact(self) -> None:
        """Move the last rows into the gaps, and give the memory back."""
        for pool in (pool for pool in self.pools if pool.count < pool.end):
            self._recent, gaps = None, pool.gaps[pool.gaps < pool.count]
            for ids, places in self.index.entries() if len(gaps) else ():
                movers = np.flatnonzero(pool.flip(places) >= pool.count)
                for start in range(0, len(movers), self.block_rows):
                    which = movers[start : start + self.block_rows]
                    old, new, gaps = pool.flip(places[which]), gaps[: len(which)], gaps[len(which) :]
                    pool.data[new], pool.tags[new] = pool.data[old], pool.tags[old]
                    self.index.replace(ids[which], pool.flip(new))
            pool.end = pool.count
            pool.resize(pool.count)
        self.index.fit()

    def read(self, start: int, stop: int, after: int, until: int) -> Iterator[Rows]:
        """The rows in a range of hashes whose versions are above `after` and at most `until`."""
        for ids, places in self.index.entries(start, stop):
            versions = self.retag(places) >> FLAG_BITS
            wanted = (after < versions) & (versions <= until)
            yield self.get(ids[wanted], places[wanted])

    def _blocks(self) -> Iterator[tuple[Pool, slice, np.ndarray]]:
        """Each row in memory, in runs of neighbours, with their ids."""
        self._compact()
        for pool in (pool for pool in self.pools if pool.count):
            own = np.empty(pool.count, np.int64)
            for ids, places in self.index.entries(0, HASHES):
                which = pool.holds(places) if pool.count < self.index.count else slice(None)
                own[pool.flip(places[which])] = ids[which]
            for start in range(0, len(own), self.block_rows):
                rows = slice(start, min(start + self.block_rows, len(own)))
                yield pool, rows, own[rows]

    def scan(self, look: Change) -> None:
        """Show every row to `look`."""
        for pool, rows, ids in self._blocks():
            look(ids, pool.data[rows])

    def sweep(self, change: Change | None, is_doomed: Change | None = None) -> None:
        """Let `change` write to every row, and then remove those that `is_doomed` masks."""
        for watcher in self.watchers.values() if change else ():
            watcher.preserve_all()
        for pool, rows, ids in self._blocks():
            if change:
                change(ids, pool.data[rows])
                pool.tags[rows] = pool.tags[rows] & (NARROW | USED) | self.version << FLAG_BITS | DIRTY
            if is_doomed and len(doomed := np.flatnonzero(is_doomed(ids, pool.data[rows]))):
                places = pool.flip((rows.start + doomed).astype(np.int32))
                for watcher in self.watchers.values():
                    watcher.preserve(ids[doomed], places)
                self.remove(ids[doomed], places)
        self._compact()

    def set_aside(self, owner: Watcher, rows: Rows) -> Callable[[], Rows]:
        """Keep copies of rows for later, and return what gets them back."""
        return lambda: rows

    def vacate(self, nbytes: float = math.inf) -> None:
        """Something else is about to need so much of the memory."""
