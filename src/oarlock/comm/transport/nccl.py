"""Collectives of GPU tensors through NCCL, on the caller's stream, or on one of the group's own if asynchronous.

Given calls that do not match, NCCL hangs or mixes up the data, so none reaches it before the hosts have compared it.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import _torch
from oarlock.comm.control.channel import Channel
from oarlock.comm.control.job import EXITED, Job
from oarlock.comm.control.watchdog import NCCL_WATCHER
from oarlock.comm.pairing.signature import Call
from oarlock.comm.settings import settings
from oarlock.comm.transport.base import Transport
from oarlock.comm.transport.c10d import OPS, backend_timeout, keeping_nan
from oarlock.comm.transport.device import DeviceTransport
from oarlock.comm.transport.staging import as_bytes, flat, joined, overlaps
from oarlock.comm.work import StreamWork, Work

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_STUCK = 5.0  # seconds for which a call may outlast a member that has failed


class Communicator:
    """One ProcessGroupNCCL. Its ranks make their calls in one order, and connect in the first."""

    def __init__(self, channel: Channel, name: str, ranks: tuple[int, ...], device: torch.device) -> None:
        job = self._job = channel.job
        self.name, self.ranks, self._device = f"nccl/{channel.name}/{name}", ranks, device
        # A wait holds its connection to the store, so groups that connect at once need one each.
        store = dist.PrefixStore(self.name, job.store.clone())  # type: ignore[attr-defined]
        self.backend = _torch.distributed.make_nccl(store, ranks, job.rank, self.name, backend_timeout(channel))
        self._last: tuple[torch.Stream, torch.Event] | None = None
        self._is_calling = False
        job.transports.add(self)
        _watch(job, self)

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[torch.Event]:
        """For calls on the current stream. Gives the event of their end. Two must not run at once, on any streams."""
        stream, done = torch.accelerator.current_stream(self._device), torch.Event(self._device)
        if self._last is not None and self._last[0] != stream:
            stream.wait_event(self._last[1])
        self._is_calling = True
        try:
            yield done
        finally:
            done.record(stream)
            self._last, self._is_calling = (stream, done), False

    def is_busy(self) -> bool:
        return self.backend is not None and (self._is_calling or not (self._last is None or self._last[1].query()))

    def failure(self) -> str | None:
        reasons = {rank: self._job.exit_reason(rank) for rank in self.ranks if rank != self._job.rank}
        return next((f"rank {rank} {why}" for rank, why in reasons.items() if why not in (None, EXITED)), None)

    def close(self) -> None:
        """A shutdown lets the calls under way finish, for which all members must be well."""
        if self.backend is not None and os.getpid() == self._job.pid:
            self._is_calling = True
            self.backend.abort() if self._job.has_failed or self.failure() else self.backend.shutdown()
            self.backend = None


_watched: "weakref.WeakKeyDictionary[Job, list[Communicator]]" = weakref.WeakKeyDictionary()


def _watch(job: Job, communicator: Communicator) -> None:
    if job not in _watched:
        threading.Thread(
            target=_end_if_stuck, args=(_watched.setdefault(job, []),), name=NCCL_WATCHER, daemon=True
        ).start()
    _watched[job].append(communicator)


def _end_if_stuck(communicators: list[Communicator]) -> None:
    """A kernel waits for a dead rank for ever, and so does whatever reads its result, where no error can be raised.

    Aborting it would let the program read a result that was never written, so the process ends, as in torch.
    """
    stuck_for = 0.0
    while True:
        time.sleep(0.5)
        failure = next((why for each in communicators if (why := each.failure()) and each.is_busy()), None)
        if failure and stuck_for >= _STUCK:
            settings.say(f"{failure}\nThis rank was in the middle of a call to NCCL with it, and cannot go on.")
            os._exit(1)
        stuck_for = stuck_for + 0.5 if failure else 0.0


def wire(tensor: Tensor) -> Tensor:
    """A dense tensor as NCCL takes it, which knows few dtypes."""
    return flat(tensor) if tensor.dtype in _FLOATS else as_bytes(tensor)


class NcclTransport(DeviceTransport):
    name = "nccl"
    reduces = Transport.reduces | {(dtype, op) for dtype in _FLOATS for op in OPS}

    def __init__(self, channel: Channel, host: Transport, device: torch.device) -> None:
        super().__init__(channel, host, device)
        self._nccl = Communicator(channel, "all", channel.ranks, device)
        self._stream = torch.Stream(device, priority=-1)
        self._under_way: list[StreamWork] = []

    def _enqueue(self, run: Callable[[], None], tensors: Sequence[Tensor], async_op: bool) -> Work | None:
        # A handle that is dropped must not take its tensors' memory with it.
        self._under_way = [work for work in self._under_way if work.holds_tensors()]
        if not async_op:
            with self._nccl.in_turn():
                run()
            return None
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with self._stream, self._nccl.in_turn() as done:
            run()
        self._under_way.append(work := StreamWork(done, tensors))
        return work

    def _run(self, method: Callable[..., Any], options: Any, *arguments: Any) -> None:
        # So torch uses the current stream, and returns nothing. For uneven pieces it still uses its own.
        options.asyncOp = False
        if (work := method(*arguments, options)) is not None:
            work.wait()  # the stream does, and not the host

    @torch.inference_mode()
    def all_reduce(self, call: Call, source: Tensor, target: Tensor, op: str) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = OPS[op]
        if target is not source:
            flat(target).copy_(flat(source))
        if target.numel():
            keeping_nan(flat(target), op, lambda values: self._run(self._nccl.backend.allreduce, options, [values]))

    @torch.inference_mode()
    def all_reduce_many(self, call: Call, tensors: Sequence[Tensor], op: str) -> None:
        pieces = list(map(flat, tensors))
        self.all_reduce(call, whole := torch.cat(pieces), whole, op)
        _torch.devices.copy_each(pieces, whole.split(list(map(len, pieces))))

    def broadcast(self, call: Call, tensor: Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        if tensor.numel():
            self._run(self._nccl.backend.broadcast, options, [wire(tensor)])

    @torch.inference_mode()
    def all_gather(self, call: Call, checksum: int, outs: Sequence[Tensor], tensor: Tensor) -> None:
        outs, source, backend = list(map(wire, outs)), wire(tensor), self._nccl.backend
        if source.data_ptr() != outs[self._channel.index].data_ptr() and overlaps(source, outs):
            source = source.clone()
        if (whole := joined(outs)) is None:
            self._run(backend.allgather, _torch.distributed.AllgatherOptions(), [outs], [source])
        elif whole.numel():
            self._run(_torch.distributed.gather_into_one(backend), _torch.distributed.AllgatherOptions(), whole, source)

    @torch.inference_mode()
    def reduce_scatter(self, call: Call, checksum: int, out: Tensor, ins: Sequence[Tensor], op: str) -> None:
        if op in ("max", "min") and out.is_floating_point():  # NCCL may drop a NaN
            super().reduce_scatter(call, checksum, out, ins, op)
            return
        options, backend, ins = dist.ReduceScatterOptions(), self._nccl.backend, list(map(flat, ins))
        options.reduceOp = OPS[op]
        result = out.new_empty(out.numel()) if (is_shared := overlaps(out, ins)) else flat(out)
        if (whole := joined(ins)) is None:
            self._run(backend.reduce_scatter, options, [result], [ins])
        elif whole.numel():
            self._run(_torch.distributed.scatter_from_one(backend), options, result, whole)
        if is_shared:
            flat(out).copy_(result)

    @torch.inference_mode()
    def all_to_all(self, call: Call, checksum: int, outs: Sequence[Tensor], ins: Sequence[Tensor]) -> None:
        sent = [wire(tensor).clone() if overlaps(tensor, outs) else wire(tensor) for tensor in ins]
        self._run(self._nccl.backend.alltoall, dist.AllToAllOptions(), list(map(wire, outs)), sent)
