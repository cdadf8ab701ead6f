import collections
import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import oarlock as ol
from tests.oracle import assert_same, job_mesh

DATA = torch.arange(14.0).view(7, 2)
Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("own_generator", [False, True])
def test_shuffled_batches_are_the_first_ranks_though_seeds_differ(own_generator):
    def loader(seed):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        return DataLoader(DATA, batch_size=3, shuffle=True, generator=generator)

    sharded = ol.shard_dataloader(loader(ol.rank()), job_mesh(), dim="tp")
    batches = [*sharded, *sharded]
    plain = loader(0)
    assert_same(batches, [*plain, *plain])
    assert (len(sharded), sharded.batch_size, batches[0].placements[-1]) == (3, 3, ol.Shard(0))


@pytest.mark.ranks(2)
def test_containers_keep_their_types():
    batch = collections.UserDict(pair=Pair(DATA, "text"), more=[Record(DATA), torch.tensor(1.0)])
    (got,) = ol.shard_dataloader([batch], job_mesh(), "tp")
    assert type(got) is collections.UserDict and got["pair"].name == "text" and not ol.is_dist(batch["pair"].x)
    found = got["pair"].x, got["more"][0].x, got["more"][1]
    assert [t.placements for t in found] == [[ol.Shard(0)], [ol.Shard(0)], [ol.Replicate()]]


@pytest.mark.ranks(2)
def test_loaders_that_differ_between_ranks_are_refused():
    with pytest.raises(ol.LayoutError, match="no DistributedSampler"):
        ol.shard_dataloader(DataLoader(DATA, sampler=DistributedSampler(DATA, 2, ol.rank())), job_mesh(), "tp")
    with pytest.raises(ol.CommError, match="batch 1 differs between ranks"):
        list(ol.shard_dataloader([DATA, DATA + ol.rank()], job_mesh(), "tp"))
    with pytest.raises(ol.CommError, match="at its end on rank 0"):
        list(ol.shard_dataloader([DATA] * (1 + ol.rank()), job_mesh(), "tp"))
    with pytest.raises(ol.MeshError, match="no dimension 'dp'"):
        ol.shard_dataloader([DATA], job_mesh())
