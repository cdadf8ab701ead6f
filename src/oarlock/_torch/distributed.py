"""Process groups, futures, RPC and DistributedDataParallel."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

_C: Any = torch._C

on_unwrap: Callable[[Any, Callable[[Any], None]], None] = _C.Future._set_unwrap_func
"""Have a future pass its value to a function, which may raise, whenever the value is asked for."""
ASYNC_RPC_MARK = "_wrapped_async_rpc_function"
"""The attribute that `torch.distributed.rpc.functions.async_execution` sets on a function."""


def gloo_options(address: str, timeout: timedelta) -> Any:
    """For a ProcessGroupGloo that listens on `address`."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return options


def nccl_options(timeout: timedelta) -> Any:
    options: Any = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
