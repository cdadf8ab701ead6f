"""Readers for click logs."""

from oarlock.sparse.logs.parsing import hash_ids
from oarlock.sparse.logs.reader import Batch, ClickLog

__all__ = ["Batch", "ClickLog", "hash_ids"]
