"""What the transports of GPU tensors share: members agree on each call on the host, and no one waits for a device."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.comm.control.channel import Channel
from oarlock.comm.pairing import sketches
from oarlock.comm.pairing.signature import Call, LocalError, Mismatch
from oarlock.comm.transport.base import CHECKSUM_MASK, Transport
from oarlock.comm.transport.staging import write
from oarlock.comm.transport.tcp import TcpTransport
from oarlock.comm.work import Work

COMPARING = "comparing plain operands"
_SKETCHES: Call = (COMPARING, "", None, None)


class DeviceTransport(TcpTransport):
    """Its collectives are reached through `launch`, which has compared the call already."""

    def __init__(self, channel: Channel, host: Transport, device: torch.device) -> None:
        super().__init__(channel)
        self._host, self._device = host, device
        self._ledger = sketches.Ledger(channel.ranks, channel.index)

    def launch(
        self, call: Call, checksum: int, tensors: Sequence[Tensor], run: Callable[[], None], async_op: bool
    ) -> Work | None:
        if tensors[0].device != self._device:
            raise LocalError(
                f"{call[0]}: the tensor is on {tensors[0].device}, and this rank has communicated from {self._device}."
                " A rank uses one GPU: put its tensors on ol.device()."
            )
        self.agree(call, checksum)
        return self._enqueue(run, tensors, async_op)

    def agree(self, call: Call, checksum: int) -> None:
        """Compare the call, hear what any member's sketches have shown, and share the new ones."""
        own = f"{checksum} {self._ledger.news()} {sketches.complaint(wait=False)}"
        checksums, news, found = zip(*(text.split(" ", 2) for text in self._host.gather_text(call, own)), strict=True)
        if sum(map(int, checksums)) & CHECKSUM_MASK:
            raise Mismatch
        if any(found):
            sketches.fail(next(filter(None, found)))

        def gather_json(value: Any) -> list[Any]:
            return list(map(json.loads, self._host.gather_text(_SKETCHES, json.dumps(value))))

        def all_gather(outs: Sequence[Tensor], own: Tensor) -> None:
            self._enqueue(lambda: self.all_gather(_SKETCHES, 0, outs, own), (), False)

        self._ledger.settle(news, self._device, gather_json, all_gather)

    def _enqueue(self, run: Callable[[], None], tensors: Sequence[Tensor], async_op: bool) -> Work | None:
        run()
        return Work() if async_op else None


class StagedTransport(DeviceTransport):
    """Through the host's memory and its transport, for ranks that share a GPU, which NCCL refuses."""

    name = "staged"

    def __init__(self, channel: Channel, host: Transport, device: torch.device) -> None:
        super().__init__(channel, host, device)
        self.reduces = host.reduces

    def all_reduce(self, call: Call, source: Tensor, target: Tensor, op: str) -> None:
        self._host.all_reduce(call, staged := _fetched(source), staged, op)
        write(target, staged)

    def all_gather(self, call: Call, checksum: int, outs: Sequence[Tensor], tensor: Tensor) -> None:
        self._host.all_gather(call, 0, staged := list(map(_room_for, outs)), _fetched(tensor))
        _deliver(outs, staged)

    def all_to_all(self, call: Call, checksum: int, outs: Sequence[Tensor], ins: Sequence[Tensor]) -> None:
        self._host.all_to_all(call, 0, staged := list(map(_room_for, outs)), list(map(_fetched, ins)))
        _deliver(outs, staged)

    def reduce_scatter(self, call: Call, checksum: int, out: Tensor, ins: Sequence[Tensor], op: str) -> None:
        self._host.reduce_scatter(call, 0, staged := _room_for(out), list(map(_fetched, ins)), op)
        write(out, staged)

    def broadcast(self, call: Call, tensor: Tensor, root: int) -> None:
        is_root = root == self._channel.index
        self._host.broadcast(call, staged := _fetched(tensor) if is_root else _room_for(tensor), root)
        if not is_root:
            write(tensor, staged)


def _room_for(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _fetched(tensor: Tensor) -> Tensor:
    return _room_for(tensor).copy_(tensor.detach())


def _deliver(outs: Sequence[Tensor], staged: Sequence[Tensor]) -> None:
    for out, value in zip(outs, staged, strict=True):
        write(out, value)
