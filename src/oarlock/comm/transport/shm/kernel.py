"""Run one collective over a shared segment, as `protocol` lays it out.

Only `jit` imports this module, and only to compile it. The code touches neither Python nor numba's runtime.
"""

from typing import Any

import numba

from oarlock.comm.transport.shm import protocol as p
from oarlock.comm.transport.shm.intrinsics import (
    clock_gettime,
    fold_vectors,
    load_ordered,
    memmove,
    sched_yield,
    store_ordered,
    syscall,
    words_at,
)

_LOW_63_BITS = (1 << 63) - 1
_SPINS = 2000  # loads before the first system call: a microsecond or two
_CROWDED = 100_000  # a yield that takes this many nanoseconds ran somebody else
_SLEEP = 50_000_000  # nanoseconds asleep before Python gets to look at signals and at the other ranks
_CLOCK_MONOTONIC, _FUTEX_WAIT, _FUTEX_WAKE, _EVERYONE = 1, 0, 1, 2**31 - 1

OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_INNER: dict[str, Any] = {**OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Constants are passed to these functions through a cast, or numba would compile a copy for each value.
_compiled: Any = numba.njit(**_INNER)


@_compiled
def _slot(command: Any, member: int, stamp: int) -> int:
    return command[p.BASE] + member * command[p.LANE] + p.PREAMBLE + (stamp & 1) * ((command[p.LANE] - p.PREAMBLE) >> 1)


@_compiled
def _now(address: int) -> int:
    clock_gettime((_CLOCK_MONOTONIC, address + 8 * p.SECONDS))
    command = words_at((address,))
    return command[p.SECONDS] * 1_000_000_000 + command[p.NANOSECONDS]


@_compiled
def _spin(address: int, word: int, stamp: int) -> bool:
    """Wait for `word` to reach `stamp` without sleeping, for the spin time and while nobody else wants the core."""
    for _ in range(_SPINS):
        if load_ordered((word,)) >= stamp:
            return True
    start = last = _now(address)
    while load_ordered((word,)) < stamp:
        if last - start >= words_at((address,))[p.SPIN_TIME]:
            return False
        sched_yield((0,))
        before, last = last, _now(address)
        if last - before > _CROWDED:
            break
    return load_ordered((word,)) >= stamp


@_compiled
def _note_if_late(command: Any, member: int, word: int, stamp: int) -> None:
    if command[p.ARRIVAL] == p.WANTED and load_ordered((word,)) < stamp:
        command[p.LATE] = member


@_compiled
def _note_arrival(address: int) -> None:
    command = words_at((address,))
    if command[p.ARRIVAL] == p.WANTED:
        command[p.ARRIVAL] = _now(address)


@_compiled
def _await(address: int, stamp: int) -> bool:
    command = words_at((address,))
    asleep = command[p.BASE] + command[p.ME] * command[p.LANE] + 8 * p.ASLEEP
    for member in range(command[p.MEMBERS]):
        word = _slot(command, member, stamp)
        _note_if_late(command, member, word, stamp)
        if _spin(address, word, stamp):
            continue
        store_ordered((asleep, 1))
        seen = load_ordered((word,))
        if seen < stamp:
            command[p.SECONDS], command[p.NANOSECONDS] = 0, _SLEEP
            syscall((command[p.FUTEX], word, _FUTEX_WAIT, seen & 0xFFFFFFFF, address + 8 * p.SECONDS))
        store_ordered((asleep, 0))
        if load_ordered((word,)) < stamp:
            return False
    _note_arrival(address)
    return True


@_compiled
def _post(command: Any, stamp: int, more: bool) -> None:
    slot = _slot(command, command[p.ME], stamp)
    header = words_at((slot,))
    header[p.STAMPED_SIGNATURE], header[p.STAMPED_CHECKSUM], header[p.MORE] = (
        command[p.SIGNATURE],
        command[p.CHECKSUM],
        more,
    )
    store_ordered((slot, stamp))
    command[p.POSTED] = stamp
    for member in range(command[p.MEMBERS]):
        if load_ordered((command[p.BASE] + member * command[p.LANE] + 8 * p.ASLEEP,)):
            syscall((command[p.FUTEX], slot, _FUTEX_WAKE, _EVERYONE, 0))
            break


@_compiled
def _data(command: Any, member: int, stamp: int) -> int:
    """Where `member` puts what is meant for everyone."""
    traded = stamp >> 1 & 1 if command[p.MEMBERS] == 2 else 0
    return _slot(command, member ^ traded, stamp) + p.HEADER


@_compiled
def _share(command: Any) -> int:
    """The bytes of a slot that are meant for one member."""
    if command[p.MODE] == p.ALL_GATHER:
        return command[p.CAPACITY]
    return command[p.CAPACITY] // command[p.MEMBERS] & -p.VECTOR


@_compiled
def _piece(command: Any, sender: int, receiver: int, stamp: int) -> int:
    """Where `sender` puts what is meant for `receiver`."""
    if command[p.MODE] == p.ALL_GATHER:
        return _data(command, sender, stamp)
    lane, place = (receiver, sender) if stamp & 2 else (sender, receiver)
    return _slot(command, lane, stamp) + p.HEADER + place * _share(command)


@_compiled
def _fold(address: int, target: int, source: int, stride: int, size: int) -> None:
    """Reduce the members' runs of `size` bytes, the first at `source` and the others `stride` apart."""
    command = words_at((address,))
    whole = size & -p.VECTOR
    while size > 0:
        # Slots are padded, so the last vector may be read whole. The target is not.
        into = target if whole else address + 8 * p.SCRATCH
        fold_vectors((command[p.KIND], into, source, stride, command[p.MEMBERS], max(whole // p.VECTOR, 1)))
        if not whole:
            memmove((target, into, size))
            return
        target, source, size, whole = target + whole, source + whole, size - whole, 0


@_compiled
def _fold_row(address: int, target: int, own: int, shared: int, size: int) -> None:
    """Reduce a stretch of a tensor, which lies at `own` for this member and at `shared` for the first."""
    command = words_at((address,))
    stride = _data(command, numba.int64(1), command[p.FINISHED]) - _data(command, numba.int64(0), command[p.FINISHED])
    # A pair leaves its slot to the other member, and reads its own values where they came from.
    whole = size & -p.VECTOR if command[p.MEMBERS] == 2 else 0
    first, second = (own, shared + stride) if command[p.ME] == 0 else (shared, own)
    _fold(address, target, first, second - first, whole)
    _fold(address, target + whole, shared + whole, stride, size - whole)


@_compiled
def _walk(address: int, data: int, start: int, stop: int, column: int, fold: bool) -> int:
    """Move bytes `start:stop` of all the rows, laid end to end, between `column` and `data`. Return their total."""
    command = words_at((address,))
    position = 0
    for index in range(command[p.ROWS]):
        row = p.TABLE + index * p.ROW
        low, high = max(start, position), min(stop, position + command[row + p.SOURCE_BYTES])
        if low < high:
            private, shared = command[row + column] + low - position, data + low - start
            if column == p.SOURCE:
                memmove((shared, private, high - low))
            elif fold:
                _fold_row(address, private, command[row + p.SOURCE] + low - position, shared, high - low)
            else:
                memmove((private, shared, high - low))
        position += command[row + p.SOURCE_BYTES]
    return position


@_compiled
def _fill(address: int, stamp: int, step: int) -> bool:
    """Write this step's data, and return whether this member needs another step."""
    command = words_at((address,))
    mode, capacity = command[p.MODE], command[p.CAPACITY]
    if mode <= p.ALL_REDUCE_IN_PARTS:
        halves = 1 if mode == p.ALL_REDUCE_IN_PARTS else 0
        start = (step >> halves) * capacity
        # In the second half of a round the slot holds the reduced part already.
        stop = start if step & halves else start + capacity
        total = _walk(
            address, _data(command, command[p.ME], stamp), start, stop, numba.int64(p.SOURCE), numba.boolean(False)
        )
        return total > start + capacity or step & halves != halves
    share, more = _share(command), False
    for member in range(1 if mode == p.ALL_GATHER else command[p.ROWS]):
        row = p.TABLE + member * p.ROW
        left = command[row + p.SOURCE_BYTES] - step * share
        if left > 0:
            memmove(
                (
                    _piece(command, command[p.ME], member, stamp),
                    command[row + p.SOURCE] + step * share,
                    min(left, share),
                )
            )
        more |= left > share
    return more


@_compiled
def _drain_reduced(address: int, stamp: int, step: int) -> None:
    command = words_at((address,))
    capacity, target = command[p.CAPACITY], numba.int64(p.TARGET)
    data = _data(command, numba.int64(0), stamp)
    if command[p.MODE] == p.ALL_REDUCE:
        _walk(address, data, step * capacity, (step + 1) * capacity, target, numba.boolean(True))
        return
    start = (step >> 1) * capacity
    size = min(_walk(address, data, start, start, target, numba.boolean(False)) - start, capacity)
    part = (size // command[p.MEMBERS] + p.VECTOR) & -p.VECTOR
    if step & 1 == 0:
        low = command[p.ME] * part
        _fold(address, _data(command, command[p.ME], stamp + 1), data + low, command[p.LANE], min(part, size - low))
        return
    for member in range(command[p.MEMBERS]):
        low, high = start + member * part, start + min((member + 1) * part, size)
        _walk(address, data + member * command[p.LANE], low, high, target, numba.boolean(False))


@_compiled
def _drain_pieces(address: int, stamp: int, step: int) -> None:
    command = words_at((address,))
    mode, share, me = command[p.MODE], _share(command), command[p.ME]
    if mode == p.REDUCE_SCATTER:
        first, second = _piece(command, numba.int64(0), me, stamp), _piece(command, numba.int64(1), me, stamp)
        size = min(command[p.TABLE + p.TARGET_BYTES] - step * share, share)
        _fold(address, command[p.TABLE + p.TARGET] + step * share, first, second - first, size)
        return
    # This member comes first: a gather copies from its source, which another member's target may overlap.
    for turn in range(me, me + command[p.MEMBERS]):
        member = turn if turn < command[p.MEMBERS] else turn - command[p.MEMBERS]
        row, source = p.TABLE + member * p.ROW, _piece(command, member, me, stamp)
        if mode == p.ALL_GATHER and member == me:
            source = command[p.TABLE + p.SOURCE] + step * share
        size = min(command[row + p.TARGET_BYTES] - step * share, share)
        if size > 0:
            memmove((command[row + p.TARGET] + step * share, source, size))


def run(address: int) -> int:
    """Carry out, or resume, the command at `address`."""
    command = words_at((address,))
    ready = command[p.BASE] + 8 * p.READY
    if command[p.POSTED] == command[p.FINISHED]:
        for index in range(command[p.ROWS]):
            for column in (p.TABLE + index * p.ROW + p.SOURCE, p.TABLE + index * p.ROW + p.TARGET):
                if command[column + 1] and not command[column]:
                    return p.NO_STORAGE
        words_at((ready + command[p.ME] * command[p.LANE],))[0] = command[p.FINISHED] + 1
    if command[p.MODE] == p.ARRIVE:
        for member in range(command[p.MEMBERS]):
            word = ready + member * command[p.LANE]
            _note_if_late(command, member, word, command[p.FINISHED] + 1)
            if not _spin(address, word, command[p.FINISHED] + 1):
                return p.WAITING
        _note_arrival(address)
        return p.DONE
    more = True
    while more:
        stamp, step = command[p.FINISHED] + 1, command[p.STEP]
        if command[p.POSTED] < stamp:
            _post(command, stamp, _fill(address, stamp, step))
        if not _await(address, stamp):
            return p.WAITING
        command[p.FINISHED], command[p.STEP] = stamp, step + 1
        more, agreed, checksum = False, True, 0
        for member in range(command[p.MEMBERS]):
            header = words_at((_slot(command, member, stamp),))
            more |= header[p.MORE] != 0
            agreed &= header[p.STAMPED_SIGNATURE] == command[p.SIGNATURE]
            checksum = ((checksum & _LOW_63_BITS) - _LOW_63_BITS - 1) + header[p.STAMPED_CHECKSUM]
        if not agreed or checksum & _LOW_63_BITS:
            return p.MISMATCH
        if command[p.MODE] <= p.ALL_REDUCE_IN_PARTS:
            _drain_reduced(address, stamp, step)
        else:
            _drain_pieces(address, stamp, step)
    return p.DONE
