"""`ol.explain`: dry-run a step, and group what it did by module."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from oarlock import comm
from oarlock.errors import PlanError
from oarlock.layout import Mesh
from oarlock.parallel.dry_run.fake_model import fake_mesh, require_traceable
from oarlock.parallel.dry_run.run import Example, attempt
from oarlock.parallel.explain import markup, page, table
from oarlock.parallel.explain.findings import Findings, Row
from oarlock.parallel.explain.pipeline import Pipeline
from oarlock.parallel.planner.profile import Profile
from oarlock.parallel.plans.plan import Plan
from oarlock.parallel.plans.records import Traffic
from oarlock.tensor import DistTensor
from oarlock.tensor.local import grad_store, layout_of, shard_of


class Report:
    """One step as this rank would run it. `str()` is a table."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.collectives: list[Traffic] = [event.traffic for event in findings.events]
        """In order, each with `.op`, `.nbytes`, `.over` and `.phase`."""
        self.fallbacks: list[str] = [name for name, _ in findings.fallbacks]
        self.memory: int = findings.memory
        """Bytes, counted as `ol.plan` counts them."""
        self.repeated: dict[str, tuple[str, ...]] = {
            row.name: tuple(dict.fromkeys(name for call in row.repeated for name in call.repeated))
            for row in findings.rows
            if row.repeated
        }
        """The modules with a product that is not divided, each with the mesh dimensions along which it is not."""

    def __repr__(self) -> str:
        return table.render(self._findings)

    def to_html(self, path: str | os.PathLike) -> None:
        """Write one page that needs no other file, and runs no script."""
        markup.write(path, page.render(self._findings))


def explain(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    plan: Plan | None = None,
    microbatches: int | None = None,
    schedule: str | None = None,
) -> Report:
    """Report the layouts, memory and collectives of `model(*args, **kwargs)` and its backward.

    It is a dry run on fake tensors, which changes nothing and never communicates, so one rank alone may call it.

    Args:
        model: A sharded model, or with `plan` any model.
        args: One whole batch, as for `ol.plan`.
        kwargs: Forward's keyword arguments.
        plan: Layouts to use in place of those that the model has.
        microbatches: How many a pipeline's timeline shows. By default those that were chosen, or two for each rank.
        schedule: That of the timeline, as for `ol.forward_backward`.

    Returns:
        A report that prints as a table, with `to_html(path)`, `collectives`, `fallbacks`, `repeated` and `memory`.

    Raises:
        PlanError: The model fails on the batch or cannot be traced, or `plan` is for another model.

    Example:
        >>> model = ol.shard_layer(nn.Linear(4, 2), ol.init_mesh(tp=2), {"weight": [ol.Shard(1)]})
        >>> [collective.op for collective in ol.explain(model, torch.ones(3, 4)).collectives][0]
        'all_reduce'
    """
    require_traceable("explain", model)
    example, mesh = Example.of("explain", args, kwargs), None
    if plan is not None:
        if not isinstance(plan, Plan):
            raise PlanError(f"explain: plan is a {type(plan).__name__}. Give an ol.Plan, or call ol.shard_layer first.")
        shape = list(plan.mesh.values())
        mesh = Mesh(np.arange(math.prod(shape)).reshape(shape), list(plan.mesh))

    pipeline = None if plan is not None else Pipeline.of(model, microbatches, schedule)
    if pipeline is None and (microbatches, schedule) != (None, None):
        raise PlanError("explain: microbatches and schedule are for a pipeline's timeline, and this model has no 'pp'.")

    def run(concrete: bool) -> Profile:
        dry_run = Profile(model, example, concrete)
        if pipeline is None:
            dry_run.run(mesh and fake_mesh(mesh), plan)
        else:
            pipeline.run(dry_run)
        return dry_run

    dry_run = attempt("explain", model, run)
    findings = _by_module(dry_run, mesh)
    return Report(findings if pipeline is None else pipeline.added_to(findings, dry_run))


def _by_module(dry_run: Profile, planned: Mesh | None) -> Findings:
    rows = {name: Row(name, type(module).__name__) for name, module in dry_run.model.named_modules()}
    for name, parameter in dry_run.parameters.items():
        owner, _, own = name.rpartition(".")
        rows[owner].parameters[own] = layout_of(parameter) if isinstance(parameter, DistTensor) else parameter.shape
        rows[owner].parameter_bytes += shard_of(parameter).nbytes
    for name, outputs in dry_run.outputs.items():
        rows[name].outputs = outputs
    for saved in dry_run.saved:
        rows[dry_run.marks[saved.mark][1].site.module].saved_bytes += saved.nbytes * saved.is_new
    for event in dry_run.events:
        rows[event.origin.site.module if event.origin else ""].events.append(event)
    for name, origin in dry_run.fallbacks:
        rows[origin.site.module].fallbacks.append((name, origin))
    for call in dry_run.work:
        rows[call.origin.site.module].repeated += (call,) * bool(call.repeated)
    # In the order in which they ran, and then those that only hold parameters.
    shown = [rows[name] for name in dict.fromkeys(["", *dry_run.outputs, *(n for n in rows if rows[n].parameters)])]
    notes = []
    if dry_run.fakes.concrete:
        notes.append("The model's path depends on its values, so other batches and weights may send other amounts.")
    if any(isinstance(p, DistTensor) and grad_store(p) is not None for p in dry_run.model.parameters()):
        notes.append("shard_optimizer turns the gradients' sums into reduce-scatters, which is not shown.")
    return Findings(
        shown,
        [planned] if planned else dry_run.meshes,
        0 if planned else comm.rank(),
        dry_run.memory,
        dry_run.events,
        dry_run.fallbacks,
        notes,
        sum(call.flops for call in dry_run.work if call.repeated) / (sum(call.flops for call in dry_run.work) or 1),
        None,
    )
