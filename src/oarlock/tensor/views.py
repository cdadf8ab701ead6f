"""Keep views and their bases consistent when one of them is written to.

A view that needed no reshard shares its base's shard, and PyTorch does the rest. One that needed a reshard is a copy
with a `Link`: it is taken again when its base has changed, and a write to it is carried back to the base.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.tensor.dist_tensor import _STATE, DistTensor, counter_of, whole_of, wrap
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec


class Link:
    """Ties a view that is really a copy to its base. `take(base)` takes the view again."""

    def __init__(self, base: DistTensor, take: Callable[[Tensor], Tensor], local: Tensor, writable: bool) -> None:
        # A wrapper and a view of its own, since `t_` or a new `.data` would change the base's under us.
        self.base = wrap(local, base._spec)
        del self.base._local
        vars(self.base).update(vars(base), _reshards=None, _leaf_reshards=None, _grad_wrapper=None, _grad_store=None)
        if base._link is None:
            with torch.inference_mode(False), torch.set_grad_enabled(not _torch.tensors.is_no_grad_view(base._local)):
                self.base._local = base._local.view_as(base._local)
        self.take, self.local = take, _torch.tensors.untracked_view(local)
        self.writable: bool = writable and (base._link is None or base._link.writable)
        self.root: DistTensor = root_of(self.base)
        self.grad_enabled = torch.is_grad_enabled()
        watch(self.root, self.local, kept=True)
        self.stamp = self._stamp()

    def _stamp(self) -> tuple[int, int, bool]:
        return *stamp_of(self.root), self.root._local.requires_grad

    def is_stale(self) -> bool:
        return self.stamp != self._stamp()

    def current(self) -> Tensor:
        if self.is_stale():
            local, keeps_graph = self.local, self.local.requires_grad and self.stamp[1:] == self._stamp()[1:]
            with torch.set_grad_enabled(self.grad_enabled and not keeps_graph):
                fresh = _torch.tensors.untracked_view(self.take(self.base)._local)  # type: ignore[attr-defined]
            # A write that autograd did not see leaves the view its hooks, and a parameter must stay the same leaf.
            if keeps_graph or (local.is_leaf and local.requires_grad and not fresh.requires_grad):
                local.data = fresh
            else:
                if local.retains_grad and fresh.requires_grad:
                    fresh.retain_grad()
                self.local = fresh
                watch(self.root, fresh, kept=True)
            self.stamp = self._stamp()
        return self.local

    def tie_copy(self, copied: DistTensor, memo: dict) -> None:
        """Make a deep copy of the view a view of the deep copy of its base."""
        link(copied, copy.deepcopy(self._detached_base(), memo), self.take, self.writable)

    def _detached_base(self) -> DistTensor:
        if (inner := self.base._link) is None:
            base = wrap(self.base._local.detach(), self.base._spec)
        else:
            base = wrap(inner.current().detach(), self.base._spec)
            link(base, inner._detached_base(), inner.take, inner.writable)
        adopt(base, self.base)
        return base


def root_of(tensor: DistTensor) -> DistTensor:
    """The tensor that really holds the memory of this one."""
    return tensor if tensor._link is None else tensor._link.root


def stamp_of(tensor: DistTensor) -> tuple[int, int]:
    """Changes when the tensor is written to through one of its views, or directly through its shard."""
    return tensor._write_counter.total() if tensor._write_counter else 0, _torch.tensors.version(tensor._local)


def note_write(tensor: DistTensor) -> None:
    tensor._reshards = None
    if tensor._write_counter is not None:
        tensor._write_counter.count()


def watch(tensor: DistTensor, copied: Tensor, kept: bool = False) -> None:
    """Once `tensor` is written to, backward must not use this copy of it. With `kept`, a stamp guards the copy."""
    counter = counter_of(tensor)
    if kept and not counter.has_kept_copies:
        counter.has_kept_copies = True
        counter.total()
    if torch.is_grad_enabled():
        counter.watch(copied)


@contextlib.contextmanager
def explain_expired_copies() -> Iterator[None]:
    """Around a backward pass: see `watch`."""
    try:
        yield
    except RuntimeError as error:
        if type(error) is not RuntimeError or "modified by an inplace operation" not in str(error):
            raise
        raise UnsupportedError(
            "a tensor that backward needs has been modified by an inplace operation since the forward pass. If it was "
            "resharded, backward has only a copy, so a write through .data counts too. Write to it before it is used, "
            "or after backward, or write to a clone()."
        ) from error


def has_aliases(tensor: DistTensor) -> bool:
    return tensor._write_counter is not None and tensor._write_counter.has_aliases


def record_write(tensor: DistTensor, fingerprint: int) -> None:
    tensor._own_writes().last = fingerprint


def adopt(view: DistTensor, base: DistTensor) -> None:
    """Record that the two alias each other."""
    counter = view._write_counter = base._write_counter or counter_of(base)
    counter.has_aliases = True
    view._writes = base._own_writes()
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
