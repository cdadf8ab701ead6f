"""A kill or a full disk loses no committed save, and never parts a checkpoint's tables from its dense state."""

import contextlib
import errno
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import oarlock as ol
from oarlock import rpc, sparse
from oarlock.checkpoint.format import index
from oarlock.sparse.storage import files, increments
from tests.checkpoint.common import flip, refused
from tests.comm.jobs import by_hand, succeed_by_hand
from tests.sparse.common import assert_same, pushes, trained
from tests.sparse.storage.common import Model, after, assert_same_model, assert_tidy, loaded, saves_in, train

ROWS = 40000  # ten times the budget


def large(folder):
    """With rows on disk if there is a `folder`."""
    return sparse.Table(32, sparse.Adagrad(0.1), **({"folder": folder, "memory": 1 << 20} if folder else {}))


def advance(table, step):
    ids = torch.randint(ROWS, (3000,), generator=torch.Generator().manual_seed(step)) if step else torch.arange(ROWS)
    for part in ids.split(1000):
        table.push(part, torch.full((len(part), 32), step + 1.0))


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_kills_at_random_moments(tmp_path, on_disk):
    def state_in(cold):
        state = {"table": large(cold), "dense": torch.zeros(3), "steps": 0}
        if ol.checkpoint.exists(tmp_path / "run"):
            ol.load_state_dict(state, tmp_path / "run")
        return state

    def train_for_ever(report):
        state = state_in(on_disk and tmp_path / "cold")
        while True:
            advance(state["table"], step := state["steps"])
            state["dense"] += 1
            state["steps"] += 1
            future = ol.save_state_dict(state, tmp_path / "run", incremental=True, background=step % 2)
            state["table"].save(tmp_path / "table", incremental=True)
            assert future is None or future.result() is None
            os.write(report, b"%d " % state["steps"])

    def rank(_):
        chance, oracles = random.Random(0), {"run": large(None), "table": large(None)}

        def oracle(name, steps):
            table = oracles[name]
            while table.steps < steps:
                advance(table, table.steps and (table.steps - 37) // 3)
            return table

        oracle("run", 1), oracle("table", 1)  # which compiles, once for all children
        for _ in range(8):
            heard, report = os.pipe()
            if (child := os.fork()) == 0:
                train_for_ever(report)
            os.close(report)
            said = os.read(heard, 100)
            time.sleep(chance.uniform(0, 0.25))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            committed = int((said + os.read(heard, 10000)).split()[-1])
            state, table = state_in(None), sparse.Table.load(tmp_path / "table")
            assert committed <= state["steps"] <= committed + 1 and state["dense"].tolist() == [state["steps"]] * 3
            assert_same(state["table"], oracle("run", 37 + 3 * state["steps"]))
            assert table.steps >= 37 + 3 * committed
            assert_same(table, oracle("table", table.steps))
        ol.save_state_dict(state, tmp_path / "run", incremental=True)
        assert_tidy(tmp_path / "run")

    succeed_by_hand(1, rank)


@pytest.mark.parametrize("background", [False, True])
def test_a_file_that_cannot_be_written_leaves_the_earlier_checkpoint(tmp_path, background):
    def save(folder):
        future = ol.save_state_dict({"model": model}, folder, incremental=True, background=background)
        return future and future.result()

    model, limits = after(2), resource.getrlimit(resource.RLIMIT_FSIZE)
    save(tmp_path / "a")
    before = sorted((tmp_path / "a").iterdir())
    train(model, [2])
    for size, name in ((0, "shard-"), (500, "table-"), (1500, "checkpoint.oarlock.json")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            for folder in "ab":
                with refused(f"cannot write .*{name}.*: File too large"):
                    save(tmp_path / folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert sorted((tmp_path / "a").iterdir()) == before and not list((tmp_path / "b").iterdir())
    assert_same_model(loaded(tmp_path / "a"), after(2))
    save(tmp_path / "a")
    assert_same_model(loaded(tmp_path / "a"), after(3))


class AsCheckpoint:
    error = ol.CheckpointError

    def save(table, folder):
        ol.save_state_dict(table, folder, incremental=True)

    def load(folder):
        ol.load_state_dict(table := sparse.Table(5, sparse.Adam()), folder)
        return table

    def saves(folder):
        return index.read(folder).tables[0]["saves"]


class Alone:
    error, load = sparse.TableFileError, sparse.Table.load

    def save(table, folder):
        table.save(folder, incremental=True)

    def saves(folder):
        return files.read_index(folder)["saves"]


@pytest.mark.parametrize("kind", [AsCheckpoint, Alone])
@pytest.mark.parametrize("compaction", [{}, {"_MOST_INCREMENTS": 1}, {"_SMALL_BYTES": 0}], ids=str)
def test_a_disk_that_fills_at_any_point_of_an_increment_or_a_compaction(tmp_path, monkeypatch, kind, compaction):
    def until_full(function):
        def call(*args, **options):
            if next(room, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*args, **options)

        return call

    table = trained()
    for ids, grads in pushes(5, count=2, seed=1):
        table.push(ids, grads)
        kind.save(table, tmp_path / "a")
    for name, value in compaction.items():
        monkeypatch.setattr(increments, name, value)
    for calls in itertools.count():
        earlier, room = kind.load(tmp_path / "a").export(), iter(range(calls))
        table.push([calls], torch.ones(1, 5))
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", until_full(lambda _: None))
            patch.setattr(os, "replace", until_full(os.replace))
            try:
                kind.save(table, tmp_path / "a")
                break
            except kind.error as error:
                assert "No space left" in str(error)
        saved = kind.load(tmp_path / "a")
        if saved.steps == table.steps:  # only the sync after the commit failed
            break
        assert_same(saved, earlier)
    assert calls >= 3 and len(kind.saves(tmp_path / "a")) == {0: 1, 1: 2}.get(next(iter(compaction.values()), None), 3)
    assert_same(kind.load(tmp_path / "a"), table)
    table.push([0], torch.ones(1, 5))
    kind.save(table, tmp_path / "a")
    assert_same(kind.load(tmp_path / "a"), table)


@pytest.mark.parametrize("kind", [AsCheckpoint, Alone])
@pytest.mark.parametrize(("is_large", "is_noted"), [(False, False), (True, True), (True, False)])
def test_an_increment_is_not_added_to_a_damaged_save(tmp_path, monkeypatch, capsys, kind, is_large, is_noted):
    """Of a large save, damage that the file system has not noted is found in turn."""
    if is_large:
        monkeypatch.setattr(increments, "_CHECKED_WHOLE_BYTES", 0)
    monkeypatch.setattr(increments, "_SMALL_BYTES", 1 << 20)
    kind.save(table := trained(), tmp_path / "0")
    part = tmp_path / "0" / kind.saves(tmp_path / "0")[0]["parts"][0]["file"]
    changed = part.stat().st_mtime_ns + 10**10 * is_noted
    flip(part, -1)
    os.utime(part, ns=(changed, changed))
    for step in range(1, 9 if is_large and not is_noted else 2):
        table.push([step], torch.ones(1, 5))
        kind.save(table, folder := tmp_path / str(step))
    assert len(kind.saves(folder)) == 1 and not (folder / part.name).exists()
    assert f"the checksum of {part.name} is wrong" in capsys.readouterr().err
    assert_same(kind.load(folder), table)


def test_a_save_that_lacks_rows_is_not_committed(tmp_path, monkeypatch):
    (table := trained()).save(tmp_path)
    table.push([1], torch.ones(1, 5))
    call = table.backend.call

    def losing_a_block(method, *args, **options):
        if method == "read_snapshot":
            monkeypatch.undo()
            call(method, *args, **options)
        return call(method, *args, **options)

    monkeypatch.setattr(table.backend, "call", losing_a_block)
    with pytest.raises(sparse.TableError, match="arrived from its shards"):
        table.save(tmp_path)
    assert_same(sparse.Table.load(tmp_path), trained())


def fill_a_disk(disk):
    """The cold rows and the saves share it, and either may be the one that finds it full."""
    table, oracle, saved, failures = large(disk / "cold"), large(None), None, 0
    advance(table, 0), advance(oracle, 0)
    for step, room in enumerate((None, 0, 100_000, 600_000, None, 0, None), start=1):
        advance(table, step), advance(oracle, step)
        if room is not None:
            (disk / "filler").write_bytes(bytes(max(shutil.disk_usage(disk).free - room, 0)))
        try:
            ol.save_state_dict({"table": table, "step": step}, disk / "run", incremental=step != 6)
            saved = step, oracle.export()
        except ol.CheckpointError as error:
            failures += 1
            assert "No space left" in str(error) or "full" in str(error), error
        if room == 0:
            with pytest.raises(sparse.TableFileError):
                table.save(disk / "table")
            with refused("No space left|full"):
                ol.load_state_dict({"table": table}, disk / "run")
        (disk / "filler").unlink(missing_ok=True)
        ol.load_state_dict(state := {"table": large(None), "step": 0}, disk / "run")
        assert state["step"] == saved[0]
        assert_same(state["table"], saved[1])
        assert_same(table, oracle)
        assert_tidy(disk / "run")
    assert (failures, saved[0]) == (4, 7)


@pytest.mark.slow
def test_a_disk_that_really_fills_up(tmp_path):
    mounted = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=120m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this machine lets no user mount a small file system")
    script = f"import pathlib, sys, {__name__} as tests; tests.fill_a_disk(pathlib.Path(sys.argv[1]))"
    done = subprocess.run([*mounted, sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_server_dies_while_its_rows_are_being_written(tmp_path, replicas):
    def rank(_):
        model = train(Model(servers=sparse.start_servers(2, replicas=replicas)), range(2))
        ol.save_state_dict({"model": model}, tmp_path)
        train(model, [2])
        victims, creating = [rpc.rpc_sync("server0", os.getpid)], files.creating

        def kill_and_create(*args):
            while victims:
                os.kill(victims.pop(), signal.SIGKILL)
            return creating(*args)

        files.creating = kill_and_create
        with refused("'server0' has died") if replicas == 1 else contextlib.nullcontext():
            ol.save_state_dict({"model": model}, tmp_path)
        assert_same_model(loaded(tmp_path), after(1 + replicas))
        if replicas == 2:
            ol.save_state_dict({"model": train(model, [3])}, tmp_path, incremental=True)
            assert_same_model(loaded(tmp_path), after(4))
            assert saves_in(tmp_path) == [2, 2]
        assert_tidy(tmp_path)
        print("checked", flush=True)
        os.kill(rpc.rpc_sync("server1", os.getpid), signal.SIGKILL)
        os._exit(0)

    outcome = by_hand(3, rank)[0]
    assert outcome.status == 0 and "checked" in outcome.output, outcome.output
