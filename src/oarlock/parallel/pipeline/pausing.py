"""Let one microbatch's Python wait while another's runs, which two stages on a rank need.

Each has a thread, since torch keeps grad mode, autocast and a running backward pass by thread. One runs at a time.
"""

import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oarlock import _torch
from oarlock._util.waits import IN_TURN
from oarlock.tensor.dispatch import hooks

_COUNTED = 1 << 14
"""The most draws of 32 bits from the CPU's generator that can be foreseen."""


class _Abandoned(BaseException):
    """Unwinds a microbatch that will not go on."""


def is_possible() -> bool:
    """Whether another thread can be given all that is in force on this one."""
    modes = _torch.dispatch.is_traced() or _torch.dispatch.has_function_modes() or _torch.autograd.saving_hooks()
    return not (modes or hooks.observer()) and torch.is_grad_enabled()


def _settings_here() -> Callable[[contextlib.ExitStack], None]:
    """A function that gives another thread this one's autocast, device and stream."""
    devices = [generator.device for generator in _torch.devices.generators_in_use()]
    casts = {d.type: torch.get_autocast_dtype(d.type) for d in devices if torch.is_autocast_enabled(d.type)}
    caches, streams = torch.is_autocast_cache_enabled(), [torch.accelerator.current_stream(d) for d in devices[1:]]
    threads = torch.get_num_threads()

    def enter(stack: contextlib.ExitStack) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        for stream in streams:
            torch.accelerator.set_stream(stream)
        for kind, dtype in casts.items():
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=caches))

    return enter


_idle: list[queue.SimpleQueue[Callable[[], None]]] = []
"""The inboxes of threads that have served a microbatch. A new one would set up its allocator and its BLAS anew."""
os.register_at_fork(after_in_child=_idle.clear)


def _on_a_thread(job: Callable[[], None], ended: threading.Event) -> None:
    def serve() -> None:
        while True:
            inbox.get()()

    def run() -> None:
        try:
            job()
        finally:
            _idle.append(inbox)
            ended.set()

    if _idle:
        inbox = _idle.pop()
    else:
        inbox = queue.SimpleQueue()
        threading.Thread(target=serve, name=IN_TURN, daemon=True).start()
    inbox.put(run)


class Coroutine:
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self.is_paused, self._ended = False, threading.Event()
        _on_a_thread(functools.partial(contextvars.copy_context().run, self._serve, _settings_here()), self._ended)

    def run(self, function: Callable[[], None]) -> None:
        """Until it returns or pauses. If an earlier one has paused, that goes on instead."""
        self._calls.put(function)
        if (error := self._replies.get()) is not None:
            raise error

    def pause(self) -> None:
        self.is_paused = True
        self._replies.put(None)
        resumed = self._calls.get()
        self.is_paused = False
        if resumed is None:
            self._calls.put(None)
            raise _Abandoned

    def close(self) -> None:
        is_waiting = self.is_paused
        self._calls.put(None)
        if is_waiting:  # so that its `with` blocks end before the program goes on
            self._ended.wait()

    def _serve(self, enter: Callable[[contextlib.ExitStack], None]) -> None:
        with contextlib.ExitStack() as stack:
            enter(stack)
            while (function := self._calls.get()) is not None:
                try:
                    function()
                    self._replies.put(None)
                except BaseException as error:
                    self._replies.put(error)
                del function


States = list[torch.Tensor]


def random_states() -> States:
    return [generator.get_state() for generator in _torch.devices.generators_in_use()]


def set_random_states(states: States) -> None:
    for generator, state in zip(_torch.devices.generators_in_use(), states, strict=False):
        generator.set_state(state)


def are_same(one: States, other: States) -> bool:
    return len(one) == len(other) and all(map(torch.equal, one, other))


def _generators(states: States) -> list[torch.Generator]:
    pairs = zip(_torch.devices.generators_in_use(), states, strict=False)
    return [generator.clone_state().set_state(state) for generator, state in pairs]


def _draw(generator: torch.Generator, count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator)


def advanced(states: States, counts: Sequence[int]) -> States:
    """The generators' states after so many more draws."""
    host, *others = generators = _generators(states)
    _draw(host, counts[0])
    for generator, count in zip(others, counts[1:], strict=False):
        generator.set_offset(generator.get_offset() + count)
    return [generator.get_state() for generator in generators]


def draws_between(before: States, after: States) -> tuple[int, ...] | None:
    """What `advanced` takes to get from the one to the other, if anything does."""
    (host, *earlier), (last, *later) = _generators(before), _generators(after)
    matches = (_draw(host, _COUNTED + 2).unfold(0, 2, 1) == _draw(last, 2)).all(1).nonzero()
    offsets = [end.get_offset() - start.get_offset() for start, end in zip(earlier, later, strict=False)]
    if not len(matches) or min(offsets, default=0) < 0:
        return None
    counts = int(matches[0]), *offsets
    return counts if are_same(advanced(before, counts), after) else None
