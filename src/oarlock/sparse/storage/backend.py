"""The interface between a table and its shards: `LocalBackend` in this process, or `ps.client.RemoteBackend`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.sparse.engine.batch import Keys, Update
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.local_table import LocalTable, SnapshotInfo


class Backend:
    """Lists of results have an item for each shard. An `Update` among the arguments is split among the shards."""

    shards = 1
    trainers = 1
    is_first = True  # among the trainers
    is_synchronous = True
    geo_steps: int | None = None
    identity: str | None = None  # the same on all trainers of one table on servers, and on no other table
    watchers: tuple[Callable[[bool], None], ...] = ()  # saves and state dicts that are still reading the shards

    def tell_watchers(self, is_closing: bool = False) -> None:
        """Call this before each step, and before the shards go out of reach. A watcher may read them."""
        for watcher in self.watchers:
            watcher(is_closing)

    def pull(self, keys: Keys, create: bool, counted: bool, expand: bool) -> np.ndarray:
        """A row for each id of the batch if `expand`, and else for each distinct one."""
        raise NotImplementedError

    def step(self, method: str, *args: Any, collective: bool = False, wait: bool = True) -> list[Any] | None:
        """Change the shards, in order. If `collective`, or in synchronous mode, once for all trainers.

        Without `wait`, the result may be that of an earlier push, or None.
        """
        raise NotImplementedError

    def abort_step(self, reason: str, collective: bool = False) -> None:
        """Abort the next step, which this trainer cannot take, so that the others fail too instead of waiting."""

    def call(self, method: str, *args: Any, only: int | None = None) -> list[Any]:
        """Call a method of every shard, or of shard `only`, outside the order of steps."""
        raise NotImplementedError

    def snapshot(self, name: str, is_save: bool, base: str | None) -> Sequence[SnapshotInfo]:
        """Begin a snapshot on every shard, with each push in all of them or in none."""
        return self.call("begin_snapshot", name, is_save, base)

    def flush(self) -> None:
        """Wait until this trainer's steps have been applied."""

    def close(self) -> None:
        pass


class LocalBackend(Backend):
    def __init__(self, spec: dict[str, Any], budget: Budget | None) -> None:
        self._shard = LocalTable(spec, budget)
        self.lock = self._shard.lock

    def pull(self, keys: Keys, create: bool, counted: bool, expand: bool) -> np.ndarray:
        return self._shard.pull(keys.distinct, create, counted, keys.inverse if expand else None)

    def step(self, method: str, *args: Any, collective: bool = False, wait: bool = True) -> list[Any]:
        self.tell_watchers()
        return self.call(method, *args)

    def call(self, method: str, *args: Any, only: int | None = None) -> list[Any]:
        return [getattr(self._shard, method)(*args)]


def for_each_shard(args: tuple, shards: int) -> list[tuple]:
    columns = [arg.split(shards) if isinstance(arg, Update) else [arg] * shards for arg in args]
    return [tuple(column[shard] for column in columns) for shard in range(shards)]
