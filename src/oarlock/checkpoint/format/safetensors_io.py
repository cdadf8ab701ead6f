"""Safetensors files, written one tensor at a time. The library wants them all at once, and hides their offsets."""

import contextlib
import ctypes
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

CHUNK = 1 << 20
"""Bytes that one checksum covers, so that a rank need not read what it does not use."""
_FLUSH = 8 << 20

CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def chunk_checksums(data: memoryview) -> list[str]:
    return [checksum(data[start : start + CHUNK]) for start in range(0, len(data), CHUNK)]


def bytes_of(tensor: Tensor) -> memoryview:
    """The elements in row-major order: the tensor's own memory, where that is how they lie."""
    if not tensor.numel():
        return memoryview(b"")
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    # Not through NumPy, after which the user's tensor could never be resized.
    array: Any = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
    array.owner = dense
    return memoryview(array).cast("B")


def header(
    entries: Mapping[str, tuple[torch.dtype, Sequence[int]]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """The start of a file of these tensors, and the offset of each in the order in which they must follow."""
    fields: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
    starts, end = {}, 0
    for name in sorted(entries, key=lambda name: -entries[name][0].itemsize):  # so that each is aligned
        dtype, shape = entries[name]
        starts[name], end = end, end + math.prod(shape) * dtype.itemsize
        code, shape = (CODES[dtype], shape) if dtype in CODES else ("U8", [*shape, dtype.itemsize])
        fields[name] = {"dtype": code, "shape": list(shape), "data_offsets": [starts[name], end]}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    head = len(text).to_bytes(8, "little") + text
    return head, {name: len(head) + start for name, start in starts.items()}


class Writer:
    """Writes a file, which is on the disk once the `with` block has ended."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self.size = self._flushed = 0

    def write(self, data: bytes | memoryview) -> None:
        data = memoryview(data)
        while len(data):
            count = self._file.write(data[:_FLUSH])
            data, self.size = data[count:], self.size + count
            if self.size - self._flushed >= _FLUSH and hasattr(os, "posix_fadvise"):
                # This starts the disk on these pages while we copy the next, instead of at the final sync.
                with contextlib.suppress(OSError):
                    os.posix_fadvise(self._file.fileno(), self._flushed, 0, os.POSIX_FADV_DONTNEED)
                self._flushed = self.size

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        with self._file:
            if kind is None:
                self.sync()


def write_file(path: Path, blocks: Iterable[bytes | memoryview]) -> int:
    with Writer(path) as writer:
        for block in blocks:
            writer.write(block)
    return writer.size
