"""Under a schedule, spare dispatch for modules that have been seen to do nothing but return.

Such a module leaves no tensor behind, changes no Python state, draws no random number, moves no value and applies no
custom Function. Other stages pass it over, and a stage of one rank runs it on plain tensors. Its results get a
fingerprint made from its arguments alone, on every rank. So each may do either or not, as it likes, and one that missed
an effect after all would disagree with the owner. Owners compare the true fingerprints among themselves.
"""

import functools
import operator
import random
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from oarlock import _torch
from oarlock._torch import training
from oarlock._torch.tree import map_tensors, replace_tensors, tensors_in
from oarlock.comm.pairing import trail
from oarlock.comm.pairing.signature import Fingerprinted
from oarlock.tensor import views
from oarlock.tensor.dispatch.fingerprints import fingerprint_of
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.local import shard_of, spec_or_none
from oarlock.tensor.replica_check import compare, digest_of
from oarlock.tensor.spec import Spec
from oarlock.tensor.stages import placeholders
from oarlock.tensor.stages.flow import changed_ways, current
from oarlock.tensor.stages.placeholders import Form

_VALUES = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}
_REMEMBERED = 64
"""Kinds of call for each module. One is studied when it comes again, since microbatches may all differ in shape."""
_WRITTEN = operator.attrgetter("_writes.last")


class _Outline(NamedTuple):
    attributes: list[Any]
    result: Any
    """With a marker for each tensor."""
    parts: list[tuple[Spec, Form]]


class State(Protocol):
    """All that some modules can reach in Python."""

    def mark(self) -> None: ...

    def change(self) -> str | None:
        """The name of something that has changed since `mark`."""


StateOf = Callable[[Sequence[nn.Module]], State]


class _Known(NamedTuple):
    """What has been learned of a model."""

    parts: list[Any]
    """What it was made of."""
    calls: list["_Call"]
    states: dict[int, State]
    """Those of the modules on each of this rank's stages."""


_known: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()


class Skipper:
    """For one call of `forward_backward`, during which it stands in for the modules' `forward`."""

    def __init__(self) -> None:
        self._models: set[nn.Module] = set()
        self._replaced: dict[nn.Module, Any] = {}
        self._fingerprints: dict[tuple[int, ...], list[int]] = {}

    def take(self, model: nn.Module, blocks_of: Callable[[nn.Module], Sequence[str]], state_of: StateOf) -> None:
        if model in self._models or training.has_global_hooks():
            return
        self._models.add(model)
        modules = list(model.modules())[1:]
        weights = [p for module in modules for p in _torch.modules.tensor_tables(module)[0].values()]
        parts = [*modules, *(vars(m).get("forward") for m in modules), *weights, *map(spec_or_none, weights)]
        if model not in _known or not _are_same(_known[model].parts, parts):
            calls = list(_calls_of(model, blocks_of(model), state_of))
            own = {call.stage.index for call in calls if call.stage.is_here}
            states = {i: state_of([call.modules[0] for call in calls if call.stage.index == i]) for i in own}
            _known[model] = _Known(parts, calls, states)
        for call in _known[model].calls:
            if (module := call.modules[0]) not in self._replaced:
                self._replaced[module], vars(module)["forward"] = vars(module).get("forward"), call.entry
                call.noted = self._fingerprints.setdefault(call.stage.ranks, []) if call.stage.is_here else []
                call.unfit.clear()

    def states_on(self, stage: int) -> list[State]:
        return [_known[model].states[stage] for model in self._models if stage in _known[model].states]

    def release(self, has_failed: bool) -> None:
        for module, own in self._replaced.items():
            del vars(module)["forward"]
            vars(module).update({} if own is None else {"forward": own})
        self._replaced.clear()
        for model in self._models if has_failed else ():
            _known.pop(model, None)

    def compare(self) -> None:
        for ranks in sorted(ranks for ranks in self._fingerprints if len(ranks) > 1):
            compare(ranks, "forward_backward", trail.note("a stage", 0, sorted(self._fingerprints[ranks])))


def _calls_of(model: nn.Module, blocks: Sequence[str], state_of: StateOf) -> Iterator["_Call"]:
    """The blocks, and their parts too, since a block that is given a KV cache has to run."""
    for name in blocks:
        block = model.get_submodule(name)
        for module in (block, *(part for part in block.children() if type(part) is not nn.Linear)):
            stages = {p._spec.stage if type(p) is DistTensor else None for p in module.parameters()}
            if len(stages) == 1 and (stage := stages.pop()):
                yield _Call(module, f"{name}'s {type(module).__name__}", stage, state_of([module]))


class _Call:
    def __init__(self, module: nn.Module, name: str, stage: Any, state: State) -> None:
        self.forward, self.name, self.stage, self.state = module.forward, name, stage, state
        self.entry = functools.update_wrapper(lambda *args, **kwargs: self.run(args, kwargs), self.forward, updated=())
        self.modules, self.parameters = list(module.modules()), list[Any](module.parameters())
        self.outlines: dict[Hashable, _Outline | None] = {}
        """None for a kind of call that has come only once."""
        self.unfit: set[Hashable] = set()
        """Those that had an effect in this step."""
        self.noted: list[int] = []
        """Receives the true fingerprints."""

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        tensors: list[Any] = []
        values: list[Any] = [*kwargs]
        flow = current.flow
        is_usual = flow.is_scheduled and not flow.plain_module and _torch.autograd.backward_id() < 0
        if not (is_usual and self._sort(args, tensors, values) and self._sort(kwargs.values(), tensors, values)):
            return self.forward(*args, **kwargs)
        is_hooked = _has_hooks(self.modules[1:])
        if is_hooked and flow.pauses:  # only true fingerprints show that a hook read another microbatch's state
            return self.forward(*args, **kwargs)
        written = hash(tuple(map(_WRITTEN, self.parameters)))
        made = fingerprint_of(self.name, [*tensors, *values, written, torch.is_grad_enabled()], self.stage.whole.ranks)
        if is_hooked or (self.stage.is_here and (len(self.stage.ranks) > 1 or _torch.autograd.saving_hooks())):
            result = self.forward(*args, **kwargs)
        else:
            result = self._run_by_outline(args, kwargs, tensors, values)
        for position, tensor in enumerate(self._own_results(result, tensors)):
            self.noted += tensor._made, tensor._writes.last
            tensor._made = trail.note(self.name, position, (made,))
            if tensor._writes.last:
                views.record_write(tensor, 0)
        return result

    def _sort(self, arguments: Any, tensors: list[Any], values: list[Any]) -> bool:
        """False if there is one that the module might write to, or whose gradient would have to travel."""
        for argument in arguments:
            kind = type(argument)
            if kind in _VALUES:
                values.append(argument)
            elif kind is tuple:
                values.append(len(argument))
                if not self._sort(argument, tensors, values):
                    return False
            elif kind is DistTensor or (kind is Tensor and argument.layout is torch.strided):
                stage = argument._spec.stage if kind is DistTensor else None
                if stage is not self.stage and (stage is not None or argument.requires_grad):
                    return False
                tensors.append(argument)
                values.append("tensor")
            else:
                return False
        return True

    def _own_results(self, result: Any, given: list[Any]) -> list[Any]:
        """Those on the stage that share no memory with an argument or a weight."""
        results = [result] if type(result) is DistTensor else tensors_in([result])
        others = [t for t in (*given, *self.parameters) if type(t) is DistTensor]
        return [
            t
            for t in results
            if type(t) is DistTensor
            and t._spec.stage is self.stage
            and not any(t is other or t._writes is other._writes is not DistTensor._writes for other in others)
        ]

    def _attributes(self) -> list[Any]:
        tables = [table for module in self.modules for table in (vars(module), *_torch.modules.tensor_tables(module))]
        return [value for table in tables for value in table.values()]

    def _run_by_outline(self, args: tuple, kwargs: dict[str, Any], tensors: list[Any], values: list[Any]) -> Any:
        operands = [*tensors, *self.parameters]
        conditions = placeholders.conditions(operands, self.parameters[0].device)
        key = *values, *map(_described, tensors), conditions
        outline, attributes = self.outlines.get(key), self._attributes()
        if outline and _are_same(outline.attributes, attributes):
            if self.stage.is_here:
                locals_ = self._on_plain_tensors(args, kwargs, outline)
            else:
                shards = list(map(shard_of, operands))
                locals_ = [placeholders.make(form, shards) for _, form in outline.parts]
            results = [wrap(local, spec) for local, (spec, _) in zip(locals_, outline.parts, strict=True)]
            return results[0] if isinstance(outline.result, Tensor) else replace_tensors(outline.result, results)
        if key in self.outlines and key not in self.unfit:
            return self._study(args, kwargs, tensors, key)
        if len(self.outlines) >= _REMEMBERED:
            self.outlines.clear()
        self.outlines[key] = None
        return self.forward(*args, **kwargs)

    def _on_plain_tensors(self, args: tuple, kwargs: dict[str, Any], outline: _Outline) -> list[Tensor]:
        """The weights stay as they are, and `mixing` unwraps them for each call."""
        flow, generators = current.flow, _torch.devices.generators_in_use()
        before = [generator.get_state() for generator in generators]
        flow.plain_module = self.name
        try:
            with Fingerprinted(0):
                local_args, local_kwargs = map_tensors(shard_of, (args, kwargs))
                results = [shard_of(tensor) for tensor in tensors_in([self.forward(*local_args, **local_kwargs)])]
        finally:
            flow.plain_module = None
        drew = not all(torch.equal(each.get_state(), state) for each, state in zip(generators, before, strict=True))
        forms = [(spec.shape, spec.dtype, bool(form.sources)) for spec, form in outline.parts]
        if drew or forms != [(t.shape, t.dtype, t.requires_grad) for t in results]:
            raise changed_ways(self.name, "drew random numbers or returned another shape")
        return [spec.conformed(local) for local, (spec, _) in zip(results, outline.parts, strict=True)]

    def _study(self, args: tuple, kwargs: dict[str, Any], tensors: list[Any], key: Hashable) -> Any:
        flow, attributes, operands = current.flow, self._attributes(), [*tensors, *self.parameters]
        before, first_node = self._state(tensors), _torch.autograd.next_priority()
        self.state.mark()
        outer, flow.born = flow.born, []
        try:
            result = self.forward(*args, **kwargs)
        finally:
            born, flow.born = flow.born, outer
            if outer is not None:
                outer += born
        self.outlines[key] = None
        if not self.state.change() and before == self._state(tensors) and _are_same(attributes, self._attributes()):
            self.outlines[key] = self._outline(result, operands, [each() for each in born], first_node, attributes)
        if self.outlines[key] is None:
            self.unfit.add(key)
        return result

    def _state(self, tensors: list[Any]) -> list[Any]:
        """All that running it must leave as it is."""
        held = [*tensors, *self.parameters, *self.modules[0].buffers()]
        stamps = [(id(t), views.stamp_of(t) if type(t) is DistTensor else _torch.tensors.version(t)) for t in held]
        generators = [digest_of(generator.get_state()) for generator in _torch.devices.generators_in_use()]
        numpys: Any = np.random.get_state()
        opened = [each for each in current.flow.opened if each in map(id, held)]
        # A checkpointed region's second pass would meet DistTensors.
        counts = current.flow.moves, current.flow.functions, opened, self.stage.is_here and current.flow.repeatables
        return [counts, stamps, generators, random.getstate(), numpys[1].tobytes(), numpys[2:]]

    def _outline(
        self, result: Any, operands: list[Any], born: list[Any], first_node: int, attributes: list[Any]
    ) -> _Outline | None:
        results = self._own_results(result, operands)
        flat = result if type(result) is tuple else (result,)
        if [id(value) for value in flat if value is not None] != list(dict.fromkeys(map(id, results))):
            return None
        if len({_torch.tensors.storage_id(t._local) for t in results}) < len(results) or any(t._link for t in results):
            return None
        if not all(t is None or any(t is kept for kept in results) for t in born):
            return None
        parts = []
        for tensor in results:
            if (sources := _sources(tensor._local, list(map(shard_of, operands)), first_node)) is None:
                return None
            parts.append((tensor._spec, Form(tensor.shape, tensor._local.stride(), tensor.dtype, sources)))
        return _Outline(attributes, replace_tensors(result, [torch.empty(0)] * len(results)), parts)


def _described(tensor: Any) -> Hashable:
    """A module may branch on a plain number, such as a task's, though hardly on a mask or on angles."""
    if type(tensor) is DistTensor:
        return tensor._spec
    is_number = tensor.ndim < 2 or not (tensor.is_floating_point() or tensor.dtype is torch.bool)
    return tensor.shape, tensor.dtype, is_number and digest_of(tensor)


def _are_same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _has_hooks(modules: list[nn.Module]) -> bool:
    tables = filter(None, chain.from_iterable(map(_torch.modules.hook_tables, modules)))
    return not all(type(hook).__module__.startswith("oarlock.") for table in tables for hook in table.values())


def _sources(result: Tensor, operands: list[Tensor], first_node: int) -> tuple[int, ...] | None:
    """The operands that the result's graph reaches. None if it reaches any other tensor from before the call."""
    if result.grad_fn is None:
        return None if result.requires_grad else ()
    places = {t.grad_fn or t: i for i, t in enumerate(operands) if t.requires_grad}
    nodes, found = [result.grad_fn], set()
    seen = set(nodes)
    for node in nodes:
        if (place := places.get(getattr(node, "variable", node))) is not None:
            found.add(place)
        elif hasattr(node, "variable") or _torch.autograd.priority(node) < first_node:
            return None
        else:
            below = [each for each, _ in node.next_functions if each is not None and each not in seen]
            seen.update(below)
            nodes += below
    return tuple(sorted(found))
