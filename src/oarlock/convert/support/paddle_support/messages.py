"""Messages between two ranks, on connections of their own.

Paddle's `isend` blocks on a CPU, its messages have no tags, and one that passes between two ranks puts the rest of
their group out of step.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Client, Connection, Listener
from typing import Any


class Mail:
    """`gather` gives every rank's value. Only ranks, which learn a secret that way, can connect."""

    def __init__(self, rank: int, master: str, gather: Callable[[Any], list]) -> None:
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            # It sends nothing, and tells by which of our addresses the master is reached.
            route.connect((master, 1))
            host = route.getsockname()[0]
        secret = gather(os.urandom(32))[0]
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._arrived: list[tuple[int, Any, Any]] = []
        self._wanted: list[tuple[list[int], Any, Future]] = []
        self._gone: set[int] = set()
        self._peers: dict[int, Connection] = {}
        with Listener((host, 0), backlog=128, authkey=secret) as listener:
            addresses = gather(listener.address)
            for peer in range(rank):
                self._peers[peer] = Client(addresses[peer], authkey=secret)
                self._peers[peer].send(rank)
            for _ in addresses[rank + 1 :]:
                connection = listener.accept()
                self._peers[connection.recv()] = connection
        for peer in self._peers:
            threading.Thread(target=self._read, args=(peer,), daemon=True).start()

    def send(self, peer: int, tag: Any, value: Any) -> None:
        """It does not wait to be received, since the peer's thread always reads."""
        if peer not in self._peers:
            raise ValueError("a rank cannot send to itself")
        with self._sending:
            self._peers[peer].send((tag, value))

    def receive(self, peers: list[int], tag: Any) -> Future:
        """The sender and value of the next message with this tag from any of the peers."""
        self._match(wanted=(peers, tag, future := Future[Any]()))
        return future

    def _read(self, peer: int) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._match(arrived=(peer, *self._peers[peer].recv()))
        self._gone.add(peer)
        self._match()

    def _match(self, wanted: Any = None, arrived: Any = None) -> None:
        with self._lock:
            self._wanted += filter(None, [wanted])
            self._arrived += filter(None, [arrived])
            for peers, tag, future in self._wanted:
                found = (at for at, (peer, label, _) in enumerate(self._arrived) if peer in peers and label == tag)
                if (place := next(found, None)) is not None:
                    future.set_result(self._arrived.pop(place)[::2])
                elif self._gone.issuperset(peers):
                    future.set_exception(RuntimeError(f"no message can come: ranks {peers} have ended"))
            self._wanted = [entry for entry in self._wanted if not entry[2].done()]
