"""Rewrite a call's arguments as its rule says. None moves, so each is still evaluated once and in order."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from oarlock.convert.reading.scopes import ancestors
from oarlock.convert.reading.source import Edit, Source
from oarlock.convert.rewriting import lists
from oarlock.convert.rules.signature import Signature
from oarlock.convert.rules.table import Literal, Rule

_ATOMS = (ast.Name, ast.Constant, ast.Attribute, ast.Call, ast.Subscript, ast.List, ast.Dict)


class Unconvertible(Exception):
    """The code is left as it is, and marked with this reason."""


@dataclass
class Rewrite:
    edits: list[Edit] = field(default_factory=list)
    dropped: list[tuple[int, int]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _literal(source: Source, value: Literal, at: Any) -> str:
    """A literal in the quotes that the code uses there, or that an enclosing f-string leaves free."""
    if not isinstance(value, str):
        return repr(value)
    single = source.code[source.start(at)] == "'"
    if outer := next((step for step in ancestors(at) if isinstance(step, ast.JoinedStr)), None):
        single = source.code[source.end(outer) - 1] == '"'
    text = ascii(value)
    return text if single or '"' in text or "'" in value else f'"{text[1:-1]}"'


def _has_no_effects(node: ast.AST, pure: Callable[[ast.expr], bool]) -> bool:
    """Whether an expression can go unevaluated."""
    return all(
        pure(inner.func) if isinstance(inner, ast.Call) else not isinstance(inner, _EFFECTS) for inner in ast.walk(node)
    )


_EFFECTS = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.comprehension, ast.Starred, ast.Subscript)


def bind(rule: Rule, signature: Signature, nodes: list[Any], complete: bool = True) -> dict[str, Any]:
    """Each named parameter's argument. Refuses a call whose `*` or `**` may hide one that must change."""
    given: dict[str, Any] = {}
    positional = [node for node in nodes if not isinstance(node, ast.keyword)]
    star = next((place for place, node in enumerate(positional) if isinstance(node, ast.Starred)), None)
    given.update(zip(signature.positional, positional[:star], strict=False))
    if star is None and len(positional) > len(signature.positional) and not signature.star:
        raise Unconvertible(f"the rule covers at most {len(signature.positional)} positional arguments")
    keywords = [node for node in nodes if isinstance(node, ast.keyword)]
    for node in keywords:
        if node.arg in given or (node.arg and node.arg not in signature.names and not signature.double_star):
            raise Unconvertible(f"the rule does not cover the argument {node.arg} here")
        if node.arg:
            given[node.arg] = node
    changing = (rule.changed_keywords | set(rule.defaults if complete else ())) - set(given)
    hidden = sorted(changing) if any(node.arg is None for node in keywords) else []
    if hidden:
        raise Unconvertible(f"**kwargs may hide {', '.join(hidden)}, which must change; pass the arguments by name")
    if star is not None:
        places = list(enumerate(signature.positional))
        hidden = [
            name
            for at, name in places[star:]
            if name in changing or (at in rule.changed_positions and name not in given)
        ]
        hidden += [name for at, name in places[:star] if rule.target_positions[at : at + 1] != (name,)]
    if hidden:
        raise Unconvertible(f"*args may hide {', '.join(hidden)}, which must change; pass the arguments by name")
    return given


def _removes(rule: Rule, name: str, value: ast.expr, pure: Callable[[ast.expr], bool], rewrite: Rewrite) -> bool:
    if name not in rule.removed:
        return False
    if (
        rule.args
        and isinstance(value, ast.Constant | ast.UnaryOp)
        and ast.unparse(value) == rule.args.defaults.get(name)
    ):
        return True
    if name in rule.refuse:
        raise Unconvertible(f"{name} has no equivalent: {rule.refuse[name]}")
    if not _has_no_effects(value, pure):
        raise Unconvertible(f"{name} has no equivalent, and computing it may have side effects; remove it by hand")
    rewrite.notes.append(f"{name} has no equivalent, and was dropped")
    return True


def _value(source: Source, rule: Rule, name: str, value: ast.expr) -> list[Edit]:
    start, end, mapping = source.start(value), source.end(value), rule.values.get(name, {})
    if isinstance(value, ast.Constant):
        for old, new in mapping.items():
            if type(old) is type(value.value) and old == value.value:
                return [Edit(start, end, _literal(source, new, value))] if repr(old) != repr(new) else []
        if not rule.to and value.value in mapping.values():
            return []
    if name not in rule.wrap:
        if mapping:
            raise Unconvertible(f"{name} must be written out as one of {', '.join(map(repr, mapping))}")
        return []
    before, after = rule.wrap[name].split("{}")
    if not before and not after:
        return []
    if not isinstance(value, _ATOMS):
        before, after = before + "(", ")" + after
    return [Edit(start, start, before), Edit(end, end, after)]


def rewrite_call(
    source: Source, rule: Rule, call: ast.Call, pure: Callable[[ast.expr], bool], skip: int = 0
) -> Rewrite:
    """`skip` is 1 for `functools.partial`, whose first argument is the function."""
    rewrite = Rewrite()
    if not rule.args:
        return rewrite
    given = bind(rule, rule.args, [*call.args[skip:], *call.keywords])
    missing = {name: value for name, value in rule.defaults.items() if name not in given}
    if call.args and source.end(call.args[-1]) == source.end(call):
        # A lone generator shares the call's brackets.
        if missing or 0 in rule.changed_positions:
            raise Unconvertible("put the generator in brackets of its own")
        return rewrite
    listed, opening = lists.arguments(source, call)
    names = {node: name for name, node in given.items()}
    gone, place, by_name = [], 0, False
    for item in listed[skip:]:
        node = item.node
        if (name := names.get(node)) is None:
            if by_name and not isinstance(node, ast.keyword):
                raise Unconvertible("its arguments change places, and some have no name")
            continue
        value, new = node.value if isinstance(node, ast.keyword) else node, rule.rename.get(name, name)
        if _removes(rule, name, value, pure, rewrite):
            gone.append(item)
            continue
        inner = _value(source, rule, name, value)
        if isinstance(node, ast.keyword):
            rewrite.edits += [Edit(item.start, item.start + len(name), new)] * (new != name)
        elif by_name := by_name or rule.target_positions[place : place + 1] != (name,):
            rewrite.edits.append(Edit(item.start, item.start, f"{new}="))
            if isinstance(node, ast.NamedExpr) and not inner and item.start == source.start(node):
                inner = [Edit(item.start, item.start, "("), Edit(item.end, item.end, ")")]
        else:
            place += 1
        rewrite.edits += inner
    if missing:
        added = ", ".join(f"{rule.rename.get(name, name)}={_literal(source, v, call)}" for name, v in missing.items())
        last = next((item.end for item in reversed(listed) if item not in gone), None)
        rewrite.edits.append(Edit(last, last, f", {added}") if last else Edit(opening, opening, added))
    rewrite.edits += lists.remove(source, listed, gone)
    rewrite.dropped = [(item.start, item.end) for item in gone]
    return rewrite
