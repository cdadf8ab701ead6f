"""Name resolution: which bindings a name can refer to, by Python's scope rules and the order of statements.

Where the order leaves a doubt, every possible binding is given: the caller must then not guess.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from oarlock.convert.reading import strings
from oarlock.convert.reading.source import MAX_DEPTH, TOO_DEEP, Source, Unreadable

Position = tuple[int, int]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SKIPPED = {"ctx", "op", "ops", "type_comment", "type_ignores", "kind", "id", "attr", "arg", "conversion"}


@dataclass(eq=False)
class Scope:
    node: Any
    parent: "Scope | None"
    bindings: dict[str, list["Binding"]] = field(default_factory=dict)
    declared: dict[str, type] = field(default_factory=dict)


@dataclass(eq=False)
class Binding:
    """`meaning` is the qualified name that an absolute import gives to `name`. `scope` is where the statement stands.

    It `escapes` if `global` or `nonlocal` binds it in another scope.
    """

    name: str
    node: Any
    scope: Scope
    position: Position
    meaning: str | None = None
    escapes: bool = False


def begins(node: Any) -> Position:
    return node.lineno, node.col_offset


def ends(node: Any) -> Position:
    return node.end_lineno, node.end_col_offset


class Scopes:
    """One walk of the tree. It leaves on each node its `parent`, the parent's `slot` that holds it, and its `scope`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.module = Scope(source.tree, None)
        self.bindings: list[Binding] = []
        self.uses: dict[str, list[Any]] = defaultdict(list)
        self.attributes: dict[str, list[Any]] = defaultdict(list)
        self.stars: list[Any] = []
        self.texts: list[Any] = []
        self.debug_fields: list[strings.DebugField] = []
        # Placing the fields of an f-string is slow, so it is done only for those that hold an imported name.
        self._formatted: list[Any] = []
        tree: Any = source.tree
        tree.parent, tree.slot = None, ""
        self._walk(tree, self.module, 0)
        imported = {binding.name for binding in self.bindings if isinstance(binding.node, ast.alias)}
        while self._formatted:
            node = self._formatted.pop()
            if self.stars or any(isinstance(inner, ast.Name) and inner.id in imported for inner in ast.walk(node)):
                self.debug_fields += strings.place_fields(source, node)
            self._walk(node, node.scope, 0)
        # A `nonlocal` looks for the scope that owns its name, so owners are filed first.
        for binding in sorted(self.bindings, key=lambda binding: binding.name in binding.scope.declared):
            self.add(binding)

    def add(self, binding: Binding) -> None:
        owner = binding.scope
        if binding.name in owner.declared:
            owner = self._owner(binding.name, owner) or self.module
        binding.escapes = owner is not binding.scope
        owner.bindings.setdefault(binding.name, []).append(binding)

    def _walk(self, root: Any, scope: Scope, depth: int) -> None:
        stack = [(root, scope, depth, False)]
        while stack:
            node, scope, depth, annotation = stack.pop()
            if depth > MAX_DEPTH:
                raise Unreadable(TOO_DEEP, getattr(node, "lineno", None))
            node.scope, kind = scope, type(node)
            if kind is ast.Name:
                self._name(node, scope)
                continue
            if kind is ast.Constant:
                if isinstance(node.value, str):
                    self.texts.append(node)
                    if annotation and (inner := strings.quoted_annotation(self.source, node)):
                        inner.parent, inner.slot = node, "annotation"  # type: ignore[attr-defined]
                        stack.append((inner, scope, depth + 1, True))
                continue
            if kind is ast.JoinedStr and node is not root and node.slot != "format_spec":
                self._formatted.append(node)
                continue
            inside = scope
            if kind is ast.Attribute:
                self.attributes[node.attr].append(node)
            elif kind is not ast.Call:
                inside = self._declare(node, scope)
            for slot in node._fields:
                if slot in _SKIPPED:
                    continue
                value = getattr(node, slot, None)
                where = scope if inside is scope and kind is not ast.comprehension else _scope_of(node, slot, inside)
                typed = slot in ("annotation", "returns") or (annotation and _holds_types(node, slot))
                for child in value if type(value) is list else (value,):
                    if isinstance(child, ast.AST):
                        child.parent, child.slot = node, slot  # type: ignore[attr-defined]
                        stack.append((child, where, depth + 1, typed))

    def _name(self, node: Any, scope: Scope) -> None:
        if not isinstance(node.ctx, ast.Store) or isinstance(node.parent, ast.AugAssign):
            self.uses[node.id].append(node)
        if isinstance(node.ctx, ast.Store):
            owner = node.parent
            while type(owner) in (ast.Tuple, ast.List, ast.Starred):
                owner = owner.parent
            if isinstance(owner, ast.AnnAssign) and not owner.value and not isinstance(scope.node, _FUNCTIONS):
                return
            while isinstance(owner, ast.NamedExpr) and isinstance(scope.node, _COMPREHENSIONS) and scope.parent:
                scope = scope.parent
            # The value is computed before the name is bound.
            last = getattr(owner, "iter", None) or (owner if hasattr(owner, "lineno") else node)
            self.bindings.append(Binding(node.id, node, scope, ends(last)))

    def _declare(self, node: Any, scope: Scope) -> Scope:
        """Record what a node binds, and give the scope of its body."""
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Lambda():
                inside = Scope(node, scope)
                if not isinstance(node, ast.Lambda):
                    self.bindings.append(Binding(node.name, node, scope, ends(node)))
                if not isinstance(node, ast.ClassDef):
                    given = node.args
                    for arg in filter(
                        None, [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
                    ):
                        self.bindings.append(Binding(arg.arg, arg, inside, (0, 0)))
                return inside
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return Scope(node, scope)
            case ast.alias():
                self._import(node, scope)
            case ast.Global() | ast.Nonlocal() if scope.parent:
                scope.declared.update(dict.fromkeys(node.names, type(node)))
            case ast.ExceptHandler(name=str(name)):
                self.bindings.append(Binding(name, node, scope, begins(node.body[0])))
            case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)) | ast.MatchMapping(rest=str(name)):
                self.bindings.append(Binding(name, node, scope, ends(node)))
        return scope

    def _import(self, alias: Any, scope: Scope) -> None:
        statement, name = alias.parent, alias.asname or alias.name.partition(".")[0]
        if alias.name == "*":
            self.stars.append(alias)
        elif isinstance(statement, ast.Import):
            self.bindings.append(Binding(name, alias, scope, ends(statement), alias.name if alias.asname else name))
        else:
            meaning = None if statement.level else f"{statement.module}.{alias.name}"
            self.bindings.append(Binding(name, alias, scope, ends(statement), meaning))

    def _owner(self, name: str, scope: Scope | None) -> Scope | None:
        """The nearest scope that binds the name, passing over the classes that enclose this one."""
        first = scope
        while scope:
            if scope is first or not isinstance(scope.node, ast.ClassDef):
                if scope.declared.get(name) is ast.Global:
                    return self.module
                if name in scope.bindings and name not in scope.declared:
                    return scope
            scope = scope.parent
        return None

    def resolve(self, name: str, node: Any) -> list[Binding]:
        """The bindings of `name` that may be in force where `node` runs."""
        owner = self._owner(name, node.scope)
        if owner is None:
            return []
        if not isinstance(owner.node, ast.ClassDef):
            return _reaching(owner, name, node)
        found = _reaching(owner, name, node)
        if any(certain(binding, node) for binding in found) or name not in self.module.bindings:
            return found
        return found + _reaching(self.module, name, node)

    def meaning(self, node: Any) -> str | None:
        """The dotted name that an expression stands for, if imports alone decide it."""
        attributes = ""
        while isinstance(node, ast.Attribute):
            attributes, node = f".{node.attr}{attributes}", node.value
        if not isinstance(node, ast.Name):
            return None
        meanings = {binding.meaning for binding in self.resolve(node.id, node)} or {f"builtins.{node.id}"}
        only = meanings.pop()
        return only + attributes if only and not meanings else None


def _scope_of(node: Any, slot: str, inside: Scope) -> Scope:
    """Defaults, decorators, bases and a comprehension's first iterable run in the enclosing scope."""
    if isinstance(node, ast.comprehension):
        outer = slot == "iter" and node is node.parent.generators[0]  # type: ignore[attr-defined]
    else:
        outer = slot != "body" and not isinstance(node, _COMPREHENSIONS)
    return inside.parent if outer and inside.parent else inside


def _holds_types(node: Any, slot: str) -> bool:
    if isinstance(node, ast.Subscript):
        return getattr(node.value, "attr", getattr(node.value, "id", "")) != "Literal"
    return isinstance(node, ast.Tuple | ast.List | ast.BinOp)


def ancestors(node: Any) -> Iterator[Any]:
    while node is not None:
        yield node
        node = node.parent


def _inside(node: Any, parent: Any, slot: str) -> bool:
    return any(step.parent is parent and step.slot == slot for step in ancestors(node))


def certain(binding: Binding, node: Any, position: Position | None = None) -> bool:
    """Whether the binding dominates the node: it has been made on every path there."""
    if binding.escapes or binding.position > (position or begins(node)):
        return False
    if isinstance(binding.node, ast.arg):
        return True
    for step in ancestors(binding.node):
        if isinstance(step, (*_LOOPS, ast.ExceptHandler, ast.match_case)):
            return _inside(node, step, "body")
        if isinstance(step, ast.NamedExpr):
            return False
        if isinstance(step, ast.stmt):
            return _inside(node, step.parent, step.slot)  # type: ignore[attr-defined]
    return False


def _excluded(binding: Binding, node: Any) -> bool:
    """Whether the two lie in different branches of one `if`."""
    other = {"body": "orelse", "orelse": "body"}
    return any(
        isinstance(step.parent, ast.If) and step.slot in other and _inside(node, step.parent, other[step.slot])
        for step in ancestors(binding.node)
    )


def is_plain_import(binding: Binding) -> bool:
    """`import a.b`, which binds `a`."""
    node = binding.node
    return isinstance(node.parent, ast.Import) and not node.asname


def _reaching(owner: Scope, name: str, node: Any) -> list[Binding]:
    bindings = sorted(owner.bindings.get(name, ()), key=lambda binding: binding.position)
    if isinstance(owner.node, _COMPREHENSIONS) or (len(bindings) == 1 and not isinstance(owner.node, ast.ClassDef)):
        return bindings
    position, later, scope = begins(node), False, node.scope
    while scope is not owner and scope is not None:
        if isinstance(scope.node, _FUNCTIONS):
            position, later = ends(scope.node), True
        scope = scope.parent
    later = later or any(
        step.slot == "annotation" and isinstance(step.parent, ast.Constant) for step in ancestors(node)
    )
    last = next((binding for binding in reversed(bindings) if certain(binding, node, position)), None)
    loops = [
        step for step in ancestors(node) if isinstance(step, _LOOPS) and (not last or last.position < begins(step))
    ]

    def reaches(binding: Binding) -> bool:
        if binding.escapes or any(begins(loop) <= binding.position <= ends(loop) for loop in loops):
            return True
        if last and binding.position < last.position:
            # `import a.b` adds to an earlier `import a`, and does not replace it.
            return is_plain_import(binding) and is_plain_import(last)
        return (later or binding.position <= position) and not _excluded(binding, node)

    return [binding for binding in bindings if reaches(binding)]
