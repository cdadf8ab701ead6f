"""A column of strings in one buffer, as Arrow keeps them, and what the kernels make of it."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock.sparse.logs import kernels
from oarlock.sparse.logs.rows import Bags

TIME_REWRITES = (
    (r"(\d)T(\d)", r"\1 \2"),
    (r"(\.(?:\d{3})*?)(?:000)+($|[Z+-])", r"\1\2"),
    (r"\.($|[Z+-])", r"\1"),
    (r" 00:00:00$", ""),
    (r"(:.*[+-]\d\d)(\d\d)$", r"\1:\2"),
    (r"Z$", "+00:00"),
)
"""To the one text of a time that is hashed, which shows neither its unit nor its writer. Arrow runs these too."""
_TIME = re.compile(
    r"((?:\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(|Z|[+-]\d\d(?::?\d\d)?)", re.ASCII
).fullmatch
_WORDS = {"true": "True", "false": "False", **dict.fromkeys(("na", "n/a", "nan", "nat", "null"), "")}


def respelled(text: str) -> str:
    """The text that is hashed for this boolean, time or null where Parquet holds it. Other text stays."""
    if not (match := _TIME(text := text.strip(" \t"))):
        return _WORDS.get(text.casefold(), text)
    seconds, fraction, zone = match.groups("")
    text = f"{seconds}.{fraction:0<9}{zone}{'00' * (len(zone) == 3)}"
    for pattern, replacement in TIME_REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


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

    def typed_ids(self, salt: int) -> np.ndarray:
        """The ids of their `respelled` text."""
        _, firsts, inverse = np.unique(self.ids(salt), return_index=True, return_inverse=True)
        spans = zip(self.starts[firsts].tolist(), self.ends[firsts].tolist(), strict=True)
        texts = [respelled(self.text[start:end].tobytes().decode(errors="replace")) for start, end in spans]
        return Cells.of(texts).ids(salt)[inverse]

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
