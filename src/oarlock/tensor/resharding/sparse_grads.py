"""The sparse gradient of a split parameter, as from `nn.Embedding(sparse=True)`.

Like any sparse tensor it is plain and whole on every rank. Autograd allows a shard's `.grad` only the shard's shape, so
it is kept beside the shard. Dense shards of it would forget which rows were looked up, as SparseAdam must know.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from oarlock.tensor.resharding import grad_buckets


def can_keep(tensor: Any) -> bool:
    """ZeRO's stages 2 and 3 are there to split gradients, and do so."""
    spec = tensor._spec
    is_zero = tensor._grad_store is not None or spec.compute_layout is not None
    return isinstance(tensor, torch.nn.Parameter) and spec.is_reduced and not spec.layout.is_whole and not is_zero


def divert(tensor: Any, gathered: Tensor) -> None:
    """Have backward give `tensor` the gradient of its gathered copy as it is, if that is sparse."""
    if gathered.grad_fn is None or not can_keep(tensor) or not (leaf := tensor._local).is_leaf:
        return
    wrapper, node = weakref.ref(tensor), torch.autograd.graph.get_gradient_edge(leaf).node

    def keep(grads: tuple) -> tuple | None:
        grad, parameter = grads[0], wrapper()
        if grad is None or not grad.is_sparse or parameter is None or parameter._local is not leaf:
            return None
        if not can_keep(parameter) or not grad_buckets.can_wait(leaf, node):
            return None
        earlier = parameter._sparse_grad
        parameter._sparse_grad = grad.clone() if earlier is None else earlier.add_(grad)
        return (None,)

    gathered.grad_fn.register_prehook(keep)
