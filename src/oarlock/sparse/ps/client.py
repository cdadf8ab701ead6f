"""The parameter-server client: a pull or a step is one request to each server, retried after a timeout."""

import collections
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock import rpc
from oarlock.comm.settings import settings
from oarlock.sparse.engine.batch import Keys, by_server, take
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.local_table import SnapshotInfo
from oarlock.sparse.engine.memory import floats
from oarlock.sparse.errors import ServerError, TableError
from oarlock.sparse.ps import server
from oarlock.sparse.storage.backend import Backend, for_each_shard

if TYPE_CHECKING:
    from oarlock.sparse.ps.cluster import Servers

_PUSHES_IN_FLIGHT = 2
_PREFETCHES = 4

# Tables that were garbage-collected. The collector may run under any lock, so their servers are told later.
_collected: collections.deque[tuple[Sequence[str], str, str, list[int]]] = collections.deque()
_open: "weakref.WeakSet[RemoteBackend]" = weakref.WeakSet()
_made: collections.Counter[str] = collections.Counter()


def _lost_error(role: str, name: str) -> ServerError:
    return ServerError(f"The {role} {name!r} has died or left. Restart the job from its last save.")


def _check_alive(role: str, name: str, timeout: float) -> None:
    try:
        rpc.rpc_sync(name, os.getpid, timeout=timeout)  # needs no import there, which may take seconds
    except rpc.WorkerLostError as error:
        raise _lost_error(role, name) from error
    except TimeoutError:
        if role == "server":
            raise ServerError(
                f"The server {name!r} has not answered in {2 * timeout:g} s. If it is only slow, raise the timeout of"
                " the servers. A push that was sent may still be applied: do not repeat it, but call table.flush()."
            ) from None


class _Request:
    """A call on one server. While the server is alive, a call that is `idempotent` is sent again after a timeout."""

    def __init__(
        self, worker: str, function: Callable[..., Any], args: tuple, timeout: float, idempotent: bool, blocking: bool
    ) -> None:
        self.worker, self._function, self._args = worker, function, args
        self._timeout, self._idempotent = timeout, idempotent
        # A blocking call is sent by `wait`, which spares waking a thread for its reply.
        self._future = None
        if not (blocking and idempotent):
            # If the send queue is full, `wait` sends it. Raising here would leave the step on only some servers.
            with contextlib.suppress(TimeoutError):
                self._future = rpc.rpc_async(worker, function, args, timeout=timeout if idempotent else 0)

    def wait(self) -> Any:
        timeout, deadline = self._timeout, time.monotonic() + settings.timeout
        while time.monotonic() < deadline:
            try:
                if self._future is None:
                    return rpc.rpc_sync(self.worker, self._function, self._args, timeout=timeout)
                if self._idempotent or self._is_done_within(self._timeout):
                    return self._future.wait()
            except rpc.WorkerLostError as error:
                raise _lost_error("server", self.worker) from error
            except TimeoutError:
                # Each copy that is stuck keeps one of the server's threads, so retries back off exponentially.
                self._future, timeout = None, 2 * timeout
            _check_alive("server", self.worker, self._timeout)
        raise ServerError(f"The server {self.worker!r} did not finish a call in {settings.timeout:g} s.")

    def _is_done_within(self, seconds: float) -> bool:
        assert self._future is not None
        done = threading.Event()
        self._future.add_done_callback(lambda _: done.set())
        return done.wait(seconds)


class RemoteBackend(Backend):
    def __init__(self, servers: "Servers", spec: dict[str, Any], table_id: int | None, budget: Budget | None) -> None:
        settings.load()
        release_collected()
        self._names, self._timeout, self._me = servers.names, servers.timeout, rpc.get_worker_info().name
        if self._me not in servers.trainers:
            raise TableError(f"Table: {self._me!r} is not among the trainers, {list(servers.trainers)}.")
        self.shards, self.trainers = len(servers.names), len(servers.trainers)
        self.is_first, self.is_synchronous = self._me == servers.trainers[0], servers.synchronous
        # Trainers run the same program, so a table is known by how many like it came before.
        kind = f"{servers.names} {servers.trainers} {table_id}"
        _made[kind] += 1
        self._key, self._sent = f"{kind} {_made[kind]}", [0]
        self._lock = threading.RLock()
        self._in_flight: collections.deque[tuple[int, list[_Request]]] = collections.deque()
        self._prefetched: collections.deque[tuple[Keys, bool, list[_Request]]] = collections.deque(maxlen=_PREFETCHES)
        self._release = weakref.finalize(self, _collected.append, (self._names, self._key, self._me, self._sent))
        self._release.atexit = False
        _open.add(self)
        config = spec, list(servers.trainers), servers.synchronous, budget
        for request in self._send(server.open_table, [config] * self.shards):
            request.wait()

    def _send(
        self, function: Callable[..., Any], args: Sequence[tuple], idempotent: bool = True, waits: bool = True
    ) -> list[_Request]:
        blocking = waits and self.shards == 1
        return [
            _Request(name, function, (self._key, *own), self._timeout, idempotent, blocking)
            for name, own in zip(self._names, args, strict=True)
        ]

    def _begin_pull(self, keys: Keys, create: bool, counted: bool, waits: bool) -> list[_Request]:
        order, shares = by_server(keys.distinct, self.shards)
        assert order is None
        after = 0 if self.is_synchronous else self._sent[0]
        args = [("pull", self._me, after, keys.distinct[share], create, counted) for share in shares]
        return self._send(server.call, args, waits=waits)

    def prefetch(self, keys: Keys, create: bool) -> None:
        self._prefetched.append((keys, create, self._begin_pull(keys, create, False, waits=False)))

    def pull(self, keys: Keys, create: bool, counted: bool, expand: bool) -> np.ndarray:
        begun = [entry[2] for entry in tuple(self._prefetched) if entry[0] is keys and entry[1] == create]
        requests = begun[0] if begun and not counted else self._begin_pull(keys, create, counted, waits=True)
        parts = [request.wait() for request in requests]
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts, out=floats(len(keys.distinct), parts[0].shape[1]))
        return take(rows, keys.inverse, rows.shape[1]) if expand else rows

    def step(self, method: str, *args: Any, collective: bool = False, wait: bool = True) -> list[Any] | None:
        wait, collective = wait or self.is_synchronous, collective or self.is_synchronous
        with self._lock:
            result = None
            while len(self._in_flight) >= (1 if wait else _PUSHES_IN_FLIGHT):
                result = self._finish_oldest()
            if wait:
                self._prefetched.clear()
            number = self._sent[0] + 1
            steps = [server.Step(method, own, collective) for own in for_each_shard(args, self.shards)]
            requests = self._send(server.call, [("step", self._me, number, step) for step in steps], waits=wait)
            self._sent[0] = number
            self._in_flight.append((number, requests))
            return self._finish_oldest() if wait else result

    def _finish_oldest(self) -> list[Any]:
        """A step stays in flight until every server has answered, so one that was interrupted is finished later."""
        number, requests = self._in_flight[0]
        outcomes = [self._outcome(number, request) for request in requests]
        self._in_flight.popleft()
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def _outcome(self, number: int, request: _Request) -> Any:
        start, notice = time.monotonic(), settings.notice
        while isinstance(outcome := request.wait(), server.Waiting):
            for trainer in outcome.trainers:
                _check_alive("trainer", trainer, server.POLL_SECONDS)
            waited = time.monotonic() - start
            problem = f"{self._me!r} has waited {waited:.0f} s for {outcome.trainers} to take step {number} of a table."
            if waited > settings.timeout:
                raise ServerError(f"{problem} Each must use the table in every step, with no ids if need be.")
            if waited > notice:
                notice *= 4
                settings.say(problem)
            args = self._key, "step", self._me, number, None
            request = _Request(request.worker, server.call, args, self._timeout, idempotent=True, blocking=True)
        return outcome

    def abort_step(self, reason: str, collective: bool = False) -> None:
        if self.trainers > 1 and (collective or self.is_synchronous):
            with contextlib.suppress(TableError, ServerError):
                self.step(server.ABORT, reason, collective=True)

    def call(self, method: str, *args: Any, only: int | None = None) -> list[Any]:
        if only is None:
            each = [(method, *own) for own in for_each_shard(args, self.shards)]
            return [request.wait() for request in self._send(server.call_shard, each, idempotent=False)]
        own = self._key, method, *args
        return [_Request(self._names[only], server.call_shard, own, self._timeout, False, True).wait()]

    def snapshot(self, name: str, is_save: bool, base: str | None) -> list[SnapshotInfo]:
        reached = [request.wait() for request in self._send(server.call, [("fence", name)] * self.shards, False)]
        limits = {trainer: max(applied[trainer] for applied in reached) for trainer in reached[0]}
        args, infos = (self._key, "snapshot", name, limits, is_save, base), dict.fromkeys(self._names)
        while late := [worker for worker, info in infos.items() if info is None]:
            for request in [_Request(worker, server.call, args, self._timeout, False, False) for worker in late]:
                infos[request.worker] = request.wait()
        return list(infos.values())  # type: ignore[arg-type]

    def flush(self) -> None:
        with self._lock:
            while self._in_flight:
                self._finish_oldest()

    def close(self) -> None:
        try:
            if not self.is_synchronous:
                self.flush()
        finally:
            _open.discard(self)
            self._release()
            release_collected()


def release_collected() -> None:
    while _collected:
        names, key, trainer, sent = _collected.popleft()
        for name in names:
            with contextlib.suppress(rpc.RpcError):  # the job that it was part of has ended
                rpc.rpc_async(name, server.close_table, (key, trainer, sent[0]))


def close_all() -> None:
    with contextlib.ExitStack() as closing:
        closing.callback(release_collected)
        for remote in list(_open):
            closing.callback(remote.close)
