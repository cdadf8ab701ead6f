"""Functions of one tensor, element by element, and activations."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.paddle.interpreter.values import Scalar
from oarlock.paddle.table import op

_KEEP_DTYPE = "abs sign relu floor ceil trunc square isnan isinf isfinite"
_MAKE_FLOAT = """sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp expm1 log log2 log10 log1p sqrt rsqrt
    reciprocal erf erfinv sigmoid lgamma digamma"""
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name) for name in f"{_KEEP_DTYPE} {_MAKE_FLOAT} bitwise_not".split()},
    "isnan_v2": torch.isnan,
    "isinf_v2": torch.isinf,
    "isfinite_v2": torch.isfinite,
    "silu": F.silu,
    "softsign": F.softsign,
    "logsigmoid": F.logsigmoid,
    "tanh_shrink": F.tanhshrink,
}


def _add_unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    # The legacy isnan, isinf and isfinite reduce to one value; their _v2 forms are PIR's.
    @op(None if name in ("isnan", "isinf", "isfinite") else name, pir=name)
    def unary(x: Tensor) -> Tensor:
        return function(x)


for _name, _function in _UNARY.items():
    _add_unary(_name, _function)


@op("round")
def round_(x: Tensor, *, decimals: int = 0, version: int) -> Tensor:
    if version >= 3000000 or not x.is_floating_point():
        return torch.round(x, decimals=decimals) if decimals else torch.round(x)
    whole = torch.trunc(x)  # Paddle 2 rounds halves away from zero
    return whole + torch.trunc((x - whole) * 2)


@op("pow(X, y=FactorTensor|factor)")
def power(x: Tensor, *, y: Scalar = 1.0) -> Tensor:
    return torch.pow(x, y if x.is_floating_point() or isinstance(y, Tensor) else int(y))


@op("clip(X, Min|min, Max|max)")
def clip(x: Tensor, min: Scalar, max: Scalar) -> Tensor:
    def bound(value: Scalar) -> Scalar:
        if isinstance(value, Tensor):
            return value.to(x.dtype)
        # An absent bound is written as the largest float32, which other dtypes cannot hold.
        limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
        return type(limits.max)(sorted([limits.min, value, limits.max])[1])

    return x.clamp(min=bound(min)).clamp(max=bound(max))


@op("logit")
def logit(x: Tensor, *, eps: float = 1e-6) -> Tensor:
    return torch.logit(x, eps or None)


@op("stanh")
def scaled_tanh(x: Tensor, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Tensor:
    return scale_b * torch.tanh(scale_a * x)


@op("relu6")
def relu6(x: Tensor, *, threshold: float = 6.0) -> Tensor:
    return F.hardtanh(x, 0.0, threshold)


@op("brelu", pir="hardtanh")
def hardtanh(x: Tensor, *, t_min: float = 0.0, t_max: float = 24.0) -> Tensor:
    return F.hardtanh(x, t_min, t_max)


@op("leaky_relu(X, negative_slope=alpha)")
def leaky_relu(x: Tensor, *, negative_slope: float = 0.02) -> Tensor:
    return F.leaky_relu(x, negative_slope)


@op("prelu(X, Alpha)")
def prelu(
    x: Tensor,
    alpha: Tensor,
    *,
    mode: Literal["all", "channel", "element"] = "all",
    data_format: Literal["NCHW", "NHWC"] = "NCHW",
) -> Tensor:
    if mode == "element":
        return torch.where(x > 0, x, x * alpha.reshape(x.shape[1:]))
    if mode == "channel" and data_format == "NHWC":
        return torch.where(x > 0, x, x * alpha.reshape(-1))
    return F.prelu(x, alpha.reshape(-1))


@op("thresholded_relu")
def thresholded_relu(x: Tensor, *, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    return F.threshold(x, threshold, value)


@op("elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@op("celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@op("selu")
def selu(x: Tensor, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Tensor:
    return scale * F.elu(x, alpha)


@op("gelu")
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


@op("swish")
def swish(x: Tensor, *, beta: Literal[1] = 1) -> Tensor:
    return F.silu(x)


@op(None, pir="swiglu")
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    gate, value = x.chunk(2, -1) if y is None else (x, y)
    return F.silu(gate) * value


@op("mish(X, threshold)")
def mish(x: Tensor, lambda_: float = 20.0) -> Tensor:
    return x * torch.tanh(F.softplus(x, threshold=lambda_))


@op("hard_sigmoid", pir="hardsigmoid")
def hardsigmoid(x: Tensor, *, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    return (x * slope + offset).clamp(0, 1)


@op("hard_swish", pir="hardswish")
def hardswish(x: Tensor, *, threshold: Literal[6] = 6, scale: Literal[6] = 6, offset: Literal[3] = 3) -> Tensor:
    return F.hardswish(x)


@op("hard_shrink", pir="hardshrink")
def hardshrink(x: Tensor, *, threshold: float = 0.5) -> Tensor:
    return F.hardshrink(x, threshold)


@op("softshrink(X, threshold=lambda)")
def softshrink(x: Tensor, *, threshold: float = 0.5) -> Tensor:
    return F.softshrink(x, threshold)


@op("softplus")
def softplus(x: Tensor, *, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return F.softplus(x, beta, threshold)


@op("softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return F.softmax(x, axis)


@op("log_softmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return F.log_softmax(x, axis)


@op("maxout")
def maxout(x: Tensor, *, groups: int, axis: int = 1) -> Tensor:
    axis %= x.dim()
    return x.unflatten(axis, (-1, groups)).amax(axis + 1)
