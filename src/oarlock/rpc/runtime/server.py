"""Serve calls: run the function, and send its result or its exception back."""

import math
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

from oarlock.rpc import state, tracebacks
from oarlock.rpc.errors import RpcError, RpcTypeError, RpcValueError, reduce_error
from oarlock.rpc.options import WorkerInfo
from oarlock.rpc.runtime import invoke
from oarlock.rpc.runtime.codec import Codec, Packet
from oarlock.rpc.runtime.contexts import Context
from oarlock.rpc.runtime.refcounts import OwnedValue
from oarlock.rpc.serialize import copies
from oarlock.rpc.transport.link import FAILURE, HAS_HANDLES, KEEP, OVERHEAD, RESULT, Link, Message
from oarlock.rpc.transport.pool import REPLIES

# A function that took longer than this is next run after another thread has taken over polling the sockets.
_SLOW = 300e-6
_MAX_SLOW_NAMES = 4096

# The names of functions that were slow when they last ran.
_slow: set[str] = set()


def pack(dump: Callable[..., Packet], link: Link, value: Any, context: Context | None, what: str, label: str) -> Packet:
    """Serialize `value` for `link`. An error says why `what` ("The result", say) of the call `label` cannot go."""
    try:
        packet = dump(value, context)
    except Exception as error:
        reason = str(error).rstrip(".") if isinstance(error, RpcTypeError) else f"pickling failed with {error!r}"
        raise RpcTypeError(f"{what} of {label} cannot be sent to worker {link.peer.name!r}: {reason}.") from error
    if packet.nbytes > link.limit:
        raise RpcValueError(
            f"{what} of {label} cannot be sent to worker {link.peer.name!r}: {packet.nbytes:,} bytes is past the "
            f"limit of {link.limit:,}. Send it in pieces, or raise max_message_bytes on both workers."
        )
    return packet


def send(link: Link, lane: int, packet: Packet, kind: int, flags: int, call: int, context: int) -> None:
    """Send a packet for which credit has been acquired in `lane`."""
    try:
        link.send(kind, flags | HAS_HANDLES if packet.handles else flags, call, context, packet.body, packet.parts)
    except BaseException:
        link.restore_credit(lane, packet.nbytes + OVERHEAD)
        raise
    # The packet has held its handles until now, so none has reported its count without these.
    if packet.handles and not link.lost:
        packet.handles[0].refcounts.count_sent(packet.handles)


def read_reply(codec: Codec, link: Link, message: Message, label: str) -> tuple[Any, BaseException | None]:
    """The result or the exception that `message` carries."""
    handles = codec.claim_handles(message.parts) if message.flags & HAS_HANDLES else None
    report = bytes(message.parts.pop(0)).decode() if message.kind == FAILURE else None
    try:
        value = codec.unpack(message.body, message.parts, handles)
        return (value, None) if report is None else (None, tracebacks.restore(*value))
    except BaseException as error:
        if not isinstance(error, Exception) and not state.thread.pool_thread:
            raise  # Ctrl-C. On a thread of the pool, raising would leave a future unset for ever.
        source = f"of {label} from worker {link.peer.name!r}"
        if report:
            return None, RpcError(f"The exception {source} cannot be rebuilt here ({error!r}). It was:\n{report}")
        return None, tracebacks.with_traceback_text(error, f"while unpickling the result {source}")


class Request:
    """One call from another worker, from its arrival until it has been answered."""

    __slots__ = ("call_id", "codec", "context", "label", "link", "me", "rref_value")

    def __init__(self, me: WorkerInfo, link: Link, codec: Codec, call_id: int, context: Context | None) -> None:
        self.me, self.link, self.codec, self.call_id, self.context = me, link, codec, call_id, context
        self.label = "a call"
        self.rref_value: OwnedValue | None = None

    def serve(self, lane: int, message: Message) -> None:
        self.link.grant_credit(lane, message.nbytes)
        state.thread.context = self.context
        if not torch.is_grad_enabled():
            torch.set_grad_enabled(True)  # an earlier call on this thread left it off
        try:
            result = self._run(message)
        except BaseException as error:
            self._fail(error)
        else:
            if type(result) is invoke.AsyncResult:
                result.future.add_done_callback(self._on_done)
            else:
                self._reply(result)
        finally:
            state.thread.context = None

    def _run(self, message: Message) -> Any:
        handles = self.codec.claim_handles(message.parts) if message.flags & HAS_HANDLES else None
        if handles and message.flags & KEEP:
            self.rref_value = self.codec.refcounts.entry(handles[0].key)
            self.rref_value.is_started = True
        arrived: list[Any] = []
        copies.thread.arrived = arrived
        try:
            _, label, fn, args, kwargs = self.codec.unpack(message.body, message.parts, handles)
        finally:
            copies.thread.arrived = None
        self.label = label
        if (was_slow := label in _slow) and (pool_thread := state.thread.pool_thread):
            pool_thread.yield_leadership()
        start = time.perf_counter()
        result = invoke.run(fn, args, kwargs, arrived)
        if time.perf_counter() - start < _SLOW:
            if was_slow:
                _slow.discard(label)
        elif len(_slow) < _MAX_SLOW_NAMES:
            _slow.add(label)
        return result

    def _on_done(self, future: Any) -> None:
        try:
            result = future.wait()
        except Exception as error:
            self._fail(error)
            error.with_traceback(None)  # the future stores it, out of the collector's sight
        else:
            self._reply(result)

    def _reply(self, result: Any) -> None:
        if self.rref_value:
            self.rref_value.set(result)
            result = None
        context = self.context if self.context and self.context.is_open else None
        try:
            self._send(RESULT, pack(self.codec.pack_result, self.link, result, context, "The result", self.label))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        error = tracebacks.with_traceback_text(error, f"by {self.label} on worker {self.me.name!r}")
        if self.rref_value:
            self.rref_value.set(None, error)
        report = "".join(traceback.format_exception_only(error))[-self.link.limit // 16 :]
        text = memoryview(report.encode(errors="replace"))
        annotations = tracebacks.annotations(error)
        for form in ((error, annotations), (_Reduced(error, self.codec), annotations), (RpcError(report), {})):
            try:
                packet = self.codec.pack(form)
            except Exception:
                continue
            if packet.nbytes + text.nbytes <= self.link.limit:
                packet.parts.insert(0, text)
                packet.nbytes += text.nbytes
                self._send(FAILURE, packet)
                return

    def _send(self, kind: int, packet: Packet) -> None:
        self.link.acquire_credit(REPLIES, packet.nbytes, math.inf)
        send(self.link, REPLIES, packet, kind, 0, self.call_id, 0)


class _Reduced:
    """Pickles as `error`, with the repr of each value in it that cannot be pickled."""

    def __init__(self, error: BaseException, codec: Codec) -> None:
        self._error, self._codec = error, codec

    def _keep(self, value: Any) -> Any:
        try:
            self._codec.pack(value)
        except Exception:
            return repr(value)
        return value

    def __reduce__(self) -> tuple:
        return reduce_error(self._error, self._keep)
