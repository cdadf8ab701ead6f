"""Run one save at a time on a background thread, and make sure that its failure is reported."""

import atexit
import functools
import logging
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from oarlock import comm
from oarlock.comm.world import current
from oarlock.errors import CheckpointError


class _SaveFuture(Future):
    is_seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


_running: list[_SaveFuture] = []
os.register_at_fork(after_in_child=_running.clear)


def group_for(ranks: tuple[int, ...]) -> comm.Group:
    """A group of its own, since training goes on calling collectives in the others."""
    return _group(current().job, ranks)


@functools.cache
def _group(job: Any, ranks: tuple[int, ...]) -> comm.Group:
    return comm.Group(job, comm.rank(), ranks, "checkpoint")


def start(work: Callable[[], None]) -> "Future[None]":
    future = _SaveFuture()
    future.set_running_or_notify_cancel()  # one rank alone must not cancel it

    def run() -> None:
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    _watch_exit(os.getpid())
    threading.Thread(target=run, name="oarlock-save").start()
    _running.append(future)
    return future


def wait() -> None:
    """Let the running save end, and raise its error unless the caller has had it."""
    while _running:
        error = Future.exception(_running[-1])
        if not _running.pop().is_seen and error is not None:
            raise CheckpointError(f"an earlier save in the background failed. {error}") from error


@functools.cache
def _watch_exit(process: int) -> None:
    """Both run before the rank leaves its job. A process that multiprocessing started skips atexit."""
    atexit.register(_at_exit)
    multiprocessing.util.Finalize(None, _at_exit, exitpriority=1)


def _at_exit() -> None:
    try:
        wait()
    except CheckpointError as error:
        print(f"oarlock: {error}", file=sys.stderr, flush=True)
        try:
            if (job := current().job) is not None:
                job.leave()
            logging.shutdown()
            sys.stdout.flush()
        finally:
            os._exit(1)  # by now nothing else can change the exit status
