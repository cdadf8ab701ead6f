"""Decide how converted names are spelled, and so which imports stay, change, go or are added.

Where one module of the target has the names that an import is used for, only the import changes. Otherwise the uses
change, to a name that the file does not have yet.
"""

import ast
import itertools
from collections import Counter, defaultdict
from typing import Any

from oarlock.convert.reading.scopes import Binding, Scopes, begins, certain, is_plain_import
from oarlock.convert.reading.source import Edit
from oarlock.convert.rewriting.imports import Change, Import
from oarlock.convert.rewriting.references import Reference
from oarlock.convert.rules.table import Table, within


def _groups(references: list[Reference]) -> list[tuple[list[Binding], list[Reference]]]:
    """Imports that can reach the same use are kept, changed or removed together."""
    groups: dict[Binding, list[Binding]] = {}
    for reference in references:
        merged = list(dict.fromkeys(b for binding in reference.bindings for b in groups.get(binding, [binding])))
        groups.update(dict.fromkeys(merged, merged))
    members = defaultdict(list)
    for reference in references:
        members[groups[reference.bindings[0]][0]].append(reference)
    return [(sorted(groups[first], key=lambda binding: binding.position), found) for first, found in members.items()]


class Namer:
    """`level` is the number of dots with which this file imports a support module, 0 for an absolute import."""

    def __init__(self, scopes: Scopes, table: Table, taken: set[str], level: int) -> None:
        self.scopes, self.table, self.level = scopes, table, level
        self.changes: dict[Any, Change] = defaultdict(Change)
        self.edits: list[Edit] = []
        self.packages: set[str] = set()
        self._taken = {*taken, *scopes.uses, *(binding.name for binding in scopes.bindings)}
        self._fresh: dict[str, str] = {}
        self._added: dict[str, list[Binding]] = defaultdict(list)
        self._meanings = {
            binding: self._meaning(binding) for binding in scopes.bindings if isinstance(binding.node, ast.alias)
        }

    def _meaning(self, binding: Binding) -> str | None:
        """A support module is known by its name, wherever in the package it lies."""
        return binding.node.name if binding.node.name in self.table.support else binding.meaning

    def _import_target(self, reference: Reference) -> str | None:
        """What the imported name would have to mean for this use to need no change."""
        target, suffix = reference.target or "", reference.suffix
        imported, module = target.removesuffix(suffix), self.table.module_of(target)
        importable = module in (imported, imported.rpartition(".")[0])
        return imported if target and target.endswith(suffix) and importable else None

    def _import(self, name: str, local: str, plain: bool) -> Import:
        self.packages.add(name.partition(".")[0])
        parent, _, last = name.rpartition(".")
        if self.level and name.partition(".")[0] in self.table.support:
            return Import("." * self.level + parent, last, local)
        if not parent or (plain and name == self.table.module_of(name)):
            return Import(None, name, local)
        return Import(parent, last, local)

    def remove(self, binding: Binding) -> None:
        removed = self.changes[binding.node.parent].removed
        if binding.node not in removed:
            removed.append(binding.node)

    def assign(self, references: list[Reference]) -> list[Binding]:
        """Spell every converted reference, and return the imports that must stay."""
        staying: list[Binding] = []
        going: list[Binding] = []
        spelled = []
        for bindings, group in _groups(references):
            imported = self._retarget(bindings, group)
            for reference in group:
                if reference.target and (not imported or self._import_target(reference) != imported):
                    if reference.fixed:
                        reference.mark(reference.fixed)
                    else:
                        spelled.append(reference)
            left = [reference for reference in group if not reference.target]
            for binding in bindings:
                needed = not imported and self._needed(binding, bindings, left, group)
                (staying if needed else going).append(binding)
        for binding in going:
            if all(binding.node is not other.node for other in staying):
                self.remove(binding)
        for reference in sorted(
            spelled, key=lambda reference: (reference.bindings[0].position, begins(reference.node))
        ):
            assert reference.target
            module = self.table.module_of(reference.target)
            text = self.name_for(module, reference.bindings, reference.node) + reference.target[len(module) :]
            self.edits += self._respell(reference.node, text)
        return staying

    def _respell(self, node: Any, text: str) -> list[Edit]:
        source = self.scopes.source
        start, end = source.start(node), source.end(node)
        if not any(sign in source.code[start:end] for sign in "#()"):
            return [Edit(start, end, text)]
        # A chain with comments or brackets inside: take out its words, and leave the rest.
        edits = []
        while isinstance(node, ast.Attribute):
            last = source.end(node)
            edits.append(Edit(source.code.rindex(".", 0, last), last, ""))
            node = node.value
        return [*edits, Edit(source.start(node), source.end(node), text)]

    def _needed(self, binding: Binding, bindings: list[Binding], left: list[Reference], group: list[Reference]) -> bool:
        if isinstance(binding.node.parent, ast.Import) and not self.table.watches(binding.node.name):
            # `import torch` does no harm, and a notebook's user goes on to need it.
            return True
        if not is_plain_import(binding) or not self.table.watches(path := binding.node.name) or not left:
            return bool(left)
        # `import torch.distributed` can go if only `torch` is still used, and another statement imports that.
        covered = any(other.node.name == other.name and certain(other, binding.node, (10**9, 0)) for other in bindings)
        return not covered or any(self.table.watches(r.name) or within(path, r.name) for r in left) or left == group

    def _retarget(self, bindings: list[Binding], group: list[Reference]) -> str | None:
        """Point the imports at the target under the names that they have, if no use needs the source."""
        if any(map(is_plain_import, bindings)) or not all(r.target or r.tests_import for r in group):
            return None
        fixed = {self._import_target(reference) for reference in group if reference.fixed and reference.target}
        candidates = Counter(imported for reference in group if (imported := self._import_target(reference)))
        if not candidates or len(fixed) > 1 or None in fixed:
            return None
        imported = (fixed.pop() if fixed else None) or candidates.most_common(1)[0][0]
        for binding in bindings:
            statement = binding.node.parent
            new = self._import(imported, binding.name, isinstance(statement, ast.Import))
            if binding.node.name == "*":
                self.changes[statement].added.append(new)
            else:
                self.changes[statement].replaced[binding.node] = new
            self._meanings[binding] = imported
        return imported

    def name_for(self, module: str, bindings: list[Binding], node: Any) -> str:
        """A name for a module of the target at `node`, importing it beside `bindings` if there is none."""
        self.packages.add(module.partition(".")[0])
        for binding, meaning in self._meanings.items():
            usable = meaning == module and all(certain(binding, other.node, other.position) for other in bindings)
            if usable and self.scopes.resolve(binding.name, node) == [binding]:
                return binding.name
        local = self._fresh.get(module) or self._fresh.setdefault(module, self._new_name(module))
        for binding in bindings:
            visible = (self.scopes.module, binding.scope)
            if not any(
                b is binding or (b.scope in visible and certain(b, binding.node, binding.position))
                for b in self._added[module]
            ):
                self._added[module].append(binding)
                self.changes[binding.node.parent].added.append(
                    self._import(module, local, not module.endswith(f".{local}"))
                )
        return local

    def _new_name(self, module: str) -> str:
        usual, long = self.table.modules.get(module, module.rpartition(".")[2]), module.replace(".", "_")
        # A star import may bring in a short name such as `rpc` unseen.
        names = itertools.chain(
            [] if self.scopes.stars else [usual], [long], (f"{long}_{n}" for n in itertools.count(2))
        )
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name
