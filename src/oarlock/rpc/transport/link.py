"""A stream of messages to and from one authenticated worker: framing, and credit-based flow control.

A frame is a header and `size` bytes. A message is its parts, a frame each, and then a frame with its pickle.
Writing never blocks. What bounds memory is credit: a sender waits while a lane's window of its messages has not
been consumed by the other side.
"""

import dataclasses
import struct
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from oarlock.rpc import state
from oarlock.rpc.errors import WorkerLostError
from oarlock.rpc.options import WorkerInfo
from oarlock.rpc.serialize.buffers import SMALL, Part, as_bytes
from oarlock.rpc.transport.pool import LANES

# kind, flags, two numbers whose meaning the kind gives, size
HEADER = struct.Struct("<BB6xQQQ")

# Messages. The numbers are the call's id and its autograd context's.
CALL, RESULT, FAILURE, DROP, RELEASE, REPORT, PING, PONG = range(8)
# Frames that the link deals with itself.
PART = 8
BLOCK = 9  # a part in shared memory: offset, size
FREE = 10  # a block may be used again: offset
CREDIT = 11  # the flags give the lane: amount

# Flags of a message.
HAS_HANDLES = 1  # its last part lists the RRefs in it
IS_NESTED = 2  # other work is waiting for this call
KEEP = 4  # the result stays with the callee, as the value of the first RRef

WINDOW = 32 << 20
# What a message is charged beyond its size, so that a window holds a bounded number of small ones too.
OVERHEAD = 8 << 10


@dataclasses.dataclass(slots=True)
class Message:
    kind: int
    flags: int
    call: int
    context: int
    body: Any
    parts: list
    nbytes: int


class MessageHandler(Protocol):
    """Receives a link's messages, and the news of its loss. Neither method may block."""

    def on_message(self, link: "Link", message: Message) -> None: ...
    def on_lost(self, link: "Link") -> None: ...


class Link:
    """A transport subclasses this: it implements `_write` and `_close`, and passes what it reads to `feed`."""

    handler: MessageHandler

    def __init__(self, peer: WorkerInfo, limit: int) -> None:
        self.peer = peer
        self.limit = limit
        self.lost: str | None = None  # why, once it is
        # Told when the link is lost, and must not block. While there are any, the job can do without the peer.
        self.on_loss: dict[Hashable, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._has_credit = threading.Condition(self._lock)
        self._in_flight = [0 for _ in LANES]
        self._consumed = [0 for _ in LANES]
        self._parts: list = []
        self._nbytes = 0
        self._partial_header = b""
        self._header: tuple = ()  # of the frame that is being filled
        self._frame: Any = None
        self._unfilled: memoryview | None = None

    def _write(self, chunks: list) -> None:
        """Send the chunks together, without blocking. Whatever is not sent at once is copied."""
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError

    def _stage(self, part: Part, chunks: list) -> None:
        chunks += HEADER.pack(PART, 0, 0, 0, part.nbytes), as_bytes(part)

    def _on_block(self, kind: int, start: int, size: int) -> None:
        raise ValueError("a frame for shared memory, which this link has none of")

    def close(self) -> None:
        """Close this process's descriptors, and do nothing that a process which shares them would notice."""
        raise NotImplementedError

    def is_stopped(self) -> bool:
        """Whether the peer's process is known to be stopped, by a signal or a debugger."""
        return False

    def acquire_reader(self) -> bool:
        """Try to take over the reading of this link. After True, use `read_until`, then `release_reader`."""
        raise NotImplementedError

    def read_until(self, done: threading.Lock, deadline: float) -> None:
        raise NotImplementedError

    def release_reader(self) -> None:
        raise NotImplementedError

    def send(
        self, kind: int, flags: int = 0, call: int = 0, context: int = 0, body: bytes = b"", parts: Sequence[Part] = ()
    ) -> None:
        """Send a message, or nothing if the link is lost. When this returns, the parts may be changed."""
        if self.lost:
            return
        chunks: list = []
        for part in parts:
            self._stage(part, chunks)
        chunks += HEADER.pack(kind, flags, call, context, len(body)), body
        self._write(chunks)

    def acquire_credit(self, lane: int, nbytes: int, deadline: float) -> bool:
        """Wait for credit in `lane`, and charge a message to it. False if the deadline comes first."""
        if self._in_flight[lane] >= WINDOW and (pool_thread := state.thread.pool_thread):
            pool_thread.yield_leadership()  # it keeps its slot in the pool, or more would pile up behind it
        with self._lock:
            while self._in_flight[lane] >= WINDOW and not self.lost:
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._has_credit.wait(min(left, 3600))
            self._in_flight[lane] += nbytes + OVERHEAD
        return True

    def restore_credit(self, lane: int, amount: int) -> None:
        with self._lock:
            self._in_flight[lane] -= amount
            self._has_credit.notify_all()

    def grant_credit(self, lane: int, nbytes: int) -> None:
        """Note that a message has been consumed, and now and then tell its sender."""
        with self._lock:
            amount = self._consumed[lane] = self._consumed[lane] + nbytes + OVERHEAD
            if amount < WINDOW // 4:
                return
            self._consumed[lane] = 0
        self.send(CREDIT, lane, amount)

    def feed(self, data: memoryview) -> None:
        """Take the next bytes of the stream. One thread at a time."""
        if self._partial_header:
            data, self._partial_header = memoryview(self._partial_header + data), b""
        at, end = 0, len(data)
        while at < end and not self.lost:
            if self._unfilled is not None:
                count = min(len(self._unfilled), end - at)
                self._unfilled[:count] = data[at : at + count]
                at += count
                self._filled(count)
                continue
            if end - at < HEADER.size:
                self._partial_header = bytes(data[at:])
                return
            header = HEADER.unpack_from(data, at)
            at += HEADER.size
            size = header[4]
            if self._nbytes + size > self.limit:
                self.lose(f"it sent a message of more than max_message_bytes={self.limit}")
            elif size <= end - at and size < SMALL:
                self._on_frame(header, bytearray(data[at : at + size]))
                at += size
            else:
                self._header, self._frame = header, np.empty(size, np.uint8)
                self._unfilled = self._frame.data

    def _filled(self, count: int) -> None:
        assert self._unfilled is not None
        self._unfilled = self._unfilled[count:] or None
        if self._unfilled is None:
            frame, self._frame = self._frame, None
            self._on_frame(self._header, frame)

    def _on_frame(self, header: tuple, content: Any) -> None:
        kind, flags, first, second, size = header
        if kind < PART:
            message = Message(kind, flags, first, second, content, self._parts, self._nbytes + size)
            self._parts, self._nbytes = [], 0
            self.handler.on_message(self, message)
        elif kind == PART:
            self._parts.append(content)
            self._nbytes += size
        elif kind == CREDIT:
            self.restore_credit(flags, first)
        elif kind in (BLOCK, FREE):
            self._on_block(kind, first, second)
        else:
            raise ValueError(f"a frame of unknown kind {kind}")

    def lose(self, why: str) -> None:
        """Mark the link as lost, for good. Whatever waits on it fails."""
        with self._lock:
            if self.lost:
                return
            self.lost = why
            self._has_credit.notify_all()
        self._close()
        self.handler.on_lost(self)

    def lost_error(self, what: str) -> WorkerLostError:
        return WorkerLostError(f"{what}: worker {self.peer.name!r} (rank {self.peer.rank}) is gone: {self.lost}.")
