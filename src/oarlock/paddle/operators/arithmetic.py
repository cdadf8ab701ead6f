"""Arithmetic, comparison and logic between tensors, and matrix products."""

import operator
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.paddle.description import MAX_RANK
from oarlock.paddle.interpreter.values import Known, Scalar, Tensors
from oarlock.paddle.table import folds, op


def _divide(x: Tensor, y: Tensor) -> Tensor:
    exact = x.is_floating_point() or y.is_floating_point() or x.is_complex()
    return x / y if exact else torch.div(x, y, rounding_mode="trunc")


def _is_negative(size: Any) -> bool:
    return isinstance(size, int) and size < 0


def _quotient(a: Any, b: Any) -> Any:
    """Where no operand is negative, all roundings agree."""
    return None if _is_negative(a) or _is_negative(b) else a // b


def whole_numbers(items: list[Any], dtype: torch.dtype, scalar: bool) -> Known | None:
    """None, so that tensors do the work, if an item is missing or would overflow."""
    limit = 1 << (8 * dtype.itemsize - 1)
    if any(item is None or (isinstance(item, int) and not -limit <= item < limit) for item in items):
        return None
    return Known(tuple(items), dtype, scalar)


SIZES = (torch.int32, torch.int64)
_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less_than": operator.lt,
    "less_equal": operator.le,
    "greater_than": operator.gt,
    "greater_equal": operator.ge,
}
# Legacy name, PIR name, the function on tensors, and the one on whole numbers.
_BINARY: list[tuple[str, str, Callable[..., Tensor], Callable[..., Any] | None]] = [
    ("elementwise_add", "add", torch.add, operator.add),
    ("elementwise_sub", "subtract", torch.sub, operator.sub),
    ("elementwise_mul", "multiply", torch.mul, operator.mul),
    ("elementwise_div", "divide", _divide, _quotient),
    ("elementwise_mod", "remainder", torch.remainder, operator.mod),
    ("elementwise_pow", "elementwise_pow", torch.pow, None),
    ("elementwise_max", "maximum", torch.maximum, torch.sym_max),
    ("elementwise_min", "minimum", torch.minimum, torch.sym_min),
    ("elementwise_fmax", "fmax", torch.fmax, None),
    ("elementwise_fmin", "fmin", torch.fmin, None),
    ("elementwise_heaviside", "heaviside", torch.heaviside, None),
    *((name, name, function, function) for name, function in _COMPARISONS.items()),
    *((name, name, getattr(torch, name), None) for name in ("logical_and", "logical_or", "logical_xor")),
    *((name, name, getattr(torch, name), None) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")),
]


def _aligned(x: Tensor, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The legacy format lets the operand of lower rank line up with the other's dimension `axis`."""
    if x.dim() < y.dim():
        return _aligned(y, x, axis)[::-1]
    return x, y.reshape(*y.shape, *[1] * (x.dim() - y.dim() - axis)) if y.dim() and axis >= 0 else y


def _fold_binary(function: Callable[..., Any], x: Known, y: Known) -> Known | None:
    if x.dtype not in SIZES or y.dtype != x.dtype:
        return None
    left, right = (
        side.items * len(other.items) if len(side.items) == 1 else side.items for side, other in [(x, y), (y, x)]
    )
    items = [function(a, b) for a, b in zip(left, right, strict=True)]
    return whole_numbers(items, torch.bool if function in _COMPARISONS.values() else x.dtype, x.scalar and y.scalar)


def _add_binary(legacy: str, pir: str, function: Callable[..., Tensor], on_numbers: Callable[..., Any] | None) -> None:
    @op(f"{legacy}(X, Y)", pir=pir)
    def binary(x: Tensor, y: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, y) if axis == -1 else function(*_aligned(x, y, axis))

    if on_numbers:
        folds(binary)(lambda x, y, axis=-1: _fold_binary(on_numbers, x, y))


for _entry in _BINARY:
    _add_binary(*_entry)


@op("elementwise_floordiv(X, Y)", pir="floor_divide")
def floor_divide(x: Tensor, y: Tensor, *, axis: int = -1, version: int) -> Tensor:
    return torch.div(*_aligned(x, y, axis), rounding_mode="floor" if version >= 2006000 else "trunc")


@folds(floor_divide)
def _(x: Known, y: Known, version: int, axis: int = -1) -> Known | None:
    return _fold_binary(_quotient, x, y)


@op("logical_not")
def logical_not(x: Tensor) -> Tensor:
    return torch.logical_not(x)


@folds(logical_not)
def _(x: Known) -> Known | None:
    return Known(tuple(map(torch.sym_not, x.items)), x.dtype, x.scalar) if x.dtype == torch.bool else None


@op("scale(X, ScaleTensor|scale)")
def scale(x: Tensor, scale: Scalar = 1.0, *, bias: float = 0.0, bias_after_scale: bool = True) -> Tensor:
    if not isinstance(scale, Tensor) and scale == 1 and not bias:
        return x
    if not (x.is_floating_point() or x.is_complex()):
        scale, bias = scale.to(x.dtype) if isinstance(scale, Tensor) else int(scale), int(bias)
    if not bias:
        return x * scale
    return x * scale + bias if bias_after_scale else (x + bias) * scale


@folds(scale)
def _(x: Known, scale: Scalar = 1.0, bias: float = 0.0, bias_after_scale: bool = True) -> Known | None:
    if x.dtype not in SIZES or not isinstance(scale, int | float):
        return None
    factor, shift = int(scale), int(bias) * (1 if bias_after_scale else int(scale))
    return whole_numbers([item * factor + shift for item in x.items], x.dtype, x.scalar)


@op("increment(X, value=step)")
def increment(x: Tensor, *, value: float = 1.0) -> Tensor:
    return scale(x, bias=value)


@folds(increment)
def _(x: Known, value: float = 1.0) -> Known | None:
    return whole_numbers([item + int(value) for item in x.items], x.dtype, x.scalar) if x.dtype in SIZES else None


@op("cast(X, dtype=out_dtype)", ignores="in_dtype")
def cast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


@folds(cast)
def _(x: Known, dtype: torch.dtype) -> Known | None:
    if dtype == x.dtype:
        return x
    if dtype in SIZES and all(isinstance(item, int | torch.SymInt) for item in x.items):
        return whole_numbers([item + 0 for item in x.items], dtype, x.scalar)
    return None


@op("sum", pir="add_n")
def add_n(xs: Tensors) -> Tensor:
    first, *others = sorted(xs, key=lambda x: x.is_sparse)  # torch adds sparse to dense, but not the reverse
    return sum(others, first)


@op("atan2(X1, X2)")
def atan2(x: Tensor, y: Tensor) -> Tensor:
    return torch.atan2(x, y)


@op("lerp(X, Y, Weight)")
def lerp(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return torch.lerp(x, y, weight)


@op("where(Condition, X, Y)")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@op("equal_all(X, Y)", ignores="axis")
def equal_all(x: Tensor, y: Tensor) -> Tensor:
    return (x == y).all() if x.shape == y.shape else x.new_zeros((), dtype=torch.bool)


@op("isclose(Input, Other, Rtol|rtol, Atol|atol)")
def isclose(x: Tensor, y: Tensor, rtol: Any, atol: Any, *, equal_nan: bool = False) -> Tensor:
    # The legacy format writes the tolerances as text.
    rtol, atol = (float(t.items[0] if type(t) is Known else t) for t in (rtol, atol))
    return torch.isclose(x, y, rtol, atol, equal_nan)


@op("allclose(Input, Other, Rtol|rtol, Atol|atol)")
def allclose(x: Tensor, y: Tensor, rtol: Any, atol: Any, *, equal_nan: bool = False) -> Tensor:
    return isclose(x, y, rtol, atol, equal_nan=equal_nan).all()


@op("matmul_v2(X, Y, transpose_x=trans_x, transpose_y=trans_y)", pir="matmul")
def matmul(x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    return torch.matmul(
        x.transpose(-1, -2) if transpose_x and x.dim() > 1 else x,
        y.transpose(-1, -2) if transpose_y and y.dim() > 1 else y,
    )


@op("matmul(X, Y)", pir=None)
def scaled_matmul(
    x: Tensor,
    y: Tensor,
    *,
    transpose_X: bool = False,
    transpose_Y: bool = False,
    alpha: float = 1.0,
    head_number: Literal[1] = 1,
) -> Tensor:
    return scale(matmul(x, y, transpose_x=transpose_X, transpose_y=transpose_Y), alpha)


@op("bmm(X, Y)")
@op("mv(X, Vec)")
def product(x: Tensor, y: Tensor) -> Tensor:
    return torch.matmul(x, y)


@op("mul(X, Y)", pir=None)
def flattened_matmul(x: Tensor, y: Tensor, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Tensor:
    matrix = y.flatten(y_num_col_dims).flatten(0, y_num_col_dims - 1)
    return (x.flatten(x_num_col_dims) @ matrix).unflatten(-1, y.shape[y_num_col_dims:])


@op(None, pir="linear_v2")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transpose_weight: bool = False) -> Tensor:
    return F.linear(x, weight if transpose_weight else weight.t(), bias)


@op("fc(Input, W, Bias)", pir=None)
def fully_connected(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: Literal["", "relu"] = "",
) -> Tensor:
    out = linear(x.flatten(in_num_col_dims), weight, None if bias is None else bias.reshape(-1))
    return torch.relu(out) if activation_type else out


@op("dot(X, Y)")
def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, dtype=x.dtype)


@op("addmm(Input, X, Y, beta=Beta, alpha=Alpha)")
def addmm(start: Tensor, x: Tensor, y: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    return torch.addmm(start, x, y, beta=beta, alpha=alpha)


@op("einsum(Operands)")
def einsum(operands: Tensors, *, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@op("bilinear_tensor_product(X, Y, Weight, Bias)", pir="bilinear")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.bilinear(x, y, weight, None if bias is None else bias.reshape(-1))


@op("kron(X, Y)")
def kron(x: Tensor, y: Tensor) -> Tensor:
    return torch.kron(x.contiguous(), y.contiguous())


@op("cross(X, Y, axis=dim)")
def cross(x: Tensor, y: Tensor, *, axis: int = MAX_RANK) -> Tensor:
    return torch.linalg.cross(x, y, dim=list(x.shape).index(3) if axis == MAX_RANK else axis)


@op("inverse(Input) -> Output")
def inverse(x: Tensor) -> Tensor:
    return torch.linalg.inv(x)
