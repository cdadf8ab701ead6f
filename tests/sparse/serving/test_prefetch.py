"""A prefetch never changes a result, and spares the lookup its pull."""

import functools
import multiprocessing
import random
import threading
import weakref

import pytest
import torch

from oarlock import rpc, sparse
from tests.pool import Pool
from tests.sparse.common import assert_same
from tests.sparse.serving.common import join_rpc

KINDS = {
    "adagrad": lambda **where: sparse.Table(3, **where),
    "zeros": lambda **where: sparse.Table(3, initial_range=0, **where),
    "dense adam": lambda **where: sparse.Table(3, sparse.Adam(lr=0.1, lazy=False), **where),
    "evicting": lambda **where: sparse.Table(
        3, accessor=sparse.CtrAccessor(embedx_threshold=0.2, delete_threshold=0.15, max_rows=20), **where
    ),
}


def random_run(table, seed, prefetches, trainer=0, device="cpu"):
    """All that can be seen of a random program. Trainers take the same steps, each with its own ids."""
    choose, generator, seen = random.Random(seed), torch.Generator().manual_seed(seed + 100 * trainer), []
    modules = [sparse.Embedding(table, padding_id=0), sparse.EmbeddingBag(table, "mean")]
    batches = [(choose.choice(modules), torch.randint(12 + 3 * i, (4, 3), generator=generator)) for i in range(26)]
    state = table.state_dict()
    for step in range(22):
        for module, ids in choose.sample(batches[step + 1 : step + 4], choose.randrange(3)):
            if prefetches:
                module.prefetch(scratch := ids.to(device, copy=True))
                scratch.zero_()
        if choose.random() < 0.6:
            table.prefetcher.wait()
        (module, ids), action = batches[step], choose.choice(["train"] * 6 + ["look", "eval", "assign", "load"])
        seen.append(result := module.train(action != "eval")(ids.to(device)))
        if action == "train":
            (result - 1).square().sum().backward()
        elif action == "assign":
            table.assign(range(5), torch.full((5, 3), step / 10))
            table.shrink()
        elif action == "load":
            table.load_state_dict(state)
        elif table.backend.trainers == 1:
            seen.append(len(table))
    table.push([1], torch.ones(1, 3))
    return seen, table.export()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_random_programs(kind, seed):
    got, want = (random_run(KINDS[kind](), seed, prefetches) for prefetches in (True, False))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_lookup_pulls_nothing_itself(monkeypatch):
    rows, pulls = sparse.Embedding(sparse.Table(2)), []
    pull = rows.table.backend.pull

    def watched(keys, *args):
        pulls.append((threading.current_thread() is threading.main_thread(), sorted(keys.distinct)))
        return pull(keys, *args)

    rows.table.assign([1, 2, 3], torch.ones(3, 2))
    monkeypatch.setattr(rows.table.backend, "pull", watched)
    rows.prefetch(ids := torch.tensor([1, 2, 3, 4]))
    rows.table.push([2, 9], torch.ones(2, 2))
    rows(ids)
    assert len(rows.table) == 5 and pulls == [(False, [1, 2, 3, 4]), (False, [2]), (False, [4])]


def test_the_gradient_can_be_clipped_after_a_prefetch():
    rows, ids = sparse.Embedding(sparse.Table(1, sparse.SGD(lr=1), initial_range=0)), torch.tensor([5])
    (rows(ids) * 8).sum().backward()
    rows.prefetch(ids)
    torch.nn.utils.clip_grad_norm_(rows.parameters(), 2)
    assert rows(ids).item() == pytest.approx(-2)


def test_a_prefetch_that_fails_leaves_the_pull_to_the_lookup(monkeypatch):
    table, other = sparse.Table(2), sparse.Table(2)
    with monkeypatch.context() as patch:
        patch.setattr(table.backend, "pull", None)
        table.prefetch([1, 2])
        table.prefetcher.wait()
    assert torch.equal(table.pull([1, 2]), other.pull([1, 2]))
    assert_same(table, other)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_prefetches_on_a_thread_of_its_own():
    def child():
        table.prefetch([2])
        assert torch.equal(table.pull([1]) + table.pull([2]), want)

    table = sparse.Table(2)
    want = table.pull([1, 2]).sum(0, keepdim=True)
    table.prefetch([1])
    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(30)
    assert process.exitcode == 0


def test_a_served_table_prefetches_only_for_the_present_files(tmp_path):
    table = sparse.Table(2)
    sparse.export_weights(table, tmp_path / "whole")
    table.assign([1], [[3.0, 4.0]])
    sparse.export_weights(table, tmp_path / "delta", base=tmp_path / "whole")
    with sparse.open_weights(tmp_path / "whole") as weights:
        weights["table"].prefetch([1])
        weights["table"].prefetcher.wait()
        old = weakref.ref(weights["table"].backend)
        weights.update(tmp_path / "delta")
        assert weights["table"].pull([1]).tolist() == [[3, 4]]
        weights["table"].prefetch([2])
        assert old() is None


def on_servers(folder, trainers, kinds, options):
    if (rank := rpc.get_worker_info().rank) >= trainers:
        return
    servers = sparse.Servers(["w1", "w2"], ["w0", "w1"][:trainers], **options)
    for seed, kind in enumerate(kinds):
        tables = [KINDS[kind](servers=servers) for _ in range(2)]
        got, want = random_run(tables[0], seed, True, rank), random_run(tables[1], seed, False, rank)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        paths, ids = [folder / f"{kind} {rank} {step}" for step in range(2)], torch.arange(100)
        for base, path in zip([None, paths[0]], paths, strict=True):
            tables[0].push(ids[50:60], torch.ones(10, 3), shows=9)
            sparse.export_weights(tables[0], path, base=base)
        with sparse.open_weights(*paths) as weights:
            assert torch.equal(weights["table"].pull(ids), tables[0].pull(ids, create=False))
            assert len(weights["table"].backend.layers) == 2


@pytest.mark.slow
def test_prefetches_and_exports_on_servers(tmp_path):
    pool = Pool(3)
    try:
        pool.run(join_rpc)
        for case in (
            (2, ["adagrad", "evicting"], {}),
            (1, ["adagrad", "evicting"], {"replicas": 2}),
            (1, ["adagrad"], {"synchronous": False}),
            (1, ["adagrad"], {"geo_steps": 3}),
        ):
            pool.run(functools.partial(on_servers, tmp_path, *case))
    finally:
        pool.close()
