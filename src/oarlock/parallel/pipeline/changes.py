"""What a microbatch's forward changes in a model. Under a schedule, an earlier one's backward may come after that.

Backward may read a module's attributes, in a checkpointed region or a custom Function, so those are set back for it.
Memory that was written to cannot be, so a microbatch that writes runs its backward at once.
"""

import contextlib
import operator
import weakref
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from oarlock import _torch
from oarlock.tensor.dist_tensor import DistTensor

models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
"""Those in stages. `loss_fn` may change one before it calls it."""
_ABSENT = object()


class Assignment(NamedTuple):
    table: dict[str, Any]
    name: str
    before: Any


class Watch:
    """For one call of `forward_backward`."""

    def __init__(self) -> None:
        modules = {id(module): module for model in list(models.values()) for module in model.modules()}.values()
        tables = list(map(_torch.modules.tensor_tables, modules))
        self._attributes = [*map(vars, modules), *(buffers for _, buffers in tables)]
        self._tensors = [table for pair in tables for table in pair if table]
        self._copies: list[dict[str, Any]] = []
        self._values: list[Any] = []
        """Those of the copies, in one list. Going through it takes a fraction of the time."""
        self._stamps: list[tuple[Tensor, Any, int]] = []

    def begin(self) -> None:
        if not self._are_unchanged():
            self._copies = list(map(dict, self._attributes))
            self._values = list(chain.from_iterable(map(dict.values, self._copies)))
        self._stamps = _stamps(self._tensors)

    def _are_unchanged(self) -> bool:
        values = list(chain.from_iterable(map(dict.values, self._attributes)))
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def assignments(self) -> list[Assignment]:
        """Since `begin`, as with the next."""
        if self._are_unchanged():
            return []
        return [
            Assignment(table, name, copy.get(name, _ABSENT))
            for table, copy in zip(self._attributes, self._copies, strict=True)
            if len(table) != len(copy) or any(map(operator.is_not, table.values(), copy.values()))
            for name in table | copy
            if table.get(name, _ABSENT) is not copy.get(name, _ABSENT)
        ]

    def writes(self, opened: Iterable[int]) -> list[bool]:
        """For each weight or buffer that was written to, whether autograd knows. `opened` is as in `Flow`."""
        unseen = set(opened)
        return [
            version != _version(tensor)
            for tensor, history, version in self._stamps
            if history != history_of(tensor) or id(tensor) in unseen
        ]


def _stamps(tables: list[dict[str, Any]]) -> list[tuple[Tensor, Any, int]]:
    """A count, such as batch norm's, is nothing that backward needs."""
    tensors = [t for table in tables for t in table.values() if t is not None and (t.ndim or t.dtype.is_floating_point)]
    return [(tensor, history_of(tensor), _version(tensor)) for tensor in tensors]


def history_of(tensor: Any) -> Any:
    """Changes alike on all stages."""
    return (tensor._made, tensor._writes.last) if type(tensor) is DistTensor else _version(tensor)


def _version(tensor: Any) -> int:
    return _torch.tensors.version(tensor._local if type(tensor) is DistTensor else tensor)


@contextlib.contextmanager
def undone(assignments: list[Assignment]) -> Iterator[None]:
    present = [Assignment(table, name, table.get(name, _ABSENT)) for table, name, _ in assignments]
    _put(reversed(assignments))
    try:
        yield
    finally:
        _put(present)


def _put(values: Iterable[Assignment]) -> None:
    for table, name, value in values:
        if value is _ABSENT:
            table.pop(name, None)
        else:
            table[name] = value
