"""The mesh of one stage: a pipeline's mesh with only that stage's ranks left along "pp"."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm import world
from oarlock.comm.pairing.signature import origin
from oarlock.errors import UnsupportedError
from oarlock.layout import Mesh, Placements
from oarlock.tensor.dist_tensor import DistTensor
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.stages import mixing, placeholders, whole_calls
from oarlock.tensor.stages.flow import current
from oarlock.tensor.stages.moves import move, runs_everywhere, shared

_GRAD: Any = vars(DistTensor)["grad"]

known: dict[tuple[Mesh, int], "StageMesh"] = {}
"""All that were ever made, so the same on every rank."""
world.on_change.append(known.clear)
leaf_hooks: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
"""Those of this rank's stages' leaves, which serve all microbatches."""


def stage_mesh(whole: Mesh, index: int, place: int) -> "StageMesh":
    if (whole, index) not in known:
        mixing.install()
        known[whole, index] = StageMesh(whole, index, place)
    return known[whole, index]


class StageMesh(ProcessMesh):
    """Unlike a tensor on any other part of a mesh, one of a stage mixes with the rest, and every rank can read it.

    Attributes:
        whole: The mesh of all stages.
        index: Which stage it is, from 0.
        place: Where its ranks stand along "pp".
    """

    outside_kernel = staticmethod(placeholders.kernel_for)
    run_whole = whole_calls.run_whole
    move = staticmethod(move)

    def __init__(self, whole: Mesh, index: int, place: int) -> None:
        super().__init__(np.take(whole.tolist(), [place], whole.axis("pp")), whole.names)
        self.whole, self.index, self.place = whole, index, place
        self.is_here = comm.rank() in self.ranks

    def submesh(self, dims: Sequence[str | int], rank: int) -> Any:
        return ProcessMesh(self.tolist(), self.names).submesh(dims, rank)

    def same_grid(self, other: Mesh) -> bool:
        """Two stages may have the same ranks."""
        return self is other

    def __repr__(self) -> str:
        return f"stage {self.index} of {self.whole}"

    def tensor_full_tensor(self, tensor: DistTensor, grad_placements: Placements | None = None) -> Tensor:
        """A call that is running, or a tensor's hook, is on the stage's own ranks alone."""
        if origin.state.is_inside or not runs_everywhere():
            return DistTensor.full_tensor.__wrapped__(tensor, grad_placements)  # type: ignore[attr-defined]
        return shared(tensor).full_tensor(grad_placements)

    def tensor_register_hook(self, tensor: DistTensor, hook: Callable[[Tensor], Any]) -> Any:
        def call(grad: Tensor) -> Any:
            generators = _torch.devices.generators_in_use()
            states, flow = [generator.get_state() for generator in generators], current.flow
            outer, flow.common_pass = flow.common_pass, None
            try:
                result = hook(grad)
            finally:
                flow.common_pass = outer
            if not all(torch.equal(each.get_state(), state) for each, state in zip(generators, states, strict=True)):
                raise UnsupportedError(
                    "a tensor's hook drew random numbers. It runs on one stage of the pipeline, so the others' "
                    "generators would fall behind. Draw them after backward, or from a torch.Generator of your own."
                )
            if result is not None:
                flow.hook_returned()
            return result

        if self.is_here:
            leaf_hooks.add(call) if tensor._local.is_leaf else current.flow.hooking(hook)
        return DistTensor.register_hook.__wrapped__(tensor, call)  # type: ignore[attr-defined]

    def tensor_get_grad(self, tensor: DistTensor) -> Tensor | None:
        if isinstance(tensor, torch.nn.Parameter):
            current.flow.using_gradient()
        return _GRAD.fget.__wrapped__(tensor)

    def tensor_set_grad(self, tensor: DistTensor, grad: Any) -> None:
        if isinstance(tensor, torch.nn.Parameter):
            current.flow.using_gradient()
        _GRAD.fset.__wrapped__(tensor, grad)

    def tensor_format(self, tensor: DistTensor, format_spec: str) -> str:
        return format(tensor.item(), format_spec) if format_spec and not tensor.ndim else repr(tensor)
