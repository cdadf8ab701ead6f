"""Collectives through shared memory, for CPU tensors of ranks on one host.

The segment is an anonymous file that members open through the first member's /proc entry. It never has a name, so it
takes no room in /dev/shm and the kernel frees it with its last user, however that ends.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import secrets
import struct
import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock._util.memory import anonymous_file
from oarlock.comm.control.channel import Channel
from oarlock.comm.pairing.signature import Call, LocalError, Mismatch, call_digest, name_ranks, origin, signature
from oarlock.comm.recording import active
from oarlock.comm.settings import settings
from oarlock.comm.timing import note_arrival
from oarlock.comm.transport.shm import jit
from oarlock.comm.transport.shm import protocol as p
from oarlock.comm.transport.tcp import TcpTransport

_FUTEX = {"x86_64": 202, "aarch64": 98}
_SLOT = 256 << 10  # two of them stay in a core's own cache
_PART_SLOT = 1 << 20  # Gloo's threads take turns on the cores, so each step of a hierarchical call may cost a sleep
_SEGMENT = 16 << 20
_IN_PARTS = 32 << 10  # bytes from which a second step costs less than every member reducing everything
# Nanoseconds of yielding before a sleep: with a core for each rank, and without.
_SPIN_TIME, _CROWDED_SPIN_TIME = 3_000_000, 50_000
_KINDS = {(getattr(torch, dtype), op): number for number, (dtype, op) in enumerate(p.KINDS)}
_SHORT = 504  # bytes
_CACHED_CALLS = 256
_ARGUMENTS = 8 * p.STEP


@functools.lru_cache(maxsize=64)
def _packer(words: int) -> Any:
    return struct.Struct(f"{p.TABLE - p.STEP + words}q").pack_into


_pack_one_row = _packer(p.ROW)


def _capacity(members: int, is_part: bool) -> int:
    return max(min(_PART_SLOT if is_part else _SLOT, _SEGMENT // (2 * members)) & -p.LINE, members * p.LINE)


def _lane(members: int, is_part: bool) -> int:
    return p.PREAMBLE + 2 * (_capacity(members, is_part) + p.LINE)


def _create(name: str, size: int) -> int:
    descriptor = anonymous_file(name)
    try:
        os.fchmod(descriptor, 0o600)
        # Reserved now, a shortage is an error here and not a bus error in the middle of a step.
        os.posix_fallocate(descriptor, 0, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _attach(path: str, name: str, size: int) -> mmap.mmap:
    if name not in os.readlink(path):
        raise OSError(f"{path} is not the group's segment")
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), size)


def connect(channel: Channel, call: Call) -> "ShmTransport | None":
    """Set up a segment with the other members, which are on this host. All get a transport, or none does."""
    size = len(channel.ranks) * _lane(len(channel.ranks), channel.is_part)
    descriptor = memory = problem = place = None
    try:
        try:
            if sys.platform != "linux" or platform.machine() not in _FUTEX:
                raise OSError(f"it needs Linux on x86-64 or ARM64, and this is {sys.platform} on {platform.machine()}")
            jit.load()
            if channel.index == 0:
                name = f"oarlock-{secrets.token_hex(8)}"
                descriptor = _create(name, size)
                place = [f"/proc/{os.getpid()}/fd/{descriptor}", name]
        except Exception as error:
            problem = str(error)
        place = channel.gather(place, call)[0]
        try:
            memory = _attach(place[0], place[1], size) if place else None
        except OSError as error:
            problem = str(error)
        problems = channel.gather(problem, call)
    finally:
        if descriptor is not None:
            os.close(descriptor)
    if memory is not None and all(problem is None for problem in problems):
        return ShmTransport(channel, memory)
    _tell_once(channel, next(problem for problem in problems if problem is not None))
    return None


def _tell_once(channel: Channel, problem: str) -> None:
    if channel.index == 0 and channel.job.store.add("no shared memory", 1) == 1:
        settings.say(
            f"{name_ranks(channel.ranks)} cannot use shared memory ({problem}), so they use Gloo, which is slower."
            " Set OARLOCK_TRANSPORT=gloo to choose that without this notice."
        )


class ShmTransport(TcpTransport):
    name = "shared memory"
    reduces = frozenset(_KINDS)

    def __init__(self, channel: Channel, memory: mmap.mmap) -> None:
        super().__init__(channel)
        self._memory, self._kernel = memory, jit.load()
        self._seen: dict[tuple[Any, ...], tuple[int, int, int, int]] = {}
        members, is_part = self._members, channel.is_part
        self._in_parts = _IN_PARTS if members > 2 else sys.maxsize
        local_ranks = max(int(os.environ.get("LOCAL_WORLD_SIZE", 0)), members)
        cores = len(os.sched_getaffinity(0))
        # A rank that is pinned to one core shares it with no other rank, as a rule.
        roomy = local_ranks <= (cores if cores > 1 else os.cpu_count() or 1)
        # Between hosts, the rank that is awaited may itself wait for a thread of Gloo's, which needs a core.
        self._spin_time = _SPIN_TIME if roomy and not is_part else _CROWDED_SPIN_TIME
        self._command: Any = (ctypes.c_int64 * (p.TABLE + p.ROW * members))()
        self._command[p.BASE] = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._command[p.MEMBERS], self._command[p.ME] = members, channel.index
        self._command[p.LANE], self._command[p.CAPACITY] = _lane(members, is_part), _capacity(members, is_part)
        self._command[p.FUTEX], self._command[p.SPIN_TIME] = _FUTEX[platform.machine()], self._spin_time

    def all_reduce(self, call: Call, source: Tensor, target: Tensor, op: str) -> None:
        size = source.nbytes
        mode = p.ALL_REDUCE if size < self._in_parts else p.ALL_REDUCE_IN_PARTS
        self._run(call, mode, 0, _KINDS[source.dtype, op], [source.data_ptr(), size, target.data_ptr(), size])
        if call[1:] == (op, source.dtype, source.shape):
            if len(self._seen) >= _CACHED_CALLS:
                self._seen.clear()
            self._seen[call[1:]] = mode, call_digest(call), _KINDS[source.dtype, op], size

    def all_reduce_again(self, source: Tensor, target: Tensor, op: str) -> bool:
        """Reduce a contiguous tensor if one like it was reduced before, in the fewest steps that Python allows."""
        key = op, source.dtype, source.shape
        seen = self._seen.get(key)
        if seen is None or not source.is_cpu or source.is_neg() or not (start := source.data_ptr()):
            return False
        mode, digest, kind, size = seen
        end = start if target is source else target.data_ptr()
        digest ^= origin.state.fingerprint
        _pack_one_row(self._command, _ARGUMENTS, 0, mode, digest, 0, kind, 1, start, size, end, size)
        if result := self._kernel(self._command):
            self._keep_waiting(("all_reduce", *key), result)
        return True

    def all_reduce_many(self, call: Call, tensors: Sequence[Tensor], op: str) -> None:
        table = [word for tensor in tensors for word in (tensor.data_ptr(), tensor.nbytes) * 2]
        mode = p.ALL_REDUCE if sum(table[p.SOURCE_BYTES :: p.ROW]) < self._in_parts else p.ALL_REDUCE_IN_PARTS
        self._run(call, mode, 0, _KINDS[tensors[0].dtype, op], table)

    def all_gather(self, call: Call, checksum: int, outs: Sequence[Tensor], tensor: Tensor) -> None:
        self._exchange(call, p.ALL_GATHER, checksum, 0, outs, [tensor])

    def all_to_all(self, call: Call, checksum: int, outs: Sequence[Tensor], ins: Sequence[Tensor]) -> None:
        self._exchange(call, p.ALL_TO_ALL, checksum, 0, outs, ins)

    def reduce_scatter(self, call: Call, checksum: int, out: Tensor, ins: Sequence[Tensor], op: str) -> None:
        self._exchange(call, p.REDUCE_SCATTER, checksum, _KINDS[out.dtype, op], [out], ins)

    def broadcast(self, call: Call, tensor: Tensor, root: int) -> None:
        table = [0] * (p.ROW * self._members)
        column = p.SOURCE if root == self._channel.index else root * p.ROW + p.TARGET
        table[column : column + 2] = tensor.data_ptr(), tensor.nbytes
        self._run(call, p.ALL_GATHER, 0, 0, table)

    def barrier(self, call: Call, checksum: int = 0) -> None:
        self._run(call, p.ALL_REDUCE, checksum, 0, [])

    def gather_text(self, call: Call, text: str) -> list[str]:
        """Every member's `text`. Short ones travel with their lengths, in one step."""
        content = text.encode()
        heads = self._gather_bytes(call, len(content).to_bytes(8) + content[:_SHORT].ljust(_SHORT), None)
        sizes = [int.from_bytes(head[:8]) for head in heads]
        if max(sizes) <= _SHORT:
            return [head[8 : 8 + size].decode() for head, size in zip(heads, sizes, strict=True)]
        return [whole.decode() for whole in self._gather_bytes(call, content, sizes)]

    def _gather_bytes(self, call: Call, content: bytes, sizes: list[int] | None) -> list[bytes]:
        own = array("B", content)
        buffers = [array("B", bytes(size)) for size in sizes or [len(own)] * self._members]
        table = [word for buffer in buffers for word in (*own.buffer_info(), *buffer.buffer_info())]
        self._run(call, p.ALL_GATHER, 0, 0, table)
        return [buffer.tobytes() for buffer in buffers]

    def all_arrive(self) -> bool:
        _packer(0)(self._command, _ARGUMENTS, 0, p.ARRIVE, 0, 0, 0, 0)
        if active:
            with self._noting_arrival():
                return self._kernel(self._command) == p.DONE
        return self._kernel(self._command) == p.DONE

    def _exchange(
        self, call: Call, mode: int, checksum: int, kind: int, outs: Sequence[Tensor], ins: Sequence[Tensor]
    ) -> None:
        table = [0] * (p.ROW * self._members)
        for column, tensors in ((p.SOURCE, ins), (p.TARGET, outs)):
            for tensor in tensors:
                table[column] = tensor.data_ptr()
                table[column + 1] = tensor.nbytes
                column += p.ROW
        copies = []
        if max(table[p.SOURCE_BYTES :: p.ROW]) > self._command[p.CAPACITY] // self._members - p.VECTOR:
            # Over several steps, an output that overlaps an input at an offset would overwrite what is yet to be sent.
            spans = list(zip(table[p.TARGET :: p.ROW], table[p.TARGET_BYTES :: p.ROW], strict=True))
            for row, tensor in enumerate(ins):
                start, size = table[row * p.ROW : row * p.ROW + 2]
                if any(start != low and low < start + size and start < low + length for low, length in spans):
                    copies.append(tensor.detach().clone())
                    table[row * p.ROW] = copies[-1].data_ptr()
        self._run(call, mode, checksum, kind, table)

    def _run(self, call: Call, mode: int, checksum: int, kind: int, table: list[int]) -> None:
        if p.TABLE + len(table) > len(self._command):
            self._command = (ctypes.c_int64 * (p.TABLE + len(table)))(*self._command[: p.STEP])
        rows = len(table) // p.ROW
        _packer(len(table))(self._command, _ARGUMENTS, 0, mode, signature(call), checksum, kind, rows, *table)
        if active:
            with self._noting_arrival():
                self._keep_waiting(call, self._kernel(self._command))
        elif result := self._kernel(self._command):
            self._keep_waiting(call, result)

    @contextlib.contextmanager
    def _noting_arrival(self) -> Iterator[None]:
        command = self._command
        command[p.LATE] = command[p.ARRIVAL] = p.WANTED
        try:
            yield
        finally:
            late, arrival, command[p.ARRIVAL] = command[p.LATE], command[p.ARRIVAL], 0
        if arrival != p.WANTED:
            note_arrival(None if late == p.WANTED else self._channel.ranks[late], arrival / 1e9)

    def _keep_waiting(self, call: Call, result: int) -> None:
        command = self._command
        with self._channel.wait(call) as wait:
            while result == p.WAITING:
                # In this order: a member may stamp its slot, finish and leave at any moment.
                failed, missing = wait.failed(self._channel.others), self._missing()
                wait.raise_for(failed if missing else [])
                wait.check_time(missing, blocked=True)
                # Having slept in vain once, spin only as long as a step takes.
                command[p.SPIN_TIME] = _CROWDED_SPIN_TIME
                result = self._kernel(command)
        command[p.SPIN_TIME] = self._spin_time
        if result == p.MISMATCH:
            raise Mismatch
        if result == p.NO_STORAGE:
            raise LocalError(f"{call[0]}: a tensor has a shape but no memory. Its storage was freed, or it is a fake.")

    def _missing(self) -> list[int]:
        stamp, lane = self._command[p.FINISHED] + 1, self._command[p.LANE]
        slot = p.PREAMBLE + (stamp & 1) * (lane - p.PREAMBLE) // 2
        stamps = [struct.unpack_from("q", self._memory, member * lane + slot)[0] for member in range(self._members)]
        return [rank for rank, seen in zip(self._channel.ranks, stamps, strict=True) if seen < stamp]
