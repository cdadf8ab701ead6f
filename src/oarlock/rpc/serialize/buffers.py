"""Out-of-band buffers, the `parts` of a multipart message: tensors' bytes, which travel beside the pickle."""

import contextlib
import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from oarlock._torch.tensors import lazy_flags

# What is sent: flat bytes, or a dense CPU tensor of any strides. It is copied once, straight to where it is going.
Part = memoryview | torch.Tensor

# Below this, a part is cheaper to copy through the socket than to place in shared memory.
SMALL = 32 << 10
# One core cannot copy as fast as memory allows, so from this size two share the work.
_PARALLEL_COPY = 4 << 20

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_NUMPY_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_NUMPY = {name: np.dtype(name) for name in _NUMPY_NAMES.split()}

# The result is a view of the address given: nothing is copied, and the GIL is kept.
_view_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100


def _is_flat(tensor: torch.Tensor) -> bool:
    # A zero tensor, which autograd makes, has elements and no memory.
    return tensor.is_contiguous() and tensor.data_ptr() != 0 and not lazy_flags(tensor)


def as_tensor(buffer: Any, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor over the writable `buffer`, which it keeps alive."""
    if dtype := _NUMPY.get(name):
        return torch.from_numpy(np.ndarray(shape, dtype, buffer))
    return torch.from_numpy(np.ndarray(shape, f"u{_DTYPES[name].itemsize}", buffer)).view(_DTYPES[name])


def copy_into(target: np.ndarray, part: Part) -> None:
    """Fill the bytes of `target` with `part`."""
    if not isinstance(part, memoryview) and not _is_flat(part):
        if part.element_size() == 1:
            part = part.view(torch.uint8)  # PyTorch cannot copy its types of under a byte
        as_tensor(target, DTYPE_NAMES[part.dtype], tuple(part.shape)).copy_(part.detach())
        return
    size = middle = part.nbytes
    if size >= _PARALLEL_COPY and len(os.sched_getaffinity(0)) > 1:
        with contextlib.suppress(RuntimeError):  # the interpreter is ending
            half = _copy_thread(os.getpid()).submit(_copy_range, target, part, size // 2, size)
            middle = size // 2
    _copy_range(target, part, 0, middle)
    if middle < size and half.cancel():
        _copy_range(target, part, middle, size)
    elif middle < size:
        half.result()


def _copy_range(target: np.ndarray, part: Part, start: int, end: int) -> None:
    target[start:end] = np.frombuffer(as_bytes(part), np.uint8, end - start, start)


@functools.cache
def _copy_thread(process: int) -> ThreadPoolExecutor:
    """Kept by process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(1, "oarlock-rpc-copy")


def as_bytes(part: Part) -> memoryview:
    """The bytes of `part`. They may be its own memory, so use them while `part` is held."""
    if isinstance(part, memoryview):
        return part
    if _is_flat(part):
        return _view_at(part.data_ptr(), part.nbytes, _READ_ONLY)
    flat = np.empty(part.nbytes, np.uint8)
    if flat.size:
        copy_into(flat, part)
    return flat.data
