"""Servers that are killed or frozen while they have replicas, against a run that had no fault."""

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
from tests.sparse.ps.jobs import Job, die, is_gone, kill, meeting

ACCESSOR = sparse.CtrAccessor(embedx_threshold=2, delete_threshold=0.3, max_rows=35)
EXACT = {"rtol": 0, "atol": 0}
IDS = torch.arange(64)


@pytest.fixture(scope="module")
def job():
    with Job(2, 4) as job:
        job.spared = job.fresh()
        yield job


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


def test_a_server_dies_in_the_middle_of_a_save(job, tmp_path):
    names = job.fresh() + job.spared
    want = job.train(lambda servers, rank: day(servers, rank, tmp_path / "want"), names)
    assert_survives(job, names, tmp_path, want, trap=("read_snapshot", 3, True))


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

    assert job.train(work, job.fresh() + job.spared, replicas=2, synchronous=False) == [([80], 80, True)] * 2


def fail_once():
    push = LocalTable.push

    def full_disk(*args):
        LocalTable.push = push
        raise sparse.TableFileError("The disk is full.")

    LocalTable.push = full_disk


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

    job.train(work, job.fresh() + job.spared, replicas=2)


@pytest.mark.parametrize(("count", "replicas"), [(1, 2), (0, 2), (2, 3), (2, 0), (2, 1.5), (2, True)])
def test_replicas_must_fit_the_servers(count, replicas):
    with pytest.raises(sparse.TableError, match="replicas"):
        sparse.start_servers(count, replicas=replicas)


TRAPS = [
    ("pull", 5, True),
    ("push", 4, False),
    ("push", 7, True),
    ("begin_snapshot", 1, True),
    ("candidates", 1, True),
    ("evict", 1, True),
    ("load_rows", 3, True),
    ("finish_load", 1, False),
]


@pytest.mark.slow
def test_servers_killed_at_chosen_and_random_moments(tmp_path):
    rounds = 3
    with Job(2, 2 + len(TRAPS) + rounds) as job:
        spared = job.fresh(2)
        job.train(lambda servers, rank: day(servers, rank, tmp_path / "warm"), spared)
        start = time.monotonic()
        want = job.train(lambda servers, rank: day(servers, rank, tmp_path / "want"), spared)
        seconds, generator = time.monotonic() - start, random.Random(0)
        for n, trap in enumerate(TRAPS):
            assert_survives(job, job.fresh() + spared[: 1 + n % 2], tmp_path / f"trap{n}", want, trap=trap)
        for n in range(rounds):
            after = generator.uniform(0, 2 * seconds)
            assert_survives(job, job.fresh() + spared[: 1 + n % 2], tmp_path / f"random{n}", want, after=after)


@pytest.mark.slow
def test_three_replicas_outlive_a_frozen_server_and_a_dead_one(tmp_path):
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

    with Job(2, 3) as job:
        names = job.fresh(3)
        job.train(lambda servers, rank: day(servers, rank, tmp_path), names, replicas=3)  # loads the kernels
        assert job.train(work, names, replicas=3, synchronous=False, timeout=1.5) == [True, True]
