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
from oarlock.rpc.transport.rendezvous import PeerInfo, Rendezvous, host_identity

if TYPE_CHECKING:
    from oarlock.rpc.transport.tcp import Network


class Connections:
    """`links[rank]` carries this worker's calls to `rank`. Calls to itself come out of `self_end`."""

    def __init__(self, name: str, rendezvous: Rendezvous, pool: Pool, options: RpcBackendOptions) -> None:
        self.network: Network | None = None
        self.rendezvous, rank, size = rendezvous, rendezvous.rank, rendezvous.world_size
        limit = int(min(options.max_message_bytes, 1 << 62))
        links: dict[int, Link] = {}
        with contextlib.closing(unix.Listener()) as listener, contextlib.ExitStack() as on_failure:
            # The error's frames would keep the store, and a retry would meet there.
            on_failure.callback(rendezvous.leave_store)
            place = _host(rendezvous), listener.address, rendezvous.ip
            silence = float(min(options.heartbeat_timeout, 1e9))
            rendezvous.exchange(PeerInfo(rank, size, name, *place, *this_script(), limit, silence))
            self.peers = rendezvous.peers
            limits = [min(limit, peer.limit) for peer in self.peers]
            same_host = [peer.rank for peer in self.peers if peer.host == self.peers[rank].host]
            self.workers = [WorkerInfo(peer.name, peer.rank) for peer in self.peers]
            if len(same_host) < size:
                from oarlock.rpc.transport import tcp

                self.network = tcp.Network(rendezvous, pool)
                on_failure.callback(self.network.close)
                on_failure.callback(self.network.stop)
                ports = rendezvous.share_port(self.network.port)
                self.workers = [WorkerInfo(peer.name, peer.rank, peer.ip, ports[peer.rank]) for peer in self.peers]
                others = {worker: limits[worker.rank] for worker in self.workers if worker.rank not in same_host}
                links |= self.network.connect_all(others)
            # Connecting comes last, so a worker that is linked to all knows that they are done with the store.
            ends = listener.connect_all(rendezvous, same_host)
            on_failure.pop_all()
        ends[rank], self_end = unix.self_link_ends()
        links |= {to: unix.UnixLink(self.workers[to], limits[to], pool, end) for to, end in ends.items()}
        self.links = [links[to] for to in range(size)]
        self.self_end = unix.UnixLink(self.workers[rank], limit, pool, self_end)

    def all_links(self) -> list[Link]:
        return [*self.links, self.self_end]


def _host(rendezvous: Rendezvous) -> str:
    transport = os.environ.get("OARLOCK_RPC_TRANSPORT") or "auto"
    if transport not in ("auto", "zmq"):
        raise RpcValueError(f"OARLOCK_RPC_TRANSPORT must be 'auto' or 'zmq'; got {transport!r}.")
    if transport == "zmq" and not rendezvous.has_secret:
        raise RpcValueError("OARLOCK_RPC_TRANSPORT=zmq opens a TCP port, and so needs OARLOCK_SECRET to be set.")
    return f"{host_identity()}/{rendezvous.rank}" if transport == "zmq" else host_identity()
