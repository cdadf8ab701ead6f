"""Distributed reference counting for RRefs: which values this worker owns, and when the last handle to one has gone.

This is generational reference counting (Goldberg, 1989). The first handle is generation 0, and one made by sending a
handle is a generation later. A dropped handle tells the owner its generation and how many children it had. The
owner's counts are all zero only when every handle has gone, in whatever order the messages come, and passing a
handle on costs no message.
"""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable
from typing import Any

from oarlock.rpc import state
from oarlock.rpc.errors import RpcTypeError
from oarlock.rpc.tracebacks import fresh

Key = tuple[int, int]  # the rank that made the reference, and its serial number there


class Handle:
    """One counted reference to a value: what PyTorch calls a fork of an RRef."""

    __slots__ = ("children", "generation", "key", "owner", "refcounts")

    def __init__(self, refcounts: "RefCounter", owner: int, key: Key, generation: int) -> None:
        self.refcounts, self.owner, self.key, self.generation = refcounts, owner, key, generation
        self.children = 0

    def __del__(self) -> None:
        # This can run under any lock, and SimpleQueue.put is safe there.
        self.refcounts.dropped.put((self.owner, self.key, self.generation, self.children))

    def __reduce__(self) -> Any:
        raise RpcTypeError("An RRef can be pickled only as part of a call or its result. Save rref.to_here() instead.")


class OwnedValue:
    """A value that this worker owns, or will once it has been made."""

    def __init__(self) -> None:
        self.counts = {0: 1}  # of live handles, by generation
        self.value: Any = None
        self.error: BaseException | None = None
        self.is_started = False  # whether the call that makes it has started
        self.is_set = False
        self._lock = threading.Lock()
        self._waiting: list[Callable[[], None]] = []

    def set(self, value: Any, error: BaseException | None = None) -> None:
        with self._lock:
            if self.is_set:
                return
            self.value, self.error, self.is_set = value, error, True
            waiting, self._waiting = self._waiting, []
        for callback in waiting:
            callback()

    def when_set(self, callback: Callable[[], None]) -> None:
        with self._lock:
            if not self.is_set:
                self._waiting.append(callback)
                return
        callback()

    def wait(self, timeout: float) -> bool:
        if not self.is_set:
            event = threading.Event()
            self.when_set(event.set)
            state.about_to_block()
            event.wait(min(timeout, threading.TIMEOUT_MAX))
        return self.is_set

    def get(self) -> Any:
        if self.error is not None:
            raise fresh(self.error)
        return self.value


class RefCounter:
    """One worker's owned values, and the handles dropped here that their owners have yet to hear of."""

    def __init__(self, rank: int) -> None:
        self.dropped: queue.SimpleQueue[tuple[int, Key, int, int]] = queue.SimpleQueue()
        self.owned: dict[Key, OwnedValue] = {}
        self.rank = rank
        self._serials = itertools.count()
        self._lock = threading.Lock()

    def new_handle(self, owner: int) -> Handle:
        return Handle(self, owner, (self.rank, next(self._serials)), 0)

    def entry(self, key: Key) -> OwnedValue:
        """Any message about a value may come before the call that makes it, so any of them opens its entry."""
        return self.owned.get(key) or self.owned.setdefault(key, OwnedValue())

    def count_sent(self, handles: list[Handle]) -> None:
        with self._lock:
            for handle in handles:
                handle.children += 1

    def take_dropped(self) -> dict[int, list[tuple[Key, int, int]]]:
        """What to tell each owner about the handles that have gone here."""
        by_owner: dict[int, list[tuple[Key, int, int]]] = {}
        with contextlib.suppress(queue.Empty):  # another thread may be taking them too
            for _ in range(self.dropped.qsize()):
                owner, key, generation, children = self.dropped.get_nowait()
                by_owner.setdefault(owner, []).append((key, generation, children))
        return by_owner

    def apply_drops(self, drops: list[tuple[Key, int, int]]) -> None:
        """Count handles as gone, and free the values that have none left."""
        freed = []  # their finalizers run outside the lock
        with self._lock:
            for key, generation, children in drops:
                counts = self.entry(key).counts
                for level, change in ((generation, -1), (generation + 1, children)):
                    counts[level] = counts.get(level, 0) + change
                    if not counts[level]:
                        del counts[level]
                if not counts:
                    freed.append(self.owned.pop(key))
