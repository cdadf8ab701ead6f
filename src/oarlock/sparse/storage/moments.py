"""A table's rows as they were at one moment, kept without a copy for as long as that is cheap.

At first they are a copy-on-write snapshot on the shards. Servers keep that only until this trainer next changes the
table, leaves it, or finds that others have: the rows then move to a temporary file here.
A snapshot that nothing refers to is ended.
"""

import contextlib
import os
import queue
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from oarlock.errors import OarlockError
from oarlock.sparse.errors import TableError
from oarlock.sparse.storage.backend import Backend, LocalBackend
from oarlock.sparse.storage.contents import Block, Contents

_LOOK_SECONDS = 30.0


class Watch:
    """Counts this trainer's changes to a table, and lets those who still read its shards finish."""

    def __init__(self, is_local: bool) -> None:
        self.changes, self.has_closed, self._is_local = 0, False, is_local
        self.moments: weakref.WeakSet[Moment] = weakref.WeakSet()
        self._saves: set[threading.Event] = set()

    def __call__(self, is_closing: bool) -> None:
        self.changes += not is_closing
        self.has_closed |= is_closing
        # Once the process is ending, nobody will read them.
        must_move = threading.main_thread().is_alive() if is_closing else not self._is_local
        while self.moments and must_move:
            with contextlib.suppress(KeyError):  # another thread took the last
                self.moments.pop().move_here()
        for ended in tuple(self._saves) if is_closing else ():
            ended.wait()

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """Closing the table waits for this block, which may end on another thread."""
        self._saves.add(ended := threading.Event())
        try:
            yield
        finally:
            self._saves.discard(ended)
            ended.set()


_watches: "weakref.WeakKeyDictionary[Backend, Watch]" = weakref.WeakKeyDictionary()


def watch_of(backend: Backend) -> Watch:
    if backend not in _watches:
        _watches[backend] = Watch(isinstance(backend, LocalBackend))
        backend.watchers = (*backend.watchers, _watches[backend])
    return _watches[backend]


def _attend(told: queue.SimpleQueue, snapshot: contextlib.ExitStack, look: weakref.WeakMethod) -> None:
    """End the snapshot when told to. Until then, `look` now and again."""
    while True:
        with contextlib.suppress(queue.Empty):
            told.get(timeout=_LOOK_SECONDS)
            break
        if method := look():
            method()
        del method
    snapshot.close()


class _Spool:
    """Blocks in a temporary file, which any number of threads can read."""

    def __init__(self, blocks: Iterable[Any], width: int) -> None:
        self._file, self._width, self._places = tempfile.TemporaryFile(), width, []  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for ids, rows in blocks:
            self._places.append((self._file.tell(), len(ids)))
            self._file.write(np.ascontiguousarray(ids).data)
            self._file.write(np.ascontiguousarray(rows).data)
        self._file.flush()

    def __iter__(self) -> Iterator[Block]:
        for offset, count in self._places:
            ids, rows = np.empty(count, np.int64), np.empty((count, self._width), np.float32)
            os.preadv(self._file.fileno(), [ids.data, rows.data], offset)
            yield ids, rows


class Moment:
    """`facts` are the contents without their blocks. A table of up to `small` bytes is copied at once."""

    def __init__(self, backend: Backend, snapshot: contextlib.AbstractContextManager[Contents], small: int) -> None:
        self._lock, self._snapshot = threading.RLock(), contextlib.ExitStack()
        self._process = None if isinstance(backend, LocalBackend) else os.getpid()
        self._copy: list[Block] | _Spool | None = None
        self._failure: BaseException | None = None
        self._told: queue.SimpleQueue = queue.SimpleQueue()
        now = self._snapshot.enter_context(snapshot)
        self.facts = now._replace(blocks=(), name=None)
        self._unread: Iterable[Block] | None = now.blocks
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet()
        if now.count * (4 * now.spec.width + 8) <= small:
            with self._taking() as blocks:
                self._copy = list(blocks)
            return
        # The collector may run under any lock, so another thread calls the shards.
        weakref.finalize(self, self._told.put, None).atexit = False
        self._backend, arguments = backend, (self._told, self._snapshot, weakref.WeakMethod(self._look))
        threading.Thread(target=_attend, args=arguments, name="oarlock-snapshot", daemon=True).start()
        watch_of(backend).moments.add(self)

    @contextlib.contextmanager
    def _taking(self) -> Iterator[Any]:
        """The snapshot's blocks, which can be read once."""
        if self._failure is not None:
            raise TableError(
                f"The rows that state_dict() stood for are lost ({self._failure!r}). Call it again."
            ) from self._failure
        if self._process not in (None, os.getpid()):
            raise TableError("A forked process cannot read a state_dict() from servers. Deep-copy it in the parent.")
        try:
            yield self._unread
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._unread = None
            self._snapshot.close()
            self._told.put(None)

    def move_here(self) -> None:
        """A failure is raised to whoever reads the rows, and not to the step that made them move."""
        with self._lock, contextlib.suppress(OarlockError, OSError):
            if self._unread is not None:
                self._spill()

    def _look(self) -> None:
        """A trainer that takes no steps, such as one that evaluates, must not make servers copy rows for ever."""
        with contextlib.suppress(OarlockError):
            if self._process is not None and self._backend.call("status", only=0)[0][1] != self.facts.steps:
                self.move_here()

    def _spill(self) -> None:
        with self._taking() as blocks:
            self._copy = _Spool(blocks, self.facts.spec.width)

    @contextlib.contextmanager
    def contents(self, is_last: bool = False) -> Iterator[Contents]:
        """With `is_last`, the caller will not ask again."""
        with self._lock:
            if self._copy is None and is_last and len(self.holders) == 1:
                with self._taking() as blocks:
                    yield self.facts._replace(blocks=blocks)
                return
            if self._copy is None:
                self._spill()
        yield self.facts._replace(blocks=self._copy or ())
