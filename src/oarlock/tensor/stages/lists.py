"""Operations on lists of tensors from several stages, as optimizers and clipping call them: one call for each stage."""

from typing import Any

import torch
from torch import Tensor

from oarlock import comm
from oarlock.tensor import views
from oarlock.tensor.dispatch.op import Handler, Op
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.local import shard_of
from oarlock.tensor.stages.flow import current
from oarlock.tensor.stages.moves import line_of, move, outdate_copies, shared

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"


def _stage(value: Any) -> Any:
    return value._spec.stage if type(value) is DistTensor else None


def run(inner: Handler, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    leads = next((value for value in args if isinstance(value, list | tuple)), ())
    rows: dict[Any, list[int]] = {}
    for i, lead in enumerate(leads):
        rows.setdefault(_stage(lead), []).append(i)
        if op.inplace:
            outdate_copies(lead)
    if not any(rows) and not any(_stage(t) for value in args if isinstance(value, list | tuple) for t in value):
        return inner(op, tuple(map(shared, args)), kwargs)
    results: dict[int, Any] = {}
    flow = current.flow
    flow.depth += 1
    try:
        for stage, own in rows.items():
            part = tuple(_part(value, stage, own, len(leads), op) for value in args)
            named = {name: _part(value, stage, own, len(leads), op) for name, value in kwargs.items()}
            results.update(zip(own, _on_stage(inner, op, part, named, stage) or (), strict=False))
    finally:
        flow.depth -= 1
    if op.name == _UNSCALE:
        for line in dict.fromkeys(line_of(stage.whole) for stage in rows if stage):
            comm.group_of(line).all_reduce_(args[1], "max")
    if op.inplace:
        return leads if op.name.startswith("_foreach_") else None
    return tuple(results[i] for i in range(len(leads)))


def _part(value: Any, stage: Any, own: list[int], count: int, op: Op) -> Any:
    if isinstance(value, list | tuple) and len(value) == count:
        return [_brought(value[i], stage) for i in own]
    if type(value) is Tensor and value.shape == (count,) and op.name.startswith("_foreach_addc"):
        return value[own]  # a number for each row
    return _brought(value, stage)


def _brought(value: Any, stage: Any) -> Any:
    if type(value) is not DistTensor or _stage(value) is stage:
        return value
    return shared(value) if stage is None else move(value, stage)


def _on_stage(inner: Handler, op: Op, args: tuple, kwargs: dict[str, Any], stage: Any) -> Any:
    lists = [value for value in args if isinstance(value, list)]
    tracked = torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for value in lists for t in value)
    if stage and not stage.is_here and op.inplace and not tracked:
        for tensor in lists[0]:
            views.note_write(tensor)
        torch.autograd.graph.increment_version(map(shard_of, lists[0]))
        return None
    results = inner(op, args, kwargs)
    if stage is None or op.name != "_foreach_norm" or len({norm.dtype for norm in results}) > 1:
        return results
    # They are about to be combined, and would each travel alone.
    return [norm.clone() for norm in shared(torch.stack(results)).unbind()]
