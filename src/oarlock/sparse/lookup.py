"""Differentiable lookups of plain tensors of ids. Backward pushes."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from oarlock import _torch
from oarlock.ops import registry
from oarlock.sparse import pending
from oarlock.sparse.engine.batch import Keys, Update, as_matrix, is_traced
from oarlock.sparse.stand_in import Uncomputed
from oarlock.sparse.table import Table

# A dummy input beside the table's parameter. Only RPC's backward, which asks for every leaf's gradient, asks for its.
with torch.inference_mode(False):
    _REQUIRES_GRAD = torch.empty(0, device="cpu", requires_grad=True)


class LookupOptions(NamedTuple):
    """The table and settings of one lookup."""

    table: Table
    padding: int | None
    create: bool
    scale: float  # of this trainer's gradients, in the sum over trainers
    share: float  # and of its shows and clicks

    def push(self, keys: Keys, clicks: Tensor | None, grads: Tensor, *pooling: np.ndarray) -> None:
        table, counts = self.table, None
        sums = keys.sum(as_matrix(grads, table.dim), self.scale, *pooling)
        if table.accessor:
            counts = keys.counts(self.share, 0 if clicks is None else clicks.numpy(force=True).ravel() * self.share)
        pending.add(table, Update(keys.distinct, sums, counts))


def _leaves(table: Table) -> tuple[Tensor | None, Tensor | None]:
    return (table.proxy, _REQUIRES_GRAD) if table.proxy.requires_grad else (None, None)


def _backward(ctx: Any, grads: Tensor, *pooling: np.ndarray) -> Tensor | None:
    """Push, unless this is an `autograd.grad`, or a backward pass for other inputs. Returns the parameter's result."""
    if not ctx.needs_input_grad[0]:
        return None
    (proxy, _), (dummy, _), *_ = ctx.next_functions
    if _torch.autograd.accumulates(proxy) or _torch.autograd.is_asked_for(dummy):
        ctx.options.push(ctx.keys, ctx.clicks, grads, *pooling)
        return None
    # The sum of two lookups' results would be a plain tensor.
    if _torch.autograd.is_asked_for(proxy) and pending.is_first_to_ask(ctx.options.table):
        return torch.empty_like(ctx.options.table.proxy).as_subclass(Uncomputed)
    return None


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, proxy: Any, dummy: Any, options: LookupOptions, ids: Tensor, clicks: Tensor | None) -> Tensor:
        ctx.options, ctx.keys, ctx.clicks = options, options.table.keys_of(ids, options.padding), clicks
        rows = options.table.backend.pull(ctx.keys, options.create, False, True)
        return torch.from_numpy(rows.reshape(*ids.shape, options.table.dim))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grads), None, None, None, None


def rows(options: LookupOptions, ids: Tensor, clicks: Tensor | None) -> Tensor:
    """The row of each id. `clicks` has a float for each."""
    if is_traced():
        padding = [] if options.padding is None else [options.padding]
        out = registry.operators["pull_rows"](
            ids, clicks, options.table.dim, options.table.name, padding, options.create, options.scale, options.share
        )
        pending.watch_traced(options.table, out)
        return out
    return _Rows.apply(*_leaves(options.table), options, ids, clicks).to(ids.device)


class _Sums(torch.autograd.Function):
    """Never makes a row for each id: bags are summed from the distinct rows, and gradients straight into them."""

    @staticmethod
    def forward(
        ctx: Any, proxy: Any, dummy: Any, options: LookupOptions, ids: Tensor, bounds: Tensor, weights: Any, clicks: Any
    ) -> Tensor:
        keys = options.table.keys_of(ids, options.padding)
        distinct = torch.from_numpy(options.table.backend.pull(keys, options.create, False, False))
        places = torch.from_numpy(keys.inverse)
        if options.padding is not None:
            distinct, places = F.pad(distinct, (0, 0, 1, 0)), places + 1
        ctx.options, ctx.keys, ctx.clicks = options, keys, clicks
        ctx.save_for_backward(bounds, weights, *((distinct, places) if ctx.needs_input_grad[5] else ()))
        if not len(places):
            return distinct.new_zeros(len(bounds) - 1, options.table.dim)
        return F.embedding_bag(
            places, distinct, bounds.int(), mode="sum", per_sample_weights=weights, include_last_offset=True
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        bounds, weights, *looked_up = ctx.saved_tensors
        bags = np.repeat(np.arange(len(bounds) - 1, dtype=np.int32), np.diff(bounds.numpy()))
        own = _backward(ctx, grads, bags, *(() if weights is None else (weights.numpy(force=True),)))
        weight_grads = (looked_up[0][looked_up[1]] * grads[torch.from_numpy(bags)]).sum(1) if looked_up else None
        return own, None, None, None, None, weight_grads, None


def bag_of_each_id(bounds: Tensor, count: int) -> Tensor:
    return torch.searchsorted(bounds, torch.arange(count, device=bounds.device), right=True) - 1


def sums(options: LookupOptions, ids: Tensor, bounds: Tensor, weights: Tensor | None, clicks: Tensor | None) -> Tensor:
    """The weighted sum of each bag of the flat `ids`. `bounds` run from 0 to their number."""
    if is_traced():
        each = rows(options, ids, clicks) if weights is None else rows(options, ids, clicks) * weights.unsqueeze(1)
        return each.new_zeros(len(bounds) - 1, options.table.dim).index_add(0, bag_of_each_id(bounds, len(ids)), each)
    weights = None if weights is None else weights.cpu().contiguous()
    return _Sums.apply(*_leaves(options.table), options, ids, bounds.cpu(), weights, clicks).to(ids.device)
