"""An exported table's index: pairs of an id's key and its row's number, sorted in bounded memory, and searched."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from oarlock.sparse.engine.jit import kernel
from oarlock.sparse.engine.simd import prefetch
from oarlock.sparse.serving.container import Array

EVICTED, ABSENT = -1, -2
RUN = 1 << 19  # pairs that are sorted at once
_SAMPLES_A_RUN = 1 << 9
_PAIR_BYTES = 16
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_GUESSES = 4


def keys_of(ids: np.ndarray) -> np.ndarray:
    """Fibonacci hashing: no two ids share a key, and keys lie evenly enough for a search to guess their places."""
    return (ids.view(np.uint64) * _SPREAD).view(np.int64)


class Sorter:
    """An external sort: sorted runs go to a scratch file, and are merged one range of keys at a time."""

    def __init__(self, scratch: BinaryIO) -> None:
        self._scratch, self._step = scratch, max(RUN // _SAMPLES_A_RUN, 1)
        self._waiting: list[np.ndarray] = []
        self._runs: list[tuple[int, int, np.ndarray]] = []  # offset, length, and every `_step`th key

    def add(self, ids: np.ndarray, places: np.ndarray | int) -> None:
        pairs = np.empty((len(ids), 2), "<i8")
        pairs[:, 0], pairs[:, 1] = keys_of(ids), places
        self._waiting.append(pairs)
        if sum(map(len, self._waiting)) >= RUN:
            self._spill()

    def _spill(self) -> None:
        pairs, self._waiting = _sorted(self._waiting), []
        self._runs.append((self._scratch.tell(), len(pairs), pairs[:: self._step, 0].copy()))
        self._scratch.write(pairs.reshape(-1).data)

    def merged(self) -> Iterator[np.ndarray]:
        """An id that was evicted and made again comes once, with its row."""
        self._spill()
        samples = np.sort(np.concatenate([run[2] for run in self._runs]))
        done = [0] * len(self._runs)
        for last in [*samples[_SAMPLES_A_RUN::_SAMPLES_A_RUN], np.iinfo(np.int64).max]:
            parts = []
            for number, (offset, length, own) in enumerate(self._runs):
                stop = min(int(own.searchsorted(last, "right")) * self._step, length)
                self._scratch.seek(offset + done[number] * _PAIR_BYTES)
                pairs = np.frombuffer(self._scratch.read((stop - done[number]) * _PAIR_BYTES), "<i8").reshape(-1, 2)
                parts.append(pairs[: pairs[:, 0].searchsorted(last, "right")])
                done[number] += len(parts[-1])
            if len(pairs := _sorted(parts)):
                firsts = np.flatnonzero(np.concatenate([[True], pairs[1:, 0] != pairs[:-1, 0]]))
                yield np.stack([pairs[firsts, 0], np.maximum.reduceat(pairs[:, 1], firsts)], axis=1)


def _sorted(parts: list[np.ndarray]) -> np.ndarray:
    pairs = np.concatenate([np.empty((0, 2), "<i8"), *parts])
    return pairs.take(pairs[:, 0].argsort(), axis=0)


@kernel("void(Array(i8, 2, 'C', readonly=True), i8[::1], i8[::1], i8[::1])")
def _search(pairs: Any, keys: Any, found: Any, places: Any) -> None:
    """Set `found` to the last pair whose key is at most the one sought, or to 0, and `places` to what it says."""
    count = len(pairs)
    density = count / 2.0**64
    found[:] = count // 2
    # Interpolation. All searches take each step together, so that their cache misses overlap.
    for _ in range(_GUESSES):
        for i in range(len(keys)):
            gap = np.float64(keys[i]) - np.float64(pairs[np.uint64(found[i]), 0])
            found[i] = min(max(found[i] + np.int64(gap * density), 0), count - 1)
            prefetch(np.int64(pairs.ctypes.data), _PAIR_BYTES * found[i])
    # Steps that double from there, and then bisection, bound the cost of a bad guess.
    for i in range(len(keys)):
        key, low, high, step = keys[i], found[i], found[i] + 1, 1
        while low > 0 and pairs[low, 0] > key:
            low, high, step = max(low - step, 0), low, 2 * step
        while high < count and pairs[high, 0] <= key:
            low, high, step = high, min(high + step, count), 2 * step
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if pairs[middle, 0] <= key else (low, middle)
        found[i], places[i] = low, pairs[low, 1] if pairs[low, 0] == key else ABSENT


def find(index: Array, keys: np.ndarray) -> np.ndarray:
    """For each key its row's number, EVICTED or ABSENT."""
    if not (count := len(index.unchecked)):
        return np.full(len(keys), ABSENT)
    found, places = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
    _search(index.unchecked, keys, found, places)
    # A search that a damaged pair has misled ends at that pair, or just before it.
    index.check(found)
    index.check(np.minimum(found + 1, count - 1))
    return places
