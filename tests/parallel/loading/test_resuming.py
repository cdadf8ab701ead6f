"""A loader's position in a checkpoint."""

import random
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import oarlock as ol
from tests.parallel.loading.cases import Stream, assert_equal, epochs, loader_of, plain, rows_mesh, seed

pytestmark = pytest.mark.filterwarnings("ignore:.*ranks idle")


def resumed(make, stop, folder, load="auto", count=3):
    """`count` epochs, saved after `stop` batches, and the rest of them as a new loader gives it on another mesh."""
    seed(0)
    loader, batches = ol.shard_dataloader(make(), ol.init_mesh(dp=-1), load=load), []
    for epoch in range(count):
        if stop == (epoch, 0):
            ol.save_state_dict({"loader": loader}, folder)
            batches.clear()
        for number, batch in enumerate(loader, start=1):
            batches.append((plain(batch), torch.rand(1)))
            if stop == (epoch, number):
                ol.save_state_dict({"loader": loader}, folder)
                batches.clear()
    seed(7 + ol.rank())
    loader = ol.shard_dataloader(again := make(), ol.init_mesh(tp=2, dp=-1), load=load)
    ol.load_state_dict({"loader": loader}, folder)
    assert_equal(epochs(loader, count - stop[0]), batches)
    return again


@pytest.mark.ranks(4)
@pytest.mark.parametrize("case", ["stacked", "mixed", "its own generator"])
def test_a_position_resumes_on_another_mesh(case, tmp_path):
    for stop in ((0, 0), (0, 1), (1, 0), (1, 2), (1, 3)):
        resumed(lambda: loader_of(case, batch_size=8), stop, tmp_path)
    resumed(lambda: loader_of(case, generator=torch.Generator().manual_seed(1)), (1, 2), tmp_path)
    resumed(lambda: loader_of(case), (1, 2), tmp_path, load="own")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("case", "persistent"), [("stacked", True), ("stacked", False), ("torch", False)])
def test_a_position_resumes_with_workers(case, persistent, tmp_path):
    for stop in ((1, 0), (1, 3)):
        resumed(lambda: loader_of(case, batch_size=4, num_workers=2, persistent_workers=persistent), stop, tmp_path)


@pytest.mark.ranks(2)
def test_resuming_reads_no_skipped_row_and_works_for_streams(tmp_path):
    assert len(resumed(lambda: loader_of("stacked"), (0, 3), tmp_path, count=1).dataset.read) == 5
    resumed(lambda: DataLoader(Stream(range(13)), 4), (1, 2), tmp_path)
    with pytest.raises(ol.CheckpointError, match="after 2 batches, but the loader has only 1"):
        ol.load_state_dict({"loader": (short := ol.shard_dataloader([torch.ones(2)], rows_mesh()))}, tmp_path)
        list(short)


@pytest.mark.ranks(2)
def test_a_position_loads_in_a_job_of_another_size_though_the_ranks_generators_differ(tmp_path):
    seed(0)
    want = list(loader_of("stacked"))
    seed(0)
    loader = ol.shard_dataloader(loader_of("stacked"), rows_mesh())
    next(iter(loader))
    random.seed(ol.rank())
    ol.save_state_dict({"loader": loader}, tmp_path)
    alone = [ol.new_group([rank]) for rank in range(2)][ol.rank()]
    loader = ol.shard_dataloader(loader_of("stacked"), ol.ProcessMesh([ol.rank()], ["dp"]))
    ol.load_state_dict({"loader": loader}, tmp_path, group=alone)
    assert_equal(list(loader), want[1:])


@pytest.mark.ranks(2)
def test_the_ranks_own_streams_resume(tmp_path):
    def make(mesh):
        return ol.shard_dataloader(DataLoader(Stream(range(5 + 3 * ol.rank())), 2), mesh, load="split")

    want, loader = plain(list(make(rows_mesh()))), make(rows_mesh())
    next(iter(loader))
    with warnings.catch_warnings(action="ignore"):
        ol.save_state_dict({"loader": loader}, tmp_path)
    ol.load_state_dict({"loader": (loader := make(rows_mesh()))}, tmp_path)
    assert_equal(list(loader), want[1:])
    ol.load_state_dict({"loader": (loader := make(ol.init_mesh(dp=1, tp=2)))}, tmp_path)
    with pytest.raises(ol.CheckpointError, match="that of 2 loaders"):
        list(loader)
