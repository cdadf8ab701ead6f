"""The interface that both click-log parsers, `Columns` and `Slots`, implement."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oarlock.sparse.logs.lines import Lines

LABEL_NAMES = ("label", "click", "clicked", "is_click", "target", "y")


class Rows(NamedTuple):
    """`ids` is [rows, slots], or flat with `lengths` of [rows, slots]."""

    labels: np.ndarray
    dense: np.ndarray
    ids: np.ndarray
    lengths: np.ndarray | None = None


class Layout:
    first_line: int  # those before it are a title or a header
    slots: list[str]
    dense: list[str]

    def parse(self, lines: Lines) -> tuple[Rows, dict[int, str]]:
        """A row for each line, and by position what is wrong with those that are malformed."""
        raise NotImplementedError


def shown(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(shown, names[:12])) + (", ..." if len(names) > 12 else "")
