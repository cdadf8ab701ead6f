"""Collectives of ranks that share hosts, against the same arithmetic in one process.

Here a rank only claims a host. `test_hosts` has real ones, and counts the bytes between them.
"""

import os
import random
import threading
from unittest import mock

import pytest
import torch

import oarlock as ol
from oarlock.comm.control import channel
from oarlock.comm.settings import settings
from oarlock.comm.transport.shm import jit
from tests.comm.jobs import by_hand, succeed_by_hand
from tests.comm.test_failures import die
from tests.comm.test_group import COMBINE, reduced, same, sample, strided

BOTH = "shared memory and gloo"
HOSTS = {3: ["aab", "aba"], 4: ["aabb", "abab", "abbb", "abca"]}


def on_hosts(names):
    group = ol.new_group()
    with (
        mock.patch.object(group.channel.job, "host", names[ol.rank()]),
        mock.patch.object(settings, "shared_memory", True),
    ):
        group.barrier()
    return group


def check_random_calls(group, count):
    rng, me, members = random.Random(0), group.index, range(group.size)
    for size in (0, 1, 20_001, 700_001):  # each has a route of its own, or takes several steps
        xs = [sample(member, (size,), torch.float32) for member in members]
        same(group.summed(xs[me]), total := reduced(xs, "sum"))
        group.all_reduce_(xs[me])
        same(xs[me], total)
    for number in range(count):
        dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8])
        op = rng.choice([op for op in COMBINE if op != "avg" or dtype.is_floating_point])
        sizes = [rng.choice([0, 0, 1, 5, 70_001, 300_001]) for _ in members]
        xs = [sample(number * 9 + member, (sum(sizes),), dtype) for member in members]
        if op in ("max", "min") and dtype.is_floating_point:
            rng.choice(xs)[::3] = torch.nan
        total, own = reduced(xs, op), rng.choice([torch.clone, strided])(xs[me])
        same(group.summed(own, op), total)
        group.reduce_scatter_into(out := own.new_empty(sizes[me]), own.split(sizes), op, async_op=True).wait()
        same(out, total.split(sizes)[me])
        group.all_gather_into((whole := torch.zeros_like(own)).split(sizes), out)
        same(whole, total)
        group.reduce_(whole.copy_(own), root := rng.choice(members), op)
        same(whole, total if me == root else xs[me])
        group.all_reduce_many_(own.split(sizes), op)
        same(own, total)


@pytest.mark.ranks(3, 4)
def test_any_calls_on_any_hosts(world):
    for names in HOSTS[world]:
        group = on_hosts(names)
        assert group.transport == BOTH
        check_random_calls(group, 6)


@pytest.mark.slow
def test_hosts_of_three_and_two_ranks():
    succeed_by_hand(5, lambda rank: check_random_calls(on_hosts("ababa"), 6))


@pytest.mark.ranks(3)
def test_an_output_may_overlap_the_inputs():
    group, sizes = on_hosts("aab"), [100_000, 120_001, 90_000]
    values = [torch.arange(sum(sizes), dtype=torch.float64) * (member + 1) for member in range(3)]
    for offset in (0, 7, 100_000, 190_000):
        own = slice(offset, offset + sizes[group.index])
        whole = torch.zeros_like(values[0])
        group.all_gather_into(whole.split(sizes), whole[own].copy_(values[0].split(sizes)[group.index]))
        same(whole, values[0])
        whole = values[group.index].clone()
        group.reduce_scatter_into(whole[own], whole.split(sizes))
        same(whole[own], sum(values).split(sizes)[group.index])


@pytest.mark.ranks(4)
def test_every_rank_gets_the_same_bits_in_any_grad_mode():
    group, xs = on_hosts("aabb"), [torch.randn(10_001, generator=torch.Generator().manual_seed(i)) for i in range(4)]
    with torch.inference_mode():
        frozen = xs[group.index].clone()
    for own in (frozen, torch.nn.Parameter(xs[group.index].clone())):
        group.all_reduce_(own)
        same(own.detach(), (xs[0] + xs[1]) + (xs[2] + xs[3]))


@pytest.mark.parametrize("fan", [8, 2])
@pytest.mark.ranks(4)
def test_a_small_sum_takes_one_step_and_adds_in_rank_order(fan):
    group, xs = on_hosts("abab"), [torch.randn(1001, generator=torch.Generator().manual_seed(i)) for i in range(4)]
    total, own = xs[0] + xs[1] + xs[2] + xs[3], xs[group.index]
    with torch.inference_mode():
        frozen = own.clone()
    with (
        mock.patch.object(channel, "FAN", fan),
        mock.patch.object(group.channel, "gather", wraps=group.channel.gather) as steps,
        mock.patch.object(group._cpu, "_cross", side_effect=AssertionError),
    ):
        for x in (frozen, torch.nn.Parameter(own.clone()), plain := own.clone()):
            group.all_reduce_(x)
            same(x.detach(), total)
        # Members whose strides differ come to the transport by different methods.
        group.all_reduce_many_((x := (strided if group.index else torch.clone)(own)).split(600))
        same(x, total)
        same(group.summed(torch.tensor(2**60 + group.index)), torch.tensor(2**62 + 6))
        assert steps.call_count == 5
    assert plain.untyped_storage().resizable()
    with pytest.raises(ol.CommError, match="do not match"):
        group.all_reduce_(x := torch.ones(100_000 if group.index == 2 else 3))
    assert x.eq(1).all() and group.summed(torch.ones(0)).shape == (0,)


@pytest.mark.ranks(4)
def test_calls_that_differ_only_between_hosts_are_found_before_any_write():
    group, x = on_hosts("aabb"), torch.ones(4 + ol.rank() // 2)
    with pytest.raises(ol.CommError, match=r"ranks 2 and 3: all_reduce\(float32\[5\]"):
        group.all_reduce_(x)
    with pytest.raises(ol.CommError, match="do not match"):
        group.all_gather_into(outs := list(torch.zeros(4, len(x))), x)
    with pytest.raises(ol.CommError, match="do not match"):
        group.reduce_scatter_into(outs[0], [x] * 4)
    assert x.eq(1).all() and not torch.cat(outs).any() and group.mismatches == 3
    same(group.summed(torch.ones(1)), torch.full((1,), 4.0))


@pytest.mark.parametrize(
    "step", ["reduce_scatter", *(pytest.param(step, marks=pytest.mark.slow) for step in ("all_gather", "anywhere"))]
)
def test_a_death_is_an_error_on_both_hosts(step):
    def train(rank):
        group, x = on_hosts("aabb"), torch.zeros(1 << 20)
        group.all_reduce_(x)
        if rank == 3 and step == "anywhere":
            threading.Timer(0.1, die).start()
        elif rank == 3:
            setattr(group._cpu._local, step, lambda *_: die())
        while True:
            group.all_reduce_(x)

    for outcome in by_hand(4, train, OARLOCK_TIMEOUT="30")[:3]:
        assert outcome.status == 1 and "rank 3 died" in outcome.output and "timed out" not in outcome.output, outcome


def test_all_use_gloo_if_one_host_has_no_shared_memory():
    def train(rank):
        if rank == 2:
            jit.load = lambda: os.close(-1)
        group = on_hosts("abb")
        assert group.transport == "gloo" and group.summed(torch.ones(1)) == 3

    assert "ranks 1 and 2 cannot use shared memory" in "".join(succeed_by_hand(3, train))
