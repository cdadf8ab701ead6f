"""Put off the handlers of Ctrl-C and SIGTERM while a shard changes.

Python runs a handler between any two lines. One that raised there, or saved the table, would meet an id whose row has
yet to be filled.
"""

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from oarlock._util.signals import _get, _set  # the handlers as they are installed, with what watches them

Result = TypeVar("Result")


def uninterrupted(call: Callable[[], Result]) -> Result:
    if threading.current_thread() is not threading.main_thread():
        return call()
    return _before_handler(signal.SIGINT, lambda: _before_handler(signal.SIGTERM, call))


def _before_handler(number: int, call: Callable[[], Result]) -> Result:
    if not callable(handler := _get(number)):
        return call()
    arrivals: list[Any] = []
    try:
        _set(number, lambda *arrival: arrivals.append(arrival))
        return call()
    finally:
        _set(number, handler)
        if arrivals:
            handler(*arrivals.pop())  # raised again, the signal would reach an event loop twice
