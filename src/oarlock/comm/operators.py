"""The collectives of the operator registry, bound to groups. Results are new tensors unless the name ends with `_`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock.comm.group import Group
from oarlock.comm.transport.staging import blank
from oarlock.comm.world import group_of
from oarlock.errors import CommError
from oarlock.ops import registry
from oarlock.ops.infer import empty_outputs


def _index(name: str, members: Group, rank: int) -> int:
    if rank not in members.ranks:
        raise CommError(f"{name}: rank {rank} is not in {members}. Give the global rank of a member.")
    return members.ranks.index(rank)


def _pieces(x: Tensor, group: Sequence[int], dim: int) -> Sequence[Tensor]:
    return x.tensor_split(len(group), dim)


@registry.implements("broadcast_")
def broadcast_(x: Tensor, group: Sequence[int], src: int) -> None:
    members = group_of(tuple(group))
    members.broadcast_(x, _index("broadcast", members, src))


@registry.implements("broadcast")
def broadcast(x: Tensor, group: Sequence[int], src: int) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    broadcast_(out, group, src)
    return out


@registry.implements("all_reduce_")
def all_reduce_(x: Tensor, group: Sequence[int], reduction: str = "sum") -> None:
    group_of(tuple(group)).all_reduce_(x, reduction)


@registry.implements("all_reduce")
def all_reduce(x: Tensor, group: Sequence[int], reduction: str = "sum") -> Tensor:
    return group_of(tuple(group)).summed(x, reduction)


@registry.implements("reduce")
def reduce(x: Tensor, group: Sequence[int], dst: int) -> Tensor:
    members, out = group_of(tuple(group)), x.clone(memory_format=torch.contiguous_format)
    root = _index("reduce", members, dst)
    members.reduce_(out, root)
    return out if members.index == root else out.zero_()


@registry.implements("join_shards")
@registry.implements("all_gather")
def all_gather(x: Tensor, group: Sequence[int], dim: int = 0) -> Tensor:
    out = empty_outputs(registry["all_gather"], x, group, dim)
    group_of(tuple(group)).all_gather_into(_pieces(out, group, dim), x, exact=True)
    return out


@registry.implements("reduce_scatter")
def reduce_scatter(x: Tensor, group: Sequence[int], dim: int = 0) -> Tensor:
    out = empty_outputs(registry["reduce_scatter"], x, group, dim)
    group_of(tuple(group)).reduce_scatter_into(out, _pieces(x, group, dim), exact=True)
    return out


@registry.implements("all_to_all")
def all_to_all(x: Tensor, group: Sequence[int], sent: Sequence[int] = (), received: Sequence[int] = ()) -> Tensor:
    out = empty_outputs(registry["all_to_all"], x, group, sent, received)
    ins = x.split(list(sent)) if sent else _pieces(x, group, 0)
    outs = out.split(list(received)) if received else _pieces(out, group, 0)
    group_of(tuple(group)).all_to_all_into(outs, ins, exact=True)
    return out


@registry.implements("sum_partial")
def sum_partial(x: Tensor, group: Sequence[int]) -> Tensor:
    return all_reduce(x, group)


@registry.implements("fan_out")
def fan_out(x: Tensor, group: Sequence[int]) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


@registry.implements("keep_shard")
def keep_shard(x: Tensor, group: Sequence[int], dim: int = 0) -> Tensor:
    out = empty_outputs(registry["keep_shard"], x, group, dim)
    return out.copy_(_pieces(x, group, dim)[group_of(tuple(group)).index])


@registry.implements("send")
def send(x: Tensor, group: Sequence[int], dst: int, tag: int = 0) -> None:
    members = group_of(tuple(group))
    members.send(x, _index("send", members, dst), tag)


@registry.implements("recv_")
def recv_(x: Tensor, group: Sequence[int], src: int, tag: int = 0) -> None:
    members = group_of(tuple(group))
    members.recv_(x, _index("recv", members, src), tag)


@registry.implements("recv")
def recv(x: Tensor, group: Sequence[int], src: int, tag: int = 0) -> Tensor:
    out = blank(x)
    recv_(out, group, src, tag)
    return out


@registry.implements("reduce_to_")
def reduce_to_(x: Tensor, group: Sequence[int], dst: int, reduction: str = "sum") -> None:
    members = group_of(tuple(group))
    members.reduce_(x, _index("reduce", members, dst), reduction)


@registry.implements("reduce_to")
def reduce_to(x: Tensor, group: Sequence[int], dst: int, reduction: str = "sum") -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    reduce_to_(out, group, dst, reduction)
    return out


@registry.implements("all_gather_list")
def all_gather_list(x: Tensor, like: Sequence[Tensor], group: Sequence[int], exact: bool = True) -> list[Tensor]:
    outs = list(map(blank, like))
    group_of(tuple(group)).all_gather_into(outs, x, exact=exact)
    return outs


@registry.implements("reduce_scatter_list")
def reduce_scatter_list(
    xs: Sequence[Tensor], like: Tensor, group: Sequence[int], reduction: str = "sum", exact: bool = True
) -> Tensor:
    out = blank(like)
    group_of(tuple(group)).reduce_scatter_into(out, xs, reduction, exact=exact)
    return out


@registry.implements("all_to_all_list")
def all_to_all_list(
    xs: Sequence[Tensor], like: Sequence[Tensor], group: Sequence[int], exact: bool = True
) -> list[Tensor]:
    outs = list(map(blank, like))
    group_of(tuple(group)).all_to_all_into(outs, xs, exact=exact)
    return outs


@registry.implements("gather")
def gather(x: Tensor, like: Sequence[Tensor], group: Sequence[int], dst: int) -> list[Tensor]:
    members, outs = group_of(tuple(group)), list(map(blank, like))
    root = _index("gather", members, dst)
    if outs and root != members.index:
        raise CommError(f"gather: only rank {dst} receives. Pass an empty list as `like` on the others.")
    members.gather_into(outs, x, root)
    return outs


@registry.implements("scatter")
def scatter(xs: Sequence[Tensor], like: Tensor, group: Sequence[int], src: int) -> Tensor:
    members, out = group_of(tuple(group)), blank(like)
    members.scatter_into(out, xs, _index("scatter", members, src))
    return out


@registry.implements("barrier")
def barrier(group: Sequence[int]) -> None:
    group_of(tuple(group)).barrier()
