"""`nn.TransformerEncoder` at inference, where one process drops the padding and fills its positions with zeros.

Torch does so with nested tensors, and for a tensor subclass takes another path, which leaves other values there.
"""

from typing import Any

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.tensor.dist_tensor import DistTensor


def _drops_padding(encoder: Any, src: Tensor, mask: Tensor | None, padding: Tensor | None) -> bool:
    """Whether the call has DistTensors, and would take torch's fast path if it had none and its padding came last."""
    layer = encoder.layers[0]
    if layer.training or padding is None or mask is not None or not getattr(encoder, "use_nested_tensor", False):
        return False
    attention = layer.self_attn
    parts = (attention.out_proj, layer.norm1, layer.norm2, layer.linear1, layer.linear2)
    tensors = [src, attention.in_proj_weight, attention.in_proj_bias, *[t for p in parts for t in (p.weight, p.bias)]]
    if not any(isinstance(t, DistTensor) for t in tensors):
        return False
    if torch.overrides.has_torch_function([t for t in tensors if not isinstance(t, DistTensor)]):
        return False
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    if src.is_nested or src.dim() != 3 or src.device.type == "meta" or padding.shape != src.shape[:2]:
        return False
    is_mask = padding.dtype is torch.bool or padding.is_floating_point()
    return is_mask and not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


def _encode(encoder: Any, src: Tensor, mask: Tensor | None, padding: Any) -> Tensor | None:
    if not _drops_padding(encoder, src, mask, padding):
        return None
    padding = padding != 0
    # Torch keeps as many leading positions as are unpadded, wherever those are.
    dropped = torch.arange(src.shape[1], device=src.device) >= (~padding).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True) and (dropped != padding).any():
        return None
    output = src.masked_fill(dropped[..., None], 0)
    for layer in encoder.layers:
        output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=dropped)
    output = output.masked_fill(dropped[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


_torch.patches.intercept_encoder(_encode)
