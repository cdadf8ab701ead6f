"""The array that `numpy()` gives. In one process it is the tensor's memory, so the two must not drift apart.

A write to the array is carried to the tensor. Its buffer is read-only, so a write that we cannot see fails in NumPy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.errors import UnsupportedError
from oarlock.tensor import views
from oarlock.tensor.dispatch.fingerprints import fingerprint_of
from oarlock.tensor.dist_tensor import DistTensor

_WRITE_TO_FIRST = (np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal)


class _Source:
    """The tensor behind an array and all its views."""

    def __init__(self, tensor: DistTensor, whole: Tensor, buffer: np.ndarray) -> None:
        self.tensor, self.whole, self.buffer = tensor, whole, buffer
        self.is_shared = tensor._spec.layout.is_whole and tensor._link is None
        self.stamp = views.stamp_of(views.root_of(tensor))

    def require_current(self) -> None:
        if not self.is_shared and self.stamp != views.stamp_of(views.root_of(self.tensor)):
            raise UnsupportedError(
                "numpy: this array is a gathered copy, and its tensor has been written to since. "
                "Call numpy() again for the new value, or numpy().copy() to keep the old one."
            )

    def store(self) -> None:
        with torch.no_grad():
            if self.is_shared:
                views.note_write(self.tensor)
            else:
                views.assign(self.tensor, self.whole)
        views.record_write(self.tensor, fingerprint_of("a write through numpy()", [self.tensor, self.whole]))
        self.stamp = views.stamp_of(views.root_of(self.tensor))


class TiedArray(np.ndarray):
    """What is computed from it is an ordinary array."""

    _source: _Source | None = None

    def __array_finalize__(self, parent: Any) -> None:
        source = getattr(parent, "_source", None)
        if source is not None:
            source.require_current()
            self._source = source if np.may_share_memory(_bare(self), source.buffer) else None

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _call(getattr(ufunc, method), args, kwargs, writes_first=method == "at")

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        in_place = func in _WRITE_TO_FIRST or (func is np.nan_to_num and kwargs.get("copy") is False)
        return _call(func, args, kwargs, writes_first=in_place)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy().__reduce_ex__(protocol)


def _bare(array: np.ndarray) -> np.ndarray:
    return np.ndarray.view(array, np.ndarray)


def _call(func: Callable[..., Any], args: tuple, kwargs: dict[str, Any], writes_first: bool = False) -> Any:
    """Call `func` on ordinary arrays, and carry what it wrote to their tensors."""
    out = kwargs.get("out")
    targets = [*args[:writes_first], *(out if isinstance(out, tuple) else [out])]
    opened: list[tuple[TiedArray, np.ndarray]] = []

    def plain(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(plain, value))
        if not isinstance(value, TiedArray):
            return value
        array = _bare(value)
        if (source := value._source) is not None:
            source.require_current()
            if any(value is target for target in targets):
                array.flags.writeable = True
        opened.append((value, array))
        return array

    result = func(*plain(args), **{name: plain(value) for name, value in kwargs.items()})
    for source in {value._source for value, array in opened if value._source and array.flags.writeable}:
        source.store()
    for value, array in opened:
        if result is array:
            return value
        if value._source and type(result) is np.ndarray and np.may_share_memory(result, value._source.buffer):
            return _tied(result, value._source)
    return result


def _tied(array: np.ndarray, source: _Source) -> TiedArray:
    tied = array.view(TiedArray)
    tied._source, tied.flags.writeable = source, False
    return tied


def _method(name: str, writes: bool) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call(getattr(np.ndarray, name), args, kwargs, writes)


_WRITING = ("__setitem__", "fill", "sort", "partition", "put")
for _name in (*_WRITING, "__getitem__", "__repr__", "__str__", "astype", "copy", "flatten", "item", "tolist"):
    setattr(TiedArray, _name, _method(_name, _name in _WRITING))


def tie(array: np.ndarray, tensor: DistTensor) -> np.ndarray:
    """`array`, which holds the whole value of `tensor`, as `tensor.numpy()` returns it."""
    return _tied(array, _Source(tensor.data, torch.from_numpy(array), array))  # type: ignore[arg-type]
