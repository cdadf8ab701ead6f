"""Asynchronous calls: their handle, as c10d's Work, and the thread that runs them in order."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from oarlock._util.waits import to_seconds
from oarlock.comm.pairing import signature
from oarlock.comm.timing import Timing, current
from oarlock.errors import CommError

WORKER = "oarlock-work-queue"
_IDLE = 5.0  # seconds for which a thread waits for more work


class Work:
    """The handle that `async_op=True` returns. Leave the call's tensors alone until `wait` returns."""

    is_owed = False
    """Whether the program was told that it is done, so that an exit must see it through."""
    timing: Timing | None = None
    """Set while a log is open or the profiler is on."""

    def __init__(self, value: Any = None, pending: bool = False) -> None:
        self.error: BaseException | None = None
        self.value = value
        self.outputs: list[torch.Tensor] | None = None
        """Set for converted programs. They are then its future's value, which DDP's communication hooks read."""
        self._done = threading.Event() if pending else None
        self._callbacks: list[Callable[[], None]] = []

    def is_completed(self) -> bool:
        return self._done is None or self._done.is_set()

    def wait(self, timeout: float | timedelta | None = None) -> bool:
        """Block until the call has finished, and raise its error if it failed."""
        seconds = to_seconds(timeout, "the timeout of wait") if timeout else None
        if not self.join(seconds):
            raise CommError(f"the call has not finished after {seconds:g} s. It goes on, and may be waited for again.")
        if self.error is not None:
            raise self.error
        return True

    def is_success(self) -> bool:
        return self.error is None

    def result(self) -> Any:
        return self.value if self.outputs is None else self.outputs

    def get_future(self) -> torch.futures.Future:
        future: torch.futures.Future = torch.futures.Future()
        self.then(lambda: future.set_exception(self.error) if self.error else future.set_result(self.result()))
        return future

    def then(self, callback: Callable[[], None]) -> None:
        with _finishing:
            if self._done is not None and not self._done.is_set():
                self._callbacks.append(callback)
                return
        callback()

    def join(self, timeout: float | None = None) -> bool:
        """Like `wait`, but raises neither the call's error nor a timeout. Returns whether the host's part is done."""
        if self._done is None or self._done.is_set():
            return True
        with self.timing.blocking("wait for ") if self.timing else contextlib.nullcontext():
            return self._done.wait(timeout)

    def finish(self) -> None:
        with _finishing:
            if self._done is not None:
                self._done.set()
        while self._callbacks:
            self._callbacks.pop(0)()


class StreamWork(Work):
    """A call that is queued on a device. As in torch, `wait` makes the current stream wait, and not the host."""

    def __init__(self, done: torch.Event, tensors: Sequence[torch.Tensor], after: Work | None = None) -> None:
        """`after` is the host's part, if another thread is to queue the call."""
        super().__init__(pending=after is not None)
        self._event, self._tensors, self._device = done, tensors, tensors[0].device
        if after is not None:
            after.then(lambda: self._take_over(after))

    def _take_over(self, host: Work) -> None:
        self.value, self.error = host.value, host.error
        self.finish()

    def is_completed(self) -> bool:
        return super().is_completed() and self._event.query()

    def holds_tensors(self) -> bool:
        """The allocator hands freed memory to the caller's stream at once, so it is held until that is safe."""
        return bool(self._tensors) and not self.is_completed()

    def wait(self, timeout: float | timedelta | None = None) -> bool:
        super().wait(timeout)
        torch.accelerator.current_stream(self._device).wait_event(self._event)
        self._tensors = ()
        return True

    def then(self, callback: Callable[[], None]) -> None:
        """Whoever waits for what the callback does, waits on the caller's stream."""
        stream = torch.accelerator.current_stream(self._device)
        super().then(lambda: stream.wait_event(self._event))
        super().then(callback)


_finishing = threading.Lock()


class WorkQueue:
    """A queue of calls, and a thread while there are any. `last` is the newest that has not finished."""

    def __init__(self, unfinished: set[Work]) -> None:
        self.last: Work | None = None
        self._unfinished = unfinished
        self._queue: queue.SimpleQueue[tuple[Work, str, int, Timing | None, Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def submit(self, function: Callable[[], Any]) -> Work:
        work = Work(pending=True)
        with self._lock:
            self.last = work
            self._unfinished.add(work)
            self._queue.put((work, signature.site(), signature.origin.state.fingerprint, current.timing, function))
            if not self._running:
                self._running = True
                threading.Thread(target=self._serve, name=WORKER, daemon=True).start()
        return work

    def _serve(self) -> None:
        while True:
            try:
                self._execute(*self._queue.get(timeout=_IDLE))
            except queue.Empty:
                with self._lock:
                    if self._queue.empty():
                        self._running = False
                        return

    def _execute(
        self, work: Work, site: str, fingerprint: int, timing: Timing | None, function: Callable[[], Any]
    ) -> None:
        signature.origin.site, signature.origin.state.fingerprint = site, fingerprint
        current.timing, current.since = timing, None
        try:
            work.value = function()
        except BaseException as error:
            work.error = error
        with self._lock:
            if self.last is work:
                self.last = None
        work.finish()
        self._unfinished.discard(work)
