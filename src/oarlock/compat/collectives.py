"""Oarlock's collectives, on Gloo's terms: only the number of elements must agree, and autograd sees no write."""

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
from oarlock.comm.world import is_following

_PLAIN = (Tensor, torch.nn.Parameter)


class Work(abc.ABC):  # noqa: B024
    """Stands for oarlock's handles and PyTorch's in `isinstance`."""


Work.register(comm.Work)
Work.register(dist.Work)


def _on_our_groups(ours: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch makes the call under `torch.compile`, which traces no other, and on a group that another library began.

    There it must pair with that library's own calls, which were not converted.
    """
    theirs, position = getattr(dist, ours.__name__), list(inspect.signature(ours).parameters).index("group")
    _torch.compiler.hide_from_compiler(ours)

    @functools.wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return theirs(*args, **kwargs)
        group = args[position] if len(args) > position else kwargs.get("group")
        is_ours = is_following() if group is None or type(group) is OarlockProcessGroup else type(group) is comm.Group
        return ours(*args, **kwargs) if is_ours else theirs(*args, **kwargs)

    return call


def _bare(tensor: Any) -> Any:
    """The same memory, flat if it can be. Whatever oarlock must refuse is left for it to name."""
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
        return tensor
    data = tensor.data
    return data.view(-1) if data.ndim != 1 and data.is_contiguous() else data


def _inputs(tensors: Any) -> Any:
    return list(map(_bare, tensors)) if isinstance(tensors, list | tuple) else tensors


def _outputs(tensors: Any) -> Any:
    """In a list such as `[x] * n`, the last piece wins."""
    if not isinstance(tensors, list | tuple):
        return tensors
    last = {id(tensor): i for i, tensor in enumerate(tensors) if isinstance(tensor, Tensor)}
    return [_bare(t if last.get(id(t), i) == i else torch.empty_like(t)) for i, t in enumerate(tensors)]


def _giving(outputs: Any, work: Any) -> Any:
    if work is not None:
        work.outputs = list(outputs or ())
    return work


@_on_our_groups
def all_reduce(tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
    if getattr(tensor, "is_sparse", False):
        return dist.all_reduce(tensor, op, group, async_op)
    return _giving([tensor], collectives.all_reduce(_bare(tensor), op, group, async_op))


@_on_our_groups
def broadcast(
    tensor: Tensor, src: int | None = None, group: Any = None, async_op: bool = False, group_src: int | None = None
) -> Any:
    return _giving([tensor], collectives.broadcast(_bare(tensor), src, group, async_op, group_src))


@_on_our_groups
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    return _giving([tensor], collectives.reduce(_bare(tensor), dst, op, group, async_op, group_dst))


@_on_our_groups
def all_gather(tensor_list: Any, tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    return _giving(tensor_list, collectives.all_gather(_outputs(tensor_list), _bare(tensor), group, async_op))


@_on_our_groups
def gather(
    tensor: Tensor,
    gather_list: Any = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    work = collectives.gather(_bare(tensor), _outputs(gather_list), dst, group, async_op, group_dst)
    return _giving(gather_list, work)


@_on_our_groups
def scatter(
    tensor: Tensor,
    scatter_list: Any = None,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    return _giving([tensor], collectives.scatter(_bare(tensor), _inputs(scatter_list), src, group, async_op, group_src))


@_on_our_groups
def reduce_scatter(
    output: Tensor, input_list: Any, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Any:
    return _giving([output], collectives.reduce_scatter(_bare(output), _inputs(input_list), op, group, async_op))


@_on_our_groups
def all_to_all(output_tensor_list: Any, input_tensor_list: Any, group: Any = None, async_op: bool = False) -> Any:
    work = collectives.all_to_all(_outputs(output_tensor_list), _inputs(input_tensor_list), group, async_op)
    return _giving(output_tensor_list, work)


@_on_our_groups
def barrier(group: Any = None, async_op: bool = False, device_ids: Any = None, timeout: timedelta | None = None) -> Any:
    return collectives.barrier(group, async_op, device_ids, timeout)


@_on_our_groups
def monitored_barrier(
    group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
) -> None:
    collectives.barrier(group, timeout=timeout)
