"""The watchdog: report a long wait for other ranks, and end it on a failure, a deadlock or the timeout."""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from oarlock._util.waits import IN_TURN
from oarlock.comm.control.job import EXITED, Job
from oarlock.comm.control.sockets import READER
from oarlock.comm.pairing import signature
from oarlock.comm.settings import settings
from oarlock.comm.timing import note_arrival
from oarlock.comm.work import WORKER
from oarlock.errors import CommError

_T = TypeVar("_T")
POLL = 0.05
GRACE = 1.0  # seconds for data that a rank sent before it ended to arrive
_HEARTBEAT = 0.5  # seconds between the reports that a waiting rank makes to the others
_DEADLOCK = 4  # reports that every rank in a cycle of waits must make from the same wait
NCCL_WATCHER = "oarlock-nccl"
_HARMLESS_THREADS = (READER, WORKER, NCCL_WATCHER, IN_TURN, "QueueFeederThread")  # and tqdm's TMonitor
_IDLE, _IDLE_WORK = 10.0, 1.0  # threads are idle once so many seconds have cost them less than so much processor time
_callers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()  # the threads that have waited for another rank
_numbers = itertools.count()


class Wait:
    """One call's time spent waiting in the group named `channel`. Use it as a context manager.

    `partners` are the ranks without which the call fails, whether or not they are the ones being waited for.
    """

    def __init__(
        self, job: Job, channel: str, call: signature.Call, timeout: float | None, partners: Sequence[int]
    ) -> None:
        self._job, self._channel, self._call, self._partners = job, channel, call, partners
        self._timeout = timeout or settings.timeout
        self._start = time.monotonic()
        self._next_notice, self._next_heartbeat = settings.notice, _HEARTBEAT
        self._failed_at = 0.0
        self._quiet_since = 0.0, -math.inf  # the time, and the other threads' processor time by then
        _callers.add(threading.current_thread())
        self._report: dict[str, Any] | None = None
        self._cycle: dict[tuple[int, int], int] = {}  # (rank, number of its wait): its beat when the cycle closed

    def __enter__(self) -> "Wait":
        return self

    def __exit__(self, *_: object) -> None:
        if self._report:
            self._job.endpoint.broadcast_status("waiting", None)

    def until(self, attempt: Callable[[], _T | None], awaited: Sequence[int], any_one: bool = False) -> _T:
        """Call `attempt` whenever something arrives from another rank, until it gives a result.

        With `any_one`, one of `awaited` is enough, and the result starts with that rank.
        """
        changed, checked, is_late = self._job.endpoint.changed, self._start, False
        while True:
            with changed:
                if (result := attempt()) is not None:
                    if is_late and not self._partners:  # a collective's channel knows better who was late
                        note_arrival(cast(Any, result)[0] if any_one else awaited[0])
                    return result
                is_late = True
                # A rank's last message comes before the status that says it ended, so judge both under one lock.
                failed = self.failed(awaited)
                if any_one and len(failed) < len(awaited):
                    failed = [rank for rank in failed if self._job.exit_reason(rank) != EXITED]
                self.raise_for(failed)
                if time.monotonic() < checked + POLL:
                    changed.wait(POLL)
                    continue
            # Only a rank that is connected can be seen to end.
            for rank in awaited:
                self._job.try_connect(rank)
            self.check_time(awaited, blocked=not any_one or len(awaited) == 1)
            checked = time.monotonic()

    def check(self, awaited: Sequence[int]) -> None:
        self.raise_for(self.failed(awaited))
        self.check_time(awaited, blocked=True)

    def failed(self, ranks: Sequence[int]) -> list[int]:
        """Those of `ranks` that will do no more in this group."""
        return [rank for rank in ranks if self._failure(rank)]

    def raise_for(self, failed: Sequence[int]) -> None:
        # A rank that finds a cycle of waits tells the others in it, before it fails.
        for peer in self._job.endpoint.peers if self._report else ():
            number, verdict = peer.status.get("deadlock", (None, ""))
            if self._report and number == self._report["number"]:
                raise CommError(verdict)
        if failed:
            # A rank that gave up or raised because of another quotes its reason, so prefer the others.
            reasons = [self._failure(rank) for rank in failed]
            raise self.error(min(reasons, key=lambda reason: (reason.count(" was waiting in "), "exited" in reason)))

    def error(self, reason: str) -> CommError:
        return CommError(f"{reason}\nRank {self._job.rank} was waiting in {self._where()}.")

    def check_time(self, awaited: Sequence[int], blocked: bool) -> None:
        """`blocked` says that this rank cannot go on until each of `awaited` makes the call."""
        now = time.monotonic()
        waited = now - self._start
        # A partner that exited has done its part, or it would be among the awaited.
        if failed := [rank for rank in self.failed(self._partners) if self._job.exit_reason(rank) != EXITED]:
            self._failed_at = self._failed_at or now
        self.raise_for(failed if now > self._failed_at + GRACE else ())
        if not awaited:
            return
        if waited > self._timeout:
            raise self.error(
                f"timed out after {self._timeout:g} s waiting for {self._whom(awaited)}. A rank may be stuck, or cut"
                " off from the network. If it is only slow, allow more with ol.init(timeout=seconds)."
            )
        if waited > self._next_notice:
            self._next_notice *= 4
            settings.say(
                f"rank {self._job.rank} has waited {waited:.0f} s in {self._where()} for {self._whom(awaited)}"
            )
        thread = threading.current_thread()
        if waited > self._next_heartbeat and (thread is threading.main_thread() or thread.name == IN_TURN):
            self._next_heartbeat = waited + _HEARTBEAT
            self._check_cycle(self._publish(list(awaited) if blocked and self._no_thread_can_help() else []))

    def _failure(self, rank: int) -> str:
        ended = self._job.exit_reason(rank)
        if ended and ended != EXITED:
            return f"rank {rank} {ended}"
        if reason := self._job.endpoint.peers[rank].status.get(f"left {self._channel}"):
            return f"rank {rank} gave up: {reason}"
        return f"rank {rank} exited without making this call" if ended else ""

    def _where(self) -> str:
        return f"{signature.describe(self._call)} at {signature.site()}"

    def _whom(self, awaited: Sequence[int]) -> str:
        reports = [(rank, self._job.endpoint.peers[rank].status.get("waiting")) for rank in awaited]
        busy = [f"rank {rank} waits in {report['where']}" for rank, report in reports if report]
        return signature.name_ranks(awaited) + (f" ({'; '.join(busy)})" if busy else "")

    def _no_thread_can_help(self) -> bool:
        """Another thread of this rank may yet make the call that the others wait for, if it is busy or has made one."""
        others = [
            thread
            for thread in threading.enumerate()
            if thread is not threading.main_thread()
            and thread.name not in _HARMLESS_THREADS
            and type(thread).__name__ != "TMonitor"
        ]
        now, work = time.monotonic(), time.process_time() - time.thread_time()
        if work >= self._quiet_since[1] + _IDLE_WORK:
            self._quiet_since = now, work
        idle = now > self._quiet_since[0] + _IDLE
        return not self._job.unfinished and all(idle and thread not in _callers for thread in others)

    def _publish(self, blockers: list[int]) -> dict[str, Any]:
        if self._report is None or self._report["blockers"] != blockers:
            self._report = {"number": next(_numbers), "where": self._where(), "blockers": blockers, "beat": 0}
        self._report["beat"] += 1
        self._job.endpoint.broadcast_status("waiting", self._report)
        return self._report

    def _check_cycle(self, own: dict[str, Any]) -> None:
        """Ranks in different groups, or in a collective and a `recv`, never see each other's calls."""
        me, endpoint = self._job.rank, self._job.endpoint
        reports: dict[int, Any] = {rank: peer.status.get("waiting") for rank, peer in enumerate(endpoint.peers)}
        reports[me] = own
        paths, seen, cycle = [[me]], {me}, []
        for path in paths:
            blockers = (reports[path[-1]] or {}).get("blockers", [])
            if me in blockers:
                cycle = sorted(path)
                break
            if path != [me] and not reports[path[-1]]:
                self._job.try_connect(path[-1])  # it reports only to those connected to it
            paths += [[*path, rank] for rank in blockers if rank not in seen]
            seen.update(blockers)
        # Counting beats, and not seconds, keeps a rank that is merely paused from looking stuck.
        beats = {(rank, reports[rank]["number"]): reports[rank]["beat"] for rank in cycle}
        if beats.keys() != self._cycle.keys():
            self._cycle = beats
        elif beats and all(beat >= self._cycle[key] + _DEADLOCK for key, beat in beats.items()):
            lines = [
                f"{signature.name_ranks(cycle)} wait for each other in different calls:",
                *(f"  rank {rank}: {reports[rank]['where']}" for rank in cycle),
                "Ranks must make the calls that they share in the same order, and on the same group.",
            ]
            for rank, number in beats:
                if rank != me:
                    endpoint.send_status(rank, "deadlock", [number, "\n".join(lines)])
            raise CommError("\n".join(lines))
