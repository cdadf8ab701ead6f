"""The input side of data parallelism: shard each batch of a loader along its first dimension."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DistributedSampler

from oarlock._torch import tree
from oarlock.errors import LayoutError
from oarlock.layout import Mesh, Shard
from oarlock.layout.layout import read_placements
from oarlock.tensor import reshard
from oarlock.tensor.mesh import require_in_job
from oarlock.tensor.replica_check import checksum_of, require_same, share_random_state

_FIX = "Give every rank the same loader, with the whole batch size and no DistributedSampler: it is split for you."


def shard_dataloader(loader: Iterable[Any], mesh: Mesh, dim: str | int = "dp") -> "ShardedLoader":
    """Yield the batches that `loader` gives one process, with each tensor sharded by rows. Every rank iterates.

    Args:
        loader: The same loader on every rank, with the whole batch size and no `DistributedSampler`.
        mesh: The model's mesh.
        dim: The mesh dimension that splits the batch.

    Raises:
        LayoutError: The loader has a `DistributedSampler`.
        CommError: While iterating, if the ranks' batches differ.

    Example:
        >>> (batch,) = ol.shard_dataloader([{"x": torch.ones(8, 3)}], ol.init_mesh(dp=2))
        >>> batch["x"].shape, batch["x"].to_local().shape
        (torch.Size([8, 3]), torch.Size([4, 3]))
    """
    return ShardedLoader(loader, mesh, dim)


class ShardedLoader:
    """Every rank loads the whole batch and keeps its part, so padding and random transforms are one process's too."""

    def __init__(self, loader: Iterable[Any], mesh: Mesh, dim: str | int) -> None:
        self.loader, self.mesh = loader, mesh
        self.placements = read_placements(mesh, {dim: Shard(0)})  # type: ignore[dict-item]
        require_in_job(mesh)
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise LayoutError(f"shard_dataloader: the loader gives each rank its own samples. {_FIX}")
        owners = (loader, sampler)
        self._generators = [
            g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)
        ]

    def __iter__(self) -> Iterator[Any]:
        share_random_state(self.mesh, self._generators)  # so that all shuffle alike
        for number, batch in enumerate(self.loader):
            tensors = [leaf for leaf in tree.leaves(batch, _is_packed) if isinstance(leaf, Tensor)]
            own = {f"shard_dataloader: batch {number}": ", ".join(map(checksum_of, tensors))}
            require_same(self.mesh, own, _FIX)
            yield tree.map_tensors(self._split, batch, _is_packed)
        # A rank whose loader is longer meets this with its next batch, instead of waiting for ever.
        require_same(self.mesh, {"shard_dataloader: the loader": "at its end"}, _FIX)

    def _split(self, tensor: Tensor) -> Tensor:
        return reshard(tensor, self.mesh, self.placements if tensor.ndim else {})

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)


def _is_packed(value: Any) -> bool:
    """Its rows are not samples, so it stays whole."""
    return isinstance(value, PackedSequence)
