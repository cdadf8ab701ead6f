"""What a lookup needs of a table, whether that trains or is served from a file."""

import os
import secrets
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from oarlock.ops import registry
from oarlock.sparse.accessor import CtrAccessor
from oarlock.sparse.engine import kernels
from oarlock.sparse.engine.batch import Keys, as_ids, is_traced
from oarlock.sparse.errors import TableTypeError
from oarlock.sparse.reading.fetched import Fetched
from oarlock.sparse.reading.prefetch import FirstValues, Prefetcher
from oarlock.sparse.storage.backend import Backend

_BINDING_MARK = int.from_bytes(b"oarlock.", "little")


def plain(value: Any) -> Any:
    if isinstance(value, Tensor) and type(value) is not Tensor and hasattr(value, "is_dist"):
        raise TableTypeError("Got a DistTensor. Pass x.to_local(), or look it up through sparse.Embedding.")
    return value


def first_values(ids: np.ndarray, width: int, seed: int, bound: float) -> np.ndarray:
    """The first `width` columns that a table without an accessor gives for ids that it has no rows for."""
    rows = np.empty((len(ids), width), np.float32)
    kernels.randomize(rows, np.arange(len(ids), dtype=np.int32), ids, seed, 0, width, bound)
    return rows


class Binding(NamedTuple):
    """Which table a lookup reads. `handle` is random, and exported weights record it too."""

    handle: int
    dim: int

    @staticmethod
    def new(dim: int) -> "Binding":
        return Binding(-1 - secrets.randbits(62), dim)

    def tensor(self) -> Tensor:
        """`torch.export` keeps a module's tensor under its path in the model, where it can be replaced later."""
        with torch.inference_mode(False):
            return torch.tensor([_BINDING_MARK, *self], device="cpu")

    @staticmethod
    def read(value: Any) -> "Binding | None":
        if not isinstance(value, Tensor) or value.dtype != torch.int64 or value.shape != (3,) or value.is_meta:
            return None
        mark, *fields = value.tolist()
        return Binding(*fields) if mark == _BINDING_MARK else None


class Source(nn.Module):
    """Rows by id.

    `proxy` is an empty tensor that moves with the module, and requires a gradient if the table trains.
    """

    proxy: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.prefetcher, self._home = Prefetcher(), torch.device("cpu")
        _sources.add(self)

    def _bind(self, binding: Binding) -> None:
        self.handle, self.binding = binding.handle, binding.tensor()

    @property
    def dim(self) -> int:
        """The floats in a row."""
        return self.proxy.shape[1]

    @property
    def accessor(self) -> CtrAccessor | None:
        return None

    @property
    def backend(self) -> Backend:
        raise NotImplementedError

    def creates_rows(self, training: bool) -> bool:
        return False

    def device_for(self, ids: Tensor) -> torch.device:
        """Where a module's result goes: to the ids or, if those are on the host, to where the module was moved."""
        return self._home if ids.is_cpu else ids.device

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._note_home()
        return self

    def _note_home(self) -> None:
        # Dynamo cannot read the device of a table's parameter.
        self._home = torch.device("cpu") if self.proxy.is_meta else self.proxy.device

    def prefetch(self, ids: Any, padding_id: int | None = None) -> None:
        """Start the pull, and the copy to the device, for a later lookup. Its result stays the same.

        On asynchronous servers it may lack what other trainers push meanwhile.

        Args:
            ids, padding_id: Those that the lookup will have.
        """
        if not is_traced():
            ids, (backend, first, steps_change_all) = as_ids(plain(ids)), self._for_prefetch()
            # In geo mode the rows are in this process, and may change between its steps.
            if not backend.geo_steps:
                self.prefetcher.start(backend, ids, padding_id, self.device_for(ids), first, steps_change_all)

    def _for_prefetch(self) -> tuple[Backend, FirstValues | None, bool]:
        return self.backend, None, False

    def fetch(self, ids: Tensor, padding: int | None, create: bool, device: torch.device) -> Fetched:
        """The distinct rows."""
        backend, ids = self.backend, ids.cpu()
        if fetched := self.prefetcher.take(backend, ids, padding, create, device):
            return fetched
        keys = Keys.of(ids, padding, backend.shards)
        return Fetched.of(keys, backend.pull(keys, create, False, False), device)

    def look_up(self, ids: Tensor, padding: int | None, create: bool, counted: bool = False) -> tuple[Keys, Tensor]:
        """A row for each id, on the ids' device, after its show and click if `counted`."""
        backend, device, ids = self.backend, ids.device, ids.cpu()
        if counted or not (fetched := self.prefetcher.take(backend, ids, padding, create, device)):
            keys = Keys.of(ids, padding, backend.shards)
            if device.type == "cpu":
                return keys, torch.from_numpy(backend.pull(keys, create, counted, True))
            fetched = Fetched.of(keys, backend.pull(keys, create, counted, False), device)
        return fetched.keys, fetched.expanded()

    def read_traced(self, ids: Tensor, padding: int | None) -> Tensor:
        """A lookup that makes no row and has no gradient, as an operator."""
        return registry.operators["read_rows"](ids, self.binding, self.dim, [] if padding is None else [padding])


_sources: "weakref.WeakSet[Source]" = weakref.WeakSet()


def _replace_prefetchers() -> None:
    """A child has none of its parent's threads."""
    for source in list(_sources):
        source.prefetcher = Prefetcher()


os.register_at_fork(after_in_child=_replace_prefetchers)
