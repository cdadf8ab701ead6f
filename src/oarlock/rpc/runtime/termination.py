"""Termination detection for `shutdown`, without a coordinator whose death would hang the other workers.

In each round a worker waits until it is idle, then tells every other whether it has sent or received a call since
its last report. A report travels behind the calls that its sender made, so none of those can be missed. When nobody
has been active for a whole round, nobody ever will be. A worker that is gone counts as idle.
"""

import collections
import threading
import time
from collections.abc import Callable

from oarlock.rpc.errors import RpcTimeoutError
from oarlock.rpc.transport.link import REPORT, Link


class TerminationDetector:
    def __init__(self, links: list[Link]) -> None:
        self.was_active = True  # set after each call has been listed or queued
        self._links = links
        self._reports: list[collections.deque[bool]] = [collections.deque() for _ in links]
        self._changed = threading.Condition()

    def on_report(self, rank: int, active: bool) -> None:
        with self._changed:
            self._reports[rank].append(active)
            self._changed.notify_all()

    def on_lost(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_until_all_idle(self, is_idle: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            active = False
            while True:
                if self.was_active:
                    self.was_active, active = False, True
                if is_idle() and not self.was_active:
                    break
                if time.monotonic() > deadline:
                    raise RpcTimeoutError(f"shutdown: this worker's calls had not ended after {timeout:g} s.")
                time.sleep(0.005)
            for link in self._links:
                link.send(REPORT, active)
            with self._changed:
                while late := self._late():
                    if (left := deadline - time.monotonic()) <= 0:
                        raise RpcTimeoutError(f"shutdown: workers {late} had not finished after {timeout:g} s.")
                    self._changed.wait(min(left, 3600))
                heard = [reports.popleft() for reports in self._reports if reports]
            if not any(heard):
                return

    def _late(self) -> list[str]:
        return [link.peer.name for link in self._links if not self._reports[link.peer.rank] and not link.lost]
