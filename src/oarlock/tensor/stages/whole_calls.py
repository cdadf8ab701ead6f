"""The fallback on a stage. The others must learn its result's shape, and keep generators and plain tensors in step.

Where they can work that out alone, they do. Otherwise the operands go to all stages, and each runs the call.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from oarlock._torch.tree import leaves, map_tensors, replace_tensors, tensors_in
from oarlock.layout import Layout
from oarlock.tensor import views
from oarlock.tensor.dispatch.fallback import run_gathered, writes_unseen
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.local import shard_of
from oarlock.tensor.ops import random
from oarlock.tensor.spec import spec_for
from oarlock.tensor.stages import placeholders
from oarlock.tensor.stages.moves import shared
from oarlock.tensor.stages.placeholders import Trial

_STEADY = random.NAMES | {"native_dropout", "alpha_dropout", "feature_alpha_dropout", "scaled_dot_product_attention"}
"""How many numbers these draw does not depend on their operands' values."""
_REMEMBERED = 1024
_trials: dict[Hashable, Trial | None] = {}


def run_whole(mesh: Any, op: Op, args: tuple, kwargs: dict[str, Any], plain_results: bool) -> Any:
    operands, targets = tensors_in((args, kwargs)), tensors_in([args[:1] if op.inplace else None, kwargs.get("out")])
    device = next(t.device for t in operands if type(t) is DistTensor)
    trial = None if plain_results else _trial(op, args, kwargs, device)
    seen = trial.written if trial else [False] * len(operands)
    pairs = zip(operands, seen, strict=True)
    targets += [t for t, is_written in pairs if is_written or writes_unseen(op, t, args, kwargs)]
    needs_values = trial is None or not (targets or trial.sources) or (trial.draws and op.name not in _STEADY)
    if trial is None or needs_values or any(type(target) is not DistTensor for target in targets):
        return _everywhere(op, args, kwargs, targets, plain_results)
    if mesh.is_here:
        return run_gathered(op, args, kwargs, plain_results)
    if trial.draws and device.type != "meta":
        with torch.no_grad():
            some_args, some_kwargs = map_tensors(_some_values, (args, kwargs))
            op.func(*some_args, **some_kwargs)
    if trial.returns_view or any(seen):
        with placeholders.unsaved():
            return run_gathered(op, args, kwargs, plain_results)

    for target in targets:
        views.note_write(target)  # type: ignore[arg-type]

    def distribute(local: Tensor) -> DistTensor:
        return wrap(local, spec_for(Layout.replicated(mesh, local.shape), local.dtype, device, local.stride()))

    return map_tensors(distribute, placeholders.stand_in(trial, list(map(shard_of, operands))))


def _some_values(tensor: Tensor) -> Tensor:
    if type(tensor) is not DistTensor:
        return tensor
    return torch.full_like(tensor._spec.meta(), 0.5 if tensor.dtype.is_floating_point else 1, device=tensor.device)


def _trial(op: Op, args: tuple, kwargs: dict[str, Any], device: torch.device) -> Trial | None:
    """The same on every rank, whatever each remembers."""
    described = tuple(map(_described, leaves((args, kwargs))))
    conditions = placeholders.conditions(tensors_in((args, kwargs)), device)
    key = op.func, len(args), *kwargs, described, conditions, repr(map_tensors(lambda _: 0, (args, kwargs)))
    if key not in _trials:
        if len(_trials) >= _REMEMBERED:
            del _trials[next(iter(_trials))]
        try:
            args, kwargs = map_tensors(_blank, (args, kwargs))
            _trials[key] = placeholders.try_call(op.func, args, kwargs, device)
        except Exception:
            _trials[key] = None
    return _trials[key]


def _described(value: Any) -> Hashable:
    if type(value) is DistTensor:
        return value._spec
    return (value.shape, value.dtype, value.layout) if isinstance(value, Tensor) and not value.is_nested else None


def _blank(tensor: Tensor) -> Tensor:
    return tensor._spec.meta().requires_grad_(tensor.requires_grad) if type(tensor) is DistTensor else tensor


def _everywhere(op: Op, args: tuple, kwargs: dict[str, Any], targets: list[Tensor], plain_results: bool) -> Any:
    operands = tensors_in((args, kwargs))
    moved = {key: shared(t) for key, t in {id(t): t for t in operands}.items()}
    written = {id(t): (t, moved[id(t)].clone()) for t in targets if type(t) is DistTensor and t._spec.stage}
    copies = [written[id(t)][1] if id(t) in written else moved[id(t)] for t in operands]
    new_args, new_kwargs = replace_tensors((args, kwargs), copies)
    result = run_gathered(op, new_args, new_kwargs, plain_results)
    for target, copy in written.values():
        (target.data if writes_unseen(op, target, args, kwargs) else target).copy_(copy)
    originals = {id(copy): target for target, copy in written.values()}
    for value in tensors_in([result]):
        if type(value) is DistTensor and id(value) not in originals and views.has_aliases(value):
            # It is a view of a copy, so a write to it would miss the stage's own tensor.
            for operand in operands:
                if type(operand) is DistTensor and operand._spec.stage is not None:
                    value._own_writes().twins += (operand._own_writes(),)
    return map_tensors(lambda value: originals.get(id(value), value), result)
