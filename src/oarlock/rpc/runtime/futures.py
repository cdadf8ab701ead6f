"""A `torch.futures.Future` that keeps the type of its error and never stalls the pool."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from oarlock import _torch
from oarlock.rpc import state
from oarlock.rpc.tracebacks import fresh, with_traceback_text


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
        _torch.distributed.on_unwrap(self, _raise_a_copy)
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
            except BaseException as error:
                chained.set_exception(with_traceback_text(error, "in a callback"))
            else:
                chained.set_result(result)

        self.add_done_callback(run)
        return chained


def _raise_a_copy(error: BaseException) -> None:
    raise fresh(error)
