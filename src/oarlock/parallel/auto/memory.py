"""How much memory a rank has, and what a model's need of it consists of."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from oarlock import _torch, comm
from oarlock.layout import Mesh

_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Need(NamedTuple):
    """Bytes on the fullest rank."""

    weights: int
    training: int
    """Gradients, and Adam's two moments."""
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


def at_hand(mesh: Mesh) -> int:
    """The least that any of these ranks has. It is what is installed and not what is free, so that runs agree."""
    device, group = comm.device(), comm.group_of(mesh.ranks)
    if device.type == "cpu":
        own = _of_host() // int(os.environ.get("LOCAL_WORLD_SIZE") or comm.world_size())
    else:
        own = _torch.devices.properties(device).total_memory
    return min(group.gather_json(own, "parallelize")) if comm.rank() in mesh.ranks else own


def _of_host() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no container, or one with no limit
            limits.append(int(Path(path).read_text()))
    return min(limits)


def readable(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes:.0f} bytes"
