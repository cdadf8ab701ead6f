"""What each rank reads of a map-style dataset."""

import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, get_worker_info

import oarlock as ol
from oarlock.parallel.loading import packing
from tests.parallel.loading.cases import (
    APART,
    WHOLE,
    Opaque,
    PadsAsItReads,
    Rows,
    assert_equal,
    epochs,
    loader_of,
    rows_mesh,
    seed,
    vector,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*ranks idle")


@pytest.mark.ranks(2, 3, 4)
def test_every_kind_of_dataset_gives_one_processs_batches():
    for case, batch_size in itertools.product(APART | WHOLE, (4, 6)):
        seed(0)
        want = epochs(loader_of(case, batch_size=batch_size))
        seed(ol.rank())
        assert_equal(epochs(ol.shard_dataloader(loader_of(case, batch_size=batch_size), rows_mesh())), want)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", ["padded", "mixed", "python, in a few rows", "its own generator"])
def test_workers_give_one_processs_batches(case):
    for persistent in (False, True):
        seed(0)
        want = epochs(loader_of(case, num_workers=2, persistent_workers=persistent, batch_size=4))
        seed(0)
        loader = loader_of(case, num_workers=2, persistent_workers=persistent, batch_size=4)
        assert_equal(epochs(ol.shard_dataloader(loader, rows_mesh())), want)


@pytest.mark.ranks(2)
def test_a_worker_is_given_the_users_dataset():
    def start(number):
        get_worker_info().dataset.make = lambda i: vector(i + 100 * number)

    loader = DataLoader(Rows(None, 8), 4, num_workers=2, worker_init_fn=start, multiprocessing_context="fork")
    assert_equal(list(ol.shard_dataloader(loader, rows_mesh())), list(loader))


@pytest.mark.ranks(2, 3, 4)
def test_a_rank_reads_its_own_rows_and_one_more():
    mesh = rows_mesh()
    parts, place = mesh.shape[0], mesh.coordinate(ol.rank())[0]
    for case in APART:
        loader = loader_of(case, shuffle=False, batch_size=4)
        list(ol.shard_dataloader(DataLoader(Subset(loader.dataset, range(23)), 4, collate_fn=loader.collate_fn), mesh))
        chunks = [batch.chunk(parts)[place : place + 1] for batch in torch.arange(23).split(4)]
        own = [index for chunk in chunks for rows in chunk for index in rows.tolist()]
        assert sorted(loader.dataset.read) == sorted({0, *own}), (case, loader.dataset.read)
    list(ol.shard_dataloader(loader := loader_of("stacked"), mesh, load="all"))
    assert len(loader.dataset.read) == 23


@pytest.mark.ranks(2)
def test_a_dataset_that_reads_batches_is_given_whole_ones():
    loader = DataLoader(PadsAsItReads(None), 4)
    assert_equal(list(ol.shard_dataloader(loader, rows_mesh())), list(loader))


@pytest.mark.ranks(2)
def test_rows_that_differ_between_ranks_are_refused():
    counter = itertools.count()
    for make in (lambda i: vector(i + ol.rank()), lambda i: f"{i} on {ol.rank()}", lambda _: next(counter)):
        with pytest.raises(ol.CommError, match="batch 0 differs between ranks"):
            list(ol.shard_dataloader(DataLoader(Rows(make), 4), rows_mesh()))
    with pytest.raises(ol.CommError, match="batch 2 differs between ranks"):
        list(ol.shard_dataloader(DataLoader(Rows(vector, 8 + ol.rank()), 4), rows_mesh()))


@pytest.mark.ranks(2)
def test_an_error_in_one_ranks_rows_is_raised_on_all():
    with pytest.raises(ZeroDivisionError):
        list(ol.shard_dataloader(DataLoader(Rows(lambda i: 1 / (i - 7)), 4), rows_mesh()))
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(ol.shard_dataloader(DataLoader(Rows(lambda i: torch.ones(1 + i // 2)), 4), rows_mesh()))


def test_packing_keeps_values_and_takes_no_other_object_from_a_rank():
    tensors = [torch.randn(2, 3).T, torch.ones(0, 2), torch.tensor(True), torch.ones(4).bfloat16()[::2]]
    got = packing._Unpacker(io.BytesIO(packing.pack([tensors, np.int8(3), np.eye(2, dtype=">f4")]))).load()
    assert_equal(got[0], tensors)
    assert got[0][0].stride() == (1, 3) and type(got[1]) is np.int8 and (got[2] == np.eye(2)).all()
    with pytest.raises(pickle.UnpicklingError, match="Opaque"):
        packing._Unpacker(io.BytesIO(pickle.dumps(Opaque(1)))).load()
