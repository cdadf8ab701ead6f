"""The `forward` of a parallelized model: it lays out parameters that have been waiting, and splits the batch.

It is an attribute and not a hook, since wrappers such as peft's call `forward` itself.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import _torch, comm
from oarlock._torch import training
from oarlock._torch.patches.dynamo import calls_compiled
from oarlock._util.progress import progress
from oarlock.parallel.auto import data_parallel, weights
from oarlock.parallel.auto.roles import Parallelism, note_parallelism, say
from oarlock.parallel.auto.wrapping import ForwardWrapper
from oarlock.parallel.dry_run.run import Example, graph_of
from oarlock.parallel.pipeline import placing
from oarlock.parallel.plans import apply
from oarlock.tensor import DistTensor
from oarlock.tensor.dispatch import hooks
from oarlock.tensor.local import shard_of

_checked: set[int] = set()
"""The ids of the forwards whose models have nothing waiting. Forgetting one only costs another look."""
_watched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
"""Their modules. Others do not count, since slicing a list of layers makes a module in each call."""
training.on_model_changed(lambda module: _checked.clear() if id(module) in _watched else None)


@dataclass
class _Shared:
    """By the forwards of one model."""

    may_move: bool = True
    has_told: bool = False


def install(model: nn.Module, parallelism: Parallelism) -> None:
    shared = _Shared()
    for module in _entrances(model):
        note_parallelism(module, parallelism)
        own = vars(module).get("forward")
        vars(module)["forward"] = Forward(module, parallelism, own.own if isinstance(own, Forward) else own, shared)
    _checked.clear()


def _rebind(module: nn.Module) -> None:
    """After `copy.copy`, the forward would still run on the original's attributes."""
    forward = vars(module).get("forward")
    if isinstance(forward, Forward) and vars(forward).get("module", module) is not module:
        vars(module)["forward"] = Forward(module, forward.parallelism, forward.own, forward.shared)


training.on_module_copied(_rebind)


def _entrances(model: nn.Module) -> Iterator[nn.Module]:
    """The model, and those that it only wraps. `generate` and `merge_and_unload` of a wrapper go straight to them."""
    count = len(list(model.parameters()))
    yield model
    for child in model.children():
        is_layer = next(child.children(), None) is None
        if not is_layer and type(child).forward is not nn.Module.forward and 0 < count == len(list(child.parameters())):
            yield from _entrances(child)


class Forward(ForwardWrapper):
    def __init__(
        self, module: nn.Module, parallelism: Parallelism, own: Callable[..., Any] | None, shared: _Shared
    ) -> None:
        self.module, self.parallelism, self.own, self.shared = module, parallelism, own, shared
        self.names = apply.argument_names(module)

    def __deepcopy__(self, memo: dict) -> "Forward":
        _checked.discard(id(copied := super().__deepcopy__(memo)))
        return copied

    @calls_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mesh, first = self.parallelism.mesh, next(self.module.parameters(), None)
        if (stage := placing.stage_of(first)) is not None and stage.whole.same_grid(mesh):
            return placing.call_model(self.module, functools.partial(self._call, first, args, kwargs))
        if isinstance(first, DistTensor) and not first.process_mesh.same_grid(mesh):  # as while it is planned for
            return self.__wrapped__(*args, **kwargs)
        return self._call(first, args, kwargs)

    @calls_compiled
    def _call(self, first: Tensor | None, args: tuple, kwargs: dict[str, Any]) -> Any:
        mesh = self.parallelism.mesh
        if first is not None and first.device.type not in ("cpu", "meta"):
            args, kwargs = data_parallel.on_device(first.device, self.names, args, kwargs)
        if comm.world_size() == 1:
            return self.__wrapped__(*args, **kwargs)
        tensors = data_parallel.tensors_of(self.names, args, kwargs)
        is_real = hooks.observer() is None and not _torch.dispatch.is_recorded()
        if is_real and self.shared.may_move and id(self) not in _checked:
            self._settle(Example(args, kwargs), list(tensors.values()))
        inputs, idle = data_parallel.split_batch(self.parallelism, tensors)
        if idle and is_real and torch.is_grad_enabled() and not self.shared.has_told:
            self.shared.has_told = True
            say(mesh, idle)
        if not inputs:
            return self.__wrapped__(*args, **kwargs)
        return apply.call_placed(self.__wrapped__, self.names, mesh, inputs, args, kwargs)

    def _settle(self, call: Example, tensors: list[Tensor]) -> None:
        mesh = self.parallelism.mesh
        if not all(isinstance(parameter, nn.Parameter) for parameter in self.module.parameters()):
            return  # `functional_call` has swapped them
        if waiting := weights.waiting(self.module):
            # No graph can follow a parameter that moves, and this one's backward may come after any later call.
            leaves = {id(_torch.autograd.leaf_of(node)) for node in graph_of(tensors)}
            if any(id(shard_of(parameter)) in leaves for parameter in waiting):
                self.shared.may_move = False
                return
            with torch.inference_mode(False), progress("planning", first=comm.rank() == mesh.ranks[0]):
                found = weights.Weights(self.module, call, is_call=True)
                layouts = placing.on_stages(found.layouts(mesh), mesh, placing.cut_of(self.module))
                found.lay_out(self.parallelism, layouts)
        if placing.stage_of(next(self.module.parameters(), None)):
            with torch.inference_mode(False):
                placing.place_statistics(self.module)
        _watched.update((id(module), module) for module in self.module.modules())
        _checked.add(id(self))
