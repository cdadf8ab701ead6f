"""Process groups, futures, RPC and DistributedDataParallel."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

on_unwrap: Callable[[Any, Callable[[Any], None]], None] = _C.Future._set_unwrap_func
"""Have a future pass its value to a function, which may raise, whenever the value is asked for."""
ASYNC_RPC_MARK = "_wrapped_async_rpc_function"
"""The attribute that `torch.distributed.rpc.functions.async_execution` sets on a function."""


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
