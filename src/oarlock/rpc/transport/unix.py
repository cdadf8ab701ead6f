"""Links between workers on one host: a Unix socket each, and shared memory for large parts."""

import functools
import hmac
import os
import socket
import struct
import time
from pathlib import Path

from oarlock.rpc.errors import RpcError
from oarlock.rpc.options import WorkerInfo
from oarlock.rpc.serialize.buffers import SMALL, Part, copy_into
from oarlock.rpc.transport.link import BLOCK, FREE, HEADER
from oarlock.rpc.transport.pool import Pool
from oarlock.rpc.transport.rendezvous import Rendezvous
from oarlock.rpc.transport.shm import RecvArena, SendArena
from oarlock.rpc.transport.sockets import CLOSED, SocketLink, accept_all

_HANDSHAKE = struct.Struct("<I32s")  # rank, proof

LinkEnd = tuple[socket.socket, SendArena, RecvArena]


class UnixLink(SocketLink):
    def __init__(self, peer: WorkerInfo, limit: int, pool: Pool, end: LinkEnd) -> None:
        sock, self._send_arena, self._recv_arena = end
        self._pid = _credentials(sock)[0]
        self._buffer = memoryview(bytearray(4 * SMALL))
        super().__init__(peer, limit, pool, sock)

    def _stage(self, part: Part, chunks: list) -> None:
        size = part.nbytes
        block = self._send_arena.allocate(size) if size >= SMALL else None
        if block is None:
            super()._stage(part, chunks)
        else:
            copy_into(block[1], part)
            chunks.append(HEADER.pack(BLOCK, 0, block[0], size, 0))

    def _on_block(self, kind: int, start: int, size: int) -> None:
        if kind == FREE:
            self._send_arena.free(start)
        else:
            self._parts.append(self._recv_arena.get(start, size))
            self._nbytes += size

    def _transmit(self, chunks: list) -> None:
        if freed := self._recv_arena.collect():
            chunks[:0] = [HEADER.pack(FREE, 0, start, 0, 0) for start in freed]
        self._send(b"".join(chunks))

    def _receive(self) -> None:
        direct = self._unfilled is not None and len(self._unfilled) >= SMALL
        count = self._socket.recv_into(self._unfilled if direct else self._buffer)  # type: ignore[arg-type]
        if not count:
            self.lose(CLOSED)
        elif direct:
            self._filled(count)
        else:
            self.feed(self._buffer[:count])

    def is_stopped(self) -> bool:
        try:
            return Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b") ")[2].startswith((b"T", b"t"))
        except OSError:  # it has ended, or is in another namespace
            return False


class Listener:
    """Where workers of higher rank connect while the job forms. It closes once they all have.

    The address is abstract, so it leaves nothing behind and anyone on the host can connect. Each side proves that it
    holds the job's secret; a job without one asks the kernel instead whether the other process has the same user.
    """

    def __init__(self) -> None:
        self.address = f"oarlock-rpc-{os.urandom(16).hex()}"
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{self.address}")
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)

    def close(self) -> None:
        self._socket.close()

    def connect_all(self, rendezvous: Rendezvous, ranks: list[int]) -> dict[int, LinkEnd]:
        """Connect to the other `ranks` on this host."""
        ends = {}
        for rank in (rank for rank in ranks if rank < rendezvous.rank):
            sock = socket.socket(socket.AF_UNIX)
            sock.settimeout(max(rendezvous.deadline - time.monotonic(), 0.1))
            try:
                sock.connect(f"\0{rendezvous.peers[rank].listener}")
                _check_user(sock, rendezvous)
                send_arena = _send_handshake(sock, rendezvous, rank)
                ends[rank] = sock, send_arena, _recv_handshake(sock, rendezvous, {rank})[1]
            except OSError as error:
                sock.close()
                raise RpcError(f"init_rpc: cannot connect to worker {rendezvous.peers[rank].name!r}: {error}") from None
        return ends | self._accept(rendezvous, {rank for rank in ranks if rank > rendezvous.rank})

    def _accept(self, rendezvous: Rendezvous, missing: set[int]) -> dict[int, LinkEnd]:
        ends = {}

        def admit(sock: socket.socket) -> None:
            _check_user(sock, rendezvous)
            rank, recv_arena = _recv_handshake(sock, rendezvous, missing)
            ends[rank] = sock, _send_handshake(sock, rendezvous, rank), recv_arena
            missing.remove(rank)

        accept_all(self._socket, lambda sock: functools.partial(admit, sock), missing, rendezvous.deadline)
        if missing:
            names = [rendezvous.peers[rank].name for rank in sorted(missing)]
            raise RpcError(f"init_rpc: workers {names} joined the job but did not connect. Did they fail?")
        return ends


def self_link_ends() -> list[LinkEnd]:
    """Both ends of the link over which a worker calls itself."""
    send_arenas = SendArena(), SendArena()
    recv_arenas = [RecvArena(send_arena.fd) for send_arena in reversed(send_arenas)]
    for send_arena in send_arenas:
        os.close(send_arena.fd)
    return list(zip(socket.socketpair(), send_arenas, recv_arenas, strict=True))


def _credentials(sock: socket.socket) -> tuple[int, int, int]:
    """The process, user and group at the other end."""
    return struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def _check_user(sock: socket.socket, rendezvous: Rendezvous) -> None:
    _, user, _ = _credentials(sock)
    if not rendezvous.has_secret and user != os.geteuid():
        raise PermissionError("it belongs to another user. Give both the same OARLOCK_SECRET.")


def _proof(rendezvous: Rendezvous, sender: int, receiver: int) -> bytes:
    # The job's key is new each time and nobody can listen in on a Unix socket, so no challenge is needed.
    return rendezvous.derive(f"local {sender} to {receiver}")


def _send_handshake(sock: socket.socket, rendezvous: Rendezvous, rank: int) -> SendArena:
    send_arena, proof = SendArena(), _proof(rendezvous, rendezvous.rank, rank)
    try:
        socket.send_fds(sock, [_HANDSHAKE.pack(rendezvous.rank, proof)], [send_arena.fd])
    finally:
        os.close(send_arena.fd)
    return send_arena


def _recv_handshake(sock: socket.socket, rendezvous: Rendezvous, expected: set[int]) -> tuple[int, RecvArena]:
    handshake, fds, _, _ = socket.recv_fds(sock, _HANDSHAKE.size, 1)
    try:
        if len(handshake) == _HANDSHAKE.size and len(fds) == 1:
            rank, proof = _HANDSHAKE.unpack(handshake)
            if rank in expected and hmac.compare_digest(proof, _proof(rendezvous, rank, rendezvous.rank)):
                return rank, RecvArena(fds[0])
        raise PermissionError("it did not prove that it belongs to this job.")
    finally:
        for fd in fds:
            os.close(fd)
