"""Anonymous memory maps, which grow without a copy and use huge pages, for fast random access."""

import collections
import contextlib
import mmap
import weakref

import numpy as np
import torch

_HUGE_PAGE = 2 << 20
_SMALLEST_REUSED, _LARGEST_REUSED = 1 << 20, 32 << 20
# Buffers that a batch has finished with. The collector may add one on any thread, which a deque allows.
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=4)


def pages(size: int, old: mmap.mmap | None = None) -> mmap.mmap:
    """Zeroed memory that takes no room until it is written. `old` grows by remapping its pages, not by a copy."""
    is_large = size >= 2 * _HUGE_PAGE
    unit = _HUGE_PAGE if is_large else mmap.PAGESIZE
    size = max(-(-size // unit), 1) * unit
    memory = None
    if old is not None:
        # Only Linux can remap, and only while no array is over the memory, as one in a traceback may be.
        with contextlib.suppress(BufferError, SystemError):
            old.resize(size)
            memory = old
    if memory is None:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if old is not None:
            kept = min(size, len(old))
            memory[:kept] = memoryview(old)[:kept]
    if is_large:
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def release(memory: mmap.mmap, start: int, stop: int) -> None:
    """Give back the whole pages within a range of bytes. What they read as afterwards is zeros, or what they held."""
    unit = _HUGE_PAGE if len(memory) >= 2 * _HUGE_PAGE else mmap.PAGESIZE
    start, stop = -(-start // unit) * unit, stop // unit * unit
    if start < stop:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


def floats(rows: int, width: int) -> np.ndarray:
    """Uninitialised, and aligned to a cache line. Large ones are reused: fresh pages cost more than their filling."""
    size = 4 * rows * width
    if not _SMALLEST_REUSED <= size <= _LARGEST_REUSED:
        return torch.empty(rows, width, dtype=torch.float32, device="cpu").numpy()
    memory, padded = None, max(size + size // 8, 2 * _HUGE_PAGE)
    for spare in reversed(_spare.copy()):
        if size <= len(spare) < padded + _HUGE_PAGE:
            with contextlib.suppress(ValueError):  # another thread took it
                _spare.remove(spare)
                memory = spare
                break
    memory = memory or pages(padded)
    # Every view of this array, and every tensor over one, keeps it alive.
    owner = np.frombuffer(memory, np.float32, rows * width)
    weakref.finalize(owner, _spare.append, memory).atexit = False
    return owner.reshape(rows, width)
