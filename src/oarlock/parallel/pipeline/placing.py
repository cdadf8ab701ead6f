"""Put a model's weights on the stages of a cut, and have each stage fetch its inputs."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from oarlock import _torch
from oarlock._torch import training
from oarlock.layout import Layout, Mesh
from oarlock.parallel.pipeline import changes
from oarlock.parallel.pipeline.cutting import Cut, with_neighbours
from oarlock.parallel.pipeline.schedules import owner
from oarlock.tensor.creation import reshard_to
from oarlock.tensor.local import spec_or_none
from oarlock.tensor.stages.flow import current
from oarlock.tensor.stages.mesh import StageMesh, stage_mesh
from oarlock.tensor.stages.moves import copy_of, layout_on, shared

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Entrance:
    """The hook of a module that begins a stage. Without it, each use of the residual stream would fetch that anew."""

    def __init__(self, mesh: StageMesh, stages: int, schedule: str | None) -> None:
        """`schedule` is the model's default, if memory decided on one."""
        self.mesh, self.stages, self.schedule = mesh, stages, schedule
        self.learned: dict[Any, Any] = {}
        """What schedules have found out about the model's programs."""

    def __call__(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        current.flow.entering(self, module.training)
        copies: dict[int, Any] = {}

        def fetch(value: Any) -> Any:
            stage = stage_of(value)
            if stage is None or stage.whole != self.mesh.whole or isinstance(value, nn.Parameter):
                return value
            if id(value) not in copies:
                copies[id(value)] = copy_of(value, self.mesh)
            return copies[id(value)]

        # What lies in a container stays, since the module may write to that. It is fetched where it is used.
        return tuple(map(fetch, args)), {name: fetch(value) for name, value in kwargs.items()}


def stage_of(value: Any) -> StageMesh | None:
    spec = spec_or_none(value)
    return None if spec is None else spec.stage


def starts_of(model: nn.Module) -> tuple[str, ...]:
    """The modules that begin the model's stages after the first."""
    hooks = [(hook, name) for name, module in model.named_modules() for hook in _torch.modules.forward_hooks(module)]
    entrances = [(hook.mesh.index, name) for hook, name in hooks if isinstance(hook, Entrance)]
    return tuple(name for _, name in sorted(entrances))


def cut_of(model: nn.Module) -> Cut | None:
    """That of a model which is in stages already, for the parameters that it has been given since."""
    placed: dict[Tensor, int] = {p: stage.index for p in model.parameters() if (stage := stage_of(p))}
    return Cut((), with_neighbours(model, placed)) if placed else None


def _mesh_of(whole: Mesh, stage: int) -> StageMesh:
    return stage_mesh(whole, stage, owner(stage, whole.shape[whole.axis("pp")]))


def on_stages(layouts: Mapping[Tensor, Layout], whole: Mesh, cut: Cut | None) -> Mapping[Tensor, Layout]:
    """The same placements, each on its parameter's stage."""
    if cut is None:
        return layouts
    return {p: layout_on(_mesh_of(whole, cut.stage_of[p]), layout) for p, layout in layouts.items()}


def install(model: nn.Module, whole: Mesh, cut: Cut, schedule: str | None) -> None:
    """After the parameters have been laid out."""
    for stage, name in enumerate(cut.starts, 1):
        entrance = Entrance(_mesh_of(whole, stage), len(cut.starts) + 1, schedule)
        model.get_submodule(name).register_forward_pre_hook(entrance, prepend=True, with_kwargs=True)
    place_statistics(model)
    changes.models[id(model)] = model


def _note_copy(module: nn.Module) -> None:
    """`parallelize` gives a model a `forward` of its own."""
    if "forward" in vars(module) and stage_of(next(module.parameters(), None)):
        changes.models[id(module)] = module


training.on_module_copied(_note_copy)


def place_statistics(model: nn.Module) -> None:
    """As plain tensors, a norm's would go to every stage each time that they change. Meta ones wait for a value."""
    own = None
    for module in model.modules():
        own = next(filter(None, map(stage_of, module.parameters(recurse=False))), own)
        for name, buffer in list(module.named_buffers(recurse=False)):
            if own and name in _STATISTICS and type(buffer) is Tensor and not buffer.is_meta:
                setattr(module, name, reshard_to(buffer, Layout.replicated(own, buffer.shape)))


def call_model(model: nn.Module, forward: Callable[[], Any]) -> Any:
    """The scalars that a model returns go to all stages, so that any one rank may print its loss."""
    flow = current.flow
    flow.calling(model)
    flow.depth += 1
    try:
        result = forward()
    finally:
        flow.depth -= 1
    if flow.depth or _torch.autograd.backward_id() >= 0:
        return result
    scalars = {id(t): t for t in _torch.tree.tensors_in([result]) if stage_of(t) and not t.ndim}
    moved = {key: shared(scalar) for key, scalar in scalars.items()}
    return _torch.tree.map_tensors(lambda t: moved.get(id(t), t), result) if moved else result
