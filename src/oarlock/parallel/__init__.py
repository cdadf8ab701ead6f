"""Spread a model and its batches over a mesh."""

from oarlock.parallel.data import shard_dataloader
from oarlock.parallel.layers import shard_layer

__all__ = ["shard_dataloader", "shard_layer"]
