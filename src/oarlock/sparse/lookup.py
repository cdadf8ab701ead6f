"""Differentiable lookups of plain tensors of ids. Backward pushes."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.ops import registry
from oarlock.sparse import pending
from oarlock.sparse.engine.batch import Keys, Update, as_matrix, is_traced
from oarlock.sparse.table import Table

# Autograd records a call only if an input requires a gradient, and ids never do.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def refuse_copies() -> None:
    """For a table in this process alone that is about to be trained."""
    wrapper = _torch.distributed.active_ddp()
    if wrapper is not None and wrapper.process_group.size() > 1:
        raise UnsupportedError(
            "Under DistributedDataParallel each rank would train its own copy of this table. Share it:"
            " Table(..., servers=sparse.start_servers(0)), or with a number of ranks that only serve."
        )


class Use(NamedTuple):
    """How a module uses its table in one call."""

    table: Table
    padding: int | None
    training: bool
    scale: float  # of this trainer's gradients, in the sum over trainers
    share: float  # and of its shows and clicks

    def push(self, keys: Keys, clicks: Tensor | None, grads: Tensor, *pooling: np.ndarray) -> None:
        table, counts = self.table, None
        sums = keys.sum(as_matrix(grads, table.dim), self.scale, *pooling)
        if table.accessor:
            counts = keys.counts(self.share, 0 if clicks is None else clicks.numpy(force=True).ravel() * self.share)
        pending.add(table, Update(keys.distinct, sums, counts))


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor | None, use: Use, ids: Tensor, clicks: Tensor | None) -> Tensor:
        ctx.use, ctx.keys, ctx.clicks = use, use.table.keys_of(ids, use.padding), clicks
        rows = use.table.home.pull(ctx.keys, use.training, False, True)
        return torch.from_numpy(rows.reshape(*ids.shape, use.table.dim))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor) -> tuple[None, ...]:
        ctx.use.push(ctx.keys, ctx.clicks, grads)
        return None, None, None, None


def rows(use: Use, ids: Tensor, clicks: Tensor | None) -> Tensor:
    """The row of each id. `clicks` has a float for each."""
    if is_traced():
        padding = [] if use.padding is None else [use.padding]
        out = registry.operators["pull_rows"](
            ids, clicks, use.table.dim, use.table.name, padding, use.training, use.scale, use.share
        )
        return out if use.training else out.detach()
    return _Rows.apply(_ANCHOR if use.training else None, use, ids, clicks).to(ids.device)


class _Sums(torch.autograd.Function):
    """Never makes a row for each id: bags are summed from the distinct rows, and gradients straight into them."""

    @staticmethod
    def forward(ctx: Any, anchor: Any, use: Use, ids: Tensor, bounds: Tensor, weights: Any, clicks: Any) -> Tensor:
        keys = use.table.keys_of(ids, use.padding)
        distinct = torch.from_numpy(use.table.home.pull(keys, use.training, False, False))
        places = torch.from_numpy(keys.inverse)
        if use.padding is not None:
            distinct, places = F.pad(distinct, (0, 0, 1, 0)), places + 1
        ctx.use, ctx.keys, ctx.clicks = use, keys, clicks
        ctx.save_for_backward(bounds, weights, *((distinct, places) if ctx.needs_input_grad[4] else ()))
        if not len(places):
            return distinct.new_zeros(len(bounds) - 1, use.table.dim)
        return F.embedding_bag(
            places, distinct, bounds.int(), mode="sum", per_sample_weights=weights, include_last_offset=True
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        bounds, weights, *looked_up = ctx.saved_tensors
        bags = np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), np.diff(bounds.numpy()))
        if ctx.use.training:
            ctx.use.push(ctx.keys, ctx.clicks, grads, bags, *(() if weights is None else (weights.numpy(force=True),)))
        weight_grads = (looked_up[0][looked_up[1]] * grads[torch.from_numpy(bags)]).sum(1) if looked_up else None
        return None, None, None, None, weight_grads, None


def bag_of_each_id(bounds: Tensor, count: int) -> Tensor:
    return torch.searchsorted(bounds, torch.arange(count, device=bounds.device), right=True) - 1


def sums(use: Use, ids: Tensor, bounds: Tensor, weights: Tensor | None, clicks: Tensor | None) -> Tensor:
    """The weighted sum of each bag of the flat `ids`. `bounds` run from 0 to their number."""
    if is_traced():
        each = rows(use, ids, clicks) if weights is None else rows(use, ids, clicks) * weights.unsqueeze(1)
        return each.new_zeros(len(bounds) - 1, use.table.dim).index_add(0, bag_of_each_id(bounds, len(ids)), each)
    weights = None if weights is None else weights.cpu().contiguous()
    return _Sums.apply(_ANCHOR if use.training else None, use, ids, bounds.cpu(), weights, clicks).to(ids.device)
