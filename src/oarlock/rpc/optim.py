"""An optimizer over parameters that live on several workers, as in `torch.distributed.optim`."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from oarlock import _torch
from oarlock.rpc import state
from oarlock.rpc.api import rpc_async
from oarlock.rpc.errors import RpcTypeError, RpcValueError
from oarlock.rpc.rref import RRef
from oarlock.rpc.runtime import contexts

__all__ = ["DistributedOptimizer"]

# Several trainers' optimizers may hold the same parameters, and a step borrows their `.grad`.
_stepping = threading.Lock()


class DistributedOptimizer:
    """Runs a local optimizer on each worker that owns some of the parameters.

    Only the worker that drives training makes it and calls `step`.

    Args:
        optimizer_class: Called on each owner as `optimizer_class(parameters, *args, **kwargs)`.
        params_rref: RRefs to the parameters. Wrap a local one as `RRef(parameter)`.

    Example:
        >>> ol.rpc.init_rpc(f"worker{ol.rank()}")
        >>> weight = ol.rpc.remote("worker1", nn.Parameter, args=(torch.ones(2),))
        >>> optimizer = ol.rpc.DistributedOptimizer(torch.optim.SGD, [weight], lr=0.5)
        >>> with ol.rpc.autograd.context() as context_id:
        ...     ol.rpc.autograd.backward(context_id, [weight.to_here().sum()])
        ...     optimizer.step(context_id)
        >>> weight.to_here().tolist()
        [0.5, 0.5]
        >>> ol.rpc.shutdown()
    """

    def __init__(
        self, optimizer_class: Callable[..., Any], params_rref: Iterable[RRef], *args: Any, **kwargs: Any
    ) -> None:
        by_owner: dict[int, list[RRef]] = {}
        for rref in params_rref:
            if not isinstance(rref, RRef):
                raise RpcTypeError(
                    f"DistributedOptimizer takes RRefs to parameters; got {type(rref).__name__}. "
                    "Wrap each local parameter as RRef(parameter)."
                )
            by_owner.setdefault(rref.owner().rank, []).append(rref)
        if not by_owner:
            raise RpcValueError("DistributedOptimizer got no parameters.")
        calls = [rpc_async(rank, _make, (optimizer_class, rrefs, args, kwargs)) for rank, rrefs in by_owner.items()]
        self.remote_optimizers: list[RRef] = _wait_for_all(calls)

    def step(self, context_id: int) -> None:
        """Update every parameter that has a gradient in the context, and wait until all workers have.

        Args:
            context_id: The open context in which backward ran.
        """
        contexts.find(context_id)
        _wait_for_all([rpc_async(rref.owner(), _step, (rref, context_id)) for rref in self.remote_optimizers])


def _wait_for_all(futures: list[torch.futures.Future]) -> list[Any]:
    state.about_to_block()
    return torch.futures.wait_all(futures)


def _make(optimizer_class: Callable[..., Any], rrefs: list[RRef], args: tuple, kwargs: dict[str, Any]) -> RRef:
    return RRef(optimizer_class([rref.local_value() for rref in rrefs], *args, **kwargs))


def _step(rref: RRef, context_id: int) -> None:
    optimizer = rref.local_value()
    # A worker that the forward pass never called has no context, and no gradients.
    context = state.agent().contexts.get(context_id)
    gradients = context.gradients if context else {}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # A sparse table's gradient is on its parameter, and not in the context.
    tables = [p for p in parameters if _torch.optim.owner_of_stand_in(p) is not None]
    parameters = [p for p in parameters if _torch.optim.owner_of_stand_in(p) is None]
    with _stepping:
        before = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = gradients.get(parameter)
            optimizer.step()
        finally:
            for parameter in tables:
                parameter.grad = None
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = gradient
