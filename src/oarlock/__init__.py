"""Write PyTorch for one device, run it on many.

Names load on first use, so that a command which needs no torch does not wait for it.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "errors": "OarlockError MeshError LayoutError PlanError UnsupportedError CommError CheckpointError FallbackWarning",
    "layout": "Replicate Shard Partial DistAttr",
    "comm": (
        "init rank world_size new_group record ReduceOp broadcast all_reduce all_gather reduce_scatter all_to_all"
        " reduce gather scatter send recv barrier"
    ),
    "tensor": "ProcessMesh DistTensor init_mesh shard_tensor from_local reshard is_dist exact_rng add_rule check_rule",
    "static": "to_static Program",
    "parallel": "shard_layer shard_dataloader shard_optimizer",
    "parallel.explain": "explain visualize",
    "parallel.planner.plan": "Plan",
    "parallel.planner.search": "plan",
    "parallel.planner.speeds": "Speeds",
    "checkpoint": "save_state_dict load_state_dict save_pretrained materialize",
}
_SUBPACKAGES: tuple[str, ...] = ("checkpoint", "compat", "ops", "paddle", "rpc", "static", "sparse")
_HOMES = {name: package for package, names in _EXPORTS.items() for name in names.split()}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"oarlock.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"oarlock.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBPACKAGES})
