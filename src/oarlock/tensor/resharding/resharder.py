"""Differentiable resharding: the collectives between two layouts of one global value.

Its backward is the reshard between the layouts' duals, so Megatron's *f* and *g* are two cases of one Function.
"""

import functools
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm import world
from oarlock.layout import Layout, find_route
from oarlock.tensor.resharding import grad_buckets
from oarlock.tensor.resharding.steps import Cut, bind_step

_OF_ANY_SIZE: tuple[str, ...] = ("rank", "is_identity", "key", "keeps_memory", "sum_group", "steps")
_OF_ANY_SIZE += ("_coordinate", "_actions")


class Resharder:
    """Reshards this rank's shard when called. The result may share memory with the input."""

    _like: "Resharder | None" = None
    """The one that it was resized from."""
    _latest: "Resharder | None" = None
    """The last that was resized from it, which the next calls of a step want too."""

    def __init__(self, source: Layout, target: Layout, rank: int) -> None:
        self.source, self.target, self.rank = source, target, rank
        self._coordinate = coordinate = source.mesh.coordinate(rank)
        self.steps = find_route(source, target).steps
        self._actions = [] if coordinate is None else [bind_step(step, coordinate) for step in self.steps]
        backward = find_route(target.dual(), source.dual()).steps
        self.is_identity = coordinate is None or not (self.steps or backward)
        self.key = f"{target.placements} {target.order}"
        """Tells one operand's reshards apart. Unlike a Layout, a string hashes without a Python call."""
        self.keeps_memory = all(step.kind == "keep_term" for step in self.steps)
        """Whether the result is the input's own memory, or zeros."""
        self.sum_group: comm.Group | None = None
        """Set if backward is nothing but an all-reduce, over these ranks."""
        if coordinate is not None and backward and all(step.kind == "all_reduce" for step in backward):
            self.sum_group = comm.group_of(source.mesh.submesh(sorted(s.axis for s in backward), rank).ranks)

    def resized(self, shape: tuple[int, ...]) -> "Resharder":
        """For a shape that the shards of both layouts divide as they do this one."""
        if shape == self.source.shape:
            return self
        if (latest := self._latest) is not None and shape == latest.source.shape:
            return latest
        source, target = self.source.resized(shape), self.target.resized(shape)
        if len(self.steps) > 1:  # whose order depends on the sizes
            return resharder(source, target)
        new = object.__new__(Resharder)
        new.__dict__ = {name: self.__dict__[name] for name in _OF_ANY_SIZE}
        new.source, new.target, new._like = source, target, self._like or self
        if self.steps:
            new.steps = (step := self.steps[0].resized(shape),)
            if self._coordinate is not None and step.kind not in ("all_reduce", "keep_term"):
                new._actions = [bind_step(step, self._coordinate)]
        self._latest = new
        return new

    def __call__(self, local: Tensor) -> Tensor:
        if self.is_identity:
            return local
        if (local.requires_grad and torch.is_grad_enabled()) or _torch.autograd.tracks_tangents():
            return _differentiable(local, self)
        return self.run(local)

    def run(self, local: Tensor) -> Tensor:
        if _torch.dispatch.is_traced():
            with _torch.dispatch.outside_selective_checkpoint():
                return functools.reduce(lambda value, action: action(value), self._actions, local)
        for action in self._actions:
            local = action(local)
        return local

    @cached_property
    def transposed(self) -> "Resharder":
        if self._like is not None:
            return self._like.transposed.resized(self.source.shape)
        return Resharder(self.target.dual(), self.source.dual(), self.rank)

    @cached_property
    def summed_axes(self) -> frozenset[int]:
        """Those along which backward ends in an all-reduce, which gives every rank the same bits."""
        return frozenset(step.axis for step in self.transposed.steps if step.kind == "all_reduce")

    @cached_property
    def scatter(self) -> Cut | None:
        """Set if the reshard is nothing but a reduce-scatter."""
        coordinate = self.source.mesh.coordinate(self.rank)
        if coordinate is None or [step.kind for step in self.steps] != ["reduce_scatter"]:
            return None
        return Cut(self.steps[0], coordinate)


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, resharder: Resharder) -> Tensor:
        ctx.resharder, ctx.leaf = resharder, local if resharder.sum_group and local.is_leaf else None
        ctx.set_materialize_grads(False)
        # Were the result a view, autograd would forbid later writes to its base.
        return resharder.run(local).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        resharder, grad = ctx.resharder, grad.to_dense() if grad.is_sparse else grad
        if (leaf := ctx.leaf) is not None:
            if (dtype := leaf.grad_dtype) is not grad.dtype and dtype is not None:
                grad = grad.to(dtype)
            if grad_buckets.can_wait(leaf, ctx.next_functions[0][0]):
                _defer_gradient(leaf, grad, resharder)
                return None, None
        return resharder.transposed(grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return ctx.resharder(tangent).clone()


def _defer_gradient(leaf: Tensor, grad: Tensor, how: Resharder) -> None:
    """Give a leaf's partial gradient to a bucket or its store, past autograd."""
    if (store := grad_buckets.store_of(leaf)) is None:
        assert how.sum_group is not None
        grad_buckets.add(leaf, grad, how.sum_group, how.summed_axes, how.source.largest)
        return
    back = resharder(how.target.dual(), store.layout)
    if back.scatter and back.scatter.elements * grad.itemsize <= grad_buckets.SMALL_BYTES:
        grad_buckets.running().scatter(leaf, grad, back.scatter)
    else:
        store.add(back(grad))


_differentiable = _torch.autograd.native_apply(_Reshard)
# The engine calls this once for each replicated parameter, and torch's own would first look for `backward`.
_torch.autograd.node_class(_Reshard).apply = _Reshard.backward


@functools.lru_cache(maxsize=2048)
def _cached(source: Layout, target: Layout, rank: int) -> Resharder:
    if 0 in source.shape:
        return Resharder(source, target, rank)
    first = _of_form(rank, len(source.shape), _form(source), _form(target))
    if not first:
        first.append(Resharder(source, target, rank))
    elif len(first[0].steps) > 1:
        return Resharder(source, target, rank)
    return first[0].resized(source.shape)


def _form(at: Layout) -> tuple:
    return at.mesh, at.placements, at.order, *[at.evenness(dim) for dim, split in enumerate(at.splits) if split]


@functools.lru_cache(maxsize=2048)
def _of_form(*form: Any) -> list[Resharder]:
    """Holds the first that was made for layouts which differ only in their sizes."""
    return []


world.on_change.extend([_cached.cache_clear, _of_form.cache_clear])


def resharder(source: Layout, target: Layout) -> Resharder:
    return _cached(source, target, comm.rank())
