"""`ol.explain`: rehearse a step, and sort what it did by module."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from oarlock import comm
from oarlock.errors import OarlockError, PlanError
from oarlock.layout import Mesh
from oarlock.parallel.dry_run.fake_model import imagined, require_traceable
from oarlock.parallel.dry_run.run import Example, Rehearsal, attempt
from oarlock.parallel.explain import page, table
from oarlock.parallel.explain.findings import Findings, Row
from oarlock.parallel.plans.plan import Plan, Traffic
from oarlock.tensor import DistTensor
from oarlock.tensor.ops.autograd_api import local_of


class Report:
    """One step as this rank would run it. `str()` is a table."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.collectives: list[Traffic] = [event.traffic for event in findings.events]
        """In order, each with `.op`, `.nbytes`, `.over` and `.phase`."""
        self.fallbacks: list[str] = [name for name, _ in findings.fallbacks]
        self.memory: int = findings.memory
        """Bytes, counted as `ol.plan` counts them."""

    def __repr__(self) -> str:
        return table.render(self._findings)

    def to_html(self, path: str | os.PathLike) -> None:
        """Write one page that needs no other file, and runs no script."""
        target = Path(path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(page.render(self._findings), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise OarlockError(f"cannot write {target}: {error.strerror}. Give a file in a writable folder.") from None


def explain(
    model: nn.Module, args: Any = (), kwargs: Mapping[str, Any] | None = None, *, plan: Plan | None = None
) -> Report:
    """What `model(*args, **kwargs)` and its backward hold and send, in the layouts that the model has, or in `plan`'s.

    It runs on fake tensors, changes nothing and never communicates, so one rank alone may call it.
    """
    require_traceable("explain", model)
    example, mesh = Example.of("explain", args, kwargs), None
    if plan is not None:
        if not isinstance(plan, Plan):
            raise PlanError(f"explain: plan is a {type(plan).__name__}. Give an ol.Plan, or call ol.shard_layer first.")
        shape = list(plan.mesh.values())
        mesh = Mesh(np.arange(math.prod(shape)).reshape(shape), list(plan.mesh))

    def run(concrete: bool) -> Rehearsal:
        rehearsal = Rehearsal(model, example, concrete)
        rehearsal.run(mesh and imagined(mesh), plan)
        return rehearsal

    return Report(_sort(attempt("explain", model, run), mesh))


def _sort(rehearsal: Rehearsal, planned: Mesh | None) -> Findings:
    rows = {name: Row(name, type(module).__name__) for name, module in rehearsal.model.named_modules()}
    for name, parameter in rehearsal.parameters.items():
        owner, _, own = name.rpartition(".")
        rows[owner].parameters[own] = parameter._spec.layout if isinstance(parameter, DistTensor) else parameter.shape
        rows[owner].parameter_bytes += local_of(parameter).nbytes
    for name, outputs in rehearsal.outputs.items():
        rows[name].outputs = outputs
    for saved in rehearsal.saved:
        rows[rehearsal.marks[saved.mark][1].site.module].saved_bytes += saved.nbytes * saved.is_new
    for event in rehearsal.events:
        rows[event.origin.site.module if event.origin else ""].events.append(event)
    for name, origin in rehearsal.fallbacks:
        rows[origin.site.module].fallbacks.append((name, origin))
    # In the order in which they ran, and then those that only hold parameters.
    shown = [rows[name] for name in dict.fromkeys(["", *rehearsal.outputs, *(n for n in rows if rows[n].parameters)])]
    notes = []
    if rehearsal.doubles.concrete:
        notes.append("The model's path depends on its values, so other batches and weights may send other amounts.")
    if any(getattr(p, "_split_grad", None) is not None for p in rehearsal.model.parameters()):
        notes.append("shard_optimizer turns the gradients' sums into reduce-scatters, which is not shown.")
    return Findings(
        shown,
        [planned] if planned else rehearsal.meshes,
        0 if planned else comm.rank(),
        rehearsal.memory,
        rehearsal.events,
        rehearsal.fallbacks,
        notes,
    )
