"""`torch.export` of whole models, against the model in eval mode."""

import io
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import oarlock as ol
from oarlock import sparse
from oarlock.sparse.storage import import_export
from tests.sparse.serving.common import Model, batch, exported, train

SERVER = """
import sys, safetensors.torch, torch
from oarlock import sparse

folder = sys.argv[1]
cases = safetensors.torch.load_file(f"{folder}/cases")
model = torch.export.load(f"{folder}/model.pt2").module()

def check(version):
    for case in range(len(cases) // 7):
        got = model(*(cases[f"{case} {i}"] for i in range(5)))
        assert torch.equal(got, cases[f"{case} {version}"]), (case, version)

impostor = sparse.Table(4, seed=1, table_id=41)
with sparse.open_weights(f"{folder}/other"):
    try:
        check("whole")
    except sparse.TableError as error:
        print(error)
weights = sparse.open_weights(f"{folder}/whole")
check("whole")
weights.update(f"{folder}/delta")
weights.load_into(model)
check("delta")
print("served", [len(table) for table in weights.values()], len(impostor))
"""


@pytest.fixture(scope="module")
def model():
    return train(Model())


@pytest.fixture(scope="module")
def program(model):
    return exported(model).module()


def test_a_fresh_process_serves_any_batch_size(tmp_path, monkeypatch):
    sparse.export_weights(train(Model()), tmp_path / "other")
    model = train(Model(table_id=41))
    with monkeypatch.context() as patch:
        patch.setattr(import_export, "snapshot", None)  # the program takes no copy of a table
        torch.export.save(exported(model), tmp_path / "model.pt2")
    batches = [batch(size, size, ids=60) for size in (0, 1, 2, 6, 33)] + [batch(3, longest=0)]
    cases = {f"{case} {i}": x for case, inputs in enumerate(batches) for i, x in enumerate(inputs)}
    for version, base in (("whole", None), ("delta", tmp_path / "whole")):
        sparse.export_weights(train(model, [7]) if base else model, tmp_path / version, base=base)
        cases |= {f"{case} {version}": model(*inputs).detach() for case, inputs in enumerate(batches)}
    safetensors.torch.save_file(cases, tmp_path / "cases")
    counts = [len(module.table) for module in (model.users, model.recent, model.tags)]
    model.users.table.close()

    run = subprocess.run([sys.executable, "-c", SERVER, tmp_path], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    refusal, served = run.stdout.splitlines()
    assert "is not open in this process" in refusal and "sparse.open_weights(path)" in refusal
    assert served == f"served {counts} 0"


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_program_of_a_training_model_makes_no_rows_and_takes_no_step(strict):
    model = train(Model()).train()
    before = model.users.table.export(), model.tags.table.export()
    got = exported(model, strict=strict).module()(*batch(9, ids=1000))
    got.sum().backward()
    torch.testing.assert_close((model.users.table.export(), model.tags.table.export()), before, rtol=0, atol=0)
    assert torch.equal(got, model.eval()(*batch(9, ids=1000)))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_program_outlives_the_trainer_that_exported_it(model, strict, tmp_path):
    torch.export.save(exported(model, strict=strict), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    first, second = loaded.module(), loaded.module()  # torch gives both the same tensors
    sparse.export_weights(model, tmp_path / "monday")
    (restarted := Model()).load_state_dict(model.state_dict())
    sparse.export_weights(train(restarted, [8]), tmp_path / "tuesday")
    inputs = batch(9, ids=60)
    with sparse.open_weights(tmp_path / "monday"), sparse.open_weights(tmp_path / "tuesday") as new:
        new.load_into(second)
        assert torch.equal(first(*inputs), model(*inputs))
        assert torch.equal(second(*inputs), restarted(*inputs)) and not torch.equal(first(*inputs), second(*inputs))
        sparse.export_weights(train(restarted, [9]), tmp_path / "delta", base=tmp_path / "tuesday")
        new.update(tmp_path / "delta")
        new.load_into(second)
        wanted = restarted(*inputs)
        restarted.users.table.close()
        assert torch.equal(second(*inputs), wanted)


def tied_model():
    model = nn.Sequential(sparse.Embedding(sparse.Table(2)), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[3].weight = model[2].weight
    for _ in range(2):
        model(torch.arange(5))
    return model.eval()


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_program_with_tied_weights_and_batch_norm(strict, tmp_path):
    first, second, ids = tied_model(), tied_model(), torch.arange(7)
    program, before = torch.export.export(first, (ids,), strict=strict).module(), first(ids)
    sparse.export_weights(second, tmp_path / "tied")
    with sparse.open_weights(tmp_path / "tied") as weights:
        weights.load_into(program)
        assert torch.equal(program(ids), second(ids)) and torch.equal(first(ids), before)
    second[3] = nn.Linear(2, 2)
    sparse.export_weights(second, tmp_path / "untied")
    sparse.export_weights(tied_model().append(nn.Linear(2, 2)), tmp_path / "deeper")
    for name, problem in (("untied", r"'[23].weight'"), ("deeper", "'4.bias' is missing in the model")):
        for target in (program, first):
            with sparse.open_weights(tmp_path / name) as weights, pytest.raises(sparse.TableError, match=problem):
                weights.load_into(target)


def test_a_program_takes_no_weights_of_another_shape(model, program, tmp_path):
    others = {
        r"'users.table' is \[4\] in the model, and \[5\]": {"users": sparse.Embedding(sparse.Table(5))},
        "'users.table' is .* missing in the file": {"users": None, "people": sparse.Embedding(sparse.Table(4))},
        "one table in the model, and two in the file": {"tags": sparse.EmbeddingBag(sparse.Table(3))},
    }
    before = program(*batch(5))
    for problem, children in others.items():
        other = Model()
        for name, child in children.items():
            setattr(other, name, child)
        sparse.export_weights(other, tmp_path / "other")
        with sparse.open_weights(tmp_path / "other") as weights:
            for target in (program, model):
                with pytest.raises(sparse.TableError, match=problem if target is program else "does not fit"):
                    weights.load_into(target)
    assert torch.equal(program(*batch(5)), before)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 4], [0, -1]])
def test_a_program_refuses_bad_offsets(program, offsets):
    users, recent, *_ = batch(2)
    with pytest.raises(sparse.TableError, match="offsets must start at 0"):
        program(users, recent, torch.tensor([1, 2, 3]), torch.tensor(offsets), torch.ones(3))


def test_a_program_does_not_guess_between_two_exports(model, program, tmp_path):
    inputs, wanted = batch(5), {}
    for name in ("old", "new"):
        model.users.table.push(inputs[0], torch.ones(5, 4))
        sparse.export_weights(model, tmp_path / name)
        wanted[name] = model(*inputs)
    with sparse.open_weights(tmp_path / "old") as old, sparse.open_weights(tmp_path / "new") as new:
        with pytest.raises(sparse.TableError, match=r"old and .*new are open"):
            program(*inputs)
        for name, weights in (("old", old), ("new", new)):
            with weights.pinned():
                assert torch.equal(program(*inputs), wanted[name])
        new.close()
        assert torch.equal(program(*inputs), wanted["old"]) and not torch.equal(*wanted.values())


def test_a_model_of_served_tables_can_be_exported(model, tmp_path):
    sparse.export_weights(model, tmp_path / "weights")
    with sparse.open_weights(tmp_path / "weights") as weights:
        weights.load_into(served := Model())
        assert torch.equal(exported(served).module()(*batch(9, ids=60)), model(*batch(9, ids=60)))


class Calls(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, ids):
        return self.call(ids)


def test_pulls_and_paddles_operator_are_served_too(tmp_path):
    table, ids = sparse.Table(2, accessor=sparse.CtrAccessor(), table_id=42), torch.tensor([[0], [5], [6]])
    table.assign([0, 5], [[1.0, 2.0], [3.0, 4.0]])

    def export(call):
        return torch.export.export(Calls(call), (ids[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()

    def pull(ids, width=2):
        return sparse.pull_sparse_v2([ids], None, width, 42, "DownpourCtrAccessor", "click")[0]

    program = export(lambda ids: pull(ids) + 10 * table.pull(ids))
    with pytest.raises(ol.UnsupportedError, match="shows and clicks"):
        export(lambda ids: pull(ids, width=4))
    with pytest.raises(ol.UnsupportedError, match="only reads"):
        export(lambda ids: table.push(ids, torch.ones(2, 1, 2)))
    sparse.export_weights({"clicks": table}, tmp_path / "weights")
    table.close()
    with sparse.open_weights(tmp_path / "weights") as weights:
        weights.load_into(program)
        assert program(ids).tolist() == [[[10, 20]], [[33, 44]], [[0, 0]]]
    # The program knows this table by no name, so nothing says that another run's is the same one.
    sparse.export_weights({"clicks": sparse.Table(2)}, tmp_path / "weights")
    with sparse.open_weights(tmp_path / "weights") as weights, pytest.raises(sparse.TableError, match="does not fit"):
        weights.load_into(program)


def test_paddles_operator_does_not_read_a_table_that_served_weights_replaced(tmp_path):
    def build():
        model = Calls(lambda ids: sparse.pull_sparse_v2([ids], None, 2, 43)[0])
        model.table = sparse.Table(2, table_id=43)
        return model

    ids = torch.tensor([5])
    program = torch.export.export(build(), (ids,)).module()
    (trained := build()).table.assign([5], [[3.0, 4.0]])
    sparse.export_weights(trained, tmp_path / "weights")
    with sparse.open_weights(tmp_path / "weights") as weights:
        weights.load_into(program)
        assert program(ids).tolist() == [[3, 4]]
        weights.load_into(served := build())
        with pytest.raises(sparse.TableError, match="load_into has replaced the table with table_id=43"):
            served(ids)


@pytest.mark.slow
def test_a_served_model_can_be_static_or_compiled(model, tmp_path):
    sparse.export_weights(torch.compile(model, backend="eager"), tmp_path / "weights")
    with sparse.open_weights(tmp_path / "weights") as weights:
        weights.load_into(compiled := torch.compile(served := Model(), backend="eager"))
        for each in (served, ol.to_static(served), compiled):
            torch.testing.assert_close(each(*batch(9, ids=60)), model(*batch(9, ids=60)))


@pytest.mark.slow
def test_a_compiled_model_still_trains_its_table():
    rows = sparse.Embedding(sparse.Table(2, sparse.SGD(lr=1), initial_range=0))
    torch.compile(rows, backend="eager")(torch.tensor([3, 3])).sum().backward()
    assert rows.table.pull([3]).tolist() == [[-2, -2]]
