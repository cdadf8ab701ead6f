"""Collectives among ranks that are all copies of this one: results have the right shapes, and nobody is contacted."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.comm import recording
from oarlock.comm.group import Group
from oarlock.comm.recording import Collective
from oarlock.comm.work import Work


class DryRunCollectives:
    """For `standing_in`. It reports each call as `ol.record` would have."""

    def __init__(self, report: Callable[[Collective], None]) -> None:
        self._report = report

    def _note(self, op: str, group: Group, tensors: Sequence[Tensor]) -> Work:
        if group.size > 1 and not recording.is_hidden():
            self._report(Collective(op, sum(tensor.nbytes for tensor in tensors), group.ranks))
        return Work()

    def summed(self, group: Group, tensor: Tensor, op: str = "sum") -> Tensor:
        result = tensor.clone(memory_format=torch.contiguous_format)
        self.all_reduce_(group, result, op)
        return result

    def all_reduce_(
        self, group: Group, tensor: Tensor, op: str = "sum", async_op: bool = False, into: Tensor | None = None
    ) -> Work:
        _fill(tensor if into is None else into, tensor)
        return self._note("all_reduce", group, [tensor])

    def all_reduce_many_(self, group: Group, tensors: Sequence[Tensor], *_: Any, **__: Any) -> Work:
        return self._note("all_reduce", group, tensors) if tensors else Work()

    def all_gather_into(self, group: Group, outs: Sequence[Tensor], tensor: Tensor, *_: Any, **__: Any) -> Work:
        for out in outs:
            _fill(out, tensor)
        return self._note("all_gather", group, [tensor])

    def reduce_scatter_into(self, group: Group, out: Tensor, ins: Sequence[Tensor], *_: Any, **__: Any) -> Work:
        _fill(out, ins[group.index])
        return self._note("reduce_scatter", group, ins)

    def all_to_all_into(self, group: Group, outs: Sequence[Tensor], ins: Sequence[Tensor], *_: Any, **__: Any) -> Work:
        for out in outs:
            _fill(out, ins[group.index])
        return self._note("all_to_all", group, ins)

    def reduce_(self, group: Group, tensor: Tensor, *_: Any, **__: Any) -> Work:
        return self._note("reduce", group, [tensor])

    def gather_into(self, group: Group, outs: Sequence[Tensor], tensor: Tensor, *_: Any, **__: Any) -> Work:
        return self._note("gather", group, [tensor])

    def scatter_into(self, group: Group, out: Tensor, ins: Sequence[Tensor], *_: Any, **__: Any) -> Work:
        return self._note("scatter", group, ins or [out])

    def send(self, group: Group, tensor: Tensor, *_: Any, **__: Any) -> Work:
        return self._note("send", group, [tensor])

    def recv_(self, group: Group, tensor: Tensor, *_: Any, **__: Any) -> Work:
        return self._note("recv", group, [tensor])

    def broadcast_(self, group: Group, tensor: Tensor, *_: Any, **__: Any) -> Work:
        return self._note("broadcast", group, [tensor])

    def barrier(self, group: Group, async_op: bool = False) -> Work:
        return self._note("barrier", group, [])

    def gather_json(self, group: Group, value: Any) -> list[Any]:
        return [value] * group.size


def _fill(out: Tensor, own: Tensor) -> None:
    """With values that this rank holds, so that an index stays in range. Pieces may be uneven, so they are cycled."""
    if out is own or type(out) is not Tensor or out.numel() == 0:
        return
    if type(own) is not Tensor or own.numel() == 0:
        out.zero_()
    else:
        out.copy_(own.flatten().repeat(-(-out.numel() // own.numel()))[: out.numel()].view(out.shape))
