"""For the length of a step, have each whole parameter stand for this rank's part of it, and then share the parts.

The parameter stays a DistTensor of the global shape, so an optimizer that is not elementwise is right as well.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.layout import Layout, find_route
from oarlock.tensor import DistTensor, views
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.resharding import grad_buckets
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.resharding.steps import Cut
from oarlock.tensor.spec import Spec


class _Part:
    """This rank's part of a tensor, on the tensor's own memory where it can be."""

    def __init__(self, whole: Tensor, layout: Layout, split: Spec) -> None:
        self.whole, self.split, self.family = whole.detach(), split, views.Family()
        self.cut, self.local = None, self.whole
        if split.coordinate is not None:
            self.cut = Cut(find_route(layout, split.layout).steps[0], split.coordinate)
            self.home = self.cut.pieces(self.whole)[self.cut.group.index]
            # Fused optimizers take a parameter, its gradient and its state to lie alike in memory.
            self.local = self.home.detach() if split.is_dense(self.home) else split.compact_copy(self.home)

    def show(self) -> DistTensor:
        tensor = wrap(self.local, self.split)
        tensor._family, tensor._exposed = self.family, True
        return tensor

    def is_written(self, shown: DistTensor) -> bool:
        """As dispatch counts writes, which is alike on every rank."""
        return shown._family is not self.family or self.family.writes > 0

    def store(self, shown: DistTensor) -> None:
        if self.cut is None:
            return
        local = resharder(shown._spec.layout, self.split.layout)(shown._local.detach())
        if not (_torch.tensors.shares_storage(local, self.home) and local.stride() == self.home.stride()):
            self.home.copy_(local)


class _Narrowed:
    def __init__(self, parameter: DistTensor, split: Spec) -> None:
        self.parameter, layout = parameter, parameter._spec.layout
        grad: Any = parameter.grad
        self.value, self.gradient = _Part(parameter._local, layout, split), None
        if grad is not None and grad._spec.layout == layout:
            self.gradient, self.whole_gradient = _Part(grad._local, layout, split), grad
            grad = self.gradient.show()
        self.value.local.requires_grad_(parameter.requires_grad)
        self.own = self.value.show()
        views.exchange(parameter, self.own)
        parameter.grad = grad
        self.shown_gradient = parameter.grad

    def restore(self, stepped: bool) -> list[_Part]:
        """Returns the parts that have changed."""
        parameter, changed = self.parameter, []
        grad: Any = parameter.grad
        # An optimizer may write through `to_local()`, unseen.
        if written := self.value.is_written(parameter) or (stepped and self.shown_gradient is not None):
            self.value.store(parameter)
            changed.append(self.value)
        views.exchange(parameter, self.own)
        if written:
            views.note_write(parameter)
        if grad is not self.shown_gradient:
            parameter.grad = grad
        elif self.gradient is not None and self.gradient.is_written(grad):
            self.gradient.store(grad)
            changed.append(self.gradient)
            views.note_write(self.whole_gradient)
        return changed


class Narrowing:
    def __init__(self) -> None:
        self._narrowed: list[_Narrowed] = []

    @torch.no_grad()
    def start(self, splits: Iterable[tuple[DistTensor, Spec]]) -> None:
        for parameter, split in splits:
            if split is not parameter._spec:
                self._narrowed.append(_Narrowed(parameter, split))

    @torch.no_grad()
    def end(self, stepped: bool, share: bool = True) -> None:
        narrowed, self._narrowed = self._narrowed, []
        changed = [part for each in narrowed for part in each.restore(stepped)]
        if share:
            _share([part for part in changed if part.cut is not None])


def _share(parts: list[_Part]) -> None:
    """Large parts are gathered straight into place. Small ones travel together."""
    small: dict[tuple[comm.Group, torch.dtype, torch.device], list[list[Tensor]]] = {}
    for part in parts:
        assert part.cut is not None
        group, pieces = part.cut.group, part.cut.pieces(part.whole)
        if part.cut.elements * part.whole.itemsize > grad_buckets.SMALL_BYTES:
            group.all_gather_into(pieces, pieces[group.index])
        else:
            small.setdefault((group, part.whole.dtype, part.whole.device), []).append(pieces)
    for (group, _, _), rows in small.items():
        by_rank = [list(column) for column in zip(*rows, strict=True)]
        own = torch.cat([piece.reshape(-1) for piece in by_rank[group.index]])
        flats = [own.new_empty(sum(piece.numel() for piece in pieces)) for pieces in by_rank]
        group.all_gather_into(flats, own)
        for index, (flat, pieces) in enumerate(zip(flats, by_rank, strict=True)):
            if index != group.index:
                for piece, value in zip(pieces, flat.split([piece.numel() for piece in pieces]), strict=True):
                    piece.copy_(value.view(piece.shape))
