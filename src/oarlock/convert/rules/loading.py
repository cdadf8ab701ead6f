"""Read rule tables from YAML, refusing whatever is malformed. `check` compares them with the real libraries."""

import ast
import keyword
from pathlib import Path
from typing import Any

import yaml

from oarlock.convert.rules.signature import Signature
from oarlock.convert.rules.table import Method, Rule, Table
from oarlock.errors import OarlockError

TABLES = Path(__file__).parents[1] / "tables"
SUPPORT = Path(__file__).parents[1] / "support"
TARGETS = ("oarlock", "paddle")
MAX_TABLE_BYTES = 1 << 20
MAX_TABLE_DEPTH = 20
WHEN = ("always", "called", "arguments", "numbers", "result")

_LITERAL = (str, int, float, bool, type(None))
# A shape is a type, a tuple of types, [shape] for a list, or {key's shape: value's shape}.
_TABLE_FIELDS: dict[str, Any] = {
    "version": int,
    "target": str,
    "sources": [str],
    "modules": {str: str},
    "aliases": {str: str},
    "rules": {str: (str, dict)},
    "methods": {str: dict},
    "support": [str],
    "standalone": bool,
}
_RULE_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("to", "keep", "unsupported", "args", "to_args", "as_value", "note"), str),
    **{name: {str: str} for name in ("rename", "wrap", "refuse")},
    "defaults": {str: _LITERAL},
    "values": {str: {_LITERAL: _LITERAL}},
    "drop": [str],
    "unless": [str],
    "members": [str],
    "pure": bool,
    "type_only": bool,
}
_METHOD_FIELDS: dict[str, Any] = {"unsupported": str, "when": str}


class ConvertError(OarlockError):
    """A conversion cannot start: its paths or its rules are wrong."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        # YAML lets the last of two equal keys win, which would lose a rule without a word.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                _require(key.value not in seen, f"line {key.start_mark.line + 1}: {key.value} is given twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ConvertError(message)


def _fits(value: object, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if isinstance(shape, dict):
        ((keys, items),) = shape.items()
        return isinstance(value, dict) and all(_fits(k, keys) and _fits(v, items) for k, v in value.items())
    return isinstance(value, shape)


def _check_fields(where: str, given: dict, fields: dict[str, Any]) -> None:
    for name, value in given.items():
        _require(name in fields, f"{where}: unknown field {name!r}; the fields are {', '.join(fields)}")
        kind = fields[name] if isinstance(fields[name], type) else type(fields[name])
        word = {str: "text", list: "a list of names", dict: "a mapping", bool: "true or false", int: "a number"}[kind]
        _require(_fits(value, fields[name]), f"{where}: {name} must be {word} of the form that docs/convert.md shows")


def _check_names(where: str, *names: str, dotted: bool = True) -> None:
    for name in names:
        parts = name.split(".") if dotted else [name]
        good = all(part.isascii() and part.isidentifier() and not keyword.iskeyword(part) for part in parts)
        _require(good, f"{where}: {name!r} is not a Python name")


def _rule(source: str, given: str | dict) -> Rule:
    fields: dict[str, Any] = {"to": given} if isinstance(given, str) else dict(given)
    _check_fields(source, fields, _RULE_FIELDS)
    _check_names(source, source.removesuffix(".*"), *(fields[name] for name in ("to", "as_value") if name in fields))
    if verdict := fields.keys() & {"keep", "unsupported"}:
        _require(
            len(fields) == 1 and all(fields.values()), f"{source}: {min(verdict)} takes a reason, and stands alone"
        )
    else:
        _require(not source.endswith("*"), f"{source}: a pattern can only be `keep` or `unsupported`")
        _require(fields.keys() & {"to", "args"}, f"{source}: give `to`, `args`, `keep` or `unsupported`")
    for name in fields.keys() & {"args", "to_args"}:
        try:
            fields[name] = Signature.parse(fields[name])
        except (SyntaxError, ValueError):
            raise ConvertError(f"{source}: {name} is not a Python argument list: {fields[name]!r}") from None
    fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    rule = Rule(source, **fields)
    named = {*rule.rename, *rule.values, *rule.wrap, *rule.removed}
    _require(rule.args or not (named or rule.defaults or rule.to_args), f"{source}: give `args`, its argument list")
    _check_names(source, *rule.rename.values(), *rule.defaults, *(rule.members or ()), dotted=False)
    _require(rule.as_value or not rule.unless, f"{source}: `unless` needs `as_value`")
    if rule.args and (unknown := named - set(rule.args.names)):
        raise ConvertError(f"{source}: {min(unknown)} is not in args")
    for template in rule.wrap.values():
        _require(
            template.count("{}") == 1 and _is_expression(template), f"{source}: wrap needs an expression with one {{}}"
        )
    return rule


def _is_expression(template: str) -> bool:
    try:
        call = ast.parse(f"f({template.replace('{}', 'x')})", mode="eval").body
    except (SyntaxError, ValueError):
        return False
    return isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and len(call.args) == 1 and not call.keywords


def _method(name: str, fields: dict) -> Method:
    _check_fields(name, fields, _METHOD_FIELDS)
    _check_names(name, name, dotted=False)
    _require(fields.get("unsupported"), f"{name}: give the reason, as `unsupported`")
    method = Method(name, **fields)
    _require(method.when in WHEN, f"{name}: when must be one of {', '.join(WHEN)}")
    return method


def _document(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_TABLE_BYTES + 1)
    _require(len(data) <= MAX_TABLE_BYTES, f"a table may hold {MAX_TABLE_BYTES >> 20} MiB at most")
    depth = 0
    # The parser's events come without recursion. Building the document recurses in C, and would crash.
    for event in yaml.parse(data, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _require(depth <= MAX_TABLE_DEPTH, f"a table may nest {MAX_TABLE_DEPTH} levels at most")
    return yaml.load(data, _Loader)


def read_table(path: Path) -> Table:
    try:
        fields = _document(path)
        _require(isinstance(fields, dict), "a table is a mapping with `version: 1` and `rules`")
        _check_fields("the table", fields, _TABLE_FIELDS)
        _require(fields.get("version") == 1, "this oarlock reads tables that say `version: 1`")
        modules, aliases = fields.get("modules", {}), fields.get("aliases", {})
        _check_names("the table", *fields.get("sources", ()), *modules, *aliases, *aliases.values())
        _check_names("the table", *modules.values(), *fields.get("support", ()), dotted=False)
        return Table(
            fields.get("target", ""),
            tuple(fields.get("sources", ())),
            modules,
            aliases,
            {source: _rule(source, given) for source, given in fields.get("rules", {}).items()},
            {name: _method(name, given) for key, given in fields.get("methods", {}).items() for name in key.split()},
            tuple(fields.get("support", ())),
            fields.get("standalone", False),
        )
    except OSError as error:
        raise ConvertError(f"cannot read the rules in {path}: {error.strerror}") from None
    except (ConvertError, yaml.YAMLError, ValueError) as error:
        raise ConvertError(f"{path}: {error}") from None


def load_table(target: str, extra: Path | None = None) -> Table:
    """A target's own table, with a user's rules laid over it."""
    _require(target in TARGETS, f"there is no target {target!r}; choose {' or '.join(TARGETS)}")
    table = read_table(TABLES / f"{target}.yaml")
    if extra is None:
        return table
    own = read_table(extra)
    _require(own.target in ("", target), f"{extra} is a table for {own.target}: pass --to {own.target}")
    _require(not own.support, f"{extra}: `support` is for the built-in tables; name your module under `modules`")
    return Table(
        target,
        table.sources + own.sources,
        table.modules | own.modules,
        table.aliases | own.aliases,
        {source: rule for source, rule in table.rules.items() if source not in own.aliases} | own.rules,
        table.methods | own.methods,
        table.support,
        table.standalone or own.standalone,
    )
