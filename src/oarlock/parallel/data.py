"""The input side of data parallelism: shard each batch of a loader along its first dimension."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DistributedSampler

from oarlock._torch import tree
from oarlock.errors import LayoutError, MeshError
from oarlock.layout import REPLICATE, Mesh, Placement, Shard
from oarlock.tensor import DistTensor, reshard
from oarlock.tensor.local import layout_of
from oarlock.tensor.mesh import require_in_job
from oarlock.tensor.operands import is_dense
from oarlock.tensor.replica_check import checksum_of, require_same, share_random_state

_FIX = "Give every rank the same loader, with the whole batch size and no DistributedSampler: it is split for you."
_END = object()


def shard_dataloader(loader: Iterable[Any], mesh: Mesh, dim: str | int = "dp") -> "ShardedLoader":
    """Yield the batches that `loader` gives one process, with each tensor sharded by rows. Every rank iterates.

    Sparse and nested tensors stay whole. To split over two mesh dimensions, pass the result to a second call.

    Args:
        loader: The same loader on every rank, with the whole batch size and no `DistributedSampler`.
        mesh: The model's mesh.
        dim: The mesh dimension that splits the batch.

    Raises:
        LayoutError: The loader has a `DistributedSampler`.
        MeshError: The mesh lacks `dim`, or the loader is sharded already over another mesh.
        CommError: While iterating, if the ranks' batches differ.

    Example:
        >>> (batch,) = ol.shard_dataloader([{"x": torch.ones(8, 3)}], ol.init_mesh(dp=2))
        >>> batch["x"].shape, batch["x"].to_local().shape
        (torch.Size([8, 3]), torch.Size([4, 3]))
    """
    return (ShardedIterator if isinstance(loader, Iterator) else ShardedLoader)(loader, mesh, dim)


class ShardedLoader:
    """Every rank loads the whole batch and keeps its part, so padding and random transforms are one process's too.

    Its attributes are those of the loader, to read and to write.
    """

    _loader: Any
    _mesh: Mesh
    _axis: int

    def __init__(self, loader: Iterable[Any], mesh: Mesh, dim: str | int) -> None:
        vars(self).update(_loader=loader, _mesh=mesh, _axis=mesh.axis(dim))
        require_in_job(mesh)
        if isinstance(loader, ShardedLoader) and not loader._mesh.same_grid(mesh):
            raise MeshError(
                f"shard_dataloader: the loader is sharded already, over {loader._mesh}, and a batch lives on one mesh. "
                "Give both calls the whole mesh, each with its own dim."
            )
        self._sampler()

    def _sampler(self) -> Any:
        loader = self._loader
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise LayoutError(f"shard_dataloader: the loader gives each rank its own samples. {_FIX}")
        return sampler

    def _begin(self) -> None:
        """So that all ranks shuffle alike."""
        generators = [getattr(owner, "generator", None) for owner in (self._loader, self._sampler())]
        share_random_state(self._mesh, [g for g in generators if isinstance(g, torch.Generator)])

    def _fetch(self, batches: Iterator[Any], number: int) -> Any:
        if (batch := next(batches, _END)) is _END:
            # A rank whose loader is longer meets this with its next batch, instead of waiting for ever.
            require_same(self._mesh, {"shard_dataloader: the loader": "at its end"}, _FIX)
            return _END
        tensors = [leaf for leaf in tree.leaves(batch, _is_packed) if isinstance(leaf, Tensor)]
        summaries = [str(list(t.shape)) if isinstance(t, DistTensor) else checksum_of(t) for t in tensors]
        require_same(self._mesh, {f"shard_dataloader: batch {number}": ", ".join(summaries)}, _FIX)
        return tree.map_tensors(self._split, batch, _is_packed)

    def _split(self, tensor: Tensor) -> Tensor:
        if not is_dense(tensor):
            return tensor
        mesh = self._mesh
        # What an inner loader has split over the mesh's other dimensions stays split.
        on_mesh = isinstance(tensor, DistTensor) and tensor.process_mesh.same_grid(mesh)
        placements: list[Placement] = list(layout_of(tensor).placements) if on_mesh else [REPLICATE] * mesh.ndim
        placements[self._axis] = Shard(0) if tensor.ndim else REPLICATE
        return reshard(tensor, mesh, placements)

    def __iter__(self) -> Iterator[Any]:
        self._begin()
        batches = iter(self._loader)
        for number in itertools.count():
            if (batch := self._fetch(batches, number)) is _END:
                return
            yield batch

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "loader" in state:  # pickled by version 0.1
            state = {"_loader": state["loader"], "_mesh": state["mesh"], "_axis": state["placements"].index(Shard(0))}
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._loader, name)


class ShardedIterator(ShardedLoader):
    """That of a generator or another iterator, which makes one pass however many loops draw from it."""

    _count = 0

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if (number := self._count) == 0:
            self._begin()
        vars(self)["_count"] = number + 1
        if (batch := self._fetch(self._loader, number)) is _END:
            raise StopIteration
        return batch


def _is_packed(value: Any) -> bool:
    """Its rows are not samples, so it stays whole."""
    return isinstance(value, PackedSequence)
