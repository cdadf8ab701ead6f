"""Make a static function differentiable: record its backward as well, and split the graph in two."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from oarlock.static import private
from oarlock.static.graph import Memory, TensorType, calls, placeholders
from oarlock.static.recorder import Recorder


@dataclass
class Backward:
    roots: list[fx.Node]
    """The results that carry a gradient."""
    forward_steps: set[fx.Node]
    cotangents: list[fx.Node] = field(default_factory=list)
    gradients: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """By input."""
    reached: list[set[fx.Node]] = field(default_factory=list)
    """For each root, the inputs that it depends on."""
    error: Exception | None = None
    """Eager code would raise it only if backward is run."""


@contextlib.contextmanager
def _bare(leaves: list[Tensor]) -> Iterator[None]:
    """Without gradients or hooks. Those come into play when autograd takes the program's results."""
    grads, hooks = [leaf.grad for leaf in leaves], [(h, dict(h)) for leaf in leaves for h in private.saved_hooks(leaf)]
    try:
        for leaf in leaves:
            leaf.grad = None
        for found, _ in hooks:
            found.clear()
        yield
    finally:
        for leaf, grad in zip(leaves, grads, strict=True):
            leaf.grad = grad
        for found, copy in hooks:
            found.update(copy)


def _leaves_below(root: Tensor) -> set[int]:
    seen, pending = {root.grad_fn}, [root.grad_fn]
    while pending:
        for node, _ in pending.pop().next_functions:  # type: ignore[union-attr]
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}  # type: ignore[union-attr]


def record_backward(recorder: Recorder, results: list[Tensor], modes: Callable[[], Any]) -> Backward:
    roots = list({recorder.node_of(result): result for result in results}.values())
    backward = Backward([recorder.node_of(root) for root in roots], set(calls(recorder.graph)))
    inputs = {node: x for node, x in recorder.inputs.items() if isinstance(x, Tensor) and x.requires_grad and x.is_leaf}
    backward.reached = [{n for n, x in inputs.items() if id(x) in below} for below in map(_leaves_below, roots)]
    cotangents = [torch.empty(root.shape, dtype=root.dtype, device=root.device) for root in roots]
    backward.cotangents = [recorder.add_input(x, f"result{i}.grad") for i, x in enumerate(cotangents)]
    recorder.randomness.mark()
    recorder.batches_pushes = False  # the program will run inside a real backward pass, which does that
    try:
        with _bare(list(inputs.values())):
            with modes(), private.no_autocast():
                torch.autograd.backward(roots, cotangents)
            recorder.randomness.before_draw()
            backward.gradients = {node: recorder.node_of(x.grad) for node, x in inputs.items() if x.grad is not None}
    except Exception as error:
        backward.error = error.with_traceback(None)
    return backward


def split(graph: fx.Graph, backward: Backward) -> tuple[fx.Graph, list[fx.Node]]:
    """Move the backward steps out of `graph`, which has no output yet, into a graph of their own.

    Also returns the values that they read, which are that graph's inputs after the cotangents.
    """
    steps = [node for node in calls(graph) if node not in backward.forward_steps]
    wanted, memory = list(backward.gradients.values()), Memory(graph)
    own = {*steps, *backward.cotangents}
    read = [] if backward.error else [*(operand for node in steps for operand in node.all_input_nodes), *wanted]
    saved = [node for node in dict.fromkeys(read) if node not in own]
    second, twins, blocks = fx.Graph(), {}, {}  # type: ignore[var-annotated]
    for number, node in enumerate([*backward.cotangents, *saved]):
        twins[node] = second.placeholder(f"input{number}")
        label = node.meta.get("label", f"saved{number - len(backward.cotangents)}")
        twins[node].meta.update(label=label, val=node.meta["val"], memory=blocks.setdefault(memory.owner[node], number))
    for node in [] if backward.error else steps:
        twins[node] = second.node_copy(node, twins.__getitem__)
    second.output([twins[node] for node in wanted])
    for node in [*reversed(steps), *backward.cotangents]:
        graph.erase_node(node)
    return second, saved


class Differentiated(torch.autograd.Function):
    """One node for a whole call. `plan` is the trace, which has both halves."""

    @staticmethod
    def forward(ctx: Any, plan: Any, results: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        saved = [results[i] for i in plan.saved]
        ctx.plan, ctx.numbers = plan, [None if isinstance(x, Tensor) else x for x in saved]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in saved])
        ctx.set_materialize_grads(False)
        return tuple(results[i].detach() for i in plan.roots)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, backward = ctx.plan, ctx.plan.backward
        if backward.error:
            raise backward.error
        if torch.is_grad_enabled():
            raise plan.no_second_derivative()
        kinds: list[TensorType] = [node.meta["val"] for node in placeholders(plan.backward_graph)[: len(given)]]
        cotangents = [
            kind.empty().zero_() if x is None else x.contiguous() for kind, x in zip(kinds, given, strict=True)
        ]
        saved = [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
        gradients = plan.run_backward([*cotangents, *saved])
        # An optimizer treats a gradient of zeros differently from none.
        unused = (
            set()
            .union(*backward.reached)
            .difference(*(inputs for inputs, x in zip(backward.reached, given, strict=True) if x is not None))
        )
        return (
            None,
            None,
            None,
            *(None if n in unused else x for n, x in zip(backward.gradients, gradients, strict=True)),
        )
