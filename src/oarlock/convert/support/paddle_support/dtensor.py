"""PyTorch's DeviceMesh and DTensor, on Paddle's ProcessMesh, `shard_tensor` and `reshard`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import Partial, Placement, ProcessMesh, Replicate, Shard, reshard, shard_tensor

from . import distributed, methods

# Kept on Paddle, since a project may hold several copies of this package.
_shared = vars(paddle.distributed).setdefault("_torch_meshes", {"uneven": False})


def _key(mesh: ProcessMesh) -> tuple:
    return tuple(mesh.process_ids), tuple(mesh.shape), tuple(mesh.dim_names)


class DeviceMesh:
    """`paddle` is the ProcessMesh."""

    def __init__(
        self, device_type: str, mesh: Any = None, *, mesh_dim_names: Sequence[str] | None = None, _groups: Any = None
    ) -> None:
        if not distributed.is_initialized():
            distributed.init_process_group("gloo" if device_type == "cpu" else None)
        self._ranks = ranks = np.array(mesh.tolist() if isinstance(mesh, Tensor) else mesh)
        self.device_type, self.mesh_dim_names = device_type, tuple(mesh_dim_names) if mesh_dim_names else None
        self.mesh, self.shape, self.ndim = paddle.to_tensor(ranks, "int32"), ranks.shape, ranks.ndim
        self.paddle = ProcessMesh(ranks, list(mesh_dim_names) if mesh_dim_names else None)
        self._groups = _groups or [self._new_group(dim) for dim in range(self.ndim)]
        _shared[_key(self.paddle)] = self

    def _new_group(self, dim: int) -> Any:
        rows = np.moveaxis(self._ranks, dim, -1).reshape(-1, self.shape[dim])
        groups = [distributed.new_group(row.tolist()) for row in rows]
        return next((group for group in groups if not isinstance(group, int)), groups[0])

    def _dim(self, mesh_dim: int | str | None) -> int:
        if mesh_dim is None and self.ndim > 1:
            raise RuntimeError(f"the mesh has {self.ndim} dimensions: name one")
        return (self.mesh_dim_names or ()).index(mesh_dim) if isinstance(mesh_dim, str) else mesh_dim or 0

    def __eq__(self, other: Any) -> bool:
        return hasattr(other, "_groups") and _key(self.paddle) == _key(other.paddle)

    def __hash__(self) -> int:
        return hash(_key(self.paddle))

    def __getitem__(self, names: str | tuple[str, ...]) -> DeviceMesh:
        names = (names,) if isinstance(names, str) else names
        dims, here = [self._dim(name) for name in names], self.get_coordinate() or ()
        ranks = self._ranks[tuple(slice(None) if dim in dims else at for dim, at in enumerate(here))]
        return DeviceMesh(self.device_type, ranks, mesh_dim_names=names, _groups=[self._groups[dim] for dim in dims])

    def size(self, mesh_dim: int | None = None) -> int:
        return self._ranks.size if mesh_dim is None else self.shape[mesh_dim]

    def get_rank(self) -> int:
        return distributed.get_rank()

    def get_coordinate(self) -> tuple[int, ...] | None:
        return next((tuple(at) for at in np.argwhere(self._ranks == self.get_rank()).tolist()), None)

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        return distributed.get_rank(self.get_group(mesh_dim))

    def get_group(self, mesh_dim: int | str | None = None) -> Any:
        return self._groups[self._dim(mesh_dim)]

    def get_all_groups(self) -> list[Any]:
        return list(self._groups)


def init_device_mesh(
    device_type: str, mesh_shape: Sequence[int], *, mesh_dim_names: Sequence[str] | None = None
) -> DeviceMesh:
    return DeviceMesh(device_type, np.arange(np.prod(mesh_shape)).reshape(mesh_shape), mesh_dim_names=mesh_dim_names)


def _placements(shape: Sequence[int], mesh: DeviceMesh | None, placements: Sequence[Any] | None) -> list[Any]:
    if mesh is None:
        raise ValueError("Paddle has no current mesh: pass device_mesh")
    placements = [Replicate()] * mesh.ndim if placements is None else placements
    if len(placements) != mesh.ndim:
        raise ValueError(f"the mesh has {mesh.ndim} dimensions, and needs as many placements")
    placements = [Shard(p.get_dim() % len(shape)) if p.is_shard() else p for p in placements]
    dims = [p.get_dim() for p in placements if p.is_shard()]
    if len(set(dims)) < len(dims):
        raise NotImplementedError("Paddle cannot split one dimension of a tensor along two dimensions of a mesh")
    return placements


def _stated(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Record that the program chose this layout, and refuse one whose pieces would not be PyTorch's."""
    for placement, count in zip(tensor.placements, mesh.shape):
        if placement.is_shard() and (size := tensor.shape[placement.get_dim()]) % count:
            if count > 2 or size < count:
                raise NotImplementedError(f"Paddle does not split {size} among {count} ranks as PyTorch does; pad it")
            _shared["uneven"] = True
    tensor._layout_is_stated = True
    return tensor


def distribute_tensor(
    tensor: Tensor, device_mesh: Any = None, placements: Sequence[Any] | None = None, *, src_data_rank: int | None = 0
) -> Tensor:
    placements, whole = _placements(tensor.shape, device_mesh, placements), tensor.detach().clone()
    for group in () if src_data_rank is None else device_mesh.get_all_groups():
        distributed.broadcast(whole, group=group, group_src=src_data_rank)
    whole.stop_gradient = tensor.stop_gradient
    return _stated(shard_tensor(whole, device_mesh.paddle, placements, stop_gradient=whole.stop_gradient), device_mesh)


def _mesh(tensor: Tensor) -> DeviceMesh:
    if not tensor.is_dist():
        raise AttributeError("the tensor is not distributed")
    return _shared[_key(tensor.process_mesh)]


class _Distributed(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_dist()


class DTensor(metaclass=_Distributed):
    """Paddle's distributed tensors are Tensors, which get these methods."""

    @staticmethod
    def from_local(local_tensor: Tensor, device_mesh: Any = None, placements: Sequence[Any] | None = None) -> Tensor:
        placements = _placements(local_tensor.shape, device_mesh, placements)
        made = paddle.distributed.auto_parallel.api.dtensor_from_local(local_tensor, device_mesh.paddle, placements)
        return _stated(made, device_mesh)

    def redistribute(
        self: Any, device_mesh: Any = None, placements: Sequence[Any] | None = None, *, async_op: bool = False
    ) -> Tensor:
        mesh = device_mesh or _mesh(self)
        placements = _placements(self.shape, mesh, placements)
        # By way of whole copies, since on a CPU Paddle has neither all-to-all nor reduce-scatter.
        between = [old if old == new else Replicate() for old, new in zip(self.placements, placements)]
        return _stated(reshard(reshard(self, self.process_mesh, between), mesh.paddle, placements), mesh)

    def to_local(self: Any) -> Tensor:
        if _shared["uneven"] and not getattr(self, "_layout_is_stated", False):
            raise NotImplementedError("Paddle gathers uneven shards to compute: call redistribute before to_local")
        return paddle.distributed.auto_parallel.api.dtensor_to_local(self, self.process_mesh, self.placements)

    def full_tensor(self: Any) -> Tensor:
        return DTensor.to_local(DTensor.redistribute(self))


def install() -> None:
    if hasattr(Tensor, "full_tensor"):
        return
    for name in ("redistribute", "to_local", "full_tensor"):
        methods.method(name, getattr(DTensor, name))
    methods.attribute("device_mesh", _mesh)
    methods.attribute("placements", lambda x: tuple(x.placements))
    methods.attribute("dim", lambda placement: placement.get_dim(), owner=Shard)
    for kind in (Placement, Partial, Replicate, Shard):
        methods.method("is_replicate", lambda placement: placement.is_replicated(), kind)
