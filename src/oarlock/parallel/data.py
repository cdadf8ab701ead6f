"""Split each batch of a loader along its first dimension."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DistributedSampler

from oarlock.errors import LayoutError
from oarlock.layout import Mesh, Shard
from oarlock.layout.layout import read_placements
from oarlock.tensor import reshard
from oarlock.tensor.mesh import require_in_job
from oarlock.tensor.replica_check import checksum_of, require_same, share_random_state

_FIX = "Give every rank the same loader, with the whole batch size and no DistributedSampler: it is split for you."


def shard_dataloader(loader: Iterable[Any], mesh: Mesh, dim: str | int = "dp") -> "ShardedLoader":
    """The batches that `loader` gives one process, with each tensor split over the mesh dimension `dim`."""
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
            tensors: list[Tensor] = []
            _map_batch(tensors.append, batch)
            own = {f"shard_dataloader: batch {number}": ", ".join(map(checksum_of, tensors))}
            require_same(self.mesh, own, _FIX)
            yield _map_batch(self._split, batch)
        # A rank whose loader is longer meets this with its next batch, instead of waiting for ever.
        require_same(self.mesh, {"shard_dataloader: the loader": "at its end"}, _FIX)

    def _split(self, tensor: Tensor) -> Tensor:
        return reshard(tensor, self.mesh, self.placements if tensor.ndim else {})

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)


def _map_batch(change: Callable[[Tensor], Any], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        # A copy keeps the class, such as a tokenizer's, with its methods.
        result: Any = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            result[key] = _map_batch(change, value)
        return result
    if isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence):  # its rows are not samples
        items = [_map_batch(change, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_make") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        result = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(result, field.name, _map_batch(change, getattr(batch, field.name)))
        return result
    return batch
