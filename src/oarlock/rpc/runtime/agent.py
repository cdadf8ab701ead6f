"""This process's worker: it makes calls, routes what arrives, and keeps the clock."""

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
from oarlock.rpc.functions import describe
from oarlock.rpc.options import RpcBackendOptions, WorkerInfo
from oarlock.rpc.runtime import server
from oarlock.rpc.runtime.codec import Codec, Packet
from oarlock.rpc.runtime.contexts import Context
from oarlock.rpc.runtime.futures import Future
from oarlock.rpc.runtime.refcounts import Handle, Ledger
from oarlock.rpc.runtime.termination import Rounds
from oarlock.rpc.transport.connections import Mesh
from oarlock.rpc.transport.link import CALL, DROP, HAS_HANDLES, IS_NESTED, KEEP, RELEASE, REPORT, Link, Message
from oarlock.rpc.transport.pool import CALLS, NESTED, REPLIES, Pool, log

Destination = str | int | WorkerInfo

_TICK = 0.002  # how long a call that was thought quick can keep others waiting
_DOZE = 0.05  # how late a timeout can be
_READ_OWN_REPLY = 0.05  # how long a waiting caller reads the socket itself, which saves waking it
_DROPS_AT_ONCE = 1000
_BURST, _BURST_GAP = 16, 300e-6  # so many calls, each so soon after the last, are a burst


class Call:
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
    def __init__(self, mesh: Mesh, rank: int, pool: Pool, options: RpcBackendOptions) -> None:
        self.mesh, self.pool = mesh, pool
        self.workers, self.me = mesh.workers, mesh.workers[rank]
        self.default_timeout = options.rpc_timeout
        self.ledger = Ledger(rank)
        self.contexts: dict[int, Context] = {}
        self.serials = itertools.count(1)
        self.rounds = Rounds(mesh.links)
        self._links: dict[Any, Link] = {key: link for link in mesh.links for key in (link.peer.name, link.peer.rank)}
        self._codecs = [Codec(self.ledger, mesh.cards[rank], card) for card in mesh.cards]
        self._pending: dict[int, Call] = {}
        self._burst, self._last_begun = 0, 0.0
        self._stopped = False
        self._clock = threading.Thread(target=self._keep_time, name="oarlock-rpc-clock", daemon=True)
        for link in mesh.all_links():
            link.listener = self

    def start(self) -> None:
        if self.mesh.network:
            self.mesh.network.start()
        self.pool.start()
        self._clock.start()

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
    ) -> tuple[Call, Packet]:
        """Check and pack a call, and wait until the callee has room for it. `wait` or `begin` must follow."""
        call = Call()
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
        if runner := state.thread.runner:
            runner.step_aside()
            nested = True
        context = state.thread.context
        call.context = context if context and context.is_open and torch.is_grad_enabled() else None
        request = keep, label, fn, args or (), kwargs or {}
        packet = server.pack(self._codecs[link.peer.rank].pack_call, link, request, call.context, "An argument", label)
        call.flags = (IS_NESTED if nested else 0) | (KEEP if keep else 0)
        if not link.admit(NESTED if nested else CALLS, packet.nbytes, call.deadline):
            raise RpcTimeoutError(
                f"The call of {label} timed out after {call.timeout:g} s without being sent: worker "
                f"{link.peer.name!r} has yet to start the earlier ones. Pass a larger timeout, or 0 for none."
            )
        return call, packet

    def _send(self, call: Call, packet: Packet) -> None:
        link, context = call.link, call.context
        call.id = next(self.serials)
        self._pending[call.id] = call
        self.rounds.is_stirred = True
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

    def begin(self, call: Call, packet: Packet) -> Future:
        future = call.future = Future()
        self._send(call, packet)
        if not call.flags & IS_NESTED:
            now = time.monotonic()
            self._burst = self._burst + 1 if now < self._last_begun + _BURST_GAP else 0
            self._last_begun = now
            if self._burst >= _BURST and len(self._pending) > 1:
                self.pool.burst_until = now + _BURST_GAP
        return future

    def wait(self, call: Call, packet: Packet) -> Any:
        link = call.link
        call.future = call.reply = None
        call.id = 0
        done = call.done = threading.Lock()
        done.acquire()
        borrowed = link.borrow()
        try:
            try:
                self._send(call, packet)
                state.about_to_block()
                if borrowed:
                    link.read_until(done, min(call.deadline, time.monotonic() + _READ_OWN_REPLY))
            finally:
                if borrowed:
                    link.give_back()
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

    def _complete(self, call: Call, reply: Message | None) -> None:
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
            self._codecs[link.peer.rank].claim_handles(reply.parts)  # they go at once, which tells their owners

    def on_message(self, link: Link, message: Message) -> None:
        kind = message.kind
        if kind == CALL:
            # The context opens here, in order of arrival, so that its release cannot overtake it.
            context = self.open_context(message.context) if message.context else None
            lane = NESTED if message.flags & IS_NESTED else CALLS
            request = server.Request(self.me, link, self._codecs[link.peer.rank], message.call, context)
            self.pool.submit(lane, request.serve, lane, message)
            self.rounds.is_stirred = True
        elif kind == DROP:
            self.pool.submit(REPLIES, self.ledger.settle, marshal.loads(message.body))
        elif kind == RELEASE:
            self.close_context(message.context)
        elif kind == REPORT:
            self.rounds.on_report(link.peer.rank, bool(message.flags))
        else:
            link.credit(REPLIES, message.nbytes)
            if not self._end(message.call, message):
                self._discard(link, message)

    def on_lost(self, link: Link) -> None:
        for call in list(self._pending.values()):
            if call.link is link:
                self._end(call.id, None)
        self.rounds.on_lost()

    def open_context(self, context_id: int) -> Context:
        return self.contexts.get(context_id) or self.contexts.setdefault(context_id, Context(context_id))

    def close_context(self, context_id: int) -> None:
        if context := self.contexts.pop(context_id, None):
            context.is_open = False
            context.sent.clear()
            for rank in list(context.peers):
                self.mesh.links[rank].send(RELEASE, context=context_id)

    def send_drops(self) -> None:
        for owner, drops in self.ledger.take_dropped().items():
            for start in range(0, len(drops), _DROPS_AT_ONCE):
                self.mesh.links[owner].send(DROP, body=marshal.dumps(drops[start : start + _DROPS_AT_ONCE]))

    def _keep_time(self) -> None:
        next_check = 0.0
        while not self._stopped:
            try:
                self.pool.watch(_TICK, _DOZE)
                if not self.ledger.dropped.empty():
                    self.send_drops()
                if (now := time.monotonic()) >= next_check:
                    next_check = now + _DOZE
                    self._check(now)
            except Exception:
                log.exception("The RPC clock met an error.")
                time.sleep(1)

    def _check(self, now: float) -> None:
        if self.mesh.network:
            self.mesh.network.check()
        for call in list(self._pending.values()):
            if call.deadline <= now and call.future is not None:
                call.deadline = math.inf
                self._end(call.id, None)

    def is_idle(self) -> bool:
        return not self._pending and self.pool.is_idle()

    def stop(self, patience: float) -> None:
        """Close every link. Calls that are still out fail, and those still running here get `patience` to end."""
        self._stopped = True
        for link in self.mesh.all_links():
            link.lose("RPC was shut down in this process")
        self.pool.stop(patience)
        self._clock.join()
        for call in list(self._pending.values()):
            self._complete(call, None)
        if self.mesh.network:
            self.mesh.network.close()
        self.close_descriptors()
        self.contexts.clear()

    def close_descriptors(self) -> None:
        for link in self.mesh.all_links():
            link.close()
        self.pool.close()
