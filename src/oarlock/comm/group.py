"""A set of ranks that communicate, and the collectives among them.

Methods take tensors of any strides and dtype, in any grad mode, and are invisible to autograd. Members are addressed by
their index in `ranks`. With `async_op=True` a method returns a `Work`, and waits for no other rank beyond a moment.
A piece and the place that receives it must have as many elements, and with `exact=True` the same shape.
"""

import json
import operator
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from oarlock.comm import signature
from oarlock.comm.control.channel import Channel
from oarlock.comm.control.job import Job
from oarlock.comm.recording import active, note_collective
from oarlock.comm.settings import settings
from oarlock.comm.signature import Call, Disagreement, Refusal
from oarlock.comm.transport import operations
from oarlock.comm.transport.gloo import NetworkLink
from oarlock.comm.transport.operations import Link
from oarlock.comm.transport.shm import transport as shared
from oarlock.comm.transport.shm.protocol import BALANCE_MASK
from oarlock.comm.transport.staging import PLAIN, blank, check_reduction, write
from oarlock.comm.transport.tcp_p2p import Mail
from oarlock.comm.work import Backlog, Work
from oarlock.errors import CommError

_JSON: Call = ("gather_json", "", None, None)
_BARRIER: Call = ("barrier", "", None, None)


class Group:
    def __init__(
        self, job: Job | None, rank: int, ranks: tuple[int, ...], name: str, timeout: float | None = None
    ) -> None:
        """Members must give the same `ranks` and `name`. They connect in their first call."""
        self.ranks, self.size = ranks, len(ranks)
        self.index = ranks.index(rank) if rank in ranks else -1
        self._links: dict[str, Link] = {}
        self._shared: shared.SharedLink | None = None
        self._lock = threading.Lock()
        self._broken: str | None = None
        if job is not None and self.index >= 0:
            self.channel = Channel(job, ranks, f"{name}:{signature.digest(str(ranks)):x}", timeout)
            self._backlog = Backlog(job.unfinished)
            self._mail = Mail(self.channel)
            _groups.add(self)
            self._weights = [signature.digest(f"{rank}>{other}") | 1 for other in ranks]
            self._weights += [-(signature.digest(f"{other}>{rank}") | 1) for other in ranks]

    def __repr__(self) -> str:
        return f"Group(ranks={list(self.ranks)})"

    @property
    def transport(self) -> str | None:
        """What carries CPU tensors: "shared memory" or "gloo". None before the first call."""
        return self._links["cpu"].name if "cpu" in self._links else None

    def summed(self, tensor: Tensor, op: str = "sum") -> Tensor:
        """The reduction of every member's `tensor`, as a new contiguous tensor with the same bits on each."""
        result = torch.empty_like(tensor) if type(tensor) is Tensor and tensor.is_contiguous() else blank(tensor)
        self.all_reduce_(tensor, op, False, result)
        return result

    def all_reduce_(
        self, tensor: Tensor, op: str = "sum", async_op: bool = False, into: Tensor | None = None
    ) -> Work | None:
        """In place, unless `into` is a new contiguous tensor for the result."""
        source, target, link = tensor, tensor if into is None else into, self._shared
        # A training step makes dozens of small ones, whose cost is all in Python.
        if link and not (async_op or active or self._backlog.last) and type(source) in PLAIN and source.is_contiguous():
            with self._lock:
                try:
                    if link.all_reduce_again(source, target, op):
                        return None
                except BaseException as error:
                    self._fail(error, ("all_reduce", op, source.dtype, source.shape), ())
        dtype = source.dtype
        if op != "sum":
            check_reduction("all_reduce", dtype, op)
        if self.size == 1:
            return self._alone([target], [source], async_op)
        if active:
            note_collective("all_reduce", source.nbytes, self.ranks)
        call = ("all_reduce", op, dtype, source.shape)
        return self._start(operations.all_reduce, call, source, (self.size, source, target, op), async_op)

    def all_reduce_many_(self, tensors: Sequence[Tensor], op: str = "sum", async_op: bool = False) -> Work | None:
        """Reduce tensors of one dtype in place, as one collective."""
        if not tensors or self.size == 1:
            return self._alone([], [], async_op)
        dtype = self._dtype("all_reduce", tensors)
        check_reduction("all_reduce", dtype, op)
        if active:
            note_collective("all_reduce", sum(tensor.nbytes for tensor in tensors), self.ranks)
        call = ("all_reduce", op, dtype, tuple([tensor.shape for tensor in tensors]))
        return self._start(operations.all_reduce_many, call, tensors[0], (self.size, list(tensors), op), async_op)

    def all_gather_into(
        self, outs: Sequence[Tensor], tensor: Tensor, async_op: bool = False, exact: bool = False
    ) -> Work | None:
        """`outs[i]` receives member i's `tensor`."""
        call = ("all_gather", "", self._dtype("all_gather", [tensor, *outs]), None)
        return self._pieces(operations.all_gather, call, outs, [tensor], (list(outs), tensor), async_op, exact)

    def reduce_scatter_into(
        self, out: Tensor, ins: Sequence[Tensor], op: str = "sum", async_op: bool = False, exact: bool = False
    ) -> Work | None:
        """Member i's `out` receives the reduction of every member's `ins[i]`."""
        call = ("reduce_scatter", op, self._dtype("reduce_scatter", [out, *ins]), None)
        check_reduction("reduce_scatter", out.dtype, op)
        return self._pieces(operations.reduce_scatter, call, [out], ins, (out, list(ins), op), async_op, exact)

    def all_to_all_into(
        self, outs: Sequence[Tensor], ins: Sequence[Tensor], async_op: bool = False, exact: bool = False
    ) -> Work | None:
        """`ins[i]` goes to member i, and `outs[i]` comes from it."""
        call = ("all_to_all", "", self._dtype("all_to_all", [*ins, *outs]), None)
        return self._pieces(operations.all_to_all, call, outs, ins, (list(outs), list(ins)), async_op, exact)

    def reduce_(self, tensor: Tensor, dst_index: int, op: str = "sum", async_op: bool = False) -> Work | None:
        check_reduction("reduce", tensor.dtype, op)
        call = ("reduce", f"{op}, dst={self.ranks[dst_index]}", tensor.dtype, tensor.shape)
        ins = self._only(dst_index, tensor)
        out = ins[self.index]
        return self._pieces(operations.reduce_scatter, call, [out], ins, (out, ins, op), async_op, True)

    def gather_into(
        self, outs: Sequence[Tensor], tensor: Tensor, dst_index: int, async_op: bool = False
    ) -> Work | None:
        """`outs` is read on the destination alone."""
        ins = self._only(dst_index, tensor)
        outs = list(outs) if dst_index == self.index else self._only(-1, tensor)
        call = ("gather", f"dst={self.ranks[dst_index]}", self._dtype("gather", [tensor, *outs]), None)
        return self._pieces(operations.all_to_all, call, outs, ins, (outs, ins), async_op, True)

    def scatter_into(self, out: Tensor, ins: Sequence[Tensor], src_index: int, async_op: bool = False) -> Work | None:
        """`ins` is read on the source alone."""
        outs = self._only(src_index, out)
        ins = list(ins) if src_index == self.index else self._only(-1, out)
        call = ("scatter", f"src={self.ranks[src_index]}", self._dtype("scatter", [out, *ins]), None)
        return self._pieces(operations.all_to_all, call, outs, ins, (outs, ins), async_op, True)

    def send(self, tensor: Tensor, dst_index: int, tag: int = 0, async_op: bool = False) -> Work | None:
        self._check_partner("send", tensor, dst_index)
        return self._mail.send(tensor, self.ranks[dst_index], tag, async_op)

    def recv_(
        self, tensor: Tensor, src_index: int | None, tag: int = 0, async_op: bool = False, exact: bool = False
    ) -> Any:
        """Returns the sender's global rank, or a `Work` whose value that is. With no index, any member may send."""
        self._check_partner("recv", tensor, src_index)
        return self._mail.recv(tensor, None if src_index is None else self.ranks[src_index], tag, async_op, exact)

    def broadcast_(self, tensor: Tensor, src_index: int, async_op: bool = False) -> Work | None:
        if self.size == 1:
            return self._alone([], [], async_op)
        if active:
            note_collective("broadcast", tensor.nbytes, self.ranks)
        call = ("broadcast", f"src={self.ranks[src_index]}", tensor.dtype, tensor.shape)
        return self._start(operations.broadcast, call, tensor, (tensor, src_index, src_index == self.index), async_op)

    def barrier(self, async_op: bool = False) -> Work | None:
        if self.size == 1:
            return self._alone([], [], async_op)
        if active:
            note_collective("barrier", 0, self.ranks)
        return self._start(operations.barrier, _BARRIER, None, (), async_op)

    def gather_json(self, value: Any) -> list[Any]:
        """Every member's `value`, as JSON gives it back. Not recorded."""
        text = json.dumps(value)
        texts = [text] if self.size == 1 else self._start(operations.gather_text, _JSON, None, (text,), False)
        return [json.loads(text) for text in texts]

    def _dtype(self, name: str, tensors: Sequence[Tensor]) -> torch.dtype:
        dtype, device = tensors[0].dtype, tensors[0].device
        for tensor in tensors:
            if tensor.dtype is not dtype or tensor.device != device:
                raise CommError(
                    f"{name}: one tensor is {dtype} on {device}, and another {tensor.dtype} on {tensor.device}."
                    " Give all the same dtype and device."
                )
        return dtype

    def _alone(self, outs: Sequence[Tensor], ins: Sequence[Tensor], async_op: bool) -> Work | None:
        for out, tensor in zip(outs, ins, strict=True):
            if out is not tensor:
                write(out, blank(tensor).copy_(tensor.detach()))
        return Work() if async_op else None

    def _only(self, index: int, tensor: Tensor) -> list[Tensor]:
        """A piece for each member, all empty but one."""
        nothing = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return [tensor if member == index else nothing for member in range(self.size)]

    def _check_partner(self, name: str, tensor: Tensor, index: int | None) -> None:
        if index == self.index or self.size == 1:
            raise CommError(f"{name}: rank {self.ranks[self.index]} cannot exchange with itself. Use tensor.copy_().")
        self._check_process(name)
        if active:
            note_collective(name, tensor.nbytes, self.ranks)

    def _check_process(self, name: str) -> None:
        if os.getpid() != self.channel.job.pid:
            raise Refusal(f"{name} was called in a forked child of a rank. Only the rank itself can communicate.")

    def _pieces(
        self,
        function: Callable[..., None],
        call: Call,
        outs: Sequence[Tensor],
        ins: Sequence[Tensor],
        arguments: tuple[Any, ...],
        async_op: bool,
        exact: bool,
    ) -> Work | None:
        """Start a collective whose pieces differ by member. Where it has one input or output, that serves for all."""
        sent = [*ins] * self.size if function is operations.all_gather else [*ins]
        expected = [*outs] * self.size if function is operations.reduce_scatter else [*outs]
        if not len(sent) == len(expected) == self.size:
            raise CommError(f"{call[0]}: got {len(ins)} inputs and {len(outs)} outputs for the ranks of {self}.")
        pieces = sent + expected
        sizes = [hash(signature.outline(piece.shape)) if exact else piece.numel() for piece in pieces]
        if self.size == 1:
            if sizes[0] != sizes[1]:
                raise CommError(f"{call[0]}: the input is {list(ins[0].shape)}, and the output {list(outs[0].shape)}.")
            return self._alone(outs, ins, async_op)
        if active:
            note_collective(call[0], sum(t.nbytes for t in ins) or sum(t.nbytes for t in outs), self.ranks)
        # What is sent less what is expected, with a random weight for each pair: over all members, that adds up to 0.
        balance = sum(map(operator.mul, self._weights, sizes)) & BALANCE_MASK
        return self._start(function, call, ins[0], (balance, *arguments), async_op, pieces)

    def _start(
        self,
        function: Callable[..., Any],
        call: Call,
        sample: Tensor | None,
        arguments: tuple[Any, ...],
        async_op: bool,
        pieces: Sequence[Tensor] = (),
    ) -> Any:
        device = "cpu" if sample is None or sample.is_cpu else sample.device.type
        earlier = self._backlog.last
        if async_op and (earlier is not None or not self._cannot_block(device)):
            return self._backlog.submit(lambda: self._run(function, call, device, arguments, pieces))
        if earlier is not None:
            earlier.settle()
        result = self._run(function, call, device, arguments, pieces)
        return Work() if async_op else result

    def _cannot_block(self, device: str) -> bool:
        # An accelerator's stream belongs to the calling thread.
        if device != "cpu":
            return True
        # With every core busy, handing over to a thread costs milliseconds: more than waiting for the others does.
        with self._lock:
            return self._shared is not None and self._shared.all_arrive()

    def _run(self, function: Callable[..., Any], call: Call, device: str, arguments: Any, pieces: Any) -> Any:
        with self._lock:
            link = self._links.get(device)
            try:
                return function(link or self._connect(device, call), call, *arguments)
            except BaseException as error:
                self._fail(error, call, pieces)

    def _fail(self, error: BaseException, call: Call, pieces: Sequence[Tensor]) -> NoReturn:
        if not isinstance(error, Disagreement):
            if not isinstance(error, Refusal):
                self._give_up(error)
            raise error
        own = f"{signature.describe(call)} at {signature.site()}"
        if pieces:
            shapes = [str(list(piece.shape)) for piece in pieces]
            own += f", sending {' '.join(shapes[: self.size])} and expecting {' '.join(shapes[self.size :])}"
        # All members stopped at the same point, so the group stays usable.
        raise CommError(signature.disagreement_report(self.ranks, self.channel.gather(own, call))) from None

    def _connect(self, device: str, call: Call) -> Link:
        if self._broken:
            raise CommError(f"{self} cannot be used after its earlier failure: {self._broken}")
        self._check_process(call[0])
        if device == "cpu":
            self._shared = shared.connect(self.channel, call)
            link: Link = self._shared or NetworkLink(self.channel)
        elif device == "cuda":
            link = NetworkLink(self.channel, "nccl" if settings.nccl else "gloo")
        else:
            raise Refusal(f"{call[0]}: the tensor is on the {device} device. Move it to the CPU or to CUDA.")
        self._links[device] = link
        return link

    def _give_up(self, error: BaseException) -> None:
        """This member is out of step with the others for good: stop it from going on, and them from waiting."""
        if not self._broken:
            self._broken = str(error) if isinstance(error, CommError) else f"{type(error).__name__}: {error}"
            self._links, self._shared = {}, None
            self.channel.job.has_failed = True
            self.channel.job.wire.announce(f"left {self.channel.name}", self._broken)


_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()


def _disconnect_child() -> None:
    """A forked child that used its parent's segment would corrupt the parent's calls."""
    for group in _groups:
        group._links, group._shared = {}, None
        group._lock, group._backlog = threading.Lock(), Backlog(set())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disconnect_child)
