"""A shard in geo mode: it adds up the differences that trainers send, and tells each which rows have changed."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.sparse.engine.batch import Keys, Update
from oarlock.sparse.engine.local_table import LocalTable


class IdSet:
    """A set that ids are added to by the batch."""

    def __init__(self) -> None:
        self._parts, self._size = [np.empty(0, np.int64)], 0

    def __bool__(self) -> bool:
        return self._size > 0

    def add(self, ids: np.ndarray) -> None:
        self._parts.append(ids.copy())
        self._size += len(ids)
        if self._size > 2 * len(self._parts[0]) + (1 << 20) or len(self._parts) > 4096:
            self._parts = [self.ids()]
            self._size = len(self._parts[0])

    def ids(self) -> np.ndarray:
        return Keys.of(np.concatenate(self._parts)).distinct.copy()

    def clear(self) -> None:
        self._parts, self._size = [np.empty(0, np.int64)], 0


class Backlog:
    """Changes that are each made once, in order. A full disk fails one before it begins, and it waits with the rest."""

    def __init__(self) -> None:
        self._changes: collections.deque[Callable[[], object]] = collections.deque()

    def make(self, *changes: Callable[[], object]) -> None:
        self._changes.extend(changes)
        while self._changes:
            self._changes[0]()
            self._changes.popleft()


class GeoShard:
    """Its methods take the place of the shard's own, as steps."""

    def __init__(self, shard: LocalTable, trainers: Sequence[str]) -> None:
        self._shard, self._news = shard, {trainer: IdSet() for trainer in trainers}
        self._backlog = Backlog()

    def _note(self, ids: np.ndarray) -> None:
        for news in self._news.values():
            news.add(ids)

    def exchange(self, trainer: str, differences: Update, made: Update, pushes: int) -> Update:
        """Returns the rows that have changed since this trainer's last exchange, by its own differences too."""
        shard, spec = self._shard, self._shard.spec

        def add() -> None:
            shard.pull(made.ids, True, False)
            shard.write_rows(differences._replace(values=shard.read_rows(differences.ids) + differences.values))
            self._note(differences.ids)

        def count_a_push() -> None:
            shard.push(Update(made.ids[:0], np.empty((0, spec.dim), np.float32)), spec.optimizer.settings())

        self._backlog.make(add, *[count_a_push] * pushes)  # the trainer will not send these again
        ids = self._news[trainer].ids()
        changed = Update(ids, shard.read_rows(ids))
        self._news[trainer].clear()
        return changed

    def assign(self, update: Update) -> None:
        self._shard.assign(update)
        self._note(update.ids)

    def finish_load(self, *args: Any) -> None:
        self._shard.finish_load(*args)
        for news in self._news.values():
            news.clear()
