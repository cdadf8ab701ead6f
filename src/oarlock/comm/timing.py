"""Time one call for `ol.record`, and show it in torch's profiler.

A rank only notes what it sees anyway: when it was blocked, and which member it saw arrive last. Nothing more is sent.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

import torch

from oarlock._torch.distributed import is_profiling


class Timing:
    def __init__(self, label: str = "") -> None:
        """With no `label` the profiler is not told."""
        self.label = label
        self.spans: list[tuple[float, float]] = []
        self.late_rank: int | None = None
        self.arrival: float | None = None

    @property
    def seconds(self) -> float:
        return sum((end - start for start, end in self.spans), 0.0)

    @property
    def waited(self) -> float:
        """The part of `seconds` before the late rank arrived."""
        arrival = self.arrival
        if arrival is None or self.late_rank is None:
            return 0.0
        return sum((min(end, arrival) - start for start, end in self.spans if start < arrival), 0.0)

    @contextlib.contextmanager
    def blocking(self, verb: str = "") -> Iterator[None]:
        """The call holds this thread up. One that first waits for an earlier call is not charged for that."""
        shown = self.label and is_profiling()
        with torch.profiler.record_function(f"oarlock::{verb}{self.label}") if shown else contextlib.nullcontext():
            outer = _charge(self)
            try:
                yield
            finally:
                _charge(outer)


class _Current(threading.local):
    timing: Timing | None = None
    """Of the call that this thread is in. A work queue's thread is given it, and is never charged."""
    since: float | None = None


current = _Current()


def _charge(timing: Timing | None) -> Timing | None:
    """Charge this thread's time to `timing` from now on, and return the one that it went to."""
    before, now = current.timing, time.monotonic()
    if before is not None and current.since is not None:
        before.spans.append((current.since, now))
    current.timing, current.since = timing, now if timing else None
    return before


def note_arrival(late_rank: int | None, when: float | None = None) -> None:
    """All members have reached the current call. `late_rank` came last; None stands for this rank."""
    # A call may meet the others again, but then it waits for their work and not for them.
    if (timing := current.timing) is not None and timing.arrival is None:
        timing.late_rank, timing.arrival = late_rank, when or time.monotonic()
