"""Resize images, sample them at points, and move values between channels and space."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.paddle.interpreter.values import Floats, Ints
from oarlock.paddle.operators.convolution import channels_first, restored
from oarlock.paddle.table import op

Image = Literal["NCHW", "NHWC"]
_METHODS = ("nearest", "linear", "bilinear", "trilinear", "bicubic")


def _cubic(distance: Tensor) -> Tensor:
    a = -0.75
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance <= 1, near, far)


def _resize_axis(x: Tensor, axis: int, size: int, scale: float, method: str, corners: bool, centres: bool) -> Tensor:
    old = x.shape[axis]
    ratio = 0.0 if size <= 1 else (old - 1) / (size - 1) if corners else 1 / scale if scale > 0 else old / size
    steps = torch.arange(size, dtype=torch.float32, device=x.device)
    if method == "nearest":
        return x.index_select(axis, (steps * ratio + 0.5 * corners).long().clamp(max=old - 1))
    source = (steps + 0.5) * ratio - 0.5 if centres else steps * ratio
    source = source if method == "bicubic" else source.clamp(min=0)
    terms = []
    for tap in (-1, 0, 1, 2) if method == "bicubic" else (0, 1):
        position = source.floor() + tap
        distance = (source - position).abs()
        weight = (_cubic(distance) if method == "bicubic" else 1 - distance).to(x.dtype)
        terms.append(
            x.index_select(axis, position.long().clamp(0, old - 1)) * weight.view(-1, *[1] * (x.dim() - axis - 1))
        )
    return sum(terms[1:], terms[0])


@op(
    " ".join(f"{method}_interp_v2" for method in _METHODS) + "(X, OutSize, SizeTensor, Scale, data_format=data_layout)",
    pir=" ".join(f"{method}_interp" for method in _METHODS),
)
def resize(
    x: Tensor,
    out_size: Ints = (),
    size_list: Ints = (),
    scale_tensor: Floats = (),
    *,
    interp_method: Literal["nearest", "linear", "bilinear", "trilinear", "bicubic"],
    data_format: Literal["NCW", "NWC", "NCHW", "NHWC", "NCDHW", "NDHWC"] = "NCHW",
    out_d: int = 0,
    out_h: int = 0,
    out_w: int = 0,
    scale: Floats = (),
    align_corners: bool = True,
    align_mode: Literal[0, 1] = 1,
) -> Tensor:
    x = channels_first(x, data_format)
    old = x.shape[2:]
    scales = [] if size_list else [factor for factor in scale_tensor or scale if factor > 0]
    scales *= len(old) if len(scales) == 1 else 1
    if size_list or out_size or not scales:
        sizes = list(size_list or out_size or (out_d, out_h, out_w)[-len(old) :])
    else:
        sizes = [
            size * int(factor) if factor == int(factor) else int(np.float32(int(size)) * np.float32(factor))
            for size, factor in zip(old, scales, strict=True)
        ]
    centres = not align_corners and (align_mode == 0 or interp_method == "bicubic")
    exact = not scales or all(size == before * factor for size, before, factor in zip(sizes, old, scales, strict=True))
    if exact and all(size > 1 for size in sizes) and x.is_floating_point():
        if interp_method == "nearest" and not align_corners:
            return restored(F.interpolate(x, sizes), data_format)
        if interp_method != "nearest" and (align_corners or centres):
            return restored(F.interpolate(x, sizes, mode=interp_method, align_corners=align_corners), data_format)
    if sizes != list(old):
        for axis, size in enumerate(sizes):
            x = _resize_axis(x, 2 + axis, size, scales[axis] if scales else 0, interp_method, align_corners, centres)
    return restored(x, data_format)


@op("grid_sampler(X, Grid) -> Output", pir="grid_sample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = True,
) -> Tensor:
    return F.grid_sample(x, grid, mode, padding_mode, align_corners)


@op("affine_grid(Theta, OutputShape|output_shape) -> Output")
def affine_grid(theta: Tensor, shape: Ints, *, align_corners: bool = True) -> Tensor:
    return F.affine_grid(theta, [theta.shape[0], *shape[1:]], align_corners)


@op("pixel_shuffle")
def pixel_shuffle(x: Tensor, *, upscale_factor: int = 1, data_format: Image = "NCHW") -> Tensor:
    return restored(F.pixel_shuffle(channels_first(x, data_format), upscale_factor), data_format)


@op("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, *, downscale_factor: int = 1, data_format: Image = "NCHW") -> Tensor:
    return restored(F.pixel_unshuffle(channels_first(x, data_format), downscale_factor), data_format)


@op("channel_shuffle shuffle_channel(X, groups=groups|group)", pir="channel_shuffle")
def channel_shuffle(x: Tensor, *, groups: int, data_format: Image = "NCHW") -> Tensor:
    shuffled = channels_first(x, data_format).unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
    return restored(shuffled, data_format)


@op("temporal_shift")
def temporal_shift(x: Tensor, *, seg_num: int, shift_ratio: float = 0.25, data_format: Image = "NCHW") -> Tensor:
    clips = F.pad(channels_first(x, data_format).unflatten(0, (-1, seg_num)), (0, 0, 0, 0, 0, 0, 1, 1))
    first, second = (int(np.float32(clips.shape[2] * times) * np.float32(shift_ratio)) for times in (1, 2))
    parts = [clips[:, :-2, :first], clips[:, 2:, first:second], clips[:, 1:-1, second:]]
    return restored(torch.cat(parts, 2).flatten(0, 1), data_format)
