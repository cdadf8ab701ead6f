"""RPC with PyTorch's argument lists and defaults, for where a program's calls cannot be rewritten."""

from typing import Any

import torch

from oarlock import rpc


def init_rpc(
    name: str, backend: Any = None, rank: int = -1, world_size: int | None = None, rpc_backend_options: Any = None
) -> None:
    """Join the RPC job. Every worker must call it.

    Args:
        name, backend, rank, world_size, rpc_backend_options: As for `oarlock.rpc.init_rpc`, in PyTorch's order.
    """
    rpc.init_rpc(name, rank, world_size, backend=backend, rpc_backend_options=rpc_backend_options)


def rpc_sync(to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = -1.0) -> Any:
    """Call a function on a worker, and return its result. Any worker may call it.

    Args:
        to: The worker, by name, rank or `WorkerInfo`.
        func, args, kwargs: The call, `func(*args, **kwargs)`.
        timeout: In seconds. The default is that of `init_rpc`.
    """
    return rpc.rpc_sync(to, func, args, kwargs, timeout)


def rpc_async(to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = -1.0) -> Any:
    """Start a call on a worker, and return the future of its result. Any worker may call it.

    Args:
        to: The worker, by name, rank or `WorkerInfo`.
        func, args, kwargs: The call, `func(*args, **kwargs)`.
        timeout: In seconds. The default is that of `init_rpc`.
    """
    return rpc.rpc_async(to, func, args, kwargs, timeout)


def remote(to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = -1.0) -> Any:
    """Start a call on a worker, and return an RRef to its result. Any worker may call it.

    Args:
        to: The worker, by name, rank or `WorkerInfo`.
        func, args, kwargs: The call, `func(*args, **kwargs)`.
        timeout: In seconds. The default is that of `init_rpc`.
    """
    return rpc.remote(to, func, args, kwargs, timeout)


def get_worker_info(worker_name: Any = None) -> rpc.WorkerInfo:
    """The name and id of the worker `worker_name`, or by default of this one. Any worker may call it."""
    return rpc.get_worker_info(worker_name)


class DistributedOptimizer(rpc.DistributedOptimizer):
    """`oarlock.rpc.DistributedOptimizer` with PyTorch's defaults. One trainer makes it.

    PyTorch's runs an SGD of its own, whose default `lr` is ten times that of `torch.optim.SGD`.

    Args:
        optimizer_class: Made on each owner of parameters, with the remaining arguments.
        params_rref: RRefs to the parameters.
    """

    def __init__(self, optimizer_class: Any, params_rref: Any, *args: Any, **kwargs: Any) -> None:
        if optimizer_class is torch.optim.SGD and not args:
            kwargs.setdefault("lr", 0.01)
        super().__init__(optimizer_class, params_rref, *args, **kwargs)
