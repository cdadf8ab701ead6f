"""Numba kernels that apply gradients to rows: each optimizer's rule, and the accessor's counting around it."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from oarlock.sparse.engine.jit import kernel
from oarlock.sparse.engine.simd import Lanes, along_row, floats_at, prefetch
from oarlock.sparse.engine.spec import ADMITTED, CLICK, DELTA, SHOW, SLOT, UNSEEN

RULES = ("sgd", "adagrad", "rowwise", "adam", "paddle_adagrad", "paddle_rowwise", "paddle_adam", "ftrl")
SGD, ADAGRAD, ROWWISE, ADAM, PADDLE_ADAGRAD, PADDLE_ROWWISE, PADDLE_ADAM, FTRL = range(len(RULES))
_AHEAD = 24


@along_row
def _descend(weight: Lanes, grad: Lanes, *, step: Lanes, shows: Lanes, decay: Lanes) -> Any:
    return (weight - step * (grad / shows + decay * weight),)


@along_row
def _sum_squares(weight: Lanes, grad: Lanes, *, shows: Lanes, decay: Lanes) -> Lanes:
    grad = grad / shows + decay * weight
    return grad * grad


@along_row
def _adagrad(weight: Lanes, total: Lanes, grad: Lanes, *, lr: Lanes, eps: Lanes, decay: Lanes) -> Any:
    grad = grad + decay * weight
    total = total + grad * grad
    return weight - lr * (grad / (total.sqrt() + eps)), total


@along_row
def _paddle_adagrad(
    weight: Lanes, total: Lanes, grad: Lanes, *, lr: Lanes, start: Lanes, shows: Lanes, decay: Lanes
) -> Any:
    grad = grad / shows + decay * weight
    return weight - lr * grad * (start / (start + total)).sqrt(), total + grad * grad


@along_row
def _adam(weight: Lanes, m: Lanes, v: Lanes, grad: Lanes, *, lr: Lanes, eps: Lanes, rate1: Lanes, rate2: Lanes) -> Any:
    m, v = m + (grad - m) * rate1, v + (grad * grad - v) * rate2
    return weight - lr * (m / (v.sqrt() + eps)), m, v


@along_row
def _ftrl(
    weight: Lanes, n: Lanes, z: Lanes, grad: Lanes, *, lr: Lanes, beta: Lanes, l1: Lanes, l2: Lanes, zero: Lanes
) -> Any:
    total = n + grad * grad
    z = z + grad - (total.sqrt() - n.sqrt()) / lr * weight
    excess = z.if_above(l1, l1 - z, (zero - l1).if_above(z, zero - l1 - z, zero))
    scale = (beta + total.sqrt()) / lr + l2
    # With no gradient so far and no beta or l2, the formula is 0 / 0.
    return scale.if_above(zero, excess / scale, weight), total, z


@along_row
def _clip(weight: Lanes, *, lowest: Lanes, highest: Lanes) -> Any:
    return (weight.if_above(highest, highest, lowest.if_above(weight, lowest, weight)),)


@register_jitable(error_model="numpy", forceinline=True)
def _step(rule: int, width: int, weight: int, state: int, grad: int, shows: Any, constants: Any) -> None:
    """One step for `width` floats, given by their addresses. Only Paddle's Adagrad rules read `shows`."""
    lr, eps, rate1, rate2, l1, l2 = constants
    one, second = np.float32(1), state + 4 * width
    if rule == ADAGRAD:
        _adagrad(width, (weight, state, grad), (lr, eps, l2))
    elif rule == PADDLE_ADAGRAD:
        _paddle_adagrad(width, (weight, state, grad), (lr, eps, shows, l2))
    elif rule == ADAM or rule == PADDLE_ADAM:  # noqa: SIM109
        if rule == PADDLE_ADAM:
            powers = floats_at(state + 8 * width)
            lr = lr * np.sqrt(one - powers[1]) / (one - powers[0])
            powers[0] *= one - rate1
            powers[1] *= one - rate2
        _adam(width, (weight, state, second, grad), (lr, eps, rate1, rate2))
    elif rule == FTRL:
        if lr > 0:
            _ftrl(width, (weight, state, second, grad), (lr, eps, l1, l2, np.float32(0)))
    else:
        if rule != SGD:
            before = floats_at(state)[0]
            after = before + _sum_squares(width, (weight, grad), (shows, l2)) / np.float32(width)
            floats_at(state)[0] = after
            lr = lr / (np.sqrt(after) + eps) if rule == ROWWISE else lr * np.sqrt(eps / (eps + before))
        _descend(width, (weight, grad), (lr, shows, l2))


@register_jitable(forceinline=True)
def _prefetch_row(address: int, size: int) -> None:
    for offset in range(0, min(size, 512), 64):
        prefetch(address, offset)
    prefetch(address, size - 4)


@kernel("void(i8, f4[:, ::1], i4[::1], f4[:, ::1], UniTuple(f4, 6))")
def update(rule: int, data: Any, rows: Any, grads: Any, constants: Any) -> None:
    """Apply `grads` to rows that are weights and then the rule's state."""
    base, stride, first, dim = np.int64(data.ctypes.data), data.strides[0], np.int64(grads.ctypes.data), grads.shape[1]
    for i in range(len(rows)):
        if i + _AHEAD < len(rows):
            _prefetch_row(base + rows[np.uint64(i + _AHEAD)] * stride, stride)
        row = base + rows[i] * stride
        _step(rule, dim, row, row + 4 * dim, first + 4 * dim * i, np.float32(1), constants)


@kernel(
    "i8(i8, f4[:, ::1], i4[::1], i4[::1], f4[:, ::1], f4[:, ::1],"
    " UniTuple(f4, 6), UniTuple(i8, 3), UniTuple(f4, 5), i4[::1])"
)
def update_counted(
    rule: int,
    data: Any,
    rows: Any,
    which: Any,
    grads: Any,
    counts: Any,
    constants: Any,
    form: Any,
    accessor: Any,
    due: Any,
) -> int:
    """Count and apply the items `which` of an update to `rows`, and list in `due` those that are now to be admitted."""
    embed_state, embedx_state, by_show = form
    nonclk_coeff, click_coeff, threshold, lowest, highest = accessor
    base, stride, first, dim = np.int64(data.ctypes.data), data.strides[0], np.int64(grads.ctypes.data), grads.shape[1]
    found, one, is_bounded = 0, np.float32(1), highest < np.inf
    for at in range(len(rows)):
        if at + _AHEAD < len(rows):
            _prefetch_row(base + rows[np.uint64(at + _AHEAD)] * stride, stride)
            prefetch(first, 4 * dim * which[np.uint64(at + _AHEAD)])
        i, row = np.uint64(which[at]), base + rows[at] * stride
        shows, clicks, counters, grad = counts[i, 0], counts[i, 1], floats_at(row + stride), first + 4 * dim * which[at]
        show, click = counters[SHOW] + shows, counters[CLICK] + clicks
        counters[SHOW], counters[CLICK], counters[SLOT], counters[UNSEEN] = show, click, counts[i, 2], 0
        counters[DELTA] += (shows - clicks) * nonclk_coeff + clicks * click_coeff
        shows = shows if by_show and shows > 0 else one
        _step(rule, 1, row, row + 4 * embed_state, grad, shows, constants)
        is_admitted = counters[ADMITTED] > 0
        if not is_admitted:
            due[found] = i
            found += (show - click) * nonclk_coeff + click * click_coeff >= threshold
        elif dim > 1:
            _step(rule, dim - 1, row + 4, row + 4 * embedx_state, grad + 4, shows, constants)
        if is_bounded:
            _clip(dim if is_admitted else 1, (row,), (lowest, highest))
    return found
