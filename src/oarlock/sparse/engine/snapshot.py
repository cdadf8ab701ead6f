"""A consistent snapshot of a shard's rows, read in blocks while training goes on, and the bases of partial ones."""

import collections
from collections.abc import Callable, Iterator

import numpy as np

from oarlock.sparse.engine.index import HASHES
from oarlock.sparse.engine.store import FLAG_BITS, Rows, Store
from oarlock.sparse.errors import TableFileError

_BASES_KEPT = 4096


class Bases:
    """The saves and loads that a later snapshot may add to, by name, and the ids that were removed since each."""

    def __init__(self) -> None:
        self.versions: dict[str, int] = {}
        self._removed: list[tuple[int, np.ndarray]] = []

    def add(self, name: str, version: int) -> None:
        self.versions[name] = version
        if len(self.versions) > _BASES_KEPT:
            del self.versions[next(iter(self.versions))]

    def note_removal(self, version: int, ids: np.ndarray | None, most: int) -> None:
        """Forget the bases that would need more than `most` ids kept, or all if the `ids` were too many to collect."""
        if ids is None:
            self.versions, self._removed = {}, []
        elif self.versions:
            self._removed.append((version, ids))
            while sum(len(ids) for _, ids in self._removed) > most:
                lost, _ = self._removed.pop(0)
                self.versions = {name: own for name, own in self.versions.items() if own >= lost}

    def removed_after(self, version: int) -> np.ndarray:
        return np.unique(np.concatenate([np.empty(0, np.int64), *(ids for own, ids in self._removed if own > version)]))


class Snapshot:
    """The rows that have changed after one version, as they are at the store's present one.

    Copy on write: rows are read in the order of their hashes, and one is copied early only if it is about to change
    before that. Its tag then passes the snapshot's version, so it is neither copied nor read again.
    """

    def __init__(self, store: Store, after: int) -> None:
        self.store, self.count, self._after, self._until = store, store.count, after, store.version
        self._copied: collections.deque[Callable[[], Rows]] = collections.deque()
        self._cursor = 0
        self._failure: str | None = None

    def _keep(self, blocks: Iterator[Rows]) -> None:
        try:
            self._copied.extend(self.store.set_aside(self, rows) for rows in blocks if len(rows.ids))
        except TableFileError as error:  # which fails the save, and not the push that came upon it
            self._failure, self._cursor = str(error), HASHES
            self._copied.clear()

    def preserve(self, ids: np.ndarray, places: np.ndarray) -> None:
        store = self.store
        versions = store.retag(places) >> FLAG_BITS
        is_unread = (store.index.hashes(ids) >> 32).astype(np.int64) >= self._cursor
        wanted = is_unread & (self._after < versions) & (versions <= self._until)
        self._keep(iter([store.get(ids[wanted], places[wanted])]))

    def preserve_all(self) -> None:
        while self._cursor < HASHES:
            self._keep(self._advance())

    def _advance(self) -> Iterator[Rows]:
        start, step = self._cursor, HASHES * self.store.block_rows // (self.store.count + 1) + 1
        self._cursor = min(start + step, HASHES)
        return self.store.read(start, self._cursor, self._after, self._until)

    def read(self, most: int) -> Rows | None:
        """Up to `most` rows that have not been read, perhaps none; or None at the end."""
        if self._failure:
            raise TableFileError(self._failure)
        try:
            while not self._copied and self._cursor < HASHES:
                self._copied.extend((lambda rows=rows: rows) for rows in self._advance())
            rows = self._copied.popleft()() if self._copied else None
        except TableFileError as error:
            self._failure = str(error)
            raise
        if rows and len(rows.ids) > most:
            self._copied.appendleft(lambda: rows.part(slice(most, None)))
        return rows and rows.part(slice(most))
