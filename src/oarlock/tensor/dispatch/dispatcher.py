"""Where every call on a DistTensor arrives: find its plan, reshard the operands, call it on the shards, wrap.

This runs once for each operation of a model, with cold caches, so the usual cases are written out.
"""

import functools
import operator
import types
from collections import deque
from collections.abc import Callable
from math import inf
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch
from oarlock._torch.tree import map_tensors, tensors_in
from oarlock.comm import world
from oarlock.comm.pairing.signature import origin
from oarlock.comm.pairing.trail import note
from oarlock.comm.settings import settings
from oarlock.errors import UnsupportedError
from oarlock.tensor import views
from oarlock.tensor.dispatch import templates, totals
from oarlock.tensor.dispatch.fallback import fallback, run_whole
from oarlock.tensor.dispatch.fingerprints import fingerprinted, number_results, scan, values_read
from oarlock.tensor.dispatch.hooks import PlacementHint, op_adapters, overridden
from oarlock.tensor.dispatch.modes import refuse_lost_gradient, refuse_observers
from oarlock.tensor.dispatch.op import HANDLERS, WITHOUT_FINGERPRINT, Handler, Op
from oarlock.tensor.dispatch.op_plan import OpPlan
from oarlock.tensor.dispatch.reshard_cache import cached_reshard
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.interop import is_dtensor, with_dist_tensors
from oarlock.tensor.operands import check_agreement
from oarlock.tensor.replica_check import note_with_plains

MAX_PLANS, MAX_PER_LENGTH = 4096, 32768
"""Those made in full, and those that every length adds: made from templates, at about a kilobyte each, or hinted.

A plan is a pure function of its key, so ranks need not agree on which they still hold.
"""

_plans: dict[tuple, Any] = {}
_full_keys: deque[tuple] = deque()
_per_length_keys: deque[tuple] = deque()
_ops: dict[Any, Op] = {}
_make_wrapper, _shares_storage = _torch.tensors.make_subclass, _torch.tensors.shares_storage
_dispatch_modes, _function_modes = _torch.dispatch.is_traced, _torch.dispatch.has_function_modes
_in_transform, _in_jit_trace = _torch.dispatch.in_transform, _torch.dispatch.in_jit_trace
_tracks = torch.is_grad_enabled
_BY_VALUE = {str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
_SEQUENCES, _TRUE, _FALSE = (list, tuple), (bool, 1), (bool, 0)
_NO_KEYWORDS: dict[str, Any] = {}
_UNPLANNED, _NOT_LOOKED_UP = object(), object()


class _Opaque(Exception):
    """An argument that cannot be part of a key."""


def _scan(value: Any, key: list, operands: list, op: Op) -> Any:
    """Add what matters of an argument to the key, and return it with shards in place of DistTensors."""
    kind = type(value)
    if kind is DistTensor:
        key.append(value._spec)
        operands.append(value)
        return value._local
    if kind is float or kind is int:
        if op.ignores_numbers and 0 < abs(value) < inf:
            key.append(kind)
        else:
            key.append(value if kind is int else value.hex())  # 1 == 1.0, and nan != nan
    elif kind in _BY_VALUE:
        key.append(value)
    elif kind is slice:
        start, stop = value.start, value.stop
        if (start is None or type(start) is int) and (stop is None or type(stop) is int) and value.step is None:
            key.append((slice, start, stop, None))
        else:
            bounds = start, stop, value.step
            key.append((slice, *map(_bound, bounds)))
            key.append(tuple(map(type, bounds)))  # a tensor among them is a part of the fingerprint
    elif kind is bool:
        key.append(_TRUE if value else _FALSE)
    elif isinstance(value, _SEQUENCES):
        key.append((kind, len(value)))
        items = []
        for item in value:
            if type(item) is int and not op.ignores_numbers:
                key.append(item)
            else:
                item = _scan(item, key, operands, op)
            items.append(item)
        return items if isinstance(value, list) else tuple(items)
    elif isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_quantized or value.is_nested:
            raise _Opaque
        if kind is not Tensor and is_dtensor(value):
            raise _Opaque
        key.append((value.shape, value.stride(), value.dtype))
        operands.append(value)
    elif isinstance(value, complex | np.generic):
        key.append((kind, repr(value)))
    else:
        raise _Opaque
    return value


def _bound(value: Any) -> int | None:
    return None if value is None else operator.index(value)


def _read(op: Op, args: tuple, kwargs: dict[str, Any], hint: Any) -> tuple[tuple, list[Any], list[Any], dict[str, Any]]:
    """A call's key, its operands, and its arguments and keywords with shards in place of DistTensors."""
    key, operands, local_args = [op, hint], [], []
    for value in args:
        kind = type(value)
        if kind is DistTensor:
            key.append(value._spec)
            operands.append(value)
            value = value._local
        elif value is None or (kind is int and not op.ignores_numbers):
            key.append(value)
        else:
            value = _scan(value, key, operands, op)
        local_args.append(value)
    if not kwargs:
        return tuple(key), operands, local_args, _NO_KEYWORDS
    local_kwargs = {}
    for name, value in kwargs.items():
        key.append((name,))
        local_kwargs[name] = _scan(value, key, operands, op)
    return tuple(key), operands, local_args, local_kwargs


def dispatch(op: Op, args: tuple, kwargs: dict[str, Any], hint: Any = _NOT_LOOKED_UP) -> Any:
    """Run an operation by its rule."""
    if hint is _NOT_LOOKED_UP:
        if overridden and (overrides := overridden.get(get_ident())) is not None:
            return overrides.run(dispatch, op, args, kwargs)
        hint = None
    if kwargs and "out" in kwargs:
        return _into_out(op, args, kwargs)
    try:
        key, operands, local_args, local_kwargs = _read(op, args, kwargs, hint)
    except _Opaque:
        return _without_key(op, args, kwargs)
    plan = _plans.get(key, _UNPLANNED)
    if type(plan) is not OpPlan:
        if plan is _UNPLANNED:
            plan = _plan_and_cache(key, op, args, kwargs, operands, hint)
        if type(plan) is not OpPlan:
            return plan(operands) if plan else _without_plan(op, args, kwargs)
    if op.inplace and operands[0]._link is not None:
        return fallback(op, args, kwargs)
    if settings.checking:
        check_agreement(op.name, args, kwargs)
    return _run(plan, args, kwargs, operands, local_args, local_kwargs)


def _dispatch_directly(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """`fingerprinted` and `dispatch` in one, for an operation that writes nothing. The arguments are read once."""
    state = origin.state
    if state.is_inside or settings.checking or (overridden and get_ident() in overridden) or "out" in kwargs:
        return fingerprinted(op, args, kwargs)
    try:
        key, operands, local_args, local_kwargs = _read(op, args, kwargs, None)
    except _Opaque:
        return fingerprinted(op, args, kwargs)
    plan = _plans.get(key, _UNPLANNED)
    if type(plan) is not OpPlan:
        if plan is _UNPLANNED:
            plan = _plan_and_cache(key, op, args, kwargs, operands, None)
        if type(plan) is not OpPlan:
            return plan(operands) if plan else fingerprinted(op, args, kwargs)
    if (numbers := plan.numbers) is None:
        if not plan.peers:
            is_plain = plan.peers is not None
            return (
                _run(plan, args, kwargs, operands, local_args, local_kwargs) if is_plain else op.enter(op, args, kwargs)
            )
        if len(args) == 2 and op.ignores_numbers and type(number := args[1]) in (int, float) and not kwargs:
            numbers = _usual_numbers(op, args, kwargs, operands) if number != number or number == -1 else (number,)
        elif (numbers := _usual_numbers(op, args, kwargs, operands)) is not None and not {int, float} & {*key}:
            plan.numbers = numbers
        if numbers is None:
            return fingerprinted(op, args, kwargs)
    parents: tuple[int, ...] = ()
    plains: Any = ()
    for operand in operands:
        if type(operand) is DistTensor:
            parents += operand._made, operand._writes.last
        else:
            plains += (operand,)
    if plains:
        fingerprint = note_with_plains(op.name, op.salt + _tracks(), parents, numbers, [*plains], plan.peers or ())
    else:
        fingerprint = note(op.name, op.salt + _tracks(), parents, numbers)
    outer = state.fingerprint
    try:
        state.fingerprint, state.is_inside = fingerprint, True
        result = _run(plan, args, kwargs, operands, local_args, local_kwargs)
    finally:
        state.fingerprint, state.is_inside = outer, False
    if type(result) is DistTensor:
        result._made = fingerprint
    elif isinstance(result, tuple | list):
        number_results(op.name, result, fingerprint, args)
    return result


def _usual_numbers(op: Op, args: tuple, kwargs: dict[str, Any], operands: list[Any]) -> tuple | None:
    """What a call's fingerprint takes from it besides tensors. None if it takes other tensors than the operands."""
    parents: list[int] = []
    numbers: list[Any] = []
    plains: list[Tensor] = []
    scan(values_read(op, args, kwargs), parents, numbers, plains)
    return tuple(numbers) if len(parents) // 2 + len(plains) == len(operands) else None


def _run(
    plan: OpPlan, args: tuple, kwargs: dict[str, Any], operands: list[Any], local_args: list[Any], local_kwargs: Any
) -> Any:
    if not plan.simple:
        return plan.run(args, kwargs, operands)
    for position, slot, how in plan.reshards:
        local_args[slot] = cached_reshard(operands[position], local_args[slot], how)
    result = plan.func(*local_args, **local_kwargs) if local_kwargs else plan.func(*local_args)

    if (spec := plan.fresh) is not None and result.dtype is spec.dtype and result.stride() == plan.fresh_strides:
        tensor = _make_wrapper(DistTensor, spec.template)
        tensor._local = result
        tensor._spec = spec
        return tensor
    base = operands[0]
    if (spec := plan.view) is not None and base._link is None and _shares_storage(result, base._local):
        tensor = _make_wrapper(DistTensor, spec.template)
        tensor._local = result
        tensor._spec = spec
        views.adopt(tensor, base)
        return tensor
    if plan.op.inplace:
        views.note_write(base)
        return result if result is None else base
    return plan.finish(result, args, kwargs, operands)


def plan_of(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
    """A call's plan, or None, and its operands. Nothing runs."""
    try:
        key, operands, _, _ = _read(op, args, kwargs, None)
    except _Opaque:
        return None, []
    plan = _plans.get(key, _UNPLANNED)
    return (_plan_and_cache(key, op, args, kwargs, operands, None) if plan is _UNPLANNED else plan), operands


def _without_key(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    if any(map(is_dtensor, tensors_in((args, kwargs)))):
        return dispatch(op, *with_dist_tensors(args, kwargs))
    # Such as a traced learning rate, which calls again with a float in its place.
    for value in (*args, *kwargs.values()):
        if not isinstance(value, Tensor) and hasattr(type(value), "__torch_function__"):
            return value.__torch_function__(op.func, (type(value),), args, kwargs)
    return fallback(op, args, kwargs)


def _plan_and_cache(
    key: tuple, op: Op, args: tuple, kwargs: dict[str, Any], operands: list[Any], hint: PlacementHint | None
) -> Any:
    if DistTensor not in map(type, operands) or (op.inplace and not (args and isinstance(args[0], DistTensor))):
        return None
    plan = templates.plan_for(key, op, args, kwargs, operands, hint)
    # Under autocast a call may run that would otherwise fail, so a failure is not kept if it may be one of dtypes.
    if plan is not None or len({t.dtype for t in operands if t.is_floating_point()}) < 2:
        is_per_length = hint is not None or (isinstance(plan, OpPlan) and plan.is_instance)
        keys, limit = (_per_length_keys, MAX_PER_LENGTH) if is_per_length else (_full_keys, MAX_PLANS)
        if len(keys) >= limit:
            _plans.pop(keys.popleft(), None)
        keys.append(key)
        _plans[key] = plan
    return plan


def _without_plan(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    if op.name in ("__getitem__", "__setitem__") and not settings.checking:
        # Torch reads a scalar tensor as a number, and with a number there may be a plan.
        items = args[1] if type(args[1]) is tuple else (args[1],)
        scalars = [isinstance(i, Tensor) and i.ndim == 0 and i.dtype in (torch.int32, torch.int64) for i in items]
        if any(scalars):
            index = tuple(int(item) if scalar else item for item, scalar in zip(items, scalars, strict=True))
            return dispatch(op, (args[0], index, *args[2:]), kwargs)
    for name in ("alpha", "value") if op.name.startswith(("add", "sub")) and not settings.checking else ():
        # So it reads these too. An optimizer whose rate is a tensor gives one for each parameter.
        if type(number := kwargs.get(name)) is Tensor and number.ndim == 0 and not number.requires_grad:
            return dispatch(op, args, {**kwargs, name: number.item()})
    # A plain tensor is whole, so writing into one needs the whole value: no rule could do better.
    into_plain = op.inplace and args and not isinstance(args[0], DistTensor)
    result = (run_whole if into_plain else fallback)(op, args, kwargs)
    if into_plain and totals.accumulates(op.name, args):
        totals.protect(args[0], tensors_in((args, kwargs)))
    return result


def _into_out(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Compute the result as usual and copy it, if `out` has its shape and dtype. Otherwise they affect the result."""
    out, rest = kwargs["out"], {name: value for name, value in kwargs.items() if name != "out"}
    operands, targets = tensors_in((args, rest)), tensors_in([out])
    if out is None:
        return dispatch(op, args, rest)
    tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (*operands, *targets))
    if tracked or not any(isinstance(t, DistTensor) for t in operands):
        return fallback(op, args, kwargs)
    result = dispatch(op, args, rest)
    values = tensors_in([result])
    if [(t.shape, t.dtype) for t in values] != [(t.shape, t.dtype) for t in targets]:
        return fallback(op, args, kwargs)
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)
    return out if isinstance(result, Tensor) else type(result)(targets)


def decompose(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    return _torch.dispatch.redispatch(op.func, (DistTensor,), args, kwargs)


def _refuse_collective(op: Op, args: tuple, kwargs: dict[str, Any]) -> None:
    raise UnsupportedError(
        f"torch.distributed.{op.name} works on each rank's own tensor, and a DistTensor is one value for all. "
        "Pass x.to_local(), or use ol.reshard. A reduction such as a loss is global already, and so is a total of "
        "those: give a torchmetrics metric sync_on_compute=False."
    )


def by_rule(op: Op) -> Handler:
    """What runs the operation if no handler does."""
    return decompose if op.composite else dispatch if op.rule else fallback


def op_for(func: Any) -> Op:
    op = _ops.get(func)
    if op is None:
        op = Op(func)
        named = None if op.composite or op.user_rule else HANDLERS.get(op.name)
        if op.inplace and not (op.composite or op.user_rule):
            named = HANDLERS.get(f"{op.name}_", named)
        if op.composite and func.__module__ == "torch.distributed.distributed_c10d":
            named = _refuse_collective
        op.run = HANDLERS.get(func) or named or by_rule(op)
        computes = op.run is not decompose and op.run not in WITHOUT_FINGERPRINT
        for adapt in op_adapters:
            adapt(op)
        op.enter = fingerprinted if computes else op.run
        is_direct = op.run is dispatch and not (op.inplace or op.on_lists)
        op.enter_eagerly = _dispatch_directly if is_direct else op.enter
        _ops[func] = op
    return op


def forget_plans() -> None:
    _ops.clear()
    _plans.clear()
    _full_keys.clear()
    _per_length_keys.clear()
    templates.forget()


world.on_change.append(forget_plans)


def _torch_function(cls: type, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
    op = _ops.get(func) or op_for(func)
    if _dispatch_modes() or _in_transform() or _in_jit_trace():
        refuse_observers(op.name)
        return op.enter(op, args, kwargs or _NO_KEYWORDS)
    return op.enter_eagerly(op, args, kwargs or _NO_KEYWORDS)


def _torch_dispatch(cls: type, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
    """The safety net, for calls that skip `__torch_function__`: they get the full value, never a bare shard."""
    op = op_for(func)
    if op.name == "set":
        return op.run(op, args, {})
    refuse_lost_gradient(op.name, tensors_in((args, kwargs)))
    with _torch.dispatch.above_autograd():
        result = run_whole(op, args, kwargs or {}, plain_results=True)
        if not func.is_view:
            return result
        # The layer above will declare the result a view of the wrapper, for which it must have no history.
        if any(t.requires_grad for t in tensors_in([result])):
            raise UnsupportedError(
                f"{op.name}: this call hides a DistTensor's gradient from us. Pass its full_tensor()."
            )
        return map_tensors(Tensor.clone, result)


def _method(func: Any) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        if _function_modes() and _torch.dispatch.has_users_function_mode():
            return func(*args, **kwargs)
        op = _ops.get(func) or op_for(func)
        if _dispatch_modes() or _in_transform() or _in_jit_trace():
            refuse_observers(op.name)
            return op.enter(op, args, kwargs)
        return op.enter_eagerly(op, args, kwargs)

    # By these names, `help` finds the docstring that it inherits from Tensor.
    method.__module__, method.__name__ = DistTensor.__module__, func.__name__
    method.__qualname__ = f"DistTensor.{func.__name__}"
    return method


def _install() -> None:
    DistTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment]
    DistTensor.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
    # Methods go straight to dispatch, which saves torch's search for an override.
    # With item methods of its own the class would count as a sequence, and `torch.tensor([loss])` would fail.
    for name in vars(_torch.tensors.TensorBase).keys() - {"__getitem__", "__setitem__", "__delitem__"}:
        func = getattr(Tensor, name)
        is_method = isinstance(func, types.MethodDescriptorType | types.WrapperDescriptorType)
        if is_method and name not in vars(DistTensor) and name.startswith("_") == name.endswith("__"):
            setattr(DistTensor, name, _method(func))
    cast = DistTensor.to

    @functools.wraps(cast)
    def to(*args: Any, **kwargs: Any) -> Any:
        # Models cast to the dtype that they have already, twice in every norm.
        if len(args) == 2 and args[1] is args[0]._spec.dtype and not (kwargs or _function_modes()):
            return args[0]
        return cast(*args, **kwargs)

    DistTensor.to = to  # type: ignore[method-assign]


_install()
