"""Streams that every rank reads whole, and those of which each reads a part."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import oarlock as ol
from tests.parallel.loading.cases import Stream, assert_equal, rows_mesh

pytestmark = pytest.mark.filterwarnings("ignore:.*ranks idle")


@pytest.mark.ranks(2, 3)
def test_a_whole_stream_gives_one_processs_batches():
    loader = DataLoader(Stream(range(13)), 6)
    assert_equal(list(ol.shard_dataloader(loader, rows_mesh())), list(loader))


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("count", [0, 2])
def test_a_stream_that_ends_early_on_one_rank_is_an_error_on_all(world, count):
    whole = DataLoader(Stream(range(18)), 6)
    for short in (0, world - 1):
        own = DataLoader(Stream(range(6 * count)), 6) if ol.rank() == short else whole
        for loader in (own, iter(list(own)), list(own)):
            got = []
            with pytest.raises(ol.CommError, match=rf'after {count} batches on rank {short}, and.*load="split"'):
                got.extend(ol.shard_dataloader(loader, rows_mesh()))
            assert_equal(got, list(whole)[:count])


@pytest.mark.ranks(2, 3, 4)
def test_the_ranks_own_streams_are_joined_and_lose_no_row():
    mesh, rng = rows_mesh(), random.Random(0)
    for _ in range(6):
        streams = [range(100 * part, 100 * part + rng.randrange(9)) for part in range(mesh.shape[0])]
        own = DataLoader(Stream(streams[mesh.coordinate(ol.rank())[0]]), 3)
        steps = [[n for stream in streams for n in stream[start : start + 3]] for start in (0, 3, 6)]
        want = [next(iter(DataLoader(Stream(numbers), 99))) for numbers in steps if numbers]
        assert_equal(list(ol.shard_dataloader(own, mesh, load="split")), want)


@pytest.mark.ranks(2)
def test_loaders_of_their_own_must_fit_together():
    mesh, data = rows_mesh(), torch.arange(8)
    own = DataLoader(data, 2, sampler=DistributedSampler(data, 2, ol.rank(), shuffle=False))
    assert_equal(list(ol.shard_dataloader(own, mesh, load="split")), list(torch.tensor([[0, 2, 1, 3], [4, 6, 5, 7]])))
    with pytest.raises(ol.CommError, match="one fixed size"):
        list(ol.shard_dataloader([torch.ones(2, 1 + ol.rank())], mesh, load="split"))
    with pytest.raises(ol.LayoutError, match="not made of rows"):
        list(ol.shard_dataloader([(data, 3 if ol.rank() else data)], mesh, load="split"))
    with pytest.raises(ol.CommError, match="must load the same rows"):
        list(ol.shard_dataloader([data + ol.rank()], ol.init_mesh(dp=1, tp=2), load="split"))
