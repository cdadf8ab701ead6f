"""Cache an operand's reshards, so that three projections of one input cost one collective each way.

What is cached depends only on what all ranks share, and lasts exactly as long as the operand: a cache that one rank
had emptied and another not would make them call different collectives.
"""

import itertools

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock import _torch
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.resharding.resharder import Resharder
from oarlock.tensor.views import stamp_of, watch

_fanned_plain = WeakIdKeyDictionary()
_priorities = itertools.count()


def cached_reshard(operand: Tensor, local: Tensor, how: Resharder) -> Tensor:
    """`how(local)`, where `local` is the operand's shard, or the operand itself if it is plain."""
    tracked = local.requires_grad and torch.is_grad_enabled()
    if not tracked and not how.steps:
        return local
    if (
        tracked
        and how.keeps_memory
        and type(operand) is DistTensor
        and local.is_leaf
        and local.grad_dtype is local.dtype
        and not _torch.dispatch.is_traced()
    ):
        kept = operand._leaf_reshards and operand._leaf_reshards.get(how.key)
        return kept[2] if kept and kept[0] == local.data_ptr() else _reshard_leaf(operand, local, how)
    if local.is_leaf and (local.requires_grad or isinstance(operand, torch.nn.Parameter)):
        # A gathered parameter is too large to keep. The view keeps a plain leaf out of the gradient buckets, since
        # nothing would tell us when its `.grad` is read.
        return _watched(operand, local.view_as(local) if tracked and operand is local else local, how)
    if type(operand) is DistTensor:
        if operand._exposed and not tracked:
            return _watched(operand, local, how)
        stamp: tuple = stamp_of(operand)
        if operand._reshards is None:
            operand._reshards = {}
        cache = operand._reshards
    elif how.steps:
        return how(local)
    else:
        # Nobody counts a plain tensor's writes, but its fan-out shares its memory, so only the graph can go stale.
        stamp = (local.grad_fn, how.target.mesh)
        cache = _fanned_plain.setdefault(operand, {})
    key = (how.key, tracked, torch.is_inference_mode_enabled())
    entry = cache.get(key)
    if entry is None or entry[0] != stamp or entry[1] != _torch.tensors.version(entry[2]):
        result = _watched(operand, local, how, kept=True)
        if result is local:
            return result
        entry = cache[key] = (stamp, _torch.tensors.version(result), result)
    return entry[2]


def _watched(operand: Tensor, local: Tensor, how: Resharder, kept: bool = False) -> Tensor:
    result = how(local)
    if how.steps and type(operand) is DistTensor and not _torch.tensors.shares_storage(result, local):
        watch(operand, result, kept)
    return result


def follow_data(tensor: DistTensor, data: Tensor) -> None:
    """Before `.data` is assigned. Autograd may have saved an alias of the shard, where one process saves the tensor."""
    for *_, alias in (*(tensor._leaf_reshards or {}).values(), *(tensor._reshards or {}).values()):
        if _torch.tensors.shares_storage(alias, tensor._local) and alias.shape == data.shape:
            alias.data = data


def _reshard_leaf(parameter: DistTensor, local: Tensor, how: Resharder) -> Tensor:
    """A reshard that aliases the parameter, and whose node saves nothing, serves for all steps."""
    if parameter._leaf_reshards is None:
        parameter._leaf_reshards = {}
    priority = parameter._leaf_reshards[how.key][1] if how.key in parameter._leaf_reshards else next(_priorities)
    result = how(local)
    # By its age the node would run last, and no all-reduce could overlap with backward.
    _torch.autograd.run_early(result.grad_fn, priority)
    parameter._leaf_reshards[how.key] = (local.data_ptr(), priority, result)
    return result
