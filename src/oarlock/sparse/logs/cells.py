"""A column of strings in one buffer, as Arrow keeps them, and what the kernels make of it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock.sparse.logs import kernels
from oarlock.sparse.logs.rows import Bags


class Cells(NamedTuple):
    text: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @staticmethod
    def of(strings: Sequence[str]) -> "Cells":
        encoded = [string.encode() for string in strings]
        bounds = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return Cells(np.frombuffer(b"".join(encoded), np.uint8), bounds[:-1], bounds[1:])

    def ids(self, salt: int) -> np.ndarray:
        kernels.hash_cells(*self, salt, 0, ids := np.empty(len(self.starts), np.int64))
        return ids

    def numbers(self, decimal: str = ".") -> np.ndarray:
        """NaN where one is missing, and infinity for other text."""
        kernels.read_numbers(*self, ord(decimal), values := np.empty(len(self.starts)))
        return values

    def bags(self, separator: str, salt: int) -> Bags:
        return bags_in(self.text, np.stack([self.starts, self.ends, np.zeros_like(self.ends)], 1), separator, salt)


def bags_in(text: np.ndarray, cells: np.ndarray, separator: str, salt: int) -> Bags:
    """Each of `cells` is (start, end, whether it was quoted)."""
    most = ((cells[:, 1] - cells[:, 0] + 1) // 2).sum()
    ids, lengths = np.empty(most, np.int64), np.empty(len(cells), np.int64)
    return Bags(ids[: kernels.hash_lists(text, cells, ord(separator), salt, ids, lengths)], lengths)


@functools.lru_cache(1 << 14)
def salt_of(column: str) -> int:
    return int(Cells.of([column.strip().casefold()]).ids(0)[0])


@functools.lru_cache(1 << 14)
def empty_id(salt: int) -> int:
    return int(Cells.of([""]).ids(salt)[0])
