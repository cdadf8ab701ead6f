"""Convert tensors to and from PyTorch's `DTensor`, sharing memory and graph.

Both libraries hold the gradient of a shard as a shard, and that of a replicated or partial value whole, so backward
crosses too. `torch.distributed.tensor` takes a second to import, and is left alone until a program uses it.
"""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from oarlock import _torch, comm
from oarlock._torch.tree import map_tensors, tensors_in
from oarlock.errors import LayoutError
from oarlock.layout import REPLICATE, Layout, Mesh, Partial, Placement, Shard
from oarlock.tensor.dist_tensor import DistTensor, counter_of, wrap
from oarlock.tensor.mesh import from_device_mesh, grid_of
from oarlock.tensor.spec import spec_for


def is_dtensor(value: object) -> bool:
    """Whether `value`, which may be any object, is one of PyTorch's DTensors."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def read_layout(mesh: Mesh, shape: Iterable[int], placements: Sequence[Any], order: Sequence[int] = ()) -> Layout:
    """The layout that PyTorch's `placements` describe."""
    ours = Layout.parse(mesh, shape, [_read_placement(p) for p in placements]).placements
    factors = [getattr(p, "split_factor", 1) for p in placements]
    if set(factors) == {1}:
        return Layout(mesh, tuple(shape), ours, tuple(order))
    # A split factor stands either for later axes that split first, as under fully_shard, or for our `groups`.
    nesting: list[int] = []
    for axis, shard in reversed(list(enumerate(ours))):
        if isinstance(shard, Shard):
            sizes = [mesh.shape[a] if ours[a] == shard else 1 for a in nesting]
            place = next((i for i in range(len(sizes) + 1) if math.prod(sizes[:i]) == factors[axis]), None)
            if place is None:
                grouped = [Shard(p.dim, n) if isinstance(p, Shard) else p for p, n in zip(ours, factors, strict=True)]
                dims = [p.dim for p in ours if isinstance(p, Shard)]
                if any(n > 1 and dims.count(p.dim) > 1 for p, n in zip(grouped, factors, strict=True)):  # type: ignore[attr-defined]
                    raise LayoutError(f"oarlock has no layout like {placements}. Redistribute to plain Shards first.")
                return Layout.parse(mesh, shape, grouped)
            nesting.insert(place, axis)
    return Layout(mesh, tuple(shape), ours, tuple(nesting))


def _read_placement(placement: Any) -> Placement:
    from torch.distributed import tensor as theirs

    if isinstance(placement, theirs.Shard | _torch.dtensor.strided_shard()):
        return Shard(placement.dim)
    if isinstance(placement, theirs.Replicate):
        return REPLICATE
    if type(placement) is theirs.Partial and placement.reduce_op in ("sum", "avg", "max", "min"):
        return Partial(placement.reduce_op)
    raise LayoutError(
        f"oarlock has no placement like {placement!r}. Use PyTorch's Replicate, Shard, or Partial with 'sum', 'avg', "
        "'max' or 'min', and redistribute a DTensor to those first."
    )


def torch_placements(layout: Layout) -> tuple[Any, ...]:
    from torch.distributed import tensor as theirs

    found: list[Any] = [
        theirs.Partial(p.op) if isinstance(p, Partial) else theirs.Replicate() for p in layout.placements
    ]
    for size, split in zip(layout.shape, layout.splits, strict=True):
        axes = [axis for axis, _ in split]
        for depth, (axis, given) in enumerate(split):
            shard = given.canonical(size, layout.mesh.shape[axis]) if depth == 0 else given
            if shard.unit > 1 or (shard.groups > 1 and len(split) > 1):
                raise LayoutError(
                    f"a DTensor cannot be placed as {list(layout.placements)}: PyTorch has no split like {given} of "
                    f"{size} elements. Use ol.reshard first, with a plain Shard({given.dim})."
                )
            factor = shard.groups * math.prod(layout.mesh.shape[outer] for outer in axes[:depth] if outer > axis)
            strided = _torch.dtensor.strided_shard()
            found[axis] = theirs.Shard(shard.dim) if factor == 1 else strided(shard.dim, split_factor=factor)
    return tuple(found)


def from_dtensor(tensor: Any, mesh: Mesh | None = None) -> DistTensor:
    """`mesh`, if given, has the grid of the tensor's own."""
    if not is_dtensor(tensor):
        raise LayoutError(f"from_dtensor takes PyTorch's DTensor, not a {type(tensor).__name__}.")
    mesh = mesh or from_device_mesh(tensor.device_mesh)
    layout = read_layout(mesh, tensor.shape, tensor.placements, _torch.dtensor.shard_order(tensor))
    local = tensor.to_local()
    if hasattr(local, "wait"):  # the result of a collective that may still be running
        local = local.wait()
    spec = spec_for(layout, tensor.dtype, tensor.device, tensor.stride())
    if spec.coordinate is None:
        local = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=local.requires_grad)
    elif local.shape != spec.local_shape:
        raise LayoutError(
            f"from_dtensor: rank {comm.rank()} holds a part of shape {list(local.shape)}, but {tensor.placements} of "
            f"shape {list(tensor.shape)} needs {list(spec.local_shape)}. Give uneven parts their global shape."
        )
    result = wrap(local, spec)
    result._exposed = True
    return result


def with_dist_tensors(args: tuple, kwargs: dict[str, Any]) -> Any:
    """The arguments of a call that mixes the two kinds, with DistTensors for its DTensors."""
    meshes = [t.process_mesh for t in tensors_in((args, kwargs)) if isinstance(t, DistTensor)]

    def convert(tensor: Any) -> Any:
        if not is_dtensor(tensor):
            return tensor
        grid = grid_of(tensor.device_mesh, Mesh)
        return from_dtensor(tensor, next((mesh for mesh in meshes if mesh.same_grid(grid)), None))

    return map_tensors(convert, (args, kwargs))


def to_dtensor(self: DistTensor) -> Any:
    """This tensor as PyTorch's DTensor on `device_mesh`, sharing its memory and its graph."""
    from torch.distributed.tensor import DTensor

    spec = self._spec
    placements, mesh = torch_placements(spec.layout), self.device_mesh
    local = self.to_local() if spec.coordinate is None else self._local
    if spec.coordinate is not None and spec.compute_layout is not None:  # ZeRO-3 may hold a gathered copy
        counter_of(self).lend(local)
    result = DTensor.from_local(local, mesh, placements, shape=spec.shape, stride=spec.strides)
    _torch.versions.allow_true_strides(result)
    return result


def _on_own_mesh(tensor: torch.Tensor) -> DistTensor:
    """PyTorch's DTensor `tensor` as a DistTensor, sharing its memory and its graph. It never communicates."""
    return from_dtensor(tensor)


DistTensor.from_dtensor, DistTensor.to_dtensor = staticmethod(_on_own_mesh), to_dtensor
