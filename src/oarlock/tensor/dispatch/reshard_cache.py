"""Remember an operand's moves, so that three projections of one input cost one collective each way.

What is remembered depends only on what all ranks share, and lasts exactly as long as the operand: a cache that one rank
had emptied and another not would make them call different collectives.
"""

import itertools

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock import _torch
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.resharding.resharder import Resharder
from oarlock.tensor.views import stamp_of

_fanned_plain = WeakIdKeyDictionary()
_ranks = itertools.count()


def moved(operand: Tensor, local: Tensor, how: Resharder) -> Tensor:
    """`how(local)`, where `local` is the operand's shard, or the operand itself if it is plain."""
    tracked = local.requires_grad and torch.is_grad_enabled()
    if not tracked and not how.steps:
        return local
    if (
        tracked
        and how.keeps_memory
        and type(operand) is DistTensor
        and local.is_leaf
        and not _torch.dispatch.is_traced()
    ):
        standing = operand._standing and operand._standing.get(how.key)
        return standing[2] if standing and standing[0] == local.data_ptr() else _stand(operand, local, how)
    if local.is_leaf and (local.requires_grad or isinstance(operand, torch.nn.Parameter)):
        return how(local)  # a gathered parameter is too large to keep
    if type(operand) is DistTensor:
        if operand._exposed and not tracked:
            return how(local)
        stamp: tuple = stamp_of(operand)
        if operand._moved is None:
            operand._moved = {}
        memory = operand._moved
    elif how.steps:
        return how(local)
    else:
        # Nobody counts a plain tensor's writes, but its fan-out shares its memory, so only the graph can go stale.
        stamp = (local.grad_fn, how.target.mesh)
        memory = _fanned_plain.setdefault(operand, {})
    key = (how.key, tracked, torch.is_inference_mode_enabled())
    entry = memory.get(key)
    if entry is None or entry[0] != stamp or entry[1] != _torch.tensors.version(entry[2]):
        result = how(local)
        if result is local:
            return result
        entry = memory[key] = (stamp, _torch.tensors.version(result), result)
    return entry[2]


def _stand(parameter: DistTensor, local: Tensor, how: Resharder) -> Tensor:
    """A move whose result follows every write to the parameter, and whose node saves nothing, serves for all steps."""
    if parameter._standing is None:
        parameter._standing = {}
    rank = parameter._standing[how.key][1] if how.key in parameter._standing else next(_ranks)
    result = how(local)
    # By its age the node would run last, and no sum could overlap with backward.
    _torch.autograd.run_early(result.grad_fn, rank)
    parameter._standing[how.key] = (local.data_ptr(), rank, result)
    return result
