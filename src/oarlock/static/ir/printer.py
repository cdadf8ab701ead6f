"""Print a graph for people to read."""

import json
import operator
import os
import re
from typing import Any

import torch
from torch import fx

from oarlock.static.ir.graph import TensorType, calls, named, outputs, placeholders, traits


def type_text(kind: Any) -> str:
    if type(kind) is tuple:
        return f"({', '.join(map(type_text, kind))})"
    return str(kind) if type(kind) is TensorType else "number" if kind is float else "none"


def plain(text: str) -> str:
    """Text from a file may hold anything, including what a terminal would obey."""
    return text if re.fullmatch(r"[\w.:<>\[\]-]+", text) else json.dumps(text)


def value_names(graph: fx.Graph) -> dict[fx.Node, str]:
    names, taken = {}, set()
    for number, node in enumerate(placeholders(graph)):
        label = node.meta["label"]
        names[node] = "%" + plain(f"{label}.{number}" if label in taken or label.isdigit() else label)
        taken.add(label)
    count = 0
    for node in calls(graph):
        if node.target is operator.getitem:
            names[node] = f"{names.get(node.args[0], '?')}[{node.args[1]}]"  # type: ignore[arg-type]
        elif node.meta.get("val") is not None:
            names[node], count = f"%{count}", count + 1
    return names


def call_text(node: fx.Node, names: dict[fx.Node, str]) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, fx.Node):
            return names.get(value, "?")
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spell, value))}]"
        if isinstance(value, torch.Generator):
            return "<generator>"
        return json.dumps(value) if isinstance(value, str) else str(value).removeprefix("torch.")

    about = traits(node.target)
    args, kwargs = node.args, node.kwargs
    if about.declaration:
        values = named(node)
        args = tuple(values[a.name] for a in about.declaration.args if a.is_tensor)
        kwargs = {a.name: values[a.name] for a in about.declaration.args if not a.is_tensor}
    arguments = [*map(spell, args), *(f"{plain(name)}={spell(value)}" for name, value in kwargs.items())]
    return f"{about.target.removesuffix('.default')}({', '.join(arguments)})"


def program_text(graph: fx.Graph, name: str, rank: int | None, arguments: int) -> str:
    names = value_names(graph)
    lines = [f"program {plain(name)}{'' if rank is None else f' on rank {rank}'}:"]
    for number, node in enumerate(placeholders(graph)):
        lines.append(f"  {'input' if number < arguments else 'state'} {names[node]}: {type_text(node.meta['val'])}")
        if layout := node.meta.get("layout"):
            lines[-1] += f"  # {list(layout.placements)} of {list(layout.shape)}"
    for node in calls(graph):
        if node.target is not operator.getitem:
            result = f"{names[node]}: {type_text(node.meta['val'])} = " if node in names else ""
            lines.append(f"  {result}{call_text(node, names)}")
            if traits(node.target).declaration and node.meta.get("site"):
                lines[-1] += f"  # {plain(os.path.basename(node.meta['site']))}"
    return "\n".join([*lines, f"  return {', '.join(names[node] for node in outputs(graph))}".rstrip()])
