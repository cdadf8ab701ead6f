"""The shard of a table that one process holds, and every operation on its rows. Callers validate the input."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from oarlock.sparse.accessor import CtrAccessor
from oarlock.sparse.engine import kernels
from oarlock.sparse.engine.batch import Update, take
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.snapshot import Snapshot
from oarlock.sparse.engine.spec import ADMITTED, CLICK, COUNTERS, DELTA, SHOW, SLOT, UNSEEN, Segment, Spec
from oarlock.sparse.engine.store import Store
from oarlock.sparse.errors import TableError

Method = TypeVar("Method", bound=Callable[..., Any])
# Rows are evicted in this order: lowest score, then longest unseen, then lowest id.
COLDNESS = np.dtype([("score", np.float32), ("recency", np.float32), ("id", np.int64)])


def _locked(method: Method) -> Method:
    @functools.wraps(method)
    def call(self: "LocalTable", *args: Any) -> Any:
        with self.lock:
            return method(self, *args)

    return cast(Method, call)


def coldest(rows: np.ndarray, count: int) -> np.ndarray:
    """The first `count` of an array of COLDNESS, in order."""
    if count < len(rows):
        rows = rows[rows["score"] <= np.partition(rows["score"], count - 1)[count - 1]]
    return rows[np.lexsort((rows["id"], rows["recency"], rows["score"]))[:count]]


class SnapshotInfo(NamedTuple):
    """A shard's row count and step count at the start of a snapshot."""

    count: int  # type: ignore[assignment]
    steps: int
    removed: np.ndarray | None  # None if the snapshot is whole, and else the ids removed since its base


class LocalTable:
    def __init__(self, spec: dict[str, Any], budget: Budget | None = None) -> None:
        self.lock, self._budget = threading.RLock(), budget
        self._snapshots: dict[str, Snapshot] = {}
        self._staged: LocalTable | None = None
        self.spec = Spec.from_json(spec)
        self._store = Store(self.spec.width)
        self._steps = 0
        # Changed rows are tracked only once there is a base for an incremental save.
        self._version = 0
        self._marks: dict[str, int] = {}
        self._removed: list[tuple[int, np.ndarray]] = []
        self._recent: tuple[np.ndarray, np.ndarray] | None = None

    @_locked
    def status(self) -> tuple[int, int]:
        return self._store.count, self._steps

    def _randomize(self, target: np.ndarray, rows: np.ndarray, ids: np.ndarray, start: int, stop: int) -> None:
        kernels.randomize(target, rows, ids, self.spec.seed, start, stop, self.spec.initial_range)

    def _rows(self, ids: np.ndarray) -> np.ndarray:
        """The rows of distinct ids, made if need be."""
        # A push is nearly always for the ids of the last pull.
        if self._recent and (self._recent[0] is ids or np.array_equal(self._recent[0], ids)):
            return self._recent[1]
        store, spec = self._store, self.spec
        rows, missing = store.find(ids)
        if missing:
            places = np.flatnonzero(rows < 0)
            new_ids, first = ids[places], store.count
            rows[places] = new_rows = store.add(new_ids)
            store.data[first : store.count] = spec.layout.blank
            self._randomize(
                store.data, new_rows, new_ids, 0, 1 - spec.accessor.zero_init if spec.accessor else spec.dim
            )
            if self._marks:
                store.changed[first : store.count] = self._version
        self._recent = ids, rows
        return rows

    def _before_change(self, rows: np.ndarray) -> None:
        for snapshot in self._snapshots.values():
            snapshot.preserve(rows)
        if self._marks:
            self._store.changed[rows] = self._version

    @_locked
    def pull(self, ids: np.ndarray, create: bool, counted: bool, inverse: np.ndarray | None = None) -> np.ndarray:
        """The weights of distinct ids, after their shows and clicks if `counted`, and repeated as `inverse` says."""
        store, spec = self._store, self.spec
        rows, missing = (self._rows(ids), 0) if create and not spec.accessor else store.find(ids)
        if inverse is not None and not counted and (spec.accessor or not missing):
            return take(store.data, inverse, spec.dim, rows)
        out = take(store.data, rows, spec.dim)
        if missing and not spec.accessor:
            places = np.flatnonzero(rows < 0).astype(np.int32)
            self._randomize(out, places, ids[places], 0, spec.dim)
        if counted:
            counts = np.zeros((len(ids), 2), np.float32)
            counts[rows >= 0] = store.data[rows[rows >= 0], SHOW : CLICK + 1]
            out = np.concatenate([counts, out], axis=1)
        return out if inverse is None else take(out, inverse, out.shape[1])

    @_locked
    def push(self, update: Update, settings: dict[str, Any]) -> int:
        """One step of the optimizer. Returns the number of rows."""
        spec, store = self.spec, self._store
        spec.optimizer.param_groups[0].update(settings)
        rows, grads = self._rows(update.ids), update.values
        if not settings.get("lazy", True):
            grads = np.zeros((store.count, spec.dim), np.float32)
            grads[rows], rows = update.values, np.arange(store.count, dtype=np.int32)
        self._before_change(rows)
        self._steps += 1
        if spec.accessor:
            self._push_with_accessor(spec.accessor, rows, update)
        else:
            self._apply_optimizer(spec.layout.segments[0], rows, grads)
        return store.count

    def _apply_optimizer(self, segment: Segment, rows: np.ndarray, grads: np.ndarray) -> None:
        spec, data = self.spec, self._store.data
        rule = spec.optimizer.paddle_rule if spec.paddle else spec.optimizer.rule
        lr, eps, rate1, rate2 = spec.optimizer.constants(self._steps, spec.paddle)
        if spec.accessor and rule in ("paddle_adagrad", "paddle_rowwise"):
            eps = spec.accessor.initial_g2sum
        grads = np.ascontiguousarray(grads)
        kernels.update(kernels.RULES[rule], data, rows, grads, segment.start, segment.state, lr, eps, rate1, rate2)

    def _push_with_accessor(self, accessor: CtrAccessor, rows: np.ndarray, update: Update) -> None:
        assert update.counts is not None
        spec, data, grads = self.spec, self._store.data, update.values
        shows, clicks, slots = update.counts.T
        counters = data[rows, -len(COUNTERS) :]
        counters[:, SHOW] += shows
        counters[:, CLICK] += clicks
        counters[:, DELTA] += accessor.score(shows, clicks)
        counters[:, SLOT], counters[:, UNSEEN] = slots, 0
        if spec.paddle and accessor.show_scale and spec.optimizer.rule in ("adagrad", "rowwise"):
            grads = grads / np.where(shows > 0, shows, 1)[:, None]
        admitted = counters[:, ADMITTED] > 0
        self._apply_optimizer(spec.layout.segments[0], rows, grads[:, :1])
        if spec.dim > 1:
            self._apply_optimizer(spec.layout.segments[1], rows[admitted], grads[admitted, 1:])
        due = ~admitted & (accessor.score(counters[:, SHOW], counters[:, CLICK]) >= accessor.embedx_threshold)
        self._randomize(data, rows[due], update.ids[due], 1, spec.dim)
        counters[due, ADMITTED] = 1
        data[rows, -len(COUNTERS) :] = counters
        if accessor.weight_bounds:
            data[rows, 0] = data[rows, 0].clip(*accessor.weight_bounds)
            rows = rows[admitted | due]
            data[rows, 1 : spec.dim] = data[rows, 1 : spec.dim].clip(*accessor.weight_bounds)

    @_locked
    def assign(self, update: Update) -> None:
        rows = self._rows(update.ids)
        self._before_change(rows)
        self._store.data[rows, : self.spec.dim] = update.values
        if self.spec.accessor:
            self._store.data[rows, ADMITTED] = 1

    def _remove(self, evicted: np.ndarray) -> int:
        if not evicted.any():
            return 0
        for snapshot in self._snapshots.values():
            snapshot.preserve(np.concatenate([np.flatnonzero(evicted), self._store.compaction(evicted)[0]]))
        self._recent = None
        removed = self._store.remove(evicted)
        if self._marks:
            self._removed.append((self._version, removed))
            # Past this, a whole save is as cheap, and the list would grow for ever in a job that saved once.
            while sum(len(ids) for _, ids in self._removed) > max(self._store.count, 1 << 16):
                lost, _ = self._removed.pop(0)
                self._marks = {name: version for name, version in self._marks.items() if version >= lost}
        return len(removed)

    def _column(self, column: int) -> np.ndarray:
        return self._store.data[: self._store.count, column]

    @_locked
    def end_day(self) -> None:
        self._before_change(np.arange(self._store.count))
        self._column(UNSEEN)[:] += 1

    @_locked
    def shrink(self) -> int:
        accessor = self.spec.accessor
        assert accessor
        self._before_change(np.arange(self._store.count))
        for column in (SHOW, CLICK):
            self._column(column)[:] *= np.float32(accessor.show_click_decay_rate)
        is_cold = accessor.score(self._column(SHOW), self._column(CLICK)) < accessor.delete_threshold
        return self._remove(is_cold | (self._column(UNSEEN) > accessor.delete_after_unseen_days))

    def _coldness(self) -> np.ndarray:
        assert self.spec.accessor
        rows = np.empty(self._store.count, COLDNESS)
        rows["score"] = self.spec.accessor.score(self._column(SHOW), self._column(CLICK))
        rows["recency"], rows["id"] = -self._column(UNSEEN), self._store.ids()
        return rows

    @_locked
    def candidates(self, count: int) -> tuple[int, np.ndarray]:
        return self._store.count, coldest(self._coldness(), count)

    @_locked
    def evict(self, last: Sequence[Any]) -> int:
        """Remove every row that is at least as cold as `last`."""
        rows, (score, recency, key) = self._coldness(), last
        is_older = (rows["recency"] < recency) | ((rows["recency"] == recency) & (rows["id"] <= key))
        return self._remove((rows["score"] < score) | ((rows["score"] == score) & is_older))

    @_locked
    def begin_snapshot(self, name: str, is_save: bool, base: str | None) -> SnapshotInfo:
        """If `base` names a save or load that this shard remembers, the snapshot holds only what has changed since."""
        store, since, removed = self._store, self._marks.get(base or ""), None
        self._snapshots[name] = Snapshot(store, since)
        if since is not None:
            later = (ids for version, ids in self._removed if version > since)
            removed = np.unique(np.concatenate([np.empty(0, np.int64), *later]))
        if is_save:
            self._note_save(name)
        return SnapshotInfo(store.count, self._steps, removed)

    def _note_save(self, name: str | None) -> None:
        if name:
            self._marks[name] = self._version
            self._version += 1
            if len(self._marks) > 4096:
                del self._marks[next(iter(self._marks))]

    @_locked
    def read_snapshot(self, name: str, most: int) -> Update | None:
        return self._snapshots[name].read(most)

    @_locked
    def end_snapshot(self, name: str) -> None:
        self._snapshots.pop(name, None)

    # A load fills a second shard, whose rows replace this one's only when all have arrived.

    @_locked
    def begin_load(self, spec: dict[str, Any] | None) -> None:
        self._staged = LocalTable(spec, self._budget) if spec else None

    def load_rows(self, update: Update) -> None:
        assert self._staged
        store = self._staged._store
        rows, _ = store.find(update.ids)
        rows[rows < 0] = store.add(update.ids[rows < 0])
        store.data[rows] = update.values

    def load_removals(self, update: Update) -> None:
        assert self._staged
        rows, _ = self._staged._store.find(update.ids)
        evicted = np.zeros(self._staged._store.count, np.bool_)
        evicted[rows[rows >= 0]] = True
        self._staged._remove(evicted)

    def loaded(self) -> int:
        assert self._staged
        return self._staged._store.count

    @_locked
    def finish_load(self, steps: int, save: str | None) -> None:
        if self._staged is None:
            raise TableError("The load was abandoned before it could finish. Load the table again.")
        # A snapshot that is being read keeps the old store, which nothing changes from now on.
        self.spec, self._store, self._steps = self._staged.spec, self._staged._store, steps
        self._staged = self._recent = None
        self._version, self._marks, self._removed = 0, {}, []
        self._note_save(save)
