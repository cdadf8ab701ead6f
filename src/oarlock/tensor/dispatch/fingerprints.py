"""Give each DistTensor a fingerprint of how it was made, which every collective that it enters compares.

It covers the operation, the grad mode, its numbers, the bytes of its plain operands, and its other operands'
fingerprints. (A GPU's plain operands give only their shapes, and their values are compared as sketches.)
It never covers a shard's values, whose last bits may differ between replicas. A tensor has two: `_made` is that of the
call that returned it, and `_writes.last` that of the last write to it or to any alias.

Only the outermost call counts. So a fingerprint depends on no cache, and a call changes only its results' and targets'.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm.pairing.signature import digest, origin, site
from oarlock.comm.pairing.trail import MINUS_ONE, note
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.operands import refuse_lost_gradient
from oarlock.tensor.replica_check import note_with_plains, require_same_gradient
from oarlock.tensor.views import record_write

_is_traced, _tracks = _torch.dispatch.is_traced, torch.is_grad_enabled
_NAMED = {str, type(None), type(...), torch.dtype, torch.layout, torch.memory_format}
_NAN = digest("nan")
FORM_ONLY = {"to", "cpu", "cuda", "type_as", "view_as", "reshape_as", "expand_as", "resize_as"}
"""These read the values of their first operand alone. The others may name a device, which differs by rank."""
_OVERWRITES = {"copy", "zero", "fill"}
_SCALED_BY_BETA = {"addmm", "addmv", "addr", "addbmm", "baddbmm"}


@functools.lru_cache(maxsize=1024)
def _named(value: Any) -> int:
    return digest(str(value))


def scan(values: Iterable[Any], parents: list[int], numbers: list[Any], plains: list[Tensor]) -> Any:
    """Sort arguments into the three lists. Returns a DistTensor among them, or None."""
    found = None
    for value in values:
        kind = type(value)
        if kind is DistTensor:
            found = value
            parents += value._made, value._writes.last
        elif kind is int or kind is float or kind is bool:
            numbers.append(MINUS_ONE if value == -1 else value if value == value else _NAN)
        elif kind in _NAMED:
            numbers.append(_named(value))
        elif isinstance(value, Tensor):
            plains.append(value)
        elif isinstance(value, np.ndarray):
            numbers.append(0 if value.dtype.hasobject else xxhash.xxh3_64_intdigest(value.tobytes()))
        elif (inner := scan(_parts(value), parents, numbers, plains)) is not None:
            found = inner
    return found


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, slice | range):
        return value.start, value.stop, value.step
    if isinstance(value, complex | np.complexfloating):
        return float(value.real), float(value.imag)
    if isinstance(value, int | np.integer | np.bool_):
        return (int(value),)
    return (float(value),) if isinstance(value, float | np.floating) else ()


def fingerprint_of(name: str, values: Iterable[Any], ranks: tuple[int, ...] = ()) -> int:
    """`ranks` are those that must give the same values."""
    parents: list[int] = []
    numbers: list[Any] = []
    plains: list[Tensor] = []
    scan(values, parents, numbers, plains)
    return note_with_plains(name, _named(name), parents, numbers, plains, ranks)


def note_gradient(grad: Tensor, ranks: tuple[int, ...]) -> None:
    """A hook or a custom Function gave this gradient, so the rest of the backward pass depends on it too."""
    state, untouched = origin.state, type(grad) is DistTensor and not (grad._made or grad._writes.last)
    if state.fingerprint and not (state.is_inside or untouched) and len(ranks) == comm.world_size():
        state.fingerprint = note("backward", 0, (state.fingerprint, fingerprint_of("a gradient", [grad], ranks)))


def values_read(op: Op, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """Leaves out what may be fresh from `torch.empty`, and a plain target, which is each rank's own."""
    if op.name in FORM_ONLY:
        return [*args[:1], *(value for value in args[1:] if isinstance(value, torch.dtype))]
    unread = op.inplace or (op.name in _SCALED_BY_BETA and kwargs.get("beta") == 0)
    values = list(args[1:] if unread and args and type(args[0]) is not DistTensor else args)
    for name, value in kwargs.items():
        if name != "out" and name != "device":
            values += name, value
    return values


def fingerprinted(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run a call under its fingerprint, and give that to its results. The usual operands are scanned in line."""
    state = origin.state
    if state.is_inside:
        return op.run(op, args, kwargs)
    first = args[0] if args else None
    if kwargs or type(first) is not DistTensor or op.inplace or op.name in FORM_ONLY or _is_traced():
        return _any_call(op, args, kwargs)
    parents: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()
    for value in args:
        if type(value) is DistTensor:
            parents += value._made, value._writes.last
        elif type(value) is int:
            numbers += (MINUS_ONE if value == -1 else value,)
        else:
            return _any_call(op, args, kwargs)
    if not first._spec.peers:
        return op.run(op, args, kwargs)
    outer, fingerprint = state.fingerprint, note(op.name, op.salt + _tracks(), parents, numbers)
    try:
        state.fingerprint, state.is_inside = fingerprint, True
        result = op.run(op, args, kwargs)
    finally:
        state.fingerprint, state.is_inside = outer, False
    if type(result) is DistTensor:
        if result is not first and not result._made:
            result._made = fingerprint
    elif isinstance(result, tuple | list):
        number_results(op.name, result, fingerprint, args)
    return result


def _any_call(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    state = origin.state
    if op.on_lists and args and isinstance(args[0], list | tuple):
        return _on_lists(op, args, kwargs)
    parents: list[int] = []
    numbers: list[Any] = []
    plains: list[Tensor] = []
    usual = not (kwargs or op.inplace or op.name in FORM_ONLY)
    operand = scan(args if usual else values_read(op, args, kwargs), parents, numbers, plains)
    if operand is None or not operand._spec.peers:
        return op.run(op, args, kwargs)
    if op.inplace and op.name in _OVERWRITES and args and type(args[0]) is DistTensor and not args[0]._partial_view:
        parents[1] = 0  # earlier writes no longer matter
    if plains and operand._spec.leaves_ranks_out:
        refuse_lost_gradient(op.name, plains, operand._spec.layout.mesh)
    if _is_traced() and (trace := _torch.dispatch.recorder()):
        trace.note_call(operand._spec.peers, hash((op.salt, *numbers)), plains)
        fingerprint = 0
    else:
        fingerprint = note_with_plains(op.name, op.salt + _tracks(), parents, numbers, plains, operand._spec.peers)
    outer, into_plain = state.fingerprint, op.inplace and args and type(args[0]) is Tensor
    try:
        state.fingerprint, state.is_inside = fingerprint, True
        result = op.run(op, args, kwargs)
    finally:
        state.fingerprint, state.is_inside = outer, False
    if not fingerprint:
        return result
    if into_plain and type(total := args[0]) is DistTensor:
        # See `totals`. Later calls no longer read its bytes, and each rank may have begun with its own.
        memory, earlier = _torch.tensors.base_of(total._local), (fingerprint, total._writes.last)
        fingerprint = note_with_plains(op.name, op.salt, earlier, (), [memory], operand._spec.peers)
    if op.inplace or (kwargs and kwargs.get("out") is not None):
        for target in _torch.tree.tensors_in([args[:1] if op.inplace else kwargs["out"]]):
            if type(target) is DistTensor:
                record_write(target, fingerprint)
            elif torch.is_grad_enabled() and target.grad_fn is not None and comm.rank() in operand._spec.peers:
                # Backward may start from this plain tensor, and so pass dispatch by.
                check = functools.partial(require_same_gradient, op.name, operand._spec.peers, fingerprint, site())
                _torch.tensors.base_of(target).register_hook(check)
    elif type(result) is DistTensor:
        if not result._made and not (args and result is args[0]):
            result._made = fingerprint
    elif isinstance(result, tuple | list):
        number_results(op.name, result, fingerprint, args)
    return result


def number_results(name: str, results: Iterable[Any], fingerprint: int, operands: Sequence[Any] = ()) -> None:
    """Tell the results of one call apart, or `x.chunk(2)[rank]` would pass."""
    for position, result in enumerate(results):
        if type(result) is DistTensor and not result._made and not any(result is operand for operand in operands):
            result._made = note(name, position, (fingerprint,))


def _on_lists(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Each position in the lists is a call of its own, since they may mix meshes, and hold plain tensors."""
    state, fingerprints = origin.state, []
    if not state.is_stepping and not _torch.dispatch.is_recorded():
        listed = [value for value in args if isinstance(value, list | tuple) and len(value) == len(args[0])]
        numbers: list[Any] = []
        parents: list[int] = []
        plains: list[Tensor] = []
        others = [value for value in args if not any(value is column for column in listed)]
        scan((*others, *kwargs.values()), parents, numbers, plains)
        shared = plains
        for row in zip(*listed, strict=True):
            own_parents, own_numbers, plains = [*parents], [*numbers], []
            operand = scan(row, own_parents, own_numbers, plains)
            if operand is None or not operand._spec.peers:
                fingerprints.append(0)
            else:
                peers = operand._spec.peers
                fingerprints.append(
                    note_with_plains(op.name, op.salt, own_parents, own_numbers, shared + plains, peers)
                )
    outer = state.fingerprint
    try:
        # Norms share collectives, which can carry a fingerprint only if all their tensors are on the same ranks.
        if fingerprints and len({t._spec.peers for t in args[0] if type(t) is DistTensor}) == 1 and not op.inplace:
            state.fingerprint = note(op.name, op.salt, [each for each in fingerprints if each])
        state.is_inside = True
        result = op.run(op, args, kwargs)
    finally:
        state.fingerprint, state.is_inside = outer, False
    for tensor, fingerprint in zip(args[0] if op.inplace else result or (), fingerprints, strict=False):
        if type(tensor) is DistTensor and op.inplace:
            record_write(tensor, fingerprint)
        elif type(tensor) is DistTensor:
            tensor._made = fingerprint
    return result
