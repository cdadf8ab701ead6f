"""The public collectives, with the arguments of `torch.distributed`. `src` and `dst` are global ranks."""

import enum
import operator
import warnings
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import _torch
from oarlock._util.waits import to_seconds
from oarlock.comm.group import Group
from oarlock.comm.work import Work
from oarlock.comm.world import check_ranks, current, group_for_torch
from oarlock.errors import CommError

AnyGroup = Group | dist.ProcessGroup | None


class ReduceOp(enum.StrEnum):
    """The reductions. Every rank of a call gives the same one, and gets the same bits.

    AVG needs a floating or complex dtype, and BAND, BOR and BXOR need integers or booleans.
    """

    SUM = "sum"
    AVG = "avg"
    PRODUCT = PROD = "prod"
    MAX = "max"
    MIN = "min"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"


_SUM, _STRIDED = ReduceOp.SUM, torch.strided
_NAMES: dict[Any, str] = {op.value: op.value for op in ReduceOp}
_TORCH_NAMES = {getattr(dist.ReduceOp, op.name): op.value for op in ReduceOp}


def reduction_name(op: Any) -> str:
    """Accepts ours, torch's, and the names in lower case."""
    if isinstance(op, str):
        name = _NAMES.get(op)
    else:
        kind = getattr(op, "op", op)  # torch has both an enum and a class that wraps it
        name = _TORCH_NAMES.get(kind) if isinstance(kind, dist.ReduceOp.RedOpType) else None
    if name is None:
        raise CommError(f"{op!r} is not a supported reduction. Use ol.ReduceOp.{', '.join(o.name for o in ReduceOp)}.")
    return name


def new_group(ranks: Iterable[int] | None = None, timeout: float | timedelta | None = None) -> Group:
    """Return a group, for the `group` argument of a collective.

    Only its members need to call this. They must make their groups of the same ranks in the same order.

    Args:
        ranks: global ranks, by default all. The group has them in ascending order.
        timeout: seconds or a timedelta that bound its waits, in place of `init`'s.

    >>> ol.new_group([1, 0])
    Group(ranks=[0, 1])
    """
    world = current()
    members = tuple(range(world.size) if ranks is None else sorted(map(operator.index, ranks)))
    check_ranks("new_group", members, world.size)
    # Two groups of the same ranks keep their calls apart, as in torch.
    world.made[members] += 1
    seconds = None if timeout is None else to_seconds(timeout, "new_group: timeout")
    return Group(world.job, world.rank, members, f"new{world.made[members]}", seconds)


def _members(name: str, group: AnyGroup) -> Group | None:
    """None, with a warning as from torch, on a rank outside the group."""
    if group is None:
        return current().everyone
    if isinstance(group, Group):
        if group.index >= 0:
            return group
    elif isinstance(group, dist.ProcessGroup):
        # Where both libraries have one job, their calls on a group must stay in one order.
        if current().is_torch_default and isinstance(own := getattr(group, "_group", None), Group):
            return own
        return group_for_torch(group)
    elif group != dist.GroupMember.NON_GROUP_MEMBER:
        raise CommError(f"{name}: group is {group!r}. Pass the result of ol.new_group(ranks), or None for all ranks.")
    warnings.warn(f"{name} does nothing on rank {current().rank}, which is not in the group.", stacklevel=3)
    return None


def _check(name: str, tensor: Any) -> None:
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            raise CommError(
                f"{name}: got a {type(tensor).__name__} where a tensor belongs. Use torch.as_tensor(value)."
            )
        is_ours = callable(is_dist := getattr(tensor, "is_dist", None)) and is_dist()
        if is_ours or hasattr(tensor, "full_tensor"):
            raise CommError(
                f"{name}: got a {'DistTensor' if is_ours else 'DTensor'}, which stands for one value across all its"
                " ranks. Pass x.to_local() to work on this rank's shard, or change its layout with"
                " ol.reshard(x, mesh, placements)."
            )
    if tensor.layout is not _STRIDED or tensor.is_nested or tensor.is_quantized:
        raise CommError(f"{name}: got a sparse, nested or quantized tensor. Pass a dense one, such as x.to_dense().")


def _check_list(name: str, argument: str, tensors: Any, group: Group) -> list[Tensor]:
    if not isinstance(tensors, list | tuple) or len(tensors) != group.size:
        found = f"has {len(tensors)} items" if isinstance(tensors, list | tuple) else f"is a {type(tensors).__name__}"
        raise CommError(
            f"{name}: {argument} {found}. Pass a list of {group.size} tensors, one for each rank of {group}."
        )
    for tensor in tensors:
        _check(name, tensor)
    return list(tensors)


def _index(name: str, argument: str, group: Group, rank: int | None, index: int | None, default: Any = None) -> int:
    """The member that is given as a global `rank` or as an `index` in the group."""
    if rank is None and index is None:
        rank = default
    if (rank is None) == (index is None):
        raise CommError(f"{name}: give either {argument} or group_{argument}.")
    if index is not None and index in range(group.size):
        return int(index)
    if rank in group.ranks:
        return group.ranks.index(rank)
    given = f"{argument}={rank!r}" if index is None else f"group_{argument}={index!r}"
    raise CommError(f"{name}: {given} is not in {group}. {argument} is a global rank, and group_{argument} an index.")


# Transports write behind autograd's back. A backward that needed the old value must fail, not use the new one.
_mark_written = _torch.tensors.increment_versions


def all_reduce(tensor: Tensor, op: Any = ReduceOp.SUM, group: AnyGroup = None, async_op: bool = False) -> Work | None:
    """Replace `tensor` on every rank by the reduction over all.

    Every rank of the group calls it. Raises CommError if their calls do not match, or one of them has failed.

    Args:
        tensor: a plain tensor, of one shape and dtype on all ranks.
        op: a `ReduceOp`, or torch's of the same name.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.

    >>> x = torch.tensor([1, ol.rank()])
    >>> ol.all_reduce(x)  # on two ranks
    >>> x
    tensor([2, 1])
    """
    members = current().everyone if group is None else _members("all_reduce", group)
    if members is None:
        return None
    if type(tensor) is not Tensor and (stand_in := getattr(tensor, "before_all_reduce", None)):
        tensor = stand_in(reduction_name(op) == "sum", len(members.ranks))
    _check("all_reduce", tensor)
    _mark_written((tensor,))
    return members.all_reduce_(tensor, "sum" if op is _SUM else reduction_name(op), async_op)


def broadcast(
    tensor: Tensor, src: int | None = None, group: AnyGroup = None, async_op: bool = False, group_src: int | None = None
) -> Work | None:
    """Replace `tensor` on every rank by that of `src`.

    Every rank of the group calls it. Raises CommError if their calls do not match, or one of them has failed.

    Args:
        tensor: a plain tensor, of one shape and dtype on all ranks.
        src: a global rank.
        group_src: an index in the group, in place of `src`.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.

    >>> x = torch.tensor([ol.rank()])
    >>> ol.broadcast(x, src=1)
    >>> x
    tensor([1])
    """
    if (members := _members("broadcast", group)) is None:
        return None
    _check("broadcast", tensor)
    if (root := _index("broadcast", "src", members, src, group_src)) != members.index:
        _mark_written((tensor,))
    return members.broadcast_(tensor, root, async_op)


def all_gather(
    tensor_list: Sequence[Tensor], tensor: Tensor, group: AnyGroup = None, async_op: bool = False
) -> Work | None:
    """Fill `tensor_list[i]` with the `tensor` of the group's i-th rank.

    Every rank of the group calls it. Raises CommError if their calls do not match, or one of them has failed.

    Args:
        tensor_list: an output for each rank, in the shape that it sends.
        tensor: this rank's piece. Shapes may differ by rank.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.

    >>> pieces = [torch.empty(1), torch.empty(2)]
    >>> ol.all_gather(pieces, torch.ones(1 + ol.rank()) * ol.rank())  # on two ranks
    >>> pieces
    [tensor([0.]), tensor([1., 1.])]
    """
    if (members := _members("all_gather", group)) is None:
        return None
    _check("all_gather", tensor)
    _mark_written(outs := _check_list("all_gather", "tensor_list", tensor_list, members))
    return members.all_gather_into(outs, tensor, async_op, exact=True)


def reduce_scatter(
    output: Tensor, input_list: Sequence[Tensor], op: Any = ReduceOp.SUM, group: AnyGroup = None, async_op: bool = False
) -> Work | None:
    """Fill `output` on the group's i-th rank with the reduction of everyone's `input_list[i]`.

    Every rank of the group calls it. Raises CommError if their calls do not match, or one of them has failed.

    Args:
        output: receives this rank's piece.
        input_list: a piece for each rank, in the shape of that rank's `output`.
        op: a `ReduceOp`, or torch's of the same name.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.
    """
    if (members := _members("reduce_scatter", group)) is None:
        return None
    _check("reduce_scatter", output)
    ins = _check_list("reduce_scatter", "input_list", input_list, members)
    _mark_written((output,))
    return members.reduce_scatter_into(output, ins, reduction_name(op), async_op, exact=True)


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: AnyGroup = None,
    async_op: bool = False,
) -> Work | None:
    """Send `input_tensor_list[i]` to the group's i-th rank, and fill `output_tensor_list[i]` from it.

    Every rank of the group calls it. Raises CommError if their calls do not match, or one of them has failed.

    Args:
        output_tensor_list: an output for each rank, in the shape that it sends here.
        input_tensor_list: a piece for each rank. Shapes may differ.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.
    """
    if (members := _members("all_to_all", group)) is None:
        return None
    ins = _check_list("all_to_all", "input_tensor_list", input_tensor_list, members)
    _mark_written(outs := _check_list("all_to_all", "output_tensor_list", output_tensor_list, members))
    return members.all_to_all_into(outs, ins, async_op, exact=True)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Any = ReduceOp.SUM,
    group: AnyGroup = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Replace `tensor` on `dst` by the reduction over all ranks. The others keep theirs.

    Every rank of the group calls it. Raises CommError if their calls do not match, or one of them has failed.

    Args:
        tensor: a plain tensor, of one shape and dtype on all ranks.
        dst: a global rank.
        group_dst: an index in the group, in place of `dst`.
        op: a `ReduceOp`, or torch's of the same name.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.
    """
    if (members := _members("reduce", group)) is None:
        return None
    _check("reduce", tensor)
    if (root := _index("reduce", "dst", members, dst, group_dst)) == members.index:
        _mark_written((tensor,))
    return members.reduce_(tensor, root, reduction_name(op), async_op)


def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Fill `gather_list[i]` on `dst` with the `tensor` of the group's i-th rank.

    Every rank of the group calls it. Raises CommError if their calls do not match, or one of them has failed.

    Args:
        tensor: this rank's piece. Shapes may differ by rank.
        gather_list: an output for each rank. Only `dst` needs it.
        dst: a global rank, by default 0.
        group_dst: an index in the group, in place of `dst`.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.
    """
    if (members := _members("gather", group)) is None:
        return None
    _check("gather", tensor)
    root, outs = _index("gather", "dst", members, dst, group_dst, 0), []
    if root == members.index:
        _mark_written(outs := _check_list("gather", "gather_list", gather_list, members))
    return members.gather_into(outs, tensor, root, async_op)


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: AnyGroup = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Fill `tensor` on the group's i-th rank with `scatter_list[i]` of `src`.

    Every rank of the group calls it. Raises CommError if their calls do not match, or one of them has failed.

    Args:
        tensor: receives this rank's piece.
        scatter_list: a piece for each rank. Only `src` needs it.
        src: a global rank, by default 0.
        group_src: an index in the group, in place of `src`.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.
    """
    if (members := _members("scatter", group)) is None:
        return None
    _check("scatter", tensor)
    root = _index("scatter", "src", members, src, group_src, 0)
    ins = _check_list("scatter", "scatter_list", scatter_list, members) if root == members.index else []
    _mark_written((tensor,))
    return members.scatter_into(tensor, ins, root, async_op)


def barrier(
    group: AnyGroup = None, async_op: bool = False, device_ids: Any = None, timeout: float | timedelta | None = None
) -> Work | None:
    """Wait until every rank of the group has called this.

    Raises CommError if a rank makes another call, has failed, or does not arrive in time.

    Args:
        device_ids: ignored, since no device takes part.
        timeout: seconds or a timedelta for this call, unless it is asynchronous.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.
    """
    if (members := _members("barrier", group)) is None:
        return None
    if timeout is None or async_op:
        return members.barrier(async_op)
    seconds = to_seconds(timeout, "barrier: timeout")
    work: Any = members.barrier(True)
    work.join(seconds)
    if not work.is_completed():
        raise CommError(f"barrier: not all ranks of {members} arrived within {seconds:g} s.")
    work.wait()
    return None


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: AnyGroup = None,
    tag: int = 0,
    group_dst: int | None = None,
    *,
    async_op: bool = False,
) -> Work | None:
    """Send `tensor` to the `recv` of `dst`. With `async_op`, this is torch's `isend`.

    Only the sending rank calls it. It returns once the bytes are on their way, so two ranks may both send first.

    Args:
        tensor: a plain tensor.
        dst: a global rank.
        group_dst: an index in the group, in place of `dst`.
        tag: only a `recv` with the same tag takes the message.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.

    >>> x, other = torch.empty(1), 1 - ol.rank()  # on two ranks
    >>> ol.send(torch.ones(1), other)
    >>> ol.recv(x, other) == other, x
    (True, tensor([1.]))
    """
    if (members := _members("send", group)) is None:
        return None
    _check("send", tensor)
    return members.send(tensor, _index("send", "dst", members, dst, group_dst), tag, async_op)


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: AnyGroup = None,
    tag: int = 0,
    group_src: int | None = None,
    *,
    async_op: bool = False,
) -> Any:
    """Fill `tensor` from a `send`, and return the sender's global rank. With `async_op`, this is torch's `irecv`.

    Only the receiving rank calls it. Raises CommError if the message does not fit, or the sender has failed.

    Args:
        tensor: of the shape and dtype that were sent.
        src: a global rank, by default any.
        group_src: an index in the group, in place of `src`.
        tag: that of the `send`.
        group: from `new_group`, or one of torch's. None means all ranks.
        async_op: return a handle at once. Leave the tensors alone until its `wait()` returns.
    """
    if (members := _members("recv", group)) is None:
        return None if async_op else -1
    _check("recv", tensor)
    sender = None if src is None and group_src is None else _index("recv", "src", members, src, group_src)
    _mark_written((tensor,))
    return members.recv_(tensor, sender, tag, async_op, exact=True)
