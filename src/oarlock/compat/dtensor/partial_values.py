"""Where a program could count on DTensor's partial values, which it may be adding up by hand.

Oarlock reduces a gradient in backward, and DTensor leaves it `Partial`. Such a gradient is marked, and so is a result
that DTensor would leave `Partial` for that reason. A marked tensor says `Partial`, and has no local part to give.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.local import shard_of

Axes = frozenset[int]
"""The mesh dimensions along which DTensor would have a partial value."""
_NONE: Axes = frozenset()
_VALUE, _GRADIENT, _BOUNDARY = "oarlock_partial_axes", "oarlock_partial_grad_axes", "oarlock_reduces_grad"
_KEPT = "oarlock_keeps_partial_axes"


def axes_of(tensor: Tensor) -> Axes:
    return vars(tensor).get(_VALUE, _NONE)


def mark(tensor: Any, axes: Axes) -> Any:
    if axes and type(tensor) is DistTensor and _KEPT not in vars(tensor):
        vars(tensor)[_VALUE] = axes
    return tensor


def keep_mark(gradient: Any, axes: Axes) -> None:
    """For a gradient that the program assigned: DTensor adds later ones to it in the placements that it has."""
    vars(gradient).update({_VALUE: axes, _KEPT: True})


def _notes(local: Any) -> dict[str, Any]:
    return vars(local) if local.grad_fn is None else local.grad_fn.metadata


def gradient_marker(tensor: Any) -> Callable[[Any], Any]:
    """What marks a gradient of `tensor`. It does not keep the tensor alive, so a hook may hold it."""
    notes = _notes(shard_of(tensor)) if type(tensor) is DistTensor else {}
    return lambda gradient: mark(gradient, notes.get(_GRADIENT, _NONE))


def note_gradient(tensor: Any, axes: Axes) -> None:
    """DTensor's gradient for `tensor` would be partial, and so would those of what it was computed from."""
    if not axes or type(tensor) is not DistTensor or not (local := shard_of(tensor)).requires_grad:
        return
    stack = [(_notes(local), local.grad_fn)]
    while stack:
        notes, node = stack.pop()
        if axes <= (known := notes.get(_GRADIENT, _NONE)):
            continue
        notes[_GRADIENT] = known | axes
        if node is not None and _BOUNDARY not in notes:
            for child, _ in node.next_functions:
                if child is not None:
                    leaf = _torch.autograd.leaf_of(child)
                    stack.append((child.metadata, child) if leaf is None else (vars(leaf), None))


def reduces_gradient(local: Tensor) -> Tensor:
    """Note that DTensor's backward reduces the gradient of this result, as for `from_local` and `redistribute`."""
    if local.grad_fn is not None:
        _notes(local)[_BOUNDARY] = True
    return local


def require_unmarked(tensor: Tensor) -> None:
    if axes_of(tensor):
        raise UnsupportedError(
            "to_local: DTensor gives one rank's partial value of this gradient, and oarlock has reduced it already, "
            "so a sum by hand would count it twice. Use full_tensor(), or redistribute it first, and drop that sum. "
            "OARLOCK_KEEP_DTENSOR=1 keeps PyTorch's tensors."
        )
