"""Let DistributedDataParallel average the gradients that accumulate in an autograd context.

DDP acts when a gradient reaches `.grad`, which a context's never do. So they pass through `.grad` once more.
"""

import weakref

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from oarlock import _torch
from oarlock.errors import UnsupportedError

_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_torch.patches.before_ddp_forward(_wrappers.add)


def average(new: dict[Tensor, Tensor], totals: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Take the wrapped parameters' gradients out of `new`, and return their new totals."""
    wrappers = [ddp for ddp in list(_wrappers) if any(p in new for p in ddp.parameters())]
    if not wrappers:
        return {}
    if any(ddp.static_graph for ddp in wrappers):
        raise UnsupportedError("backward: an autograd context cannot serve DDP's static_graph=True. Leave it off.")
    before = {p: p.grad for ddp in wrappers for p in ddp.parameters() if p.requires_grad}
    reached = [p for p in before if p in new]
    try:
        for parameter in before:
            parameter.grad = totals[parameter].clone() if parameter in totals else None
        with _torch.autograd.without_gradient_hooks(reached):  # they have run
            torch.autograd.backward(reached, [new.pop(p) for p in reached])
        return {p: p.grad.clone() for p in before if p.grad is not None}
    finally:
        for parameter, gradient in before.items():
            parameter.grad = gradient
