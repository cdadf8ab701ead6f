"""Operations that are rewritten into others, which have rules."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import _torch, comm, rules
from oarlock._torch.tree import tensors_in
from oarlock.comm.pairing import sketches
from oarlock.errors import UnsupportedError
from oarlock.layout import Layout
from oarlock.tensor import views
from oarlock.tensor.dispatch import hooks
from oarlock.tensor.dispatch.dispatcher import by_rule, dispatch, op_for
from oarlock.tensor.dispatch.fallback import fallback, run_whole
from oarlock.tensor.dispatch.op import Op, handles
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.local import reduced
from oarlock.tensor.sequence.layouts import context_axes
from oarlock.tensor.spec import spec_for


def bind(op: Op, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments by their ATen names, or None if they fit no signature."""
    schemas = [schema for schema in op.schemas if not any(argument.is_out for argument in schema.arguments)]
    try:
        return rules.Call(op.name, schemas, args, kwargs, []).arguments
    except rules.Unbound:
        return None


_NATIVE = {F.softmax: torch.softmax, F.log_softmax: torch.log_softmax}


@handles(*_NATIVE)
def _softmax(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """Saves a second trip through dispatch."""
    if kwargs["dim"] is None or kwargs["dtype"] is not None:
        return by_rule(op)(op, args, kwargs)
    return dispatch(op_for(_NATIVE[op.func]), (args[0], kwargs["dim"]), {})


@handles("view_as reshape_as expand_as")
def _shaped_as(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    tensor, other = tensors_in((args, kwargs))
    return getattr(tensor, op.name.removesuffix("_as"))(other.shape)


@handles("type_as")
def _type_as(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    tensor, other = tensors_in((args, kwargs))
    return tensor.to(other.device, other.dtype)


@handles("to")
def _to(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    tensor, *rest = args
    options = dict(kwargs)
    if rest and isinstance(rest[0], Tensor):
        rest[:1] = rest[0].device, rest[0].dtype
    flags = [value for value in rest if isinstance(value, bool)]
    copy = options.pop("copy", False) or (len(flags) == 2 and rest.pop())
    device, dtype, non_blocking, memory_format = _torch.dispatch.parse_to(*rest, **options)
    device = tensor.device if device is None else torch.empty(0, device=device).device
    options = {"device": device, "dtype": dtype or tensor.dtype, "non_blocking": non_blocking}
    if memory_format not in (None, torch.preserve_format):
        options["memory_format"] = memory_format
    if not isinstance(tensor, DistTensor):
        return tensor.to(**options, copy=copy)
    if len(options) == 3 and not copy and device == tensor.device and options["dtype"] is tensor.dtype:
        return tensor
    if device.type == "cpu" and (spec := tensor._spec).is_on_gpu and comm.rank() in spec.peers:
        # The CPU's collectives know nothing of sketches, so those of shards are settled now, by all ranks.
        if not spec.layout.is_whole and not _torch.dispatch.is_recorded():
            comm.group_of(spec.peers).compare_sketches(spec.device)
        sketches.verify()
    return dispatch(op_for(Tensor.to), (tensor,), {**options, "copy": copy or device != tensor.device})


@handles("cpu cuda")
def _to_device(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    return args[0].to(op.func(torch.empty(0), *args[1:2], **{k: v for k, v in kwargs.items() if k == "device"}).device)


@handles("type")
def _type(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    result = op.func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
    return result if isinstance(result, str) else args[0].to(result)


@handles("new new_zeros new_ones new_full new_empty new_empty_strided new_tensor")
def _new(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """These need the tensor's dtype and device, and none of its values."""
    like = args[0]
    if not isinstance(like, DistTensor):
        return run_whole(op, args, kwargs)
    if shape := _widened(op, args, kwargs):
        zeros = torch.zeros_like(like[..., :1], **kwargs)
        return zeros.expand(shape).clone(memory_format=torch.contiguous_format)
    nothing = wrap(
        like._local.new_empty(0), spec_for(Layout.replicated(like.process_mesh, (0,)), like.dtype, like.device)
    )
    result = run_whole(op, (nothing, *args[1:]), kwargs)
    if "empty" in op.name:
        result._local.data.zero_()  # replicas must agree
    return result


def _widened(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[int, ...] | None:
    """The size asked for, if it is that of heads on a split sequence, with another width.

    Attention fills such a tensor with the parts of its keys. Were it whole, every rank would gather all of them.
    """
    like, layout = args[0], args[0]._spec.layout
    if op.name not in ("new_empty", "new_zeros") or like.ndim < 4 or kwargs.keys() - {"dtype"} or like.numel() == 0:
        return None
    if layout.has_partial or layout.splits[-1] or not any(context_axes(layout, dim) for dim in range(like.ndim)):
        return None
    shape = tuple(args[1]) if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]
    fits = all(type(size) is int and size > 0 for size in shape) and shape[:-1] == like.shape[:-1]
    return shape if fits else None


@handles("resolve_conj resolve_neg")
def _resolve(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """Plans do not know of these two lazy bits, and would take the tensor to be resolved already."""
    (tensor,) = tensors_in((args, kwargs))
    return tensor.clone() if getattr(tensor, op.name.replace("resolve", "is"))() else tensor


@handles("empty_like")
def _empty_like(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    return torch.zeros_like(*args, **kwargs)  # replicas must agree


@handles("broadcast_tensors")
def _broadcast_tensors(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    tensors = tensors_in((args, kwargs))
    shape = torch.broadcast_shapes(*(t.shape for t in tensors))
    return tuple(t.expand(shape) for t in tensors)


@handles("sum_to_size")
def _sum_to_size(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    tensor = args[0]
    with _torch.dispatch.unobserved():
        shape = op.func(tensor._spec.meta(), *args[1:], **kwargs).shape
    new = tensor.ndim - len(shape)
    dims = [dim for dim in range(tensor.ndim) if dim < new or shape[dim - new] != tensor.shape[dim]]
    return tensor.sum(dims, keepdim=True).reshape(shape) if dims else tensor


@handles("t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_")
def _reshape_in_place(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """These change the tensor's shape and none of its data."""
    tensor = args[0]
    local = tensor._local
    is_parameter = local.is_leaf and local.requires_grad
    if is_parameter and torch.is_grad_enabled():
        raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
    with torch.enable_grad():
        view = getattr(tensor, op.name)(*args[1:], **kwargs)
    if is_parameter:
        tensor.data = view.detach()
    else:
        views.rebind(tensor, view)
    return tensor


@handles("as_strided as_strided_copy as_strided_scatter")
def _as_strided(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """These address the storage, which can be rebuilt only for a tensor that covers all of it."""
    if op.inplace:
        return _reshape_in_place(op, args, kwargs)
    tensor = tensors_in((args, kwargs))[0]
    if isinstance(tensor, DistTensor) and tensor._partial_view:
        raise UnsupportedError(
            f"{op.name}: the storage behind a view is spread over the ranks, and cannot be addressed through it. "
            "Call it on the base, or on a clone()."
        )
    return fallback(op, args, kwargs)


@handles("__setitem__")
def _setitem(op: Op, args: tuple, kwargs: dict[str, Any]) -> None:
    tensor, index, value = args
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == tensor.shape[: index.ndim]
    if is_mask and isinstance(value, int | float):
        tensor.masked_fill_(index[(..., *[None] * (tensor.ndim - index.ndim))], value)
        return
    dispatch(op, args, kwargs)


@handles("batch_norm")
def _batch_norm(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """In training, the statistics are those of the whole batch."""
    bound = bind(op, args, kwargs)
    if bound is None or not bound["training"]:
        return dispatch(op, args, kwargs)
    x, weight, bias = bound["input"], bound["weight"], bound["bias"]
    vectors = [bound[name] for name in ("weight", "bias", "running_mean", "running_var") if bound[name] is not None]
    whole = not isinstance(x, DistTensor) or hooks.is_whole(x._spec.layout)
    if whole or x.ndim < 2 or x.numel() <= x.shape[1] or any(t.shape != x.shape[1:2] for t in vectors):
        return run_whole(op, args, kwargs)
    dims, by_channel = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = reduced(wide.mean(dims))
    centred = wide - mean.view(by_channel)
    variance = reduced(centred.square().mean(dims))
    count, momentum = math.prod(x.shape[dim] for dim in dims), bound["momentum"]
    for name, value in (("running_mean", mean.detach()), ("running_var", variance.detach() * (count / (count - 1)))):
        if bound[name] is not None:
            bound[name].data.mul_(1 - momentum).add_(value, alpha=momentum)
    scale = (variance + bound["eps"]).rsqrt()
    result = centred * (scale if weight is None else scale * weight).view(by_channel)
    return (result if bias is None else result + bias.view(by_channel)).to(x.dtype)
