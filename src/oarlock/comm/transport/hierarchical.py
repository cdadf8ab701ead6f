"""Hierarchical collectives, for several ranks on each of several hosts: a value crosses to each other host once.

On every host but its own, a member has a *relay*. In a reduce-scatter the host's ranks reduce that member's piece
through shared memory, and the relay sends the result on through Gloo. An all-gather is the same route backwards, and an
all-reduce is one after the other. A host's ranks take turns to be relays, so hosts need not have as many ranks.
"""

import base64
import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.comm.control.channel import Channel
from oarlock.comm.pairing.signature import Call
from oarlock.comm.transport.base import COMBINE, Transport
from oarlock.comm.transport.c10d import C10dTransport
from oarlock.comm.transport.staging import as_bytes, flat, overlaps

_SMALL = 64 << 10  # bytes of all members together, up to which a step costs more than the traffic that it saves


class HierarchicalTransport(C10dTransport):
    name = "shared memory and gloo"

    def __init__(self, channel: Channel, hosts: Sequence[Sequence[int]], local: Transport | None) -> None:
        """`hosts` lists each host's members, in order. `local` joins this host's, unless this member is alone."""
        super().__init__(channel)
        me, self._hosts, self._local = channel.index, hosts, local
        self._host = next(host for host in hosts if me in host)
        remote, width = sorted(set(range(self._members)).difference(self._host)), len(self._host)
        # In each round, the host's i-th rank is the relay of the round's i-th member.
        self._rounds = [remote[start : start + width] for start in range(0, len(remote), width)]
        self._relayed = remote[self._host.index(me) :: width]
        self._relays = sorted(
            host[(me - sum(member < me for member in host)) % len(host)] for host in hosts if host is not self._host
        )

    def reduce_scatter(self, call: Call, checksum: int, out: Tensor, ins: Sequence[Tensor], op: str) -> None:
        self.barrier(call, checksum)
        self._reduce_scatter(call, flat(out), list(map(flat, ins)), op)

    def all_gather(self, call: Call, checksum: int, outs: Sequence[Tensor], tensor: Tensor) -> None:
        self.barrier(call, checksum)
        self._all_gather(call, list(map(flat, outs)), flat(tensor))

    def _reduce(self, call: Call, source: Tensor, target: Tensor, op: str) -> None:
        # Sums only: which of 0.0 and -0.0 is the larger depends on the processor, and all must get the same bits.
        if op == "sum" and 0 < source.nbytes * self._members <= _SMALL:
            self._sum_in_one_step(call, source, target)
            return
        self.barrier(call)
        if op == "sum" and len(self._hosts) == 2:
            self._sum_on_two_hosts(call, source, target)
            return
        pieces = target.tensor_split(self._members)
        self._reduce_scatter(call, pieces[self._channel.index], source.tensor_split(self._members), op)
        self._all_gather(call, pieces, pieces[self._channel.index])

    @torch.inference_mode()
    def _sum_in_one_step(self, call: Call, source: Tensor, target: Tensor) -> None:
        """The values travel in the messages by which members compare their calls, and each member adds them all."""
        # A copy, since a storage that NumPy has seen can never be resized.
        texts = self.gather_text(call, base64.b64encode(source.clone().numpy().data).decode())
        values = torch.frombuffer(bytearray().join(map(base64.b64decode, texts)), dtype=source.dtype)
        target.copy_(functools.reduce(torch.add, values.view(self._members, -1)))

    @torch.inference_mode()
    def _sum_on_two_hosts(self, call: Call, source: Tensor, target: Tensor) -> None:
        """The hosts swap their sums, a piece for each pair of ranks: the same bytes cross, in half the steps."""
        me, pairs = self._channel.index, list(zip(*self._hosts, strict=False))
        idle = len(self._host) - len(pairs)
        ins, outs = ([*whole.tensor_split(len(pairs)), *[whole[:0]] * idle] for whole in (source, target))
        own = outs[self._host.index(me)]
        self._reduce_locally(call, own, ins, "sum")
        partner = {member: own for pair in pairs if me in pair for member in pair if member != me}
        self._cross(call, theirs := torch.empty_like(own), partner, own, partner)
        torch.add(*((own, theirs) if self._host is self._hosts[0] else (theirs, own)), out=own)
        self._gather_locally(call, outs, own)

    @torch.inference_mode()
    def _reduce_scatter(self, call: Call, out: Tensor, ins: Sequence[Tensor], op: str) -> None:
        sent, rounds = self._by_round(ins)
        # The host's own pieces come last, since `out` may overlap any input.
        for relayed, pieces in [*rounds, (out, [ins[member] for member in self._host])]:
            self._reduce_locally(call, relayed, pieces, op)
        received = out.new_empty((len(self._relays), len(out)))
        self._cross(call, received, dict.fromkeys(self._relays, out), sent, {m: ins[m] for m in self._relayed})
        for piece in received:
            COMBINE[op](out, piece, out=out)

    @torch.inference_mode()
    def _all_gather(self, call: Call, outs: Sequence[Tensor], tensor: Tensor) -> None:
        received, rounds = self._by_round(outs)
        sent = tensor if len(self._relays) == 1 else torch.cat([tensor] * len(self._relays))
        self._cross(call, received, {m: outs[m] for m in self._relayed}, sent, dict.fromkeys(self._relays, tensor))
        # The host's own pieces come first, since `tensor` may overlap any output.
        for relayed, pieces in [(tensor, [outs[member] for member in self._host]), *rounds]:
            self._gather_locally(call, pieces, relayed)

    def _reduce_locally(self, call: Call, out: Tensor, ins: Sequence[Tensor], op: str) -> None:
        if self._local:
            self._local.reduce_scatter(call, 0, out, ins, op)
        else:
            _move(out, ins[0])

    def _gather_locally(self, call: Call, outs: Sequence[Tensor], tensor: Tensor) -> None:
        if self._local:
            self._local.all_gather(call, 0, outs, tensor)
        else:
            _move(outs[0], tensor)

    def _by_round(self, pieces: Sequence[Tensor]) -> tuple[Tensor, list[tuple[Tensor, list[Tensor]]]]:
        """A buffer for the pieces that this member relays; and for each round, its part of that and the pieces."""
        sizes = [len(pieces[member]) for member in self._relayed]
        buffer, nothing = pieces[0].new_empty(sum(sizes)), pieces[0].new_empty(0)
        parts = buffer.split_with_sizes(sizes + [0] * (len(self._rounds) - len(sizes)))
        padded = [[pieces[m] for m in each] + [nothing] * (len(self._host) - len(each)) for each in self._rounds]
        return buffer, list(zip(parts, padded, strict=True))

    def _cross(
        self, call: Call, received: Tensor, senders: dict[int, Tensor], sent: Tensor, receivers: dict[int, Tensor]
    ) -> None:
        """The buffers hold, in members' order, as many bytes for each as its tensor in the dict has."""
        sizes = [[side[m].nbytes if m in side else 0 for m in range(self._members)] for side in (senders, receivers)]
        self._run(call, "alltoall_base", dist.AllToAllOptions(), as_bytes(received), as_bytes(sent), *sizes)


def _move(target: Tensor, source: Tensor) -> None:
    if target.data_ptr() != source.data_ptr():
        target.copy_(source.clone() if overlaps(target, [source]) else source)
