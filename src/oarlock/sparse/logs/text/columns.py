"""Logs with a column for each field: Criteo's layout, and CSV. Finds the delimiter, the header and the first row."""

import collections
import csv
import re
from collections.abc import Mapping, Sequence

import numpy as np

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import kernels
from oarlock.sparse.logs.cells import Cells, bags_in, salt_of
from oarlock.sparse.logs.folders import FolderValues
from oarlock.sparse.logs.rows import Problems, Rows, with_bags
from oarlock.sparse.logs.schema import LABEL_NAMES, Chooser, Column, Header, folded, listed, shown
from oarlock.sparse.logs.text import numbers
from oarlock.sparse.logs.text.lines import Lines

CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
_CTRL_A = "\1"  # Hive's
_DELIMITERS = f"{_CTRL_A}\t;,"
_IS_LABEL = re.compile(r"(\+?0*[01]|-1)([.,]0*)?|true|false", re.IGNORECASE).fullmatch
_IS_NUMBER = re.compile(rf"[-+]?[.,]?\d([\d.,]|[{kernels.SPACES}]\d{{3}})*(e[-+]?\d+)?", re.IGNORECASE).fullmatch


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == _CTRL_A:
        return [cell.strip().strip('"') for cell in line.split(delimiter)]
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


def _label_names(labels: Sequence[Column] | None) -> Sequence[str]:
    return [folded(label) for label in labels or () if isinstance(label, str)] or LABEL_NAMES


def _header(rows: list[list[str]], width: int, labels: Sequence[Column] | None) -> int | None:
    """The position of the header among the first lines, if there is one."""
    wanted = _label_names(labels)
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


def _split(texts: list[str], labels: Sequence[Column] | None) -> tuple[str, list[list[str]]]:
    """The delimiter, and the cells. R's `write.table` parts them by spaces, and usually quotes the header."""
    used = [mark for mark in _DELIMITERS + " " * texts[0].startswith('"') if any(mark in text for text in texts)]
    # Any prose has spaces, and lists have bars, so these count only in a header that names the label.
    used = used or [mark for mark in "| " if set(map(folded, texts[0].split(mark))) & set(_label_names(labels))]
    split = {delimiter: [_cells(text, delimiter) for text in texts] for delimiter in used or ","}
    delimiter = max(split, key=lambda delimiter: _usual_width(split[delimiter])[0])
    return delimiter, split[delimiter]


def _has_index(header: list[str], body: list[list[str]], labels: Sequence[Column] | None) -> bool:
    """Whether each row starts with a name of its own that the header leaves out, as R writes them."""
    rows = [row for row in body if len(row) == len(header) + 1]
    if 2 * len(rows) <= len(body) or len({row[0] for row in rows} - {""}) < len(rows):
        return False
    places = [i for i, name in enumerate(header) if folded(name) in _label_names(labels)]
    places = [label % len(header) for label in labels or () if isinstance(label, int)] or places

    def fitting(shift: int) -> int:
        return max((sum(bool(_IS_LABEL(row[i + shift])) for row in rows) for i in places), default=0)

    if not any(row[-1] for row in rows):  # a trailing delimiter looks the same
        return fitting(1) > fitting(0)
    return fitting(1) >= fitting(0)


class Table:
    """How a file lays out its cells. `names` has one for each, and `has_index` says that the first is R's index."""

    def __init__(
        self,
        file: str,
        sample: Lines,
        labels: Sequence[Column] | None = None,
        names: Sequence[str] | None = None,
        before: "Columns | None" = None,
    ) -> None:
        """Without a header or `names`, it has those of the part `before` it."""
        texts = [sample.line(i) for i in range(len(sample.spans))]
        self.delimiter, rows = _split(texts, labels)
        if not (width := _usual_width(rows)[1]):
            raise ClickLogError(
                f"{file}, line {sample.spans[0, 2]}: {shown(texts[0])} has neither tabs, commas, semicolons or Ctrl-A,"
                " nor tokens with a colon, so this is not a click log."
            )
        header = _header(rows, width, labels) if names is None else _header_of(file, names, rows, width, labels)
        self.has_header, self.guesses_names = header is not None, header is None and names is None and before is None
        if header is not None:
            self.has_index = _has_index(rows[header], rows[header + 1 :], labels)
            self.names = [""] * self.has_index + _named(rows[header])
            self.first_line = int(sample.spans[header, 2]) + 1
        else:
            inherited = None if before is None or (names and not before.has_index) else before
            self.has_index = inherited is not None and inherited.has_index
            self.names = inherited.names if inherited else list(names or _usual_names(rows, width))
            if inherited and not _has_width(rows, width, len(self.names)):
                raise ClickLogError(
                    f"{file} has {width} columns and no header, and {inherited.file} has {len(self.names)}. "
                    "The files of a log must have the same."
                )
            if names and not _has_width(rows, width, len(self.names)):
                raise ClickLogError(f"{file} has {width} columns, and names= has {len(names)}. Name every one.")
            # A title has few cells and does not start with a number. Anything else is a row, if a malformed one.
            is_row = [_IS_NUMBER(row[0]) or len(_named(row)) > max(width / 2, 1) for row in rows]
            self.first_line = int(sample.spans[next((i for i, yes in enumerate(is_row) if yes), 0), 2])
        body = [row for row, line in zip(rows, sample.spans[:, 2], strict=True) if line >= self.first_line]
        self._body = [row for row in body if len(row) >= len(self.names)]

    def cells(self, name: str) -> list[str]:
        """The first of a column, or none if the file lacks it."""
        places = [i for i, own in enumerate(self.names) if folded(own) == folded(name)]
        return [row[i] for i in places[:1] for row in self._body]


def _usual_names(rows: list[list[str]], width: int) -> list[str]:
    is_criteo = width - len(CRITEO) in (0, 1) and _has_width(rows, width, len(CRITEO))
    return CRITEO if is_criteo else ["label", *(f"C{n}" for n in range(1, width))]


def _has_width(rows: list[list[str]], width: int, wanted: int) -> bool:
    return wanted <= width and not any(any(row[wanted:]) for row in rows if len(row) == width)


def _header_of(
    file: str, names: Sequence[str], rows: list[list[str]], width: int, labels: Sequence[Column] | None
) -> int | None:
    """With `names`, a header may only repeat them."""
    wanted = _named([folded(name) for name in names])
    for position, row in enumerate(rows):
        if _named([cell.casefold() for cell in row]) == wanted:
            return position
    if (header := _header(rows, width, labels)) is not None and not any(map(_IS_LABEL, rows[header])):
        raise ClickLogError(
            f"{file} has the header {listed(_named(rows[header]))}, and names= is {listed(names)}. "
            "Give the same names in the same order, or leave names= out for this file."
        )
    return None


class Columns:
    """Parses the lines of one file."""

    def __init__(
        self, file: str, table: Table, chooser: Chooser, partitions: Mapping[str, str], before: "Columns | None"
    ) -> None:
        self.file, self.names, self.has_index, self._delimiter = file, table.names, table.has_index, table.delimiter
        places = {folded(name): i for i, name in reversed(list(enumerate(self.names)))}
        outside = {name: value for name, value in partitions.items() if folded(name) not in places}

        def may_be_label(name: str) -> bool:
            return name not in outside and all(map(_IS_LABEL, table.cells(name)))

        self.schema = schema = chooser.schema_of(Header(file, [*self.names[self.has_index :], *outside], may_be_label))
        self._outside = FolderValues(file, outside, schema)
        found = numbers.decimal_mark(cell for name in schema.dense for cell in table.cells(name))
        self.decimal: str | None = chooser.options.decimal or found or (before.decimal if before else None)
        self._marks = np.array([ord(self._delimiter), *numbers.marks(self.decimal, self._delimiter)], np.int64)
        self._columns = np.array([[kernels.IGNORED, 0, salt_of(name)] for name in self.names], np.int64)
        roles = {kernels.LABEL: schema.labels, kernels.NUMBER: schema.dense, kernels.STRING: schema.slots}
        for kind, names in (roles | {kernels.SPAN: [*schema.lists, *schema.typed]}).items():
            for place, name in enumerate(names):
                if folded(name) in places:
                    self._columns[places[folded(name)], :2] = kind, place

    def parse(self, lines: Lines) -> tuple[Rows, Problems]:
        rows, problems = self._parse(lines)
        # Spark writes a quote within quotes as \". A line is read so only if it cannot be read the usual way.
        spans = [slice(*lines.spans[i, :2]) for i in problems]
        if escaped := [span for span in spans if b'\\"' in lines.text[span] and b"\\\\" not in lines.text[span]]:
            text = bytearray(lines.text)
            for span in escaped:
                text[span] = text[span].replace(b'\\"', b'""')
            return self._parse(lines._replace(text=bytes(text)))
        return rows, problems

    def _parse(self, lines: Lines) -> tuple[Rows, Problems]:
        schema, count = self.schema, len(lines.spans)
        labels, problems = np.ones((count, len(schema.labels)), np.float32), np.empty((count, 2), np.int64)
        dense, ids = np.empty((count, len(schema.dense)), np.float32), np.empty((count, len(schema.slots)), np.int64)
        text, spans = np.frombuffer(lines.text, np.uint8), np.ascontiguousarray(lines.spans)
        cells, bags = np.zeros((count, len(schema.lists) + len(schema.typed), 3), np.int64), {}
        kernels.parse_columns(text, spans, self._marks, self._columns, labels, dense, ids, cells, problems)
        for place, (name, separator) in enumerate(schema.lists.items()):
            bags[schema.slots.index(name)] = bags_in(text, cells[:, place], separator, salt_of(name))
        for place, name in enumerate(schema.typed, len(schema.lists)):
            starts, ends, _ = cells[:, place].T.copy()
            ids[:, schema.slots.index(name)] = Cells(text, starts, ends).typed_ids(salt_of(name))
        self._outside.fill(labels, dense, ids)
        bad = np.flatnonzero(problems[:, 0]).tolist()
        return with_bags(labels, dense, ids, bags), {i: self._explain(lines, i, *problems[i]) for i in bad}

    def _explain(self, lines: Lines, position: int, problem: int, column: int) -> str:
        cells = _cells(lines.line(position), self._delimiter)
        if problem == kernels.BAD_QUOTE:
            return f"the quotes of field {column + 1} do not close at its end; a cell cannot span lines"
        # With a cell too few or too many, the one that seems wrong is another column's.
        if problem in (kernels.TOO_FEW, kernels.TOO_MANY) or not len(_named(cells)) <= len(self.names) <= len(cells):
            return f"it has {len(cells)} fields, not {len(self.names)}"
        cell = cells[column]
        found = f"{shown(self.names[column])} is {shown(cell)}"
        if problem == kernels.BAD_LABEL:
            return f"{found}, not 0 or 1"
        if numbers.MAY_BE_THOUSANDS(cell):  # no fault of the line's, so it is never skipped
            raise ClickLogError(
                f"{self.file}, line {lines.spans[position, 2]}: {found}, which may have decimals or thousands. "
                "Say which mark this file has before decimals, with decimal='.' or decimal=','."
            )
        return f"{found}, not a finite number with the decimal mark {chr(self._marks[1])!r}"
