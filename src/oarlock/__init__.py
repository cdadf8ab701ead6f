"""Write PyTorch for one device, run it on many.

Names load on first use, so that a command which needs no torch does not wait for it.
"""

from oarlock._util import moved as _moved
from oarlock._util.lazy import LazyExports

__version__ = "0.1.0"

_EXPORTS = {
    ".errors": (
        "OarlockError MeshError LayoutError PlanError UnsupportedError CommError CheckpointError FallbackWarning"
    ),
    ".layout": "Replicate Shard Partial DistAttr",
    ".comm": (
        "init rank world_size device new_group record ReduceOp broadcast all_reduce all_gather reduce_scatter"
        " all_to_all reduce gather scatter send recv barrier stop_requested"
    ),
    ".tensor": "ProcessMesh DistTensor init_mesh shard_tensor from_local reshard is_dist exact_rng add_rule check_rule",
    ".static": "to_static Program",
    ".parallel": "shard_layer shard_dataloader shard_optimizer",
    ".parallel.auto": "parallelize",
    ".parallel.pipeline.running": "forward_backward",
    ".parallel.explain": "explain visualize",
    ".parallel.plans.plan": "Plan",
    ".parallel.planner.search": "plan",
    ".parallel.planner.speeds": "Speeds",
    ".checkpoint": "save_state_dict load_state_dict from_pretrained save_pretrained materialize",
}
_lazy = LazyExports(
    __name__, _EXPORTS, ("checkpoint", "compat", "hf", "lightning", "ops", "paddle", "rpc", "static", "sparse")
)
__all__, __getattr__, __dir__ = _lazy.names, _lazy.resolve, _lazy.listing
_moved.install()
