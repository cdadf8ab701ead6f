"""DTensor's constructors. They give a DistTensor with DTensor's conventions, where `tensor_mesh_for` allows one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed.tensor as torch_dtensor
from torch import Tensor

from oarlock import comm
from oarlock.comm import world
from oarlock.compat.dtensor.device_mesh import given_or_current, tensor_mesh_for
from oarlock.compat.dtensor.partial_values import reduces_gradient
from oarlock.errors import LayoutError, UnsupportedError
from oarlock.layout import REPLICATE, SUM, Layout, Mesh
from oarlock.tensor.dist_tensor import DistTensor, whole_of, wrap
from oarlock.tensor.interop import read_layout
from oarlock.tensor.local import wrap_exposed
from oarlock.tensor.operands import placeholder
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec, spec_for

Placements = Sequence[torch_dtensor.Placement] | None


class _EitherKind(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, DistTensor | torch_dtensor.DTensor)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, DistTensor | torch_dtensor.DTensor)

    def __eq__(cls, kind: object) -> bool:
        return kind is cls or kind is DistTensor or kind is torch_dtensor.DTensor

    __hash__ = type.__hash__


class DTensor(metaclass=_EitherKind):
    """Matches both oarlock's DistTensor and PyTorch's DTensor in `isinstance`. Each rank makes one by `from_local`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError("DTensor(...) takes PyTorch's private description. Use DTensor.from_local.")

    @staticmethod
    def from_local(
        local_tensor: Tensor,
        device_mesh: Any = None,
        placements: Placements = None,
        *,
        run_check: bool = False,
        shape: Any = None,
        stride: tuple[int, ...] | None = None,
        grad_placements: Placements = None,
    ) -> Any:
        """Make a DTensor from each rank's shard. Unlike `ol.from_local`, it does not communicate by default.

        Args:
            local_tensor: This rank's shard.
            device_mesh, placements: As for `distribute_tensor`.
            run_check: Compare the ranks' metadata, and overwrite replicas with the first rank's.
            shape, stride: Of the whole tensor. By default all shards are taken to be as large as this one.
            grad_placements: Only the default is supported.
        """
        device_mesh = given_or_current(device_mesh)
        if (mesh := tensor_mesh_for(device_mesh)) is None:
            options = {"run_check": run_check, "shape": shape, "stride": stride, "grad_placements": grad_placements}
            return torch_dtensor.DTensor.from_local(local_tensor, device_mesh, placements, **options)
        if isinstance(local_tensor, DTensor):
            raise LayoutError("from_local takes this rank's plain part, not a DTensor. Use redistribute.")
        local = _on_device(local_tensor, device_mesh)
        given = None if shape is None else tuple(shape), None if stride is None else tuple(stride)
        spec = _spec_from_local(mesh, local.shape, local.dtype, local.device, _or_replicated(mesh, placements), *given)
        if grad_placements is not None and read_layout(mesh, spec.shape, grad_placements) != spec.layout.reduced():
            raise UnsupportedError(
                f"from_local: a part's gradient is always complete, so it cannot be placed as {grad_placements}. "
                "Leave grad_placements out, and do not add the ranks' gradients up afterwards."
            )
        if spec.coordinate is None:
            return wrap(local.new_empty(spec.shape, device="meta", requires_grad=local.requires_grad), spec)
        if run_check:
            local = _check_and_broadcast(local, spec)
        # A view, so that `requires_grad_` on the result leaves the argument alone.
        return wrap_exposed(reduces_gradient(local.view_as(local)), spec)

    @staticmethod
    def to_local(tensor: Any, *, grad_placements: Placements = None) -> Tensor:
        """This rank's shard of `tensor`. `grad_placements` says how that shard's gradient is placed."""
        return tensor.to_local(grad_placements=grad_placements)

    @staticmethod
    def full_tensor(tensor: Any, *, grad_placements: Placements = None) -> Tensor:
        """All of `tensor`, gathered by every rank. `grad_placements` says how the result's gradient is placed."""
        return tensor.full_tensor(grad_placements=grad_placements)

    @staticmethod
    def redistribute(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Reshard `tensor`, with the arguments of DTensor's method. Every rank of its mesh must call it."""
        return tensor.redistribute(*args, **kwargs)


def _on_device(tensor: Tensor, device_mesh: Any) -> Tensor:
    return tensor if tensor.device.type in (device_mesh.device_type, "meta") else tensor.to(device_mesh.device_type)


def _or_replicated(mesh: Mesh, placements: Placements) -> tuple:
    return (torch_dtensor.Replicate(),) * mesh.ndim if placements is None else tuple(placements)


@functools.lru_cache(maxsize=1024)
def _spec_from_local(
    mesh: Mesh, local: torch.Size, dtype: Any, device: Any, placements: tuple, shape: Any, stride: Any
) -> Spec:
    if shape is None:
        shape = list(local)
        for size, placement in zip(mesh.shape, placements, strict=False):
            if -len(shape) <= getattr(placement, "dim", len(shape)) < len(shape):
                shape[placement.dim] *= size
    spec = spec_for(read_layout(mesh, shape, placements), dtype, device, stride)
    if spec.coordinate is not None and local != spec.local_shape:
        raise LayoutError(
            f"from_local: rank {comm.rank()} has a part of shape {list(local)}, but {placements} of shape "
            f"{list(shape)} needs {list(spec.local_shape)}. Split as torch.chunk does."
        )
    return spec


def _check_and_broadcast(local: Tensor, spec: Spec) -> Tensor:
    """As DTensor does, this overwrites the copies with the first rank's."""
    mesh = spec.layout.mesh
    reports = comm.group_of(mesh.ranks).gather_json(f"{spec.dtype}{list(spec.shape)}, {local.requires_grad=}")
    if len(set(reports)) > 1:
        raise ValueError(f"from_local: the ranks' parts make different tensors: {reports}. Make them agree.")
    local = local.contiguous()
    for axis, placement in enumerate(spec.layout.placements):
        if placement == REPLICATE:
            comm.group_of(mesh.line(axis, spec.coordinate or ())).broadcast_(local, 0)
    return local


def distribute_tensor(
    tensor: Tensor, device_mesh: Any = None, placements: Placements = None, *, src_data_rank: int | None = 0
) -> Any:
    """Shard or replicate one rank's tensor over a mesh. Every rank of the mesh must call it.

    Args:
        tensor: A leaf with the whole value.
        device_mesh: The default is the current mesh.
        placements: One for each mesh dimension. The default is replicated.
        src_data_rank: The source's position along every mesh dimension. With None, each rank shards its own value.
    """
    device_mesh = given_or_current(device_mesh)
    if isinstance(tensor, DistTensor):
        if tensor.device_mesh != device_mesh or tensor.placements != _or_replicated(tensor.process_mesh, placements):
            raise LayoutError(
                f"distribute_tensor: the tensor is placed as {tensor.placements} already. Use redistribute."
            )
        return tensor
    if (mesh := tensor_mesh_for(device_mesh)) is None or isinstance(tensor, DTensor):
        return torch_dtensor.distribute_tensor(tensor, device_mesh, placements, src_data_rank=src_data_rank)
    if not tensor.is_leaf:
        raise UnsupportedError("distribute_tensor takes leaf tensors, since no gradient flows back. Use detach().")
    layout = read_layout(mesh, tensor.shape, _or_replicated(mesh, placements))
    full = _on_device(tensor.detach(), device_mesh)
    spec = spec_for(layout, full.dtype, full.device)
    if spec.coordinate is None:
        return wrap(placeholder(tensor), spec)
    replicated = layout.reduced() == whole_of(layout)
    if src_data_rank is not None and not full.is_meta:
        if not all(0 <= src_data_rank < size for size in mesh.shape):
            raise LayoutError(f"distribute_tensor: {src_data_rank=} is no position in a mesh of shape {mesh.shape}.")
        # DTensor broadcasts a replica in place, and a program may count on finding the source's value there.
        full = full.contiguous() if replicated else full.clone(memory_format=torch.contiguous_format)
        for axis in range(mesh.ndim):
            comm.group_of(mesh.line(axis, spec.coordinate)).broadcast_(full, src_data_rank)
    local = full if replicated else resharder(whole_of(layout), layout.reduced())(full).clone()
    for size, placement in zip(mesh.shape, layout.placements, strict=True):
        if placement == SUM:
            local = local / size
    local = local.contiguous()
    return wrap_exposed(local.requires_grad_(tensor.requires_grad), spec_for(layout, local.dtype, local.device))


world.on_change.append(_spec_from_local.cache_clear)


def _filled(fill: Callable[..., Tensor], size: Any, device_mesh: Any, placements: Placements, **options: Any) -> Any:
    device_mesh = given_or_current(device_mesh)
    shape = tuple(size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size)
    if (mesh := tensor_mesh_for(device_mesh)) is None:
        return getattr(torch_dtensor, fill.__name__)(shape, device_mesh=device_mesh, placements=placements, **options)
    layout: Layout = read_layout(mesh, shape, _or_replicated(mesh, placements or None))
    coordinate, device = mesh.coordinate(comm.rank()), torch.empty(0, device=device_mesh.device_type).device
    tracked, is_random = options.pop("requires_grad"), fill in (torch.rand, torch.randn)
    local_shape, where = (shape, "meta") if coordinate is None else (layout.local_shape(coordinate), device)
    local = (torch.zeros if is_random else fill)(local_shape, device=where, **options)
    result = wrap_exposed(local, spec_for(layout, local.dtype, device))
    if is_random:
        # Drawn on an ordinary mesh, where replicas agree and shards differ whatever each rank's seed.
        plain = Layout(Mesh(mesh.tolist()), shape, layout.placements, layout.order)
        alias = wrap(local, spec_for(plain, local.dtype, device))
        alias.uniform_() if fill is torch.rand else alias.normal_()
    return result.requires_grad_(tracked)


def _factory(fill: Callable[..., Tensor]) -> Callable[..., Any]:
    def make(
        *size: Any,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        device_mesh: Any = None,
        placements: Placements = None,
    ) -> Any:
        return _filled(fill, size, device_mesh, placements, dtype=dtype, layout=layout, requires_grad=requires_grad)

    make.__name__ = make.__qualname__ = fill.__name__
    make.__doc__ = f"""`torch.{fill.__name__}` as a DTensor. Every rank of the mesh calls it, and makes its own shard.

    Args:
        size: The global shape.
        dtype, layout, requires_grad: As for torch's.
        device_mesh, placements: As for `distribute_tensor`.
    """
    return make


empty, zeros, ones = _factory(torch.empty), _factory(torch.zeros), _factory(torch.ones)
rand, randn = _factory(torch.rand), _factory(torch.randn)


def full(
    size: Any,
    fill_value: Any,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: Any = None,
    placements: Placements = None,
) -> Any:
    """`torch.full` as a DTensor. Every rank of the mesh calls it, and makes its own shard.

    Args:
        size: The global shape.
        fill_value, dtype, layout, requires_grad: As for torch's.
        device_mesh, placements: As for `distribute_tensor`.
    """
    options = {"fill_value": fill_value, "dtype": dtype, "layout": layout, "requires_grad": requires_grad}
    return _filled(torch.full, (size,), device_mesh, placements, **options)
