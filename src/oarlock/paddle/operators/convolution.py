"""Convolution and pooling."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.paddle.interpreter.values import Ints
from oarlock.paddle.operators.shapes import in_pairs, last_first
from oarlock.paddle.table import op

Padding = Literal["EXPLICIT", "SAME", "VALID"]
Layout = Literal["NCHW", "NHWC", "NCDHW", "NDHWC", "AnyLayout"]


def channels_first(x: Tensor, layout: str) -> Tensor:
    return x.movedim(-1, 1) if layout.endswith("C") else x


def restored(x: Tensor, layout: str) -> Tensor:
    return x.movedim(1, -1) if layout.endswith("C") else x


def _widths(sizes: Ints, kernel: Ints, strides: Ints, paddings: Ints, algorithm: str) -> list[tuple[int, int]]:
    """Padding before and after each spatial dimension."""
    if algorithm == "SAME":
        totals = [
            max((size + stride - 1) // stride * stride - stride + width - size, 0)
            for size, width, stride in zip(sizes, kernel, strides, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    if algorithm == "VALID":
        return [(0, 0)] * len(sizes)
    return [(width, width) for width in paddings] if len(paddings) == len(sizes) else in_pairs(paddings)


@op("conv2d depthwise_conv2d conv3d(Input, Filter, bias=Bias) -> Output")
def convolve(
    x: Tensor,
    weight: Tensor,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    groups: int = 1,
    padding_algorithm: Padding = "EXPLICIT",
    data_format: Layout = "NCHW",
    bias: Tensor | None = None,
) -> Tensor:
    x = channels_first(x, data_format)
    widths = _widths(x.shape[2:], weight.shape[2:], strides, paddings, padding_algorithm)
    if padding_algorithm == "SAME":
        dilations = [1] * len(dilations)  # as Paddle does
    if any(before != after for before, after in widths):
        x, widths = F.pad(x, last_first(widths)), [(0, 0)] * len(widths)
    function = F.conv2d if x.dim() == 4 else F.conv3d
    return restored(
        function(x, weight, bias, strides, [before for before, _ in widths], dilations, groups), data_format
    )


@op("conv2d_transpose depthwise_conv2d_transpose conv3d_transpose(Input, Filter, output_size) -> Output")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    output_size: Ints = (),
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    output_padding: Ints = (),
    groups: int = 1,
    padding_algorithm: Padding = "EXPLICIT",
    data_format: Layout = "NCHW",
) -> Tensor:
    x = channels_first(x, data_format)
    widths = _widths(x.shape[2:], weight.shape[2:], strides, paddings, padding_algorithm)
    if padding_algorithm == "SAME":
        dilations = [1] * len(dilations)
    function = F.conv_transpose2d if x.dim() == 4 else F.conv_transpose3d
    whole = function(x, weight, None, strides, 0, 0, groups, dilations)
    crop = []
    for axis, (before, after) in enumerate(widths):
        extra = output_padding[axis] if output_padding else 0
        crop.append((-before, output_size[axis] + before - whole.shape[2 + axis] if output_size else extra - after))
    return restored(F.pad(whole, last_first(crop)), data_format)


def _max_pool2d(x: Tensor, kernel: Ints, strides: Ints, padding: Ints = (0, 0)) -> Tensor:
    if type(x) is Tensor and x.is_cpu and x.shape[1] >= 8 and x.is_contiguous():
        # Only the channels-last kernel is vectorised, and it wins even after the two copies.
        return F.max_pool2d(x.contiguous(memory_format=torch.channels_last), kernel, strides, padding).contiguous()
    return F.max_pool2d(x, kernel, strides, padding)


def _windows(
    x: Tensor, kernel: Ints, strides: Ints, widths: list[tuple[int, int]], ceil_mode: bool, kind: str, exclusive: bool
) -> Tensor:
    flat = x.dim() == 4
    largest, average = (_max_pool2d, F.avg_pool2d) if flat else (F.max_pool3d, F.avg_pool3d)
    if not ceil_mode and all(
        before == after <= width // 2 for (before, after), width in zip(widths, kernel, strict=True)
    ):
        padding = [before for before, _ in widths]
        return (
            largest(x, kernel, strides, padding)
            if kind == "max"
            else average(x, kernel, strides, padding, False, not exclusive)
        )
    # Paddle keeps a last window that torch would drop, and allows uneven or wide padding.
    if ceil_mode:
        widths = [(before, after + stride - 1) for (before, after), stride in zip(widths, strides, strict=True)]
    if kind == "max":
        return largest(F.pad(x, last_first(widths), value=torch.finfo(x.dtype).min), kernel, strides)
    counted = torch.ones_like(x[:1, :1])
    if exclusive:
        counted = F.pad(counted, last_first(widths))
    else:
        counted = F.pad(counted, last_first([(before, before) for before, _ in widths]), value=1)
        counted = F.pad(counted, last_first([(0, after - before) for before, after in widths]))
    return average(F.pad(x, last_first(widths)), kernel, strides) / average(counted, kernel, strides)


@op("pool2d pool3d(X, ksize)")
def pool(
    x: Tensor,
    kernel_size: Ints,
    *,
    strides: Ints,
    paddings: Ints,
    pooling_type: Literal["max", "avg"],
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: Padding = "EXPLICIT",
    data_format: Layout = "NCHW",
) -> Tensor:
    x = channels_first(x, data_format)
    if global_pooling or (adaptive and math.prod(kernel_size) == 1):
        out = (torch.amax if pooling_type == "max" else torch.mean)(x, list(range(2, x.dim())), keepdim=True)
    elif adaptive:
        out = getattr(F, f"adaptive_{pooling_type}_pool{x.dim() - 2}d")(x, kernel_size)
    else:
        widths = _widths(x.shape[2:], kernel_size, strides, paddings, padding_algorithm)
        out = _windows(x, kernel_size, strides, widths, ceil_mode, pooling_type, exclusive)
    return restored(out, data_format)


@op("max_pool2d_with_index(X, kernel_size=ksize) -> Out, Mask", ignores="pooling_type exclusive")
def pool_with_index(
    x: Tensor,
    *,
    kernel_size: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    adaptive: bool = False,
    global_pooling: Literal[False] = False,
    ceil_mode: Literal[False] = False,
    padding_algorithm: Literal["EXPLICIT"] = "EXPLICIT",
    data_format: Literal["NCHW"] = "NCHW",
) -> tuple[Tensor, Tensor]:
    if adaptive:
        out, indices = F.adaptive_max_pool2d(x, kernel_size, return_indices=True)
    else:
        out, indices = F.max_pool2d(x, kernel_size, strides, paddings, return_indices=True)
    return out, indices.int()


@op("unfold -> Y")
def unfold(x: Tensor, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints) -> Tensor:
    top, left, bottom, right = paddings
    return F.unfold(F.pad(x, (left, right, top, bottom)), tuple(kernel_sizes), tuple(dilations), 0, tuple(strides))


@op("fold -> Y")
def fold(
    x: Tensor, *, output_sizes: Ints, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints
) -> Tensor:
    top, left, bottom, right = paddings
    padded = (output_sizes[0] + top + bottom, output_sizes[1] + left + right)
    return F.pad(
        F.fold(x, padded, tuple(kernel_sizes), tuple(dilations), 0, tuple(strides)), (-left, -right, -top, -bottom)
    )


@op("unpool(X, Indices, output_size)", ignores="ksize strides padding paddings")
def unpool(
    x: Tensor,
    indices: Tensor,
    output_size: Ints,
    *,
    unpooling_type: Literal["max"] = "max",
    data_format: Literal["NCHW"] = "NCHW",
) -> Tensor:
    """The window's geometry serves only to work out `output_size`, which Paddle has done."""
    blank = x.new_zeros(*x.shape[:2], math.prod(output_size))
    return blank.scatter(2, indices.flatten(2).long(), x.flatten(2)).unflatten(2, output_size)
