"""Functions and classes that arrive by value see copies of what they captured. A write to one is refused.

In one process it would reach the original. Here it would be thrown away with the copy.
"""

import dis
import functools
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import torch
import xxhash

from oarlock.rpc.errors import RpcError
from oarlock.rpc.serialize.buffers import as_bytes

FIX = (
    "Keep the state in an RRef, or behind a function that the receiver has by name: one in a module, or one that the "
    "same script defines above init_rpc. To change a copy on purpose, pass it as an argument"
)


class _Thread(threading.local):
    arrived: list[Any] | None = None
    """The copies in the call that is being unpickled."""


thread = _Thread()
_captured_globals: weakref.WeakKeyDictionary[Any, tuple[str, ...]] = weakref.WeakKeyDictionary()
"""For each function that is a copy, the globals that came with it. It shares their dict with other copies."""


@functools.lru_cache(maxsize=1024)
def assigned_global(code: types.CodeType) -> str | None:
    """A global that this code, or code inside it, assigns or deletes."""
    own = (i.argval for i in dis.get_instructions(code) if i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"))
    inner = (assigned_global(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return next(own, None) or next(filter(None, inner), None)


def note_arrival(copy: Any) -> None:
    if thread.arrived is not None:
        thread.arrived.append(copy)


def fill_function(fill: Callable[[Any, Any], Any], function: Any, state: Any) -> None:
    _captured_globals[function] = tuple(state[1]["__globals__"])
    fill(function, state)
    note_arrival(function)


def is_copy(function: Any) -> bool:
    return type(function) is types.FunctionType and function in _captured_globals


def call_watched(copies: Sequence[Any], call: Callable[[], Any]) -> Any:
    """Return `call()`, unless it changed something that one of `copies` captured."""
    before = _digests(copies)
    result = call()
    for (copy, name), digest in _digests(copies).items():
        if digest != before.get((copy, name)):
            raise RpcError(
                f"{copy.__qualname__} was sent by value, with a copy of {name!r}. The call changed that copy, and the "
                f"change would be lost. {FIX}."
            )
    return result


def _captured(copy: Any) -> Iterator[tuple[str, Any]]:
    yield from ((name, value) for name, value in list(vars(copy).items()) if not name.startswith("__"))
    if isinstance(copy, type):
        return
    yield from ((name, copy.__globals__.get(name)) for name in _captured_globals[copy])
    yield from zip(copy.__code__.co_freevars, copy.__closure__ or (), strict=True)
    yield from zip(copy.__code__.co_varnames[: copy.__code__.co_argcount][::-1], (copy.__defaults__ or ())[::-1])  # noqa: B905
    yield from (copy.__kwdefaults__ or {}).items()


def _digests(copies: Sequence[Any]) -> dict[tuple[Any, str], Any]:
    return {(copy, name): _digest(value) for copy in copies for name, value in _captured(copy)}


def _digest(value: Any) -> Any:
    if isinstance(value, _OPAQUE):
        return id(value)
    hasher = xxhash.xxh3_64()
    try:
        _Hasher(types.SimpleNamespace(write=hasher.update), 5).dump(value)
    except Exception:
        return None
    return hasher.digest()


_OPAQUE = (type, types.FunctionType, types.ModuleType)


class _Hasher(cloudpickle.Pickler):
    """Its pickles are only compared. What is shared with other code, or is watched on its own, stands as its id."""

    def __init__(self, file: Any, protocol: int) -> None:
        super().__init__(file, protocol)
        self._write = file.write

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, _OPAQUE) or type(obj).__module__.startswith("oarlock.rpc."):
            return id(obj)
        if not isinstance(obj, torch.Tensor):
            return None
        for tensor in (obj, obj.grad if obj.is_leaf else None):
            if tensor is None or tensor.is_meta:
                continue
            tensor = tensor.detach().cpu()
            if tensor.layout is torch.strided and not tensor.is_nested:
                self._write(as_bytes(tensor.dequantize() if tensor.is_quantized else tensor))
            elif tensor.is_sparse:
                entries = tensor.coalesce()
                self._write(pickle.dumps((entries.indices().numpy(), bytes(as_bytes(entries.values())))))
        return id(obj) + obj.requires_grad
