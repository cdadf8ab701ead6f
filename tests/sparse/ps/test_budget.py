"""Tables with a memory budget on servers that share a folder, against a table in memory in one process."""

import os

import pytest
import torch

from oarlock import sparse
from tests.sparse.common import assert_same, vocabulary


def train(table, seed):
    generator, ids = torch.Generator().manual_seed(seed), vocabulary(4000)
    for step in range(8):
        own = ids[torch.randint(4000, (900,), generator=generator)]
        table.push(own, torch.randn(900, 9, generator=generator), clicks=own % 3 == 0)
        if step == 4:
            table.end_day()
            table.shrink()
    return table


def make(**options):
    return sparse.Table(
        9, accessor=sparse.CtrAccessor(embedx_threshold=1, delete_threshold=0.15, max_rows=2500), **options
    )


@pytest.mark.parametrize("replicas", [1, 2])
def test_servers_with_rows_on_disk_train_save_and_load_as_one_process(job, tmp_path, replicas):
    def work(servers, _):
        options = {"servers": servers, "folder": tmp_path / "cold", "memory": replicas << 15}
        train(make(**options), 0).save(tmp_path / "save")
        return train(sparse.Table.load(tmp_path / "save", **options), 1).export()

    (got,) = job.train(work, job.spared, 1, replicas=replicas)
    assert_same(got, train(train(make(), 0), 1))
    assert not os.listdir(tmp_path / "cold")
