"""Exported weights, against the table that trained them."""

import copy
import errno
import json
import multiprocessing
import os
import pickle
import signal
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from oarlock import sparse
from oarlock.cli import app
from oarlock.sparse.optimizers import OPTIMIZERS
from oarlock.sparse.serving import container, index
from oarlock.sparse.storage import import_export
from tests.sparse.common import trained, vocabulary
from tests.sparse.serving.common import Model, batch, train

IDS = torch.cat([vocabulary(50), vocabulary(50, seed=1)])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_serves(served, table, ids=IDS):
    assert torch.equal(served.pull(ids, create=False), table.pull(ids, create=False))
    assert len(served) == len(table)


def filled(rows, dim=8, **options):
    table = sparse.Table(dim, **options)
    table.pull(torch.arange(rows))
    return table


@pytest.mark.parametrize("accessor", [None, sparse.CtrAccessor(embedx_threshold=2)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values())
def test_known_and_unknown_ids_give_what_the_table_gives(optimizer, accessor):
    table = trained(optimizer(lr=0.1), accessor=accessor, seed=-3)
    sparse.export_weights(table, "weights")
    with sparse.open_weights("weights") as weights:
        assert_serves(weights["table"], table)


def test_float16_rounds_the_stored_rows_and_the_file_holds_no_state():
    table = filled(20_000, dim=15, optimizer=sparse.Adam())
    sparse.export_weights(table, "half", dtype=torch.float16)
    assert 0 < os.path.getsize("half") - 20_000 * (2 * 15 + 16) < 2 * container.PAGE
    with sparse.open_weights("half") as weights:
        known, unknown = torch.arange(20_000), torch.arange(-9, 0)
        assert torch.equal(weights["table"].pull(known), table.pull(known).half().float())
        assert_serves(weights["table"], table, unknown)


@pytest.mark.parametrize("seed", range(4))
def test_random_deltas_with_evictions(seed, monkeypatch):
    monkeypatch.setattr(index, "RUN", 16)
    monkeypatch.setattr(index, "_SAMPLES_A_RUN", 4)
    monkeypatch.setattr(import_export, "BLOCK_BYTES", 700)
    accessor = sparse.CtrAccessor(embedx_threshold=0.3, delete_threshold=0.15, max_rows=60)
    table, generator, paths = sparse.Table(3, accessor=accessor), torch.Generator().manual_seed(seed), ["0"]
    sparse.export_weights(table, "0")
    with sparse.open_weights("0") as weights:
        for step in range(1, 9):
            for _ in range(step % 3):
                ids = IDS[torch.randint(100, (40,), generator=generator)]
                table.push(ids, torch.randn(40, 3, generator=generator), clicks=ids % 5 == 0)
            if step % 4 == 0:
                table.shrink()
                table.save("save", incremental=True)
            sparse.export_weights(table, str(step), base=paths[-1])
            weights.update(str(step))
            paths.append(str(step))
            assert_serves(weights["table"], table)
        assert len(weights["table"].backend.layers) == 9
    with sparse.open_weights(*paths) as weights:
        assert_serves(weights["table"], table)


def test_a_delta_holds_only_changes_and_only_follows_its_base():
    table = filled(10_000)
    sparse.export_weights(table, "monday")
    for name, base in (("tuesday", "monday"), ("wednesday", "tuesday"), ("both", "monday")):
        table.push([len(name)], torch.ones(1, 8))
        sparse.export_weights(table, name, base=base)
        assert os.path.getsize(name) < 2 * container.PAGE
    sparse.export_weights(filled(10), "other")
    with pytest.raises(sparse.TableFileError, match=r"tuesday is a delta for another base.*named monday"):
        sparse.open_weights("tuesday")
    with pytest.raises(sparse.TableFileError, match=r"tuesday is a delta for another base.*here is other"):
        sparse.open_weights("other", "tuesday")
    with pytest.raises(sparse.TableFileError, match="other is an export of other tables"):
        sparse.export_weights(table, "thursday", base="other")
    with pytest.raises(sparse.TableFileError, match="cannot replace its base"):
        sparse.export_weights(table, "monday", base="monday")
    with sparse.open_weights("monday") as weights:
        before = weights["table"].pull(range(10))
        for paths in (["wednesday"], ["tuesday", "tuesday"], ["tuesday", "both"]):
            with pytest.raises(sparse.TableFileError, match=f"{paths[-1]} is a delta for another base"):
                weights.update(*paths)
        with pytest.raises(sparse.TableFileError, match="other holds other tables than monday"):
            weights.update("other")
        assert torch.equal(weights["table"].pull(range(10)), before)
        weights.update("tuesday")
        weights.update("monday", "both")
        assert_serves(weights["table"], table, torch.arange(10))


def test_a_table_that_has_forgotten_the_base_is_written_whole():
    model = train(Model())
    sparse.export_weights(model, "first")
    model.users.load_state_dict(train(Model(), [5]).users.state_dict())
    sparse.export_weights(train(model, [6]), "second", base="first")
    with sparse.open_weights("first", "second") as weights:
        assert [len(weights[name].backend.layers) for name in ("users.table", "tags.table")] == [1, 2]
        assert_serves(weights["users.table"], model.users.table, torch.arange(40))


def test_a_model_takes_the_tables_and_dense_weights_and_makes_no_rows():
    model = train(Model())
    sparse.export_weights(model, "weights")
    with sparse.open_weights("weights") as weights:
        for wrong in (nn.Sequential(Model()), Model().head):
            with pytest.raises(sparse.TableError, match="does not fit weights"):
                weights.load_into(wrong)
        with pytest.raises(sparse.TableError, match="meta device"):
            weights.load_into(Model().to("meta"))
        weights.load_into(served := Model())
        got = copy.deepcopy(served).train()(*batch(9, ids=60))
        got.sum().backward()
        assert torch.equal(got, model(*batch(9, ids=60))) and len(served.users.table) == len(model.users.table)
        assert served.state_dict().keys() == {f"head.{name}" for name in model.head.state_dict()}
        with pytest.raises(sparse.TableError, match="cannot be pickled"):
            pickle.dumps(served)
    with pytest.raises(sparse.TableError, match="closed"):
        served(*batch(2))


def test_updates_arrive_while_threads_look_up():
    tables, ids = {name: filled(64, 2, optimizer=sparse.SGD(lr=1), initial_range=0) for name in "ab"}, torch.arange(64)
    sparse.export_weights(tables, "0")
    seen, stop = [], threading.Event()

    def serve():
        while not stop.is_set():
            with weights.pinned():
                first = weights["a"].pull(ids)
                stop.wait(0.001)
                seen.append(torch.cat([first, weights["b"].pull(ids)]).unique().tolist())

    with sparse.open_weights("0") as weights:
        (thread := threading.Thread(target=serve)).start()
        try:
            for step in range(1, 9):
                for table in tables.values():
                    table.push(ids, -torch.ones(64, 2))
                sparse.export_weights(tables, str(step), base=str(step - 1))
                weights.update(str(step))
                while thread.is_alive() and [step] not in seen[-1:]:
                    stop.wait(0.001)
        finally:
            stop.set()
            thread.join()
    assert all(len(values) == 1 for values in seen) and seen == sorted(seen) and seen[-1] == [8]


def test_a_failed_export_leaves_the_file_and_its_base_usable(monkeypatch):
    table = trained()
    sparse.export_weights(table, "base")
    sparse.export_weights(table, "delta", base="base")
    before = os.stat("delta")
    table.assign([77], [[1.0, 2.0, 7e4, 4.0, 5.0]])
    with pytest.raises(sparse.TableError, match=r"weight 70000 for id 77. float16 ends"):
        sparse.export_weights(table, "delta", base="base", dtype=torch.float16)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(sparse.TableFileError, match=r"to delta: .*No space left"):
        patch.setattr(container.Writer, "finish", full)
        sparse.export_weights(table, "delta", base="base")
    assert sorted(os.listdir()) == ["base", "delta"] and os.stat("delta").st_ino == before.st_ino
    sparse.export_weights(table, "delta", base="base")
    with sparse.open_weights("base", "delta") as weights:
        assert_serves(weights["table"], table, torch.cat([IDS, torch.tensor([77])]))
        assert len(weights["table"].backend.layers) == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("owner", "call"), [(index.Sorter, "add"), (container.Writer, "finish"), (os, "replace")])
def test_a_kill_during_an_export_leaves_the_earlier_file(owner, call):
    def export_and_die():
        setattr(owner, call, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        sparse.export_weights(table, "weights")

    table = trained()
    sparse.export_weights(table, "weights")
    before = table.pull(IDS, create=False)
    table.push(IDS, torch.ones(100, 5))
    (child := multiprocessing.get_context("fork").Process(target=export_and_die, daemon=True)).start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL and len(os.listdir()) == 2
    with sparse.open_weights("weights") as weights:
        assert torch.equal(weights["table"].pull(IDS), before)
        sparse.export_weights(table, "weights")
        weights.update("weights")
        assert_serves(weights["table"], table)
    assert os.listdir() == ["weights"]


@pytest.mark.parametrize("spacing", [1, 1 << 48, pow(int(index._SPREAD), -1, 2**64)])
def test_ids_of_any_pattern_are_found(spacing):
    """The last has keys that all lie together, so that every guess is wrong."""
    ids = torch.from_numpy((np.arange(-3000, 3000).view(np.uint64) * np.uint64(spacing)).view(np.int64))
    table, ends = sparse.Table(1, initial_range=0), torch.tensor([-(2**63), 2**63 - 1])
    table.assign(ids[5:-5:3], torch.arange(len(ids))[5:-5:3, None].float())
    sparse.export_weights(table, "weights")
    with sparse.open_weights("weights") as weights:
        assert_serves(weights["table"], table, torch.cat([ids, ends]))


def test_the_file_can_be_read_by_its_documented_layout(tmp_path):
    table = trained()
    sparse.export_weights(table, "weights")
    data, want = (tmp_path / "weights").read_bytes(), table.export()
    (entry,) = json.loads(data[-16 - int.from_bytes(data[-16:-8], "little") : -16])["tables"]
    pairs = np.frombuffer(data, "<i8", 2 * entry["index"][1], entry["index"][0]).reshape(-1, 2).tolist()
    rows = np.frombuffer(data, "<f4", entry["rows"][1] * entry["dim"], entry["rows"][0]).reshape(-1, entry["dim"])
    keys = [(each * 0x9E3779B97F4A7C15 + 2**63) % 2**64 - 2**63 for each in want["ids"].tolist()]
    assert [key for key, _ in pairs] == sorted(keys)
    assert rows[[dict(pairs)[key] for key in keys]].tolist() == want["weight"].tolist()


def test_inspect_describes_and_checks_an_export(tmp_path):
    model = train(Model())
    sparse.export_weights(model, "whole", dtype=torch.float16)
    model.users.table.push([1, 10**9], torch.ones(2, 4))
    sparse.export_weights(model, "delta", base="whole")
    whole, delta = (CliRunner().invoke(app, ["inspect", name]).output for name in ("whole", "delta"))
    assert f"'recent.table', 'tags.table': {len(model.tags.table)} rows of float16[3]\n" in whole
    assert "Base: none" in whole and "Dense: 4 tensors, 96 numbers" in whole
    assert "Base: 'whole'" in delta and "float32[4], of which 2 changed; 0 evicted" in delta
    good = (tmp_path / "whole").read_bytes()
    (tmp_path / "whole").write_bytes(good[:70] + bytes([good[70] ^ 1]) + good[71:])
    result = CliRunner().invoke(app, ["inspect", "whole"])
    assert result.exit_code == 1 and "whole is damaged" in result.output


def test_damage_is_an_error_or_harmless_but_never_a_wrong_row(tmp_path):
    table, ids = filled(6000, dim=3), torch.arange(-5, 6005)
    sparse.export_weights(table, "good")
    good, wanted, random = (tmp_path / "good").read_bytes(), table.pull(ids, create=False), np.random.default_rng(0)
    outcomes = set()
    for place in [*random.integers(len(good), size=40), *range(len(good) - 440, len(good), 20)]:
        (tmp_path / "bad").write_bytes(good[:place] + bytes([good[place] ^ 0x40]) + good[place + 1 :])
        for part in torch.arange(len(ids)).split(1500):
            try:
                with sparse.open_weights("bad") as weights:
                    assert torch.equal(weights["table"].pull(ids[part]), wanted[part])
                outcomes.add("right")
            except sparse.TableFileError as error:
                assert str(error).startswith("bad is damaged")
                outcomes.add("refused")
    assert outcomes == {"right", "refused"}
    for content in (b"", good[:20], good[:-1], good[: len(good) // 2], good + b"\n", good[:100] + good[200:], b"{}"):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(sparse.TableFileError, match=r"^bad (is damaged|does not hold)"):
            sparse.open_weights("bad")
    for path in ("absent", "."):
        with pytest.raises(sparse.TableFileError, match=f"Cannot read {path}"):
            sparse.open_weights(path)
    with pytest.raises(sparse.TableFileError, match="it is a folder"):
        sparse.export_weights(table, ".")


def test_an_open_file_may_be_replaced_but_not_overwritten(tmp_path):
    table = trained()
    sparse.export_weights(table, "weights")
    with sparse.open_weights("weights") as weights:
        before = weights["table"].pull(IDS)
        table.push(IDS, torch.ones(100, 5))
        sparse.export_weights(table, "weights")
        assert torch.equal(weights["table"].pull(IDS), before)
        weights.update("weights")
        assert_serves(weights["table"], table)
        (tmp_path / "weights").write_bytes(b"")
        with pytest.raises(sparse.TableFileError, match="weights was overwritten"):
            weights["table"].pull(IDS)


def test_exporting_and_opening_take_little_memory(monkeypatch):
    monkeypatch.setattr(import_export, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(index, "RUN", 1 << 12)
    table = filled(100_000, dim=128, optimizer=sparse.SGD(lr=1))
    tracemalloc.start()
    try:
        sparse.export_weights(table, "weights")
        assert tracemalloc.get_traced_memory()[1] < os.path.getsize("weights") / 4
    finally:
        tracemalloc.stop()
    with sparse.open_weights("weights") as weights, open("/proc/self/smaps") as maps:
        resident = maps.read().partition(os.path.abspath("weights"))[2].partition("Rss:")[2].split()[0]
        assert int(resident) << 10 < os.path.getsize("weights") / 4
        assert_serves(weights["table"], table, torch.arange(0, 100_100, 7))


def test_a_table_on_disk():
    table = filled(60_000, folder="rows", memory=1 << 20)
    sparse.export_weights(table, "whole")
    table.push(ids := torch.arange(0, 70_000, 3), torch.ones(len(ids), 8))
    sparse.export_weights(table, "delta", base="whole")
    with sparse.open_weights("whole", "delta") as weights:
        assert_serves(weights["table"], table, torch.arange(70_000))


def test_a_copy_of_a_table_on_disk_keeps_its_budget():
    table = filled(10, folder="rows", memory=1 << 24)
    other = copy.deepcopy(table)
    assert other.backend._shard.budget == table.backend._shard.budget is not None
    assert_serves(other.eval(), table)


@pytest.mark.parametrize(
    ("model", "options", "problem"),
    [
        (nn.Linear(1, 1), {}, "needs a model with tables"),
        ([], {}, "got a list"),
        (nn.Linear(1, 1), {"dtype": torch.int8}, "Give torch.float32 or torch.float16"),
    ],
)
def test_bad_arguments(model, options, problem):
    with pytest.raises(sparse.TableError, match=problem):
        sparse.export_weights(model, "weights", **options)
