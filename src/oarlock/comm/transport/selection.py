"""Choose the transport of a group's collectives. Every member must come to the same choice."""

from oarlock.comm.control.channel import Channel
from oarlock.comm.pairing.signature import Call, LocalError
from oarlock.comm.settings import settings
from oarlock.comm.transport.base import Transport
from oarlock.comm.transport.c10d import C10dTransport
from oarlock.comm.transport.shm import transport as shm


def connect(channel: Channel, device: str, call: Call) -> Transport:
    """All members call this, in their first collective on a type of device."""
    if device == "cpu":
        return shm.connect(channel, call) or C10dTransport(channel)
    if device == "cuda":
        return C10dTransport(channel, "nccl" if settings.nccl else "gloo")
    raise LocalError(f"{call[0]}: the tensor is on the {device} device. Move it to the CPU or to CUDA.")
