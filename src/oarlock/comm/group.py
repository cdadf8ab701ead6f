"""A set of ranks that communicate, and the collectives among them.

Methods take tensors of any strides and dtype, in any grad mode, and are invisible to autograd. Members are addressed by
their index in `ranks`. With `async_op=True` a method returns a `Work`, and never blocks on another rank.
"""

import json
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.comm import calls, operations, shared
from oarlock.comm.calls import Call, Disagreement
from oarlock.comm.channel import Channel
from oarlock.comm.job import Job
from oarlock.comm.network import NetworkLink
from oarlock.comm.operations import Link
from oarlock.comm.protocol import BALANCE_MASK
from oarlock.comm.recording import active, note_collective
from oarlock.comm.settings import settings
from oarlock.comm.staging import blank, check_reduction, write
from oarlock.comm.work import Backlog, Work
from oarlock.errors import CommError

_ARRIVAL = 200_000  # nanoseconds for which an asynchronous call waits to see if it can spare itself a thread
_JSON: Call = ("gather_json", "", None, None)
_BARRIER: Call = ("barrier", "", None, None)
_numel = Tensor.numel


class Group:
    def __init__(
        self, job: Job | None, rank: int, ranks: tuple[int, ...], name: str, timeout: float | None = None
    ) -> None:
        """Members must give the same `ranks` and `name`. They connect in their first call."""
        self.ranks, self.size = ranks, len(ranks)
        self.index = ranks.index(rank) if rank in ranks else -1
        self._links: dict[str, Link] = {}
        self._lock = threading.Lock()
        self._broken: str | None = None
        if job is not None and self.index >= 0:
            self.channel = Channel(job, ranks, f"{name}:{calls.digest(str(ranks)):x}", timeout)
            self._backlog = Backlog(job.unfinished)
            # Sizes that differ by member are checked through one number: see `_balance`.
            self._weights = [calls.digest(f"{rank}>{other}") | 1 for other in ranks]
            self._weights += [-(calls.digest(f"{other}>{rank}") | 1) for other in ranks]

    def __repr__(self) -> str:
        return f"Group(ranks={list(self.ranks)})"

    @property
    def transport(self) -> str | None:
        """What carries CPU tensors: "shared memory" or "gloo". None before the first call."""
        return self._links["cpu"].name if "cpu" in self._links else None

    def summed(self, tensor: Tensor, op: str = "sum") -> Tensor:
        """The reduction of every member's `tensor`, as a new contiguous tensor with the same bits on each."""
        result = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        self._all_reduce(tensor, result, op, False)
        return result

    def all_reduce_(self, tensor: Tensor, op: str = "sum", async_op: bool = False) -> Work | None:
        return self._all_reduce(tensor, tensor, op, async_op)

    def _all_reduce(self, source: Tensor, target: Tensor, op: str, async_op: bool) -> Work | None:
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
        self, outs: Sequence[Tensor], tensor: Tensor, async_op: bool = False, shapes: Any = None
    ) -> Work | None:
        """`outs[i]` receives member i's `tensor`. Element counts must match, and `shapes` be equal on all members."""
        call = ("all_gather", "", self._dtype("all_gather", [tensor, *outs]), shapes)
        sizes = [tensor.numel()] * self.size, [*map(_numel, outs)]
        return self._pieces(operations.all_gather, call, sizes, outs, [tensor], (list(outs), tensor), async_op)

    def reduce_scatter_into(
        self,
        out: Tensor,
        ins: Sequence[Tensor],
        op: str = "sum",
        async_op: bool = False,
        shapes: Any = None,
        name: str = "reduce_scatter",
        detail: str = "",
    ) -> Work | None:
        """Member i's `out` receives the reduction of every member's `ins[i]`."""
        call = (name, op + detail, self._dtype(name, [out, *ins]), shapes)
        check_reduction(name, out.dtype, op)
        sizes = [*map(_numel, ins)], [out.numel()] * self.size
        return self._pieces(operations.reduce_scatter, call, sizes, [out], ins, (out, list(ins), op), async_op)

    def all_to_all_into(
        self,
        outs: Sequence[Tensor],
        ins: Sequence[Tensor],
        async_op: bool = False,
        shapes: Any = None,
        name: str = "all_to_all",
        detail: str = "",
    ) -> Work | None:
        """`ins[i]` goes to member i, and `outs[i]` comes from it. Element counts must match."""
        call = (name, detail, self._dtype(name, [*ins, *outs]), shapes)
        sizes = [*map(_numel, ins)], [*map(_numel, outs)]
        return self._pieces(operations.all_to_all, call, sizes, outs, ins, (list(outs), list(ins)), async_op)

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

    def _pieces(
        self,
        function: Callable[..., None],
        call: Call,
        sizes: tuple[list[int], list[int]],
        outs: Sequence[Tensor],
        ins: Sequence[Tensor],
        arguments: tuple[Any, ...],
        async_op: bool,
    ) -> Work | None:
        """Start a collective in which this member sends `sizes[0][i]` elements to member i, and gets `sizes[1][i]`."""
        for counts in sizes:
            if len(counts) != self.size:
                raise CommError(f"{call[0]}: the list has {len(counts)} tensors. Give one for each rank of {self}.")
        if self.size == 1:
            if sizes[0] != sizes[1]:
                raise CommError(f"{call[0]}: the input has {sizes[0][0]} elements, and the output {sizes[1][0]}.")
            return self._alone(outs, ins, async_op)
        if active:
            note_collective(call[0], sum(t.nbytes for t in ins) or sum(t.nbytes for t in outs), self.ranks)
        return self._start(function, call, ins[0], (self._balance(sizes), *arguments), async_op, sizes)

    def _balance(self, sizes: tuple[list[int], list[int]]) -> int:
        """What is sent less what is expected, with a random weight for each pair: members' balances add up to zero."""
        return sum(map(operator.mul, self._weights, sizes[0] + sizes[1])) & BALANCE_MASK

    def _start(
        self,
        function: Callable[..., Any],
        call: Call,
        sample: Tensor | None,
        arguments: tuple[Any, ...],
        async_op: bool,
        sizes: Any = None,
    ) -> Any:
        device = "cpu" if sample is None or sample.is_cpu else sample.device.type
        earlier = self._backlog.last
        if async_op and (earlier is not None or not self._cannot_block(device)):
            return self._backlog.submit(lambda: self._run(function, call, device, arguments, sizes))
        if earlier is not None:
            earlier.settle()
        result = self._run(function, call, device, arguments, sizes)
        return Work() if async_op else result

    def _cannot_block(self, device: str) -> bool:
        # An accelerator's stream belongs to the calling thread.
        if device != "cpu":
            return True
        with self._lock:
            return device in self._links and self._links[device].all_arrive(_ARRIVAL)

    def _run(self, function: Callable[..., Any], call: Call, device: str, arguments: Any, sizes: Any) -> Any:
        with self._lock:
            link = self._links.get(device)
            try:
                return function(link or self._connect(device, call), call, *arguments)
            except Disagreement:
                pass
            except BaseException as error:
                self._give_up(error)
                raise
            own = f"{calls.describe(call)} at {calls.site()}"
            if sizes:
                own += f", sending {sizes[0]} elements and expecting {sizes[1]}"
            # All members stopped at the same point, so the group stays usable.
            raise CommError(calls.disagreement_report(self.ranks, self.channel.gather(own, call)))

    def _connect(self, device: str, call: Call) -> Link:
        if self._broken:
            raise CommError(f"{self} cannot be used after its earlier failure: {self._broken}")
        if os.getpid() != self.channel.job.pid:
            raise CommError(f"{call[0]} was called in a forked child of a rank. Only the rank itself can communicate.")
        if device == "cpu":
            link: Link = shared.connect(self.channel, call) or NetworkLink(self.channel)
        elif device == "cuda":
            link = NetworkLink(self.channel, "nccl" if settings.nccl else "gloo")
        else:
            raise CommError(f"{call[0]}: the tensor is on the {device} device. Move it to the CPU or to CUDA.")
        self._links[device] = link
        return link

    def _give_up(self, error: BaseException) -> None:
        """This member is out of step with the others for good: stop it from going on, and them from waiting."""
        if not self._broken and os.getpid() == self.channel.job.pid:
            self._broken = str(error) if isinstance(error, CommError) else f"{type(error).__name__}: {error}"
            self._links.clear()
            self.channel.job.wire.announce(f"left {self.channel.name}", self._broken)
