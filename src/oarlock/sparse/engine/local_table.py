"""The shard of a table that one process holds, and every operation on its rows. Callers validate the input."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from oarlock._util.signals import uninterrupted
from oarlock.sparse.accessor import CtrAccessor
from oarlock.sparse.engine import kernels, rules
from oarlock.sparse.engine.batch import Update, take
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.disk.cache import Cache
from oarlock.sparse.engine.index import MISSING, Index
from oarlock.sparse.engine.snapshot import Bases, Snapshot
from oarlock.sparse.engine.spec import ADMITTED, CLICK, SHOW, UNSEEN, Spec, check_lazy
from oarlock.sparse.engine.store import Change, Rows, Store
from oarlock.sparse.errors import TableError, TableFileError
from oarlock.sparse.optimizers import Constants

Method = TypeVar("Method", bound=Callable[..., Any])
# Rows are evicted in this order: lowest score, then longest unseen, then lowest id.
COLDNESS = np.dtype([("score", np.float32), ("recency", np.float32), ("id", np.int64)])


def _locked(method: Method) -> Method:
    @functools.wraps(method)
    def call(self: "LocalTable", *args: Any) -> Any:
        def whole() -> Any:
            with self.lock:
                result = method(self, *args)
                self._store.settle()
                return result

        return uninterrupted(whole)  # outside the lock, since a handler may wait for a thread that needs it

    return cast(Method, call)


def coldest(rows: np.ndarray, count: int) -> np.ndarray:
    """The first `count` of an array of COLDNESS, in order."""
    if count < len(rows):
        rows = rows[rows["score"] <= np.partition(rows["score"], count - 1)[count - 1]]
    return rows[np.lexsort((rows["id"], rows["recency"], rows["score"]))[:count]]


def _is_as_cold(rows: np.ndarray, last: Sequence[Any]) -> np.ndarray:
    score, recency, key = last
    is_older = (rows["recency"] < recency) | ((rows["recency"] == recency) & (rows["id"] <= key))
    return (rows["score"] < score) | ((rows["score"] == score) & is_older)


class SnapshotInfo(NamedTuple):
    """A shard's row count and step count at the start of a snapshot."""

    count: int  # type: ignore[assignment]
    steps: int
    removed: np.ndarray | None  # None if the snapshot is whole, and else the ids removed since its base


class LocalTable:
    def __init__(self, spec: dict[str, Any], budget: Budget | None = None) -> None:
        budget = budget and Budget(os.path.abspath(budget.folder), budget.memory)  # a load may come after a chdir
        self.lock, self.budget = threading.RLock(), budget
        self._snapshots: dict[str, Snapshot] = {}
        self._staged: LocalTable | None = None
        self.spec = Spec.from_json(spec)
        self._store = Cache(self.spec.layout, budget) if budget else Store(self.spec.layout)
        self._steps = 0
        self._bases = Bases()
        self._doomed: Index | None = None  # the ids that a load has yet to remove
        self._track()

    @_locked
    def status(self) -> tuple[int, int]:
        return self._store.count, self._steps

    def _randomize(self, target: np.ndarray, rows: np.ndarray, ids: np.ndarray, start: int, stop: int) -> None:
        kernels.randomize(target, rows, ids, self.spec.seed, start, stop, self.spec.initial_range)

    def _initialize(self, ids: np.ndarray, places: np.ndarray) -> None:
        accessor = self.spec.accessor
        if not (accessor and accessor.zero_init):
            pool = self._store.narrow if places[0] < MISSING else self._store.wide
            self._randomize(pool.data, pool.flip(places), ids, 0, 1 if accessor else self.spec.dim)

    @_locked
    def pull(self, ids: np.ndarray, create: bool, counted: bool, inverse: np.ndarray | None = None) -> np.ndarray:
        """The weights of distinct ids, after their shows and clicks if `counted`, and repeated as `inverse` says."""
        store, spec = self._store, self.spec
        places, missing = store.find(ids, self._initialize if create and not spec.accessor else None)
        if inverse is not None and not counted and (spec.accessor or not missing):
            return take(store.wide.data, inverse, spec.dim, places, store.narrow.data)
        out = take(store.wide.data, places, spec.dim, narrow=store.narrow.data)
        if missing and not spec.accessor:
            absent = np.flatnonzero(places == MISSING).astype(np.int32)
            self._randomize(out, absent, ids[absent], 0, spec.dim)
        if counted:
            counts = np.zeros((len(ids), 2), np.float32)
            for pool in store.pools:
                which = np.flatnonzero(pool.holds(places))
                counts[which] = pool.data[pool.flip(places[which]), SHOW : CLICK + 1]
            out = np.concatenate([counts, out], axis=1)
        return out if inverse is None else take(out, inverse, out.shape[1])

    @_locked
    def push(self, update: Update, settings: dict[str, Any]) -> int:
        """One step of the optimizer. Returns the number of rows."""
        spec, store, grads = self.spec, self._store, np.ascontiguousarray(update.values)
        check_lazy(spec.accessor, settings)
        spec.optimizer.param_groups[0].update(settings)
        rule = rules.RULES.index(spec.optimizer.paddle_rule if spec.paddle else spec.optimizer.rule)
        constants = spec.optimizer.constants(self._steps + 1, spec.paddle)
        if settings.get("lazy", True):
            places, _ = store.find(update.ids, self._initialize)
            store.before_change(update.ids, places)
            if spec.accessor:
                self._push_counted(spec.accessor, rule, constants, places, update._replace(values=grads))
            else:
                rules.update(rule, store.wide.data, places, grads, tuple(constants))
        else:
            self._push_to_all(rule, constants, update.ids, grads)
        self._steps += 1
        return store.count

    def _push_to_all(self, rule: int, constants: Constants, pushed: np.ndarray, grads: np.ndarray) -> None:
        store, positions = self._store, Index()
        positions.add(pushed, np.arange(len(grads), dtype=np.int32))

        def step(ids: np.ndarray, rows: np.ndarray) -> None:
            own = take(grads, positions.find(ids)[0], self.spec.dim)
            rules.update(rule, rows, np.arange(len(ids), dtype=np.int32), own, tuple(constants))

        is_new = store.find(pushed)[0] == MISSING
        places, _ = store.find(pushed, self._initialize)
        try:
            store.sweep(step)
        except TableFileError:  # which comes before any row changes or moves
            store.remove(pushed[is_new], places[is_new])
            raise

    def _push_counted(
        self, accessor: CtrAccessor, rule: int, constants: Constants, places: np.ndarray, update: Update
    ) -> None:
        assert update.counts is not None
        store, dim, counts = self._store, self.spec.dim, np.ascontiguousarray(update.counts)
        if is_paddles := rule in (rules.PADDLE_ADAGRAD, rules.PADDLE_ROWWISE):
            constants = constants._replace(eps=accessor.initial_g2sum)
        bounds = accessor.weight_bounds or (-np.inf, np.inf)
        scalars = accessor.nonclk_coeff, accessor.click_coeff, accessor.embedx_threshold, *bounds
        due, found = np.empty_like(places), 0
        for pool, which, rows in store.by_pool(places):
            form = 1 if pool.flag else dim, self.spec.layout.segments[-1].state, int(is_paddles and accessor.show_scale)
            found += rules.update_counted(
                rule, pool.data, rows, which, update.values, counts, tuple(constants), form, scalars, due[found:]
            )
        if found:
            ids = update.ids[due[:found]]
            rows = store.widen(ids, places[due[:found]])
            self._randomize(store.wide.data, rows, ids, 1, dim)
            store.wide.data[rows, ADMITTED] = 1
            if accessor.weight_bounds:
                store.wide.data[rows, 1:dim] = store.wide.data[rows, 1:dim].clip(*bounds)

    def _to_overwrite(self, ids: np.ndarray) -> np.ndarray:
        places, _ = self._store.find(ids, self._initialize, wide=True)
        self._store.before_change(ids, places)
        return self._store.widen(ids, places)

    @_locked
    def assign(self, update: Update) -> None:
        store, rows = self._store, self._to_overwrite(update.ids)
        store.wide.data[rows, : self.spec.dim] = update.values
        if self.spec.accessor:
            store.wide.data[rows, ADMITTED] = 1

    @_locked
    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        """A copy of distinct ids' rows at full width, made if they are missing."""
        return self._store.get(ids, self._store.find(ids, self._initialize)[0]).values

    @_locked
    def write_rows(self, update: Update) -> None:
        """Set rows at full width."""
        rows = self._to_overwrite(update.ids)
        self._store.wide.data[rows] = update.values

    @property
    def _most_removed(self) -> int:
        """How many removed ids to keep. Past this, a pass over every row is as cheap."""
        most = max(self._store.count, 1 << 16)
        return min(most, max(self.budget.memory // 128, 1 << 12)) if self.budget else most

    def _remove(self, is_doomed: Change, change: Change | None = None) -> int:
        store, count, most, removed = self._store, 0, self._most_removed, []

        def note(ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
            nonlocal count
            mask = is_doomed(ids, rows)
            count += int(mask.sum())
            if self._bases.versions and count <= most:
                removed.append(ids[mask])
            return mask

        store.sweep(change, note)
        if count:
            self._bases.note_removal(
                store.version, np.concatenate(removed) if removed and count <= most else None, most
            )
        return count

    @_locked
    def end_day(self) -> None:
        def age(_: np.ndarray, rows: np.ndarray) -> None:
            rows[:, UNSEEN] += 1

        self._store.sweep(age)

    @_locked
    def shrink(self) -> int:
        accessor = self.spec.accessor
        assert accessor

        def decay(_: np.ndarray, rows: np.ndarray) -> None:
            for column in (SHOW, CLICK):
                rows[:, column] *= np.float32(accessor.show_click_decay_rate)

        def is_doomed(_: np.ndarray, rows: np.ndarray) -> np.ndarray:
            is_cold = accessor.score(rows[:, SHOW], rows[:, CLICK]) < accessor.delete_threshold
            return is_cold | (rows[:, UNSEEN] > accessor.delete_after_unseen_days)

        return self._remove(is_doomed, decay)

    def _coldness(self, ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
        assert self.spec.accessor
        coldness = np.empty(len(ids), COLDNESS)
        coldness["score"] = self.spec.accessor.score(rows[:, SHOW], rows[:, CLICK])
        coldness["recency"], coldness["id"] = -rows[:, UNSEEN], ids
        return coldness

    @_locked
    def candidates(self, count: int) -> tuple[int, np.ndarray]:
        kept, last = [np.empty(0, COLDNESS)], None

        def look(ids: np.ndarray, rows: np.ndarray) -> None:
            nonlocal kept, last
            coldness = self._coldness(ids, rows)
            kept.append(coldness[_is_as_cold(coldness, last)] if last else coldness)
            if sum(map(len, kept)) > 1.5 * count:
                kept = [coldest(np.concatenate(kept), count)]
                last = kept[0][-1].item()

        self._store.vacate(6 * count * COLDNESS.itemsize)
        self._store.scan(look)
        return self._store.count, coldest(np.concatenate(kept), count)

    @_locked
    def evict(self, last: Sequence[Any]) -> int:
        """Remove every row that is at least as cold as `last`."""
        return self._remove(lambda ids, rows: _is_as_cold(self._coldness(ids, rows), last))

    @_locked
    def begin_snapshot(self, name: str, is_save: bool, base: str | None) -> SnapshotInfo:
        """If `base` names a save or load that this shard remembers, the snapshot holds only what has changed since."""
        store, after = self._store, self._bases.versions.get(base or "")
        self.end_snapshot(name)
        store.watchers[name] = self._snapshots[name] = Snapshot(store, -1 if after is None else after)
        self._next_version(name if is_save else None)
        return SnapshotInfo(store.count, self._steps, None if after is None else self._bases.removed_after(after))

    def _next_version(self, save: str | None) -> None:
        if save:
            self._bases.add(save, self._store.version)
        self._store.version += 1
        self._track()

    def _track(self) -> None:
        # Tagging costs a push a cache miss for each row, so it waits until something will read the tags.
        self._store.is_tracked = bool(self.budget or self._bases.versions or self._store.watchers)

    def read_snapshot(self, name: str, most: int) -> Update | None:
        """Up to `most` rows that have not been read, or None at the end."""
        snapshot = self._snapshots[name]
        width = len(snapshot.store.layout.blank)
        if self.budget:
            most = min(most, max(self.budget.memory // 16, 1 << 20) // (4 * width))
        most, count = min(most, max(snapshot.count, 1)), 0
        block = Update(np.empty(most, np.int64), np.empty((most, width), np.float32))

        def piece() -> Rows | None:
            with self.lock:  # for one piece at a time, so that pushes go on
                return snapshot.read(most - count)

        while count < most and (rows := uninterrupted(piece)) is not None:
            start, count = count, count + len(rows.ids)
            block.ids[start:count], block.values[start:count] = rows.ids, rows.values
        return block.part(slice(count)) if count else None

    @_locked
    def end_snapshot(self, name: str) -> None:
        if snapshot := self._snapshots.pop(name, None):
            del snapshot.store.watchers[name]
            self._track()

    # A load fills a second shard, whose rows replace this one's only when all have arrived.

    @_locked
    def begin_load(self, spec: dict[str, Any] | None) -> None:
        self._staged = LocalTable(spec, self.budget) if spec else None
        if spec:
            self._store.vacate()

    def load_rows(self, update: Update) -> None:
        assert self._staged
        store, doomed = self._staged._store, self._staged._doomed
        for start in range(0, len(update.ids), store.block_rows):
            ids, values, _ = update.part(slice(start, start + store.block_rows))
            store.load(ids, np.ascontiguousarray(values))
            if doomed:
                doomed.remove(ids[doomed.find(ids.copy())[0] != MISSING])

    def load_removals(self, update: Update) -> None:
        """Removing is a pass over every row, so those of a chain of saves are gathered."""
        assert self._staged
        doomed = self._staged._doomed = self._staged._doomed or Index()
        ids = update.ids[doomed.find(update.ids.copy())[0] == MISSING]
        doomed.add(ids, np.zeros(len(ids), np.int32))
        if doomed.count > self._staged._most_removed:
            self.loaded()

    def loaded(self) -> int:
        """How many rows have arrived."""
        assert self._staged
        if doomed := self._staged._doomed:
            self._staged._remove(lambda ids, _: doomed.find(ids)[0] != MISSING)
            self._staged._doomed = None
        return self._staged._store.count

    @_locked
    def finish_load(self, steps: int, save: str | None) -> None:
        if self._staged is None:
            raise TableError("The load was abandoned before it could finish. Load the table again.")
        self.loaded()
        # A snapshot that is being read keeps the old store, which nothing changes from now on.
        self.spec, self._store, self._steps = self._staged.spec, self._staged._store, steps
        self._staged, self._bases = None, Bases()
        self._next_version(save)
