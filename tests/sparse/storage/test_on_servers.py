"""Checkpoints and state dicts of tables on real servers, against the same model in one process."""

import os
import threading
import time

import pytest
import torch

import oarlock as ol
from oarlock import rpc, sparse
from oarlock._util import waits
from oarlock.checkpoint import saving
from oarlock.checkpoint.format import index
from oarlock.sparse.storage import files, import_export, moments
from tests.checkpoint.common import alone, flip, on_first, refused
from tests.pool import Pool
from tests.sparse.common import assert_same, pushes, trained
from tests.sparse.storage.common import Model, after, assert_same_model, assert_tidy, loaded, saves_in, train

WORKERS = ["w0", "w1"]


def join():
    ol.barrier()
    rpc.init_rpc(f"w{os.environ['RANK']}")


@pytest.fixture(scope="module")
def pool():
    """Two trainers, which are the servers too."""
    with Pool(2) as pool:
        pool.run(join)
        yield pool


def servers(count=2, **options):
    import_export.BLOCK_BYTES = 1000
    return sparse.Servers(WORKERS[-count:], WORKERS, **options)


def spools(patch):
    made, spool = [], moments._Spool
    patch.setattr(moments, "_Spool", lambda *args: made.append(None) or spool(*args))
    return made


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_run_resumes_on_other_servers_and_on_none(pool, tmp_path, replicas):
    def work():
        # Each trainer has the whole batch, so one process would have each sample twice.
        model = train(Model(servers=servers(2, replicas=replicas)), range(2))
        ol.save_state_dict({"model": model}, tmp_path / "1")
        with pytest.MonkeyPatch.context() as patch:
            made, go, write = spools(patch), threading.Event(), saving._write_shard
            patch.setattr(saving, "_write_shard", lambda *args: go.wait() and write(*args))
            train(model, [2])
            future = ol.save_state_dict(
                {"model": model.state_dict()}, tmp_path / "2", incremental=True, background=True
            )
            want = [table.export() for table in model.tables()]
            ol.barrier()
            train(model, [3])
            go.set()
            future.result()
            other = train(Model(servers=servers(1)), [7, 8])
            ol.load_state_dict(state := {"model": other.state_dict()}, tmp_path / "2")
            for table, its in zip(other.tables(), want, strict=True):
                assert_same(table, its)
            ol.barrier()
            train(other, [3])
            ol.save_state_dict(state, tmp_path / "3", incremental=True)
            assert not made
        assert_same_model(loaded(tmp_path / "3"), model)

    pool.run(work)
    assert saves_in(tmp_path / "3") == [3, 3]
    assert_tidy(tmp_path / "3")
    assert_same_model(loaded(tmp_path / "3"), train(Model(), range(4), copies=2), exact=False)


@pytest.mark.parametrize("options", [{"synchronous": False}, {"geo_steps": 100}], ids=str)
def test_a_checkpoint_holds_the_pushes_of_every_trainer(pool, tmp_path, options):
    def work():
        table = sparse.Table(2, sparse.SGD(lr=1), initial_range=0, servers=servers(**options))
        for incremental in (False, True):
            for _ in range(3):
                table.push(torch.arange(100) + 100 * ol.rank(), torch.ones(100, 2))
            ol.save_state_dict(table.state_dict(), tmp_path, incremental=incremental)
        want = table.export()
        ol.load_state_dict(other := sparse.Table(2, sparse.SGD(lr=1), servers=servers(1, **options)), tmp_path)
        assert torch.equal(other.pull(want["ids"]), want["weight"])

    pool.run(work)
    ol.load_state_dict(state := {}, tmp_path)
    assert state["ids"].tolist() == list(range(200)) and state["rows"].unique().tolist() == [-6]
    assert len(index.read(tmp_path).tables) == 1


@pytest.mark.parametrize("options", [{"synchronous": False}, {"geo_steps": 100}], ids=str)
def test_a_kept_state_dict_is_saved_as_it_was_though_another_trainer_has_pushed(pool, tmp_path, options):
    def saved(name):
        ol.load_state_dict(state := {}, tmp_path / name, group=alone())
        return state["rows"].unique().tolist()

    def work():
        table = sparse.Table(2, sparse.SGD(lr=1), initial_range=0, servers=servers(**options))
        table.assign(torch.arange(100), torch.ones(100, 2))
        best = table.state_dict()
        ol.barrier()
        if ol.rank() == 1:
            table.push(torch.arange(100), -torch.ones(100, 2))
            table.flush()
        ol.barrier()
        if ol.rank() == 0:
            ol.save_state_dict(best, tmp_path / "alone", group=alone())
            ol.save_state_dict(table.state_dict(), tmp_path / "later", group=alone())
        ol.save_state_dict(best, tmp_path / "together")
        return saved("alone"), saved("together"), saved("later")

    assert pool.run(work) == [([1], [1], [2])] * 2


def test_modules_that_share_a_table_get_one_snapshot_beside_another_trainers_pushes(pool, tmp_path):
    def work():
        table = sparse.Table(2, sparse.SGD(lr=1), initial_range=0, servers=servers(synchronous=False))
        table.assign(torch.arange(100), torch.ones(100, 2))
        model = torch.nn.Sequential(sparse.Embedding(table), sparse.EmbeddingBag(table))
        ol.save_state_dict(model.state_dict(), tmp_path)

        def push_in_between(*_):
            ol.barrier()
            if ol.rank() == 1:
                table.push(torch.arange(100), -torch.ones(100, 2))
                table.flush()
            ol.barrier()

        model[1].register_state_dict_pre_hook(push_in_between)
        state, later = model.state_dict(), table.state_dict()
        return [rows.unique().tolist() for rows in (state["0.table.rows"], state["1.table.rows"], later["rows"])]

    assert pool.run(work)[0] == [[1], [1], [2]]
    assert len(index.read(tmp_path).tables) == 1


def test_a_new_state_dict_is_saved_though_another_trainer_has_filled_a_capped_table(pool, tmp_path):
    def work():
        table = sparse.Table(2, accessor=sparse.CtrAccessor(max_rows=20), servers=servers(synchronous=False))
        table.assign(torch.arange(10), torch.ones(10, 2))
        model = torch.nn.Sequential(sparse.Embedding(table), torch.nn.Linear(2, 1))
        state = model.state_dict()
        ol.barrier()
        if ol.rank() == 1:
            table.push(torch.arange(100, 200), torch.ones(100, 2))
            table.backend.flush()  # it has arrived, and nobody has evicted yet
        ol.barrier()
        if ol.rank() == 0:
            ol.save_state_dict(state, tmp_path, group=alone())
        ol.barrier()

    pool.run(work)
    ol.load_state_dict(state := {}, tmp_path)
    assert state["0.table.ids"].tolist() == list(range(10))


def test_damage_fails_every_trainer_and_changes_nothing(pool, tmp_path):
    def work():
        model = train(Model(servers=servers()), [0])
        want = model.rows.table.export()
        on_first(lambda: flip(max(tmp_path.glob("table-*")), -1))
        with refused("is damaged: its checksum is wrong"):
            ol.load_state_dict({"model": model}, tmp_path)
        assert_same(model.rows.table, want)
        ol.barrier()
        assert train(model, [1]).rows.table.steps == 2

    ol.save_state_dict({"model": after(3)}, tmp_path)
    pool.run(work)


@pytest.mark.slow
def test_a_save_and_a_load_may_outlast_the_timeout(tmp_path):
    def slowly(function):
        return lambda *args: time.sleep(1) or function(*args)

    def work():
        table = sparse.Table(5, sparse.Adam(), servers=servers())
        table.load_state_dict(trained().state_dict())
        import_export.BLOCK_BYTES = 300
        files.creating, files.read_part = slowly(files.creating), slowly(files.read_part)
        assert waits.limits.timeout == 10
        ol.save_state_dict(table, tmp_path)
        ol.load_state_dict(table, tmp_path)
        assert_same(table, trained())

    with Pool(2, {"OARLOCK_TIMEOUT": "10"}) as pool:
        pool.run(join)
        pool.run(work)
    assert len(index.read(tmp_path).table_files) > 11


def test_a_state_dict_travels_by_rpc_and_by_collectives(pool):
    def work():
        want = import_export.to_tensors(trained())
        other = WORKERS[1 - ol.rank()]
        torch.testing.assert_close(rpc.rpc_sync(other, dict, (trained().state_dict(),)), want, rtol=0, atol=0)
        ol.broadcast(rows := trained(seed=ol.rank()).state_dict()["rows"], 0)
        assert torch.equal(rows, want["rows"])

    pool.run(work)


def test_servers_keep_a_state_dict_only_until_the_table_changes(pool):
    def work():
        table, idle = (sparse.Table(5, sparse.Adam(), servers=servers(synchronous=False)) for _ in range(2))
        want = import_export.to_tensors(trained())
        table.load_state_dict(want), idle.load_state_dict(want)
        with pytest.MonkeyPatch.context() as patch:
            made = spools(patch)
            table.state_dict()
            state = table.state_dict()
            ol.barrier()
            table.push(*pushes(5)[0])
            assert len(made) == 1
            torch.testing.assert_close(state, want, rtol=0, atol=0)
            patch.setattr(moments, "_LOOK_SECONDS", 0.01)
            state, deadline = idle.state_dict(), time.monotonic() + 30
            on_first(lambda: idle.push(*pushes(5)[0]))
            while len(made) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            assert len(made) == 2
            torch.testing.assert_close(state, want, rtol=0, atol=0)

    pool.run(work)


def test_a_models_last_state_dict_is_saved_after_the_servers_have_gone(pool, tmp_path):
    def work():
        model = train(Model(servers=servers()), range(2))
        state = {"model": model.state_dict()}
        rpc.shutdown()
        try:
            ol.save_state_dict(state, tmp_path)
        finally:
            join()

    pool.run(work)
    assert_same_model(loaded(tmp_path), train(Model(), range(2), copies=2), exact=False)


def test_a_state_dict_and_a_background_save_outlive_the_servers(pool, tmp_path):
    def work():
        table = sparse.Table(5, sparse.Adam(), servers=servers())
        table.load_state_dict(trained().state_dict())
        state = table.state_dict()
        with pytest.MonkeyPatch.context() as patch:
            write = saving._write_shard
            patch.setattr(saving, "_write_shard", lambda *args: time.sleep(0.2) or write(*args))
            future = ol.save_state_dict(table, tmp_path, background=True)
            rpc.shutdown()
        future.result()
        join()
        return state

    for state in pool.run(work):
        torch.testing.assert_close(state, import_export.to_tensors(trained()), rtol=0, atol=0)
    ol.load_state_dict(table := sparse.Table(5, sparse.Adam()), tmp_path)
    assert_same(table, trained())
