"""Make distributed tensors, from a full value or from local parts, and change their layout."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock._util import observers
from oarlock.comm.pairing import sketches, trail
from oarlock.comm.pairing.signature import Fingerprinted, name_ranks
from oarlock.errors import LayoutError
from oarlock.layout import REPLICATE, DistAttr, Layout, Mesh, Partial, Placements, Shard
from oarlock.layout.layout import read_placements
from oarlock.tensor.dist_tensor import DistTensor, mesh_may_override, note_users_shard, whole_of, wrap
from oarlock.tensor.mesh import require_in_job
from oarlock.tensor.operands import is_dense, placeholder, refuse_lost_gradient
from oarlock.tensor.replica_check import compare, note_with_plains, require_same, summary_of
from oarlock.tensor.resharding import replica_grads
from oarlock.tensor.resharding.cross_mesh import CrossMesh
from oarlock.tensor.resharding.resharder import resharder
from oarlock.tensor.spec import Spec, contiguous_strides, spec_for

_joins = itertools.count()
_FROM_LOCAL = "For parts that differ by rank, use ol.from_local."


def as_tensor(data: Any, dtype: torch.dtype | None = None) -> Tensor:
    if not isinstance(dtype, torch.dtype | None):
        raise LayoutError(f"dtype is {dtype!r}. Give a torch dtype, such as torch.float16.")
    if isinstance(data, Tensor):
        if not is_dense(data):
            raise LayoutError("only dense tensors can be distributed. Call to_dense() or dequantize() first.")
        return data if dtype is None else data.to(dtype)
    if isinstance(data, np.ndarray):
        # Torch refuses negative strides and the other byte order.
        data = np.array(data, dtype=data.dtype.newbyteorder("="), order="C")
    try:
        return torch.as_tensor(data, dtype=dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LayoutError(
            f"cannot make a tensor of this {type(data).__name__}: {error}. "
            "Give a tensor, a numeric array, a rectangular list of numbers, or a number."
        ) from None


def shard_tensor(
    data: Any, mesh: Mesh, placements: Placements, dtype: torch.dtype | None = None, requires_grad: bool | None = None
) -> DistTensor:
    """Shard a copy of a full value, as DTensor's `distribute_tensor` does. Every rank of the mesh passes the same one.

    A leaf gives a new leaf, and a Parameter a Parameter. Gradients flow back to a tensor that was computed from others,
    unless `requires_grad` is given.

    Args:
        data: A tensor, an array, a nested list or a number.
        mesh: The ranks that hold the result.
        placements: One for each mesh dimension, or a dict by name in which the others are `Replicate()`.
        dtype: The result's dtype, by default that of `data`.
        requires_grad: Whether the result, then a leaf, requires a gradient. By default, whether `data` does.

    Raises:
        LayoutError: If `data` is not numeric and dense, or the placements do not fit it.
        CommError: If the ranks' values or placements differ.

    >>> x = ol.shard_tensor(torch.arange(4), ol.init_mesh(dp=2), [ol.Shard(0)])
    >>> x.to_local().shape, x.full_tensor()
    (torch.Size([2]), tensor([0, 1, 2, 3]))
    """
    tensor = as_tensor(data, dtype)
    in_graph = isinstance(data, Tensor) and not data.is_leaf and requires_grad is None
    tracked = tensor.requires_grad or (isinstance(data, Tensor) and data.requires_grad and tensor.is_floating_point())
    if not in_graph:
        tensor = tensor.detach()
    if not isinstance(tensor, DistTensor):
        placed = read_placements(mesh, placements)
        require_in_job(mesh)
        # Shards cut from different values, or in different ways, would make up a tensor that no rank has.
        own = {"shard_tensor: the list of placements": str(list(placed)), "shard_tensor: the data": _known_of(tensor)}
        require_same(mesh, own, f"Pass the same full value and placements on every rank. {_FROM_LOCAL}")
    result = reshard(tensor, mesh, placements)
    if result._spec.peers and result._made and comm.rank() in mesh.ranks and sketches.is_sketched(tensor):
        comm.group_of(mesh.ranks).compare_sketches(tensor.device)
    if in_graph:
        return result
    result.requires_grad_(tracked if requires_grad is None else requires_grad)
    replica_grads.register(result)
    if isinstance(data, torch.nn.Parameter):
        _torch.tensors.mark_parameter(result)
    return result


def _known_of(plain: Tensor) -> Any:
    """What ranks can compare at once. A GPU's values are sketched instead."""
    return f"{plain.dtype}{list(plain.shape)}" if sketches.is_sketched(plain) else summary_of(plain)


def reshard(x: Tensor, mesh: Mesh, placements: Placements) -> DistTensor:
    """The same value in another layout, as a new tensor. Differentiable. Every rank of both meshes calls it.

    Args:
        x: A DistTensor, or a plain tensor, which counts as replicated.
        mesh: The result's mesh, which need not be that of `x`.
        placements: One for each mesh dimension, or a dict by name.

    Raises:
        LayoutError: If the placements do not fit `x` or the mesh.

    >>> mesh = ol.init_mesh(tp=2)
    >>> rows = ol.shard_tensor(torch.ones(4, 6), mesh, [ol.Shard(0)])
    >>> ol.reshard(rows, mesh, [ol.Shard(1)]).to_local().shape
    torch.Size([4, 3])
    """
    x = as_tensor(x)
    target = Layout.parse(mesh, x.shape, placements)
    require_in_job(mesh)
    return reshard_to(x, target)


def reshard_to(x: Tensor, target: Layout) -> DistTensor:
    """`reshard`, to a layout whose nested splits may be in any order."""
    mesh = target.mesh
    if Partial("avg") in target.placements and not (x.is_floating_point() or x.is_complex()):
        raise LayoutError(f"an average of {x.dtype} terms is not defined. Use Partial('sum'), or a float dtype.")
    x = _beside(x, mesh)
    if isinstance(x, DistTensor):
        spec, original = x._spec.placed(target), x._local
        local, made = _reshard_local(x, original, target)
    else:
        if comm.checking():
            require_same(mesh, {"reshard: the plain tensor": summary_of(x)}, _FROM_LOCAL)
        with _torch.dispatch.unobserved():
            strides = torch.empty_like(x, device="meta").stride()
        spec, original = spec_for(target, x.dtype, x.device, strides), x
        made = _made_from_plain(x, spec)
        local = placeholder(x) if spec.coordinate is None else resharder(whole_of(target), target)(x)
    # A view of a larger tensor would keep all of it alive.
    result = wrap(_own_memory(local, original, spec.strides), spec)
    dense = isinstance(x, DistTensor) or (x.stride() == spec.strides and x.storage_offset() == 0)
    result._exposed, result._made = True, made
    result._partial_view = not dense or getattr(x, "_partial_view", False)
    return result


def _beside(x: Tensor, mesh: Any) -> Tensor:
    """Into and out of a pipeline's stage, a tensor goes by way of the stages' own moves."""
    stage = x._spec.stage if isinstance(x, DistTensor) else None
    if stage is not None and stage is not mesh:
        x = stage.move(x, mesh if getattr(mesh, "whole", None) == stage.whole else stage.whole)
    if not hasattr(mesh, "whole") or not (x.process_mesh is not mesh if isinstance(x, DistTensor) else x.grad_fn):
        return x
    if isinstance(x, DistTensor) and not mesh.whole.same_grid(x.process_mesh):
        x = reshard_to(x, Layout.replicated(mesh.whole, x.shape))
    return mesh.move(x, mesh)


def _own_memory(local: Tensor, original: Tensor, global_strides: tuple[int, ...]) -> Tensor:
    """A shard that shares nothing with `original`, its dimensions ordered in memory as the global tensor's are."""
    order = sorted(range(local.ndim), key=lambda dim: -global_strides[dim])
    if not _torch.tensors.shares_storage(local, original) and local.permute(order).is_contiguous():
        return local
    return torch.empty_permuted(local.shape, order, dtype=local.dtype, device=local.device).copy_(local)


def made_from(plain: Tensor, tensor: DistTensor) -> DistTensor:
    """Give `tensor` the fingerprint that a `reshard` of the plain value has."""
    tensor._made = _made_from_plain(plain, tensor._spec)
    return tensor


def _made_from_plain(x: Tensor, spec: Spec) -> int:
    if spec.leaves_ranks_out and not x.is_leaf:
        refuse_lost_gradient("reshard", [x], spec.layout.mesh)
    if spec.peers and (trace := _torch.dispatch.recorder()):
        trace.note_call(spec.peers, 0, [x])
        return 0
    return note_with_plains("reshard", 0, (), (), [x], spec.peers) if spec.peers else 0


def _reshard_local(x: DistTensor, local: Tensor, target: Layout) -> tuple[Tensor, int]:
    """The new shard, and its fingerprint."""
    source, made = x._spec.layout, trail.note("reshard", 0, (x._made, x._writes.last)) if x._spec.peers else 0
    if not source.mesh.same_grid(target.mesh) or source.mesh.parent != target.mesh.parent:
        leaves_sub_mesh, source, target = source.mesh.parent is not None, source.on_parent(), target.on_parent()
        if leaves_sub_mesh:
            name, fix = "reshard: the tensor on each sub-mesh", "To join different values, use ol.from_local."
            if x._spec.peers and x._spec.coordinate is not None:
                compare(x._spec.peers, "reshard", made)
            require_same(source.mesh, {name: summary_of(local)}, fix, {name: source})
            made = 0
    if source.mesh.same_grid(target.mesh):
        with Fingerprinted(made):
            return resharder(Layout(target.mesh, source.shape, source.placements, source.order), target)(local), made
    # The ranks of the new mesh cannot know how the value was made, so its own ranks settle that first.
    if made and comm.rank() in source.mesh.ranks:
        compare(source.mesh.ranks, "reshard", made)
    with Fingerprinted(0):
        local = resharder(source, source.reduced())(local)
        local = CrossMesh(source.reduced(), target.reduced(), comm.rank(), x.device)(local)
        return resharder(target.reduced(), target)(local), 0


def from_local(local: Any, mesh: Mesh, placements: Placements, shape: Any = None) -> DistTensor:
    """Join the ranks' parts into a DistTensor, sharing their memory and their graph. Every rank of the mesh calls it.

    Args:
        local: This rank's plain tensor. Shards must have the sizes that `torch.chunk` gives.
        mesh: The ranks that hold the parts.
        placements: How the parts make up the value, for each mesh dimension.
        shape: The global shape. Only a rank outside the mesh needs it.

    Raises:
        LayoutError: On every rank, if the parts do not fit together.

    >>> ol.from_local(torch.tensor([ol.rank()]), ol.init_mesh(dp=2), [ol.Shard(0)]).full_tensor()
    tensor([0, 1])
    """
    if isinstance(local, DistTensor):
        raise LayoutError("from_local takes this rank's plain part, not a DistTensor. Use ol.reshard.")
    local, placed = as_tensor(local), read_placements(mesh, placements)
    require_in_job(mesh)
    if comm.rank() not in mesh.ranks:
        if shape is None:
            raise LayoutError(f"from_local: rank {comm.rank()} is outside {mesh}, and cannot learn the shape. Give it.")
        meta = torch.empty(tuple(shape), dtype=local.dtype, device="meta", requires_grad=local.requires_grad)
        return wrap(meta, spec_for(Layout.parse(mesh, shape, placed), local.dtype, local.device))
    layout, strides, made = _joined_layout(local, mesh, placed, None if shape is None else list(shape))
    spec = spec_for(layout, local.dtype, local.device, strides)
    if spec.has_replicas:
        name, fix = "from_local: the replicated part", "Use Shard or Partial for parts that differ."
        require_same(mesh, {name: _known_of(local)}, fix, {name: layout})
        if spec.peers and sketches.is_sketched(local):
            piece = [0 if at == REPLICATE else i for i, at in zip(spec.coordinate or (), placed, strict=True)]
            sketches.note(
                hash((made, *piece)),
                spec.peers,
                [local],
                lambda ranks: f"{name} differs between {name_ranks(ranks)}. {fix}",
            )
            comm.group_of(mesh.ranks).compare_sketches(local.device)
    for axis, placement in enumerate(placed):
        if isinstance(placement, Partial) and placement.op != "sum" and local.requires_grad:
            line = comm.group_of(mesh.line(axis, mesh.coordinate(comm.rank()) or ()))
            local = _torch.autograd.native_apply(_PartialShare)(local, placement.op, line)
    if local.grad_fn is not None and len(mesh.ranks) > 1:
        for observer in observers.on_from_local:
            observer(local, comm.group_of(mesh.ranks))
    note_users_shard(local)
    result = wrap(local, spec)
    result._exposed, result._made = True, made
    return result


def _joined_layout(local: Tensor, mesh: Mesh, placements: tuple, shape: list[int] | None) -> tuple[Layout, tuple, int]:
    """With the strides and the fingerprint. Decided from what all ranks report, so that all raise the same error."""
    kind = f"{local.dtype}, {local.ndim} dimensions, requires_grad={local.requires_grad}, {list(placements)}, {shape=}"
    reports = comm.group_of(mesh.ranks).gather_json([kind, list(local.shape), local.stride(), next(_joins)])
    for rank, (theirs, *_) in zip(mesh.ranks, reports, strict=True):
        if theirs != reports[0][0]:
            raise LayoutError(
                f"from_local: rank {mesh.ranks[0]} has {reports[0][0]}, but rank {rank} has {theirs}. Make them agree."
            )
    shapes = {mesh.coordinate(rank) or (): tuple(each[1]) for rank, each in zip(mesh.ranks, reports, strict=True)}
    if shape is None:
        shape = []
        for dim in range(local.ndim):
            splits = [isinstance(p, Shard) and p.dim in (dim, dim - local.ndim) for p in placements]
            distinct = [at for at in shapes if not any(i and not split for i, split in zip(at, splits, strict=True))]
            shape.append(sum(shapes[at][dim] for at in distinct))
    layout = Layout.parse(mesh, shape, placements)
    expected = [layout.local_shape(at) for at in shapes]
    if expected != list(shapes.values()):
        raise LayoutError(
            f"from_local: ranks {mesh.process_ids} have parts of shapes {[list(s) for s in shapes.values()]}, but "
            f"{list(placements)} of shape {shape} needs {[list(s) for s in expected]}. Split as torch.chunk does, "
            "with equal sizes along the other dimensions."
        )
    # The first rank has the fullest shard. A broadcast dimension or one of a single element shows no order.
    _, sizes, steps, count = reports[0]
    ordered = [dim for dim in range(local.ndim) if sizes[dim] > 1 and steps[dim]]
    by_step = iter(sorted(ordered, key=lambda dim: -steps[dim]))
    order = [next(by_step) if dim in ordered else dim for dim in range(local.ndim)]
    strides = contiguous_strides(tuple(shape[dim] for dim in order))
    strides = tuple(strides[order.index(dim)] for dim in range(local.ndim))
    return layout, strides, trail.note("from_local", count, ())


class _PartialShare(torch.autograd.Function):
    """Gives each rank's partial average, maximum or minimum its share of the value's gradient."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, op: str, line: comm.Group) -> Tensor:
        ctx.op, ctx.line = op, line
        ctx.save_for_backward(local)
        return local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.op == "avg":
            return grad / ctx.line.size, None, None
        local = ctx.saved_tensors[0].detach()
        wins = (local == ctx.line.summed(local, ctx.op)).to(grad.dtype)
        return grad * wins / ctx.line.summed(wins).clamp(min=1), None, None


def _new(cls: type, data: Any, dist_attr: DistAttr) -> DistTensor:
    if not isinstance(dist_attr, DistAttr):
        raise LayoutError(f"dist_attr is {dist_attr!r}. Give an ol.DistAttr, or use ol.shard_tensor.")
    data = as_tensor(data)
    if len(dist_attr.dims_mapping) != data.ndim:
        raise LayoutError(
            f"sharding_specs {dist_attr.sharding_specs} does not fit a tensor of shape {list(data.shape)}. "
            f"Give {data.ndim} entries, with None for a dimension that is not split."
        )
    return shard_tensor(data, dist_attr.process_mesh, dist_attr.placements)


@mesh_may_override
def redistribute(
    self: DistTensor,
    device_mesh: Any = None,
    placements: Any = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
) -> DistTensor:
    """`ol.reshard` under DTensor's name. Every rank of the mesh calls it.

    Args:
        device_mesh: The result's mesh, by default this tensor's.
        placements: The result's placements.
        async_op: Ignored: the reshard is finished on return.
        forward_dtype: A dtype to cast to first.
        backward_dtype: Ignored: the gradient travels in `forward_dtype`.
    """
    if placements is None:
        raise LayoutError("redistribute: give placements, one for each mesh dimension.")
    tensor = self if forward_dtype is None else self.to(forward_dtype)
    return reshard(tensor, device_mesh or self.process_mesh, placements)


DistTensor.__new__ = staticmethod(_new)  # type: ignore[assignment]
DistTensor.redistribute = redistribute
