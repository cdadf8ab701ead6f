"""The table that users hold. It checks their input, and behaves alike whether its rows are here or on servers."""

import collections
import itertools
import os
import secrets
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oarlock.errors import UnsupportedError
from oarlock.ops import registry
from oarlock.sparse import pending
from oarlock.sparse.accessor import CtrAccessor
from oarlock.sparse.engine.batch import Keys, Update, as_ids, as_matrix, is_traced, spread
from oarlock.sparse.engine.local_table import coldest
from oarlock.sparse.engine.spec import Spec, check_integer
from oarlock.sparse.errors import TableError, TableTypeError
from oarlock.sparse.optimizers import Adagrad, Optimizer
from oarlock.sparse.storage import import_export
from oarlock.sparse.storage.backend import Home, Local

# Eviction rebuilds the index, so it frees more than it must.
_KEPT_AFTER_EVICTION = 0.9

_by_id: dict[int, "Table"] = {}
_by_handle: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()
_serials = itertools.count()


def find_table(table_id: int) -> "Table":
    table = _by_id.get(table_id, _by_handle.get(table_id))
    if table is None:
        raise TableError(
            f"There is no table with table_id={table_id}; there are {sorted(_by_id)}."
            f" Make it first: sparse.Table(dim, table_id={table_id if table_id >= 0 else '...'})."
        )
    return table


def plain(value: Any) -> Any:
    if isinstance(value, Tensor) and type(value) is not Tensor and hasattr(value, "is_dist"):
        raise TableTypeError("Got a DistTensor. Pass x.to_local(), or look it up through sparse.Embedding.")
    return value


def _not_traced(call: str) -> None:
    if is_traced():
        raise UnsupportedError(f"Table.{call} would run only while the function is traced. Call it outside.")


class Table(nn.Module):
    """Maps any int64 id to `dim` floats, made on first use. The optimizer defaults to `Adagrad(lr=0.05)`.

    `table_id` is the name by which operators find the table; the newest table of a name has it. `servers` is a number
    for `start_servers`, a list of RPC workers, or a `Servers`. New rows are uniform within ±`initial_range`.
    """

    def __init__(
        self,
        dim: int,
        optimizer: Optimizer | None = None,
        accessor: CtrAccessor | None = None,
        seed: int = 0,
        table_id: int | None = None,
        servers: Any = None,
        *,
        initial_range: float | None = None,
    ) -> None:
        super().__init__()
        spec = Spec.checked(dim, Adagrad(lr=0.05) if optimizer is None else optimizer, accessor, seed, initial_range)
        self._open(spec, table_id, servers)
        self._register()

    def _open(self, spec: Spec, table_id: int | None, servers: Any) -> None:
        self.spec, self.serial, self.lock = spec, next(_serials), threading.RLock()
        self.table_id = None if table_id is None else check_integer("Table: table_id", table_id, 0, 2**63 - 1)
        self._handle = -1 - secrets.randbits(62)
        self._prefetched: collections.deque[tuple[Tensor, int | None, Keys]] = collections.deque(maxlen=4)
        self._home: Home | None = None
        if servers is None:
            self._home = Local(spec.to_json())
        else:
            # A table in one process should not pay for loading RPC.
            from oarlock.sparse.ps.client import Remote
            from oarlock.sparse.ps.cluster import as_servers

            self._home = Remote(as_servers(servers), spec.to_json(), self.table_id)
        _by_handle[self._handle] = self

    def _register(self) -> None:
        if self.table_id is not None:
            _by_id[self.table_id] = self

    @property
    def dim(self) -> int:
        return self.spec.dim

    @property
    def optimizer(self) -> Optimizer:
        return self.spec.optimizer

    @property
    def accessor(self) -> CtrAccessor | None:
        return self.spec.accessor

    @property
    def steps(self) -> int:
        """How many updates the table has had."""
        self.flush()
        return self.home.ask("status", only=0)[0][1]

    def __len__(self) -> int:
        self.flush()
        return sum(count for count, _ in self.home.ask("status"))

    def extra_repr(self) -> str:
        named = {"accessor": self.accessor, "table_id": self.table_id}
        return ", ".join(
            [str(self.dim), repr(self.optimizer), *(f"{k}={v}" for k, v in named.items() if v is not None)]
        )

    def pull(self, ids: Any, *, create: bool | None = None) -> Tensor:
        """A copy of the rows, of shape `ids.shape + (dim,)`. Missing rows are made, except in eval mode."""
        ids = as_ids(plain(ids))
        create = self.training if create is None else create
        if is_traced():
            return registry.operators["pull_rows"](ids, None, self.dim, self.name, [], create, 1.0, 1.0).detach()
        rows = self.home.pull(self.keys_of(ids), create, False, True)
        return torch.from_numpy(rows).view(*ids.shape, self.dim).to(ids.device)

    def push(self, ids: Any, grads: Any, *, shows: Any = 1, clicks: Any = 0, slot: int = 0) -> None:
        """One step of the optimizer. The gradients of a repeated id are summed first.

        `shows` and `clicks` are for an accessor: one number for all ids, or one for each sample, or for each id.
        """
        if is_traced() and not self.accessor:
            registry.operators["push_rows"](as_ids(ids), None, grads, self.dim, self.name, [], True, 1.0, 1.0)
            return
        _not_traced("push with an accessor")
        try:
            ids = as_ids(plain(ids))
            keys, counts = self.keys_of(ids), None
            sums = keys.sum(self._matrix("grads", grads, ids))
            if self.accessor:
                shows, clicks = spread("shows", plain(shows), ids), spread("clicks", plain(clicks), ids)
                slot = check_integer("push: slot", slot, 0, 2**24)
                counts = keys.counts(shows.numpy(force=True), clicks.numpy(force=True), slot)
        except TableError as error:
            self.home.refuse(str(error))
            raise
        pending.add(self, Update(keys.distinct, sums, counts))

    def assign(self, ids: Any, weights: Any) -> None:
        """Set the weights of distinct ids, as from a trained embedding. Every trainer makes the same call."""
        _not_traced("assign")
        ids = as_ids(plain(ids))
        update = Update(ids.numpy(force=True).flatten(), self._matrix("weights", weights, ids))
        if len(Keys.of(ids).distinct) < ids.numel():
            raise TableError("assign: an id is repeated. Give each once.")
        update.check_finite("weight")
        with self.lock:
            self.home.step("assign", update, together=True)
            self._keep_within_cap(len(self))

    def _matrix(self, name: str, values: Any, ids: Tensor) -> np.ndarray:
        try:
            values = torch.as_tensor(plain(values))
        except (TypeError, ValueError, RuntimeError) as error:
            raise TableTypeError(f"{name} must be a tensor of floats: {error}") from None
        if values.is_complex() or values.layout is not torch.strided:
            raise TableTypeError(f"{name} must be a dense tensor of real numbers.")
        if values.shape != (*ids.shape, self.dim):
            raise TableError(
                f"{name} has shape {list(values.shape)}, but ids of shape {list(ids.shape)} in a table of dimension"
                f" {self.dim} need {[*ids.shape, self.dim]}."
            )
        return as_matrix(values, self.dim)

    def prefetch(self, ids: Any, padding_id: int | None = None) -> None:
        """On asynchronous servers, start the pull of ids that will be looked up soon. Elsewhere, do nothing."""
        if not self.home.is_synchronous:
            ids = as_ids(plain(ids)).flatten().cpu().clone()
            keys = Keys.of(ids, padding_id, self.home.shards)
            self.home.prefetch(keys, self.training)
            self._prefetched.append((ids, padding_id, keys))

    def flush(self) -> None:
        """Wait until this trainer's pushes have been applied."""
        with self.lock:
            self.home.flush()
            if not self.home.is_synchronous and self.spec.max_rows:
                self._keep_within_cap(sum(count for count, _ in self.home.ask("status")))

    def shrink(self) -> int:
        """Decay shows and clicks, evict the rows that the accessor says to, and count them. Every trainer calls it."""
        _not_traced("shrink")
        with self.lock:
            return sum(self.home.step("shrink", together=True) or ()) if self.accessor else 0

    def end_day(self) -> None:
        """Add one to every row's days unseen, which a push resets and `shrink` reads. Every trainer calls it."""
        _not_traced("end_day")
        with self.lock:
            if self.accessor:
                self.home.step("end_day", together=True)

    def export(self) -> dict[str, Tensor]:
        """Every row, in ascending order of "ids": its "weight", the optimizer's state and the accessor's counters."""
        state = import_export.to_tensors(self)
        return {"ids": state["ids"]} | {name: state["rows"][:, part] for name, part in self.spec.layout.columns.items()}

    def save(self, path: str | os.PathLike, *, incremental: bool = False) -> None:
        """Save in the folder `path`, replacing an earlier save atomically. One trainer's call is enough.

        If `incremental`, and the folder holds this table's last save, only the changes since are added to it.
        """
        import_export.save(self, Path(path), incremental)

    @classmethod
    def load(cls, path: str | os.PathLike, *, servers: Any = None, table_id: int | None = None) -> "Table":
        """The table saved in `path`, here or on any number of servers. Every trainer calls it."""
        table = cls.__new__(cls)
        nn.Module.__init__(table)
        with import_export.opened(Path(path)) as (contents, index):
            table._open(contents.spec, index["table_id"] if table_id is None else table_id, servers)
            import_export.stage(table.home, contents, str(path))
        import_export.commit(table.home, contents)
        table._register()
        return table

    def close(self) -> None:
        """Give up the rows and the `table_id`. Servers free them once every trainer has."""
        home, self._home = self._home, None
        if self.table_id is not None and _by_id.get(self.table_id) is self:
            del _by_id[self.table_id]
        if home:
            home.close()

    # What follows is for the rest of this package.

    @property
    def home(self) -> Home:
        if self._home is None:
            raise TableError("The table has been closed.")
        return self._home

    @property
    def name(self) -> int:
        """What `find_table` knows this table by."""
        return self.table_id if self.table_id is not None and _by_id.get(self.table_id) is self else self._handle

    @property
    def waits_for_others(self) -> bool:
        return self.home.trainers > 1 and self.home.is_synchronous

    def keys_of(self, ids: Tensor, padding: int | None = None) -> Keys:
        for number, (known, known_padding, keys) in enumerate(self._prefetched):
            if known_padding == padding and torch.equal(known, ids.flatten().cpu()):
                del self._prefetched[number]
                return keys
        return Keys.of(ids, padding, self.home.shards)

    def check(self, update: Update) -> None:
        update.check_finite("gradient")
        self.optimizer.settings()

    def commit(self, update: Update) -> None:
        with self.lock:
            self.optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns that it came first
            if counts := self.home.step("push", update, self.optimizer.settings(), wait=False):
                self._keep_within_cap(sum(counts))

    def _keep_within_cap(self, count: int) -> None:
        """The cut is chosen over all shards, so the same rows go whatever the number of servers."""
        cap, home = self.spec.max_rows, self.home
        if cap is None or count <= cap:
            return
        home.flush()
        kept = max(int(cap * _KEPT_AFTER_EVICTION), 1)
        # In asynchronous mode another trainer may have evicted since, so the count comes again with the candidates.
        counts, candidates = zip(*home.ask("candidates", count - kept), strict=True)
        if sum(counts) > cap:
            doomed = coldest(np.concatenate(candidates), min(count, sum(counts)) - kept)
            home.step("evict", doomed[-1].item())

    def _restore(self, contents: import_export.Contents) -> None:
        saved = contents.spec
        forms = [(spec.layout.columns, spec.paddle, type(spec.optimizer)) for spec in (saved, self.spec)]
        if forms[0] != forms[1]:
            raise TableError(
                f"The state is of Table({saved.dim}, {saved.optimizer}, {saved.accessor}), and does not fit {self}."
                " Make the table with the same dimension, kind of optimizer and accessor."
            )
        with self.lock:
            import_export.replace(self.home, contents, "The table's state")
            self.optimizer.param_groups[0].update(saved.optimizer.settings())
            self.spec = Spec(saved.dim, self.optimizer, saved.accessor, saved.seed, saved.initial_range)
            self._prefetched.clear()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in import_export.to_tensors(self).items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, _: Any, strict: bool, missing: list, unexpected: list, errors: list
    ) -> None:
        own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        unexpected.extend(prefix + key for key in own if key not in import_export.STATE_KEYS)
        if absent := [prefix + key for key in import_export.STATE_KEYS if key not in own]:
            missing.extend(absent)
        else:
            self._restore(import_export.from_tensors(own))

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a table of its own in this process, without a `table_id`."""
        if not isinstance(self.home, Local):
            raise TableError("A table on servers cannot be pickled or copied. Use table.save(path) or state_dict().")
        return {"state": import_export.to_tensors(self), "optimizer": self.optimizer, "training": self.training}

    def __setstate__(self, state: dict[str, Any]) -> None:
        contents = import_export.from_tensors(state["state"])
        spec = contents.spec
        Table.__init__(self, spec.dim, state["optimizer"], spec.accessor, spec.seed, initial_range=spec.initial_range)
        self._restore(contents)
        self.train(state["training"])
