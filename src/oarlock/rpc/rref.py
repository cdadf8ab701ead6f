"""References to values that live on another worker."""

import math
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from oarlock.rpc import autograd, functions, state
from oarlock.rpc.api import function_of
from oarlock.rpc.errors import RpcError, RpcTimeoutError, RpcTypeError
from oarlock.rpc.options import WorkerInfo
from oarlock.rpc.runtime.agent import Agent, Destination
from oarlock.rpc.runtime.futures import Future, Later
from oarlock.rpc.runtime.refcounts import Handle
from oarlock.rpc.tracebacks import fresh

T = TypeVar("T")


class RRef(Generic[T]):
    """A reference to a value that one worker owns. It can be sent to any worker; the value lives while any holds it.

    `RRef(value)` shares a value of this worker's. `remote` makes one on another.
    """

    # On the worker that called `remote`: the call that makes the value, and when that times out.
    _creation: Future | None = None
    _deadline = math.inf

    def __init__(self, value: T, type_hint: Any = None) -> None:
        agent = state.agent()
        self._handle, self._owner = agent.ledger.new_handle(agent.me.rank), agent.me
        agent.ledger.entry(self._handle.key).set(value)

    def owner(self) -> WorkerInfo:
        return self._owner

    def owner_name(self) -> str:
        return self._owner.name

    def is_owner(self) -> bool:
        return self._handle.owner == self._handle.ledger.rank

    def confirmed_by_owner(self) -> bool:
        """False while this worker's `remote` call has yet to be answered."""
        return self._creation is None or self._creation.done()

    def local_value(self) -> T:
        """The value itself, once it has been made. Only its owner can ask."""
        if not self.is_owner():
            raise RpcError(
                f"local_value() works only on the RRef's owner, worker {self._owner.name!r}. "
                "Use to_here() for a copy, or rpc_sync() to call its methods there."
            )
        return self.to_here()

    def to_here(self, timeout: float | None = None) -> T:
        """A copy of the value, once it has been made; on the owner, the value itself."""
        entry = self._handle.ledger.entry(self._handle.key) if self.is_owner() else None
        if entry and entry.is_set:
            return entry.get()
        agent = self._agent()
        if entry:
            if not entry.wait(seconds := agent.seconds(timeout)):
                raise RpcTimeoutError(
                    f"The value of {self!r} on worker {self._owner.name!r} was not ready after {seconds:g} s. "
                    "The call that makes it may still run. Pass a larger timeout to to_here, or 0 for none."
                )
            return entry.get()
        if self._creation is not None and self._deadline < time.monotonic() + agent.seconds(timeout):
            self._creation.wait()  # the timeout given to `remote` is the nearer one
        return agent.wait(*agent.prepare(self._owner.rank, _fetch, (self._handle,), None, timeout, "RRef.to_here"))

    def rpc_sync(self, timeout: float | None = None) -> Any:
        """`rref.rpc_sync().method(...)` calls the value's method on its owner, and returns the result."""
        return _Proxy(self, timeout, lambda agent, *call: agent.wait(*agent.prepare(*call)))

    def rpc_async(self, timeout: float | None = None) -> Any:
        """`rref.rpc_async().method(...)` returns a Future of the result."""
        return _Proxy(self, timeout, lambda agent, *call: agent.begin(*agent.prepare(*call)))

    def remote(self, timeout: float | None = None) -> Any:
        """`rref.remote().method(...)` leaves the result on the owner, and returns an RRef to it."""
        return _Proxy(self, timeout, _remote)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run backward from the value, a scalar, in the given context; with none, as `value.backward()` does."""
        if dist_autograd_ctx_id == -1:
            self.local_value().backward(retain_graph=retain_graph)  # type: ignore[attr-defined]
            return
        agent, args = self._agent(), (self, dist_autograd_ctx_id, retain_graph)
        agent.wait(*agent.prepare(self._owner.rank, _backward, args, None, 0, "RRef.backward"))

    def _agent(self) -> Agent:
        agent = state.agent()
        if agent.ledger is not self._handle.ledger:
            raise RpcError("This RRef belongs to a job that has been shut down.")
        return agent

    def __reduce__(self) -> tuple:
        return _adopt, (self._handle,)

    def __copy__(self) -> "RRef[T]":
        return self

    def __deepcopy__(self, _: Any) -> "RRef[T]":
        return self

    def __repr__(self) -> str:
        return f"RRef(owner={self._owner.name!r}, id={self._handle.key})"


class _Proxy:
    def __init__(self, rref: RRef, timeout: float | None, start: Callable[..., Any]) -> None:
        self.__target = rref, timeout, start

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name == "_Proxy__target":
            raise AttributeError(name)
        rref, timeout, start = self.__target

        def method(*args: Any, **kwargs: Any) -> Any:
            call = rref._handle, name, args, kwargs
            return start(rref._agent(), rref._owner.rank, _invoke, call, None, timeout, f"RRef's method {name}")

        return method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)


def remote(
    to: Destination,
    fn: Callable[..., Any] | None = None,
    args: tuple | list | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float | None = None,
    *,
    func: Callable[..., Any] | None = None,
) -> RRef:
    """Start `fn(*args, **kwargs)` on the worker `to`, which keeps the result, and return a reference to it at once.

    If `fn` raises, so does every use of the reference. There is no time limit unless `timeout` gives one.
    """
    return _remote(state.agent(), to, function_of(fn, func), args, kwargs, timeout, None)


def _remote(agent: Agent, to: Destination, fn: Any, args: Any, kwargs: Any, timeout: Any, label: str | None) -> RRef:
    agent.send_drops()  # so that a loop which replaces its reference never holds many values
    handle = agent.ledger.new_handle(agent.link_to(to).peer.rank)
    rref = _adopt(handle)
    call, packet = agent.prepare(to, fn, args, kwargs, timeout or 0, label, keep=handle)
    rref._deadline = call.deadline
    rref._creation = agent.begin(call, packet)
    return rref


def _adopt(handle: Handle) -> RRef:
    rref: RRef = RRef.__new__(RRef)
    rref._handle, rref._owner = handle, state.agent().workers[handle.owner]
    return rref


def _fetch(handle: Handle) -> Any:
    entry = handle.ledger.entry(handle.key)
    if entry.is_set:
        return entry.get()
    future = Future()

    def answer() -> None:
        if entry.error is None:
            future.set_result(entry.value)
        else:
            future.set_exception(fresh(entry.error))

    entry.when_set(answer)
    return Later(future)


def _invoke(handle: Handle, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    entry = handle.ledger.entry(handle.key)
    # The caller has its own timeout, but a thread that waited for ever on a dead maker would hold up shutdown.
    while not entry.wait(1.0):
        maker = state.agent().mesh.links[handle.key[0]]
        if maker.lost and not entry.is_begun:
            raise maker.lost_error("The RRef's value will never be made")
    return functions.run(getattr(entry.get(), name), args, kwargs)


def _backward(rref: RRef, context_id: int, retain_graph: bool) -> None:
    root = rref.local_value()
    if not isinstance(root, torch.Tensor):
        raise RpcTypeError(f"RRef.backward needs a reference to a tensor; this one is to {type(root).__name__}.")
    autograd.backward(context_id, [root], retain_graph)
