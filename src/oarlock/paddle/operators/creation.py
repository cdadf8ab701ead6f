"""Constants, ranges, random numbers, sizes, and arrays of tensors."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.paddle.interpreter.values import MAX_KNOWN, Floats, Ints, Known, Run, Scalar, Tensors, number
from oarlock.paddle.table import folds, op

_FLOAT = torch.float32


def _element(value: Any, dtype: torch.dtype, text: str = "") -> Any:
    """`value` as `dtype` would hold it. The legacy format also writes it as text, since its float loses digits."""
    if text:
        value = (
            int(text) if text.lstrip("-").isdecimal() else text == "True" if text in ("True", "False") else float(text)
        )
    if not isinstance(value, int | float):
        return value
    if dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
        return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
    if dtype.is_floating_point or dtype.is_complex:
        return float(value)
    # PIR writes integers as doubles, and the largest int64 rounds up out of range.
    return bool(value) if dtype == torch.bool else min(int(value), torch.iinfo(torch.int64).max)


def _is_short(shape: Ints) -> bool:
    return not shape or (len(shape) == 1 and isinstance(shape[0], int) and 0 <= shape[0] <= MAX_KNOWN)


@op("fill_constant(ValueTensor|value, ShapeTensor|ShapeTensorList|shape)", pir="full full_with_tensor")
def full(
    value: Scalar = 0.0, shape: Ints = (), *, dtype: torch.dtype = _FLOAT, str_value: str = "", run: Run
) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype).expand(shape)
    return torch.full(shape, _element(value, dtype, str_value), dtype=dtype, device=run.device)


@folds(full)
def _(value: Scalar = 0.0, shape: Ints = (), dtype: torch.dtype = _FLOAT, str_value: str = "") -> Known | None:
    if not isinstance(value, int | float) or not _is_short(shape):
        return None
    return Known((_element(value, dtype, str_value),) * math.prod(shape), dtype, not shape)


@op("fill_any_like fill_zeros_like(X, value)", pir="full_like empty_like")
def full_like(x: Tensor, value: Scalar = 0.0, *, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype or x.dtype).expand(x.shape)
    return torch.full_like(x, _element(value, dtype or x.dtype), dtype=dtype)


@op("fill_constant_batch_size_like(Input)", pir="full_batch_size_like")
def full_batch_size_like(
    x: Tensor,
    *,
    shape: Ints,
    value: float = 0.0,
    dtype: torch.dtype = _FLOAT,
    str_value: str = "",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    run: Run,
) -> Tensor:
    shape = list(shape)
    shape[output_dim_idx] = x.shape[input_dim_idx]
    return full(value, shape, dtype=dtype, str_value=str_value, run=run)


@op("empty(ShapeTensor|ShapeTensorList|shape)")
def empty(shape: Ints, *, dtype: torch.dtype = _FLOAT, run: Run) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=run.device)


@op(None, pir="full_int_array")
def int_array(*, value: Ints, dtype: torch.dtype, run: Run) -> Tensor:
    return torch.tensor(value, dtype=dtype, device=run.device)


@folds(int_array)
def _(value: Ints, dtype: torch.dtype) -> Known:
    return Known(tuple(value), dtype)


@op(
    "assign_value(values=values|fp32_values|fp64_values|int32_values|int64_values|bool_values)",
    pir="assign_value assign_value_",
    ignores="0",
)
def literal(*, shape: Ints, dtype: torch.dtype, values: Floats = (), run: Run) -> Tensor:
    items = values if dtype.is_floating_point else [_element(value, dtype) for value in values]
    return torch.tensor(items, dtype=dtype, device=run.device).reshape(shape)


@folds(literal)
def _(shape: Ints, dtype: torch.dtype, values: Floats = ()) -> Known | None:
    fits = _is_short(shape) and len(values) == math.prod(shape)
    return Known(tuple(_element(value, dtype) for value in values), dtype, not shape) if fits else None


@op("range(Start, End, Step)", pir="arange")
def arange(start: Any, end: Any, step: Any, *, dtype: torch.dtype | None = None, run: Run) -> Tensor:
    return torch.arange(number(start), number(end), number(step), dtype=dtype or start.dtype, device=run.device)


@op("linspace(Start, Stop, Num)")
def linspace(start: float, stop: float, count: int, *, dtype: torch.dtype, run: Run) -> Tensor:
    return torch.linspace(start, stop, count, dtype=torch.float64, device=run.device).to(dtype)


@op("eye(num_rows, num_columns)")
def eye(rows: int, columns: int = -1, *, dtype: torch.dtype = _FLOAT, run: Run) -> Tensor:
    return torch.eye(rows, rows if columns < 0 else columns, dtype=dtype, device=run.device)


@op("one_hot_v2(X, depth_tensor|depth)", pir="one_hot")
def one_hot(
    x: Tensor, depth: int, *, dtype: torch.dtype = _FLOAT, allow_out_of_range: Literal[False] = False
) -> Tensor:
    return torch.nn.functional.one_hot(x.long(), depth).to(dtype)


@op("sequence_mask(X, MaxLenTensor|maxlen) -> Y")
def sequence_mask(lengths: Tensor, max_len: int = -1, *, out_dtype: torch.dtype) -> Tensor:
    width = number(lengths.max()) if max_len < 0 else max_len
    return (torch.arange(width, device=lengths.device) < lengths.unsqueeze(-1)).to(out_dtype)


def _generator(seed: int, run: Run) -> torch.Generator | None:
    return torch.Generator(run.device).manual_seed(seed) if seed else None


@op("uniform_random(ShapeTensor|ShapeTensorList|shape, min, max)", pir="uniform", ignores="diag_step diag_val")
def uniform(
    shape: Ints,
    low: float = -1.0,
    high: float = 1.0,
    *,
    dtype: torch.dtype = _FLOAT,
    seed: int = 0,
    diag_num: Literal[0] = 0,
    run: Run,
) -> Tensor:
    return empty(shape, dtype=dtype, run=run).uniform_(low, high, generator=_generator(seed, run))


@op("gaussian_random(ShapeTensor|ShapeTensorList|shape)", pir="gaussian")
def gaussian(
    shape: Ints, *, mean: float = 0.0, std: float = 1.0, dtype: torch.dtype = _FLOAT, seed: int = 0, run: Run
) -> Tensor:
    return empty(shape, dtype=dtype, run=run).normal_(mean, std, generator=_generator(seed, run))


@op("truncated_gaussian_random()", pir=None)
def truncated_gaussian(
    *, shape: Ints, mean: float = 0.0, std: float = 1.0, dtype: torch.dtype = _FLOAT, seed: int = 0, run: Run
) -> Tensor:
    out = empty(shape, dtype=dtype, run=run)
    return torch.nn.init.trunc_normal_(out, mean, std, mean - 2 * std, mean + 2 * std, _generator(seed, run))


@op("randint(ShapeTensor|ShapeTensorList|shape)")
def randint(shape: Ints, *, low: int, high: int, dtype: torch.dtype = torch.int64, seed: int = 0, run: Run) -> Tensor:
    return empty(shape, dtype=dtype, run=run).random_(low, high, generator=_generator(seed, run))


def _sizes(x: Any) -> tuple[Any, ...]:
    return tuple(x.shape) if type(x) is not Known else () if x.scalar else (len(x.items),)


@op("shape(Input)")
def shape32(x: Any) -> Known:
    return Known(_sizes(x), torch.int32)


@op("shape64(Input)")
def shape64(x: Any) -> Known:
    return Known(_sizes(x), torch.int64)


@op("size(Input)", pir="numel")
def numel(x: Any) -> Known:
    return Known((math.prod(_sizes(x)),), torch.int64, scalar=True)


@op("assign share_data memcpy", pir="assign assign_out_ share_data_ memcpy", ignores="1 dst_place_type")
def assign(x: Any) -> Any:
    """No copy is needed, since no operator changes its arguments."""
    return x


@op("create_array()", ignores="dtype")
def create_array() -> tuple[Tensor, ...]:
    return ()


@op("write_to_array(Array, X, I)", pir="array_write")
def array_write(array: Any, x: Tensor, index: int) -> tuple[Tensor, ...]:
    if not 0 <= index <= len(array):
        raise IndexError(f"Position {index} would leave a gap in an array of {len(array)} tensors.")
    return (*array[:index], x, *array[index + 1 :])


@op("read_from_array(X, I)", pir="array_read")
def array_read(array: Any, index: int) -> Tensor:
    return array[index]


@op("lod_array_length", pir="array_length")
def array_length(array: Any) -> Known:
    return Known((len(array),), torch.int64)


@op("tensor_array_to_tensor -> Out, OutIndex", pir="array_to_tensor")
def array_to_tensor(array: Tensors, *, axis: int = 0, use_stack: bool = False) -> tuple[Tensor, Known]:
    sizes = Known(tuple(1 if use_stack else x.shape[axis] for x in array), torch.int32)
    return (torch.stack if use_stack else torch.cat)(list(array), axis), sizes


@op("assert(Cond)", ignores="Data 1 summarize", results=0)
def check(condition: Tensor) -> None:
    _torch.compiler.assert_async(condition.all(), "An assertion in the Paddle program failed.")
