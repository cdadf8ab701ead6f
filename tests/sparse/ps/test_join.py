"""Shares of uneven length under `join`, against `nn.Embedding` under the same DistributedDataParallel."""

import contextlib
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

from oarlock import sparse
from oarlock.sparse.ps.cluster import _finish
from tests.pool import Pool
from tests.sparse.recipes import LR, Net


def plain(ddp, optimizer, step, loss):
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()


def zeroed_after_forward(ddp, optimizer, step, loss):
    value = loss()
    ddp.zero_grad(set_to_none=False)
    value.backward()
    optimizer.step()


def clipped(ddp, optimizer, step, loss):
    optimizer.zero_grad()
    loss().backward()
    nn.utils.clip_grad_norm_(ddp.module.parameters(), 0.3)
    optimizer.step()


def accumulated(ddp, optimizer, step, loss, syncs=(True, True, True)):
    if step % 3 == 0:
        optimizer.zero_grad()
    with contextlib.nullcontext() if syncs[step % 3] else ddp.no_sync():
        loss().backward()
    if step % 3 == 2:
        optimizer.step()


def accumulated_without_sync(*args):
    accumulated(*args, syncs=(False, False, True))


def accumulated_with_some_sync(*args):
    accumulated(*args, syncs=(True, False, True))


def clipped_and_never_zeroed(ddp, optimizer, step, loss):
    if step == 0:
        optimizer.zero_grad()
    loss().backward()
    nn.utils.clip_grad_norm_(ddp.module.parameters(), 0.3)
    optimizer.step()


RECIPES = [
    plain,
    zeroed_after_forward,
    clipped,
    accumulated,
    accumulated_without_sync,
    accumulated_with_some_sync,
    clipped_and_never_zeroed,
]
# Batches of each trainer in each epoch: the first runs out first, then has none, then is the last.
SHARES = [(1, 6, 4), (0, 5, 6), (6, 2, 2)]


def train(model, recipe, divide, holds_table=True):
    ddp, generator = DistributedDataParallel(model), torch.Generator().manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters() if holds_table else model.head.parameters(), lr=LR)
    for epoch, shares in enumerate(SHARES):
        options = {"divide_by_initial_world_size": divide}
        with Join([ddp], **options) if epoch == 1 else ddp.join(**options):
            for step in range(shares[dist.get_rank()]):
                recipe(ddp, optimizer, step, lambda: ddp(torch.randint(9, (4,), generator=generator)))
    return model.weights()


def check_a_scheduler(servers):
    """The rate halves with each batch. The oracle sets it from the number of steps that the job has taken."""

    def run(model, schedule, epochs=((1, 3), (3, 1), (2, 2))):
        ddp, generator = DistributedDataParallel(model), torch.Generator().manual_seed(dist.get_rank())
        optimizer, steps = torch.optim.SGD([{"params": part.parameters()} for part in (model.rows, model.head)], LR), 0
        for shares in epochs:
            with ddp.join():
                for step in range(shares[dist.get_rank() > 0]):
                    optimizer.param_groups[0]["lr"] = LR / 2 ** (steps + step)
                    plain(ddp, optimizer, step, lambda: ddp(torch.randint(9, (4,), generator=generator)))
                    schedule()
            steps += max(shares)
        return model.weights()

    model, schedulers = Net(servers=servers), torch.optim.lr_scheduler
    got = run(model, schedulers.ExponentialLR(model.rows.table.optimizer, 0.5).step)
    torch.testing.assert_close(got, run(Net(dense=True), lambda: None))
    model = Net(servers=servers)
    counting = schedulers.LambdaLR(model.rows.table.optimizer, lambda step: 0.5**step)
    run(model, counting.step, [(1, 3)])
    assert model.rows.table.optimizer.lr == LR / 8
    counting.step()
    with pytest.raises(sparse.TableError, match=r"optimizers differ.* misses a scheduler's steps"):
        model.rows.table.push([0], torch.ones(1, 3))


def all_cases(servers):
    dist.init_process_group("gloo")
    for recipe, divide in itertools.product(RECIPES, (True, False)):
        want = train(Net(dense=True), recipe, divide)
        got = train(Net(servers=servers), recipe, divide)
        torch.testing.assert_close(got, want, msg=lambda text, case=(recipe, divide): f"{case}: {text}")
        if recipe is plain:
            torch.testing.assert_close(train(Net(servers=servers), plain, divide, holds_table=False), want)
    check_a_scheduler(servers)
    ddp = DistributedDataParallel(model := Net(servers=servers))
    with pytest.raises(RuntimeError, match="exhausted"), ddp.join(throw_on_early_termination=True):
        for _ in range(1 + dist.get_rank()):
            ddp(torch.arange(4)).backward()
    model.rows.table.push([0], torch.ones(1, 3))
    assert model.rows.table.steps == 2
    for options in ({"synchronous": False}, {"geo_steps": 2}):
        ddp = DistributedDataParallel(model := Net(servers=sparse.Servers(servers.names, servers.trainers, **options)))
        with ddp.join():
            for _ in range(1 + dist.get_rank()):
                ddp(torch.arange(4)).backward()
        assert model.rows.table.steps == 6


@pytest.mark.slow
def test_uneven_shares_train_a_table_as_a_dense_embedding():
    def work():
        all_cases(sparse.start_servers(0))
        _finish(os.getpid())

    with Pool(3) as pool:
        pool.run(work, timeout=120)
