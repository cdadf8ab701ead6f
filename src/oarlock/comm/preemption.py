"""`stop_requested`: turn a signal to any rank into a decision that all ranks take between the same two steps."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

from oarlock.comm.intercept import active_interceptor
from oarlock.comm.world import current
from oarlock.errors import UnsupportedError

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_ECHO = 1.0  # seconds within which a second SIGINT is the launcher's copy of the first
_arrivals: dict[int, float] = {}  # when each signal first came


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        first = _arrivals.setdefault(number, time.monotonic())
        if callable(self.previous) and self.previous is not signal.default_int_handler:
            self.previous(number, frame)
        elif number == signal.SIGINT and time.monotonic() > first + _ECHO:
            raise KeyboardInterrupt


def stop_requested() -> bool:
    """Whether any rank has had SIGTERM or SIGINT (Ctrl-C). All ranks get True at the same call, and from then on.

    Every rank must call it, on the main thread, where it could save: after each step, as a rule. From the first call
    these signals no longer end the process, though a second Ctrl-C raises KeyboardInterrupt. A handler of the
    program's own still runs.

    Raises:
        UnsupportedError: It is first called on another thread, or is called under `to_static`.

    Example:
        >>> for step in range(3):
        ...     if ol.stop_requested():
        ...         ol.save_state_dict({"step": step}, "run")
        ...         break
    """
    if (interceptor := active_interceptor()) and not interceptor.offline:
        raise UnsupportedError("stop_requested: a traced program would keep the first answer. Call it between steps.")
    for number in _SIGNALS:
        if not isinstance(previous := signal.getsignal(number), _Handler):
            _catch(number, previous)
    return any(current().everyone.gather_json(bool(_arrivals), "stop_requested"))


def _catch(number: int, previous: Any) -> None:
    if threading.current_thread() is not threading.main_thread():
        raise UnsupportedError("stop_requested: Python gives signals to the main thread alone. Call it there.")
    signal.signal(number, _Handler(previous))
    # `oarlock run` then spares this rank's children: a data loader fails when a signal ends one of its workers.
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ["OARLOCK_RUN_FOLDER"], f"stops-itself-{os.getpid()}").touch()


def _restore_in_child() -> None:
    """A parent ends its workers with SIGTERM. Ctrl-C reaches them from the terminal, and must leave them working."""
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler):
        signal.signal(signal.SIGTERM, signal.SIG_DFL if handler.previous is None else handler.previous)


os.register_at_fork(after_in_child=_restore_in_child)
