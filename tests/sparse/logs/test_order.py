"""Shuffling, shares and positions: any number of trainers and workers gives the batches of one process."""

import collections
import gzip
import itertools
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import oarlock as ol
from oarlock import sparse
from oarlock.comm import world
from oarlock.sparse.logs import kernels
from oarlock.sparse.logs.arrow import parquet
from oarlock.sparse.logs.text import lines
from tests.sparse.logs.common import ids, rows_of, write

FORMATS = ("parquet", "csv", "crlf", "gzip", "utf-16")


def make_log(folder, sizes, kinds=("parquet",), group=16):
    """Each row's dense column is its number."""
    folder.mkdir(parents=True)
    for part, (first, last) in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
        kind, path, rows = kinds[part % len(kinds)], folder / f"part-{part}", range(first, last)
        columns = {"label": [i % 2 for i in rows], "I1": list(rows), "tags": [f"é{i}|" * (i % 3) for i in rows]}
        if kind == "parquet":
            pq.write_table(pa.table(columns), path, row_group_size=group)
            continue
        text = "".join(",".join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])
        text = text.replace("\n", "\r\n\r\n") if kind == "crlf" else text
        write(
            path,
            gzip.compress(text.encode())
            if kind == "gzip"
            else text.encode("utf-16" if kind == "utf-16" else "utf-8-sig"),
        )
    return sparse.ClickLog(folder, lists=["tags"])


def numbers(batches):
    return [batch.dense[:, 0].long().tolist() for batch in batches]


def of_trainers(streams):
    return [list(itertools.chain(*step)) for step in zip(*map(numbers, streams), strict=True)]


@pytest.mark.parametrize("seed", range(30))
def test_trainers_and_resumes_give_one_process_s_batches(tmp_path, monkeypatch, seed):
    generator = random.Random(seed)
    monkeypatch.setattr(lines, "BLOCK_BYTES", 150)
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 5)
    sizes = [generator.choice([0, 1, 9, 40]) for _ in range(generator.randint(1, 4))]
    log = make_log(tmp_path / "log", sizes, generator.sample(FORMATS, 3))
    start, stop, batch_size = generator.choice([0, 3]), generator.choice([None, 45]), generator.choice([3, 8, 13])
    options = {"start": start, "stop": stop, "shuffle": seed % 3 > 0, "seed": seed, "epoch": 1, "epochs": 2}
    options |= {"streams": generator.choice([None, 1, 3, 5]), "buffer_rows": generator.choice([1, 20, 1000])}

    def trainers(size):
        return [log.batches(batch_size, **options, rank=rank, world_size=size) for rank in range(size)]

    whole, rows = list(*trainers(1)), range(sum(sizes))[start:stop]
    want, steps = numbers(whole), -(-len(rows) // batch_size)
    for epoch in (whole[:steps], whole[steps:]):
        assert sorted(rows_of(epoch), key=lambda row: row[1]) == [
            (i % 2, [i], [ids("tags", *[f"é{i}"] * (i % 3))]) for i in rows
        ]
        assert [batch.total for batch in epoch] == [
            len(rows[i : i + batch_size]) for i in range(0, len(rows), batch_size)
        ]
    if not options["shuffle"] and options["streams"] in (None, 1):
        assert list(itertools.chain(*want)) == [*rows, *rows]
    for taken in {steps, len(want), generator.randint(0, len(want))}:
        before, after = trainers(generator.randint(1, 4)), trainers(generator.randint(1, 4))
        assert of_trainers(itertools.islice(each, taken) for each in before) == want[:taken]
        assert all(each.state_dict() == before[0].state_dict() for each in before)
        for each in after:
            each.load_state_dict(before[0].state_dict())
        assert of_trainers(after) == want[taken:]


def test_the_seed_and_the_epoch_decide_the_order(tmp_path):
    log = make_log(tmp_path / "log", [500, 500], group=100)

    def order(**options):
        return numbers(log.batches(100, shuffle=True, **options))

    state = torch.get_rng_state()
    assert order(epochs=2) == order() + order(epoch=1) and torch.equal(state, torch.get_rng_state())
    assert len({str(each) for each in (order(), order(epoch=1), order(seed=1), order(seed=1, epoch=1))}) == 4
    for batch in order():  # the log is sorted, and a batch is from all over it
        assert len({row // 100 for row in batch}) >= 8
        assert sum(second == first + 1 for first, second in itertools.pairwise(batch)) < 10
    batches = log.batches(500, epoch=3, epochs=2)
    assert [batches.epoch for _ in batches] == [3, 3, 4, 4]


@pytest.fixture
def decoded(monkeypatch):
    """The rows that Arrow has decoded of the slot, and the lines that have been parsed."""
    counts, iter_batches, parse = collections.Counter(), pq.ParquetFile.iter_batches, kernels.parse_columns

    def counted(self, size, groups, columns, **options):
        for batch in iter_batches(self, size, groups, columns, **options):
            counts["rows"] += len(batch) * ("tags" in columns)
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counted)
    monkeypatch.setattr(kernels, "parse_columns", lambda *args: (counts.update(rows=len(args[1])), parse(*args)))
    return counts


@pytest.mark.parametrize("options", [{"shuffle": True}, {"streams": 4}])
@pytest.mark.parametrize(("kind", "sizes"), [("parquet", [1600]), ("gzip", [200] * 8), ("csv", [1600])])
def test_a_trainer_decodes_only_its_share(tmp_path, monkeypatch, decoded, kind, sizes, options):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 2000)
    log = make_log(tmp_path / "log", sizes, [kind], group=100)
    next(log.batches(2))  # learns how a miss is written
    for rank in range(4):
        decoded.clear()
        assert len(rows_of(log.batches(64, **options, rank=rank, world_size=4))) == decoded["rows"] == 400


def test_row_groups_outside_a_share_or_before_a_position_are_not_decoded(tmp_path, decoded):
    log = make_log(tmp_path / "log", [800, 800], group=100)
    assert len(log) == 1600 and not decoded["rows"]
    assert len(rows_of(log.batches(400, rank=1, world_size=4))) == decoded["rows"] == 400
    first, second = (log.batches(200, shuffle=True, buffer_rows=800) for _ in range(2))
    numbers(itertools.islice(first, 4)), second.load_state_dict(first.state_dict()), decoded.clear()
    assert len(rows_of(second)) == decoded["rows"] == 800


def test_shuffling_holds_only_its_buffer(tmp_path):
    pq.write_table(pa.table({"label": [1] * 200_000, "a": range(200_000)}), tmp_path / "log", row_group_size=2000)
    batches = sparse.ClickLog(tmp_path / "log").batches(1000, shuffle=True, buffer_rows=8000)
    next(batches), tracemalloc.start()
    total, peak = sum(batch.total for batch in batches), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 199_000 and peak < 12 * total / 3  # a row takes 12 bytes


class Returns(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


def test_workers_give_the_same_batches_and_position(tmp_path):
    log, state = make_log(tmp_path / "log", [30, 31, 32], FORMATS), torch.get_rng_state()

    def batches(**options):
        return log.batches(8, shuffle=True, epochs=2, rank=1, world_size=2, **options)

    want, first, second, third = numbers(batches()), batches(workers=2), batches(workers=1), batches()
    assert numbers(itertools.islice(first, 5)) == want[:5]
    second.load_state_dict(first.state_dict()), third.load_state_dict(first.state_dict())
    assert numbers(second) == want[5:] and torch.equal(state, torch.get_rng_state())
    assert numbers(DataLoader(Returns(lambda: third), batch_size=None, num_workers=2)) == want[5:]
    with pytest.raises(sparse.ClickLogError, match="Pass workers="):
        third.state_dict()


def test_a_worker_s_error_comes_at_its_batch(tmp_path):
    batches = sparse.ClickLog(write(tmp_path / "log", "label,I1\n1,0\n0,1\n7,2\n1,3\n")).batches(1, workers=2)
    assert numbers(itertools.islice(batches, 2)) == [[0], [1]]
    with pytest.raises(sparse.ClickLogError, match=r"^\S+log, line 4: 'label' is '7'"):
        next(batches)


def test_a_position_fits_only_its_own_batches(tmp_path):
    log, options = make_log(tmp_path / "log", [20, 20]), {"batch_size": 4, "shuffle": True, "epoch": 2}
    next(batches := log.batches(**options))
    state = batches.state_dict()
    for change in ({"batch_size": 5}, {"shuffle": False}, {"seed": 1}, {"stop": 9}, {"streams": 2}, {"epoch": 0}):
        with pytest.raises(sparse.ClickLogError, match=f"{next(iter(change))}="):
            log.batches(**options | change).load_state_dict(state)
    with pytest.raises(sparse.ClickLogError, match="files of other names or sizes"):
        sparse.ClickLog(log.paths[::-1]).batches(**options).load_state_dict(state)
    with pytest.raises(sparse.ClickLogError, match="not the position"):
        batches.load_state_dict({})
    want = numbers(batches)
    moved = sparse.ClickLog((tmp_path / "log").rename(tmp_path / "moved"), lists=["tags"]).batches(**options)
    moved.load_state_dict(state)
    assert numbers(moved) == want


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_file_that_changes_within_an_epoch_is_named(tmp_path, kind):
    log = make_log(tmp_path / "log", [16, 16], [kind])
    next(batches := log.batches(4, shuffle=True, streams=1, buffer_rows=4))
    for path in log.paths:
        path.write_bytes(path.read_bytes() + b"\n")
    for _ in range(2):  # an error does not pass for the end
        with pytest.raises(sparse.ClickLogError, match=r"part-\d has changed"):
            list(batches)


@pytest.mark.ranks(2)
def test_a_checkpoint_holds_the_position(tmp_path):
    log = make_log(tmp_path / str(ol.rank()), [30, 11])
    first, second = (log.batches(8, shuffle=True, epochs=2) for _ in range(2))
    alone = log.batches(8, shuffle=True, epochs=2, rank=0, world_size=1)
    want = numbers(log.batches(8, shuffle=True, epochs=2, rank=0, world_size=1))
    numbers(itertools.islice(first, 7))
    ol.save_state_dict({"batches": first}, tmp_path / "saved")
    (
        ol.load_state_dict({"batches": second}, tmp_path / "saved"),
        ol.load_state_dict({"batches": alone}, tmp_path / "saved"),
    )
    assert numbers(alone) == want[7:] and numbers(second) == numbers(first) != []


@pytest.mark.ranks(2)
def test_uneven_files_train_as_one_process_under_ddp_join(tmp_path):
    log, models = make_log(tmp_path / str(ol.rank()), [40, 2, 7]), []
    world.require_torch_group()
    for size in (1, ol.world_size()):
        torch.manual_seed(0)
        models.append(plain := nn.Linear(1, 1))
        model = plain if size == 1 else nn.parallel.DistributedDataParallel(plain)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with model.join() if size > 1 else torch.enable_grad():
            for batch in log.batches(12, shuffle=True, rank=ol.rank() % size, world_size=size):
                optimizer.zero_grad()
                ((model(batch.dense / 50)[:, 0] - batch.labels).square().sum() * size / batch.total).backward()
                optimizer.step()
    assert batch.total == 1  # so a trainer had no row
    torch.testing.assert_close(*(model.state_dict() for model in models))
