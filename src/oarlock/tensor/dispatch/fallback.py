"""Run any call without a rule: gather the operands, call the plain function on every rank, and write back."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock._torch.tree import map_tensors, replace_tensors, tensors_in
from oarlock._util.callsite import user_stacklevel
from oarlock.comm.pairing import sketches
from oarlock.errors import CommError, FallbackWarning, UnsupportedError
from oarlock.layout import Layout, Mesh
from oarlock.tensor import views
from oarlock.tensor.dispatch import hooks
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.operands import (
    check_agreement,
    common_mesh,
    is_dense,
    placeholder,
)
from oarlock.tensor.replica_check import checksum_of, differences
from oarlock.tensor.resharding import sparse_grads
from oarlock.tensor.spec import spec_for

_warned: set[str] = set()


def fallback(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    gathers = any(isinstance(t, DistTensor) and not t._spec.layout.is_whole for t in tensors_in((args, kwargs)))
    result = run_whole(op, args, kwargs)
    if gathers and (observer := hooks.observer()):
        observer.note_fallback(op.name)
    elif gathers:
        comm.note_fallback(op.name)
        if op.name not in _warned:
            _warned.add(op.name)
            warnings.warn(
                f"{op.name} has no sharding rule for this call, so each rank gathered its operands and ran all of it. "
                "The result is right, but costs more. ol.add_rule gives an operator of your own a rule.",
                FallbackWarning,
                stacklevel=user_stacklevel(),
            )
    return result


def run_whole(op: Op, args: tuple, kwargs: dict[str, Any], plain_results: bool = False) -> Any:
    """The fallback without its warning, for calls that need whole values by their nature."""
    if observer := hooks.observer():
        return observer.watch(op, args, kwargs, lambda: run_gathered(op, args, kwargs, plain_results), True)
    stages = (t._spec.stage for t in tensors_in((args, kwargs)) if type(t) is DistTensor)
    if (stage := next(filter(None, stages), None)) is not None:
        return stage.run_whole(op, args, kwargs, plain_results)
    return run_gathered(op, args, kwargs, plain_results)


def run_gathered(op: Op, args: tuple, kwargs: dict[str, Any], plain_results: bool) -> Any:
    operands = tensors_in((args, kwargs))
    distributed = {id(t): t for t in operands if isinstance(t, DistTensor)}
    if not distributed:
        # They hide in an argument that we cannot look into, so each is met again below autograd.
        with _torch.dispatch.no_dispatch():
            return op.func(*args, **kwargs)
    mesh = common_mesh(op.name, operands)
    targets = tensors_in([args[:1] if op.inplace else None, kwargs.get("out")])
    for operand in operands:
        if isinstance(operand, DistTensor) and any(operand is target for target in targets):
            views.require_writable(op.name, operand)
    if comm.checking():
        check_agreement(op.name, args, kwargs)
    device = next(iter(distributed.values())).device
    with _torch.dispatch.outside_selective_checkpoint():
        fulls = {key: _whole_value(tensor) for key, tensor in distributed.items()}
    if op.name in ("embedding", "embedding_bag"):
        for key, tensor in distributed.items():
            sparse_grads.divert(tensor, fulls[key])
    versions = {key: _torch.tensors.version(full) for key, full in fulls.items()}
    inputs = [fulls.get(id(t), t) for t in operands]
    if comm.rank() in mesh.ranks:
        result = _call_with_same_rng(op, mesh, device, *replace_tensors((args, kwargs), inputs))
    else:
        result = _call_outside(op, args, kwargs, inputs, mesh, any(id(t) not in distributed for t in targets))

    if sketches.unverified and (
        plain_results or not tensors_in([result]) or any(id(t) not in distributed for t in targets)
    ):
        sketches.verify()
    for key, tensor in distributed.items():
        if _torch.tensors.version(fulls[key]) != versions[key] or any(tensor is target for target in targets):
            _write_back(op, tensor, fulls[key])
        elif writes_unseen(op, tensor, args, kwargs):
            _write_back(op, tensor.data, fulls[key].data)  # type: ignore[arg-type]
        elif not _torch.tensors.shares_storage(fulls[key], tensor._local):
            views.watch(tensor, fulls[key])

    def distribute(position: int, value: Tensor) -> Tensor:
        if any(value is plain for plain in operands) or not is_dense(value):
            return value
        if (same := next((distributed[key] for key, full in fulls.items() if full is value), None)) is not None:
            return value if plain_results and not targets else same
        viewed = next((i for i, t in enumerate(inputs) if t.layout == torch.strided and _is_view_of(value, t)), None)
        base = None if viewed is None else operands[viewed]
        if plain_results or (base is not None and not isinstance(base, DistTensor)):
            return value
        where = value.device if comm.rank() in mesh.ranks else device
        tensor = wrap(value, spec_for(Layout.replicated(mesh, value.shape), value.dtype, where, value.stride()))
        if isinstance(base, DistTensor) and viewed is not None:
            views.adopt(tensor, base)
            if base._link is not None or inputs[viewed] is not base._local:
                others = [None if t is inputs[viewed] else t.detach().clone() for t in inputs]
                again = retake(op, args, kwargs, others, position)
                views.link(tensor, base, again if op.is_repeatable else _retake_by_strides(value, inputs[viewed]))
        return tensor

    return replace_tensors(result, [distribute(*item) for item in enumerate(tensors_in([result]))])


def retake(op: Op, args: tuple, kwargs: dict, others: list[Tensor | None], position: int) -> Callable[[Tensor], Tensor]:
    """A function that takes the same view of another tensor, which goes where `others` has None."""
    marker = torch.empty(0)
    template = map_tensors(lambda _: marker, (args, kwargs))

    def take(base: Tensor) -> Tensor:
        new_args, new_kwargs = replace_tensors(template, [base if t is None else t for t in others])
        result = op.run(op, new_args, new_kwargs) if isinstance(base, DistTensor) else op.func(*new_args, **new_kwargs)
        return tensors_in([result])[position]

    return take


def _retake_by_strides(view: Tensor, whole: Tensor) -> Callable[[Tensor], Tensor]:
    if view.dtype is not whole.dtype:
        raise UnsupportedError("this function returns a view of a DistTensor in another dtype. Return its clone().")
    shape, strides, offset = view.shape, view.stride(), view.storage_offset() - whole.storage_offset()
    op = Op(lambda base: base.as_strided(shape, strides, base.storage_offset() + offset))
    op.run = run_whole
    return retake(op, (whole,), {}, [None], 0)


def _is_view_of(value: Tensor, operand: Tensor) -> bool:
    return not operand.is_nested and not value.is_nested and _torch.tensors.shares_storage(value, operand)


def _whole_value(tensor: DistTensor) -> Tensor:
    spec = tensor._spec
    if spec.layout.is_whole and tensor._link is None and tensor._local.stride() == spec.strides:
        return tensor._local
    full = views.full_copy(tensor)
    if not full.is_inference():
        return full
    # An inference tensor has no version counter to show a write.
    with torch.inference_mode(False), torch.no_grad():
        return torch.empty_strided(full.shape, full.stride(), dtype=full.dtype, device=full.device).copy_(full)


def _call_with_same_rng(op: Op, mesh: Mesh, device: torch.device, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Call the function, and if it drew random numbers make sure that every rank drew the same."""
    generator = kwargs.get("generator") or _torch.devices.default_generator(device)
    if len(mesh.ranks) == 1:
        return op.func(*args, **kwargs)
    before = generator.get_state()
    result = op.func(*args, **kwargs)
    with _torch.dispatch.unobserved():
        drew = not torch.equal(before, generator.get_state())
    if drew:
        own = {f"{op.name} draws random numbers, but the generator's state": checksum_of(before)}
        if problem := differences(mesh, own, call=f"a random draw, which all ranks must make, in {op.name}"):
            raise CommError(
                f"{problem}. Call torch.manual_seed with one seed on every rank, and draw the same numbers on each."
            )
    return result


def _call_outside(op: Op, args: tuple, kwargs: dict, inputs: list[Tensor], mesh: Mesh, writes_plain: bool) -> Any:
    error = outside_error(op.name, mesh)
    if writes_plain:
        raise error
    args, kwargs = replace_tensors((args, kwargs), [t if t.is_meta else placeholder(t) for t in inputs])
    try:
        return op.func(*args, **kwargs)
    except (RuntimeError, TypeError) as cause:
        raise error from cause


def outside_error(name: str, mesh: Mesh) -> UnsupportedError:
    return UnsupportedError(
        f"{name} needs the tensor's values, but rank {comm.rank()} is outside its mesh, ranks {mesh.process_ids}. "
        "Call it on those ranks alone, or ol.reshard the tensor to a mesh that holds this rank."
    )


def writes_unseen(op: Op, operand: Tensor, args: tuple, kwargs: dict[str, Any]) -> bool:
    """These kernels write to operands without counting a version, as any that is not torch's own may."""
    for schema in op.schemas:
        for position, argument in enumerate(() if schema.name.startswith("aten::") else schema.arguments):
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            if argument.is_write and any(operand is t for t in tensors_in([given])):
                return True
    return op.name.startswith(("_fused_", "_amp_")) or (
        operand.ndim == 1 and ("batch_norm" in op.name or op.name == "instance_norm")
    )


def _write_back(op: Op, tensor: DistTensor, full: Tensor) -> None:
    spec = tensor._spec
    in_place = tensor._link is None and full is tensor._local
    if full.shape != spec.shape or (in_place and full.stride() != spec.strides):
        if views.has_aliases(tensor) and not in_place:
            raise UnsupportedError(f"{op.name}: cannot resize a DistTensor that has views. Resize a clone() of it.")
        layout = Layout.replicated(spec.layout.mesh, full.shape)
        resized = wrap(full, spec_for(layout, spec.dtype, spec.device, full.stride()))
        resized._write_counter = tensor._write_counter
        views.rebind(tensor, resized)
    elif not in_place:
        views.require_writable(op.name, tensor)
        views.assign(tensor, full)
    views.note_write(tensor)
