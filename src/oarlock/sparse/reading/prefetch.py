"""Pull a later batch's rows on another thread, and copy them to the device on another stream.

A lookup gives the same with a prefetch as without. A prefetch makes no row, since the lookup may never come, and the
rows that a step changes meanwhile are pulled again. Only the pushes of other asynchronous trainers go unseen.
"""

import collections
import functools
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.sparse.engine.batch import Keys
from oarlock.sparse.reading.fetched import Fetched, upload
from oarlock.sparse.storage.backend import Backend

_MOST_BATCHES = 8
# A batch that has outlived this many steps is taken to be abandoned, and no longer kept fresh.
_MOST_STEPS = 8

FirstValues = Callable[[np.ndarray], np.ndarray]


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def _pull(backend: Backend, ids: np.ndarray, create: bool) -> np.ndarray:
    return backend.pull(Keys.of(ids, None, backend.shards), create, False, True)


def _are_among(ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    keys = Keys.of(np.concatenate([ids, others]))
    is_other = np.zeros(len(keys.distinct), np.bool_)
    is_other[keys.inverse[len(ids) :]] = True
    return is_other[keys.inverse[: len(ids)]]


class _Batch:
    def __init__(
        self, backend: Backend, ids: Tensor, padding: int | None, device: torch.device, first: FirstValues | None
    ) -> None:
        self.backend, self._request, self._first = backend, (padding, device), first
        self._ids = torch.empty(ids.numel(), dtype=torch.int64, device="cpu", pin_memory=not ids.is_cpu)
        self._ids.copy_(ids.reshape(-1), non_blocking=True)
        self._ids_copied = None if ids.is_cpu else torch.accelerator.current_stream(ids.device).record_event()
        self._stream = None if device.type == "cpu" else _side_stream(device)
        self._fetched: Fetched | None = None
        self.maybe_missing = np.empty(0, np.int64)
        self.steps = 0
        self.work: futures.Future | None = None

    def _host_ids(self) -> Tensor:
        if self._ids_copied:
            self._ids_copied.synchronize()
        return self._ids

    def is_for(self, backend: Backend, ids: Tensor, padding: int | None, device: torch.device) -> bool:
        is_alike = backend is self.backend and self._request == (padding, device)
        return is_alike and torch.equal(self._host_ids(), ids.reshape(-1))

    def refresh(self, changed: np.ndarray | None) -> None:
        """Pull the rows of these ids, or all. After an error there are none, so the lookup meets it by itself."""
        fetched, self._fetched = self._fetched, None
        padding, device = self._request
        if self._stream:
            # For good: leaving a `with` would make a context on the first GPU, and threads cannot share one's state.
            torch.accelerator.set_stream(self._stream)
        if fetched is None or changed is None:
            keys = fetched.keys if fetched else Keys.of(self._host_ids(), padding, self.backend.shards)
            rows = self.backend.pull(keys, False, False, False)
            if self._first:
                self.maybe_missing = keys.distinct[rows[:, 0] == self._first(keys.distinct)[:, 0]]
            fetched = Fetched.of(keys, rows, device)
        elif len(stale := np.flatnonzero(_are_among(fetched.keys.distinct, changed))):
            rows = _pull(self.backend, fetched.keys.distinct[stale], create=False)
            fetched.rows.index_copy_(0, upload(stale, device), upload(rows, device))
        self._rows_copied = self._stream and self._stream.record_event()
        self._fetched = fetched

    def result(self) -> Fetched | None:
        if self.work:
            futures.wait([self.work])
        if self._fetched and self._rows_copied:
            stream = torch.accelerator.current_stream(self._fetched.rows.device)
            stream.wait_event(self._rows_copied)
            self._fetched.rows.record_stream(stream)
            self._fetched.places.record_stream(stream)
        return self._fetched


class Prefetcher:
    """One table's batches that wait for their lookups. Its one thread works in order, so a refresh follows its pull."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batches: collections.deque[_Batch] = collections.deque(maxlen=_MOST_BATCHES)
        self._thread: futures.ThreadPoolExecutor | None = None
        self._making: futures.Future | None = None
        self._is_step_due = False

    def _submit(self, function: Callable[..., Any], *args: Any) -> futures.Future:
        self._thread = self._thread or futures.ThreadPoolExecutor(1, "oarlock-prefetch")
        return self._thread.submit(function, *args)

    def start(
        self,
        backend: Backend,
        ids: Tensor,
        padding: int | None,
        device: torch.device,
        first: FirstValues | None,
        steps_change_all: bool,
    ) -> None:
        """`first` gives the values of missing rows, if a lookup may have to make them."""
        with torch.inference_mode(False):
            batch = _Batch(backend, ids, padding, device, first)
        with self._lock:
            # No lookup will take those of a served table's older files, which they would keep mapped.
            for old in [old for old in self._batches if old.backend is not backend]:
                self._batches.remove(old)
            self._batches.append(batch)
            # All that was pulled before such a step would be pulled again after it.
            if not (steps_change_all and self._is_step_due):
                batch.work = self._submit(batch.refresh, None)

    def note_change(self, ids: np.ndarray | None) -> None:
        """Call this after a step that has changed the rows of these ids, or of any."""
        with self._lock:
            self._is_step_due = False
            for batch in list(self._batches):
                batch.steps += 1
                if batch.steps > _MOST_STEPS:
                    self._batches.remove(batch)
                else:
                    batch.work = self._submit(batch.refresh, ids)

    def take(self, backend: Backend, ids: Tensor, padding: int | None, create: bool, device: Any) -> Fetched | None:
        """The rows of these ids, which are on the host, if they were prefetched."""
        with self._lock:
            self._is_step_due |= create
            if (batch := next((b for b in self._batches if b.is_for(backend, ids, padding, device)), None)) is None:
                return None
            self._batches.remove(batch)
        if (fetched := batch.result()) and create and len(batch.maybe_missing):
            # Their values are known, so only the table's next use need wait.
            with self._lock:
                self._making = self._submit(_pull, backend, batch.maybe_missing, True)
        return fetched

    def settle(self) -> None:
        """Wait for the rows that a lookup has left to be made."""
        if making := self._making:
            try:
                making.result()
            finally:
                with self._lock:
                    self._making = None if self._making is making else self._making

    def wait(self) -> None:
        """Until the thread has nothing left to do."""
        if self._thread:
            self._thread.submit(lambda: None).result()

    def forget(self) -> None:
        with self._lock:
            self._batches.clear()

    def close(self) -> None:
        self.forget()
        if self._thread:
            self._thread.shutdown()
        self._thread = self._making = None
