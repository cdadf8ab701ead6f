"""Log the traffic and the fallbacks of a stretch of code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Collective:
    """One call: `nbytes` is the size of what this rank passed in, or of what it received if it passed nothing."""

    op: str
    nbytes: int
    ranks: tuple[int, ...]


@dataclass(eq=False)
class Log:
    collectives: list[Collective] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)


class _Hidden(threading.local):
    depth = 0


# Logs are shared by all threads, since autograd runs an accelerator's backward on a thread of its own.
active: list[Log] = []
_hidden = _Hidden()


@contextmanager
def record() -> Iterator[Log]:
    """Log the collectives that this rank calls, and the operations that take the fallback.

    Any rank may use it alone, and logs may be nested. Yields a log with the lists `collectives` and `fallbacks`.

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


def note_collective(op: str, nbytes: int, ranks: tuple[int, ...]) -> None:
    if not _hidden.depth:
        for log in active:
            log.collectives.append(Collective(op, nbytes, ranks))


def note_fallback(name: str) -> None:
    for log in active:
        log.fallbacks.append(name)
