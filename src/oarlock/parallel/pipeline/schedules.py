"""Pipeline schedules as data: each rank's order of steps, and the timeline that an order gives.

A rank holds one stage, or two: the stages then go out along the ranks and come back, in a V. The last rank's two are
neighbours, and count as one.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.errors import LayoutError

SCHEDULES = ("1f1b", "interleaved", "zero_bubble")
FORWARD, BACKWARD, WEIGHTS = "F", "B", "W"


class Step(NamedTuple):
    kind: str
    """Where a microbatch has a `WEIGHTS` step, its `BACKWARD` leaves the weights' gradients to that."""
    microbatch: int
    stage: int


class Span(NamedTuple):
    step: Step
    start: float
    end: float


class StageCost(NamedTuple):
    """Seconds for one microbatch."""

    forward: float
    backward: float
    """Without the weights' gradients."""
    weights: float


def read_schedule(name: Any) -> str:
    """One of `SCHEDULES`, however it is spelled. The default is the fastest."""
    known = {schedule.replace("_", ""): schedule for schedule in SCHEDULES}
    found = known.get(re.sub(r"[-_ ]", "", name.lower())) if isinstance(name, str) else None
    if name is not None and found is None:
        raise LayoutError(
            f"forward_backward: there is no schedule {name!r}. Give one of {', '.join(map(repr, SCHEDULES))}, or None "
            "for the fastest."
        )
    return found or "zero_bubble"


def owner(stage: int, ranks: int) -> int:
    """The place along "pp" of the ranks that hold this stage."""
    return stage if stage < ranks else 2 * ranks - 2 - stage


@functools.lru_cache(maxsize=64)
def orders(schedule: str, ranks: int, stages: int, microbatches: int) -> tuple[tuple[Step, ...], ...]:
    """Each rank's steps. `stages` is `ranks`, or `2 * ranks - 1` for a V, which 1F1B runs a microbatch at a time."""
    defers = schedule == "zero_bubble"
    if stages == ranks:
        return tuple(_one_stage(rank, ranks, microbatches, defers) for rank in range(ranks))
    return _two_stages(ranks, microbatches, defers, in_flight=1 if schedule == "1f1b" else stages)


def _one_stage(rank: int, ranks: int, microbatches: int, defers: bool) -> tuple[Step, ...]:
    """1F1B. Zero bubble (ZB-H1) has a rank's weight gradients lag by its place, and so needs no more memory."""
    ahead, lag = ranks - rank - 1, rank * defers
    steps = [Step(FORWARD, i, rank) for i in range(min(ahead, microbatches))]
    for i in range(microbatches + lag):
        steps += [Step(FORWARD, i + ahead, rank)] * (i + ahead < microbatches)
        steps += [Step(BACKWARD, i, rank)] * (i < microbatches)
        steps += [Step(WEIGHTS, i - lag, rank)] * (0 < lag <= i)
    return tuple(steps)


def _two_stages(ranks: int, microbatches: int, defers: bool, in_flight: int) -> tuple[tuple[Step, ...], ...]:
    """List scheduling with equal costs, as in ZB-V. Only the first stage holds work back."""
    stages = 2 * ranks - 1
    route = [(FORWARD, stage) for stage in range(stages)] + [(BACKWARD, stage) for stage in reversed(range(stages))]
    steps: list[list[Step]] = [[] for _ in range(ranks)]
    owed: list[list[Step]] = [[] for _ in range(ranks)]
    flying: dict[int, tuple[int, int]] = {}  # by microbatch: its place on the route, and when it gets there
    free, started, now = [0] * ranks, 0, 0
    while flying or started < microbatches:
        if len(flying) < in_flight and started < microbatches and all(place for place, _ in flying.values()):
            flying[started], started = (0, now), started + 1
        for rank in (rank for rank in range(ranks) if free[rank] <= now):
            ready = [i for i, (at, time) in flying.items() if time <= now and owner(route[at][1], ranks) == rank]
            length = 1 + (rank == ranks - 1)
            if owed[rank] and (not ready or len(owed[rank]) * length >= 2 * ranks):
                steps[rank].append(owed[rank].pop(0))
                free[rank] = now + length
            elif ready:
                # Forwards fill the pipeline, but the last stage's backward goes first, since logits are large.
                _, _, i = min((flying[each][0] != stages, flying[each][0] > stages, each) for each in ready)
                place = flying[i][0]
                kind, stage = route[place]
                steps[rank].append(Step(kind, i, stage))
                owed[rank] += [Step(WEIGHTS, i, stage)] * (defers and kind == BACKWARD)
                free[rank] = now + length * (1 + (kind == BACKWARD and not defers))
                flying[i] = place + 1, free[rank]
                if place + 1 == len(route):
                    del flying[i]
        now += 1
    return tuple((*own, *rest) for own, rest in zip(steps, owed, strict=True))


def timeline(steps: Sequence[Sequence[Step]], costs: Sequence[StageCost], transfer: float = 0.0) -> list[list[Span]]:
    """When each rank runs each of its steps. `transfer` is the seconds that a value takes to the next stage."""
    deferred = {step[1:] for own in steps for step in own if step.kind == WEIGHTS}
    spans: list[list[Span]] = [[] for _ in steps]
    ends: dict[Step, float] = {}
    while any(len(done) < len(own) for done, own in zip(spans, steps, strict=True)):
        before = len(ends)
        for done, own in zip(spans, steps, strict=True):
            while len(done) < len(own):
                kind, microbatch, stage = step = own[len(done)]
                source = {FORWARD: stage - 1, BACKWARD: stage + 1, WEIGHTS: -1}[kind]
                needed = Step(kind, microbatch, source) if 0 <= source < len(costs) else None
                if needed and needed not in ends:
                    break
                start = max(done[-1].end if done else 0.0, ends[needed] + transfer if needed else 0.0)
                cost = costs[stage]
                backward = cost.backward + cost.weights * (step[1:] not in deferred)
                ends[step] = start + {FORWARD: cost.forward, BACKWARD: backward, WEIGHTS: cost.weights}[kind]
                done.append(Span(step, start, ends[step]))
        if len(ends) == before:
            raise ValueError("these ranks' steps wait for each other")
    return spans
