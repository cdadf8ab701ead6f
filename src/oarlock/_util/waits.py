"""How long this process waits for others, and a polling loop that keeps to it."""

import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from oarlock.errors import CommError

IN_TURN = "oarlock-microbatch"
"""The name of a thread that runs in the main one's stead, while that and all others of this name wait."""
_LONGEST = 10 * 365 * 86400.0  # stands for "no limit", and still fits torch's clocks


def to_seconds(value: object, name: str) -> float:
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds > 0:
        raise CommError(f"{name} is {value!r}. Give a positive number of seconds.")
    return min(seconds, _LONGEST)


class Limits:
    """Seconds, read from the environment on first use unless they were assigned before."""

    @functools.cached_property
    def timeout(self) -> float:
        return to_seconds(os.environ.get("OARLOCK_TIMEOUT") or 1800, "OARLOCK_TIMEOUT")

    @functools.cached_property
    def notice(self) -> float:
        return to_seconds(os.environ.get("OARLOCK_NOTICE") or 30, "OARLOCK_NOTICE")


limits = Limits()


def say(notice: str) -> None:
    # One write, so that the lines of different ranks do not mix.
    sys.stderr.write(f"oarlock: {notice}\n")
    sys.stderr.flush()


def attempts(waiter: str, awaited: Callable[[], str], timeout: float) -> Iterator[float]:
    """Yield the seconds waited so far, with pauses, until `timeout`. A long wait says what is `awaited`."""
    start, notice, pause = time.monotonic(), limits.notice, 0.001
    while True:
        yield time.monotonic() - start
        if (waited := time.monotonic() - start) > timeout:
            return
        if waited > notice:
            notice *= 4
            say(f"{waiter} has waited {waited:.0f} s for {awaited()}")
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
