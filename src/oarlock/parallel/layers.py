"""Turn a model's parameters into DistTensors by a plan, leaving its code as it is."""

import itertools
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from oarlock import _torch, comm
from oarlock.errors import LayoutError, UnsupportedError
from oarlock.layout import Layout, Mesh
from oarlock.parallel import meta_buffers
from oarlock.parallel.plans import apply
from oarlock.parallel.plans.patterns import Patterns, asked_layouts
from oarlock.parallel.plans.plan import Plan, layouts_of
from oarlock.tensor import DistTensor, is_dist, reshard
from oarlock.tensor.dispatch import hooks as steering
from oarlock.tensor.mesh import require_in_job
from oarlock.tensor.replica_check import checksum_of, require_same, share_random_state

Model = TypeVar("Model", bound=nn.Module)

CHECKED_CALLS = 3


def shard_layer(model: Model, mesh: Mesh, plan: Plan | Patterns | None = None) -> Model:
    """Shard `model` in place, and return it. Every rank gets the first rank's weights, buffers and random state.

    `plan` comes from `ol.plan`; or maps `fnmatch` patterns over parameter names to placements, the first match winning;
    or is a function `(name, parameter) -> placements or None`. The rest are replicated, and tied parameters stay tied.
    """
    if not isinstance(model, nn.Module):
        raise LayoutError(f"shard_layer takes an nn.Module, not a {type(model).__name__}. For a tensor, shard_tensor.")
    layouts = _layouts(model, mesh, {} if plan is None else plan)
    follow = apply.prepare(model, mesh, plan) if isinstance(plan, Plan) else None
    require_in_job(mesh)
    state = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    _require_separate(state)
    summary = {f"shard_layer: {name}": f"{t.dtype}{list(t.shape)} {layouts.get(t, '')}" for name, t in state.items()}
    if isinstance(plan, Plan):
        steps = zlib.crc32(repr((sorted(plan.inputs.items()), sorted(plan.moves.items()))).encode())
        summary["shard_layer: the checksum of the plan's inputs and moves"] = f"{steps:08x}"
    require_same(mesh, summary, "Build the same model, and give the same plan, on every rank.")
    if comm.rank() in mesh.ranks:
        for tensor in state.values():
            if not isinstance(tensor, DistTensor) and not tensor.is_meta:
                comm.group_of(mesh.ranks).broadcast_(tensor.detach(), 0)
    share_random_state(mesh)
    meta_buffers.note(model)
    for parameter, layout in layouts.items():
        _become(parameter, reshard(parameter.detach(), mesh, layout.placements))
    if len(mesh.ranks) > 1:
        model.register_forward_pre_hook(_InputCheck(mesh), with_kwargs=True)
    if follow is not None:
        follow()
    return model


def _layouts(model: nn.Module, mesh: Mesh, plan: Plan | Patterns) -> dict[Tensor, Layout]:
    """Everything is checked here, before the model is touched."""
    asked = asked_layouts("shard_layer", model, mesh, {} if isinstance(plan, Plan) else plan)
    # What was sharded earlier, with a submodule, stays as it is unless the plan names it.
    rest = {p: Layout.parse(mesh, p.shape, {}) for p in model.parameters() if not isinstance(p, DistTensor)}
    return rest | (layouts_of(plan, model, mesh) if isinstance(plan, Plan) else asked)


def _require_separate(state: dict[str, Tensor]) -> None:
    """Each parameter gets memory of its own, which would quietly untie two that share some."""
    spans = sorted(
        (t.data_ptr(), t.data_ptr() + t.nbytes, name)
        for name, t in state.items()
        if not isinstance(t, DistTensor) and not t.is_meta and t.layout == torch.strided and t.numel()
    )
    for (_, end, first), (start, _, second) in itertools.pairwise(spans):
        if start < end and any(isinstance(state[name], nn.Parameter) for name in (first, second)):
            raise LayoutError(
                f"shard_layer: {first} and {second} share memory, but are different objects. "
                "Tie them by assigning one parameter to both names, and transpose it in forward if need be."
            )


def _refuse_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Its reducer reads parameters' memory and autograd nodes directly, and would crash the process on a shell."""
    if isinstance(parent, DistributedDataParallel) and child is not None and any(map(is_dist, child.parameters())):
        raise UnsupportedError(
            "DistributedDataParallel cannot wrap a sharded model, and is not needed. Call ol.shard_layer with a mesh "
            "that has a data-parallel dimension, and split the batches with ol.shard_dataloader."
        )


_torch.patches.on_submodule_assigned(_refuse_ddp)


def _become(parameter: Any, value: DistTensor) -> None:
    """Change the object itself, so that ties, and an optimizer made earlier, see the sharded parameter."""
    value.requires_grad_(parameter.requires_grad)
    value.grad = parameter.grad
    hooks, accumulate_hooks = _torch.autograd.hooks_of(parameter)
    attributes = parameter._attributes() if isinstance(parameter, DistTensor) else dict(vars(parameter))
    _torch.tensors.swap_contents(parameter, value)
    parameter.__class__, parameter.__dict__ = DistTensor, {**attributes, **vars(value)}
    _torch.tensors.mark_parameter(parameter)
    for hook in hooks:
        parameter.register_hook(hook)
    for hook in accumulate_hooks:
        parameter.register_post_accumulate_grad_hook(hook)


class _InputCheck:
    """Catches the commonest mistake, a data loader that gives each rank its own batch, on a model's first calls."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.calls = mesh, 0

    def __call__(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if self.calls >= CHECKED_CALLS or steering.observer() is not None:
            return
        self.calls += 1
        own = {
            f"{type(model).__name__}: the plain input {name!r}{f' (tensor {i})' * bool(i)}": checksum_of(tensor)
            for name, value in (*enumerate(args), *kwargs.items())
            for i, tensor in enumerate(_torch.tree.leaves(dict(value) if isinstance(value, Mapping) else value))
            if isinstance(tensor, Tensor)
            and not isinstance(tensor, DistTensor)
            and not _torch.dispatch.is_transformed(tensor)
        }
        fix = (
            "A plain tensor counts as replicated, so every rank must pass the same one. To split batches, load the "
            "same data on every rank, with no DistributedSampler, and wrap the loader with ol.shard_dataloader."
        )
        require_same(self.mesh, own, fix)
