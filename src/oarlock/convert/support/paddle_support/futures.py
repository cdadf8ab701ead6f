"""PyTorch's Future, on the standard library's. Paddle's can only be waited for."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Future(Generic[T]):
    def __init__(self, *, devices: Any = None) -> None:
        self._future: concurrent.futures.Future = concurrent.futures.Future()

    def set_result(self, result: T) -> None:
        self._future.set_result(result)

    def set_exception(self, result: BaseException) -> None:
        self._future.set_exception(result)

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> T:
        return self._future.result()

    value = wait

    def add_done_callback(self, callback: Callable[[Future[T]], Any]) -> None:
        self._future.add_done_callback(lambda _: callback(self))

    def then(self, callback: Callable[[Future[T]], Any]) -> Future:
        chained: Future = Future()

        def finish(future: Future[T]) -> None:
            try:
                chained.set_result(callback(future))
            except Exception as error:
                chained.set_exception(RuntimeError(f"a callback failed with {type(error).__name__}: {error}"))

        self.add_done_callback(finish)
        return chained


def collect_all(futures: Iterable[Future]) -> Future[list[Future]]:
    listed, waiting = list(futures), Future[list[Future]]()
    remaining = iter(range(len(listed) - 1, -1, -1))

    def count(_: Future) -> None:
        if not next(remaining, 0):
            errors = [error for future in listed if (error := future._future.exception())]
            waiting.set_exception(errors[0]) if errors else waiting.set_result(listed)

    for future in listed:
        future.add_done_callback(count)
    if not listed:
        waiting.set_result([])
    return waiting


def wait_all(futures: Iterable[Future]) -> list:
    return [future.wait() for future in collect_all(futures).wait()]
