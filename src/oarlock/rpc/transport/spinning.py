"""Wait for a socket by spinning briefly, for as long as that pays.

A core that has slept comes back with cold caches, which doubles the time of a small call. But where processes
outnumber cores, spinning only delays the one that is awaited, so each spin in vain doubles the waits that skip it.
"""

import time
from collections.abc import Callable

_SPIN = 400e-6
_MOST_SKIPS = 256


class Spinner:
    def __init__(self) -> None:
        self._skips = 0
        self._penalty = 0

    def spin(self, poll: Callable[[int], list]) -> list:
        """What `poll(0)` first finds, or nothing if the caller should go on to sleep."""
        if self._skips:
            self._skips -= 1
            return []
        end = time.perf_counter() + _SPIN
        while not (ready := poll(0)):
            if time.perf_counter() > end:
                self._skips = self._penalty = min(2 * self._penalty + 1, _MOST_SKIPS)
                return ready
        self._penalty //= 2
        return ready
