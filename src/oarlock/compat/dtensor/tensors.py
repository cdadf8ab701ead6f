"""DTensor's constructors. They give a DistTensor that keeps DTensor's conventions, where `dialect_of` allows one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed.tensor as theirs
from torch import Tensor

from oarlock import comm
from oarlock.comm import world
from oarlock.compat.dtensor.device_mesh import dialect_of, given_or_current
from oarlock.errors import LayoutError, UnsupportedError
from oarlock.layout import REPLICATE, SUM, Layout, Mesh
from oarlock.tensor.dist_tensor import DistTensor, whole_of, wrap
from oarlock.tensor.interop import read_layout
from oarlock.tensor.operands import placeholder
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec, spec_for

Placements = Sequence[theirs.Placement] | None


class _EitherKind(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, DistTensor | theirs.DTensor)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, DistTensor | theirs.DTensor)

    def __eq__(cls, kind: object) -> bool:
        return kind is cls or kind is DistTensor or kind is theirs.DTensor

    __hash__ = type.__hash__


class DTensor(metaclass=_EitherKind):
    """Stands for both oarlock's DistTensor and PyTorch's DTensor in `isinstance`."""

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
        """Unlike `ol.from_local` it asks no other rank, and takes all parts to be as large as this one."""
        device_mesh = given_or_current(device_mesh)
        if (mesh := dialect_of(device_mesh)) is None:
            options = {"run_check": run_check, "shape": shape, "stride": stride, "grad_placements": grad_placements}
            return theirs.DTensor.from_local(local_tensor, device_mesh, placements, **options)
        if isinstance(local_tensor, DTensor):
            raise LayoutError("from_local takes this rank's plain part, not a DTensor. Use redistribute.")
        local = _on_device(local_tensor, device_mesh)
        given = None if shape is None else tuple(shape), None if stride is None else tuple(stride)
        spec = _joined(mesh, local.shape, local.dtype, local.device, _or_replicated(mesh, placements), *given)
        if grad_placements is not None and read_layout(mesh, spec.shape, grad_placements) != spec.layout.reduced():
            raise UnsupportedError(
                f"from_local: a part's gradient is always complete, so it cannot be placed as {grad_placements}. "
                "Leave grad_placements out, and do not add the ranks' gradients up afterwards."
            )
        if spec.coordinate is None:
            return wrap(local.new_empty(spec.shape, device="meta", requires_grad=local.requires_grad), spec)
        if run_check:
            local = _checked(local, spec)
        # A view, so that `requires_grad_` on the result leaves the argument alone.
        result = wrap(local.view_as(local), spec)
        result._exposed = True
        return result

    @staticmethod
    def to_local(tensor: Any, *, grad_placements: Placements = None) -> Tensor:
        return tensor.to_local(grad_placements=grad_placements)

    @staticmethod
    def full_tensor(tensor: Any, *, grad_placements: Placements = None) -> Tensor:
        return tensor.full_tensor(grad_placements=grad_placements)

    @staticmethod
    def redistribute(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor.redistribute(*args, **kwargs)


def _on_device(tensor: Tensor, device_mesh: Any) -> Tensor:
    return tensor if tensor.device.type in (device_mesh.device_type, "meta") else tensor.to(device_mesh.device_type)


def _or_replicated(mesh: Mesh, placements: Placements) -> tuple:
    return (theirs.Replicate(),) * mesh.ndim if placements is None else tuple(placements)


@functools.lru_cache(maxsize=1024)
def _joined(mesh: Mesh, local: torch.Size, dtype: Any, device: Any, placements: tuple, shape: Any, stride: Any) -> Spec:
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


def _checked(local: Tensor, spec: Spec) -> Tensor:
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
    """Spread the value of the rank at `src_data_rank` along every mesh dimension. With None, each cuts its own."""
    device_mesh = given_or_current(device_mesh)
    if isinstance(tensor, DistTensor):
        if tensor.device_mesh != device_mesh or tensor.placements != _or_replicated(tensor.process_mesh, placements):
            raise LayoutError(
                f"distribute_tensor: the tensor is placed as {tensor.placements} already. Use redistribute."
            )
        return tensor
    if (mesh := dialect_of(device_mesh)) is None or isinstance(tensor, DTensor):
        return theirs.distribute_tensor(tensor, device_mesh, placements, src_data_rank=src_data_rank)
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
    result = wrap(local.requires_grad_(tensor.requires_grad), spec_for(layout, local.dtype, local.device))
    result._exposed = True
    return result


world.on_change.append(_joined.cache_clear)


def _filled(fill: Callable[..., Tensor], size: Any, device_mesh: Any, placements: Placements, **options: Any) -> Any:
    device_mesh = given_or_current(device_mesh)
    shape = tuple(size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size)
    if (mesh := dialect_of(device_mesh)) is None:
        return getattr(theirs, fill.__name__)(shape, device_mesh=device_mesh, placements=placements, **options)
    layout: Layout = read_layout(mesh, shape, _or_replicated(mesh, placements or None))
    coordinate, device = mesh.coordinate(comm.rank()), torch.empty(0, device=device_mesh.device_type).device
    tracked, is_random = options.pop("requires_grad"), fill in (torch.rand, torch.randn)
    local_shape, where = (shape, "meta") if coordinate is None else (layout.local_shape(coordinate), device)
    local = (torch.zeros if is_random else fill)(local_shape, device=where, **options)
    result = wrap(local, spec_for(layout, local.dtype, device))
    if is_random:
        # Drawn on an ordinary mesh, where replicas agree and shards differ whatever each rank's seed.
        plain = Layout(Mesh(mesh.tolist()), shape, layout.placements, layout.order)
        twin = wrap(local, spec_for(plain, local.dtype, device))
        twin.uniform_() if fill is torch.rand else twin.normal_()
    result._exposed = True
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
    make.__doc__ = f"`torch.{fill.__name__}` of a global `size`, of which each rank makes its own part."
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
    options = {"fill_value": fill_value, "dtype": dtype, "layout": layout, "requires_grad": requires_grad}
    return _filled(torch.full, (size,), device_mesh, placements, **options)
