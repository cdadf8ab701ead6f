"""Reshard a tensor from one mesh to another, in one all-to-all among the ranks of both."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.layout import Layout, Shard
from oarlock.tensor.resharding.resharder import Resharder

Block = list[np.ndarray]
"""Local positions along each dimension."""


class CrossMesh(Resharder):
    """Neither layout is partial, so the transpose is the same exchange backwards."""

    summed_axes: frozenset[int] = frozenset()

    def __init__(self, source: Layout, target: Layout, rank: int, device: torch.device) -> None:
        self.source, self.target, self.rank, self.device = source, target, rank, device
        self.ranks = tuple(sorted({*source.mesh.ranks, *target.mesh.ranks}))
        self.is_identity, self.sum_group = rank not in self.ranks, None

    @cached_property
    def transposed(self) -> "CrossMesh":
        return CrossMesh(self.target, self.source, self.rank, self.device)

    def run(self, local: Tensor) -> Tensor:
        def empty(shape: tuple[int, ...], device: torch.device | str = self.device) -> Tensor:
            return torch.empty(shape, dtype=local.dtype, device=device)

        sent = [self._overlap(self.rank, other) for other in self.ranks]
        received = [self._overlap(other, self.rank) for other in self.ranks]
        ins = [empty((0,)) if blocks is None else local[_index(blocks[0], self.device)] for blocks in sent]
        outs = [empty((0,) if blocks is None else tuple(map(len, blocks[1]))) for blocks in received]
        comm.group_of(self.ranks).all_to_all_into(outs, ins)
        if (coordinate := self.target.mesh.coordinate(self.rank)) is None:
            return empty(self.target.shape, "meta")
        result = empty(self.target.local_shape(coordinate))
        for blocks, piece in zip(received, outs, strict=True):
            if blocks is not None:
                result[_index(blocks[1], self.device)] = piece
        return result

    def _overlap(self, sender: int, receiver: int) -> tuple[Block, Block] | None:
        """What `sender` gives `receiver`, by its place on each of them."""
        start, end = self.source.mesh.coordinate(sender), self.target.mesh.coordinate(receiver)
        if start is None or end is None:
            return None
        # Of the ranks that hold copies, a receiver asks those in line with itself. Outsiders spread the load.
        mesh = self.source.mesh
        nearest = mesh.coordinate(receiver if receiver in mesh.ranks else mesh.ranks[receiver % len(mesh.ranks)]) or ()
        if any(a != b and not isinstance(p, Shard) for a, b, p in zip(start, nearest, self.source.placements)):  # noqa: B905
            return None
        shared = [
            np.intersect1d(self.source.indices(dim, start), self.target.indices(dim, end), True, return_indices=True)
            for dim in range(len(self.source.shape))
        ]
        return [found[1] for found in shared], [found[2] for found in shared]


def _index(block: Block, device: torch.device) -> tuple:
    if all(len(p) and p[-1] - p[0] == len(p) - 1 for p in block):
        return tuple(slice(int(p[0]), int(p[-1]) + 1) for p in block)
    return tuple(_torch.devices.upload(p, device) for p in np.ix_(*block))
