"""Logs with a column for each field: Criteo's layout, and CSV. Finds the delimiter, the header and the first row."""

import collections
import csv
import re
from collections.abc import Sequence

import numpy as np

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import parsing
from oarlock.sparse.logs.layout import LABEL_NAMES, Layout, Rows, listed, shown
from oarlock.sparse.logs.lines import Lines

CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
_DELIMITERS = "\t;,"
_IS_LABEL = re.compile(r"\+?0*[01]([.,]0*)?|true|false", re.IGNORECASE).fullmatch
_IS_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE).fullmatch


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
        if (header := _header(rows, width, label)) is not None:
            self._names, self.first_line = _named(rows[header]), int(sample.spans[header, 2]) + 1
        else:
            is_criteo = width == len(CRITEO) or (width == len(CRITEO) + 1 and not any(any(row[40:]) for row in rows))
            self._names = CRITEO if is_criteo else ["label", *(f"C{n}" for n in range(1, width))]
            # A title has few cells and does not start with a number. Anything else is a row, if a malformed one.
            is_row = [_IS_NUMBER(row[0]) or len(_named(row)) > max(width / 2, 1) for row in rows]
            self.first_line = int(sample.spans[next((i for i, yes in enumerate(is_row) if yes), 0), 2])
        self._assign(label, dense, slots)

    def _position(self, column: int | str) -> int:
        folded = [name.casefold() for name in self._names]
        if isinstance(column, str) and column.strip().casefold() in folded:
            return folded.index(column.strip().casefold())
        if isinstance(column, int) and -len(folded) <= column < len(folded):
            return column % len(folded)
        raise ClickLogError(f"{self._name} has no column {column!r}. Its columns are {listed(self._names)}.")

    def _assign(
        self, label: int | str | None, dense: Sequence[int | str] | None, slots: Sequence[int | str] | None
    ) -> None:
        names = self._names
        counts = collections.Counter(name.casefold() for name in names if name)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ClickLogError(f"{self._name}: the header names {listed(repeated)} twice. Rename one.")
        # A column without a name is a spreadsheet's margin, or the index that pandas wrote.
        named = [i for i, name in enumerate(names) if name]
        if label is None:
            label = next((wanted for wanted in LABEL_NAMES if wanted in counts), named[0])
        target = self._position(label)
        if dense is None:
            dense = [i for i in named if re.fullmatch(r"[Ii]\d+", names[i]) and i != target]
        numbers = [self._position(column) for column in dense]
        others = [i for i in named if i != target and i not in numbers]
        strings = others if slots is None else [self._position(column) for column in slots]
        if len({target, *numbers, *strings}) <= len(numbers) + len(strings):
            raise ClickLogError(f"{self._name}: label, dense and slots name a column twice. Give each one role.")
        self.dense, self.slots = [names[i] for i in numbers], [names[i] for i in strings]
        self._columns = np.array([[parsing.IGNORED, 0, parsing.salt_of(name)] for name in names], np.int64)
        for kind, positions in ((parsing.LABEL, [target]), (parsing.NUMBER, numbers), (parsing.STRING, strings)):
            self._columns[positions, 0], self._columns[positions, 1] = kind, range(len(positions))

    def parse(self, lines: Lines) -> tuple[Rows, dict[int, str]]:
        count = len(lines.spans)
        labels, problems = np.empty(count, np.float32), np.empty((count, 2), np.int64)
        dense, ids = np.empty((count, len(self.dense)), np.float32), np.empty((count, len(self.slots)), np.int64)
        text, spans = np.frombuffer(lines.text, np.uint8), np.ascontiguousarray(lines.spans)
        parsing.parse(text, spans, ord(self._delimiter), self._columns, labels, dense, ids, problems)
        bad = np.flatnonzero(problems[:, 0]).tolist()
        return Rows(labels, dense, ids), {i: self._explain(lines.line(i), *problems[i]) for i in bad}

    def _explain(self, line: str, problem: int, column: int) -> str:
        cells = _cells(line, self._delimiter)
        if problem in (parsing.TOO_FEW, parsing.TOO_MANY):
            return f"it has {len(cells)} fields, not {len(self._names)}"
        if problem == parsing.BAD_QUOTE:
            return f"the quotes of field {column + 1} do not close at its end; a cell cannot span lines"
        wanted = "0 or 1" if problem == parsing.BAD_LABEL else "a finite number"
        return f"{shown(self._names[column])} is {shown(cells[min(column, len(cells) - 1)])}, not {wanted}"
