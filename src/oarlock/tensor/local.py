"""How other packages look inside a DistTensor, whose fields are private to this one."""

from typing import Any

from torch import Tensor

from oarlock.layout import Layout
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec


def spec_of(tensor: Any) -> Spec:
    return tensor._spec


def layout_of(tensor: Any) -> Layout:
    return tensor._spec.layout


def shard_of(tensor: Tensor) -> Tensor:
    """The plain tensor that holds this rank's data and the autograd graph. A plain tensor is its own."""
    return tensor._local if isinstance(tensor, DistTensor) else tensor


def reduced(tensor: Any) -> Any:
    """The same value with every partial value reduced, differentiable. A tensor that has none is returned as it is."""
    if not isinstance(tensor, DistTensor) or not (layout := tensor._spec.layout).has_partial:
        return tensor
    return wrap(resharder(layout, layout.reduced())(tensor._local), tensor._spec.gradient)
