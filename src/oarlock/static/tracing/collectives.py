"""Turn the calls that a traced function makes on any `comm.Group` into the registry's operators."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from oarlock import _torch
from oarlock.comm import declarations
from oarlock.comm.declarations import Request
from oarlock.comm.intercept import Interceptor, intercepting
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


class CollectiveTracer(Interceptor):
    """Records a request as the operator that its declaration names."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.receives: list[_Receive] = []

    def applies(self) -> bool:
        # Unlike a thread-local, the stack of modes follows backward onto an accelerator's thread.
        return self._recorder in _torch.dispatch.dispatch_modes()

    def summed(self, request: Request) -> Tensor:
        check_reduction("all_reduce", request.ins[0].dtype, request.op)
        return self._call("all_reduce", request.ins[0], request.ranks, request.op)

    def run(self, request: Request, async_op: bool) -> Any:
        kind, outs, ins, ranks = request.kind, request.outs, request.ins, request.ranks
        if kind is declarations.RECV:
            return self._post_receive(request, async_op)
        if kind.reduces:
            check_reduction(kind.name, (outs or ins)[0].dtype, request.op)
        # Where pieces are alike, the forms on one tensor serve, which have gradients and which passes can fuse.
        if kind is declarations.ALL_GATHER and _alike([*outs, *ins]):
            row = self._recorder.call(aten.unsqueeze.default, ins[0], 0)
            self._store(outs, self._recorder.call(aten.unbind.int, self._call("all_gather", row, ranks, 0)))
        elif kind is declarations.REDUCE_SCATTER and request.op == "sum" and _alike([*outs, *ins]):
            self._store(outs, [self._call("reduce_scatter", self._recorder.call(aten.stack.default, ins), ranks, 0)])
        elif kind is declarations.ALL_REDUCE_MANY or (kind is declarations.ALL_REDUCE and outs is not ins):
            self._store(outs, [self._call("all_reduce", tensor, ranks, request.op) for tensor in ins])
        else:
            self._record(request)
        return Work() if async_op else None

    def _call(self, name: str, *args: Any) -> Any:
        return self._recorder.call(registry.operators[name], *args)

    def _record(self, request: Request) -> None:
        kind, outs, ins = request.kind, request.outs, request.ins
        operator = registry[kind.operator or kind.name]
        values: dict[str, Any] = {"x": ins or outs, "xs": ins, "like": outs, "group": request.ranks}
        values |= {"reduction": request.op, "exact": request.exact, "tag": request.tag}
        if request.root is not None:
            values[kind.root] = request.ranks[request.root]
        args = [values[a.name][0] if a.type == "Tensor" else values[a.name] for a in operator.args]
        result = self._call(operator.name, *args)
        if operator.returns:
            self._store(outs, result if operator.returns[0].is_list else [result])

    def _store(self, outs: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        for out, value in zip(outs, values, strict=True):
            if value.shape != out.shape:
                value = self._recorder.call(aten.view.default, value, out.shape)
            self._recorder.call(aten.copy_.default, out, value)

    def _post_receive(self, request: Request, async_op: bool) -> Any:
        if request.root is None:
            if len(request.ranks) != 2:
                self._recorder.refuse("which rank sends is not known until it does", "Give recv a src.")
            request.root = 1 - request.index
        receive = _Receive(request.ranks[request.root], lambda: self._receive(receive, request))
        self.receives.append(receive)
        if not async_op:
            receive.wait()
        return receive if async_op else receive.value

    def _receive(self, receive: _Receive, request: Request) -> None:
        # Messages match receives in the order in which those were posted.
        for earlier in self.receives[: self.receives.index(receive)]:
            if earlier.value == receive.value:
                earlier.wait()
        self.receives.remove(receive)
        self._record(request)


def _alike(tensors: Sequence[Tensor]) -> bool:
    return len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1


@contextlib.contextmanager
def capturing(recorder: Recorder) -> Iterator[None]:
    tracer = CollectiveTracer(recorder)
    with intercepting(tracer):
        yield
        while tracer.receives:
            tracer.receives[0].wait()
