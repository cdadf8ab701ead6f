"""A dense part that trains data parallel beside a table, against the same model in one process."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import oarlock as ol
from oarlock import sparse
from oarlock.sparse.ps.cluster import _finish
from tests.pool import Pool
from tests.sparse.ps import test_join
from tests.sparse.recipes import LR, RECIPES, Net, follow


class Model(nn.Module):
    def __init__(self, servers):
        super().__init__()
        torch.manual_seed(0)
        accessor = sparse.CtrAccessor(embedx_threshold=1, paddle_rules=False, initial_range=0.5)
        self.table = sparse.Table(4, sparse.Adagrad(0.5, initial_accumulator_value=0.1), accessor, servers=servers)
        self.rows, self.bags = sparse.Embedding(self.table), sparse.EmbeddingBag(self.table, "mean", padding_id=0)
        self.head = nn.Linear(4, 1)

    def forward(self, ids, labels):
        features = self.rows(ids[:, 0], clicks=labels) + self.bags(ids, clicks=labels)
        return nn.functional.binary_cross_entropy_with_logits(self.head(features).squeeze(1), labels)


def train(model, run=None, split=lambda x: x, size=8):
    optimizer, generator = torch.optim.SGD(model.parameters(), lr=0.5), torch.Generator().manual_seed(1)
    for _ in range(4):
        ids, labels = torch.randint(12, (size, 3), generator=generator), torch.rand(size, generator=generator).round()
        optimizer.zero_grad()
        (run or model)(split(ids), split(labels)).backward()
        optimizer.step()
    weight = model.head.weight.detach()
    return model.table.export(), weight.full_tensor() if ol.is_dist(weight) else weight


def on_a_mesh(servers):
    mesh = ol.init_mesh(dp=-1)
    return train(ol.shard_layer(Model(servers), mesh), None, lambda x: ol.shard_tensor(x, mesh, [ol.Shard(0)]), size=7)


@pytest.mark.ranks(2, 3)
def test_without_servers_every_rank_keeps_the_whole_table():
    torch.testing.assert_close(on_a_mesh(None), train(Model(None), size=7))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_on_a_mesh_with_zero(recipe):
    mesh = ol.init_mesh(dp=-1)
    model = ol.shard_layer(Net(), mesh)
    optimizer = ol.shard_optimizer(torch.optim.SGD(model.parameters(), lr=LR), stage=2)
    got = follow(recipe, model, optimizer, lambda ids: model(ol.shard_tensor(ids, mesh, [ol.Shard(0)])))
    torch.testing.assert_close(got, follow(recipe, Net(dense=True)))


@pytest.mark.ranks(2)
def test_copies_of_a_table_may_not_drift_apart():
    mesh, rows = ol.init_mesh(dp=-1), sparse.Embedding(sparse.Table(2))
    own, same = torch.tensor([ol.rank()]), torch.tensor([5])
    for ids in (own, same):
        with pytest.raises(ol.UnsupportedError, match="gradients differ"):
            (ol.from_local(rows(ids), mesh, [ol.Shard(0)]) * torch.tensor([[1.0], [2.0]])).sum().backward()
    assert rows.table.steps == 0
    ol.from_local(rows(same), mesh, [ol.Replicate()]).sum().backward()
    with pytest.raises(ol.UnsupportedError, match="all-reduced"):
        ol.all_reduce(rows.table.proxy.grad)
    distinct = sparse.Embedding(sparse.Table(2, seed=ol.rank()))
    ol.from_local(distinct(own), mesh, [ol.Shard(1)]).sum().backward()
    assert rows.table.steps == distinct.table.steps == 1


def recipes_over_trainers(servers):
    def share(ids):
        return ids.chunk(2)[ol.rank()]

    for recipe in RECIPES:
        model = Net(servers=servers)
        wrapped = DistributedDataParallel(model)
        got = follow(recipe, model, run=lambda ids, wrapped=wrapped: wrapped(share(ids)))
        torch.testing.assert_close(got, follow(recipe, Net(dense=True)))
    for all_reduce in (ol.all_reduce, dist.all_reduce):

        def by_hand(model, optimizer, losses, scaler, all_reduce=all_reduce):
            next(losses).backward()
            for parameter in model.parameters():
                all_reduce(parameter.grad)
                parameter.grad /= 2
            optimizer.step()

        model = Net(servers=servers)
        got = follow(by_hand, model, run=lambda ids, model=model: model(share(ids)))
        torch.testing.assert_close(got, follow(RECIPES[0], Net(dense=True)))
    model = Net(servers=servers)
    model(torch.tensor([1])).backward()
    with pytest.raises(sparse.TableError, match="no longer be clipped"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    head = DistributedDataParallel(nn.Linear(2, 1))
    with pytest.raises(ol.UnsupportedError, match="its own copy of this table"):
        head(sparse.Embedding(sparse.Table(2))(torch.tensor([ol.rank()]))).sum().backward()


def test_two_trainers_and_a_server_of_one_job():
    def work():
        with contextlib.suppress(SystemExit):
            servers = sparse.start_servers(1)
            assert ol.world_size() == 2
            torch.testing.assert_close(on_a_mesh(servers), train(Model(None), size=7))
            dist.init_process_group("gloo")
            model = Model(servers=1)
            got = train(model, DistributedDataParallel(model), lambda x: x.chunk(2)[ol.rank()])
            torch.testing.assert_close(got, train(Model(None)))
            recipes_over_trainers(servers)
            for recipe, divide in ((test_join.clipped, True), (test_join.accumulated, False)):
                got, want = (test_join.train(net, recipe, divide) for net in (Net(servers=servers), Net(dense=True)))
                torch.testing.assert_close(got, want)
            test_join.check_a_scheduler(servers)
            with pytest.raises(ol.UnsupportedError, match="its own copy of this table"):
                train(alone := Model(None), DistributedDataParallel(alone))
            _finish(os.getpid())
            return "trained"
        return "served"

    with Pool(3) as pool:
        assert pool.run(work) == ["trained", "trained", "served"]
