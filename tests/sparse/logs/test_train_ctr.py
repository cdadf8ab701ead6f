"""examples/train_ctr.py, as a user runs it."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from oarlock import sparse

EXAMPLE = str(Path(__file__).resolve().parents[3] / "examples" / "train_ctr.py")


def figures(output):
    return [float(x) for x in re.fullmatch(r"auc=(\S+) logloss=(\S+) rows=(\d+)", output.splitlines()[-1]).groups()]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, args)])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return figures(capsys.readouterr().out)

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def write_criteo(path, rows):
    """Like the real log: ids that are rare, empty or nearly constant, fields that overlap, and weak signal."""
    generator = np.random.default_rng(0)
    sizes = np.geomspace(4, 10**6, 26).astype(int)
    codes = generator.zipf(generator.choice([1.1, 1.3, 2.5], 9), (rows, 9))[:, np.arange(26) % 9] % sizes
    counts = (generator.lognormal(np.linspace(0, 7, 13), 1.8, (rows, 13)) - 1.5).astype(int)
    logits = sum(generator.normal(0, 0.2, size)[column] for size, column in zip(sizes, codes.T, strict=True))
    logits += np.log1p(counts.clip(0)) @ generator.normal(0, 0.12, 13)
    logits += -1.3 - logits.mean()
    cells = np.concatenate([counts.astype(str), np.char.mod("%08x", codes * 2654435761 % 2**32)], axis=1)
    cells[generator.random(cells.shape) < 0.1] = ""
    labels = generator.random(rows) < 1 / (1 + np.exp(-logits))
    path.write_text("".join(f"{label:d}\t" + "\t".join(row) + "\n" for label, row in zip(labels, cells, strict=True)))


def logistic_regression(path):
    """AUC and log-loss of a regularised linear model, trained to convergence."""
    (batch,) = sparse.ClickLog(path).batches(10_000)
    ids, dense = batch.ids.unique(return_inverse=True)[1], batch.dense.clamp(min=0).log1p()
    dense = dense - dense.mean(0)
    weights = torch.zeros(int(ids.max()) + 15, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=60, line_search_fn="strong_wolfe")

    def logits():
        return weights[ids].sum(1) + dense @ weights[-14:-1] + weights[-1]

    def loss():
        optimizer.zero_grad()
        total = F.binary_cross_entropy_with_logits(logits()[:8000], batch.labels[:8000], reduction="sum")
        (total := total + 12.5 * weights[:-1].square().sum()).backward()
        return total

    optimizer.step(loss)
    labels, scores = batch.labels[8000:], logits()[8000:].detach()
    return runpy.run_path(EXAMPLE)["auc"](labels, scores), F.binary_cross_entropy_with_logits(scores, labels).item()


@pytest.mark.slow
def test_learns_from_few_criteo_rows(run, tmp_path):
    write_criteo(path := tmp_path / "criteo.txt", 10_000)
    (auc, logloss, rows), (linear_auc, linear_logloss) = run(path), logistic_regression(path)
    assert rows == 10_000 and auc > linear_auc - 0.015 > 0.6 and logloss < linear_logloss + 0.01


@pytest.mark.slow
@pytest.mark.parametrize("order", [[], ["--streams", "4"]])
def test_learns_the_same_on_servers(run, tmp_path, order):
    write_criteo(path := tmp_path / "criteo.txt", 5000)
    command = [sys.executable, EXAMPLE, str(path), *order, "--trainers", "2", "--servers", "2"]
    job = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stderr
    assert figures(job.stdout) == pytest.approx(run(path, *order), abs=1e-3)
    assert ("Every trainer reads all rows" in job.stderr) == (not order)


@pytest.mark.slow
def test_movielens(run, shared):
    auc, _, rows = run(shared / "data/movielens_clicks.csv")
    assert auc >= 0.78 and rows == 100_836


def test_makes_its_own_data(run):
    assert run("--epochs", 1, "--batch-size", 1024)[0] > 0.7


def test_reads_slots(run, shared):
    assert run(shared / "data/paddlerec_slots.txt")[2] == 10


def test_a_bad_file_is_one_line_of_error(run, tmp_path):
    (tmp_path / "log.csv").write_text("label,user\n1,a\n0,b\nyes,c\n1,d\n0,a\n")
    with pytest.raises(SystemExit, match="line 4: 'label' is 'yes'"):
        run(tmp_path / "log.csv")


def test_the_first_column_is_the_label_if_no_other_could_be(run, tmp_path):
    (path := tmp_path / "log.csv").write_text("bought,user\n" + "1,a\n0,b\n" * 10)
    assert run(path)[2] == 20
    path.write_text("is_new,bought\n" + "1,0\n0,1\n" * 10)
    with pytest.raises(SystemExit, match="which is the label"):
        run(path)
    assert run(path, "--label", "bought")[2] == 20


def test_chosen_columns_of_a_parquet_folder_train_as_a_csv_of_them(run, tmp_path):
    generator = np.random.default_rng(0)
    users, tags = generator.integers(0, 20, 1000), generator.integers(0, 4, (1000, 2))
    data = pd.DataFrame(
        {"buy": users % 2, "user": users, "tags": list(tags), "click": 1, "day": np.arange(1000) // 400}
    )
    data.to_parquet(tmp_path / "days", partition_cols=["day"])
    data.assign(tags=[f"{a}|{b}" for a, b in tags])[["buy", "user", "tags"]].to_csv(tmp_path / "log.csv")
    chosen = [tmp_path / "days", "--label", "buy", "--slots", "user", "tags"]
    assert run(*chosen) == run(tmp_path / "log.csv", "--label", "buy", "--lists", "tags") != run(*chosen, "--shuffle")


def test_learns_from_the_values_of_libsvm(run, tmp_path):
    values = np.random.default_rng(0).normal(size=1000)
    (tmp_path / "log").write_text("".join(f"{np.sign(x):+.0f} 1:{x:.3f} {2 + i % 9}:1\n" for i, x in enumerate(values)))
    assert run(tmp_path / "log")[0] > 0.95


def test_auc_counts_pairs():
    torch.manual_seed(0)
    labels, scores = torch.rand(200).round(), torch.randint(9, (200,)).float()
    pairs = scores[labels == 1][:, None] - scores[labels == 0]
    assert runpy.run_path(EXAMPLE)["auc"](labels, scores) == pytest.approx((pairs.sign().mean().item() + 1) / 2)
