"""Numba kernels over ids and rows. They are bound by memory latency, so each prefetches a few items ahead."""

from typing import Any

import numpy as np

from oarlock.sparse.engine.jit import kernel
from oarlock.sparse.engine.simd import Lanes, along_row, below, fence, floats_at, ints_at, mix, prefetch, stream_line

_AHEAD = 32
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
# The hashes for a batch and for a server must be unrelated: all the ids on one server share the second.
_BATCH_SALT, _SERVER_SALT = 0x243F6A8885A308D3, 0x452821E638D01377


@kernel("i8(i8[::1], b1, i8, i4[::1], i8[::1], i4[::1])")
def deduplicate(ids: Any, pads: bool, padding: int, seen: Any, distinct: Any, inverse: Any) -> int:
    """Fill `distinct` from position 1, and `inverse` with positions counted from there, or -1 for padding."""
    count, size, base = np.int64(0), len(seen), np.int64(seen.ctypes.data)
    for i in range(len(ids)):
        inverse[i] = below(mix(ids[i], _BATCH_SALT), size)
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(base, 4 * inverse[np.uint64(i + _AHEAD)])
        key, place = ids[i], np.uint64(inverse[i])
        if pads and key == padding:
            inverse[i] = -1
            continue
        # Whether an id is new cannot be predicted. An empty place points to a copy of it, so only a collision branches.
        distinct[0], found = key, np.uint64(seen[place])
        while distinct[found] != key:
            place = np.uint64((np.int64(place) + 1) & (size - 1))
            found = np.uint64(seen[place])
        is_new = np.int64(found == 0)
        distinct[np.uint64(count + 1)] = key
        count += is_new
        number = np.int64(found) | (count & -is_new)
        seen[place] = number
        inverse[i] = number - 1
    return int(count)


@kernel("void(i8[::1], i8, u2[::1])")
def assign_servers(ids: Any, servers: int, owners: Any) -> None:
    for i in range(len(ids)):
        owners[i] = below(mix(ids[i], _SERVER_SALT), servers)


@kernel("void(f4[:, ::1], i4[::1], i8[::1], i8, i8, i8, f4)")
def randomize(target: Any, rows: Any, ids: Any, seed: int, start: int, stop: int, bound: float) -> None:
    """Fill some columns with values that are uniform within ±bound, and depend on (seed, id, column) alone."""
    for i in range(len(ids)):
        stream, row = mix(ids[i], mix(seed, _GOLDEN)), rows[i]
        for column in range(start, stop):
            target[row, column] = np.float32(mix(stream, (column + 1) * _GOLDEN) >> 40) * np.float32(2.0**-23) * bound


@along_row
def _copy(target: Lanes, source: Lanes) -> Any:
    return (source,)


@along_row
def _add_scaled(total: Lanes, before: Lanes, x: Lanes, *, scale: Lanes) -> Any:
    return (before + scale * x,)


@kernel("void(f4[:, ::1], f4[:, ::1], i4[::1], i4[::1], f4[::1], f4[:, ::1], b1)")
def take(source: Any, narrow: Any, rows: Any, places: Any, zeros: Any, out: Any, past_cache: bool) -> None:
    """out[i] = the first columns of source[rows[places[i]]]. Empty `rows` stand for all in order.

    A -1 gives `zeros`, and row -2 - n gives the first float of narrow[n] and then zeros. For `past_cache`
    (non-temporal stores), each row of `out` must be whole cache lines.
    """
    base, stride, nothing = np.int64(source.ctypes.data), source.strides[0], np.int64(zeros.ctypes.data)
    narrow_base, narrow_stride = np.int64(narrow.ctypes.data), narrow.strides[0]
    width, count = out.shape[1], len(places)
    heads, bodies = np.empty(2 * _AHEAD, np.int64), np.empty(2 * _AHEAD, np.int64)
    for ahead in range(count + 2 * _AHEAD):
        i, turn = ahead - 2 * _AHEAD, np.uint64(ahead & (2 * _AHEAD - 1))
        if i >= 0:
            target, head, body = np.int64(out.ctypes.data) + 4 * width * i, heads[turn], bodies[turn]
            if past_cache:
                stream_line(target, body, head)
                for offset in range(64, 4 * width, 64):
                    stream_line(target + offset, body + offset, body + offset)
            else:
                _copy(width, (target, body), ())
                floats_at(target)[0] = floats_at(head)[0]
        if ahead < count:
            row = np.int64(places[np.uint64(ahead)])
            if row >= 0 and len(rows):
                row = np.int64(rows[np.uint64(row)])
            # Masks, since a row's kind cannot be predicted.
            body = nothing + ((base + row * stride - nothing) & ~(row >> 63))
            head = body + ((narrow_base + (-2 - row) * narrow_stride - nothing) & ((row + 1) >> 63))
            heads[turn], bodies[turn] = head, body
            prefetch(head, 0)
            prefetch(body, 4 * width - 4)
    fence(0, 0)


@kernel("void(f4[:, ::1], u1[::1], i4[::1], f4[:, ::1], i4[::1], f4[::1], f4[::1], f4)")
def add_rows(
    sums: Any, begun: Any, targets: Any, values: Any, sources: Any, weights: Any, zeros: Any, scale: Any
) -> None:
    """sums[targets[i]] += scale * weights[i] * values[sources[i]], unless the target is -1.

    Empty `sources` stand for i, and empty `weights` for 1. A sum that is not `begun` starts from the row `zeros`, which
    spares a pass to clear them.
    """
    base, first, width = np.int64(sums.ctypes.data), np.int64(values.ctypes.data), sums.shape[1]
    nothing = np.int64(zeros.ctypes.data)
    for i in range(len(targets)):
        source = first + 4 * width * (sources[i] if len(sources) else i)
        if i + _AHEAD < len(targets):
            prefetch(base, 4 * width * targets[np.uint64(i + _AHEAD)])
            prefetch(source, 2048)
        target = targets[i]
        if target >= 0:
            total, factor = base + 4 * width * target, scale * weights[i] if len(weights) else scale
            before = nothing + (total - nothing) * np.int64(begun[np.uint64(target)])
            begun[np.uint64(target)] = 1
            _add_scaled(width, (total, before, source), (factor,))


@kernel("void(i4[::1], f4[::1], f4[::1], f4[::1], f4[:, ::1])")
def add_counts(targets: Any, shows: Any, clicks: Any, slots: Any, counts: Any) -> None:
    """Sum the shows and clicks of each target but -1, and keep its highest slot. One number stands for all."""
    each_show, each_click, each_slot = len(shows) > 1, len(clicks) > 1, len(slots) > 1
    for i in range(len(targets)):
        if targets[i] >= 0:
            total = floats_at(np.int64(counts.ctypes.data) + 12 * targets[i])
            total[0] += shows[np.uint64(i * each_show)]
            total[1] += clicks[np.uint64(i * each_click)]
            total[2] = max(total[2], slots[np.uint64(i * each_slot)])


@kernel("b1(f4[:, ::1])")
def is_finite(values: Any) -> bool:
    bits, highest = ints_at(np.int64(values.ctypes.data)), np.int32(0)
    for i in range(values.size):
        highest = max(highest, np.int32(bits[i] & 0x7FFFFFFF))
    return bool(highest < 0x7F800000)
