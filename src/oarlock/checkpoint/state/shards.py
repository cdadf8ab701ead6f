"""One view of plain tensors, DistTensors and PyTorch's DTensors: what this rank holds, and where it belongs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.checkpoint.format import regions
from oarlock.checkpoint.format.regions import Region
from oarlock.errors import CheckpointError
from oarlock.tensor import DistTensor
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.interop import from_dtensor, is_dtensor
from oarlock.tensor.resharding.resharder import resharder


class Part(NamedTuple):
    local: Tensor
    region: Region


def is_dense(tensor: Tensor) -> bool:
    if isinstance(tensor, DistTensor) or is_dtensor(tensor):
        return True
    if torch.nn.parameter.is_lazy(tensor) or _torch.tensors.is_wrapper(tensor):
        return False
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def ours(tensor: Tensor, name: str) -> Tensor:
    """A plain tensor or a DistTensor on the same memory, outside the graph."""
    if is_dtensor(tensor):
        return from_dtensor(tensor.detach())
    if isinstance(tensor, DistTensor):
        return tensor
    if torch.nn.parameter.is_lazy(tensor):
        raise CheckpointError(f"{name} has no shape yet. Run the model once first.")
    if not is_dense(tensor):
        raise CheckpointError(f"{name} is not a dense tensor. Use to_dense() or dequantize(), or its plain parts.")
    return tensor.detach()


def reduced(tensor: Tensor) -> Tensor:
    """With any pending sum made, which every rank of its mesh must ask for."""
    if not isinstance(tensor, DistTensor) or not (layout := tensor._spec.layout).has_partial:
        return tensor
    return wrap(resharder(layout, layout.reduced())(tensor._local.detach()), tensor._spec.placed(layout.reduced()))


def part_of(tensor: Tensor) -> Part | None:
    """Of a result of `ours`. None on a rank outside its mesh."""
    if not isinstance(tensor, DistTensor):
        return Part(tensor, regions.whole(tensor.shape))
    if (coordinate := tensor._spec.coordinate) is None:
        return None
    return Part(tensor._local.detach(), regions.held(tensor._spec.layout, coordinate))


def identity(tensor: Tensor) -> tuple:
    """Equal for tied tensors, such as a parameter and its entries in `state_dict()`. Meta tensors have one too."""
    if not is_dense(tensor):
        return (id(tensor),)
    tensor = from_dtensor(tensor.detach()) if is_dtensor(tensor) else tensor
    local, layout = tensor, None
    if isinstance(tensor, DistTensor):
        if tensor._link is not None:
            return (id(tensor),)
        local, layout = tensor._local, tensor._spec.layout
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
    return torch.device("cpu") if device.type == "meta" else device


def blank_like(tensor: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Unfilled memory in the same layout."""
    if device is None and is_meta(tensor):
        device = torch.device(tensor.device_mesh.device_type) if is_dtensor(tensor) else real_device()  # type: ignore[attr-defined]
    return torch.empty_like(tensor.detach(), dtype=dtype, device=device or tensor.device)


def become(tensor: Tensor, value: Tensor) -> None:
    """Give a meta tensor real memory. It stays the same object, for the sake of ties and of optimizers made earlier."""
    if isinstance(tensor, DistTensor):
        tensor.data = value
        return
    value = value.detach().requires_grad_(tensor.requires_grad)
    hooks, accumulate_hooks = _torch.autograd.hooks_of(tensor)
    _torch.tensors.swap_contents(tensor, value)
    if is_dtensor(tensor):
        _torch.dtensor.take_dtensor_fields(tensor, value)
    for hook in hooks:
        tensor.register_hook(hook)
    for hook in accumulate_hooks:
        tensor.register_post_accumulate_grad_hook(hook)
