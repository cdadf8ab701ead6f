"""PyTorch's process groups and collectives, on Paddle's.

On a CPU, Paddle's collectives misread half-precision and strided tensors, refuse a group of one, and lack all-to-all
and reduce-scatter. A collective here has finished when it returns, even with `async_op`.
"""

from __future__ import annotations

import itertools
import os
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, distributed
from paddle.distributed import ReduceOp

from . import launch
from .futures import Future
from .messages import Mail
from .tensors import cast, write

_CARRIERS = {
    paddle.float16: paddle.float32,
    paddle.bfloat16: paddle.float32,
    paddle.int16: paddle.int32,
    paddle.bool: paddle.uint8,
}

# Kept on Paddle, since a project may hold several copies of this package.
_job = vars(distributed).setdefault("_torch_job", types.SimpleNamespace(WORLD=None, NON_GROUP_MEMBER=-100, groups={}))
group = GroupMember = _job


class Backend(str):
    GLOO, NCCL = "gloo", "nccl"


class ProcessGroup:
    """`paddle` is Paddle's group, or None for a group of one."""

    def __init__(self, ranks: list[int], paddles: Any) -> None:
        self.ranks, self.paddle = ranks, paddles if len(ranks) > 1 else None

    def rank(self) -> int:
        return self.ranks.index(_job.rank)

    def size(self) -> int:
        return len(self.ranks)


class Work:
    """A message is copied into its tensor when it is waited for."""

    def __init__(self, result: list[Tensor], message: Any = None) -> None:
        self._result, self._message, self._sender = result, message, -1

    def wait(self, timeout: Any = None) -> bool:
        if self._message:
            self._sender, array = self._message.result(timeout.total_seconds() if timeout else None)
            self._message = None
            _unpack(self._result[0], paddle.to_tensor(array))
        return True

    def is_completed(self) -> bool:
        return not self._message or (self._message.done() and self.wait())

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def get_future(self) -> Future:
        future = Future[Any]()
        future.set_result(self.result())
        return future


def init_process_group(
    backend: str | None = None, init_method: str | None = None, *, world_size: int = -1, rank: int = -1
) -> None:
    if is_initialized():
        raise ValueError("trying to initialize the default process group twice!")
    rank, size = launch.setting("RANK", rank), launch.setting("WORLD_SIZE", world_size)
    _job.rank, _job.backend, paddles = rank, backend or ("nccl" if paddle.is_compiled_with_cuda() else "gloo"), None
    if size > 1:
        os.environ.setdefault("PADDLE_DISTRI_BACKEND", "nccl" if "nccl" in _job.backend else "gloo")
        os.environ.setdefault("FLAGS_selected_gpus", os.environ.get("LOCAL_RANK", str(rank)))
        if "PADDLE_TRAINER_ENDPOINTS" not in os.environ:
            os.environ["PADDLE_TRAINER_ENDPOINTS"] = os.environ["PADDLE_CURRENT_ENDPOINT"] = launch.master(init_method)
        paddles = distributed.init_parallel_env()
    _job.WORLD = _job.groups[tuple(range(size))] = ProcessGroup(list(range(size)), paddles)
    if size > 1:
        _job.mail = Mail(rank, os.environ["PADDLE_TRAINER_ENDPOINTS"].partition(":")[0], _everyones)


def is_initialized() -> bool:
    return _job.WORLD is not None


def destroy_process_group(group: Any = None) -> None:
    if _group(group) is _job.WORLD:
        _job.WORLD = None


def _group(group: Any) -> Any:
    """None on a rank outside the group."""
    if not is_initialized():
        raise ValueError("Default process group has not been initialized: call init_process_group first")
    return _job.WORLD if group is None else None if isinstance(group, int) else group


def new_group(ranks: Sequence[int] | None = None) -> Any:
    members = tuple(_group(None).ranks if ranks is None else sorted(int(rank) for rank in ranks))
    if members not in _job.groups:
        paddles = distributed.new_group(list(members)) if len(members) > 1 else None
        _job.groups[members] = ProcessGroup(list(members), paddles)
        # Paddle hangs if two groups are made at once.
        barrier()
    made = _job.groups[members]
    return ProcessGroup(made.ranks, made.paddle) if _job.rank in members else _job.NON_GROUP_MEMBER


def get_rank(group: Any = None) -> int:
    return found.rank() if (found := _group(group)) else -1


def get_world_size(group: Any = None) -> int:
    return found.size() if (found := _group(group)) else -1


def get_backend(group: Any = None) -> str:
    _group(group)
    return _job.backend


def get_process_group_ranks(group: Any) -> list[int]:
    return list(_group(group).ranks)


def get_global_rank(group: Any, group_rank: int) -> int:
    return _group(group).ranks[group_rank]


def get_group_rank(group: Any, global_rank: int) -> int:
    return _group(group).ranks.index(global_rank)


def _peer(group: ProcessGroup, rank: int | None, in_group: int | None, default: int | None = None) -> int:
    rank = group.ranks[in_group] if in_group is not None else default if rank is None else rank
    if rank not in group.ranks:
        raise ValueError(f"name one of the group's ranks {group.ranks}, not {rank}")
    return rank


def _packed(tensor: Tensor) -> Tensor:
    """A contiguous copy, of a type that Paddle carries."""
    if 0 in tensor.shape:
        return tensor
    tensor = tensor.detach()
    tensor = paddle.as_real(tensor) if tensor.is_complex() else tensor
    return cast(tensor, _CARRIERS.get(tensor.dtype)).contiguous().clone()


def _unpack(tensor: Tensor, packed: Tensor) -> Tensor:
    if 0 in tensor.shape:
        return tensor
    return write(tensor, paddle.reshape(paddle.as_complex(packed) if tensor.is_complex() else packed, tensor.shape))


def _work(async_op: bool, *result: Tensor) -> Work | None:
    return Work(list(result)) if async_op else None


def _reduced(tensor: Tensor, op: int, group: ProcessGroup) -> Tensor:
    packed = _packed(tensor)
    if group.paddle:
        distributed.all_reduce(packed, ReduceOp.SUM if op == ReduceOp.AVG else op, group.paddle)
    return packed / group.size() if op == ReduceOp.AVG else packed


def _gathered(tensor: Tensor, group: ProcessGroup) -> list[Tensor]:
    parts: list[Tensor] = []
    distributed.all_gather(parts, _packed(tensor), group.paddle) if group.paddle else parts.append(_packed(tensor))
    return parts


def _each(tensors: list | None, group: ProcessGroup) -> list:
    if tensors is None or len(tensors) != group.size():
        raise ValueError(f"the list must hold an item for each of the group's {group.size()} ranks")
    return tensors


def barrier(group: Any = None, async_op: bool = False) -> Work | None:
    if (group := _group(group)) and group.paddle:
        distributed.barrier(group.paddle)
    return group and _work(async_op)


def all_reduce(tensor: Tensor, op: int = ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Work | None:
    return (group := _group(group)) and _work(async_op, _unpack(tensor, _reduced(tensor, op, group)))


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: int = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    if group := _group(group):
        mine, total = _peer(group, dst, group_dst) == _job.rank, _reduced(tensor, op, group)
        return _work(async_op, _unpack(tensor, total) if mine else tensor)
    return None


def broadcast(
    tensor: Tensor, src: int | None = None, group: Any = None, async_op: bool = False, group_src: int | None = None
) -> Work | None:
    if (group := _group(group)) and group.paddle:
        distributed.broadcast(packed := _packed(tensor), _peer(group, src, group_src), group.paddle)
        _unpack(tensor, packed)
    return group and _work(async_op, tensor)


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False) -> Work | None:
    if group := _group(group):
        return _work(async_op, *map(_unpack, _each(tensor_list, group), _gathered(tensor, group)))
    return None


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    if group := _group(group):
        return _work(async_op, _unpack(output_tensor, paddle.stack(_gathered(input_tensor, group))))
    return None


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    if group := _group(group):
        dst = _peer(group, dst, group_dst, 0)
        targets = dict(zip(group.ranks, _each(gather_list, group))) if dst == _job.rank else {}
        return _work(async_op, *_exchange({dst: tensor}, targets))
    return None


def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    if group := _group(group):
        src = _peer(group, src, group_src, 0)
        parts = dict(zip(group.ranks, _each(scatter_list, group))) if src == _job.rank else {}
        return _work(async_op, *_exchange(parts, {src: tensor}))
    return None


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: int = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    if group := _group(group):
        mine = paddle.reshape(_reduced(input, op, group), [group.size(), -1, *[2] * output.is_complex()])[group.rank()]
        return _work(async_op, _unpack(output, mine))
    return None


def reduce_scatter(
    output: Tensor, input_list: list[Tensor], op: int = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    if group := _group(group):
        totals = [_reduced(part, op, group) for part in _each(input_list, group)]
        return _work(async_op, _unpack(output, totals[group.rank()]))
    return None


def all_to_all(
    output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], group: Any = None, async_op: bool = False
) -> Work | None:
    if group := _group(group):
        lists = [dict(zip(group.ranks, _each(parts, group))) for parts in (input_tensor_list, output_tensor_list)]
        return _work(async_op, *_exchange(*lists))
    return None


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    def pieces(tensor: Tensor, sizes: Sequence[int] | None) -> list[Tensor]:
        sizes = sizes or [tensor.shape[0] // group.size()] * group.size()
        if sum(sizes) != tensor.shape[0]:
            raise RuntimeError(f"{tensor.shape[0]} rows cannot be split into {list(sizes)}")
        return [tensor.detach()[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes))]

    if group := _group(group):
        all_to_all(pieces(output, output_split_sizes), pieces(input, input_split_sizes), group)
    return group and _work(async_op, output)


def _array(tensor: Tensor) -> np.ndarray:
    return np.zeros(0) if 0 in tensor.shape else _packed(tensor).numpy()


def _exchange(sent: dict[int, Tensor], received: dict[int, Tensor]) -> list[Tensor]:
    me = _job.rank
    for rank in sent.keys() - {me}:
        _job.mail.send(rank, "collective", _array(sent[rank]))
    if me in received:
        _unpack(received[me], _packed(sent[me]))
    for rank in received.keys() - {me}:
        Work([received[rank]], _job.mail.receive([rank], "collective")).wait()
    return list(received.values())


def _expected(group: ProcessGroup, src: int | None, group_src: int | None, tag: Any) -> Any:
    others = [rank for rank in group.ranks if rank != _job.rank]
    senders = others if src is None and group_src is None else [_peer(group, src, group_src)]
    return _job.mail.receive(senders, (group.ranks, tag))


def isend(tensor: Tensor, dst: int | None = None, group: Any = None, tag: int = 0, group_dst: int | None = None) -> Any:
    if group := _group(group):
        _job.mail.send(_peer(group, dst, group_dst), (group.ranks, tag), _array(tensor))
    return group and Work([tensor])


def irecv(tensor: Tensor, src: int | None = None, group: Any = None, tag: int = 0, group_src: int | None = None) -> Any:
    return (group := _group(group)) and Work([tensor], _expected(group, src, group_src, tag))


def send(tensor: Tensor, dst: int | None = None, group: Any = None, tag: int = 0, group_dst: int | None = None) -> None:
    isend(tensor, dst, group, tag, group_dst)


def recv(tensor: Tensor, src: int | None = None, group: Any = None, tag: int = 0, group_src: int | None = None) -> int:
    work = irecv(tensor, src, group, tag, group_src)
    return work._sender if work and work.wait() else -1


class P2POp(NamedTuple):
    op: Callable[..., Work]
    tensor: Tensor
    peer: int | None = None
    group: Any = None
    tag: int = 0
    group_peer: int | None = None


def batch_isend_irecv(p2p_op_list: list[P2POp]) -> list[Work]:
    return [op(*arguments) for op, *arguments in p2p_op_list]


def _shared(value: Any, src: int, group: ProcessGroup) -> Any:
    box = [value if src == _job.rank else None]
    if group.paddle:
        distributed.broadcast_object_list(box, src, group.paddle)
    return box[0]


def _everyones(value: Any, group: Any = None) -> list:
    found: list = []
    paddles = _group(group).paddle
    distributed.all_gather_object(found, value, paddles) if paddles else found.append(value)
    return found


def all_gather_object(object_list: list, obj: Any, group: Any = None) -> None:
    for place, value in enumerate(_everyones(obj, group) if _group(group) else ()):
        object_list[place] = value


def gather_object(
    obj: Any,
    object_gather_list: list | None = None,
    dst: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
) -> None:
    if group := _group(group):
        mine = _peer(group, dst, group_dst, 0) == _job.rank
        all_gather_object(_each(object_gather_list, group) if mine else list(group.ranks), obj, group)


def broadcast_object_list(
    object_list: list, src: int | None = None, group: Any = None, *, group_src: int | None = None
) -> None:
    if group := _group(group):
        src = _peer(group, src, group_src, 0)
        found = _shared(list(object_list), src, group)
        if src != _job.rank:
            object_list[:] = found


def scatter_object_list(
    scatter_object_output_list: list,
    scatter_object_input_list: list | None = None,
    src: int | None = None,
    group: Any = None,
    group_src: int | None = None,
) -> None:
    if group := _group(group):
        found = _shared(scatter_object_input_list, _peer(group, src, group_src, 0), group)
        scatter_object_output_list[0] = _each(found, group)[group.rank()]


def send_object_list(
    object_list: list, dst: int | None = None, group: Any = None, *, group_dst: int | None = None
) -> None:
    if group := _group(group):
        _job.mail.send(_peer(group, dst, group_dst), (group.ranks, "objects"), pickle.dumps(list(object_list)))


def recv_object_list(
    object_list: list, src: int | None = None, group: Any = None, *, group_src: int | None = None
) -> int:
    if not (group := _group(group)):
        return -1
    sender, data = _expected(group, src, group_src, "objects").result()
    object_list[:] = pickle.loads(data)
    return sender
