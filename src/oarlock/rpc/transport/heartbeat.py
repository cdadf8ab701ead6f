"""Heartbeats between hosts: a byte now and then, on a connection that no message can hold up.

A worker that holds Python's lock through a long call is alive, and one that is stopped is not, though its kernel still
answers. Only a thread of its own that runs no Python tells them apart, so the beats come from a loop in machine code.
"""

import contextlib
import ctypes
import functools
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable

import llvmlite.binding as llvm

_PAUSE = 2.0  # seconds by which a look is late if this process was not running
_LOOP = f"""
; Send a byte to each descriptor, and again after each `interval` in which the pollfd `stop` is not ready.
define void @beat(ptr %send, ptr %poll, ptr %descriptors, i64 %count, ptr %stop, i32 %interval) {{
start:
  br label %next
next:
  %index = phi i64 [0, %start], [%after, %next], [0, %rest]
  %place = getelementptr i32, ptr %descriptors, i64 %index
  %descriptor = load volatile i32, ptr %place
  call i64 %send(i32 %descriptor, ptr %stop, i64 1, i32 {int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)})
  %after = add i64 %index, 1
  %more = icmp ult i64 %after, %count
  br i1 %more, label %next, label %rest
rest:
  %ready = call i32 %poll(ptr %stop, i64 1, i32 %interval)
  %goes_on = icmp slt i32 %ready, 1
  br i1 %goes_on, label %next, label %end
end:
  ret void
}}
"""


@functools.cache
def _compiled() -> Callable[..., None]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_LOOP), machine)
    engine.finalize_object()
    pointer, libc = ctypes.c_void_p, ctypes.CDLL(None)
    kind = ctypes.CFUNCTYPE(None, pointer, pointer, pointer, ctypes.c_int64, pointer, ctypes.c_int)
    loop = functools.partial(kind(engine.get_function_address("beat")), libc.send, libc.poll)
    engine.detach()  # the code must outlive its thread, even while the interpreter shuts down
    return loop


class Heartbeats:
    """Sends a beat every `interval` seconds to each rank that is added, and listens for theirs."""

    def __init__(self, world_size: int, interval: float) -> None:
        loop, self._interval = _compiled(), interval
        self._sockets: dict[int, socket.socket] = {}
        self._heard: dict[int, float] = {}
        self._next_look = 0.0
        self._descriptors = (ctypes.c_int * world_size)(*[-1] * world_size)
        self._stop = open(os.eventfd(0, os.EFD_CLOEXEC), "wb", buffering=0)  # noqa: SIM115
        stop = ctypes.create_string_buffer(struct.pack("ihh", self._stop.fileno(), select.POLLIN, 0))
        arguments = self._descriptors, world_size, stop, max(int(interval * 1000), 1)
        self._thread = threading.Thread(target=loop, args=arguments, name="oarlock-rpc-heartbeat", daemon=True)
        self._thread.start()

    def add(self, rank: int, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sockets[rank], self._heard[rank], self._descriptors[rank] = sock, time.monotonic(), sock.fileno()

    def silent(self, timeout: float) -> list[int]:
        """The ranks that have newly gone `timeout` seconds without a beat. Beats queue while this process is busy."""
        if (now := time.monotonic()) < self._next_look:
            return []
        # A job may be suspended as a whole, and then its workers do not all resume at the same moment.
        is_resuming, self._next_look = now > self._next_look + _PAUSE, now + self._interval
        for rank in self._heard:
            if is_resuming:
                self._heard[rank] = now
            with contextlib.suppress(OSError):
                if self._sockets[rank].recv(1 << 16):
                    self._heard[rank] = time.monotonic()
        ranks = [rank for rank, heard in self._heard.items() if now - heard > timeout]
        for rank in ranks:
            self._descriptors[rank] = -1
            del self._heard[rank]
        return ranks

    def stop(self) -> None:
        """Call it before `close`, or the thread could meet a descriptor's number used again."""
        self._stop.write(struct.pack("Q", 1))
        self._thread.join()

    def close(self) -> None:
        self._stop.close()
        for sock in self._sockets.values():
            sock.close()
