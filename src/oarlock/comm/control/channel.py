"""A group's private line over the wire, on which its members agree about things."""

from typing import Any

from oarlock.comm.control.job import Job
from oarlock.comm.control.watchdog import Wait
from oarlock.comm.signature import Call


class Channel:
    def __init__(self, job: Job, ranks: tuple[int, ...], name: str, timeout: float | None) -> None:
        self.job, self.ranks, self.name, self.timeout = job, ranks, name, timeout
        self.index = ranks.index(job.rank)
        self.others = [rank for rank in ranks if rank != job.rank]
        self._met = False

    def wait(self, call: Call, collective: bool = True) -> Wait:
        return Wait(self.job, self.name, call, self.timeout, self.others if collective else ())

    def gather(self, value: Any, call: Call) -> list[Any]:
        """Every member's `value`, which is JSON."""
        wire, topic = self.job.wire, self.name
        values, missing = {self.job.rank: value}, list(self.others)

        def collect() -> bool | None:
            for rank in tuple(missing):
                if letter := wire.take(rank, topic):
                    values[rank] = letter[0]
                    missing.remove(rank)
            return None if missing else True

        with self.wait(call) as wait:
            if not self._met:
                self.job.meet(self.others, wait)
                self._met = True
            for rank in self.others:
                wire.post(rank, topic, value, b"", lambda: wait.check(missing))
            wait.until(collect, missing)
        return [values[rank] for rank in self.ranks]
