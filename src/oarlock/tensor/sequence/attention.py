"""`scaled_dot_product_attention` over a split sequence. The result is split as the queries are.

Where the ranks divide the heads, they exchange the sequence for heads (Ulysses), and run torch's own kernel with any
mask. Where they do not, keys and values go round a ring.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import _torch
from oarlock.layout import FANNED, REPLICATE, Layout, Shard
from oarlock.tensor.dispatch.local_kernels import Site
from oarlock.tensor.dispatch.op_plan import OpPlan, PlanRequest
from oarlock.tensor.generators import seeded_by_shard
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.sequence import layouts
from oarlock.tensor.sequence.exchange import Exchange, Ring, runs_of
from oarlock.tensor.sequence.ring_attention import RingAttention, dealt


def plan(request: PlanRequest) -> OpPlan | None:
    call = request.reading.call
    query, key, _, *masks = layouts.operand_layouts(request)
    axes = layouts.axes_of(query, -2)
    if not axes:
        axes = [axis for axis in layouts.axes_of(key, -2) if query.placements[axis] == REPLICATE]
    elif not call["is_causal"] and not any(isinstance(key.placements[axis], Shard) for axis in axes):
        return None  # each rank has all the keys already
    if not axes or (call["is_causal"] and masks) or call.out.numel() == 0:
        return None
    if (rest := layouts.solve_rest(request, axes, whole_dims=2)) is None:
        return None
    inputs, output = [layouts.split(at, axes, -2) for at in rest[0][:3]], layouts.split(rest[1], axes, -2)
    if any(at.has_empty_shard or 0 in at.shape for at in inputs):
        return None
    if _divides_heads(inputs, math.prod(output.mesh.shape[axis] for axis in axes)):
        inputs += [_by_head(mask, axes) for mask in rest[0][3:]]
        return layouts.plan_with(request, inputs, output, functools.partial(_by_heads, inputs, axes))
    inputs += [layouts.split_rows(mask, axes) for mask in rest[0][3:]]
    return layouts.plan_with(request, inputs, output, functools.partial(_round_ring, inputs, axes))


def _heads(layout: Layout) -> int:
    """Those on each rank, or 0 if ranks have different numbers."""
    if len(layout.shape) < 3:
        return 0
    most = layout.local_shape((0,) * layout.mesh.ndim)[-3]
    is_even = most * math.prod(layout.mesh.shape[axis] for axis in layouts.axes_of(layout, -3)) == layout.shape[-3]
    return most * is_even


def _divides_heads(operands: Sequence[Layout], parts: int) -> bool:
    """Several ranks may share a key head, unless it is the only one: each would then hold all the keys."""
    query, *others = map(_heads, operands)
    if not (query and all(others)) or query % parts or any(at.shape[-3] == 1 for at in operands):
        return False
    return all(heads % parts == 0 or parts % heads == 0 for heads in others)


def _by_head(mask: Layout, axes: list[int]) -> Layout:
    has_heads = len(mask.shape) > 2 and mask.shape[-3] > 1
    return layouts.split(mask, axes, -3) if has_heads else layouts.placed(mask, axes, FANNED)


def _seeded(site: Site, like: Tensor) -> contextlib.AbstractContextManager:
    draws = site.call["dropout_p"] and not _torch.compiler.is_fake(like)
    return seeded_by_shard(site.choice.outputs[0], like.device) if draws else contextlib.nullcontext()


def _by_heads(operands: Sequence[Layout], axes: list[int], site: Site) -> layouts.Kernel:
    output, call = site.choice.outputs[0], site.call
    parts = math.prod(output.mesh.shape[axis] for axis in axes)

    def sides(layout: Layout, copies: int = 1) -> tuple[Layout, Layout]:
        """Only ranks along `axes` exchange, and they agree on the other sizes, which so can serve as global ones."""
        *batch, heads, _, width = layout.local_shape(site.coordinate)
        whole = Layout.replicated(layout.mesh, (*batch, heads * copies, layout.shape[-2], width))
        return layouts.split(whole, axes, -2), layouts.split(whole, axes, -3)

    copies = [max(parts // _heads(layout), 1) for layout in operands[:3]]
    there = [resharder(*sides(layout, count)) for layout, count in zip(operands, copies, strict=False)]
    back = resharder(*sides(output)[::-1])
    options = {name: call[name] for name in ("dropout_p", "is_causal", "scale", "enable_gqa")}

    def kernel(*shards: Tensor) -> Tensor:
        query, key, value = (
            exchange(shard if count == 1 else shard.repeat_interleave(count, -3))
            for shard, count, exchange in zip(map(layouts.as_autocast, shards), copies, there, strict=False)
        )
        with _seeded(site, query):
            return back(_attend(query, key, value, *shards[3:], **options))

    return kernel


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full(mask.shape, -math.inf, dtype=dtype, device=mask.device).masked_fill_(mask, 0)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """Torch saves a boolean mask as floats, in every layer. All ranks have it whole, so here it is saved as bytes."""
    saves = torch.is_grad_enabled() and _torch.autograd.allows_saving_hooks() and not _torch.dispatch.is_recorded()
    if mask is None or mask.dtype is not torch.bool or not saves or _torch.autograd.is_checkpointing():
        return F.scaled_dot_product_attention(query, key, value, mask, **options)
    dtype, masks = query.dtype, [_additive(mask, query.dtype), mask]
    outer_pack, outer_unpack = _torch.autograd.saving_hooks() or (Tensor.detach, lambda tensor: tensor)

    def pack(tensor: Tensor) -> Any:
        # No kernel saves an int8 of its own.
        return outer_pack(masks[1].to(torch.int8) if tensor is masks[0] else tensor)

    def unpack(packed: Any) -> Tensor:
        tensor = outer_unpack(packed)
        return _additive(tensor.bool(), dtype) if tensor.dtype is torch.int8 else tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        result = F.scaled_dot_product_attention(query, key, value, masks[0], **options)
    masks.clear()  # the graph keeps the hooks
    return result


def _round_ring(operands: Sequence[Layout], axes: list[int], site: Site) -> layouts.Kernel:
    call, (query, key) = site.call, operands[:2]
    ring, queries, keys = Ring(query, axes), runs_of(query, -2, axes), runs_of(key, -2, axes)
    scale = query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
    attend = RingAttention(
        ring, queries[ring.index], keys, scale, call["is_causal"], call["enable_gqa"], call["dropout_p"]
    )
    if attend.is_causal:
        dealt_queries, dealt_keys = (dealt(at.shape[-2], ring.size) for at in (query, key))
        deal_queries, deal_keys = Exchange(ring, queries, dealt_queries), Exchange(ring, keys, dealt_keys)
        attend = replace(attend, queries=dealt_queries[ring.index], keys=dealt_keys)

    def kernel(*shards: Tensor) -> Tensor:
        q, k, v, *mask = map(layouts.as_autocast, shards)
        with _seeded(site, q):
            seed = _torch.devices.default_generator(q.device).initial_seed() if attend.dropout else 0
        if not attend.is_causal:
            return attend(q, k, v, *mask, seed=seed)
        result = attend(deal_queries(q, -2), deal_keys(k, -2), deal_keys(v, -2), seed=seed)
        return deal_queries.transposed(result, -2)

    return kernel
