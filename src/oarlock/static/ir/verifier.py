"""Check that a graph is well formed: known operators, operands made before use, and types that follow from them."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from oarlock._torch.dispatch import OpOverload
from oarlock.static.errors import ProgramError
from oarlock.static.ir.graph import ARITHMETIC, BUILTINS, TensorType, named, placeholders, read_number, traits, type_of
from oarlock.static.ir.printer import type_text
from oarlock.static.ir.shapes import infer


def verify_graph(graph: fx.Graph, state: Sequence[Any], rank: int | None) -> None:
    nodes, inputs = list(graph.nodes), placeholders(graph)
    if not nodes or nodes[-1].op != "output" or nodes[: len(inputs)] != inputs or len(state) > len(inputs):
        raise ProgramError("a program's graph must begin with its inputs and state, and end with its outputs.")
    for node, value in zip(reversed(inputs), reversed(state), strict=False):
        if _outline(type_of(value)) != _outline(node.meta["val"]):
            found, stated = type_text(type_of(value)), type_text(node.meta["val"])
            raise ProgramError(f"the state {node.meta['label']!r} is {found}, but the program uses it as {stated}.")
    defined = set(inputs)
    for number, node in enumerate(nodes[len(inputs) :]):
        known = node.op == "call_function" and (isinstance(node.target, OpOverload) or node.target in BUILTINS.values())
        if not known and node is not nodes[-1]:
            raise ProgramError(f"step {number} calls {node.target!r}, which is no operator.")
        where = f"step {number} ({traits(node.target).target})" if known else "the program's result"
        if not defined.issuperset(node.all_input_nodes):
            raise ProgramError(f"{where} uses a value before it is made.")
        if known and (problem := _problem(node, rank)):
            raise ProgramError(f"{where} {problem}.")
        defined.add(node)


def _outline(kind: Any) -> Any:
    """Passes may change strides, where no step depends on them."""
    if type(kind) is TensorType:
        return kind.dtype, kind.shape
    return tuple(map(_outline, kind)) if type(kind) is tuple else kind


def _problem(node: fx.Node, rank: int | None) -> str | None:
    about = traits(node.target)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
    if unknown := set(kwargs) - set(about.arguments):
        return f"has no argument {min(unknown)!r}"
    if node.target in ARITHMETIC.values() and not all(x is float or type(x) is float for x in args):
        return "takes only numbers"
    if node.target is read_number and [type(x) for x in args] != [TensorType]:
        return "takes one tensor"
    try:
        kind = infer(node.target, args, kwargs)
    except Exception as error:
        return f"cannot take its arguments: {str(error).strip().splitlines()[0].rstrip('.') if str(error) else error!r}"
    stated = node.meta.get("val")
    if not (stated is None and about.writes) and _outline(kind) != _outline(stated):
        return f"gives {type_text(kind)}, but is said to give {type_text(stated)}"
    if "communicates" in about.effects:
        values = named(node)
        group = list(values["group"])
        if len(set(group)) < len(group) or min(group, default=-1) < 0 or rank not in group:
            return f"has the group {group}, which must hold the program's rank, {rank}, and no rank twice"
        for name in {"src", "dst"} & set(values):
            if values[name] not in group:
                return f"has {name}={values[name]}, which is not in its group, {group}"
    return None
