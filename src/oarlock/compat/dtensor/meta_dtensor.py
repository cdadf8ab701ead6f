"""Run DTensor's sharding propagation for a call, on meta tensors, and decide whether oarlock can give its result."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import tensor as torch_dtensor
from torch.distributed.tensor import DTensor

from oarlock import _torch, comm
from oarlock._torch.tree import replace_tensors, tensors_in
from oarlock.compat.dtensor.partial_values import Axes
from oarlock.errors import LayoutError
from oarlock.layout import SUM, Layout, Partial, Shard
from oarlock.tensor.dispatch import dispatcher
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dispatch.op_plan import OpPlan, make_plan
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.interop import read_layout, torch_placements
from oarlock.tensor.local import layout_of, strides_of

_AVERAGE = Partial("avg")


class Propagation(NamedTuple):
    layouts: Sequence[Layout] = ()
    """Of the results. Empty if DTensor has no such call, or it gives no tensor."""
    runs_on_dtensor: bool = False
    """Oarlock lacks a placement, or its partial values would differ, so DTensor must run the call."""
    bias_shares: int = 0
    """For a linear layer whose result is Partial: how many ranks each add an equal share of the bias."""


def propagate(op: Op, mesh: Any, operands: list[Any], args: tuple, kwargs: dict[str, Any]) -> Propagation:
    given = _layouts(mesh, operands)
    results = _dry_run(op, mesh, operands, args, kwargs)
    if not results or not all(isinstance(result, DTensor) for result in results):
        return Propagation()
    try:
        layouts = [_result_layout(mesh, result) for result in results]
    except LayoutError:
        return Propagation((), True)
    if op.name == "scaled_dot_product_attention" and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
        return Propagation(layouts, True)
    if any(_AVERAGE in axis and any(isinstance(p, Shard) for p in axis) for axis in _by_axis(given)):
        return Propagation(layouts, any(layout.has_partial for layout in layouts))
    if not any(layout.has_partial for layout in layouts) or _misweights_mean(op, given, layouts[0]):
        return Propagation(layouts)
    if op.run is not dispatcher.dispatch or op.inplace:
        return Propagation(layouts, True)
    shares = 0
    if op.name == "linear" and len(args) == len(operands) == 3 and given[2].is_whole and not layouts[0].order:
        shares = math.prod(size for size, p in zip(mesh.shape, layouts[0].placements, strict=True) if p == SUM)
        args, operands = args[:2], operands[:2]
    plan = make_plan(op, args, kwargs, operands)
    # With a third operand, such as a bias, one rank adds all of it to its partial value in oarlock.
    agrees = plan.layouts == layouts and len(operands) < 3 if isinstance(plan, OpPlan) else plan is not None
    return Propagation(layouts, not agrees, shares)


def _by_axis(layouts: list[Layout]) -> list[tuple[Any, ...]]:
    """The operands' placements, for each mesh dimension."""
    return list(zip(*(layout.placements for layout in layouts), strict=True))


def _misweights_mean(op: Op, given: list[Layout], result: Layout) -> bool:
    """Whether DTensor takes a mean of the ranks' means that may not be the mean of the whole, so oarlock must run it.

    Shards may differ in size, or in how many targets a loss ignores. Several losses get too large a gradient too.
    """
    return any(
        isinstance(before, Shard) and after == _AVERAGE and (op.name != "mean" or operand.shape[before.dim] % size)
        for operand in given
        for before, after, size in zip(operand.placements, result.placements, result.mesh.shape, strict=True)
    )


def partial_gradients(op: Op, mesh: Any, operands: list[Any], args: tuple, kwargs: dict[str, Any]) -> list[Axes]:
    """For each operand, the mesh dimensions along which DTensor leaves its gradient in parts other than oarlock's."""

    def differentiate(metas: list[Any], call: Callable[[list[Any]], list[Any]]) -> list[Any]:
        # A checkpointed region must not see what this saves.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            leaves = [t.requires_grad_() for t in metas if t.is_floating_point() or t.is_complex()]
            results = [t for t in call([t.clone() for t in metas] if op.inplace else metas) if t.requires_grad]
            seeds = [_meta(mesh, _result_layout(mesh, t).reduced(), t) for t in results]
            grads = iter(torch.autograd.grad(results, leaves, seeds, allow_unused=True))
        return [next(grads) if t.requires_grad else None for t in metas]

    given = _layouts(mesh, operands)
    if not (grads := _dry_run(op, mesh, operands, args, kwargs, differentiate)):
        split = {axis for layout in given for axis, p in enumerate(layout.placements) if isinstance(p, Shard)}
        return [frozenset(a for a in split if not isinstance(layout.placements[a], Shard)) for layout in given]
    return [
        frozenset(
            axis
            for axis, (theirs, ours) in enumerate(zip(grad.placements, torch_placements(own.reduced()), strict=True))
            if theirs != ours and not theirs.is_replicate() and mesh.shape[axis] > 1
        )
        if isinstance(grad, DTensor)
        else frozenset()
        for grad, own in zip(grads, given, strict=True)
    ]


def partial_results(op: Op, mesh: Any, operands: list[Any], args: tuple, kwargs: dict[str, Any]) -> list[Axes]:
    """For each result of a call with marked operands, the mesh dimensions along which DTensor's is partial."""

    def as_marked(metas: list[Any], call: Callable[[list[Any]], list[Any]]) -> list[Any]:
        shown = [getattr(t, "placements", meta.placements) for t, meta in zip(operands, metas, strict=True)]
        return call([_meta(mesh, read_layout(mesh, t.shape, p), t) for t, p in zip(metas, shown, strict=True)])

    return [
        frozenset(axis for axis, placement in enumerate(getattr(result, "placements", ())) if placement.is_partial())
        for result in _dry_run(op, mesh, operands, args, kwargs, as_marked)
    ]


def _layouts(mesh: Any, operands: list[Any]) -> list[Layout]:
    return [layout_of(t) if type(t) is DistTensor else Layout.replicated(mesh, t.shape) for t in operands]


def _meta(mesh: Any, layout: Layout, like: Tensor) -> DTensor:
    local = torch.empty(layout.local_shape(mesh.coordinate(comm.rank())), dtype=like.dtype, device="meta")
    placements = torch_placements(layout)
    return DTensor.from_local(local, mesh.device_mesh, placements, shape=like.shape, stride=strides_of(like))


def _result_layout(mesh: Any, tensor: Any) -> Layout:
    """Rows looked up in a split vocabulary are Partial, for which DTensor has a placement of its own."""
    placements = [
        torch_dtensor.Partial() if isinstance(p, _torch.dtensor.masked_partial()) else p for p in tensor.placements
    ]
    return read_layout(mesh, tensor.shape, placements, _torch.dtensor.shard_order(tensor))


def _dry_run(op: Op, mesh: Any, operands: list[Any], args: tuple, kwargs: dict, how: Any = None) -> list[Any]:
    """DTensor's results for meta operands, which communicate nothing. Empty if it refuses the call.

    With `how`, the result is `how(operands, call)`, where `call` takes operands and gives the results.
    """

    def call(metas: list[Any]) -> list[Any]:
        given, named = replace_tensors((args, kwargs), metas)
        return tensors_in([op.func(*given, **{**named, "device": "meta"} if "device" in named else named)])

    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it reports reshards that are not being made
    try:
        with (
            _torch.dispatch.unobserved(),
            torch.inference_mode(False),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            metas = [_meta(mesh, layout, t) for layout, t in zip(_layouts(mesh, operands), operands, strict=True)]
            return call(metas) if how is None else how(metas, call)
    except Exception:
        return []
    finally:
        logging.disable(level)
