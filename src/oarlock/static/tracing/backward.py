"""Make a static function differentiable, as AOTAutograd does: trace a joint graph, and partition it in two."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from oarlock import _torch
from oarlock.static.ir.graph import Memory, TensorType, calls, cut, placeholders
from oarlock.static.tracing.recorder import Recorder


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
def _without_grads(leaves: list[Tensor]) -> Iterator[None]:
    """Without gradients or hooks. Those come into play when autograd takes the program's results."""
    grads = [leaf.grad for leaf in leaves]
    hooks = [(h, dict(h)) for leaf in leaves for h in _torch.autograd.saved_hooks(leaf)]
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


def record_backward(recorder: Recorder, roots: list[Tensor], modes: Callable[[], Any]) -> Backward:
    backward = Backward([recorder.node_of(root) for root in roots], set(calls(recorder.graph)))
    inputs = {node: x for node, x in recorder.inputs.items() if isinstance(x, Tensor) and x.requires_grad and x.is_leaf}
    backward.reached = [{n for n, x in inputs.items() if id(x) in below} for below in map(_leaves_below, roots)]
    cotangents = [torch.empty(root.shape, dtype=root.dtype, device=root.device) for root in roots]
    backward.cotangents = [recorder.add_input(x, f"result{i}.grad") for i, x in enumerate(cotangents)]
    recorder.rng.mark()
    recorder.batches_pushes = False  # the program will run inside a real backward pass, which does that
    try:
        with _without_grads(list(inputs.values())):
            with modes(), _torch.dispatch.no_autocast():
                torch.autograd.backward(roots, cotangents)
            recorder.rng.before_draw()
            backward.gradients = {node: recorder.node_of(x.grad) for node, x in inputs.items() if x.grad is not None}
    except Exception as error:
        backward.error = error.with_traceback(None)
    return backward


def split(graph: fx.Graph, backward: Backward) -> tuple[fx.Graph, list[fx.Node]]:
    """Move the backward steps out of `graph`. Also returns the values that they read from it."""
    steps = [node for node in calls(graph) if node not in backward.forward_steps]
    second, saved = cut(graph, steps, list(backward.gradients.values()), backward.cotangents)
    return second, [] if backward.error else saved


def must_not_change(graph: fx.Graph) -> list[bool]:
    """For each input of a backward graph, whether autograd should check it. A counter that it adds to may change."""
    memory = Memory(graph)
    return [node.meta["val"] is not float and memory.owner[node] not in memory.written for node in placeholders(graph)]


class CompiledFunction(torch.autograd.Function):
    """One autograd node for a whole call. `trace` has the forward and the backward program."""

    @staticmethod
    def forward(ctx: Any, trace: Any, results: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        saved = [results[i] for i in trace.saved]
        ctx.trace, ctx.others = trace, [None if check else x for x, check in zip(saved, trace.checked, strict=True)]
        ctx.save_for_backward(*[x if check else None for x, check in zip(saved, trace.checked, strict=True)])
        ctx.set_materialize_grads(False)
        return tuple(results[i].detach() for i in trace.roots)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        trace, backward = ctx.trace, ctx.trace.backward
        if backward.error:
            raise backward.error
        if torch.is_grad_enabled():
            raise trace.no_second_derivative()
        kinds: list[TensorType] = [node.meta["val"] for node in placeholders(trace.backward_graph)[: len(given)]]
        cotangents = [
            kind.empty().zero_() if x is None else x.contiguous() for kind, x in zip(kinds, given, strict=True)
        ]
        saved = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        gradients = trace.run_backward([*cotangents, *saved])
        # An optimizer treats a gradient of zeros differently from none.
        used = [inputs for inputs, x in zip(backward.reached, given, strict=True) if x is not None]
        unused = set().union(*backward.reached).difference(*used)
        results = [None if node in unused else x for node, x in zip(backward.gradients, gradients, strict=True)]
        return None, None, None, *results
