"""`torch.compile` of code that uses DistTensors.

Dynamo traces and guards the program as if it ran in one process. `graphs` runs what it captured: dispatch's plans cut
the graph where ranks communicate, and the user's backend compiles each segment between, on this rank's shards.
"""

from torch import Tensor, nn
from torch.autograd import grad_mode

from oarlock import _torch
from oarlock._torch.patches import dynamo
from oarlock.tensor.compiling.graphs import GraphRunner
from oarlock.tensor.compiling.probes import reason_to_skip
from oarlock.tensor.dist_tensor import DistTensor


def _stand_in(tensor: DistTensor) -> Tensor:
    """What one process would hold, less the data. It lasts, since Dynamo tells inputs apart by identity."""
    spec, link = tensor._spec, tensor._link
    local = tensor._local if link is None else link.local  # a guard must not communicate
    state = spec, local.requires_grad, local.is_leaf
    if (kept := tensor._kept_stand_in) is None or kept[0] != state:
        with _torch.dispatch.unobserved(), grad_mode.inference_mode(False), grad_mode.enable_grad():
            plain = _torch.compiler.without_data(spec.layout.shape, spec.strides, spec.dtype, spec.device)
            kind = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
            plain = _torch.tensors.make_subclass(kind, plain, local.requires_grad)
            kept = tensor._kept_stand_in = state, plain if local.is_leaf else _torch.tensors.untracked_view(plain)
    return kept[1]


DistTensor._stand_in = property(_stand_in)  # type: ignore[attr-defined]
dynamo.trace_as_plain(DistTensor, lambda tensor: reason_to_skip(tensor._spec), GraphRunner)
dynamo.keep_out_of(
    ("_torch/", "_util/", "comm/", "layout/", "parallel/", "rules/", "static/", "tensor/"),
    # Programs without a DistTensor compile these too: our wrappers of torch's functions, and `rank`.
    inlined=(
        *("_torch/", "tensor/autograd/custom_function.py", "tensor/autograd/transforms.py"),
        *("comm/world.py", "tensor/ops/encoder.py", "tensor/sequence/flex.py"),
    ),
)
