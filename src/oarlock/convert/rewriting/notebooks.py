"""Convert the code cells of a Jupyter notebook as one program. All other bytes of its JSON stay as they are."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from oarlock.convert.reading.source import MAX_SOURCE_BYTES, NEWLINE, Edit, Source, Unreadable, apply, parse
from oarlock.convert.rewriting.engine import Context, Outcome, convert
from oarlock.convert.rewriting.marks import Finding
from oarlock.convert.rules.table import Table

MAX_NOTEBOOK_BYTES = 128 << 20
MAX_MAGICS = 200

_JSON = json.JSONDecoder()
_GAP = re.compile(r"[\s,:]*")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_CELL_MAGIC = re.compile(r"\s*(%%(\w+)[^\r\n]*)")
_PYTHON_CELLS = ("time", "timeit", "capture", "prun", "px")
_OWN_PROGRAMS = re.compile(r"%%((write)?file\b.*\.py\W*|python3?\b.*)")
_TIMED = re.compile(r"%time(it)?\s+(-[nrp]\s*\d+\s+|-[a-z]\s+)*")
_MAGIC = re.compile(r"[%!?].*|[\w.]+\?\??\s*|(pip|ls|cd|cat|conda|pwd)\b.*")
_ASSIGNED_MAGIC = re.compile(r"([\w\s,.]+=\s*)[%!].*")


@dataclass
class Cell:
    number: int
    start: int
    end: int
    text: str
    code: str = ""


def _members(text: str, start: int) -> Iterator[tuple[object, int, int]]:
    """The key, start and end of each value in the object or list that opens at `start`."""
    at, key = start + 1, None
    while text[at := _skip(text, at)] not in "]}":
        if text[start] == "{":
            key, at = _JSON.raw_decode(text, at)
            at = _skip(text, at)
        first, at = at, _JSON.raw_decode(text, at)[1]
        yield key, first, at


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _cells(text: str) -> list[Cell]:
    try:
        document = json.loads(text)
        metadata = document.get("metadata", {})
        if str(metadata.get("kernelspec", {}).get("language", "python")).lower()[:6] != "python":
            return []
        start = {key: start for key, start, _ in _members(text, _skip(text, 0))}["cells"]
        cells = []
        for number, (cell, (_, first, _)) in enumerate(zip(document["cells"], _members(text, start), strict=True), 1):
            if cell["cell_type"] == "code":
                span = {key: span for key, *span in _members(text, first)}["source"]
                cells.append(Cell(number, span[0], span[1], "".join(cell["source"])))
        return cells
    except json.JSONDecodeError as error:
        raise Unreadable(f"it is not JSON: {error.msg}", error.lineno) from None
    except (AttributeError, IndexError, KeyError, RecursionError, TypeError, ValueError):
        raise Unreadable("it is not a notebook of format 4") from None


def _blank(line: str) -> str | None:
    """A line with a magic, as Python of the same length. What `%time` runs is code, and is kept."""
    body = line.strip()
    head, tail = line[: line.index(body)], line[line.index(body) + len(body) :]
    if timed := _TIMED.match(body):
        return head + "0;".ljust(timed.end()) + body[timed.end() :] + tail
    if assigned := _ASSIGNED_MAGIC.fullmatch(body):
        return head + (assigned[1] + "0").ljust(len(body)) + tail
    return head + "0".ljust(len(body)) + tail if _MAGIC.fullmatch(body) else None


def _python(text: str) -> str:
    """Only lines that the parser rejects are taken for magics: a line in a string may start with % too."""
    lines = _LINE.findall(text)
    for _ in range(MAX_MAGICS):
        try:
            parse("".join(lines))
            return "".join(lines)
        except Unreadable as error:
            at = (error.line or 0) - 1
            if not 0 <= at < len(lines) or (blank := _blank(lines[at])) is None:
                raise
            continued, lines[at] = lines[at].rstrip().endswith("\\") and ";" not in blank, blank
            while continued and (at := at + 1) < len(lines):
                continued, lines[at] = lines[at].rstrip().endswith("\\"), re.sub(r"[^\r\n]", " ", lines[at])
    raise Unreadable(f"a cell may hold {MAX_MAGICS} magics at most")


def _json(document: str, cell: Cell, new: str) -> str:
    """The cell's source in the style of the old one, and unchanged lines in their old spelling."""
    old = document[cell.start : cell.end]
    if old[0] == '"':
        return json.dumps(new, ensure_ascii=old.isascii())
    spans = [(start, end) for _, start, end in _members(old, 0)]
    spelled = {json.loads(old[start:end]): old[start:end] for start, end in spans}
    opening, closing = old[: spans[0][0]], old[spans[-1][1] :]
    comma = old[spans[0][1] : spans[1][0]] if spans[1:] else "," + (opening[1:] or " ")
    lines = [spelled.get(line) or json.dumps(line, ensure_ascii=old.isascii()) for line in _LINE.findall(new)]
    return opening + comma.join(lines) + closing


def _convert_cells(document: str, cells: list[Cell], table: Table, context: Context, total: Outcome) -> Iterator[Edit]:
    # The space keeps a cell's last carriage return or backslash from joining it to the next.
    source = Source("".join(cell.text + " \n" for cell in cells), "".join(cell.code + " \n" for cell in cells))
    outcome = convert(source, table, context)
    total.converted += outcome.converted
    total.support |= outcome.support
    start = 0
    for cell in cells:
        size, first = len(cell.text), source.line(start)
        lines = range(first, first + len(NEWLINE.findall(cell.text)) + 1)
        total.findings += [
            replace(found, line=found.line - first + 1, cell=cell.number)
            for found in outcome.findings
            if found.line and found.line in lines
        ]
        edits = [
            Edit(min(edit.start - start, size), min(edit.end - start, size), edit.text)
            for edit in source.edits
            if start <= edit.start <= start + size + 1
        ]
        if edits:
            yield Edit(cell.start, cell.end, _json(document, cell, apply(cell.text, edits)))
        start += size + 2


def convert_notebook(data: bytes, table: Table, context: Context) -> tuple[bytes, Outcome]:
    encoding = "utf-8-sig" if data.startswith(b"\xef\xbb\xbf") else "utf-8"
    try:
        document = data.decode(encoding)
    except UnicodeError:
        raise Unreadable("it is not UTF-8") from None
    cells, outcome = _cells(document), Outcome()
    if sum(len(cell.text) for cell in cells) > MAX_SOURCE_BYTES:
        raise Unreadable(f"its code is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    programs: list[list[Cell]] = [[]]
    for cell in cells:
        text, own = cell.text, False
        if magic := _CELL_MAGIC.match(text):
            own = bool(_OWN_PROGRAMS.fullmatch(magic[1]))
            if not own and magic[2] not in _PYTHON_CELLS:
                continue
            text = text[: magic.start(1)] + "#" * len(magic[1]) + text[magic.end() :]
        try:
            cell.code = _python(text)
        except Unreadable as error:
            outcome.findings.append(Finding("failed", error.line, "", f"{error}; the cell is unchanged", cell.number))
            continue
        if own:
            programs.append([cell])
        else:
            programs[0].append(cell)
    edits = [edit for program in programs for edit in _convert_cells(document, program, table, context, outcome)]
    return apply(document, edits).encode(encoding), outcome
