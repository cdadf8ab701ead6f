"""Run a graph that Dynamo captured on global tensors: compiled segments, and eager dispatch for the steps between.

A *stretch* is the steps from one place up to the next that must wait for their results. It is planned from its inputs'
specs alone, before it runs, so ranks cut a graph alike whatever each has cached. A view that outlives its segment is
taken again by dispatch, which therefore knows of every alias, and all writes go through dispatch too.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from oarlock import _torch
from oarlock._torch.tree import tensors_in
from oarlock.comm.settings import settings
from oarlock.tensor.compiling.forms import Forms, Renaming, shape_of
from oarlock.tensor.compiling.probes import QUERIES, Call, NotLocal, Probe, only_computes
from oarlock.tensor.compiling.segments import Writer
from oarlock.tensor.dispatch import hooks
from oarlock.tensor.dispatch.dispatcher import op_for
from oarlock.tensor.dist_tensor import DistTensor

MAX_KEYS, MAX_STRETCHES_EACH = 8192, 8
LEAST_KERNELS = 2
"""Fewer have nothing to fuse, and run eagerly."""
_OWN_PASSES = ("grad", "backward", "detach_")
"""With these in a graph, its results' histories are not all that backward follows."""

Values = dict[fx.Node, Any]
Step = Callable[[Renaming, Values], None]


def _load(argument: Any, load: Callable[[fx.Node], Any]) -> Any:
    if isinstance(argument, fx.Node):
        return load(argument)
    if isinstance(argument, list):
        return [_load(item, load) for item in argument]
    if type(argument) is tuple:
        return tuple([_load(item, load) for item in argument])
    if type(argument) is slice:
        return slice(*_load((argument.start, argument.stop, argument.step), load))
    if isinstance(argument, dict):
        return {name: _load(item, load) for name, item in argument.items()}
    return argument


def _result(node: Any, load: Callable[[fx.Node], Any]) -> Any:
    args, kwargs = _load(node.args, load), _load(node.kwargs, load)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _run(node: fx.Node, renaming: Renaming, values: Values) -> None:
    values[renaming[node]] = _result(renaming[node], values.__getitem__)


def _store(node: fx.Node, value: Any, renaming: Renaming, values: Values) -> None:
    values[renaming[node]] = value


def _signature(value: Any) -> Any:
    """All that a plan may follow from."""
    if type(value) is DistTensor:
        return value._spec
    if isinstance(value, Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested
        return (type(value), value.shape, value.stride(), value.dtype, value.device) if is_dense else None
    if isinstance(value, tuple | list):
        return [*map(_signature, value)]
    return value if type(value) in (int, bool) else type(value)


def _is_harmless(node: Any, operands: list[Any]) -> bool:
    """Whether a step with no DistTensor may run before earlier steps, and has results whose shapes are certain."""
    if node.meta.get("unbacked_bindings") or "out" in node.kwargs:
        return False
    if not any(isinstance(operand, Tensor) for operand in operands):
        is_number = isinstance(node.meta.get("example_value"), int | torch.SymInt | torch.SymBool)
        return is_number or node.target is operator.getitem
    func: Any = getattr(Tensor, node.target, None) if node.op == "call_method" else node.target
    if getattr(func, "__module__", None) == "_operator":
        func = getattr(Tensor, f"__{func.__name__.rstrip('_')}__", None)
    return func is not None and ((op := op_for(func)).name in QUERIES or only_computes(op))


def _is_torchs(node: fx.Node) -> bool:
    """Other functions, such as one under `allow_in_graph`, might do anything if they were tried on probes."""
    package = str(getattr(node.target, "__module__", "")).partition(".")[0]
    return node.op == "call_method" or node.target is getattr or package in ("torch", "_operator")


def _unreached(nodes: list[fx.Node]) -> set[fx.Node]:
    """The steps whose results have a history, but that no gradient of the graph's results can come back to.

    A compiled backward takes zeros for those. Weights would get a gradient in place of None, and 0 * inf is NaN.
    Dynamo's examples have their own autograd graph, which shows them.
    """
    if any(getattr(node.target, "__name__", node.target) in _OWN_PASSES for node in nodes):
        return set()
    examples = {node: tensors_in([node.meta.get("example_value")]) for node in nodes}
    # The graph's output has no example, and neither has a call that Dynamo may not have tried.
    opaque = [node for node in nodes if node.meta.get("example_value") is None or not _is_torchs(node)]
    roots = [t for node in opaque for each in node.all_input_nodes for t in examples[each]]
    roots += [t for own in examples.values() for t in own if _torch.tensors.version(t)]  # a write replaces a history
    pending = [t.grad_fn for t in roots if t.grad_fn is not None]
    reached = set(pending)
    while pending:
        pending += (fresh := {below for below, _ in pending.pop().next_functions if below is not None} - reached)
        reached |= fresh
    histories = {node: {t.grad_fn for t in own} - {None} for node, own in examples.items()}
    return {node for node, own in histories.items() if own and own.isdisjoint(reached)}


class _Stretch(NamedTuple):
    reads: list[fx.Node]
    signatures: list[Any]
    steps: list[Step]
    start: int
    """Where it was planned."""
    length: int
    """Of the steps that it takes together. 0 if the first runs alone, through dispatch."""


class GraphRunner:
    def __init__(self, module: fx.GraphModule, backend: Any) -> None:
        nodes = list(module.graph.nodes)
        self.backend, self._inputs = backend, [node for node in nodes if node.op == "placeholder"]
        self._constants = {n: operator.attrgetter(n.target)(module) for n in nodes if n.op == "get_attr"}
        self.nodes = [node for node in nodes if node.op.startswith("call_")]
        self._output = nodes[-1]
        self.shapes = {
            node: shape_of(example) for node in nodes if isinstance(example := node.meta.get("example_value"), Tensor)
        }
        self.last_use = {node: i for i, node in enumerate(self.nodes)}
        for i, user in enumerate([*self.nodes, self._output]):
            self.last_use |= dict.fromkeys(user.all_input_nodes, i)
        self._freed: list[list[fx.Node]] = [[] for _ in range(len(self.nodes) + 1)]
        for node, i in self.last_use.items():
            self._freed[i].append(node)
        self.unreached = _unreached(nodes)
        self._forms = Forms(self.nodes, self.last_use, self.unreached)
        self._stretches: dict[tuple, list[_Stretch]] = {}

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self._inputs, args, strict=True)) | self._constants
        sizes, place = tuple([arg for arg in args if type(arg) is int]), 0
        is_watched = settings.checking or hooks.observer() is not None or _torch.autograd.tracks_tangents()
        while place < len(self.nodes):
            node, end = self.nodes[place], place + 1
            if is_watched or DistTensor not in [type(values[each]) for each in node.all_input_nodes]:
                values[node] = _result(node, values.__getitem__)
            else:
                end = self._run_stretch(place, sizes, values)
            for freed in self._freed[place:end]:
                for each in freed:
                    values.pop(each, None)
            place = end
        return _load(self._output.args[0], values.__getitem__)

    def _run_stretch(self, place: int, sizes: tuple[int, ...], values: Values) -> int:
        key = self._forms.of(place, 0).number, sizes, torch.is_grad_enabled(), _torch.dispatch.any_autocast()
        known, done = self._stretches.get(key, []), 0
        for stretch in known:
            renaming = self._forms.renaming(stretch.start, place, stretch.length)
            if renaming and [_signature(values[renaming[node]]) for node in stretch.reads] == stretch.signatures:
                break
        else:
            stretch, done = _Planner(self, values).plan(place)
            renaming = self._forms.renaming(place, place, stretch.length)
            if len(self._stretches) >= MAX_KEYS:
                self._stretches.pop(next(iter(self._stretches)), None)
            self._stretches[key] = [stretch, *known][:MAX_STRETCHES_EACH]
        assert renaming is not None
        for step in stretch.steps[done:]:
            step(renaming, values)
        return place + (stretch.length or 1)


class _Planner:
    """Plans one stretch. Its steps on plain values run as it goes, and those on DistTensors are put off."""

    def __init__(self, runner: GraphRunner, values: Values) -> None:
        self._runner, self._values, self._writer = runner, values, Writer()
        self._early: list[Step] = []
        self._put_off: Values = {}
        """Their values, with probes for tensors."""
        self._fresh: dict[fx.Node, Call] = {}
        self._probes: Values = {}
        self._existing: dict[int, fx.Node] = {}
        self._calls: list[Call] = []

    def plan(self, start: int) -> tuple[_Stretch, int]:
        """The stretch, and how many of its steps have run."""
        nodes, end = self._runner.nodes, start
        while end < len(nodes) and self._add(nodes[end]):
            end += 1
        # The step that ended it counts too, since with other operands it might have joined.
        inside = set(seen := nodes[start : end + 1])
        reads = list(dict.fromkeys(each for node in seen for each in node.all_input_nodes if each not in inside))
        signatures = [_signature(self._values[node]) for node in reads]
        late = self._late_steps(end) if end > start else [functools.partial(_run, nodes[start])]
        return _Stretch(reads, signatures, [*self._early, *late], start, end - start), len(self._early)

    def _operand(self, node: fx.Node) -> Any:
        if node in self._put_off:
            return self._put_off[node]
        if not isinstance(value := self._values[node], Tensor):
            return value
        if node not in self._probes:
            # An object of its own for each node, since two that are one tensor here need not be in another layer.
            own = Probe.of(value._spec, self._calls) if type(value) is DistTensor else value.detach()
            self._probes[node], self._existing[id(own)] = own, node
        return self._probes[node]

    def _add(self, node: fx.Node) -> bool:
        operands = [self._operand(each) for each in node.all_input_nodes]
        if float in map(type, operands) or not self._probes.keys() <= self._runner.shapes.keys():
            return False
        if Probe not in map(type, operands):
            if node.target is operator.getitem and node.args[0] in self._put_off:
                self._put_off[node] = _result(node, self._operand)
            elif _is_harmless(node, operands) and not any(each in self._put_off for each in node.all_input_nodes):
                self._early.append(functools.partial(_run, node))
                self._values[node] = _result(node, self._values.__getitem__)
            else:
                return False
            return True
        if not _is_torchs(node):
            return False
        self._calls.clear()
        try:
            result = _result(node, self._operand)
        except Exception:  # dispatch will run it, and raise whatever one process would
            return False
        if self._calls:
            return self._add_call(node, result, [operand for operand in operands if type(operand) is int])
        if type(result) is Probe:
            self._put_off[node] = result
        elif node.target in QUERIES and type(result) in (int, bool, torch.Size):
            self._early.append(functools.partial(_store, node, result))
            self._values[node] = result
        else:
            return False
        return True

    def _add_call(self, node: fx.Node, result: Any, varying: list[int]) -> bool:
        call = self._calls[0]
        example: Any = node.meta.get("example_value")
        examples = list(example) if isinstance(example, tuple | list) else [example]
        is_result = list(map(id, tensors_in([result]))) == list(map(id, call.results))
        if len(self._calls) > 1 or not is_result or not all(isinstance(each, Tensor) for each in examples):
            return False
        try:
            call.take_dtypes(examples)
            self._writer.add(call, self._existing, varying, example)
        except NotLocal:
            return False
        self._put_off[node] = call.results[0] if isinstance(example, Tensor) else tuple(call.results)
        if not call.is_view:
            self._fresh[node] = call
        return True

    def _late_steps(self, end: int) -> list[Step]:
        runner = self._runner
        wanted = {node for node in self._put_off if runner.last_use[node] >= end}
        for node in reversed(self._put_off):
            if node in wanted and node not in self._fresh:
                wanted.update(node.all_input_nodes)
        results = [
            (node, None if node in runner.shapes else type(node.meta["example_value"]), call.results)
            for node, call in self._fresh.items()
            if node in wanted
        ]
        if self._writer.kernels < LEAST_KERNELS or not results:
            return [functools.partial(_run, node) for node in self._put_off]
        views = [functools.partial(_run, node) for node in self._put_off if node in wanted and node not in self._fresh]
        return [self._writer.finish(results, runner.unreached, runner.shapes, runner.backend), *views]
