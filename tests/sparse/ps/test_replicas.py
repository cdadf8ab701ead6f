"""Servers that are killed or frozen while they have replicas, against a run that had no fault."""

import itertools
import os
import random
import signal
import time

import pytest
import torch

from oarlock import rpc, sparse
from oarlock.sparse.engine.local_table import LocalTable
from oarlock.sparse.storage import import_export
from tests.pool import freeze
from tests.sparse.common import pushes
from tests.sparse.ps.jobs import die, is_gone, kill, kills, meeting

ACCESSOR = sparse.CtrAccessor(embedx_threshold=2, delete_threshold=0.3, max_rows=35)
EXACT = {"rtol": 0, "atol": 0}
IDS = torch.arange(64)


def day(servers, rank, folder):
    """Everything that a table does. Returns all that it shows."""
    import_export.BLOCK_BYTES, seen = 300, []
    for name, optimizer, accessor in [("a", sparse.Adam(0.1), None), ("b", sparse.RowwiseAdagrad(0.1), ACCESSOR)]:
        table = sparse.Table(5, optimizer, accessor, servers=servers)
        for step, (ids, grads) in enumerate(pushes(5)):
            seen.append(table.pull(torch.cat([ids, IDS[:4] + 100 * step + 10 * rank])))  # some are never pushed
            table.push(ids.chunk(2)[rank], grads.chunk(2)[rank], clicks=ids.chunk(2)[rank] % 3 == 0)
            if step in (1, 3):
                if rank == 0:
                    table.save(folder / name, incremental=True)
                table.assign([7], torch.ones(1, 5))
        table.end_day()
        seen += table.shrink(), len(table), table.steps, table.export()
        table.assign([7], torch.zeros(1, 5))
        seen.append(sparse.Table.load(folder / name, servers=servers).export())
    return seen


def set_trap(method, count, is_after):
    """On a server: die at a call of a shard's method, before it or before it is answered."""
    original, calls = getattr(LocalTable, method), iter(range(1, count))

    def trapped(*args):
        if next(calls, None):
            return original(*args)
        if is_after:
            original(*args)
            time.sleep(0.05)  # the replica has it too
        return die()

    setattr(LocalTable, method, trapped)


def assert_survives(job, names, folder, want, trap=None, after=None):
    def work(servers, rank):
        timer = None
        if rank == 0:
            timer = rpc.rpc_sync(names[0], set_trap, trap) if trap else kill(names[0], after)
        seen = day(servers, rank, folder)
        if timer:
            timer.join()
            time.sleep(0.1)
        return seen, rank or is_gone(names[0])

    seen, gone = zip(*job.train(work, names, replicas=2), strict=True)
    assert all(gone)
    torch.testing.assert_close(list(seen), want, **EXACT)


@kills(1)
def test_a_server_dies_in_the_middle_of_a_save(job, tmp_path):
    names = job.fresh() + job.spared[:1]
    want = job.train(lambda servers, rank: day(servers, rank, tmp_path / "want"), names)
    assert_survives(job, names, tmp_path, want, trap=("read_snapshot", 3, True))


@kills(1)
def test_asynchronous_replicas_do_not_drift_and_lose_no_push(job):
    def work(servers, rank):
        meet, generator = meeting(servers), torch.Generator().manual_seed(rank)
        adam = sparse.Table(3, sparse.Adam(0.1), servers=servers)
        counts = sparse.Table(1, sparse.SGD(1), initial_range=0, servers=servers)
        meet()
        for step in range(30):
            adam.pull(IDS[:3] + 1000 * step + 100 * rank)
            adam.push(IDS, torch.randn(64, 3, generator=generator))
        adam.flush()
        meet()
        before = adam.export()
        meet()
        for step in range(40):
            counts.push(IDS, -torch.ones(64, 1))
            if (rank, step) == (0, 20):
                kill(servers.names[0]).join()
        counts.flush()
        meet()
        torch.testing.assert_close(adam.export(), before, **EXACT)
        return counts.pull(IDS).unique().tolist(), counts.steps, is_gone(servers.names[0])

    assert job.train(work, job.fresh() + job.spared[:1], replicas=2, synchronous=False) == [([80], 80, True)] * 2


def fail_once(method="push", after=0):
    original, calls = getattr(LocalTable, method), itertools.count()

    def full_disk(*args):
        if next(calls) != after:
            return original(*args)
        setattr(LocalTable, method, original)
        raise sparse.TableFileError("The disk is full.")

    setattr(LocalTable, method, full_disk)


def test_without_replicas_a_step_that_only_some_servers_took_says_so(job, tmp_path):
    def work(servers, rank):
        table = sparse.Table(1, sparse.SGD(1), initial_range=0, servers=servers)
        table.push(IDS, -torch.ones(64, 1))
        table.save(tmp_path)
        for name in servers.names:
            rpc.rpc_sync(name, fail_once)
        with pytest.raises(sparse.TableFileError, match=r"^The disk is full"):
            table.push(IDS, -torch.ones(64, 1))
        rpc.rpc_sync(servers.names[1], fail_once)
        with pytest.raises(sparse.TableFileError, match=r"only 1 of 2 servers, so do not repeat it.* The disk is full"):
            table.push(IDS, -torch.ones(64, 1))
        return [one.pull(IDS).unique().tolist() for one in (table, sparse.Table.load(tmp_path, servers=servers))]

    assert job.train(work, job.spared, trainers=1) == [[[1, 2], [1]]]


@pytest.mark.slow
@kills(2)
def test_a_server_that_cannot_make_a_change_is_given_up_and_the_last_copy_is_an_error(job):
    def work(servers, rank):
        table = sparse.Table(1, sparse.SGD(1), initial_range=0, servers=servers)
        if rank == 0:
            rpc.rpc_sync(servers.names[0], fail_once)
        for _ in range(3):
            table.push(IDS, -torch.ones(64, 1))
        assert table.pull(IDS).unique().tolist() == [6] and is_gone(servers.names[0])
        table.push(IDS, -torch.ones(64, 1))
        meeting(servers)()
        if rank == 0:
            kill(servers.names[1]).join()
        with pytest.raises(sparse.ServerError, match=f"server '{servers.names[1]}' has died"):
            table.push(IDS, -torch.ones(64, 1))

    job.train(work, job.fresh(2), replicas=2)


@pytest.mark.parametrize(("count", "replicas"), [(1, 2), (0, 2), (2, 3), (2, 0), (2, 1.5), (2, True)])
def test_replicas_must_fit_the_servers(count, replicas):
    with pytest.raises(sparse.TableError, match="replicas"):
        sparse.start_servers(count, replicas=replicas)


TRAPS = [
    ("pull", 5, True),
    ("push", 4, False),
    ("push", 7, True),
    ("begin_snapshot", 1, True),
    ("shrink", 1, True),
    ("candidates", 1, True),
    ("evict", 1, True),
    ("load_rows", 3, True),
    ("finish_load", 1, False),
]


@pytest.fixture(scope="module")
def faultless(job, tmp_path_factory):
    """What a day shows without replicas or faults, and how long it takes."""
    for folder in (tmp_path_factory.mktemp("day") for _ in range(2)):
        start = time.monotonic()
        seen = job.train(lambda servers, rank, folder=folder: day(servers, rank, folder), job.spared)
    return seen, time.monotonic() - start


@pytest.mark.slow
@kills(1)
@pytest.mark.parametrize("trap", TRAPS, ids=lambda trap: "-".join(map(str, trap)))
def test_a_server_dies_in_each_kind_of_call(job, faultless, tmp_path, trap):
    assert_survives(job, job.fresh() + job.spared[: 1 + trap[1] % 2], tmp_path, faultless[0], trap=trap)


@pytest.mark.slow
@kills(1)
@pytest.mark.parametrize("seed", range(3))
def test_a_server_is_killed_at_a_random_moment(job, faultless, tmp_path, seed):
    want, seconds = faultless
    after = random.Random(seed).uniform(0, 2 * seconds)
    assert_survives(job, job.fresh() + job.spared[: 1 + seed % 2], tmp_path, want, after=after)


@pytest.mark.slow
@kills(1)
@pytest.mark.parametrize("seed", range(2))
def test_saves_stay_consistent_while_another_trainer_pushes_and_a_server_is_killed(job, tmp_path, seed):
    def work(servers, rank):
        import_export.BLOCK_BYTES, meet = 100, meeting(servers)
        table = sparse.Table(1, sparse.SGD(1), initial_range=0, servers=servers)
        table.push(IDS, -torch.ones(64, 1))
        for step in range(200 if rank else 6):
            if rank:
                table.push(IDS, -torch.ones(64, 1))
                if step == 20:
                    timer = kill(servers.names[0], random.Random(seed).uniform(0, 0.1))
            else:
                table.save(tmp_path, incremental=True)
                saved = sparse.Table.load(tmp_path)
                assert len(saved) == 64 and saved.pull(IDS).unique().tolist() == [saved.steps]
        if rank:
            timer.join()
        table.flush()
        meet()
        return table.pull(IDS).unique().tolist(), table.steps, is_gone(servers.names[0])

    names = job.fresh() + job.spared[: 1 + seed % 2]
    assert job.train(work, names, replicas=2, synchronous=False) == [([202], 202, True)] * 2


@pytest.mark.slow
@kills(2)
def test_three_replicas_outlive_a_frozen_server_and_a_dead_one(job):
    def work(servers, rank):
        table, meet = sparse.Table(1, sparse.SGD(1), initial_range=0, servers=servers), meeting(servers)
        pid = rpc.rpc_sync(servers.names[1], os.getpid)
        for step in range(12):
            table.push(IDS, -torch.ones(64, 1))
            table.flush()
            meet()
            assert table.pull(IDS).unique().tolist() == [2 * step + 2]
            meet()
            if (rank, step) == (0, 2):
                freeze(pid)
            elif (rank, step) == (0, 5):
                os.kill(pid, signal.SIGCONT)
            elif (rank, step) == (0, 8):
                kill(servers.names[0])
        return is_gone(servers.names[1])

    def load_kernels(servers, rank):
        table = sparse.Table(1, servers=servers)
        table.push(IDS, table.pull(IDS))

    names = job.fresh(2) + job.spared[:1]
    job.train(load_kernels, names)
    assert job.train(work, names, replicas=3, synchronous=False, timeout=1.5) == [True, True]
