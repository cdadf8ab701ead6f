"""Operators on variable-length sequences (LoD): rows back to back, with the offset at which each sequence starts."""

from typing import Literal

import torch
from torch import Tensor

from oarlock.errors import UnsupportedError
from oarlock.paddle.interpreter.values import Tensors, number
from oarlock.paddle.table import op


def sequence_of_each_row(offsets: Tensor, rows: int) -> Tensor:
    return torch.searchsorted(offsets[1:], torch.arange(rows, device=offsets.device), right=True)


def _column(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.dim() - 1))


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).long()


def _totals(x: Tensor, owners: Tensor, count: int) -> Tensor:
    return x.new_zeros(count, *x.shape[1:]).index_add(0, owners, x)


def _largest(x: Tensor, owners: Tensor, count: int) -> Tensor:
    start = x.new_full((count, *x.shape[1:]), -torch.inf)
    return start.scatter_reduce(0, _column(owners, x).expand(x.shape), x, "amax")


@op("sequence_pool(X, lod(X))", pir=None)
def sequence_pool(
    x: Tensor,
    offsets: Tensor,
    *,
    pooltype: Literal["SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"] = "AVERAGE",
    pad_value: float = 0.0,
) -> Tensor:
    lengths, owners, count = _column(offsets.diff(), x), sequence_of_each_row(offsets, x.shape[0]), offsets.shape[0] - 1
    if pooltype in ("FIRST", "LAST"):
        # The extra row is what an empty sequence at either end picks.
        out = torch.cat([x, x.new_zeros(1, *x.shape[1:])])[offsets[:-1] if pooltype == "FIRST" else offsets[1:] - 1]
    elif pooltype == "MAX":
        out = _largest(x, owners, count)
    else:
        out = _totals(x, owners, count)
        if pooltype != "SUM":
            out = out / lengths.clamp(min=1).to(x.dtype) ** (1 if pooltype == "AVERAGE" else 0.5)
    return out.masked_fill(lengths == 0, pad_value)


@op("sequence_softmax(X, lod(X))", pir=None)
def sequence_softmax(x: Tensor, offsets: Tensor) -> Tensor:
    owners, count = sequence_of_each_row(offsets, x.shape[0]), offsets.shape[0] - 1
    powers = (x - _largest(x.detach(), owners, count)[owners]).exp()
    return powers / _totals(powers, owners, count)[owners]


@op("sequence_reverse(X, lod(X)) -> Y", pir=None)
def sequence_reverse(x: Tensor, offsets: Tensor) -> Tensor:
    ends = (offsets[:-1] + offsets[1:] - 1)[sequence_of_each_row(offsets, x.shape[0])]
    return x[ends - torch.arange(x.shape[0], device=x.device)]


@op("sequence_expand sequence_expand_as(X, Y, lod(Y)) -> Out, lod(Out)", pir=None)
def sequence_expand(x: Tensor, y: Tensor, offsets: Tensor, *, ref_level: Literal[-1, 0] = -1) -> tuple[Tensor, Tensor]:
    if x.shape[0] != offsets.shape[0] - 1:
        raise UnsupportedError("sequence_expand is translated only for an input with one row for each sequence.")
    return x[sequence_of_each_row(offsets, y.shape[0])], offsets


@op("sequence_concat(X, lod(X)) -> Out, lod(Out)", pir=None)
def sequence_concat(xs: Tensors, offsets: Tensors) -> tuple[Tensor, Tensor]:
    owners = torch.cat([sequence_of_each_row(starts, x.shape[0]) for x, starts in zip(xs, offsets, strict=True)])
    return torch.cat(list(xs))[owners.argsort(stable=True)], torch.stack(list(offsets)).sum(0)


@op("sequence_pad(X, lod(X), PadValue) -> Out, Length", pir=None)
def sequence_pad(x: Tensor, offsets: Tensor, value: Tensor, *, padded_length: int = -1) -> tuple[Tensor, Tensor]:
    lengths, owners = offsets.diff(), sequence_of_each_row(offsets, x.shape[0])
    shape = (lengths.shape[0], number(lengths.max()) if padded_length < 0 else padded_length, *x.shape[1:])
    places = torch.arange(x.shape[0], device=x.device) - offsets[owners]
    return value.to(x.dtype).expand(shape).contiguous().index_put((owners, places), x), lengths


@op("sequence_unpad(X, Length) -> Out, lod(Out)", pir=None)
def sequence_unpad(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    rows = x[torch.arange(x.shape[1], device=x.device) < lengths.reshape(-1, 1)]
    return rows.unsqueeze(1) if x.dim() == 2 else rows, _offsets(lengths.reshape(-1))


@op("sequence_conv(X, lod(X), Filter)", pir=None)
def sequence_conv(
    x: Tensor,
    offsets: Tensor,
    weight: Tensor,
    *,
    contextLength: int,
    contextStart: int = 0,
    contextStride: Literal[1] = 1,
    paddingTrainable: Literal[False] = False,
) -> Tensor:
    owners = sequence_of_each_row(offsets, x.shape[0]).unsqueeze(1)
    window = torch.arange(contextStart, contextStart + contextLength, device=x.device)
    rows = torch.arange(x.shape[0], device=x.device).unsqueeze(1) + window
    outside = (rows < offsets[owners]) | (rows >= offsets[owners + 1])
    return x[rows.masked_fill(outside, 0)].masked_fill(outside.unsqueeze(-1), 0).flatten(1) @ weight
