"""Files without names, which only grow. The system frees them when the process ends, even by a kill."""

import contextlib
import fcntl
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from oarlock.sparse.errors import TableFileError

# Words written at once. The system may cache an aligned piece as one large page, which a read finds sooner.
_PIECE = 1 << 16
_ADVICE = {
    "write": "No row is lost or half updated, and the table can be saved elsewhere. Make room, or give a new folder=.",
    "read": "Check the disk, and load the last save.",
}


def failure(folder: str, verb: str, reason: Any) -> TableFileError:
    reason = getattr(reason, "strerror", None) or reason
    return TableFileError(f"Could not {verb} the table's cold rows in {folder}: {reason}. {_ADVICE[verb]}")


class Scratch:
    """Sizes and offsets count words of four bytes. What was written never changes, so a forked child may read on."""

    def __init__(self, folder: str) -> None:
        self.folder, self.size, self._owner = folder, 0, os.getpid()
        try:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                self.descriptor = os.dup(file.fileno())
        except OSError as error:
            raise failure(folder, "write", error) from None
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        with contextlib.suppress(AttributeError, OSError):  # not every system takes these hints
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_NOATIME)

    @property
    def is_inherited(self) -> bool:
        """Whether it is for the parent of this process to write."""
        return self._owner != os.getpid()

    def append(self, blocks: Iterable[np.ndarray]) -> None:
        """Write all the blocks, or none."""
        size, held = self.size, np.empty(0, np.int32)
        try:
            for words in blocks:
                while (size + len(held) + len(words)) // _PIECE > size // _PIECE:
                    head, words = np.split(words, [_PIECE - size % _PIECE - len(held)])
                    size, held = self._write(np.concatenate([held, head]) if len(held) else head, size), held[:0]
                held = np.concatenate([held, words])
            self.size = self._write(held, size)
        except BaseException:
            with contextlib.suppress(OSError):
                os.ftruncate(self.descriptor, 4 * self.size)
            raise

    def _write(self, words: np.ndarray, start: int) -> int:
        left, offset = words.view(np.uint8), 4 * start
        try:
            while len(left):
                written = os.pwrite(self.descriptor, left.data, offset)
                left, offset = left[written:], offset + written
        except OSError as error:
            raise failure(self.folder, "write", error) from None
        return start + len(words)

    def read(self, start: int, words: np.ndarray) -> None:
        left, offset = words.view(np.uint8), 4 * start
        try:
            while len(left):
                if not (got := os.preadv(self.descriptor, [left.data], offset)):
                    raise OSError("the file ends early")
                left, offset = left[got:], offset + got
        except OSError as error:
            raise failure(self.folder, "read", error) from None
