"""Collectives through Gloo, between hosts.

Given calls that do not match, Gloo mixes up the data or aborts the process. So members first compare their calls over
the control plane, which also tells a rank whom it is waiting for.
"""

import ctypes
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import _torch
from oarlock.comm.control.channel import Channel
from oarlock.comm.control.job import EXITED
from oarlock.comm.control.watchdog import GRACE, POLL, Wait
from oarlock.comm.pairing.signature import Call, name_ranks
from oarlock.comm.settings import settings
from oarlock.comm.transport.base import COMBINE
from oarlock.comm.transport.staging import as_bytes, flat, overlaps
from oarlock.comm.transport.tcp import TcpTransport

OPS = {name: getattr(dist.ReduceOp, name.upper()) for name in ("sum", "avg", "max", "min")}
OPS["prod"] = dist.ReduceOp.PRODUCT
_SLICE = timedelta(seconds=POLL)
_LARGE_PIECE = 256 << 10  # bytes at which packing costs more than a call for each member


def keeping_nan(values: Tensor, op: str, reduce: Callable[[Tensor], None]) -> None:
    """The backends keep or drop a NaN by the order in which they compare, so its presence is reduced beside it."""
    if op not in ("max", "min") or not values.is_floating_point():
        reduce(values)
        return
    sign = 1 if op == "max" else -1
    reduce(both := torch.stack([values, values.isnan().to(values.dtype) * sign]))
    values.copy_(both[0].masked_fill_(both[1] == sign, torch.nan))


def backend_timeout(channel: Channel) -> timedelta:
    # Later than our own limit, whose message is the better one.
    return timedelta(seconds=(channel.timeout or settings.timeout) + 2 * GRACE)


class C10dTransport(TcpTransport):
    name = "gloo"

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._backend: Any = None
        self._work: Any = None
        channel.job.transports.add(self)

    def all_reduce(self, call: Call, source: Tensor, target: Tensor, op: str) -> None:
        self._reduce(call, flat(source), flat(target), op)

    def all_reduce_many(self, call: Call, tensors: Sequence[Tensor], op: str) -> None:
        joined = torch.cat(list(map(flat, tensors)))
        self._reduce(call, joined, joined, op)
        self._unpack(as_bytes(joined), tensors)

    def all_gather(self, call: Call, checksum: int, outs: Sequence[Tensor], tensor: Tensor) -> None:
        self.barrier(call, checksum)
        if not self._are_large(outs):
            self._exchange(call, outs, [tensor] * self._members)
            return
        own = outs[self._channel.index]
        in_place = own.data_ptr() == tensor.data_ptr()
        source = as_bytes(tensor).clone() if not in_place and overlaps(tensor, outs) else as_bytes(tensor)
        self._exchange_pairwise(call, outs, [source] * self._members)
        if not in_place:
            self._unpack(source, [own])

    def all_to_all(self, call: Call, checksum: int, outs: Sequence[Tensor], ins: Sequence[Tensor]) -> None:
        self.barrier(call, checksum)
        self._exchange(call, outs, ins)

    @torch.inference_mode()
    def reduce_scatter(self, call: Call, checksum: int, out: Tensor, ins: Sequence[Tensor], op: str) -> None:
        self.barrier(call, checksum)
        if self._are_large(ins):
            pieces, own = [out.new_empty(out.numel()) for _ in ins], self._channel.index
            if overlaps(out, ins):
                pieces[own].copy_(ins[own].data.view(-1))
            else:
                pieces[own], pieces[own == 0] = ins[own].data.view(-1), out.data.view(-1)
            self._exchange_pairwise(call, pieces, ins)
        else:
            pieces = list(out.new_empty((self._members, out.numel())))
            self._exchange(call, pieces, ins)
        combine = COMBINE[op]
        total = combine(pieces[0], pieces[1], out=out.data.view(-1))
        for piece in pieces[2:]:
            combine(total, piece, out=total)

    def broadcast(self, call: Call, tensor: Tensor, root: int) -> None:
        self.barrier(call)
        options = dist.BroadcastOptions()
        options.rootRank = root
        if tensor.numel():
            self._run(call, "broadcast", options, [as_bytes(tensor)])

    @torch.inference_mode()
    def _reduce(self, call: Call, source: Tensor, target: Tensor, op: str) -> None:
        """Both are flat, and are the same memory or do not overlap."""
        self.barrier(call)
        if not source.numel():
            return
        if target.data_ptr() != source.data_ptr():
            target.copy_(source)
        options = dist.AllreduceOptions()
        options.reduceOp = OPS[op]
        keeping_nan(target, op, lambda values: self._run(call, "allreduce", options, [values]))

    def _exchange(self, call: Call, outs: Sequence[Tensor], ins: Sequence[Tensor]) -> None:
        sent = torch.cat([as_bytes(tensor) for tensor in ins])
        sizes = [tensor.nbytes for tensor in outs]
        received = sent.new_empty(sum(sizes))
        self._run(call, "alltoall_base", dist.AllToAllOptions(), received, sent, sizes, [t.nbytes for t in ins])
        self._unpack(received, outs)

    def _are_large(self, pieces: Sequence[Tensor]) -> bool:
        """`pieces` must have the same sizes on every member."""
        return sum(piece.nbytes for piece in pieces) >= _LARGE_PIECE * self._members

    def _exchange_pairwise(self, call: Call, outs: Sequence[Tensor], ins: Sequence[Tensor]) -> None:
        """Straight from and into the tensors' own memory. This member's piece is left out."""
        members, own = self._members, self._channel.index
        for shift in range(1, members):
            ends = [(outs, (own - shift) % members), (ins, (own + shift) % members)]
            sizes = [[tensors[i].nbytes * (i == peer) for i in range(members)] for tensors, peer in ends]
            self._run(call, "alltoall_base", dist.AllToAllOptions(), *(as_bytes(t[peer]) for t, peer in ends), *sizes)

    @torch.inference_mode()
    def _unpack(self, packed: Tensor, tensors: Sequence[Tensor]) -> None:
        for tensor, piece in zip(tensors, packed.split([tensor.nbytes for tensor in tensors]), strict=True):
            as_bytes(tensor).copy_(piece)

    def _connect(self) -> Any:
        channel, timeout = self._channel, backend_timeout(self._channel)
        # A wait holds its connection to the store, so groups that connect at once, in different orders, need one each.
        connection = channel.job.store.clone()  # type: ignore[attr-defined]
        store = dist.PrefixStore(f"{self.name}/{channel.name}", connection)
        gloo: Any = dist.ProcessGroupGloo
        if os.environ.get("GLOO_SOCKET_IFNAME"):
            return gloo(store, channel.index, self._members, timeout)
        # Left alone, Gloo listens where the host's name resolves: loopback on many hosts, the network on others.
        return gloo(store, channel.index, self._members, _torch.distributed.gloo_options(channel.job.address, timeout))

    def _run(self, call: Call, method: str, options: Any, *arguments: Any) -> None:
        options.timeout = backend_timeout(self._channel)
        others = self._channel.others
        with self._channel.wait(call) as wait:
            if self._backend is None:
                wait.check(others)  # connecting cannot be interrupted
            try:
                self._backend = self._backend or self._connect()
                self._work = getattr(self._backend, method)(*arguments, options)
            except RuntimeError as error:
                self._explain(wait, error)
            while not self._finishes_soon():
                wait.check_time(others, blocked=False)
            try:
                self._work.wait()
            except RuntimeError as error:
                self._explain(wait, error)
            self._work = None

    def _finishes_soon(self) -> bool:
        try:
            return self._work.wait(_SLICE)
        except RuntimeError:
            return self._work.is_completed()

    def _explain(self, wait: Wait, error: Exception) -> NoReturn:
        """Gloo knows an address at most. The control plane will have the rank and the reason in a moment."""
        deadline, others, job = time.monotonic() + 2 * GRACE, self._channel.others, self._channel.job
        while time.monotonic() < deadline:
            time.sleep(POLL)
            wait.raise_for([rank for rank in wait.failed(others) if job.exit_reason(rank) != EXITED])
        wait.raise_for(wait.failed(others))
        raise wait.error(f"the connection to {name_ranks(others)} failed: {error}")

    def close(self) -> None:
        """End the backend's threads now: one that frees a tensor while Python shuts down aborts the process."""
        if self._backend is None:
            return
        if os.getpid() != self._channel.job.pid or (self._work is not None and not self._work.is_completed()):
            # The destructor would wait for threads that a forked child lacks, or for the timeout. Never run it.
            # The work is kept too, or Gloo's thread would free its tensors when it gives up.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._backend, self._work)))
        self._backend = self._work = None

    __del__ = close
