"""Read and replace parts of a tensor, by slices, indices and masks."""

from typing import Any, Literal

import torch
from torch import Tensor

from oarlock.paddle.interpreter.values import Floats, Ints, Known, Tensors, tensor
from oarlock.paddle.table import folds, op

_OPEN_END = 2**31 - 1
_BOUNDS = "StartsTensor|StartsTensorList|starts, EndsTensor|EndsTensorList|ends"


def _along(x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
    open_end = isinstance(end, int) and end >= _OPEN_END
    return x[(slice(None),) * (axis % x.dim()) + (slice(start, None if open_end else end, step),)]


@op(f"slice(Input, {_BOUNDS})", ignores="infer_flags")
def slice_(x: Any, starts: Ints, ends: Ints, *, axes: Ints, decrease_axis: Ints = ()) -> Any:
    if type(x) is tuple:  # an array of tensors
        return x[starts[0]] if decrease_axis else x[starts[0] : ends[0]]
    if type(x) is Known:
        items = (x.items[starts[0]],) if decrease_axis else x.items[starts[0] : ends[0]]
        return Known(items, x.dtype, scalar=bool(decrease_axis))
    rank = x.dim()
    for axis, start, end in sorted(zip(axes, starts, ends, strict=True), key=lambda cut: -(cut[0] % rank)):
        x = x.select(axis % rank, start) if axis in decrease_axis else _along(x, axis % rank, start, end)
    return x


@op(None, pir="slice_array_dense")
def array_item(array: Any, starts: Ints) -> Tensor:
    return array[starts[0]]


def _cut(x: Tensor, axis: int, start: int, end: int, step: int, version: int) -> Tensor:
    if step > 0:
        return _along(x, axis, start, end, step)
    # Going backwards, Paddle 2 reads an end of -1 as "through the first element".
    taken = range(x.shape[axis])[start : None if end == -1 and version < 3000000 else end : step]
    return x.index_select(axis, torch.tensor(taken, dtype=torch.int64, device=x.device))


@op(f"strided_slice(Input, {_BOUNDS}, StridesTensor|StridesTensorList|strides)", ignores="infer_flags")
def strided_slice(
    x: Tensor, starts: Ints, ends: Ints, strides: Ints, *, axes: Ints, decrease_axis: Ints = (), version: int
) -> Tensor:
    for axis, start, end, step in zip(axes, starts, ends, strides, strict=True):
        x = x.narrow(axis, start, 1) if axis in decrease_axis else _cut(x, axis, start, end, step, version)
    return x.squeeze(list(decrease_axis))


@folds(strided_slice)
def _(x: Known, starts: Ints, ends: Ints, strides: Ints, decrease_axis: Ints = (), **_: object) -> Known | None:
    return None if decrease_axis or strides[0] < 0 else Known(x.items[starts[0] : ends[0] : strides[0]], x.dtype)


@op(None, pir="set_value_with_tensor")
def set_slice(
    x: Tensor,
    value: Tensor,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: Ints,
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    version: int,
) -> Tensor:
    # Cutting a tensor of positions handles backward steps too, which a view cannot.
    positions = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    positions = strided_slice(positions, starts, ends, steps, axes=axes, decrease_axis=decrease_axes, version=version)
    for axis in none_axes:
        positions = positions.unsqueeze(axis - sum(dropped < axis for dropped in decrease_axes))
    value = value.reshape(value.shape[max(value.dim() - positions.dim(), 0) :]).expand(positions.shape)
    return x.reshape(-1).index_put((positions.reshape(-1),), value.reshape(-1).to(x.dtype)).reshape(x.shape)


@op(
    "set_value(Input, StartsTensorList|starts, EndsTensorList|ends, StepsTensorList|steps, value=ValueTensor,"
    " values=values|fp32_values|fp64_values|int32_values|int64_values|bool_values)",
    ignores="dtype",
)
def set_value(
    x: Tensor,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: Ints,
    value: Tensor | None = None,
    values: Floats = (),
    shape: Ints = (),
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    version: int,
) -> Tensor:
    if value is None:
        value = tensor(Known(tuple(values), x.dtype), x.device).reshape(list(shape))
    return set_slice(
        x, value, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes, version=version
    )


@op("gather(X, Index, Axis|axis)", ignores="overwrite")
def gather(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    rows = x.index_select(axis, _from_start(index, x.shape[axis]).reshape(-1))
    return rows if index.dim() else rows.squeeze(axis)


@folds(gather)
def _(x: Known, index: Known, axis: int = 0) -> Known:
    return Known(tuple(x.items[position] for position in index.items), x.dtype, index.scalar)


def _from_start(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index).long()


@op("index_select(X, Index, axis=dim)")
def index_select(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return gather(x, index.reshape(-1), axis)


@op("gather_nd(X, Index)")
def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    return x[index.long().unbind(-1)] if index.shape[-1] else x.expand(*index.shape[:-1], *x.shape)


@op("take_along_axis(Input, Index, axis=Axis) -> Result")
@op("index_sample(X, Index)")
def take_along_axis(x: Tensor, index: Tensor, *, axis: int = 1) -> Tensor:
    return x.gather(axis, _from_start(index, x.shape[axis]))


@op("put_along_axis(Input, Index, Value, axis=Axis, reduce=Reduce, include_self=Include_self) -> Result")
def put_along_axis(
    x: Tensor,
    index: Tensor,
    values: Tensor,
    *,
    axis: int,
    reduce: Literal["assign", "add"] = "assign",
    include_self: Literal[True] = True,
) -> Tensor:
    return (x.scatter if reduce == "assign" else x.scatter_add)(axis, _from_start(index, x.shape[axis]), values)


@op("scatter(X, Ids, Updates)")
def scatter(x: Tensor, index: Tensor, updates: Tensor, *, overwrite: bool = True) -> Tensor:
    rows, updates = _from_start(index, x.shape[0]).reshape(-1), updates.reshape(-1, *x.shape[1:])
    return x.index_copy(0, rows, updates) if overwrite else x.index_fill(0, rows, 0).index_add(0, rows, updates)


@op("scatter_nd_add(X, Index, Updates)")
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return x.index_put(index.long().unbind(-1), updates, accumulate=True)


@op("index_put(x, indices, value) -> out")
def index_put(x: Tensor, indices: Tensors, value: Tensor, *, accumulate: bool = False) -> Tensor:
    return x.index_put(tuple(indices), value.to(x.dtype), accumulate)


@op("masked_select(X, Mask) -> Y")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_select(mask)


@op("masked_fill(x, mask, value) -> out")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value.to(x.dtype), x)


@op("where_index(Condition)", pir="nonzero")
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero()


@op("index_add(X, Index, AddValue)")
def index_add(x: Tensor, index: Tensor, values: Tensor, *, axis: int = 0) -> Tensor:
    return x.index_add(axis, _from_start(index, x.shape[axis]), values)


@op("crop_tensor(X, ShapeTensor|Shape|shape, OffsetsTensor|Offsets|offsets)", pir="crop")
def crop(x: Tensor, shape: Ints, offsets: Ints = ()) -> Tensor:
    for axis, (size, start) in enumerate(zip(shape, offsets or [0] * len(shape), strict=True)):
        x = x.narrow(axis, start, x.shape[axis] - start if size == -1 else size)
    return x


@op("shard_index")
def shard_index(x: Tensor, *, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1) -> Tensor:
    size = -(-index_num // nshards)
    return torch.where(x // size == shard_id, x % size, ignore_value)
