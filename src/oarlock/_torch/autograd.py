"""Autograd: the engine, graph nodes, Functions, gradient hooks and saved tensors."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.autograd.function
from torch import Tensor

from oarlock._torch import versions

_C: Any = torch._C

backward_id: Callable[[], int] = _C._current_graph_task_id
"""Which backward pass this thread is running, or -1."""
allows_saving_hooks: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled
next_priority: Callable[[], int] = _C._autograd._get_sequence_nr
"""The `priority` of the next node that this thread makes."""
running_node: Callable[[], Any] = _C._current_autograd_node
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
hook_tables = operator.attrgetter(*_HOOK_TABLES)


def gradient_hooks(leaf: Tensor) -> list[Any]:
    if not (leaf._backward_hooks or leaf._post_accumulate_grad_hooks):
        return []
    return [*(leaf._backward_hooks or {}).values(), *(leaf._post_accumulate_grad_hooks or {}).values()]


def take_hooks(leaf: Any) -> list[Any]:
    """Remove its tables of gradient hooks and of those that run after accumulation, and return them."""
    tables = list(hook_tables(leaf))
    for name, table in zip(_HOOK_TABLES, tables, strict=True):
        if table is not None:
            setattr(leaf, name, type(table)())
    return tables


def give_hooks(leaf: Any, tables: list[Any]) -> None:
    """The tables themselves move, so that the hooks' handles still remove them."""
    for name, table in zip(_HOOK_TABLES, tables, strict=True):
        if table is not None:
            setattr(leaf, name, table)


def saving_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The functions that pack and unpack saved tensors, if any are active."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def is_checkpointing() -> bool:
    """Whether `torch.utils.checkpoint` gets what is saved, in either of its passes."""
    return (hooks := saving_hooks()) is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_recomputing() -> bool:
    """In a backward pass: whether `torch.utils.checkpoint`, of either kind, is running its region again."""
    is_reentrant = type(running_node()).__name__ == "CheckpointFunctionBackward"
    return torch.is_grad_enabled() and (is_reentrant or is_checkpointing())


def accumulates(node: Any) -> bool:
    """Whether the running backward pass adds to `.grad` at this leaf's node: `autograd.grad` does not."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:
        return False


def is_asked_for(node: Any) -> bool:
    """Whether the running pass is an `autograd.grad` that returns the gradient at this leaf's node."""
    try:
        _C._will_engine_execute_node(node)
    except RuntimeError:
        return True
    return False


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def native_apply(function: type) -> Callable[..., Any]:
    """An autograd Function's `apply`, without the Python layers above it."""
    return _C._FunctionBase.__dict__["apply"].__get__(None, function)


def has_setup_context(function: Any) -> bool:
    return torch.autograd.function._is_setup_context_defined(function.setup_context)


def node_class(function: Any) -> Any:
    """The class of the graph nodes that an autograd Function makes."""
    return function._backward_cls


def tracks_tangents() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def run_early(node: Any, rank: int) -> None:
    """Have backward run this node as soon as it is ready, as it does a leaf's. A higher `rank` goes first."""
    node._set_sequence_nr(2**63 + rank)


def priority(node: Any) -> int:
    """Of the nodes that are ready, backward runs the one with the highest."""
    return node._sequence_nr()


def set_priority(node: Any, value: int) -> None:
    node._set_sequence_nr(value)


def leaf_of(node: Any) -> Tensor | None:
    """The leaf whose gradient this node accumulates, if it is such a node."""
    return node.variable if node.name() == "torch::autograd::AccumulateGrad" else None


@contextlib.contextmanager
def without_gradient_hooks(leaves: list[Any]) -> Iterator[None]:
    tables = [(leaf, hooks) for leaf in leaves if (hooks := leaf._backward_hooks)]
    for leaf, hooks in tables:
        leaf._backward_hooks = type(hooks)()
    try:
        yield
    finally:
        for leaf, hooks in tables:
            leaf._backward_hooks = hooks


def saved_by(node: Any) -> list[Tensor]:
    """What a node of the graph keeps for backward. Nothing is unpacked, so nothing is computed again."""
    fields = [getattr(node, name) for name in dir(type(node)) if name.startswith("_raw_saved_")]
    saved = [item for field in fields for item in (field if isinstance(field, list | tuple) else [field])]
    # A checkpointed call keeps nothing of its own, but its hook's frame holds the inputs of the whole region.
    hooks = {item.unpack_hook for item in saved if item is not None}
    cells = [cell.cell_contents for hook in hooks for cell in getattr(hook, "__closure__", None) or ()]
    saved += [item for frame in cells for item in versions.checkpoint_inputs(frame)]
    return [item.data for item in saved if isinstance(item, _C._autograd.SavedTensor) and isinstance(item.data, Tensor)]


def saved_hooks(leaf: Tensor) -> list[dict]:
    return [hooks for hooks in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if hooks]
