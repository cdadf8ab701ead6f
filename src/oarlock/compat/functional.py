"""The differentiable collectives of `torch.distributed.nn.functional`, which here also take `ol.ReduceOp`."""

from typing import Any

from torch import Tensor
from torch.distributed.nn import functional as theirs
from torch.distributed.nn.functional import all_gather, all_to_all, all_to_all_single, broadcast, gather, scatter

from oarlock.comm.collectives import ReduceOp, torch_reduction

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "scatter",
]


def all_reduce(tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None) -> Any:
    return theirs.all_reduce(tensor, torch_reduction(op), group)


def reduce(tensor: Tensor, dst: int, op: Any = ReduceOp.SUM, group: Any = None) -> Any:
    return theirs.reduce(tensor, dst, torch_reduction(op), group)


def reduce_scatter(output: Tensor, input_list: Any, op: Any = ReduceOp.SUM, group: Any = None) -> Any:
    return theirs.reduce_scatter(output, input_list, torch_reduction(op), group)
