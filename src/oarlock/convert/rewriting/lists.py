"""The items of a list with commas, such as arguments or imported names: where they lie, and how to remove some."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from oarlock.convert.reading.source import Edit, Source, comments_in

# Between two items there are no strings: only brackets, commas, comments and space.
_PUNCTUATION = re.compile(r"#[^\r\n]*|[(),]")


@dataclass
class Item:
    """An item's extent takes in its own brackets, which `ast` leaves out."""

    node: Any
    start: int
    end: int
    comma: int | None = None


def _punctuation(source: Source, start: int, end: int) -> list[tuple[str, int]]:
    return [(found[0], found.start()) for found in _PUNCTUATION.finditer(source.code, start, end) if found[0][0] != "#"]


def items(source: Source, nodes: list[Any], start: int, end: int) -> list[Item]:
    found = sorted((Item(node, source.start(node), source.end(node)) for node in nodes), key=lambda item: item.start)
    for item, limit in zip(found, [*(item.start for item in found[1:]), end], strict=False):
        item.start = next((at for sign, at in _punctuation(source, start, item.start) if sign == "("), item.start)
        for sign, at in _punctuation(source, item.end, limit):
            if sign == ",":
                item.comma = at
                break
            item.end = at + 1
        start = item.end
    return found


def arguments(source: Source, call: ast.Call) -> tuple[list[Item], int]:
    """A call's arguments in the order written, and where its opening bracket ends."""
    nodes, end = [*call.args, *call.keywords], source.end(call) - 1
    opening = next(at for sign, at in _punctuation(source, source.end(call.func), end) if sign == "(") + 1
    return items(source, nodes, opening, end), opening


def remove(source: Source, listed: list[Item], gone: list[Item]) -> list[Edit]:
    """Remove items with their commas, and keep every comment."""
    kept = [item for item in listed if item not in gone]
    edits = []
    if kept and listed[-1] in gone and "#" not in source.code[kept[-1].end : source.line_end(listed[-1].end)]:
        edits.append(Edit(kept[-1].end, listed[-1].end, ""))
        gone = [item for item in gone if item.start < kept[-1].start]
    for item in gone:
        start, end = item.start, item.end if item.comma is None else item.comma + 1
        comments = comments_in(source.code[start:end])
        end += len(rest := source.code[end : source.line_end(end)]) - len(rest.lstrip())
        if not comments and not rest.strip() and not source.code[source.line_start(start) : start].strip():
            start, end = source.line_start(start), source.next_line(end)
        edits.append(
            Edit(start, end, "".join(text + source.newline(start) + source.indent(start) for text in comments))
        )
    return edits
