"""Pipelines on GPUs: values go from card to card, the generators keep step, and the host waits for none of it."""

import copy

import pytest
import torch
from torch import nn

import oarlock as ol
from tests.gpu.common import never_waiting, on_all_ranks
from tests.oracle import assert_same
from tests.parallel.pipeline.common import (
    Block,
    Stack,
    assert_pipelines_alike,
    in_a_loop,
    scheduled,
    slowly,
    tokens,
    train,
)


def batches(count):
    return [ids.to(ol.device()) for ids in tokens(count)]


def mesh():
    return ol.init_mesh(pp=2, dp=-1)


class Attention(nn.Module):
    def forward(self, x):
        heads = nn.functional.dropout(x, 0.2).unflatten(-1, (2, 8)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2, is_causal=True)
        return mixed.transpose(1, 2).flatten(2) * torch.arange(16.0, device=x.device).cos()


@pytest.mark.ranks(2, slowly(4))
@pytest.mark.parametrize("stages", [2, slowly(4)])
def test_tied_weights(stages):
    assert_pipelines_alike(Stack().to(ol.device()), batches(3), mesh(), [None, "loop"], stages=stages, zero=0)


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize(("other", "zero"), [("dp", 1), ("dp", 3), ("tp", 0)])
def test_beside_another_dimension(other, zero):
    assert_pipelines_alike(Stack().to(ol.device()), batches(3), ol.init_mesh(pp=2, **{other: 2}), zero=zero)


@pytest.mark.ranks(2, slowly(4))
@pytest.mark.parametrize("stages", [slowly(2), 4])
def test_dropout_keeps_the_generators_in_step(stages):
    plain, data, found = Stack(4, Attention).to(ol.device()), batches(3), []
    for schedule in ("loop", None):
        model = ol.parallelize(copy.deepcopy(plain), mesh(), stages=stages, zero=0, recompute=schedule is None)
        found.append([train(model, data, scheduled(schedule)), torch.rand(4, device=ol.device())])
        first, *others = on_all_ranks(found[-1][1])
        assert all(torch.equal(first, other) for other in others)
    assert_same(*found, rtol=1e-4, atol=1e-5)
    with ol.exact_rng():
        assert_pipelines_alike(plain, data, mesh(), stages=stages, zero=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stages", [slowly(2), 4])
def test_autocast(stages):
    plain, data = Stack().to(ol.device()), batches(3)
    model = ol.parallelize(copy.deepcopy(plain), mesh(), stages=stages)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        assert_same(train(model, data, scheduled(None)), train(plain, data, in_a_loop), rtol=1e-3, atol=1e-4)


@pytest.mark.ranks(2)
def test_a_plain_loss():
    def loss_of(model, x):
        y = model(x)
        return (y.full_tensor() if ol.is_dist(y) else y).square().mean()

    plain, data = nn.Sequential(Block(), Block()).to(ol.device()), torch.randn(3, 2, 8).to(ol.device()).unbind()
    assert_pipelines_alike(plain, data, mesh(), [None, "loop"], loss_of)


@pytest.mark.ranks(2)
def test_stages_that_are_given_different_batches():
    model, (ids,) = ol.parallelize(Stack(), mesh()), batches(1)
    with pytest.raises(ol.CommError, match="differ"):
        ol.forward_backward(model, [ids, (ids + ol.rank()) % 11])[1].item()


@pytest.mark.ranks(2, slowly(4))
@pytest.mark.parametrize("stages", [2, slowly(4)])
def test_the_host_does_not_wait_in_a_steady_step(stages):
    model, data = ol.parallelize(Stack(4, Attention), mesh(), stages=stages, zero=0), batches(3)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        losses = ol.forward_backward(model, data)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return sum(losses)

    first, _ = step(), step()
    with never_waiting():
        last = step()
    assert last.item() < first.item()
