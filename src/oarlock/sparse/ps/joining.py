"""Tables under DDP's `join`: steps go on without the trainers that have run out of input, and scale as DDP's do.

A trainer's term of a table's gradient is its own gradient over the number of all trainers. DDP sums the gradients of
those that still have input, and divides by the number of all or, without `divide_by_initial_world_size`, of those.
"""

import functools
from typing import TYPE_CHECKING

import numpy as np

from oarlock import _torch
from oarlock.sparse.engine.batch import Update, merge
from oarlock.sparse.ps import server
from oarlock.sparse.ps.client import RemoteBackend

if TYPE_CHECKING:
    from oarlock.sparse.table import Table


def _term(table: "Table") -> Update | None:
    """This trainer's term of the gradient that waits for a dense optimizer."""
    grad = table.stepper.waiting() if table.stepper.is_held else None
    return None if grad is None or grad.is_zeroed else grad.own_term()


class _Join:
    def __init__(self, ranks: int) -> None:
        tables = (table for table in list(_torch.optim.stand_ins.values()) if table.is_open)
        self._backends = {
            table: backend
            for table in sorted(tables, key=lambda table: table.serial)
            if table.stepper.trainers == ranks > 1 and isinstance(backend := table.backend, RemoteBackend)
            if backend.is_running
        }
        self._syncs = self._has_run_out = False
        self._averaged: set[Table] = set()  # those whose last backward pass was one that DDP averaged
        for table in self._backends:
            table.stepper.before_receive = functools.partial(self._before_receive, table)

    def forward(self, syncs: bool, divisor: int) -> None:
        self._syncs = syncs
        for table, backend in self._backends.items():
            # Outside a dense optimizer each pass is a step, with or without `no_sync`.
            table.stepper.gain = backend.trainers / divisor if syncs or not table.stepper.is_held else 1.0

    def _before_receive(self, table: "Table") -> None:
        """DDP's division applies to all that has accumulated, so the gain does too."""
        stepper, backend = table.stepper, self._backends[table]
        if (term := _term(table)) is not None:
            factor, is_carried = stepper.gain, table in self._averaged and backend.is_synchronous
            if is_carried:
                # Under DDP every rank would hold the average, with the terms of those that have run out since.
                term = merge(backend.step(server.CARRY, term) or [])
                factor /= backend.trainers
            if is_carried or factor != 1:
                table.proxy.grad = stepper.gradient(update=term._replace(values=term.values * np.float32(factor)))
        (self._averaged.add if self._syncs else self._averaged.discard)(table)

    def out_of_input(self) -> None:
        for table, backend in self._backends.items():
            if table.is_open:
                term = _term(table) if table in self._averaged and backend.is_synchronous else None
                backend.step(server.JOIN, term, table.optimizer.settings())
        self._has_run_out = True

    def end(self) -> None:
        try:
            for table, backend in self._backends.items():
                # As DDP's parameters do, they come from the last to finish. Or a save would hold a stale rate.
                if self._has_run_out and table.is_open and backend.is_synchronous:
                    own, last = table.optimizer.settings(), backend.settings_after_join() or {}
                    table.optimizer.param_groups[0].update({key: x for key, x in last.items() if x != own[key]})
        finally:
            for table, backend in self._backends.items():
                backend.end_join()
                table.forget_prefetches()  # the others have taken steps that this trainer has not heard of
                table.stepper.gain, table.stepper.before_receive, table.stepper.is_first = 1.0, None, backend.is_first


def install() -> None:
    _torch.patches.watch_joins(_Join)
