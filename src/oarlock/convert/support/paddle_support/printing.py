"""Print a tensor as PyTorch does by default, but for its `grad_fn`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .tensors import cast, kind

_WIDTH, _EDGE, _MOST, _OPENING = 80, 3, 1000, "tensor("
# The first three go unsaid.
_NAMES = (
    "float32", "int64", "bool", "float16", "bfloat16", "float64", "uint8", "int8", "int16", "int32", "complex64",
    "complex128",
)  # fmt: skip


def _style(values: np.ndarray) -> tuple[Callable[[Any], str], int]:
    """How each number is written, and the width of a column."""
    if values.dtype.kind != "f":
        return str, max(len(str(value)) for value in values.flat)
    telling = values[np.isfinite(values) & (values != 0)]
    sizes, whole = np.abs(telling), bool((telling == np.ceil(telling)).all())
    wide = sizes.size and (sizes.max() / sizes.min() > 1000 or sizes.max() > 1e8 or sizes.min() < 1e-4)

    def spell(value: float) -> str:
        return f"{value:.4e}" if wide else f"{value:.0f}." if whole and np.isfinite(value) else f"{value:.4f}"

    return spell, max((len(spell(value)) for value in telling), default=1)


def _rows(values: np.ndarray, cut: list[bool], indent: int, spell: Callable[[Any], str], width: int) -> str:
    if not values.ndim:
        return spell(values[()]).rjust(width)
    items = [_rows(np.asarray(item), cut[1:], indent + 1, spell, width) for item in values]
    if cut[0]:
        items.insert(_EDGE, "..." if values.ndim > 1 else " ...")
    if values.ndim == 1:
        count = max((_WIDTH - indent) // (width + 2), 1)
        items = [", ".join(items[start : start + count]) for start in range(0, len(items), count)]
    return "[" + ("," + "\n" * max(values.ndim - 1, 1) + " " * (indent + 1)).join(items) + "]"


def type_name(dtype: Any) -> str:
    return next((name for name in _NAMES if getattr(paddle, name) == dtype), dtype.name.lower())


def text(x: Tensor) -> str:
    name = type_name(x.dtype)
    if 0 in x.shape:
        body, notes = "[]", [f"size={tuple(x.shape)}"] * (x.ndim > 1) + [f"dtype=torch.{name}"] * (name != "float32")
    else:
        values = cast(x.detach(), paddle.float64 if kind(x.dtype) == 2 else None).numpy()
        cut = [values.size > _MOST and size > 2 * _EDGE for size in values.shape]
        for dim in np.flatnonzero(cut):
            values = values.take([*range(_EDGE), *range(-_EDGE, 0)], dim)
        body = _rows(values, cut, len(_OPENING), *_style(values))
        notes = [f"dtype=torch.{name}"] * (name not in _NAMES[:3])
    done = _OPENING + body
    # PyTorch takes a line for two columns longer than it is, unless a note started it.
    slack = 2
    for note in notes + ["requires_grad=True"] * (x.is_leaf and not x.stop_gradient):
        fits = len(done.rpartition("\n")[2]) + slack + len(note) + 2 <= _WIDTH
        done, slack = (f"{done}, {note}", slack) if fits else (f"{done},\n{' ' * len(_OPENING)}{note}", 0)
    return done + ")"
