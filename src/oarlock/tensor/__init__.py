"""DistTensor: one value sharded over a mesh, on which every PyTorch call gives its one-process answer."""

from oarlock.tensor import compiling, sequence  # noqa: F401
from oarlock.tensor.autograd import custom_function, gradients, transforms  # noqa: F401
from oarlock.tensor.creation import from_local, reshard, shard_tensor
from oarlock.tensor.dist_tensor import DistTensor, is_dist
from oarlock.tensor.mesh import ProcessMesh, init_mesh
from oarlock.tensor.ops import agreement, decompositions, encoder, foreach, optimizers, queries  # noqa: F401
from oarlock.tensor.ops.custom_rules import add_rule, check_rule
from oarlock.tensor.ops.random import exact_rng

__all__ = [
    "DistTensor",
    "ProcessMesh",
    "add_rule",
    "check_rule",
    "exact_rng",
    "from_local",
    "init_mesh",
    "is_dist",
    "reshard",
    "shard_tensor",
]
