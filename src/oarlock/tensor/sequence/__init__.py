"""Context parallelism: the calls that read across a split sequence, and would by their rules gather it.

Each module is a plan rewriter. It leaves the other mesh dimensions to the call's rule.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from oarlock.layout import Layout
from oarlock.tensor.dispatch.hooks import plan_rewriters
from oarlock.tensor.dispatch.op_plan import PlanRequest
from oarlock.tensor.dispatch.templates import exact_calls
from oarlock.tensor.local import spec_or_none
from oarlock.tensor.sequence import attention, flex, products, reshapes, shifts  # noqa: F401
from oarlock.tensor.sequence.layouts import axes_of, context_axes

_PLANNERS = {
    "scaled_dot_product_attention": attention.plan,
    **dict.fromkeys(["matmul", "bmm", "baddbmm"], products.plan),
    **dict.fromkeys(["__getitem__", "narrow"], shifts.plan_slice),
    **dict.fromkeys(["pad", "constant_pad_nd"], shifts.plan_pad),
    "__setitem__": shifts.plan_write,
    "conv1d": shifts.plan_convolution,
    **dict.fromkeys(["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"], reshapes.plan),
}


def may_rewrite(name: str, operands: Sequence[Layout]) -> bool:
    """By placements alone. If so, the call's plan may depend on its exact sizes."""
    if (planner := _PLANNERS.get(name)) is None:
        return False
    if planner is attention.plan:
        return any(len(at.shape) > 1 and axes_of(at, -2) for at in operands)
    if planner is reshapes.plan:
        dims = [dim for dim in range(len(operands[0].shape)) for _ in axes_of(operands[0], dim)]
        return any(b - a < 2 for a, b in itertools.pairwise(dims))
    return any(context_axes(at, dim) for at in operands for dim in range(len(at.shape)))


def _rewrite_plan(request: PlanRequest) -> Any:
    op = request.op
    if not may_rewrite(op.name, request.layouts) or request.hint is not None or op.user_rule:
        return NotImplemented
    if (planner := _PLANNERS[op.name]) is not shifts.plan_write and op.inplace:
        return NotImplemented
    # ZeRO splits parameters over the same ranks, and those are no sequences.
    stored = [spec is not None and spec.compute_layout is not None for spec in map(spec_or_none, request.operands)]
    if any(stored[:1] if planner is shifts.plan_convolution else stored):
        return NotImplemented
    return planner(request) or NotImplemented


plan_rewriters.append(_rewrite_plan)
exact_calls.append(may_rewrite)
