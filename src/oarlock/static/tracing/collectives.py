"""Turn the calls that a traced function makes on any `comm.Group` into the registry's operators."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from oarlock import _torch
from oarlock.comm.group import Group
from oarlock.comm.intercept import intercepting
from oarlock.comm.transport.staging import check_reduction
from oarlock.comm.work import Work
from oarlock.ops import registry
from oarlock.static.ir.graph import aten
from oarlock.static.tracing.recorder import Recorder


class _Receive(Work):
    """A program's steps block, so an `irecv` becomes a step where it is waited for: a send may come in between."""

    def __init__(self, sender: int, record: Callable[[], None]) -> None:
        super().__init__(sender)
        self._record: Callable[[], None] | None = record

    def wait(self, timeout: Any = None) -> bool:
        record, self._record = self._record, None
        if record:
            with _torch.dispatch.unobserved():
                record()
        return True

    def is_completed(self) -> bool:
        return self.wait()


class Capture:
    """Each public method stands in for the method of `Group` that has its name."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._receives: list[_Receive] = []

    def _call(self, name: str, *args: Any) -> Any:
        return self._recorder.call(registry.operators[name], *args)

    def _store(self, outs: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for out, value in zip(outs, values, strict=True):
            if value.shape != out.shape:
                value = self._recorder.call(aten.view.default, value, out.shape)
            self._recorder.call(aten.copy_.default, out, value)

    def summed(self, group: Group, tensor: Tensor, op: str = "sum") -> Tensor:
        check_reduction("all_reduce", tensor.dtype, op)
        return self._call("all_reduce", tensor, group.ranks, op)

    def all_reduce_(
        self, group: Group, tensor: Tensor, op: str = "sum", async_op: bool = False, into: Tensor | None = None
    ) -> Work | None:
        check_reduction("all_reduce", tensor.dtype, op)
        if into is None:
            self._call("all_reduce_", tensor, group.ranks, op)
        else:
            self._store([into], [self.summed(group, tensor, op)])
        return _done(async_op)

    def all_reduce_many_(self, group: Group, tensors: Sequence[Tensor], op: str = "sum", async_op: bool = False) -> Any:
        self._store(tensors, [self.summed(group, tensor, op) for tensor in tensors])
        return _done(async_op)

    def broadcast_(self, group: Group, tensor: Tensor, src_index: int, async_op: bool = False) -> Work | None:
        self._call("broadcast_", tensor, group.ranks, group.ranks[src_index])
        return _done(async_op)

    def reduce_(self, group: Group, tensor: Tensor, dst_index: int, op: str = "sum", async_op: bool = False) -> Any:
        check_reduction("reduce", tensor.dtype, op)
        self._call("reduce_to_", tensor, group.ranks, group.ranks[dst_index], op)
        return _done(async_op)

    def all_gather_into(
        self, group: Group, outs: Sequence[Tensor], tensor: Tensor, async_op: bool = False, exact: bool = False
    ) -> Work | None:
        if _alike([*outs, tensor]):
            row = self._recorder.call(aten.unsqueeze.default, tensor, 0)
            self._store(outs, self._recorder.call(aten.unbind.int, self._call("all_gather", row, group.ranks, 0)))
        else:
            self._store(outs, self._call("all_gather_list", tensor, outs, group.ranks, exact))
        return _done(async_op)

    def reduce_scatter_into(
        self,
        group: Group,
        out: Tensor,
        ins: Sequence[Tensor],
        op: str = "sum",
        async_op: bool = False,
        exact: bool = False,
    ) -> Work | None:
        check_reduction("reduce_scatter", out.dtype, op)
        if op == "sum" and _alike([*ins, out]):
            rows = self._recorder.call(aten.stack.default, ins)
            self._store([out], [self._call("reduce_scatter", rows, group.ranks, 0)])
        else:
            self._store([out], [self._call("reduce_scatter_list", ins, out, group.ranks, op, exact)])
        return _done(async_op)

    def all_to_all_into(
        self, group: Group, outs: Sequence[Tensor], ins: Sequence[Tensor], async_op: bool = False, exact: bool = False
    ) -> Work | None:
        self._store(outs, self._call("all_to_all_list", ins, outs, group.ranks, exact))
        return _done(async_op)

    def gather_into(
        self, group: Group, outs: Sequence[Tensor], tensor: Tensor, dst_index: int, async_op: bool = False
    ) -> Work | None:
        outs = outs if dst_index == group.index else []
        self._store(outs, self._call("gather", tensor, outs, group.ranks, group.ranks[dst_index]))
        return _done(async_op)

    def scatter_into(
        self, group: Group, out: Tensor, ins: Sequence[Tensor], src_index: int, async_op: bool = False
    ) -> Work | None:
        ins = ins if src_index == group.index else []
        self._store([out], [self._call("scatter", ins, out, group.ranks, group.ranks[src_index])])
        return _done(async_op)

    def send(self, group: Group, tensor: Tensor, dst_index: int, tag: int = 0, async_op: bool = False) -> Work | None:
        self._call("send", tensor, group.ranks, group.ranks[dst_index], tag)
        return _done(async_op)

    def recv_(
        self,
        group: Group,
        tensor: Tensor,
        src_index: int | None,
        tag: int = 0,
        async_op: bool = False,
        exact: bool = False,
    ) -> Any:
        if src_index is None and group.size != 2:
            self._recorder.refuse("which rank sends is not known until it does", "Give recv a src.")
        sender = group.ranks[1 - group.index if src_index is None else src_index]
        receive = _Receive(sender, lambda: self._receive(receive, tensor, group.ranks, sender, tag))
        self._receives.append(receive)
        if not async_op:
            receive.wait()
        return receive if async_op else sender

    def _receive(self, receive: _Receive, tensor: Tensor, ranks: tuple[int, ...], sender: int, tag: int) -> None:
        # Letters match receives in the order in which those were posted.
        for earlier in self._receives[: self._receives.index(receive)]:
            if earlier.value == sender:
                earlier.wait()
        self._receives.remove(receive)
        self._call("recv_", tensor, ranks, sender, tag)

    def barrier(self, group: Group, async_op: bool = False) -> Work | None:
        self._call("barrier", group.ranks)
        return _done(async_op)


def _done(async_op: bool) -> Work | None:
    return Work() if async_op else None


def _alike(tensors: Sequence[Tensor]) -> bool:
    return len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1


@contextlib.contextmanager
def capturing(recorder: Recorder) -> Iterator[None]:
    capture = Capture(recorder)
    # Unlike a thread-local, the stack of modes follows backward onto an accelerator's thread.
    with intercepting(capture, lambda: recorder in _torch.dispatch.dispatch_modes()):
        yield
        while capture._receives:
            capture._receives[0].wait()
