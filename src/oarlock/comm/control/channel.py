"""A group's control channel: an all-gather of small JSON values over the job's sockets."""

from typing import Any

from oarlock.comm.control.job import Job
from oarlock.comm.control.watchdog import Wait
from oarlock.comm.pairing.signature import Call


class Channel:
    def __init__(self, job: Job, ranks: tuple[int, ...], name: str, timeout: float | None) -> None:
        self.job, self.ranks, self.name, self.timeout = job, ranks, name, timeout
        self.index = ranks.index(job.rank)
        self.others = [rank for rank in ranks if rank != job.rank]
        self._connected = False

    def wait(self, call: Call, collective: bool = True) -> Wait:
        return Wait(self.job, self.name, call, self.timeout, self.others if collective else ())

    def gather(self, value: Any, call: Call) -> list[Any]:
        """Every member's `value`, which is JSON."""
        endpoint, topic = self.job.endpoint, self.name
        values, missing = {self.job.rank: value}, list(self.others)

        def collect() -> bool | None:
            for rank in tuple(missing):
                if message := endpoint.take(rank, topic):
                    values[rank] = message[0]
                    missing.remove(rank)
            return None if missing else True

        with self.wait(call) as wait:
            if not self._connected:
                self.job.connect_all(self.others, wait)
                self._connected = True
            for rank in self.others:
                endpoint.post(rank, topic, value, b"", lambda: wait.check(missing))
            wait.until(collect, missing)
        return [values[rank] for rank in self.ranks]
