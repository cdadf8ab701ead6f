"""Choose the transport of a group's collectives. Every member must come to the same choice."""

import torch

from oarlock.comm import devices
from oarlock.comm.control.channel import Channel
from oarlock.comm.pairing.signature import Call
from oarlock.comm.settings import settings
from oarlock.comm.transport.base import Transport
from oarlock.comm.transport.c10d import C10dTransport
from oarlock.comm.transport.device import DeviceTransport, StagedTransport
from oarlock.comm.transport.hierarchical import HierarchicalTransport
from oarlock.comm.transport.nccl import NcclTransport
from oarlock.comm.transport.shm import transport as shm


def connect(channel: Channel, call: Call) -> Transport:
    """All members call this, in their first collective."""
    names = channel.gather(channel.job.host if settings.shared_memory else None, call)
    hosts = [[member for member, name in enumerate(names) if name == host] for host in dict.fromkeys(names)]
    if None in names or len(hosts) == len(names):
        return C10dTransport(channel)
    if len(hosts) == 1:
        return shm.connect(channel, call) or C10dTransport(channel)
    neighbours = tuple(rank for rank, name in zip(channel.ranks, names, strict=True) if name == channel.job.host)
    local = shm.connect(channel.part(neighbours), call) if len(neighbours) > 1 else None
    if all(channel.gather(local is not None or len(neighbours) == 1, call)):
        return HierarchicalTransport(channel, hosts, local)
    return C10dTransport(channel)


def connect_device(channel: Channel, host: Transport, device: torch.device, call: Call) -> DeviceTransport:
    """All members call this, in their first collective on a type of device."""
    cards = host.gather_text(call, devices.card_for_nccl(device) or "")
    kind = NcclTransport if all(cards) and len(set(cards)) == len(cards) else StagedTransport
    return kind(channel, host, device)
