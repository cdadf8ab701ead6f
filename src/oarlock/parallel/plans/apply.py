"""The module hooks by which a model follows a plan: they shard its inputs, and give dispatch its placement hints.

Pickled models hold these hooks, so their names and fields are a stored format: see `_util/moved.py`.
"""

import inspect
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

from torch import Tensor, nn

from oarlock import _torch, comm
from oarlock._torch.patches.dynamo import calls_compiled, left_out_of_graphs
from oarlock.errors import OarlockError, PlanError
from oarlock.layout import Layout, Mesh, Placement, Shard
from oarlock.layout.layout import read_placements
from oarlock.parallel.plans.plan import Plan
from oarlock.tensor import DistTensor, views
from oarlock.tensor.creation import reshard_to
from oarlock.tensor.dispatch import hooks
from oarlock.tensor.local import layout_of, shard_of, wrap_borrowed
from oarlock.tensor.operands import is_dense
from oarlock.tensor.spec import spec_for

Change = Callable[[str, Tensor], Any]


def argument_names(model: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def map_inputs(
    change: Change, names: list[str], args: tuple, kwargs: dict[str, Any], copies: list | None = None
) -> tuple[tuple, dict[str, Any]]:
    """Change each tensor among a call's arguments, given its name, which is the same by position and by keyword.

    `copies` receives each container that had to be copied for that, with its copy.
    """
    named = [(names[i] if i < len(names) else str(i), value) for i, value in enumerate(args)] + list(kwargs.items())
    values = [_torch.tree.map_named(change, name, value, copies) for name, value in named]
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


def is_placeable(tensor: Tensor) -> bool:
    """Scalars stay as they are, since models use them as numbers."""
    ordinary = type(tensor) in (Tensor, nn.Parameter, DistTensor) or _torch.compiler.is_fake(tensor)
    return ordinary and is_dense(tensor) and tensor.ndim > 0 and not _torch.dispatch.is_transformed(tensor)


class _Hook:
    """Hooks are objects, so that a model which has them can be copied and pickled."""


class _PlaceInputs(_Hook):
    def __init__(self, names: list[str], mesh: Mesh, inputs: dict[str, tuple[Placement, ...]]) -> None:
        self.names, self.mesh, self.inputs = names, mesh, inputs
        self.calls: dict[int, list[tuple[list, list]]] = {}
        """For each thread, and each call that is running: the tensors that were copied, and the containers."""

    def __call__(self, model: object, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        placed: dict[tuple, Any] = {}
        tensors: list[tuple[Tensor, DistTensor, tuple]] = []
        containers: list[tuple[Any, Any]] = []
        self.calls.setdefault(get_ident(), []).append((tensors, containers))

        def place(name: str, tensor: Tensor) -> Tensor:
            if (placements := self.inputs.get(name)) is None or not is_placeable(tensor):
                return tensor
            # Attention takes another path if its query is its key.
            if (key := (id(tensor), placements)) not in placed:
                copied = placed[key] = self._place(tensor, placements)
                if copied is not tensor:
                    tensors.append((tensor, copied, views.stamp_of(copied)))
            return placed[key]

        return map_inputs(place, self.names, args, kwargs, containers)

    def write_back(self) -> None:
        """What the model wrote to the copies of its arguments reaches the caller's."""
        tensors, containers = (self.calls.get(get_ident()) or [([], [])]).pop()
        for tensor, copied, stamp in tensors:
            if shard_of(copied) is not tensor and views.stamp_of(copied) != stamp:
                tensor.copy_(copied)
        originals = {id(copied): own for own, copied, *_ in (*tensors, *containers)}
        for container, copied in containers:
            _torch.tree.write_back(copied, container, lambda item: originals.get(id(item), item))

    def _target(self, tensor: Tensor, placements: tuple[Placement, ...]) -> Layout:
        whole = Layout.replicated(self.mesh, tensor.shape)
        # A last, short batch, or a single prompt, may have fewer rows than there are ranks.
        return hooks.fitted(whole, placements) or whole

    def _place(self, tensor: Tensor, placements: tuple[Placement, ...]) -> Any:
        target = self._target(tensor, placements)
        if isinstance(tensor, DistTensor):
            stays = layout_of(tensor) == target or not tensor.process_mesh.same_grid(self.mesh)
            return tensor if stays else reshard_to(tensor, target)
        if not target.is_whole or comm.rank() not in self.mesh.ranks:
            return reshard_to(tensor, target)
        # It shares its memory, so that a write to it reaches the caller's tensor.
        return wrap_borrowed(tensor, spec_for(target, tensor.dtype, tensor.device, tensor.stride()))


class _PlaceExactly(_PlaceInputs):
    def _target(self, tensor: Tensor, placements: tuple[Placement, ...]) -> Layout:
        return Layout(self.mesh, tuple(tensor.shape), placements)


@calls_compiled
def call_placed(
    forward: Callable[..., Any],
    names: list[str],
    mesh: Mesh,
    inputs: dict[str, tuple[Placement, ...]],
    args: tuple,
    kwargs: dict[str, Any],
) -> Any:
    """One call, with the arguments that `inputs` names in these placements, even if that leaves a rank nothing."""
    placer = _PlaceExactly(names, mesh, inputs)
    args, kwargs = placer(forward, args, kwargs)
    try:
        return forward(*args, **kwargs)
    finally:
        placer.write_back()


class _WriteBack(_Hook):
    def __init__(self, placer: _PlaceInputs) -> None:
        self.placer = placer

    def __call__(self, model: nn.Module, args: tuple, output: Any) -> None:
        self.placer.write_back()


@left_out_of_graphs
class _Enter(_Hook):
    def __init__(self, hints: hooks.Hints) -> None:
        self.hints = hints

    def __setstate__(self, state: dict[str, Any]) -> None:
        (self.hints,) = state.values()  # 0.1.0 stored it under another name

    def __call__(self, module: nn.Module, args: tuple) -> None:
        hooks.enter(module, self.hints)


@left_out_of_graphs
class _Leave(_Hook):
    def __call__(self, module: nn.Module, args: tuple, output: Any) -> None:
        hooks.leave(module)


def prepare(model: nn.Module, mesh: Mesh, plan: Plan) -> Callable[[], None]:
    """Check the plan's inputs and moves, and return the function that makes the model follow them."""
    inputs = {name: _read(mesh, f"input {name}", placements) for name, placements in plan.inputs.items()}
    modules = dict(model.named_modules())
    hints: dict[nn.Module, dict[tuple[str, int], hooks.PlacementHint]] = {}
    for site, operands in plan.moves.items():
        hint = hooks.hint_for(tuple(_read(mesh, str(site), placements) for placements in operands))
        hints.setdefault(modules[site.module], {})[site.op, site.call] = hint
    for name, placements in inputs.items():
        if any(isinstance(p, Shard) and p.dim < 0 for p in placements):
            raise PlanError(f"the plan's entry for input {name} is {list(placements)}. Count its dimensions from 0.")

    def install() -> None:
        forget(model)
        if inputs:
            placer = _PlaceInputs(argument_names(model), mesh, inputs)
            model.register_forward_pre_hook(placer, with_kwargs=True)
            model.register_forward_hook(_WriteBack(placer), always_call=True)
        for module in dict.fromkeys(m for overridden in hints for m in (overridden, *_callees(overridden))):
            module.register_forward_pre_hook(_Enter(hints.get(module, {})), prepend=True)
            module.register_forward_hook(_Leave(), always_call=True)

    return install


def forget(model: nn.Module) -> None:
    """Undo an earlier plan's hooks."""
    for module in model.modules():
        _torch.modules.drop_forward_hooks(module, lambda hook: isinstance(hook, _Hook))


def _read(mesh: Mesh, entry: str, placements: Any) -> tuple[Placement, ...]:
    try:
        return read_placements(mesh, placements)
    except OarlockError as error:
        raise PlanError(f"the plan's entry for {entry}: {error}") from None


def _callees(module: nn.Module) -> Iterator[nn.Module]:
    """The nearest submodules that can be called, which a `ModuleList` cannot."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _callees(child)
        else:
            yield child
