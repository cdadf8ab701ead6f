"""What a model asks of a rank, part by part: one dry run for each size of "tp", through the dispatch that will run it.

The dry run has the whole example on one data-parallel rank. Other dimensions only divide its figures.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock.layout import REPLICATE, Mesh, Placement
from oarlock.parallel.auto import data_parallel, sequence_parallel
from oarlock.parallel.auto.roles import size_of
from oarlock.parallel.auto.weights import Weights
from oarlock.parallel.dry_run.fake_model import fake_mesh
from oarlock.parallel.dry_run.run import attempt, quietly
from oarlock.parallel.pipeline import cutting
from oarlock.parallel.planner.profile import Part, Profile, Work
from oarlock.parallel.planner.trace import PARAMETER
from oarlock.parallel.plans import apply
from oarlock.parallel.plans.plan import Plan
from oarlock.tensor.local import strides_of
from oarlock.tensor.operands import is_dense

_SHALLOW = 4
"""With no more blocks than this, none could be skipped."""
_ELEMENTWISE_BACKWARD = 1.5
"""How much more memory backward touches than forward, in a call that is no product."""


class Effort(NamedTuple):
    """Of one pass. Each is a number, or an array with one for each part."""

    flops: Any
    nbytes: Any
    weight_bytes: Any
    calls: Any


def efforts_of(work: Sequence[Work]) -> tuple[Effort, Effort, Effort]:
    """Forward, backward to the activations, and backward to the weights."""
    passes = np.zeros((3, 4))
    for call in work:
        if call.flops:  # a product of two activations has two gradients
            times: list[float] = [1, call.to_inputs * (1 if call.weight_bytes else 2), call.to_weights]
        else:
            times = [1, (call.to_inputs or call.to_weights) * _ELEMENTWISE_BACKWARD, 0]
        passes += np.outer(times, [call.flops, call.nbytes, call.weight_bytes, 1])
    return Effort(*passes[0]), Effort(*passes[1]), Effort(*passes[2])


class Figures:
    """A profile's parts, as arrays."""

    def __init__(self, parts: list[Part], tp: int) -> None:
        self.parts = parts

        def of(figure: Any) -> np.ndarray:
            return np.array([figure(part) for part in parts], dtype=float)

        self.passes = [Effort(*each) for each in np.array([efforts_of(p.work) for p in parts]).transpose(1, 2, 0)]
        self.is_tracked = self.passes[1].calls + self.passes[2].calls > 0
        self.saved, self.saved_fixed = of(lambda p: p.saved), of(lambda p: p.saved_fixed)
        self.entering = of(lambda p: p.entering)
        self.kept = of(lambda p: p.entering + p.cached) * self.is_tracked
        """If it is recomputed."""
        self.again = of(lambda p: p.saved - p.entering_saved)
        """Besides that, while it is."""
        self.deferred = of(lambda p: p.deferred)
        self.collectives = of(lambda p: len(p.traffic))
        self.received = of(lambda p: sum(_received(each.op, each.nbytes, tp) for each in p.traffic))
        self.routings, self.routed = of(lambda p: len(p.routed)), of(lambda p: sum(p.routed))
        self.part_of: dict[str, int] = {}
        """For each parameter, the first part that reads it."""
        self.read_again: set[tuple[str, int]] = set()
        """Tied parameters, each with a later part that reads it."""
        for number, part in enumerate(parts):
            for name in (name for call in part.work for name in call.parameters):
                if self.part_of.setdefault(name, number) != number:
                    self.read_again.add((name, number))


def _received(op: str, nbytes: int, ranks: int) -> float:
    """`nbytes` are those of the collective's input."""
    return nbytes * (ranks - 1) / {"all_reduce": ranks / 2, "all_gather": 1}.get(op, ranks)


class Kind(NamedTuple):
    """What parameters that cost the same have in common."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    is_trained: bool
    placements: tuple[tuple[str, Placement], ...]


class Workload:
    """`rows` stands for the example's own, if it is a small sample of the batch. `named` are modules to recompute."""

    def __init__(
        self, weights: Weights, is_accelerator: bool, mesh: Mesh | None, named: Sequence[str], rows: int | None = None
    ) -> None:
        self.weights, self.model, self.mesh, self._is_accelerator = weights, weights.model, mesh, is_accelerator
        example, self.parameters = weights.example, dict(self.model.named_parameters())
        batch = {} if example is None else data_parallel.tensors_of(apply.argument_names(self.model), *example)
        self.lead: Tensor | None = next(iter(batch.values()), None)
        self.example_rows = 1 if self.lead is None else max(len(self.lead), 1)
        self.rows = rows or self.example_rows
        self.is_text = self.lead is not None and self.lead.ndim == 2 and not self.lead.is_floating_point()
        self.buffer_bytes = sum(buffer.nbytes for buffer in self.model.buffers() if is_dense(buffer))
        self.blocks = cutting.blocks_of(self.model)
        apart = [b for b in self.blocks if not any(_holds(b, name) or _holds(name, b) for name in named)]
        self._spans = [*named, *apart]
        self.is_blind = self.lead is None
        """Whether the activations go uncounted."""
        self.figures, self.cut = functools.cache(self._figures), functools.cache(self._cut)
        self.kinds, self._along = functools.cache(self._kinds), functools.cache(self._placements)

    @functools.cached_property
    def given_layouts(self) -> dict[Tensor, Any]:
        assert self.mesh is not None
        return self.weights.layouts(self.mesh)

    def _placements(self, name: str, size: int) -> dict[Tensor, Placement]:
        if size == 1:
            return {}
        if self.mesh is not None:
            return {
                p: at.placements[at.mesh.axis(name)] for p, at in self.given_layouts.items() if name in at.mesh.names
            }
        return {p: at.placements[0] for p, at in self.weights.layouts(Mesh(range(size), [name])).items()}

    def _kinds(self, tp: int, ep: int) -> tuple[list[Kind], np.ndarray]:
        """The kinds of parameter, and the number of each parameter's kind."""
        sizes = {"tp": tp, "ep": ep} if self.mesh is None else {n: size_of(self.mesh, n) for n in self.mesh.names}
        splits = {name: self._along(name, size) for name, size in sizes.items() if name != "pp"}
        numbers: dict[Kind, int] = {}
        own = []
        for p in self.parameters.values():
            placements = tuple(
                (name, split[p]) for name, split in splits.items() if split.get(p, REPLICATE) != REPLICATE
            )
            kind = Kind(tuple(p.shape), tuple(strides_of(p)), p.itemsize, p.requires_grad, placements)
            own.append(numbers.setdefault(kind, len(numbers)))
        return list(numbers), np.array(own, dtype=int)

    def _figures(self, tp: int) -> Figures:
        example, traced = self.weights.example, None if self.is_blind else self.weights.trace
        if example is None or traced is None:
            return Figures([Part(None)], tp)
        mesh, split = fake_mesh(Mesh(range(tp), ["tp"])), self._along("tp", tp)
        parameters: dict[str, Any] = {name: [split.get(p, REPLICATE)] for name, p in self.parameters.items()}
        plan = Plan({"tp": tp}, parameters, {}, {name: [REPLICATE] for name in traced.aliases})

        def run(concrete: bool, skips: bool = False) -> list[Part]:
            profile = Profile(
                self.model, example, concrete or traced.fakes.concrete, self._spans, self._is_accelerator, skips
            )
            profile.run(mesh, plan, backward=False, prepare=lambda: sequence_parallel.install(self.model, mesh))
            return [part for part in profile.parts if part.work or part.block or part.saved or part.traffic]

        with torch.inference_mode(False), torch.enable_grad(), quietly():
            # A model that looks into its blocks, or into the cache that they fill, may miss the skipped ones.
            with contextlib.suppress(Exception):
                if len(self._spans) > _SHALLOW:
                    return Figures(run(False, skips=True), tp)
            return Figures(attempt("parallelize", self.model, run) or [Part(None)], tp)

    @functools.cached_property
    def uses(self) -> list[cutting.Use]:
        if (traced := self.weights.trace) is None:
            return cutting.uses_by_size(self.model)
        names = {node.results[0].storage: node.site.module for node in traced.nodes if node.kind is PARAMETER}
        read = [(node, tuple(names[v.storage] for v in node.operands if v.storage in names)) for node in traced.nodes]
        return [cutting.Use(node.site.module, own, node.kind.flops) for node, own in read if own or node.kind.flops]

    @functools.cached_property
    def running_blocks(self) -> int:
        """The most stages that there can be."""
        return len({part.block for part in self.figures(1).parts} & set(self.blocks))

    def _cut(self, pp: int, stages: Any) -> cutting.Cut:
        if pp == 1:
            return cutting.Cut((), dict.fromkeys(self.parameters.values(), 0))
        return cutting.cut(self.model, pp, stages, self.uses)

    def stages_of_parts(self, tp: int, cut: cutting.Cut) -> np.ndarray:
        """A part is in the stage of the first weight that it is the first to read, or else in the one before's."""
        figures = self.figures(tp)
        firsts = {part: cut.stage_of[self.parameters[name]] for name, part in reversed(figures.part_of.items())}
        return np.array(list(itertools.accumulate((firsts.get(i, 0) for i in range(len(figures.parts))), max)))

    @functools.cached_property
    def experts(self) -> int:
        """How many a layer has, if tokens can be sent to them."""
        if not self.figures(1).routings.any():
            return 0
        return Counter(len(p) for p, at in self._along("ep", 2).items() if at != REPLICATE).most_common(1)[0][0]


def _holds(outer: str, inner: str) -> bool:
    return f"{inner}.".startswith(f"{outer}.")
