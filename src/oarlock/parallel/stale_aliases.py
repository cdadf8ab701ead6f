"""Deal with the tensors that share a parameter's memory when sharding gives the parameter other memory.

One that is all of the parameter, such as an entry of a `state_dict()`, goes on aliasing it. Others refuse to be used.
Nothing here communicates or raises, since which aliases a rank still holds may depend on its garbage collector.
"""

import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from torch import Tensor, nn

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.tensor import DistTensor
from oarlock.tensor.local import become, is_linked, layout_of, shard_of, strides_of, write_counter
from oarlock.tensor.operands import is_dense

_KINDS = (Tensor, nn.Parameter, DistTensor)


class StaleView(Tensor):
    """What a view becomes when its parameter has left it behind."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> NoReturn:
        raise UnsupportedError(
            "this tensor shared memory with a parameter that has since been sharded anew, and no longer follows it. "
            "Take the view from the parameter where it is used, or clone() it for a copy. If it is part of a graph: "
            "Run forward again."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "StaleView()"


class Place:
    """Where a tensor lies now. It keeps no memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        is_sharded, shard = isinstance(tensor, DistTensor), shard_of(tensor)
        counter = write_counter(tensor) if is_sharded else None
        self.counter = (lambda: None) if counter is None else weakref.ref(counter)
        self.layout = layout_of(tensor) if is_sharded else None
        self.start = shard.storage_offset() * shard.itemsize
        reach = 1 + sum((size - 1) * stride for size, stride in zip(shard.shape, shard.stride(), strict=True))
        self.end = self.start + (reach * shard.itemsize if shard.numel() else 0)
        self.form = (tensor.shape, strides_of(tensor), tensor.dtype, self.start, shard.is_conj(), shard.is_neg())

    def is_apart(self, other: "Place") -> bool:
        """In one storage. An empty shard does not tell."""
        both_hold = self.start < self.end and other.start < other.end
        return both_hold and (self.end <= other.start or other.end <= self.start)


class Aliases:
    """Those of some parameters. Torch lists no tensor's views, so if there may be any, the heap is searched."""

    def __init__(self) -> None:
        self._watched: dict[Any, list[tuple[Tensor | None, Place]]] = {}
        self._found: dict[int, list[tuple[Tensor, bool]]] = {}

    @classmethod
    def of(cls, parameters: Iterable[Tensor]) -> "Aliases":
        """Call it before they move, and `redirect` after each has."""
        aliases = cls()
        with _torch.dispatch.unobserved():
            for parameter in parameters:
                if parameter.device.type == "meta" or _torch.compiler.is_fake(shard := shard_of(parameter)):
                    continue
                aliases.watch(parameter, place := Place(parameter))
                # Plain tensors on a split parameter's memory come from `to_local()`, and stand for no global value.
                if (place.layout is None or place.layout.is_whole) and _torch.tensors.has_other_users(shard):
                    aliases._watched.setdefault(_torch.tensors.memory_id(shard), []).append((parameter, place))
        return aliases.search()

    def watch(self, parameter: Tensor | None, place: Place) -> None:
        """Look for the DistTensors that alias this place. With no parameter, they have nothing to follow."""
        if (counter := place.counter()) is not None:
            self._watched.setdefault(counter, []).append((parameter, place))

    def search(self) -> "Aliases":
        with _torch.dispatch.unobserved():
            for tensor, key in _live_tensors() if self._watched else ():
                for parameter, place in self._watched.get(key, ()):
                    if tensor is not parameter:
                        self._note(tensor, parameter, place)
        return self

    def _note(self, tensor: Tensor, parameter: Tensor | None, place: Place) -> None:
        is_all = False
        if not (isinstance(tensor, DistTensor) and is_linked(tensor)):
            if (own := Place(tensor)).is_apart(place):
                return
            is_all = own.form == place.form and own.layout in (None, place.layout) and tensor.is_leaf
        self._found.setdefault(id(parameter), []).append((tensor, is_all))

    def redirect(self, parameter: Tensor | None) -> None:
        for alias, is_all in self._found.pop(id(parameter), ()):
            if type(alias) is StaleView:
                continue
            if is_all and parameter is not None:
                become(alias, parameter.data)
            else:
                alias.__class__ = StaleView


def _live_tensors() -> Iterator[tuple[Tensor, Any]]:
    """Each with what its aliases share: a DistTensor's write counter, or a plain tensor's storage."""
    tensors = [value for value in gc.get_objects() if type(value) in _KINDS]
    shards = {id(value) for t in tensors if type(t) is DistTensor for value in vars(t).values()}
    for tensor in tensors:
        if type(tensor) is DistTensor:
            yield tensor, write_counter(tensor)
        elif id(tensor) not in shards and is_dense(tensor) and tensor.numel() and _torch.tensors.has_storage(tensor):
            yield tensor, _torch.tensors.memory_id(tensor)
