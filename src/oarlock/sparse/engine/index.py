"""A hash table from any int64 id to an int32, which changes size a piece at a time.

A bucket is one cache line: five ids, their five values, and a word that counts them and, above that, the ids that had
to go past it. Buckets are in the order of their ids' hashes, so a range of hashes is read in sequence, and one number
says how much has moved to a new array.
"""

import math
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.extending import register_jitable

from oarlock.sparse.engine.jit import kernel
from oarlock.sparse.engine.memory import pages, release
from oarlock.sparse.engine.simd import (
    below,
    first_equal,
    hashes_within,
    ints_at,
    longs_at,
    lowest_bit,
    mix,
    prefetch,
    top,
)

MISSING = -1
HASHES = 1 << 32  # ranges are of the top 32 bits of a hash
_SLOTS, _VALUES, _COUNTS, _PASSED = 5, 10, 15, 8
# Between these loads the index takes 16 to 22.5 bytes an id.
_MIN_LOAD, _MAX_LOAD = 0.57, 0.8
# Ids moved for each that is added, so that the old array is under 90% full when the last has left.
_PACE = 8
_BUCKETS_AT_ONCE, _AHEAD = 1 << 13, 32
_WHERE = "UniTuple(i8, 6)"  # the address and size of the array and of the old one, the hashes moved, and the salt


def ranges(pieces: int, start: int = 0, stop: int = HASHES) -> Iterator[tuple[int, int]]:
    """A range of hashes in about so many equal pieces."""
    step = max(-(-(stop - start) // max(pieces, 1)), 1)
    return ((low, min(low + step, stop)) for low in range(start, stop, step))


@register_jitable(forceinline=True)
def _home(where: Any, key: int) -> tuple[int, int, int]:
    """The address of an id's first bucket, and the bounds of its array."""
    hashed = mix(key, where[5])
    base, buckets = (where[0], where[1]) if top(hashed, 32) < where[4] else (where[2], where[3])
    return base + 64 * below(hashed, buckets), base, base + 64 * buckets


@register_jitable(forceinline=True)
def _seek(where: Any, key: int) -> tuple[int, int]:
    """The bucket that holds an id and its position there, or position -1."""
    home, base, end = _home(where, key)
    bucket = home
    while True:
        position, counts = first_equal(bucket, key), ints_at(bucket)[_COUNTS]
        if position < counts & (_PASSED - 1):
            return bucket, position
        bucket = bucket + 64 if bucket + 64 < end else base
        if counts < _PASSED or bucket == home:
            return bucket, -1


@kernel(f"i8({_WHERE}, i8[::1], i4[::1])")
def _find(where: Any, ids: Any, values: Any) -> int:
    """First each id's own bucket, without a branch, and then the few ids that may lie beyond it."""
    homes, beyond = np.empty(len(ids), np.int64), np.empty(len(ids), np.int32)
    for i in range(len(ids)):
        homes[i] = _home(where, ids[i])[0]
    missing = unsure = np.int64(0)
    for i in range(len(ids)):
        if i + 2 * _AHEAD < len(ids):
            prefetch(homes[np.uint64(i + 2 * _AHEAD)], 0)
        position, ints = first_equal(homes[i], ids[i]), ints_at(homes[i])
        is_here = np.int64(position < ints[_COUNTS] & (_PASSED - 1))
        is_unsure = (1 - is_here) & np.int64(ints[_COUNTS] >= _PASSED)
        values[i], beyond[np.uint64(unsure)] = ints[_VALUES + (position & -is_here)] | (is_here - 1), i
        missing, unsure = missing + 1 - is_here, unsure + is_unsure
        prefetch(homes[i], 64 * is_unsure)
    for at in range(unsure):
        ahead = homes[beyond[min(at + _AHEAD // 2, int(unsure) - 1)]]
        for offset in (0, 64, 128):
            prefetch(ahead, offset)
        bucket, position = _seek(where, ids[beyond[at]])
        if position >= 0:
            values[beyond[at]] = ints_at(bucket)[_VALUES + position]
            missing -= 1
    return int(missing)


@kernel(f"void({_WHERE}, i8[::1], i4[::1])")
def _insert(where: Any, ids: Any, values: Any) -> None:
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(_home(where, ids[np.uint64(i + _AHEAD)])[0], 0)
        bucket, base, end = _home(where, ids[i])
        while ints_at(bucket)[_COUNTS] & (_PASSED - 1) == _SLOTS:
            ints_at(bucket)[_COUNTS] += _PASSED
            bucket = bucket + 64 if bucket + 64 < end else base
        keys, ints = longs_at(bucket), ints_at(bucket)
        position = ints[_COUNTS] & (_PASSED - 1)
        keys[position], ints[_VALUES + position] = ids[i], values[i]
        ints[_COUNTS] += 1


@kernel(f"void({_WHERE}, i8[::1], i4[::1])")
def _replace(where: Any, ids: Any, values: Any) -> None:
    """Give new values to ids that are there. With no values, remove them."""
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(_home(where, ids[np.uint64(i + _AHEAD)])[0], 0)
        bucket, position = _seek(where, ids[i])
        keys, ints = longs_at(bucket), ints_at(bucket)
        if len(values):
            ints[_VALUES + position] = values[i]
            continue
        ints[_COUNTS] -= 1
        last = ints[_COUNTS] & (_PASSED - 1)
        keys[position], ints[_VALUES + position] = keys[last], ints[_VALUES + last]
        passed, base, end = _home(where, ids[i])
        while passed != bucket:
            ints_at(passed)[_COUNTS] -= _PASSED
            passed = passed + 64 if passed + 64 < end else base


@kernel("i8(i4[:, ::1], i8, i8, i8, UniTuple(i8, 4), i8[::1], i4[::1])")
def _list(array: Any, salt: int, first: int, buckets: int, wanted: Any, ids: Any, values: Any) -> int:
    found = 0
    for number in range(first, first + buckets):
        bucket = np.int64(array.ctypes.data) + 64 * (number if number < len(array) else number - len(array))
        prefetch(bucket, 1024)
        bits = hashes_within(bucket, salt, wanted) & (1 << (ints_at(bucket)[_COUNTS] & (_PASSED - 1))) - 1
        while bits:
            position = lowest_bit(bits, 0)
            ids[found], values[found] = longs_at(bucket)[position], ints_at(bucket)[_VALUES + position]
            found, bits = found + 1, bits & (bits - 1)
    return found


@kernel("void(i8[::1], i8, u8[::1])")
def _hash(ids: Any, salt: int, hashes: Any) -> None:
    for i in range(len(ids)):
        hashes[i] = mix(ids[i], salt)


def _new_array(ids: int) -> np.ndarray:
    buckets = max(math.ceil(ids / _MIN_LOAD / _SLOTS), 64)
    try:
        return np.ndarray((buckets, 16), np.int32, pages(64 * buckets))
    except OSError as error:
        raise MemoryError(f"There is no memory for an index of {ids:,} rows.") from error


def _reach(array: np.ndarray, first: int, last: int) -> int:
    """How many buckets from `first` may hold the ids whose homes run up to `last`."""
    while last + 1 - first < len(array) and array[last % len(array), _COUNTS] >= _PASSED:
        last += 1
    return last + 1 - first


class Index:
    def __init__(self) -> None:
        # Ids leave in the order of their hashes. Under the same salt, they would all crowd one end of a new index.
        self.salt, self.count = secrets.randbits(63), 0
        self._array = self._old = _new_array(0)
        self._moved = HASHES

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    @property
    def _where(self) -> tuple[int, ...]:
        return self._array.ctypes.data, len(self._array), self._old.ctypes.data, len(self._old), self._moved, self.salt

    def hashes(self, ids: np.ndarray) -> np.ndarray:
        hashes = np.empty(len(ids), np.uint64)
        _hash(ids, self.salt, hashes)
        return hashes

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """The value of each id, or MISSING, and how many have none."""
        values = np.empty(len(ids), np.int32)
        missing = _find(self._where, ids, values)
        # A table that has stopped growing must finish its move too.
        self._move(len(ids) - missing)
        return values, missing

    def add(self, ids: np.ndarray, values: np.ndarray) -> None:
        """Add distinct ids that are not there."""
        if self.count + len(ids) > _MAX_LOAD * _SLOTS * len(self._array):
            self._begin_move(self.count + len(ids))
        self._move(_PACE * len(ids))
        _insert(self._where, ids, values)
        self.count += len(ids)

    def replace(self, ids: np.ndarray, values: np.ndarray) -> None:
        _replace(self._where, ids, values)

    def remove(self, ids: np.ndarray) -> None:
        """Remove distinct ids that are there."""
        _replace(self._where, ids, np.empty(0, np.int32))
        self.count -= len(ids)

    def fit(self) -> None:
        """Give memory back, if most of it is unused."""
        if len(self._array) > 64 and self.count < _MIN_LOAD / 2 * _SLOTS * len(self._array):
            self._begin_move(self.count)
            self._move(HASHES)

    def _begin_move(self, ids: int) -> None:
        self._move(HASHES)
        self._array, self._moved = _new_array(ids), 0

    def _move(self, ids: int) -> None:
        """Move about so many ids to the new array."""
        if self._moved == HASHES:
            return
        old = self._old
        stop = min(self._moved + math.ceil(ids / (_MAX_LOAD * _SLOTS * len(old)) * HASHES), HASHES)
        for entries, end in self._pieces(old, self._moved, stop, 1, 0):
            _insert((*self._where[:4], HASHES, self.salt), *entries)
            self._moved = end
            # The first buckets may hold ids that came round from the last.
            release(old.base, 64 * _reach(old, 0, 0), 64 * (end * len(old) >> 32))  # type: ignore[arg-type]
        if self._moved == HASHES:
            self._old = self._array

    def _pieces(self, array: np.ndarray, start: int, stop: int, parts: int, part: int) -> Iterator[tuple[Any, int]]:
        for low, high in ranges(((stop - start) * len(array) >> 32) // (parts * _BUCKETS_AT_ONCE) + 1, start, stop):
            first = low * len(array) >> 32
            buckets = _reach(array, first, (high - 1) * len(array) >> 32)
            ids, values = np.empty(_SLOTS * buckets, np.int64), np.empty(_SLOTS * buckets, np.int32)
            found = _list(array, self.salt, first, buckets, (low, high, parts - 1, part), ids, values)
            yield (ids[:found], values[:found]), high

    def entries(
        self, start: int = 0, stop: int = HASHES, parts: int = 1, part: int = 0
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks of the ids and values in a range of hashes, of those that leave `part` when divided by `parts`.

        `parts` is a power of two. Only `replace` and `remove` may be called meanwhile.
        """
        for array, low, high in (
            (self._array, start, min(stop, self._moved)),
            (self._old, max(start, self._moved), stop),
        ):
            for entries, _ in self._pieces(array, low, high, parts, part):
                yield entries
