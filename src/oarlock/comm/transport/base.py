"""The interface that every transport has: `send` and `recv`, and collectives that are built on them by default.

Tensors are dense (see `staging`), and a group makes one collective call at a time. Each collective starts by comparing
`call` and `checksum` among the members, and raises `Mismatch` on all of them before any output is written.
"""

import abc
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.comm.control.channel import Channel
from oarlock.comm.pairing.signature import Call, Mismatch, signature
from oarlock.comm.transport.staging import blank, write

CHECKSUM_MASK = (1 << 63) - 1
COMBINE: dict[str, Any] = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}
_TAG = "collective"  # users' tags are numbers


class Transport(abc.ABC):
    """A subclass must write `send` and `recv`, and overrides the collectives that it can do faster."""

    name: str
    reduces = frozenset((t, op) for t in (torch.float32, torch.float64, torch.int32, torch.int64) for op in COMBINE)
    """The dtypes and reductions that it is given. A subclass may add to them; the others are widened to these."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._members = channel, len(channel.ranks)

    @abc.abstractmethod
    def send(self, tensor: Tensor, dst: int, tag: int | str, async_op: bool) -> Any:
        """Send a tensor of any strides to the global rank `dst`. Returns a `Work` if `async_op`."""

    @abc.abstractmethod
    def recv(self, tensor: Tensor, src: int | None, tag: int | str, async_op: bool, exact: bool) -> Any:
        """Returns the sender's rank, or a `Work` of it. Shapes must match if `exact`, and otherwise element counts."""

    def barrier(self, call: Call, checksum: int = 0) -> None:
        signatures, checksums = zip(*self._channel.gather([signature(call), checksum], call), strict=True)
        if len(set(signatures)) > 1 or sum(checksums) & CHECKSUM_MASK:
            raise Mismatch

    def gather_text(self, call: Call, text: str) -> list[str]:
        signatures, texts = zip(*self._channel.gather([signature(call), text], call), strict=True)
        if len(set(signatures)) > 1:
            raise Mismatch
        return list(texts)

    def all_to_all(self, call: Call, checksum: int, outs: Sequence[Tensor], ins: Sequence[Tensor]) -> None:
        self.barrier(call, checksum)
        # Copied, because an output may overlap an input that is still being sent.
        copies = {rank: tensor.detach().clone() for rank, tensor in zip(self._channel.ranks, ins, strict=True)}
        sends = [self.send(copies[rank], rank, _TAG, True) for rank in self._channel.others]
        for rank, out in zip(self._channel.ranks, outs, strict=True):
            if rank == self._channel.job.rank:
                write(out, copies[rank])
            else:
                self.recv(out, rank, _TAG, False, False)
        for work in sends:
            work.wait()

    def all_gather(self, call: Call, checksum: int, outs: Sequence[Tensor], tensor: Tensor) -> None:
        self.all_to_all(call, checksum, outs, [tensor] * self._members)

    def reduce_scatter(self, call: Call, checksum: int, out: Tensor, ins: Sequence[Tensor], op: str) -> None:
        pieces = [blank(out) for _ in ins]
        self.all_to_all(call, checksum, pieces, ins)
        write(out, functools.reduce(COMBINE[op], pieces))

    def broadcast(self, call: Call, tensor: Tensor, root: int) -> None:
        nothing = tensor.new_empty(0)
        outs = [tensor if member == root else nothing for member in range(self._members)]
        self.all_gather(call, 0, outs, outs[self._channel.index])

    def all_reduce(self, call: Call, source: Tensor, target: Tensor, op: str) -> None:
        self.reduce_scatter(call, 0, target, [source] * self._members, op)

    def all_reduce_many(self, call: Call, tensors: Sequence[Tensor], op: str) -> None:
        for tensor in tensors:
            self.all_reduce(call, tensor, tensor, op)

    def all_reduce_again(self, source: Tensor, target: Tensor, op: str) -> bool:
        """A fast path for a call like an earlier one, which skips the group's checks. False if it did nothing."""
        return False

    def all_arrive(self) -> bool:
        """Whether every member is known to start its next call in a moment, so that the call cannot block."""
        return False
