"""Attention that a model spells out ("eager"): scores stay split by query, and keys and values go round a ring.

Nothing gathered is kept: backward sends them round again. Each of the three products has the other two as its
derivatives, so all orders of derivative work.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.tensor.dispatch.local_kernels import Site
from oarlock.tensor.dispatch.op_plan import OpPlan, PlanRequest
from oarlock.tensor.sequence import layouts
from oarlock.tensor.sequence.exchange import Ring, Runs, length_of, placed_runs, runs_of


class RingProducts:
    """Products with a matrix whose rows the ranks hold as `held` says. Their other operand is each rank's own."""

    def __init__(self, ring: Ring, held: Sequence[Runs]) -> None:
        self.ring, self.held = ring, held

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`queries @ all_keys.mT`."""
        return _differentiable(queries, keys, self, "scores")

    def mix(self, weights: Tensor, values: Tensor) -> Tensor:
        """`weights @ all_values`."""
        return _differentiable(weights, values, self, "mix")

    def collect(self, weights: Tensor, queries: Tensor) -> Tensor:
        """This rank's rows of `weights.mT @ queries`, summed over the ranks."""
        return _differentiable(weights, queries, self, "collect")

    def _columns(self, matrix: Tensor, owner: int) -> Tensor:
        pieces = [matrix.narrow(-1, run.start, len(run)) for run in self.held[owner]]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)

    def run_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        batch = torch.broadcast_shapes(queries.shape[:-2], keys.shape[:-2])
        result = queries.new_empty((*batch, queries.shape[-2], sum(map(length_of, self.held))))
        for owner, (block,) in self.ring.circulate([keys], self.held):
            for offset, run in placed_runs(self.held[owner]):
                result.narrow(-1, run.start, len(run)).copy_(queries @ block.narrow(-2, offset, len(run)).mT)
        return result

    def run_mix(self, weights: Tensor, values: Tensor) -> Tensor:
        blocks = self.ring.circulate([values], self.held)
        total: Any = sum(_term(self._columns(weights, owner), block) for owner, (block,) in blocks)
        return total.to(values.dtype)

    def run_collect(self, weights: Tensor, queries: Tensor) -> Tensor:
        ring = self.ring
        for step in range(1, ring.size + 1):
            owner = (ring.index - step) % ring.size
            term = _term(self._columns(weights, owner).mT, queries)
            total: Tensor = term if step == 1 else term.add_(ring.pass_on(total, term.shape[-2]))  # noqa: F821
        return total.to(queries.dtype)


def _term(left: Tensor, right: Tensor) -> Tensor:
    """Terms are added in float32, and in float16 they could overflow where their sum does not."""
    if left.dtype is torch.float16:
        return left.float() @ right.float()
    return (left @ right).float() if left.dtype is torch.bfloat16 else left @ right


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, products: RingProducts, kind: str) -> Tensor:
        ctx.products, ctx.kind = products, kind
        ctx.save_for_backward(right if ctx.needs_input_grad[0] else None, left if ctx.needs_input_grad[1] else None)
        ctx.save_for_forward(left, right)
        with _torch.dispatch.outside_selective_checkpoint(), _torch.dispatch.no_autocast():
            # Were the result a view, autograd would forbid later writes to it.
            return getattr(products, f"run_{kind}")(left, right).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        right, left = ctx.saved_tensors
        products = ctx.products
        steps = {
            "scores": [(products.mix, grad, right), (products.collect, grad, left)],
            "mix": [(products.scores, grad, right), (products.collect, left, grad)],
            "collect": [(products.scores, right, grad), (products.mix, left, grad)],
        }[ctx.kind]
        to_left, to_right = (None if a is None or b is None else product(a, b) for product, a, b in steps)
        return to_left, to_right, None, None

    @staticmethod
    def jvp(ctx: Any, left_tangent: Tensor, right_tangent: Tensor, *_: None) -> Tensor:
        (left, right), product = ctx.saved_tensors, getattr(ctx.products, ctx.kind)
        return product(left_tangent, right) + product(left, right_tangent)


_differentiable = _torch.autograd.native_apply(_Product)


def plan(request: PlanRequest) -> OpPlan | None:
    """For batches of matrices, where the same ranks split the left one's rows and a dimension of the right one."""
    call = request.reading.call
    *_, left, right = layouts.operand_layouts(request)
    if min(len(left.shape), len(right.shape)) < 3 or not call.out.is_floating_point() or call.out.numel() == 0:
        return None
    if call.get("out_dtype") is not None:
        return None
    axes = layouts.context_axes(left, -2)
    dim = next((dim for dim in (-1, -2) if set(axes) & set(layouts.axes_of(right, dim))), None)
    if dim is None or (rest := layouts.solve_rest(request, axes, whole_dims=2)) is None:
        return None
    (*terms, left, right), output = rest
    left, right = layouts.split(left, axes, -2), layouts.split(right, axes, dim)
    if left.has_empty_shard or right.has_empty_shard:
        return None
    alpha, beta = call.get("alpha", 1), call.get("beta", 1)

    def build(site: Site) -> layouts.Kernel:
        products = RingProducts(Ring(right, axes), runs_of(right, dim, axes))

        def kernel(*shards: Tensor) -> Tensor:
            *term, a, b = map(layouts.as_autocast, shards)
            if not term:
                return products.scores(a, b.mT) if dim == -1 else products.mix(a, b)
            # Scaled first, or float16 could overflow on the way to a result that fits.
            result = products.scores(a * alpha, b.mT) if dim == -1 else products.mix(a * alpha, b)
            # With a beta of 0 the term may be fresh from `torch.empty`, and still gets its gradient of zeros.
            return result.add(term[0] if beta else term[0].nan_to_num(), alpha=beta)

        return kernel

    inputs = [*(layouts.split_rows(term, axes) for term in terms), left, right]
    return layouts.plan_with(request, inputs, layouts.split(output, axes, -2), build)
