"""The mesh on which a DistTensor behaves as a DTensor: its placements, `to_local`, `redistribute` and printing."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from oarlock import _torch
from oarlock.comm import world
from oarlock.compat.dtensor import partial_values
from oarlock.errors import LayoutError, UnsupportedError
from oarlock.tensor import views
from oarlock.tensor.autograd.gradients import take_gradient
from oarlock.tensor.dist_tensor import DistTensor, whole_of, wrap
from oarlock.tensor.interop import read_layout, torch_placements
from oarlock.tensor.local import layout_of, shard_of, spec_of
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec, spec_for

_placements = functools.lru_cache(maxsize=1024)(torch_placements)
_DEFAULTS = vars(DistTensor)


class TorchMesh(ProcessMesh):
    """Its `tensor_` methods override those of the DistTensors on it: see `mesh_may_override`.

    A converted program's plain tensors and seeds may differ by rank, and it may look at any result's placements.
    """

    device_mesh: Any
    shares_generator = compares_ranks = False

    def __eq__(self, other: object) -> bool:
        # Plans are cached by layout, and must not pass between this mesh and an ordinary one of the same ranks.
        return self is other

    __hash__ = object.__hash__

    def to_device_mesh(self, device_type: str = "cpu") -> Any:
        return self.device_mesh

    def tensor_to_local(self, tensor: DistTensor, grad_placements: Any = None) -> Tensor:
        if spec_of(tensor).coordinate is None:
            return _DEFAULTS["to_local"].__wrapped__(tensor)
        return self.local_of(tensor, grad_placements)

    def tensor_full_tensor(self, tensor: DistTensor, grad_placements: Any = None) -> Tensor:
        if (spec := spec_of(tensor)).coordinate is None:
            return tensor.to_local()
        full = _DEFAULTS["full_tensor"].__wrapped__(tensor)
        whole = wrap(full, spec_for(whole_of(spec.layout), spec.dtype, spec.device))
        return self.local_of(whole, grad_placements, whole=True)

    def tensor_redistribute(
        self,
        tensor: DistTensor,
        device_mesh: Any = None,
        placements: Any = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> DistTensor:
        if placements is None:
            raise LayoutError("redistribute: give placements, one for each mesh dimension.")
        if device_mesh not in (None, self.device_mesh):
            raise UnsupportedError(f"redistribute stays on the tensor's mesh, {self.device_mesh}. Use ol.reshard.")
        return self.redistribute(tensor if forward_dtype is None else tensor.to(forward_dtype), placements)  # type: ignore[arg-type]

    def tensor_format(self, tensor: DistTensor, format_spec: str) -> str:
        if tensor.ndim == 0 and format_spec:
            return format(tensor.item(), format_spec)
        return object.__format__(tensor, format_spec)

    def tensor_reduce_ex(self, tensor: Any, protocol: Any) -> tuple:
        """As a DTensor, so that a converted program's files are still the original's."""
        return tensor.detach().to_dtensor().requires_grad_(tensor.requires_grad).__reduce_ex__(protocol)

    def tensor_placements(self, tensor: DistTensor) -> tuple:
        own = _placements(layout_of(tensor))
        if axes := partial_values.axes_of(tensor):  # a program that looks will then reduce it as it did before
            return tuple(Partial() if axis in axes else placement for axis, placement in enumerate(own))
        return own

    def tensor_repr(self, tensor: DistTensor, *, tensor_contents: Any = None) -> str:
        local = shard_of(tensor).detach() if spec_of(tensor).coordinate else tensor.to_local().detach()
        placements = _placements(layout_of(tensor))
        return f"DTensor(local_tensor={local}, device_mesh={self.device_mesh}, placements={placements})"

    def tensor_get_grad(self, tensor: DistTensor) -> Any:
        return partial_values.gradient_marker(tensor)(_DEFAULTS["grad"].fget.__wrapped__(tensor))

    def tensor_set_grad(self, tensor: DistTensor, grad: Any) -> None:
        _DEFAULTS["grad"].fset.__wrapped__(tensor, grad)
        if type(grad) is DistTensor:
            partial_values.keep_mark(_DEFAULTS["grad"].fget.__wrapped__(tensor), partial_values.axes_of(grad))

    def tensor_get_data(self, tensor: DistTensor) -> DistTensor:
        return partial_values.mark(_DEFAULTS["data"].fget.__wrapped__(tensor), partial_values.axes_of(tensor))

    def tensor_register_hook(self, tensor: DistTensor, hook: Any) -> Any:
        marked = partial_values.gradient_marker(tensor)
        return _DEFAULTS["register_hook"].__wrapped__(tensor, lambda grad: hook(marked(grad)))

    def local_of(self, tensor: DistTensor, grad_placements: Sequence[Any] | None, whole: bool = False) -> Tensor:
        spec, local = spec_of(tensor), shard_of(tensor)
        partial_values.require_unmarked(tensor)
        if not (local.requires_grad and torch.is_grad_enabled()):
            return local.detach() if local.requires_grad else local
        grad = None if grad_placements is None else spec.placed(read_layout(self, spec.shape, grad_placements))
        if grad_placements is not None and not whole:
            axes = frozenset(axis for axis, placement in enumerate(grad_placements) if placement.is_partial())
            partial_values.note_gradient(tensor, axes)
        return _torch.autograd.native_apply(_ToTorchTensor)(local, spec, grad, whole)

    def redistribute(self, tensor: DistTensor, placements: Sequence[Any]) -> DistTensor:
        spec, reshard = _resharder_to(spec_of(tensor), tuple(placements))
        local = reshard(shard_of(tensor))
        if not reshard.steps:  # a view, as DTensor's is
            result = wrap(partial_values.reduces_gradient(local.view_as(local)), spec_of(tensor))
            views.adopt(result, tensor)
            return result
        local = local.clone() if _torch.tensors.shares_storage(local, shard_of(tensor)) else local
        return wrap(partial_values.reduces_gradient(local), spec)


@functools.lru_cache(maxsize=1024)
def _resharder_to(spec: Spec, placements: tuple) -> tuple[Spec, Any]:
    target = read_layout(spec.layout.mesh, spec.shape, placements)
    return spec_for(target, spec.dtype, spec.device), resharder(spec.layout, target)


world.on_change += [_placements.cache_clear, _resharder_to.cache_clear]


class _ToTorchTensor(torch.autograd.Function):
    """Named as DTensor's is, since a printed tensor shows the name."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: Spec, grad_spec: Spec | None, is_copy: bool) -> Tensor:
        ctx.specs = spec, grad_spec
        ctx.set_materialize_grads(False)
        # Autograd forbids writes to a view that a Function returns, which is right only if the tensor would miss them.
        return local.detach() if is_copy else local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        spec, grad_spec = ctx.specs
        if grad is None or grad_spec is None:
            return grad, None, None, None
        if grad.shape != grad_spec.local_shape:
            raise LayoutError(
                f"to_local: a part of {list(spec.layout.placements)} cannot have a gradient placed as "
                f"{list(grad_spec.layout.placements)}. Change grad_placements."
            )
        return take_gradient(wrap(grad, grad_spec), spec), None, None, None
