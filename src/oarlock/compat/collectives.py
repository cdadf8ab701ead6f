"""Oarlock's collectives with Gloo's semantics: only the number of elements must agree, and autograd sees no write."""

import abc
import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ReduceOp

from oarlock import _torch, comm
from oarlock.comm import collectives
from oarlock.comm.process_group import OarlockProcessGroup
from oarlock.comm.world import uses_torch_default

_PLAIN = (Tensor, torch.nn.Parameter)


class Work(abc.ABC):  # noqa: B024
    """The handle of an asynchronous collective on this rank. In `isinstance` it matches oarlock's and PyTorch's."""


Work.register(comm.Work)
Work.register(dist.Work)


def _with_c10d_fallback(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Call c10d under `torch.compile`, which traces no other collective, and on a group that another library made.

    There it must pair with that library's own calls, which were not converted.
    """
    c10d, position = getattr(dist, collective.__name__), list(inspect.signature(collective).parameters).index("group")
    _torch.compiler.hide_from_compiler(collective)

    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return c10d(*args, **kwargs)
        group = args[position] if len(args) > position else kwargs.get("group")
        on_oarlock = (
            uses_torch_default() if group is None or type(group) is OarlockProcessGroup else type(group) is comm.Group
        )
        return collective(*args, **kwargs) if on_oarlock else c10d(*args, **kwargs)

    return call


def _flat_data(tensor: Any) -> Any:
    """The same memory, flat if it can be. An unsupported value is passed on, for the collective to refuse."""
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
        return tensor
    data = tensor.data
    return data.view(-1) if data.ndim != 1 and data.is_contiguous() else data


def _inputs(tensors: Any) -> Any:
    return list(map(_flat_data, tensors)) if isinstance(tensors, list | tuple) else tensors


def _outputs(tensors: Any) -> Any:
    """In a list such as `[x] * n`, the last piece wins."""
    if not isinstance(tensors, list | tuple):
        return tensors
    last = {id(tensor): i for i, tensor in enumerate(tensors) if isinstance(tensor, Tensor)}
    return [_flat_data(t if last.get(id(t), i) == i else torch.empty_like(t)) for i, t in enumerate(tensors)]


def _with_outputs(outputs: Any, work: Any) -> Any:
    if work is not None:
        work.outputs = list(outputs or ())
    return work


@_with_c10d_fallback
def all_reduce(tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
    """Reduce a tensor over the ranks, in place. Every rank of the group must call it.

    Args:
        tensor: The input, and then the result.
        op: The `ReduceOp`.
        group: The process group. The default is the whole job.
        async_op: Return a `Work` to wait for, in place of None.
    """
    if getattr(tensor, "is_sparse", False):
        return dist.all_reduce(tensor, op, group, async_op)
    return _with_outputs([tensor], collectives.all_reduce(_flat_data(tensor), op, group, async_op))


@_with_c10d_fallback
def broadcast(
    tensor: Tensor, src: int | None = None, group: Any = None, async_op: bool = False, group_src: int | None = None
) -> Any:
    """Copy one rank's tensor to the others. Every rank of the group must call it.

    Args:
        tensor: The value on the source, and the buffer elsewhere.
        src: The global rank that sends.
        group_src: Its rank within the group, in place of `src`.
        group: The process group. The default is the whole job.
        async_op: Return a `Work` to wait for, in place of None.
    """
    return _with_outputs([tensor], collectives.broadcast(_flat_data(tensor), src, group, async_op, group_src))


@_with_c10d_fallback
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    """Reduce a tensor onto one rank. Every rank of the group must call it.

    Args:
        tensor: The input, and on the destination then the result.
        dst: The global rank that gets the result.
        group_dst: Its rank within the group, in place of `dst`.
        op: The `ReduceOp`.
        group: The process group. The default is the whole job.
        async_op: Return a `Work` to wait for, in place of None.
    """
    return _with_outputs([tensor], collectives.reduce(_flat_data(tensor), dst, op, group, async_op, group_dst))


@_with_c10d_fallback
def all_gather(tensor_list: Any, tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    """Give each rank the tensors of all. Every rank of the group must call it.

    Args:
        tensor_list: One buffer for each rank.
        tensor: This rank's input.
        group: The process group. The default is the whole job.
        async_op: Return a `Work` to wait for, in place of None.
    """
    return _with_outputs(
        tensor_list, collectives.all_gather(_outputs(tensor_list), _flat_data(tensor), group, async_op)
    )


@_with_c10d_fallback
def gather(
    tensor: Tensor,
    gather_list: Any = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    """Give one rank the tensors of all. Every rank of the group must call it.

    Args:
        tensor: This rank's input.
        gather_list: On the destination, one buffer for each rank.
        dst: The global rank that receives.
        group_dst: Its rank within the group, in place of `dst`.
        group: The process group. The default is the whole job.
        async_op: Return a `Work` to wait for, in place of None.
    """
    work = collectives.gather(_flat_data(tensor), _outputs(gather_list), dst, group, async_op, group_dst)
    return _with_outputs(gather_list, work)


@_with_c10d_fallback
def scatter(
    tensor: Tensor,
    scatter_list: Any = None,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    """Send each rank one tensor of a list. Every rank of the group must call it.

    Args:
        tensor: This rank's buffer.
        scatter_list: On the source, one input for each rank.
        src: The global rank that sends.
        group_src: Its rank within the group, in place of `src`.
        group: The process group. The default is the whole job.
        async_op: Return a `Work` to wait for, in place of None.
    """
    return _with_outputs(
        [tensor], collectives.scatter(_flat_data(tensor), _inputs(scatter_list), src, group, async_op, group_src)
    )


@_with_c10d_fallback
def reduce_scatter(
    output: Tensor, input_list: Any, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Any:
    """Reduce lists over the ranks, and give each rank one result. Every rank of the group must call it.

    Args:
        output: This rank's buffer.
        input_list: One input for each rank.
        op: The `ReduceOp`.
        group: The process group. The default is the whole job.
        async_op: Return a `Work` to wait for, in place of None.
    """
    return _with_outputs(
        [output], collectives.reduce_scatter(_flat_data(output), _inputs(input_list), op, group, async_op)
    )


@_with_c10d_fallback
def all_to_all(output_tensor_list: Any, input_tensor_list: Any, group: Any = None, async_op: bool = False) -> Any:
    """Exchange a tensor between each pair of ranks. Every rank of the group must call it.

    Args:
        output_tensor_list: A buffer for what each rank sends here.
        input_tensor_list: What to send to each rank.
        group: The process group. The default is the whole job.
        async_op: Return a `Work` to wait for, in place of None.
    """
    work = collectives.all_to_all(_outputs(output_tensor_list), _inputs(input_tensor_list), group, async_op)
    return _with_outputs(output_tensor_list, work)


@_with_c10d_fallback
def barrier(group: Any = None, async_op: bool = False, device_ids: Any = None, timeout: timedelta | None = None) -> Any:
    """Wait until every rank of the group has called it.

    Args:
        group: The process group. The default is the whole job.
        async_op: Return a `Work` to wait for, in place of None.
        device_ids: Ignored.
        timeout: How long to wait before raising `CommError`.
    """
    return collectives.barrier(group, async_op, device_ids, timeout)


@_with_c10d_fallback
def monitored_barrier(
    group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
) -> None:
    """Wait until every rank of `group` has called it, for `timeout` at most. `wait_all_ranks` is ignored."""
    collectives.barrier(group, timeout=timeout)
