"""Convert one piece of Python source. What maps to what is data, in the table; this module applies it."""

import ast
from dataclasses import dataclass, field
from typing import Any

from oarlock.convert.reading import strings
from oarlock.convert.reading.scopes import Binding, Scopes, ancestors, begins, is_plain_import
from oarlock.convert.reading.source import Source, Unreadable, apply, parse
from oarlock.convert.rewriting import dynamic, marks
from oarlock.convert.rewriting.imports import rewrite_imports
from oarlock.convert.rewriting.marks import Finding
from oarlock.convert.rewriting.naming import Namer
from oarlock.convert.rewriting.references import Finder, Reference, bind_stars, concerns
from oarlock.convert.rules.table import Table


@dataclass(frozen=True)
class Context:
    """What the files around this one mean for it.

    `exports` are names that they import from it, and `shadowed` the packages that a local module hides.
    """

    exports: frozenset[str] = frozenset()
    shadowed: frozenset[str] = frozenset()
    is_package: bool = False
    support_level: int = 0


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    converted: int = 0
    support: set[str] = field(default_factory=set)


def _listed_in_all(scopes: Scopes) -> set[str]:
    nodes = [*scopes.uses.get("__all__", ()), *(b.node for b in scopes.module.bindings.get("__all__", ()))]
    statements = [next(step for step in ancestors(node) if isinstance(step, ast.stmt)) for node in nodes]
    return {
        str(node.value) for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Constant)
    }


def _references(scopes: Scopes, table: Table, imports: list[Binding], context: Context) -> list[Reference]:
    finder = Finder(scopes, table)
    references = list(finder.uses(imports))
    used = {binding for reference in references for binding in reference.bindings}
    public = context.exports | _listed_in_all(scopes)
    for binding in imports:
        top, named = binding.scope is scopes.module, bool(table.find(binding.meaning or ""))
        if isinstance(binding.scope.node, ast.ClassDef):
            references.append(finder.exported(binding, "it is an attribute of the class, so its uses cannot be seen"))
        elif top and binding.name in public:
            references.append(finder.exported(binding, "other files take it from this one; import it in each of them"))
        elif named and binding.node.name != "*" and (binding not in used or (top and context.is_package)):
            references.append(finder.exported(binding, "other files may take it from this one"))
    return references


def _unused_imports(
    table: Table, namer: Namer, imports: list[Binding], stars: list[Any], references: list[Reference]
) -> list:
    """Imports that nothing here uses. They go only if the result has to run without the source package."""
    marked = []
    used = {binding.node for reference in references for binding in reference.bindings}
    unused = [binding for binding in imports if binding.node not in used and binding.node.name != "*"]
    unused += [Binding("*", star, star.scope, (0, 0), star.parent.module) for star in stars if star not in used]
    dropped = [span for reference in references for span in reference.rewrite.dropped]
    source = namer.scopes.source
    for binding in unused:
        name = binding.node.name if is_plain_import(binding) else binding.meaning or ""
        known = table.canonical(name) in table.namespaces or name in table.sources
        found, uses = table.find(name), namer.scopes.uses.get(binding.name, ())
        if (found and found[0].keep) or not table.watches(name):
            continue
        guarded = isinstance(binding.node.parent.parent, ast.Try)
        orphaned = any(start <= source.start(use) < end for use in uses for start, end in dropped)
        if orphaned or (table.standalone and binding.name != "*" and not guarded and (known or binding.name != "_")):
            namer.remove(binding)
        elif table.standalone or not known or binding.name == "*":
            reason = found[0].unsupported if found else None
            marked.append((binding.node, name, reason or "it is imported, and what for cannot be seen in this file"))
    return marked


def convert(source: Source, table: Table, context: Context) -> Outcome:
    """Add the edits to `source.edits`."""
    scopes = Scopes(source)
    stars = [star for star in bind_stars(scopes, table) if star.parent.module.partition(".")[0] not in context.shadowed]
    imports = [
        b
        for b in scopes.bindings
        if concerns(table, b.meaning) and (b.meaning or "").partition(".")[0] not in context.shadowed
    ]
    imports.sort(key=lambda binding: begins(binding.node))
    references = _references(scopes, table, imports, context)
    namer = Namer(scopes, table, set(context.exports), context.support_level)
    staying = namer.assign(references)

    marked = [(reference.node, reference.name, reference.marked) for reference in references if reference.marked]
    marked += _unused_imports(table, namer, imports, stars, references)
    for reference in references:
        if reference.tests_import and table.standalone and reference.bindings[0] in staying:
            marked.append((reference.node, reference.name, "this asks whether the source package is installed"))
    if not context.shadowed:
        marked += [*dynamic.named_in_strings(scopes, table), *dynamic.reached_by_assignment(scopes, table)]
    if imports or marks.MARK in source.text:
        marked += [(node, f"Tensor.{m.name}", m.unsupported) for node, m in dynamic.tensor_methods(scopes, table)]
    # Importing a support package is what gives the target's tensors their operators, so converted code always does.
    if first := next((reference for reference in references if reference.target), None):
        for package in set(table.support) - namer.packages:
            namer.name_for(package, first.bindings, first.node)

    marked.sort(key=lambda mark: begins(mark[0]))
    source.edits += marks.comments(source, marked)
    source.edits += [edit for reference in references for edit in reference.rewrite.edits]
    source.edits += namer.edits + rewrite_imports(source, namer.changes)
    strings.keep_labels(source, scopes.debug_fields)
    findings = [Finding("marked", node.lineno, name, reason) for node, name, reason in marked]
    findings += [Finding("note", r.node.lineno, r.name, note) for r in references for note in r.rewrite.notes]
    converted = sum(bool(reference.target or reference.rewrite.edits) for reference in references)
    if source.edits:
        _verify(source)
    return Outcome(list(dict.fromkeys(findings)), converted, namer.packages & set(table.support))


def _verify(source: Source) -> None:
    result = apply(source.code, source.edits)
    try:
        parse(result)
    except Unreadable as error:
        raise Unreadable(f"the converted code would not parse ({error}); simplify the call", error.line) from None
