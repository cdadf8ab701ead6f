"""Trace one call of a function: its graph, the sources of its inputs, its guards, and its side effects in Python."""

import contextlib
import functools
import gc
import inspect
import operator
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from oarlock import _torch
from oarlock._torch.tree import Structure
from oarlock.static.errors import TraceError
from oarlock.static.ir.graph import placeholders
from oarlock.static.tracing.arguments import BY_VALUE, CallArguments, flatten
from oarlock.static.tracing.backward import Backward, record_backward
from oarlock.static.tracing.collectives import capturing
from oarlock.static.tracing.data_reads import DataReads
from oarlock.static.tracing.dist_calls import DistCalls
from oarlock.static.tracing.escaped import Escaped, fill_escaped
from oarlock.static.tracing.guards.executed import ExecutedCode
from oarlock.static.tracing.guards.reachable import Guards, is_hyperparameter, numpy_state
from oarlock.static.tracing.recorder import Recorder
from oarlock.static.tracing.scalars import Formula, Scalars, SymbolicFloat
from oarlock.tensor import DistTensor
from oarlock.tensor.local import (
    forget_grad_wrapper,
    is_linked,
    layout_of,
    shard_of,
    spec_of,
    spec_or_none,
    swap_reshard_cache,
    write_counter,
)
from oarlock.tensor.spec import Spec

Source = Callable[[CallArguments], Any]
"""Finds, at each call, the value of an input."""


@dataclass
class Returned:
    """One leaf of the result: an output of the graph, an argument handed back, or else a fixed object."""

    output: fx.Node | None = None
    spec: Spec | None = None
    argument: int | None = None
    value: Any = None
    root: int | None = None
    """Its place among the results that carry a gradient."""


@dataclass
class Recording:
    graph: fx.Graph
    guards: Guards
    sources: dict[fx.Node, Source]
    returned: list[Returned]
    structure: Structure
    gradients: list[tuple[Source, fx.Node | None]]
    """The leaves whose `.grad` the function replaces, and by what."""
    conditions: list[tuple[Formula, Any]]
    uses_offsets: bool
    backward: Backward | None
    calls: DistCalls
    escaped: Escaped = field(default_factory=list)
    """Uninitialised memory that Python still holds, such as an optimizer's new state. The first run fills it."""
    once: str | None = None
    """Why the recording holds for this call alone."""

    def abandon(self, call: CallArguments) -> None:
        """It will not run, so put Python's state back."""
        self.guards.restore()
        inputs = {node: self.sources[node](call) for node in placeholders(self.graph)}
        fill_escaped(self.graph, inputs, self.escaped)


class _HyperparametersEscaped(Exception):
    """The function stored an optimizer's hyperparameters, or changed them, as a scheduler does."""


def is_tracing() -> bool:
    return any(isinstance(mode, Recorder) for mode in _torch.dispatch.dispatch_modes())


def record(function: Callable[..., Any], call: CallArguments) -> Recording:
    """If this raises, no tensor has changed, and Python's state is put back."""
    try:
        return _Tracer(function, call, symbolic=True).record()
    except _HyperparametersEscaped:
        pass
    recording = _Tracer(function, call, symbolic=False).record()
    recording.once = "it changes or stores an optimizer's settings (step the scheduler outside it)"
    return recording


def _argument_labels(function: Callable[..., Any], call: CallArguments) -> list[str]:
    """A name for each leaf."""
    args, kwargs = call.rebuild(list(range(len(call.leaves))))
    try:
        named = inspect.signature(getattr(function, "forward", function)).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        named = {"args": args, **kwargs}
    labels: dict[int, str] = {}
    for name, value in named.items():
        numbers = flatten(value)[0]
        labels |= {number: name if len(numbers) == 1 else f"{name}.{i}" for i, number in enumerate(numbers)}
    return [labels[number] for number in range(len(call.leaves))]


def _python_random_state() -> Any:
    return random.getstate(), numpy_state(np.random)


class _Tracer:
    """With `symbolic`, optimizers' hyperparameters are inputs of the graph. Otherwise they are constants."""

    def __init__(self, function: Callable[..., Any], call: CallArguments, symbolic: bool) -> None:
        self.function, self.call, self.symbolic = function, call, symbolic
        self.labels = _argument_labels(function, call)
        objects = [(name, x) for name, x in zip(self.labels, call.leaves, strict=True) if not isinstance(x, Tensor)]
        self.guards = Guards([("self", function), *objects])
        self.executed = ExecutedCode(self.guards)
        self.recorder = Recorder(self._name_state)
        self.numbers = Scalars(self.recorder)
        self.reads = DataReads(self.numbers)
        self.sources: dict[fx.Node, Source] = {}
        self.leaves: dict[int, tuple[Tensor, Tensor | None, Source]] = {}
        """Each tensor that might get a gradient, with the one that it has now."""
        self.detached: list[Tensor] = []
        """What the function gets in place of arguments that have a gradient graph, or are repeated."""
        self.hyperparameters: list[tuple[dict, str, Any, Any]] = []
        self.once: str | None = None

    def _name_state(self, tensor: Tensor) -> str:
        if tensor not in self.guards:
            self.guards.add_tensor(tensor)
            self._add_leaf(tensor, lambda call: tensor, "tensor")
        return self.guards.labels.get(id(tensor), "").removeprefix("self.")

    def _add_leaf(self, tensor: Tensor, source: Source, label: str) -> None:
        if tensor.is_leaf and id(tensor) not in self.leaves:
            self.leaves[id(tensor)] = tensor, tensor.grad, source
            if tensor.grad is not None and tensor.grad.layout is torch.strided:
                self.sources[self.recorder.add_input(tensor.grad, f"{label}.grad")] = lambda call: source(call).grad

    def _argument(self, position: int, tensor: Tensor, label: str) -> Tensor:
        """What the function is given. It must be unlike any other input, or the two could not be told apart."""
        shard = shard_of(tensor)
        repeated = any(shard is value for value in self.recorder.inputs.values())
        if shard.requires_grad and shard.is_leaf and not repeated:
            if shard in self.guards or _torch.autograd.saved_hooks(shard):
                self.guards.pinned[position] = shard
        elif shard.requires_grad or repeated or shard in self.guards:
            tensor = tensor.detach().requires_grad_(shard.requires_grad)
            self.detached.append(shard := shard_of(tensor))
        node = self.recorder.add_input(shard, label)
        node.meta["layout"] = layout_of(tensor) if isinstance(tensor, DistTensor) else None
        self.sources[node] = lambda call: call.shards[position]
        return tensor

    def _enter(self) -> list[Any]:
        """Make the graph's inputs, arguments first, and return the leaves to call the function with."""
        leaves, positions = list(self.call.leaves), [i for i, x in enumerate(self.call.leaves) if isinstance(x, Tensor)]
        for position, i in enumerate(positions):
            leaves[i] = self._argument(position, leaves[i], self.labels[i])
        for node, shard in list(self.recorder.inputs.items()):
            self._add_leaf(shard, self.sources[node], node.meta["label"])
        for tensor in self.guards.tensors:
            self._add_leaf(tensor, functools.partial(lambda t, call: t, tensor), self.guards.labels[id(tensor)])
        for optimizer in self.guards.optimizers if self.symbolic else ():
            for group in optimizer.param_groups:
                for key, value in group.items():
                    if is_hyperparameter(value):
                        self._make_symbolic(group, key)
        return leaves

    def _make_symbolic(self, group: dict, key: str) -> None:
        def number(index: int | None) -> SymbolicFloat:
            def formula(call: CallArguments | None = None) -> float:
                present = group[key] if index is None else group[key][index]
                return float(present if isinstance(present, float) else value if index is None else value[index])

            node = self.recorder.add_input(formula(), key if index is None else f"{key}.{index}")
            self.sources[node] = formula
            return self.numbers.make(node, formula)

        value = group[key]
        traced = number(None) if isinstance(value, float) else type(value)(map(number, range(len(value))))
        self.hyperparameters.append((group, key, value, traced))

    @contextlib.contextmanager
    def _recording(self, dist_tensors: list[DistTensor]) -> Iterator[None]:
        # A cached reshard would enter the trace as a constant, and one cached during it would stay uninitialised.
        caches = [(tensor, swap_reshard_cache(tensor)) for tensor in dist_tensors]
        hook = _torch.patches.before_every_step(self._before_step)
        try:
            for group, key, _, traced in self.hyperparameters:
                group[key] = traced
            torch.clear_autocast_cache()
            self.recorder.rng.start(self.guards.generators)
            yield
        finally:
            hook.remove()
            self.recorder.rng.stop()
            torch.clear_autocast_cache()
            for tensor, cache in reversed(caches):  # a tensor may be listed twice
                swap_reshard_cache(tensor, cache)
                forget_grad_wrapper(tensor)
            for leaf, grad, _ in self.leaves.values():
                leaf.grad = grad

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if self.recorder in _torch.dispatch.dispatch_modes():
            if optimizer not in self.guards:
                self.once = "it steps an optimizer that is neither an argument nor in a variable that it names"
            for group in optimizer.param_groups:
                # `alpha=-lr` would read a tensor's value.
                if isinstance(rate := group.get("lr"), Tensor) and self.symbolic:
                    self.hyperparameters.append((group, "lr", rate, number := self.numbers.read(rate)))
                    group["lr"] = number

    def _restore_hyperparameters(self) -> bool:
        """Whether the function left them as they were."""
        entries, self.hyperparameters = self.hyperparameters, []
        untouched = all(group.get(key) is traced for group, key, _, traced in entries)
        for group, key, value, _ in entries:
            group[key] = value
        return untouched

    def record(self) -> Recording:
        try:
            python_random = _python_random_state()
            recording = self._record()
            if python_random != _python_random_state():
                self.once = "it draws from Python's or NumPy's random generator"
            self._check_side_effects(recording)
        except BaseException:
            self._restore_hyperparameters()
            self.guards.restore()
            fill_escaped(self.recorder.graph, self.recorder.inputs, self.recorder.escaped())
            raise
        return recording

    def _record(self) -> Recording:
        leaves = self._enter()
        dist_tensors = [x for x in (*self.guards.dist_tensors, *leaves) if isinstance(x, DistTensor)]
        with self._recording(dist_tensors):
            with self.modes():
                result = self._run(leaves)
            self.recorder.rng.before_draw()
            self.recorder.enter_batch(None)
            items, structure = flatten(result)
            returned = [self._returned(item, leaves) for item in items]
            gradients = self._new_gradients()
            backward = self._backward(items, returned)
        sources = {node: self.sources.get(node) or _fixed(value) for node, value in self.recorder.inputs.items()}
        conditions, offsets = list(self.numbers.conditions.values()), self.recorder.uses_offsets
        graph, calls = self.recorder.graph, self.recorder.calls
        return Recording(
            graph, self.guards, sources, returned, structure, gradients, conditions, offsets, backward, calls
        )

    def _backward(self, items: list[Any], returned: list[Returned]) -> Backward | None:
        if self.reads.ran_backward or not torch.is_grad_enabled():
            return None
        roots: dict[int, Tensor] = {}
        for item, found in zip(items, returned, strict=True):
            is_new = isinstance(item, Tensor) and found.argument is None and found.value is None
            if is_new and (shard := shard_of(item)).grad_fn is not None:
                roots[id(shard)] = shard
                found.root = list(roots).index(id(shard))
        return record_backward(self.recorder, list(roots.values()), self.modes) if roots else None

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        telling = _torch.compiler.telling_libraries(is_tracing)
        with telling, capturing(self.recorder), self.recorder, self.reads, self.executed:
            yield

    def _run(self, leaves: list[Any]) -> Any:
        args, kwargs = self.call.rebuild(leaves)
        dist_tensors = [x for x in leaves if isinstance(x, DistTensor)]
        before = list(map(_identity, dist_tensors))
        try:
            result = self.function(*args, **kwargs)
        except RuntimeError as error:
            if self.detached and "leaf Variable" in str(error):
                error.add_note("A static function cannot write to an argument that has a gradient graph. Clone it.")
            raise
        if self.recorder.error:
            raise self.recorder.error
        now, structure = flatten((args, kwargs))
        if structure != self.call.structure or not all(map(operator.is_, now, leaves)):
            raise TraceError("the static function changes a list or dict that it was passed. Copy it there first.")
        if before != list(map(_identity, dist_tensors)):
            raise TraceError(
                "the static function writes to a DistTensor argument that is Partial, or is a view that needed a"
                " reshard. Clone it there first."
            )
        return result

    def _returned(self, item: Any, leaves: list[Any]) -> Returned:
        if isinstance(item, SymbolicFloat):
            return Returned(item.node)
        if not isinstance(item, Tensor):
            if not isinstance(item, BY_VALUE) and item not in self.guards:
                self.once = f"it returns a {type(item).__name__}, which is no tensor, number or container of them"
            return Returned(value=item)
        with self.modes():
            shard = shard_of(item)
        found = Returned(self.recorder.node_of(shard), spec_or_none(item))
        found.argument = next((i for i, leaf in enumerate(leaves) if leaf is item), None)
        found.value = item if item in self.guards else None
        return found

    def _new_gradients(self) -> list[tuple[Source, fx.Node | None]]:
        if any(tensor.grad is not None for tensor in self.detached):
            raise TraceError(
                "backward() in the static function reached an argument that was computed outside it, or is given twice."
                " Pass x.detach(), or move that computation into the function."
            )
        changed = [(leaf.grad, source) for leaf, grad, source in self.leaves.values() if leaf.grad is not grad]
        return [(source, None if grad is None else self.recorder.node_of(grad)) for grad, source in changed]

    def _check_side_effects(self, recording: Recording) -> None:
        """See what the function left behind, now that its results have been dropped."""
        untouched = self._restore_hyperparameters()
        if self.recorder.escaped() or self.numbers.alive():
            gc.collect(1)  # the collector is paused, so what the function made is still young
        if not untouched or (self.symbolic and any(number.formula for number in self.numbers.alive())):
            raise _HyperparametersEscaped
        if numbers := self.numbers.alive():
            raise TraceError(
                f"{numbers[0].node.meta.get('site')}: this number depends on data, and the static function stores it in"
                " a Python object, which its program cannot do. Return it instead."
            )
        changed = self.guards.difference()
        recording.escaped = self.recorder.escaped()
        recording.once = self.once or self.guards.unguardable or (changed and f"it changes {changed}")
        if recording.escaped:
            recording.once = recording.once or "it stores a tensor in a Python object (return it instead)"
            for tensor in self.recorder.live_tensors():
                if tensor.grad_fn is not None and recording.backward:
                    tensor.register_hook(_refuse_gradient)


def _identity(tensor: DistTensor) -> tuple:
    """Changes if a write to the tensor went anywhere but into its shard."""
    counter = write_counter(tensor)
    return spec_of(tensor), counter.writes if counter and is_linked(tensor) else id(shard_of(tensor))


def _fixed(value: Any) -> Source:
    return lambda call: value


def _refuse_gradient(grad: Tensor) -> None:
    raise TraceError("backward reached a tensor that a static function stored in a Python object. Return it instead.")
