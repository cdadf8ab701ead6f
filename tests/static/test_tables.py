"""Sparse tables' pulls and pushes keep their order, and their grouping into updates."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import oarlock as ol
from oarlock import sparse

_table_ids = itertools.count(9100)


def train(static):
    table = sparse.Table(4, optimizer=sparse.Adagrad(lr=0.1), table_id=(table_id := next(_table_ids)))
    embedding, anchor = sparse.Embedding(table), torch.zeros(1, requires_grad=True)

    def pull(ids):
        return sparse.pull_sparse_v2([ids], [anchor], embedding_dim=4, table_id=table_id)[0]

    def forward(ids):
        return pull(ids).sum() + embedding(ids.flip(0)).square().sum()

    loss = ol.to_static(forward) if static == "forward" else forward

    def step(ids):
        loss(ids).backward()
        return pull(ids).detach()

    run = ol.to_static(step) if static == "step" else step
    return run, ([run(torch.tensor([[1], [2], [i + 2]])) for i in range(4)], table.pull(torch.arange(1, 6)))


@pytest.mark.parametrize("static", ["step", "forward"])
def test_a_table_used_twice_gets_one_update_before_the_next_pull(static):
    run, got = train(static)
    assert_close(got, train(None)[1])
    if static == "step":
        run.program.verify()
        steps = [op.name for op in run.program.ops if op.name.endswith("_v2")]
        assert steps == ["pull_sparse_v2", "push_sparse_v2", "pull_sparse_v2"]
