"""How a batch is laid out over the mesh, and where its shards go."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import oarlock as ol
from tests.parallel.loading.cases import Rows, assert_equal, rows_mesh

pytestmark = pytest.mark.filterwarnings("ignore:.*ranks idle")


@pytest.mark.ranks(4)
def test_dimensions_by_tuple_and_by_dict():
    mesh, data = ol.init_mesh(dp=2, cp=2), Rows(lambda i: (torch.arange(5) + i, i))
    rows, columns, whole = ol.Shard(0), ol.Shard(1), ol.Replicate()
    for dim, want in (
        (("dp", "cp"), [[rows, rows], [rows, rows]]),
        ({"dp": 0, "cp": 1}, [[rows, columns], [rows, whole]]),
        ({"cp": 1}, [[whole, columns], [whole, whole]]),
    ):
        got = list(ol.shard_dataloader(DataLoader(data, 7), mesh, dim))
        assert [t.placements for t in got[0]] == want
        assert_equal(got, list(DataLoader(data, 7)))
    data.read.clear()
    nested = ol.shard_dataloader(ol.shard_dataloader(DataLoader(data, 8), mesh, "cp"), mesh, "dp")
    assert next(iter(nested))[1].to_local().tolist() == data.read[:2] == [2 * ol.rank(), 2 * ol.rank() + 1]


@pytest.mark.ranks(2)
def test_bad_arguments_are_refused():
    mesh = rows_mesh()
    for options, message in (
        ({"dim": ()}, "one or more"),
        ({"dim": ("dp", 0)}, "each once"),
        ({"dim": {"dp": "rows"}}, "number of a tensor dimension"),
        ({"load": "mine"}, "Use one of"),
        ({"load": "own"}, "map-style"),
    ):
        with pytest.raises(ValueError, match=message):
            ol.shard_dataloader([], mesh, **options)
    with pytest.raises(ol.CheckpointError, match="not a loader's position"):
        ol.shard_dataloader([], mesh).load_state_dict({"step": 3})


@pytest.mark.ranks(2)
def test_shards_go_to_the_device_and_keep_their_memory_format():
    images = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    (got,) = ol.shard_dataloader([images], rows_mesh())
    assert got.stride() == images.stride() and got.to_local().is_contiguous(memory_format=torch.channels_last)
    assert got.to_local().untyped_storage().nbytes() == images.nbytes // 2
    for loader in ([images], DataLoader(images, 4)):
        (got,) = ol.shard_dataloader(loader, rows_mesh(), device="meta")
        assert (got.to_local().device.type, got.to_local().shape[0]) == ("meta", 2)


@pytest.mark.ranks(2)
def test_idle_ranks_are_told_of_once_but_not_for_a_short_last_batch():
    def told(sizes):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(ol.shard_dataloader([torch.ones(size, 8) for size in sizes], rows_mesh()))
        return [str(warning.message) for warning in caught]

    assert told([4, 4, 1]) == []
    for sizes in ([1, 1, 1], [2, 1, 1, 1]):
        (message,) = told(sizes)
        assert "1 of 2 ranks idle" in message and "dim={'dp': 1}" in message
