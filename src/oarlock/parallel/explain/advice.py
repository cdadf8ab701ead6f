"""What `oarlock plan` says: the best few arrangements for a cluster, each with its prediction and the code to paste."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from oarlock._util.progress import progress
from oarlock.errors import PlanError
from oarlock.parallel.auto.choosing.chooser import USABLE, refusal
from oarlock.parallel.auto.choosing.cluster import Cluster
from oarlock.parallel.auto.choosing.estimate import Arrangement, Estimate, Estimator
from oarlock.parallel.auto.choosing.search import Fixed, Search, sizes_from
from oarlock.parallel.auto.choosing.workload import Workload
from oarlock.parallel.auto.memory import readable
from oarlock.parallel.auto.recompute import modules_for, spread
from oarlock.parallel.auto.weights import Weights
from oarlock.parallel.dry_run.run import Example
from oarlock.parallel.explain import markup
from oarlock.parallel.explain.markup import tag
from oarlock.parallel.explain.timeline import Timeline
from oarlock.parallel.pipeline.schedules import read_schedule


def advise(
    model: nn.Module,
    sample: Mapping[str, Tensor],
    rows: int,
    ranks: int,
    room: int,
    cluster: Cluster,
    layouts: Sequence[Mapping[str, Any]] = (),
    shown: int = 4,
) -> "Advice":
    """`sample` is a few of a batch's `rows`. Each of `layouts` has a mesh's sizes, and whichever settings are fixed."""
    workload = Workload(Weights(model, Example((), dict(sample))), cluster.is_accelerator, None, (), rows)
    estimator, cap = Estimator(workload, cluster), room * USABLE
    with progress("planning"):
        if workload.weights.trace is None:
            raise PlanError(
                f"{type(model).__name__} does not run without its weights' values, so its activations cannot be told. "
                "Plan a config with fewer or narrower layers, whose weights take at most 2 GiB."
            )
        searches = [Search(estimator, ranks, _fixed(workload, layout)) for layout in layouts]
        own = [(search.fastest(cap) or [estimator.estimate(_leanest(search))])[0] for search in searches]
        search = Search(estimator, ranks, Fixed())
        if not (best := search.fastest(cap, shown) if shown else []) and not own:
            raise refusal(estimator, _leanest(search), room, USABLE)
    return Advice(estimator, ranks, room, sorted(best, key=lambda found: found.seconds), own)


def _fixed(workload: Workload, layout: Mapping[str, Any]) -> Fixed:
    schedule, count = layout.get("schedule"), layout.get("recompute")
    if layout.get("microbatches", 1) > workload.rows:
        raise PlanError(f"a batch of {workload.rows} rows cannot be {layout['microbatches']} microbatches. Give fewer.")
    return Fixed(
        sizes_from(**layout),
        layout.get("zero"),
        layout.get("microbatches"),
        layout.get("stages"),
        None if schedule is None else read_schedule(schedule),
        None if count is None else modules_for(workload.model, workload.blocks, count),
    )


def _leanest(search: Search) -> Arrangement:
    return min(search.leanest(), key=lambda way: search.estimator.need(way).total)


@dataclass
class Advice:
    estimator: Estimator
    ranks: int
    room: int
    best: list[Estimate]
    own: list[Estimate]

    def __str__(self) -> str:
        lines = [self._title(), *self._notes()]
        for label, found in self._labelled():
            lines += ["", f"{label} {self._headline(found)}", f"   {self._details(found)}"]
            lines += [f"   {line}" for line in self._code(found.arrangement)]
        return "\n".join(lines)

    def to_html(self, path: str | os.PathLike) -> None:
        sections = []
        for label, found in self._labelled():
            way = found.arrangement
            sections += [tag("h2", f"{label} {self._headline(found)}"), tag("p", self._details(found))]
            sections.append(tag("pre", "\n".join(self._code(way))))
            if (pp := way.size("pp")) > 1:
                lanes = self.estimator.timeline(way, min(way.microbatches, max(3 * pp, 16)))
                sections.append(Timeline(way.effective_schedule, lanes).html())
        notes = (tag("p", tag("small", note)) for note in self._notes())
        markup.write(path, markup.document(self._title(), *notes, *sections))

    def _labelled(self) -> list[tuple[str, Estimate]]:
        return [*((f"{n}.", found) for n, found in enumerate(self.best, 1)), *(("Yours:", found) for found in self.own)]

    def _title(self) -> str:
        workload = self.estimator.workload
        parameters, row = list(workload.parameters.values()), () if workload.lead is None else workload.lead.shape[1:]
        dtype = str(parameters[0].dtype).removeprefix("torch.")
        return (
            f"{type(workload.model).__name__}: {sum(p.numel() for p in parameters):,} parameters in {dtype}, "
            f"and a batch of {' x '.join(f'{size:,}' for size in (workload.rows, *row))}"
        )

    def _notes(self) -> list[str]:
        cluster = self.estimator.cluster
        return [
            f"{self.ranks:,} rank{'s' * (self.ranks > 1)} of {readable(self.room)}, of which a layout may fill "
            f"{readable(self.room * USABLE)}, and {cluster.per_host} a host",
            f"Every figure is a prediction, for {cluster.flops:.3g} operations a second, {cluster.bandwidth / 1e9:.3g} "
            f"GB/s within a host and {cluster.network / 1e9:.3g} GB/s between hosts.",
        ]

    def _headline(self, found: Estimate) -> str:
        mesh = " x ".join(f"{name}={size}" for name, size in found.arrangement.sizes)
        line = f"{mesh}: {readable(found.need.total)} a rank, {found.seconds:.3g} s a step"
        return line + ", and it does not fit" * (found.need.total > self.room * USABLE)

    def _details(self, found: Estimate) -> str:
        need, count = found.need, found.arrangement.microbatches
        rows = self.estimator.workload.rows
        each = f"{rows // count:,}" + f" or {rows // count + 1:,}" * bool(rows % count)
        return (
            f"weights {readable(need.weights)}, gradients and Adam's state {readable(need.training)}, activations "
            f"{readable(need.activations)}"
            + f", in {count} microbatches with {each} row{'s' * (each != '1')}"
            * (count > 1)
        )

    def _code(self, way: Arrangement) -> list[str]:
        workload = self.estimator.workload
        arguments = [f"ol.init_mesh({', '.join(f'{name}={size}' for name, size in way.sizes)})", f"zero={way.zero}"]
        if names := way.recomputed:
            count = True if len(names) == len(workload.blocks) else len(names)
            arguments.append(f"recompute={count if names == spread(workload.blocks, len(names)) else list(names)}")
        if (pp := way.size("pp")) > 1:
            arguments.append(f"stages={list(workload.cut(pp, way.stages).starts)}")
        lines = [f"model = ol.parallelize(model, {', '.join(arguments)})"]
        if way.microbatches > 1:
            schedule = f", schedule={way.effective_schedule!r}" * (pp > 1)
            step = f"lambda m: model(**m).loss / {way.microbatches}"
            lines.append(f"losses = ol.forward_backward({step}, microbatches{schedule})")
        return lines
