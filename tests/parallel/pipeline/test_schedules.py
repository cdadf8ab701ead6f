"""The orders of steps, and the cuts, as data."""

import itertools
import random

import pytest
from torch import nn

from oarlock.parallel.pipeline.cutting import balance, blocks_of, cut, uses_by_size
from oarlock.parallel.pipeline.schedules import SCHEDULES, StageCost, orders, owner, timeline


def bubble(schedule, ranks, stages, microbatches):
    """In units of a rank's forward, which takes as long as either half of its backward."""
    costs = [StageCost(*[1 if stages == ranks or stage == ranks - 1 else 0.5] * 3) for stage in range(stages)]
    spans = timeline(orders(schedule, ranks, stages, microbatches), costs)
    return max(own[-1].end for own in spans) - 3 * microbatches


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_each_step_comes_once_and_no_rank_is_stuck(schedule, ranks):
    for stages, count in itertools.product((ranks, 2 * ranks - 1), (1, 2, 7, 20)):
        for rank, steps in enumerate(orders(schedule, ranks, stages, count)):
            own = [stage for stage in range(stages) if owner(stage, ranks) == rank]
            for kind, stage in itertools.product("FB", own):
                assert [step.microbatch for step in steps if step[::2] == (kind, stage)] == list(range(count))
            assert all(steps.index(("B", *step[1:])) < i for i, step in enumerate(steps) if step.kind == "W")
            for stage in own:
                changes = [{"F": 1, "B": -1, "W": 0}[step.kind] for step in steps if step.stage == stage]
                assert max(itertools.accumulate(changes)) <= (
                    ranks - rank if stages == ranks else 1 if stage == stages - 1 else stages
                )
        assert bubble(schedule, ranks, stages, count) > 0


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_bubbles_are_the_published_ones(ranks):
    assert bubble("1f1b", ranks, ranks, 32) == 3 * (ranks - 1)
    assert bubble("interleaved", ranks, 2 * ranks - 1, 32) < 0.8 * 3 * (ranks - 1)
    assert bubble("zero_bubble", ranks, ranks, 32) == ranks - 1
    assert bubble("zero_bubble", ranks, 2 * ranks - 1, 32) == (ranks - 1) / 2


@pytest.mark.parametrize("seed", range(20))
def test_no_division_is_more_even(seed):
    rng = random.Random(seed)
    costs, parts = [[rng.randint(1, 9), rng.randint(1, 9)] for _ in range(8)], rng.randint(2, 5)

    def largest(starts):
        pieces = [costs[a:b] for a, b in itertools.pairwise([0, *starts, 8])]
        return max(sum(row[k] for row in piece) / sum(row[k] for row in costs) for piece in pieces for k in (0, 1))

    assert largest(balance(costs, parts)) == min(map(largest, itertools.combinations(range(1, 8), parts - 1)))


def test_a_heavy_head_gets_fewer_layers():
    model = nn.Module()
    model.layers, model.head = nn.ModuleList(nn.Linear(8, 8) for _ in range(6)), nn.Linear(8, 32)
    assert blocks_of(model) == [f"layers.{i}" for i in range(6)]
    assert cut(model, 2, None, uses_by_size(model)).starts == ("layers.5",)
