"""Differentiable lookups of plain tensors of ids. Backward pushes."""

import itertools
from collections.abc import Callable, Sequence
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
from oarlock.sparse.errors import TableError
from oarlock.sparse.reading.fetched import Fetched, upload
from oarlock.sparse.stand_in import Uncomputed

# A dummy input beside the table's parameter. Only RPC's backward, which asks for every leaf's gradient, asks for its.
with torch.inference_mode(False):
    _REQUIRES_GRAD = torch.empty(0, device="cpu", requires_grad=True)


class LookupOptions(NamedTuple):
    """The table and settings of one lookup."""

    table: Any  # a Table, or any Source if it has no gradient
    padding: int | None
    create: bool = False
    scale: float = 1.0  # of this trainer's gradients, in the sum over trainers
    share: float = 1.0  # and of its shows and clicks
    only_reads: bool = False  # the table is served, or the program is being exported

    def push(self, keys: Keys, clicks: Tensor | None, grads: Tensor, *pooling: np.ndarray) -> None:
        self.push_sums(keys, clicks, keys.sum(as_matrix(grads, self.table.dim), self.scale, *pooling))

    def push_sums(self, keys: Keys, clicks: Tensor | None, sums: np.ndarray) -> None:
        counts = None
        if self.table.accessor:
            counts = keys.counts(self.share, 0 if clicks is None else clicks.numpy(force=True).ravel() * self.share)
        pending.add(self.table, Update(keys.distinct, sums, counts))

    @property
    def leaves(self) -> tuple[Tensor | None, Tensor | None]:
        proxy = self.table.proxy
        return (proxy, _REQUIRES_GRAD) if proxy.requires_grad and not self.only_reads else (None, None)

    @property
    def paddings(self) -> list[int]:
        return [] if self.padding is None else [self.padding]


def _backward(ctx: Any, push: Callable[[], None]) -> Tensor | None:
    """Push, unless this is an `autograd.grad`, or a backward pass for other inputs. Returns the parameter's result."""
    if not ctx.needs_input_grad[0]:
        return None
    (proxy, _), (dummy, _), *_ = ctx.next_functions
    if _torch.autograd.accumulates(proxy) or _torch.autograd.is_asked_for(dummy):
        push()
        return None
    # The sum of two lookups' results would be a plain tensor.
    if _torch.autograd.is_asked_for(proxy) and pending.is_first_to_ask(ctx.options.table):
        return torch.empty_like(ctx.options.table.proxy).as_subclass(Uncomputed)
    return None


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, proxy: Any, dummy: Any, options: LookupOptions, ids: Tensor, clicks: Tensor | None) -> Tensor:
        ctx.options, ctx.clicks = options, clicks
        ctx.keys, rows = options.table.look_up(ids, options.padding, options.create)
        # A view that is made here could not be written to.
        return torch.from_numpy(rows.numpy().reshape(*ids.shape, options.table.dim))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, lambda: ctx.options.push(ctx.keys, ctx.clicks, grads)), None, None, None, None


class _Distinct(torch.autograd.Function):
    """Stands on the host for distinct rows that are on a device, so that they are pushed by the thread of backward."""

    @staticmethod
    def forward(ctx: Any, proxy: Any, dummy: Any, options: LookupOptions, keys: Keys, clicks: Tensor | None) -> Tensor:
        ctx.options, ctx.keys, ctx.clicks = options, keys, clicks
        return torch.empty((), dtype=torch.float32, device="cpu").expand(len(keys.distinct), options.table.dim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        sums = as_matrix(grads, ctx.options.table.dim) * np.float32(ctx.options.scale)
        return _backward(ctx, lambda: ctx.options.push_sums(ctx.keys, ctx.clicks, sums)), None, None, None, None


class _Arrived(torch.autograd.Function):
    """Joins rows that are on the device already to their stand-in on the host."""

    @staticmethod
    def forward(ctx: Any, on_host: Tensor, fetched: Fetched) -> Tensor:
        return fetched.rows.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, None]:
        return grads.cpu(), None


def _on_device(options: LookupOptions, ids: Tensor, clicks: Tensor | None, device: torch.device) -> Fetched:
    """Torch's own operators repeat or pool these rows, and sum their gradients by id before those leave the device."""
    fetched = options.table.fetch(ids, options.padding, options.create, device)
    on_host = _Distinct.apply(*options.leaves, options, fetched.keys, clicks)
    return fetched._replace(rows=_Arrived.apply(on_host, fetched))


def _traced_rows(options: LookupOptions, ids: Tensor, clicks: Tensor | None) -> Tensor:
    table = options.table
    if options.only_reads:
        return table.read_traced(ids, options.padding)
    out = registry.operators["pull_rows"](
        ids, clicks, table.dim, table.name, options.paddings, options.create, options.scale, options.share
    )
    pending.watch_traced(table, out)
    return out


def _to(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device.type != "cpu")


def rows(options: LookupOptions, ids: Tensor, clicks: Tensor | None) -> Tensor:
    """The row of each id. `clicks` has a float for each."""
    device = options.table.device_for(ids)
    if is_traced():
        return _to(_traced_rows(options, ids, clicks), device)
    if device.type == "cpu":
        return _Rows.apply(*options.leaves, options, ids, clicks)
    places, distinct = _on_device(options, ids, clicks, device).padded()
    return F.embedding(places.view(ids.shape), distinct)


class _Sums(torch.autograd.Function):
    """Never makes a row for each id: bags are summed from the distinct rows, and gradients straight into them."""

    @staticmethod
    def forward(
        ctx: Any, proxy: Any, dummy: Any, options: LookupOptions, ids: Tensor, bounds: Tensor, weights: Any, clicks: Any
    ) -> Tensor:
        fetched = options.table.fetch(ids, options.padding, options.create, ids.device)
        keys = fetched.keys
        places, distinct = (fetched.places, fetched.rows) if options.padding is None else fetched.padded()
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
        pooling = (bags,) if weights is None else (bags, weights.numpy(force=True))
        own = _backward(ctx, lambda: ctx.options.push(ctx.keys, ctx.clicks, grads, *pooling))
        weight_grads = (looked_up[0][looked_up[1]] * grads[torch.from_numpy(bags)]).sum(1) if looked_up else None
        return own, None, None, None, None, weight_grads, None


def bag_of_each_id(bounds: Tensor, count: int) -> Tensor:
    return torch.searchsorted(bounds, torch.arange(count, device=bounds.device), right=True) - 1


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].reshape(-1) if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])


def _bounds(ids: Sequence[Tensor], starts: Sequence[Tensor]) -> Tensor:
    """From 0 to the number of ids, over all slots."""
    before = [0, *itertools.accumulate(slot.shape[0] for slot in ids)]
    shifted = [own + count for own, count in zip(starts, before, strict=False)]
    return torch.cat([*shifted, starts[0].new_full((1,), before[-1])])


def _check_bounds(bounds: np.ndarray, ids: Sequence[Tensor], starts: Sequence[Tensor]) -> None:
    counts, firsts = [len(slot) for slot in ids], np.cumsum([0, *map(len, starts)])
    if (bounds[1:] < bounds[:-1]).any() or (bounds[firsts] != np.cumsum([0, *counts])).any():
        most = f"{counts[0]}, the number of ids" if len(counts) == 1 else f"the number of ids in their slot: {counts}"
        raise TableError(f"EmbeddingBag: offsets must start at 0 and rise to at most {most}.")


def _sums(options: LookupOptions, ids: Tensor, bounds: Tensor, weights: Any, clicks: Any, device: Any) -> Tensor:
    bags, dim = bounds.shape[0] - 1, options.table.dim
    weights = None if weights is None else _to(weights, device).contiguous()
    if is_traced():
        each = _to(_traced_rows(options, ids, clicks), device)
        each = each if weights is None else each * weights.unsqueeze(1)
        return each.new_zeros(bags, dim).index_add(0, _to(bag_of_each_id(bounds, ids.shape[0]), device), each)
    if device.type == "cpu":
        return _Sums.apply(*options.leaves, options, ids, bounds, weights, clicks)
    places, distinct = _on_device(options, ids, clicks, device).padded()
    if not len(places):  # zeros, through which backward still reaches the table and the weights
        return distinct.repeat(bags, 1) if weights is None else distinct.repeat(bags, 1) + weights.sum()
    starts = upload(bounds.numpy()[:-1].astype(np.int32), device)
    return F.embedding_bag(places, distinct, starts, mode="sum", per_sample_weights=weights)


def pooled(
    options: LookupOptions,
    ids: Sequence[Tensor],
    starts: Sequence[Tensor],
    weights: Tensor | None,
    clicks: Tensor | None,
    mean: bool,
    device: torch.device,
) -> Sequence[Tensor]:
    """Each slot's bags, from its flat ids and their starts. `weights` are by id, and `clicks` by bag."""
    table = options.table
    if _torch.dispatch.is_exporting():
        weights = None if weights is None else _to(weights, ids[0].device)
        parts = registry.operators["read_bags"](ids, starts, weights, table.binding, table.dim, options.paddings, mean)
        return [_to(part, device) for part in parts]
    flat, bounds = joined(ids), _bounds(ids, starts)
    if not is_traced():
        flat, bounds = flat.cpu(), bounds.cpu()
        _check_bounds(bounds.numpy(), ids, starts)
    if clicks is not None:
        clicks = _to(clicks, bounds.device)[bag_of_each_id(bounds, flat.shape[0])]
    result = _sums(options, flat, bounds, weights, clicks, device)
    if mean:
        if options.padding is not None:
            bounds = F.pad((flat != options.padding).cumsum(0), (1, 0))[bounds]
        result = result / _to(bounds.diff().clamp(min=1).unsqueeze(1), device)
    return result.split([own.shape[0] for own in starts]) if len(starts) > 1 else [result]
