"""Split a linear layer's backward in two, for zero-bubble schedules: the input's gradient now, the weight's later."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import _torch
from oarlock._torch.tree import map_tensors
from oarlock.tensor.dispatch.dispatcher import dispatch
from oarlock.tensor.dispatch.op import Handler, Op
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.stages.flow import changed_ways, current


class _Product(torch.autograd.Function):
    """`F.linear`, or with `flipped` `addmm`, whose weight has a row for each input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.flipped, ctx.bias_shape = weight, flipped, None if bias is None else bias.shape
        ctx.may_wait = _torch.autograd.backward_id() < 0  # or it belongs to a pass within a pass
        # Were the result a view, autograd would forbid writes to it.
        return (torch.addmm(bias, x, weight) if flipped and bias is not None else F.linear(x, weight, bias)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        x, weight = ctx.saved_tensors
        flat, weight = grad.reshape(-1, grad.shape[-1]), weight.to(grad.dtype)
        pair = flat, x.reshape(-1, x.shape[-1]).to(grad.dtype)
        rows, columns = pair[::-1] if ctx.flipped else pair
        waits = ctx.may_wait and not torch.is_grad_enabled() and current.flow.put_off(ctx.weight, rows, columns)
        return (
            (flat @ (weight.mT if ctx.flipped else weight)).view(x.shape) if ctx.needs_input_grad[0] else None,
            None if waits else rows.mT @ columns,
            grad.sum_to_size(ctx.bias_shape) if ctx.needs_input_grad[2] else None,
            None,
        )


_product = _torch.autograd.native_apply(_Product)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (
        F.linear(x, weight, bias) if x.is_meta or not x.numel() * weight.numel() else _product(x, weight, bias, False)
    )


def _addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    is_idle = x.is_meta or not x.numel() * weight.numel()
    return torch.addmm(bias, x, weight) if is_idle else _product(x, weight, bias, True)


_SPLIT: dict[Any, tuple[Any, int]] = {F.linear: (_linear, 1), torch.addmm: (_addmm, 2)}


def deferring(op: Op) -> Handler:
    """What runs the operation. It differs from `op.run` only for a stage's own weights, under such a schedule."""
    run = op.run
    if run is not dispatch or op.func not in _SPLIT:
        return run
    split = copy.copy(op)
    split.func, slot = _SPLIT[op.func]

    def run_split(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        waits = current.flow.defers_weights and not kwargs and torch.is_grad_enabled() and _can_wait(args[slot])
        return dispatch(split if waits else op, args, kwargs)

    return run_split


def on_plain_tensors(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A call with some DistTensors among its operands, on a stage of one rank."""
    func, slot = _SPLIT.get(op.func) or (None, 0)
    if func and current.flow.defers_weights and not kwargs and torch.is_grad_enabled() and _can_wait(args[slot]):
        return func(*map(_held, args))
    args, kwargs = map_tensors(_held, (args, kwargs))
    return op.func(*args, **kwargs)


def _held(value: Any) -> Any:
    if type(value) is not DistTensor:
        return value
    if (spec := value._spec).coordinate is None or (spec.stage is None and not spec.layout.is_whole):
        raise changed_ways(str(current.flow.plain_module), "used a tensor that other stages hold")
    return value._local


def _can_wait(weight: Any) -> bool:
    """ZeRO-3 would have to keep it gathered, and a hook would be called with no gradient."""
    if type(weight) is not DistTensor or not isinstance(weight, nn.Parameter) or not weight.requires_grad:
        return False
    spec = weight._spec
    if spec.stage is None or spec.coordinate is None or spec.compute_layout is not None or len(spec.shape) != 2:
        return False
    hooks = _torch.autograd.gradient_hooks(weight._local)
    return not hooks and spec.dtype.is_floating_point and not _torch.dispatch.is_traced()


def add_gradient(weight: Tensor, rows: Tensor, columns: Tensor) -> None:
    """What `Flow.put_off` was given."""
    with torch.no_grad(), _torch.dispatch.no_autocast():
        held = weight.grad if weight.is_leaf else None
        if held is not None and held.dtype is rows.dtype and not held.is_sparse:
            held.addmm_(rows.mT, columns)
        else:
            torch.autograd.backward(weight, (rows.mT @ columns).to(weight.dtype))
