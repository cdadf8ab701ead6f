"""ZeRO-3: one operand's all-gather as a node of the graph, whose backward is the reduce-scatter of its gradient."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm import world
from oarlock.comm.intercept import active_interceptor
from oarlock.layout import Layout, Shard
from oarlock.parallel.zero.stage3 import memory, prefetch, summing
from oarlock.parallel.zero.stage3.packing import Tiling
from oarlock.tensor.resharding import grad_buckets
from oarlock.tensor.resharding.resharder import resharder

Make = Callable[[Tensor], Tensor]
"""Gives the gathered value of a shard, outside autograd."""


class Gather:
    """Dimensions are put in memory order, so that a transposed weight travels as it lies, and as the same weight."""

    def __init__(self, source: Layout, target: Layout, strides: Sequence[int]) -> None:
        self.resharder = resharder(source, target)
        order = sorted(range(len(strides)), key=lambda dim: (source.shape[dim] > 1, -strides[dim]))
        long = [dim for dim in order if source.shape[dim] > 1]
        self._order = None if long == sorted(long) else order
        self._back = self._order and [order.index(dim) for dim in range(len(order))]
        if self._order:
            source, target = _permuted(source, order), _permuted(target, order)
        self._ordered = resharder(source, target)
        kinds = {step.kind for step in self._ordered.steps}
        self.communicates = bool(kinds & {"all_gather", "all_to_all"})
        self.is_uniform = kinds == {"all_gather"}
        """Whether the ranks that take part all end with the same shape, and so take the same views of it."""
        self._tiling = Tiling.of(self._ordered.steps)
        steps = self._ordered.transposed.steps
        scattered, summed = (sorted(s.axis for s in steps if s.kind == k) for k in ("reduce_scatter", "all_reduce"))
        self._only_sums = bool(
            self._tiling and self._tiling.axes == scattered and len(steps) == len(scattered + summed)
        )
        self._replicas = comm.group_of(source.mesh.submesh(summed, comm.rank()).ranks) if summed else None

    def maker(self, operand: Tensor | None, name: str, dtype: torch.dtype) -> Make:
        """For the operation `name`. With the `operand` whose shard it will be given, it may prefetch."""
        # A complex weight and its lazy conjugate would look alike.
        weight = None if operand is None or not self._tiling or dtype.is_complex else prefetch.weight_of(operand)
        ahead = functools.partial(prefetch.gather, weight, name, not torch.is_grad_enabled()) if weight else None
        return functools.partial(self._make, ahead, dtype)

    def _make(self, ahead: Callable[..., Tensor] | None, dtype: torch.dtype, shard: Tensor) -> Tensor:
        if not _torch.dispatch.is_traced():
            memory.make_room(self._ordered.target.largest * dtype.itemsize, shard.device)
            return self._run(ahead, dtype, shard)
        with _torch.dispatch.outside_selective_checkpoint():
            return self._run(ahead, dtype, shard)

    def _run(self, ahead: Callable[..., Tensor] | None, dtype: torch.dtype, shard: Tensor) -> Tensor:
        shard = shard.detach().permute(self._order) if self._order else shard.detach()
        if self._tiling is None:
            whole = self._ordered.run(shard.to(dtype))
        elif ahead and not active_interceptor():  # a dry run's backward may reach a real graph
            whole = ahead(shard, self._tiling, dtype)
        else:
            whole, _ = self._tiling.gather(shard.to(dtype))
        return whole.permute(self._back) if self._back else whole

    def differentiable(self, shard: Tensor, make: Make) -> Tensor:
        if (shard.requires_grad and torch.is_grad_enabled()) or _torch.autograd.tracks_tangents():
            return _gathered(shard, self, make)
        return make(shard)

    def scatter(self, grad: Tensor, dtype: torch.dtype, leaf: Tensor | None) -> Tensor | None:
        """The shard's gradient, summed in `dtype`. None if it is to be added to the `.grad` of `leaf` later."""
        back, grad = self._ordered.transposed, grad.permute(self._order) if self._order else grad
        if leaf is not None and self._tiling and self._only_sums and not _torch.dispatch.is_recorded():
            summing.add(summing.Term(leaf, grad, self._tiling, self._back), dtype, self._replicas)
            return None
        grad, cut = grad.to(dtype), None if self._order else back.scatter
        if leaf is not None and cut and cut.elements * dtype.itemsize <= grad_buckets.SMALL_BYTES:
            grad_buckets.running().scatter(leaf, grad, cut)  # those buckets can be traced
            return None
        # A slice that became a `.grad` would keep the whole gradient alive.
        total = back(grad).clone() if back.steps and back.steps[-1].kind == "keep_shard" else back(grad)
        return total.permute(self._back) if self._back else total


def _permuted(layout: Layout, order: list[int]) -> Layout:
    placed = layout.map(lambda p: replace(p, dim=order.index(p.dim)) if isinstance(p, Shard) else p)
    return replace(placed, shape=tuple(layout.shape[dim] for dim in order))


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, gather: Gather, make: Make) -> Tensor:
        # `replica_grads` reads the resharder.
        ctx.gather, ctx.resharder, ctx.leaf = gather, gather.resharder, shard if shard.is_leaf else None
        ctx.set_materialize_grads(False)
        whole = make(shard).detach()
        ctx.dtypes = shard.dtype, whole.dtype
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        leaf, dtype = ctx.leaf, ctx.dtypes[0]
        if leaf is not None:
            dtype = leaf.grad_dtype or dtype
            if not grad_buckets.can_wait(leaf, ctx.next_functions[0][0]) or grad_buckets.store_of(leaf):
                leaf = None
        return ctx.gather.scatter(grad.to_dense() if grad.is_sparse else grad, dtype, leaf), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return ctx.gather.differentiable(tangent, ctx.gather.maker(None, "", ctx.dtypes[1]))


_gathered = _torch.autograd.native_apply(_Gathered)
gather_for = functools.lru_cache(maxsize=1024)(Gather)
world.on_change.append(gather_for.cache_clear)
