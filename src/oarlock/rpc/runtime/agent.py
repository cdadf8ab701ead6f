"""The RPC agent, one in each process: it sends calls, routes incoming messages, and enforces timeouts."""

import itertools
import marshal
import math
import operator
import threading
import time
from typing import Any

import torch

from oarlock.rpc import state
from oarlock.rpc.errors import RpcTimeoutError, RpcTypeError, RpcValueError
from oarlock.rpc.options import RpcBackendOptions, WorkerInfo
from oarlock.rpc.runtime import server
from oarlock.rpc.runtime.codec import Codec, Packet
from oarlock.rpc.runtime.contexts import Context
from oarlock.rpc.runtime.futures import Future
from oarlock.rpc.runtime.invoke import describe
from oarlock.rpc.runtime.refcounts import Handle, RefCounter
from oarlock.rpc.runtime.termination import TerminationDetector
from oarlock.rpc.transport.connections import Connections
from oarlock.rpc.transport.link import (
    CALL,
    DROP,
    HAS_HANDLES,
    IS_NESTED,
    KEEP,
    PING,
    PONG,
    RELEASE,
    REPORT,
    Link,
    Message,
)
from oarlock.rpc.transport.pool import CALLS, NESTED, REPLIES, Pool, log

Destination = str | int | WorkerInfo

_TICK = 0.002  # how long a call that was expected to be quick can hold up the leader thread
_IDLE_TICK = 0.05  # how late a timeout can be
_READ_OWN_REPLY = 0.05  # how long a waiting caller reads the socket itself, which saves waking it
_DROPS_AT_ONCE = 1000
_BURST, _BURST_GAP = 16, 300e-6  # so many calls, each so soon after the last, are a burst


class PendingCall:
    """A call from this worker, until it has been answered."""

    __slots__ = ("context", "deadline", "done", "flags", "future", "id", "label", "link", "reply", "timeout")
    id: int
    link: Link
    label: str
    flags: int
    context: Context | None
    timeout: float
    deadline: float
    future: Future | None  # None if a thread waits on `done` instead
    done: threading.Lock
    reply: Message | None

    def timed_out(self) -> RpcTimeoutError:
        return RpcTimeoutError(
            f"The call of {self.label} on worker {self.link.peer.name!r} timed out after {self.timeout:g} s. "
            "It has not been cancelled, and may still run. Pass a larger timeout, or 0 for none."
        )

    def lost(self) -> Exception:
        return self.link.lost_error(f"The call of {self.label} failed")


class Agent:
    def __init__(self, connections: Connections, rank: int, pool: Pool, options: RpcBackendOptions) -> None:
        self.connections, self.pool = connections, pool
        self.workers, self.me = connections.workers, connections.workers[rank]
        self.default_timeout = options.rpc_timeout
        self.refcounts = RefCounter(rank)
        self.contexts: dict[int, Context] = {}
        self.serials = itertools.count(1)
        links = connections.links
        self.termination = TerminationDetector(links, options.heartbeat_timeout)
        self._links: dict[Any, Link] = {to: link for link in links for to in (link.peer.name, link.peer.rank)}
        self._codecs = [Codec(self.refcounts, connections.peers[rank], peer) for peer in connections.peers]
        self._pending: dict[int, PendingCall] = {}
        self._burst, self._last_sent = 0, 0.0
        self._stopped = False
        self._timer = threading.Thread(target=self._run_timer, name="oarlock-rpc-timer", daemon=True)
        for link in connections.all_links():
            link.handler = self

    def start(self) -> None:
        self.pool.start()
        self._timer.start()

    def link_to(self, to: Destination) -> Link:
        if type(to) is not str and type(to) is not int:
            if isinstance(to, bool) or not (isinstance(to, str | WorkerInfo) or hasattr(to, "__index__")):
                raise RpcTypeError(f"A worker is given by its name, its rank or its WorkerInfo; got {to!r}.")
            to = to.name if isinstance(to, WorkerInfo) else to if isinstance(to, str) else operator.index(to)
        try:
            return self._links[to]
        except KeyError:
            known = ", ".join(f"{worker.name!r} (rank {worker.rank})" for worker in self.workers[:16])
            more = f" and {len(self.workers) - 16} more" if len(self.workers) > 16 else ""
            raise RpcValueError(f"Unknown worker {to!r}. The workers are {known}{more}.") from None

    def seconds(self, timeout: float | None) -> float:
        """The time that a `timeout` argument allows. As in PyTorch, 0 is no limit and -1 the default."""
        if timeout is None or timeout == -1:
            return self.default_timeout or math.inf
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise RpcValueError(f"timeout must be a number of seconds, 0 for no limit, or None; got {timeout!r}.")
        return timeout or math.inf

    def prepare(
        self,
        to: Destination,
        fn: Any,
        args: Any = None,
        kwargs: Any = None,
        timeout: float | None = None,
        label: str | None = None,
        keep: Handle | None = None,
        nested: bool = False,
    ) -> tuple[PendingCall, Packet]:
        """Check and serialize a call, and wait for flow-control credit. `send_sync` or `send_async` must follow."""
        call = PendingCall()
        link = call.link = self.link_to(to)
        if not callable(fn):
            raise RpcTypeError(f"The function to call must be callable; got {fn!r}.")
        if args is not None and not isinstance(args, (tuple, list)):
            raise RpcTypeError(f"args must be a tuple; got {type(args).__name__}. For one argument, write args=(x,).")
        if kwargs is not None and not isinstance(kwargs, dict):
            raise RpcTypeError(f"kwargs must be a dict; got {type(kwargs).__name__}.")
        label = call.label = label or describe(fn)
        call.timeout = self.seconds(timeout)
        call.deadline = time.monotonic() + call.timeout
        if pool_thread := state.thread.pool_thread:
            pool_thread.release_slot()
            nested = True
        context = state.thread.context
        call.context = context if context and context.is_open and torch.is_grad_enabled() else None
        request = keep, label, fn, args or (), kwargs or {}
        packet = server.pack(self._codecs[link.peer.rank].pack_call, link, request, call.context, "An argument", label)
        call.flags = (IS_NESTED if nested else 0) | (KEEP if keep else 0)
        if not link.acquire_credit(NESTED if nested else CALLS, packet.nbytes, call.deadline):
            raise RpcTimeoutError(
                f"The call of {label} timed out after {call.timeout:g} s without being sent: worker "
                f"{link.peer.name!r} has yet to start the earlier ones. Pass a larger timeout, or 0 for none."
            )
        return call, packet

    def _send(self, call: PendingCall, packet: Packet) -> None:
        link, context = call.link, call.context
        call.id = next(self.serials)
        self._pending[call.id] = call
        self.termination.was_active = True
        if link.lost:  # looked at after the call is listed, so that either this or on_lost sees it
            self._end(call.id, None)
            return
        try:
            lane = NESTED if call.flags & IS_NESTED else CALLS
            server.send(link, lane, packet, CALL, call.flags, call.id, context.id if context else 0)
        except BaseException:
            self._pending.pop(call.id, None)
            raise
        if context:
            context.peers.add(link.peer.rank)
            if not context.is_open:  # it closed meanwhile, and its release may have gone ahead of this call
                link.send(RELEASE, context=context.id)

    def send_async(self, call: PendingCall, packet: Packet) -> Future:
        future = call.future = Future()
        self._send(call, packet)
        if not call.flags & IS_NESTED:
            now = time.monotonic()
            self._burst = self._burst + 1 if now < self._last_sent + _BURST_GAP else 0
            self._last_sent = now
            if self._burst >= _BURST and len(self._pending) > 1:
                self.pool.burst_until = now + _BURST_GAP
        return future

    def send_sync(self, call: PendingCall, packet: Packet) -> Any:
        link = call.link
        call.future = call.reply = None
        call.id = 0
        done = call.done = threading.Lock()
        done.acquire()
        is_reader = link.acquire_reader()
        try:
            try:
                self._send(call, packet)
                state.about_to_block()
                if is_reader:
                    link.read_until(done, min(call.deadline, time.monotonic() + _READ_OWN_REPLY))
            finally:
                if is_reader:
                    link.release_reader()
            if done.locked():
                done.acquire(timeout=min(max(call.deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
        finally:
            abandoned = self._pending.pop(call.id, None)
        if abandoned:
            raise call.timed_out()
        if call.reply is None:
            raise call.lost()
        result, error = server.read_reply(self._codecs[link.peer.rank], link, call.reply, call.label)
        if error is None:
            return result
        try:
            raise error
        finally:
            error = None  # or this frame and the error would hold each other

    def _end(self, call_id: int, reply: Message | None) -> bool:
        """Pass a reply, or None if there will be none, to what waits for it. False if nothing does."""
        call = self._pending.get(call_id)
        if call is None:
            return False
        if call.future is not None:
            self.pool.submit(REPLIES, self._complete, call, reply)
            return True
        call.reply = reply or call.reply
        if self._pending.pop(call_id, None) is None:
            return False
        call.done.release()
        return True

    def _complete(self, call: PendingCall, reply: Message | None) -> None:
        # The call is listed until now, so that shutdown never finds it in neither the list nor the pool.
        if self._pending.pop(call.id, None) is None or call.future is None:
            self._discard(call.link, reply)
        elif reply is None:
            call.future.set_exception(call.lost() if call.link.lost else call.timed_out())
        else:
            result, error = server.read_reply(self._codecs[call.link.peer.rank], call.link, reply, call.label)
            if error is None:
                call.future.set_result(result)
            else:
                call.future.set_exception(error)

    def _discard(self, link: Link, reply: Message | None) -> None:
        if reply and reply.flags & HAS_HANDLES:
            self._codecs[link.peer.rank].claim_handles(reply.parts)  # dropped at once, which tells their owners

    def on_message(self, link: Link, message: Message) -> None:
        kind = message.kind
        if kind == CALL:
            # The context opens here, in order of arrival, so that its release cannot overtake it.
            context = self.open_context(message.context) if message.context else None
            lane = NESTED if message.flags & IS_NESTED else CALLS
            request = server.Request(self.me, link, self._codecs[link.peer.rank], message.call, context)
            self.pool.submit(lane, request.serve, lane, message)
            self.termination.was_active = True
        elif kind == DROP:
            self.pool.submit(REPLIES, self.refcounts.apply_drops, marshal.loads(message.body))
        elif kind == RELEASE:
            self.close_context(message.context)
        elif kind == REPORT:
            self.termination.on_report(link.peer.rank, bool(message.flags))
        elif kind == PING:
            link.send(PONG)
        elif kind == PONG:
            self.termination.on_pong(link.peer.rank)
        else:
            link.grant_credit(REPLIES, message.nbytes)
            if not self._end(message.call, message):
                self._discard(link, message)

    def on_lost(self, link: Link) -> None:
        for call in list(self._pending.values()):
            if call.link is link:
                self._end(call.id, None)
        for listener in () if self._stopped else list(link.on_loss.values()):
            listener()
        self.termination.on_lost()

    def open_context(self, context_id: int) -> Context:
        return self.contexts.get(context_id) or self.contexts.setdefault(context_id, Context(context_id))

    def close_context(self, context_id: int) -> None:
        if context := self.contexts.pop(context_id, None):
            context.is_open = False
            context.sent.clear()
            for rank in list(context.peers):
                self.connections.links[rank].send(RELEASE, context=context_id)

    def send_drops(self) -> None:
        for owner, drops in self.refcounts.take_dropped().items():
            for start in range(0, len(drops), _DROPS_AT_ONCE):
                self.connections.links[owner].send(DROP, body=marshal.dumps(drops[start : start + _DROPS_AT_ONCE]))

    def _run_timer(self) -> None:
        next_check = 0.0
        while not self._stopped:
            try:
                self.pool.watch(_TICK, _IDLE_TICK)
                if not self.refcounts.dropped.empty():
                    self.send_drops()
                if (now := time.monotonic()) >= next_check:
                    next_check = now + _IDLE_TICK
                    self._check_timeouts(now)
            except Exception:
                log.exception("The RPC timer thread met an error.")
                time.sleep(1)

    def _check_timeouts(self, now: float) -> None:
        if self.connections.network:
            self.connections.network.check()
        for call in list(self._pending.values()):
            if call.deadline <= now and call.future is not None:
                call.deadline = math.inf
                self._end(call.id, None)

    def is_idle(self) -> bool:
        return not self._pending and self.pool.is_idle()

    def stop(self, grace: float) -> None:
        """Close every link. Calls that are still out fail, and those still running here get `grace` seconds to end."""
        self._stopped = True
        for link in self.connections.all_links():
            link.lose("RPC was shut down in this process")
        self.pool.stop(grace)
        self._timer.join()
        for call in list(self._pending.values()):
            self._complete(call, None)
        if self.connections.network:
            self.connections.network.stop()
        self.close_descriptors()
        self.contexts.clear()

    def close_descriptors(self) -> None:
        for link in self.connections.all_links():
            link.close()
        if self.connections.network:
            self.connections.network.close()
        self.pool.close()
