"""A `torch.futures.Future` that keeps the type of its error and never stalls the pool."""

import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from oarlock.rpc import state
from oarlock.rpc.errors import fresh


class Future(torch.futures.Future):
    """The result of a call. Its callbacks run in the autograd context in which they were added."""

    def __init__(self) -> None:
        torch.Future.__init__(self, [])  # no devices
        self._unset = threading.Lock()
        self._unset.acquire()

    def set_result(self, result: Any) -> None:
        self._unset.release()
        torch.Future.set_result(self, result)

    def wait(self) -> Any:
        if not self.done():
            state.about_to_block()
            with self._unset:  # Ctrl-C can end this wait, and cannot end PyTorch's
                pass
        return super().wait()

    def set_exception(self, result: Any) -> None:
        # As PyTorch's, which raises the stored error itself, in a cycle with its frames that the collector cannot see.
        self._set_unwrap_func(_raise_a_copy)
        self.set_result(result)

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        context = state.thread.context

        def run(done: Any) -> None:
            outer, state.thread.context = state.thread.context, context
            try:
                callback(done)
            finally:
                state.thread.context = outer

        super().add_done_callback(run)

    def then(self, callback: Callable[[Any], Any]) -> "Future":
        # PyTorch's own turns whatever the callback raises into a RuntimeError.
        chained = Future()

        def run(done: Any) -> None:
            try:
                result = callback(done)
            except Exception as error:
                chained.set_exception(with_traceback_note(error, "in a callback"))
            else:
                chained.set_result(result)

        self.add_done_callback(run)
        return chained


def _raise_a_copy(error: BaseException) -> None:
    raise fresh(error)


class Later:
    """What a served function returns to say that its answer is the value of `future`."""

    def __init__(self, future: torch.Future) -> None:
        self.future = future


def with_traceback_note(error: BaseException, where: str) -> BaseException:
    """A copy of `error` that holds its traceback as text, and so holds no frames."""
    report = traceback.TracebackException.from_exception(error)
    report.__notes__ = None  # the copy has them already
    while len(report.stack) > 1 and os.path.dirname(report.stack[0].filename) == os.path.dirname(__file__):
        del report.stack[0]
    copy = fresh(error)
    copy.add_note(f"\nRaised {where}:\n{''.join(report.format()).rstrip()}")
    return copy
