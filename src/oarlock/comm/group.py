"""A communicator: a set of ranks, and the one path that checks, records and starts their collectives.

Methods take tensors of any strides and dtype, in any grad mode, and are invisible to autograd. Members are addressed by
their index in `ranks`. With `async_op=True` a method returns a `Work`, and waits for no other rank beyond a moment.
A piece and the place that receives it must have as many elements, and with `exact=True` the same shape.
"""

import functools
import json
import operator
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from oarlock._torch.distributed import is_profiling
from oarlock._util.signals import handlers, refuse_in_handler, watch
from oarlock.comm import declarations
from oarlock.comm.control.channel import Channel
from oarlock.comm.control.job import Job
from oarlock.comm.declarations import Kind, Request
from oarlock.comm.intercept import active_interceptor, call_unobserved, interceptors
from oarlock.comm.pairing import signature, sketches, trail
from oarlock.comm.pairing.signature import Call, LocalError, Mismatch
from oarlock.comm.recording import active, observed
from oarlock.comm.transport.base import CHECKSUM_MASK, Transport
from oarlock.comm.transport.device import COMPARING, DeviceTransport
from oarlock.comm.transport.device_p2p import DeviceP2P
from oarlock.comm.transport.selection import connect, connect_device
from oarlock.comm.transport.staging import PLAIN, blank, check_reduction, write
from oarlock.comm.work import Work, WorkQueue
from oarlock.errors import CommError

watch()


class Group:
    def __init__(
        self, job: Job | None, rank: int, ranks: tuple[int, ...], name: str, timeout: float | None = None
    ) -> None:
        """Members must give the same `ranks` and `name`. They connect in their first call."""
        self.ranks, self.size = ranks, len(ranks)
        self.index = ranks.index(rank) if rank in ranks else -1
        self.mismatches = 0
        """How many calls have not matched. Members count alike, and the group stays usable."""
        self._devices: dict[str, DeviceTransport] = {}
        self._cpu: Transport | None = None
        self._lock = threading.Lock()
        self._broken: str | None = None
        if job is not None and self.index >= 0:
            self.channel = Channel(job, ranks, f"{name}:{signature.digest(str(ranks)):x}", timeout)
            self._queue = WorkQueue(job.unfinished)
            # Connecting another transport takes all members, and a message involves only two.
            self._p2p: Transport = DeviceP2P(self.channel)
            _groups.add(self)
            self._weights = [signature.digest(f"{rank}>{other}") | 1 for other in ranks]
            self._weights += [-(signature.digest(f"{other}>{rank}") | 1) for other in ranks]

    def __repr__(self) -> str:
        return f"Group(ranks={list(self.ranks)})"

    @property
    def transport(self) -> str | None:
        """What carries CPU tensors: "shared memory", "gloo" or "shared memory and gloo". None before the first call."""
        return self._cpu.name if self._cpu else None

    @property
    def device_transport(self) -> str | None:
        """What carries GPU tensors: "nccl", or "staged" for the host's transport. None before the first call."""
        return next((transport.name for transport in self._devices.values()), None)

    def summed(self, tensor: Tensor, op: str = "sum") -> Tensor:
        """The reduction of every member's `tensor`, as a new contiguous tensor with the same bits on each."""
        if interceptors and (interceptor := active_interceptor()):
            request = Request(declarations.ALL_REDUCE, self.ranks, self.index, [], [tensor], op)
            return call_unobserved(interceptor.summed, request)
        result = torch.empty_like(tensor) if type(tensor) is Tensor and tensor.is_contiguous() else blank(tensor)
        self.all_reduce_(tensor, op, False, result)
        return result

    def all_reduce_(
        self, tensor: Tensor, op: str = "sum", async_op: bool = False, into: Tensor | None = None
    ) -> Work | None:
        """In place, unless `into` is a new contiguous tensor for the result."""
        target, cpu = tensor if into is None else into, self._cpu
        # A training step makes dozens of small ones, whose cost is all in Python.
        if (
            cpu
            and not (async_op or active or interceptors or handlers or self._queue.last or is_profiling())
            and type(tensor) in PLAIN
            and tensor.is_cpu
            and tensor.is_contiguous()
        ):
            with self._lock:
                try:
                    if cpu.all_reduce_again(tensor, target, op):
                        return None
                except BaseException as error:
                    self._fail(error, ("all_reduce", op, tensor.dtype, tensor.shape), None)
        ins = [tensor]
        return self.run(declarations.ALL_REDUCE, ins if into is None else [into], ins, op, None, async_op)

    def all_reduce_many_(self, tensors: Sequence[Tensor], op: str = "sum", async_op: bool = False) -> Work | None:
        """Reduce tensors of one dtype in place, as one collective."""
        if not (both := list(tensors)):
            return Work() if async_op else None
        return self.run(declarations.ALL_REDUCE_MANY, both, both, op, None, async_op)

    def all_gather_into(
        self, outs: Sequence[Tensor], tensor: Tensor, async_op: bool = False, exact: bool = False
    ) -> Work | None:
        """`outs[i]` receives member i's `tensor`."""
        return self.run(declarations.ALL_GATHER, outs, [tensor], "", None, async_op, exact)

    def reduce_scatter_into(
        self, out: Tensor, ins: Sequence[Tensor], op: str = "sum", async_op: bool = False, exact: bool = False
    ) -> Work | None:
        """Member i's `out` receives the reduction of every member's `ins[i]`."""
        return self.run(declarations.REDUCE_SCATTER, [out], ins, op, None, async_op, exact)

    def all_to_all_into(
        self, outs: Sequence[Tensor], ins: Sequence[Tensor], async_op: bool = False, exact: bool = False
    ) -> Work | None:
        """`ins[i]` goes to member i, and `outs[i]` comes from it."""
        return self.run(declarations.ALL_TO_ALL, outs, ins, "", None, async_op, exact)

    def reduce_(self, tensor: Tensor, dst_index: int, op: str = "sum", async_op: bool = False) -> Work | None:
        return self.run(declarations.REDUCE, both := [tensor], both, op, dst_index, async_op)

    def gather_into(
        self, outs: Sequence[Tensor], tensor: Tensor, dst_index: int, async_op: bool = False
    ) -> Work | None:
        """`outs` is read on the destination alone."""
        return self.run(declarations.GATHER, outs if dst_index == self.index else [], [tensor], "", dst_index, async_op)

    def scatter_into(self, out: Tensor, ins: Sequence[Tensor], src_index: int, async_op: bool = False) -> Work | None:
        """`ins` is read on the source alone."""
        return self.run(declarations.SCATTER, [out], ins if src_index == self.index else [], "", src_index, async_op)

    def broadcast_(self, tensor: Tensor, src_index: int, async_op: bool = False) -> Work | None:
        return self.run(declarations.BROADCAST, both := [tensor], both, "", src_index, async_op)

    def barrier(self, async_op: bool = False) -> Work | None:
        return self.run(declarations.BARRIER, (), (), "", None, async_op)

    def send(self, tensor: Tensor, dst_index: int, tag: int = 0, async_op: bool = False) -> Work | None:
        if interceptors and (interceptor := active_interceptor()):
            request = Request(declarations.SEND, self.ranks, self.index, [], [tensor], root=dst_index, tag=tag)
            return call_unobserved(interceptor.run, request, async_op)
        self._check_peer("send", dst_index)
        return self._observe("send", tensor.nbytes, self._p2p.send, tensor, self.ranks[dst_index], tag, async_op)

    def recv_(
        self, tensor: Tensor, src_index: int | None, tag: int = 0, async_op: bool = False, exact: bool = False
    ) -> Any:
        """Returns the sender's global rank, or a `Work` whose value that is. With no index, any member may send."""
        if interceptors and (interceptor := active_interceptor()):
            request = Request(declarations.RECV, self.ranks, self.index, [tensor], [], root=src_index, tag=tag)
            return call_unobserved(interceptor.run, request, async_op)
        self._check_peer("recv", src_index)
        src = None if src_index is None else self.ranks[src_index]
        return self._observe("recv", tensor.nbytes, self._p2p.recv, tensor, src, tag, async_op, exact)

    def gather_json(self, value: Any, name: str = "gather_json") -> list[Any]:
        """Every member's `value`, as JSON gives it back. Members must give the same `name`. Not recorded."""
        refuse_in_handler(name)
        if interceptors and any(each.offline and each.applies() for each in interceptors[:]):
            return [value] * self.size
        text = json.dumps(value)
        if self.size == 1:
            return [json.loads(text)]
        texts = self._observe(name, None, self._start, _gather_text, (name, "", None, None), text, False)
        return [json.loads(text) for text in texts]

    def compare_sketches(self, device: torch.device) -> None:
        """Share the sketches of plain operands on `device`, where no collective may follow. All members call it."""
        if self.size > 1 and not interceptors:
            call = COMPARING, device.type, None, None
            self._observe(COMPARING, None, self._on_device, call, device, _share_sketches, None)

    def run(
        self,
        kind: Kind,
        outs: Sequence[Tensor],
        ins: Sequence[Tensor],
        op: str = "",
        root: int | None = None,
        async_op: bool = False,
        exact: bool = True,
    ) -> Work | None:
        """Any collective of `declarations`. One that works in place is given the same list as `outs` and `ins`."""
        if handlers:
            refuse_in_handler(kind.name)
        request = Request(kind, self.ranks, self.index, outs, ins, op, root, exact)
        if interceptors and (interceptor := active_interceptor()):
            return call_unobserved(interceptor.run, request, async_op)
        name, detail, device = kind.name, op, None
        dtype = shapes = None
        if tensors := ins if outs is ins else [*ins, *outs]:
            first = tensors[0]
            dtype = _common_dtype(name, tensors) if len(tensors) > 1 else first.dtype
            if kind.reduces and op != "sum":
                check_reduction(name, dtype, op)
            if kind.same_shapes:
                shapes = first.shape if len(ins) == 1 else tuple([tensor.shape for tensor in ins])
            if not first.is_cpu:
                device = first.device
        if root is not None:
            detail = f"{op}{', ' if op else ''}{kind.root}={self.ranks[root]}"
        if kind.routes:
            self._route(request, *kind.routes)
        if self.size == 1:
            for out, tensor in zip(outs, ins, strict=True):
                if out is not tensor:
                    write(out, blank(tensor).copy_(tensor.detach()))
            return Work() if async_op else None
        start: Callable[..., Any]
        args: tuple[Any, ...]
        if device is not None:
            call = (name, f"{detail}{', ' if detail else ''}on {device.type}", dtype, shapes)
            start, args = self._on_device, (call, device, functools.partial(_launch, async_op), request)
        elif async_op or self._queue.last:
            start, args = self._start, (kind.run, (name, detail, dtype, shapes), request, async_op)
        else:
            start, args = self._execute, (kind.run, (name, detail, dtype, shapes), request)
        if active or is_profiling():
            return observed(name, sum(t.nbytes for t in ins) or sum(t.nbytes for t in outs), self.ranks, start, *args)
        return start(*args)

    def _observe(self, name: str, nbytes: int | None, start: Callable[..., Any], *args: Any) -> Any:
        return observed(name, nbytes, self.ranks, start, *args) if active or is_profiling() else start(*args)

    def _route(self, request: Request, sends: declarations.Route, receives: declarations.Route) -> None:
        name, ins, outs = request.kind.name, request.ins, request.outs
        request.sent, request.expected = sent, expected = sends(request, ins), receives(request, outs)
        if not len(sent) == len(expected) == self.size:
            raise CommError(f"{name}: got {len(ins)} inputs and {len(outs)} outputs for the ranks of {self}.")
        exact = request.exact
        sizes = [hash(signature.squeezed(piece.shape)) if exact else piece.numel() for piece in sent + expected]
        if self.size > 1:
            # What is sent less what is expected, with a random weight for each pair: over all members, it adds up to 0.
            request.checksum = sum(map(operator.mul, self._weights, sizes)) & CHECKSUM_MASK
        elif sizes[0] != sizes[1]:
            raise CommError(f"{name}: the input is {list(ins[0].shape)}, and the output {list(outs[0].shape)}.")

    def _check_peer(self, name: str, index: int | None) -> None:
        refuse_in_handler(name)
        if index == self.index or self.size == 1:
            raise CommError(f"{name}: rank {self.ranks[self.index]} cannot exchange with itself. Use tensor.copy_().")
        self._check_process(name)

    def _check_process(self, name: str) -> None:
        if os.getpid() != self.channel.job.pid:
            raise LocalError(f"{name} was called in a forked child of a rank. Only the rank itself can communicate.")

    def _start(self, function: Any, call: Call, request: Request | str | None, async_op: bool) -> Any:
        earlier = self._queue.last
        if async_op and (earlier is not None or not self._cannot_block()):
            return self._queue.submit(functools.partial(self._execute, function, call, request))
        if earlier is not None:
            earlier.join()
        result = self._execute(function, call, request)
        return Work() if async_op else result

    def _on_device(self, call: Call, device: torch.device, function: Any, request: Request | None) -> Any:
        """On the calling thread, which owns the stream, and keeps the order among groups that NCCL relies on."""
        if device.type == "meta":
            raise LocalError(f"{call[0]}: the tensor is on the meta device. Move it to the CPU or to a GPU.")

        def run(host: Transport, call: Call, request: Request | None) -> Any:
            if device.type not in self._devices:
                self._devices[device.type] = connect_device(self.channel, host, device, call)
            return function(self._devices[device.type], call, request)

        return self._start(run, call, request, False)

    def _cannot_block(self) -> bool:
        # With every core busy, handing over to a thread costs milliseconds: more than waiting for the others does.
        with self._lock:
            return self._cpu is not None and self._cpu.all_arrive()

    def _execute(self, function: Any, call: Call, request: Request | str | None) -> Any:
        with self._lock:
            try:
                return function(self._cpu or self._connect(call), call, request)
            except BaseException as error:
                self._fail(error, call, request)

    def _fail(self, error: BaseException, call: Call, request: Request | str | None) -> NoReturn:
        if not isinstance(error, Mismatch):
            if not isinstance(error, LocalError):
                self._abort(error)
            raise error
        own = f"{signature.describe(call)} at {signature.site()}"
        if isinstance(request, Request) and request.sent:
            sent, expected = (" ".join(str(list(t.shape)) for t in side) for side in (request.sent, request.expected))
            own += f", sending {sent} and expecting {expected}"
        # All members stopped at the same point, so the group stays usable.
        self.mismatches += 1
        sketches.start_over()
        report = [own, signature.describe(call), trail.ancestry(signature.origin.state.fingerprint)]
        descriptions, calls, ancestries = zip(*self.channel.gather(report, call), strict=True)
        message = signature.mismatch_report(self.ranks, descriptions)
        if cause := trail.explain(self.ranks, ancestries):
            message = cause if len(set(calls)) == 1 else f"{message}\n{cause}"
        raise CommError(message) from None

    def _connect(self, call: Call) -> Transport:
        if self._broken:
            raise CommError(f"{self} cannot be used after its earlier failure: {self._broken}")
        self._check_process(call[0])
        self._cpu = connect(self.channel, call)
        return self._cpu

    def _abort(self, error: BaseException) -> None:
        """This member is out of step with the others for good: stop it from going on, and them from waiting."""
        if not self._broken:
            self._broken = str(error) if isinstance(error, CommError) else f"{type(error).__name__}: {error}"
            self._devices, self._cpu = {}, None
            self.channel.job.has_failed = True
            self.channel.job.endpoint.broadcast_status(f"left {self.channel.name}", self._broken)


def _common_dtype(name: str, tensors: Sequence[Tensor]) -> torch.dtype:
    dtype, device = tensors[0].dtype, tensors[0].device
    for tensor in tensors:
        if tensor.dtype is not dtype or tensor.device != device:
            raise CommError(
                f"{name}: one tensor is {dtype} on {device}, and another {tensor.dtype} on {tensor.device}."
                " Give all the same dtype and device."
            )
    return dtype


def _gather_text(transport: Transport, call: Call, text: str) -> list[str]:
    return transport.gather_text(call, text)


def _launch(async_op: bool, transport: DeviceTransport, call: Call, request: Request) -> Work | None:
    run = functools.partial(request.kind.run, transport, call, request)  # type: ignore[arg-type, misc]
    sketches.forget(request.outs)
    return transport.launch(call, request.checksum, [*request.ins, *request.outs], run, async_op)


def _share_sketches(transport: DeviceTransport, call: Call, _: None) -> None:
    transport.agree(call, 0)


_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()


def _disconnect_child() -> None:
    """A forked child that used its parent's segment would corrupt the parent's calls."""
    for group in _groups:
        group._devices, group._cpu = {}, None
        group._lock, group._queue = threading.Lock(), WorkQueue(set())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disconnect_child)
