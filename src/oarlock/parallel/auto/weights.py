"""Give a model's parameters their layouts: expert and tensor parallel, then ZeRO, then this rank's device."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import _torch, comm
from oarlock.errors import PlanError
from oarlock.layout import REPLICATE, Layout, Mesh, Placement
from oarlock.layout.layout import read_placements
from oarlock.parallel.auto import data_parallel, picked_rows, tensor_parallel
from oarlock.parallel.auto.roles import Parallelism, size_of
from oarlock.parallel.devices import sharded_models
from oarlock.parallel.dry_run.fake_model import require_traceable
from oarlock.parallel.dry_run.run import CONCRETE_BYTES, Example
from oarlock.parallel.experts import adopt, stacks
from oarlock.parallel.layers import shard_layer
from oarlock.parallel.planner.trace import PARAMETER, Trace
from oarlock.parallel.plans import apply
from oarlock.parallel.zero.following import shard_parameters
from oarlock.parallel.zero.splitting import layout_in_use, setting_of
from oarlock.tensor import DistTensor
from oarlock.tensor.replica_check import require_same

_GUESSED = "_oarlock_guessed"
"""An attribute of a parameter that was split by its shape alone, and waits for the model's first call."""
_PICKS = ("__getitem__", "select", "unbind", "index_select", "split", "chunk")


def waiting(model: nn.Module) -> list[Tensor]:
    """The parameters that have no layout yet, such as an adapter's that came later, or only a guessed one."""
    own = [p for p in model.parameters() if _torch.optim.owner_of_stand_in(p) is None]
    return [p for p in own if isinstance(p, nn.Parameter) and (setting_of(p) is None or _GUESSED in vars(p))]


class Weights:
    """`example` is the caller's. With `is_call`, it is that of a real call, which will raise by itself if it is bad."""

    def __init__(self, model: nn.Module, example: Example | None, is_call: bool = False) -> None:
        self.model, self.example, self.is_call = model, example and _beside(model, example), is_call
        adopt(model)

    @cached_property
    def trace(self) -> Trace | None:
        try:
            require_traceable("parallelize", self.model)
        except PlanError:
            return None
        example = self.example or _dummy_inputs(self.model)
        try:
            return None if example is None else tensor_parallel.trace(self.model, example)
        except PlanError:
            # A large model may have failed only for want of values.
            if self.example is None or self.is_call or sum(p.nbytes for p in self.model.parameters()) > CONCRETE_BYTES:
                return None
            raise

    def layouts(self, mesh: Mesh) -> dict[Tensor, Layout]:
        """Those in which the parameters are to be used. What was sharded earlier stays, unless it was a guess."""
        parameters = [p for p in self.model.parameters() if _torch.optim.owner_of_stand_in(p) is None]
        kept: dict[Tensor, Layout] = {
            p: layout_in_use(p) for p in parameters if isinstance(p, DistTensor) and _GUESSED not in vars(p)
        }
        splits: dict[str, Mapping[Tensor, Placement]] = {}
        if (parts := size_of(mesh, "ep")) > 1:
            splits["ep"] = stacks.split_experts(self.model, parts, self._never_indexed)
        if (parts := size_of(mesh, "tp")) > 1 and len(kept) < len(parameters):
            fixed = stacks.split_inside(self.model, parts)
            fixed |= {p: layout.placements[mesh.axis("tp")] for p, layout in kept.items()}
            splits["tp"] = fixed | tensor_parallel.split_weights(self.model, parts, self.trace, fixed)
        return {p: kept.get(p) or _layout(mesh, p, splits) for p in parameters}

    def _never_indexed(self) -> set[Tensor]:
        if self.trace is None:
            return set()
        picks = [node for node in self.trace.nodes if node.kind.name in _PICKS and node.operands]
        picked = {node.operands[0].storage for node in picks}
        names = {n.site.module for n in self.trace.nodes if n.kind is PARAMETER and n.results[0].storage not in picked}
        return {parameter for name, parameter in self.model.named_parameters() if name in names}

    def lay_out(self, parallelism: Parallelism, layouts: Mapping[Any, Layout]) -> None:
        # One rank alone keeps plain tensors, and so runs as fast as it did.
        if comm.world_size() > 1:
            self._shard(parallelism, layouts)
            picked_rows.install(self.model)
        _move(self.model, comm.device())
        sharded_models.add(self.model)

    def _shard(self, parallelism: Parallelism, layouts: Mapping[Any, Layout]) -> None:
        model, mesh = self.model, parallelism.mesh
        own = {f"parallelize: {n}": f"{p.dtype} {layouts.get(p)}" for n, p in model.named_parameters()}
        fix = "Give every rank the same model and the same arguments."
        require_same(mesh, {"parallelize: the choice": str(parallelism), **own}, fix)
        guessed = [p for p in layouts if not isinstance(p, DistTensor) or _GUESSED in vars(p)]
        if not all(isinstance(p, DistTensor) for p in layouts):
            shard_layer(model, mesh)
        shard_parameters(layouts, parallelism.zero_dims, parallelism.zero)
        is_unsure = size_of(mesh, "ep") > 1 and len(stacks.stacks_of(model)) > len(stacks.routed_stacks(model))
        waits = guessed and (size_of(mesh, "tp") > 1 or is_unsure) and not self.is_call and self.trace is None
        for parameter in guessed:
            vars(parameter).pop(_GUESSED, None)
            vars(parameter).update({_GUESSED: True} if waits else {})


def _layout(mesh: Mesh, parameter: Tensor, splits: Mapping[str, Mapping[Tensor, Placement]]) -> Layout:
    placements = {name: split[parameter] for name, split in splits.items() if parameter in split}
    layout = Layout(mesh, tuple(parameter.shape), read_placements(mesh, placements))
    # Two splits of one dimension may not fit together, and "ep" then gives way.
    return Layout.parse(
        mesh, parameter.shape, placements | {"ep": REPLICATE} if layout.misfit() and "ep" in splits else placements
    )


def _dummy_inputs(model: nn.Module) -> Example | None:
    """The tiny batch that a `transformers` model offers for tracing."""
    inputs = getattr(model, "dummy_inputs", None)
    return _beside(model, Example((), dict(inputs))) if isinstance(inputs, Mapping) else None


def _beside(model: nn.Module, example: Example) -> Example:
    """On the device of the weights, which have not moved yet. To a dry run, the meta device is the CPU."""
    device, names = next((p.device for p in model.parameters()), torch.device("cpu")), apply.argument_names(model)
    if device.type not in ("cpu", "meta"):
        return Example(*data_parallel.on_device(device, names, *example))
    moved: dict[int, Tensor] = {}

    def to_host(name: str, tensor: Tensor) -> Tensor:
        return tensor if tensor.device.type in ("cpu", "meta") else moved.setdefault(id(tensor), tensor.cpu())

    return Example(*apply.map_inputs(to_host, names, *example))


def _move(model: nn.Module, device: torch.device) -> None:
    """Only now, when each rank is left with its shards. What is on the meta device stays there."""
    if device.type != "cpu" and any(t.is_cpu for t in (*model.parameters(), *model.buffers())):
        model._apply(lambda tensor: tensor.to(device) if tensor.is_cpu else tensor)
