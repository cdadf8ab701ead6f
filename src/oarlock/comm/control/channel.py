"""A group's control channel: an all-gather of small JSON values over the job's sockets."""

from collections.abc import Sequence
from typing import Any

from oarlock.comm.control.job import Job
from oarlock.comm.control.watchdog import Wait
from oarlock.comm.pairing.signature import Call
from oarlock.comm.timing import note_arrival

FAN = 8
"""A larger group exchanges along a tree with so many branches, or each call would cost a message for each pair."""


class Channel:
    def __init__(
        self, job: Job, ranks: tuple[int, ...], name: str, timeout: float | None, whole: "Channel | None" = None
    ) -> None:
        self.job, self.ranks, self.name, self.timeout, self._whole = job, ranks, name, timeout, whole
        self.is_part = whole is not None
        self.index = ranks.index(job.rank)
        self.others = [rank for rank in ranks if rank != job.rank]
        self._connected: set[int] = set()

    def part(self, ranks: tuple[int, ...]) -> "Channel":
        """For a step of this channel's calls that only `ranks` take. It still fails if any member does."""
        return Channel(self.job, ranks, f"{self.name}/part", self.timeout, self)

    def wait(self, call: Call, collective: bool = True) -> Wait:
        whole = self._whole or self
        return Wait(self.job, whole.name, call, self.timeout, whole.others if collective else ())

    def gather(self, value: Any, call: Call) -> list[Any]:
        """Every member's `value`, which is JSON."""
        with self.wait(call) as wait:
            values, last = (self._gather_directly if len(self.ranks) <= FAN else self._gather_along_tree)(value, wait)
        note_arrival(None if last == self.job.rank else last)
        return values

    def _gather_directly(self, value: Any, wait: Wait) -> tuple[list[Any], int]:
        """The values, and the rank that came last."""
        self._post(self.others, value, wait)
        values, last = self._take(self.others, wait)
        return [values.get(rank, value) for rank in self.ranks], last

    def _gather_along_tree(self, value: Any, wait: Wait) -> tuple[list[Any], int]:
        children = self.ranks[self.index * FAN + 1 :][:FAN]
        branches, last = self._take(children, wait)
        known = [[self.index, value], *(pair for pairs, _ in branches.values() for pair in pairs)]
        last = branches[last][1] if last in branches else last
        if self.index:
            self._post([parent := self.ranks[(self.index - 1) // FAN]], [known, last], wait)
            everyone, last = self._take([parent], wait)[0][parent]
        else:
            everyone = [theirs for _, theirs in sorted(known, key=lambda pair: pair[0])]
        self._post(children, [everyone, last], wait)
        return everyone, last

    def _post(self, ranks: Sequence[int], value: Any, wait: Wait) -> None:
        self._connect(ranks, wait)
        for rank in ranks:
            self.job.endpoint.post(rank, self.name, value, b"", lambda: wait.check(ranks))

    def _take(self, ranks: Sequence[int], wait: Wait) -> tuple[dict[int, Any], int]:
        """A value from each of `ranks`, and the rank that came last: this one, if all were there."""
        values, missing, last = {}, list(ranks), self.job.rank

        def collect() -> bool | None:
            nonlocal last
            for rank in tuple(missing):
                if message := self.job.endpoint.take(rank, self.name):
                    values[rank] = message[0]
                    missing.remove(rank)
            last = missing[0] if missing else last
            return None if missing else True

        self._connect(ranks, wait)
        wait.until(collect, missing)
        return values, last

    def _connect(self, ranks: Sequence[int], wait: Wait) -> None:
        if not self._connected.issuperset(ranks):
            self.job.connect_all(ranks, wait)
            self._connected.update(ranks)
