"""Termination detection for `shutdown`, without a coordinator whose death would hang the other workers.

In each round a worker waits until it is idle, then tells every other whether it has sent or received a call since
its last report. A report travels behind the calls that its sender made, so none of those can be missed. When nobody
has been active for a whole round, nobody ever will be. A worker that is gone counts as idle.

A server may wait here for days, so the wait has no limit of its own. A worker that stops answering pings is given up.
"""

import collections
import threading
import time
from collections.abc import Callable

from oarlock.comm.settings import settings
from oarlock.rpc.errors import RpcTimeoutError
from oarlock.rpc.transport.link import PING, REPORT, Link

_PING_INTERVAL = 0.25


class TerminationDetector:
    def __init__(self, links: list[Link], heartbeat_timeout: float) -> None:
        self.was_active = True  # set after each call has been listed or queued
        self.is_ending = False  # this worker has reported a quiet round, so others may have left in good order
        self._links, self._heartbeat_timeout = links, heartbeat_timeout
        self._reports: list[collections.deque[bool]] = [collections.deque() for _ in links]
        self._changed = threading.Condition()
        self._has_reported: set[int] = set()
        self._silence: dict[int, float] = {}  # by rank, how long its last ping has gone unanswered
        self._frozen: list[Link] = []
        self._next_ping = 0.0

    def on_report(self, rank: int, active: bool) -> None:
        with self._changed:
            self._has_reported.add(rank)
            self._reports[rank].append(active)
            self._changed.notify_all()

    def on_pong(self, rank: int) -> None:
        with self._changed:
            self._silence.pop(rank, None)

    def on_lost(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_until_all_idle(self, is_idle: Callable[[], bool], timeout: float) -> None:
        settings.load()
        living = [link for link in self._links if not link.lost]
        self._run_rounds(is_idle, timeout)
        if self._frozen:
            raise self._frozen[0].lost_error("shutdown ended without every worker")
        for link in living:
            if link.peer.rank not in self._has_reported and not link.on_loss:
                settings.say(str(link.lost_error("rpc.shutdown stopped waiting")))

    def _run_rounds(self, is_idle: Callable[[], bool], timeout: float) -> None:
        deadline, notice_at = time.monotonic() + timeout, time.monotonic() + settings.notice
        while True:
            active = False
            while True:
                if self.was_active:
                    self.was_active, active = False, True
                if is_idle() and not self.was_active:
                    break
                if time.monotonic() > deadline:
                    raise RpcTimeoutError(f"shutdown: this worker's calls had not ended after {timeout:g} s.")
                self._ping()
                time.sleep(0.005)
            self.is_ending = not active
            for link in self._links:
                link.send(REPORT, active)
            while late := self._late():
                if (now := time.monotonic()) >= deadline:
                    raise RpcTimeoutError(f"shutdown: workers {late} had not finished after {timeout:g} s.")
                if now >= notice_at:
                    notice_at = float("inf")
                    settings.say(f"rpc.shutdown is serving calls, and waits for workers {late} to finish.")
                self._ping()
                with self._changed:
                    self._changed.wait_for(lambda: not self._late(), min(deadline - now, _PING_INTERVAL))
            with self._changed:
                heard = [reports.popleft() for reports in self._reports if reports]
            if not any(heard):
                return

    def _ping(self) -> None:
        """Silence is counted in ticks, so that the time for which this process was itself stopped does not count."""
        if (now := time.monotonic()) < self._next_ping:
            return
        self._next_ping = now + _PING_INTERVAL
        for link in (link for link in self._links if not link.lost):
            with self._changed:
                silence = self._silence.get(link.peer.rank, -_PING_INTERVAL) + _PING_INTERVAL
                self._silence[link.peer.rank] = silence
            if not silence:
                link.send(PING)
            # A running process may only be holding Python's lock, in a long call.
            elif silence >= settings.timeout or (silence >= self._heartbeat_timeout and link.is_stopped()):
                if not link.on_loss:
                    self._frozen.append(link)
                link.lose(f"it is frozen, and has not answered for {silence:g} s")

    def _late(self) -> list[str]:
        return [link.peer.name for link in self._links if not self._reports[link.peer.rank] and not link.lost]
