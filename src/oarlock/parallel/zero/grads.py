"""ZeRO-2: keep a parameter's gradient sharded, though the parameter is not.

Autograd allows a leaf's `.grad` only the leaf's shape, so this one is kept beside the leaf. Whatever reaches the leaf's
own `.grad` is reduced already, and is sharded at once.
"""

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.layout import Layout
from oarlock.tensor import views
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.local import layout_of, set_grad_store, shard_of, spec_of, wrap_exposed
from oarlock.tensor.resharding import grad_buckets
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import spec_for


class ShardedGradient(grad_buckets.GradStore):
    def __init__(self, parameter: DistTensor, layout: Layout) -> None:
        self.layout = layout
        self._grad: DistTensor | None = None
        self.attach(parameter)

    def attach(self, parameter: DistTensor) -> None:
        self._whole, self.spec = layout_of(parameter), spec_of(parameter).placed(self.layout)
        leaf = shard_of(parameter)
        # Torch takes no hook for a frozen parameter, but keeps one, and it may be unfrozen later.
        tracked = leaf.requires_grad
        self._handle = leaf.requires_grad_().register_post_accumulate_grad_hook(self)
        leaf.requires_grad_(tracked)
        set_grad_store(parameter, self)

    def detach(self, parameter: DistTensor) -> None:
        self._handle.remove()
        set_grad_store(parameter, None)

    @property
    def grad(self) -> DistTensor | None:
        _refuse_trace()
        return self._grad

    @grad.setter
    def grad(self, value: DistTensor | None) -> None:
        _refuse_trace()
        self._grad = value

    def __call__(self, leaf: Tensor) -> None:
        if (whole := leaf.grad) is not None:
            leaf.grad = None
            self.add(resharder(self._whole, self.layout)(whole.to_dense()), shared=True)

    def add(self, piece: Tensor, shared: bool = False) -> None:
        if (grad := self.grad) is None:
            if piece.dtype is not self.spec.dtype:  # the parameter has a `grad_dtype`
                self.spec = spec_for(self.layout, piece.dtype, self.spec.device, self.spec.strides)
            if shared or not self.spec.is_compact(piece):
                piece = self.spec.compact_copy(piece)
            self._grad = wrap_exposed(piece, self.spec)
        elif torch.is_grad_enabled() and (piece.requires_grad or grad.requires_grad):  # create_graph
            self._grad = wrap_exposed(shard_of(grad) + piece, self.spec)
        else:
            shard_of(grad).add_(piece)
            views.note_write(grad)


def _refuse_trace() -> None:
    if _torch.dispatch.is_recorded():
        raise UnsupportedError(
            "to_static cannot trace the gradients of shard_optimizer's stage 2. Make the model alone static, and call "
            "backward() and the optimizer outside it, or use stage 1 or 3."
        )
