"""Meshes of this job's ranks."""

import math
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from oarlock import comm
from oarlock.errors import MeshError
from oarlock.layout import Mesh
from oarlock.tensor.replica_check import share_unseeded_generator


class ProcessMesh(Mesh):
    """A grid of ranks, such as `ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])`."""

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        super().__init__(mesh, dim_names)
        # One process may describe any mesh, to plan for it. It is refused when a tensor is put on it.
        if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            require_in_job(self)

    def __getitem__(self, dims: str | int | Sequence[str | int]) -> Self:
        """The sub-mesh along these dimensions that holds this rank."""
        return self.submesh(dims if isinstance(dims, tuple | list) else [dims], comm.rank())  # type: ignore[list-item]

    @staticmethod
    def from_device_mesh(device_mesh: Any) -> "ProcessMesh":
        """The grid of one of PyTorch's `DeviceMesh`es. A slice becomes a sub-mesh."""
        from oarlock.tensor.interop import from_device_mesh

        return from_device_mesh(device_mesh)

    def to_device_mesh(self, device_type: str = "cpu") -> Any:
        """This grid as PyTorch's `DeviceMesh`. The first time, every rank of the job must ask.

        If torch has no default process group yet, it gets one on the "oarlock" backend.
        """
        from oarlock.tensor.interop import to_device_mesh

        return to_device_mesh(self, device_type)


def require_in_job(mesh: Mesh) -> None:
    size = comm.world_size()
    if (highest := max(mesh.ranks)) >= size:
        raise MeshError(
            f"{mesh} names rank {highest}, but the job has only {size} rank{'s' * (size > 1)}. "
            f"Use ranks below {size}, or start the script with `oarlock run -n {highest + 1}`."
        )
    if getattr(mesh, "shares_generator", True):
        share_unseeded_generator()


def init_mesh(**sizes: int) -> ProcessMesh:
    """All ranks in a grid, such as `init_mesh(dp=-1, tp=2)`. One size may be -1, for what the others leave."""
    world, asked = comm.world_size(), ", ".join(f"{name}={size!r}" for name, size in sizes.items())
    shape = list(sizes.values())
    if not shape or shape.count(-1) > 1 or not all(type(size) is int and (size > 0 or size == -1) for size in shape):
        raise MeshError(f"init_mesh({asked}): give sizes of 1 or more by name, and -1 at most once, as in dp=-1, tp=2.")
    fixed = abs(math.prod(shape))
    if world % fixed or (-1 not in shape and fixed != world):
        raise MeshError(
            f"init_mesh({asked}) needs {'a multiple of ' * (-1 in shape)}{fixed} ranks, but the job has {world}. "
            f"Change the sizes, or start the script with `oarlock run -n {fixed}`."
        )
    return ProcessMesh(np.arange(world).reshape(shape), list(sizes))
