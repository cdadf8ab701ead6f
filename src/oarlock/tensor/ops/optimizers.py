"""Have SGD and Adam update many small distributed parameters with list operations, unless the user chose.

On the CPU they default to a loop, in which dispatch would cost more than the arithmetic of a small parameter. For large
ones the loop is better, as it needs no second copy of them all.
"""

import weakref
from typing import Any

import torch

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.tensor.dist_tensor import DistTensor

_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_SMALL = 50_000  # elements in the average shard
_switched: weakref.WeakKeyDictionary[Any, list[dict]] = weakref.WeakKeyDictionary()


def _gains(group: dict[str, Any]) -> bool:
    if group["foreach"] is not None or group["fused"] or group["differentiable"] or group.get("capturable"):
        return False
    if group.get("nesterov"):  # its list form writes to the gradients
        return False
    if any(isinstance(value, torch.Tensor) for value in (*group.values(), *group.get("betas", ()))):
        return False
    sizes = [p._spec.layout.largest for p in group["params"] if type(p) is DistTensor]
    return len(sizes) == len(group["params"]) and sum(sizes) < _SMALL * len(sizes)


def _is_known(optimizer: Any) -> bool:
    return getattr(optimizer, "unsharded", type(optimizer)) in _KNOWN


def _require_sparse_gradients(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        if any(isinstance(p, DistTensor) and isinstance(p.grad, DistTensor) for p in group["params"]):
            raise UnsupportedError(
                "SparseAdam: a parameter's gradient is dense. It is sparse if it comes from lookups with sparse=True "
                "alone, and the parameter, if it is split, has no hook and no sharded optimizer. Otherwise use Adam."
            )


def _before(optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):
        _require_sparse_gradients(optimizer)
    if _is_known(optimizer):
        for group in filter(_gains, optimizer.param_groups):
            group["foreach"] = True
            _switched.setdefault(optimizer, []).append(group)


def _after(optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    for group in _switched.pop(optimizer, ()) if _is_known(optimizer) else ():
        group["foreach"] = None


_torch.patches.before_every_step(_before)
_torch.patches.after_every_step(_after)
