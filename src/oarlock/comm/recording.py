"""Log the traffic, the waits and the fallbacks of a stretch of code."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from oarlock._torch.distributed import is_profiling
from oarlock.comm.pairing import signature
from oarlock.comm.timing import Timing
from oarlock.comm.work import Work


@dataclass(frozen=True)
class Collective:
    """One call: `nbytes` is the size of what this rank passed in, or of what it received if it passed nothing."""

    op: str
    nbytes: int
    ranks: tuple[int, ...]

    @functools.cached_property
    def _timing(self) -> Timing:
        return Timing()

    @property
    def seconds(self) -> float:
        """For how long it held this rank up: in the call, and in its handle's `wait`."""
        return self._timing.seconds

    @property
    def waited(self) -> float:
        """The part of `seconds` for which another rank had yet to make the call."""
        return self._timing.waited

    @property
    def waited_for(self) -> int | None:
        """The rank that made the call last, or None if this one did not wait."""
        return self._timing.late_rank if self.waited else None


@dataclass(eq=False)
class Log:
    collectives: list[Collective] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    _timings: list[Timing] = field(default_factory=list, init=False, repr=False)

    @property
    def waits(self) -> dict[int, float]:
        """By rank, the seconds spent waiting for it, longest first. Oarlock's own small exchanges count too."""
        totals: dict[int, float] = {}
        for timing in self._timings:
            if timing.late_rank is not None and timing.waited:
                totals[timing.late_rank] = totals.get(timing.late_rank, 0.0) + timing.waited
        return dict(sorted(totals.items(), key=lambda item: -item[1]))


class _Hidden(threading.local):
    depth = 0


# Logs are shared by all threads, since autograd runs an accelerator's backward on a thread of its own.
active: list[Log] = []
_hidden = _Hidden()


@contextmanager
def record() -> Iterator[Log]:
    """Log the collectives that this rank calls, the time that it waits, and the operations that take the fallback.

    Any rank may use it alone, and logs may be nested. Yields a log with the lists `collectives` and `fallbacks`, and
    `waits`, a dict from a rank to the seconds spent waiting for it. A collective has `op`, `nbytes`, `ranks`,
    `seconds`, `waited` and `waited_for`.

    >>> with ol.record() as log:
    ...     ol.all_reduce(torch.ones(3))  # on two ranks
    >>> log.collectives
    [Collective(op='all_reduce', nbytes=12, ranks=(0, 1))]
    """
    log = Log()
    active.append(log)
    try:
        yield log
    finally:
        active.remove(log)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Keep this thread's collectives out of the logs."""
    _hidden.depth += 1
    try:
        yield
    finally:
        _hidden.depth -= 1


def is_hidden() -> bool:
    return _hidden.depth > 0


def observed(op: str, nbytes: int | None, ranks: tuple[int, ...], start: Callable[..., Any], *args: Any) -> Any:
    """Make a call while a log is open or the profiler is on. An exchange with no `nbytes` is timed, but not listed."""
    collective = Collective(op, nbytes or 0, ranks)
    timing = collective._timing
    if is_profiling():
        # The profiler's table cuts long names short, so the file goes without its folder.
        timing.label = f"{op}{'' if nbytes is None else f' {nbytes:,} B'} at {os.path.basename(signature.site())}"
    for log in active:
        log._timings.append(timing)
        if nbytes is not None and not _hidden.depth:
            log.collectives.append(collective)
    with timing.blocking():
        result = start(*args)
    if isinstance(result, Work):
        result.timing = timing
    return result


def note_fallback(name: str) -> None:
    for log in active:
        log.fallbacks.append(name)
