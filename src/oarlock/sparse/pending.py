"""Gather the pushes of one backward pass, so that a table that was used twice gets one update."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from oarlock import _torch
from oarlock.sparse.engine.batch import Update, merge
from oarlock.sparse.errors import TableError

if TYPE_CHECKING:
    from oarlock.sparse.table import Table


class Pushes:
    def __init__(self) -> None:
        self.updates: dict[Table, list[Update]] = {}

    def apply(self) -> None:
        """Update every table, or none if a gradient is bad."""
        # Trainers wait for each other at each table, so all take them in one order, those where they meet first.
        tables = sorted(self.updates, key=lambda table: (not table.waits_for_others, table.serial))
        merged, self.updates = [merge(self.updates[table]) for table in tables], {}
        try:
            for table, update in zip(tables, merged, strict=True):
                table.check(update)
        except TableError as error:
            tables[0].home.refuse(str(error))
            raise
        for table, update in zip(tables, merged, strict=True):
            table.commit(update)

    def finish_backward(self) -> None:
        # Reentrant checkpointing runs a backward pass inside a node of another, and the step is the outer one.
        if (node := torch._C._current_autograd_node()) is None:
            self.apply()
            return

        def pass_on(*_: object) -> None:
            hook.remove()
            for table, updates in self.updates.items():
                for update in updates:
                    add(table, update)

        hook = node.register_hook(pass_on)


# Only its final callback holds a pass's entry, so a pass that raises drops what it had gathered.
_running: weakref.WeakValueDictionary[int, Pushes] = weakref.WeakValueDictionary()


class _Thread(threading.local):
    held: Pushes | None = None


# Autograd runs CPU nodes on the thread that called backward, and a lookup's result is on the CPU.
_thread = _Thread()


def add(table: "Table", update: Update) -> None:
    """Apply an update when `accumulate` or the running backward pass ends, or else now."""
    pushes, backward = _thread.held, _torch.autograd.backward_id()
    if pushes is None and backward >= 0 and (pushes := _running.get(backward)) is None:
        pushes = _running[backward] = Pushes()
        _torch.autograd.after_backward(pushes.finish_backward)
    target = pushes or Pushes()
    target.updates.setdefault(table, []).append(update)
    if pushes is None:
        target.apply()


@contextlib.contextmanager
def accumulate() -> Iterator[None]:
    """Sum all the pushes made inside, and apply them as one step at the end. After an exception, none is applied."""
    if _thread.held is not None:
        yield
        return
    pushes = _thread.held = Pushes()
    try:
        yield
    finally:
        _thread.held = None
    pushes.apply()
