"""An exported table's index: pairs of an id and its row's number, sorted by id in bounded memory, and searched."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from oarlock.sparse.engine.jit import kernel
from oarlock.sparse.serving.container import Array

EVICTED, ABSENT = -1, -2
RUN = 1 << 19  # pairs that are sorted at once
_SAMPLES_A_RUN = 1 << 9
_PAIR_BYTES = 16


class Sorter:
    """An external sort: sorted runs go to a scratch file, and are merged one range of ids at a time."""

    def __init__(self, scratch: BinaryIO) -> None:
        self._scratch, self._step = scratch, max(RUN // _SAMPLES_A_RUN, 1)
        self._waiting: list[np.ndarray] = []
        self._runs: list[tuple[int, int, np.ndarray]] = []  # offset, length, and every `_step`th id

    def add(self, ids: np.ndarray, places: np.ndarray | int) -> None:
        pairs = np.empty((len(ids), 2), "<i8")
        pairs[:, 0], pairs[:, 1] = ids, places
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


@kernel("void(Array(i8, 2, 'C', readonly=True), i8[::1], i8[::1])")
def _bisect(pairs: Any, ids: Any, found: Any) -> None:
    """Move each of `found` from 0 to the last pair whose id is at most its own, if there is one.

    All searches take each step together, so that their cache misses overlap.
    """
    span = len(pairs)
    while span > 1:
        half = span // 2
        for i in range(len(ids)):
            found[i] += half & -np.int64(pairs[np.uint64(found[i] + half), 0] <= ids[i])
        span -= half


def find(index: Array, ids: np.ndarray) -> np.ndarray:
    """For each id its row's number, EVICTED or ABSENT."""
    if not (count := len(index.unchecked)):
        return np.full(len(ids), ABSENT)
    found = np.zeros(len(ids), np.int64)
    _bisect(index.unchecked, ids, found)
    pairs = index.take(found)
    is_absent = pairs[:, 0] != ids
    # A search that a damaged pair has misled ends beside that pair.
    index.take(np.minimum(found[is_absent] + 1, count - 1))
    return np.where(is_absent, ABSENT, pairs[:, 1])
