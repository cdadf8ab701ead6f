"""Give each column its role, alike in all the files of a log: label, dense or slot."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs.rows import Rows

LABEL_NAMES = ("label", "click", "clicked", "is_click", "target", "y")
SEPARATOR = "|"
Column = int | str
_IS_DENSE = re.compile(r"[Ii]\d+").fullmatch


def shown(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(shown, names[:12])) + (", ..." if len(names) > 12 else "")


def folded(name: str) -> str:
    return name.strip().casefold()


@dataclasses.dataclass(frozen=True)
class Options:
    """What `ClickLog` was told. `lists` has the separator of each slot that is split."""

    labels: Sequence[Column] | None = None
    dense: Sequence[Column] | None = None
    slots: Sequence[Column] | None = None
    lists: Mapping[Column, str] = dataclasses.field(default_factory=dict)
    names: Sequence[str] | None = None
    decimal: str | None = None
    layout: str | None = None
    skips: bool = False
    typed: Sequence[Column] = ()


class Schema(NamedTuple):
    """`widths` has the dense columns that hold vectors, and `lists` the slots whose cells hold many values.

    `typed` has the slots whose text stands for booleans, times and nulls.
    """

    labels: list[str]
    dense: list[str]
    slots: list[str]
    widths: Mapping[str, int]
    lists: Mapping[str, str]
    is_flat: bool
    has_weights: bool = False
    typed: Sequence[str] = ()

    def dense_names(self) -> list[str]:
        """One for each number of a row."""
        each = ([f"{x}[{i}]" for i in range(self.widths[x])] if x in self.widths else [x] for x in self.dense)
        return [name for names in each for name in names]

    def dense_start(self, name: str) -> int:
        return sum(self.widths.get(other, 1) for other in self.dense[: self.dense.index(name)])

    def no_rows(self) -> Rows:
        labels, dense = (np.empty((0, len(names)), np.float32) for names in (self.labels, self.dense_names()))
        table = np.empty((0, len(self.slots)), np.int64)
        if not self.is_flat:
            return Rows(labels, dense, table)
        return Rows(labels, dense, table.ravel(), table, np.empty(0, np.float32) if self.has_weights else None)


class Header(NamedTuple):
    """A file's columns. One without a name is a spreadsheet's margin, or the index that pandas wrote."""

    file: str
    names: list[str]
    may_be_label: Callable[[str], bool]
    lists: Mapping[str, Callable[[], int]] = {}
    """The columns of a list type, each with what finds the length of its lists."""

    def name_of(self, column: Column) -> str:
        names = [folded(name) for name in self.names]
        if isinstance(column, str) and folded(column) in names:
            return self.names[names.index(folded(column))]
        if isinstance(column, int) and -len(names) <= column < len(names):
            return self.names[column]
        raise ClickLogError(f"{self.file} has no column {column!r}. Its columns are {listed(self.names)}.")


def _known_label(header: Header) -> str:
    names = [folded(name) for name in header.names]
    if known := next((name for name in LABEL_NAMES if name in names), None):
        return known
    named = list(filter(None, header.names))
    fitting = list(filter(header.may_be_label, named))
    hint = f"These hold only 0 and 1: {listed(fitting)}" if fitting else f"Its columns are {listed(header.names)}"
    error = ClickLogError(
        f"{header.file} has no column called {listed(LABEL_NAMES)}. Say which is the label, with label=. {hint}."
    )
    error.only_label = fitting[0] if fitting and fitting == named[:1] else None
    raise error


def _choose(header: Header, options: Options) -> Schema:
    def chosen(columns: Iterable[Column] | None, default: Iterable[str]) -> list[str]:
        return list(default if columns is None else map(header.name_of, columns))

    labels = chosen(options.labels or [_known_label(header)], [])
    others = [name for name in header.names if name and name not in labels]
    given = chosen(options.slots, [])
    dense = chosen(options.dense, (name for name in others if _IS_DENSE(name) and name not in given))
    slots = chosen(options.slots, (name for name in others if name not in dense))
    if len({*labels, *dense, *slots}) < len(labels) + len(dense) + len(slots):
        raise ClickLogError(f"{header.file}: label, dense and slots name a column twice. Give each one role.")
    lists = {header.name_of(column): separator for column, separator in options.lists.items()}
    if strays := [name for name in lists if name not in slots]:
        raise ClickLogError(f"{header.file}: lists= names {listed(strays)}, and only a slot can be split.")
    lists = {name: SEPARATOR for name in slots if name in header.lists} | lists
    widths = {name: header.lists[name]() for name in dense if name in header.lists}
    typed = list(dict.fromkeys(chosen(options.typed, [])))
    if strays := [name for name in typed if name not in slots or name in lists]:
        raise ClickLogError(f"{header.file}: typed= names {listed(strays)}, and takes only slots with one value.")
    return Schema(labels, dense, slots, widths, lists, bool(lists), typed=typed)


class Chooser:
    """The first file decides the schema. The others must have its columns, in any order."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._first: tuple[Header, Schema] | None = None

    def schema_of(self, header: Header) -> Schema:
        counts = collections.Counter(folded(name) for name in header.names if name)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ClickLogError(f"{header.file}: the header names {listed(repeated)} twice. Rename one.")
        if self._first is None:
            self._first = header, _choose(header, self.options)
        first, schema = self._first
        used, known = [*schema.labels, *schema.dense, *schema.slots], set(map(folded, first.names))
        missing = [name for name in used if name and folded(name) not in counts]
        extra = [name for name in header.names if name and folded(name) not in known and self._would_read(name)]
        if missing or extra:
            changes = [f"{verb} {listed(names)}" for verb, names in (("lacks", missing), ("adds", extra)) if names]
            raise ClickLogError(
                f"{header.file} has other columns than {first.file}: it {' and '.join(changes)}. "
                "Leave the file out, or choose columns that all files have, with dense= and slots=."
            )
        split = {first.name_of(column) for column in self.options.lists}
        for name in used if header.lists or first.lists else ():
            if name not in split and (name in first.lists) != (header.name_of(name) in header.lists):
                raise ClickLogError(
                    f"{shown(name)} holds lists in only one of {header.file} and {first.file}. "
                    "If it is a slot, name it in lists=."
                )
        return schema

    def _would_read(self, name: str) -> bool:
        return self.options.slots is None or (self.options.dense is None and bool(_IS_DENSE(name)))
