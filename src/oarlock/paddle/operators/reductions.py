"""Sums, extremes, norms, scans and sorting."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from oarlock.paddle.interpreter.values import Ints, Known
from oarlock.paddle.operators.arithmetic import SIZES, whole_numbers
from oarlock.paddle.table import folds, op


def _axes(x: Tensor, axis: Ints, everything: bool = False) -> list[int]:
    return list(range(x.dim()) if everything or not axis else axis)


def _product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    for axis in sorted({axis % max(x.dim(), 1) for axis in axes}, reverse=True):
        x = x.prod(axis, keepdim, dtype=x.dtype)
    return x


def _mean(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return x.mean(axes, keepdim) if x.is_floating_point() else x.double().mean(axes, keepdim).to(x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "sum": torch.sum,
    "mean": _mean,
    "prod": _product,
    "max": torch.amax,
    "min": torch.amin,
    "amax": torch.amax,
    "amin": torch.amin,
    "all": torch.all,
    "any": torch.any,
}


def _add_reduction(name: str, function: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    @op(f"reduce_{name}(X, dim, keepdim=keep_dim, dtype=out_dtype)", pir=name, ignores="in_dtype")
    def reduction(
        x: Tensor, axis: Ints = (), *, keepdim: bool = False, reduce_all: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = function(x if dtype is None else x.to(dtype), _axes(x, axis, reduce_all), keepdim)
        return out if dtype is None else out.to(dtype)

    return reduction


_ADDED = {name: _add_reduction(name, function) for name, function in _REDUCTIONS.items()}


@folds(_ADDED["prod"])
def _(x: Known, keepdim: bool = False, dtype: torch.dtype | None = None, **_: object) -> Known | None:
    fits = x.dtype in SIZES and dtype in (None, x.dtype)
    return whole_numbers([math.prod(x.items)], x.dtype, x.scalar or not keepdim) if fits else None


@op("mean", pir="mean_all")
def mean_all(x: Tensor) -> Tensor:
    return x.mean()


@op("logsumexp")
def logsumexp(x: Tensor, *, axis: Ints = (), keepdim: bool = False, reduce_all: bool = False) -> Tensor:
    return torch.logsumexp(x, _axes(x, axis, reduce_all), keepdim)


@op("p_norm")
def p_norm(
    x: Tensor,
    *,
    porder: float = 2.0,
    axis: int = -1,
    epsilon: float = 0.0,
    keepdim: bool = False,
    asvector: bool = False,
) -> Tensor:
    # Paddle uses epsilon only to keep the gradient at zero finite, as torch does by itself.
    return torch.linalg.vector_norm(x, porder, None if asvector else axis, keepdim)


@op("frobenius_norm(X, dim)", ignores="in_dtype")
def frobenius_norm(
    x: Tensor, axis: Ints = (), *, keep_dim: bool = False, reduce_all: bool = False, out_dtype: Literal[-1] = -1
) -> Tensor:
    return torch.linalg.vector_norm(x, 2, _axes(x, axis, reduce_all), keep_dim)


@op("norm -> Out, Norm")
def l2_normalize(x: Tensor, *, axis: int, epsilon: float = 1e-10) -> tuple[Tensor, Tensor]:
    norm = (x.square().sum(axis, keepdim=True) + epsilon).sqrt()
    return x / norm, norm


@op("dist(X, Y)")
def distance(x: Tensor, y: Tensor, *, p: float = 2.0) -> Tensor:
    return torch.linalg.vector_norm(x - y, p)


@op("squared_l2_norm")
def squared_l2_norm(x: Tensor) -> Tensor:
    return (x.coalesce().values() if x.is_sparse else x).square().sum().reshape(1)


@op("l1_norm", pir=None)
def l1_norm(x: Tensor) -> Tensor:
    return x.abs().sum()


@op("clip_by_norm")
def clip_by_norm(x: Tensor, *, max_norm: float) -> Tensor:
    return x * (max_norm / squared_l2_norm(x)[0].sqrt().clamp(min=max_norm))


def _add_position(name: str, function: Callable[..., Tensor]) -> None:
    @op(f"arg_{name}(X, axis)", pir=f"arg{name}")
    def position(
        x: Tensor, axis: int, *, keepdims: bool = False, flatten: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        return function(x, None if flatten else axis, keepdims).to(dtype or torch.int64)


_add_position("max", torch.argmax)
_add_position("min", torch.argmin)


@op("argsort -> Out, Indices", ignores="stable")
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return torch.sort(x, dim=axis, descending=descending, stable=True)


@op("top_k top_k_v2(X, K|k) -> Out, Indices", pir="topk", ignores="sorted")
def top_k(x: Tensor, k: int = 1, *, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    # Among equal values Paddle takes the first, which torch.topk does not promise.
    values, indices = argsort(x, axis=axis, descending=largest)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)


@op("searchsorted(SortedSequence, Values)")
def searchsorted(ordered: Tensor, values: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return torch.searchsorted(ordered.contiguous(), values.contiguous(), out_int32=out_int32, right=right)


@op("cumsum(X, axis)")
def cumsum(
    x: Tensor, axis: int = -1, *, flatten: bool = False, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    if flatten:
        x, axis = x.reshape(-1), 0
    if reverse:
        return cumsum(x.flip(axis), axis, exclusive=exclusive).flip(axis)
    if exclusive:
        x = torch.cat([torch.zeros_like(x.narrow(axis, 0, 1)), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return torch.cumsum(x, axis, dtype=x.dtype)


@op("cumprod")
def cumprod(x: Tensor, *, dim: int, exclusive: Literal[False] = False, reverse: Literal[False] = False) -> Tensor:
    return torch.cumprod(x, dim, dtype=x.dtype)


@op("logcumsumexp")
def logcumsumexp(
    x: Tensor,
    *,
    axis: int = -1,
    flatten: bool = False,
    exclusive: Literal[False] = False,
    reverse: Literal[False] = False,
) -> Tensor:
    return x.reshape(-1).logcumsumexp(0) if flatten else x.logcumsumexp(axis)


@op("cummax(x) -> out, indices")
def cummax(x: Tensor, *, axis: int = -1, dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
    values, indices = x.cummax(axis)
    return values, indices.to(dtype)


@op("cummin(x) -> out, indices")
def cummin(x: Tensor, *, axis: int = -1, dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
    values, indices = x.cummin(axis)
    return values, indices.to(dtype)


@op("kthvalue -> Out, Indices")
def kthvalue(x: Tensor, *, k: int = 1, axis: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.kthvalue(k, axis, keepdim)


@op(None, pir="median")
def median(x: Tensor, *, axis: Ints = (), keepdim: bool = True, mode: Literal["avg"] = "avg") -> Tensor:
    (only,) = axis if axis else (None,)
    return torch.quantile(x if x.is_floating_point() else x.float(), 0.5, only, keepdim, interpolation="midpoint")


@op("unique -> Out, Indices, Index, Counts", ignores="return_index return_inverse return_counts")
def unique(
    x: Tensor, *, is_sorted: Literal[True], axis: Ints = (), dtype: torch.dtype = torch.int64
) -> tuple[Tensor, ...]:
    values, inverse, counts = torch.unique(x if axis else x.reshape(-1), True, True, True, axis[0] if axis else None)
    positions = torch.arange(inverse.shape[0], device=x.device)
    first = torch.zeros_like(counts).scatter_reduce(0, inverse, positions, "amin", include_self=False)
    return values, first.to(dtype), inverse.to(dtype), counts.to(dtype)


@op("bincount(X, Weights, minlength)")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    return torch.bincount(x, weights, minlength)


@op("trace(Input)")
def trace(x: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return x.diagonal(offset, axis1, axis2).sum(-1, dtype=x.dtype)
