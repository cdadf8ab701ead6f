"""The parameter server: it holds shards of each table, and applies trainers' steps exactly once and in order.

Each trainer numbers its steps, and sends every step to every shard. The numbers make a repeated request harmless,
match up the trainers of a synchronous step, and let a snapshot fence all shards at the same steps. Whatever changes a
shard goes through its `Chain`, with the numbers, so that a replica can go on from where its head died.
"""

import collections
import functools
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock import rpc
from oarlock.sparse.engine.batch import Update, merge
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.local_table import LocalTable, SnapshotInfo
from oarlock.sparse.errors import ServerError, TableError
from oarlock.sparse.ps.chain import Chain
from oarlock.sparse.ps.geo_shard import GeoShard
from oarlock.sparse.ps.ring import Ring

ABORT = "abort"
# The trainer has run out of input under DDP's `join`. It leaves its term of a gradient, or None, and its settings.
JOIN = "join"
CARRY = "carry"  # as "sum", with the terms that were left behind since the last step
# No call keeps a thread for longer than this while it waits for other trainers. Its caller polls again.
POLL_SECONDS = 0.5
# A snapshot whose trainer has died must not hold up the others for ever.
_FENCE_TIMEOUT = 30.0
_OUTCOMES_KEPT = 4
_CALLS_KEPT = 256
_READS = {"status", "candidates", "loaded", "read_snapshot"}
_NO_PLACES = np.empty(0, np.int32)


class Config(NamedTuple):
    spec: dict[str, Any]
    ring: Ring
    is_synchronous: bool
    geo_steps: int | None
    budget: Budget | None


class Step(NamedTuple):
    method: str
    args: tuple
    collective: bool
    joins: int = 0  # how many of DDP's `join` contexts the trainer has come through


class Waiting(NamedTuple):
    """The reply while a step cannot be applied yet, with the trainers that have not sent their part of it."""

    trainers: list[str]


class Sum(NamedTuple):
    """The sum of trainers' gradients, and the first of the trainers that get it."""

    update: Update
    first: str


class _Fence:
    """Stops each trainer's steps at a number, until a snapshot has been taken there."""

    def __init__(self, limits: dict[str, int]) -> None:
        self.limits, self.deadline = limits, time.monotonic() + _FENCE_TIMEOUT
        self.request: tuple | None = None
        self.info: SnapshotInfo | Exception | None = None


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class ServerTable:
    def __init__(self, key: str, shard: int, config: Config) -> None:
        self.config, self._trainers = config, (trainers := config.ring.trainers)
        self.shard = LocalTable(config.spec, config.budget)
        self._geo = GeoShard(self.shard, trainers) if config.geo_steps else None
        self._changed = threading.Condition()
        self.chain = Chain(config.ring, shard, self._changed, self._make, functools.partial(_forward, key))
        # Replicas have these too.
        self._applied = dict.fromkeys(trainers, 0)
        self._outcomes: dict[str, dict[int, Any]] = {trainer: {} for trainer in trainers}
        self._calls: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._joined: dict[str, int] = {}  # the last `join` that each trainer has run out of input in
        self._left_behind: dict[str, Update | None] = {}
        self._after_join: dict[int, dict[str, Any]] = {}  # the settings of the last trainer to run out of input
        self._last: dict[str, int] = {}  # the final step of each trainer that has left
        # These die with the head, and trainers send them again.
        self._queued: dict[str, dict[int, Step]] = {trainer: {} for trainer in trainers}
        self._fences: dict[str, _Fence] = {}

    def _next(self, trainer: str) -> Step | None:
        return self._queued[trainer].get(self._applied[trainer] + 1)

    def _present(self, joins: int) -> list[str]:
        return [trainer for trainer in self._trainers if self._joined.get(trainer) != joins]

    def _ready(self) -> list[str]:
        """The trainers whose next steps can be applied as one."""
        fences = [fence for fence in self._fences.values() if fence.info is None]
        steps = {
            trainer: step
            for trainer in self._trainers
            if (step := self._next(trainer)) and all(self._applied[trainer] < fence.limits[trainer] for fence in fences)
        }
        if not steps:
            return []
        independent = [trainer for trainer, step in steps.items() if not step.collective]
        present = self._present(min(step.joins for step in steps.values()))
        return independent[:1] or (present if steps.keys() >= set(present) else [])

    def _advance(self) -> None:
        while True:
            for name, fence in list(self._fences.items()):
                if fence.request and fence.info is None and fence.limits == self._applied:
                    fence.info = self.chain.commit("begin_snapshot", (name, *fence.request))
                elif fence.deadline < time.monotonic():
                    del self._fences[name]
            if not (trainers := self._ready()):
                break
            steps = {trainer: self._queued[trainer].pop(self._applied[trainer] + 1) for trainer in trainers}
            try:
                method, args = self._combine(steps)
            except Exception as error:
                method, args = "give", (error.with_traceback(None),)
            self.chain.commit(method, args, trainers)
        self._changed.notify_all()

    def _combine(self, steps: dict[str, Step]) -> tuple[str, tuple]:
        for trainer, step in steps.items():
            if step.method == ABORT:
                raise TableError(f"Trainer {trainer!r} could not take this step, so none did. {step.args[0]}")
        first, *others = steps.values()
        if any(step.method != first.method for step in others):
            calls = {trainer: step.method for trainer, step in steps.items()}
            raise TableError(f"The trainers are out of step: {calls}. Each must make the same calls on the table.")
        if first.method in ("sum", CARRY):
            terms = [step.args[0] for step in steps.values()]
            if first.method == CARRY:
                absent = (trainer for trainer in self._trainers if trainer not in steps)
                terms += filter(None, map(self._left_behind.get, absent))
            return "give", (Sum(merge(terms), next(iter(steps))),)
        if first.method == JOIN:
            return JOIN, (first.joins, *first.args)
        if first.method != "push":
            return first.method, first.args
        if any(step.args[1] != first.args[1] for step in others):
            settings = {trainer: step.args[1] for trainer, step in steps.items()}
            problem = f"The trainers' optimizers differ: {settings}. Change them on all trainers alike."
            if first.joins:
                problem += (
                    " Under join(), a trainer that runs out of input misses a scheduler's steps: step it by epoch."
                )
            raise TableError(problem)
        return "push", (merge([step.args[0] for step in steps.values()]), first.args[1])

    def _make(self, method: str, args: tuple, trainers: Sequence[str] = (), token: int | None = None) -> Any:
        """One change, on the head or a replica: the next step of `trainers`, or the call known by `token`."""
        outcome = None
        if method == JOIN:
            joins, term, settings = args
            self._joined[trainers[0]], self._left_behind[trainers[0]] = joins, term
            if not self._present(joins):
                self._after_join = {joins: settings}
        else:
            if trainers:
                self._left_behind.clear()
            try:
                outcome = args[0] if method == "give" else self._method(method)(*args)
            except Exception as error:
                outcome = error.with_traceback(None)
        for trainer in trainers:
            number = self._applied[trainer] = self._applied[trainer] + 1
            self._outcomes[trainer][number] = outcome
            self._outcomes[trainer].pop(number - _OUTCOMES_KEPT, None)
        if token is not None:
            self._calls[token] = outcome
            if len(self._calls) > _CALLS_KEPT:
                self._calls.popitem(last=False)
        return outcome

    def _method(self, name: str) -> Any:
        return getattr(self._geo, name, None) or getattr(self.shard, name)

    def step(self, trainer: str, number: int, step: Step | None) -> Any:
        with self._changed:
            if step and number > self._applied[trainer]:
                self._queued[trainer].setdefault(number, step)
            self._advance()
            if not self._changed.wait_for(lambda: self._applied[trainer] >= number, POLL_SECONDS):
                return self._waiting(trainer)
            outcome = self._outcomes[trainer].get(number)
        self.chain.wait()
        return outcome

    def _waiting(self, trainer: str) -> Waiting:
        own = self._next(trainer)
        missing = [
            other for other in (self._present(own.joins) if own and own.collective else ()) if not self._next(other)
        ]
        if gone := [other for other in missing if self._last.get(other) == self._applied[other]]:
            raise ServerError(
                f"Trainer {gone[0]!r} has finished with the table, but {trainer!r} still needs it for a step."
                " Give every trainer the same number of batches, an empty one if need be, or train inside"
                " DistributedDataParallel's join()."
            )
        return Waiting(missing)

    def pull(self, trainer: str, after: int, ids: np.ndarray, create: bool, counted: bool) -> np.ndarray:
        # A trainer should see its own pushes, but a pull must not wait for long on a snapshot or another trainer.
        if self._applied[trainer] < after:
            with self._changed:
                self._changed.wait_for(lambda: self._applied[trainer] >= after, POLL_SECONDS)
        if not create or self.config.ring.replicas == 1 or self.shard.spec.accessor:
            return self.shard.pull(ids, create, counted)
        with self._changed:
            before, rows = self.shard.status(), self._make("pull", (ids, True, counted))
            if self.shard.status() == before and not isinstance(rows, Exception):
                return rows
            self.chain.commit("pull", (ids, True, False, _NO_PLACES))  # replicas make the rows, and gather none
        self.chain.wait()
        return _unwrap(rows)

    def call(self, token: int, method: str, *args: Any) -> Any:
        """A method of the shard, outside the order of steps."""
        if method in _READS or self.config.ring.replicas == 1:
            return getattr(self.shard, method)(*args)
        with self._changed:
            outcome = self._calls[token] if token in self._calls else self.chain.commit(method, args, (), token)
        self.chain.wait()
        return _unwrap(outcome)

    def spec(self) -> dict[str, Any]:
        """The settings, which a load replaces."""
        return self.shard.spec.to_json()

    def settings_after(self, joins: int) -> dict[str, Any] | None:
        """Those of the last trainer to run out of input in that `join`, or None unless all have."""
        return self._after_join.get(joins)

    def fence(self, name: str) -> dict[str, int]:
        with self._changed:
            self._fences[name] = _Fence(dict(self._applied))
            return dict(self._applied)

    def snapshot(self, name: str, limits: dict[str, int], is_save: bool, base: str | None) -> SnapshotInfo | None:
        """Catch up with the shard that is furthest ahead, and take the snapshot there. None means not yet."""
        with self._changed:
            if (fence := self._fences.get(name)) is None:
                raise ServerError(f"The servers did not reach the same step in {_FENCE_TIMEOUT:g} s. Try again.")
            fence.limits, fence.request = limits, (is_save, base)
            self._advance()
            if not self._changed.wait_for(lambda: fence.info is not None, POLL_SECONDS):
                return None
            self._fences.pop(name, None)
        self.chain.wait()
        return _unwrap(fence.info)

    def leave(self, trainer: str, last: int) -> bool:
        """Whether every trainer has left."""
        with self._changed:
            self._last[trainer] = last
            return len(self._last) == len(self._trainers)


_tables: dict[str, ServerTable] = {}
_opening = threading.Lock()


def open_table(key: str, shard: int, config: Config) -> None:
    with _opening:
        table = _tables.get(key) or _tables.setdefault(key, ServerTable(key, shard, config))
    if table.config != config:
        raise TableError(
            f"Another trainer made this table as {table.config}, and this one as {config}."
            " Every trainer must make the same tables in the same order."
        )


def close_table(key: str, trainer: str, last: int) -> None:
    if (table := _tables.get(key)) and table.leave(trainer, last):
        _tables.pop(key, None)
        table.chain.close()


def call(key: str, method: str, *args: Any) -> Any:
    table = _tables[key]
    table.chain.lead()
    return getattr(table, method)(*args)


def _forward(key: str, server: str, first: int, changes: list[tuple]) -> dict[int, str] | None:
    # Trainers find a replica that is frozen, and then this call fails.
    return rpc.rpc_sync(server, _follow, (key, first, changes), timeout=0)


def _follow(key: str, first: int, changes: list[tuple]) -> dict[int, str] | None:
    table = _tables.get(key)
    return table.chain.follow(first, changes) if table else None
