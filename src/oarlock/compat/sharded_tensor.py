"""View the ShardedTensors of `FullyShardedDataParallel` as DistTensors on the same memory, for checkpoints."""

from typing import Any

import torch
import torch.distributed as dist

from oarlock import _torch, comm
from oarlock.errors import CheckpointError
from oarlock.layout import Layout, Mesh, Shard
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.spec import spec_for


def as_dist_tensor(value: Any) -> Any:
    """Any other value is returned as it is. Every rank knows all the shards, so all refuse the same ones."""
    if not _torch.dtensor.is_sharded_tensor(value):
        return value
    described = value.metadata()
    ranks = dist.get_process_group_ranks(_torch.dtensor.group_of_sharded(value) or dist.group.WORLD)
    shards = sorted(described.shards_metadata, key=lambda shard: shard.shard_offsets)
    found = [(shard.placement.rank(), tuple(shard.shard_sizes)) for shard in shards if all(shard.shard_sizes)]
    for dim in range(len(described.size)):
        layout = Layout.parse(Mesh(ranks), described.size, [Shard(dim)])
        chunks = [(rank, layout.local_shape((at,))) for at, rank in enumerate(ranks)]
        if found == [chunk for chunk in chunks if all(chunk[1])]:
            own = [shard.tensor.detach() for shard in value.local_shards() if shard.tensor.numel()]
            dtype = described.tensor_properties.dtype
            local = own[0] if own else torch.empty(dict(chunks)[comm.rank()], dtype=dtype)
            return wrap(local, spec_for(layout, dtype, local.device))
    raise CheckpointError(
        f"a ShardedTensor has the shards {found}, by rank. Split one dimension in rank order, as torch.chunk does."
    )
