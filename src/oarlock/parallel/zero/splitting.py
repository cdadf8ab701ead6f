"""Choose the dimension along which to shard a parameter, and shard its state, its gradient or itself there."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from oarlock import _torch
from oarlock.layout import Layout, Replicate, Shard
from oarlock.parallel.stale_aliases import Aliases
from oarlock.parallel.zero.grads import ShardedGradient
from oarlock.parallel.zero.stage3.unshard import rewrite_plan
from oarlock.tensor import DistTensor, views
from oarlock.tensor.creation import reshard_to
from oarlock.tensor.dispatch import hooks
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.local import grad_store, layout_of, retire_leaf, shard_of, spec_of, wrap_private, write_counter
from oarlock.tensor.spec import Spec, spec_for

Dims = str | int | tuple[str | int, ...]
"""The mesh dimensions that ZeRO shards over."""

_UNEVENNESS = 1.05
"""How much more than with the best cut the fullest rank may hold, for the sake of pieces that are contiguous."""

# Only `move_parameters` starts a compute layout, and no file holds one, so this comes before every such spec.
hooks.plan_rewriters.append(rewrite_plan)


def setting_of(parameter: Tensor) -> tuple[tuple[str, ...], int] | None:
    """The mesh dimensions and the stage that `parallelize` gave it. They are an attribute, so that copies have them."""
    setting = vars(parameter).get("_oarlock_zero") if isinstance(parameter, DistTensor) else None
    # Pickle makes a parameter plain, and it may have been put on another mesh since.
    return setting if setting and set(setting[0]) <= set(layout_of(parameter).mesh.names) else None


def note_setting(parameter: Tensor, dims: tuple[str, ...], stage: int) -> None:
    vars(parameter)["_oarlock_zero"] = (dims, stage)


def split_spec(parameter: DistTensor, dim: Dims, stage: int) -> Spec:
    """That of a rank's part. It is the parameter's own if that is split over `dim` already, or is too small to be."""
    return _split_spec(spec_of(parameter), dim, stage == 3)


@functools.lru_cache(maxsize=4096)
def _split_spec(spec: Spec, dim: Dims, gathered_in_use: bool) -> Spec:
    layout = split_layout(spec.layout, spec.strides, dim, gathered_in_use)
    return spec if layout is spec.layout else spec.placed(layout)


def split_layout(layout: Layout, strides: Sequence[int], dim: Dims, gathered_in_use: bool) -> Layout:
    for axis in map(layout.mesh.axis, dim if isinstance(dim, tuple) else (dim,)):
        layout = _split_along(layout, strides, axis, gathered_in_use)
    return layout


def _split_along(layout: Layout, strides: Sequence[int], axis: int, gathered_in_use: bool) -> Layout:
    if not isinstance(layout.placements[axis], Replicate) or layout.has_partial:
        return layout
    dims = sorted(range(len(layout.shape)), key=lambda d: -strides[d])
    if gathered_in_use and len(dims) == 3:
        # A stack of experts is indexed along its first dimension, which then gathers one expert and not all.
        dims = [1, 2, 0]
    cuts = [cut for d in dims if (cut := layout.with_placement(axis, Shard(d))).largest < layout.largest]
    if not cuts:
        return layout
    least = min(cut.largest for cut in cuts)
    return next(cut for cut in cuts if cut.largest <= least * _UNEVENNESS)


def split_gradient(parameter: DistTensor, split: Spec) -> None:
    earlier = grad_store(parameter)
    if split is spec_of(parameter) or (earlier is not None and earlier.layout == split.layout):
        return
    if not (split.dtype.is_floating_point or split.dtype.is_complex):
        return
    grad = _take_gradient(parameter)
    ShardedGradient(parameter, split.layout)
    parameter.grad = grad


def split_parameters(splits: Iterable[tuple[DistTensor, Spec]]) -> None:
    move_parameters([(p, split, layout_in_use(p)) for p, split in splits if split is not spec_of(p)])


def layout_in_use(parameter: Tensor) -> Layout:
    return spec_of(parameter).compute_layout or layout_of(parameter)


def move_parameters(moves: Sequence[tuple[DistTensor, Spec, Layout]]) -> None:
    """Give each, in turn, the spec in which it rests and the layout in which it is used."""
    aliases = Aliases.of(parameter for parameter, *_ in moves)
    for parameter, split, used in moves:
        _move_parameter(parameter, split, None if used == split.layout else used)
        aliases.redirect(parameter)


def _move_parameter(parameter: DistTensor, split: Spec, compute_layout: Layout | None) -> None:
    grad, whole, spec = _take_gradient(parameter), shard_of(parameter), spec_of(parameter)
    # A new leaf, since a graph that is still alive would hold the old one to its shape.
    leaf = split.compact_copy(shard_of(reshard_to(wrap(whole.detach(), spec), split.layout)))
    leaf.requires_grad_(whole.requires_grad)
    _torch.autograd.give_hooks(leaf, retire_leaf(whole, leaf))
    sharded = spec_for(split.layout, split.dtype, split.device, split.strides, compute_layout)
    views.rebind(parameter, wrap_private(leaf, sharded))
    parameter.grad = grad


def _take_gradient(parameter: DistTensor) -> Tensor | None:
    grad, parameter.grad = parameter.grad, None
    if (store := grad_store(parameter)) is not None:
        store.detach(parameter)
    return grad


def split_state(state: Any, shape: tuple[int, ...], layout: Layout, counter: Any = None) -> Any:
    """One parameter's state, with each tensor of its shape in `layout`.

    Those that are in it already are not copied, nor are aliases of the parameter, whose write counter is `counter`.
    """

    def place(value: Tensor) -> Tensor:
        if counter is not None and isinstance(value, DistTensor) and write_counter(value) is counter:
            return value
        # A plain scalar is as likely to be a count of steps as a scalar parameter's moment, and serves as either.
        if value.shape == shape and (shape or isinstance(value, DistTensor)):
            placed = isinstance(value, DistTensor) and layout_of(value) == layout
            return value if placed else reshard_to(value.detach(), layout)
        if isinstance(value, DistTensor) and not value.process_mesh.same_grid(layout.mesh):
            return reshard_to(value.detach(), Layout.replicated(layout.mesh, value.shape))
        return value

    if not isinstance(state, dict):
        return _torch.tree.map_tensors(place, state)
    state.update(_torch.tree.map_tensors(place, dict(state)))  # in place, since the optimizer may hold it elsewhere
    return state
