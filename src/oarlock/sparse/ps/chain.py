"""Chain replication of one shard: the head puts all changes in one order, and each server passes them to the next.

A trainer gets its answer only when the whole chain has made the change. So whichever server is left holds every
acknowledged change, and as much as any server after it.
"""

import collections
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from oarlock import rpc
from oarlock.comm.settings import settings
from oarlock.rpc import state
from oarlock.sparse.errors import ServerError
from oarlock.sparse.ps import ring as rings

_CHANGES_A_CALL = 8


class Chain:
    """This server's place in the chain of `shard`.

    `make(*change)` makes a change here, and returns its result or its error. Callers of `commit` hold `lock`.
    `forward(server, first, changes)` calls `follow` on another server.
    """

    def __init__(
        self, ring: rings.Ring, shard: int, lock: Any, make: Callable[..., Any], forward: Callable[..., Any]
    ) -> None:
        names = ring.chain(shard)
        place = names.index(rpc.get_worker_info().name)
        self._ring, self._before, self._after = ring, names[:place], names[place + 1 :]
        self._lock, self._make, self._forward = lock, make, forward
        self._is_head, self._is_last = not self._before, not self._after
        self._length = self._acknowledged = 0
        self._unacknowledged: collections.deque[tuple] = collections.deque()
        self._failures: dict[int, str] = {}  # by number
        self._error: str | None = None
        self._moved = threading.Condition()
        if self._after:
            threading.Thread(target=self._send_all, name="oarlock-replica", daemon=True).start()

    def lead(self) -> None:
        """A trainer has come here, so it has lost the servers before this one. All must have, before it is served."""
        if not self._is_head:
            for name in self._before:
                self._ring.expel(name)
            with self._lock:
                self._is_head = True

    def commit(self, *change: Any) -> Any:
        """Make a change here, while the next server makes it too."""
        with self._moved:
            number, self._length = self._length, self._length + 1
            if not self._is_last:
                self._unacknowledged.append(change)
                self._moved.notify_all()
        outcome = self._make(*change)
        if isinstance(outcome, Exception) and not (self._is_head and self._is_last):
            self._failures[number] = str(outcome)
        return outcome

    def wait(self) -> None:
        """Until the rest of the chain has made every change so far. Call it without the lock."""
        length = self._length
        if self._acknowledged < length and not self._is_last:
            state.about_to_block()
            with self._moved:
                self._moved.wait_for(lambda: self._acknowledged >= length or self._is_last)
        if self._error:
            raise ServerError(self._error)

    def follow(self, first: int, changes: Sequence[tuple]) -> dict[int, str]:
        """Make those of the numbered changes that are new here. Returns the failures among them all."""
        with self._lock:
            if self._is_head:
                raise ServerError("Another server has taken over these rows.")
            for change in changes[self._length - first :]:
                self.commit(*change)
        self.wait()
        return self._failures_among(first, len(changes))

    def _failures_among(self, first: int, count: int) -> dict[int, str]:
        with self._lock:
            return {n: self._failures[n] for n in range(first, first + count) if n in self._failures}

    def close(self) -> None:
        with self._moved:
            self._is_last = True
            self._unacknowledged.clear()
            self._moved.notify_all()

    def _send_all(self) -> None:
        try:
            for server in self._after:
                while self._wait_for_changes() and self._send_some(server):
                    pass
                if not self._is_last:
                    self._ring.expel(server)
        except Exception as error:
            self._error = f"A change to a table could not be replicated. {error}"
        self.close()

    def _wait_for_changes(self) -> bool:
        with self._moved:
            self._moved.wait_for(lambda: self._unacknowledged or self._is_last)
            return not self._is_last

    def _send_some(self, server: str) -> bool:
        """False if that server must be given up."""
        with self._moved:
            first, changes = self._acknowledged, list(itertools.islice(self._unacknowledged, _CHANGES_A_CALL))
        try:
            theirs = self._forward(server, first, changes)
        except rpc.WorkerLostError:
            return False
        if theirs is None:  # every trainer has left the table
            self.close()
            return True
        # A full disk fails a change on one server alone. The one that made it has the right rows.
        ours = self._failures_among(first, len(changes))
        if (number := min(ours.keys() ^ theirs.keys(), default=None)) in theirs:
            settings.say(f"The server {server!r} could not follow its replica: {theirs[number]}")
            return False
        if number is not None:
            rings.withdraw(ours[number])
        with self._moved:
            for _ in range(min(len(changes), len(self._unacknowledged))):
                self._unacknowledged.popleft()
            self._acknowledged += len(changes)
            self._moved.notify_all()
        return True
