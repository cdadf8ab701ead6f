"""A text file as a part of a log. Its pieces are runs of about a block of lines, or all of it where one cannot seek."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import files
from oarlock.sparse.logs.parts import SAMPLE_ROWS, Part, Span
from oarlock.sparse.logs.rows import Problems, Rows
from oarlock.sparse.logs.schema import Chooser
from oarlock.sparse.logs.text import libsvm, siblings, slots
from oarlock.sparse.logs.text.columns import Columns, Table
from oarlock.sparse.logs.text.lines import START, Lines, Place, read_lines

COLUMNS, SLOTS, LIBSVM = "columns", "slot:id tokens", "libsvm lines"


def kind_of(sample: Lines, layout: str | None) -> str:
    if layout is not None:
        return {"columns": COLUMNS, "libsvm": LIBSVM}.get(layout, SLOTS)
    return SLOTS if slots.fits(sample) else LIBSVM if libsvm.fits(sample) else COLUMNS


class _Piece(NamedTuple):
    start: Place
    stop: int | None
    rows: int


class TextPart(Part):
    layout: Columns | slots.Slots | libsvm.LibSvm

    def __init__(self, path: Path, skips: bool, first_line: int) -> None:
        """Lines before `first_line` are a title or a header."""
        super().__init__(path, skips)
        self._first_line, self._checked_line = first_line, 0
        self._pieces: list[_Piece] = []
        self._version: tuple[int, int] | None = None

    def written_lines(self, start: Place = START, stop: int | None = None, at_most: int = 1 << 62) -> Iterator[Lines]:
        for lines in read_lines(self.path, start, stop, at_most):
            lines = lines.part(lines.spans[:, 2] >= self._first_line)
            yield libsvm.without_comments(lines) if isinstance(getattr(self, "layout", None), libsvm.LibSvm) else lines

    def _lines(self, start: Place = START, stop: int | None = None) -> Iterator[Lines]:
        """Those that are rows."""
        for lines in self.written_lines(start, stop):
            if self.skips and len(lines.spans):
                # Every trainer checks every line, or they would not agree where a batch ends.
                bad, numbers = list(self.parse(lines)[1]), lines.spans[:, 2]
                self.skipped += int((numbers[bad] > self._checked_line).sum())
                self._checked_line = max(self._checked_line, int(numbers[-1]))
                lines = lines.part(np.delete(np.arange(len(numbers)), bad))
            yield lines

    def parse(self, lines: Lines) -> tuple[Rows, Problems]:
        rows, problems = self.layout.parse(lines)
        return rows, self.signs.settle(rows.labels, self.schema.labels) | problems

    def counts(self) -> list[int]:
        if self._version is None:
            version, pieces, start, count = files.version(self.path), [], START, 0
            for lines in self._lines():
                count += len(lines.spans)
                if lines.after is not None:
                    pieces.append(_Piece(start, lines.after.offset, count))
                    start, count = lines.after, 0
            self._pieces, self._version = [*pieces, _Piece(start, None, count)], version
        return [piece.rows for piece in self._pieces]

    def _spans(self, blocks: Iterable[Lines]) -> Iterator[Span]:
        return (Span(_Block(self, lines), 0, len(lines.spans)) for lines in blocks)

    def blocks(self, piece: int) -> Iterator[Span]:
        if files.version(self.path) != self._version:
            raise self.changed()
        return self._spans(self._lines(*self._pieces[piece][:2]))

    def spans(self) -> Iterator[Span]:
        """A file that has not been counted, or has grown since, is read as it comes."""
        return super().spans() if self._version == files.version(self.path) else self._spans(self._lines())

    def labels(self) -> Iterator[np.ndarray]:
        rest = np.empty((0, len(self.schema.labels)), np.float32)
        for lines in self.written_lines(at_most=1 << 14):
            rest = np.concatenate([rest, self.layout.parse(lines)[0].labels])
            while len(rest) >= SAMPLE_ROWS:
                yield rest[:SAMPLE_ROWS]
                rest = rest[SAMPLE_ROWS:]
        yield rest


class _Block(NamedTuple):
    part: TextPart
    lines: Lines

    def rows(self, first: int, last: int) -> list[Rows]:
        rows, problems = self.part.parse(self.lines.part(slice(first, last)))
        if problems:
            raise ClickLogError(
                f"{self.part.path}, line {self.lines.spans[first + min(problems), 2]}: {problems[min(problems)]}. "
                "Mend the line, or ask to skip bad lines."
            )
        return [rows]


def with_columns(
    path: Path, sample: Lines, chooser: Chooser, partitions: Mapping[str, str], before: Columns | None
) -> tuple[TextPart, Columns]:
    """`before` reads the text file before it."""
    options = chooser.options
    table = Table(str(path), sample, options.labels, options.names, before)
    part = TextPart(path, options.skips, table.first_line)
    part.layout = columns = Columns(str(path), table, chooser, partitions, before)
    part.schema = columns.schema
    if table.guesses_names:
        siblings.check_guessed_names(path, table.names)
    return part, columns
