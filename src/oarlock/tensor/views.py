"""Keep views and their bases consistent when one of them is written to.

A view that needed no reshard shares its base's shard, and PyTorch does the rest. One that needed a reshard is a copy
with a `Link`: it is taken again when its base has changed, and a write to it is carried back to the base.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.tensor.dist_tensor import _STATE, DistTensor, whole_of, wrap
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec


class WriteCounter:
    """Shared by a tensor and its views. Torch's own version counter misses `.data` and the fused optimizers."""

    writes = 0


class Link:
    """Ties a view that is really a copy to its base. `take(base)` takes the view again."""

    def __init__(self, base: DistTensor, take: Callable[[Tensor], Tensor], local: Tensor, writable: bool) -> None:
        # A wrapper of its own, since `t_` or a new `.data` would change the base's under us.
        self.base = wrap(local, base._spec)
        del self.base._local
        vars(self.base).update(vars(base), _reshards=None, _leaf_reshards=None, _grad_wrapper=None, _grad_store=None)
        self.take, self.local = take, local
        self.writable: bool = writable and (base._link is None or base._link.writable)
        self.root: DistTensor = self.base if base._link is None else base._link.root
        self.grad_enabled = torch.is_grad_enabled()
        self.stamp = stamp_of(self.root)

    def is_stale(self) -> bool:
        return self.stamp != stamp_of(self.root)

    def current(self) -> Tensor:
        if self.is_stale():
            with torch.set_grad_enabled(self.grad_enabled):
                fresh = self.take(self.base)._local  # type: ignore[attr-defined]
            if self.local.is_leaf and self.local.requires_grad and not fresh.requires_grad:
                self.local.data = fresh  # it was made a parameter, and must stay the same leaf
            else:
                if self.local.retains_grad and fresh.requires_grad:
                    fresh.retain_grad()
                self.local = fresh
            self.stamp = stamp_of(self.root)
        return self.local


def stamp_of(tensor: DistTensor) -> tuple[int, int]:
    """Changes when the tensor is written to through one of its views, or directly through its shard."""
    return tensor._write_counter.writes if tensor._write_counter else 0, _torch.tensors.version(tensor._local)


def note_write(tensor: DistTensor) -> None:
    if tensor._write_counter is None:
        tensor._reshards = None
    else:
        tensor._write_counter.writes += 1


def record_write(tensor: DistTensor, fingerprint: int) -> None:
    tensor._own_writes().last = fingerprint


def adopt(view: DistTensor, base: DistTensor) -> None:
    """Record that the two alias each other."""
    if base._write_counter is None:
        base._write_counter = WriteCounter()
    view._write_counter, view._writes = base._write_counter, base._own_writes()
    view._partial_view = base._partial_view or view._spec.dense_size != base._spec.dense_size
    view._exposed = base._exposed


def link(view: DistTensor, base: DistTensor, take: Callable[[Tensor], Tensor], writable: bool = True) -> None:
    """Tie a copy to the base that it should be a view of. `take(base)` takes the view, of a plain tensor too."""
    view._link = Link(base, take, vars(view).pop("_local"), writable)


def rebind(tensor: DistTensor, other: DistTensor) -> None:
    """Give `tensor` the shard and spec of `other`, keeping its identity and its user's attributes."""
    vars(tensor).pop("_local", None)
    vars(tensor).update({"_write_counter": None, "_link": None, "_partial_view": False}, **vars(other))
    tensor._reshards = tensor._leaf_reshards = tensor._grad_wrapper = None
    _torch.tensors.swap_contents(tensor, _torch.tensors.make_subclass(DistTensor, other._spec.template))


def exchange(tensor: DistTensor, other: DistTensor) -> None:
    """Swap the shards and specs of two tensors of one shape and dtype. Users' attributes stay."""
    first, second = ({name: vars(t).pop(name) for name in _STATE if name in vars(t)} for t in (tensor, other))
    vars(tensor).update(second)
    vars(other).update(first)


def full_copy(tensor: DistTensor) -> Tensor:
    """The whole value in memory of its own, with the strides that it would have in one process."""
    full, spec = tensor._local if tensor._spec.coordinate is None else tensor.full_tensor(), tensor._spec
    if full.stride() == spec.strides or _overlaps(spec):
        return full.clone() if full is tensor._local else full
    return full.new_empty_strided(spec.shape, spec.strides).copy_(full)


def _overlaps(spec: Spec) -> bool:
    reach = 1
    for stride, size in sorted(zip(spec.strides, spec.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def assign(target: DistTensor, full: Tensor) -> None:
    """Write a whole value, which every rank has, into `target` and so into its base."""
    if (linked := target._link) is None:
        layout = target._spec.layout
        target._local.copy_(resharder(whole_of(layout), layout)(full))
        note_write(target)
        return
    whole = full_copy(linked.base)
    view = linked.take(whole).copy_(full)
    # A write through a detached view changes the base's data, and not its graph.
    with torch.set_grad_enabled(torch.is_grad_enabled() and view.requires_grad):
        assign(linked.base, whole)


def require_writable(name: str, tensor: DistTensor) -> None:
    if tensor._link is not None and not tensor._link.writable:
        raise UnsupportedError(
            f"{name}: this view could not share memory with its base, whose shard has other strides, so the write "
            "would be lost. Write to the base, or clone() the view first."
        )
