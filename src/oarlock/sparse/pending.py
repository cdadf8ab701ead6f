"""Accumulate the pushes of one backward pass, so that a table that was used twice gets one update."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from oarlock import _torch
from oarlock.sparse.engine.batch import Update, merge
from oarlock.sparse.errors import TableError

if TYPE_CHECKING:
    from oarlock.sparse.table import Table


class PendingPushes:
    def __init__(self) -> None:
        self.updates: dict[Table, list[Update]] = {}

    def apply(self) -> None:
        """Update every table, or none if a gradient is bad."""
        # Trainers wait for each other at each table, so all take them in one order, the synchronous ones first.
        tables = sorted(self.updates, key=lambda table: (not table.is_collective, table.serial))
        merged, self.updates = [merge(self.updates[table]) for table in tables], {}
        try:
            for table, update in zip(tables, merged, strict=True):
                table.check(update)
        except TableError as error:
            tables[0].backend.abort_step(str(error))
            raise
        for table, update in zip(tables, merged, strict=True):
            table.commit(update)

    def finish_backward(self) -> None:
        # Reentrant checkpointing runs a backward pass inside a node of another, and the step is the outer one.
        if (node := _torch.autograd.running_node()) is None:
            self.apply()
            return

        def defer_to_outer_pass(*_: object) -> None:
            hook.remove()
            for table, updates in self.updates.items():
                for update in updates:
                    add(table, update)

        hook = node.register_hook(defer_to_outer_pass)


# Only its final callback holds a pass's entry, so a pass that raises drops its pushes.
_running: weakref.WeakValueDictionary[int, PendingPushes] = weakref.WeakValueDictionary()


class _Thread(threading.local):
    held: PendingPushes | None = None


# Autograd runs CPU nodes on the thread that called backward, and a lookup's result is on the CPU.
_thread = _Thread()


def add(table: "Table", update: Update) -> None:
    """Apply an update when `accumulate` or the running backward pass ends, or else now."""
    pushes, backward = _thread.held, _torch.autograd.backward_id()
    if pushes is None and backward >= 0 and (pushes := _running.get(backward)) is None:
        pushes = _running[backward] = PendingPushes()
        _torch.autograd.after_backward(pushes.finish_backward)
    target = pushes or PendingPushes()
    target.updates.setdefault(table, []).append(update)
    if pushes is None:
        target.apply()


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
    pushes.apply()
