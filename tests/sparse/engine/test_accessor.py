"""CtrAccessor, against a trace of Paddle's real table and against its rules written out."""

import json

import numpy as np
import pytest
import torch

from oarlock import sparse
from oarlock.sparse.engine.batch import Update
from oarlock.sparse.engine.local_table import LocalTable
from tests.sparse.common import assert_same, pushes

RULES = {
    "naive": (sparse.SGD, 0.05, []),
    "adagrad": (sparse.RowwiseAdagrad, 0.05, ["sum"]),
    "std_adagrad": (sparse.Adagrad, 0.05, ["sum"]),
    "adam": (sparse.Adam, 0.001, ["exp_avg", "exp_avg_sq", "beta1_pow", "beta2_pow"]),
}


def paddle_rows(table, state):
    """Each row as Paddle stores it."""
    columns = table.export()
    columns["embed_w"], columns["embedx_w"] = columns["weight"][:, :1], columns["weight"][:, 1:]
    head = ["slot", "unseen_days", "delta_score", "show", "click", *(f"embed_{name}" for name in ["w", *state])]
    tail = [f"embedx_{name}" for name in ["w", *state]]
    return {
        str(key): torch.cat([columns[name][row] for name in head + tail * int(columns["admitted"][row])])
        for row, key in enumerate(columns["ids"].tolist())
    }


@pytest.mark.parametrize("rule", RULES)
def test_reproduces_paddles_trace(shared, rule):
    trace = json.loads((shared / "paddle/ctr_accessor/trace.json").read_text())
    optimizer, lr, state = RULES[rule]
    accessor = sparse.CtrAccessor(embedx_threshold=trace["embedx_threshold"], initial_range=trace["initial_range"])
    table, recorded = sparse.Table(1 + trace["embedx_dim"], optimizer(lr=lr), accessor), trace["tables"][rule]

    def check(rows):
        want = {key: torch.tensor(row) for key, row in rows.items()}
        torch.testing.assert_close(paddle_rows(table, state), want, rtol=1e-4, atol=1e-8)

    for step, rows in zip(trace["steps"], recorded["after_step"], strict=True):
        # Paddle's push operator drops padding, and scales by the batch size.
        ids, grads, shows, clicks = (torch.tensor(step[name]) for name in ("ids", "grad", "show", "click"))
        kept = ids != trace["padding_idx"]
        table.push(ids[kept], grads[kept] * len(ids), shows=shows[kept], clicks=clicks[kept], slot=trace["slot"])
        check(rows)
    assert table.shrink() == 1
    check(recorded["after_shrink"])


def test_only_a_push_makes_a_row_and_admission_fills_it():
    table = sparse.Table(3, sparse.SGD(lr=1), sparse.CtrAccessor(embedx_threshold=2, weight_bounds=(-3, 3)))
    assert not table.pull([5]).any() and len(table) == 0
    table.push([5], torch.ones(1, 3), clicks=1)
    assert table.pull(5).tolist() == [-1, 0, 0]
    table.push([5], torch.ones(1, 3), clicks=1)
    assert table.pull(5)[0] == -2 and 0 < table.pull(5)[1:].abs().min() <= table.pull(5)[1:].abs().max() <= 1e-4
    table.push([5], torch.tensor([[9.0, -9, 1]]))
    torch.testing.assert_close(table.pull(5), torch.tensor([-3.0, 3, -1]), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("make", "paddle_rules"),
    [
        (lambda: sparse.Adam(lr=0.1), False),
        (lambda: sparse.Adagrad(lr=0.1, weight_decay=0.3), False),
        (lambda: sparse.Ftrl(lr=0.1, l1=0.5, l2=0.2, beta=1, initial_accumulator_value=0.1), True),
    ],
)
def test_without_a_rule_of_paddles_the_optimizer_is_the_plain_one(make, paddle_rules):
    plain, counted = sparse.Table(4, make()), sparse.Table(4, make(), sparse.CtrAccessor(paddle_rules=paddle_rules))
    known = torch.cat([ids for ids, _ in pushes(4)]).unique()
    counted.assign(known, plain.pull(known))
    for ids, grads in pushes(4):
        plain.push(ids, grads)
        counted.push(ids, grads)
    torch.testing.assert_close(counted.pull(known), plain.pull(known))


@pytest.mark.parametrize("kind", [sparse.Adagrad, sparse.RowwiseAdagrad])
def test_paddles_adagrad_adds_weight_decay_after_dividing_by_shows(kind):
    table, generator = sparse.Table(10, kind(lr=0.1, weight_decay=0.3), sparse.CtrAccessor()), np.random.default_rng(0)
    weight, total = generator.standard_normal(10), np.zeros(10)
    table.assign(5, weight)
    for shows in (1, 4, 2):
        table.push(5, grad := generator.standard_normal(10), shows=shows)
        grad = grad / shows + 0.3 * weight
        weight = weight - 0.1 * grad * np.sqrt(3 / (3 + total))
        total += grad**2 if kind is sparse.Adagrad else np.r_[grad[0] ** 2, [np.mean(grad[1:] ** 2)] * 9]
    torch.testing.assert_close(table.pull(5), torch.tensor(weight).float())


def test_adam_cannot_stop_being_lazy_under_an_accessor():
    table = sparse.Table(16, sparse.Adam(), sparse.CtrAccessor())
    table.optimizer.load_state_dict(sparse.Adam(lazy=False).state_dict())
    with pytest.raises(sparse.TableError, match="Leave out lazy=False"):
        table.push([1], torch.ones(1, 16))
    assert len(table) == table.steps == 0


def test_rows_unseen_for_too_long_are_evicted():
    table = sparse.Table(2, accessor=sparse.CtrAccessor(delete_after_unseen_days=1, delete_threshold=0))
    table.push([1, 2], torch.ones(2, 2))
    table.end_day()
    assert table.shrink() == 0
    table.push([2], torch.ones(1, 2))
    table.end_day()
    assert table.shrink() == 1 and table.export()["ids"].tolist() == [2]


@pytest.mark.parametrize("cap", [{"max_rows": 100}, {"max_bytes": 100 * (4 * 8 + 24)}])
def test_a_cap_evicts_the_coldest(cap):
    table, free = (sparse.Table(2, sparse.SGD(), sparse.CtrAccessor(**limits)) for limits in (cap, {}))
    ids = torch.randperm(101, generator=torch.Generator().manual_seed(0))
    for each in (table, free):
        each.push(ids[:100], torch.ones(100, 2), shows=ids[:100] + 1)
        assert len(each) == 100
        each.push(ids[100:], torch.ones(1, 2), shows=ids[100:] + 1)
    assert_same(table, {name: column[11:] for name, column in free.export().items()})


def test_a_row_takes_less_room_until_it_is_admitted():
    def bytes_of(shard):
        return sum(pool.count * pool.row_bytes for pool in shard._store.pools)

    spec = sparse.Table(16, accessor=sparse.CtrAccessor(embedx_threshold=1)).spec
    shard, loaded, ids = LocalTable(spec.to_json()), LocalTable(spec.to_json()), np.arange(100)
    shard.push(Update(ids, np.ones((100, 16), np.float32), np.float32([[1, key < 10, 0] for key in ids])), {})
    shard.begin_snapshot("all", False, None)
    rows = shard.read_snapshot("all", 100)
    loaded.begin_load(spec.to_json())
    loaded.load_rows(rows)
    loaded.finish_load(1, None)
    assert bytes_of(shard) == bytes_of(loaded) == 10 * (4 * 38 + 4) + 90 * (4 * 8 + 4)

    # A row from elsewhere may have weights though it is not admitted.
    rows.values[:, 5] = -0.0
    loaded.begin_load(spec.to_json())
    loaded.load_rows(rows)
    loaded.finish_load(1, None)
    assert loaded.read_rows(rows.ids).tobytes() == rows.values.tobytes()
