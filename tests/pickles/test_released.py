"""Pickles that `record.py` wrote with a released version open with plain `pickle.load` and `torch.load`, and work."""

import contextlib
import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import oarlock as ol
from oarlock._util import moved
from tests.oracle import assert_same
from tests.paddle import build
from tests.pickles.record import IDS, X, gathering_plan, network, step, table, write_clicks

RELEASE = Path(__file__).parent / "0.1.0"


def load(name):
    return pickle.loads((RELEASE / name).read_bytes())


def own_file():
    return torch.load(RELEASE / f"rank-{ol.rank()}.pt", weights_only=False)


@pytest.mark.ranks(2)
def test_a_planned_model_computes_right_and_follows_its_plan():
    model, plain = own_file()["planned"], network()
    with ol.record() as log:
        output = model(X)
    assert ("all_gather", plain[0].weight.nbytes // 2) in [(c.op, c.nbytes) for c in log.collectives]
    output.square().sum().backward(), plain(X).square().sum().backward()
    assert_same([output, *(p.grad for p in model.parameters())], [plain(X), *(p.grad for p in plain.parameters())])


@pytest.mark.ranks(2)
def test_a_zero_optimizer_goes_on_training():
    (model, optimizer), plain = own_file()["zero"], network()
    adam = torch.optim.Adam(plain.parameters(), 0.1)
    want = [step(plain, adam) for _ in range(4)]
    assert optimizer.zero_stage == 3
    assert [step(model, optimizer) for _ in range(3)] == pytest.approx(want[1:], rel=1e-4)


@pytest.mark.ranks(2)
def test_plans_and_other_values_of_a_mesh():
    old, mesh = load("whole.pkl"), ol.init_mesh(dp=2)
    plan, fresh = old["plan"], gathering_plan(mesh)
    assert (plan.parameters["0.weight"], plan.moves) == (fresh.parameters["0.weight"], fresh.moves)
    assert_same([ol.shard_layer(network(), mesh, plan)(X), old["static"](X)], [network()(X)] * 2)
    assert (old["attr"], old["speeds"]) == (ol.DistAttr(mesh, ["dp", None]), ol.Speeds(latency={"dp": 1.0}))
    assert_same(list(old["loader"]), [X])
    (report, text), (log, op) = old["report"], old["log"]
    assert str(report).splitlines()[0] == text.splitlines()[0] and report.collectives[0].op == "all_reduce"
    assert [(c.op, c.nbytes) for c in log.collectives] == [("all_reduce", 8)] and op is ol.ReduceOp.MAX


@pytest.mark.ranks(2)
def test_tables_paddle_models_and_settings(tmp_path):
    old = load("whole.pkl")
    embedding, bag = old["embeddings"]
    rows = table().pull(IDS)
    torch.testing.assert_close([embedding(IDS), bag.table.pull(IDS)], [rows, rows])
    assert [o.param_groups[0]["lr"] for o in old["sparse optimizers"]] == [0.5] * 3
    assert old["accessor"] == ol.sparse.CtrAccessor()
    clicks, batch = old["click logs"]
    (folder := tmp_path / str(ol.rank())).mkdir()
    with contextlib.chdir(folder):
        write_clicks()
        (got,), (want,) = clicks.batches(2), ol.sparse.ClickLog("clicks.csv").batches(2)
    assert torch.equal(got.ids, want.ids) and batch.labels.flatten().tolist() == [1]  # the first rank's row
    torch.testing.assert_close(old["paddle"](X.view(4, 4)), [build.mlp_oracle(X.view(4, 4))])
    options, worker, backend = old["rpc"]
    assert (options.rpc_timeout, worker, backend) == (7, ol.rpc.WorkerInfo("a", 1), ol.rpc.BackendType.TENSORPIPE)
    assert all(isinstance(style, ol.compat.ParallelStyle) for style in old["styles"])


def test_exported_functions_and_classes_are_found():
    names = load("names.pkl")
    assert len(names) > 100
    for path, thing in names.items():
        module, name = path.split(":")
        assert thing is getattr(importlib.import_module(module), name), path


def test_the_table_serves_what_it_lists_and_nothing_else():
    for path, homes in moved._MOVED.items():
        module = importlib.import_module(f"oarlock.{path}")
        assert not hasattr(module, "__file__") and not hasattr(module, "torch")
        assert all(callable(getattr(module, n.split("=")[0])) for names in homes.values() for n in names.split())
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("oarlock.parallel.planner.doubles")


def test_a_process_that_has_imported_nothing_opens_one():
    code = r"import pickle; print(pickle.loads(b'coarlock.parallel.planner.plan\nSite\n.').__module__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "oarlock.parallel.plans.records\n"
