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
    with pytest.raises(ol.CommError, match="ended after 1 batch on rank 0, and has more on rank"):
        list(ol.shard_dataloader([DATA] * (1 + ol.rank()), job_mesh(), "tp"))
    with pytest.raises(ol.MeshError, match="no dimension 'dp'"):
        ol.shard_dataloader([DATA], job_mesh())


@pytest.mark.ranks(4)
def test_two_calls_split_over_both_dimensions():
    mesh = job_mesh()
    for first, second in (("dp", "tp"), ("tp", "dp")):
        (batch,) = ol.shard_dataloader(ol.shard_dataloader([DATA], mesh, first), mesh, second)
        assert batch.placements == [ol.Shard(0), ol.Shard(0)]
        assert_same(batch, DATA)
    with pytest.raises(ol.MeshError, match="whole mesh"):
        ol.shard_dataloader(ol.shard_dataloader([DATA], mesh["dp"], "dp"), mesh["tp"], "tp")


@pytest.mark.ranks(2)
def test_an_iterator_makes_one_pass():
    rows = ol.shard_dataloader(iter(DATA.split(2)), job_mesh(), "tp")
    assert rows and iter(rows) is rows
    assert_same([next(rows), next(iter(rows)), *rows], list(DATA.split(2)))
    assert next(rows, None) is None


@pytest.mark.ranks(2)
def test_attributes_are_set_on_the_loader():
    loader = DataLoader(DATA, batch_size=7)
    sharded = ol.shard_dataloader(loader, job_mesh(), "tp")
    sharded.collate_fn, sharded.mesh = lambda rows: -torch.stack(rows), "mine"
    assert_same(list(sharded), [-DATA])
    assert loader.mesh == sharded.mesh == "mine"
    del sharded.mesh
    assert not hasattr(loader, "mesh")


@pytest.mark.ranks(2)
def test_sparse_and_nested_tensors_stay_whole_and_are_compared():
    def batches(scale):
        huge = torch.sparse_coo_tensor([[3], [5]], [scale], (10**7, 10**7), check_invariants=True)
        nested = torch.nested.nested_tensor([DATA * scale, DATA[:2]], layout=torch.jagged)
        return [huge, (DATA * scale).to_sparse_csr(), nested]

    for same, own in zip(batches(1.0), batches(1.0 + ol.rank()), strict=True):
        assert next(iter(ol.shard_dataloader([same], job_mesh(), "tp"))) is same
        with pytest.raises(ol.CommError, match="batch 0 differs"):
            list(ol.shard_dataloader([own], job_mesh(), "tp"))
