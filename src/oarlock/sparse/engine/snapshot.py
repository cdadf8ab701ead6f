"""A consistent snapshot of a shard's rows, read in blocks while training goes on."""

import collections

import numpy as np

from oarlock.sparse.engine.batch import Update
from oarlock.sparse.engine.store import Store


class Snapshot:
    """Copy on write: a row is copied early only if it is about to change before it has been read."""

    def __init__(self, store: Store, since: int | None) -> None:
        self._store, self._ids = store, store.ids()
        self._unread = np.ones(store.count, np.bool_) if since is None else store.changed[: store.count] > since
        self._copied: collections.deque[Update] = collections.deque()
        self._cursor = 0

    def preserve(self, rows: np.ndarray) -> None:
        """Call this before distinct `rows` change or move."""
        rows = rows[rows < len(self._unread)]
        rows = rows[self._unread[rows]]
        if len(rows):
            self._unread[rows] = False
            self._copied.append(Update(self._ids[rows], self._store.data[rows]))

    def read(self, most: int) -> Update | None:
        """Up to `most` rows that have not been read, or None at the end."""
        blocks: list[Update] = []
        span = most
        while most and (self._copied or self._cursor < len(self._unread)):
            if not self._copied:
                start, self._cursor = self._cursor, self._cursor + span
                self.preserve(start + np.flatnonzero(self._unread[start : self._cursor]))
                continue
            block = self._copied.popleft()
            if len(block.ids) > most:
                self._copied.appendleft(block.part(slice(most, None)))
            blocks.append(block.part(slice(most)))
            most -= len(blocks[-1].ids)
        if len(blocks) > 1:
            return Update(np.concatenate([b.ids for b in blocks]), np.concatenate([b.values for b in blocks]))
        return blocks[0] if blocks else None
