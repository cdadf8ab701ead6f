"""Operations on lists of tensors, as optimizers and gradient clipping call them: one call on all the shards."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm, rules
from oarlock.comm.settings import settings
from oarlock.layout import Layout
from oarlock.tensor import views
from oarlock.tensor.dispatch.fallback import fallback
from oarlock.tensor.dispatch.op import Op, handles
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.local import shard_of
from oarlock.tensor.operands import check_agreement
from oarlock.tensor.spec import Spec, spec_for

_IS_REDUCED = attrgetter("is_reduced")


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Tensor)


def _fits(tensor: Any, lead: Any) -> bool:
    """Whether this operand's shard can be handed over, as it is, beside the leading operand's."""
    if type(lead) is not DistTensor:
        return type(tensor) is not DistTensor
    if type(tensor) is not DistTensor:
        return tensor.ndim == 0 and not tensor.requires_grad
    spec = tensor._spec
    if tensor._link is not None or spec.coordinate is None:
        return False
    if spec is lead._spec or spec.layout == lead._spec.layout:
        return not spec.layout.has_partial
    return tensor.ndim == 0 and spec.layout.is_whole and not tensor.requires_grad


def _specs(tensors: Iterable[Any]) -> list[Spec | None]:
    return [t._spec if type(t) is DistTensor and t._link is None else None for t in tensors]


def _note_writes(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) is DistTensor and (tensor._write_counter or tensor._reshards):
            views.note_write(tensor)


def _aligned(args: tuple, kwargs: dict[str, Any]) -> bool:
    leads = next((value for value in args if _is_tensor_list(value)), None)
    if leads is None:
        return False
    # Usually every list has the very specs of the first, which is quicker to see than that each tensor fits.
    specs = _specs(leads)
    if None in specs or not all(map(_IS_REDUCED, specs)):
        specs = []
    for value in (*args, *kwargs.values()):
        if value is leads and specs:
            continue
        if _is_tensor_list(value):
            if len(value) != len(leads) or not (_specs(value) == specs or all(map(_fits, value, leads))):
                return False
        elif isinstance(value, Tensor):
            sharded = type(value) is DistTensor and not (value._spec.layout.is_whole and value._spec.coordinate)
            if sharded or (value.requires_grad and torch.is_grad_enabled()):
                return False
    return True


def _on_shards(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    def localise(value: Any) -> Any:
        return [t._local if type(t) is DistTensor else t for t in value] if _is_tensor_list(value) else shard_of(value)

    if settings.checking:
        check_agreement(op.name, args, kwargs)
    return op.func(*map(localise, args), **{name: localise(value) for name, value in kwargs.items()})


_LISTED = {name.removesuffix("_") for name in dir(torch) if name.startswith("_foreach_")} - {"_foreach_max"}


@handles(*(name for name in _LISTED if rules.is_pointwise(name.removeprefix("_foreach_"))))
def _foreach(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    if not _aligned(args, kwargs):
        return _one_by_one(op, args, kwargs)
    results, leads = _on_shards(op, args, kwargs), next(filter(_is_tensor_list, args))
    if op.inplace:
        _note_writes(leads)
        return leads
    return tuple(map(_like, results, leads))


def _like(local: Tensor, lead: Any) -> Tensor:
    if type(lead) is not DistTensor:
        return local
    spec = lead._spec.gradient
    return wrap(local, spec if local.dtype is spec.dtype else spec_for(spec.layout, local.dtype, spec.device))


def _one_by_one(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    name = op.name.removeprefix("_foreach_")
    lengths = {len(value) for value in args if isinstance(value, list | tuple)}
    # These take their arguments as the operation on one tensor does.
    if len(lengths) != 1 or set(kwargs) - {"alpha", "value"} or not _is_tensor_list(args[0]):
        return fallback(op, args, kwargs)
    name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name) + "_" * op.inplace
    rows = [[v[i] if isinstance(v, list | tuple) else v for v in args] for i in range(lengths.pop())]
    if len(args) == 4:  # addcmul and addcdiv, whose numbers may come in one tensor
        values = args[3].tolist() if isinstance(args[3], Tensor) else [row[3] for row in rows]
        results = tuple(getattr(row[0], name)(*row[1:3], value=v) for row, v in zip(rows, values, strict=True))
    else:
        results = tuple(getattr(first, name)(*rest, **kwargs) for first, *rest in rows)
    return args[0] if op.inplace else results


@handles("_fused_adam _fused_adamw _fused_sgd _fused_adagrad")
def _fused_step(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    # Where parameters live on several meshes, a rank steps those that it holds.
    held = [i for i, p in enumerate(args[0]) if type(p) is not DistTensor or p._spec.coordinate is not None]
    if not held:
        return None
    if len(held) < len(args[0]):
        args = tuple([value[i] for i in held] if _is_tensor_list(value) else value for value in args)
    if not _aligned(args, kwargs):
        return fallback(op, args, kwargs)
    result = _on_shards(op, args, kwargs)
    for tensors in filter(_is_tensor_list, args):
        _note_writes(tensors)
    return result


@handles("_amp_foreach_non_finite_check_and_unscale")
def _unscale(op: Op, args: tuple, kwargs: dict[str, Any]) -> None:
    """`GradScaler.unscale_`. Each rank looks at its own shards, and one number tells all whether any overflowed."""
    if len(args) != 3 or not _aligned(args[:1], {}) or DistTensor in map(type, args[1:]):
        return fallback(op, args, kwargs)
    grads, found, scale = args
    op.func(list(map(shard_of, grads)), found, scale)
    _note_writes(grads)
    for ranks in dict.fromkeys(t.process_mesh.ranks for t in grads if type(t) is DistTensor):
        comm.group_of(ranks).all_reduce_(found, "max")
    return None


@handles("_foreach_norm")
def _norms(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The norms of any number of sharded tensors cost one collective for each set of ranks that shares some."""
    tensors, order = args[0], args[1] if len(args) > 1 else kwargs.get("ord", 2)
    dtype = args[2] if len(args) > 2 else kwargs.get("dtype")
    if (
        not order > 0
        or not _aligned(args[:1], {})
        or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
    ):
        return tuple(torch.linalg.vector_norm(t, order, dtype=dtype) for t in tensors)
    # An empty shard has no largest element, and a zero changes no norm.
    shards = [local if local.numel() else local.new_zeros(1) for local in map(shard_of, tensors)]
    norms = list(_torch.dispatch.foreach_norm(shards, order, dtype=dtype))
    batches: dict[tuple, list[int]] = {}
    for i, tensor in enumerate(tensors):
        if type(tensor) is DistTensor and not tensor._spec.layout.is_whole:
            batches.setdefault((tensor.process_mesh, tensor._spec.layout.order, norms[i].dtype), []).append(i)
    for (mesh, axes, _), members in batches.items():
        group, own = (
            comm.group_of(mesh.submesh(sorted(axes), comm.rank()).ranks),
            torch.stack([norms[i] for i in members]),
        )
        everyone = own.new_empty(group.size, len(members))
        group.all_gather_into(everyone.unbind(), own)
        for i, norm in zip(members, torch.linalg.vector_norm(everyone, order, dim=0), strict=True):
            norms[i] = norm.clone()
    return tuple(
        wrap(norm, spec_for(Layout.replicated(t.process_mesh, ()), norm.dtype, t.device))
        if type(t) is DistTensor
        else norm
        for norm, t in zip(norms, tensors, strict=True)
    )
