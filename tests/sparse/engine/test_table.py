"""A table in one process, against torch.optim on a dense embedding and against a dict."""

import copy
import multiprocessing
import os
import pickle
import threading
import time
import warnings

import numpy as np
import pytest
import torch

from oarlock import sparse
from oarlock.sparse.engine import rules
from oarlock.sparse.engine.index import HASHES, MISSING, Index
from tests.sparse.common import assert_same, pushes, trained, vocabulary


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr, weight_decay=0):
        super().__init__(parameters, {"lr": lr})
        self.total, self.weight_decay = 0, weight_decay

    @torch.no_grad()
    def step(self):
        (weight,), lr = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        grad = weight.grad + self.weight_decay * weight
        self.total = self.total + grad.square().mean(1, keepdim=True)
        weight -= lr * grad / (self.total.sqrt() + 1e-10)


PAIRS = {
    "sgd": (sparse.SGD, torch.optim.SGD, {}),
    "adagrad": (sparse.Adagrad, torch.optim.Adagrad, {}),
    "tuned": (sparse.Adagrad, torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01}),
    "rowwise": (sparse.RowwiseAdagrad, RowwiseAdagrad, {}),
    "lazy adam": (sparse.Adam, torch.optim.SparseAdam, {"betas": (0.8, 0.9), "eps": 0.01}),
    "adam": (lambda **given: sparse.Adam(lazy=False, **given), torch.optim.Adam, {"eps": 0.01}),
}


@pytest.mark.parametrize("dim", [1, 11, 16])
@pytest.mark.parametrize("name", PAIRS)
def test_matches_torch_optim_under_a_scheduler(name, dim):
    ours, theirs, settings = PAIRS[name]
    table, ids = sparse.Table(dim, ours(lr=0.1, **settings), seed=3), vocabulary(60)
    dense = torch.nn.Embedding.from_pretrained(table.pull(ids, create=False), False, sparse=name == "lazy adam")
    optimizer = theirs(dense.parameters(), lr=0.1, **settings)
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in (table.optimizer, optimizer)]
    torch.manual_seed(0)
    for _ in range(8):
        places, grads = torch.randint(60, (10, 4)), torch.randn(10, 4, dim)
        table.push(ids[places], grads)
        optimizer.zero_grad()
        dense(places).backward(grads)
        optimizer.step()
        with warnings.catch_warnings(action="error"):
            for scheduler in schedulers:
                scheduler.step()
    assert (table.optimizer.lr, table.steps) == (0.1 / 16, 8)
    torch.testing.assert_close(table.pull(ids), dense.weight.detach())


@pytest.mark.parametrize("dim", [1, 11])
@pytest.mark.parametrize("name", ["adagrad", "rowwise"])
def test_weight_decay_is_torchs_for_the_pushed_rows_alone(name, dim):
    ours, theirs, _ = PAIRS[name]
    table, ids = sparse.Table(dim, ours(lr=0.1, weight_decay=0.3), initial_range=1), vocabulary(50)
    rows = {key: row.clone()[None].requires_grad_() for key, row in zip(ids.tolist(), table.pull(ids), strict=True)}
    optimizers = {key: theirs([row], lr=0.1, weight_decay=0.3) for key, row in rows.items()}
    for pushed, grads in pushes(dim, size=20):
        table.push(pushed, grads)
        for key in set(pushed.tolist()):
            rows[key].grad = grads[pushed == key].sum(0, keepdim=True)
            optimizers[key].step()
    torch.testing.assert_close(table.pull(ids), torch.cat(list(rows.values())).detach())


def test_an_optimizer_pickled_without_weight_decay_has_none():
    optimizer, settings = sparse.Adagrad.__new__(sparse.Adagrad), sparse.Adagrad(lr=0.3).settings()
    del settings["weight_decay"]
    optimizer.__setstate__({"defaults": settings, "param_groups": [{"params": [], **settings}]})
    assert_same(trained(optimizer), trained(sparse.Adagrad(lr=0.3)))


def papers_ftrl(w, n, z, g, lr, l1, l2, beta):
    """Algorithm 1 of McMahan and others, "Ad Click Prediction: a View from the Trenches"."""
    z, n = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) / lr * w, n + g**2
    return np.where(abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((beta + np.sqrt(n)) / lr + l2)), n, z


@pytest.mark.parametrize("dim", [1, 11, 16])
@pytest.mark.parametrize("settings", [{"l1": 0.7, "l2": 0.4, "beta": 1.0}, {"l1": 1.0, "l2": 0.0, "beta": 0.0}])
def test_ftrl_is_the_papers(settings, dim):
    table = sparse.Table(dim, sparse.Ftrl(lr=0.2, initial_accumulator_value=0.1, **settings))
    ids = vocabulary(50).sort().values
    state = np.stack([table.pull(ids).double(), np.full((50, dim), 0.1), np.zeros((50, dim))])
    for pushed, grads in pushes(dim):
        table.push(pushed, grads)
        for key in pushed.unique():
            row, grad = int(torch.searchsorted(ids, key)), grads[pushed == key].double().sum(0).numpy()
            state[:, row] = papers_ftrl(*state[:, row], grad, 0.2, **settings)
    got = table.export()
    torch.testing.assert_close([got[name] for name in ("weight", "sum", "linear")], list(torch.tensor(state).float()))
    assert 0 < (got["weight"] == 0).sum() == (state[0] == 0).sum() < 50 * dim


def test_ftrl_without_penalties_is_adagrad_even_at_a_rate_or_gradient_of_zero():
    ftrl, adagrad = trained(sparse.Ftrl(lr=0.1)), trained(sparse.Adagrad(lr=0.1))
    ids = torch.cat([vocabulary(50), torch.tensor([77])])
    for table in (ftrl, adagrad):
        table.push([77], torch.zeros(1, 5))
        table.optimizer.lr = 0
        table.push(ids, torch.ones(51, 5))
    torch.testing.assert_close(ftrl.pull(ids), adagrad.pull(ids))


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "Adam"])
def test_defaults_are_torchs(kind):
    theirs = getattr(torch.optim, kind)([torch.zeros(1, requires_grad=True)]).defaults
    ours = getattr(sparse, kind)().defaults
    assert {name: theirs[name] for name in ours.keys() - {"lazy"}} == {n: x for n, x in ours.items() if n != "lazy"}


def test_every_integer_type_names_the_same_rows():
    table = sparse.Table(3)
    want = table.pull(torch.tensor([-1, -(2**63), 5]))
    unsigned = [2**64 - 1, 2**63, 5]
    for ids in (unsigned, np.array(unsigned, np.uint64), torch.tensor(unsigned, dtype=torch.uint64)):
        assert torch.equal(table.pull(ids), want)
    assert torch.equal(table.pull(torch.tensor([-1, 0, 5], dtype=torch.int8)[::2]), want[::2])
    assert torch.equal(table.pull(5), want[2])
    assert table.pull([]).shape == (0, 3)
    assert len(table) == 3


def test_first_values_depend_on_seed_and_id_alone():
    ids, table = vocabulary(5000), sparse.Table(8, seed=1, initial_range=2)
    unmade = table.eval().pull(ids)
    assert len(table) == 0
    assert torch.equal(table.train().pull(ids.flip(0)).flip(0), unmade)
    assert len(table) == len(unmade.unique(dim=0)) == 5000
    assert not torch.equal(sparse.Table(8, seed=2, initial_range=2).pull(ids), unmade)
    assert 1.99 < unmade.abs().max() <= 2
    torch.testing.assert_close(unmade.T.cov(), torch.eye(8) * 4 / 3, atol=0.08, rtol=0)


@pytest.mark.parametrize("stride", [1, 2**32, 2**44 + 1])
def test_growth_loses_and_confuses_no_row(stride):
    table, ids = sparse.Table(16, sparse.SGD(lr=1), initial_range=0), (torch.arange(150_000) - 75_000) * stride
    values = torch.arange(150_000.0)[:, None].expand(-1, 16)
    for part in torch.arange(150_000).split(9_000):
        table.push(ids[part], -values[part])
    first, second = table.pull(ids), table.pull(ids.flip(0))  # large results are made in reused memory
    assert torch.equal(first, values) and torch.equal(second, values.flip(0))
    assert len(table) == 150_000


def test_a_view_of_rows_as_in_a_traceback_survives_their_growth():
    table = sparse.Table(2, sparse.SGD(lr=1), initial_range=0)
    table.push([7], -torch.ones(1, 2))
    view = table.backend._shard._store.wide.data[:1]
    table.pull(torch.arange(100_000))
    assert view.tolist() == table.pull([7]).tolist() == [[1, 1]]


@pytest.mark.parametrize("seed", range(3))
def test_the_index_agrees_with_a_dict_while_it_changes_size(seed):
    generator, index, oracle, moves = np.random.default_rng(seed), Index(), {}, 0
    index.salt = seed
    for step in range(200):
        ids = np.unique(generator.integers(-6000, 6000, generator.integers(100)))
        values, missing = index.find(ids)
        assert values.tolist() == [oracle.get(key, MISSING) for key in ids.tolist()] and missing == (values < 0).sum()
        index.add(ids[values < 0], np.full(missing, step, np.int32))
        index.replace(ids[values >= 0], np.full(len(ids) - missing, step, np.int32))
        oracle.update(dict.fromkeys(ids.tolist(), step))
        gone = np.array(list(oracle), np.int64)[generator.random(len(oracle)) < (0.8 if step == 170 else 0.003)]
        index.remove(gone)
        index.fit()
        for key in gone.tolist():
            del oracle[key]
        cut, moves = int(generator.integers(HASHES)), moves + (index._moved < HASHES)
        listed = [*index.entries(0, cut), *index.entries(cut, HASHES, 2, 0), *index.entries(cut, HASHES, 2, 1)]
        ids, values = (np.concatenate(column).tolist() for column in zip(*listed, strict=True))
        assert len(ids) == index.count and dict(zip(ids, values, strict=True)) == oracle
    assert moves > 10


def test_threads_lose_no_push():
    table = sparse.Table(4, sparse.SGD(lr=1), initial_range=0)

    def work():
        for step in range(50):
            table.push(torch.arange(100 * step), -torch.ones(100 * step, 4))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.equal(table.pull(torch.arange(4900))[:, 0], 3.0 * (49 - torch.arange(4900) // 100))


@pytest.mark.parametrize(
    ("ids", "grads", "message"),
    [
        (torch.tensor([1.0]), torch.ones(1, 5), "must be integers, but these are torch.float32"),
        ([1, 2.5], torch.ones(2, 5), "these are float"),
        (["a"], torch.ones(1, 5), "hash_ids"),
        (torch.tensor([True]), torch.ones(1, 5), "must be integers"),
        ([2**64], torch.ones(1, 5), "An id is 18446744073709551616"),
        ([7, 8], torch.ones(2, 4), r"shape \[2, 4\].*need \[2, 5\]"),
        ([7, 8], torch.ones(5, 2), r"need \[2, 5\]"),
        ([7], None, "tensor of floats"),
        ([7, 8], torch.tensor([[1.0] * 5, [0, 0, 0, 0, torch.nan]]), "id 8 is NaN or infinite"),
        ([7, 8], torch.full((2, 5), -torch.inf), "id 7 and 1 more"),
        ([7, 7], torch.full((2, 5), 3e38), "id 7 is NaN or infinite"),
    ],
)
def test_bad_push_changes_nothing(ids, grads, message):
    table = trained()
    with pytest.raises(sparse.TableError, match=message):
        table.push(ids, grads)
    assert_same(table, trained())
    assert table.steps == 6


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sparse.Table(0), "dim is 0"),
        (lambda: sparse.Table(10**9), "from 1 to 65536"),
        (lambda: sparse.Table(4, "adam"), "sparse.Adam"),
        (lambda: sparse.Table(4, table_id=-1), "table_id is -1"),
        (lambda: sparse.SGD(lr=float("nan")), "lr is nan"),
        (lambda: sparse.Adam(betas=(0.9, 1.0)), "beta is 1.0"),
        (lambda: sparse.Ftrl(l1=-1), "l1 is -1"),
        (lambda: sparse.Adagrad(weight_decay=float("inf")), "weight_decay is inf"),
        (lambda: setattr(sparse.SGD(), "lr", -1), "lr is -1"),
        (lambda: sparse.CtrAccessor(weight_bounds=(1, -1)), "weight_bounds"),
        (lambda: sparse.Table(4, accessor=sparse.CtrAccessor(max_bytes=10)), "less than one row"),
        (lambda: sparse.Table(4).assign([1, 1], torch.ones(2, 4)), "repeated"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(sparse.TableError, match=message):
        make()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_copy_trains_alike_and_apart(duplicate):
    table, (ids, grads) = trained(), pushes(5, seed=1)[0]
    twin = duplicate(table)
    twin.push(ids, grads)
    assert_same(table, trained())
    table.push(ids, grads)
    assert_same(table, twin)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_push_sees_all_of_it(monkeypatch):
    table, begun = sparse.Table(2, sparse.SGD(lr=1), initial_range=0), threading.Event()
    update = rules.update

    def slow_update(*args):
        begun.set()
        time.sleep(0.2)
        update(*args)

    monkeypatch.setattr(rules, "update", slow_update)
    pusher = threading.Thread(target=table.push, args=([3], torch.ones(1, 2)))
    pusher.start()
    begun.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(int(-table.pull([3]).sum())))
    child.start()
    child.join(60)
    child.kill()
    pusher.join()
    assert child.exitcode == 2
