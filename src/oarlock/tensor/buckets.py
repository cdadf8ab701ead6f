"""Sum parameters' gradients in a few large collectives that overlap with backward, then add them to `.grad`."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oarlock import comm, internals

BUCKET_BYTES = 25 << 20


@dataclass
class _Bucket:
    group: comm.Group
    leaves: list[Tensor] = field(default_factory=list)
    grads: dict[int, Tensor] = field(default_factory=dict)
    """By the leaf's id, since a tensor's own hash is a Python call."""
    nbytes: int = 0


class _Backward:
    """The sums that one backward pass owes. Only its final callback holds it, so a pass that raises drops them."""

    def __init__(self) -> None:
        self.open: dict[tuple, _Bucket] = {}
        self.started: list[tuple[Any, Tensor, list[Tensor]]] = []

    def add(self, leaf: Tensor, grad: Tensor, group: comm.Group, elements: int) -> None:
        dtype = grad.dtype
        key = (group, dtype, grad.is_cpu)
        bucket = self.open.get(key) or self.open.setdefault(key, _Bucket(group))
        if id(leaf) in bucket.grads:
            bucket.grads[id(leaf)] = bucket.grads[id(leaf)] + grad
            return
        bucket.leaves.append(leaf)
        bucket.grads[id(leaf)] = grad
        bucket.nbytes += elements * dtype.itemsize
        if bucket.nbytes >= BUCKET_BYTES:
            self._start(self.open.pop(key), overlap=True)

    def _start(self, bucket: _Bucket, overlap: bool) -> None:
        # Autograd may have handed the same gradient to other nodes, so the sum needs memory of its own.
        grads = list(bucket.grads.values())
        flat = internals.flatten(grads) if len(grads) > 1 else grads[0].flatten().clone()
        self.started.append((bucket.group.all_reduce_(flat, async_op=overlap), flat, bucket.leaves))

    def owes(self, leaf: Tensor) -> bool:
        lists = [bucket.leaves for bucket in self.open.values()] + [leaves for _, _, leaves in self.started]
        return any(other is leaf for leaves in lists for other in leaves)

    @torch.no_grad()
    def finish(self) -> None:
        for bucket in self.open.values():
            self._start(bucket, overlap=False)
        for work, flat, leaves in self.started:
            if work is not None:
                work.wait()
            for leaf, total in zip(leaves, internals.unflatten(flat, leaves), strict=True):
                total = total if total.numel() else total.view(leaf.shape)  # an empty piece loses its shape
                if leaf.grad is not None:
                    leaf.grad.add_(total)
                else:
                    # Fused optimizers assume that a gradient has its parameter's strides.
                    leaf.grad = total.data if leaf.is_contiguous() else torch.empty_like(leaf).copy_(total)
        self.open, self.started = {}, []


_running: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()


def defer(leaf: Tensor, node: Any, grad: Tensor, group: comm.Group, elements: int) -> bool:
    """Take over a leaf's unsummed gradient, unless something needs the sum while backward still runs.

    `elements` is that of the largest shard, so that all ranks close their buckets at the same parameter.
    """
    if (
        torch.is_grad_enabled()
        or not leaf.requires_grad
        or internals.has_hooks(leaf)
        or not internals.accumulates(node)
    ):
        return False
    if (backward := _running.get(internals.backward_id())) is None:
        backward = _running[internals.backward_id()] = _Backward()
        internals.after_backward(backward.finish)
    backward.add(leaf, grad, group, elements)
    return True


def settle(leaf: Tensor) -> None:
    """A hook wants this gradient before backward has ended."""
    for backward in list(_running.values()):
        if backward.owes(leaf):
            backward.finish()
