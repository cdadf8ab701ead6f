"""Rearrange, join, split, repeat and pad."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.paddle.interpreter.values import MAX_KNOWN, Ints, Known, Tensors, flat, tensor
from oarlock.paddle.table import folds, op


def _is(size: Any, mark: int) -> bool:
    """A symbolic size is never a mark, and asking would tie an exported model to one size."""
    return isinstance(size, int) and size == mark


@op("reshape2 reshape(X, ShapeTensor|Shape|shape)", pir="reshape")
def reshape(x: Tensor, shape: Ints = ()) -> Tensor:
    return x.reshape([x.shape[axis] if _is(size, 0) and axis < x.dim() else size for axis, size in enumerate(shape)])


@folds(reshape)
def _(x: Known, shape: Ints = ()) -> Known | None:
    fits = len(shape) <= 1 and math.prod(shape) in (-1, len(x.items))
    return Known(x.items, x.dtype, not shape) if fits else None


@op("transpose2 transpose(X, perm=axis)", pir="transpose")
def transpose(x: Tensor, *, perm: Ints) -> Tensor:
    return x.permute(list(perm))


@op("squeeze2 squeeze(X, axes)", pir="squeeze")
def squeeze(x: Tensor, axes: Ints = ()) -> Tensor:
    return x.squeeze(list(axes)) if axes else x.squeeze()


@folds(squeeze)
def _(x: Known, axes: Ints = ()) -> Known:
    return Known(x.items, x.dtype, len(x.items) == 1)


@op("unsqueeze2 unsqueeze(X, AxesTensor|AxesTensorList|axes)", pir="unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in axes:
        x = x.unsqueeze(axis)
    return x


@folds(unsqueeze)
def _(x: Known, axes: Ints) -> Known | None:
    return Known(x.items, x.dtype) if x.scalar and len(axes) == 1 else None


@op("flatten_contiguous_range", pir="flatten")
def flatten(x: Tensor, *, start_axis: int = 1, stop_axis: int = 1) -> Tensor:
    return x.flatten(start_axis, stop_axis) if x.dim() else x.reshape(1)


@op("flatten2 flatten", pir=None)
def to_matrix(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("concat(X, AxisTensor|axis)")
def concat(xs: Tensors, axis: int = 0) -> Tensor:
    return torch.cat(list(xs), axis)


@folds(concat)
def _(xs: Any, axis: int = 0) -> Known | None:
    parts = flat(xs)
    items = tuple(item for part in parts for item in part.items)
    return Known(items, parts[0].dtype) if len(items) <= MAX_KNOWN else None


@op("stack -> Y")
def stack(xs: Tensors, *, axis: int = 0) -> Tensor:
    return torch.stack(list(xs), axis)


@folds(stack)
def _(xs: Any, axis: int = 0) -> Known | None:
    parts = flat(xs)
    return Known(tuple(part.items[0] for part in parts), parts[0].dtype) if all(p.scalar for p in parts) else None


@op("unstack -> Y", ignores="num")
@op("unbind")
def unbind(x: Tensor, *, axis: int = 0) -> list[Tensor]:
    return list(x.unbind(axis))


@folds(unbind)
def _(x: Known, axis: int = 0) -> list[Known]:
    return [Known((item,), x.dtype, scalar=True) for item in x.items]


@op("split(X, SectionsTensorList|sections, AxisTensor|axis)")
def split(x: Tensor, sections: Ints = (), axis: int = 0, *, num: int = 0) -> list[Tensor]:
    if num:
        sections = [x.shape[axis] // num] * num
    rest = x.shape[axis] - sum(size for size in sections if not _is(size, -1))
    return list(x.split([rest if _is(size, -1) else size for size in sections], axis))


@op(None, pir="split_with_num")
def split_evenly(x: Tensor, axis: int, *, num: int) -> list[Tensor]:
    return split(x, axis=axis, num=num)


@op("expand_v2(X, Shape|expand_shapes_tensor|shape)", pir="expand")
def expand(x: Tensor, shape: Ints = ()) -> Tensor:
    return x.expand(list(shape))


@op("expand_as_v2(X, Y)", pir="expand_as")
def expand_as(x: Tensor, y: Tensor | None = None, *, target_shape: Ints = ()) -> Tensor:
    return x.expand(list(target_shape if y is None else y.shape))


@op("broadcast_tensors")
def broadcast_tensors(xs: Tensors) -> list[Tensor]:
    return list(torch.broadcast_tensors(*xs))


@op("tile(X, RepeatTimes|repeat_times_tensor|repeat_times)")
@op("expand(X, ExpandTimes|expand_times_tensor|expand_times)", pir=None)
def tile(x: Tensor, repeats: Ints = ()) -> Tensor:
    return x.tile(list(repeats))


@op(
    "repeat_interleave(X, RepeatsTensor|Repeats, axis=dim)",
    pir="repeat_interleave repeat_interleave_with_tensor_index",
    ignores="output_size",
)
def repeat_interleave(x: Tensor, repeats: Any, *, axis: int = 0) -> Tensor:
    return x.repeat_interleave(tensor(repeats, x.device), axis)


@op("meshgrid")
def meshgrid(xs: Tensors) -> list[Tensor]:
    return list(torch.meshgrid(*xs, indexing="ij"))


@op("flip")
def flip(x: Tensor, *, axis: Ints) -> Tensor:
    return x.flip(list(axis))


@op("roll(X, ShiftsTensor|shifts)")
def roll(x: Tensor, shifts: Ints, *, axis: Ints = ()) -> Tensor:
    return x.roll(list(shifts), list(axis))


@op("tril_triu", pir="triu")
def triangle(x: Tensor, *, diagonal: int = 0, lower: bool = False) -> Tensor:
    return x.tril(diagonal) if lower else x.triu(diagonal)


@op(None, pir="tril")
def lower_triangle(x: Tensor, *, diagonal: int = 0) -> Tensor:
    return x.tril(diagonal)


@op("diag_v2", pir="diag")
def diag(x: Tensor, *, offset: int = 0, padding_value: Literal[0] = 0) -> Tensor:
    return x.diag(offset)


@op("diag_embed(Input)")
def diag_embed(x: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return x.diag_embed(offset, dim1, dim2)


@op("diagonal(Input)")
def diagonal(x: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return x.diagonal(offset, axis1, axis2)


def last_first(pairs: Sequence[tuple[int, int]]) -> list[int]:
    """Widths before and after each dimension, in the order of `F.pad`."""
    return [width for pair in reversed(pairs) for width in pair]


def in_pairs(widths: Ints) -> list[tuple[int, int]]:
    return list(zip(widths[::2], widths[1::2], strict=True))


@op("pad(X, pad_value)")
def pad(x: Tensor, pad_value: float = 0.0, *, paddings: Ints) -> Tensor:
    return F.pad(x, last_first(in_pairs(paddings)), value=pad_value)


@op("pad3d(X, Paddings|paddings, pad_value=value)")
def pad3d(
    x: Tensor,
    paddings: Ints,
    *,
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    pad_value: float = 0.0,
    data_format: Literal["NCDHW", "NDHWC"] = "NCDHW",
) -> Tensor:
    if data_format == "NDHWC":
        return pad3d(x.movedim(-1, 1), paddings, mode=mode, pad_value=pad_value).movedim(1, -1)
    return F.pad(x, list(paddings), mode, pad_value if mode == "constant" else None)


@op("pad2d(X, Paddings|paddings)", pir=None)
def pad2d(
    x: Tensor,
    paddings: Ints,
    *,
    mode: Literal["constant", "reflect", "edge"] = "constant",
    pad_value: float = 0.0,
    data_format: Literal["NCHW"] = "NCHW",
) -> Tensor:
    widths = last_first(in_pairs(paddings))
    return F.pad(x, widths, mode.replace("edge", "replicate"), pad_value if mode == "constant" else None)
