"""Findings, and the TODO comments that mark what was not converted."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from oarlock.convert.reading.scopes import ancestors
from oarlock.convert.reading.source import Edit, Source

MARK = "# TODO(oarlock): "


@dataclass(frozen=True)
class Finding:
    """`kind` is marked, failed, skipped or note. In a notebook, `line` counts from the top of `cell`."""

    kind: str
    line: int | None
    name: str
    reason: str
    cell: int | None = None


def _first_offset(source: Source, statement: Any) -> int:
    decorators = getattr(statement, "decorator_list", None)
    return source.code.rindex("@", 0, source.start(decorators[0])) if decorators else source.start(statement)


def _logical_line(source: Source, node: Any) -> int:
    """The start of the logical line that holds the node: a comment can stand above that, and not always nearer."""
    step = next(step for step in ancestors(node) if isinstance(step, ast.stmt | ast.ExceptHandler))
    while True:
        start = _first_offset(source, step)
        line = source.line_start(start)
        if source.opens_line(start) or re.fullmatch(r"\s*(else|finally)\s*:\s*", source.code[line:start]):
            return line
        siblings = getattr(step.parent, step.slot)  # type: ignore[union-attr]
        if place := siblings.index(step):
            step = siblings[place - 1]
            if hasattr(step, "body") or isinstance(step, ast.Match):
                return _above_continuations(source, line)
        elif outer := next((s for s in ancestors(step.parent) if isinstance(s, ast.stmt | ast.ExceptHandler)), None):  # type: ignore[union-attr]
            step = outer
        else:
            return _above_continuations(source, line)


def _above_continuations(source: Source, line: int) -> int:
    while not source.opens_line(line):
        line = source.line_start(line - 1)
    return line


def _comment(name: str, reason: str) -> str:
    # ASCII fits every encoding. "coding:" on one of the first two lines would declare a new one.
    text = " ".join(f"{name}: {reason}".split()).encode("unicode_escape").decode()
    return MARK + re.sub(r"coding([:=])", r"coding \1", text)


def comments(source: Source, marked: list[tuple[Any, str, str]]) -> list[Edit]:
    """A comment for each (node, name, reason), unless an earlier run left the same one."""
    edits = []
    for line, text in dict.fromkeys(
        (_logical_line(source, node), _comment(name, reason)) for node, name, reason in marked
    ):
        above, present = line, False
        while above and not present:
            above, end = source.line_start(above - 1), above
            found = source.text[above:end].strip()
            present = found == text
            if not found.startswith("#"):
                break
        if not present:
            edits.append(Edit(line, line, source.indent(line) + text + source.newline(line)))
    return edits
