"""Run one collective over a shared segment, as `protocol` lays it out.

Only `native` imports this module, and only to compile it. The code touches neither Python nor numba's runtime.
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

_SPINS = 2000  # loads before the first system call: a microsecond or two
_CROWDED = 100_000  # a yield that takes this many nanoseconds ran somebody else
_NAP = 50_000_000  # nanoseconds asleep before Python gets to look at signals and at the other ranks
_CLOCK_MONOTONIC, _FUTEX_WAIT, _FUTEX_WAKE, _EVERYONE = 1, 0, 1, 2**31 - 1

OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_INNER: dict[str, Any] = {**OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Constants are passed to these functions through a cast, or numba would compile a copy for each value.
_compiled: Any = numba.njit(**_INNER)


@_compiled
def _slot(order: Any, member: int, stamp: int) -> int:
    return order[p.BASE] + member * order[p.LANE] + p.PREAMBLE + (stamp & 1) * ((order[p.LANE] - p.PREAMBLE) >> 1)


@_compiled
def _now(address: int) -> int:
    clock_gettime((_CLOCK_MONOTONIC, address + 8 * p.SECONDS))
    order = words_at((address,))
    return order[p.SECONDS] * 1_000_000_000 + order[p.NANOSECONDS]


@_compiled
def _linger(address: int, word: int, stamp: int) -> bool:
    """Wait for `word` to reach `stamp` without sleeping, while there is patience and nobody else wants the core."""
    for _ in range(_SPINS):
        if load_ordered((word,)) >= stamp:
            return True
    start = last = _now(address)
    while load_ordered((word,)) < stamp:
        if last - start >= words_at((address,))[p.PATIENCE]:
            return False
        sched_yield((0,))
        before, last = last, _now(address)
        if last - before > _CROWDED:
            break
    return load_ordered((word,)) >= stamp


@_compiled
def _await(address: int, stamp: int) -> bool:
    order = words_at((address,))
    asleep = order[p.BASE] + order[p.ME] * order[p.LANE] + 8 * p.ASLEEP
    for member in range(order[p.MEMBERS]):
        word = _slot(order, member, stamp)
        if _linger(address, word, stamp):
            continue
        store_ordered((asleep, 1))
        seen = load_ordered((word,))
        if seen < stamp:
            order[p.SECONDS], order[p.NANOSECONDS] = 0, _NAP
            syscall((order[p.FUTEX], word, _FUTEX_WAIT, seen & 0xFFFFFFFF, address + 8 * p.SECONDS))
        store_ordered((asleep, 0))
        if load_ordered((word,)) < stamp:
            return False
    return True


@_compiled
def _post(order: Any, stamp: int, more: bool) -> None:
    slot = _slot(order, order[p.ME], stamp)
    header = words_at((slot,))
    header[p.STAMPED_SIGNATURE], header[p.STAMPED_BALANCE], header[p.MORE] = order[p.SIGNATURE], order[p.BALANCE], more
    store_ordered((slot, stamp))
    order[p.POSTED] = stamp
    for member in range(order[p.MEMBERS]):
        if load_ordered((order[p.BASE] + member * order[p.LANE] + 8 * p.ASLEEP,)):
            syscall((order[p.FUTEX], slot, _FUTEX_WAKE, _EVERYONE, 0))
            break


@_compiled
def _data(order: Any, member: int, stamp: int) -> int:
    """Where `member` puts what is meant for everyone."""
    traded = stamp >> 1 & 1 if order[p.MEMBERS] == 2 else 0
    return _slot(order, member ^ traded, stamp) + p.HEADER


@_compiled
def _share(order: Any) -> int:
    """The bytes of a slot that are meant for one member."""
    if order[p.MODE] == p.ALL_GATHER:
        return order[p.CAPACITY]
    return order[p.CAPACITY] // order[p.MEMBERS] & -p.VECTOR


@_compiled
def _piece(order: Any, sender: int, receiver: int, stamp: int) -> int:
    """Where `sender` puts what is meant for `receiver`."""
    if order[p.MODE] == p.ALL_GATHER:
        return _data(order, sender, stamp)
    lane, place = (receiver, sender) if stamp & 2 else (sender, receiver)
    return _slot(order, lane, stamp) + p.HEADER + place * _share(order)


@_compiled
def _fold(address: int, target: int, source: int, stride: int, size: int) -> None:
    """Reduce the members' runs of `size` bytes, the first at `source` and the others `stride` apart."""
    order = words_at((address,))
    whole = size & -p.VECTOR
    while size > 0:
        # Slots are padded, so the last vector may be read whole. The target is not.
        into = target if whole else address + 8 * p.SCRATCH
        fold_vectors((order[p.KIND], into, source, stride, order[p.MEMBERS], max(whole // p.VECTOR, 1)))
        if not whole:
            memmove((target, into, size))
            return
        target, source, size, whole = target + whole, source + whole, size - whole, 0


@_compiled
def _fold_row(address: int, target: int, own: int, shared: int, size: int) -> None:
    """Reduce a stretch of a tensor, which lies at `own` for this member and at `shared` for the first."""
    order = words_at((address,))
    stride = _data(order, numba.int64(1), order[p.FINISHED]) - _data(order, numba.int64(0), order[p.FINISHED])
    # A pair leaves its slot to the other member, and reads its own values where they came from.
    whole = size & -p.VECTOR if order[p.MEMBERS] == 2 else 0
    first, second = (own, shared + stride) if order[p.ME] == 0 else (shared, own)
    _fold(address, target, first, second - first, whole)
    _fold(address, target + whole, shared + whole, stride, size - whole)


@_compiled
def _walk(address: int, data: int, start: int, stop: int, column: int, fold: bool) -> int:
    """Move bytes `start:stop` of all the rows, laid end to end, between `column` and `data`. Return their total."""
    order = words_at((address,))
    position = 0
    for index in range(order[p.ROWS]):
        row = p.TABLE + index * p.ROW
        low, high = max(start, position), min(stop, position + order[row + p.SOURCE_BYTES])
        if low < high:
            private, shared = order[row + column] + low - position, data + low - start
            if column == p.SOURCE:
                memmove((shared, private, high - low))
            elif fold:
                _fold_row(address, private, order[row + p.SOURCE] + low - position, shared, high - low)
            else:
                memmove((private, shared, high - low))
        position += order[row + p.SOURCE_BYTES]
    return position


@_compiled
def _fill(address: int, stamp: int, step: int) -> bool:
    """Write this step's data, and return whether this member needs another step."""
    order = words_at((address,))
    mode, capacity = order[p.MODE], order[p.CAPACITY]
    if mode <= p.ALL_REDUCE_IN_PARTS:
        halves = 1 if mode == p.ALL_REDUCE_IN_PARTS else 0
        start = (step >> halves) * capacity
        # In the second half of a round the slot holds the reduced part already.
        stop = start if step & halves else start + capacity
        total = _walk(
            address, _data(order, order[p.ME], stamp), start, stop, numba.int64(p.SOURCE), numba.boolean(False)
        )
        return total > start + capacity or step & halves != halves
    share, more = _share(order), False
    for member in range(1 if mode == p.ALL_GATHER else order[p.ROWS]):
        row = p.TABLE + member * p.ROW
        left = order[row + p.SOURCE_BYTES] - step * share
        if left > 0:
            memmove((_piece(order, order[p.ME], member, stamp), order[row + p.SOURCE] + step * share, min(left, share)))
        more |= left > share
    return more


@_compiled
def _drain_reduced(address: int, stamp: int, step: int) -> None:
    order = words_at((address,))
    capacity, target = order[p.CAPACITY], numba.int64(p.TARGET)
    data = _data(order, numba.int64(0), stamp)
    if order[p.MODE] == p.ALL_REDUCE:
        _walk(address, data, step * capacity, (step + 1) * capacity, target, numba.boolean(True))
        return
    start = (step >> 1) * capacity
    size = min(_walk(address, data, start, start, target, numba.boolean(False)) - start, capacity)
    part = (size // order[p.MEMBERS] + p.VECTOR) & -p.VECTOR
    if step & 1 == 0:
        low = order[p.ME] * part
        _fold(address, _data(order, order[p.ME], stamp + 1), data + low, order[p.LANE], min(part, size - low))
        return
    for member in range(order[p.MEMBERS]):
        low, high = start + member * part, start + min((member + 1) * part, size)
        _walk(address, data + member * order[p.LANE], low, high, target, numba.boolean(False))


@_compiled
def _drain_pieces(address: int, stamp: int, step: int) -> None:
    order = words_at((address,))
    mode, share, me = order[p.MODE], _share(order), order[p.ME]
    if mode == p.REDUCE_SCATTER:
        first, second = _piece(order, numba.int64(0), me, stamp), _piece(order, numba.int64(1), me, stamp)
        size = min(order[p.TABLE + p.TARGET_BYTES] - step * share, share)
        _fold(address, order[p.TABLE + p.TARGET] + step * share, first, second - first, size)
        return
    # This member comes first: a gather copies from its source, which another member's target may overlap.
    for turn in range(me, me + order[p.MEMBERS]):
        member = turn if turn < order[p.MEMBERS] else turn - order[p.MEMBERS]
        row, source = p.TABLE + member * p.ROW, _piece(order, member, me, stamp)
        if mode == p.ALL_GATHER and member == me:
            source = order[p.TABLE + p.SOURCE] + step * share
        size = min(order[row + p.TARGET_BYTES] - step * share, share)
        if size > 0:
            memmove((order[row + p.TARGET] + step * share, source, size))


def run(address: int) -> int:
    """Carry out, or resume, the order at `address`."""
    order = words_at((address,))
    ready = order[p.BASE] + 8 * p.READY
    if order[p.POSTED] == order[p.FINISHED]:
        for index in range(order[p.ROWS]):
            for column in (p.TABLE + index * p.ROW + p.SOURCE, p.TABLE + index * p.ROW + p.TARGET):
                if order[column + 1] and not order[column]:
                    return p.NO_STORAGE
        words_at((ready + order[p.ME] * order[p.LANE],))[0] = order[p.FINISHED] + 1
    if order[p.MODE] == p.ARRIVE:
        for member in range(order[p.MEMBERS]):
            if not _linger(address, ready + member * order[p.LANE], order[p.FINISHED] + 1):
                return p.WAITING
        return p.DONE
    more = True
    while more:
        stamp, step = order[p.FINISHED] + 1, order[p.STEP]
        if order[p.POSTED] < stamp:
            _post(order, stamp, _fill(address, stamp, step))
        if not _await(address, stamp):
            return p.WAITING
        order[p.FINISHED], order[p.STEP] = stamp, step + 1
        more, agreed, balance = False, True, 0
        for member in range(order[p.MEMBERS]):
            header = words_at((_slot(order, member, stamp),))
            more |= header[p.MORE] != 0
            agreed &= header[p.STAMPED_SIGNATURE] == order[p.SIGNATURE]
            balance = ((balance & p.BALANCE_MASK) - p.BALANCE_MASK - 1) + header[p.STAMPED_BALANCE]
        if not agreed or balance & p.BALANCE_MASK:
            return p.MISMATCH
        if order[p.MODE] <= p.ALL_REDUCE_IN_PARTS:
            _drain_reduced(address, stamp, step)
        else:
            _drain_pieces(address, stamp, step)
    return p.DONE
