"""Notice writes to memory that several tensors share, so that no copy of it is used once it is out of date."""

import weakref
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch
from oarlock._torch.tree import map_tensors, tensors_in
from oarlock.errors import UnsupportedError
from oarlock.tensor.replica_check import checksum_of


class WriteCounter:
    """Shared by a tensor and its views. Torch's own version counter misses `.data` and the fused optimizers."""

    writes = 0
    has_aliases = False
    has_kept_copies = False
    """Whether a cached reshard or a linked view depends on this count."""
    _copies: "weakref.WeakValueDictionary[int, Tensor] | None" = None
    _origin: tuple[Tensor, int] | None = None
    _lent: dict[tuple, Tensor] | None = None
    _checksums: list[str] | None = None
    _unseen = 0

    def __deepcopy__(self, memo: dict) -> "WriteCounter":
        copied = WriteCounter()
        copied.has_aliases = self.has_aliases
        return copied

    def count(self) -> None:
        self.writes += 1
        self.expire_copies()

    def watch(self, copy: Tensor) -> None:
        if self._copies is None:
            self._copies = weakref.WeakValueDictionary()
        self._copies[id(copy)] = copy

    def expire_copies(self) -> None:
        """Autograd may have saved a resharded copy in place of the tensor. Now it refuses to use that."""
        if self._copies:
            _torch.tensors.increment_versions([copy for copy in self._copies.values() if not copy.is_inference()])

    def follow(self, shard: Tensor) -> None:
        """Count this shard's versions too, which its `.data` does not share. Backward adds to a gradient so."""
        if self._origin is None:
            self._origin = shard, _torch.tensors.version(shard)

    def lend(self, shard: Tensor) -> None:
        """The user has this shard, and may write to it through `.data` or NumPy. Only its checksum shows that."""
        if _torch.dispatch.is_traced():
            return
        self.total()
        self._lent = {**(self._lent or {}), (shard.storage_offset(), shard.shape, shard.stride()): shard.detach()}
        self._checksums = list(map(checksum_of, self._lent.values())) if self.has_kept_copies else None

    @property
    def is_lent(self) -> bool:
        """On this rank. Others may not have asked for their shards."""
        return bool(self._lent)

    def total(self) -> int:
        """Changes with every write. Ranks agree on whether it has changed, but not on its value."""
        if self._lent and self.has_kept_copies and not _torch.dispatch.is_traced():
            before, self._checksums = self._checksums, list(map(checksum_of, self._lent.values()))
            self._unseen += before not in (None, self._checksums)
        followed = _torch.tensors.version(self._origin[0]) - self._origin[1] if self._origin else 0
        return self.writes + self._unseen + followed


class ReadOnlyShard(Tensor):
    """`to_local()` of a linked view. It is a copy, so a write to it could not reach the view's base."""

    _plain: Tensor

    @staticmethod
    def of(plain: Tensor) -> Tensor:
        shard = plain.as_subclass(ReadOnlyShard)
        shard._plain = plain
        return shard

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        shards = [t._plain for t in tensors_in((args, kwargs)) if isinstance(t, cls)]
        name = getattr(func, "__name__", "")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "grad_", "detach_")))
        if any(isinstance(t, cls) for t in tensors_in([args[:1] if in_place else None, (kwargs or {}).get("out")])):
            raise _lost_write()
        versions = list(map(_torch.tensors.version, shards))
        args, kwargs = map_tensors(lambda t: t._plain if isinstance(t, cls) else t, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if versions != list(map(_torch.tensors.version, shards)):
            raise _lost_write()
        if name in ("numpy", "__array__"):
            result.flags.writeable = False

        memory = set(map(_torch.tensors.memory_id, shards))

        def guarded(t: Tensor) -> Tensor:
            aliases = type(t) is Tensor and t.layout is torch.strided and _torch.tensors.memory_id(t) in memory
            return cls.of(t) if aliases else t

        return map_tensors(guarded, result) if tensors_in([result]) else result


def _lost_write() -> UnsupportedError:
    return UnsupportedError(
        "to_local: this view cuts a sharded dimension, so its local part is a copy, and a write to that would not "
        "reach the base. Write to the view itself, as in x[1:4].zero_(), or clone() the local part."
    )
