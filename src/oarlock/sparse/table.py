"""`Table`: validates input, and behaves alike whether its rows are in this process or on parameter servers."""

import functools
import itertools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.ops import registry
from oarlock.sparse import pending
from oarlock.sparse.accessor import CtrAccessor
from oarlock.sparse.engine.batch import Keys, Update, as_ids, as_matrix, expand_to_ids, is_traced
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.local_table import coldest
from oarlock.sparse.engine.spec import Spec, check_integer
from oarlock.sparse.errors import TableError, TableTypeError
from oarlock.sparse.gradient import Stepper
from oarlock.sparse.optimizers import Adagrad, Optimizer
from oarlock.sparse.process import forking, names
from oarlock.sparse.reading.prefetch import FirstValues
from oarlock.sparse.reading.source import Binding, Source, first_values, plain
from oarlock.sparse.storage import import_export
from oarlock.sparse.storage.backend import Backend, LocalBackend

# Eviction rebuilds the index, so it frees more than it must.
_KEPT_AFTER_EVICTION = 0.9

_serials = itertools.count()
forking.guard_tables()


def _check_not_traced(call: str) -> None:
    if is_traced():
        raise UnsupportedError(f"Table.{call} would run only while the function is traced. Call it outside.")


class Table(Source):
    """An embedding table that maps any int64 id to a row of floats, made on first use.

    Without `servers` it belongs to this process. With them, every trainer makes the same tables in the same order.

    Args:
        dim: The floats in a row.
        optimizer: Applied at each push. The default is `Adagrad(lr=0.05)`.
        accessor: A `CtrAccessor`, to count shows and clicks, and admit and evict rows by them.
        seed: With the id, it decides a row's initial value.
        table_id: The name by which Paddle's operators find the table. The newest table of a name has it.
        servers: A count for `start_servers`, a list of RPC workers, or a `Servers`.
        initial_range: New rows are uniform within plus or minus this. The default is the accessor's, or 0.01.
        folder, memory: Each process that holds rows keeps within `memory` bytes, and its cold rows in `folder`.

    Raises:
        TableError: A setting is out of range, or differs from another trainer's.

    >>> table = ol.sparse.Table(2, ol.sparse.SGD(lr=0.5), initial_range=0)
    >>> table.push([10**15, 10**15], torch.ones(2, 2))
    >>> table.pull([10**15]).tolist(), len(table)
    ([[-1.0, -1.0]], 1)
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
        folder: str | os.PathLike | None = None,
        memory: int | None = None,
    ) -> None:
        super().__init__()
        spec = Spec.checked(dim, Adagrad(lr=0.05) if optimizer is None else optimizer, accessor, seed, initial_range)
        self._open(spec, table_id, servers, Budget.checked(folder, memory))
        names.register(self)

    def _open(self, spec: Spec, table_id: int | None, servers: Any, budget: Budget | None) -> None:
        self.spec, self.serial, self.lock = spec, next(_serials), threading.RLock()
        self.table_id = None if table_id is None else check_integer("Table: table_id", table_id, 0, 2**63 - 1)
        self._bind(Binding.new(spec.dim))
        self._backend: Backend | None = None
        self._budget, self._is_inherited = budget, False
        if servers is None:
            self._backend = LocalBackend(spec.to_json(), budget)
        else:
            # A table in one process should not pay for loading RPC.
            from oarlock.sparse.ps.cluster import connect

            self._backend = connect(servers, spec.to_json(), self.table_id, budget)
        with torch.inference_mode(False):
            self.proxy = nn.Parameter(torch.empty(0, spec.dim, device="cpu"))
        self.stepper = Stepper(self, servers is None, self._backend.trainers, self._backend.is_first)
        names.by_handle[self.handle] = self

    @property
    def dim(self) -> int:
        """The floats in a row."""
        return self.spec.dim

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer. Set its `lr`, or give it to a scheduler."""
        return self.spec.optimizer

    @property
    def accessor(self) -> CtrAccessor | None:
        """The accessor, if the table has one."""
        return self.spec.accessor

    @property
    def steps(self) -> int:
        """How many updates the table has had."""
        self.flush()
        return self.backend.call("status", only=0)[0][1]

    def __len__(self) -> int:
        self.flush()
        return sum(count for count, _ in self.backend.call("status"))

    def extra_repr(self) -> str:
        named = {"accessor": self.accessor, "table_id": self.table_id}
        return ", ".join(
            [str(self.dim), repr(self.optimizer), *(f"{k}={v}" for k, v in named.items() if v is not None)]
        )

    def pull(self, ids: Any, *, create: bool | None = None) -> Tensor:
        """A copy of the rows, of shape `ids.shape + (dim,)`, without a gradient. Any trainer may call it alone.

        Args:
            ids: Integers of any shape.
            create: Whether missing rows are stored. By default, not in eval mode, when frozen or under `no_grad`.
        """
        ids = as_ids(plain(ids))
        create = self.creates_rows(self.training) if create is None else create
        if _torch.dispatch.is_exporting():
            return self.read_traced(ids, None)
        if is_traced():
            return registry.operators["pull_rows"](ids, None, self.dim, self.name, [], create, 1.0, 1.0).detach()
        return self.look_up(ids, None, create)[1].view(*ids.shape, self.dim)

    def push(self, ids: Any, grads: Any, *, shows: Any = 1, clicks: Any = 0, slot: int = 0) -> None:
        """One step of the optimizer. On synchronous servers every trainer calls it, and their gradients are summed.

        Args:
            ids: Integers of any shape. The gradients of a repeated id are summed first.
            grads: Floats of shape `ids.shape + (dim,)`.
            shows, clicks: For an accessor: one number for all ids, or one for each sample, or for each id.
            slot: For an accessor: the slot number that these rows record.

        Raises:
            TableError: A gradient has the wrong shape or is not finite. The table is unchanged.
        """
        if _torch.dispatch.is_exporting():
            raise UnsupportedError("An exported program only reads its tables. Call Table.push outside it.")
        if is_traced() and not (self.accessor or self.stepper.is_held) and self.proxy.requires_grad:
            registry.operators["push_rows"](as_ids(ids), None, grads, self.dim, self.name, [], True, 1.0, 1.0)
            return
        _check_not_traced("push, on a table that has an accessor, is frozen or is in a dense optimizer,")
        try:
            ids = as_ids(plain(ids))
            keys, counts = Keys.of(ids, None, self.backend.shards), None
            sums = keys.sum(self._matrix("grads", grads, ids))
            if self.accessor:
                shows, clicks = expand_to_ids("shows", plain(shows), ids), expand_to_ids("clicks", plain(clicks), ids)
                slot = check_integer("push: slot", slot, 0, 2**24)
                counts = keys.counts(shows.numpy(force=True), clicks.numpy(force=True), slot)
        except TableError as error:
            self.backend.abort_step(str(error))
            raise
        pending.add(self, Update(keys.distinct, sums, counts), is_push=True)

    def assign(self, ids: Any, weights: Any) -> None:
        """Set the `weights` of distinct `ids`, as from a trained embedding. Every trainer makes the same call."""
        _check_not_traced("assign")
        ids = as_ids(plain(ids))
        update = Update(ids.numpy(force=True).flatten(), self._matrix("weights", weights, ids))
        if len(Keys.of(ids).distinct) < ids.numel():
            raise TableError("assign: an id is repeated. Give each once.")
        update.check_finite("weight")
        with self.lock:
            self._step(None, "assign", update, collective=True)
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

    def _for_prefetch(self) -> tuple[Backend, FirstValues | None, bool]:
        spec = self.spec
        first = functools.partial(first_values, width=1, seed=spec.seed, bound=spec.initial_range)
        # A step that was put off stays so, since its gradient may yet be clipped.
        return self._unsettled_backend(), None if spec.accessor else first, self._push_changes_any_row()

    def flush(self) -> None:
        """Wait until this trainer's pushes have been applied."""
        with self.lock:
            self.backend.flush()
            if not self.backend.is_synchronous and self.spec.max_rows:
                self._keep_within_cap(sum(count for count, _ in self.backend.call("status")))

    def shrink(self) -> int:
        """Decay shows and clicks, evict the rows that the accessor says to, and count them. Every trainer calls it."""
        _check_not_traced("shrink")
        with self.lock:
            return sum(self._step(None, "shrink", collective=True) or ()) if self.accessor else 0

    def end_day(self) -> None:
        """Add one to every row's days unseen, which a push resets and `shrink` reads. Every trainer calls it."""
        _check_not_traced("end_day")
        with self.lock:
            if self.accessor:
                self.backend.step("end_day", collective=True)

    def export(self) -> dict[str, Tensor]:
        """Every row, in ascending order of "ids": its "weight", the optimizer's state and the accessor's counters."""
        state = import_export.to_tensors(self)
        return {"ids": state["ids"]} | {name: state["rows"][:, part] for name, part in self.spec.layout.columns.items()}

    def save(self, path: str | os.PathLike, *, incremental: bool = False) -> None:
        """Save rows, state and settings, replacing an earlier save atomically. One trainer's call is enough.

        Args:
            path: A folder, made if it is missing.
            incremental: Write only the changes since an earlier save or load. Another folder's files are hard-linked.

        Raises:
            TableFileError: The folder cannot be written. An earlier save is still whole.
        """
        import_export.save(self, Path(path), incremental)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike,
        *,
        servers: Any = None,
        table_id: int | None = None,
        folder: str | os.PathLike | None = None,
        memory: int | None = None,
    ) -> "Table":
        """Return a saved table. Every trainer calls it.

        Args:
            path: The folder of a save.
            servers: As for `Table`. Their number need not be that of the save.
            table_id: Replaces the saved one.
            folder, memory: As for `Table`.

        Raises:
            TableFileError: A file is missing, damaged or of another version.
        """
        table, budget = cls.__new__(cls), Budget.checked(folder, memory)
        Source.__init__(table)
        with import_export.opened(Path(path)) as (contents, index):
            table._open(contents.spec, index["table_id"] if table_id is None else table_id, servers, budget)
            import_export.stage(table.backend, contents, str(path))
        import_export.commit(table.backend, contents)
        names.register(table)
        return table

    def close(self) -> None:
        """Give up the rows and the `table_id`. Servers free them once every trainer has."""
        self.prefetcher.close()
        if self._backend and self.stepper.due:
            self._backend.tell_watchers()  # the dense part has taken the step that is dropped here
        backend, self._backend, self.stepper.due = self._backend, None, None
        names.release_id(self)
        if backend and not self._is_inherited:
            backend.close()

    # What follows is for the rest of this package.

    @property
    def backend(self) -> Backend:
        """What holds the rows: this process, or servers."""
        backend = self._unsettled_backend()
        self.prefetcher.settle()
        self.stepper.settle()
        return backend

    def _unsettled_backend(self) -> Backend:
        if self._backend is None:
            raise TableError("The table has been closed.")
        if self._is_inherited:
            raise TableError("A forked process cannot reach the servers of its parent's table. Pull in the parent.")
        return self._backend

    @property
    def is_open(self) -> bool:
        """Whether `close` has not been called."""
        return self._backend is not None

    def creates_rows(self, training: bool) -> bool:
        """Whether a lookup by a module that is `training` stores missing rows. Otherwise only their update does."""
        # A program asks at each run whether the table is frozen.
        return training and torch.is_grad_enabled() and (self.proxy.requires_grad or is_traced())

    @property
    def name(self) -> int:
        """What `find_table` knows this table by."""
        return names.name_of(self)

    @property
    def is_collective(self) -> bool:
        """Whether a push waits for other trainers."""
        return self.stepper.trainers > 1 and self.backend.is_synchronous

    def local_locks(self) -> list[Any]:
        """What a thread holds while it changes rows in this process."""
        return [self.lock, backend.lock] if isinstance(backend := self._backend, LocalBackend) else []

    def note_fork(self) -> None:
        """Call this in the child, which shares its parent's connections and must not use them."""
        if not self.stepper.is_local:
            self.lock, self._is_inherited = threading.RLock(), True

    def forget_prefetches(self) -> None:
        """Call this when every row has been replaced."""
        self.prefetcher.forget()

    def _push_changes_any_row(self) -> bool:
        """Whether rows other than this trainer's own may change with its push."""
        backend = self._unsettled_backend()
        return (backend.trainers > 1 and backend.is_synchronous) or not self.optimizer.param_groups[0].get("lazy", True)

    def _step(self, changed: np.ndarray | None, method: str, *args: Any, **options: bool) -> list[Any] | None:
        """A step that changes the weights of the ids in `changed`, or of any."""
        backend = self.backend
        try:
            return backend.step(method, *args, **options)
        finally:
            self.prefetcher.note_change(changed)

    def check(self, update: Update) -> None:
        """Raise `TableError` if `update` or the optimizer's settings cannot be applied."""
        update.check_finite("gradient")
        self.optimizer.settings()

    def commit(self, update: Update, settings: dict[str, Any] | None = None) -> None:
        """Apply a checked `update`, under the optimizer's `settings` or its present ones, and keep within the cap."""
        with self.lock:
            _torch.optim.note_step(self.optimizer)  # or a scheduler warns that it stepped first
            changed = None if self._push_changes_any_row() else update.ids
            if counts := self._step(changed, "push", update, settings or self.optimizer.settings(), wait=False):
                self._keep_within_cap(sum(counts))

    def _keep_within_cap(self, count: int) -> None:
        """The eviction threshold is chosen over all shards, so the same rows go whatever the number of servers."""
        cap, backend = self.spec.max_rows, self.backend
        if cap is None or count <= cap:
            return
        backend.flush()
        kept = max(int(cap * _KEPT_AFTER_EVICTION), 1)
        # In asynchronous mode another trainer may have evicted since, so the count comes again with the candidates.
        counts, candidates = zip(*backend.call("candidates", count - kept), strict=True)
        if sum(counts) > cap:
            victims = coldest(np.concatenate(candidates), min(count, sum(counts)) - kept)
            self._step(None, "evict", victims[-1].item())

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        """As for any module, with `prefix` and `remove_duplicate`, but nothing without `recurse`.

        That is how DistributedDataParallel finds the gradients to average, and the servers combine this one.
        """
        return super().named_parameters(prefix, recurse, remove_duplicate) if recurse else iter(())

    def _apply(self, fn: Any, recurse: bool = True) -> "Table":
        self.stepper.settle()
        grad, self.proxy.grad = self.proxy.grad, None
        with _torch.dispatch.no_dispatch():
            super()._apply(fn, recurse)
        self.stepper.attach(grad)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state = import_export.state_of(self, beside=destination)
        destination.update({prefix + key: value for key, value in state.items()})

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, _: Any, strict: bool, missing: list, unexpected: list, errors: list
    ) -> None:
        import_export.load_state(self, state, prefix, missing, unexpected)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a table of its own in this process, without a `table_id`."""
        if not isinstance(self.backend, LocalBackend):
            raise TableError("A table on servers cannot be pickled or copied. Use table.save(path) or state_dict().")
        flags = {"training": self.training, "requires_grad": self.proxy.requires_grad, "proxy": self.proxy}
        budget = {"folder": self._budget.folder, "memory": self._budget.memory} if self._budget else {}
        return {"state": import_export.to_tensors(self), "optimizer": self.optimizer, "budget": budget, **flags}

    def __setstate__(self, state: dict[str, Any]) -> None:
        contents = import_export.from_tensors(state["state"])
        spec, options = contents.spec, {"initial_range": contents.spec.initial_range, **state.get("budget", {})}
        Table.__init__(self, spec.dim, state["optimizer"], spec.accessor, spec.seed, **options)
        import_export.restore(self, contents)
        # An optimizer that is copied with the table has this copy of its parameter.
        if "proxy" in state and _torch.optim.owner_of_stand_in(state["proxy"]) is None:
            self.proxy = state["proxy"]
            self.stepper.attach()
            self._note_home()
        self.train(state["training"]).requires_grad_(state.get("requires_grad", True))
