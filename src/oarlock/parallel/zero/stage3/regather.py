"""Free a gathered weight after its operation, and all-gather it again just before that operation's backward.

This is FSDP's `reshard_after_forward`, for each operation. A node of our own starts the second gather, and not
autograd's request for the saved tensor: what an operation saves can depend on the shape of a rank's batch, and every
rank must make the same collectives.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError


class Recipe(NamedTuple):
    """How to gather a tensor again: `make(shard)` gives it, with the same strides and offset."""

    shard: Tensor
    make: Callable[[Tensor], Tensor]

    def then(self, change: Callable[[Tensor], Tensor]) -> "Recipe":
        make = self.make
        return Recipe(self.shard, lambda shard: change(make(shard)))


def attach_recipe(gathered: Tensor, recipe: Recipe) -> None:
    """Note on the memory itself how to fill it again, so that views of it can tell for exactly as long as they live."""
    setattr(gathered.untyped_storage(), "oarlock_recipe", recipe)  # noqa: B010


def recipe_of(view: Tensor) -> Recipe | None:
    recipe, place = getattr(view.untyped_storage(), "oarlock_recipe", None), _place(view)
    return recipe and recipe.then(lambda whole: whole.as_strided(*place))


def _place(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def is_possible() -> bool:
    """Not under checkpointing, which saves nothing and gathers again by itself."""
    return (
        torch.is_grad_enabled()
        and _torch.autograd.allows_saving_hooks()
        and not (
            _torch.autograd.is_checkpointing() or _torch.autograd.tracks_tangents() or _torch.dispatch.is_recorded()
        )
    )


class _Weight:
    """A gathered tensor, from its second gather until the last node that saved it has taken it."""

    def __init__(self, make: Callable[[Tensor], Tensor]) -> None:
        self.make, self.uses, self._waiting, self._stays = make, 0, 0, False
        self._value: Tensor | None = None

    def fill(self, shard: Tensor) -> None:
        # After `create_graph`, a later backward can reach the operation's nodes without passing ours.
        self._stays = self._stays or torch.is_grad_enabled()
        value = self.make(shard)
        self._value, self._waiting = value if self.uses else None, self.uses

    def take(self, place: tuple) -> Tensor:
        if (value := self._value) is None:
            raise UnsupportedError("this saved tensor is a weight that is gathered only for its operation's backward.")
        self._waiting -= 1
        if not self._waiting and not self._stays:
            self._value = None
        return value.as_strided(*place)


def run(operation: Callable[[], Tensor], gathered: Sequence[tuple[Tensor, Recipe]]) -> Tensor:
    """`operation()`, whose graph keeps none of these tensors."""
    weights = [_Weight(recipe.make) for _, recipe in gathered]
    known = [(tensor, weight) for (tensor, _), weight in zip(gathered, weights, strict=True)]
    # Only the innermost hooks run, so ours pass everything else on to the user's.
    keep, fetch = _torch.autograd.saving_hooks() or (_keep, _fetch)

    def pack(tensor: Tensor) -> tuple:
        for whole, weight in known:
            if _torch.tensors.shares_storage(tensor, whole) and tensor.dtype is whole.dtype and not _is_lazy(tensor):
                weight.uses += 1
                return weight.take, _place(tensor)
        return fetch, keep(tensor)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            result = operation()
    finally:
        known.clear()  # the graph keeps `pack`
    return _regathered(result, weights, [recipe.shard for _, recipe in gathered]) if result.requires_grad else result


def _is_lazy(tensor: Tensor) -> bool:
    return any(_torch.tensors.lazy_flags(tensor).values())


def _unpack(packed: tuple) -> Tensor:
    fetch, kept = packed
    return fetch(kept)


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), _torch.tensors.version(tensor)


def _fetch(kept: tuple[Tensor, int]) -> Tensor:
    saved, version = kept
    # Autograd leaves this check to the hooks.
    if _torch.tensors.version(saved) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: a "
            f"{saved.dtype} tensor is at version {_torch.tensors.version(saved)}; expected version {version} instead."
        )
    return saved


class _Regathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, weights: list[_Weight], shards: list[Tensor]) -> Tensor:
        ctx.weights = weights
        # Saved, so that autograd objects if a weight is changed before backward.
        ctx.save_for_backward(*shards)
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        for weight, shard in zip(ctx.weights, ctx.saved_tensors, strict=True):
            weight.fill(shard)
        return grad, None, None


_regathered = _torch.autograd.native_apply(_Regathered)
