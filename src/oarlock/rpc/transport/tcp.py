"""Links between hosts: a TCP connection each, encrypted under a key that comes from the job's secret.

A link's stream is cut into records, each a length and a Noise message. A large part is sealed straight from its tensor
and opened straight into the receiver's, a few records at a time, so that they are still in the core's cache.
"""

import contextlib
import itertools
import socket
import struct
import time
from collections.abc import Callable, Iterator

import numpy as np

from oarlock._util import net
from oarlock.rpc.errors import RpcError
from oarlock.rpc.options import WorkerInfo
from oarlock.rpc.serialize.buffers import SMALL
from oarlock.rpc.transport.heartbeat import Heartbeats
from oarlock.rpc.transport.noise import KEY, MAX_MESSAGE, TAG, Cipher, Handshake
from oarlock.rpc.transport.pool import Pool
from oarlock.rpc.transport.rendezvous import Rendezvous
from oarlock.rpc.transport.sockets import CLOSED, SocketLink, accept_all

_LENGTH = struct.Struct(">H")
_PLAIN = (MAX_MESSAGE - TAG) & -64  # bytes of the stream in a full record
_RECORD = _LENGTH.size + MAX_MESSAGE
_SEND_BUFFER, _RECEIVE_BUFFER = 4 * _RECORD, 8 * _RECORD
_CLAIM = struct.Struct("<I?")  # the rank that connects, and whether it does so for heartbeats
_MAX_INTERVAL, _KEEP_ALIVE = 0.5, 20  # seconds between heartbeats, and between the probes of an idle connection

Ciphers = tuple[Cipher, Cipher]


class TcpLink(SocketLink):
    def __init__(self, peer: WorkerInfo, limit: int, pool: Pool, sock: socket.socket, ciphers: Ciphers) -> None:
        self._sealer, self._opener = ciphers
        self._outgoing, self._incoming, self._plain = (
            np.empty(size, np.uint8).data for size in (_SEND_BUFFER, _RECEIVE_BUFFER, MAX_MESSAGE)
        )
        self._start = self._end = 0  # of the incoming bytes that have yet to be opened
        super().__init__(peer, limit, pool, sock)

    def _transmit(self, chunks: list) -> None:
        if sum(map(len, chunks)) <= _PLAIN:
            sealed = self._sealer.seal(b"".join(chunks))
            self._send(_LENGTH.pack(len(sealed)) + sealed)
            return
        buffer, end = self._outgoing, 0
        for plain in _records(chunks):
            size = len(plain) + TAG
            if end + _LENGTH.size + size > _SEND_BUFFER:
                self._send(buffer[:end])
                end = 0
            _LENGTH.pack_into(buffer, end, size)
            end += _LENGTH.size + size
            self._sealer.seal_into(plain, buffer[end - size : end])
        self._send(buffer[:end])

    def _receive(self) -> None:
        buffer, start, end = self._incoming, self._start, self._end
        if not (count := self._socket.recv_into(buffer[end:])):
            self.lose(CLOSED)
        end += count
        while end - start >= _LENGTH.size and not self.lost:
            stop = start + _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]
            if stop > end:
                break
            self._open(buffer[start + _LENGTH.size : stop])
            start = stop
        if start == end or start > _RECEIVE_BUFFER - _RECORD:
            buffer[: end - start] = buffer[start:end]
            start, end = 0, end - start
        self._start, self._end = start, end

    def _open(self, sealed: memoryview) -> None:
        size, frame = max(len(sealed) - TAG, 0), self._unfilled
        is_direct = frame is not None and size <= len(frame)
        plain = (frame if frame is not None and is_direct else self._plain)[:size]
        try:
            self._opener.open_into(sealed, plain)
        except PermissionError:
            self.lose("a message from it was changed on the way")
            return
        if is_direct:
            self._filled(size)
        else:
            self.feed(plain)


def _records(chunks: list) -> Iterator[memoryview]:
    """Small chunks are joined. A large one starts a record, so that it is not copied on either side."""
    for is_small, run in itertools.groupby(chunks, lambda chunk: len(chunk) < SMALL):
        for chunk in [b"".join(run)] if is_small else run:
            data = memoryview(chunk)
            yield from (data[start : start + _PLAIN] for start in range(0, len(data), _PLAIN))


class Network:
    """This worker's connections to other hosts. Workers of higher rank connect to its port while the job forms."""

    def __init__(self, rendezvous: Rendezvous, pool: Pool) -> None:
        self._rendezvous, self._pool = rendezvous, pool
        self._timeout = rendezvous.peers[rendezvous.rank].heartbeat_timeout
        self._links: dict[int, TcpLink] = {}
        try:
            self._listener = net.listen(rendezvous.ip)
        except OSError as error:
            raise RpcError(f"init_rpc: cannot listen on {rendezvous.ip}: {error}. Check OARLOCK_RPC_HOST.") from None
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        interval = min(_MAX_INTERVAL, *(peer.heartbeat_timeout / 4 for peer in rendezvous.peers))
        self._heartbeats = Heartbeats(rendezvous.world_size, interval)

    def connect_all(self, peers: dict[WorkerInfo, int]) -> dict[int, TcpLink]:
        """Connect to `peers`, given with the size limit of each link."""
        me, by_rank = self._rendezvous.rank, {peer.rank: peer for peer in peers}
        claims = [(rank, is_heartbeat) for rank in by_rank for is_heartbeat in (False, True)]

        def keep(claim: tuple[int, bool], sock: socket.socket, ciphers: Ciphers) -> None:
            peer, is_heartbeat = by_rank[claim[0]], claim[1]
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            if is_heartbeat:
                self._heartbeats.add(peer.rank, sock)
            else:
                # A firewall forgets a connection that is idle, and the heartbeats on the other would not show it.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                    sock.setsockopt(socket.IPPROTO_TCP, option, _KEEP_ALIVE)
                self._links[peer.rank] = TcpLink(peer, peers[peer], self._pool, sock, ciphers)

        for claim in (claim for claim in claims if claim[0] < me):
            keep(claim, *self._connect(by_rank[claim[0]], claim[1]))
        missing = {claim for claim in claims if claim[0] > me}

        def greet(sock: socket.socket) -> Callable[[], None]:
            # The listener speaks first, so that an answer that was overheard is of no use on another connection.
            handshake, size = self._handshake(me), KEY + _CLAIM.size + TAG
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)  # not readable before all of it is there
            sock.sendall(handshake.write())

            def admit() -> None:
                if (
                    len(answer := sock.recv(size)) < size
                    or (claim := _CLAIM.unpack(handshake.read(answer))) not in missing
                ):
                    raise PermissionError
                missing.remove(claim)
                keep(claim, sock, handshake.split())

            return admit

        with self._listener:
            accept_all(self._listener, greet, missing, self._rendezvous.deadline)
        if missing:
            names = sorted({by_rank[rank].name for rank, _ in missing})
            raise RpcError(
                f"init_rpc: workers {names} joined the job but did not connect to {self._rendezvous.ip}:{self.port}. "
                "Check that they run, and the firewall, or set OARLOCK_RPC_HOST here to an address that they can reach."
            )
        return self._links

    def _handshake(self, listener: int) -> Handshake:
        key = self._rendezvous.derive("network")
        return Handshake(key, f"to rank {listener}".encode(), is_initiator=listener == self._rendezvous.rank)

    def _connect(self, peer: WorkerInfo, is_heartbeat: bool) -> tuple[socket.socket, Ciphers]:
        handshake, timeout = self._handshake(peer.rank), max(self._rendezvous.deadline - time.monotonic(), 0.1)
        try:
            with contextlib.ExitStack() as on_failure:
                sock = on_failure.enter_context(socket.create_connection((peer.ip, peer.port), timeout))
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, KEY + TAG)
                handshake.read(sock.recv(KEY + TAG))
                sock.sendall(handshake.write(_CLAIM.pack(self._rendezvous.rank, is_heartbeat)))
                on_failure.pop_all()
        except OSError as error:
            raise RpcError(
                f"init_rpc: cannot connect to worker {peer.name!r} at {peer.ip}:{peer.port} ({error}). "
                "Check the firewall, or set OARLOCK_RPC_HOST on its host to an address that this one can reach."
            ) from None
        return sock, handshake.split()

    def check(self) -> None:
        """Give up the workers that have fallen silent."""
        for rank in self._heartbeats.silent(self._timeout):
            self._links[rank].lose(f"it has been silent for {self._timeout:g} s, because it is stopped or was cut off")

    def stop(self) -> None:
        self._heartbeats.stop()

    def close(self) -> None:
        """As a link's `close`: a process that shares the descriptors notices nothing."""
        self._listener.close()
        self._heartbeats.close()
        for link in self._links.values():
            link.close()
