"""Constructors and arithmetic with PyTorch's arguments, and its choice of data type."""

from __future__ import annotations

import builtins
import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

__all__ = [
    "add", "allclose", "arange", "as_tensor", "cat", "chunk", "cuda_is_available", "device", "div", "empty",
    "empty_like", "equal", "eye", "from_numpy", "full", "full_like", "grad", "linspace", "max", "mean", "min", "mul",
    "ones", "ones_like", "pow", "rand", "rand_like", "randint", "randn", "randn_like", "randperm", "split", "stack",
    "sub", "sum", "tensor", "where", "zeros", "zeros_like",
]  # fmt: skip

_KINDS = (
    (paddle.bool,),
    (paddle.uint8, paddle.int8, paddle.int16, paddle.int32, paddle.int64),
    (paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64),
    (paddle.complex64, paddle.complex128),
)
_ORDER = [dtype for kind in _KINDS for dtype in kind]
# Neither of a pair holds the other's values.
_WIDER = {
    frozenset((paddle.uint8, paddle.int8)): paddle.int16,
    frozenset((paddle.float16, paddle.bfloat16)): paddle.float32,
    frozenset((paddle.float64, paddle.complex64)): paddle.complex128,
}


class device(str):
    """A name such as "cpu" or "cuda:1"."""

    def __new__(cls, type: str | int, index: int | None = None) -> device:
        name = f"cuda:{type}" if isinstance(type, int) else str(type)
        return super().__new__(cls, name if index is None else f"{name}:{index}")

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return int(self.partition(":")[2]) if ":" in self else None


def cuda_is_available() -> bool:
    return paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0


def device_of(x: Tensor) -> device:
    return device(x.place.gpu_device_id()) if x.place.is_gpu_place() else device("cpu")


def moved(x: Tensor, to: Any) -> Tensor:
    to = device(to)
    if to.type not in ("cpu", "cuda"):
        raise ValueError(f"Paddle has no device {to}")
    return x if to == device_of(x) else x.cpu() if to.type == "cpu" else x.cuda(to.index)


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if dtype is None or x.dtype == dtype else x.astype(dtype)


def kind(dtype: Any) -> int:
    """0 to 3: boolean, integer, real, complex."""
    return next(place for place, dtypes in enumerate(_KINDS) if dtype in dtypes)


def _dtype(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype
    if isinstance(value, (bool, np.bool_)):
        return paddle.bool
    if isinstance(value, numbers.Integral):
        return paddle.int64
    return getattr(paddle, paddle.get_default_dtype()) if isinstance(value, numbers.Real) else paddle.complex64


def _widest(dtypes: Sequence[Any]) -> Any:
    return functools.reduce(lambda a, b: _WIDER.get(frozenset((a, b))) or builtins.max(a, b, key=_ORDER.index), dtypes)


def promoted(*values: Any, real: bool = False) -> list[Tensor]:
    """Tensors of one type. Within a kind, those with dimensions outrank those without, which outrank numbers."""
    ranked = [(kind(_dtype(v)), 1 + bool(v.ndim) if isinstance(v, Tensor) else 0) for v in values]
    top = builtins.max(ranked)
    dtype = _widest([_dtype(value) for value, rank in zip(values, ranked) if rank == top])
    dtype = _dtype(0.0) if real and top[0] < 2 else dtype
    return [cast(v, dtype) if isinstance(v, Tensor) else tensor(v, dtype=dtype) for v in values]


def _made(x: Tensor, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    x = cast(x if device is None else moved(x, device), dtype)
    x.stop_gradient = not requires_grad
    return x


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, (Tensor, np.generic)) else value


def shape_of(size: Sequence[Any]) -> list[int]:
    """Sizes given one by one, or as one sequence."""
    return [int(_number(n)) for n in (size[0] if len(size) == 1 and isinstance(size[0], (list, tuple)) else size)]


def _leaves(data: Any) -> Any:
    if isinstance(data, (list, tuple, range)):
        return [_leaves(item) for item in data]
    return data.numpy() if isinstance(data, Tensor) else data


def _types(data: Any) -> set[Any]:
    if isinstance(data, (list, tuple, range)):
        return set().union(*map(_types, data))
    return {getattr(paddle, data.dtype.name) if isinstance(data, (np.ndarray, np.generic)) else _dtype(data)}


def tensor(data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    if isinstance(data, Tensor):
        return _made(data.detach().clone(), dtype, device, requires_grad)
    # Through NumPy, since Paddle rounds Python's floats to single precision whatever the type asked for.
    dtype = _widest(list(_types(data)) or [_dtype(0.0)]) if dtype is None else dtype
    return _made(paddle.to_tensor(np.array(_leaves(data))), dtype, device, requires_grad)


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """It shares the array's memory, if that is in one piece."""
    if not ndarray.flags.c_contiguous:
        return paddle.to_tensor(ndarray, place=paddle.CPUPlace())
    return Tensor(value=ndarray, place=paddle.CPUPlace(), zero_copy=True)


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    data = from_numpy(data) if isinstance(data, np.ndarray) else data
    if not isinstance(data, Tensor):
        return tensor(data, dtype=dtype, device=device)
    return cast(data if device is None else moved(data, device), dtype)


def full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    dtype = _dtype(fill_value) if dtype is None else dtype
    return _made(paddle.to_tensor(np.full(shape_of([size]), _number(fill_value))), dtype, device, requires_grad)


def _by_size(name: str, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def made(*sizes: Any, size: Any = None, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Any:
        return _made(make(shape_of(sizes if size is None else [size]), dtype), dtype, device, requires_grad)

    # So that it can be pickled, and called on another worker.
    made.__name__ = made.__qualname__ = name
    return made


def _like(name: str, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def made(input: Tensor, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
        dtype = input.dtype if dtype is None else dtype
        return _made(make(input, dtype), dtype, device_of(input) if device is None else device, requires_grad)

    made.__name__ = made.__qualname__ = name
    return made


zeros, zeros_like = _by_size("zeros", paddle.zeros), _like("zeros_like", paddle.zeros_like)
ones, ones_like = _by_size("ones", paddle.ones), _like("ones_like", paddle.ones_like)
empty, empty_like = _by_size("empty", paddle.zeros), _like("empty_like", paddle.zeros_like)
rand, rand_like = _by_size("rand", paddle.rand), _like("rand_like", lambda x, dtype: paddle.rand(x.shape, dtype))
randn, randn_like = _by_size("randn", paddle.randn), _like("randn_like", lambda x, dtype: paddle.randn(x.shape, dtype))


def full_like(
    input: Tensor, fill_value: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    dtype, device = input.dtype if dtype is None else dtype, device_of(input) if device is None else device
    return full(input.shape, fill_value, dtype=dtype, device=device, requires_grad=requires_grad)


def arange(
    start: Any = 0,
    end: Any = None,
    step: Any = 1,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    limits = [0, start, step] if end is None else [start, end, step]
    limits = [_number(limit) for limit in limits]
    dtype = _widest([_dtype(limit) for limit in limits]) if dtype is None else dtype
    return _made(paddle.to_tensor(np.arange(*limits)), dtype, device, requires_grad)


def linspace(
    start: float, end: float, steps: int, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    values = paddle.to_tensor(np.linspace(float(start), float(end), steps))
    return _made(values, _dtype(0.0) if dtype is None else dtype, device, requires_grad)


def eye(n: int, m: int | None = None, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    return _made(paddle.eye(n, m), dtype, device, requires_grad)


def randint(low: Any = 0, high: Any = None, size: Any = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    if size is None:
        high, size = None, high
    low, high = (0, low) if high is None else (low, high)
    return _made(paddle.randint(low, high, shape_of([size])), dtype, device, False)


def randperm(n: int, *, dtype: Any = None, device: Any = None) -> Tensor:
    return _made(paddle.randperm(n), dtype, device, False)


def _joined(join: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int) -> Tensor:
    dtype = _widest([x.dtype for x in tensors])
    return join([cast(x, dtype) for x in tensors], dim)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    # PyTorch passes over an empty vector, whatever the shape of the rest.
    return _joined(paddle.concat, [x for x in tensors if list(x.shape) != [0]] or tensors, dim)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _joined(paddle.stack, tensors, dim)


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    start += input.shape[dim] * (start < 0)
    return input[(slice(None),) * (dim % input.ndim) + (slice(start, start + length),)]


def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views, as in PyTorch, so that a collective can fill a tensor through its pieces."""
    total, sizes = tensor.shape[dim], split_size_or_sections
    if not isinstance(sizes, (list, tuple)):
        sizes = [builtins.min(sizes, total - start) for start in range(0, total, sizes)]
    sizes = shape_of([sizes])
    return tuple(narrow(tensor, dim, builtins.sum(sizes[:place]), size) for place, size in enumerate(sizes))


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    return split(input, -(-input.shape[dim] // chunks), dim)


def add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    x, y = promoted(input, other if alpha == 1 else mul(other, alpha))
    return paddle.logical_or(x, y) if x.dtype == paddle.bool else paddle.add(x, y)


def sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return paddle.subtract(*promoted(input, other if alpha == 1 else mul(other, alpha)))


def mul(input: Any, other: Any) -> Tensor:
    return paddle.multiply(*promoted(input, other))


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    x, y = promoted(input, other, real=rounding_mode is None)
    if rounding_mode is None:
        return paddle.divide(x, y)
    if rounding_mode == "trunc":
        return paddle.sign(x * y) * div(x.abs(), y.abs(), rounding_mode="floor")
    # Paddle 2 rounds its floor_divide towards zero. Its remainder is Python's.
    multiple = x - paddle.remainder(x, y)
    if kind(x.dtype) < 2:
        return paddle.floor_divide(multiple, y)
    return paddle.where(y == 0, x / y, paddle.round(multiple / y))


def pow(input: Any, exponent: Any) -> Tensor:
    x, y = promoted(input, exponent)
    return paddle.pow(x, y if isinstance(exponent, Tensor) else exponent)


def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    if input is None:
        return tuple(paddle.nonzero(condition).unbind(1))
    return paddle.where(condition, *promoted(input, other))


def sum(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dtype = paddle.int64 if dtype is None and kind(input.dtype) < 2 else dtype
    return paddle.sum(cast(input, dtype), dim, keepdim=keepdim)


def mean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return paddle.mean(cast(input, dtype), dim, keepdim)


class Found(tuple):
    """What `max` and its kin give along a dimension."""

    values, indices = property(operator.itemgetter(0)), property(operator.itemgetter(1))


def _extreme(input: Tensor, dim: Any, keepdim: bool, pairwise: Any, overall: Any, find: Any) -> Any:
    # Paddle has no kernels for the small integer types.
    operands = promoted(input, dim) if isinstance(dim, Tensor) else [input]
    dtype = operands[0].dtype
    x, *other = (cast(x, paddle.int64) if kind(dtype) < 2 else x for x in operands)
    if other or dim is None:
        return cast(pairwise(x, *other) if other else overall(x), dtype)
    indices = find(x, dim, keepdim=True)
    found = cast(paddle.take_along_axis(x, indices, dim), dtype), indices
    return Found(x if keepdim else paddle.squeeze(x, dim) for x in found)


def max(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return _extreme(input, dim, keepdim, paddle.maximum, paddle.amax, paddle.argmax)


def min(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return _extreme(input, dim, keepdim, paddle.minimum, paddle.amin, paddle.argmin)


def equal(input: Tensor, other: Tensor) -> bool:
    return list(input.shape) == list(other.shape) and bool(paddle.equal(*promoted(input, other)).all())


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False) -> bool:
    x, y = (cast(x.detach(), paddle.float64).numpy() for x in (input, other))
    return bool(np.allclose(x, y, rtol, atol, equal_nan))


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
) -> tuple[Tensor, ...]:
    found = paddle.grad(outputs, inputs, grad_outputs, retain_graph, create_graph, True, bool(allow_unused))
    return tuple(x if x is None or create_graph else x.detach() for x in found)


def write(target: Tensor, value: Any) -> Tensor:
    """Change a tensor's memory, so that its views and its base change too. No gradient is recorded."""
    value = cast(value.detach(), target.dtype) if isinstance(value, Tensor) else tensor(value, dtype=target.dtype)
    if 0 not in target.shape:
        view = target.detach()
        (view if view.ndim else view[None])[...] = value
    return target
