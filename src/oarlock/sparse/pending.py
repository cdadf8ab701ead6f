"""Accumulate the pushes of one backward pass, so that a table that was used twice gets one update."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler

from oarlock import _torch
from oarlock._util import observers
from oarlock.errors import UnsupportedError
from oarlock.sparse import replicas
from oarlock.sparse.engine.batch import Update, is_traced, merge
from oarlock.sparse.errors import TableError

if TYPE_CHECKING:
    from oarlock.sparse.table import Table


def in_order(tables: Iterable["Table"]) -> list["Table"]:
    """Trainers wait for each other at each table, so all take them in one order, the synchronous ones first."""
    return sorted(tables, key=lambda table: (not table.is_collective, table.serial))


def check(updates: Mapping["Table", Update]) -> None:
    """Raise if an update is bad, here and on the trainers that wait at the first table."""
    try:
        for table, update in updates.items():
            table.check(update)
    except TableError as error:
        next(iter(updates)).backend.abort_step(str(error))
        raise


class PendingPushes:
    def __init__(self) -> None:
        self.gradients: dict[Table, list[Update]] = {}
        self.pushes: dict[Table, list[Update]] = {}  # by `Table.push`, which waits for no optimizer
        self.asked: set[Table] = set()  # by `autograd.grad`
        self.scaler: GradScaler | None = None
        self.scale = 1.0
        self.groups: list[Any] = []  # of the ranks that share the loss

    def note_scale(self, scaler: GradScaler, scale: float | None = None) -> None:
        scale = scale or (1.0 if is_traced() else scaler.get_scale())
        if self.gradients and self.scaler is not None and scale != self.scale:
            raise TableError("The GradScaler's scale changed inside sparse.accumulate(). Call update() after it.")
        self.scaler, self.scale = scaler, scale

    def note_group(self, group: Any) -> None:
        if group not in self.groups:
            self.groups.append(group)

    def _unscaled(self, update: Update) -> Update:
        return update if self.scaler is None else update._replace(values=update.values / np.float32(self.scale))

    def apply(self) -> None:
        """Hand every table its update, or none if a gradient is bad."""
        tables = in_order({*self.gradients, *self.pushes})
        gradients = {table: merge(self.gradients[table]) for table in tables if table in self.gradients}
        if local := {table: update for table, update in gradients.items() if table.stepper.is_local}:
            for group in self.groups:
                replicas.check_same(local, group)
        steps = {}
        for table in tables:
            is_step = table in gradients and not table.stepper.is_held
            if parts := [*self.pushes.get(table, ()), *([self._unscaled(gradients[table])] if is_step else ())]:
                steps[table] = merge(parts)
        # Under a scaler an overflow is no error: the step is skipped.
        check({table: step for table, step in steps.items() if self.scaler is None or table in self.pushes})
        for table in tables:
            if table in self.pushes:
                table.commit(steps[table])
            if table in gradients and table.stepper.is_held:
                table.stepper.receive(gradients[table])
            elif table not in self.pushes and not table.stepper.receive(steps[table], self.scaler is not None):
                assert self.scaler is not None
                _torch.optim.report_overflow(self.scaler)

    def hand_over(self) -> None:
        """To the backward pass around this one, or else to the tables."""
        if _torch.autograd.backward_id() < 0:
            self.apply()
            return
        for outer in filter(None, (_of_pass(), _thread.held)):
            if self.scaler is not None:
                outer.note_scale(self.scaler, self.scale)
            for group in self.groups:
                outer.note_group(group)
        for is_push, own in ((False, self.gradients), (True, self.pushes)):
            for table, updates in own.items():
                for update in updates:
                    add(table, update, is_push=is_push)

    def finish_backward(self) -> None:
        # Reentrant checkpointing runs a backward pass inside a node of another, and the step is the outer one.
        if (node := _torch.autograd.running_node()) is None:
            self.apply()
            return

        def defer_to_outer_pass(*_: object) -> None:
            hook.remove()
            self.hand_over()

        hook = node.register_hook(defer_to_outer_pass)


# Only its final callback holds a pass's entry, so a pass that raises drops its pushes.
_running: weakref.WeakValueDictionary[int, PendingPushes] = weakref.WeakValueDictionary()


class _Thread(threading.local):
    held: PendingPushes | None = None


# Autograd runs CPU nodes on the thread that called backward, and a lookup's result is on the CPU.
_thread = _Thread()


def _of_pass() -> PendingPushes:
    if (pushes := _running.get(backward := _torch.autograd.backward_id())) is None:
        pushes = _running[backward] = PendingPushes()
        _torch.autograd.after_backward(pushes.finish_backward)
    return pushes


def add(table: "Table", update: Update, *, is_push: bool = False) -> None:
    """Pass an update on when `accumulate` or the running backward pass ends, or else now."""
    if not (is_push or table.proxy.requires_grad):
        return
    if not is_push and table.stepper.gain != 1:
        update = update._replace(values=update.values * np.float32(table.stepper.gain))
    in_backward = _torch.autograd.backward_id() >= 0
    if in_backward and table.stepper.is_local and not is_push:
        replicas.check_backward()
    # A dense optimizer accumulates by itself, and may take its step inside the block.
    gathering = _thread.held if is_push or not table.stepper.is_held else None
    gathering = gathering or (_of_pass() if in_backward else None)
    target = gathering or PendingPushes()
    (target.pushes if is_push else target.gradients).setdefault(table, []).append(update)
    if gathering is None:
        target.apply()


def is_first_to_ask(table: "Table") -> bool:
    """Whether the running `autograd.grad` has met no other lookup of this table."""
    asked = _of_pass().asked
    is_first = table not in asked
    asked.add(table)
    return is_first


def on_backward(tensor: Tensor, note: Callable[[PendingPushes], None]) -> None:
    """Tell the pushes of any backward pass through `tensor` something about it."""
    # On a device, the hook runs on that device's thread, which does not see this one's `accumulate`.
    held = None if tensor.device.type == "cpu" else _thread.held

    def hook(_: Tensor) -> None:
        for pushes in filter(None, (_of_pass(), held or _thread.held)):
            note(pushes)

    tensor.register_hook(hook)


def watch_traced(table: "Table", rows: Tensor) -> None:
    """A program holds a table's pushes and steps, but not what clipping or a scaler would do between them."""

    def check_pass(_: Tensor) -> None:
        if is_traced():
            if _of_pass().scaler is not None:
                raise UnsupportedError(
                    "A static function cannot train a sparse table under a GradScaler. Make only the model static, and"
                    " scale the loss outside it."
                )
            table.stepper.note_traced_backward()

    if rows.requires_grad and not torch.compiler.is_compiling():
        rows.register_hook(check_pass)


def _watch_part(part: Tensor, group: Any) -> None:
    if any(table.stepper.is_local for table in list(_torch.optim.stand_ins.values())):
        on_backward(part, lambda pushes: pushes.note_group(group))


observers.on_from_local.append(_watch_part)


@contextlib.contextmanager
def accumulate() -> Iterator[None]:
    """Gradient accumulation: sum this thread's pushes inside the block, and apply them as one step at its end.

    After an exception, none is applied. On synchronous servers every trainer uses it alike.

    >>> table = ol.sparse.Table(2)
    >>> with ol.sparse.accumulate():
    ...     table.push([1], torch.ones(1, 2))
    ...     table.push([2], torch.ones(1, 2))
    >>> table.steps
    1
    """
    if _thread.held is not None:
        yield
        return
    pushes = _thread.held = PendingPushes()
    try:
        yield
    finally:
        _thread.held = None
    pushes.hand_over()
