"""`send` and `recv`, as letters on the wire.

A send finishes once its bytes are on their way, so two ranks may both send before they receive. The receiver holds
letters until they are asked for; a sender that gets more than a window ahead waits, which bounds that memory.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from oarlock.comm import signature
from oarlock.comm.control.channel import Channel
from oarlock.comm.signature import Call
from oarlock.comm.transport.gloo import as_bytes
from oarlock.comm.transport.staging import dense, write
from oarlock.comm.work import Backlog, Work
from oarlock.errors import CommError

_WINDOW = 64 << 20
_ENVELOPE = 512  # bytes that a held letter costs beyond its data


class Mail:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._job, self._wire = channel, channel.job, channel.job.wire
        self._backlogs: dict[Hashable, Backlog] = {}

    def send(self, tensor: Tensor, dst: int, tag: int, async_op: bool) -> Any:
        call = ("send", f"dst={dst}" + (f", tag={tag}" if tag else ""), tensor.dtype, tensor.shape)
        note = [str(tensor.dtype), list(tensor.shape), f"{signature.describe(call)} at {signature.site()}"]
        data = memoryview(as_bytes(dense(tensor).detach().cpu()).numpy())  # type: ignore[arg-type]
        peer = self._wire.peers[dst]

        def post() -> None:
            with self._channel.wait(call, collective=False) as wait:
                self._job.meet([dst], wait)
                wait.check([dst])
                self._wire.post(dst, self._topic(tag), note, data, lambda: wait.check([dst]))
            with self._wire.changed:
                peer.bytes_sent += len(data) + _ENVELOPE

        def await_room() -> None:
            if posted is not None:
                posted.wait()
            with self._channel.wait(call, collective=False) as wait:
                wait.until(lambda: peer.bytes_sent - peer.facts.get("taken", 0) <= _WINDOW or None, [dst])

        posted = self._in_turn(dst, post, async_op, not peer.sockets)
        if posted is None:
            return await_room()
        # Later letters must not queue behind this wait: the receiver may want them first.
        crowded = not posted.is_completed() or peer.bytes_sent - peer.facts.get("taken", 0) > _WINDOW
        return self._in_turn((dst, "room"), await_room, True, crowded)

    def recv(self, tensor: Tensor, src: int | None, tag: int, async_op: bool, exact: bool) -> Any:
        """Gives the sender's rank. Shapes must match if `exact`, and otherwise element counts."""
        call = ("recv", f"src={src}" + (f", tag={tag}" if tag else ""), tensor.dtype, tensor.shape)
        senders, topic = self._channel.others if src is None else [src], self._topic(tag)

        def take() -> Any:
            return next(((rank, *letter) for rank in senders if (letter := self._wire.take(rank, topic))), None)

        def receive() -> int:
            with self._channel.wait(call, collective=False) as wait:
                if src is not None:
                    self._job.meet(senders, wait)
                rank, note, data = wait.until(take, senders, any_one=src is None)
            self._acknowledge(rank, len(data))
            self._deliver(call, tensor, rank, note, data, exact)
            return rank

        arrived = any(topic in self._wire.peers[rank].letters for rank in senders)
        return self._in_turn((src, tag), receive, async_op, not arrived)

    def _topic(self, tag: int) -> str:
        return f"{self._channel.name}>{tag}"

    def _in_turn(self, key: Hashable, function: Callable[[], Any], async_op: bool, may_block: bool) -> Any:
        """Run `function` after earlier ones of the same key, in the background if it must not block."""
        backlog = self._backlogs.get(key)
        earlier = backlog.last if backlog else None
        if async_op and (may_block or earlier):
            if backlog is None:
                self._backlogs = {key: other for key, other in self._backlogs.items() if other.last}
                backlog = self._backlogs[key] = Backlog(self._job.unfinished)
            return backlog.submit(function)
        if earlier:
            earlier.settle()
        return Work(function()) if async_op else function()

    def _acknowledge(self, rank: int, size: int) -> None:
        peer = self._wire.peers[rank]
        with self._wire.changed:
            before, peer.bytes_taken = peer.bytes_taken, peer.bytes_taken + size + _ENVELOPE
        if before // (_WINDOW // 4) != peer.bytes_taken // (_WINDOW // 4):
            self._wire.tell(rank, "taken", peer.bytes_taken)

    def _deliver(self, call: Call, tensor: Tensor, rank: int, note: Any, data: bytearray, exact: bool) -> None:
        dtype, shape, theirs = note
        fits = (
            signature.outline(shape) == signature.outline(tensor.shape) if exact else math.prod(shape) == tensor.numel()
        )
        if dtype != str(tensor.dtype) or not fits:
            ours = f"{signature.describe(call)} at {signature.site()}"
            raise CommError(signature.disagreement_report([rank, self._job.rank], [theirs, ours]))
        if data:
            write(tensor, torch.frombuffer(data, dtype=tensor.dtype))
