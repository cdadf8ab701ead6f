"""The parameter server: it holds one shard of each table, and applies trainers' steps exactly once and in order.

Each trainer numbers its steps, and sends every step to every server. The numbers make a repeated request harmless,
match up the trainers of a synchronous step, and let a snapshot fence all servers at the same steps.
"""

import threading
import time
from typing import Any, NamedTuple

import numpy as np

from oarlock.sparse.engine.batch import merge
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.local_table import LocalTable, SnapshotInfo
from oarlock.sparse.errors import ServerError, TableError

ABORT = "abort"
# No call keeps a thread for longer than this while it waits for other trainers. Its caller polls again.
POLL_SECONDS = 0.5
# A snapshot whose trainer has died must not hold up the others for ever.
_FENCE_TIMEOUT = 30.0
_OUTCOMES_KEPT = 16


class Step(NamedTuple):
    method: str
    args: tuple
    collective: bool


class Waiting(NamedTuple):
    """The reply while a step cannot be applied yet, with the trainers that have not sent their part of it."""

    trainers: list[str]


class _Fence:
    """Stops each trainer's steps at a number, until a snapshot has been taken there."""

    def __init__(self, limits: dict[str, int]) -> None:
        self.limits, self.deadline = limits, time.monotonic() + _FENCE_TIMEOUT
        self.request: tuple | None = None
        self.info: SnapshotInfo | None = None


class ServerTable:
    def __init__(
        self, spec: dict[str, Any], trainers: list[str], is_synchronous: bool, budget: Budget | None = None
    ) -> None:
        self.config = spec, trainers, is_synchronous, budget
        self.shard, self._trainers = LocalTable(spec, budget), trainers
        self._changed = threading.Condition()
        self._applied = dict.fromkeys(trainers, 0)
        self._queued: dict[str, dict[int, Step]] = {trainer: {} for trainer in trainers}
        self._outcomes: dict[str, dict[int, Any]] = {trainer: {} for trainer in trainers}
        self._last: dict[str, int] = {}  # the final step of each trainer that has left
        self._fences: dict[str, _Fence] = {}

    def _next(self, trainer: str) -> Step | None:
        return self._queued[trainer].get(self._applied[trainer] + 1)

    def _ready(self) -> list[str]:
        """The trainers whose next steps can be applied as one."""
        fences = [fence for fence in self._fences.values() if fence.info is None]
        steps = {
            trainer: step
            for trainer in self._trainers
            if (step := self._next(trainer)) and all(self._applied[trainer] < fence.limits[trainer] for fence in fences)
        }
        independent = [trainer for trainer, step in steps.items() if not step.collective]
        return independent[:1] or (self._trainers if len(steps) == len(self._trainers) else [])

    def _advance(self) -> None:
        while True:
            for name, fence in list(self._fences.items()):
                if fence.request and fence.info is None and fence.limits == self._applied:
                    fence.info = self.shard.begin_snapshot(name, *fence.request)
                elif fence.deadline < time.monotonic():
                    del self._fences[name]
            if not (trainers := self._ready()):
                break
            steps = {trainer: self._queued[trainer].pop(self._applied[trainer] + 1) for trainer in trainers}
            try:
                outcome = self._apply(steps)
            except Exception as error:
                outcome = error.with_traceback(None)
            for trainer in trainers:
                number = self._applied[trainer] = self._applied[trainer] + 1
                self._outcomes[trainer][number] = outcome
                self._outcomes[trainer].pop(number - _OUTCOMES_KEPT, None)
        self._changed.notify_all()

    def _apply(self, steps: dict[str, Step]) -> Any:
        for trainer, step in steps.items():
            if step.method == ABORT:
                raise TableError(f"Trainer {trainer!r} could not take this step, so none did. {step.args[0]}")
        first, *others = steps.values()
        if any(step.method != first.method for step in others):
            calls = {trainer: step.method for trainer, step in steps.items()}
            raise TableError(f"The trainers are out of step: {calls}. Each must make the same calls on the table.")
        if first.method == "sum":
            return merge([step.args[0] for step in steps.values()])
        if first.method != "push":
            return getattr(self.shard, first.method)(*first.args)
        if any(step.args[1] != first.args[1] for step in others):
            settings = {trainer: step.args[1] for trainer, step in steps.items()}
            raise TableError(f"The trainers' optimizers differ: {settings}. Change them on all trainers alike.")
        return self.shard.push(merge([step.args[0] for step in steps.values()]), first.args[1])

    def step(self, trainer: str, number: int, step: Step | None) -> Any:
        with self._changed:
            if step and number > self._applied[trainer]:
                self._queued[trainer].setdefault(number, step)
            self._advance()
            if self._changed.wait_for(lambda: self._applied[trainer] >= number, POLL_SECONDS):
                return self._outcomes[trainer].get(number)
            own = self._next(trainer)
            missing = [other for other in self._trainers if own and own.collective and not self._next(other)]
            if gone := [other for other in missing if self._last.get(other) == self._applied[other]]:
                raise ServerError(
                    f"Trainer {gone[0]!r} has finished with the table, but {trainer!r} still needs it for a step."
                    " Give every trainer the same number of batches, an empty one if need be."
                )
            return Waiting(missing)

    def pull(self, trainer: str, after: int, ids: np.ndarray, create: bool, counted: bool) -> np.ndarray:
        # A trainer should see its own pushes, but a pull must not wait for long on a snapshot or another trainer.
        if self._applied[trainer] < after:
            with self._changed:
                self._changed.wait_for(lambda: self._applied[trainer] >= after, POLL_SECONDS)
        return self.shard.pull(ids, create, counted)

    def fence(self, name: str) -> dict[str, int]:
        with self._changed:
            self._fences[name] = _Fence(dict(self._applied))
            return dict(self._applied)

    def snapshot(self, name: str, limits: dict[str, int], is_save: bool, base: str | None) -> SnapshotInfo | None:
        """Catch up with the server that is furthest ahead, and take the snapshot there. None means not yet."""
        with self._changed:
            if (fence := self._fences.get(name)) is None:
                raise ServerError(f"The servers did not reach the same step in {_FENCE_TIMEOUT:g} s. Try again.")
            fence.limits, fence.request = limits, (is_save, base)
            self._advance()
            if self._changed.wait_for(lambda: fence.info is not None, POLL_SECONDS):
                self._fences.pop(name, None)
                return fence.info
            return None

    def leave(self, trainer: str, last: int) -> bool:
        """Whether every trainer has left."""
        with self._changed:
            self._last[trainer] = last
            return len(self._last) == len(self._trainers)


_tables: dict[str, ServerTable] = {}
_opening = threading.Lock()


def open_table(
    key: str, spec: dict[str, Any], trainers: list[str], is_synchronous: bool, budget: Budget | None = None
) -> None:
    with _opening:
        table = _tables.get(key) or _tables.setdefault(key, ServerTable(spec, trainers, is_synchronous, budget))
    if table.config != (spec, trainers, is_synchronous, budget):
        raise TableError(
            f"Another trainer made this table as {table.config}, and this one as {(spec, trainers, is_synchronous, budget)}."
            " Every trainer must make the same tables in the same order."
        )


def close_table(key: str, trainer: str, last: int) -> None:
    if (table := _tables.get(key)) and table.leave(trainer, last):
        _tables.pop(key, None)


def call(key: str, method: str, *args: Any) -> Any:
    return getattr(_tables[key], method)(*args)


def call_shard(key: str, method: str, *args: Any) -> Any:
    return getattr(_tables[key].shard, method)(*args)
