"""Spread a model and its batches over a mesh."""

from oarlock.parallel.data import shard_dataloader
from oarlock.parallel.layers import shard_layer
from oarlock.parallel.zero import shard_optimizer

__all__ = ["shard_dataloader", "shard_layer", "shard_optimizer"]
