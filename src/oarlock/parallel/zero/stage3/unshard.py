"""ZeRO-3 (FSDP): all-gather a sharded parameter for each operation that uses it, as a plan rewriter.

The parameter's spec has a `compute_layout`, its unsharded one. An operation runs in the layouts that it would have
chosen from that, on a copy that is gathered for the call alone. Views, casts and other calls that need no second tensor
run on the shards, and their results stay sharded too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, rules
from oarlock._torch.tree import replace_tensors, tensors_in
from oarlock.layout import Layout, find_route
from oarlock.parallel.zero.stage3 import regather
from oarlock.parallel.zero.stage3.embedding import lookup_for
from oarlock.parallel.zero.stage3.gather import Gather, gather_for
from oarlock.parallel.zero.stage3.regather import Recipe
from oarlock.tensor.dispatch.local_kernels import Site
from oarlock.tensor.dispatch.op_plan import OpPlan, PlanRequest
from oarlock.tensor.local import spec_or_none

_AUTOCAST_OPS = {"linear", "addmm", "mm", "bmm", "baddbmm", "addbmm", "matmul"}
_AUTOCAST_OPS |= {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
"""Autocast gives these their operands in its own dtype, on every device."""


def rewrite_plan(request: PlanRequest) -> Any:
    """The plan of a call, unless none of its operands has a compute layout."""
    layouts, inplace = request.layouts, request.op.inplace
    unsharded = {
        i: replace(spec.compute_layout, mesh=layouts[i].mesh)
        for i, spec in enumerate(map(spec_or_none, request.operands))
        if spec is not None and spec.compute_layout is not None
    }
    if not unsharded:
        return NotImplemented
    choice, compute_layouts = _choose(request, unsharded)
    if choice is None:
        return None
    site = request.site(choice)
    plan = OpPlan(request, site, compute_layouts)
    if site.coordinate is None:
        return plan
    if lookup := lookup_for(site, layouts):
        plan.replace_func(lookup, range(len(layouts)))
        return plan
    gathers = {}
    for i in unsharded:
        gather = gather_for(layouts[i], choice.inputs[i], site.call.operands[i].stride())
        # The second case is a view of a copy that was gathered earlier.
        if gather.communicates or (unsharded[i] == layouts[i] and not (inplace and i == 0)):
            gathers[i] = gather
    if gathers:
        plan.replace_func(UnshardedCall(site, plan.func, gathers, inplace), gathers, takes_operands=True)
    return plan


def _choose(request: PlanRequest, unsharded: dict[int, Layout]) -> tuple[rules.Choice | None, dict[int, Layout]]:
    """The layouts in which the call runs, and the compute layouts of its results, by position."""
    call, layouts, inplace, solve = request.reading.call, request.layouts, request.op.inplace, request.solve
    if inplace and 0 in unsharded:
        return solve(layouts), {}
    used = [unsharded.get(i, layout) for i, layout in enumerate(layouts)]
    if (usual := solve(used)) is None:
        return None, {}
    alone = all(i in unsharded or not layout.shape for i, layout in enumerate(layouts))
    if alone and not inplace and _is_free(used, usual) and (sharded := solve(layouts)) and _is_free(layouts, sharded):
        # Gathering the result later must cost no more than gathering the operand now. A scalar is summed at once.
        size = max(math.prod(layout.shape) for layout in layouts)
        if all(not at.shape or (not at.has_partial and math.prod(at.shape) <= size) for at in sharded.outputs):
            pairs = enumerate(zip(usual.outputs, sharded.outputs, strict=True))
            kept = {i: later for i, (later, now) in pairs if now.shape and later != now}
            if kept or used != list(layouts):
                return sharded, kept
    # A view of a gathered copy is marked too, so that the operation which saves it can let it go.
    views = [
        i
        for i, t in enumerate(call.outputs)
        if any(_torch.tensors.shares_storage(t, call.operands[j]) for j in unsharded)
    ]
    return usual, {i: usual.outputs[i] for i in views if usual.outputs[i].shape}


def _is_free(layouts: Sequence[Layout], choice: rules.Choice) -> bool:
    return not any(find_route(a, b).steps for a, b in zip(layouts, choice.inputs, strict=True))


class UnshardedCall:
    """Calls an operation's function, having gathered the operands at `gathers`' positions."""

    def __init__(self, site: Site, func: Callable[..., Any], gathers: dict[int, Gather], inplace: bool) -> None:
        self._site, self._func, self._gathers = site, func, gathers
        call = site.call
        self._is_view = any(_torch.tensors.shares_storage(t, call.operands[i]) for t in call.outputs for i in gathers)
        self._releases = isinstance(site.result, Tensor) and not inplace and not self._is_view
        # Autocast passes by a call that writes in place, or that names its result's dtype.
        names_dtype = any(isinstance(value, torch.dtype) for value in (*call.args, *call.kwargs.values()))
        self._is_lowered = call.name in _AUTOCAST_OPS and not inplace and not names_dtype
        self._saved: dict[tuple[bool, ...], list[int]] = {}

    def __call__(self, operands: list[Tensor], /, *args: Any, **kwargs: Any) -> Any:
        inputs, recipes = tensors_in((args, kwargs)), {}
        # Under autocast other gathers follow, even after an operation that it leaves alone.
        name = self._site.call.name + " under autocast" * _torch.dispatch.any_autocast()
        saved: Sequence[int] = ()
        if self._releases and regather.is_possible():
            saved = self._saved_by_backward(tuple([t.requires_grad for t in inputs]))
        for i, gather in self._gathers.items():
            shard, dtype = inputs[i], self._dtype_in_use(inputs[i])
            if not gather.communicates:
                inputs[i] = gather.resharder(shard)
                if i in saved and (recipe := regather.recipe_of(inputs[i])):
                    # Left to autocast, the copy that backward keeps would be one that we do not know.
                    inputs[i], recipes[i] = inputs[i].to(dtype), recipe.then(methodcaller("to", dtype))
                continue
            # The program may keep a view of the copy, and write to it.
            make = gather.maker(None if self._is_view else operands[i], name, dtype)
            inputs[i] = gather.differentiable(shard, make)
            if i in saved:
                recipes[i] = Recipe(shard.detach(), make)
            elif self._is_view and gather.is_uniform:
                regather.attach_recipe(inputs[i], Recipe(shard.detach(), make))
        args, kwargs = replace_tensors((args, kwargs), inputs)
        if not recipes:
            return self._func(*args, **kwargs)
        return regather.run(functools.partial(self._func, *args, **kwargs), [(inputs[i], recipes[i]) for i in recipes])

    def _dtype_in_use(self, shard: Tensor) -> torch.dtype:
        """A cast of the shards gives the very values that autocast would make of the whole, in half the bytes."""
        device = shard.device.type
        if not self._is_lowered or device == "meta" or not torch.is_autocast_enabled(device):
            return shard.dtype
        is_eligible = shard.is_floating_point() and shard.dtype is not torch.float64
        return torch.get_autocast_dtype(device) if is_eligible else shard.dtype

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
                return list(self._gathers)
        return [i for i in self._gathers if any(_torch.tensors.shares_storage(t, metas[i]) for t in saved)]
