"""Keep together, in a program, the pushes that eager code would apply to a sparse table as one update."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any


class _Open(threading.local):
    batch: Any = None


_open = _Open()


def hold_pushes() -> None:
    from oarlock.sparse.pending import accumulate

    _open.batch = accumulate()
    _open.batch.__enter__()


def apply_pushes() -> None:
    batch, _open.batch = _open.batch, None
    if batch is not None:
        batch.__exit__(None, None, None)


@contextlib.contextmanager
def dropping_unapplied() -> Iterator[None]:
    """A program that fails between the two applies none of its pushes, as a backward pass that fails."""
    try:
        yield
    finally:
        batch, _open.batch = _open.batch, None
        if batch is not None:
            batch.__exit__(GeneratorExit, GeneratorExit(), None)


def accumulating() -> object | None:
    """What gathers this thread's pushes, inside `sparse.accumulate`."""
    pending = sys.modules.get("oarlock.sparse.pending")
    return pending and pending._thread.held
