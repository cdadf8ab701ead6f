"""The machines that are planned for: how fast a rank is, and which ranks share a host."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from oarlock import comm
from oarlock.layout import Mesh
from oarlock.parallel.planner.cost_model import CALL
from oarlock.parallel.planner.speeds import ACCELERATOR, Speeds


class Link(NamedTuple):
    """Between the `ranks` members of a group."""

    ranks: int
    latency: float
    bandwidth: float
    is_local: bool

    def seconds(self, calls: Any, received: Any) -> Any:
        """Of so many collectives, in which a rank receives so many bytes in all. Both may be arrays."""
        return (calls * self.latency * math.log2(self.ranks) + received / self.bandwidth) * (self.ranks > 1)

    @property
    def foreign(self) -> float:
        """The share of an evenly split tensor that is on other ranks."""
        return 1 - 1 / self.ranks


class Cluster(NamedTuple):
    per_host: int
    is_accelerator: bool
    flops: float
    memory_bandwidth: float
    latency: float
    bandwidth: float
    """Bytes a second that a rank receives from its own host."""
    network: float
    """The same, from other hosts."""

    @classmethod
    def usual(cls, per_host: int, is_accelerator: bool) -> "Cluster":
        speeds = ACCELERATOR if is_accelerator else Speeds()
        ((latency, bandwidth),) = speeds.links(Mesh([0]))
        return cls(per_host, is_accelerator, speeds.flops, speeds.memory_bandwidth, latency, bandwidth, bandwidth / 4)

    @classmethod
    def at_hand(cls, mesh: Mesh) -> "Cluster":
        """Every rank of `mesh` calls it, and all agree."""
        per_host = int(os.environ.get("LOCAL_WORLD_SIZE") or comm.world_size())
        if comm.rank() in mesh.ranks:
            per_host = math.gcd(*comm.group_of(mesh.ranks).gather_json(per_host, "parallelize"))
        return cls.usual(per_host, comm.device().type != "cpu")

    def link(self, sizes: Mapping[str, int], names: Iterable[str]) -> Link:
        """Of the groups that span these dimensions of a mesh. One that leaves its host goes at the network's pace."""
        spanned = [name for name in names if sizes.get(name, 1) > 1]
        order = list(sizes)
        reach = math.prod(sizes[name] for name in order[min(map(order.index, spanned), default=len(order)) :])
        is_local = self.per_host % reach == 0 or math.prod(sizes.values()) <= self.per_host
        ranks = math.prod(sizes[name] for name in spanned)
        return Link(
            ranks, self.latency * (1 if is_local else 2), self.bandwidth if is_local else self.network, is_local
        )

    def busy(self, flops: Any, nbytes: Any, calls: Any) -> Any:
        """Seconds of a rank's own work."""
        return self.beside(flops / self.flops + nbytes / self.memory_bandwidth, calls * CALL)

    def beside(self, device: Any, host: Any) -> Any:
        """Seconds for both. An accelerator runs while the host dispatches."""
        return np.maximum(device, host) if self.is_accelerator else device + host
