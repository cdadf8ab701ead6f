"""Know when Python is inside a signal handler, where no call may involve other ranks, or put handlers off.

A handler runs between any two lines: in the middle of a step or of a collective, and at another line on each rank.
Searching the stack for one would cost more than a small collective does, so `watch` wraps the handlers instead.
"""

import _signal
import functools
import inspect
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from oarlock._util.callsite import frames
from oarlock.errors import CommError

Result = TypeVar("Result")

handlers: list[FrameType] = []
"""The frames of the handlers that may be running. A hot path pays only for seeing that this is empty."""
_set, _get = _signal.signal, _signal.getsignal


def refuse_in_handler(name: str) -> None:
    if not handlers:
        return
    if any(frame in handlers for frame in frames()):
        raise CommError(
            f"{name} was called in a signal handler, which may run in the middle of a step, and at another line on each"
            " rank. Remove the handler, and call ol.stop_requested() after each step: it returns True on all ranks at"
            " once, and they can then save and exit."
        )
    if threading.current_thread() is threading.main_thread():
        handlers.clear()  # those that `watch` found running have returned


class _Watched:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        depth = len(handlers)
        try:
            handlers.append(next(frames()))
            return self.handler(number, frame)
        finally:
            del handlers[depth:]


def _needs_watching(handler: Any) -> bool:
    return callable(handler) and handler is not _signal.default_int_handler


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Watched) else handler


def _set_watched(number: int, handler: Any) -> Any:
    return _unwrapped(_set(number, _Watched(handler) if _needs_watching(handler) else handler))


def _is_handlers(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupted, which is also its caller."""
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)


@functools.cache
def watch() -> None:
    """Wrap the handlers that are set, and those to come. `signal.getsignal` still returns what the program gave."""
    # `signal` looks these up at each call, so `from signal import signal` is covered too.
    _signal.signal, _signal.getsignal = _set_watched, lambda number: _unwrapped(_get(number))
    if threading.current_thread() is not threading.main_thread():
        return
    for number in _signal.valid_signals():
        if _needs_watching(handler := _get(number)):
            _set_watched(number, handler)
    # Oarlock loads on first use, which may itself be in a handler.
    handlers.extend(filter(_is_handlers, frames()))


def uninterrupted(call: Callable[[], Result]) -> Result:
    """Run the handlers of Ctrl-C and SIGTERM only after `call`, so that none meets its work half done."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    return _before_handler(_signal.SIGINT, lambda: _before_handler(_signal.SIGTERM, call))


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
