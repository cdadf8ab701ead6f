"""A dry run: one training step on fake tensors, through the very dispatch that will run it, with no other rank.

It finds the step's collectives and the tensors that it saves for backward, and where in the model each comes from.
"""

import bisect
import contextlib
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from oarlock import _torch
from oarlock._torch.tree import tensors_in
from oarlock._util import callsite
from oarlock.comm.intercept import DryRunCollectives, intercepting
from oarlock.comm.recording import Collective
from oarlock.errors import PlanError
from oarlock.layout import Layout, Mesh
from oarlock.parallel.dry_run.fake_model import FakeTensors
from oarlock.parallel.experts import adopt
from oarlock.parallel.plans import apply
from oarlock.parallel.plans.plan import Plan, layouts_of
from oarlock.parallel.plans.records import Site, Traffic
from oarlock.tensor import DistTensor
from oarlock.tensor.dispatch import hooks
from oarlock.tensor.dispatch.op import Op
from oarlock.tensor.local import layout_of, reduced, shard_of, swap_reshard_cache

CONCRETE_BYTES = 2 << 30
"""The most that real substitutes for the parameters may take."""
COPIES = 4
"""Of a trained parameter: itself, its gradient, and Adam's two moments."""

Result = TypeVar("Result")


class Example(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, name: str, args: Any, kwargs: Any) -> "Example":
        """`args` may also be the one argument, or a dict of keyword arguments."""
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise PlanError(f"{name}: kwargs is a {type(kwargs).__name__}. Give a dict of forward's keyword arguments.")
        if isinstance(args, Mapping):
            return cls((), {**args, **(kwargs or {})})
        return cls(tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))


class Origin(NamedTuple):
    site: Site
    file: str
    line: int


class Event(NamedTuple):
    traffic: Traffic
    origin: Origin | None
    """None for the all-reduces of parameters' gradients, which are bucketed."""


@dataclass
class Saved:
    mark: int
    """The place in `marks` of the call that saved it."""
    storage: int
    nbytes: int
    is_new: bool
    """False if it is a parameter's or a buffer's memory, or an earlier call saved it too."""


class DryRun:
    """Call `run` once, and read the attributes."""

    def __init__(self, model: nn.Module, example: Example, concrete: bool) -> None:
        self.model, self.example, self.fakes = model, example, FakeTensors(concrete)
        self.events: list[Event] = []
        self.fallbacks: list[tuple[str, Origin]] = []
        self.saved: list[Saved] = []
        self.marks: list[tuple[int, Origin]] = []
        """For each call, the priority of the first node that it may have added to the graph."""
        self.outputs: dict[str, list[Any]] = {}
        """For each module that ran, the layout of each tensor that it returned, or the shape of a plain one."""
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self.meshes: list[Mesh] = []
        self.roots: list[Tensor] = []
        """The outputs that backward starts from."""
        self._stack: list[tuple[str, Counter[str]]] = [("", Counter())]
        self._phase = "forward"
        self._reshard_caches: dict[int, tuple[DistTensor, dict | None]] = {}
        """Real tensors' cached reshards. One that a closure holds must not cache a fake collective's result."""
        self._origin: Origin | None = None
        self._base: FrameType | None = None

    @property
    def memory(self) -> int:
        """Bytes on this rank for parameters, their gradients, Adam's state, buffers and saved activations."""
        state = sum(shard_of(p).nbytes * (COPIES if p.requires_grad else 1) for p in self.parameters.values())
        return state + self.buffer_bytes + sum(saved.nbytes for saved in self.saved if saved.is_new)

    @property
    def buffer_bytes(self) -> int:
        return sum(shard_of(buffer).nbytes for buffer in self.buffers.values() if not buffer.is_sparse)

    def run(
        self,
        mesh: Mesh | None = None,
        plan: Plan | None = None,
        backward: bool = True,
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        """Under this plan on this mesh, or with none, in the layouts that the model has.

        `prepare` may change the model, as by adding hooks. That is undone afterwards.
        """
        model, real = self.model, list(map(shard_of, self.model.parameters()))
        adopt(model)
        layouts = None if plan is None or mesh is None else layouts_of(plan, model, mesh)
        with (
            self.fakes.swapped_into(model, layouts),
            intercepting(DryRunCollectives(self._note)),
            torch.autograd.set_multithreading_enabled(False),
            warnings.catch_warnings(action="ignore"),
            self._observing(),
        ):
            if plan is not None and mesh is not None:
                apply.prepare(model, mesh, plan)()
            prepare()
            self.parameters, self.buffers = dict(model.named_parameters()), dict(model.named_buffers())
            spread = [t.process_mesh for t in self.parameters.values() if isinstance(t, DistTensor)]
            self.meshes = list(dict.fromkeys([mesh] if mesh else spread))
            self._hook_modules()
            args, kwargs = self.fakes.of(tuple(self.example), objects=4)
            self._base = next(callsite.frames())
            with self.fakes.without_squares(tensors_in((args, kwargs))):
                output = model(*args, **kwargs)
            self._phase = "output"
            self._find_roots(output)
            nodes = graph_of(tensors_in(output, objects=2))
            self._find_saved(nodes)
            if backward:
                self._backward(
                    [*real, *(leaf for node in nodes if (leaf := _torch.autograd.leaf_of(node)) is not None)]
                )

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        hooks.observe(self)
        try:
            yield
        finally:
            hooks.observe(None)
            for tensor, cache in self._reshard_caches.values():
                swap_reshard_cache(tensor, cache)
            self._base = None

    def _hook_modules(self) -> None:
        names = {module: name for name, module in self.model.named_modules()}

        def enter(module: nn.Module, args: tuple) -> None:
            self._stack.append((names[module], Counter()))
            self.outputs.setdefault(names[module], [])

        def leave(module: nn.Module, args: tuple, output: Any) -> None:
            self._stack.pop()
            if self._phase == "forward":
                shown = [layout_of(t) if isinstance(t, DistTensor) else t.shape for t in tensors_in(output, 1)]
                self.outputs[names[module]] = shown

        for module in names:
            module.register_forward_pre_hook(enter, prepend=True)
            module.register_forward_hook(leave, always_call=True)

    def watch(self, op: Op, args: tuple, kwargs: dict[str, Any], run: Callable[[], Any], whole: bool) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if (
                isinstance(tensor, DistTensor)
                and id(tensor) not in self._reshard_caches
                and not _torch.compiler.is_fake(shard_of(tensor))
            ):
                self._reshard_caches[id(tensor)] = (tensor, swap_reshard_cache(tensor))
        module, counts = self._stack[-1]
        outer, self._origin = self._origin, self._locate(Site(module, op.name, counts[op.name]))
        counts[op.name] += not whole  # as placement hints count calls
        self.marks.append((_torch.autograd.next_priority(), self._origin))
        try:
            return run()
        finally:
            self._origin = outer

    def counts_as_sharded(self, layout: Layout) -> bool:
        """The planner traces on one rank, and must see the steps that several would take."""
        return len(layout.mesh.ranks) == 1

    def note_fallback(self, name: str) -> None:
        self.fallbacks.append((name, self._origin or self._locate(Site(self._stack[-1][0], name, 0))))

    def _locate(self, site: Site) -> Origin:
        """At the innermost line of the user's code, or of torch's in a model that is all torch's."""
        found = Origin(site, "", 0)
        for frame in callsite.frames(until=self._base):
            if callsite.is_users(frame):
                return Origin(site, frame.f_code.co_filename, frame.f_lineno)
            if not found.file and frame.f_code.co_name == "forward" and callsite.package_of(frame) == "torch":
                found = Origin(site, frame.f_code.co_filename, frame.f_lineno)
        return found

    def _note(self, collective: Collective) -> None:
        origin = self._origin
        if origin is None and self._phase == "backward":
            node = _torch.autograd.running_node()
            if node is not None and (mark := self._mark_of(node)) is not None:
                origin = self.marks[mark][1]
        elif origin is None:  # asked for by name, as with `ol.reshard`
            origin = self._locate(Site(self._stack[-1][0], "reshard", 0))
            self.marks.append((_torch.autograd.next_priority() - 1, origin))
        traffic = Traffic(collective.op, collective.nbytes, self._spanned(collective.ranks), self._phase)
        self.events.append(Event(traffic, origin))

    def _spanned(self, ranks: tuple[int, ...]) -> tuple[str, ...]:
        for mesh in self.meshes:
            if set(ranks) <= set(mesh.ranks):
                along = zip(*(mesh.coordinate(rank) or () for rank in ranks), strict=True)
                return tuple(name for name, at in zip(mesh.names, along, strict=True) if len(set(at)) > 1)
        return (f"ranks {list(ranks)}",)

    def _mark_of(self, node: Any) -> int | None:
        """None for a node that belongs to a parameter, whose priority is not its age."""
        if not self.marks or (priority := _torch.autograd.priority(node)) >= _torch.autograd.next_priority():
            return None
        return max(bisect.bisect_right(self.marks, priority, key=lambda mark: mark[0]) - 1, 0)

    def _find_roots(self, output: Any) -> None:
        """The loss if the model returns one. Otherwise its first output, of which the caller will compute a loss."""
        tracked = [t for t in tensors_in(output, objects=2) if t.requires_grad]
        self.roots = [t for t in tracked if t.ndim == 0][:1] or tracked[:1]

    def _find_saved(self, nodes: set[Any]) -> None:
        state = [shard_of(t) for t in (*self.parameters.values(), *self.buffers.values())]
        seen = {_torch.tensors.storage_id(t) for t in state if t.layout is torch.strided}
        for node in sorted(nodes, key=_torch.autograd.priority):
            for tensor in map(shard_of, _torch.autograd.saved_by(node)):
                if tensor.layout is torch.strided and (mark := self._mark_of(node)) is not None:
                    storage = _torch.tensors.storage_id(tensor)
                    self.saved.append(Saved(mark, storage, tensor.untyped_storage().nbytes(), storage not in seen))
                    seen.add(storage)

    def _backward(self, leaves: list[Tensor]) -> None:
        """A closure can reach real tensors past their substitutes. Their gradients and graphs must stay as they are."""
        roots = [shard_of(reduced(root)) for root in self.roots]
        own = {id(shard_of(fake)) for fake in self.fakes.made()}
        real = [
            leaf for leaf in leaves if leaf.requires_grad and id(leaf) not in own and not _torch.compiler.is_fake(leaf)
        ]
        self._phase = "backward"
        try:
            for leaf in real:
                leaf.requires_grad_(False)
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots], retain_graph=True)
        finally:
            for leaf in real:
                leaf.requires_grad_(True)


def graph_of(tensors: list[Tensor]) -> set[Any]:
    pending, nodes = [shard_of(tensor).grad_fn for tensor in tensors], set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """What a model has to say about a dry run's inputs is nothing to the user."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def attempt(name: str, model: nn.Module, run: Callable[[bool], Result]) -> Result:
    """`run(concrete)` on fake tensors, or failing that on real ones, as a model that routes by its values needs."""
    advice = "Give an example on which model(*args, **kwargs) runs."
    for concrete in (False, True):
        try:
            return run(concrete)
        except PlanError:
            raise
        except Exception as error:
            cause = error
        if not concrete and sum(p.numel() * p.element_size() for p in model.parameters()) > CONCRETE_BYTES:
            advice += f" One whose path depends on its weights' values may have at most {CONCRETE_BYTES >> 30} GiB."
            break
    raise PlanError(
        f"{name}: the model failed on the example, with {type(cause).__name__}: {cause}\n{advice}"
    ) from cause
