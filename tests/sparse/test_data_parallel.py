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
            with pytest.raises(ol.UnsupportedError, match="its own copy of this table"):
                train(alone := Model(None), DistributedDataParallel(alone))
            _finish(os.getpid())
            return "trained"
        return "served"

    with Pool(3) as pool:
        assert pool.run(work) == ["trained", "trained", "served"]
