"""Watch a wait for other ranks: report it when it is long, and end it when it cannot succeed."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from oarlock.comm import calls
from oarlock.comm.job import EXITED, Job
from oarlock.comm.settings import settings
from oarlock.errors import CommError

_T = TypeVar("_T")
POLL = 0.05
_PUBLISH = 1.0  # seconds before a wait is made known to the other ranks
_DEADLOCK = 3.0  # seconds for which a circle of waits must stand unchanged
_numbers = itertools.count()


class Wait:
    """One call's time spent waiting in the group named `channel`. Use it as a context manager."""

    def __init__(self, job: Job, channel: str, call: calls.Call, timeout: float | None) -> None:
        self._job, self._channel, self._call = job, channel, call
        self._timeout = timeout or settings.timeout
        self._start = time.monotonic()
        self._next_notice = settings.notice
        self._failed_at = 0.0
        self._published: dict[str, Any] | None = None
        self._circle: tuple[Any, float] = (None, 0.0)

    def __enter__(self) -> "Wait":
        return self

    def __exit__(self, *_: object) -> None:
        if self._published:
            self._job.wire.announce("waiting", None)

    def until(self, attempt: Callable[[], _T | None], awaited: Sequence[int], any_one: bool = False) -> _T:
        """Call `attempt` whenever something arrives on the wire, until it gives a result."""
        changed = self._job.wire.changed
        while True:
            with changed:
                if (result := attempt()) is not None:
                    return result
                # A rank's last letter comes before the news of its end, so judge both under one lock.
                self._check_ends(awaited, any_one)
                woken = changed.wait(POLL)
            if not woken:
                # Only an awaited rank that is connected can be seen to end.
                for rank in awaited:
                    self._job.reach(rank)
            if not woken or time.monotonic() - self._start > _PUBLISH:
                self._check_time(awaited, any_one)

    def check(self, awaited: Sequence[int]) -> None:
        self._check_ends(awaited, False)
        self._check_time(awaited, False)

    def check_transfer(self, partners: Sequence[int], grace: float) -> None:
        """For a call that every member has entered: it is no deadlock, and may outlast a partner that did its part."""
        if any(map(self.failure, partners)):
            self._failed_at = self._failed_at or time.monotonic()
            if time.monotonic() > self._failed_at + grace:
                self._check_ends(partners, False)
        self._check_time(partners, None)

    def failure(self, rank: int) -> str | None:
        """Why `rank` will never finish this call."""
        if ending := self._job.ending(rank):
            return f"rank {rank} {ending}" + (" without making this call" if ending == EXITED else "")
        if reason := self._job.wire.peers[rank].facts.get(f"left {self._channel}"):
            return f"rank {rank} gave up: {reason}"
        return None

    def error(self, reason: str) -> CommError:
        return CommError(f"{reason}\nRank {self._job.rank} was waiting in {self._where()}.")

    def _where(self) -> str:
        return f"{calls.describe(self._call)} at {calls.site()}"

    def _check_ends(self, awaited: Sequence[int], any_one: bool) -> None:
        reasons = [reason for rank in awaited if (reason := self.failure(rank))]
        if any_one and len(reasons) < len(awaited):
            reasons = [self.failure(rank) or "" for rank in awaited if self._job.ending(rank) not in (None, EXITED)]
        if reasons:
            # The shortest is the cause: the others quote it.
            raise self.error(min(reasons, key=len))

    def _check_time(self, awaited: Sequence[int], any_one: bool | None) -> None:
        waited = time.monotonic() - self._start
        if not awaited:
            return
        if waited > self._timeout:
            raise self.error(
                f"timed out after {self._timeout:g} s waiting for {self._whom(awaited)}. A rank may be stuck, or cut"
                " off from the network. If it is only slow, allow more with ol.init(timeout=seconds)."
            )
        if waited > self._next_notice:
            self._next_notice *= 4
            notice = f"rank {self._job.rank} has waited {waited:.0f} s in {self._where()} for {self._whom(awaited)}"
            settings.say(notice)
        if any_one is not None and waited > _PUBLISH and threading.current_thread() is threading.main_thread():
            self._publish(awaited, any_one)
            self._check_circle()

    def _whom(self, awaited: Sequence[int]) -> str:
        states = [(rank, self._job.wire.peers[rank].facts.get("waiting")) for rank in awaited]
        busy = [f"rank {rank} waits in {state['where']}" for rank, state in states if state]
        return calls.name_ranks(awaited) + (f" ({'; '.join(busy)})" if busy else "")

    def _publish(self, awaited: Sequence[int], any_one: bool) -> None:
        # Another thread of this rank may yet make the call that the others wait for.
        alone = not self._job.unfinished and all(
            thread is threading.main_thread() or thread.name.startswith("oarlock") or _is_idle_kind(thread)
            for thread in threading.enumerate()
        )
        blockers = list(awaited) if alone and not (any_one and len(awaited) > 1) else []
        if self._published is None or self._published["blockers"] != blockers:
            self._published = {"number": next(_numbers), "where": self._where(), "blockers": blockers}
            self._job.wire.announce("waiting", self._published)

    def _check_circle(self) -> None:
        """Ranks in different groups, or in a collective and a `recv`, never see each other's headers."""
        me = self._job.rank
        states = {rank: peer.facts.get("waiting") for rank, peer in enumerate(self._job.wire.peers)}
        states[me] = self._published
        paths, seen, circle = [[me]], {me}, []
        for path in paths:
            blockers = (states[path[-1]] or {}).get("blockers", [])
            if me in blockers:
                circle = [(rank, states[rank]) for rank in path]
                break
            paths += [[*path, rank] for rank in blockers if rank not in seen]
            seen.update(blockers)
        # A rank publishes only to those connected to it, and may have moved on since.
        if circle != self._circle[0]:
            self._circle = (circle, time.monotonic())
        elif circle and time.monotonic() - self._circle[1] > _DEADLOCK:
            lines = [
                f"{calls.name_ranks(rank for rank, _ in circle)} wait for each other in different calls:",
                *(f"  rank {rank}: {state['where']}" for rank, state in sorted(circle) if state),
                "Ranks must make the calls that they share in the same order, and on the same group.",
            ]
            raise CommError("\n".join(lines))


def _is_idle_kind(thread: threading.Thread) -> bool:
    """Helpers of progress bars and data loaders, which call no collective."""
    return type(thread).__module__.startswith("tqdm") or thread.name == "QueueFeederThread"
