"""A full mesh of TCP connections between ranks, for control messages, status updates and point-to-point data.

The kernel closes a dead process's sockets, so a rank learns of a death at once and without heartbeats. A frame is two
lengths, a JSON header and raw bytes; nothing is unpickled. A client must open with proof of the job's secret.
"""

import contextlib
import hmac
import json
import os
import secrets
import selectors
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from oarlock._util.net import listen
from oarlock._util.secret import Key

READER = "oarlock-endpoint"
_LENGTHS = struct.Struct("<IQ")
_HELLO = struct.Struct("<8s32sI")
_VERSION = b"oarlock2"
_POLL = 0.05
_STATUS_TIMEOUT = 10.0  # seconds for which a status waits for room in a socket

Message = tuple[Any, bytearray]


@dataclass
class Peer:
    """What is known of another rank."""

    # Two ranks that connect to each other at once have two sockets. Each writes to its first, and reads both.
    sockets: list[socket.socket] = field(default_factory=list)
    open_sockets: int = 0
    writing: threading.Lock = field(default_factory=threading.Lock)
    messages: dict[str, deque[Message]] = field(default_factory=dict)
    status: dict[str, Any] = field(default_factory=dict)
    gone: bool = False
    bytes_sent: int = 0
    bytes_taken: int = 0


def _read_exactly(connection: socket.socket, size: int) -> bytearray:
    content = bytearray(size)
    rest = memoryview(content)
    while rest:
        try:
            count = connection.recv_into(rest)
        except TimeoutError:
            continue
        if not count:
            raise ConnectionResetError
        rest = rest[count:]
    return content


class Endpoint:
    """One rank's connections. A message queues under its topic; a status replaces the last one of its name."""

    def __init__(self, rank: int, size: int, address: str) -> None:
        self.rank, self.key = rank, Key()
        self.peers = [Peer() for _ in range(size)]
        self.changed = threading.Condition(threading.RLock())
        self._listener = listen(address)
        self.peer_info = {"address": address, "port": self._listener.getsockname()[1], "nonce": secrets.token_hex(16)}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._closed = False
        _endpoints.add(self)
        threading.Thread(target=self._serve, name=READER, daemon=True).start()

    def connect(self, rank: int, info: dict[str, Any], timeout: float) -> None:
        connection = socket.create_connection((info["address"], info["port"]), timeout)
        connection.sendall(_HELLO.pack(_VERSION, self._proof(info, self.rank), self.rank))
        self._register(connection, rank)

    def _proof(self, info: dict[str, Any], client: int) -> bytes:
        """The listener's nonce is public. It keeps a proof from being of use at any other port."""
        return self.key.proof("hello", f"{info['nonce']} {client}")

    def post(self, rank: int, topic: str, header: Any, data: Any, on_delay: Callable[[], None]) -> None:
        """Send a message, calling `on_delay` while the socket is full. A rank that has gone is passed over."""
        peer = self.peers[rank]
        head = json.dumps([topic, header]).encode()
        head = _LENGTHS.pack(len(head), len(data)) + head
        while not peer.writing.acquire(timeout=_POLL):
            on_delay()
        try:
            for part in [head + data] if len(data) < 16384 else [head, data]:
                rest = memoryview(part)
                while rest:
                    try:
                        rest = rest[peer.sockets[0].send(rest) :]
                    except TimeoutError:
                        on_delay()
        except BaseException as error:
            # Half a frame would be read as the start of the next.
            with contextlib.suppress(OSError):
                peer.sockets[0].shutdown(socket.SHUT_WR)
            if not isinstance(error, OSError):
                raise
        finally:
            peer.writing.release()

    def send_status(self, rank: int, name: str, value: Any) -> None:
        """Give `rank` a status, behind any message that is being written to it."""
        deadline = time.monotonic() + _STATUS_TIMEOUT

        def give_up_in_time() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        with contextlib.suppress(TimeoutError):
            self.post(rank, "", [name, value], b"", give_up_in_time)

    def broadcast_status(self, name: str, value: Any) -> None:
        """Give every connected rank a status of this one."""
        for rank, peer in enumerate(self.peers):
            if peer.sockets and not peer.gone:
                self.send_status(rank, name, value)

    def take(self, rank: int, topic: str) -> Message | None:
        with self.changed:
            messages = self.peers[rank].messages
            if topic not in messages:
                return None
            message = messages[topic].popleft()
            if not messages[topic]:
                del messages[topic]
            return message

    def close(self, timeout: float = 2.0) -> None:
        # Closing at once could reset a connection, and lose what the peer has not read yet.
        for peer in self.peers:
            for connection in peer.sockets:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + timeout
        with self.changed:
            while any(peer.open_sockets for peer in self.peers) and time.monotonic() < deadline:
                self.changed.wait(_POLL)
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread

    def _register(self, connection: socket.socket, rank: int) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(1.0)
        with self.changed:
            self.peers[rank].sockets.append(connection)
            self.peers[rank].open_sockets += 1
            self._selector.register(connection, selectors.EVENT_READ, self.peers[rank])
            self.changed.notify_all()

    def _serve(self) -> None:
        while not self._closed:
            ready = [key for key, _ in self._selector.select(1.0)]
            # New connections first, and all of them: a rank's messages may be on one socket when its other one closes.
            if incoming := [key for key in ready if not isinstance(key.data, Peer)]:
                for key in incoming:
                    if key.data is None:
                        self._accept()
                    else:
                        self._handshake(key.fileobj, key.data)
            else:
                for key in ready:
                    self._receive(key.fileobj, key.data)
        self._release()

    def _accept(self) -> None:
        try:
            self._selector.register(self._listener.accept()[0], selectors.EVENT_READ, bytearray())
        except OSError:
            time.sleep(_POLL)  # out of descriptors, perhaps: do not spin

    def _handshake(self, connection: Any, hello: bytearray) -> None:
        # A handshake is read a piece at a time until it is whole, so that a silent one holds nobody up.
        try:
            piece = connection.recv(_HELLO.size - len(hello))
        except OSError:
            piece = b""
        hello += piece
        if piece and len(hello) < _HELLO.size:
            return
        self._selector.unregister(connection)
        version, proof, rank = _HELLO.unpack(hello.ljust(_HELLO.size))
        expected = self._proof(self.peer_info, rank)
        if version == _VERSION and hmac.compare_digest(proof, expected) and rank < len(self.peers):
            self._register(connection, rank)
        else:
            connection.close()

    def _receive(self, connection: Any, peer: Peer) -> None:
        try:
            header_size, data_size = _LENGTHS.unpack(_read_exactly(connection, _LENGTHS.size))
            topic, header = json.loads(_read_exactly(connection, header_size))
            data = _read_exactly(connection, data_size)
        except OSError:
            with self.changed:
                self._selector.unregister(connection)
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
                peer.open_sockets -= 1
                peer.gone = not peer.open_sockets
                self.changed.notify_all()
            return
        with self.changed:
            if topic:
                peer.messages.setdefault(topic, deque()).append((header, data))
            else:
                peer.status[header[0]] = header[1]
            self.changed.notify_all()

    def _release(self) -> None:
        self._selector.close()
        self._listener.close()
        for peer in self.peers:
            for connection in peer.sockets:
                connection.close()


_endpoints: "weakref.WeakSet[Endpoint]" = weakref.WeakSet()


def _forget_in_child() -> None:
    """A forked data loader would otherwise keep a dead rank's sockets open."""
    for endpoint in _endpoints:
        endpoint._release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
