"""The gradient of a parameter, kept in more pieces than the parameter itself: ZeRO's second stage.

Autograd allows a leaf's `.grad` only the leaf's shape, so this one is kept beside the leaf. Whatever reaches the leaf's
own `.grad` is summed already, and is cut down at once.
"""

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.layout import Layout
from oarlock.tensor import views
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.resharding import grad_buckets
from oarlock.tensor.resharding.resharder import resharder


class SplitGradient(grad_buckets.Receiver):
    def __init__(self, parameter: DistTensor, layout: Layout) -> None:
        self.layout = layout
        self._grad: DistTensor | None = None
        self.attach(parameter)

    def attach(self, parameter: DistTensor) -> None:
        self._whole, self.spec = parameter._spec.layout, parameter._spec.placed(self.layout)
        leaf = parameter._local
        # Torch takes no hook for a frozen parameter, but keeps one, and it may be unfrozen later.
        tracked = leaf.requires_grad
        self._handle = leaf.requires_grad_().register_post_accumulate_grad_hook(self)
        leaf.requires_grad_(tracked)
        parameter._split_grad = self

    def detach(self, parameter: DistTensor) -> None:
        self._handle.remove()
        parameter._split_grad = None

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
            if shared or not self.spec.is_compact(piece):
                piece = self.spec.compact_copy(piece)
            self._show(piece)
        elif torch.is_grad_enabled() and (piece.requires_grad or grad.requires_grad):  # create_graph
            self._show(grad._local + piece)
        else:
            grad._local.add_(piece)
            views.note_write(grad)

    def _show(self, piece: Tensor) -> None:
        self._grad = shell = wrap(piece, self.spec)
        shell._exposed = True


def _refuse_trace() -> None:
    if _torch.dispatch.is_recorded():
        raise UnsupportedError(
            "to_static cannot trace the gradients of shard_optimizer's stage 2. Make the model alone static, and call "
            "backward() and the optimizer outside it, or use stage 1 or 3."
        )
