"""Which servers hold each shard, and how a job gives up a server so that no two trainers use different copies.

A server is lost to a worker once their link is, which is for good. Another copy takes over only after the first
trainer has agreed, and every trainer has cut its link. So a frozen server that wakes up has nobody to serve.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from oarlock import rpc
from oarlock._util import launch
from oarlock.comm.settings import settings
from oarlock.rpc import state
from oarlock.rpc.transport.link import Link
from oarlock.rpc.transport.pool import NESTED
from oarlock.sparse.errors import ServerError

after_loss: list[Callable[[], None]] = []
"""Called on a thread of RPC when this worker has lost a server that has replicas."""

_expelled: "weakref.WeakSet[Link]" = weakref.WeakSet()
_announced: "weakref.WeakSet[Link]" = weakref.WeakSet()
_judging = threading.Lock()


def _link(name: str) -> Link:
    return state.agent().link_to(name)


def alive(names: Sequence[str]) -> list[str]:
    return [name for name in names if not _link(name).lost]


def _is_expelled(name: str) -> bool:
    return _link(name) in _expelled


class Ring(NamedTuple):
    """There are as many shards as servers. Each is on its own server and, for replicas, on the next ones."""

    servers: tuple[str, ...]
    trainers: tuple[str, ...]
    replicas: int

    def chain(self, shard: int) -> tuple[str, ...]:
        """The servers that hold a shard. The first that is alive is its head, which trainers talk to."""
        return tuple(self.servers[(shard + n) % len(self.servers)] for n in range(self.replicas))

    def heads(self) -> list[list[str]]:
        return [alive(self.chain(shard))[:1] for shard in range(len(self.servers))]

    def can_spare(self, names: Sequence[str]) -> bool:
        return all(set(alive(self.chain(shard))) - set(names) for shard in range(len(self.servers)))

    def expel(self, name: str) -> None:
        """Return once no trainer uses this server any more."""
        if _is_expelled(name):
            return
        try:
            rpc.rpc_sync(self.trainers[0], _judge, (self, name, rpc.get_worker_info().name), timeout=settings.timeout)
        except (rpc.WorkerLostError, TimeoutError):
            raise ServerError(
                f"The server {name!r} is lost, and no replica can take over without the first trainer,"
                f" {self.trainers[0]!r}, which is out of reach. Restart the job from its last save."
            ) from None
        _drop(name, True)

    def expel_silent(self, names: Sequence[str], timeout: float) -> list[str]:
        """Ping these servers, and give up those that do not answer. Returns them instead if they cannot be spared."""
        pings, silent = {}, []
        for name in names:
            try:
                pings[name] = rpc.rpc_async(name, os.getpid, timeout=timeout)
            except TimeoutError:
                silent.append(name)
        for name, ping in pings.items():
            try:
                with contextlib.suppress(rpc.WorkerLostError):
                    ping.wait()
            except TimeoutError:
                silent.append(name)
        if not self.can_spare(silent):
            return silent
        for name in silent:
            self.expel(name)
        return []

    def prepare(self, timeout: float) -> None:
        """On a trainer: from when this returns, the death of a server does not end the job."""
        _watch(self)
        for call in [rpc.rpc_async(name, _watch, (self,), timeout=timeout) for name in self.servers]:
            with contextlib.suppress(rpc.WorkerLostError, TimeoutError):
                call.wait()


def _watch(ring: Ring) -> None:
    me = rpc.get_worker_info()
    if me.name not in ring.trainers:
        launch.leave_marker(f"spare-{launch.position()[0]}", str(me.rank))
    for link in (_link(name) for name in ring.servers if name != me.name):
        link.on_loss[ring] = functools.partial(_on_loss, ring, link)
        if link.lost:
            _on_loss(ring, link)


def _what_follows() -> str:
    if "TORCHELASTIC_RUN_ID" in os.environ and "OARLOCK_RUN_FOLDER" not in os.environ:
        return "Its replicas take over, but torchrun stops a job whose rank has died. Start it with `oarlock run`."
    return "The job goes on with its replicas."


def _on_loss(ring: Ring, link: Link) -> None:
    with contextlib.suppress(rpc.RpcError):  # RPC has just ended
        agent, is_stopped = state.agent(), link.is_stopped()
        if is_stopped:
            launch.leave_marker(f"lost-{link.peer.rank}")
        if agent.termination.is_ending and not is_stopped:
            return
        if agent.me.name == ring.trainers[0] and link not in _announced and ring.can_spare(()):
            _announced.add(link)
            settings.say(f"The server {link.peer.name!r} is lost: {link.lost}. {_what_follows()}")
        for hook in after_loss:
            agent.pool.submit(NESTED, hook)


def _judge(ring: Ring, name: str, accuser: str) -> None:
    """On the first trainer. Of two servers that have lost each other, the one that asks first stays."""
    with _judging:
        if _link(accuser).lost:
            raise ServerError(f"The job has given up the server {accuser!r}.")
        _drop(name, False)
    if not _is_expelled(name):
        for call in [rpc.rpc_async(to, _drop, (name, False), timeout=settings.timeout) for to in ring.trainers[1:]]:
            with contextlib.suppress(rpc.WorkerLostError):
                call.wait()
        _drop(name, True)
        for server in alive(ring.servers):
            with contextlib.suppress(TimeoutError):  # it will ask when it needs to know
                rpc.rpc_async(server, _drop, (name, True), timeout=1)


def _drop(name: str, everywhere: bool) -> None:
    link = _link(name)
    link.lose("it has stopped answering, or its rows have fallen behind")
    launch.leave_marker(f"lost-{link.peer.rank}")
    if everywhere:
        _expelled.add(link)


def withdraw(why: str) -> None:
    """On a server: look dead to every other worker."""
    agent = state.agent()
    settings.say(f"The server {agent.me.name!r} leaves its rows to their replicas: {why}")
    for link in agent.connections.links:
        if link.peer != agent.me:
            link.lose("this server has left the job")
