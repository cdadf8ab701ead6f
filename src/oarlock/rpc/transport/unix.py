"""Links between workers on one host: a Unix socket each, and shared memory for large parts."""

import collections
import contextlib
import hmac
import os
import select
import selectors
import socket
import struct
import threading
import time
from pathlib import Path

from oarlock.rpc.errors import RpcError
from oarlock.rpc.options import WorkerInfo
from oarlock.rpc.serialize.buffers import SMALL, Part, copy_into
from oarlock.rpc.transport.link import BLOCK, FREE, HEADER, Link
from oarlock.rpc.transport.pool import Pool
from oarlock.rpc.transport.rendezvous import Rendezvous
from oarlock.rpc.transport.shm import RecvArena, SendArena
from oarlock.rpc.transport.spin_wait import Spinner

_HANDSHAKE = struct.Struct("<I32s")  # rank, proof
_MAX_UNVERIFIED = 256
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) if hasattr(socket, "MSG_NOSIGNAL") else 0
_CLOSED = "its connection closed, because it was killed, crashed or shut down"

LinkEnd = tuple[socket.socket, SendArena, RecvArena]


class UnixLink(Link):
    def __init__(self, peer: WorkerInfo, limit: int, pool: Pool, end: LinkEnd) -> None:
        super().__init__(peer, limit)
        sock, self._send_arena, self._recv_arena = end
        sock.setblocking(False)
        self._pid = _credentials(sock)[0]
        self._pool, self._socket, self._fd = pool, sock, sock.fileno()
        self._buffer = memoryview(bytearray(4 * SMALL))
        self._reading = threading.Lock()
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        self._spinner = Spinner()
        self._writing = threading.Lock()
        self._backlog: collections.deque[memoryview] = collections.deque()
        # A second descriptor, so that waiting to write goes on while a caller has taken over reading.
        self._drain: socket.socket | None = None
        pool.register(self._fd, select.EPOLLIN, self._on_readable)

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

    def _write(self, chunks: list) -> None:
        if freed := self._recv_arena.collect():
            chunks[:0] = [HEADER.pack(FREE, 0, start, 0, 0) for start in freed]
        data = b"".join(chunks)
        try:
            with self._writing:
                sent = 0 if self._backlog or self.lost else self._try_send(data)
                if sent < len(data) and not self.lost:
                    self._backlog.append(memoryview(data)[sent:])
                    if self._drain is None:
                        self._drain = self._socket.dup()
                        self._pool.register(self._drain.fileno(), select.EPOLLOUT, self._on_writable)
        except BaseException as error:
            self.lose(f"{error!r} broke off a message to it")
            raise

    def _try_send(self, data: bytes | memoryview) -> int:
        try:
            return self._socket.send(data, _SEND_FLAGS)
        except BlockingIOError:
            return 0
        except ConnectionError:
            # The reader reports the loss, once it has passed on the peer's last messages.
            return len(data)

    def _on_writable(self) -> None:
        with self._writing:
            while self._backlog:
                sent = self._try_send(self._backlog[0])
                if sent < len(self._backlog[0]):
                    self._backlog[0] = self._backlog[0][sent:]
                    return
                self._backlog.popleft()
            self._stop_draining()

    def _stop_draining(self) -> None:
        if self._drain is not None:
            self._pool.unregister(self._drain.fileno())
            self._drain.close()
            self._drain = None

    def _on_readable(self) -> None:
        if self._reading.acquire(False):
            try:
                self._read()
            finally:
                self._reading.release()

    def _read(self) -> None:
        try:
            direct = self._unfilled is not None and len(self._unfilled) >= SMALL
            count = self._socket.recv_into(self._unfilled if direct else self._buffer)  # type: ignore[arg-type]
            if not count:
                self.lose(_CLOSED)
            elif direct:
                self._filled(count)
            else:
                self.feed(self._buffer[:count])
        except BlockingIOError:
            pass
        except OSError:
            self.lose(_CLOSED)
        except BaseException as error:
            # Bytes may have been read and not used, and the stream cannot be picked up again.
            self.lose(f"{error!r} broke off a message from it")
            if not isinstance(error, Exception):
                raise

    def is_stopped(self) -> bool:
        try:
            return Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b") ")[2].startswith((b"T", b"t"))
        except OSError:  # it has ended, or is in another namespace
            return False

    def acquire_reader(self) -> bool:
        if not self._reading.acquire(False):
            return False
        # A hang-up is reported whatever the mask says; this has it reported once at most.
        self._listen_for(select.EPOLLONESHOT)
        return True

    def read_until(self, done: threading.Lock, deadline: float) -> None:
        if self._spinner.spin(self._readable.poll):
            self._read()
        while done.locked() and not self.lost and (left := deadline - time.monotonic()) > 0:
            if self._readable.poll(left * 1000):
                self._read()

    def release_reader(self) -> None:
        self._reading.release()
        self._listen_for(select.EPOLLIN)

    def _listen_for(self, events: int) -> None:
        try:
            self._pool.epoll.modify(self._fd, events)
        except (OSError, ValueError):
            if not self.lost:
                raise

    def _close(self) -> None:
        # The descriptor stays open until `close`, or a thread still reading could meet its number used again.
        with self._writing:
            self._backlog.clear()
            self._stop_draining()
            self._pool.unregister(self._fd)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        if self._drain is not None:
            self._drain.close()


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
        unverified: list[socket.socket] = []
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            while missing and (left := rendezvous.deadline - time.monotonic()) > 0:
                ready = [key.fileobj for key, _ in selector.select(left)]
                for sock in [sock for sock in unverified if sock in ready]:
                    unverified.remove(sock)
                    selector.unregister(sock)
                    try:
                        _check_user(sock, rendezvous)
                        rank, recv_arena = _recv_handshake(sock, rendezvous, missing)
                        ends[rank] = sock, _send_handshake(sock, rendezvous, rank), recv_arena
                        missing.remove(rank)
                    except OSError:
                        sock.close()
                if self._socket in ready:
                    if len(unverified) >= _MAX_UNVERIFIED + len(missing):
                        selector.unregister(unverified[0])
                        unverified.pop(0).close()
                    unverified.append(self._socket.accept()[0])
                    unverified[-1].setblocking(False)
                    selector.register(unverified[-1], selectors.EVENT_READ)
        for sock in unverified:
            sock.close()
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
