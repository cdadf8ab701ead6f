"""The input side of data parallelism: a loader whose batches are one process's, sharded over a mesh."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from oarlock.errors import LayoutError, MeshError
from oarlock.layout import Mesh, Shard
from oarlock.parallel.devices import batch_device
from oarlock.parallel.loading.parts import FIX
from oarlock.parallel.loading.source import Source, sampler_of
from oarlock.parallel.loading.splits import Dims, Split, read_dims
from oarlock.tensor.mesh import require_in_job


def shard_dataloader(
    loader: Iterable[Any], mesh: Mesh, dim: Dims = "dp", *, device: torch.device | str | None = None, load: str = "auto"
) -> "ShardedLoader":
    """Yield the batches that `loader` gives one process, with each tensor sharded. Every rank iterates.

    Sparse and nested tensors stay whole. The result has `state_dict` and `load_state_dict`, so a checkpoint keeps its
    position, and it resumes on any mesh.

    Args:
        loader: The same loader on every rank, with the whole batch size and no `DistributedSampler`.
        mesh: The model's mesh.
        dim: The mesh dimension that splits the rows, or a tuple of them. A dict such as `{"dp": 0, "cp": 1}` gives
            the tensor dimension that each one splits.
        device: Where the shards go. By default this rank's device, unless the sharded models are on the CPU.
        load: What a rank reads. With "auto", its own rows of a map-style dataset, or whole batches if reading draws
            random numbers. With "own", its own rows even then, each with a seed of its own. With "all", whole batches.
            With "split", `loader` gives each rank other rows already, and their batches are joined.

    Raises:
        LayoutError: The loader has a `DistributedSampler`, or `load` does not suit it.
        MeshError: The mesh lacks `dim`, or the loader is sharded already over another mesh.
        CommError: While iterating, if the ranks' batches differ, or one rank's loader ends before another's.

    Example:
        >>> (batch,) = ol.shard_dataloader([{"x": torch.ones(8, 3)}], ol.init_mesh(dp=2))
        >>> batch["x"].shape, batch["x"].to_local().shape
        (torch.Size([8, 3]), torch.Size([4, 3]))
    """
    return (ShardedIterator if isinstance(loader, Iterator) else ShardedLoader)(loader, mesh, dim, device, load)


class ShardedLoader:
    """What `shard_dataloader` returns. Its other attributes are those of the loader, to read and to write."""

    _source: Source
    _dims: dict[int, int]
    _target: torch.device | None

    def __init__(self, loader: Any, mesh: Mesh, dim: Dims, device: Any = None, load: str = "auto") -> None:
        dims, device = read_dims(mesh, dim), None if device is None else torch.device(device)
        require_in_job(mesh)
        if not isinstance(loader, ShardedLoader):
            source = Source(loader, mesh, load)
        elif not (source := loader._source).mesh.same_grid(mesh):
            raise MeshError(
                f"shard_dataloader: the loader is sharded already, over {source.mesh}, and a batch lives on one mesh. "
                "Give both calls the whole mesh, each with its own dim."
            )
        elif source.load == "split":
            source = Source(loader, mesh, load)  # its ranks' loaders fit the inner split alone
        else:
            source = source if load in ("auto", source.load) else Source(source.loader, mesh, load)
            dims, device = loader._dims | dims, device or loader._target
        sampler = sampler_of(loader)
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 and not source.joins_loaders:
            raise LayoutError(
                f'shard_dataloader: the loader gives each rank its own samples. {FIX} Or pass load="split".'
            )
        vars(self).update(_source=source, _dims=dims, _target=device)

    def _place(self) -> torch.device:
        return self._target or batch_device()

    def __iter__(self) -> Iterator[Any]:
        return self._source.batches(Split(self._source.mesh, self._dims, self._place()))

    def state_dict(self) -> dict[str, Any]:
        """The position: after the last batch that a loop took, with the random state that the rest depends on."""
        source = self._source
        if hasattr(source.loader, "state_dict"):
            return source.loader.state_dict()
        return source.state_dict(source.position, source.generators(self._place()).states())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next loop go on from that position. It sets torch's, NumPy's and Python's generators."""
        source = self._source
        if hasattr(source.loader, "state_dict"):
            source.loader.load_state_dict(state)
        else:
            source.resume(*source.read_state(state), self._place())

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "loader" in state:  # pickled by version 0.1
            dims = {state["placements"].index(Shard(0)): 0}
            state = {"_source": Source(state["loader"], state["mesh"], "auto"), "_dims": dims, "_target": None}
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self._source.loader)

    def __bool__(self) -> bool:
        return bool(self._source.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(vars(self).get("_source"), "loader", None), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source.loader, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._source.loader, name)


class ShardedIterator(ShardedLoader):
    """That of a generator or another iterator, which makes one pass however many loops draw from it."""

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if "_batches" not in vars(self):
            vars(self)["_batches"] = super().__iter__()
        return next(self._batches)
