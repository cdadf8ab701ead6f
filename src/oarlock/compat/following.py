"""Give each result on a converted program's mesh the placements, and so the local part, that DTensor gives it.

DTensor is asked once for each kind of call, on tensors without data. Oarlock then runs the call and moves what came out
otherwise. The terms of a pending reduction cannot be had by a move, so if ours would differ, DTensor runs that call.
"""

import copy
import logging
import math
import threading
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import tensor as theirs
from torch.distributed.tensor import DTensor

from oarlock import internals
from oarlock.comm import world
from oarlock.errors import LayoutError
from oarlock.layout import REPLICATE, SUM, Layout, Mesh, Partial, Shard
from oarlock.tensor import aliasing, dispatch, random
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.interop import from_dtensor, grid_of, read_layout, torch_placements, with_dist_tensors
from oarlock.tensor.mesh import Dialect
from oarlock.tensor.moves import move
from oarlock.tensor.op import Op
from oarlock.tensor.operands import map_tensors, replace_tensors, tensors_in, user_stacklevel
from oarlock.tensor.plans import Plan, make_plan
from oarlock.tensor.spec import spec_of

_AVERAGE = Partial("avg")
_BY_VALUE = {bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
_READS = {"item", "is_nonzero", "__bool__", "__int__", "__float__", "__complex__", "__index__"}
_DRAWS = {*random.NAMES, "random", "poisson", "rrelu", "alpha_dropout", "feature_alpha_dropout"}
_OVERSTATED = {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"}


class _Answer(NamedTuple):
    layouts: Sequence[Layout] = ()
    """Of the results. Empty if DTensor has no such call, or it gives no tensor."""
    is_theirs: bool = False
    fanned: Sequence[int] = ()
    """The replicated operands whose gradient DTensor would leave as a pending sum."""
    bias_terms: int = 0
    """For a linear layer whose result is a pending sum: how many ranks each add an equal share of the bias."""


class _Thread(threading.local):
    is_inside = False
    """While oarlock's own code for an operation runs, the calls that it makes have oarlock's meaning."""


_thread = _Thread()
_answers: dict[tuple, _Answer] = {}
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
    if op.run is dispatch.decompose or op.func in (torch.autograd.backward, torch.autograd.grad):
        return  # these make calls on the program's behalf
    own = copy.copy(op)

    def run(_: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        if _thread.is_inside:
            return own.run(own, args, kwargs)
        key: list[Any] = [op, *kwargs]
        operands: list[Any] = []
        _describe(op, (*args, *kwargs.values()), key, operands)
        spec = next((t._spec for t in operands if type(t) is DistTensor), None)
        if spec is None or spec.coordinate is None or not isinstance(mesh := spec.layout.mesh, Dialect):
            return own.run(own, args, kwargs)
        if DTensor in key:
            return run(op, *with_dist_tensors(*map_tensors(_expressible, (args, kwargs))))
        _thread.is_inside = True
        try:
            return _follow(own, mesh, tuple(key), operands, args, kwargs)
        finally:
            _thread.is_inside = False

    op.run = run


def start() -> None:
    """From now on. A process that never calls this pays nothing."""
    if _adapt not in dispatch.adapters:
        dispatch.adapters.append(_adapt)
        dispatch.forget_plans()


def _follow(op: Op, mesh: Any, key: tuple, operands: list[Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    first = operands[0]
    is_pending = type(first) is DistTensor and not first._spec.is_settled
    if op.name in _READS and is_pending:
        message = f"{op.name} reads this rank's term of a pending reduction, as DTensor does. Use full_tensor() first."
        warnings.warn(message, stacklevel=user_stacklevel())
        return op.func(first._local)
    if op.name in _DRAWS and len(operands) == 1 and first.is_cpu and not is_pending:
        return _draw(op, first, args, kwargs)
    if "out" in kwargs or (op.inplace and (not is_pending or first.requires_grad)):
        return op.run(op, args, kwargs)
    if (answer := _answers.get(key)) is None:
        if len(_answers) >= dispatch.MAX_PLANS:
            del _answers[next(iter(_answers))]
        answer = _answers[key] = _ask(op, mesh, operands, args, kwargs)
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
    return wrap(move(layout, wanted)(tensor._local), tensor._spec.placed(wanted))


def _draw(op: Op, tensor: DistTensor, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """On the CPU, DTensor fills each shard from that rank's own generator."""
    args, kwargs = replace_tensors((args, kwargs), [tensor._local])
    local = op.func(*args, **kwargs)
    if local is not tensor._local:
        return wrap(local, spec_of(tensor._spec.layout, local.dtype, local.device, tensor._spec.gradient.strides))
    aliasing.note_write(tensor)
    return tensor


def _ask(op: Op, mesh: Any, operands: list[Any], args: tuple, kwargs: dict[str, Any]) -> _Answer:
    given = [t._spec.layout if type(t) is DistTensor else Layout.replicated(mesh, t.shape) for t in operands]
    results = _rehearse(op, mesh, operands, given, args, kwargs)
    if not results or not all(isinstance(result, DTensor) for result in results):
        return _Answer()
    fanned = [
        position
        for position, layout in enumerate(given)
        if any(ours == REPLICATE and not theirs.is_replicate() for ours, theirs in _pairs(layout, results[0]))
    ]
    try:
        layouts = [_layout_of(mesh, result) for result in results]
    except LayoutError:
        return _Answer((), True, fanned)
    if op.name == "scaled_dot_product_attention" and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
        return _Answer(layouts, True, fanned)
    if not any(layout.has_partial for layout in layouts):
        return _Answer(layouts, False, fanned)
    if _AVERAGE in layouts[0].placements:
        _warn_of_means(op, given, layouts[0])
    if op.run is not dispatch.dispatch or op.inplace:
        return _Answer(layouts, True, fanned)
    terms = 0
    if op.name == "linear" and len(args) == len(operands) == 3 and given[2].is_whole and not layouts[0].order:
        terms = math.prod(size for size, p in zip(mesh.shape, layouts[0].placements, strict=True) if p == SUM)
        args, operands = args[:2], operands[:2]
    plan = make_plan(op, args, kwargs, operands)
    # With a third operand, such as a bias, one rank adds all of it to oarlock's terms.
    agrees = plan.layouts == layouts and len(operands) < 3 if isinstance(plan, Plan) else plan is not None
    return _Answer(layouts, not agrees, fanned, terms)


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


def _with_shared_bias(op: Op, terms: int, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    product = op.run(op, (x, weight), {})
    share = internals.native_apply(_Share)(bias._local if type(bias) is DistTensor else bias, terms)
    return wrap(product._local + share.to(product.dtype), product._spec)


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, terms: int) -> Tensor:
        return whole / terms

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # every term holds the gradient of the whole sum


def _pairs(layout: Layout, result: Any) -> Any:
    return zip(layout.placements, result.placements, strict=True)


def _layout_of(mesh: Any, tensor: Any) -> Layout:
    """Rows looked up in a split vocabulary are the terms of a sum, for which DTensor has a placement of its own."""
    placements = [theirs.Partial() if isinstance(p, internals.masked_partial()) else p for p in tensor.placements]
    return read_layout(mesh, tensor.shape, placements, internals.shard_order(tensor))


def _rehearse(op: Op, mesh: Any, operands: list[Any], given: list[Layout], args: tuple, kwargs: dict) -> list[Any]:
    """DTensor's results for operands without data, which move nothing. Empty if it refuses the call."""
    coordinate = next(t._spec.coordinate for t in operands if type(t) is DistTensor)
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it reports moves that are not being made
    try:
        with (
            internals.unobserved(),
            torch.inference_mode(False),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            stand_ins = [
                DTensor.from_local(
                    torch.empty(layout.local_shape(coordinate), dtype=tensor.dtype, device="meta"),
                    mesh.device_mesh,
                    torch_placements(layout),
                    shape=tensor.shape,
                    stride=tensor._spec.strides if type(tensor) is DistTensor else tensor.stride(),
                )
                for tensor, layout in zip(operands, given, strict=True)
            ]
            args, kwargs = replace_tensors((args, kwargs), stand_ins)
            return tensors_in([op.func(*args, **{**kwargs, "device": "meta"} if "device" in kwargs else kwargs)])
    except Exception:
        return []
    finally:
        logging.disable(level)


def _by_dtensor(op: Op, mesh: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A result whose placement oarlock lacks, such as that of a norm's terms, stays a DTensor."""

    def as_theirs(tensor: Tensor) -> Tensor:
        return tensor.to_dtensor() if type(tensor) is DistTensor else DTensor.from_local(tensor, mesh.device_mesh)

    def as_ours(tensor: Any) -> Tensor:
        return from_dtensor(tensor, mesh) if _is_expressible(tensor) else tensor

    their_args, their_kwargs = map_tensors(as_theirs, (args, kwargs))
    result = op.func(*their_args, **their_kwargs)
    if op.inplace:
        aliasing.note_write(args[0])
        return None if result is None else args[0]
    return map_tensors(as_ours, result)


def _is_expressible(tensor: Any) -> bool:
    try:
        read_layout(grid_of(tensor.device_mesh, Mesh), tensor.shape, tensor.placements)
    except LayoutError:
        return False
    return True


def _expressible(tensor: Any) -> Tensor:
    if not isinstance(tensor, DTensor) or _is_expressible(tensor):
        return tensor
    return tensor.redistribute(placements=[theirs.Replicate()] * tensor.device_mesh.ndim)
