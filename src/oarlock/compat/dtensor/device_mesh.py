"""PyTorch's device meshes, made on the "oarlock" backend, and which kind of tensor a converted call puts on one."""

import functools
import os
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh

from oarlock import _torch
from oarlock.comm import world
from oarlock.compat.dtensor import reads
from oarlock.compat.groups import init_process_group
from oarlock.tensor.mesh import grid_of, is_ascending

_converted: dict[device_mesh.DeviceMesh, Any] = {}
"""The meshes that converted code made, each with its TorchMesh once a tensor is on it."""
world.on_change.append(_converted.clear)


def _start() -> None:
    if not dist.is_initialized():
        init_process_group()


def _adopt(mesh: device_mesh.DeviceMesh) -> device_mesh.DeviceMesh:
    if is_ascending(mesh.mesh) and os.environ.get("OARLOCK_KEEP_DTENSOR") != "1":
        _converted.setdefault(mesh, None)
        _intercept_reads()
    return mesh


@functools.cache
def _intercept_reads() -> None:
    """A norm's partial value stays a DTensor, as does all that `fully_shard` makes."""

    def readable(name: str, tensor: Any) -> Any:
        is_partial = any(placement.is_partial() for placement in tensor.placements)
        is_converted = is_partial and _torch.dtensor.root_mesh(tensor.device_mesh) in _converted
        return reads.whole_value(name, tensor) if is_converted else tensor

    for name in reads.NAMES:
        _torch.patches.intercept_dtensor_method(name, functools.partial(readable, name))


def _without_backends(backend_override: Any) -> Any:
    """Only "fake", which asks for a dimension with no group, means anything on this backend."""
    if isinstance(backend_override, dict):
        return {dim: choice for dim, choice in backend_override.items() if choice == "fake"}
    return backend_override and tuple(c if c[0] == "fake" else (None, None) for c in backend_override)


def init_device_mesh(
    device_type: str,
    mesh_shape: tuple[int, ...],
    *,
    mesh_dim_names: tuple[str, ...] | None = None,
    backend_override: Any = None,
) -> device_mesh.DeviceMesh:
    """Make a `DeviceMesh` of all ranks, starting the default group if need be. Every rank must call it.

    Args:
        device_type: Such as "cpu".
        mesh_shape: The size of each dimension.
        mesh_dim_names: A name for each dimension.
        backend_override: Only "fake", for a dimension with no group, has an effect.
    """
    _start()
    override = _without_backends(backend_override)
    return _adopt(
        device_mesh.init_device_mesh(device_type, mesh_shape, mesh_dim_names=mesh_dim_names, backend_override=override)
    )


class _AnyDeviceMesh(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, device_mesh.DeviceMesh)

    def __subclasscheck__(cls, kind: type) -> bool:
        return kind is cls or issubclass(kind, device_mesh.DeviceMesh)


class DeviceMesh(metaclass=_AnyDeviceMesh):
    """Makes one of PyTorch's own, since FSDP and other libraries take nothing else. Every rank must call it.

    Args:
        device_type: Such as "cpu".
        mesh: The ranks, as nested lists or a tensor.
        mesh_dim_names: A name for each dimension.
        backend_override: Only "fake", for a dimension with no group, has an effect.
        private: PyTorch's private arguments, which are passed on.
    """

    def __new__(
        cls,
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: tuple[str, ...] | None = None,
        backend_override: Any = None,
        **private: Any,
    ) -> Any:
        if private:
            return device_mesh.DeviceMesh(device_type, mesh, mesh_dim_names=mesh_dim_names, **private)
        _start()
        override = _without_backends(backend_override)
        return _adopt(
            device_mesh.DeviceMesh(device_type, mesh, mesh_dim_names=mesh_dim_names, backend_override=override)
        )

    from_group = staticmethod(device_mesh.DeviceMesh.from_group)

    def __init_subclass__(cls) -> None:
        raise TypeError("oarlock.compat.DeviceMesh only makes meshes. Derive from torch.distributed.DeviceMesh.")


def given_or_current(mesh: Any) -> device_mesh.DeviceMesh:
    mesh = mesh or _torch.dtensor.current_device_mesh()
    if not isinstance(mesh, device_mesh.DeviceMesh):
        raise TypeError(f"expected a DeviceMesh, got {mesh!r}. A ProcessMesh has to_device_mesh().")
    return mesh


def tensor_mesh_for(mesh: device_mesh.DeviceMesh) -> Any:
    """The mesh for DistTensors that replace DTensors on `mesh`, or None where the tensors must stay PyTorch's.

    `fully_shard` takes no other kind. It may yet be given what is on a slice of a mesh, and once it has been called,
    anything. Nor can we tell how tensors on another library's mesh will be used.
    """
    if mesh not in _converted or _torch.dtensor.has_fully_sharded():
        return None
    if _converted[mesh] is None:
        from oarlock.compat.dtensor import converted_mesh, propagation

        propagation.start()
        _converted[mesh] = grid_of(mesh, converted_mesh.TorchMesh)
        _converted[mesh].device_mesh = mesh
    return _converted[mesh]
