"""The memory and the seconds of one arrangement, by arithmetic on a workload."""

import functools
import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from oarlock.layout import REPLICATE, Layout, Mesh
from oarlock.parallel.auto import recompute
from oarlock.parallel.auto.choosing.cluster import Cluster
from oarlock.parallel.auto.choosing.workload import Figures, Workload
from oarlock.parallel.auto.memory import Need
from oarlock.parallel.pipeline import schedules
from oarlock.parallel.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, Span, StageCost
from oarlock.parallel.planner.cost_model import OPTIMIZER_PASSES
from oarlock.parallel.planner.profile import Attention
from oarlock.parallel.zero.splitting import split_layout

BATCH_DIMS, ZERO_DIMS = ("dp_replicate", "dp", "ep"), ("dp", "ep", "cp")
_ROUNDS = 3
"""With so many microbatches for each rank, a pipeline is in its steady state. More only repeat it."""
_RING_WORK = 2
"""Ring attention runs unfused tiles, which take so many times as long."""
_HIDDEN = 0.8
"""The share of ZeRO's traffic that arithmetic hides, where there is enough of it."""
_IDLE_CALL = 1e-5
"""Seconds for a call of another stage's, which only works out shapes."""

Sizes = tuple[tuple[str, int], ...]
"""A mesh's dimensions, outermost first."""


class Arrangement(NamedTuple):
    sizes: Sizes
    zero: int = 0
    microbatches: int = 1
    stages: Any = None
    """As `parallelize` takes them."""
    schedule: str = "1f1b"
    recomputed: tuple[str, ...] = ()

    def size(self, name: str) -> int:
        return dict(self.sizes).get(name, 1)

    def __str__(self) -> str:
        words = ["mesh " + " x ".join(f"{name}={size}" for name, size in self.sizes), f"zero={self.zero}"]
        words += [f"{self.microbatches} microbatches"] * (self.microbatches > 1)
        return ", ".join(words + [f"recompute={len(self.recomputed)}"] * bool(self.recomputed))

    @property
    def effective_schedule(self) -> str:
        return effective_schedule(self.schedule, self.zero)


def effective_schedule(schedule: str, zero: int) -> str:
    """At stage 3 of ZeRO no weight's gradient is put off, since the weight would stay gathered."""
    return "interleaved" if zero == 3 and schedule == "zero_bubble" else schedule


class Estimate(NamedTuple):
    arrangement: Arrangement
    need: Need
    seconds: float


class _Spread:
    """What depends on the mesh alone."""

    def __init__(self, workload: Workload, cluster: Cluster, sizes: Sizes) -> None:
        self.sizes = named = dict(sizes)
        self.pp, self.tp, self.cp, self.ep = (named.get(name, 1) for name in ("pp", "tp", "cp", "ep"))
        self.link = functools.cache(functools.partial(cluster.link, named))
        self.figures = figures = workload.figures(self.tp)
        kinds, self.kind_of = workload.kinds(self.tp, self.ep)
        self.is_trained = np.array([kind.is_trained for kind in kinds], dtype=bool)
        self.is_expert = np.array(["ep" in dict(kind.placements) for kind in kinds], dtype=bool)
        self._kinds, self._inner = kinds, tuple((name, size) for name, size in sizes if name != "pp" and size > 1)
        placed = {name for kind in kinds for name, _ in kind.placements}
        self.whole = self._bytes(tuple(item for item in self._inner if item[0] in placed), None)
        """For each kind, the bytes in use."""
        self.reads = np.zeros((len(figures.parts), len(kinds)))
        """How many parameters of each kind each part is the first to read."""
        readers = np.array([figures.part_of.get(name, 0) for name in workload.parameters], dtype=int)
        np.add.at(self.reads, (readers, self.kind_of), 1)
        self.attention = _attention(figures, self.cp)

    def _bytes(self, sizes: Sizes, gathered_in_use: bool | None) -> np.ndarray:
        return np.array([_bytes(kind, sizes, gathered_in_use) for kind in self._kinds], dtype=float)

    @functools.cached_property
    def part(self) -> np.ndarray:
        """Those of a rank's part, at stages 1 and 2 of ZeRO."""
        return self._bytes(self._inner, False)

    @functools.cached_property
    def resting(self) -> np.ndarray:
        """The same at stage 3."""
        return self._bytes(self._inner, True)

    def over(self, dims: tuple[str, ...], nbytes: np.ndarray, calls: float) -> np.ndarray:
        """For each kind, the seconds to gather or scatter it over these dimensions. Experts stay where they are."""
        links = self.link(dims), self.link(tuple(name for name in dims if name != "ep"))
        dense, experts = (link.seconds(calls, nbytes * link.foreign) for link in links)
        return np.where(self.is_expert, experts, dense)


@functools.lru_cache(maxsize=8)
def _mesh(sizes: Sizes) -> Mesh:
    shape = [size for _, size in sizes] or [1]
    return Mesh(np.arange(math.prod(shape)).reshape(shape), [name for name, _ in sizes] or None)


@functools.lru_cache(maxsize=16384)
def _bytes(kind: Any, sizes: Sizes, gathered_in_use: bool | None) -> int:
    """On the fullest rank, as ZeRO would split it, or with None as it is."""
    mesh, placed = _mesh(sizes), dict(kind.placements)
    layout = Layout(mesh, kind.shape, tuple(placed.get(name, REPLICATE) for name in mesh.names))
    dims = tuple(name for name in mesh.names if name in ZERO_DIMS)
    if gathered_in_use is not None:
        layout = split_layout(layout, kind.strides, dims, gathered_in_use)
    return layout.largest * kind.itemsize


@functools.lru_cache(maxsize=64)
def _attention(figures: Figures, cp: int) -> np.ndarray:
    """What a split sequence adds to each part's forward: collectives, bytes received, arithmetic and bytes saved."""

    def added(call: Attention) -> tuple[float, ...]:
        heads = math.lcm(call.key_heads, cp)
        if call.key_heads > 1 and call.heads % heads == 0:  # the sequence is exchanged for heads
            keys = call.key_bytes * heads / call.key_heads
            return 4, (call.query_bytes + keys) * (1 - 1 / cp), 0, call.query_bytes / 2 + keys - call.key_bytes
        passed = call.query_bytes + call.key_bytes * cp
        return 3 + cp, passed, call.flops * (_RING_WORK - 1), call.query_bytes / 2

    return np.array([np.reshape([added(a) for a in p.attention if cp > 1], (-1, 4)).sum(0) for p in figures.parts]).T


class _Flight(NamedTuple):
    """The moments at which a rank may hold the most: those at which a backward begins."""

    ranks: np.ndarray
    stages: np.ndarray
    """For each moment, the rank's two stages. They may be the same."""
    alive: np.ndarray
    """For each moment and each of those stages, the microbatches that wait for backward."""
    owed: np.ndarray
    """Likewise, those that wait only for the weights' gradients."""
    running: np.ndarray
    """The stage whose backward then begins."""
    defers: np.ndarray
    """1 if that puts off the weights' gradients, or 0."""


@functools.lru_cache(maxsize=256)
def _flight(schedule: str, pp: int, stages: int, microbatches: int) -> _Flight:
    moments = set()
    for rank, steps in enumerate(schedules.orders(schedule, pp, stages, microbatches)):
        own = rank, rank if stages == pp else stages - 1 - rank
        defers, counts = {step[1:] for step in steps if step.kind == WEIGHTS}, Counter[tuple[str, bool]]()
        for step in steps:
            is_second = step.stage != rank
            if step.kind == BACKWARD:
                held = (counts[kind, second] for kind in (FORWARD, WEIGHTS) for second in (False, True))
                moments.add((rank, *own, *held, step.stage, step[1:] in defers))
            counts[FORWARD, is_second] += (step.kind == FORWARD) - (step.kind == BACKWARD)
            counts[WEIGHTS, is_second] += (step.kind == BACKWARD and step[1:] in defers) - (step.kind == WEIGHTS)
    table = np.array(sorted(moments))
    return _Flight(table[:, 0], table[:, 1:3], table[:, 3:5], table[:, 5:7], table[:, 7], table[:, 8])


class _Stages(NamedTuple):
    total: int
    of_parts: np.ndarray
    owners: np.ndarray
    held: np.ndarray
    """How many parameters of each kind each rank along "pp" holds."""
    borrowed: np.ndarray
    """The same for its copies of other ranks' tied weights, which have gradients but no optimizer."""


class Estimator:
    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self.workload, self.cluster = workload, cluster
        self._spread = functools.cache(functools.partial(_Spread, workload, cluster))
        self._staged, self._mask = functools.cache(self._stage), functools.cache(self._recomputed)
        self.recomputable = functools.cache(self._recomputable)
        self._passes = functools.lru_cache(maxsize=16)(self._seconds_of_parts)

    def _stage(self, pp: int, stages: Any, tp: int, ep: int) -> _Stages:
        workload = self.workload
        cut, (kinds, kind_of) = workload.cut(pp, stages), workload.kinds(tp, ep)
        owners = np.array([schedules.owner(stage, pp) for stage in range(len(cut.starts) + 1)])
        of_parts, (held, borrowed) = workload.stages_of_parts(tp, cut), np.zeros((2, pp, len(kinds)))
        homes = {
            name: (owners[cut.stage_of[p]], kind)
            for (name, p), kind in zip(workload.parameters.items(), kind_of, strict=True)
        }
        for home in homes.values():
            held[home] += 1
        for name, rank in {(name, owners[of_parts[part]]) for name, part in workload.figures(tp).read_again}:
            borrowed[rank, homes[name][1]] += rank != homes[name][0]
        return _Stages(len(owners), of_parts, owners, held, borrowed)

    def _stages(self, way: Arrangement) -> _Stages:
        spread = self._spread(way.sizes)
        return self._staged(spread.pp, way.stages, spread.tp, spread.ep)

    def _recomputed(self, tp: int, names: tuple[str, ...]) -> np.ndarray:
        chosen = set(names)
        return np.array([part.block in chosen for part in self.workload.figures(tp).parts])

    def _recomputable(self, tp: int, count: int | None = None) -> tuple[str, ...]:
        """So many blocks, or all that can be."""
        parts = self.workload.figures(tp).parts
        able = {part.block for part in parts} - {part.block for part in parts if part.writes_arguments}
        blocks = [block for block in self.workload.blocks if block in able]
        return recompute.spread(blocks, len(blocks) if count is None else count)

    def share(self, sizes: Sizes, microbatches: int) -> float:
        """Of the example, that a rank works on in one microbatch."""
        workload, named = self.workload, dict(sizes)
        rows, parts = math.ceil(workload.rows / microbatches), math.prod(named.get(name, 1) for name in BATCH_DIMS)
        own = rows / parts if workload.is_text and rows < parts else math.ceil(rows / parts)
        return own / workload.example_rows / named.get("cp", 1)

    def need(self, way: Arrangement) -> Need:
        spread, stages = self._spread(way.sizes), self._stages(way)
        part = spread.resting if way.zero == 3 else spread.part
        state, gradient, value = (part if way.zero >= stage else spread.whole for stage in (1, 2, 3))
        weights = (stages.held + stages.borrowed) @ value + self.workload.buffer_bytes
        training = stages.held @ ((gradient + 2 * state) * spread.is_trained)
        training += stages.borrowed @ (value * spread.is_trained)
        activations = self._activations(way)
        fullest = np.argmax(weights + training + activations)
        return Need(*(round(float(each[fullest])) for each in (weights, training, activations)))

    def _activations(self, way: Arrangement) -> np.ndarray:
        """The most that each rank along "pp" keeps for backward."""
        spread, stages, share = self._spread(way.sizes), self._stages(way), self.share(way.sizes, way.microbatches)
        figures, is_recomputed = spread.figures, self._mask(spread.tp, way.recomputed)
        added = spread.attention[3] * share + figures.saved_fixed
        kept = np.where(is_recomputed, figures.kept * share, figures.saved * share + added)
        deferred = figures.deferred * share
        each, owed = (np.bincount(stages.of_parts, nbytes, stages.total) for nbytes in (kept, deferred))
        # A recomputed block's weights stay gathered until its backward ends.
        again = figures.again * share + added + (spread.reads @ spread.whole if way.zero == 3 else 0)
        # When backward reaches a part, the later ones of its stage have been freed, but for what they have put off.
        change = again * (is_recomputed & figures.is_tracked) - (np.cumsum(each)[stages.of_parts] - np.cumsum(kept))
        rise = np.zeros((2, stages.total))
        np.maximum.at(rise[0], stages.of_parts, change)
        np.maximum.at(rise[1], stages.of_parts, change + np.cumsum(owed)[stages.of_parts] - np.cumsum(deferred))
        flight = _flight(way.effective_schedule, spread.pp, stages.total, min(way.microbatches, _ROUNDS * spread.pp))
        held = flight.alive * each[flight.stages] + flight.owed * owed[flight.stages]
        peaks = np.zeros(spread.pp)
        np.maximum.at(peaks, flight.ranks, held.sum(1) + rise[flight.defers, flight.running])
        return peaks

    def _seconds_of_parts(self, sizes: Sizes, microbatches: int) -> np.ndarray:
        """For one microbatch, of each part's three passes, with no ZeRO and no recomputation."""
        spread, share = self._spread(sizes), self.share(sizes, microbatches)
        figures, (exchanges, exchanged, ring_flops, _) = spread.figures, spread.attention
        elsewhere = spread.reads @ (spread.whole * spread.is_expert) * (spread.ep - 1)
        passes = [
            self.cluster.busy(
                (effort.flops + ring_flops * times * (effort.flops > 0)) * share,
                effort.nbytes * share + np.maximum(effort.weight_bytes - elsewhere, 0),
                effort.calls,
            )
            for effort, times in zip(figures.passes, (1, 2, 0), strict=True)
        ]
        experts = spread.link(("ep",))
        traffic = (
            spread.link(("tp",)).seconds(figures.collectives, figures.received * share)
            + spread.link(("cp",)).seconds(exchanges, exchanged * share)
            + experts.seconds(3 * figures.routings, 2 * figures.routed * share * experts.foreign)
        )
        # Each move's backward is a move of the same size.
        return np.array([passes[0] + traffic, passes[1] + traffic * figures.is_tracked, passes[2]])

    def least_seconds(self, sizes: Sizes, microbatches: int) -> float:
        """No choice of stages, ZeRO or recomputation is faster."""
        return microbatches * float(self._passes(sizes, microbatches).sum()) / dict(sizes).get("pp", 1)

    def _stage_costs(self, way: Arrangement) -> np.ndarray:
        spread, stages = self._spread(way.sizes), self._stages(way)
        forward, backward, weights = self._passes(way.sizes, way.microbatches)
        backward = backward + forward * (self._mask(spread.tp, way.recomputed) & spread.figures.is_tracked)
        if way.zero >= 2:
            gathers = spread.reads @ spread.over(ZERO_DIMS, spread.whole, 1) * (way.zero == 3)
            sums = spread.over(ZERO_DIMS, spread.whole, 1) + 2 * spread.over(("dp_replicate",), spread.part, 1)
            returning = gathers * spread.figures.is_tracked + spread.reads @ (sums * spread.is_trained)
            # These run beside the arithmetic, unless the same CPUs must do both.
            hidden = _HIDDEN * (self.cluster.is_accelerator or not spread.link(ZERO_DIMS).is_local)
            forward = forward + gathers - hidden * np.minimum(gathers, forward)
            backward = backward + returning - hidden * np.minimum(returning, backward + weights)
        costs = np.array([np.bincount(stages.of_parts, each, stages.total) for each in (forward, backward, weights)]).T
        # Every rank runs the Python of the other stages' forward too.
        calls = np.bincount(stages.of_parts, spread.figures.passes[0].calls, stages.total)
        others = (calls.sum() - np.bincount(stages.owners, calls)) / np.bincount(stages.owners)
        costs[:, 0] = self.cluster.beside(costs[:, 0], others[stages.owners] * _IDLE_CALL)
        return costs

    def _ending(self, way: Arrangement) -> float:
        """The seconds, after the last microbatch, to sum the gradients and to update the weights."""
        spread = self._spread(way.sizes)
        each = OPTIMIZER_PASSES * (spread.part if way.zero else spread.whole) / self.cluster.memory_bandwidth
        if way.zero < 2:
            each = each + 2 * spread.over((*BATCH_DIMS, "cp"), spread.whole, 0)
        if way.zero in (1, 2):
            each = each + spread.over(ZERO_DIMS, spread.whole, 1)
        return float((self._stages(way).held @ (each * spread.is_trained)).max())

    def busy_seconds(self, way: Arrangement) -> float:
        """Of the busiest rank, with its first wait for a microbatch but no later one. It is a bound on `seconds`."""
        costs, owners = self._stage_costs(way), self._stages(way).owners
        waits = (np.cumsum(costs[:, 0]) - costs[:, 0])[: way.size("pp")]
        return float((waits + way.microbatches * np.bincount(owners, costs.sum(1))).max()) + self._ending(way)

    def seconds(self, way: Arrangement) -> float:
        if (pp := way.size("pp")) == 1:
            return self.busy_seconds(way)
        played = min(way.microbatches, _ROUNDS * pp)
        beat = np.bincount(self._stages(way).owners, self._stage_costs(way).sum(1)).max()
        end = max(spans[-1].end for spans in self.timeline(way, played))
        return float(end + (way.microbatches - played) * beat) + self._ending(way)

    def timeline(self, way: Arrangement, microbatches: int) -> list[list[Span]]:
        """Of so many microbatches of the arrangement's size."""
        spread, stages = self._spread(way.sizes), self._stages(way)
        firsts = np.searchsorted(stages.of_parts, range(1, stages.total)).clip(max=len(stages.of_parts) - 1)
        crossing = spread.figures.entering[firsts].max(initial=0) * self.share(way.sizes, way.microbatches)
        link = spread.link(("pp",))
        return schedules.timeline(
            schedules.orders(way.effective_schedule, spread.pp, stages.total, microbatches),
            [StageCost(*costs) for costs in self._stage_costs(way).tolist()],
            link.latency + crossing / link.bandwidth,
        )

    def estimate(self, way: Arrangement) -> Estimate:
        return Estimate(way, self.need(way), self.seconds(way))
