"""Assignment to `.data` and `.grad`. In one process the tensor then shares the value's memory.

So it does here if their layouts allow it. Otherwise it gets a copy, and the value is made a linked view of that.
"""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.layout import Layout
from oarlock.tensor import views
from oarlock.tensor.creation import reshard_to
from oarlock.tensor.dispatch.dispatcher import dispatch, op_for
from oarlock.tensor.dispatch.reshard_cache import follow_data
from oarlock.tensor.dist_tensor import DistTensor, counter_of, mesh_may_override, wrap
from oarlock.tensor.local import retire_leaf, wrap_exposed
from oarlock.tensor.resharding import replica_grads
from oarlock.tensor.spec import spec_for


def refuse_copy_of_slice(attribute: str, tensor: DistTensor, value: Tensor) -> None:
    """A slice of a flat buffer is assigned so that the two share memory, which a copy would quietly undo."""
    if isinstance(value, DistTensor):
        is_own = value._write_counter is tensor._write_counter  # as in `w.data = w.data[:4]`
        is_slice = value._partial_view and views.has_aliases(value) and not is_own
    else:
        is_slice = _torch.tensors.is_slice(value)
    if is_slice and not _called_by(torch.nn.utils.vector_to_parameters):  # which promises only a copy
        raise UnsupportedError(
            f".{attribute} was assigned a slice of another tensor, and a tensor placed as {tensor.placements} cannot "
            "share that memory, so later writes to one would miss the other. Assign the slice's clone()."
        )


def _called_by(function: Any) -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame is not None


def tie_to_copy(value: Tensor, copy: DistTensor) -> None:
    """Make `value` a linked view of its resharded copy, unless something else relies on its own shard."""
    if not isinstance(value, DistTensor) or views.has_aliases(value) or value._is_gradient or value.requires_grad:
        return
    if value.process_mesh == copy.process_mesh and not isinstance(value, torch.nn.Parameter):
        layout = value._spec.layout
        views.adopt(value, copy)
        views.link(value, copy, lambda t: reshard_to(t.detach(), layout) if isinstance(t, DistTensor) else t.detach())


@mesh_may_override
def _get_data(self: DistTensor) -> DistTensor:
    data = dispatch(op_for(_torch.tensors.DATA.__get__), (self,), {})
    data._made = self._made
    if self._is_gradient:
        counter_of(self).follow(self._local)
    return data


def _placed(tensor: DistTensor, value: Tensor) -> DistTensor:
    """A value for `.data`, in the layout that the tensor is to have, with a shard that is no linked copy."""
    spec = tensor._spec
    if not isinstance(value, DistTensor):
        layout = replace(Layout.parse(spec.layout.mesh, value.shape, spec.layout.placements), order=spec.layout.order)
        if not layout.is_whole:
            refuse_copy_of_slice("data", tensor, value)
        placed = reshard_to(value.detach(), layout)
        if not layout.is_whole or spec.coordinate is None:
            return placed
        shared = wrap_exposed(value.detach(), spec_for(layout, value.dtype, value.device, value.stride()))
        shared._partial_view, shared._made = placed._partial_view, placed._made
        return shared
    # Autograd has planned the gradients of a result, and adds to a `.grad`, in the layout that each has now.
    is_pinned = spec.compute_layout is not None or tensor._is_gradient or not tensor.is_leaf
    layout = spec.layout if is_pinned and value.shape == spec.shape else value._spec.layout
    if layout == value._spec.layout and value._link is None:
        return value
    refuse_copy_of_slice("data", tensor, value)
    placed = reshard_to(value.detach() if value.requires_grad else value, layout)
    tie_to_copy(value, placed)
    return placed


def _set_data(self: DistTensor, value: Any) -> None:
    """A plain value takes this tensor's placements. A distributed one brings its own, where the tensor is free to."""
    if not isinstance(value, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
    spec, store, value = self._spec, self._grad_store, _placed(self, value)
    local, new = self._local, value._spec
    changes_layout = new.layout != spec.layout
    grad = self.grad if self.is_leaf and (changes_layout or spec.stage is None) else None
    if store is not None:
        store.detach(self)
    if self._link is not None:  # its own views go on showing the old memory
        with torch.enable_grad():
            self._link.local = _torch.tensors.untracked_view(local)
    elif self._write_counter is not None and self._write_counter is not value._write_counter:
        self._write_counter.expire_copies()
    if local.is_meta != value._local.is_meta:  # `to_empty`: torch cannot give a meta tensor real data
        local = value._local.detach().requires_grad_(local.requires_grad)
    elif changes_layout and new.shape == spec.shape and local.requires_grad:
        # A graph that is still alive would give the old leaf a gradient in its old layout.
        old, local = local, value._local.data.requires_grad_()
        _torch.autograd.give_hooks(local, retire_leaf(old, local))
    else:
        follow_data(self, value._local)
        local.data = value._local
    if spec.compute_layout is not None and new.shape == spec.shape:
        new = spec_for(new.layout, new.dtype, new.device, new.strides, spec.compute_layout)
    updated = wrap(local, new)
    updated._made = value._made
    views.adopt(updated, value)
    updated._exposed |= self._is_gradient
    views.rebind(self, updated)
    replica_grads.register(self)
    if store is not None and not changes_layout:
        store.attach(self)
    if changes_layout and grad is not None:
        self.grad = grad if grad.shape == self.shape else None


def _refuse_plain_target(target: Tensor, value: Tensor) -> None:
    if isinstance(value, DistTensor) and not isinstance(target, DistTensor):
        raise UnsupportedError(
            "a plain tensor's .data cannot be assigned a DistTensor. Assign its full_tensor(), or use copy_(). "
            "For `t.data += x`, write t.data.add_(x)."
        )


DistTensor.data = property(_get_data, _set_data)  # type: ignore[assignment]
_torch.patches.before_data_assignment(_refuse_plain_target)
