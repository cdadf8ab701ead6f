"""Find the fastest arrangements that fit: best first, so that one which cannot win is never priced in full."""

import bisect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from oarlock.parallel.auto.choosing.estimate import BATCH_DIMS, ZERO_DIMS, Arrangement, Estimate, Estimator, Sizes

ORDER = ("pp", "dp_replicate", "dp", "ep", "cp", "tp")
"""Of a mesh's dimensions. The later ones send more, and so get the ranks that are nearest."""
_TOKENS = 256
"""A rank is given no shorter piece of a sequence."""
_INTERLEAVED = 16
"""The most ranks along "pp" that are offered two stages each. With more, transfers outweigh the bubble."""
_MARGIN, _NOISE = 1.04, 1e-3
"""A simpler arrangement wins unless another is faster by this factor and by so many seconds."""


class Fixed(NamedTuple):
    """What the caller has settled. The search chooses what is None."""

    sizes: Sizes | None = None
    zero: int | None = None
    microbatches: int | None = None
    stages: Any = None
    schedule: str | None = None
    recomputed: tuple[str, ...] | None = None
    interleaves: bool = True
    """Whether the search may give each rank two stages."""


def complexity(way: Arrangement) -> tuple:
    """What a user would rather do without, most of all first."""
    sizes = (way.size(name) for name in ("pp", "cp", "ep", "tp", "dp_replicate"))
    return *sizes, len(way.recomputed), way.microbatches, way.stages is not None, way.zero, way.schedule != "1f1b"


def sizes_from(**sizes: int) -> Sizes:
    """In the order of `ORDER`. There is always a "dp", which loaders and optimizers are told by name."""
    return tuple((name, sizes.get(name, 1)) for name in ORDER if sizes.get(name, 1) > 1 or name == "dp")


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


class Search:
    """With `unborn`, a rank that no other dimension gives only a part of the model must have stage 3 of ZeRO."""

    def __init__(self, estimator: Estimator, ranks: int, fixed: Fixed, unborn: bool = False) -> None:
        self.estimator, self.workload, self.ranks, self.fixed = estimator, estimator.workload, ranks, fixed
        self.unborn = unborn

    def fastest(self, cap: float, count: int = 1) -> list[Estimate]:
        """The best arrangement on each of the best `count` meshes."""
        for widths in self._widths():
            if found := self._fastest([sizes for tp in widths for sizes in self.meshes(tp)], cap, count):
                return found
        return []

    def leanest(self) -> list[Arrangement]:
        """On each mesh, those that may need the least memory."""
        found = []
        for sizes in (sizes for widths in self._widths() for tp in widths for sizes in self.meshes(tp)):
            way = Arrangement(sizes, 0, self._microbatches(sizes)[-1], *self._pipelines(sizes)[0])
            recomputed = [self.fixed.recomputed]
            if self.fixed.recomputed is None:
                recomputed = [(), self.estimator.recomputable(way.size("tp"))]
            found += [way._replace(zero=z, recomputed=names or ()) for z in self.zeros(sizes) for names in recomputed]
        return found

    def _widths(self) -> Iterator[list[int]]:
        """The sizes of "tp". Each costs a dry run, so one that leaves a host comes only if no other will do."""
        if self.fixed.sizes is not None:
            yield [dict(self.fixed.sizes).get("tp", 1)]
            return
        sizes = divisors(self.ranks)
        yield (tried := [tp for tp in sizes if tp <= self.estimator.cluster.per_host])
        for tp in sizes[len(tried) :]:
            yield [tp]
            if any(next(self.meshes(earlier), None) for earlier in tried):
                return
            tried = [tp]

    def meshes(self, tp: int) -> Iterator[Sizes]:
        if self.fixed.sizes is not None:
            yield self.fixed.sizes
            return
        workload, per_host = self.workload, self.estimator.cluster.per_host
        for pp in divisors(self.ranks // tp):
            if not self.can_cut(pp):
                continue
            for cp in filter(self._can_split_sequence, divisors(self.ranks // tp // pp)):
                if (batch := self.ranks // tp // pp // cp) * (self.fixed.microbatches or 1) > workload.rows:
                    continue
                for ep in divisors(math.gcd(batch, workload.experts or 1)):
                    # Hybrid sharding keeps ZeRO's gathers inside a host.
                    inside = per_host // (ep * cp * tp) if per_host % (ep * cp * tp) == 0 else 0
                    hybrid = [inside] * (inside * ep * cp > 1 and inside < batch // ep and batch // ep % inside == 0)
                    for dp in (batch // ep, *hybrid):
                        yield sizes_from(pp=pp, dp_replicate=batch // ep // dp, dp=dp, ep=ep, cp=cp, tp=tp)

    def can_cut(self, pp: int) -> bool:
        stages = self.fixed.stages
        if stages is None:
            return pp == 1 or pp <= self.workload.running_blocks
        count = len(stages) + 1 if isinstance(stages, tuple) else stages
        return count in (pp, 2 * pp - 1, 2 * pp) and (pp > 1 or count == 1)

    def _can_split_sequence(self, cp: int) -> bool:
        lead, parts = self.workload.lead, [part for part in self.workload.figures(1).parts if part.block]
        # Any other layer that mixes tokens, such as a recurrent one, gathers the sequence.
        is_attention = bool(parts) and all(part.attention for part in parts)
        return cp == 1 or (
            self.workload.is_text and is_attention and lead is not None and lead.shape[1] >= cp * _TOKENS
        )

    def _microbatches(self, sizes: Sizes) -> list[int]:
        """Ascending, in steps of about two. Each leaves every rank a row, and as many as the others if that can be."""
        if self.fixed.microbatches is not None:
            return [self.fixed.microbatches]
        rows = self.workload.rows // math.prod(size for name, size in sizes if name in BATCH_DIMS)
        counts, even = [1], divisors(max(rows, 1))
        while (last := counts[-1]) < rows:
            counts.append(next((n for n in even if 1.5 * last <= n <= 3 * last), min(2 * last, rows)))
        return counts

    def _pipelines(self, sizes: Sizes) -> list[tuple[Any, str]]:
        """Pairs of stages and a schedule, the one that holds least first."""
        if (pp := dict(sizes).get("pp", 1)) == 1:
            return [(None, "1f1b")]
        cuts = [self.fixed.stages]
        if self.fixed.stages is None and self.fixed.interleaves and pp <= _INTERLEAVED:
            cuts += [2 * pp] * (2 * pp <= self.workload.running_blocks)
        found = []
        for stages in cuts:
            usual = "1f1b" if len(self.workload.cut(pp, stages).starts) < pp else "interleaved"
            found += [
                (stages, name) for name in ([self.fixed.schedule] if self.fixed.schedule else [usual, "zero_bubble"])
            ]
        return found

    def zeros(self, sizes: Sizes) -> list[int]:
        if self.fixed.zero is not None:
            return [self.fixed.zero]
        split = {name for name, size in sizes if size > 1}
        if split.isdisjoint(ZERO_DIMS):
            return [0]
        if self.unborn and split.isdisjoint(("pp", "ep", "tp")):
            return [3]
        return [1, 2, 3] if "dp_replicate" in split and self.fixed.sizes is None else [0, 1, 2, 3]

    def _fastest(self, meshes: list[Sizes], cap: float, count: int) -> list[Estimate]:
        estimator = self.estimator
        starts = [(estimator.least_seconds(sizes, n), sizes, n) for sizes in meshes for n in self._microbatches(sizes)]
        found: list[Estimate] = []
        best: dict[Sizes, Estimate] = {}
        limit = math.inf

        def may_win(way: Arrangement, least: float) -> bool:
            if (rival := best.get(way.sizes)) is None:
                return least <= limit
            is_simpler = complexity(way) < complexity(rival.arrangement)
            return least <= min(limit, _near(rival.seconds) if is_simpler else rival.seconds)

        for least, sizes, microbatches in sorted(starts):
            if least > limit:
                break
            if not may_win(Arrangement(sizes, 0, microbatches), least):
                continue
            for way in self._fitting(sizes, microbatches, cap, lambda way: may_win(way, estimator.busy_seconds(way))):
                found.append(estimate := estimator.estimate(way))
                best[sizes] = min(best.get(sizes, estimate), estimate, key=lambda each: each.seconds)
                if len(best) >= count:
                    limit = _near(sorted(each.seconds for each in best.values())[count - 1])
        return _ranked(found, count)

    def _fitting(
        self, sizes: Sizes, microbatches: int, cap: float, is_hopeful: Callable[[Arrangement], bool]
    ) -> Iterator[Arrangement]:
        """For each stage of ZeRO, up to the lowest that needs no recomputation, with as little of that as fits."""
        for stages, schedule in self._pipelines(sizes)[: 1 if microbatches == 1 else None]:
            for zero in self.zeros(sizes):
                way = Arrangement(sizes, zero, microbatches, stages, schedule, self.fixed.recomputed or ())
                if way.effective_schedule != schedule and self.fixed.schedule is None:
                    break
                need = self.estimator.need(way)
                if need.total <= cap:
                    yield from filter(is_hopeful, [way])
                    break
                if self.fixed.recomputed is None and need.weights + need.training <= cap and is_hopeful(way):
                    yield from filter(is_hopeful, self._recomputing(way, cap))

    def _recomputing(self, way: Arrangement, cap: float) -> Iterator[Arrangement]:
        def with_blocks(count: int) -> Arrangement:
            return way._replace(recomputed=self.estimator.recomputable(way.size("tp"), count))

        def fits(count: int) -> bool:
            return self.estimator.need(with_blocks(count)).total <= cap

        if fits(most := len(self.estimator.recomputable(way.size("tp")))):
            yield with_blocks(bisect.bisect_left(range(most), True, key=fits))


def _near(seconds: float) -> float:
    return seconds * _MARGIN + _NOISE


def _ranked(found: list[Estimate], count: int) -> list[Estimate]:
    ranked: list[Estimate] = []
    while found and len(ranked) < count:
        limit = _near(min(each.seconds for each in found))
        ranked.append(min((e for e in found if e.seconds <= limit), key=lambda e: complexity(e.arrangement)))
        found = [each for each in found if each.arrangement.sizes != ranked[-1].arrangement.sizes]
    return ranked
