"""The collectives of the operator registry, bound to groups. Results are new tensors unless the name ends with `_`.

Each declared collective's operator is derived. Written out are the other forms of those, and the latency-critical ones.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.comm.declarations import COLLECTIVES, Kind, one_each_on_root
from oarlock.comm.group import Group
from oarlock.comm.transport.staging import blank
from oarlock.comm.world import group_of
from oarlock.errors import CommError
from oarlock.ops import Declaration, registry
from oarlock.ops.infer import empty_outputs


def _index(name: str, members: Group, rank: int) -> int:
    if rank not in members.ranks:
        raise CommError(f"{name}: rank {rank} is not in {members}. Give the global rank of a member.")
    return members.ranks.index(rank)


def _pieces(x: Tensor, group: Sequence[int], dim: int) -> Sequence[Tensor]:
    return x.tensor_split(len(group), dim)


def derive(kind: Kind, operator: Declaration) -> Any:
    """The implementation of a collective's operator, which finds each argument's part by its name."""
    names = [argument.name for argument in operator.args]
    defaults = {argument.name: argument.default for argument in operator.args}

    def implementation(*args: Any, **kwargs: Any) -> Any:
        values = defaults | dict(zip(names, args, strict=False)) | kwargs
        members, like = group_of(tuple(values["group"])), values.get("like")
        root = _index(kind.name, members, values[kind.root]) if kind.root else None
        ins = [values["x"]] if "x" in values else values.get("xs", ())
        if like is None:
            result = empty_outputs(operator, *args, **kwargs) if operator.returns else None
        else:
            result = blank(like) if isinstance(like, Tensor) else list(map(blank, like))
        outs = ins if result is None else [result] if isinstance(result, Tensor) else result
        if kind.routes and root != members.index:
            if outs and kind.routes[1] is one_each_on_root:
                raise CommError(
                    f"{kind.name}: only rank {values[kind.root]} receives. Pass an empty list as `like` on the others."
                )
            ins = () if kind.routes[0] is one_each_on_root else ins
        members.run(kind, outs, ins, values.get("reduction", ""), root, False, values.get("exact", True))
        return result

    by_position = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, by_position, default=defaults[name]) for name in names]
    vars(implementation)["__signature__"] = inspect.Signature(parameters)
    return implementation


for _kind in COLLECTIVES:
    if _kind.operator and _kind.run:
        registry.implements(_kind.operator)(derive(_kind, registry[_kind.operator]))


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


@registry.implements("reduce_to")
def reduce_to(x: Tensor, group: Sequence[int], dst: int, reduction: str = "sum") -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    registry.implementation("reduce_to_")(out, group, dst, reduction)
    return out
