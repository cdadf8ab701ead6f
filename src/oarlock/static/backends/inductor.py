"""Compile a graph's local work with Inductor, as one function that calls out for each step with an effect.

Inductor would drop or reorder such steps, and draw other random numbers. So each becomes a call of one opaque operator
that writes to a token, an input of the graph.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from oarlock import _torch
from oarlock.comm.pairing.signature import digest
from oarlock.static.backends.python import Runner, direct_call, guarded, interpret
from oarlock.static.ir.graph import (
    ARITHMETIC,
    TensorType,
    calls,
    copy_graph,
    cut,
    outputs,
    placeholders,
    read_number,
    traits,
    written,
)

_library = torch.library.Library("oarlock_static", "DEF")
_steps: dict[str, tuple[Callable[[list[Tensor]], list[Tensor]], list[TensorType]]] = {}

# Inductor's defaults that trade eager's results for speed.
_OPTIONS = {"fallback_random": True, "emulate_precision_casts": True, "shape_padding": False}


@functools.cache
def _step_operator(count: int) -> Any:
    """One for each number of results, since an operator that writes cannot return a list."""

    def packed(results: list[Tensor]) -> Any:
        return tuple(results) if count > 1 else next(iter(results), None)

    def shapes(token: Tensor, name: str, operands: list[Tensor]) -> Any:
        return packed([kind.empty() for kind in _steps[name][1]])

    def run(token: Tensor, name: str, operands: list[Tensor]) -> Any:
        return packed(_steps[name][0](operands))

    _library.define(f"step{count}(Tensor(a!) token, str name, Tensor[] operands) -> ({', '.join(['Tensor'] * count)})")
    _library.impl(f"step{count}", run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"oarlock_static::step{count}", shapes, lib=_library)
    return getattr(torch.ops.oarlock_static, f"step{count}").default


def _opaque(node: fx.Node) -> tuple[str, list[fx.Node]]:
    """Register the step as a function from its operands to its results and then the new values of what it writes."""
    function, args, kwargs = direct_call(node)
    operands, targets = node.all_input_nodes, list(dict.fromkeys(written(node.target, node.args, node.kwargs)))
    result = node.meta["val"]
    results = [] if result is None else [result] if type(result) is TensorType else [x for x in result if x]
    kinds = [*results, *(target.meta["val"] for target in targets)]
    numbers = [x for x in operands if x.meta["val"] is float]

    def run(tensors: list[Tensor]) -> list[Tensor]:
        values: dict[fx.Node, Any] = dict(zip(operands, tensors, strict=True))
        values.update({x: x.meta["val"].empty().copy_(values[x]) for x in targets})
        values.update({x: float(values[x]) for x in numbers})
        positional, keywords = fx.node.map_arg((args, kwargs), values.__getitem__)
        made = function(*positional, **keywords)
        made = [] if result is None else [made] if type(result) is TensorType else [x for x in made if x is not None]
        return [*made, *(values[x] for x in targets)]

    # The name is part of the key of Inductor's cache, so it says all that the compiled code assumes of the step.
    shown = fx.node.map_arg((node.args, node.kwargs), lambda x: (operands.index(x), x.meta["val"]))
    name = f"{traits(node.target).name} {digest(repr((str(node.target), shown, kinds))):x}"
    _steps[name] = run, kinds
    return name, targets


def _scaled(name: str) -> Callable[..., Any]:
    """`add` with `alpha`, which Inductor loses when it fuses a matrix product with it, and which must be a constant."""
    return lambda self, other, alpha=1: getattr(self, name)(other if _is_one(alpha) else other * alpha)


def _is_one(value: Any) -> bool:
    return not isinstance(value, Tensor) and value == 1


# Operators whose scalar arguments may be numbers of the program, in terms that take those as tensors.
_WITH_TENSORS: dict[str, Callable[..., Any]] = {
    **{name: _scaled(name) for name in ("add", "add_", "sub", "sub_")},
    **{name: lambda self, other, name=name: getattr(self, name)(other) for name in ("mul", "mul_", "div", "div_")},
    "rsub": lambda self, other, alpha=1: other - self * alpha,
    "addcmul": lambda self, a, b, value=1: self + value * a * b,
    "addcmul_": lambda self, a, b, value=1: self.add_(value * a * b),
    "addcdiv": lambda self, a, b, value=1: self + value * a / b,
    "addcdiv_": lambda self, a, b, value=1: self.add_(value * a / b),
    "lerp_": lambda self, end, weight: self.add_(weight * (end - self)),
    "fill_": lambda self, value: self.fill_(value),
}


def _replay(graph: fx.Graph) -> Callable[..., list[Tensor]]:
    """The graph as a function of a token and its inputs, with each number as a float64 tensor."""
    steps = {node: _opaque(node) for node in graph.nodes if node.op == "call_function" and _is_opaque(node)}

    def replay(token: Tensor, *inputs: Tensor) -> list[Tensor]:
        values: dict[fx.Node, Any] = dict(zip(placeholders(graph), inputs, strict=True))
        for node in graph.nodes:
            if node in steps:
                name, targets = steps[node]
                step = _step_operator(len(_steps[name][1]))
                made = step(token, name, [values[x] for x in node.all_input_nodes])
                made = [made] if isinstance(made, Tensor) else list(made or ())
                for target in reversed(targets):
                    values[target].copy_(made.pop())
                kind = node.meta["val"]
                values[node] = [x and made.pop(0) for x in kind] if type(kind) is tuple else kind and made[0]
            elif node.op == "call_function":
                values[node] = _local(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
        return [values[node] for node in outputs(graph)]

    return replay


def _takes_numbers(node: fx.Node) -> bool:
    return any(operand.meta["val"] is float for operand in node.all_input_nodes)


def _is_opaque(node: fx.Node) -> bool:
    about = traits(node.target)
    if about.effects or about.declaration:
        return True
    if node.target in ARITHMETIC.values() or not _takes_numbers(node):
        return False
    return about.name not in _WITH_TENSORS or "rounding_mode" in node.kwargs or "out" in node.kwargs


def _local(node: Any, args: Any, kwargs: Any) -> Any:
    name = traits(node.target).name
    if node.target is read_number:
        return args[0].reshape(()).to("cpu", torch.float64, copy=True)
    if "out" not in kwargs and name in _WITH_TENSORS and (_takes_numbers(node) or "alpha" in kwargs):
        result = _WITH_TENSORS[name](*args, **kwargs)
        return result if node.meta["val"] is None else result.to(node.meta["val"].dtype)
    return node.target(*args, **kwargs)


def compile_graph(graph: fx.Graph) -> Runner:
    """A fused optimizer is compiled already, and Inductor would copy all its state, so the work stops short of one."""
    steps = calls(graph)
    first = next((i for i, node in enumerate(steps) if traits(node.target).name.startswith("_fused_")), None)
    if first is None:
        return guarded(graph, _compiled(graph))
    head, copies = copy_graph(graph)
    head.erase_node(head.output_node())
    tail, carried = cut(head, [copies[node] for node in steps[first:]], [copies[node] for node in outputs(graph)], [])
    made = [node for node in carried if node.op != "placeholder"]
    head.output(made)
    places = {node: i for i, node in enumerate([*placeholders(head), *made])}
    run_head, run_tail, picks = _compiled(head), interpret(tail), [places[node] for node in carried]

    def run(values: Sequence[Any]) -> list[Any]:
        known = [*values, *run_head(values)]
        return run_tail([known[i] for i in picks])

    return guarded(graph, run)


def _compiled(graph: fx.Graph) -> Runner:
    """Compiles on its first call, since Inductor needs to see which inputs share memory."""
    token, compiled = torch.zeros(1), []  # type: ignore[var-annotated]
    takes = [i for i, node in enumerate(placeholders(graph)) if node.meta["val"] is float]
    gives = [i for i, node in enumerate(outputs(graph)) if node.meta["val"] is float]

    def run(values: Sequence[Any]) -> list[Any]:
        inputs = list(values)
        for i in takes:
            inputs[i] = torch.scalar_tensor(inputs[i], dtype=torch.float64)
        if not compiled:
            compiled.append(_torch.compiler.inductor(_replay(graph), [token, *inputs], _OPTIONS))
        results = list(compiled[0](token, *inputs))
        for i in gives:
            results[i] = float(results[i])
        return results

    return run
