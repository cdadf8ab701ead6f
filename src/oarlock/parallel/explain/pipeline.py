"""Explain a model that is in stages: run them all as if this rank held them, and then tell them apart."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from torch import nn

from oarlock import _torch, comm
from oarlock.errors import PlanError
from oarlock.layout import REPLICATE, Mesh
from oarlock.parallel.auto import data_parallel
from oarlock.parallel.auto.choosing.cluster import Cluster
from oarlock.parallel.auto.choosing.estimate import effective_schedule
from oarlock.parallel.auto.choosing.workload import efforts_of
from oarlock.parallel.auto.roles import Parallelism, parallelism_of, size_of
from oarlock.parallel.dry_run.fake_model import fake_mesh
from oarlock.parallel.dry_run.run import COPIES
from oarlock.parallel.explain.findings import Findings
from oarlock.parallel.explain.timeline import Timeline
from oarlock.parallel.pipeline import placing, schedules
from oarlock.parallel.planner.profile import Profile
from oarlock.parallel.plans import apply
from oarlock.parallel.plans.plan import Plan, sizes_of
from oarlock.tensor.local import shard_of

_MOST_MICROBATCHES = 1024
_NOTE = (
    "Every stage is shown, with the bytes and collectives of one of its ranks, but not the moves between stages. "
    "The memory is this rank's, for the batch in one piece."
)


@dataclass
class Pipeline:
    model: nn.Module
    parallelism: Parallelism
    starts: tuple[str, ...]
    microbatches: int
    schedule: str

    @classmethod
    def of(cls, model: nn.Module, microbatches: Any, schedule: Any) -> "Pipeline | None":
        if (parallelism := parallelism_of(model)) is None or not (starts := placing.starts_of(model)):
            return None
        if microbatches is None:
            microbatches = (
                parallelism.microbatches if parallelism.microbatches > 1 else 2 * size_of(parallelism.mesh, "pp")
            )
        elif not isinstance(microbatches, Integral) or not 0 < int(microbatches) <= _MOST_MICROBATCHES:
            raise PlanError(f"explain: microbatches is {microbatches!r}. Give a number from 1 to {_MOST_MICROBATCHES}.")
        hooks = _torch.modules.forward_hooks(model.get_submodule(starts[0]))
        own = next(hook.schedule for hook in hooks if isinstance(hook, placing.Entrance))
        name = schedules.read_schedule(own if schedule is None else schedule)
        return cls(model, parallelism, starts, int(microbatches), effective_schedule(name, parallelism.zero))

    @property
    def place(self) -> int:
        mesh = self.parallelism.mesh
        return (mesh.coordinate(comm.rank()) or (0,) * mesh.ndim)[mesh.axis("pp")]

    def run(self, dry_run: Profile) -> None:
        whole = self.parallelism.mesh
        common = fake_mesh(Mesh(np.take(whole.tolist(), [0], whole.axis("pp")), whole.names))

        def prepare() -> None:
            for name in self.starts:
                block = self.model.get_submodule(name)
                _torch.modules.drop_forward_hooks(block, lambda hook: isinstance(hook, placing.Entrance))
            tensors = data_parallel.tensors_of(apply.argument_names(self.model), *dry_run.example)
            inputs: dict[str, Any] = {
                name: (REPLICATE,) * common.ndim for name, t in tensors.items() if t.requires_grad
            }
            inputs |= data_parallel.split_batch(replace(self.parallelism, mesh=common), tensors).inputs
            apply.prepare(self.model, common, Plan(sizes_of(common), {}, {}, inputs))()

        dry_run.fakes.common = common
        dry_run.run(prepare=prepare)

    def added_to(self, findings: Findings, dry_run: Profile) -> Findings:
        for row in findings.rows:
            row.stage = self.starts.index(row.name) + 1 if row.name in self.starts else None
        return replace(
            findings,
            meshes=[self.parallelism.mesh],
            memory=self._memory(dry_run),
            notes=[*findings.notes, _NOTE],
            timeline=self._timeline(dry_run),
        )

    def _stages(self, modules: Iterable[str]) -> list[int]:
        """Of calls in the order in which they ran, from the modules that made them."""
        begun = (max((f"{m}.".startswith(f"{start}.") * n for n, start in enumerate(self.starts, 1))) for m in modules)
        return list(itertools.accumulate(begun, max))

    def _memory(self, dry_run: Profile) -> int:
        pp, stages = size_of(self.parallelism.mesh, "pp"), self._stages(at.site.module for _, at in dry_run.marks)
        saved = [each for each in dry_run.saved if schedules.owner(stages[each.mark], pp) == self.place]
        named = self.model.named_parameters()
        own = [
            dry_run.parameters[n] for n, p in named if not (stage := placing.stage_of(p)) or stage.place == self.place
        ]
        state = sum(shard_of(p).nbytes * (COPIES if p.requires_grad else 1) for p in own)
        return state + dry_run.buffer_bytes + sum(each.nbytes for each in saved if each.is_new)

    def _timeline(self, dry_run: Profile) -> Timeline:
        cluster, work, count = Cluster.usual(1, comm.device().type != "cpu"), dry_run.work, len(self.starts) + 1
        stages, costs = self._stages(call.origin.site.module for call in work), []
        for stage in range(count):
            efforts = efforts_of([call for call, own in zip(work, stages, strict=True) if own == stage])
            seconds = (cluster.busy(each.flops, each.nbytes + each.weight_bytes, each.calls) for each in efforts)
            costs.append(schedules.StageCost(*map(float, seconds)))
        steps = schedules.orders(self.schedule, size_of(self.parallelism.mesh, "pp"), count, self.microbatches)
        return Timeline(self.schedule, schedules.timeline(steps, costs))
