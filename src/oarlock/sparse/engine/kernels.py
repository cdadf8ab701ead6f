"""Numba kernels over ids and rows. They are bound by memory latency, so each prefetches a few items ahead."""

from typing import Any

import numpy as np

from oarlock.sparse.engine.jit import kernel
from oarlock.sparse.engine.simd import Lanes, along_row, below, fence, first_equal, mix, prefetch, stream_line

# A bucket of the index is one cache line: five ids as int64, then five row numbers and a count as int32.
BUCKET_IDS, FIRST_ROW, COUNT = 5, 10, 15
SGD, ADAGRAD, ROWWISE, ADAM, PADDLE_ADAGRAD, PADDLE_ROWWISE, PADDLE_ADAM = range(7)
RULES = {
    "sgd": SGD,
    "adagrad": ADAGRAD,
    "rowwise": ROWWISE,
    "adam": ADAM,
    "paddle_adagrad": PADDLE_ADAGRAD,
    "paddle_rowwise": PADDLE_ROWWISE,
    "paddle_adam": PADDLE_ADAM,
}

_AHEAD = 32
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
# The hashes for a batch, a bucket and a server must be unrelated: all the ids on one server share the last.
_BATCH_SALT, _BUCKET_SALT, _SERVER_SALT = 0x243F6A8885A308D3, 0x13198A2E03707344, 0x452821E638D01377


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
        found = np.uint64(seen[place])
        # Whether an id is new cannot be predicted, so only a collision is a branch.
        while (found != 0) & (distinct[found] != key):
            place = np.uint64((np.int64(place) + 1) & (size - 1))
            found = np.uint64(seen[place])
        is_new = np.int64(found == 0)
        count += is_new
        number = np.int64(found) | (count & -is_new)
        seen[place] = number
        distinct[np.uint64(number)] = key
        inverse[i] = number - 1
    return int(count)


@kernel("void(i8[::1], i8, u2[::1])")
def assign_servers(ids: Any, servers: int, owners: Any) -> None:
    for i in range(len(ids)):
        owners[i] = below(mix(ids[i], _SERVER_SALT), servers)


@kernel("i8(i4[:, ::1], i8[::1], i4[::1])")
def find(index: Any, ids: Any, rows: Any) -> int:
    """Fill in each id's row, or -1, and count those that have none."""
    base, buckets, missing = np.int64(index.ctypes.data), len(index), 0
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(base, 64 * below(mix(ids[i + _AHEAD], _BUCKET_SALT), buckets))
        bucket = below(mix(ids[i], _BUCKET_SALT), buckets)
        while True:
            position, count = first_equal(base + 64 * bucket, ids[i]), index[bucket, COUNT]
            if position < count:
                rows[i] = index[bucket, FIRST_ROW + position]
                break
            if count < BUCKET_IDS:
                rows[i] = -1
                missing += 1
                break
            bucket = bucket + 1 if bucket + 1 < buckets else 0
    return missing


@kernel("void(i4[:, ::1], i8[:, ::1], i8[::1], i4[::1])")
def insert(index: Any, index_ids: Any, ids: Any, rows: Any) -> None:
    """Add distinct ids that the index lacks and has room for. `index_ids` is its memory read as int64."""
    base, buckets = np.int64(index.ctypes.data), len(index)
    for i in range(len(ids)):
        if i + _AHEAD < len(ids):
            prefetch(base, 64 * below(mix(ids[i + _AHEAD], _BUCKET_SALT), buckets))
        bucket = below(mix(ids[i], _BUCKET_SALT), buckets)
        while index[bucket, COUNT] == BUCKET_IDS:
            bucket = bucket + 1 if bucket + 1 < buckets else 0
        position = index[bucket, COUNT]
        index_ids[bucket, position] = ids[i]
        index[bucket, FIRST_ROW + position] = rows[i]
        index[bucket, COUNT] = position + 1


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


@along_row
def _sum_squares(x: Lanes) -> Any:
    return x * x


@along_row
def _sum_differences(x: Lanes) -> Any:
    return x - x


@along_row
def _adagrad(weight: Lanes, total: Lanes, grad: Lanes, *, lr: Lanes, eps: Lanes) -> Any:
    total = total + grad * grad
    return weight - lr * (grad / (total.sqrt() + eps)), total


@along_row
def _paddle_adagrad(weight: Lanes, total: Lanes, grad: Lanes, *, lr: Lanes, start: Lanes) -> Any:
    return weight - lr * grad * (start / (start + total)).sqrt(), total + grad * grad


@along_row
def _adam(weight: Lanes, m: Lanes, v: Lanes, grad: Lanes, *, lr: Lanes, eps: Lanes, rate1: Lanes, rate2: Lanes) -> Any:
    m, v = m + (grad - m) * rate1, v + (grad * grad - v) * rate2
    return weight - lr * (m / (v.sqrt() + eps)), m, v


@kernel("void(f4[:, ::1], i4[::1], i4[::1], f4[:, ::1], b1)")
def take(source: Any, rows: Any, places: Any, out: Any, past_cache: bool) -> None:
    """out[i] = the first columns of source[rows[places[i]]], or zeros for a -1. Empty `rows` stand for all in order.

    For `past_cache` (non-temporal stores), each row of `out` must be whole cache lines.
    """
    base, stride, target, width = (
        np.int64(source.ctypes.data),
        source.strides[0],
        np.int64(out.ctypes.data),
        out.shape[1],
    )
    for i in range(len(places)):
        if i + 2 * _AHEAD < len(places):
            row = places[np.uint64(i + 2 * _AHEAD)]
            ahead = base + stride * (rows[np.uint64(max(row, 0))] if len(rows) else row)
            prefetch(ahead, 0)
            prefetch(ahead, 4 * width - 4)
        row = places[i]
        if row >= 0 and len(rows):
            row = rows[np.uint64(row)]
        if row < 0:
            for column in range(width):
                out[i, column] = 0
        elif past_cache:
            for offset in range(0, 4 * width, 64):
                stream_line(target + 4 * width * i + offset, base + row * stride + offset)
        else:
            _copy(width, (target + 4 * width * i, base + row * stride), ())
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


@kernel("b1(f4[:, ::1])")
def is_finite(values: Any) -> bool:
    return _sum_differences(values.size, (np.int64(values.ctypes.data),), ()) == 0


@kernel("void(i8, f4[:, ::1], i4[::1], f4[:, ::1], i8, i8, f4, f4, f4, f4)")
def update(
    rule: int, data: Any, rows: Any, grads: Any, start: int, state: int, lr: Any, eps: Any, rate1: Any, rate2: Any
) -> None:
    """Apply `grads` to the weights from column `start`, with the rule's state from column `state`.

    The rates are 1 - beta. Paddle's Adagrad rules take their initial sum as `eps`.
    """
    base, stride, first, width = (
        np.int64(data.ctypes.data),
        data.strides[0],
        np.int64(grads.ctypes.data),
        grads.shape[1],
    )
    one = np.float32(1)
    for i in range(len(rows)):
        if i + _AHEAD < len(rows):
            ahead = base + rows[i + _AHEAD] * stride
            for offset in range(0, min(stride, 512), 64):
                prefetch(ahead, offset)
            prefetch(ahead, stride - 4)
        row = rows[i]
        weight, kept, grad = base + row * stride + 4 * start, base + row * stride + 4 * state, first + 4 * width * i
        if rule == ADAGRAD:
            _adagrad(width, (weight, kept, grad), (lr, eps))
        elif rule == PADDLE_ADAGRAD:
            _paddle_adagrad(width, (weight, kept, grad), (lr, eps))
        elif rule == ADAM or rule == PADDLE_ADAM:  # noqa: SIM109
            step, powers = lr, state + 2 * width
            if rule == PADDLE_ADAM:
                step = lr * np.sqrt(one - data[row, powers + 1]) / (one - data[row, powers])
                data[row, powers] *= one - rate1
                data[row, powers + 1] *= one - rate2
            _adam(width, (weight, kept, kept + 4 * width, grad), (step, eps, rate1, rate2))
        else:
            step = lr
            if rule != SGD:
                before = data[row, state]
                after = before + _sum_squares(width, (grad,), ()) / np.float32(width)
                data[row, state] = after
                step = lr / (np.sqrt(after) + eps) if rule == ROWWISE else lr * np.sqrt(eps / (eps + before))
            _add_scaled(width, (weight, weight, grad), (-step,))
