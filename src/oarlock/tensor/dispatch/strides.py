"""Correct the strides of meta kernels that ignore their operands' memory format, where the real kernels keep it.

Strides decide whether `contiguous()` or `reshape` gives a view or a copy, and so where a later write lands.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, rules
from oarlock._torch.tree import replace_tensors, tensors_in

Order = Sequence[int] | None
"""A result's dimensions from the outermost in memory to the innermost, or None if the meta kernel is right."""


def _channels_last(out: Tensor, *operands: Tensor) -> Order:
    found = any(map(_torch.tensors.suggests_channels_last, operands))
    return [0, *range(2, out.ndim), 1] if found else range(out.ndim)


def _convolution(call: rules.Call, out: Tensor) -> Order:
    x, weight = call.tensors[:2]
    if x.ndim < weight.ndim:
        x, out = x.unsqueeze(0), out.unsqueeze(0)
    if x.ndim == 3:  # it runs as a 2-D convolution of a contiguous input
        order = _channels_last(out, weight.unsqueeze(2))
    elif x.ndim == 5 and (x.dtype is torch.float64 or (len(x) == 1 and x.numel() <= 20480)):
        return None  # oneDNN leaves these to a kernel that knows one format
    else:
        order = _channels_last(out, x, weight)
    return order if call.tensors[0].ndim == weight.ndim else [dim - 1 for dim in order or () if dim]


def _attention(call: rules.Call, out: Tensor) -> Order:
    query, key, value = call.tensors[:3]
    fused = all(t.ndim == 4 and t.stride(-1) == 1 and t.shape[::3] == query.shape[::3] for t in (query, key, value))
    return _order_of(torch.empty_like(query)) if fused else None


def _order_of(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])


def _as_addition(call: rules.Call, out: Tensor) -> Order:
    return _order_of(torch.add(call.operands[0], call.operands[-1]))


def _by_columns(call: rules.Call, out: Tensor) -> Order:
    return [*range(out.ndim - 2), out.ndim - 1, out.ndim - 2] if out.ndim == call.x.ndim else None


_ORDERS: dict[str, Callable[[rules.Call, Tensor], Order]] = {
    name: order
    for names, order in {
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution": _convolution,
        "scaled_dot_product_attention": _attention,
        "copysign floor_divide xlogy": _as_addition,
        "linalg_eig linalg_svd": _by_columns,
        "log_sigmoid nll_loss nll_loss_nd": lambda call, out: range(out.ndim),
        "batch_norm channel_shuffle group_norm max_unpool2d pad pixel_shuffle roll": (
            lambda call, out: _channels_last(out, call.x)
        ),
    }.items()
    for name in names.split()
}


def with_real_strides(call: rules.Call, result: Any) -> Any:
    """The meta result of a call, laid out as its CPU kernel would."""
    if (order_for := _ORDERS.get(call.name)) is None:
        return result

    def corrected(out: Tensor) -> Tensor:
        order = None if any(out is t for t in call.operands) else order_for(call, out)
        return out if order is None else torch.empty_permuted(out.shape, list(order), dtype=out.dtype, device="meta")

    return replace_tensors(result, [corrected(out) for out in tensors_in([result])])
