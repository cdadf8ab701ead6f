"""The hook by which a dry run or a trace takes over the calls of every `Group`, and the dry run's answer to them."""

import abc
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.comm import recording
from oarlock.comm.declarations import RECV, Request
from oarlock.comm.work import Work


class Interceptor(abc.ABC):
    """Runs requests in a transport's place, whatever the collective."""

    offline = False
    """Whether it keeps `gather_json` from the other ranks too."""

    @abc.abstractmethod
    def applies(self) -> bool:
        """Whether the running code is its own, and not another thread's."""

    @abc.abstractmethod
    def run(self, request: Request, async_op: bool) -> Any:
        """Returns what the group's method would."""

    @abc.abstractmethod
    def summed(self, request: Request) -> Tensor:
        """An all-reduce that has no outputs, and returns a new tensor."""


interceptors: list[Interceptor] = []
"""Innermost last. An eager call pays only for seeing that this is empty."""
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    with _one_at_a_time:
        interceptors.append(interceptor)
        try:
            yield
        finally:
            interceptors.pop()


def active_interceptor() -> Interceptor | None:
    return next((each for each in interceptors[::-1] if each.applies()), None)


def call_unobserved(method: Callable[..., Any], *args: Any) -> Any:
    """An interceptor's own tensor operations are no part of the program."""
    with _torch.dispatch.unobserved(), torch.no_grad():
        return method(*args)


class DryRunCollectives(Interceptor):
    """Fake collectives on the thread that makes it: nobody is contacted, and each call goes to `report`."""

    offline = True

    def __init__(self, report: Callable[[recording.Collective], None]) -> None:
        self._report, self._thread = report, threading.get_ident()

    def applies(self) -> bool:
        return threading.get_ident() == self._thread

    def run(self, request: Request, async_op: bool) -> Any:
        ins, outs, ranks = request.ins, request.outs, request.ranks
        if ins and outs is not ins:
            for out in outs:
                _fill(out, ins[request.index if len(ins) > 1 else 0])
        if len(ranks) > 1 and not recording.is_hidden():
            self._report(recording.Collective(request.kind.name, sum(t.nbytes for t in ins or outs), ranks))
        sender = ranks[request.index - 1 if request.root is None else request.root] if request.kind is RECV else None
        return Work(sender) if async_op else sender

    def summed(self, request: Request) -> Tensor:
        self.run(request, False)
        return request.ins[0].clone(memory_format=torch.contiguous_format)


def _fill(out: Tensor, own: Tensor) -> None:
    """With values that this rank holds, so that an index stays in range. Pieces may be uneven, so they are cycled."""
    if out is own or type(out) is not Tensor or out.numel() == 0:
        return
    if type(own) is not Tensor or own.numel() == 0:
        out.zero_()
    else:
        out.copy_(own.flatten().repeat(-(-out.numel() // own.numel()))[: out.numel()].view(out.shape))
