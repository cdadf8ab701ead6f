"""Logs with a column for each field: Criteo's layout, and CSV. Finds the delimiter, the header and the first row."""

import collections
import csv
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import numbers, parsing
from oarlock.sparse.logs.layout import LABEL_NAMES, Layout, Rows, listed, shown
from oarlock.sparse.logs.lines import Lines

CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
_DELIMITERS = "\t;,"
_IS_LABEL = re.compile(r"\+?0*[01]([.,]0*)?|true|false", re.IGNORECASE).fullmatch
_IS_NUMBER = re.compile(rf"[-+]?[.,]?\d([\d.,]|[{numbers.SPACES}]\d{{3}})*(e[-+]?\d+)?", re.IGNORECASE).fullmatch


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return [line]


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """How many lines have the commonest number of cells, other than one, and that number."""
    widths = collections.Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _named(row: list[str]) -> list[str]:
    return row[: max((i + 1 for i, cell in enumerate(row) if cell), default=0)]


def _header(rows: list[list[str]], width: int, label: int | str | None) -> int | None:
    """The position of the header among the first lines, if there is one."""
    wanted = [label.casefold()] if isinstance(label, str) else LABEL_NAMES
    candidates = []
    for position, row in enumerate(rows):
        filled = [cell for cell in row if cell]
        has_label_name = any(cell.casefold() in wanted for cell in row)
        is_wide = len(filled) > max(width / 2, 1)
        has_gaps_and_numbers = "" in _named(row)[1:] and any(map(_IS_NUMBER, filled))
        if is_wide and has_label_name and not _IS_LABEL(row[0]) and not has_gaps_and_numbers:
            return position
        if len(row) >= width and any(map(_IS_LABEL, row)):
            break
        # Of several, the first is taken: if that is a title, the header is then refused as a row, not misread.
        if is_wide and len(row) >= width - 1 and not any(map(_IS_NUMBER, filled)):
            candidates.append(position)
    return candidates[0] if candidates else None


class Columns(Layout):
    def __init__(
        self,
        name: str,
        sample: Lines,
        label: int | str | None,
        dense: Sequence[int | str] | None,
        slots: Sequence[int | str] | None,
        names: Sequence[str] | None = None,
        decimal: str | None = None,
    ) -> None:
        self._name = name
        texts = [sample.line(i) for i in range(len(sample.spans))]
        split = {delimiter: [_cells(text, delimiter) for text in texts] for delimiter in _DELIMITERS}
        self._delimiter = max(split, key=lambda delimiter: _usual_width(split[delimiter])[0])
        rows = split[self._delimiter]
        if not (width := _usual_width(rows)[1]):
            raise ClickLogError(
                f"{name}, line {sample.spans[0, 2]}: {shown(texts[0])} has neither tabs, commas or semicolons, nor"
                " slot:id tokens, so this is not a click log."
            )
        header = _header(rows, width, label) if names is None else self._header_of(names, rows, width, label)
        self.has_header, self.guesses_names = header is not None, header is None and names is None
        if header is not None:
            self.names, self.first_line = _named(rows[header]), int(sample.spans[header, 2]) + 1
        else:
            is_criteo = width == len(CRITEO) or (width == len(CRITEO) + 1 and not any(any(row[40:]) for row in rows))
            self.names = list(names or (CRITEO if is_criteo else ["label", *(f"C{n}" for n in range(1, width))]))
            # A title has few cells and does not start with a number. Anything else is a row, if a malformed one.
            is_row = [_IS_NUMBER(row[0]) or len(_named(row)) > max(width / 2, 1) for row in rows]
            self.first_line = int(sample.spans[next((i for i, yes in enumerate(is_row) if yes), 0), 2])
        body = [row for row, line in zip(rows, sample.spans[:, 2], strict=True) if line >= self.first_line]
        body = [row for row in body if len(row) >= len(self.names)]
        self._assign(self._known_label(body) if label is None else label, dense, slots)
        cells = (row[i] for row in body for i in np.flatnonzero(self._columns[:, 0] == parsing.NUMBER))
        self._marks = np.array([ord(self._delimiter), *numbers.marks(cells, self._delimiter, decimal)], np.int64)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_names" in state:  # as 0.1 pickled it
            state["names"] = state.pop("_names")
            state["_marks"] = np.array([ord(state["_delimiter"]), *numbers.marks([], state["_delimiter"], None)])
        vars(self).update(state)

    def _header_of(self, names: Sequence[str], rows: list[list[str]], width: int, label: Any) -> int | None:
        """With `names`, a header may only repeat them."""
        wanted = _named([name.strip().casefold() for name in names])
        for position, row in enumerate(rows):
            if _named([cell.casefold() for cell in row]) == wanted:
                return position
        if (header := _header(rows, width, label)) is not None and not any(map(_IS_LABEL, rows[header])):
            raise ClickLogError(
                f"{self._name} has the header {listed(_named(rows[header]))}, and names= is {listed(names)}. "
                "Give the same names in the same order, or leave names= out for this file."
            )
        if len(names) > width or any(any(row[len(names) :]) for row in rows if len(row) == width):
            raise ClickLogError(f"{self._name} has {width} columns, and names= has {len(names)}. Name every one.")
        return None

    def _known_label(self, rows: list[list[str]]) -> str:
        folded = [name.casefold() for name in self.names]
        if known := next((name for name in LABEL_NAMES if name in folded), None):
            return known
        fitting = [i for i, name in enumerate(folded) if name and all(_IS_LABEL(row[i]) for row in rows)]
        names = [self.names[i] for i in fitting]
        hint = f"These hold only 0 and 1: {listed(names)}" if names else f"Its columns are {listed(self.names)}"
        error = ClickLogError(
            f"{self._name} has no column called {listed(LABEL_NAMES)}. Say which is the label, with label=. {hint}."
        )
        error.only_label = names[0] if len(names) == 1 and not any(folded[: fitting[0]]) else None
        raise error

    def _position(self, column: int | str) -> int:
        folded = [name.casefold() for name in self.names]
        if isinstance(column, str) and column.strip().casefold() in folded:
            return folded.index(column.strip().casefold())
        if isinstance(column, int) and -len(folded) <= column < len(folded):
            return column % len(folded)
        raise ClickLogError(f"{self._name} has no column {column!r}. Its columns are {listed(self.names)}.")

    def _assign(self, label: int | str, dense: Sequence[int | str] | None, slots: Sequence[int | str] | None) -> None:
        names = self.names
        counts = collections.Counter(name.casefold() for name in names if name)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ClickLogError(f"{self._name}: the header names {listed(repeated)} twice. Rename one.")
        # A column without a name is a spreadsheet's margin, or the index that pandas wrote.
        named = [i for i, name in enumerate(names) if name]
        target = self._position(label)
        if dense is None:
            dense = [i for i in named if re.fullmatch(r"[Ii]\d+", names[i]) and i != target]
        numeric = [self._position(column) for column in dense]
        others = [i for i in named if i != target and i not in numeric]
        strings = others if slots is None else [self._position(column) for column in slots]
        if len({target, *numeric, *strings}) <= len(numeric) + len(strings):
            raise ClickLogError(f"{self._name}: label, dense and slots name a column twice. Give each one role.")
        self.dense, self.slots = [names[i] for i in numeric], [names[i] for i in strings]
        self._columns = np.array([[parsing.IGNORED, 0, parsing.salt_of(name)] for name in names], np.int64)
        for kind, positions in ((parsing.LABEL, [target]), (parsing.NUMBER, numeric), (parsing.STRING, strings)):
            self._columns[positions, 0], self._columns[positions, 1] = kind, range(len(positions))

    def parse(self, lines: Lines) -> tuple[Rows, dict[int, str]]:
        count = len(lines.spans)
        labels, problems = np.empty(count, np.float32), np.empty((count, 2), np.int64)
        dense, ids = np.empty((count, len(self.dense)), np.float32), np.empty((count, len(self.slots)), np.int64)
        text, spans = np.frombuffer(lines.text, np.uint8), np.ascontiguousarray(lines.spans)
        parsing.parse(text, spans, self._marks, self._columns, labels, dense, ids, problems)
        bad = np.flatnonzero(problems[:, 0]).tolist()
        return Rows(labels, dense, ids), {i: self._explain(lines, i, *problems[i]) for i in bad}

    def _explain(self, lines: Lines, position: int, problem: int, column: int) -> str:
        cells = _cells(lines.line(position), self._delimiter)
        if problem in (parsing.TOO_FEW, parsing.TOO_MANY):
            return f"it has {len(cells)} fields, not {len(self.names)}"
        if problem == parsing.BAD_QUOTE:
            return f"the quotes of field {column + 1} do not close at its end; a cell cannot span lines"
        cell = cells[min(column, len(cells) - 1)]
        found = f"{shown(self.names[column])} is {shown(cell)}"
        if problem == parsing.BAD_LABEL:
            return f"{found}, not 0 or 1"
        if numbers.MAY_BE_THOUSANDS(cell):  # no fault of the line's, so it is never skipped
            raise ClickLogError(
                f"{self._name}, line {lines.spans[position, 2]}: {found}, which may have decimals or thousands. "
                "Say which mark this file has before decimals, with decimal='.' or decimal=','."
            )
        return f"{found}, not a finite number with the decimal mark {chr(self._marks[1])!r}"
