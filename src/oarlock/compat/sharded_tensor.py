"""The ShardedTensors of `FullyShardedDataParallel` and TorchRec, as the parts that a checkpoint saves and fills."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import _torch
from oarlock.checkpoint.format import regions
from oarlock.checkpoint.state.shards import LocalShard, Part
from oarlock.errors import CheckpointError


def as_part(value: Any) -> Any:
    """Any other value is returned as it is. Several shards on one rank are copied into one: see `write_back`."""
    if not _torch.dtensor.is_sharded_tensor(value):
        return value
    described = value.metadata()
    # Every rank knows all the shards, so all refuse the same ones.
    for rank in {shard.placement.rank() for shard in described.shards_metadata}:
        held = [s for s in described.shards_metadata if s.placement.rank() == rank and all(s.shard_sizes)]
        if held and regions.size_of(_region(held)) != sum(torch.Size(s.shard_sizes).numel() for s in held):
            raise CheckpointError(
                f"the shards of a ShardedTensor on rank {rank}, at {[s.shard_offsets for s in held]}, do not make up "
                "whole rows and columns of a grid. Shard it another way, or keep torch.distributed.checkpoint."
            )
    own = None
    if shards := _own_shards(value):
        region, first = _region([shard.metadata for shard in shards]), shards[0].tensor.detach()
        own = LocalShard(first if len(shards) == 1 else first.new_empty(regions.shape_of(region)), region)
        for shard, place in _places(value, own):
            place.copy_(shard)
    ranks = dist.get_process_group_ranks(_torch.dtensor.group_of_sharded(value) or dist.group.WORLD)
    return Part.of(own, described.size, described.tensor_properties.dtype, ranks)


def write_back(value: Any, part: Part) -> None:
    """Give a ShardedTensor what was loaded into its `as_part`."""
    for shard, place in _places(value, part.own) if part.own else ():
        shard.copy_(place)


def _own_shards(value: Any) -> list[Any]:
    return [shard for shard in value.local_shards() if shard.tensor.numel()]


def _region(shards: list[Any]) -> regions.Region:
    boxes = [zip(shard.shard_offsets, shard.shard_sizes, strict=True) for shard in shards]
    return tuple(tuple(sorted(set(runs))) for runs in zip(*boxes, strict=True))


def _places(value: Any, own: LocalShard) -> Iterator[tuple[Tensor, Tensor]]:
    """Each shard and its place in the copy, if there is a copy."""
    shards = _own_shards(value)
    for shard in shards if len(shards) > 1 else ():
        overlaps = regions.overlap(_region([shard.metadata]), own.region) or []
        yield shard.tensor.detach(), own.local[tuple(slice(o.target, o.target + o.length) for (o,) in overlaps)]
