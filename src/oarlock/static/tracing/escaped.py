"""Fill the uninitialised tensors that escape from a trace which will never run, such as into a library's cache."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, fx

from oarlock.static.ir.graph import Memory, calls, traits

Escaped = list[tuple[torch.UntypedStorage, fx.Node]]


def tensor_on(storage: torch.UntypedStorage, node: fx.Node) -> Tensor:
    kind = node.meta["val"]
    return torch.empty(0, dtype=kind.dtype, device=kind.device).set_(storage, 0, kind.shape, kind.strides)


def fill_escaped(graph: fx.Graph, inputs: dict[fx.Node, Any], escaped: Escaped) -> None:
    """Give each its value, if that takes no effect and no write to an input. Fill any other with NaN, or zeros."""
    if not escaped:
        return
    memory = Memory(graph)
    tainted: set[fx.Node] = set()
    for node in calls(graph):
        targets = memory.writes[node]
        if traits(node.target).effects or tainted & memory.touched(node) or any(x in inputs for x in targets):
            tainted.update((node, *targets))
    needed, steps = {node for _, node in escaped} - tainted, []
    for node in reversed(calls(graph)):
        if node not in tainted and (node in needed or needed.intersection(memory.writes[node])):
            needed.update(node.all_input_nodes, memory.touched(node))
            steps.append(node)
    values = dict(inputs)
    # The error that ended the trace matters more than any here.
    with contextlib.suppress(Exception), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for node in reversed(steps):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    complete = all(node in values for node in steps)
    for storage, node in escaped:
        tensor = tensor_on(storage, node)
        if complete and node in values and node not in tainted:
            tensor.copy_(values[node].detach())
        else:
            tensor.fill_(math.nan if tensor.is_floating_point() else 0)
