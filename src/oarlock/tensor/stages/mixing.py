"""Before each call, bring its operands to one stage. This is all that makes an unmodified model run as a pipeline.

A call runs on the latest stage that has an operand, or on that of the tensor that it writes to. Values that the program
reads go to all stages. So do scalars and indices that it computes outside a model, which one rank alone may then read.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import _torch
from oarlock._torch.tree import map_tensors, tensors_in
from oarlock.errors import UnsupportedError
from oarlock.tensor import views
from oarlock.tensor.dispatch import dispatcher, hooks
from oarlock.tensor.dispatch.fingerprints import FORM_ONLY
from oarlock.tensor.dispatch.op import WITHOUT_FINGERPRINT, Handler, Op
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.operands import is_dense
from oarlock.tensor.ops.queries import READS
from oarlock.tensor.stages import lists, placeholders, weight_grads
from oarlock.tensor.stages.flow import current
from oarlock.tensor.stages.moves import move, outdate_copies, runs_everywhere, shared

_MIXED = object()
_backward_id, _saving_hooks, _tracks = _torch.autograd.backward_id, _torch.autograd.saving_hooks, torch.is_grad_enabled


@functools.cache
def install() -> None:
    hooks.op_adapters.append(_adapt)
    dispatcher.forget_plans()
    _torch.patches.before_every_step(_before_step)
    _torch.patches.after_every_step(_after_step)


def _before_step(optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    current.flow.is_stepping = True
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _as_program(kwargs["closure"])}
    return ((optimizer, _as_program(args[1]), *args[2:]) if args[1:] and callable(args[1]) else args), kwargs


def _after_step(*_: Any) -> None:
    current.flow.is_stepping = False


def _as_program(closure: Callable[..., Any]) -> Callable[..., Any]:
    """It is no part of the optimizer: Lightning's whole training step is one."""

    @functools.wraps(closure, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        outer, current.flow.is_stepping = current.flow.is_stepping, False
        try:
            return closure(*args, **kwargs)
        finally:
            current.flow.is_stepping = outer

    return call


def _adapt(op: Op) -> None:
    if op.run in READS:
        op.run = functools.partial(_read, op.run)
    elif op.func is torch.autograd.grad:
        op.run = functools.partial(_grad, op.run)
    elif op.name == "retain_grad":
        op.run = functools.partial(_retain_grad, op.run)
    elif op.on_lists:
        op.run = functools.partial(lists.run, op.run)
    elif op.run is not dispatcher.decompose and op.run not in WITHOUT_FINGERPRINT:
        op.run = functools.partial(_run, weight_grads.deferring(op))


def _read(run: Handler, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    return run(op, (shared(_usable(args[0])), *args[1:]) if runs_everywhere() else args, kwargs)


def _grad(run: Handler, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    current.flow.differentiating(tensors_in([args[1]]))
    return run(op, args, kwargs)


def _retain_grad(run: Handler, op: Op, args: tuple, kwargs: dict[str, Any]) -> None:
    run(op, args, kwargs)
    if (spec := args[0]._spec).stage is not None and spec.coordinate is None:
        placeholders.retain_grad(args[0]._local)


def _usable(tensor: Any) -> Any:
    if type(tensor) is DistTensor and tensor._writes.is_stale:
        raise UnsupportedError(
            "this tensor went to another stage of the pipeline, where one of the two copies was then changed in place. "
            "Use an operation that is not in place, or begin the stage at another module."
        )
    return tensor


def _stage_of(values: Iterable[Any], found: Any = NotImplemented) -> Any:
    """The stage of all tensors among these, None if that is no stage, or `_MIXED`."""
    for value in values:
        kind = type(value)
        if kind is DistTensor:
            stage = value._spec.stage
            if value._writes.is_stale:
                _usable(value)
        elif kind is int or kind is float or value is None:
            continue
        elif kind is tuple or kind is list:
            found = _stage_of(value, found)
            continue
        elif isinstance(value, Tensor) and value.requires_grad:
            stage = None  # its gradient must reach every rank
        else:
            continue
        if stage is not found:
            found = stage if found is NotImplemented else _MIXED
    return found


def _run(run: Handler, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    if (flow := current.flow).plain_module:
        return weight_grads.on_plain_tensors(op, args, kwargs)
    stage = _stage_of(kwargs.values(), _stage_of(args)) if kwargs else _stage_of(args)
    if op.inplace and type(args[0]) is DistTensor:
        outdate_copies(args[0])
    if kwargs and kwargs.get("out") is not None:
        for target in tensors_in([kwargs["out"]]):
            outdate_copies(target)
    is_staged = stage is not None and stage is not NotImplemented
    if stage is _MIXED and op.name in FORM_ONLY and not op.inplace:
        # Nothing moves, but plain tensors could not stand for these.
        flow.moves += len({t._spec.stage for t in tensors_in((args, kwargs)) if type(t) is DistTensor} - {None}) > 1
    elif stage is _MIXED or (op.inplace and is_staged and type(args[0]) is not DistTensor):
        args, kwargs = _brought_together(op, args, kwargs)
    if flow.is_scheduled and (_saving_hooks() or _backward_id() >= 0 or not _tracks()):
        flow.repeatables += 1
        flow.repeatable(op.name, args, kwargs)
    if not is_staged:
        return run(op, args, kwargs)
    if flow.depth:
        result = run(op, args, kwargs)
        if flow.born is not None and not op.inplace and not any(result is value for value in args):
            flow.born += [weakref.ref(t) for t in tensors_in([result]) if type(t) is DistTensor]
        return result
    flow.depth += 1
    try:
        result = run(op, args, kwargs)
    finally:
        flow.depth -= 1
    if op.inplace or flow.is_stepping or _backward_id() >= 0 or hooks.observer():
        return result
    operands = tensors_in((args, kwargs))
    return map_tensors(lambda t: shared(t) if _is_small(t) and not any(t is o for o in operands) else t, result)


def _is_small(tensor: Tensor) -> bool:
    if type(tensor) is not DistTensor or views.has_aliases(tensor) or tensor.device.type == "meta":
        return False
    return not tensor.ndim or not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def _brought_together(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    operands = tensors_in((args, kwargs))
    staged = [t for t in operands if type(t) is DistTensor and t._spec.stage is not None]
    written = tensors_in([args[:1] if op.inplace else None, kwargs.get("out")])
    if not staged:
        return args, kwargs
    whole = staged[0]._spec.stage.whole
    mesh = (getattr(getattr(written[0], "_spec", None), "stage", None) or whole) if written else _meeting_place(staged)

    def bring(tensor: Any) -> Tensor:
        if type(tensor) is not DistTensor:
            needs_gradient = tensor.requires_grad and torch.is_grad_enabled() and mesh is not whole
            return move(tensor, mesh) if needs_gradient and is_dense(tensor) else tensor
        stage = tensor._spec.stage
        if stage is mesh or not whole.same_grid(tensor.process_mesh if stage is None else stage.whole):
            return tensor
        if stage is not None and isinstance(tensor, nn.Parameter):
            return current.flow.lend(tensor, mesh, move)
        return move(tensor, mesh)

    return map_tensors(bring, (args, kwargs))


def _meeting_place(staged: list[Any]) -> Any:
    """Generation would send a tied table to the last stage for each token. With no gradient, the token can go back."""
    latest = max((t._spec.stage for t in staged), key=lambda stage: stage.index)
    largest = max(staged, key=lambda t: t.shape.numel())
    tracked = torch.is_grad_enabled() and any(t.requires_grad for t in staged if t is not largest)
    stays = isinstance(largest, nn.Parameter) and not tracked and not current.flow.is_scheduled
    return largest._spec.stage if stays else latest
