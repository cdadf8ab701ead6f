"""What else may be watching a call on a DistTensor: torch's modes, tracers and transforms.

They would all see the call on the shards, and take a part for the value.
"""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.tensor.dist_tensor import DistTensor, refuse_if_traced


class _Script(threading.local):
    tracks_gradients = False
    """Whether this thread is inside a TorchScript call that was made in grad mode."""
    refusal: UnsupportedError | None = None
    """What was raised inside that call. The interpreter passes on a RuntimeError without its text."""


script = _Script()


def refuse_observers(name: str) -> None:
    refuse_if_traced(name)
    for mode in _torch.dispatch.dispatch_modes():
        if _torch.dispatch.is_make_fx(mode):
            raise UnsupportedError(
                f"{name}: make_fx and torch.export would record this rank's part of a DistTensor as a constant. "
                "Use ol.to_static, or trace with its full_tensor()."
            )
        if not (_torch.dispatch.is_stock_mode(mode) or getattr(mode, "per_rank", False)):
            raise UnsupportedError(
                f"{name}: the dispatch mode {type(mode).__name__} would see this rank's part of a DistTensor as if it "
                "were the whole. Use a TorchFunctionMode, which sees whole values. If the mode is meant to watch "
                "each rank's own work, give it the attribute `per_rank = True`."
            )


def refuse_lost_gradient(name: str, operands: Sequence[Tensor]) -> None:
    """For a call that skipped `__torch_function__`: the layers above believe that no DistTensor needs a gradient."""
    tracked = [isinstance(t, DistTensor) for t in operands if t.requires_grad]
    if any(tracked) and script.tracks_gradients:
        script.refusal = UnsupportedError(
            f"{name}: a TorchScript module holds a DistTensor, whose gradient it would lose. "
            "Train the module as it was before torch.jit.script, or pass the tensor as an argument."
        )
        raise script.refusal
    # With a plain operand that needs one, autograd replaces the result's history with its own.
    if any(tracked) and not all(tracked) and torch.is_grad_enabled():
        raise UnsupportedError(f"{name}: this call hides a DistTensor's gradient from us. Pass its full_tensor().")
