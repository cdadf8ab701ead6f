"""Parsed rows, as arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

Problems = dict[int, str]
"""What is wrong with each malformed row, by its position."""


class Rows(NamedTuple):
    """`labels` is [rows, labels]. `ids` is [rows, slots], or flat with `lengths` of [rows, slots]."""

    labels: np.ndarray
    dense: np.ndarray
    ids: np.ndarray
    lengths: np.ndarray | None = None
    weights: np.ndarray | None = None


class Bags(NamedTuple):
    """One slot's ids, and how many of them each row has."""

    ids: np.ndarray
    lengths: np.ndarray


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum().reshape(lengths.shape) - lengths


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` of each pair, joined."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def joined(parts: Sequence[Rows]) -> Rows:
    fields: list = [None if field[0] is None else np.concatenate(field) for field in zip(*parts, strict=True)]
    return Rows(*fields)


def with_bags(labels: np.ndarray, dense: np.ndarray, ids: np.ndarray, bags: Mapping[int, Bags]) -> Rows:
    """Rows whose `ids`, of [rows, slots], give way to `bags` in some slots."""
    if not bags:
        return Rows(labels, dense, ids)
    lengths = np.ones(ids.shape, np.int64)
    for place, bag in bags.items():
        lengths[:, place] = bag.lengths
    flat, starts = np.repeat(ids.ravel(), lengths.ravel()), starts_of(lengths)
    for place, bag in bags.items():
        flat[ranges(starts[:, place], bag.lengths)] = bag.ids
    return Rows(labels, dense, flat, lengths)


class Held:
    """Rows that are kept, to be taken in any order."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        if rows.lengths is not None:
            self._sizes = rows.lengths.sum(1)
            self._starts = starts_of(self._sizes)

    def take(self, which: np.ndarray) -> Rows:
        of_ids = which if self._rows.lengths is None else ranges(self._starts[which], self._sizes[which])
        pairs = zip(self._rows, (which, which, of_ids, which, of_ids), strict=True)
        fields: list = [None if field is None else field.take(index, axis=0) for field, index in pairs]
        return Rows(*fields)
