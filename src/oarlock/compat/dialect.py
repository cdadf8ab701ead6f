"""Where DTensor and DistTensor show a program different things, show what DTensor would.

Values are the same in both. What differs is the layout of a result, and so its local part, and how each is printed.
"""

import functools
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock import comm, internals
from oarlock.comm import world
from oarlock.errors import LayoutError
from oarlock.layout import SUM, Layout, Partial
from oarlock.tensor import aliasing
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.gradients import take_gradient
from oarlock.tensor.interop import read_layout, torch_placements
from oarlock.tensor.mesh import Dialect
from oarlock.tensor.moves import move
from oarlock.tensor.operands import replace_tensors, tensors_in
from oarlock.tensor.spec import Spec, spec_of

_AVERAGE = Partial("avg")
_placements = functools.lru_cache(maxsize=1024)(torch_placements)


class TorchMesh(Dialect):
    def placements_of(self, tensor: DistTensor) -> tuple:
        return _placements(tensor._spec.layout)

    def describe(self, tensor: DistTensor) -> str:
        local = tensor.to_local().detach()
        return f"DTensor(local_tensor={local}, device_mesh={self.device_mesh}, placements={tensor.placements})"

    def local_of(self, tensor: DistTensor, grad_placements: Sequence[Any] | None, whole: bool = False) -> Tensor:
        spec, local = tensor._spec, tensor._local
        if not (local.requires_grad and torch.is_grad_enabled()):
            return local.detach() if local.requires_grad else local
        grad = None if grad_placements is None else spec.placed(read_layout(self, spec.shape, grad_placements))
        return internals.native_apply(_ToTorchTensor)(local, spec, grad, whole)

    def redistribute(self, tensor: DistTensor, placements: Sequence[Any]) -> DistTensor:
        spec, how = _move_to(tensor._spec, tuple(placements))
        local = how(tensor._local)
        if not how.steps:  # a view, as DTensor's is
            result = wrap(local.view_as(local), tensor._spec)
            aliasing.adopt(result, tensor)
            return result
        return wrap(local.clone() if internals.shares_storage(local, tensor._local) else local, spec)

    def result_layouts(self, func: Callable[..., Any], call: Any, operands: list[Layout], ours: list[Layout]) -> Any:
        theirs = self._ask(func, call, operands)
        if theirs is None or [layout.shape for layout in theirs] != [layout.shape for layout in ours]:
            return [None] * len(ours)
        return [_reach(own, wanted) for own, wanted in zip(ours, theirs, strict=True)]

    def _ask(self, func: Callable[..., Any], call: Any, operands: list[Layout]) -> list[Layout] | None:
        """Make the call on DTensors without data, which move nothing. None if there is no answer that we can hold."""
        coordinate = self.coordinate(comm.rank())
        if coordinate is None:
            return None
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)  # it reports moves that are not being made
        try:
            with (
                internals.unobserved(),
                torch.inference_mode(False),
                torch.no_grad(),
                warnings.catch_warnings(action="ignore"),
            ):
                stand_ins = [
                    DTensor.from_local(
                        meta.new_empty(layout.local_shape(coordinate)),
                        self.device_mesh,
                        torch_placements(layout),
                        shape=meta.shape,
                        stride=meta.stride(),
                    )
                    for meta, layout in zip(call.operands, operands, strict=True)
                ]
                args, kwargs = replace_tensors((call.args, call.kwargs), stand_ins)
                results: list[Any] = tensors_in(
                    [func(*args, **{**kwargs, "device": "meta"} if "device" in kwargs else kwargs)]
                )
                return [read_layout(self, t.shape, t.placements, internals.shard_order(t)) for t in results]
        except Exception:
            return None
        finally:
            logging.disable(level)

    def draw(self, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any], inplace: bool) -> Tensor:
        (tensor,) = tensors_in((args, kwargs))
        assert isinstance(tensor, DistTensor)
        layout = tensor._spec.layout
        args, kwargs = replace_tensors((args, kwargs), [move(layout, layout.settled())(tensor._local).clone()])
        local = func(*args, **kwargs)
        result = wrap(local, spec_of(layout.settled(), local.dtype, local.device, tensor._spec.gradient.strides))
        return tensor.copy_(result) if inplace else result


@functools.lru_cache(maxsize=1024)
def _move_to(spec: Spec, placements: tuple) -> tuple[Spec, Any]:
    target = read_layout(spec.layout.mesh, spec.shape, placements)
    return spec_of(target, spec.dtype, spec.device), move(spec.layout, target)


world.on_change += [_placements.cache_clear, _move_to.cache_clear]


def _reach(own: Layout, wanted: Layout) -> tuple[Layout, Any] | None:
    """DTensor's layout and the way there, unless that means inventing terms, which could not be DTensor's own."""
    if own == wanted:
        return wanted, None
    if own.map(lambda p: _AVERAGE if p == SUM else p) == wanted:
        terms = math.prod(size for size, p in zip(own.mesh.shape, own.placements, strict=True) if p == SUM)
        return wanted, _Averaging(terms)
    if any(isinstance(b, Partial) and a != b for a, b in zip(own.placements, wanted.placements, strict=True)):
        return None
    return wanted, move(own, wanted)


class _Averaging:
    """From the terms of a sum to those of an average of the same value. It passes for a Move."""

    steps = ("scale",)

    def __init__(self, terms: int) -> None:
        self.terms = terms

    def __call__(self, local: Tensor) -> Tensor:
        return internals.native_apply(_Scaled)(local, self.terms)


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, factor: int) -> Tensor:
        return local * factor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # every term holds the gradient of the whole value, which has not changed


class _ToTorchTensor(torch.autograd.Function):
    """Named as DTensor's is, since a printed tensor shows the name."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: Spec, grad_spec: Spec | None, is_copy: bool) -> Tensor:
        ctx.specs = spec, grad_spec
        ctx.set_materialize_grads(False)
        # Autograd forbids writes to a view that a Function returns, which is right only if the tensor would miss them.
        return local.detach() if is_copy else local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        spec, grad_spec = ctx.specs
        if grad is None or grad_spec is None:
            return grad, None, None, None
        if grad.shape != grad_spec.local_shape:
            raise LayoutError(
                f"to_local: a part of {list(spec.layout.placements)} cannot have a gradient placed as "
                f"{list(grad_spec.layout.placements)}. Change grad_placements."
            )
        return take_gradient(wrap(grad, grad_spec), spec), None, None, None
