"""What all links share: a socket that never blocks, and a listener that strangers may reach."""

import collections
import contextlib
import errno
import select
import selectors
import socket
import threading
import time
from collections.abc import Callable, Sized

from oarlock.rpc.options import WorkerInfo
from oarlock.rpc.transport.link import Link
from oarlock.rpc.transport.pool import Pool
from oarlock.rpc.transport.spin_wait import Spinner

CLOSED = "its connection closed, because it was killed, crashed or shut down"
_MAX_UNVERIFIED = 256
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) if hasattr(socket, "MSG_NOSIGNAL") else 0
_UNREACHABLE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


class SocketLink(Link):
    """A subclass implements `_transmit` and `_receive`."""

    def __init__(self, peer: WorkerInfo, limit: int, pool: Pool, sock: socket.socket) -> None:
        super().__init__(peer, limit)
        sock.setblocking(False)
        self._pool, self._socket, self._fd = pool, sock, sock.fileno()
        self._reading = threading.Lock()
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        self._spinner = Spinner()
        self._writing = threading.Lock()
        self._backlog: collections.deque[memoryview] = collections.deque()
        # A second descriptor, so that waiting to write goes on while a caller has taken over reading.
        self._drain: socket.socket | None = None
        pool.register(self._fd, select.EPOLLIN, self._on_readable)

    def _transmit(self, chunks: list) -> None:
        """Pass the chunks to `_send`. One thread at a time."""
        raise NotImplementedError

    def _receive(self) -> None:
        """Read from the socket once, and pass on what came. One thread at a time."""
        raise NotImplementedError

    def _write(self, chunks: list) -> None:
        try:
            with self._writing:
                if not self.lost:
                    self._transmit(chunks)
        except BaseException as error:
            self.lose(f"{error!r} broke off a message to it")
            raise

    def _send(self, data: bytes | memoryview) -> None:
        """What the socket does not take now is kept, so the caller may use its buffer again."""
        sent = 0 if self._backlog and not self._flush() else self._try_send(data)
        if sent < len(data):
            self._backlog.append(memoryview(bytes(data))[sent:])
            if self._drain is None:
                self._drain = self._socket.dup()
                self._pool.register(self._drain.fileno(), select.EPOLLOUT, self._on_writable)

    def _try_send(self, data: bytes | memoryview) -> int:
        try:
            return self._socket.send(data, _SEND_FLAGS)
        except BlockingIOError:
            return 0
        except OSError as error:
            if not isinstance(error, ConnectionError) and error.errno not in _UNREACHABLE:
                raise
            # The reader reports the loss, once it has passed on the peer's last messages.
            return len(data)

    def _flush(self) -> bool:
        """Send what the socket takes of the backlog, and say whether that was all."""
        while self._backlog:
            sent = self._try_send(self._backlog[0])
            if sent < len(self._backlog[0]):
                self._backlog[0] = self._backlog[0][sent:]
                return False
            self._backlog.popleft()
        return True

    def _on_writable(self) -> None:
        with self._writing:
            if self._flush():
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
            self._receive()
        except BlockingIOError:
            pass
        except OSError:
            self.lose(CLOSED)
        except BaseException as error:
            # Bytes may have been read and not used, and the stream cannot be picked up again.
            self.lose(f"{error!r} broke off a message from it")
            if not isinstance(error, Exception):
                raise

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


def accept_all(
    listener: socket.socket, greet: Callable[[socket.socket], Callable[[], None]], missing: Sized, deadline: float
) -> None:
    """Accept connections until none is `missing`, or the deadline. A silent stranger holds nobody up.

    `greet` is given each new one. What it returns is called once there is something to read, and takes the connection
    over and shrinks `missing`. Either drops the connection by raising OSError, and neither may block.
    """
    unverified: dict[socket.socket, Callable[[], None]] = {}
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while missing and (left := deadline - time.monotonic()) > 0:
            ready = [key.fileobj for key, _ in selector.select(left)]
            for sock in [sock for sock in unverified if sock in ready]:
                selector.unregister(sock)
                try:
                    unverified.pop(sock)()
                except OSError:
                    sock.close()
            if listener not in ready:
                continue
            if len(unverified) >= _MAX_UNVERIFIED + len(missing):
                selector.unregister(oldest := next(iter(unverified)))
                del unverified[oldest]
                oldest.close()
            try:
                sock = listener.accept()[0]
            except (BlockingIOError, ConnectionError):
                continue
            try:
                sock.setblocking(False)
                unverified[sock] = greet(sock)
                selector.register(sock, selectors.EVENT_READ)
            except OSError:
                sock.close()
    for sock in unverified:
        sock.close()
