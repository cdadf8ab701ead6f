"""Turn a graph into a Python function with one line a node.

The source holds only names that are made here. Operators and attributes reach it through a table, so nothing that came
from a file is ever compiled.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from oarlock import _torch
from oarlock._torch.dispatch import OpOverload
from oarlock.ops import registry
from oarlock.static.ir import tables
from oarlock.static.ir.graph import Memory, calls, counts_writes, named, outputs, placeholders, traits

Runner = Callable[[Sequence[Any]], list[Any]]
"""From the values of a graph's placeholders to those of its outputs."""


def direct_call(node: fx.Node) -> tuple[Any, tuple, dict[str, Any]]:
    """The function and arguments that run a node with the least overhead."""
    if declaration := traits(node.target).declaration:
        return registry.implementation(declaration.name), tuple(named(node).values()), {}
    function = _torch.dispatch.kernel(node.target) if isinstance(node.target, OpOverload) else node.target
    return function, node.args, node.kwargs


def interpret(graph: fx.Graph) -> Runner:
    table: dict[str, Any] = {"__name__": __name__}  # or its frame would be taken for the user's line
    names = {node: f"v{number}" for number, node in enumerate(graph.nodes)}

    def entry(value: Any) -> str:
        table[name := f"k{len(table)}"] = value
        return name

    def spell(value: Any) -> str:
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, list | tuple):
            holds_nodes = any(isinstance(x, fx.Node) for x in _torch.tree.leaves(value))
            return f"[{', '.join(map(spell, value))}]" if holds_nodes else entry(list(value))
        return entry(value)

    last_reader = {operand: node for node in graph.nodes for operand in node.all_input_nodes}
    lines = [f"[{', '.join(names[node] for node in placeholders(graph))}] = values"]
    for node in calls(graph):
        function, args, kwargs = direct_call(node)
        if function is operator.getitem:
            call = f"{spell(args[0])}[{spell(args[1])}]"
        else:
            known = traits(node.target).arguments  # keywords are taken from torch's schema, never from the graph
            keywords = [f"{known[known.index(name)]}={spell(value)}" for name, value in kwargs.items()]
            call = f"{entry(function)}({', '.join([*map(spell, args), *keywords])})"
        lines.append(f"{names[node]} = {call}" if node.users else call)
        if done := [names[x] for x in node.all_input_nodes if last_reader[x] is node and x.op != "placeholder"]:
            lines.append(f"del {', '.join(done)}")
    lines.append(f"return {spell(outputs(graph)) if outputs(graph) else '[]'}")
    exec(compile("def run(values):\n    " + "\n    ".join(lines), "<oarlock program>", "exec"), table)
    run = table["run"]

    def run_below_autograd(values: Sequence[Any]) -> list[Any]:
        with _torch.dispatch.below_autograd():
            return run(values)

    return guarded(graph, run_below_autograd)


def guarded(graph: fx.Graph, run: Runner) -> Runner:
    """Run with autograd and autocast off, since the graph spells out their work, and let autograd know of writes."""
    memory = Memory(graph)
    counted = {owner for node, owners in memory.writes.items() if counts_writes(node) for owner in owners}
    changed = [i for i, node in enumerate(placeholders(graph)) if memory.owner[node] in counted]
    views = [i for i, node in enumerate(outputs(graph)) if memory.owner[node] is not node and node.op != "placeholder"]

    def run_guarded(values: Sequence[Any]) -> list[Any]:
        with torch.no_grad(), _torch.dispatch.no_autocast(), tables.dropping_unapplied():
            results = run(values)
            for i in views:
                results[i] = results[i].detach()  # autograd forbids writes to a view that was made with it off
        if changed:
            torch.autograd.graph.increment_version([values[i] for i in changed])
        return results

    return run_guarded
