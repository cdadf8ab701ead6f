"""Run DTensor's sharding propagation for a call, on meta tensors, and decide whether oarlock can give its result."""

import logging
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import tensor as torch_dtensor
from torch.distributed.tensor import DTensor

from oarlock import _torch, comm
from oarlock._torch.tree import replace_tensors, tensors_in
from oarlock._util.callsite import user_stacklevel
from oarlock.errors import LayoutError
from oarlock.layout import REPLICATE, SUM, Layout, Partial, Shard
from oarlock.tensor.dispatch import dispatcher
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dispatch.op_plan import OpPlan, make_plan
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.interop import read_layout, torch_placements
from oarlock.tensor.local import layout_of, strides_of

_AVERAGE = Partial("avg")
_OVERSTATED = {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"}


class Propagation(NamedTuple):
    layouts: Sequence[Layout] = ()
    """Of the results. Empty if DTensor has no such call, or it gives no tensor."""
    runs_on_dtensor: bool = False
    """Oarlock lacks a placement, or its partial values would differ, so DTensor must run the call."""
    partial_grads: Sequence[int] = ()
    """The replicated operands whose gradient DTensor would leave Partial."""
    bias_shares: int = 0
    """For a linear layer whose result is Partial: how many ranks each add an equal share of the bias."""


def propagate(op: Op, mesh: Any, operands: list[Any], args: tuple, kwargs: dict[str, Any]) -> Propagation:
    given = [layout_of(t) if type(t) is DistTensor else Layout.replicated(mesh, t.shape) for t in operands]
    results = _dry_run(op, mesh, operands, given, args, kwargs)
    if not results or not all(isinstance(result, DTensor) for result in results):
        return Propagation()
    partial_grads = [
        position
        for position, layout in enumerate(given)
        if any(
            before == REPLICATE and not after.is_replicate() for before, after in _placement_pairs(layout, results[0])
        )
    ]
    try:
        layouts = [_result_layout(mesh, result) for result in results]
    except LayoutError:
        return Propagation((), True, partial_grads)
    if op.name == "scaled_dot_product_attention" and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
        return Propagation(layouts, True, partial_grads)
    if not any(layout.has_partial for layout in layouts):
        return Propagation(layouts, False, partial_grads)
    if _AVERAGE in layouts[0].placements:
        _warn_of_means(op, given, layouts[0])
    if op.run is not dispatcher.dispatch or op.inplace:
        return Propagation(layouts, True, partial_grads)
    shares = 0
    if op.name == "linear" and len(args) == len(operands) == 3 and given[2].is_whole and not layouts[0].order:
        shares = math.prod(size for size, p in zip(mesh.shape, layouts[0].placements, strict=True) if p == SUM)
        args, operands = args[:2], operands[:2]
    plan = make_plan(op, args, kwargs, operands)
    # With a third operand, such as a bias, one rank adds all of it to its partial value in oarlock.
    agrees = plan.layouts == layouts and len(operands) < 3 if isinstance(plan, OpPlan) else plan is not None
    return Propagation(layouts, not agrees, partial_grads, shares)


def _warn_of_means(op: Op, given: list[Layout], result: Layout) -> None:
    """Two places where DTensor differs from one process. The program keeps its numbers, and its user is told."""
    is_uneven = any(
        isinstance(before, Shard) and after == _AVERAGE and operand.shape[before.dim] % size
        for operand in given
        for before, after, size in zip(operand.placements, result.placements, result.mesh.shape, strict=True)
    )
    faults = ["with shards of different sizes, that is not the mean of the whole"] * is_uneven
    faults += ["its gradient may be too large, by the number of shards"] * (op.name in _OVERSTATED)
    if faults:
        message = f"{op.name} takes the mean of the ranks' means, as DTensor does, and {', and '.join(faults)}."
        warnings.warn(f"{message} Pass reduction='sum', and divide.", stacklevel=user_stacklevel())


def _placement_pairs(layout: Layout, result: Any) -> Any:
    return zip(layout.placements, result.placements, strict=True)


def _result_layout(mesh: Any, tensor: Any) -> Layout:
    """Rows looked up in a split vocabulary are Partial, for which DTensor has a placement of its own."""
    placements = [
        torch_dtensor.Partial() if isinstance(p, _torch.dtensor.masked_partial()) else p for p in tensor.placements
    ]
    return read_layout(mesh, tensor.shape, placements, _torch.dtensor.shard_order(tensor))


def _dry_run(op: Op, mesh: Any, operands: list[Any], given: list[Layout], args: tuple, kwargs: dict) -> list[Any]:
    """DTensor's results for meta operands, which communicate nothing. Empty if it refuses the call."""
    coordinate = mesh.coordinate(comm.rank())
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it reports reshards that are not being made
    try:
        with (
            _torch.dispatch.unobserved(),
            torch.inference_mode(False),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            meta_operands = [
                DTensor.from_local(
                    torch.empty(layout.local_shape(coordinate), dtype=tensor.dtype, device="meta"),
                    mesh.device_mesh,
                    torch_placements(layout),
                    shape=tensor.shape,
                    stride=strides_of(tensor),
                )
                for tensor, layout in zip(operands, given, strict=True)
            ]
            args, kwargs = replace_tensors((args, kwargs), meta_operands)
            return tensors_in([op.func(*args, **{**kwargs, "device": "meta"} if "device" in kwargs else kwargs)])
    except Exception:
        return []
    finally:
        logging.disable(level)
