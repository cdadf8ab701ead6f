"""Distributed autograd contexts, and the send and recv nodes that join one worker's graph to another's."""

import itertools
import threading
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from oarlock import _torch
from oarlock.rpc import state
from oarlock.rpc.errors import RpcError

if TYPE_CHECKING:
    from oarlock.rpc.autograd import BackwardPass

# Every received tensor descends from this leaf, so asking for its gradient makes autograd visit them all.
DUMMY_LEAF = torch.empty(0, device="cpu", requires_grad=True)


class _ThreadState(threading.local):
    backward_pass: "BackwardPass | None" = None


thread = _ThreadState()
_received: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""For each living Recv node, the serial number that its context had come to."""


class Context:
    """One worker's share of a distributed forward and backward pass."""

    def __init__(self, context_id: int) -> None:
        self.id = context_id
        self.is_open = True
        self.peers: set[int] = set()  # the workers that this one has called in it
        self.sent: dict[int, torch.Tensor] = {}  # by serial number, which rises with time
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        self.backward_passes: dict[tuple[int, int], BackwardPass] = {}
        self.lock = threading.Lock()
        self.serials = itertools.count()

    def record(self, tensor: torch.Tensor) -> int:
        """Note that `tensor` is being sent. The receiver addresses its gradient to the number returned."""
        serial = next(self.serials)
        with torch.inference_mode(False), torch.enable_grad():
            self.sent[serial] = Send.apply(tensor, serial)
        return serial


def _remote_graph_error() -> RpcError:
    return RpcError(
        "This graph goes on in another worker, where backward() and autograd.grad() cannot follow. "
        "Use oarlock.rpc.autograd.backward(context_id, [loss]), or detach() what the call returned."
    )


def _current_pass() -> "BackwardPass":
    if thread.backward_pass is None:
        raise _remote_graph_error()
    return thread.backward_pass


class Send(torch.autograd.Function):
    """A root of the sender's graph. Its backward waits for the gradient from the receiver."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, serial: int) -> torch.Tensor:
        ctx.serial, ctx.device = serial, tensor.device
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        gradient = _current_pass().await_gradient(ctx.serial)
        return None if gradient is None else gradient.to(ctx.device), None


class Recv(torch.autograd.Function):
    """A leaf of the receiver's graph. Its backward returns the gradient to the sender."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, tensor: torch.Tensor, origin: tuple[int, int, int]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.oarlock_origin = origin
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        _, sender, serial = ctx.oarlock_origin
        _current_pass().send_gradient(sender, serial, gradient)
        return None, None, None


def receive(tensor: torch.Tensor, context_id: int, sender: int, serial: int) -> torch.Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        received = Recv.apply(DUMMY_LEAF, tensor, (context_id, sender, serial))
    context = state.running and state.running.contexts.get(context_id)
    _received[received.grad_fn] = next(context.serials) if context else 0
    return received


def _node(value: Any) -> Node:
    return (value if isinstance(value, GradientEdge) else get_gradient_edge(value)).node


def _refuse_remote_path(outputs: Any, inputs: Any) -> None:
    """Autograd skips a node that leads to no input, and cannot see that a received tensor may lead to one."""
    if not _received or thread.backward_pass is not None:
        return
    wanted = {_node(value) for value in inputs if getattr(value, "requires_grad", True)}
    stack = [(_node(value), False) for value in outputs if getattr(value, "requires_grad", True)]
    seen = set()
    while stack:
        node, is_beyond = item = stack.pop()
        if item in seen:
            continue
        seen.add(item)
        if is_beyond and node in wanted:
            raise _remote_graph_error()
        if origin := getattr(node, "oarlock_origin", None):
            # It may depend on whatever this worker had sent by then. A closed context has forgotten what that was.
            if context := state.running and state.running.contexts.get(origin[0]):
                sent = context.sent.copy()
                stack += [(_node(root), True) for serial, root in sent.items() if serial < _received[node]]
            elif wanted != {node}:
                raise _remote_graph_error()
        stack += [(child, is_beyond) for child, _ in node.next_functions if child is not None]


_torch.patches.before_backward_to_inputs(_refuse_remote_path)


def find(context_id: int) -> Context:
    context = state.agent().contexts.get(context_id)
    if context is None:
        raise RpcError(
            f"There is no autograd context {context_id!r} on worker {state.agent().me.name!r}. It exists inside "
            "`with oarlock.rpc.autograd.context() as context_id`, on the workers that have been called there."
        )
    return context
