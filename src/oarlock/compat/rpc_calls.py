"""RPC with PyTorch's argument lists and defaults, for where a program's calls cannot be rewritten."""

from typing import Any

import torch

from oarlock import rpc


def init_rpc(
    name: str, backend: Any = None, rank: int = -1, world_size: int | None = None, rpc_backend_options: Any = None
) -> None:
    rpc.init_rpc(name, rank, world_size, backend=backend, rpc_backend_options=rpc_backend_options)


def rpc_sync(to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = -1.0) -> Any:
    return rpc.rpc_sync(to, func, args, kwargs, timeout)


def rpc_async(to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = -1.0) -> Any:
    return rpc.rpc_async(to, func, args, kwargs, timeout)


def remote(to: Any, func: Any, args: Any = None, kwargs: Any = None, timeout: float = -1.0) -> Any:
    return rpc.remote(to, func, args, kwargs, timeout)


def get_worker_info(worker_name: Any = None) -> rpc.WorkerInfo:
    return rpc.get_worker_info(worker_name)


class DistributedOptimizer(rpc.DistributedOptimizer):
    """PyTorch's runs an SGD of its own, whose default `lr` is ten times that of `torch.optim.SGD`."""

    def __init__(self, optimizer_class: Any, params_rref: Any, *args: Any, **kwargs: Any) -> None:
        if optimizer_class is torch.optim.SGD and not args:
            kwargs.setdefault("lr", 0.01)
        super().__init__(optimizer_class, params_rref, *args, **kwargs)
