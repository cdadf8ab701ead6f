"""The collectives of `torch.distributed` that have no name of oarlock's, and that PyTorch's own would get wrong."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from oarlock import comm
from oarlock.comm.collectives import ReduceOp, torch_reduction
from oarlock.errors import CommError


def isend(tensor: Tensor, dst: int | None = None, group: Any = None, tag: int = 0, group_dst: int | None = None) -> Any:
    return comm.send(tensor, dst, group, tag, group_dst, async_op=True)


def irecv(tensor: Tensor, src: int | None = None, group: Any = None, tag: int = 0, group_src: int | None = None) -> Any:
    return comm.recv(tensor, src, group, tag, group_src, async_op=True)


class P2POp:
    """One `isend` or `irecv`, for `batch_isend_irecv`."""

    def __init__(
        self,
        op: Callable[..., Any],
        tensor: Tensor,
        peer: int | None = None,
        group: Any = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        self.op = {dist.isend: isend, dist.irecv: irecv}.get(op, op)
        if self.op not in (isend, irecv):
            raise ValueError(f"P2POp: op is {op!r}. Give isend or irecv.")
        if (peer is None) == (group_peer is None):
            raise ValueError("P2POp: give either peer or group_peer.")
        self.tensor, self.group, self.tag = tensor, group or dist.group.WORLD, tag
        ranks = dist.get_process_group_ranks(self.group)
        if peer not in ranks and group_peer not in range(len(ranks)):
            raise CommError(f"P2POp: {peer=} and {group_peer=} name none of the group's ranks, {ranks}.")
        self.peer = ranks[group_peer] if group_peer is not None else peer
        self.group_peer = ranks.index(self.peer)  # type: ignore[arg-type]


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Any]:
    """Start them all, and return a handle for each. Their order cannot cause a deadlock."""
    return [each.op(each.tensor, each.peer, each.group, each.tag) for each in p2p_op_list]


def monitored_barrier(
    group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
) -> None:
    comm.barrier(group, timeout=timeout)


# The next three take `ol.ReduceOp`, which is what the rest of a converted program has.


def reduce_scatter_single(
    output: Tensor, input: Tensor, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Any:
    return dist.reduce_scatter_single(output, input, torch_reduction(op), group, async_op)


reduce_scatter_tensor = reduce_scatter_single


def all_reduce_coalesced(tensors: Any, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
    return dist.all_reduce_coalesced(tensors, torch_reduction(op), group, async_op)
