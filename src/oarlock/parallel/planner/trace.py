"""Trace a model's calls as a graph of global values. Calls with equal arguments share one evaluation of their rule."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from oarlock import _torch, comm, rules
from oarlock._torch.tree import tensors_in
from oarlock.layout import REPLICATE, Mesh
from oarlock.parallel.dry_run.run import DryRun, Example
from oarlock.parallel.plans import apply
from oarlock.parallel.plans.plan import Plan
from oarlock.parallel.plans.records import Site
from oarlock.tensor import DistTensor
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.dispatch.op_plan import Reading, read_call
from oarlock.tensor.local import shard_of, strides_of


@dataclass(eq=False)
class Kind:
    """What calls with equal arguments have in common. With no `reading`, every operand must be whole."""

    name: str
    reading: Reading | None = None
    inplace: bool = False
    flops: float = 0.0
    is_view: bool = False

    @property
    def is_heavy(self) -> bool:
        return self.flops > 0 or self.name == "embedding"


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    itemsize: int
    tracked: bool
    storage: int
    node: "Node | None" = None
    """None for a constant, which counts as replicated."""
    index: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@dataclass(eq=False)
class Node:
    """A call. Or, by its kind, where the parameter or input named `site.module` enters, or an output leaves."""

    kind: Kind
    site: Site
    operands: list[Value]
    line: int = 0
    results: list[Value] = field(default_factory=list)
    saves: dict[int, int] = field(default_factory=dict)
    """For each operand that is kept for backward, the bytes that this adds: none if they are kept anyway."""
    saves_results: dict[int, int] = field(default_factory=dict)
    scratch: int = 0
    """The bytes of whatever else it keeps."""


PARAMETER, INPUT, OUTPUT = Kind("parameter"), Kind("input"), Kind("output")


class Kinds:
    def __init__(self) -> None:
        self._known: dict[Hashable, Kind] = {}

    def of(self, op: Op, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor], whole: bool) -> Kind:
        key = (op, whole, _signature((args, kwargs), op.ignores_numbers))
        if key not in self._known:
            dense = all(t.layout is torch.strided and not t.is_nested for t in tensors)
            reading = read_call(op, args, kwargs, tensors) if tensors and dense and not whole else None
            kind = self._known[key] = Kind(op.name)
            if isinstance(reading, Reading):
                call = reading.call
                kind.reading, kind.inplace, kind.flops = reading, op.inplace, _count_flops(op, call)
                kind.is_view = not op.inplace and _torch.tensors.shares_storage(call.out, call.operands[0])
        return self._known[key]


class Trace(DryRun):
    def __init__(self, model: nn.Module, example: Example, concrete: bool) -> None:
        super().__init__(model, example, concrete)
        self.nodes: list[Node] = []
        self.written: set[str] = set()
        """The inputs that the model writes to, which must stay whole for the caller to see it."""
        self._values: dict[Hashable, Value] = {}
        self._alive: list[Tensor] = []
        self._kinds = Kinds()
        self._by_mark: dict[int, Node] = {}
        self._inputs: dict[str, tuple[Tensor, int]] = {}

    def record(self, place_inputs: bool) -> "Trace":
        mesh, names = Mesh([comm.rank()], ["alone"]), apply.argument_names(self.model)
        inputs: dict[str, Any] = {}
        if place_inputs:
            apply.map_inputs(lambda name, t: inputs.setdefault(name, t), names, *self.example)
        parameters: dict[str, Any] = {name: [REPLICATE] for name, _ in self.model.named_parameters()}
        placeable: dict[str, Any] = {name: [REPLICATE] for name, t in inputs.items() if apply.is_placeable(t)}
        self.run(mesh, Plan({"alone": 1}, parameters, {}, placeable), backward=False)
        self.nodes += [Node(OUTPUT, Site("", "output", 0), [self._value(root)]) for root in self.roots]
        self.written = {name for name, (t, version) in self._inputs.items() if _torch.tensors.version(t) != version}
        for saved in self.saved:
            if (node := self._by_mark.get(saved.mark)) is not None:
                _attribute(node, saved.storage, saved.nbytes * saved.is_new)
        self._alive.clear()
        return self

    @property
    def aliases(self) -> dict[str, str]:
        """For each input, the first one that is the same tensor."""
        firsts: dict[int, str] = {}
        return {name: firsts.setdefault(id(tensor), name) for name, (tensor, _) in self._inputs.items()}

    def _hook_modules(self) -> None:
        super()._hook_modules()
        for name, parameter in self.parameters.items():
            self._add(Node(PARAMETER, Site(name, "parameter", 0), []), [parameter])

        def note(name: str, tensor: Tensor) -> Tensor:
            if isinstance(tensor, DistTensor) and self._phase == "forward" and len(self._stack) == 2:
                self._inputs[name] = (shard_of(tensor), _torch.tensors.version(shard_of(tensor)))
                if id(shard_of(tensor)) not in self._values:
                    self._add(Node(INPUT, Site(name, "input", 0), []), [tensor])
            return tensor

        def note_inputs(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            apply.map_inputs(note, apply.argument_names(model), args, kwargs)

        self.model.register_forward_pre_hook(note_inputs, with_kwargs=True)

    def watch(self, op: Op, args: tuple, kwargs: dict[str, Any], run: Callable[[], Any], whole: bool) -> Any:
        tensors = tensors_in((args, kwargs))
        operands, mark = [self._value(t) for t in tensors], len(self.marks)
        kind = self._kinds.of(op, args, kwargs, tensors, whole)
        result = super().watch(op, args, kwargs, run, whole)
        results = tensors[:1] if op.inplace else tensors_in([result])
        handed_on = len(self.marks) > mark + 1
        returns_operand = not (op.inplace or whole) and any(result is t for t in tensors)
        if not (handed_on or returns_operand) and any(isinstance(t, DistTensor) for t in tensors):
            origin = self.marks[mark][1]
            node = self._by_mark[mark] = Node(kind, origin.site, operands, origin.line)
            # A write into a plain tensor leaves it plain, and whatever took the fallback keeps its layout.
            self._add(node, [] if whole and op.inplace else results)
        return result

    def _add(self, node: Node, results: list[Tensor]) -> None:
        self.nodes.append(node)
        for index, tensor in enumerate(results):
            value = _describe(tensor)
            value.node, value.index = node, index
            node.results.append(value)
            if isinstance(tensor, DistTensor):
                self._alive.append(shard_of(tensor))
                self._values[id(shard_of(tensor))] = self._values[value.storage, value.shape] = value

    def _value(self, tensor: Tensor) -> Value:
        fresh = _describe(tensor)
        if not isinstance(tensor, DistTensor):
            return fresh
        # An autograd Function, or checkpointing, hands on another object for the same memory.
        return self._values.get(id(shard_of(tensor))) or self._values.get((fresh.storage, fresh.shape), fresh)


def trace_of(model: nn.Module, example: Example, concrete: bool) -> Trace:
    try:
        return Trace(model, example, concrete).record(place_inputs=True)
    except Exception:
        # Code that hands its inputs to vmap, or to an extension, needs them plain. They are then split at first use.
        return Trace(model, example, concrete).record(place_inputs=False)


def _describe(tensor: Tensor) -> Value:
    local = shard_of(tensor)
    if local.layout is not torch.strided or local.is_nested:
        return Value((), tensor.element_size(), False, 0)
    return Value(tuple(tensor.shape), tensor.element_size(), tensor.requires_grad, _torch.tensors.storage_id(local))


def _signature(value: Any, ignore_numbers: bool) -> Hashable:
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return id(value)
        return value.shape, strides_of(value), value.dtype
    if isinstance(value, dict):
        return tuple((key, _signature(item, ignore_numbers)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), *(_signature(item, ignore_numbers) for item in value)
    if ignore_numbers and type(value) in (int, float) and 0 < abs(value) < math.inf:
        return type(value).__name__
    return repr(value)


def _count_flops(op: Op, call: rules.Call) -> float:
    if len(call.operands) < 2 or op.rule is rules.pointwise:
        return 0.0
    try:
        with _torch.dispatch.unobserved(), torch.no_grad(), FlopCounterMode(display=False) as counter:
            op.func(*call.args, **call.kwargs)
    except (RuntimeError, TypeError):  # it has no meta kernel, or needs autocast
        return 2.0 * call.out.numel() * call.x.shape[-1] if call.x.ndim else 0.0
    return float(counter.get_total_flops())


def _attribute(node: Node, storage: int, nbytes: int) -> None:
    for table, values in ((node.saves, node.operands), (node.saves_results, node.results)):
        for position, value in enumerate(values):
            if value.storage == storage:
                table[position] = table.get(position, 0) + nbytes
                return
    node.scratch += nbytes
