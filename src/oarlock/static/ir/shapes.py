"""The types of an operator's results, from the types of its operands, without running it."""

import functools
import logging
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import _torch
from oarlock._torch.dispatch import OpOverload
from oarlock.static.ir.graph import TensorType, get_rng_state, traits, type_of

_SOME_NUMBER = 0.5
# These only write to their operands, and torch has no shape function for them.
_WITHOUT_RESULT = {"_fused_sgd_", "_fused_adagrad_"}


class _Literal(NamedTuple):
    """Keeps 1, 1.0 and True apart in a key."""

    kind: type
    value: Any


def infer(target: Any, args: Any, kwargs: Any) -> Any:
    """Operands are given as types. Raises what the call itself would, as far as types show it."""
    if isinstance(target, OpOverload):
        if traits(target).name in _WITHOUT_RESULT:
            return None
        return _infer(target, _frozen(args), tuple((name, _frozen(value)) for name, value in kwargs.items()))
    if target is operator.getitem:
        if type(args[0]) is not tuple:
            raise TypeError("its operand has no items")
        return args[0][args[1]]
    if target is get_rng_state:
        return type_of(get_rng_state(args[0]))
    return None if traits(target).effects else float


def _frozen(value: Any) -> Any:
    if type(value) is TensorType:
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return None if isinstance(value, torch.Generator) else _Literal(type(value), value)


def _example(value: Any) -> Any:
    if type(value) is TensorType:
        return value.empty()
    if type(value) is _Literal:
        return _SOME_NUMBER if value.value is float else value.value
    return value if value is None else [_example(item) for item in value]


@functools.cache
def _mode() -> Any:
    return _torch.compiler.FakeTensorMode(allow_fallback_kernels=False)


# A model repeats its layers, so nearly every call has been seen before.
@functools.lru_cache(maxsize=1 << 14)
def _infer(target: Any, args: tuple, kwargs: tuple) -> Any:
    log = logging.getLogger(_torch.compiler.FakeTensorMode.__module__)
    disabled, log.disabled = log.disabled, True  # it prints each error that it raises
    try:
        with _mode(), torch.inference_mode(False), torch.no_grad(), _torch.dispatch.no_autocast():
            return _types(target(*_example(args), **{name: _example(value) for name, value in kwargs}))
    finally:
        log.disabled = disabled


def _types(result: Any) -> Any:
    if isinstance(result, Tensor) and result.layout is not torch.strided:
        raise NotImplementedError("its result is a sparse tensor")
    return tuple(map(_types, result)) if isinstance(result, list | tuple) else type_of(result)
