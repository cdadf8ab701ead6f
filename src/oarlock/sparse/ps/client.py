"""The parameter-server client: a pull or a step is one request to each shard."""

import collections
import contextlib
import dataclasses
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock import rpc
from oarlock.comm.settings import settings
from oarlock.rpc import state
from oarlock.rpc.api import before_shutdown
from oarlock.sparse.engine.batch import Keys, Update, by_server, take
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.local_table import SnapshotInfo
from oarlock.sparse.engine.memory import floats
from oarlock.sparse.errors import ServerError, TableError, TableFileError
from oarlock.sparse.ps import ring, server
from oarlock.sparse.ps.requests import Request, answers
from oarlock.sparse.storage.backend import Backend, for_each_shard

if TYPE_CHECKING:
    from oarlock.sparse.ps.cluster import Servers

_PUSHES_IN_FLIGHT = 2

# Tables that were garbage-collected. The collector may run under any lock, so their servers are told later.
_collected: collections.deque[tuple[ring.Ring, list[str], str, list[int]]] = collections.deque()
_open: "weakref.WeakValueDictionary[str, RemoteBackend]" = weakref.WeakValueDictionary()
_made: collections.Counter[str] = collections.Counter()


def share_of(budget: Budget | None, parts: int) -> Budget | None:
    return budget and dataclasses.replace(budget, memory=max(budget.memory // parts, 1))


class _Reading:
    """What this trainer has read of one shard's snapshot. A replica has the same rows, but in another order."""

    def __init__(self) -> None:
        self._worker: str | None = None
        self._blocks: list[np.ndarray] = []
        self._known: np.ndarray | None = None  # sorted: the ids that came from servers that have died since

    def unread(self, worker: str, block: Update) -> Update:
        if worker != self._worker and self._blocks:
            self._known = np.sort(np.concatenate(self._blocks))
        if self._known is not None:
            block = block.part(self._known.take(np.searchsorted(self._known, block.ids), mode="clip") != block.ids)
        self._worker = worker
        self._blocks.append(block.ids.copy())
        return block


class RemoteBackend(Backend):
    def __init__(self, servers: "Servers", spec: dict[str, Any], table_id: int | None, budget: Budget | None) -> None:
        settings.load()
        release_collected()
        self._ring = ring.Ring(servers.names, servers.trainers, servers.replicas)
        self._timeout, self._me = servers.timeout, rpc.get_worker_info().name
        if self._me not in servers.trainers:
            raise TableError(f"Table: {self._me!r} is not among the trainers, {list(servers.trainers)}.")
        self.shards, self.trainers = len(servers.names), len(servers.trainers)
        self.is_first, self.is_synchronous = self._me == servers.trainers[0], servers.synchronous
        # Trainers run the same program, so a table is known by how many like it came before.
        kind = f"{servers.names} {servers.trainers} {table_id}"
        _made[kind] += 1
        self.identity: str = f"{kind} {_made[kind]}"
        self._keys = [f"{self.identity} {shard}" for shard in range(self.shards)]
        self._agent, self._sent, self._joins = weakref.ref(state.agent()), [0], 0
        self._lock = threading.RLock()
        self._in_flight: collections.deque[tuple[int, list[Request]]] = collections.deque()
        self._readings: dict[tuple[str, int], _Reading] = collections.defaultdict(_Reading)
        self._release = weakref.finalize(self, _collected.append, (self._ring, self._keys, self._me, self._sent))
        self._release.atexit = False
        _open[self.identity] = self
        budget = share_of(budget, servers.replicas)
        config, requests = server.Config(spec, self._ring, servers.synchronous, servers.geo_steps, budget), []
        for shard, key in enumerate(self._keys):
            chain, args = self._ring.chain(shard), (key, shard, config)
            for n in range(len(chain)):
                requests.append(Request(self._ring, chain[n:] + chain[:n], server.open_table, args, self._timeout))
        for request in requests:
            request.wait()
        # A replica that only this trainer has lost would lack the table, which its head takes for a closed one.
        for name in set(servers.names) - set(ring.alive(servers.names)):
            self._ring.expel(name)

    @property
    def is_running(self) -> bool:
        """Whether the RPC job that it was made in still is."""
        return state.running is not None and self._agent() is state.running

    def _request(self, shard: int, args: tuple, idempotent: bool = True, blocking: bool = False) -> Request:
        chain, args = self._ring.chain(shard), (self._keys[shard], *args)
        return Request(self._ring, chain, server.call, args, self._timeout, idempotent, blocking)

    def _send(self, args: Sequence[tuple], idempotent: bool = True, waits: bool = True) -> list[Request]:
        return [self._request(shard, own, idempotent, waits and self.shards == 1) for shard, own in enumerate(args)]

    def pull(self, keys: Keys, create: bool, counted: bool, expand: bool) -> np.ndarray:
        order, shares = by_server(keys.distinct, self.shards)
        assert order is None
        after = 0 if self.is_synchronous else self._sent[0]
        requests = self._send([("pull", self._me, after, keys.distinct[share], create, counted) for share in shares])
        parts = [request.wait() for request in requests]
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts, out=floats(len(keys.distinct), parts[0].shape[1]))
        return take(rows, keys.inverse, rows.shape[1]) if expand else rows

    def step(self, method: str, *args: Any, collective: bool = False, wait: bool = True) -> list[Any] | None:
        self.tell_watchers()
        collective = (collective or self.is_synchronous) and method != server.JOIN
        outcomes = self._step(method, args, collective, wait or self.is_synchronous)
        if outcomes and isinstance(outcomes[0], server.Sum):
            self.is_first = outcomes[0].first == self._me
            return [outcome.update for outcome in outcomes]
        return outcomes

    def _step(self, method: str, args: tuple, collective: bool, wait: bool) -> list[Any] | None:
        with self._lock:
            result = None
            while len(self._in_flight) >= (1 if wait else _PUSHES_IN_FLIGHT):
                result = self._finish_oldest()
            number = self._sent[0] + 1
            steps = [server.Step(method, own, collective, self._joins) for own in for_each_shard(args, self.shards)]
            requests = self._send([("step", self._me, number, step) for step in steps], waits=wait)
            self._sent[0] = number
            self._in_flight.append((number, requests))
            for request in requests:
                request.repeat_if_lost()  # a loss just now did not find them in flight
            return self._finish_oldest() if wait else result

    def repeat_lost_steps(self) -> None:
        for _, requests in tuple(self._in_flight):
            for request in requests:
                request.repeat_if_lost()

    def settings_after_join(self) -> dict[str, Any] | None:
        return self._request(0, ("settings_after", self._joins), blocking=True).wait()

    def end_join(self) -> None:
        """The trainers that had run out of input take part in steps again."""
        self._joins += 1
        self.is_first = self._me == self._ring.trainers[0]

    def _finish_oldest(self) -> list[Any]:
        """A step stays in flight until every shard has answered, so one that was interrupted is finished later."""
        number, requests = self._in_flight[0]
        outcomes = [self._outcome(number, shard, request) for shard, request in enumerate(requests)]
        self._in_flight.popleft()
        self._receive(outcomes)
        return outcomes

    def _receive(self, outcomes: list[Any]) -> None:
        errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        if 0 < len(errors) < len(outcomes) and isinstance(errors[0], TableFileError):
            raise TableFileError(
                f"A step was taken on only {len(outcomes) - len(errors)} of {len(outcomes)} servers, so do not repeat"
                f" it: make room, and load the last save. One of the others says: {errors[0]}"
            ) from errors[0]
        if errors:
            raise errors[0]

    def _outcome(self, number: int, shard: int, request: Request) -> Any:
        start, notice, original = time.monotonic(), settings.notice, request
        while isinstance(outcome := request.wait(), server.Waiting):
            for trainer in outcome.trainers:
                answers("trainer", trainer, server.POLL_SECONDS)
            waited = time.monotonic() - start
            problem = f"{self._me!r} has waited {waited:.0f} s for {outcome.trainers} to take step {number} of a table."
            if waited > settings.timeout:
                raise ServerError(f"{problem} Each must use the table in every step, with no ids if need be.")
            if waited > notice:
                notice *= 4
                settings.say(problem)
            if not outcome.trainers:
                original.repeat_if_lost()  # the first repeat may have found the send queue full
            request = self._request(shard, ("step", self._me, number, None), blocking=True)
        return outcome

    def abort_step(self, reason: str, collective: bool = False) -> None:
        if self.trainers > 1 and (collective or self.is_synchronous):
            with contextlib.suppress(TableError, ServerError):
                self.step(server.ABORT, reason, collective=True)

    def _call(self, shard: int, method: str, args: tuple) -> Request:
        return self._request(shard, ("call", secrets.randbits(63), method, *args), idempotent=False)

    def call(self, method: str, *args: Any, only: int | None = None) -> list[Any]:
        if method == "end_snapshot":
            for shard in range(self.shards) if only is None else [only]:
                self._readings.pop((args[0], shard), None)
        if only is None:
            requests = [self._call(shard, method, own) for shard, own in enumerate(for_each_shard(args, self.shards))]
            return [request.wait() for request in requests]
        if method != "read_snapshot" or self._ring.replicas == 1:
            return [self._call(only, method, args).wait()]
        while block := (request := self._call(only, method, args)).wait():
            if len((block := self._readings[args[0], only].unread(request.worker, block)).ids):
                return [block]
        self._readings.pop((args[0], only), None)
        return [None]

    def snapshot(self, name: str, is_save: bool, base: str | None) -> list[SnapshotInfo]:
        while True:
            # A fence dies with its server, so then all begin again.
            heads = self._ring.heads()
            try:
                return self._snapshot(name, is_save, base)
            except ServerError:
                if self._ring.heads() == heads or not self._ring.can_spare(()):
                    raise

    def _snapshot(self, name: str, is_save: bool, base: str | None) -> list[SnapshotInfo]:
        reached = [request.wait() for request in self._send([("fence", name)] * self.shards, idempotent=False)]
        limits = {trainer: max(applied[trainer] for applied in reached) for trainer in reached[0]}
        args, infos = ("snapshot", name, limits, is_save, base), dict.fromkeys(range(self.shards))
        while late := [shard for shard, info in infos.items() if info is None]:
            errors = []
            # All are waited for, so that none of this attempt can meet the fence of the next.
            for shard, request in [(shard, self._request(shard, args, idempotent=False)) for shard in late]:
                try:
                    infos[shard] = request.wait()
                except ServerError as error:
                    errors.append(error)
            if errors:
                raise errors[0]
        return list(infos.values())  # type: ignore[arg-type]

    def flush(self) -> None:
        with self._lock:
            while self._in_flight:
                self._finish_oldest()

    def send_unsent(self) -> None:
        self.flush()

    def close(self) -> None:
        try:
            self.tell_watchers(True)
            if not self.is_synchronous:
                self.send_unsent()
        finally:
            _open.pop(self.identity, None)
            self._release()
            release_collected()


def release_collected() -> None:
    while _collected:
        servers, keys, trainer, sent = _collected.popleft()
        for shard, key in enumerate(keys):
            for name in servers.chain(shard):
                with contextlib.suppress(rpc.RpcError):  # the job that it was part of has ended
                    rpc.rpc_async(name, server.close_table, (key, trainer, sent[0]))


def _for_each_open(call: Callable[[RemoteBackend], None]) -> None:
    with contextlib.ExitStack() as calls:
        for reference in _open.valuerefs():
            if remote := reference():
                calls.callback(call, remote)


def close_all() -> None:
    try:
        _for_each_open(lambda remote: remote.close())
    finally:
        release_collected()


def _before_shutdown(remote: RemoteBackend) -> None:
    if remote.is_running:
        remote.tell_watchers(True)


def _repeat_lost_steps() -> None:
    with contextlib.suppress(rpc.RpcError):
        _for_each_open(RemoteBackend.repeat_lost_steps)


ring.after_loss.append(_repeat_lost_steps)
before_shutdown.append(lambda: _for_each_open(_before_shutdown))
