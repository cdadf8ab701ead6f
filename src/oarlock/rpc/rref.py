"""RRefs: remote references to values that one worker owns. `runtime/refcounts.py` decides when they are freed."""

import math
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from oarlock.rpc import autograd, state
from oarlock.rpc.api import function_of
from oarlock.rpc.errors import RpcError, RpcTimeoutError, RpcTypeError
from oarlock.rpc.options import WorkerInfo
from oarlock.rpc.runtime import invoke
from oarlock.rpc.runtime.agent import Agent, Destination
from oarlock.rpc.runtime.futures import Future
from oarlock.rpc.runtime.refcounts import Handle
from oarlock.rpc.tracebacks import fresh

T = TypeVar("T")


class RRef(Generic[T]):
    """A remote reference to a value that one worker owns. The value lives while any worker holds a reference.

    Any worker makes one on its own, and may send it to any other. `RRef(value)` shares a value of this worker's;
    `remote` makes one on another.

    Args:
        value: The value, which is not copied.
        type_hint: Accepted for PyTorch's sake, and ignored.
    """

    # On the worker that called `remote`: the call that makes the value, and when that times out.
    _creation: Future | None = None
    _deadline = math.inf

    def __init__(self, value: T, type_hint: Any = None) -> None:
        agent = state.agent()
        self._handle, self._owner = agent.refcounts.new_handle(agent.me.rank), agent.me
        agent.refcounts.entry(self._handle.key).set(value)

    def owner(self) -> WorkerInfo:
        """The worker that holds the value."""
        return self._owner

    def owner_name(self) -> str:
        """The name of the worker that holds the value."""
        return self._owner.name

    def is_owner(self) -> bool:
        """Whether this worker holds the value."""
        return self._handle.owner == self._handle.refcounts.rank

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
        """A copy of the value, once it has been made; on the owner, the value itself.

        Args:
            timeout: Seconds to wait, or 0 for no limit. By default, the `rpc_timeout` option.
        """
        entry = self._handle.refcounts.entry(self._handle.key) if self.is_owner() else None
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
        return agent.send_sync(*agent.prepare(self._owner.rank, _fetch, (self._handle,), None, timeout, "RRef.to_here"))

    def rpc_sync(self, timeout: float | None = None) -> Any:
        """`rref.rpc_sync().method(...)` calls the value's method on its owner, and returns the result.

        Args:
            timeout: As for `rpc.rpc_sync`.
        """
        return _Proxy(self, timeout, lambda agent, *call: agent.send_sync(*agent.prepare(*call)))

    def rpc_async(self, timeout: float | None = None) -> Any:
        """`rref.rpc_async().method(...)` returns a Future of the result.

        Args:
            timeout: As for `rpc.rpc_async`.
        """
        return _Proxy(self, timeout, lambda agent, *call: agent.send_async(*agent.prepare(*call)))

    def remote(self, timeout: float | None = None) -> Any:
        """`rref.remote().method(...)` leaves the result on the owner, and returns an RRef to it.

        Args:
            timeout: As for `rpc.remote`.
        """
        return _Proxy(self, timeout, _remote)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run backward from the value, which must be a scalar tensor.

        Args:
            dist_autograd_ctx_id: The autograd context. Without one, this is `value.backward()`, on the owner only.
            retain_graph: Keep the graph for another backward pass.
        """
        if dist_autograd_ctx_id == -1:
            self.local_value().backward(retain_graph=retain_graph)  # type: ignore[attr-defined]
            return
        agent, args = self._agent(), (self, dist_autograd_ctx_id, retain_graph)
        agent.send_sync(*agent.prepare(self._owner.rank, _backward, args, None, 0, "RRef.backward"))

    def _agent(self) -> Agent:
        agent = state.agent()
        if agent.refcounts is not self._handle.refcounts:
            raise RpcError("This RRef belongs to a job that has been shut down.")
        return agent

    def __reduce__(self) -> tuple:
        return _from_handle, (self._handle,)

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
    """Start `fn(*args, **kwargs)` on a worker, which keeps the result.

    Any worker calls it, on its own.

    Args:
        to: The callee's name, rank or `WorkerInfo`.
        fn: The function.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        timeout: Seconds for `fn` to return. By default there is no limit.
        func: PyTorch's name for `fn`.

    Returns:
        A reference to the result, at once. If `fn` raises, so does every use of the reference.

    Example:
        >>> ol.rpc.init_rpc(f"worker{ol.rank()}")
        >>> ones = ol.rpc.remote("worker1", torch.ones, args=(3,))
        >>> ones.owner_name(), ones.to_here(), ones.rpc_sync().sum()
        ('worker1', tensor([1., 1., 1.]), tensor(3.))
        >>> ol.rpc.shutdown()
    """
    return _remote(state.agent(), to, function_of(fn, func), args, kwargs, timeout, None)


def _remote(agent: Agent, to: Destination, fn: Any, args: Any, kwargs: Any, timeout: Any, label: str | None) -> RRef:
    agent.send_drops()  # so that a loop which replaces its reference never holds many values
    handle = agent.refcounts.new_handle(agent.link_to(to).peer.rank)
    rref = _from_handle(handle)
    call, packet = agent.prepare(to, fn, args, kwargs, timeout or 0, label, keep=handle)
    rref._deadline = call.deadline
    rref._creation = agent.send_async(call, packet)
    return rref


def _from_handle(handle: Handle) -> RRef:
    rref: RRef = RRef.__new__(RRef)
    rref._handle, rref._owner = handle, state.agent().workers[handle.owner]
    return rref


def _fetch(handle: Handle) -> Any:
    entry = handle.refcounts.entry(handle.key)
    if entry.is_set:
        return entry.get()
    future = Future()

    def answer() -> None:
        if entry.error is None:
            future.set_result(entry.value)
        else:
            future.set_exception(fresh(entry.error))

    entry.when_set(answer)
    return invoke.AsyncResult(future)


def _invoke(handle: Handle, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    entry = handle.refcounts.entry(handle.key)
    # The caller has its own timeout, but waiting for ever on a creator that has died would hold up shutdown.
    while not entry.wait(1.0):
        creator = state.agent().connections.links[handle.key[0]]
        if creator.lost and not entry.is_started:
            raise creator.lost_error("The RRef's value will never be made")
    return invoke.run(getattr(entry.get(), name), args, kwargs)


def _backward(rref: RRef, context_id: int, retain_graph: bool) -> None:
    root = rref.local_value()
    if not isinstance(root, torch.Tensor):
        raise RpcTypeError(f"RRef.backward needs a reference to a tensor; this one is to {type(root).__name__}.")
    autograd.backward(context_id, [root], retain_graph)
