"""The collectives on tensors of any layout and dtype, in terms of a link's collectives on dense ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock.comm.signature import Call
from oarlock.comm.transport.gloo import NetworkLink
from oarlock.comm.transport.shm.transport import SharedLink
from oarlock.comm.transport.staging import blank, dense, fold, is_dense, landing, narrow, needs_gather, widen, write

Link = SharedLink | NetworkLink
_AVERAGED_IN_PLACE = (torch.float32, torch.float64)


def _linear(op: str) -> str:
    return "sum" if op == "avg" else op


def all_reduce(link: Link, call: Call, members: int, source: Tensor, target: Tensor, op: str) -> None:
    """`target` is `source`, or a new dense tensor like it."""
    dtype = source.dtype
    if (dtype, op) in link.reduces or (op == "avg" and dtype in _AVERAGED_IN_PLACE):
        ready = dense(source)
        result = ready if target is source else target
        link.all_reduce(call, ready, result, "sum" if op == "avg" else op)
        if op == "avg":
            with torch.inference_mode():
                result.data.div_(members)
    elif needs_gather(dtype, op):
        pieces = [blank(source) for _ in range(members)]
        link.all_gather(call, 0, pieces, dense(source))
        result = fold(pieces, op)
    else:
        wide = widen(source, op)
        link.all_reduce(call, wide, wide, _linear(op))
        result = narrow(wide, dtype, op, members)
    if result is not target:
        write(target, result)


def all_reduce_many(link: Link, call: Call, members: int, tensors: Sequence[Tensor], op: str) -> None:
    # Memory that is listed twice would be reduced twice if it spanned two steps.
    if (tensors[0].dtype, op) in link.reduces and all(map(is_dense, tensors)) and _disjoint(tensors):
        link.all_reduce_many(call, tensors, op)
        return
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    all_reduce(link, call, members, flat, flat, op)
    for tensor, piece in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        write(tensor, piece)


def _disjoint(tensors: Sequence[Tensor]) -> bool:
    end = 0
    for start, size in sorted([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]):
        if size and start < end:
            return False
        end = max(end, start + size)
    return True


def all_gather(link: Link, call: Call, balance: int, outs: Sequence[Tensor], tensor: Tensor) -> None:
    landings = [landing(out) for out in outs]
    link.all_gather(call, balance, landings, dense(tensor))
    for out, value in zip(outs, landings, strict=True):
        write(out, value)


def all_to_all(link: Link, call: Call, balance: int, outs: Sequence[Tensor], ins: Sequence[Tensor]) -> None:
    landings = [landing(out) for out in outs]
    link.all_to_all(call, balance, landings, [dense(tensor) for tensor in ins])
    for out, value in zip(outs, landings, strict=True):
        write(out, value)


def reduce_scatter(link: Link, call: Call, balance: int, out: Tensor, ins: Sequence[Tensor], op: str) -> None:
    if (out.dtype, op) in link.reduces:
        result = landing(out)
        link.reduce_scatter(call, balance, result, [dense(tensor) for tensor in ins], op)
    elif needs_gather(out.dtype, op):
        pieces = [blank(out) for _ in ins]
        link.all_to_all(call, balance, pieces, [dense(tensor) for tensor in ins])
        result = fold(pieces, op)
    else:
        in_place = out.dtype in _AVERAGED_IN_PLACE
        wide_ins = [dense(tensor) if in_place else widen(tensor, op) for tensor in ins]
        wide = wide_ins[0].new_empty((*out.shape, 2) if out.is_complex() else out.shape)
        link.reduce_scatter(call, balance, wide, wide_ins, _linear(op))
        result = narrow(wide, out.dtype, op, len(ins))
    write(out, result)


def broadcast(link: Link, call: Call, tensor: Tensor, root: int, is_root: bool) -> None:
    buffer = dense(tensor) if is_root else landing(tensor)
    link.broadcast(call, buffer, root)
    if not is_root:
        write(tensor, buffer)


def barrier(link: Link, call: Call) -> None:
    link.barrier(call)


def gather_text(link: Link, call: Call, text: str) -> list[str]:
    return link.gather_text(call, text)
