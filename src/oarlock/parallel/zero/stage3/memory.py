"""How much memory is free, and making sure that the host gets back what gathered weights have left."""

import contextlib
import ctypes
import mmap
import os
import sys
from pathlib import Path

import torch

from oarlock import comm

_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_LEAVES_HOLES = range(4 << 20, 32 << 20)
"""Smaller blocks find a hole that fits, and glibc maps larger ones on their own."""
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_needed = 0
"""The most resident memory that `make_room` has found to be in use."""


def make_room(nbytes: int, device: torch.device) -> None:
    """Call it before allocating this much. It concerns one rank alone.

    Shards and activations settle in the holes that whole weights leave in glibc's heap, so the next weight needs new
    memory, and a process grows to twice what it holds. Pages that are given back cost a fault when they are used again,
    so that is done only where the process would pass its peak.
    """
    global _needed
    if nbytes in _LEAVES_HOLES and _trim and device.type == "cpu" and _resident() + nbytes > _needed:
        _trim(ctypes.c_size_t(0))
        _needed = max(_needed, _resident() + nbytes)


def _resident() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def free(device: torch.device) -> int:
    """This rank's share, or 0 if that cannot be told."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    ranks, shares = int(os.environ.get("LOCAL_WORLD_SIZE") or comm.world_size()), []
    with contextlib.suppress(OSError, IndexError):  # not Linux
        shares.append((int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10) // ranks)
    for path in _LIMITS if shares else ():
        with contextlib.suppress(OSError, ValueError):  # no container, or one with no limit
            shares.append(int(Path(path).read_text()) // ranks - _resident())
    return max(min(shares, default=0), 0)
