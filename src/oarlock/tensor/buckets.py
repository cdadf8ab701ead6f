"""Sum parameters' gradients in a few large collectives that overlap with backward, then add them to `.grad`."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from oarlock import comm, internals

if TYPE_CHECKING:
    from oarlock.tensor.moves import Move

BUCKET_BYTES = 25 << 20


@dataclass
class _Bucket:
    group: comm.Group
    grads: dict[Tensor, Tensor] = field(default_factory=dict)
    nbytes: int = 0


class _Backward:
    """The sums that one backward pass owes. Only its final callback holds it, so a pass that raises drops them."""

    def __init__(self) -> None:
        self.open: dict[tuple, _Bucket] = {}
        self.owed: set[Tensor] = set()
        self.started: list[tuple[Any, Tensor, list[Tensor]]] = []

    def add(self, leaf: Tensor, grad: Tensor, group: comm.Group, elements: int) -> None:
        self.owed.add(leaf)
        key = (group, grad.dtype, grad.device)
        bucket = self.open.get(key) or self.open.setdefault(key, _Bucket(group))
        if leaf in bucket.grads:
            bucket.grads[leaf] = bucket.grads[leaf] + grad
            return
        bucket.grads[leaf] = grad
        bucket.nbytes += elements * grad.itemsize
        if bucket.nbytes >= BUCKET_BYTES:
            self._start(self.open.pop(key), overlap=True)

    def _start(self, bucket: _Bucket, overlap: bool) -> None:
        # Autograd may have handed the same gradient to other nodes, so the sum needs memory of its own.
        grads = list(bucket.grads.values())
        flat = internals.flatten(grads) if len(grads) > 1 else grads[0].flatten().clone()
        self.started.append((bucket.group.all_reduce_(flat, async_op=overlap), flat, list(bucket.grads)))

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
        self.open, self.owed, self.started = {}, set(), []


_running: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()


def defer(node: Any, grad: Tensor, move: "Move") -> bool:
    """Take over a leaf's unsummed gradient, unless something needs the sum while backward still runs."""
    leaf = node.variable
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
    assert move.sum_group is not None
    # Counted by the largest shard, so that all ranks close their buckets at the same parameter.
    backward.add(leaf, grad, move.sum_group, move.source.largest)
    return True


def settle(leaf: Tensor) -> None:
    """A hook wants this gradient before backward has ended."""
    for backward in list(_running.values()):
        if leaf in backward.owed:
            backward.finish()
