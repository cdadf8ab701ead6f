"""Data and tensor parallelism: turn a model's parameters into DistTensors by a plan, leaving its code as it is."""

import itertools
import zlib
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from oarlock import _torch, comm
from oarlock.errors import LayoutError, UnsupportedError
from oarlock.layout import Layout, Mesh
from oarlock.parallel import experts, meta_writes
from oarlock.parallel.devices import sharded_models
from oarlock.parallel.plans import apply
from oarlock.parallel.plans.patterns import Patterns, asked_layouts
from oarlock.parallel.plans.plan import Plan, layouts_of
from oarlock.parallel.stale_aliases import Aliases
from oarlock.tensor import DistTensor, is_dist, reshard
from oarlock.tensor.creation import made_from
from oarlock.tensor.generators import is_seeded_by_rank, share_random_state
from oarlock.tensor.local import become, wrap_borrowed, wrap_exposed
from oarlock.tensor.mesh import require_in_job
from oarlock.tensor.operands import is_dense
from oarlock.tensor.replica_check import checksum_of, require_same
from oarlock.tensor.spec import spec_for

Model = TypeVar("Model", bound=nn.Module)


def shard_layer(model: Model, mesh: Mesh, plan: Plan | Patterns | None = None) -> Model:
    """Turn the parameters of `model` into DistTensors, in place, and return it. Every rank of the mesh calls it.

    All get the first rank's weights and buffers, and its random state unless each was given a seed of its own.
    Tied parameters stay tied, and buffers stay plain.

    Args:
        model: The same module on every rank. It may be on the meta device.
        mesh: The ranks to shard over.
        plan: A `Plan` from `ol.plan`; or a dict from `fnmatch` patterns over parameter names to placements, the first
            match winning; or a function `(name, parameter) -> placements or None`. Other parameters are replicated.

    Raises:
        LayoutError: The plan does not fit the model or the mesh. The model is then unchanged.
        UnsupportedError: A parameter is of a subclass of `nn.Parameter`.
        CommError: The ranks' models or plans differ.

    Example:
        >>> model = ol.shard_layer(nn.Linear(4, 6), ol.init_mesh(tp=2), {"weight": {"tp": ol.Shard(0)}})
        >>> model.weight.to_local().shape, model.bias.placements
        (torch.Size([3, 4]), [Replicate()])
    """
    if not isinstance(model, nn.Module):
        raise LayoutError(f"shard_layer takes an nn.Module, not a {type(model).__name__}. For a tensor, shard_tensor.")
    require_plain_parameters("shard_layer", model)
    layouts = _layouts(model, mesh, {} if plan is None else plan)
    follow = apply.prepare(model, mesh, plan) if isinstance(plan, Plan) else None
    require_in_job(mesh)
    state = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    _require_separate(state)
    summary = {f"shard_layer: {name}": _summary(tensor, layouts) for name, tensor in state.items()}
    if isinstance(plan, Plan):
        steps = zlib.crc32(repr((sorted(plan.inputs.items()), sorted(plan.moves.items()))).encode())
        summary["shard_layer: the checksum of the plan's inputs and moves"] = f"{steps:08x}"
    require_same(mesh, summary, "Build the same model, and give the same plan, on every rank.")
    if comm.rank() in mesh.ranks:
        for tensor in state.values():
            if not isinstance(tensor, DistTensor) and not tensor.is_meta and is_dense(tensor):
                comm.group_of(mesh.ranks).broadcast_(tensor.detach(), 0)
    if not is_seeded_by_rank(mesh):
        share_random_state(mesh)
    meta_writes.note(model)
    experts.adopt(model)
    _shard_parameters(layouts)
    if follow is not None:
        follow()
    sharded_models.add(model)
    return model


def _layouts(model: nn.Module, mesh: Mesh, plan: Plan | Patterns) -> dict[Tensor, Layout]:
    """Everything is checked here, before the model is touched."""
    asked = asked_layouts("shard_layer", model, mesh, {} if isinstance(plan, Plan) else plan)
    # What was sharded earlier, with a submodule, stays as it is unless the plan names it.
    replicated = {p: Layout.parse(mesh, p.shape, {}) for p in model.parameters() if not isinstance(p, DistTensor)}
    layouts = replicated | (layouts_of(plan, model, mesh) if isinstance(plan, Plan) else asked)
    return {p: layout for p, layout in layouts.items() if _torch.optim.owner_of_stand_in(p) is None}


def _summary(tensor: Tensor, layouts: dict[Tensor, Layout]) -> str:
    """A sparse or nested buffer is not broadcast, so its values are compared."""
    return f"{tensor.dtype}{list(tensor.shape)} {layouts.get(tensor, '')}" if is_dense(tensor) else checksum_of(tensor)


def _shard_parameters(layouts: dict[Tensor, Layout]) -> None:
    moving = {parameter for parameter, layout in layouts.items() if not _keeps_memory(parameter, layout)}
    aliases = Aliases.of(moving)
    for parameter, layout in layouts.items():
        data = parameter.detach()
        if parameter in moving:
            become(parameter, reshard(data, layout.mesh, layout.placements))
            aliases.redirect(parameter)
        else:
            spec = spec_for(layout, data.dtype, data.device, data.stride())
            replica = (wrap_exposed if spec.is_compact(data) else wrap_borrowed)(data, spec)
            become(parameter, made_from(data, replica))


def _keeps_memory(parameter: Tensor, layout: Layout) -> bool:
    """A replica stays where it is, so that whatever aliases it goes on doing so. Ranks must not share memory."""
    if type(parameter) is not nn.Parameter or not layout.is_whole or comm.rank() not in layout.mesh.ranks:
        return False
    if parameter.is_meta or parameter.is_inference() or (parameter.is_cpu and parameter.is_shared()):
        return False
    return parameter.stride() == torch.empty_like(parameter, device="meta").stride()


def require_plain_parameters(caller: str, model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and (module is model or list(module.parameters())):
            raise UnsupportedError(
                f"{caller}: {name or 'the model'} is a TorchScript module, which keeps its parameters out of our "
                "reach. Shard the module as it was before torch.jit.script or torch.jit.trace."
            )
    for name, parameter in model.named_parameters():
        kind = type(parameter)
        if nn.parameter.is_lazy(parameter):
            raise LayoutError(f"{caller}: {name} has no shape yet. Run the model once before it is sharded.")
        if kind is not nn.Parameter and issubclass(kind, nn.Parameter):
            raise UnsupportedError(
                f"{caller}: {name} is a {kind.__name__}, and as a DistTensor it would lose that class. "
                "Use an nn.Parameter. Attributes that you set on it are kept."
            )
        if not is_dense(parameter):
            raise LayoutError(f"{caller}: {name} is not dense. Call to_dense() on it, or make it a buffer.")


def _require_separate(state: dict[str, Tensor]) -> None:
    """Each parameter gets memory of its own, which would quietly untie two that share some."""
    spans = sorted(
        (t.data_ptr(), t.data_ptr() + t.nbytes, name)
        for name, t in state.items()
        if not isinstance(t, DistTensor) and not t.is_meta and is_dense(t) and t.numel()
    )
    for (_, end, first), (start, _, second) in itertools.pairwise(spans):
        if start < end and any(isinstance(state[name], nn.Parameter) for name in (first, second)):
            raise LayoutError(
                f"shard_layer: {first} and {second} share memory, but are different objects. "
                "Tie them by assigning one parameter to both names, and transpose it in forward if need be."
            )


def _refuse_ddp(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Its reducer reads parameters' memory and autograd nodes directly, and would crash the process on a DistTensor."""
    if isinstance(parent, DistributedDataParallel) and child is not None and any(map(is_dist, child.parameters())):
        raise UnsupportedError(
            "DistributedDataParallel cannot wrap a sharded model, and is not needed. Call ol.shard_layer with a mesh "
            "that has a data-parallel dimension, and split the batches with ol.shard_dataloader."
        )


_torch.patches.on_submodule_assigned(_refuse_ddp)


class _InputCheck:
    """A hook that the models pickled by version 0.1 name. Fingerprints do its work."""

    def __call__(self, *_: object) -> None:
        return None
