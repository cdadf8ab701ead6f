"""Readers for click logs."""

from oarlock.sparse.logs.batches import Batch, Batches, WeightedBatch
from oarlock.sparse.logs.hashing import hash_ids
from oarlock.sparse.logs.reader import ClickLog

__all__ = ["Batch", "Batches", "ClickLog", "WeightedBatch", "hash_ids"]
