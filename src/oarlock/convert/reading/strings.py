"""Find the code inside strings: the fields of f-strings, and annotations in quotes."""

import ast
import io
import re
import sys
import tokenize
from collections.abc import Iterator
from typing import NamedTuple

from oarlock.convert.reading.source import NEWLINE, Edit, Source, Unreadable

_OPENING = re.compile(r"([A-Za-z]*)('''|\"\"\"|'|\")")
_DEBUG_EQUALS = re.compile(r"[\s)]*?(\s*=\s*)(?=[!:}])")


class DebugField(NamedTuple):
    """A self-documenting field such as `{x=}`, which prints its own text."""

    brace: int
    equals: int
    end: int


def quoted_annotation(source: Source, node: ast.Constant) -> ast.expr | None:
    start, end = source.start(node), source.end(node)
    opening = _OPENING.match(source.code, start)
    if not opening:
        return None
    start, end = opening.end(), end - len(opening[2])
    if NEWLINE.sub("\n", source.code[start:end]) != node.value:
        return None
    return source.expression(start, end)


def _fields(node: ast.JoinedStr) -> Iterator[ast.FormattedValue]:
    for value in node.values:
        if isinstance(value, ast.FormattedValue):
            yield value
            if isinstance(value.format_spec, ast.JoinedStr):
                yield from _fields(value.format_spec)


def _formatted_part(source: Source, start: int, end: int) -> str:
    """The text of adjacent literals, with all but the f-strings blanked."""
    text = "(" + source.code[start:end].replace("\r\n", " \n").replace("\r", "\n").replace("\\ \n", "  \n") + ")"
    starts = [0, *(match.end() for match in NEWLINE.finditer(text))]
    kept = [" "] * len(text)
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        opening = _OPENING.match(token.string)
        if token.type == tokenize.STRING and opening and "f" in opening[1].lower():
            first = starts[token.start[0] - 1] + token.start[1]
            kept[first : first + len(token.string)] = token.string
    return "".join(kept[1:-1])


def _relocate(source: Source, node: ast.JoinedStr) -> None:
    """Before Python 3.12, `ast` misplaces the fields of an f-string that spans lines. Find each by parsing it again."""
    start = source.start(node)
    text, cursor = _formatted_part(source, start, source.end(node)), 0
    for field in _fields(node):
        wanted = ast.dump(field.value)
        candidates = (
            (brace.end() + cursor, stop.start() + cursor + brace.end())
            for brace in re.finditer(r"\{\{|\{", text[cursor:])
            if brace.group() == "{"
            for stop in re.finditer(r"[}!:=]", text[cursor + brace.end() :])
        )
        for first, last in candidates:
            found = source.expression(start + first, start + last)
            if found and ast.dump(found) == wanted:
                field.value, cursor = found, last
                break
        else:
            raise Unreadable("cannot tell where the fields of an f-string lie; assign them to names first", node.lineno)


def place_fields(source: Source, node: ast.JoinedStr) -> list[DebugField]:
    """Give the fields their true places, and list those that print their own text."""
    if sys.version_info < (3, 12):
        _relocate(source, node)
    matches = [(field, _DEBUG_EQUALS.match(source.code, source.end(field.value))) for field in _fields(node)]
    return [
        DebugField(source.code.rindex("{", 0, source.start(field.value)), equals.start(1), equals.end())
        for field, equals in matches
        if equals
    ]


def keep_labels(source: Source, fields: list[DebugField]) -> None:
    """Spell out the label of each `{x=}` whose code changes, so that it prints what it printed."""
    for brace, equals, end in fields:
        if any(brace < edit.start <= equals for edit in source.edits):
            label = source.text[brace + 1 : end].replace("{", "{{").replace("}", "}}")
            source.edits += [Edit(brace, brace, label), Edit(equals, end, "!r" if source.text[end] == "}" else "")]
