"""Find each use of the source package, and decide by the table what becomes of it."""

import ast
import builtins
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from oarlock.convert.reading.scopes import Binding, Scopes, ancestors, begins, ends
from oarlock.convert.rewriting.calls import Rewrite, Unconvertible, bind, rewrite_call
from oarlock.convert.rules.table import Rule, Table

_PARTIALS = ("functools.partial",)
_PURE = ("datetime.timedelta", "builtins.int", "builtins.float", "builtins.str")
_COMPILERS = ("torch.jit.script", "torch.jit.script_method")
_TYPE_TESTS = ("builtins.isinstance", "builtins.issubclass")


@dataclass(eq=False)
class Reference:
    """A dotted name in the code, or an import that other files rely on.

    It gets a `target`, or is `marked`, or just stays. `node` and `suffix` cover the part that its rule names.
    `fixed` says why its text cannot change, so that only a change to its import can convert it.
    """

    node: Any
    bindings: list[Binding]
    name: str
    suffix: str = ""
    target: str | None = None
    marked: str | None = None
    fixed: str | None = None
    tests_import: bool = False
    rewrite: Rewrite = field(default_factory=Rewrite)

    def mark(self, reason: str) -> None:
        self.marked, self.target, self.rewrite = reason, None, Rewrite()


def concerns(table: Table, name: str | None) -> bool:
    """Whether a name that the table cares about can be reached from this one."""
    if name is None or name.partition(".")[0] not in table.packages:
        return False
    leads_to_source = any(source.startswith(name + ".") for source in table.sources)
    return leads_to_source or table.watches(name) or table.canonical(name) in table.namespaces or bool(table.find(name))


def bind_stars(scopes: Scopes, table: Table) -> list[Any]:
    """Give a binding to each name that `from source import *` supplies. Returns those stars."""
    ours = [star for star in scopes.stars if not star.parent.level and concerns(table, star.parent.module)]
    others = [star for star in scopes.stars if star not in ours]
    for name in list(scopes.uses) if ours else ():
        meanings = [(star, f"{star.parent.module}.{name}") for star in ours]
        known = [
            (star, full) for star, full in meanings if table.canonical(full) in table.rules.keys() | table.namespaces
        ]
        if name.startswith("_") or (not known and (hasattr(builtins, name) or name in scopes.module.bindings)):
            continue
        # A name with no rule is more likely to come from another module's star, if there is one.
        guessed = [] if others else [pair for pair in meanings if table.watches(pair[1])][:1]
        for star, meaning in known or guessed:
            scopes.bindings.append(Binding(name, star, scopes.module, ends(star.parent), meaning))
            scopes.add(scopes.bindings[-1])
        # Another module's star may supply the same name, or not: it is never certain.
        for star in others if name in scopes.module.bindings else ():
            scopes.module.bindings[name] += [Binding(name, star, scopes.module, ends(star.parent), escapes=True)] * (
                begins(star) > min(begins(ours) for ours, _ in meanings)
            )
    return ours


def _is_none(binding: Binding) -> bool:
    """The `dist = None` that follows a failed import."""
    value = getattr(binding.node.parent, "value", None) if binding.node.slot in ("targets", "target") else None
    return isinstance(value, ast.Constant) and value.value is None


def _tests_import(node: Any) -> bool:
    """Whether the code only asks if the import worked."""
    match parent := node.parent:
        case ast.Compare(comparators=[ast.Constant(value=None)]) | ast.UnaryOp(op=ast.Not()) | ast.Delete():
            return True
        case ast.BoolOp():
            return _tests_import(parent) or (isinstance(parent.op, ast.And) and node is not parent.values[-1])
    return node.slot == "test"


class Finder:
    def __init__(self, scopes: Scopes, table: Table) -> None:
        self.scopes, self.table = scopes, table

    def uses(self, imports: list[Binding]) -> Iterator[Reference]:
        """Outer calls come first, so that names inside a dropped argument are passed over."""
        dropped: list[tuple[int, int]] = []
        nodes = [node for name in {binding.name for binding in imports} for node in self.scopes.uses.get(name, ())]
        ours = set(imports)
        for node in sorted(nodes, key=begins):
            found = self.scopes.resolve(node.id, node)
            if bindings := [binding for binding in found if binding in ours]:
                if dropped and any(start <= self.scopes.source.start(node) < end for start, end in dropped):
                    continue
                reference = self._use(node, bindings, [b for b in found if b not in ours and not _is_none(b)])
                dropped += reference.rewrite.dropped
                yield reference

    def _use(self, node: Any, bindings: list[Binding], others: list[Binding]) -> Reference:
        chain = [node]
        while isinstance(chain[-1].parent, ast.Attribute):
            chain.append(chain[-1].parent)
        attributes = [f".{step.attr}" for step in chain[1:]]
        names = [f"{binding.meaning}{''.join(attributes)}" for binding in bindings]
        reference = Reference(node, bindings, names[-1])
        if (
            len(chain) == 1
            and _tests_import(node)
            and (len(self.scopes.resolve(node.id, node)) > 1 or node.slot == "targets")
        ):
            reference.tests_import = True
            return reference
        if not self.table.standalone and self._is_hasattr_argument(chain[-1]) and self._is_namespace(reference.name):
            return reference
        self._decide(reference, chain)
        if reference.target and self._is_compiled(node):
            reference.mark("TorchScript knows only PyTorch's functions; remove the decorator")
        doubt = f"{node.id} is bound in more than one way; give each meaning its own name"
        if len({self.table.canonical(name) for name in names}) > 1:
            if any(self.table.watches(name) for name in names):
                reference.mark(doubt)
        elif others and reference.rewrite.edits:
            reference.mark(doubt)
        elif others:
            reference.fixed = doubt
        elif any(binding.escapes for binding in bindings):
            reference.fixed = f"{node.id} is imported in another function; import it at the top of the file"
        return reference

    def _is_hasattr_argument(self, node: Any) -> bool:
        """`hasattr(dist, "name")` tests PyTorch's version, and PyTorch is still there to answer."""
        return node.slot == "args" and self.scopes.meaning(getattr(node.parent, "func", None)) == "builtins.hasattr"

    def _is_compiled(self, node: Any) -> bool:
        return any(
            self.scopes.meaning(decorator) in _COMPILERS for decorator in getattr(node.scope.node, "decorator_list", ())
        )

    def exported(self, binding: Binding, reason: str) -> Reference:
        """An import whose name must go on working for code that is not in sight."""
        reference = Reference(binding.node, [binding], binding.meaning or "", fixed=reason)
        self._decide(reference, [])
        if reference.marked and not self.table.find(reference.name) and self._is_namespace(reference.name):
            reference.mark(reason)
        return reference

    def _is_namespace(self, name: str) -> bool:
        return self.table.canonical(name) in self.table.namespaces or name in self.table.sources

    def _decide(self, reference: Reference, chain: list[Any]) -> None:
        found = self.table.find(reference.name)
        if not found:
            if self.table.watches(reference.name):
                module = "the module is used as a value, so its uses cannot be seen"
                reference.mark(module if self._is_namespace(reference.name) else "there is no rule for it")
            return
        rule, rest = found
        if rule.keep:
            return
        try:
            reference.target = self._target(reference, rule, rest, chain)
        except Unconvertible as reason:
            reference.mark(str(reason))
            return
        if chain:
            reference.node = chain[-1 - rest]
            reference.suffix = "".join(f".{step.attr}" for step in chain[1 : len(chain) - rest])

    def _target(self, reference: Reference, rule: Rule, rest: int, chain: list[Any]) -> str | None:
        if rule.unsupported:
            raise Unconvertible(rule.unsupported)
        if rest >= max(len(chain), 1):
            raise Unconvertible("there is no rule for it")
        if chain and not isinstance(chain[-1].ctx, ast.Load):
            raise Unconvertible("it is assigned to, which would not reach the converted calls")
        if rest:
            if rule.members is not None and chain[-rest].attr not in rule.members:
                raise Unconvertible(f"{rule.to or 'the target'} has no {chain[-rest].attr}")
            return rule.to
        node = chain[-1] if chain else None
        if rule.type_only and node and (node.slot in ("func", "bases") or self._is_partial(node)):
            raise Unconvertible(f"{rule.to} stands for it as a type, and is not built in the same way")
        if any(word in self.scopes.source.code for word in rule.unless):
            return rule.as_value
        if node and node.slot == "func":
            reference.rewrite = rewrite_call(self.scopes.source, rule, node.parent, self._pure)
            return rule.to
        if node and self._is_partial(node):
            return self._partial(reference, rule, node.parent)
        if not rule.changes_calls or (node and self._is_type(node)):
            return rule.to
        if not rule.as_value:
            raise Unconvertible("its arguments must change, and its calls cannot be seen from here; call it directly")
        return rule.as_value

    def _pure(self, function: ast.expr) -> bool:
        meaning = self.scopes.meaning(function) or ""
        found = self.table.find(meaning)
        return meaning in _PURE or bool(found and found[0].pure)

    def _is_type(self, node: Any) -> bool:
        if any(step.slot in ("annotation", "returns") for step in ancestors(node)):
            return True
        call = node.parent.parent if node.slot == "elts" else node.parent
        return isinstance(call, ast.Call) and self.scopes.meaning(call.func) in _TYPE_TESTS

    def _is_partial(self, node: Any) -> bool:
        call = node.parent
        return isinstance(call, ast.Call) and call.args[:1] == [node] and self.scopes.meaning(call.func) in _PARTIALS

    def _later_calls(self, partial: Any) -> list[ast.Call] | None:
        """Every call of a partial's result, if all are in sight."""
        uses = [partial]
        if isinstance(partial.parent, ast.Assign) and not isinstance(partial.scope.node, ast.ClassDef):
            names = partial.parent.targets
            if len(names) != 1 or not isinstance(names[0], ast.Name):
                return None
            uses = [
                use
                for use in self.scopes.uses.get(names[0].id, ())
                if any(binding.node is names[0] for binding in self.scopes.resolve(use.id, use))
            ]
        return [use.parent for use in uses] if all(use.slot == "func" for use in uses) else None

    def _partial(self, reference: Reference, rule: Rule, call: Any) -> str | None:
        """The arguments given now are rewritten. Those given later cannot be, so they must need no change."""
        try:
            rewrite = rewrite_call(self.scopes.source, rule, call, self._pure, skip=1)
            if rule.args and rule.changes_calls:
                self._check_later(rule, call)
        except Unconvertible:
            if not rule.as_value:
                raise
            return rule.as_value
        reference.rewrite = rewrite
        return rule.to

    def _check_later(self, rule: Rule, call: Any) -> None:
        assert rule.args
        now = bind(rule, rule.args, [*call.args[1:], *call.keywords])
        calls = self._later_calls(call)
        unknown = ast.Call(call, [], [ast.keyword(None, call)])
        for later in [unknown] if calls is None else calls:
            names = {keyword.arg for keyword in later.keywords}
            places = range(len(call.args) - 1, len(call.args) - 1 + len(later.args))
            if calls is None or any(isinstance(node, ast.Starred) for node in later.args):
                places = range(places.start, len(rule.args.positional))
            taken = {name for place, name in enumerate(rule.args.positional) if place in places and name not in now}
            moved = {rule.args.positional[place] for place in rule.changed_positions} | set(rule.defaults)
            unseen = rule.changed_keywords - set(now) if None in names else set()
            if hidden := (taken & moved) | (names & rule.changed_keywords) | unseen:
                raise Unconvertible(f"a later call of the partial may pass {min(hidden)}, which must change")  # type: ignore[type-var]
