"""Sharding propagation as DTensor does it, for the DistTensors of a converted program.

DTensor's own runs once for each kind of call, on meta tensors. Oarlock then runs the call and reshards any result whose
placements differ. No reshard gives the same partial values, so if oarlock's would differ, DTensor runs that call.
"""

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock import _torch
from oarlock._torch.tree import map_tensors, replace_tensors, tensors_in
from oarlock.comm import world
from oarlock.compat.dtensor import partial_values, reads
from oarlock.compat.dtensor.converted_mesh import TorchMesh
from oarlock.compat.dtensor.meta_dtensor import partial_gradients, partial_results, propagate
from oarlock.errors import LayoutError
from oarlock.layout import Layout
from oarlock.tensor import views
from oarlock.tensor.dispatch import dispatcher, hooks
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.interop import from_dtensor, read_layout
from oarlock.tensor.local import layout_of, shard_of, spec_of
from oarlock.tensor.ops import random
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import spec_for

_BY_VALUE = {bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
_RANDOM = {*random.NAMES, "random", "poisson", "rrelu", "alpha_dropout", "feature_alpha_dropout"}


class _Thread(threading.local):
    is_inside = False
    """While oarlock's own code for an operation runs, the calls that it makes have oarlock's meaning."""


_thread = _Thread()
_cache: dict[tuple, Any] = {}
world.on_change.append(_cache.clear)


def _extend_key(op: Op, values: Any, key: list, operands: list) -> None:
    for value in values:
        kind = type(value)
        if kind is DistTensor:
            key.append(spec_of(value))
            operands.append(value)
        elif kind is float or (kind is int and op.ignores_numbers):
            key.append((kind, not value))  # an optimizer passes new ones at every step
        elif kind is int or kind in _BY_VALUE:
            key.append(value)
        elif isinstance(value, Tensor):
            key.append(DTensor if isinstance(value, DTensor) else (value.shape, value.dtype))
            operands.append(value)
        elif isinstance(value, list | tuple):
            key.append((kind, len(value)))
            _extend_key(op, value, key, operands)
        elif kind is slice:
            key.append(slice)
            _extend_key(op, (value.start, value.stop, value.step), key, [])
        else:
            key.append(kind)


def _adapt(op: Op) -> None:
    if op.run is dispatcher.decompose or op.func is torch.autograd.backward:
        return  # these make calls on the program's behalf
    own = copy.copy(op)

    def run_grad(_: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        grads = own.run(own, args, kwargs)
        for tensor, grad in zip(_torch.tree.leaves(args[1]), _torch.tree.leaves(grads), strict=True):
            partial_values.gradient_marker(tensor)(grad)
        return grads

    def run(_: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        if _thread.is_inside:
            return own.run(own, args, kwargs)
        key: list[Any] = [op, *kwargs]
        operands: list[Any] = []
        _extend_key(op, (*args, *kwargs.values()), key, operands)
        spec = next((spec_of(t) for t in operands if type(t) is DistTensor), None)
        if spec is None or spec.coordinate is None or not isinstance(mesh := spec.layout.mesh, TorchMesh):
            return own.run(own, args, kwargs)
        if DTensor in key:
            return _mixed(op, mesh, operands, args, kwargs)
        _thread.is_inside = True
        try:
            return _run_and_mark(own, mesh, tuple(key), operands, args, kwargs)
        finally:
            _thread.is_inside = False

    op.run = run_grad if op.func is torch.autograd.grad else run


def start() -> None:
    """Install the hook in dispatch. A process that never calls this pays nothing."""
    if _adapt not in hooks.op_adapters:
        hooks.op_adapters.append(_adapt)
        dispatcher.forget_plans()


def _cached(key: tuple, compute: Callable[..., Any], *call: Any) -> Any:
    if (found := _cache.get((compute, key))) is None:
        if len(_cache) >= dispatcher.MAX_PLANS:
            del _cache[next(iter(_cache))]
        found = _cache[compute, key] = compute(*call)
    return found


def _run_and_mark(op: Op, mesh: Any, key: tuple, operands: list[Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    call = op, mesh, operands, args, kwargs
    if len(operands) > 1 and torch.is_grad_enabled() and any(t.requires_grad for t in operands):
        for tensor, axes in zip(operands, _cached(key, partial_gradients, *call), strict=True):
            partial_values.note_gradient(tensor, axes)
    result = _run_as_dtensor_would(op, mesh, key, operands, args, kwargs)
    if not op.inplace and any(marks := tuple(map(partial_values.axes_of, operands))) and tensors_in([result]):
        for tensor, axes in zip(tensors_in([result]), _cached((key, marks), partial_results, *call), strict=False):
            if type(tensor) is DistTensor and spec_of(tensor).is_reduced:
                partial_values.mark(tensor, axes)
    return result


def _run_as_dtensor_would(
    op: Op, mesh: Any, key: tuple, operands: list[Any], args: tuple, kwargs: dict[str, Any]
) -> Any:
    first = operands[0]
    is_partial = type(first) is DistTensor and not spec_of(first).is_reduced
    if op.name in reads.NAMES and is_partial:
        return op.func(reads.whole_value(op.name, first))
    if op.name in _RANDOM and len(operands) == 1 and first.is_cpu and not is_partial:
        return _random_per_rank(op, first, args, kwargs)
    if "out" in kwargs or (op.inplace and (not is_partial or first.requires_grad)):
        return op.run(op, args, kwargs)
    propagated = _cached(key, propagate, op, mesh, operands, args, kwargs)
    if propagated.runs_on_dtensor:
        return _run_on_dtensor(op, mesh, args, kwargs)
    if propagated.bias_shares:
        return _with_shared_bias(op, propagated.bias_shares, *args)
    result = op.run(op, args, kwargs)
    if type(result) is DistTensor:
        return _resharded(result, propagated.layouts[0]) if propagated.layouts else result
    if not propagated.layouts or len(results := tensors_in([result])) != len(propagated.layouts):
        return result
    return replace_tensors(result, map(_resharded, results, propagated.layouts))


def _resharded(tensor: Any, wanted: Layout) -> Tensor:
    if type(tensor) is not DistTensor or (layout := layout_of(tensor)) == wanted or layout.shape != wanted.shape:
        return tensor
    return wrap(resharder(layout, wanted)(shard_of(tensor)), spec_of(tensor).placed(wanted))


def _random_per_rank(op: Op, tensor: DistTensor, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """On the CPU, DTensor fills each shard from that rank's own generator."""
    args, kwargs = replace_tensors((args, kwargs), [shard_of(tensor)])
    local = op.func(*args, **kwargs)
    if local is not shard_of(tensor):
        return wrap(local, spec_for(layout_of(tensor), local.dtype, local.device, spec_of(tensor).gradient.strides))
    views.note_write(tensor)
    return tensor


def _with_shared_bias(op: Op, shares: int, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    product = op.run(op, (x, weight), {})
    share = _torch.autograd.native_apply(_Share)(shard_of(bias), shares)
    return wrap(shard_of(product) + share.to(product.dtype), spec_of(product))


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, shares: int) -> Tensor:
        return whole / shares

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # every partial value gets the gradient of the whole sum


def _mixed(op: Op, mesh: Any, operands: list[Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    runs_on_dtensor = op.inplace and isinstance(operands[0], DTensor)
    if not runs_on_dtensor and all(_is_expressible(mesh, t) for t in operands if isinstance(t, DTensor)):
        args, kwargs = map_tensors(lambda t: from_dtensor(t, mesh) if isinstance(t, DTensor) else t, (args, kwargs))
        return op.run(op, args, kwargs)
    return _run_on_dtensor(op, mesh, args, kwargs)


def _run_on_dtensor(op: Op, mesh: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A result whose placement oarlock lacks, such as the partial value of a norm, stays a DTensor."""

    def as_dtensor(tensor: Tensor) -> Tensor:
        if type(tensor) is DistTensor:
            return tensor.to_dtensor()
        return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh.device_mesh)

    dtensor_args, dtensor_kwargs = map_tensors(as_dtensor, (args, kwargs))
    result = op.func(*dtensor_args, **dtensor_kwargs)
    if not op.inplace:
        return map_tensors(lambda t: from_dtensor(t, mesh) if _is_expressible(mesh, t) else t, result)
    for target in tensors_in(args[:1]):
        if type(target) is DistTensor:
            views.note_write(target)
    return None if result is None else args[0]


def _is_expressible(mesh: Any, tensor: Any) -> bool:
    if tensor.device_mesh != mesh.device_mesh:
        return False
    try:
        read_layout(mesh, tensor.shape, tensor.placements)
    except LayoutError:
        return False
    return True
