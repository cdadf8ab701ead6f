"""Each pass, by the traffic that it leaves and by eager's results."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import oarlock as ol
from oarlock.static import trace
from oarlock.static.passes import optimize
from tests.static.test_collectives import names, own


def traffic(function, *shape):
    """The collectives that the static function really makes, having checked its results and its writes."""
    f = ol.to_static(function)
    for turn in range(2):
        x, y = (own(ol.rank(), *shape, turn=turn) for _ in range(2))
        with ol.record() as log:
            got = f(x)
        assert_close((got, x), (function(y), y), rtol=0, atol=0)
    f.program.verify()
    assert len(log.collectives) == len(names(f))
    return [collective.op for collective in log.collectives]


def summed(x):
    total = x.clone()
    ol.all_reduce(total)
    return total


def test_dead_code_goes_but_effects_and_writes_stay():
    def function(x, y):
        x.sin().cos_()
        ol.all_reduce(x.exp())
        torch.rand(2)
        y[0].mul_(2)
        (z := x.abs())[0].neg_()
        return z

    program = trace(function, torch.ones(2), torch.ones(2))
    assert [op.name for op in program.ops] == ["exp", "all_reduce_", "rand", "select", "mul_", "abs", "select", "neg_"]


@pytest.mark.ranks(2)
def test_passes_leave_their_input_alone():
    program = trace(lambda x: (summed(x), summed(x), summed(x * 2), summed(x * 3).chunk(2)[ol.rank()]), torch.ones(4))
    before = str(program)
    for rewrite in (optimize.merge_collectives, optimize.fuse_reduce_scatter, optimize.bucket_all_reduces):
        rewritten = ol.Program(rewrite(program.graph, program.agreements.exchange), [], (), rank=ol.rank())
        rewritten.verify()
        assert sum("communicates" in op.effects for op in rewritten.ops if "all_reduce" in op.name) < 4
        assert str(program) == before


@pytest.mark.ranks(2)
def test_repeated_collectives_merge_only_where_every_rank_repeats():
    mesh, large = ol.init_mesh(tp=2), optimize.SMALL_BYTES // 4

    def gathers_twice(x):
        spread = ol.from_local(x, mesh, [ol.Shard(0)])
        return spread.full_tensor(), spread.full_tensor().add_(1)

    def one_rank_writes(x):
        first = summed(x)
        if ol.rank():
            x[0] += 1
        return first, summed(x)

    assert traffic(lambda x: (summed(x * 2), summed(x * 2).mul_(3)), large) == ["all_reduce"]
    assert traffic(gathers_twice, 3) == ["all_gather"]
    assert traffic(one_rank_writes, large) == ["all_reduce"] * 2
    assert traffic(lambda x: (summed(x).mul_(3), summed(x)), large) == ["all_reduce"] * 2
    assert traffic(lambda x: (ol.all_reduce(x), ol.all_reduce(x)), 3) == ["all_reduce"] * 2


@pytest.mark.ranks(2, 3)
def test_a_sum_and_a_slice_become_a_reduce_scatter(world):
    mesh, rank = ol.init_mesh(tp=world), ol.rank()

    def through_replicate(x):
        whole = ol.reshard(ol.from_local(x, mesh, [ol.Partial()]), mesh, [ol.Replicate()])
        return ol.reshard(whole, mesh, [ol.Shard(1)]).to_local()

    for function, shape in [
        (lambda x: summed(x).chunk(world)[rank] * 2, (6, 2)),
        (lambda x: summed(x)[:, rank * 2 : rank * 2 + 2].t().reshape(-1), (3, 2 * world)),
        (lambda x: summed(x)[rank], (world, 3)),
        (lambda x: summed(x).chunk(world)[rank], (5, 2)),
        (through_replicate, (2, 5)),
    ]:
        assert traffic(function, *shape) == ["reduce_scatter"]
    for function in [
        lambda x: summed(x).chunk(world)[0],
        lambda x: summed(x).chunk(world)[world - 1 - rank],
        lambda x: (total := summed(x)).chunk(world)[rank] + (total.sum() if rank else 0),
        lambda x: (view := (y := x * 1)[:], ol.all_reduce(y), y.chunk(world)[rank] + view.sum())[2],
        lambda x: (ol.all_reduce(x), x.chunk(world)[rank] * 1)[1],
    ]:
        assert traffic(function, 6) == ["all_reduce"]


@pytest.mark.ranks(2)
def test_small_gradient_sums_share_a_collective():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()

    def after_backward(x):
        model.zero_grad()
        model(x).sum().backward()
        for parameter in model.parameters():
            ol.all_reduce(parameter.grad)
            parameter.grad /= 2
        return [parameter.grad for parameter in model.parameters()]

    def through_grad(x):
        loss = model(ol.from_local(x, mesh, [ol.Shard(0)])).sum(1).to_local().sum()
        return [grad.to_local() for grad in torch.autograd.grad(loss, list(model.parameters()))]

    assert traffic(after_backward, 5, 3) == ["all_reduce"]
    ol.shard_layer(model, mesh := ol.init_mesh(dp=2))
    assert traffic(through_grad, 5, 3) == ["all_reduce"]
    assert traffic(lambda x: (summed(x.t()), summed(x[0] + 1)), 2, 3) == ["all_reduce"]
    assert traffic(lambda x: (summed(x), summed(x.float()), summed(summed(x + 1))), 3) == ["all_reduce"] * 4
    assert traffic(lambda x: (summed(x), ol.barrier(), summed(x + 1)), 3) == ["all_reduce", "barrier", "all_reduce"]


@pytest.mark.ranks(2)
def test_random_programs_equal_eager():
    def program(x, seed):
        # Collectives come from a stream that ranks share, and local steps partly from each rank's own.
        common, local = random.Random(seed), random.Random(seed * 2 + ol.rank())
        values = [x, x + 1]
        for _ in range(14):
            kind, chooser = common.randrange(7), local if common.random() < 0.15 else common
            one, other = (values[int(chooser.random() * len(values))] for _ in range(2))
            if kind < 2:
                values.append(summed(one))
            elif kind == 2:
                ol.all_reduce(one)
            elif kind == 3:
                values.append(summed(one).chunk(2)[ol.rank()].repeat(2))
            elif kind == 4:
                one[1:].mul_(2)
            else:
                values.append(one[:] if kind == 5 else one + other)
        return values[-3:]

    for seed in range(12):
        traffic(lambda x, seed=seed: program(x, seed), 4)
