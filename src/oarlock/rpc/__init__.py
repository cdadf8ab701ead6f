"""Call functions on other workers, with tensors, references and gradients passing between them."""

from oarlock.rpc import autograd, functions, optim
from oarlock.rpc.api import (
    BackendType,
    get_all_worker_infos,
    get_current_worker_info,
    get_worker_info,
    init_rpc,
    is_available,
    is_initialized,
    rpc_async,
    rpc_sync,
    shutdown,
)
from oarlock.rpc.errors import RpcError, WorkerLostError
from oarlock.rpc.optim import DistributedOptimizer
from oarlock.rpc.options import RpcBackendOptions, WorkerInfo
from oarlock.rpc.rref import RRef, remote

TensorPipeRpcBackendOptions = RpcBackendOptions  # PyTorch's name

__all__ = [
    "BackendType",
    "DistributedOptimizer",
    "RRef",
    "RpcBackendOptions",
    "RpcError",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "WorkerLostError",
    "autograd",
    "functions",
    "get_all_worker_infos",
    "get_current_worker_info",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "is_initialized",
    "optim",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]
