"""What the plans for a split sequence share: they choose along the sequence's axes, and the rule along the others."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from oarlock import rules
from oarlock._torch.tree import tensors_in
from oarlock.layout import FANNED, REPLICATE, Layout, Placement, Shard
from oarlock.tensor.dispatch.local_kernels import Site
from oarlock.tensor.dispatch.op_plan import OpPlan, PlanRequest

Kernel = Callable[..., Tensor]
"""A function of a call's local operands, in the order of `Call.tensors`."""


def axes_of(layout: Layout, dim: int) -> list[int]:
    """Those that really split a dimension, outermost first."""
    return [axis for axis, _ in layout.splits[dim] if layout.mesh.shape[axis] > 1]


def context_axes(layout: Layout, dim: int) -> list[int]:
    """The same, if "cp" is among them. Elsewhere a dimension is no sequence, and its next use may want it whole."""
    axes = axes_of(layout, dim)
    return axes if any(layout.mesh.names[axis] == "cp" for axis in axes) else []


def placed(layout: Layout, axes: Iterable[int], placement: Placement) -> Layout:
    for axis in axes:
        layout = layout.with_placement(axis, placement)
    return layout


def split(layout: Layout, axes: Iterable[int], dim: int) -> Layout:
    return placed(layout, axes, Shard(dim % len(layout.shape)))


def split_rows(layout: Layout, axes: Iterable[int]) -> Layout:
    """For what is added to a matrix that is split by rows, and may be the same for all of them."""
    has_rows = len(layout.shape) > 1 and layout.shape[-2] > 1
    return split(layout, axes, -2) if has_rows else placed(layout, axes, FANNED)


def operand_layouts(request: PlanRequest) -> list[Layout]:
    """In the order of the signature, however the keywords were written."""
    call = request.reading.call
    return [request.layouts[call.position(tensor)] for tensor in call.tensors]


def solve_rest(request: PlanRequest, axes: Sequence[int], whole_dims: int = 0) -> tuple[list[Layout], Layout] | None:
    """The rule's layouts for the operands and the result, replicated along `axes`.

    None if it would split one of an operand's last `whole_dims` dimensions.
    """
    choice, call = request.solve([placed(layout, axes, REPLICATE) for layout in request.layouts]), request.reading.call
    if choice is None or any(any(at.splits[::-1][:whole_dims]) for at in choice.inputs):
        return None
    return [choice.inputs[call.position(tensor)] for tensor in call.tensors], choice.outputs[0]


def plan_with(
    request: PlanRequest,
    inputs: Sequence[Layout],
    output: Layout,
    build: Callable[[Site], Kernel] | None = None,
    copies: bool = False,
) -> OpPlan:
    """`inputs` are in the order of the signature. `build` is called on the mesh's own ranks alone.

    `copies` says that the kernel communicates, so that a view which it takes is a copy, to be tied to its base.
    """
    call = request.reading.call
    slots = [call.position(tensor) for tensor in call.tensors]
    as_written = tuple(inputs[slots.index(slot)] for slot in range(len(slots)))
    site = request.site(rules.Choice(as_written, (output,), (None,) * output.mesh.ndim))
    site = site if build is None else replace(site, kernel=None)
    plan = OpPlan(request, site, {})
    plan._copies |= copies
    if build is not None and site.coordinate is not None:
        kernel = build(site)

        def run(*args: Any, **kwargs: Any) -> Tensor:
            shards = tensors_in((args, kwargs))
            return kernel(*(shards[slot] for slot in slots))

        plan.replace_func(run, ())
    return plan


def as_autocast(tensor: Tensor) -> Tensor:
    """What autocast would give a product or attention."""
    device = tensor.device.type
    lowers = tensor.is_floating_point() and tensor.dtype is not torch.float64 and device != "meta"
    return tensor.to(torch.get_autocast_dtype(device)) if lowers and torch.is_autocast_enabled(device) else tensor
