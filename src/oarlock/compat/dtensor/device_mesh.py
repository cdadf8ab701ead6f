"""PyTorch's device meshes, made on the "oarlock" backend, and which kind of tensor a converted call puts on one."""

import os
from typing import Any

import torch.distributed as dist
from torch.distributed import device_mesh as theirs

from oarlock import _torch
from oarlock.comm import world
from oarlock.compat.groups import init_process_group
from oarlock.tensor.interop import grid_of, is_ascending

_ours: dict[theirs.DeviceMesh, Any] = {}
"""The meshes that converted code made, each with its TorchMesh once a tensor is on it."""
world.on_change.append(_ours.clear)


def _start() -> None:
    if not dist.is_initialized():
        init_process_group()


def _adopt(mesh: theirs.DeviceMesh) -> theirs.DeviceMesh:
    if is_ascending(mesh.mesh) and os.environ.get("OARLOCK_KEEP_DTENSOR") != "1":
        _ours.setdefault(mesh, None)
    return mesh


def _without_engines(backend_override: Any) -> Any:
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
) -> theirs.DeviceMesh:
    _start()
    override = _without_engines(backend_override)
    return _adopt(
        theirs.init_device_mesh(device_type, mesh_shape, mesh_dim_names=mesh_dim_names, backend_override=override)
    )


class _AnyDeviceMesh(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, theirs.DeviceMesh)

    def __subclasscheck__(cls, kind: type) -> bool:
        return kind is cls or issubclass(kind, theirs.DeviceMesh)


class DeviceMesh(metaclass=_AnyDeviceMesh):
    """Makes one of PyTorch's own, since `fully_shard` and other libraries take nothing else."""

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
            return theirs.DeviceMesh(device_type, mesh, mesh_dim_names=mesh_dim_names, **private)
        _start()
        override = _without_engines(backend_override)
        return _adopt(theirs.DeviceMesh(device_type, mesh, mesh_dim_names=mesh_dim_names, backend_override=override))

    from_group = staticmethod(theirs.DeviceMesh.from_group)

    def __init_subclass__(cls) -> None:
        raise TypeError("oarlock.compat.DeviceMesh only makes meshes. Derive from torch.distributed.DeviceMesh.")


def given_or_current(mesh: Any) -> theirs.DeviceMesh:
    mesh = mesh or _torch.dtensor.current_device_mesh()
    if not isinstance(mesh, theirs.DeviceMesh):
        raise TypeError(f"expected a DeviceMesh, got {mesh!r}. A ProcessMesh has to_device_mesh().")
    return mesh


def dialect_of(mesh: theirs.DeviceMesh) -> Any:
    """The mesh for DistTensors that stand in for DTensors on `mesh`, or None where the tensors must stay PyTorch's.

    `fully_shard` takes no other kind. It may yet be given what is on a slice of a mesh, and once it has been called,
    anything. Nor can we tell what awaits tensors on a mesh that another library made.
    """
    if mesh not in _ours or _torch.dtensor.has_fully_sharded():
        return None
    if _ours[mesh] is None:
        from oarlock.compat.dtensor import converted_mesh, propagation

        propagation.start()
        _ours[mesh] = grid_of(mesh, converted_mesh.TorchMesh)
        _ours[mesh].device_mesh = mesh
    return _ours[mesh]
