"""A server's side: it holds one shard of each table, and applies trainers' steps exactly once and in order.

Each trainer numbers its steps, and sends every step to every server. The numbers make a repeated request harmless,
match up the trainers of a synchronous step, and let a snapshot cut all servers at the same steps.
"""

import threading
import time
from typing import Any, NamedTuple

import numpy as np

from oarlock.sparse.engine.batch import merge
from oarlock.sparse.engine.local_table import Moment, Shard
from oarlock.sparse.errors import ServerError, TableError

REFUSAL = "refusal"
# No call keeps a thread for longer than this while it waits for other trainers. Its caller asks again.
TURN = 0.5
# A snapshot whose trainer has died must not hold up the others for ever.
_LONGEST_HOLD = 30.0
_OUTCOMES_KEPT = 16


class Step(NamedTuple):
    method: str
    args: tuple
    together: bool


class Waiting(NamedTuple):
    """The answer while a step cannot be applied yet, with the trainers that have not sent their part of it."""

    trainers: list[str]


class _Hold:
    """Stops each trainer's steps at a number, until a snapshot has been taken there."""

    def __init__(self, limits: dict[str, int]) -> None:
        self.limits, self.deadline = limits, time.monotonic() + _LONGEST_HOLD
        self.request: tuple | None = None
        self.moment: Moment | None = None


class Hosted:
    def __init__(self, spec: dict[str, Any], trainers: list[str], is_synchronous: bool) -> None:
        self.terms = spec, trainers, is_synchronous
        self.shard, self._trainers = Shard(spec), trainers
        self._changed = threading.Condition()
        self._applied = dict.fromkeys(trainers, 0)
        self._queued: dict[str, dict[int, Step]] = {trainer: {} for trainer in trainers}
        self._outcomes: dict[str, dict[int, Any]] = {trainer: {} for trainer in trainers}
        self._last: dict[str, int] = {}  # the final step of each trainer that has left
        self._holds: dict[str, _Hold] = {}

    def _next(self, trainer: str) -> Step | None:
        return self._queued[trainer].get(self._applied[trainer] + 1)

    def _ready(self) -> list[str]:
        """The trainers whose next steps can be applied as one."""
        holds = [hold for hold in self._holds.values() if hold.moment is None]
        steps = {
            trainer: step
            for trainer in self._trainers
            if (step := self._next(trainer)) and all(self._applied[trainer] < hold.limits[trainer] for hold in holds)
        }
        alone = [trainer for trainer, step in steps.items() if not step.together]
        return alone[:1] or (self._trainers if len(steps) == len(self._trainers) else [])

    def _advance(self) -> None:
        while True:
            for name, hold in list(self._holds.items()):
                if hold.request and hold.moment is None and hold.limits == self._applied:
                    hold.moment = self.shard.begin_snapshot(name, *hold.request)
                elif hold.deadline < time.monotonic():
                    del self._holds[name]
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
            if step.method == REFUSAL:
                raise TableError(f"Trainer {trainer!r} could not take this step, so none did. {step.args[0]}")
        first, *others = steps.values()
        if any(step.method != first.method for step in others):
            calls = {trainer: step.method for trainer, step in steps.items()}
            raise TableError(f"The trainers are out of step: {calls}. Each must make the same calls on the table.")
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
            if self._changed.wait_for(lambda: self._applied[trainer] >= number, TURN):
                return self._outcomes[trainer].get(number)
            own = self._next(trainer)
            missing = [other for other in self._trainers if own and own.together and not self._next(other)]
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
                self._changed.wait_for(lambda: self._applied[trainer] >= after, TURN)
        return self.shard.pull(ids, create, counted)

    def hold(self, name: str) -> dict[str, int]:
        with self._changed:
            self._holds[name] = _Hold(dict(self._applied))
            return dict(self._applied)

    def snapshot(self, name: str, limits: dict[str, int], is_save: bool, base: str | None) -> Moment | None:
        """Catch up with the server that is furthest ahead, and take the snapshot there. None means not yet."""
        with self._changed:
            if (hold := self._holds.get(name)) is None:
                raise ServerError(f"The servers did not reach the same step in {_LONGEST_HOLD:g} s. Try again.")
            hold.limits, hold.request = limits, (is_save, base)
            self._advance()
            if self._changed.wait_for(lambda: hold.moment is not None, TURN):
                self._holds.pop(name, None)
                return hold.moment
            return None

    def leave(self, trainer: str, last: int) -> bool:
        """Whether every trainer has left."""
        with self._changed:
            self._last[trainer] = last
            return len(self._last) == len(self._trainers)


_tables: dict[str, Hosted] = {}
_opening = threading.Lock()


def open_table(key: str, spec: dict[str, Any], trainers: list[str], is_synchronous: bool) -> None:
    with _opening:
        hosted = _tables.get(key) or _tables.setdefault(key, Hosted(spec, trainers, is_synchronous))
    if hosted.terms != (spec, trainers, is_synchronous):
        raise TableError(
            f"Another trainer made this table as {hosted.terms}, and this one as {(spec, trainers, is_synchronous)}."
            " Every trainer must make the same tables in the same order."
        )


def close_table(key: str, trainer: str, last: int) -> None:
    if (hosted := _tables.get(key)) and hosted.leave(trainer, last):
        _tables.pop(key, None)


def call(key: str, method: str, *args: Any) -> Any:
    return getattr(_tables[key], method)(*args)


def call_shard(key: str, method: str, *args: Any) -> Any:
    return getattr(_tables[key].shard, method)(*args)
