"""A fast path that skips pickle for the commonest messages: a function known by name, a few tensors and scalars.

Pickle spends most of a small message's time importing the names in it. What arrives is the same either way.
"""

import importlib
import marshal
import sys
import types
from collections.abc import Container, Sequence
from typing import Any

import cloudpickle
import torch

from oarlock.rpc.serialize.buffers import DTYPE_NAMES, Part, as_bytes, as_tensor
from oarlock.rpc.serialize.pickler import SCRIPT_MODULES

_ATOMS = {type(None), bool, int, float, str, bytes}
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType
_MAX_VALUES = 12
_TINY = 1024  # bytes that are cheaper to copy twice than to give a frame of their own
# In this version of marshal a tuple starts with "(", which no pickle does.
_VERSION = 2
FIRST_BYTE = ord("(")


def _describe(values: Sequence, parts: list[Part]) -> list | None:
    """Each atom as itself, and each tensor as (bytes, dtype, shape); None if there is anything else.

    The bytes of a tensor that is not tiny are added to `parts` instead.
    """
    if len(values) > _MAX_VALUES:
        return None
    described: list = []
    seen = set()
    for value in values:
        if type(value) is torch.Tensor:
            if value.requires_grad or not value.is_cpu or value.layout is not torch.strided:
                return None
            if value.is_nested or value.is_quantized or id(value) in seen:
                return None
            seen.add(id(value))
            content = as_bytes(value) if value.nbytes <= _TINY else None
            if content is None:
                parts.append(value)
            described.append((content, DTYPE_NAMES[value.dtype], tuple(value.shape)))
        elif type(value) in _ATOMS:
            described.append(value)
        else:
            return None
    return described


def pack_result(value: Any, parts: list[Part]) -> bytes | None:
    is_tuple = type(value) is tuple
    described = _describe(value if is_tuple else (value,), parts)
    return None if described is None else marshal.dumps((is_tuple, described), _VERSION)


def pack_call(label: str, fn: Any, args: Sequence, script_names: Container[str], parts: list[Part]) -> bytes | None:
    if type(fn) not in _FUNCTIONS:
        return None
    module, name = fn.__module__, fn.__name__
    if getattr(sys.modules.get(module), name, None) is not fn:
        return None
    if module in SCRIPT_MODULES:
        if name not in script_names:
            return None
        module = "__main__"
    elif cloudpickle.list_registry_pickle_by_value():
        return None
    described = _describe(args, parts)
    return None if described is None else marshal.dumps(((label, module, name), described), _VERSION)


def unpack(body: Any, parts: list) -> Any:
    head, values = marshal.loads(body)
    parts.reverse()
    for index, value in enumerate(values):
        if type(value) is tuple:
            values[index] = as_tensor(parts.pop() if value[0] is None else bytearray(value[0]), value[1], value[2])
    if type(head) is bool:
        return tuple(values) if head else values[0]
    label, module, name = head
    # A module can be listed while another thread is still importing it.
    fn = getattr(sys.modules.get(module), name, None) or getattr(importlib.import_module(module), name)
    return None, label, fn, values, {}
