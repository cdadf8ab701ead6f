"""Optimizers of a user's own that keep aliases of their parameters, or run autograd."""

from unittest import mock

import pytest
import torch

import oarlock as ol
from tests.parallel.zero.common import SLOW_ON_GLOO, STAGES, Net, compare, held_bytes, loss_of, shard, train

pytestmark = [pytest.mark.ranks(2), *SLOW_ON_GLOO]


class EachParameter(torch.optim.Optimizer):
    def __init__(self, model, update):
        super().__init__([model.up.weight, model.embed.weight, model.down.bias], {})
        self.update = update

    def step(self):
        for p in self.param_groups[0]["params"]:
            self.update(p, self.state[p])


def through_kept_data(p, state):
    state.setdefault("weight", p.data).sub_(0.1 * p.grad)


def with_momentum(p, state):
    p.data.view(-1).sub_(state.setdefault("sum", torch.zeros_like(p)).add_(p.grad).flatten(), alpha=0.1)


@pytest.mark.parametrize("stage", STAGES)
def test_kept_aliases_follow_their_parameters(stage):
    def program(model, wrap):
        optimizer = EachParameter(model, through_kept_data)
        optimizer.state[model.embed.weight]["weight"] = model.embed.weight.data
        return train(model, wrap(optimizer)), [state["weight"] for state in optimizer.state.values()]

    compare(program, stage)


def test_an_optimizer_reads_its_own_earlier_view_after_an_update():
    def program(model, wrap):
        seen = []
        optimizer = EachParameter(model, lambda p, _: seen.append(p.data.sub_(p.grad).sum() + optimizer.last.sum()))
        optimizer.last = model.up.weight.detach()[-1]
        return train(model, wrap(optimizer)), seen

    compare(program, 1)


def test_an_ordinary_step_splits_its_state_and_searches_no_heap():
    model = shard(Net())
    optimizer = ol.shard_optimizer(EachParameter(model, with_momentum))
    with mock.patch("gc.get_objects", side_effect=AssertionError):
        train(model, optimizer)
    assert held_bytes([optimizer.state[model.up.weight]["sum"]]) == model.up.weight.nbytes // 2


@pytest.mark.parametrize("stage", [1, 2])
def test_views_that_cannot_follow_are_refused(stage):
    def kept_flat(p, state):
        state.setdefault("flat", p.data.view(-1)).sub_(p.grad.flatten())

    def kept_from_before_an_assignment(p, state):
        last, state["last"] = state.get("last", 0), p.data
        p.data = p.data - p.grad + 0.1 * last

    for update in (kept_flat, kept_from_before_an_assignment):
        model = shard(Net())
        with pytest.raises(ol.UnsupportedError, match="no longer follows"):
            train(model, ol.shard_optimizer(EachParameter(model, update), stage))
    earlier = model.up.weight.data
    with pytest.raises(ol.UnsupportedError, match="view that was taken before"):
        train(model, ol.shard_optimizer(EachParameter(model, lambda p, _: earlier.mul_(2)), stage))


@pytest.mark.parametrize("stage", [1, 2])
def test_autograd_inside_a_step(stage):
    def program(model, wrap):
        def update(p, state):
            p.data.sub_(torch.autograd.grad(loss_of(model), p)[0])

        wrap(EachParameter(model, update)).step()

    compare(program, stage)
    model = shard(Net())
    loss = loss_of(model)
    updates = (
        lambda p, _: (2 * loss).backward(),
        lambda p, _: loss.full_tensor().backward(),
        lambda p, _: torch.autograd.grad(loss, p, allow_unused=True),
    )
    for update in updates:
        with pytest.raises(ol.UnsupportedError, match="built before it"):
            ol.shard_optimizer(EachParameter(model, update), stage).step()
