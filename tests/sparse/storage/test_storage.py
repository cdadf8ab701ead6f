"""Saves: what they hold, what a failure leaves, and what is refused."""

import hashlib
import io
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import threading

import pytest
import torch
from typer.testing import CliRunner

from oarlock import sparse
from oarlock.cli import app
from oarlock.sparse.storage import files, import_export
from tests.sparse.common import assert_same, pushes, trained
from tests.sparse.storage.common import size_of


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("accessor", [None, sparse.CtrAccessor(embedx_threshold=3, max_rows=45)])
@pytest.mark.parametrize("kind", [sparse.SGD, sparse.Adagrad, sparse.RowwiseAdagrad, sparse.Adam])
def test_a_restart_ends_as_if_never_stopped(tmp_path, kind, accessor):
    table = trained(kind(lr=0.1), accessor=accessor, seed=7)
    table.optimizer.lr = 0.03
    table.save(tmp_path / "new/folder")
    loaded = sparse.Table.load(tmp_path / "new/folder")
    for each in (table, loaded):
        for ids, grads in pushes(5, seed=1):
            each.push(ids + (ids % 4 == 0), grads, clicks=1)
    assert_same(loaded, table)
    assert loaded.steps == 12


def test_incremental_saves_follow_every_kind_of_change(tmp_path):
    table = sparse.Table(2, accessor=sparse.CtrAccessor(embedx_threshold=1, delete_threshold=0.15, max_rows=150))
    torch.manual_seed(0)
    lengths = []
    for step in range(30):
        ids = torch.randint(300, (40,))
        table.push(ids, torch.randn(40, 2), clicks=ids % 5 == 0)
        if step % 4 == 3:
            [table.shrink, table.end_day][step % 8 // 4]()
        if step % 3 == 0:
            table.save(tmp_path, incremental=True)
            assert_same(loaded := sparse.Table.load(tmp_path), table)
            table = loaded if step % 2 else table
            lengths.append(len(files.read_index(tmp_path)["saves"]))
    assert max(lengths) > 2 and lengths.count(1) > 1


@pytest.mark.parametrize("changed", [0, 10, 200, 1000])
def test_incremental_saves_stay_within_a_few_times_a_whole_one(tmp_path, changed):
    import_export.BLOCK_BYTES = 1 << 20
    table, generator = sparse.Table(8), torch.Generator().manual_seed(0)
    table.pull(torch.arange(1000))
    table.save(tmp_path)
    whole = size_of(tmp_path)
    for _ in range(20):
        table.push(torch.randperm(1000, generator=generator)[:changed], torch.ones(changed, 8))
        table.save(tmp_path, incremental=True)
        assert size_of(tmp_path) < 2.5 * whole and len(listing(tmp_path)) < 13
    assert_same(sparse.Table.load(tmp_path), table)


def test_many_small_increments_become_one_and_the_whole_save_stays(tmp_path):
    import_export.BLOCK_BYTES = 1 << 20
    table = sparse.Table(8)
    table.pull(torch.arange(5000))
    table.save(tmp_path)
    (first,) = files.read_index(tmp_path)["saves"]
    for step in range(35):
        table.push([step % 20, 10**6 + step], torch.ones(2, 8))
        table.save(tmp_path, incremental=True)
    saves = files.read_index(tmp_path)["saves"]
    assert saves[0] == first and len(saves) == 4 and len(listing(tmp_path)) == 5
    assert_same(sparse.Table.load(tmp_path), table)


def test_a_new_folder_links_to_the_old_one_or_else_is_whole(tmp_path, monkeypatch):
    def save(name):
        table.push([ord(name)], torch.ones(1, 5))
        table.save(tmp_path / name, incremental=True)
        assert_same(sparse.Table.load(tmp_path / name), table)
        return len(files.read_index(tmp_path / name)["saves"])

    def on_another_disk(*_):
        raise OSError(18, "Invalid cross-device link")

    table = trained()
    assert (save("a"), save("b")) == (1, 2)
    shutil.rmtree(tmp_path / "a")
    assert save("c") == 3
    shutil.rmtree(tmp_path / "b"), shutil.rmtree(tmp_path / "c")
    assert save("d") == 1
    monkeypatch.setattr(os, "link", on_another_disk)
    assert (save("e"), save("e")) == (1, 2)


def test_an_incremental_save_holds_only_the_changes_since_its_own_base(tmp_path):
    table = trained()
    table.save(tmp_path / "a")
    table.push([1], torch.ones(1, 5))
    table.pull([2, -1])
    table.save(tmp_path / "a", incremental=True)
    (part,) = files.read_index(tmp_path / "a")["saves"][1]["parts"]
    assert sorted(files.read_part(tmp_path / "a", part, 15)[0]) == [1, 2]
    table.push([3], torch.ones(1, 5))
    table.save(tmp_path / "b")
    table.save(tmp_path / "a", incremental=True)
    assert_same(sparse.Table.load(tmp_path / "a"), table)
    assert import_export.describe(tmp_path / "a")["Saves"] == "1 whole, 2 incremental"
    trained(seed=1).save(tmp_path / "a")
    table.save(tmp_path / "a", incremental=True)
    assert_same(sparse.Table.load(tmp_path / "a"), table)


def test_a_save_is_of_one_moment_while_training_goes_on(tmp_path, monkeypatch):
    table = trained(accessor=sparse.CtrAccessor(embedx_threshold=1, max_rows=60))
    before, write, batches = table.export(), files.creating, iter(pushes(5, 100, seed=1))

    def train():
        ids, grads = next(batches)
        table.push(ids + (ids % 2) * table.steps, grads, clicks=1)
        table.pull(ids)
        if table.steps == 9:
            table.shrink()

    def train_then_write(path, *content):
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        return write(path, *content)

    monkeypatch.setattr(files, "creating", train_then_write)
    table.save(tmp_path)
    assert table.steps > 10
    assert_same(sparse.Table.load(tmp_path), before)
    monkeypatch.setattr(files, "creating", write)
    table.save(tmp_path, incremental=True)
    assert_same(sparse.Table.load(tmp_path), table)


def save_and_die(folder, incremental, syncs):
    import_export.BLOCK_BYTES, count = 1000, itertools.count()
    table = sparse.Table.load(folder)
    table.push(*pushes(5, seed=1)[0])
    os.fsync = lambda _: next(count) == syncs and os.kill(os.getpid(), signal.SIGKILL)
    table.save(folder, incremental=incremental)


@pytest.mark.parametrize(("incremental", "syncs"), [(False, 1), (True, 2)])
def test_a_kill_leaves_the_previous_save(tmp_path, incremental, syncs):
    trained().save(tmp_path)
    count = len(listing(tmp_path))
    process = multiprocessing.get_context("forkserver").Process(
        target=save_and_die, args=(tmp_path, incremental, syncs)
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(listing(tmp_path)) > count
    assert_same(sparse.Table.load(tmp_path), trained())
    trained().save(tmp_path)
    assert len(listing(tmp_path)) == count


def test_a_full_disk_leaves_the_previous_save_and_loses_no_change(tmp_path, monkeypatch):
    table = trained()
    table.save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = listing(tmp_path)
    table.push(*pushes(5, seed=1)[0])

    def fail(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(sparse.TableFileError, match="No space left"):
        patch.setattr(os, "fsync", fail)
        table.save(tmp_path, incremental=True)
    assert listing(tmp_path) == before
    table.save(tmp_path, incremental=True)
    assert_same(sparse.Table.load(tmp_path), table)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_an_interrupt_just_after_the_commit_leaves_the_new_save(tmp_path, monkeypatch):
    table, write = trained(), files.write_atomically

    def write_then_interrupt(path, *content):
        write(path, *content)
        if path.name == files.INDEX:
            raise KeyboardInterrupt

    monkeypatch.setattr(files, "write_atomically", write_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        table.save(tmp_path)
    assert_same(sparse.Table.load(tmp_path), table)


def test_any_damaged_file_is_refused_by_name(tmp_path):
    trained().save(tmp_path)
    for name, content in listing(tmp_path).items():
        middle = content.index(b'"steps": 6') + 9 if name == files.INDEX else len(content) // 2
        flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        for damaged in (flipped, content[:-9], b"", None):
            (tmp_path / name).unlink() if damaged is None else (tmp_path / name).write_bytes(damaged)
            with pytest.raises(sparse.TableFileError, match=name):
                sparse.Table.load(tmp_path)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(sparse.TableFileError, match="absent"):
        sparse.Table.load(tmp_path / "absent")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.update(version=3), "format version 3"),
        (lambda index: index.update(rows=3), "not 3"),
        (lambda index: index.update(saves=[]), "damaged"),
        (lambda index: index["settings"].update(dim=4), "does not hold rows of this table"),
        (lambda index: index["settings"]["optimizer"].update(name="Other"), "settings"),
        (lambda index: index["saves"][0]["parts"][0].update(file="../elsewhere"), "table.json is damaged"),
    ],
)
def test_an_index_that_does_not_fit_is_refused(tmp_path, change, message):
    trained().save(tmp_path)
    index = json.loads((tmp_path / files.INDEX).read_text())
    del index["sha256"]
    change(index)
    index["sha256"] = hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
    (tmp_path / files.INDEX).write_text(json.dumps(index))
    with pytest.raises(sparse.TableFileError, match=message):
        sparse.Table.load(tmp_path)


@pytest.mark.parametrize(
    ("optimizer", "version"), [(sparse.Adagrad(), 1), (sparse.Adagrad(weight_decay=0.1), 2), (sparse.Ftrl(), 2)]
)
def test_only_new_settings_need_the_new_version(tmp_path, optimizer, version):
    trained(optimizer).save(tmp_path)
    index = files.read_index(tmp_path)
    assert index["version"] == version
    assert (version == 1) == (
        index["settings"]["optimizer"].keys() == {"name", "lr", "lr_decay", "initial_accumulator_value", "eps"}
    )
    assert sparse.Table.load(tmp_path).optimizer.settings() == optimizer.settings()


def test_a_models_state_holds_its_tables():
    def model(table):
        return torch.nn.Sequential(sparse.Embedding(table), torch.nn.Linear(5, 1))

    saved, fresh, file = model(trained(seed=4)), model(sparse.Table(5, sparse.Adam())), io.BytesIO()
    fresh(torch.tensor([12345]))
    torch.save(saved.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh.load_state_dict(state)
    for each in (saved, fresh):
        each(torch.tensor([1, 77])).sum().backward()
    assert_same(fresh[0].table, saved[0].table)
    with pytest.raises(sparse.TableError, match="does not fit"):
        model(sparse.Table(5, sparse.SGD())).load_state_dict(state)
    with pytest.raises(sparse.TableError, match="Do not cast"):
        fresh.load_state_dict(state | {"0.table.rows": state["0.table.rows"].half()})
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.table\.ids"):
        fresh.load_state_dict({key: value for key, value in state.items() if "table" not in key})
    assert_same(fresh[0].table, saved[0].table)


def test_inspect_shows_a_table_and_finds_damage(tmp_path):
    table = trained()
    table.save(tmp_path)
    shown = CliRunner().invoke(app, ["inspect", str(tmp_path)])
    assert shown.exit_code == 0
    assert {f"Rows: {len(table)}", "Dimension: 5", "Steps: 6"} <= set(shown.output.splitlines())
    part = next(tmp_path.glob("rows-*"))
    part.write_bytes(part.read_bytes()[::-1])
    shown = CliRunner().invoke(app, ["inspect", str(tmp_path / "table.json")])
    assert shown.exit_code == 1 and f"{part.name} is damaged" in shown.output
