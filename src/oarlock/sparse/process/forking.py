"""A child has only the thread that forked, so no other may be changing a table, or hold its locks, just then."""

import contextlib
import os
import threading

from oarlock.sparse.engine import jit
from oarlock.sparse.process import names


class _Fork(threading.local):
    def before(self) -> None:
        self.tables = sorted(names.by_handle.values(), key=lambda table: table.serial)
        self.locks = contextlib.ExitStack()
        for table in self.tables:
            for lock in table.local_locks():
                self.locks.enter_context(lock)
        self.locks.enter_context(jit.compiling)

    def in_parent(self) -> None:
        self.tables = []
        self.locks.close()

    def in_child(self) -> None:
        for table in self.tables:
            table.note_fork()
        self.in_parent()


def guard_tables() -> None:
    fork = _Fork()
    os.register_at_fork(before=fork.before, after_in_parent=fork.in_parent, after_in_child=fork.in_child)
