"""A plain total that a DistTensor is added to holds a global value, which must not be summed over the ranks again.

Libraries such as torchmetrics do that whenever torch has a process group. So while it has one, the total becomes a
replicated DistTensor, which torch's collectives refuse.
"""

import weakref
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import _torch
from oarlock.layout import Layout
from oarlock.tensor.dist_tensor import DistTensor, users_shards, wrap
from oarlock.tensor.spec import spec_for
from oarlock.tensor.views import adopt

_ACCUMULATIONS = {"add", "sub", "addcmul", "addcdiv", "addmm", "addmv", "addr", "index_add", "scatter_add"}
_by_shard: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The totals, by their shard's id. To views that were taken earlier, that shard is the base."""


def accumulates(name: str, args: tuple) -> bool:
    """For a write into a plain tensor. `totals[i] += x` ends in an assignment, and its slice may know of no base."""
    if name == "__setitem__":
        return type(value := args[2]) is DistTensor and value._link is None and id(value._local) in _by_shard
    return name in _ACCUMULATIONS


def protect(total: Any, operands: list[Tensor]) -> None:
    """The object itself changes class, since `total.add_(x)` rebinds no name. Its memory and graph stay."""
    mesh = next((t._spec.layout.mesh for t in operands if isinstance(t, DistTensor)), None)
    if mesh is None or len(mesh.ranks) == 1 or not dist.is_initialized():
        return
    if type(total) is not Tensor or total.layout is not torch.strided or id(total) in users_shards:
        return
    base: Any = None
    if _torch.tensors.is_view(total):  # as in `totals[i] += x`
        base = _torch.tensors.base_of(total)
        if (owner := _by_shard.get(id(base))) is not None and owner._local is base:
            base = owner
        protect(base, operands)
    if total.requires_grad and (_torch.tensors.is_no_grad_view(total) or total.is_leaf or total.retains_grad):
        return  # torch gives the first no `is_leaf` once it is written to, and refuses to swap the last
    spec = spec_for(Layout.replicated(mesh, total.shape), total.dtype, total.device, total.stride())
    local: Any = wrap(total, spec)
    _torch.tensors.swap_contents(total, local)
    local.__class__, local.__dict__, total.__class__ = Tensor, {}, DistTensor
    vars(total).update(_local=local, _spec=spec, _exposed=True)
    _by_shard[id(local)] = total
    if isinstance(base, DistTensor):
        adopt(cast(DistTensor, total), base)  # or the base would not get this write's fingerprint
