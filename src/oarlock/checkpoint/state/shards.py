"""One view of plain tensors, DistTensors and PyTorch's DTensors: what this rank holds, and where it belongs."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.checkpoint.format import regions
from oarlock.checkpoint.format.regions import Region
from oarlock.checkpoint.state import table_entries
from oarlock.errors import CheckpointError
from oarlock.tensor import DistTensor
from oarlock.tensor.interop import from_dtensor, is_dtensor
from oarlock.tensor.local import is_linked, layout_of, shard_of, spec_of


class LocalShard(NamedTuple):
    local: Tensor
    region: Region


class Part(Tensor):
    """Stands for a tensor that no layout describes. It has the global shape, and its data is in `own`."""

    own: LocalShard | None
    ranks: list[int]
    """Those among which it is sharded."""

    @staticmethod
    def of(own: LocalShard | None, shape: Any, dtype: torch.dtype, ranks: list[int]) -> "Part":
        part = torch.empty((), dtype=dtype, device="cpu").expand(shape).as_subclass(Part)
        part.own, part.ranks = own, sorted(ranks)
        return part


def is_dense(tensor: Tensor) -> bool:
    if isinstance(tensor, DistTensor) or is_dtensor(tensor):
        return True
    if torch.nn.parameter.is_lazy(tensor) or _torch.tensors.is_wrapper(tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def normalized(tensor: Tensor, name: str) -> Tensor:
    """A plain tensor or a DistTensor on the same memory, outside the graph."""
    tensor = table_entries.plain(tensor)
    if is_dtensor(tensor):
        return from_dtensor(tensor.detach())
    if isinstance(tensor, DistTensor | Part):
        return tensor
    if torch.nn.parameter.is_lazy(tensor):
        raise CheckpointError(f"{name} has no shape yet. Run the model once first.")
    if not is_dense(tensor):
        raise CheckpointError(f"{name} is not a dense tensor. Use to_dense() or dequantize(), or its plain parts.")
    return tensor.detach()


def local_shard(tensor: Tensor) -> LocalShard | None:
    """Of a result of `normalized`. None on a rank outside its mesh."""
    if isinstance(tensor, Part):
        return tensor.own
    if not isinstance(tensor, DistTensor):
        return LocalShard(tensor, regions.whole(tensor.shape))
    if (coordinate := spec_of(tensor).coordinate) is None:
        return None
    return LocalShard(shard_of(tensor).detach(), regions.held(layout_of(tensor), coordinate))


def local_size(tensor: Tensor) -> int:
    """About how many of its elements this rank holds. It never communicates."""
    return math.prod(spec_of(tensor).local_shape if isinstance(tensor, DistTensor) else tensor.shape)


def identity(tensor: Tensor) -> tuple:
    """Equal for tied tensors, such as a parameter and its entries in `state_dict()`. Meta tensors have one too."""
    if isinstance(tensor, Part) or not is_dense(tensor):
        return (id(tensor),)
    tensor = from_dtensor(tensor.detach()) if is_dtensor(tensor) else tensor
    local, layout = tensor, None
    if isinstance(tensor, DistTensor):
        if is_linked(tensor):
            return (id(tensor),)
        local, layout = shard_of(tensor), layout_of(tensor)
    place = (local.untyped_storage(), local.storage_offset(), local.shape, local.stride())
    return (*place, local.dtype, local.is_conj(), local.is_neg(), layout)


def is_meta(tensor: Tensor) -> bool:
    """A DistTensor's placeholder on a rank outside its mesh does not count."""
    return tensor.device.type == "meta"


def type_text(dtype: torch.dtype, shape: Any) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def real_device() -> torch.device:
    """Where a tensor goes that has been on the meta device."""
    device = torch.get_default_device()
    return comm.device() if device.type in ("meta", "cpu") else device


def empty_like(tensor: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Uninitialised memory in the same layout."""
    if device is None and is_meta(tensor):
        device = torch.device(tensor.device_mesh.device_type) if is_dtensor(tensor) else real_device()  # type: ignore[attr-defined]
    return torch.empty_like(tensor.detach(), dtype=dtype, device=device or tensor.device)
