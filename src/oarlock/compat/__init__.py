"""The parts of `torch.distributed` whose meaning oarlock's own names do not have, for converted programs.

Every name takes the arguments of PyTorch's. Names load on first use, so that a program which only uses collectives
does not wait for `torch.distributed.tensor`.
"""

import importlib
from types import ModuleType
from typing import Any

_EXPORTS = {
    "oarlock.compat.groups": (
        "init_process_group new_group new_subgroups new_subgroups_by_enumeration get_backend get_backend_config"
    ),
    "oarlock.compat.collectives": (
        "Work all_reduce broadcast reduce all_gather gather scatter reduce_scatter all_to_all barrier monitored_barrier"
    ),
    "oarlock.compat.dtensor.device_mesh": "DeviceMesh init_device_mesh",
    "oarlock.compat.dtensor.tensors": "DTensor distribute_tensor empty zeros ones full rand randn",
    "oarlock.compat.dtensor.modules": "distribute_module parallelize_module loss_parallel local_map visualize_sharding",
    "oarlock.compat.dtensor.styles": (
        "ParallelStyle ColwiseParallel RowwiseParallel SequenceParallel PrepareModuleInput PrepareModuleOutput"
        " PrepareModuleInputOutput"
    ),
    "oarlock.compat.rpc_calls": "init_rpc rpc_sync rpc_async remote get_worker_info DistributedOptimizer",
    "oarlock.compat.remote_module": "RemoteModule",
    # These are PyTorch's own. They ask about its groups, or reach oarlock through the backend.
    "torch.distributed": (
        "is_available is_initialized destroy_process_group group GroupMember ProcessGroup ReduceOp get_rank"
        " get_world_size get_global_rank get_group_rank get_process_group_ranks"
        " send recv isend irecv P2POp batch_isend_irecv"
        " all_gather_single all_gather_into_tensor all_gather_coalesced all_reduce_coalesced all_to_all_single"
        " reduce_scatter_single reduce_scatter_tensor"
        " all_gather_object gather_object broadcast_object_list scatter_object_list send_object_list recv_object_list"
    ),
    # And so are these, which must equal the placements of the DTensors that fully_shard makes.
    "torch.distributed.tensor": "Placement Replicate Shard Partial",
}
_SUBMODULES = ("checkpoint", "functional", "state_dict")
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        return _unconverted(name)
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def _unconverted(name: str) -> Any:
    """Another file may take this module from a converted one, and ask it for a name that stays PyTorch's.

    A submodule such as `rpc` is not given, since its calls would not reach the converted ones.
    """
    theirs = vars(importlib.import_module("torch.distributed"))
    if name.startswith("_") or name not in theirs or isinstance(theirs[name], ModuleType):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return theirs[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})
