"""Uses that no import leads to: modules named in strings, and tensor methods, which are known by name alone."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from oarlock.convert.reading.scopes import Scopes
from oarlock.convert.rules.table import Method, Table

_LOOKUPS = ("import_module", "__import__", "patch", "resolve_name", "importorskip")
_RUNNERS = ("builtins.exec", "builtins.eval")
_LITERALS = (
    ast.Constant,
    ast.JoinedStr,
    ast.List,
    ast.Tuple,
    ast.Dict,
    ast.Set,
    ast.ListComp,
    ast.DictComp,
    ast.SetComp,
)
_CONTAINERS = {f"builtins.{name}" for name in ("list", "dict", "set", "tuple", "str", "sorted", "open", "bytes")}


def named_in_strings(scopes: Scopes, table: Table) -> Iterator[tuple[Any, str, str]]:
    for text in scopes.texts:
        node: Any = text.parent if type(text.parent) in (ast.JoinedStr, ast.BinOp) else text
        names = [text.value.rstrip(".")]
        match node.parent:
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, second, *_]) if second is node:
                module = scopes.meaning(owner) or ""
                names = [] if table.watches(module) else [f"{module}.{text.value}"]
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called)) if called in _LOOKUPS:
                pass
            case ast.Call(func=ast.Name() as function) if scopes.meaning(function) in _RUNNERS:
                names = re.findall(r"[\w.]+", text.value)[:1000]
            case ast.Subscript(value=ast.Attribute(attr="modules")):
                pass
            case _:
                continue
        for name in names:
            if name.count(".") < 20 and table.watches(name) and not ((found := table.find(name)) and found[0].keep):
                yield node, name, "it is named in a string, so its uses cannot be seen; import it plainly"
                break


def reached_by_assignment(scopes: Scopes, table: Table) -> Iterator[tuple[Any, str, str]]:
    """`t = torch`, then `t.distributed`."""
    for source in table.sources:
        package, _, last = source.rpartition(".")
        for node in scopes.attributes.get(last, ()) if package else ():
            bindings = scopes.resolve(node.value.id, node) if isinstance(node.value, ast.Name) else []
            if any(b.node.slot == "targets" and scopes.meaning(b.node.parent.value) == package for b in bindings):
                yield node, source, f"it is reached through the variable {node.value.id}; import it plainly"


def _may_be_tensor(scopes: Scopes, table: Table, node: Any, depth: int = 0) -> bool:
    """False only for what is plainly something else: a literal, a module, or what another library made."""
    if isinstance(node, _LITERALS):
        return False
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("numpy", "tolist", "item"):
            return False
        meaning = scopes.meaning(node.func) or ""
        package = meaning.partition(".")[0]
        return meaning not in _CONTAINERS and package not in ("numpy", "pandas", "re", "os", "pathlib")
    if scopes.meaning(node) and isinstance(node, ast.Name | ast.Attribute):
        meaning = scopes.meaning(node) or ""
        return meaning.startswith("builtins.") and isinstance(node, ast.Attribute)
    if isinstance(node, ast.Name) and depth < 3:
        if node.id in ("self", "cls"):
            return False
        if any(isinstance(binding.node, ast.alias) for binding in scopes.resolve(node.id, node)):
            return False
        return any(
            not (isinstance(binding.node.parent, ast.Assign | ast.AnnAssign) and binding.node.parent.value)
            or _may_be_tensor(scopes, table, binding.node.parent.value, depth + 1)
            for binding in scopes.resolve(node.id, node)
        )
    return True


def _applies(method: Method, node: Any) -> bool:
    if method.when == "always":
        return True
    if node.slot != "func":
        return False
    given = [*node.parent.args, *(keyword.value for keyword in node.parent.keywords)]
    textual = any(isinstance(value, ast.Constant) and isinstance(value.value, str | bytes) for value in given[:1])
    return {
        "called": True,
        "arguments": bool(given),
        "numbers": bool(given) and not textual,
        "result": not isinstance(node.parent.parent, ast.Expr),
    }[method.when]


def tensor_methods(scopes: Scopes, table: Table) -> Iterator[tuple[Any, Method]]:
    for method in table.methods.values():
        for node in scopes.attributes.get(method.name, ()):
            if _applies(method, node) and _may_be_tensor(scopes, table, node.value):
                yield node, method
