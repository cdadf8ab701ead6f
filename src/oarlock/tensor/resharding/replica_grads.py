"""Give the replicas of a GPU's parameter one gradient, bit for bit.

Atomic adds make replicas that compute the same gradient differ in its last bits, and each step would take them further
apart. So the first replica's is broadcast, along those mesh dimensions over which it was not summed anyway.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock import _torch, comm
from oarlock.layout import REPLICATE, Layout
from oarlock.tensor.resharding import grad_buckets

_known = WeakIdKeyDictionary()
"""For each leaf that has replicas on GPUs: its place in an order that all ranks share, and its layout."""
_numbers = itertools.count()
_agreed = WeakIdKeyDictionary()
"""The leaves whose gradients a backward pass has unified since their last step."""


def register(tensor: Any) -> None:
    """Call it whenever a leaf gets another shard or layout."""
    if tensor._spec.replicas_may_differ:
        place, _ = _known.get(tensor._local, ((tensor._made, next(_numbers)), None))
        _known[tensor._local] = place, tensor._spec.layout
    elif _known:
        _known.pop(tensor._local, None)


def after_backward(roots: Iterable[Any]) -> None:
    if not _known or _torch.dispatch.is_recorded():
        return
    nodes = [root.grad_fn for root in roots if isinstance(root, Tensor) and root.grad_fn is not None]
    summed: dict[Any, frozenset[int]] = {}
    seen = set(nodes)
    for node in nodes:
        for below, _ in node.next_functions:
            if below is None:
                continue
            if hasattr(below, "variable"):
                axes = node.resharder.summed_axes if hasattr(node, "resharder") else frozenset()
                summed[below] = summed.get(below, axes) & axes
            elif below not in seen:
                seen.add(below)
                nodes.append(below)
    # The graph's own order would not do: torch may build another for a shard of another shape.
    found = [(leaf, _known[leaf][1], axes) for node, axes in summed.items() if (leaf := node.variable) in _known]
    _unify(sorted(found, key=lambda each: _known[each[0]][0]))
    _agreed.update((leaf, True) for leaf, _, _ in found)


def _after_accumulation(leaves: list[Tensor], summed: frozenset[int]) -> None:
    if _known and not _torch.dispatch.is_recorded():
        found = [(leaf, _known[leaf][1], summed) for leaf in leaves if leaf in _known]
        _unify(sorted(found, key=lambda each: _known[each[0]][0]))


grad_buckets.after_accumulation.append(_after_accumulation)


def note_plain_backward(grad: Tensor) -> None:
    """A hook on a plain result, from which backward may start and pass `after_backward` by."""
    _agreed.clear()


def before_step(parameters: Iterable[Any]) -> None:
    """For gradients that came another way: from a plain loss, in a static program, or by assignment."""
    late = [p for p in parameters if p._spec.replicas_may_differ and not _agreed.pop(p._local, False)]
    for parameter in late:
        register(parameter)
    _unify([(parameter._local, parameter._spec.layout, frozenset()) for parameter in late])


@torch.no_grad()
def _unify(leaves: list[tuple[Tensor, Layout, frozenset[int]]]) -> None:
    buckets: dict[tuple, list[Tensor]] = {}
    for leaf, layout, summed in leaves:
        grad = leaf.grad
        if (store := grad_buckets.store_of(leaf)) is not None:
            grad, layout = getattr(store.grad, "_local", None), store.layout
        sizes = layout.mesh.shape
        axes = [i for i, at in enumerate(layout.placements) if at == REPLICATE and sizes[i] > 1 and i not in summed]
        if axes and grad is not None and not grad.is_sparse:
            key = (layout.mesh.submesh(axes, comm.rank()).ranks, grad.dtype)
            buckets.setdefault(key, []).append(grad.detach())
    for (ranks, _), grads in buckets.items():
        group, small = comm.group_of(ranks), []
        for grad in grads:
            if grad.nbytes > grad_buckets.SCATTER_BYTES:
                group.broadcast_(grad, 0)
            elif grad.numel():
                small.append(grad)
        if small:
            group.broadcast_(flat := torch.cat([grad.reshape(-1) for grad in small]), 0)
            _torch.devices.copy_each([grad.data for grad in small], _torch.tensors.unflatten(flat, small))
