"""A model with tables, and ways to look at what was saved of it."""

import torch
from torch import nn

import oarlock as ol
from oarlock import sparse
from oarlock.checkpoint.format import index
from oarlock.sparse.storage import import_export
from tests.sparse.common import assert_same


class Model(nn.Module):
    """Two modules share one table, and a third has a table that evicts."""

    def __init__(self, **options):
        super().__init__()
        import_export.BLOCK_BYTES = 1000  # on a rank too, which no fixture reaches
        torch.manual_seed(0)
        self.rows = sparse.Embedding(sparse.Table(4, sparse.Adam(lr=0.1), **options))
        self.bags = sparse.EmbeddingBag(self.rows.table)
        accessor = sparse.CtrAccessor(embedx_threshold=0.2, max_rows=60)
        self.counted = sparse.Embedding(sparse.Table(4, accessor=accessor, seed=1, **options))
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.rows(ids[:, 0]) + self.bags(ids) + self.counted(ids[:, 1])).square().mean()

    def tables(self):
        return self.rows.table, self.counted.table


def train(model, steps, copies=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        optimizer.zero_grad()
        model(torch.randint(200, (16, 3), generator=torch.Generator().manual_seed(step)).repeat(copies, 1)).backward()
        optimizer.step()
    return model


def after(steps):
    return train(Model(), range(steps))


def loaded(path, **options):
    ol.load_state_dict({"model": (model := Model(**options))}, path)
    return model


def assert_same_model(model, other, exact=True):
    for table, its in zip(model.tables(), other.tables(), strict=True):
        assert_same(table, its, exact)
        assert table.steps == its.steps
    torch.testing.assert_close(model.head.state_dict(), other.head.state_dict())


def saves_in(folder):
    """How many saves each table's chain has."""
    return [len(table["saves"]) for table in index.read(folder).tables]


def assert_tidy(folder):
    saved = index.read(folder)
    assert {path.name for path in folder.iterdir()} == {index.INDEX, *saved.files, *saved.table_files}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())
