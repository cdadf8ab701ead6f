"""Rewrite import statements: drop the names that are no longer needed, and add new imports in their place.

A new import stands beside the one that it replaces, so it shares that one's function, `try` or `if TYPE_CHECKING`.
"""

import ast
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.convert.reading.source import Edit, Source, comments_in
from oarlock.convert.rewriting import lists

_MODULE = re.compile(r"from[\s\\]+(.+?)[\s\\]+import\b", re.DOTALL)


class Import(NamedTuple):
    """`from module import name as local`, or with no module, `import name as local`."""

    module: str | None
    name: str
    local: str

    @property
    def clause(self) -> str:
        return self.name if self.name == self.local else f"{self.name} as {self.local}"


@dataclass
class Change:
    """What happens to one import statement. `replaced` maps a name that goes to the import that takes over its role."""

    removed: list[ast.alias] = field(default_factory=list)
    replaced: dict[ast.alias, Import] = field(default_factory=dict)
    added: list[Import] = field(default_factory=list)


def _statements(imports: list[Import]) -> list[str]:
    grouped: dict[str | None, list[str]] = {}
    for new in dict.fromkeys(imports):
        grouped.setdefault(new.module, []).append(new.clause)
    plain = [f"import {clause}" for clause in grouped.pop(None, [])]
    return plain + [f"from {module} import {', '.join(clauses)}" for module, clauses in grouped.items()]


def _in_place(source: Source, statement: Any, change: Change) -> tuple[list[Edit], list[ast.alias]]:
    """Turn the statement itself into the new import where it can be, which keeps its layout and comments."""
    fitting, edits = change.replaced, []
    if isinstance(statement, ast.Import):
        fitting = {alias: new for alias, new in fitting.items() if new.module is None}
    else:
        modules = [new.module for new in fitting.values() if new.module]
        spelled = _MODULE.match(source.code, source.start(statement))
        if not modules or not spelled or len(change.removed) < len(statement.names):
            return [], []
        module = max(modules, key=modules.count)
        fitting = {alias: new for alias, new in fitting.items() if new.module == module}
        edits.append(Edit(*spelled.span(1), module))
    for alias, new in fitting.items():
        if (alias.name, alias.asname or alias.name) != (new.name, new.local):
            edits.append(Edit(source.start(alias), source.end(alias), new.clause))
    return edits, list(fitting)


def _rewrite(source: Source, statement: Any, change: Change, needs_body: bool) -> list[Edit]:
    edits, reused = _in_place(source, statement, change)
    gone = [alias for alias in change.removed if alias not in reused]
    lines = _statements([new for alias, new in change.replaced.items() if alias not in reused] + change.added)
    start, end = source.start(statement), source.end(statement)
    rest = source.code[end : source.line_end(end)].strip()
    alone = source.opens_line(start) and rest[:1] in ("", "#")
    separator = source.newline(end) + source.indent(start) if alone else "; "
    if len(gone) < len(statement.names):
        bracketed = source.code[end - 1] == ")"
        listed = lists.items(source, statement.names, source.start(statement.names[0]), end - bracketed)
        edits += lists.remove(source, listed, [item for item in listed if item.node in gone])
    else:
        comments = comments_in(source.code[start:end])
        if not lines and (needs_body or not alone):
            lines = ["pass"]
        if comments and not alone:
            edits.append(Edit(source.line_end(end), source.line_end(end), "  " + " ".join(comments)))
        if kept := comments * alone + lines[:1]:
            edits.append(Edit(start, end, separator.join(kept)))
        elif rest:
            edits.append(Edit(start, source.code.index("#", end), ""))
        else:
            edits.append(Edit(source.line_start(start), source.next_line(end), ""))
        lines = lines[1:]
    after = source.line_end(end) if alone else end
    return edits + [Edit(after, after, separator + line) for line in lines]


def rewrite_imports(source: Source, changes: dict[Any, Change]) -> list[Edit]:
    def vanishes(statement: Any) -> bool:
        change = changes.get(statement)
        return bool(change and len(change.removed) == len(statement.names) and not change.replaced and not change.added)

    edits = []
    for statement, change in changes.items():
        block = getattr(statement.parent, statement.slot)
        emptied = statement is block[0] and not isinstance(statement.parent, ast.Module) and all(map(vanishes, block))
        edits += _rewrite(source, statement, change, emptied)
    return edits
