"""Give each result on a converted program's mesh the placements, and so the local part, that DTensor gives it.

DTensor is asked once for each kind of call, on tensors without data. Oarlock then runs the call and moves what came out
otherwise. The terms of a pending reduction cannot be had by a move, so if ours would differ, DTensor runs that call.
"""

import copy
import threading
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock import _torch
from oarlock._torch.tree import map_tensors, replace_tensors, tensors_in
from oarlock._util.callsite import user_stacklevel
from oarlock.comm import world
from oarlock.compat.dtensor.converted_mesh import TorchMesh
from oarlock.compat.dtensor.meta_dtensor import Answer, ask
from oarlock.errors import LayoutError
from oarlock.layout import Layout
from oarlock.tensor import views
from oarlock.tensor.dispatch import dispatcher, hooks
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.interop import from_dtensor, read_layout
from oarlock.tensor.ops import random
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import spec_for

_BY_VALUE = {bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
_READS = {"item", "is_nonzero", "__bool__", "__int__", "__float__", "__complex__", "__index__"}
_DRAWS = {*random.NAMES, "random", "poisson", "rrelu", "alpha_dropout", "feature_alpha_dropout"}


class _Thread(threading.local):
    is_inside = False
    """While oarlock's own code for an operation runs, the calls that it makes have oarlock's meaning."""


_thread = _Thread()
_answers: dict[tuple, Answer] = {}
world.on_change.append(_answers.clear)


def _describe(op: Op, values: Any, key: list, operands: list) -> None:
    for value in values:
        kind = type(value)
        if kind is DistTensor:
            key.append(value._spec)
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
            _describe(op, value, key, operands)
        elif kind is slice:
            key.append(slice)
            _describe(op, (value.start, value.stop, value.step), key, [])
        else:
            key.append(kind)


def _adapt(op: Op) -> None:
    if op.run is dispatcher.decompose or op.func in (torch.autograd.backward, torch.autograd.grad):
        return  # these make calls on the program's behalf
    own = copy.copy(op)

    def run(_: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        if _thread.is_inside:
            return own.run(own, args, kwargs)
        key: list[Any] = [op, *kwargs]
        operands: list[Any] = []
        _describe(op, (*args, *kwargs.values()), key, operands)
        spec = next((t._spec for t in operands if type(t) is DistTensor), None)
        if spec is None or spec.coordinate is None or not isinstance(mesh := spec.layout.mesh, TorchMesh):
            return own.run(own, args, kwargs)
        if DTensor in key:
            return _mixed(op, mesh, operands, args, kwargs)
        _thread.is_inside = True
        try:
            return _follow(own, mesh, tuple(key), operands, args, kwargs)
        finally:
            _thread.is_inside = False

    op.run = run


def start() -> None:
    """From now on. A process that never calls this pays nothing."""
    if _adapt not in hooks.op_adapters:
        hooks.op_adapters.append(_adapt)
        dispatcher.forget_plans()


def _follow(op: Op, mesh: Any, key: tuple, operands: list[Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    first = operands[0]
    is_pending = type(first) is DistTensor and not first._spec.is_reduced
    if op.name in _READS and is_pending:
        message = f"{op.name} reads this rank's term of a pending reduction, as DTensor does. Use full_tensor() first."
        warnings.warn(message, stacklevel=user_stacklevel())
        return op.func(first._local)
    if op.name in _DRAWS and len(operands) == 1 and first.is_cpu and not is_pending:
        return _draw(op, first, args, kwargs)
    if "out" in kwargs or (op.inplace and (not is_pending or first.requires_grad)):
        return op.run(op, args, kwargs)
    if (answer := _answers.get(key)) is None:
        if len(_answers) >= dispatcher.MAX_PLANS:
            del _answers[next(iter(_answers))]
        answer = _answers[key] = ask(op, mesh, operands, args, kwargs)
    for position in answer.fanned:
        mesh.note_fanned(operands[position])
    if answer.is_theirs:
        return _by_dtensor(op, mesh, args, kwargs)
    if answer.bias_terms:
        return _with_shared_bias(op, answer.bias_terms, *args)
    result = op.run(op, args, kwargs)
    if type(result) is DistTensor:
        return _placed(result, answer.layouts[0]) if answer.layouts else result
    if not answer.layouts or len(results := tensors_in([result])) != len(answer.layouts):
        return result
    return replace_tensors(result, map(_placed, results, answer.layouts))


def _placed(tensor: Any, wanted: Layout) -> Tensor:
    if type(tensor) is not DistTensor or (layout := tensor._spec.layout) == wanted or layout.shape != wanted.shape:
        return tensor
    return wrap(resharder(layout, wanted)(tensor._local), tensor._spec.placed(wanted))


def _draw(op: Op, tensor: DistTensor, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """On the CPU, DTensor fills each shard from that rank's own generator."""
    args, kwargs = replace_tensors((args, kwargs), [tensor._local])
    local = op.func(*args, **kwargs)
    if local is not tensor._local:
        return wrap(local, spec_for(tensor._spec.layout, local.dtype, local.device, tensor._spec.gradient.strides))
    views.note_write(tensor)
    return tensor


def _with_shared_bias(op: Op, terms: int, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    product = op.run(op, (x, weight), {})
    share = _torch.autograd.native_apply(_Share)(bias._local if type(bias) is DistTensor else bias, terms)
    return wrap(product._local + share.to(product.dtype), product._spec)


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, terms: int) -> Tensor:
        return whole / terms

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # every term holds the gradient of the whole sum


def _mixed(op: Op, mesh: Any, operands: list[Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    is_theirs = op.inplace and isinstance(operands[0], DTensor)
    if not is_theirs and all(_is_expressible(mesh, t) for t in operands if isinstance(t, DTensor)):
        args, kwargs = map_tensors(lambda t: from_dtensor(t, mesh) if isinstance(t, DTensor) else t, (args, kwargs))
        return op.run(op, args, kwargs)
    return _by_dtensor(op, mesh, args, kwargs)


def _by_dtensor(op: Op, mesh: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A result whose placement oarlock lacks, such as that of a norm's terms, stays a DTensor."""

    def as_theirs(tensor: Tensor) -> Tensor:
        if type(tensor) is DistTensor:
            return tensor.to_dtensor()
        return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh.device_mesh)

    their_args, their_kwargs = map_tensors(as_theirs, (args, kwargs))
    result = op.func(*their_args, **their_kwargs)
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
