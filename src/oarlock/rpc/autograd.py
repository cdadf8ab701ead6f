"""Distributed autograd: backward through calls, with the names of `torch.distributed.autograd`.

A backward pass has two steps. First the workers walk the graph, to find which of the tensors that they sent the
loss depends on; the others get no gradient, and nobody waits for one. Then each worker runs PyTorch's engine once,
with those tensors as roots that wait for their gradients. So every node runs once, as in one process.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge

from oarlock import _torch
from oarlock.rpc import ddp, state
from oarlock.rpc.errors import RpcError, RpcTypeError, RpcValueError
from oarlock.rpc.runtime import contexts
from oarlock.rpc.runtime.futures import Future

__all__ = ["backward", "context", "get_gradients"]

_PassId = tuple[int, int]  # the rank that began it, and its serial number there
_RANK_SHIFT = 48


@contextlib.contextmanager
def context() -> Iterator[int]:
    """Record the calls made inside, on every worker that they reach. Gradients last until it ends.

    Only the worker that drives the forward pass enters it. Contexts cannot be nested.

    Yields:
        The context's id, which is the same on every worker.
    """
    agent = state.agent()
    if state.thread.context is not None and state.thread.context.is_open and not state.thread.pool_thread:
        raise RpcError("This thread is already inside an autograd context. They cannot be nested.")
    context_id = agent.me.rank << _RANK_SHIFT | next(agent.serials)
    outer, state.thread.context = state.thread.context, agent.open_context(context_id)
    try:
        yield context_id
    finally:
        state.thread.context = outer
        agent.close_context(context_id)


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The gradient of each of this worker's leaves, summed over the context's backward passes.

    Args:
        context_id: An open context that has reached the worker that calls this.
    """
    found = contexts.find(context_id)
    with found.lock:
        return dict(found.gradients)


def backward(context_id: int, roots: Sequence[torch.Tensor], retain_graph: bool = False) -> None:
    """Run backward through every worker that the loss depends on. Gradients go to the context, and not to `.grad`.

    Only the worker that holds the loss calls it. It returns when all have finished.

    Args:
        context_id: The context in which the forward pass ran.
        roots: Scalar tensors, such as `[loss]`.
        retain_graph: Keep the graph for another backward pass.

    Example:
        >>> ol.rpc.init_rpc(f"worker{ol.rank()}")
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> with ol.rpc.autograd.context() as context_id:
        ...     loss = ol.rpc.rpc_sync("worker1", torch.square, args=(x,)).sum()
        ...     ol.rpc.autograd.backward(context_id, [loss])
        ...     print(ol.rpc.autograd.get_gradients(context_id)[x])
        tensor([2., 4.])
        >>> ol.rpc.shutdown()
    """
    agent = state.agent()
    roots = _checked(roots)
    pass_id = agent.me.rank, next(agent.serials)
    own = _open_pass(context_id, pass_id)
    others: set[int] = set()
    try:
        found = own.walk(roots)
        while found:
            by_sender: dict[int, list[int]] = {}
            for sender, serial in found:
                by_sender.setdefault(sender, []).append(serial)
            found = own.add_sent_roots(by_sender.pop(agent.me.rank, []))
            others.update(by_sender)
            replies = [
                _call(rank, _add_sent_roots, context_id, pass_id, serials) for rank, serials in by_sender.items()
            ]
            found += [origin for reply in replies for origin in reply.wait()]
        runs = [_call(rank, _run, context_id, pass_id, retain_graph) for rank in others]
        for run in runs:
            run.add_done_callback(own.on_run_ended)
        own.run(retain_graph)
        own.await_runs(len(runs))
    except BaseException:
        for rank in others:
            _call(rank, _abort, context_id, pass_id)
        raise
    finally:
        own.close()


def _checked(roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not isinstance(roots, list | tuple) or not roots or not all(isinstance(root, torch.Tensor) for root in roots):
        raise RpcTypeError("backward: roots must be a list of tensors, such as [loss].")
    for index, root in enumerate(roots):
        if root.numel() != 1:
            raise RpcValueError(f"backward: root {index} has shape {list(root.shape)}. Sum it to a scalar first.")
        if not root.requires_grad:
            raise RpcValueError(f"backward: root {index} does not require grad. Make the calls inside the context.")
    return list(roots)


class BackwardPass:
    """One worker's part in one backward pass."""

    def __init__(self, context: contexts.Context, pass_id: _PassId) -> None:
        self._context, self._id = context, pass_id
        self._roots: list[torch.Tensor] = []
        self._sent: dict[int, torch.Tensor] = {}
        self._nodes: set[Node] = set()
        self._leaves: list[torch.Tensor] = []
        self._changed = threading.Condition()
        self._arrived: dict[int, torch.Tensor | None] = {}
        self._runs_ended = 0
        self._failure: Future | None = None

    def walk(self, roots: list[torch.Tensor]) -> list[tuple[int, int]]:
        """Add `roots`, and return the sender and serial number of each received tensor newly found under them."""
        self._roots += roots
        found, stack = [], [get_gradient_edge(root).node for root in roots]
        while stack:
            node = stack.pop()
            if node in self._nodes:
                continue
            self._nodes.add(node)
            if origin := getattr(node, "oarlock_origin", None):
                if origin[0] != self._context.id:
                    raise RpcError(
                        f"backward: the loss depends on a tensor that worker {state.agent().me.name!r} received in "
                        "another autograd context. Make that call again in this one, or detach() its result."
                    )
                found.append(origin[1:])
            elif (leaf := _torch.autograd.leaf_of(node)) is not None:
                self._leaves.append(leaf)
            else:
                stack += [child for child, _ in node.next_functions if child is not None]
        return found

    def add_sent_roots(self, serials: list[int]) -> list[tuple[int, int]]:
        """Add the sent tensors with these numbers as roots."""
        new = {serial: self._context.sent[serial] for serial in serials}
        self._sent |= new
        return self.walk(list(new.values()))

    def run(self, retain_graph: bool) -> None:
        # The engine runs the ready node with the highest sequence number. A root that waits must come after all
        # other work, and the latest first: its gradient cannot depend on that of anything sent before it. The
        # numbers that nodes were given mean nothing here, since each thread counts on its own.
        for node in self._nodes:
            if _torch.autograd.priority(node) < len(self._sent):
                _torch.autograd.set_priority(node, len(self._sent))
        for place, serial in enumerate(sorted(self._sent)):
            _torch.autograd.set_priority(self._sent[serial].grad_fn, place)
        outer, contexts.thread.backward_pass = contexts.thread.backward_pass, self
        try:
            # One thread, or a root could wait while a device's thread still had work to hand back.
            with torch.autograd.set_multithreading_enabled(False):
                inputs = [*self._leaves, contexts.DUMMY_LEAF]
                gradients = torch.autograd.grad(self._roots, inputs, retain_graph=retain_graph, allow_unused=True)
        finally:
            contexts.thread.backward_pass = outer
        totals = self._context.gradients
        new = {leaf: grad for leaf, grad in zip(self._leaves, gradients, strict=False) if grad is not None}
        averaged = ddp.average(new, totals)
        with self._context.lock, torch.no_grad():
            totals.update(averaged)
            for leaf, gradient in new.items():
                # Autograd may give two leaves one tensor, or an expanded one, and users clip these in place.
                totals[leaf] = _sum(totals[leaf], gradient) if leaf in totals else gradient.clone()

    def send_gradient(self, sender: int, serial: int, gradient: torch.Tensor | None) -> None:
        agent, args = state.agent(), (self._context.id, self._id, serial, gradient)
        if sender == agent.me.rank:
            self.deliver(serial, gradient)
        else:
            agent.send_sync(*agent.prepare(sender, _deliver, args, None, 0, "backward", nested=True))

    def deliver(self, serial: int, gradient: torch.Tensor | None) -> None:
        with self._changed:
            self._arrived[serial] = gradient
            self._changed.notify_all()

    def await_gradient(self, serial: int) -> torch.Tensor | None:
        with self._changed:
            while serial not in self._arrived:
                self._wait_for_change()
            return self._arrived.pop(serial)

    def on_run_ended(self, run: Any) -> None:
        with self._changed:
            try:
                run.wait()
                self._runs_ended += 1
            except Exception:
                self._failure = self._failure or run
            self._changed.notify_all()

    def await_runs(self, count: int) -> None:
        with self._changed:
            while self._runs_ended < count:
                self._wait_for_change()

    def _wait_for_change(self) -> None:
        if self._failure is not None:
            self._failure.wait()  # raises what the other worker did
        if (initiator := state.agent().connections.links[self._id[0]]).lost:
            raise initiator.lost_error("backward failed")
        if self._id not in self._context.backward_passes or not self._context.is_open:
            raise RpcError("backward failed on another worker, or its context ended before it did.")
        state.about_to_block()
        self._changed.wait(0.5)

    def close(self) -> None:
        with self._changed:
            self._context.backward_passes.pop(self._id, None)
            self._changed.notify_all()


def _sum(total: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return gradient + total if total.is_sparse else total + gradient  # a sparse tensor cannot have a dense one added


def _open_pass(context_id: int, pass_id: _PassId) -> BackwardPass:
    found = contexts.find(context_id)
    return found.backward_passes.setdefault(pass_id, BackwardPass(found, pass_id))


def _find_pass(context_id: int, pass_id: _PassId) -> BackwardPass | None:
    found = state.agent().contexts.get(context_id)
    return found.backward_passes.get(pass_id) if found else None


def _call(rank: int, fn: Any, *args: Any) -> Future:
    agent = state.agent()
    return agent.send_async(*agent.prepare(rank, fn, args, None, 0, "backward", nested=True))


def _add_sent_roots(context_id: int, pass_id: _PassId, serials: list[int]) -> list[tuple[int, int]]:
    return _open_pass(context_id, pass_id).add_sent_roots(serials)


def _run(context_id: int, pass_id: _PassId, retain_graph: bool) -> None:
    if backward_pass := _find_pass(context_id, pass_id):
        try:
            backward_pass.run(retain_graph)
        finally:
            backward_pass.close()


def _deliver(context_id: int, pass_id: _PassId, serial: int, gradient: torch.Tensor | None) -> None:
    # If the pass has failed here, its initiator hears why from this worker, and a second error would only hide that.
    if backward_pass := _find_pass(context_id, pass_id):
        backward_pass.deliver(serial, gradient)


def _abort(context_id: int, pass_id: _PassId) -> None:
    if backward_pass := _find_pass(context_id, pass_id):
        backward_pass.close()
