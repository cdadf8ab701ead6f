"""Autograd contexts, and the two nodes that mark where a graph leaves one worker and enters another."""

import itertools
import threading
from typing import TYPE_CHECKING, Any

import torch

from oarlock.rpc import state
from oarlock.rpc.errors import RpcError

if TYPE_CHECKING:
    from oarlock.rpc.autograd import Sweep

# Every received tensor descends from this leaf, so asking for its gradient makes autograd visit them all.
ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class _Backward(threading.local):
    sweep: "Sweep | None" = None


backward = _Backward()


class Context:
    """One worker's share of a distributed forward and backward pass."""

    def __init__(self, context_id: int) -> None:
        self.id = context_id
        self.is_open = True
        self.peers: set[int] = set()  # the workers that this one has called in it
        self.sent: dict[int, torch.Tensor] = {}  # by serial number, which rises with time
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        self.sweeps: dict[tuple[int, int], Sweep] = {}
        self.lock = threading.Lock()
        self.serials = itertools.count()

    def record(self, tensor: torch.Tensor) -> int:
        """Note that `tensor` is being sent. The receiver addresses its gradient to the number returned."""
        serial = next(self.serials)
        with torch.inference_mode(False), torch.enable_grad():
            self.sent[serial] = Sent.apply(tensor, serial)
        return serial


def _sweep() -> "Sweep":
    if backward.sweep is None:
        raise RpcError(
            "This graph goes on in another worker, where backward() cannot follow. "
            "Use oarlock.rpc.autograd.backward(context_id, [loss]), or detach() what the call returned."
        )
    return backward.sweep


class Sent(torch.autograd.Function):
    """A root of the sender's graph. Its backward waits for the gradient from the receiver."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, serial: int) -> torch.Tensor:
        ctx.serial = serial
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        return _sweep().await_gradient(ctx.serial), None


class Received(torch.autograd.Function):
    """A leaf of the receiver's graph. Its backward sends the gradient home."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, tensor: torch.Tensor, origin: tuple[int, int, int]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.oarlock_origin = origin
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        _, sender, serial = ctx.oarlock_origin
        _sweep().send_gradient(sender, serial, gradient)
        return None, None, None


def receive(tensor: torch.Tensor, context_id: int, sender: int, serial: int) -> torch.Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        return Received.apply(ANCHOR, tensor, (context_id, sender, serial))


def find(context_id: int) -> Context:
    context = state.agent().contexts.get(context_id)
    if context is None:
        raise RpcError(
            f"There is no autograd context {context_id!r} on worker {state.agent().me.name!r}. It exists inside "
            "`with oarlock.rpc.autograd.context() as context_id`, on the workers that have been called there."
        )
    return context
