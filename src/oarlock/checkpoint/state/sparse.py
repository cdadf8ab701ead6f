"""Torch's sparse tensors, such as the momentum of a sparse embedding, saved as their indices and values."""

from typing import Any

import torch
from torch import Tensor

_LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}


def is_sparse(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout in _LAYOUTS.values()


def taken_apart(tensor: Tensor) -> tuple[str, list[int], list[Tensor]]:
    layout = next(name for name, layout in _LAYOUTS.items() if layout == tensor.layout)
    entries = tensor.detach().to_sparse_coo().coalesce()
    return layout, list(tensor.shape), [entries.indices(), entries.values()]


def put_together(layout: str, shape: list[int], parts: Any) -> Tensor:
    # Unchecked, an index from a file could point outside the tensor's memory.
    entries = torch.sparse_coo_tensor(parts[0], parts[1], shape, check_invariants=True).coalesce()
    return entries.to_sparse(layout=_LAYOUTS[layout])


@torch.no_grad()
def fill(tensor: Tensor, value: Tensor) -> Tensor:
    value = value.to(tensor.device, tensor.dtype).to_sparse(layout=tensor.layout)
    return (tensor if tensor.is_sparse else tensor.resize_as_sparse_(value)).copy_(value)
