"""Batches, oracles and comparisons that the tests of sparse tables share."""

import torch

from oarlock import sparse

EXTREMES = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, -(2**32)]


def vocabulary(size, seed=0):
    """Distinct ids from all over int64, the awkward ones among them."""
    ids = torch.randint(-(2**63), 2**63 - 1, (size,), generator=torch.Generator().manual_seed(seed))
    ids[: len(EXTREMES)] = torch.tensor(EXTREMES)
    return ids


def pushes(dim, count=6, size=40, seed=0):
    generator, ids = torch.Generator().manual_seed(seed), vocabulary(50)
    return [
        (ids[torch.randint(50, (size,), generator=generator)], torch.randn(size, dim, generator=generator))
        for _ in range(count)
    ]


def trained(optimizer=None, dim=5, **options):
    table = sparse.Table(dim, optimizer or sparse.Adam(lr=0.1), **options)
    for ids, grads in pushes(dim):
        table.push(ids, grads, clicks=ids % 3 == 0)
    return table


def assert_same(table, other, exact=True):
    got, want = (x.export() if isinstance(x, sparse.Table) else x for x in (table, other))
    assert torch.equal(got["ids"], want["ids"])
    torch.testing.assert_close(got, want, **({"rtol": 0, "atol": 0} if exact else {}))
