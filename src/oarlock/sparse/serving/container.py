"""A file of arrays that is written as a stream and read through a memory map. docs/serving.md has the layout.

Each page has a checksum, which is compared when the page is first used. So opening reads no array.
"""

import json
import math
import mmap
import os
import secrets
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from oarlock.sparse.errors import TableFileError

MAGIC, VERSION = b"oarlock.weights\n", 1
PAGE = 16 << 10
_ALIGNMENT = 64
_TRAILER = struct.Struct("<QQ")  # the length and the checksum of the JSON before it
_LARGEST_JSON = 64 << 20


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, 0
        self.id = secrets.randbits(63)
        self._page, self._sums = xxhash.xxh3_64(seed=self.id), bytearray()
        self.write(MAGIC)

    def start_array(self) -> int:
        """The offset of what is written next."""
        self.write(bytes(-self._size % _ALIGNMENT))
        return self._size

    def write(self, data: bytes | np.ndarray) -> None:
        rest = memoryview(data) if isinstance(data, bytes) else data.ravel().view(np.uint8).data
        self._file.write(rest)
        while rest:
            room = PAGE - self._size % PAGE
            part, rest = rest[:room], rest[room:]
            self._page.update(part)
            self._size += len(part)
            if len(part) == room:
                self._sums += self._page.intdigest().to_bytes(8, "little")
                self._page.reset()

    def finish(self, description: dict[str, Any]) -> None:
        self.write(bytes(-self._size % PAGE))
        text = json.dumps({"version": VERSION, "id": self.id, "pages": self._size // PAGE, **description}).encode()
        self._file.write(self._sums + text + _TRAILER.pack(len(text), xxhash.xxh3_64_intdigest(text)))


class Reader:
    """The map lasts for as long as any of its arrays, so a lookup that is under way outlives a `close`."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)
        try:
            with self.path.open("rb") as file:
                if file.read(len(MAGIC)) != MAGIC:
                    raise TableFileError(f"{path} does not hold exported weights. Give a file of export_weights.")
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise TableFileError(f"Cannot read {path}: {error.strerror}. Give a file of export_weights.") from error
        # Reading ahead of a row would fill memory with rows that nobody asked for.
        self._map.madvise(mmap.MADV_RANDOM)
        self._size = len(self._map)
        end = self._size - _TRAILER.size
        length, checksum = _TRAILER.unpack(self._map[end:])
        text = self._map[end - length : end] if length <= min(end, _LARGEST_JSON) else b""
        if xxhash.xxh3_64_intdigest(text) != checksum:
            raise self.damaged("its end is missing or changed")
        try:
            self.description = json.loads(text)
            if (version := self.description["version"]) == VERSION:
                self.id, pages = int(self.description["id"]), int(self.description["pages"])
        except (LookupError, TypeError, ValueError, RecursionError):
            raise self.damaged("its description is not one of weights") from None
        if version != VERSION:
            raise TableFileError(f"{path} has format version {version!r}, and this oarlock reads {VERSION}. Upgrade.")
        if pages * (PAGE + 8) + length != end:
            raise self.damaged("it has the wrong size")
        self._sums = np.frombuffer(self._map, "<u8", pages, pages * PAGE)
        self.is_checked = np.zeros(pages, np.bool_)
        self._written = self._stamp()

    def check_all(self) -> None:
        self.check(np.arange(len(self._sums)))

    def damaged(self, how: str) -> TableFileError:
        return TableFileError(f"{self.path} is damaged: {how}. Copy or export it again.")

    def _stamp(self) -> tuple[int, bytes]:
        size = self._map.size()
        return size, self._map[-_TRAILER.size :] if size == self._size else b""

    def check_unchanged(self) -> None:
        """Touching a page that has been cut off would kill the process."""
        if self._stamp() != self._written:
            raise TableFileError(f"{self.path} was overwritten while it was open. Replace it only by renaming.")

    def array(self, offset: int, dtype: Any, *shape: int) -> "Array":
        size = math.prod(shape)
        end = offset + size * np.dtype(dtype).itemsize
        if min(offset, *shape) < 0 or offset % _ALIGNMENT or end > len(self._sums) * PAGE:
            raise self.damaged("an array lies outside it")
        return Array(self, offset, np.frombuffer(self._map, dtype, size, offset).reshape(shape))

    def check(self, pages: np.ndarray) -> None:
        if not (is_checked := self.is_checked.take(pages)).all():
            for page in np.unique(pages[~is_checked]).tolist():
                if xxhash.xxh3_64_intdigest(self._map[page * PAGE : (page + 1) * PAGE], self.id) != self._sums[page]:
                    raise self.damaged(f"the checksum of the page at byte {page * PAGE:,} is wrong")
                self.is_checked[page] = True


class Array:
    def __init__(self, reader: Reader, offset: int, unchecked: np.ndarray) -> None:
        self._reader, self._offset, self.unchecked = reader, offset, unchecked
        self._pages = slice(offset // PAGE, -(-(offset + unchecked.nbytes) // PAGE))

    def check(self, places: np.ndarray) -> None:
        # A flag for each page is quicker to go through than the rows, unless the pages are many more.
        if len(flags := self._reader.is_checked[self._pages]) <= 16 * len(places) and flags.all():
            return
        size = self.unchecked.strides[0]
        starts = self._offset + places * size
        for within in (*range(0, size - 1, PAGE), size - 1):
            self._reader.check((starts + within) // PAGE)

    def take(self, places: np.ndarray) -> np.ndarray:
        """A copy of these rows."""
        self.check(places)
        return self.unchecked.take(places, axis=0)

    def whole(self) -> np.ndarray:
        self._reader.check(np.arange(self._pages.start, self._pages.stop))
        return self.unchecked
