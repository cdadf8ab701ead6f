"""Geo mode, by the rule of Paddle's GeoCommunicator: a trainer steps its own copy, and exchanges differences.

Beside its rows a trainer keeps `old`, the rows as it last knew them on the servers. In an exchange it sends
`(row - old) / trainers` for each row that it has pushed since the last, and adds that to `old`. Then each row that
has changed on the servers moves by `server - old`, and `old` becomes the server's. What was not sent stays in
`row - old`, for later exchanges. A flush sends all of it.
"""

import contextlib
import functools
import secrets
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock import rpc
from oarlock.comm.settings import settings
from oarlock.errors import OarlockError, UnsupportedError
from oarlock.sparse.engine.batch import Keys, Update
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.local_table import LocalTable, SnapshotInfo
from oarlock.sparse.errors import ServerError, TableFileError
from oarlock.sparse.ps.client import RemoteBackend, share_of
from oarlock.sparse.ps.geo_shard import Backlog, IdSet
from oarlock.sparse.ps.requests import lost_error

if TYPE_CHECKING:
    from oarlock.sparse.ps.cluster import Servers

# Every column of their rows is a sum, so differences of it add up. Adam's moments are not.
_OPTIMIZERS = ("SGD", "Adagrad", "RowwiseAdagrad")
_BLOCK_BYTES = 16 << 20

# The tables whose servers lack something. A table that is dropped meanwhile is kept for that.
_unsent: dict[str, "GeoBackend"] = {}


def _check(spec: dict[str, Any]) -> None:
    if spec["accessor"]:
        raise UnsupportedError(
            "A table in geo mode cannot have an accessor, since each trainer would admit and evict other rows."
            " Use synchronous=False in place of geo_steps."
        )
    if (name := spec["optimizer"]["name"]) not in _OPTIMIZERS:
        raise UnsupportedError(
            f"A table in geo mode cannot train with {name}: trainers' differences of its state do not add up. Give it"
            f" one of {', '.join(_OPTIMIZERS)}, or use synchronous=False in place of geo_steps."
        )


class GeoBackend(RemoteBackend):
    def __init__(self, servers: "Servers", spec: dict[str, Any], table_id: int | None, budget: Budget | None) -> None:
        _check(spec)
        assert servers.geo_steps
        # With start_servers(0) a trainer holds shards too.
        is_both = not set(servers.names).isdisjoint(servers.trainers)
        super().__init__(servers, spec, table_id, share_of(budget, 3 if is_both else 1))
        self._rows, self._old = (LocalTable(spec, share_of(budget, 3 if is_both else 2)) for _ in range(2))
        self.geo_steps: int = servers.geo_steps
        self._pushes = 0
        self._pushed, self._made, self._owed = IdSet(), IdSet(), IdSet()
        self._backlog = Backlog()

    def pull(self, keys: Keys, create: bool, counted: bool, expand: bool) -> np.ndarray:
        with self._lock:
            before = self._rows.status()[0]
            rows = self._rows.pull(keys.distinct, create, counted, keys.inverse if expand else None)
            if self._rows.status()[0] > before:
                self._made.add(keys.distinct)
                _unsent[self.identity] = self
            return rows

    def step(self, method: str, *args: Any, collective: bool = False, wait: bool = True) -> list[Any] | None:
        if method == "sum":
            raise UnsupportedError(
                "In geo mode trainers do not meet at each step, so a table's gradient cannot be clipped, unscaled or"
                " read over all of them. Leave the table out of that, or use synchronous=False in place of geo_steps."
            )
        self.tell_watchers()
        with self._lock:
            if method == "push":
                return self._push(*args)
            # Nothing is unsent while this trainer waits for the others, so one that saves does not wait for it.
            self.flush()
            outcomes = self._step(method, args, collective, True)
            if method == "finish_load":
                self._copy_from_servers()
            elif method == "assign":
                self.flush()
            return outcomes

    def _push(self, update: Update, settings: dict[str, Any]) -> list[int]:
        count = self._rows.push(update, settings)
        self._pushed.add(update.ids)
        self._owed.add(update.ids)
        self._pushes += 1
        _unsent[self.identity] = self
        if self._pushes >= self.geo_steps:
            try:
                self._exchange(self._pushed.ids(), 1 / self.trainers)
            except TableFileError as error:
                raise TableFileError(
                    f"The push has been applied, so do not repeat it. Its exchange waits for the next one: {error}"
                ) from error
            if self.trainers == 1:
                self._owed.clear()
        return [count]

    def _exchange(self, ids: np.ndarray, share: float) -> None:
        super().flush()  # the answer to an exchange that was interrupted
        self._backlog.make()
        old = self._old.read_rows(ids)
        differences = (self._rows.read_rows(ids) - old) * np.float32(share)
        made = self._made.ids()
        args = self._me, Update(ids, differences), Update(made, np.empty((len(made), 0), np.float32)), self._pushes
        self._old.write_rows(Update(ids, old + differences))
        self._pushed.clear()
        self._made.clear()
        self._pushes = 0
        self._step("exchange", args, False, True)

    def _receive(self, outcomes: list[Any]) -> None:
        """A server sends a change once, so those that came are kept whatever has become of the other servers."""
        if not (news := [outcome for outcome in outcomes if isinstance(outcome, Update)]):
            super()._receive(outcomes)
        writes = self._move_rows, self._old.write_rows
        self._backlog.make(*(functools.partial(write, update) for update in news for write in writes))
        for error in (outcome for outcome in outcomes if isinstance(outcome, Exception)):
            raise error

    def _move_rows(self, update: Update) -> None:
        ids, rows, _ = update
        self._rows.write_rows(Update(ids, rows + (self._rows.read_rows(ids) - self._old.read_rows(ids))))

    def flush(self) -> None:
        with self._lock:
            ids, size = self._owed.ids(), self._rows_per_block()
            for start in range(0, len(ids) or 1, size):
                self._exchange(ids[start : start + size], 1.0)
            self._owed.clear()
            _unsent.pop(self.identity, None)

    def _rows_per_block(self) -> int:
        return max(_BLOCK_BYTES // (4 * self._rows.spec.width + 8), 1)

    def send_unsent(self) -> None:
        """Another trainer may be asking, and this one may flush and then keep the lock while it waits for that one."""
        while self.identity in _unsent:
            if self._lock.acquire(timeout=0.05):
                try:
                    self.flush()
                    return
                finally:
                    self._lock.release()

    def _collect(self) -> None:
        """Have every trainer send its differences."""
        calls = {
            name: rpc.rpc_async(name, _send_unsent, (self.identity,), timeout=settings.timeout)
            for name in self._ring.trainers
            if name != self._me
        }
        self.send_unsent()
        for name, call in calls.items():
            try:
                call.wait()
            except rpc.WorkerLostError as error:
                raise lost_error("trainer", name) from error
            except TimeoutError:
                raise ServerError(f"Trainer {name!r} did not send its differences in {settings.timeout:g} s.") from None

    def call(self, method: str, *args: Any, only: int | None = None) -> list[Any]:
        if method == "status":
            self._collect()
        elif method == "begin_load" and args[0]:
            _check(args[0])
        return super().call(method, *args, only=only)

    def snapshot(self, name: str, is_save: bool, base: str | None) -> list[SnapshotInfo]:
        self._collect()
        return super().snapshot(name, is_save, base)

    def _copy_from_servers(self) -> None:
        name, copies = secrets.token_hex(8), (self._rows, self._old)
        try:
            spec = self._request(0, ("spec",)).wait()
            steps = super().snapshot(name, False, None)[0].steps
            for copy in copies:
                copy.begin_load(spec)
            for shard in range(self.shards):
                while block := self.call("read_snapshot", name, self._rows_per_block(), only=shard)[0]:
                    for copy in copies:
                        copy.load_rows(block)
            for copy in copies:
                copy.finish_load(steps, None)
        finally:
            with contextlib.suppress(OarlockError):
                self.call("end_snapshot", name)

    def close(self) -> None:
        try:
            super().close()
        finally:
            _unsent.pop(self.identity, None)


def _send_unsent(identity: str) -> None:
    if backend := _unsent.get(identity):
        backend.send_unsent()
