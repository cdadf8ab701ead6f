"""Operands that rest in more pieces than they are used in: the parameters of ZeRO's third stage.

Such a tensor's spec has a `working` layout. An operation on it runs in the layouts that it would have chosen from that
one, on a copy that is gathered for the call alone. Views, casts and other calls that need no second tensor run on the
resting shards, and their results rest too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import _torch, comm, rules
from oarlock._torch.tree import replace_tensors, tensors_in
from oarlock.layout import Layout, Shard, find_route
from oarlock.tensor import regathering
from oarlock.tensor.dispatch.local_kernels import Site
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.lookups import Lookup, lookup_for
from oarlock.tensor.regathering import Recipe
from oarlock.tensor.resharding.resharder import Resharder

Solve = Callable[[Sequence[Layout]], rules.Choice | None]

_LOWERED = {"linear", "addmm", "mm", "bmm", "baddbmm", "addbmm", "matmul"}
_LOWERED |= {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
"""Autocast gives these their operands in its own dtype, on every device."""


class Working(NamedTuple):
    """A call's working layouts, by position, for the tensors that have one."""

    operands: dict[int, Layout]
    results: dict[int, Layout]


def choose(
    call: rules.Call, operands: Sequence[Any], layouts: Sequence[Layout], inplace: bool, solve: Solve
) -> tuple[rules.Choice | None, Working]:
    """How the call runs. For operands that do not rest, that is `solve(layouts)`."""
    working = {
        i: replace(t._spec.working, mesh=layouts[i].mesh)
        for i, t in enumerate(operands)
        if isinstance(t, DistTensor) and t._spec.working is not None
    }
    choice, results = _choose(call, layouts, working, inplace, solve)
    return choice, Working(working, results)


def _choose(
    call: rules.Call, layouts: Sequence[Layout], working: dict[int, Layout], inplace: bool, solve: Solve
) -> tuple[rules.Choice | None, dict[int, Layout]]:
    if not working or (inplace and 0 in working):
        return solve(layouts), {}
    used = [working.get(i, layout) for i, layout in enumerate(layouts)]
    if (usual := solve(used)) is None:
        return None, {}
    alone = all(i in working or not layout.shape for i, layout in enumerate(layouts))
    if alone and not inplace and _is_free(used, usual) and (resting := solve(layouts)) and _is_free(layouts, resting):
        # Gathering the result later must cost no more than gathering the operand now. A scalar is summed at once.
        size = max(math.prod(layout.shape) for layout in layouts)
        if all(not at.shape or (not at.has_partial and math.prod(at.shape) <= size) for at in resting.outputs):
            pairs = enumerate(zip(usual.outputs, resting.outputs, strict=True))
            kept = {i: later for i, (later, now) in pairs if now.shape and later != now}
            if kept or used != list(layouts):
                return resting, kept
    # A view of a gathered copy is marked too, so that the operation which saves it can let it go.
    views = [
        i
        for i, t in enumerate(call.outputs)
        if any(_torch.tensors.shares_storage(t, call.operands[j]) for j in working)
    ]
    return usual, {i: usual.outputs[i] for i in views if usual.outputs[i].shape}


def _is_free(layouts: Sequence[Layout], choice: rules.Choice) -> bool:
    return not any(find_route(a, b).steps for a, b in zip(layouts, choice.inputs, strict=True))


class Gather:
    """One operand's move, made with its dimensions in memory order so that a transposed weight travels as it lies."""

    def __init__(self, source: Layout, target: Layout, strides: Sequence[int]) -> None:
        order = sorted(range(len(strides)), key=lambda dim: (source.shape[dim] > 1, -strides[dim]))
        long = [dim for dim in order if source.shape[dim] > 1]
        self._order = None if long == sorted(long) else order
        if self._order:
            self._back = [order.index(dim) for dim in range(len(order))]
            source, target = _permuted(source, order), _permuted(target, order)
        self._move = Resharder(source, target, comm.rank(), pools=True)
        kinds = [step.kind for step in self._move.steps]
        self.communicates = bool({"all_gather", "all_to_all"}.intersection(kinds))
        self.is_uniform = kinds == ["all_gather"]
        """Whether the ranks that take part all end with the same shape, and so take the same views of it."""

    def __call__(self, shard: Tensor) -> Tensor:
        return self._move(shard.permute(self._order)).permute(self._back) if self._order else self._move(shard)


def _permuted(layout: Layout, order: list[int]) -> Layout:
    placed = layout.map(lambda p: replace(p, dim=order.index(p.dim)) if isinstance(p, Shard) else p)
    return replace(placed, shape=tuple(layout.shape[dim] for dim in order))


class Gathering:
    """Stands in for an operation's function on the shards. It moves the operands at `gathers`' positions itself."""

    def __init__(self, site: Site, func: Callable[..., Any], gathers: dict[int, Gather], inplace: bool) -> None:
        self._site, self._func, self.gathers = site, func, gathers
        call = site.call
        self._is_view = any(_torch.tensors.shares_storage(t, call.operands[i]) for t in call.outputs for i in gathers)
        self._releases = isinstance(site.result, Tensor) and not inplace and not self._is_view
        self._saved: dict[tuple[bool, ...], list[int]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        shards = tensors_in((args, kwargs))
        inputs = list(shards)
        for i, gather in self.gathers.items():
            inputs[i] = gather(shards[i])
            if self._is_view and gather.is_uniform:
                regathering.label(inputs[i], Recipe(shards[i].detach(), gather))
        recipes = {}
        if self._releases and regathering.is_possible():
            for i in self._saved_by_backward(tuple([t.requires_grad for t in inputs])):
                gather = self.gathers[i]
                recipe = Recipe(shards[i].detach(), gather) if gather.communicates else regathering.recipe_of(inputs[i])
                if recipe is not None:
                    inputs[i], recipes[i] = self._lowered(inputs[i], recipe)
        args, kwargs = replace_tensors((args, kwargs), inputs)
        if not recipes:
            return self._func(*args, **kwargs)
        return regathering.run(
            functools.partial(self._func, *args, **kwargs), [(inputs[i], recipes[i]) for i in recipes]
        )

    def _lowered(self, whole: Tensor, recipe: Recipe) -> tuple[Tensor, Recipe]:
        """Left to autocast, the copy that backward keeps would be one that we do not know."""
        device = whole.device.type
        if self._site.call.name not in _LOWERED or device == "meta" or not torch.is_autocast_enabled(device):
            return whole, recipe
        if not whole.is_floating_point() or whole.dtype is torch.float64:
            return whole, recipe
        dtype = torch.get_autocast_dtype(device)
        return whole.to(dtype), recipe.then(lambda tensor: tensor.to(dtype))

    def _saved_by_backward(self, tracked: tuple[bool, ...]) -> list[int]:
        """Found on the global shapes: by its shard's shape, one rank may save a copy where another saves a view."""
        if tracked not in self._saved:
            self._saved[tracked] = self._probe(tracked) if any(tracked) else []
        return self._saved[tracked]

    def _probe(self, tracked: tuple[bool, ...]) -> list[int]:
        saved: list[Tensor] = []
        with (
            _torch.dispatch.unobserved(),
            torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing),
        ):
            # Autocast passes meta tensors by, so they must not be of mixed precision.
            metas = [
                torch.empty_like(t, dtype=torch.float32 if t.is_floating_point() else t.dtype, requires_grad=flag)
                for t, flag in zip(self._site.call.operands, tracked, strict=True)
            ]
            try:
                self._site.apply(*metas)
            except Exception:  # such as a user's operator with no meta kernel
                return list(self.gathers)
        return [i for i in self.gathers if any(_torch.tensors.shares_storage(t, metas[i]) for t in saved)]


def gathering_for(
    site: Site, func: Callable[..., Any], layouts: Sequence[Layout], working: dict[int, Layout], inplace: bool
) -> Gathering | Lookup | None:
    """None unless an operand is gathered for this call, or is a view of one that was."""
    if site.coordinate is None:
        return None
    if working and (lookup := lookup_for(site, layouts)):
        return lookup
    gathers = {}
    for i in working:
        gather = Gather(layouts[i], site.choice.inputs[i], site.call.operands[i].stride())
        if gather.communicates or (working[i] == layouts[i] and not (inplace and i == 0)):
            gathers[i] = gather
    return Gathering(site, func, gathers, inplace) if gathers else None
