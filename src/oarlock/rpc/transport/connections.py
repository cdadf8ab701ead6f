"""Join a job, and link this worker to every worker in it."""

import contextlib
import os
from typing import TYPE_CHECKING

from oarlock.rpc.errors import RpcValueError
from oarlock.rpc.options import RpcBackendOptions, WorkerInfo
from oarlock.rpc.serialize.pickler import this_script
from oarlock.rpc.transport import unix
from oarlock.rpc.transport.link import Link
from oarlock.rpc.transport.pool import Pool
from oarlock.rpc.transport.rendezvous import Card, Job, host_identity

if TYPE_CHECKING:
    from oarlock.rpc.transport.zeromq import Network


class Mesh:
    """`links[rank]` carries this worker's calls to `rank`. Calls to itself come out of `own_end`."""

    def __init__(self, name: str, job: Job, pool: Pool, options: RpcBackendOptions) -> None:
        self.network: Network | None = None
        self.job = job
        limit = int(min(options.max_message_bytes, 1 << 62))
        links: dict[int, Link] = {}
        with contextlib.closing(unix.Door()) as door, contextlib.ExitStack() as on_failure:
            on_failure.callback(job.leave_store)  # or the error's frames would keep it, and a retry would meet there
            job.meet(Card(job.rank, job.world_size, name, _host(job), door.address, job.ip, *this_script(), limit))
            self.cards = job.cards
            limits = [min(limit, card.limit) for card in self.cards]
            near = [card.rank for card in self.cards if card.host == self.cards[job.rank].host]
            self.workers = [WorkerInfo(card.name, card.rank) for card in self.cards]
            if len(near) < job.world_size:
                from oarlock.rpc.transport import zeromq

                self.network = zeromq.Network(job, pool, options.heartbeat_timeout)
                on_failure.callback(self.network.close)
                ports = job.share_port(self.network.port)
                self.workers = [WorkerInfo(card.name, card.rank, card.ip, ports[card.rank]) for card in self.cards]
                links |= self.network.connect_all({w: limits[w.rank] for w in self.workers if w.rank not in near})
            # Connecting comes last, so a worker that is linked to all knows that they are done with the store.
            ends = door.connect_all(job, near)
            on_failure.pop_all()
        ends[job.rank], own_end = unix.own_ends()
        links |= {rank: unix.LocalLink(self.workers[rank], limits[rank], pool, *end) for rank, end in ends.items()}
        self.links = [links[rank] for rank in range(job.world_size)]
        self.own_end = unix.LocalLink(self.workers[job.rank], limit, pool, *own_end)

    def all_links(self) -> list[Link]:
        return [*self.links, self.own_end]


def _host(job: Job) -> str:
    transport = os.environ.get("OARLOCK_RPC_TRANSPORT") or "auto"
    if transport not in ("auto", "zmq"):
        raise RpcValueError(f"OARLOCK_RPC_TRANSPORT must be 'auto' or 'zmq'; got {transport!r}.")
    if transport == "zmq" and not job.has_secret:
        raise RpcValueError("OARLOCK_RPC_TRANSPORT=zmq opens a TCP port, and so needs OARLOCK_SECRET to be set.")
    return f"{host_identity()}/{job.rank}" if transport == "zmq" else host_identity()
