"""Links between hosts, over ZeroMQ with CURVE encryption.

A worker has one PULL socket, and a PUSH socket for each peer. Both key pairs come from the job's secret, so a
process without it gets no further than ZeroMQ's handshake. Each link's stream is cut into pieces that start with the
sender's rank; they are small, so that heartbeats pass between them.
"""

import collections
import contextlib
import select
import struct
import threading
import time
from collections.abc import Iterator

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from oarlock.rpc.errors import RpcError
from oarlock.rpc.options import WorkerInfo
from oarlock.rpc.transport.link import Link
from oarlock.rpc.transport.pool import Pool
from oarlock.rpc.transport.rendezvous import Rendezvous

_RANK = struct.Struct("<I")
_PIECE = 256 << 10
_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_NO_WAIT = int(zmq.DONTWAIT)
_CLOSED = "its connection closed or fell silent, because it was killed, crashed, shut down or was cut off"


def _url(ip: str, port: int | str) -> str:
    return f"tcp://[{ip}]:{port}" if ":" in ip else f"tcp://{ip}:{port}"


class ZmqLink(Link):
    def __init__(self, peer: WorkerInfo, limit: int, socket: zmq.Socket, prefix: bytes) -> None:
        super().__init__(peer, limit)
        self.socket, self._prefix = socket, prefix
        self.has_connected = False
        self.connect_done = threading.Event()  # set when it first connects, or fails to
        self._writing = threading.Lock()

    def _pieces(self, chunks: list) -> Iterator[bytes]:
        piece, room = [self._prefix], _PIECE
        for chunk in chunks:
            while len(chunk) > room:
                chunk = memoryview(chunk)
                yield b"".join([*piece, chunk[:room]])
                piece, chunk, room = [self._prefix], chunk[room:], _PIECE
            piece.append(chunk)
            room -= len(chunk)
        yield b"".join(piece)

    def _write(self, chunks: list) -> None:
        try:
            with self._writing:
                if not self.lost:
                    for piece in self._pieces(chunks):
                        self.socket.send(piece, _NO_WAIT, copy=len(piece) < _PIECE)
        except zmq.Again:
            pass  # The queue has no bound, so the connection is gone, and the monitor is about to say so.
        except BaseException as error:
            self.lose(f"{error!r} broke off a message to it")
            raise

    def _close(self) -> None:
        with self._writing:
            self.socket.close()


class ZmqTransport:
    """This worker's listening socket, and its links to other hosts."""

    def __init__(self, rendezvous: Rendezvous, pool: Pool, heartbeat_timeout: float) -> None:
        self._rendezvous, self._pool = rendezvous, pool
        self._heartbeat_ms = int(min(heartbeat_timeout, 1e6) * 1000)
        self._links: dict[int, ZmqLink] = {}
        self._server_key = z85.encode(rendezvous.derive("curve server"))
        self._client_key = z85.encode(rendezvous.derive("curve client"))
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, 1024 + 4 * rendezvous.world_size)
        self._context.linger = 0
        self._context.ipv6 = ":" in rendezvous.ip
        # Without a ZAP (authentication) handler, ZeroMQ lets in any client that knows the server's public key.
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._monitors: dict[zmq.Socket, ZmqLink] = {}
        self._closed: collections.deque[ZmqLink] = collections.deque()
        self._notified: set[int] = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._monitor, name="oarlock-rpc-network", daemon=True)
        self._pull = self._context.socket(zmq.PULL)
        self._pull.curve_server = True
        self._pull.curve_secretkey = self._server_key
        self._pull.zap_domain = b"oarlock"
        self._pull.maxmsgsize = 2 * _PIECE
        self._pull.rcvhwm = 0  # credit bounds it; a full queue would stop the answers to heartbeats
        self._pull.handshake_ivl = 10_000
        try:
            self._pull.bind(_url(rendezvous.ip, "*"))
        except zmq.ZMQError as error:
            self._context.destroy()
            raise RpcError(f"init_rpc: cannot listen on {rendezvous.ip}: {error}. Check OARLOCK_RPC_HOST.") from None
        self.port = int(self._pull.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def connect_all(self, peers: dict[WorkerInfo, int]) -> dict[int, ZmqLink]:
        """Connect to `peers`, given with the size limit of each link."""
        for peer, limit in peers.items():
            socket = self._push_socket()
            link = self._links[peer.rank] = ZmqLink(peer, limit, socket, _RANK.pack(self._rendezvous.rank))
            self._monitors[socket.get_monitor_socket(_EVENTS)] = link
            socket.connect(_url(peer.ip, peer.port))
        self._thread.start()
        for link in self._links.values():
            link.connect_done.wait(max(self._rendezvous.deadline - time.monotonic(), 0))
            if not link.has_connected:
                raise RpcError(
                    f"init_rpc: cannot connect to worker {link.peer.name!r} at {link.peer.ip}:{link.peer.port}. "
                    "Check the firewall, or set OARLOCK_RPC_HOST on its host to an address that this one can reach."
                )
        return self._links

    def start(self) -> None:
        self._pool.register(self._pull.fileno(), select.EPOLLIN, self._on_readable)

    def _push_socket(self) -> zmq.Socket:
        socket = self._context.socket(zmq.PUSH)
        socket.curve_serverkey = zmq.curve_public(self._server_key)
        socket.curve_publickey = zmq.curve_public(self._client_key)
        socket.curve_secretkey = self._client_key
        socket.sndhwm = 0
        socket.reconnect_ivl = -1  # a new connection would resume in the middle of a message
        socket.heartbeat_ivl = min(500, self._heartbeat_ms)
        socket.heartbeat_timeout = self._heartbeat_ms
        return socket

    def _on_readable(self) -> None:
        # The descriptor signals a change, not a state, so everything must be read before it is waited on again.
        while True:
            try:
                piece = memoryview(self._pull.recv(_NO_WAIT))
            except zmq.Again:
                return
            link = self._links.get(_RANK.unpack_from(piece)[0]) if len(piece) >= _RANK.size else None
            if link is None:
                continue
            if len(piece) == _RANK.size:
                link.lose("it has given this worker up for lost")
            elif link.lost:
                self._notify_lost(link.peer)
            else:
                try:
                    link.feed(piece[_RANK.size :])
                except Exception as error:
                    link.lose(f"{error!r} broke off a message from it")

    def _notify_lost(self, peer: WorkerInfo) -> None:
        """Tell a worker that was given up, and is alive after all, so that it does not wait for answers."""
        if peer.rank not in self._notified:
            self._notified.add(peer.rank)
            socket = self._push_socket()
            socket.connect(_url(peer.ip, peer.port))
            with contextlib.suppress(zmq.Again):
                socket.send(_RANK.pack(self._rendezvous.rank), _NO_WAIT)
            socket.close(linger=2000)

    def check(self) -> None:
        """Give up the links whose connections have closed."""
        while self._closed:
            self._closed.popleft().lose(_CLOSED)

    def _monitor(self) -> None:
        poller = zmq.Poller()
        for socket in (self._zap, *self._monitors):
            poller.register(socket, zmq.POLLIN)
        known = z85.decode(zmq.curve_public(self._client_key))
        while not self._stopping:
            for socket, _ in poller.poll(100):
                if socket is self._zap:
                    version, request, _, _, _, mechanism, *key = socket.recv_multipart()
                    status = b"200" if mechanism == b"CURVE" and key == [known] else b"400"
                    socket.send_multipart([version, request, status, b"", b"", b""])
                    continue
                link, event = self._monitors[socket], recv_monitor_message(socket)["event"]
                if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    link.has_connected = True
                else:
                    self._closed.append(link)
                link.connect_done.set()

    def close(self) -> None:
        self._stopping = True
        if self._thread.is_alive():
            self._thread.join()
        self._context.destroy()
