"""Checkpoints of models with tables, against a run that never stopped."""

import copy
import gc
import random
import shutil
import threading
import tracemalloc

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from typer.testing import CliRunner

import oarlock as ol
from oarlock import sparse
from oarlock.checkpoint import saving
from oarlock.checkpoint.format import index
from oarlock.cli import app
from oarlock.sparse.storage import import_export
from tests.checkpoint.common import alone, flip, on_first, refused
from tests.sparse import recipes
from tests.sparse.common import assert_same, trained
from tests.sparse.recipes import Net, follow
from tests.sparse.storage.common import Model, after, assert_same_model, assert_tidy, loaded, saves_in, size_of, train


class Holder:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return dict(self.model.state_dict())

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


def with_a_hook(model):
    model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


FORMS = {
    "module": lambda model: model,
    "state_dict": lambda model: model.state_dict(),
    "detached": lambda model: {key: value.detach().cpu() for key, value in model.state_dict().items()},
    "object": Holder,
    "hook": with_a_hook,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_resumed_run_ends_as_if_never_stopped(tmp_path, form, version):
    first, second = after(3), train(Model(), [9])
    ol.save_state_dict({"model": FORMS[form](first) if version == 2 else copy.deepcopy(first.state_dict())}, tmp_path)
    saved = index.read(tmp_path)
    assert (saved.version, len(saved.tables)) == (version, 2 * (version - 1))
    ol.load_state_dict({"model": FORMS[form](second)}, tmp_path)
    assert_same_model(train(second, [3, 4]), after(5))
    ol.save_state_dict({"model": second}, tmp_path, incremental=True)
    assert saves_in(tmp_path) == [version] * 2
    assert_same_model(loaded(tmp_path), second)


@pytest.mark.parametrize("form", FORMS)
def test_rows_are_streamed(tmp_path, form):
    def model():
        return nn.Sequential(sparse.Embedding(sparse.Table(128)), nn.Linear(128, 1))

    import_export.BLOCK_BYTES = 1 << 20
    first, second = model(), model()
    for size in (10, 30000):  # the first time imports and compiles
        first(torch.arange(size))
        tracemalloc.start()
        ol.save_state_dict(FORMS[form](first), tmp_path)
        ol.load_state_dict(FORMS[form](second), tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < size_of(tmp_path) / 2
    assert_same(second[0].table, first[0].table)


def test_a_state_without_tables_gets_their_tensors(tmp_path):
    model = Model()
    for step in range(5):
        ol.save_state_dict(train(model, [step]), tmp_path, incremental=True)
    assert min(saves_in(tmp_path)) > 1 and len(model.counted.table) <= 60
    want = copy.deepcopy(model.state_dict())
    ol.load_state_dict(state := {}, tmp_path)
    assert {type(value) for value in state.values()} == {torch.Tensor}
    assert_close(state, want, rtol=0, atol=0)
    ol.load_state_dict(state := {"rows.table.rows": torch.zeros_like(want["rows.table.rows"])}, tmp_path)
    assert torch.equal(state["rows.table.rows"], want["rows.table.rows"])


def test_the_calls_of_torchs_checkpoints_stream_tables_too(tmp_path):
    ol.compat.checkpoint.save({"model": after(2)}, checkpoint_id=tmp_path, no_dist=True)
    ol.compat.checkpoint.load({"model": (model := Model())}, checkpoint_id=tmp_path, no_dist=True)
    assert saves_in(tmp_path) == [1, 1]
    assert_same_model(model, after(2))


def test_an_export_holds_the_tables(tmp_path):
    ol.save_pretrained(after(2), tmp_path)
    assert_same_model(loaded(tmp_path), after(2))


@pytest.mark.parametrize("keep_vars", [False, True])
@pytest.mark.parametrize("is_read", [False, True])
def test_old_rows_are_not_saved_beside_present_parameters(tmp_path, keep_vars, is_read):
    model = after(2)
    ol.save_state_dict(state := {"model": model.state_dict(keep_vars=keep_vars)}, tmp_path)
    if is_read:
        copy.deepcopy(state)
    train(model, [2])
    with pytest.raises(ol.CheckpointError, match=r"model.rows.table has changed since .* older than model.head.weight"):
        ol.save_state_dict(state, tmp_path)
    assert_same_model(loaded(tmp_path), after(2))


@pytest.mark.parametrize("save", [ol.save_state_dict, ol.save_pretrained])
@pytest.mark.parametrize("fate", ["kept", "dropped", "cast", "closed"])
def test_old_rows_are_refused_whatever_becomes_of_the_model(tmp_path, save, fate):
    model = after(2)
    save(state := model.state_dict(), tmp_path)
    train(model, [2])
    if fate == "dropped":
        del model
        gc.collect()
    elif fate == "cast":
        model.head.double()
    elif fate == "closed":
        for table in model.tables():
            table.close()
    with pytest.raises(ol.CheckpointError, match=r"rows.table has changed since .* older than head.weight"):
        save(state, tmp_path)
    ol.load_state_dict(other := Model(), tmp_path)
    assert_same_model(other, after(2))


def test_closing_a_table_is_no_change_but_its_last_step_is(tmp_path):
    model = nn.Sequential(sparse.Embedding(sparse.Table(4)), nn.Linear(4, 1))
    optimizer, state = torch.optim.SGD(model[1].parameters(), lr=0.1), model.state_dict()
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    model[0].table.close()
    with pytest.raises(ol.CheckpointError, match="has changed since"):
        ol.save_state_dict(state, tmp_path)
    state = (model := after(2)).state_dict()
    model.rows.table.close()
    ol.save_state_dict({"model": state}, tmp_path)
    assert_same_model(loaded(tmp_path), after(2))


@pytest.mark.parametrize("copied", [torch.clone, copy.deepcopy])
def test_an_export_takes_old_rows_beside_copies(tmp_path, copied):
    model = after(2)
    state = {name: copied(value) if "head" in name else value for name, value in model.state_dict().items()}
    train(model, [2])
    ol.save_pretrained(state, tmp_path)
    assert_same_model(loaded(tmp_path), after(2))


@pytest.mark.ranks(2)
def test_old_rows_on_one_rank_are_refused_on_all(tmp_path):
    model = after(2)
    old = model.state_dict()
    train(model, [2])
    with pytest.raises(ol.CheckpointError, match="has changed since"):
        ol.save_state_dict(old if ol.rank() else model.state_dict(), tmp_path)
    assert not ol.checkpoint.exists(tmp_path)


def test_old_rows_are_saved_beside_copies_and_a_loaded_dict_follows_its_table(tmp_path):
    model = after(2)
    state = {"model": model.state_dict()}
    copies = copy.deepcopy(model.head.state_dict(prefix="head."))
    train(model, [2])
    ol.save_state_dict({"model": state["model"] | copies}, tmp_path, incremental=True)
    assert_same_model(loaded(tmp_path), after(2))
    ol.load_state_dict(state, tmp_path)
    train(model, [3])
    ol.save_state_dict(state, tmp_path, incremental=True)
    assert_same_model(loaded(tmp_path), model)


@pytest.mark.parametrize("on_disk", [False, True])
def test_any_sequence_of_saves_loads_and_deletions(tmp_path, on_disk):
    options = {"folder": tmp_path / "cold", "memory": 1 << 20} if on_disk else {}
    chance, model, expected, lengths = random.Random(on_disk), Model(**options), {}, set()
    for step in range(14):
        train(model, [step])
        if chance.random() < 0.2:
            model.counted.table.shrink()
        folder = tmp_path / chance.choice("abc")
        future = ol.save_state_dict({"model": model}, folder, incremental=True, background=step % 2)
        expected[folder] = [table.export() for table in model.tables()]
        if (other := chance.choice(list(expected))) != folder and chance.random() < 0.5:
            shutil.rmtree(other)
            del expected[other]
        train(model, [100 + step])
        assert future is None or future.result() is None
        assert_tidy(folder)
        lengths |= set(saves_in(folder))
        source = chance.choice(list(expected))
        resumed = loaded(source, **options)
        for table, want in zip(resumed.tables(), expected[source], strict=True):
            assert_same(table, want)
        model = resumed if chance.random() < 0.3 else model
    assert {1, 2, 3} <= lengths


def test_an_incremental_checkpoint_writes_only_the_changed_rows(tmp_path):
    table = trained()
    ol.save_state_dict(table, tmp_path / "1")
    table.push([1, 2], torch.ones(2, 5))
    ol.save_state_dict(table, tmp_path / "2", incremental=True)
    (new,) = (path for path in (tmp_path / "2").glob("table-*") if path.stat().st_nlink == 1)
    assert 2 * 68 < new.stat().st_size < 2 * 68 + 200
    table.save(tmp_path / "2")  # the two kinds of save leave each other alone
    ol.load_state_dict(other := sparse.Table(5, sparse.Adam()), tmp_path / "2")
    assert_same(other, table)
    ol.save_state_dict({"step": 1}, tmp_path / "2")
    assert index.read(tmp_path / "2").version == 1 and not list((tmp_path / "2").glob("table-*"))
    assert_same(sparse.Table.load(tmp_path / "2"), table)


@pytest.mark.parametrize("form", ["module", "state_dict"])
def test_a_background_save_is_of_one_moment(tmp_path, monkeypatch, form):
    model, go, write = after(3), threading.Event(), saving._write_shard
    monkeypatch.setattr(saving, "_write_shard", lambda *args: go.wait() and write(*args))
    future = ol.save_state_dict({"model": FORMS[form](model)}, tmp_path, background=True)
    train(model, range(3, 9)).counted.table.shrink()
    go.set()
    future.result()
    assert_same_model(loaded(tmp_path), after(3))


@pytest.mark.parametrize("form", ["module", "hook"])
def test_damage_is_refused_before_anything_changes(tmp_path, form):
    ol.save_state_dict(after(3), tmp_path)
    shown = CliRunner().invoke(app, ["inspect", str(tmp_path)])
    assert shown.exit_code == 0 and "Checkpoint (format 2)" in shown.output
    assert f"Sparse table 0, rows.table: {len(after(3).rows.table)} rows of dimension 4, after 3 steps" in shown.output
    model, part = FORMS[form](after(1)), max(tmp_path.glob("table-*"))
    for damage, message in ((lambda: flip(part, -1), "is damaged"), (part.unlink, "is missing")):
        damage()
        with refused(f"{part.name} {message}"):
            ol.load_state_dict(model, tmp_path)
        assert_same_model(model, after(1))
        shown = CliRunner().invoke(app, ["inspect", str(tmp_path)])
        assert shown.exit_code == 1 and f"{part.name} {message}" in shown.output


def test_what_does_not_fit_is_refused(tmp_path):
    table = trained()
    ol.save_state_dict({"a": table, "b": trained(seed=1)}, tmp_path)
    with refused("a is saved with another width or optimizer"):
        ol.load_state_dict({"a": sparse.Table(5, sparse.SGD())}, tmp_path)
    with refused("a and b are one table here, but differ as saved"):
        ol.load_state_dict({"a": table, "b": table}, tmp_path)
    with refused("Give all three"):
        ol.load_state_dict({"a": {"rows": table.state_dict()["rows"]}}, tmp_path)
    assert_same(table, trained())


@pytest.mark.ranks(2)
def test_copies_on_every_rank_are_written_once_and_load_on_any_number(world, tmp_path):
    model = after(2)
    ol.save_state_dict({"model": model}, tmp_path / "1")
    ol.save_state_dict({"model": train(model, [2]).state_dict()}, tmp_path / "2", incremental=True, background=True)
    if ol.rank() == 1:  # its copy now has a newer base than the others
        model.counted.table.save(tmp_path / "own")
    ol.save_state_dict({"model": train(model, [3])}, tmp_path / "2", incremental=True)
    assert saves_in(tmp_path / "2") == [3, 3]
    on_first(lambda: shutil.rmtree(tmp_path / "1"))
    assert_tidy(tmp_path / "2")
    assert_same_model(loaded(tmp_path / "2"), after(4))
    ol.load_state_dict({"model": (own := Model())}, tmp_path / "2", group=alone())
    assert_same_model(own, after(4))


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_a_sharded_run_resumes_in_one_process(world, tmp_path):
    def run(model, optimizer, steps, split=lambda ids: ids):
        for step in steps:
            optimizer.zero_grad()
            model(split(torch.randint(200, (16, 3), generator=torch.Generator().manual_seed(step)))).backward()
            optimizer.step()
        return {"model": model, "optimizer": optimizer}

    mesh = ol.init_mesh(dp=-1)
    model = ol.shard_layer(Model(), mesh)
    optimizer = ol.shard_optimizer(torch.optim.Adam(model.parameters()), stage=2)
    for step in range(2):
        state = run(model, optimizer, [step], lambda ids: ol.shard_tensor(ids, mesh, [ol.Shard(0)]))
        ol.save_state_dict(state, tmp_path, incremental=True)
    assert saves_in(tmp_path) == [2, 2]
    resumed, want = Model(), Model()
    state = {"model": resumed, "optimizer": torch.optim.Adam(resumed.parameters())}
    ol.load_state_dict(state, tmp_path, group=alone())
    run(*state.values(), [2])
    run(want, torch.optim.Adam(want.parameters()), range(3))
    assert_same_model(resumed, want, exact=False)


@pytest.mark.ranks(2)
def test_copies_that_have_parted_are_saved_for_each_rank(world, tmp_path):
    table = trained()
    ol.save_state_dict({"table": table}, tmp_path)
    for _ in range(2):
        table.push([1], torch.full((1, 5), ol.rank() - 0.5))
        with pytest.warns(UserWarning, match="table.rows.* differ between ranks"):
            ol.save_state_dict({"table": table}, tmp_path, incremental=True)
        ol.load_state_dict({"table": (other := sparse.Table(5, sparse.Adam()))}, tmp_path)
        assert_same(other, table)
    assert saves_in(tmp_path) == [3, 3]
    with refused("differed between the 2 ranks"):
        ol.load_state_dict({"table": other}, tmp_path, group=alone())


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize("with_table", [False, True])
def test_a_checkpoint_loads_with_or_without_the_tables_parameter(tmp_path, kind, with_table, as_dict):
    def made(model, with_table):
        return kind(nn.ModuleDict({"rows": model.rows if with_table else None, "head": model.head}).named_parameters())

    first, second = Net(), Net()
    saved, resumed = made(first, with_table), made(second, True)
    follow(recipes.plain, first, saved)
    ol.save_state_dict({"optimizer": saved}, tmp_path / "saved")
    state = {"optimizer": resumed.state_dict() if as_dict else resumed}
    ol.load_state_dict(state, tmp_path / "saved")
    if as_dict:
        resumed.load_state_dict(state["optimizer"])
    assert_close(*([one.state[p] for p in net.head.parameters()] for one, net in ((resumed, second), (saved, first))))
    follow(recipes.plain, second, resumed)
