"""PyTorch's tensor operators and methods, on Paddle's Tensor.

Paddle's own code relies on Paddle's meanings: its `x += y`, for one, makes a new tensor. So each call looks at who
made it, and a package whose name starts with "paddle" gets the original.
"""

from __future__ import annotations

import copyreg
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from . import printing, tensors
from .tensors import Found, cast, promoted, shape_of, write

_OPERANDS = (Tensor, int, float, complex, np.number)
_VIEWS = ("Slice", "StridedSlice", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "View")
_CASTS = {
    "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "long": "int64", "int": "int32",
    "short": "int16", "char": "int8", "byte": "uint8", "bool": "bool",
}  # fmt: skip
_COMPARISONS = {
    "eq": paddle.equal, "ne": paddle.not_equal, "lt": paddle.less_than, "le": paddle.less_equal,
    "gt": paddle.greater_than, "ge": paddle.greater_equal,
}  # fmt: skip
_REAL = (
    "sqrt", "rsqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "reciprocal", "erf", "sin", "cos", "tan", "asin",
    "acos", "atan", "sinh", "cosh", "tanh",
)  # fmt: skip
# These differ only in calling an axis `dim`.
_WITH_AXIS = (
    "all", "amax", "amin", "any", "argmax", "argmin", "argsort", "prod", "std", "unsqueeze", "var",
)  # fmt: skip


def _native(depth: int = 2) -> bool:
    caller = sys._getframe(depth).f_globals
    return caller.get("__name__", "").startswith("paddle") or str(caller.get("__package__")).endswith("paddle_support")


def method(name: str, ours: Callable[..., Any], owner: type = Tensor) -> None:
    theirs = getattr(owner, name, ours)
    setattr(owner, name, lambda *args, **kwargs: (theirs if _native() else ours)(*args, **kwargs))


def attribute(name: str, ours: Callable[[Any], Any], setter: Any = None, owner: type = Tensor) -> None:
    theirs = getattr(owner, name, property(ours))
    setattr(owner, name, property(lambda x: theirs.__get__(x) if _native() else ours(x), setter))


class Size(tuple):
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Size(found) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def numel(self) -> int:
        return int(np.prod(self))


def _assign(x: Tensor, value: Any) -> Tensor:
    tracked = isinstance(value, Tensor) and not value.stop_gradient
    if not (tracked and paddle.is_grad_enabled()) and (x.stop_gradient or not paddle.is_grad_enabled()):
        return write(x, value)
    if x.is_leaf and not x.stop_gradient:
        raise RuntimeError("a leaf tensor that requires a gradient cannot be changed in place")
    value = cast(value, x.dtype) if isinstance(value, Tensor) else tensors.tensor(value, dtype=x.dtype)
    if x.grad_fn and x.grad_fn.name().startswith(_VIEWS):
        raise NotImplementedError("Paddle cannot differentiate a change made through a view: write x = x + y")
    # Only Paddle's in-place operations record the change for backward. Zeros first, since 0 * inf is not 0.
    return write(x, 0).scale_(0.0).add_(value)


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def changed(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Backward may need the old value.
        tracked = paddle.is_grad_enabled() and any(isinstance(v, Tensor) and not v.stop_gradient for v in (x, *args))
        value = function(x.clone() if tracked else x, *args, **kwargs)
        if tensors.kind(value.dtype) > tensors.kind(x.dtype):
            raise RuntimeError(f"a result of type {value.dtype} cannot be stored in a tensor of type {x.dtype}")
        return _assign(x, value)

    return changed


def _operator(function: Callable[..., Tensor], swapped: bool = False) -> Callable[..., Any]:
    def apply(x: Tensor, y: Any) -> Any:
        y = tensors.tensor(y) if isinstance(y, np.ndarray) else y
        return NotImplemented if not isinstance(y, _OPERANDS) else function(y, x) if swapped else function(x, y)

    return apply


def _promoting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, other: function(*promoted(x, other))


def _with_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **{"axis" if k == "dim" else k: v for k, v in kwargs.items()})


def _to(x: Tensor, *args: Any, non_blocking: bool = False, copy: bool = False, **kwargs: Any) -> Tensor:
    x = x.clone() if copy else x
    for wanted in (*args, *kwargs.values()):
        if isinstance(wanted, Tensor):
            x = cast(tensors.moved(x, tensors.device_of(wanted)), wanted.dtype)
        elif wanted is not None and not isinstance(wanted, bool):
            x = tensors.moved(x, wanted) if isinstance(wanted, (str, int)) else cast(x, wanted)
    return x


def _view(x: Tensor, *shape: Any) -> Tensor:
    if len(shape) == 1 and isinstance(shape[0], type(x.dtype)):
        return paddle.view(x, shape[0])
    return paddle.reshape(x, shape_of(shape))


def _transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return paddle.transpose(x, order)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else paddle.maximum(*promoted(x, min))
    return x if max is None else paddle.minimum(*promoted(x, max))


def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    if p == "fro" or p == 2:
        return paddle.sqrt(paddle.sum(x * x, dim, keepdim=keepdim))
    if abs(p) == float("inf"):
        return (paddle.amax if p > 0 else paddle.amin)(x.abs(), dim, keepdim)
    if p == 0:
        return paddle.sum(cast(x != 0, x.dtype), dim, keepdim=keepdim)
    return paddle.sum(x.abs() ** p, dim, keepdim=keepdim) ** (1 / p)


def _requires_grad(x: Tensor, requires_grad: bool = True) -> Tensor:
    x.stop_gradient = not requires_grad
    return x


def _same(x: Tensor | None, y: Tensor) -> bool:
    """`x.grad /= 2` ends by assigning the gradient to itself, which Paddle 2 would lose."""
    return x is not None and (x.data_ptr(), x.shape, x.strides) == (y.data_ptr(), y.shape, y.strides)


def _set_grad(x: Tensor, value: Tensor | None, setter: Any = Tensor.grad.__set__) -> None:
    if value is None:
        x.clear_gradient(False)
    elif not _same(x.grad, value):
        setter(x, value)


def _set_data(x: Tensor, value: Tensor, setter: Any = Tensor.data.__set__) -> None:
    # Paddle 2 would take the value's flag, and forget the gradient.
    if not _same(x, value):
        stopped, grad = x.stop_gradient, None if x.grad is None else x.grad.detach().clone()
        setter(x, value)
        x.stop_gradient = stopped
        if grad is not None and x.grad is None and grad.shape == x.shape:
            x.grad = grad


def _index(index: Any) -> Any:
    """A slice's limits may be tensors of one element."""
    if isinstance(index, slice):
        return slice(*(n.item() if isinstance(n, Tensor) else n for n in (index.start, index.stop, index.step)))
    return tuple(map(_index, index)) if isinstance(index, tuple) else index


def _rebuild(array: np.ndarray, stop_gradient: bool) -> Tensor:
    return paddle.to_tensor(array, stop_gradient=stop_gradient)


_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": tensors.add,
    "sub": tensors.sub,
    "mul": tensors.mul,
    "truediv": tensors.div,
    "floordiv": lambda x, y: tensors.div(x, y, rounding_mode="floor"),
    "mod": _promoting(paddle.remainder),
    "pow": tensors.pow,
}
_CHANGING: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(tensors, name) for name in ("add", "sub", "mul", "div", "pow")},
    "subtract": tensors.sub,
    "multiply": tensors.mul,
    "divide": tensors.div,
    "floor_divide": _ARITHMETIC["floordiv"],
    "remainder": _ARITHMETIC["mod"],
    "clamp": _clamp,
    "clip": _clamp,
    "neg": operator.neg,
    "abs": paddle.abs,
    "relu": lambda x: _clamp(x, 0) if tensors.kind(x.dtype) < 2 else paddle.nn.functional.relu(x),
    "floor": lambda x: x.clone() if tensors.kind(x.dtype) < 2 else paddle.floor(x),
    "ceil": lambda x: x.clone() if tensors.kind(x.dtype) < 2 else paddle.ceil(x),
    **{name: lambda x, function=getattr(paddle, name): function(*promoted(x, real=True)) for name in _REAL},
    "sigmoid": lambda x: paddle.nn.functional.sigmoid(*promoted(x, real=True)),
}
_METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(tensors, name) for name in ("sum", "mean", "max", "min", "equal", "allclose")},
    **{name: lambda x, dtype=getattr(paddle, dtype): cast(x, dtype) for name, dtype in _CASTS.items()},
    **{
        name: lambda x, other, function=getattr(paddle, name): function(cast(x, paddle.bool), cast(other, paddle.bool))
        for name in ("logical_and", "logical_or", "logical_xor")
    },
    "__str__": printing.text,
    "__repr__": printing.text,
    "__format__": lambda x, spec: format(x.item(), spec) if not x.ndim else format(printing.text(x), spec),
    "__getitem__": lambda x, index: x[_index(index)],
    "__setitem__": lambda x, index, value: x.__setitem__(_index(index), value),
    "__index__": lambda x: operator.index(x.item()),
    "__int__": lambda x: int(x.item()),
    "__float__": lambda x: float(x.item()),
    "to": _to,
    "type_as": lambda x, other: cast(x, other.dtype),
    "numel": lambda x: Size(x.shape).numel(),
    "nelement": lambda x: Size(x.shape).numel(),
    "view": _view,
    "reshape": lambda x, *sizes, shape=None: paddle.reshape(x, shape_of(sizes or [shape])),
    "view_as": lambda x, other: paddle.reshape(x, other.shape),
    "reshape_as": lambda x, other: paddle.reshape(x, other.shape),
    "expand": lambda x, *sizes: paddle.expand(x, shape_of(sizes)),
    "repeat": lambda x, *sizes: paddle.tile(x, shape_of(sizes)),
    "permute": lambda x, *dims: paddle.transpose(x, [dim % x.ndim for dim in shape_of(dims)]),
    "flip": lambda x, *sizes, dims=None: paddle.flip(x, shape_of(sizes or [dims])),
    "flatten": lambda x, start_dim=0, end_dim=-1: paddle.flatten(x, start_dim, end_dim),
    "squeeze": lambda x, *dims, dim=None: paddle.squeeze(x, shape_of(dims) or dim),
    "transpose": _transpose,
    "narrow": tensors.narrow,
    "split": lambda x, split_size, dim=0: tensors.split(x, split_size, dim),
    "chunk": tensors.chunk,
    "unbind": lambda x, dim=0: tuple(paddle.squeeze(piece, dim) for piece in tensors.split(x, 1, dim)),
    "cumsum": lambda x, dim: paddle.cumsum(cast(x, paddle.int64) if tensors.kind(x.dtype) < 2 else x, dim),
    "softmax": lambda x, dim: paddle.nn.functional.softmax(x, dim),
    "norm": _norm,
    "maximum": tensors.max,
    "minimum": tensors.min,
    "index_select": lambda x, dim, index: paddle.index_select(x, index, dim),
    "gather": lambda x, dim, index: paddle.take_along_axis(x, index, dim, broadcast=False),
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: Found(paddle.topk(x, k, dim, largest, sorted)),
    "copy_": lambda x, src, non_blocking=False: _assign(x, src),
    "fill_": _assign,
    "zero_": lambda x: _assign(x, 0),
    "uniform_": lambda x, a=0.0, b=1.0: write(x, paddle.uniform(x.shape, x.dtype, a, b)),
    "requires_grad_": _requires_grad,
    "new_tensor": lambda x, data, **kwargs: tensors.tensor(data, **{"dtype": x.dtype, **kwargs}),
    "new_full": lambda x, size, fill_value, **kwargs: tensors.full(size, fill_value, **{"dtype": x.dtype, **kwargs}),
    **{
        f"new_{name}": lambda x, *sizes, make=getattr(tensors, name), **kw: make(*sizes, **{"dtype": x.dtype, **kw})
        for name in ("zeros", "ones", "empty")
    },
}


def install() -> None:
    # A project may hold several copies of this package.
    if hasattr(Tensor, "_has_torch_methods"):
        return
    Tensor._has_torch_methods = True
    copyreg.pickle(Tensor, lambda x: (_rebuild, (x.numpy(), x.stop_gradient)))
    for name, function in _ARITHMETIC.items():
        method(f"__{name}__", _operator(function))
        method(f"__r{name}__", _operator(function, swapped=True))
        if not hasattr(Tensor, f"__i{name}__"):
            setattr(Tensor, f"__i{name}__", lambda x, y: NotImplemented)
        method(f"__i{name}__", _operator(_in_place(function)))
    for name, function in _COMPARISONS.items():
        method(f"__{name}__", _operator(_promoting(function)))
        method(name, _promoting(function))
    for name, function in _CHANGING.items():
        method(name, function)
        method(f"{name}_", _in_place(function))
    for name, function in {**{name: _with_axis(getattr(paddle, name)) for name in _WITH_AXIS}, **_METHODS}.items():
        method(name, function)
    for name in ("__str__", "__repr__"):
        method(name, lambda dtype: f"torch.{printing.type_name(dtype)}", type(paddle.float32))
    attribute("shape", lambda x: Size(x.shape))
    attribute("size", lambda x: lambda dim=None: Size(x.shape) if dim is None else x.shape[dim])
    attribute("device", tensors.device_of)
    attribute("itemsize", lambda x: x.element_size())
    attribute("nbytes", lambda x: x.element_size() * Size(x.shape).numel())
    attribute("is_cuda", lambda x: x.place.is_gpu_place())
    attribute("requires_grad", lambda x: not x.stop_gradient, _requires_grad)
    attribute("grad", lambda x: None if x.grad is None else x.grad.detach(), _set_grad)
    attribute("data", lambda x: x.detach(), _set_data)
