"""A cached trace: its optimised programs, the check of its guards, and how a call's values get in and out."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from oarlock import _torch, comm
from oarlock.comm.pairing.signature import Fingerprinted
from oarlock.static.backends.python import Runner
from oarlock.static.errors import TraceError
from oarlock.static.fingerprints import ReplayFingerprints
from oarlock.static.ir.graph import Memory, Result, calls, placeholders, traits
from oarlock.static.passes import optimize
from oarlock.static.passes.pairing import Agreements, Ranks
from oarlock.static.program import Program
from oarlock.static.tracing.arguments import CallArguments, argument_keys, constants_of
from oarlock.static.tracing.backward import CompiledFunction, must_not_change, split
from oarlock.static.tracing.escaped import tensor_on
from oarlock.static.tracing.tracer import Recording, Returned
from oarlock.tensor import DistTensor, views
from oarlock.tensor.dispatch.fingerprints import number_results
from oarlock.tensor.dist_tensor import wrap
from oarlock.tensor.local import peers_of, shard_of

# Autograd records a call only if an input requires a gradient, and a sparse table's ids never do.
with torch.inference_mode(False):
    _REQUIRES_GRAD = torch.empty(0, device="cpu", requires_grad=True)


def _sharing(values: list[Any]) -> list[int]:
    firsts: dict[int, int] = {}
    return [firsts.setdefault(_torch.tensors.memory_id(x), i) for i, x in enumerate(values) if isinstance(x, Tensor)]


class Trace:
    def __init__(
        self,
        name: str,
        recording: Recording,
        call: CallArguments,
        compiler: Callable[[fx.Graph], Runner] | None,
        agreements: Agreements | None,
        idle_groups: list[Ranks],
    ) -> None:
        """Without `agreements` the other ranks are not asked, and the collectives stay as they were recorded."""
        self.name, self.recording, self.backward = name, recording, recording.backward
        self._compiler, self._agreements = None if recording.once else compiler, agreements
        graph, saved = recording.graph, []  # type: ignore[var-annotated]
        if self.backward:
            self.backward_graph, saved = split(graph, self.backward)
            self.checked = must_not_change(self.backward_graph)[len(self.backward.roots) :][: len(saved)]
            if any(node not in self.backward.forward_steps for _, node in recording.escaped):
                problem = "a hook in the static function's backward stores a tensor. Return that tensor instead."
                self.backward.error = self.backward.error or TraceError(problem)
            recording.escaped = [item for item in recording.escaped if item[1] in self.backward.forward_steps]
        wanted = [
            *(r.output for r in recording.returned),
            *(node for _, node in recording.gradients + recording.escaped),
        ]
        self._places = {node: i for i, node in enumerate(dict.fromkeys(filter(None, [*wanted, *saved])))}
        graph.output(list(self._places))
        self.saved = [self._places[node] for node in saved]
        self.roots = [self._places[node] for node in self.backward.roots] if self.backward else []

        self._fingerprints = ReplayFingerprints(name, recording, call)
        if agreements:
            agreements.check(graph, idle_groups)
        optimised = optimize.optimise(graph, agreements)
        self._sources = []
        for number, (node, copy) in enumerate(zip(placeholders(graph), placeholders(optimised), strict=True)):
            if copy.users or number < len(call.tensors):
                self._sources.append(recording.sources[node])
            else:
                optimised.erase_node(copy)
        values = [source(call) for source in self._sources]
        self._sharing, self._offsets = _sharing(values), self._offsets_of(values)
        self.program = self._program(optimised, call, values)
        memory = Memory(optimised)
        changed = [i for i, node in enumerate(placeholders(optimised)) if memory.owner[node] in memory.written]
        self._changed_arguments = [i for i in changed if i < len(call.tensors)]
        shards = {id(values[i]) for i in changed}
        self._changed_state = [tensor for tensor in recording.guards.dist_tensors if id(shard_of(tensor)) in shards]

    def _program(self, graph: fx.Graph, call: CallArguments, values: list[Any]) -> Program:
        def leaf(returned: Returned) -> Any:
            if returned.output is None:
                return returned.value
            place, spec = self._places[returned.output], returned.spec
            return Result(place) if spec is None else Result(place, spec.layout, spec.device)

        returns = self.recording.structure.fill(map(leaf, self.recording.returned), plain=True)
        shared = bool(self.recording.guards.dist_tensors) or any(isinstance(x, DistTensor) for x in call.tensors)
        shared |= any(r.spec for r in self.recording.returned)
        shared |= any("communicates" in traits(node.target).effects for node in calls(graph))
        constants = constants_of(*call.rebuild(call.leaves))
        keys = argument_keys(*call.rebuild(call.leaves))[1]
        rank = comm.rank() if shared else None
        return Program(graph, values[len(call.tensors) :], returns, self.name, rank, constants, keys)

    def _offsets_of(self, values: list[Any]) -> list[Any]:
        return [x.storage_offset() for x in values if isinstance(x, Tensor)] if self.recording.uses_offsets else []

    def inputs(self, call: CallArguments) -> list[Any] | str:
        """The values to run on, or why this trace does not hold for the call. The call's key must be the traced one."""
        guards = self.recording.guards
        if changed := guards.difference():
            return f"{changed} changes"
        if any(call.shards[position] is not tensor for position, tensor in guards.pinned.items()):
            return "an argument that has hooks, or that it also names, changes"
        if any(formula() != answer for formula, answer in self.recording.conditions):
            return "it branches on an optimizer's setting, or converts one with float()"
        values = [source(call) for source in self._sources]
        if _sharing(values) != self._sharing or self._offsets_of(values) != self._offsets:
            return "its tensors lie differently in memory"
        return values

    def first_inputs(self, call: CallArguments) -> list[Any]:
        return [*call.shards, *self.program.state]

    @cached_property
    def _run(self) -> Runner:
        return self._compiler(self.program.graph) if self._compiler else self.program.run

    @cached_property
    def backward_program(self) -> Program | None:
        if self.backward is None or self.backward.error:
            return None
        if self._agreements:
            self._agreements.check(self.backward_graph)
        graph = optimize.optimise(self.backward_graph, self._agreements)
        returns = tuple(map(Result, range(len(self.backward.gradients))))
        return Program(graph, [], returns, f"{self.name}.backward", self.program.rank)

    @cached_property
    def run_backward(self) -> Runner:
        assert self.backward_program is not None
        return self._compiler(self.backward_program.graph) if self._compiler else self.backward_program.run

    def no_second_derivative(self) -> TraceError:
        return TraceError(
            f"the backward of the static function {self.name} is not differentiable. Move the call with"
            " create_graph=True into the static function."
        )

    def run(self, call: CallArguments, values: list[Any]) -> Any:
        recording, places = self.recording, self._places
        self.program.state[:] = values[len(call.shards) :]
        written = (*self._changed_state, *(call.tensors[i] for i in self._changed_arguments))
        changed = [tensor for tensor in written if isinstance(tensor, DistTensor)]
        fingerprints, shared = self._fingerprints.of(call, bool(changed or recording.gradients))
        with Fingerprinted(shared):
            results = self._run(values)
        for tensor in changed:
            views.note_write(tensor)
            views.record_write(tensor, fingerprints.get(peers_of(tensor), 0))
        while recording.escaped:
            storage, node = recording.escaped.pop()
            tensor_on(storage, node).copy_(results[places[node]])
        for source, grad in recording.gradients:
            source(call).grad = None if grad is None else results[places[grad]]
        roots = ()
        if self.backward:
            inputs = [recording.sources[node](call) for node in self.backward.gradients]
            roots = CompiledFunction.apply(self, results, _REQUIRES_GRAD, *inputs)
        leaves = [self._present(leaf, call, results, roots) for leaf in recording.returned]
        for ranks, fingerprint in fingerprints.items():
            number_results(self.name, [leaf for leaf in leaves if peers_of(leaf) == ranks], fingerprint, call.tensors)
        return recording.structure.fill(iter(leaves))

    def _present(self, returned: Returned, call: CallArguments, results: list[Any], roots: tuple[Tensor, ...]) -> Any:
        if returned.argument is not None:
            return call.leaves[returned.argument]
        if returned.output is None or returned.value is not None:
            return returned.value
        value = results[self._places[returned.output]] if returned.root is None else roots[returned.root]
        if returned.root is None and isinstance(value, Tensor) and value.requires_grad:
            value = value.detach()
        return value if returned.spec is None else wrap(value, returned.spec)
