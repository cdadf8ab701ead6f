"""Process groups, futures, RPC, DistributedDataParallel, and whether the profiler watches them."""

import contextlib
import functools
import gc
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

_C: Any = torch._C
_UNUSED_TAG = 0x6F61726C

on_unwrap: Callable[[Any, Callable[[Any], None]], None] = _C.Future._set_unwrap_func
"""Have a future pass its value to a function, which may raise, whenever the value is asked for."""
AllgatherOptions: Any = _C._distributed_c10d.AllgatherOptions
ASYNC_RPC_MARK = "_wrapped_async_rpc_function"
"""The attribute that `torch.distributed.rpc.functions.async_execution` sets on a function."""
is_profiling: Callable[[], bool] = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
"""Every collective asks, so it runs no Python frame."""


def gloo_options(address: str, timeout: timedelta) -> Any:
    """For a ProcessGroupGloo that listens on `address`."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return options


def make_nccl(store: Any, ranks: tuple[int, ...], rank: int, name: str, timeout: timedelta) -> Any:
    """A ProcessGroupNCCL of these global ranks, which torch's own tables do not list."""
    nccl: Any = torch.distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout, options.group_name, options.global_ranks_in_group = timeout, name, list(ranks)
    return nccl(store, ranks.index(rank), len(ranks), options)


def gather_into_one(backend: Any) -> Callable[..., Any]:
    return getattr(backend, "all_gather_single", None) or backend._allgather_base


def scatter_from_one(backend: Any) -> Callable[..., Any]:
    return getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def hang_up_gloo() -> None:
    """Close the connections of torch's own Gloo groups, so that ranks which wait there for this one get an error."""
    dist: Any = torch.distributed
    groups = list(dist.distributed_c10d._world.pg_map)
    # DDP keeps its group connected after `destroy_process_group`.
    wrappers = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.parallel.DistributedDataParallel)]
    for group in groups + [vars(ddp)["process_group"] for ddp in wrappers if "process_group" in vars(ddp)]:
        with contextlib.suppress(RuntimeError):
            backend = group._get_backend(torch.device("cpu"))
            for peer in range(group.size()) if isinstance(backend, dist.ProcessGroupGloo) else ():
                # `abort` does nothing in Gloo, but a timeout closes every connection of the group.
                with contextlib.suppress(RuntimeError):
                    if peer != group.rank():
                        backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
