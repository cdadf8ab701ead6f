"""Datasets and collate functions that draw random numbers, or keep other state."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import oarlock as ol
from tests.parallel.loading.cases import Rows, assert_equal, epochs, loader_of, plain, rows_mesh, seed

pytestmark = pytest.mark.filterwarnings("ignore:.*ranks idle")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", ["torch", "numpy", "its own generator", "mixed"])
def test_rows_with_seeds_of_their_own_depend_on_neither_mesh_nor_workers(case):
    def run(mesh, **options):
        seed(0)
        loader = loader_of(case, 12, shuffle=False, **options)
        return plain([batch for batch, _ in epochs(ol.shard_dataloader(loader, mesh, load="own"))]), loader.dataset.read

    want, _ = run(ol.init_mesh(dp=1, tp=2))
    got, read = run(ol.init_mesh(dp=2))
    assert_equal(got, want)
    assert_equal(run(ol.init_mesh(dp=2), num_workers=1)[0], want)
    assert len(read) <= 13 and len(torch.cat(got).frac().unique()) > 20


class MakesItsGenerator:
    """At its first call, as code that must run in workers does."""

    generator = None

    def __call__(self, value):
        if self.generator is None:
            self.generator = np.random.default_rng(0)
        return torch.tensor(value) + self.generator.random()


class CountsItsCalls:
    calls = 0

    def __call__(self, value):
        self.calls += 1
        return torch.tensor(value) + 100 * (self.calls // 3)


def by_worker(rows):
    return torch.tensor(rows) + 100 * getattr(get_worker_info(), "id", 0)


KEEPS_STATE = {
    "a dataset's late generator": lambda: (Rows(MakesItsGenerator()), None),
    "a collator's late generator": lambda: (range(23), MakesItsGenerator()),
    "a dataset's counter": lambda: (Rows(CountsItsCalls()), None),
    "a collator's counter": lambda: (range(23), CountsItsCalls()),
    "a collator that asks for its worker": lambda: (range(23), by_worker),
}


def stateful_loader(case, workers=0):
    dataset, collate = KEEPS_STATE[case]()
    forked = {"multiprocessing_context": "fork"} if workers else {}
    return DataLoader(dataset, 4, shuffle=True, collate_fn=collate, num_workers=workers, **forked)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", KEEPS_STATE)
def test_code_that_keeps_state_gives_one_processs_batches(case):
    for workers in (0, 2):
        seed(0)
        want = epochs(stateful_loader(case, workers))
        seed(0)
        assert_equal(epochs(ol.shard_dataloader(stateful_loader(case, workers), rows_mesh())), want)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", list(KEEPS_STATE)[:2])
def test_a_late_generator_is_resumed_and_is_seeded_for_each_row(case, tmp_path):
    batches = iter(loader := ol.shard_dataloader(stateful_loader(case), rows_mesh()))
    next(batches)
    ol.save_state_dict({"loader": loader}, tmp_path)
    want = plain(list(batches))
    ol.load_state_dict({"loader": (loader := ol.shard_dataloader(stateful_loader(case), rows_mesh()))}, tmp_path)
    assert_equal(list(loader), want)
    runs = []
    for mesh in (rows_mesh(), ol.init_mesh(dp=1, tp=2)):
        seed(0)
        runs.append(plain(epochs(ol.shard_dataloader(stateful_loader(case), mesh, load="own"))))
    assert_equal(*runs)


@pytest.mark.ranks(2)
def test_a_dataset_that_only_counts_its_reads_is_read_by_own_rows():
    class Counted:
        reads = 0

        def __len__(self):
            return 24

        def __getitem__(self, index):
            self.reads += 1
            return index

    loader = DataLoader(data := Counted(), 4)
    assert_equal(list(ol.shard_dataloader(loader, rows_mesh())), list(torch.arange(24).split(4)))
    assert 12 <= data.reads <= 13


@pytest.mark.ranks(2)
def test_loaders_that_are_zipped_shuffle_as_in_one_process():
    loaders = [loader_of("stacked"), loader_of("padded")]
    seed(0)
    want = list(zip(*loaders, strict=True))
    seed(0)
    assert_equal(list(zip(*(ol.shard_dataloader(loader, rows_mesh()) for loader in loaders), strict=True)), want)


@pytest.mark.ranks(2)
def test_a_loader_that_is_sharded_anew_for_each_epoch_gets_new_random_numbers():
    loader = loader_of("torch", shuffle=False)
    first, second = (torch.cat(plain(list(ol.shard_dataloader(loader, rows_mesh(), load="own")))) for _ in range(2))
    assert (first != second).all()
