"""What `parallelize` takes for whatever its caller left open, and what it says if nothing fits.

A script may run its batch in one call, so microbatches come last: only if the mesh is a pipeline, or nothing else fits.
"""

import bisect
import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from oarlock import comm
from oarlock.errors import LayoutError, PlanError
from oarlock.layout import Layout, Mesh
from oarlock.parallel.auto import memory
from oarlock.parallel.auto.choosing.cluster import Cluster
from oarlock.parallel.auto.choosing.estimate import Arrangement, Estimator
from oarlock.parallel.auto.choosing.search import Fixed, Search, complexity, divisors, sizes_from
from oarlock.parallel.auto.choosing.workload import Workload
from oarlock.parallel.auto.memory import Need, readable
from oarlock.parallel.auto.recompute import modules_for
from oarlock.parallel.auto.roles import Parallelism
from oarlock.parallel.auto.weights import Weights
from oarlock.parallel.pipeline import cutting
from oarlock.parallel.pipeline.schedules import read_schedule
from oarlock.parallel.plans.plan import sizes_of
from oarlock.tensor import init_mesh

USABLE = 0.8
"""The share of a rank's memory that is planned for, if the caller gave no figure. Operations need room to work in."""
_USABLE_BLIND = 0.5
"""The same, if there is no example to tell how large the activations are."""
_DOUBLINGS = 12


class Choice(NamedTuple):
    parallelism: Parallelism
    layouts: dict[Tensor, Layout]
    need: Need
    cut: cutting.Cut
    """With no pipeline, it has one stage."""
    schedule: str | None
    """The one that `need` counts on, if a pipeline's default one would not fit."""
    recomputed: tuple[str, ...]
    is_news: bool
    """Whether the caller has to be told: the mesh, recomputation or microbatches were chosen for it."""

    def __str__(self) -> str:
        need, blocks, count = self.need, len(self.recomputed), self.parallelism.microbatches
        counted = "gradients, Adam's state and activations" if need.activations else "gradients and Adam's state"
        line = f"chose {self.parallelism}" + f", recomputing {blocks} block{'s' * (blocks > 1)}" * bool(blocks)
        line += f", on {comm.device().type}: {readable(need.total)} a rank for weights, {counted}"
        return line + f", if ol.forward_backward is given a batch as {count} microbatches" * (count > 1)


class Chooser:
    """The arguments are `parallelize`'s."""

    def __init__(
        self,
        weights: Weights,
        mesh: Mesh | None,
        zero: int | None,
        cap: float | None,
        stages: Any = None,
        recompute: Any = None,
    ) -> None:
        self.weights, self.model, self.mesh, self.cap = weights, weights.model, mesh, cap
        named = None if recompute is None else modules_for(self.model, cutting.blocks_of(self.model), recompute)
        stages = (stages,) if isinstance(stages, str) else tuple(stages) if isinstance(stages, list) else stages
        sizes = None if mesh is None else tuple(sizes_of(mesh).items())
        # Two stages on a rank only cost more transfers, unless the script gives its batches as microbatches.
        self.fixed = Fixed(sizes, zero, stages=stages, recomputed=named, interleaves=False)

    def choose(self) -> Choice:
        """Raises `PlanError` if nothing fits."""
        ranks = self.mesh or init_mesh(dp=-1)
        self.ranks, cluster = len(ranks.ranks), Cluster.at_hand(ranks)
        self.room = memory.at_hand(ranks) if self.cap is None else self.cap
        self.workload = Workload(self.weights, cluster.is_accelerator, self.mesh, self.fixed.recomputed or ())
        self.estimator = Estimator(self.workload, cluster)
        self.workload.is_blind = not self._sees_activations()
        share = 1 if self.cap is not None else _USABLE_BLIND if self.workload.is_blind else USABLE
        for search in self._searches():
            if found := search.fastest(self.room * share):
                # The script may have fewer microbatches than these, and the default schedule then gains more.
                usual = found[0].arrangement._replace(schedule=read_schedule(None))
                fits = self.estimator.need(usual).total <= self.room * share
                return self._choice(usual if fits else found[0].arrangement)
        needs = {way: self.estimator.need(way) for search in self._searches() for way in search.leanest()}
        if not needs:
            raise LayoutError(
                f"parallelize: stages is {self.fixed.stages!r}, and no mesh of {self.ranks} ranks has so many. Give a "
                "mesh too, such as ol.init_mesh(pp=2, dp=-1), and one or two stages for each rank along 'pp'."
            )
        # Unless a cap was asked for, the model may be meant only to run, or for a lighter optimizer than Adam.
        if self.cap is None and (running := [way for way in needs if needs[way].weights <= self.room]):
            running = [way for way in running if way.microbatches == 1] or running
            least = min(needs[way].total for way in running)
            return self._choice(min((way for way in running if needs[way].total <= 1.05 * least), key=complexity))
        best = min(needs, key=lambda way: (needs[way].total, complexity(way)))
        raise refusal(self.estimator, best, self.room)

    def _sees_activations(self) -> bool:
        """A dry run is spared where only recomputation is open, and the example is far too small to call for it."""
        lead, fixed = self.workload.lead, self.fixed
        if lead is None:
            return False
        if fixed.sizes is None or self.cap is not None or len(self._search(fixed).zeros(fixed.sizes)) > 1:
            return self.weights.trace is not None
        is_small = lead.numel() * sum(p.nbytes for p in self.model.parameters()) < self.room
        with contextlib.suppress(PlanError):
            is_open = dict(fixed.sizes).get("pp", 1) > 1 or not (is_small or fixed.recomputed is not None)
            return is_open and self.weights.trace is not None
        return False

    def _search(self, fixed: Fixed) -> Search:
        # A model is left on the meta device so that no rank need hold all of it.
        unborn = any(p.device.type == "meta" for p in self.model.parameters())
        return Search(self.estimator, self.ranks, fixed, unborn)

    def _searches(self) -> Iterator[Search]:
        """In the order of preference."""
        fixed, workload, ranks = self.fixed, self.workload, self.ranks
        once = fixed._replace(microbatches=1)
        if fixed.sizes is not None or (fixed.stages is not None and not workload.is_blind):
            is_pipeline = fixed.sizes is None or dict(fixed.sizes).get("pp", 1) > 1
            yield from map(self._search, [fixed] if is_pipeline else [once, fixed])
        elif workload.is_blind:
            # Ranks that a batch cannot keep busy split the layers. With no example, that would save no memory.
            pp = 1 if fixed.stages is None else max(filter(self._search(fixed).can_cut, divisors(ranks)), default=0)
            for tp in divisors(ranks // pp) if pp else ():
                if workload.lead is None or ranks // pp // tp <= workload.rows:
                    yield self._search(once._replace(sizes=sizes_from(pp=pp, dp=ranks // pp // tp, tp=tp)))
                if workload.lead is None and fixed.zero in (None, 3):
                    return
        else:
            # The example may be smaller than later batches, for which plain data parallel is hard to beat in one host.
            if workload.rows >= ranks and ranks <= self.estimator.cluster.per_host:
                yield self._search(once._replace(sizes=(("dp", ranks),), recomputed=fixed.recomputed or ()))
            yield from map(self._search, (once, fixed))

    def _choice(self, way: Arrangement) -> Choice:
        mesh, workload = self.mesh or init_mesh(**dict(way.sizes)), self.workload
        return Choice(
            Parallelism(mesh, way.zero, way.microbatches),
            workload.given_layouts if self.mesh else self.weights.layouts(mesh),
            self.estimator.need(way),
            workload.cut(way.size("pp"), way.stages),
            way.schedule if way.size("pp") > 1 and way.schedule != read_schedule(None) else None,
            way.recomputed,
            self.mesh is None
            or way.recomputed != (self.fixed.recomputed or ())
            or (way.microbatches > 1 and (way.size("pp") == 1 or self.cap is not None)),
        )


def refusal(estimator: Estimator, best: Arrangement, room: float, usable: float = 1) -> PlanError:
    """`best` needs the least memory, and more than the `usable` share of `room`."""

    def fits(times: int) -> bool:
        sizes = dict(best.sizes) | {"dp": best.size("dp") * times}
        return estimator.need(best._replace(sizes=tuple(sizes.items()), zero=3)).total <= room * usable

    need, ranks = estimator.need(best), math.prod(size for _, size in best.sizes)
    parts = [f"{readable(need.weights)} of weights", f"{readable(need.training)} of gradients and Adam's state"]
    parts += [f"{readable(need.activations)} of activations"] * bool(need.activations)
    least = math.ceil(need.total / usable)
    fixes = [f"{least} bytes ({readable(least)}) of memory a rank"]
    if best.zero < 3 and fits(1):
        fixes.append("zero=3")
    elif times := next((2**n for n in range(1, _DOUBLINGS) if ranks << n <= 1 << 17 and fits(2**n)), None):
        times = bisect.bisect_left(range(times), True, times // 2 + 1, key=fits)
        fixes.append(f"{ranks * times} ranks with zero=3")
    elif need.activations:
        fixes.append("smaller rows, such as shorter sequences, and more ranks")
    return PlanError(
        f"parallelize: the model does not fit in {readable(room)} a rank, on {ranks} rank{'s' * (ranks > 1)}. "
        f"At best, with {best}, a rank holds {', '.join(parts)}. It would fit with {', or with '.join(fixes)}."
    )
