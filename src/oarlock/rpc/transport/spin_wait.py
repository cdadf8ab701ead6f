"""Adaptive spin-wait on a socket, with exponential backoff.

A core that has slept comes back with cold caches, which doubles the time of a small call. But where processes
outnumber cores, spinning only delays the one that is awaited, so each spin in vain doubles the waits that skip it.
"""

import time
from collections.abc import Callable

_SPIN = 400e-6
_MAX_SKIPS = 256


class Spinner:
    def __init__(self) -> None:
        self._skips = 0
        self._backoff = 0

    def spin(self, poll: Callable[[int], list]) -> list:
        """What `poll(0)` first finds, or nothing if the caller should go on to sleep."""
        if self._skips:
            self._skips -= 1
            return []
        end = time.perf_counter() + _SPIN
        while not (ready := poll(0)):
            if time.perf_counter() > end:
                self._skips = self._backoff = min(2 * self._backoff + 1, _MAX_SKIPS)
                return ready
        self._backoff //= 2
        return ready
