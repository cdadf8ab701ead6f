"""Geo mode, against one process and against a plain model of Paddle's rule."""

import pytest
import torch

import oarlock as ol
from oarlock import rpc, sparse
from tests.sparse.common import pushes
from tests.sparse.ps.jobs import is_gone, kills, meeting
from tests.sparse.ps.test_replicas import fail_once, set_trap

IDS, DIM, LR, PERIOD = torch.arange(12), 3, 0.25, 3


@pytest.mark.parametrize("make", [sparse.SGD, sparse.Adagrad, sparse.RowwiseAdagrad])
def test_one_trainer_is_one_process(job, tmp_path, make):
    def work(servers, rank, folder=tmp_path / "geo"):
        table, seen = sparse.Table(5, make(lr=0.1), servers=servers), []
        for step, (ids, grads) in enumerate(pushes(5, count=17)):
            seen.append(rows := table.pull(torch.cat([ids, torch.tensor([1000 + step])])))
            table.push(ids, grads + rows[:-1])
            table.optimizer.lr *= 0.95
            if step == 0:
                seen += len(table), table.steps
            elif step == 4:
                table.assign(ids[:1], torch.ones(1, 5))
            elif step == 6:
                table.save(folder)
            elif step == 8:
                table = sparse.Table.load(folder, servers=servers)
            elif step == 10:
                state = {key: value.clone() for key, value in table.state_dict().items()}
            elif step == 12:
                table.load_state_dict(state)
        return seen, table.export(), table.steps

    (got,) = job.train(work, job.spared, trainers=1, geo_steps=PERIOD)
    torch.testing.assert_close(got, work(None, 0, tmp_path / "alone"))


def batch(step, rank):
    generator = torch.Generator().manual_seed(2 * step + rank)
    return torch.randperm(len(IDS), generator=generator)[:3], torch.randn(3, DIM, generator=generator)


def by_paddles_rule(first, steps):
    """Two trainers take turns. Returns what each sees after each of its steps, and the servers' rows after a flush."""
    server, latest, old = first.clone(), [first.clone(), first.clone()], [first.clone(), first.clone()]
    pushed, changed, seen = [set(), set()], [set(), set()], [[], []]
    for step in range(steps):
        for t in range(2):
            ids, targets = batch(step, t)
            latest[t][ids] -= LR * (latest[t][ids] - targets)
            pushed[t] |= set(ids.tolist())
            if (step + 1) % PERIOD == 0:
                for row in pushed[t]:
                    delta = (latest[t][row] - old[t][row]) / 2
                    old[t][row] += delta
                    server[row] += delta
                changed = [rows | pushed[t] for rows in changed]
                for row in changed[t]:
                    latest[t][row] += server[row] - old[t][row]
                    old[t][row] = server[row]
                pushed[t], changed[t] = set(), set()
            seen[t].append(latest[t].clone())
    return seen, server + sum(latest) - sum(old)


def take_turns(servers, rank, steps=14):
    table, meet, seen = sparse.Table(DIM, sparse.SGD(LR), servers=servers), meeting(servers), []
    for step in range(steps):
        for turn in range(2):
            if turn == rank:
                ids, targets = batch(step, rank)
                table.push(ids, table.pull(ids) - targets)
                seen.append(table.pull(IDS))
            meet()
    # The other trainer has differences too, and makes no call.
    rows = table.export()["weight"] if rank == 0 else None
    meet()
    return seen, rows, table.steps


def assert_follows_the_rule(results):
    seen, final = by_paddles_rule(sparse.Table(DIM).pull(IDS), 14)
    torch.testing.assert_close(results, [(seen[0], final, 28), (seen[1], None, 28)])


def test_two_trainers_follow_paddles_rule(job):
    assert_follows_the_rule(job.train(take_turns, job.spared, geo_steps=PERIOD))


def test_no_difference_is_lost_to_a_close_or_to_a_trainer_that_waits(job, tmp_path):
    def work(servers, rank):
        table, meet = sparse.Table(1, sparse.SGD(1), initial_range=0, servers=servers), meeting(servers)
        for _ in range(7):
            table.push(IDS, -torch.ones(12, 1))
            len(table) if rank else table.save(tmp_path)
        table.assign([99], torch.zeros(1, 1))
        table.push(IDS, -torch.ones(12, 1))
        if rank:
            table.close()
        meet()
        return rank or table.export()["weight"].flatten().tolist()

    assert job.train(work, job.spared, geo_steps=100) == [[16] * 12 + [0], 1]


@pytest.mark.parametrize(
    ("worker", "calls"),
    [(0, {"read_rows": 2, "write_rows": 1, "push": 2}), ("t0", {"read_rows": 6, "write_rows": 5})],
    ids=["server", "trainer"],
)
def test_no_difference_is_lost_or_doubled_by_a_full_disk_in_an_exchange(job, worker, calls):
    def work(servers, rank):
        meet, seen = meeting(servers), []
        for trap in ((method, count) for method, counts in calls.items() for count in range(counts)):
            table = sparse.Table(1, sparse.SGD(1), initial_range=0, servers=servers)
            table.push(IDS, -torch.ones(12, 1))
            if rank:
                table.flush()
            meet()
            if rank == 0:
                rpc.rpc_sync(worker or servers.names[0], fail_once, trap)
                with pytest.raises(sparse.TableFileError, match=r"has been applied.* The disk is full"):
                    table.push(IDS, -torch.ones(12, 1))
                table.flush()
                seen.append(
                    (table.pull(IDS).unique().tolist(), table.export()["weight"].unique().tolist(), table.steps)
                )
            meet()
        return seen

    assert job.train(work, job.spared, geo_steps=2)[0] == [([3], [3], 3)] * sum(calls.values())


def test_what_geo_mode_cannot_do_is_refused(job):
    def work(servers, rank):
        with pytest.raises(ol.UnsupportedError, match="cannot train with Adam"):
            sparse.Table(2, sparse.Adam(), servers=servers)
        with pytest.raises(ol.UnsupportedError, match="cannot have an accessor"):
            sparse.Table(2, sparse.SGD(), sparse.CtrAccessor(), servers=servers)
        with pytest.raises(sparse.TableError, match="geo_steps is 0"):
            sparse.Servers(servers.names, geo_steps=0)
        rows = sparse.Embedding(sparse.Table(2, sparse.SGD(), servers=servers))
        optimizer = torch.optim.SGD(rows.parameters())
        rows(IDS).sum().backward()
        with pytest.raises(ol.UnsupportedError, match="cannot be clipped"):
            torch.nn.utils.clip_grad_norm_(rows.parameters(), 1)
        optimizer.step()

    job.train(work, job.spared, geo_steps=2)


@pytest.mark.slow
@kills(1)
@pytest.mark.parametrize("trap", [("write_rows", 5, False), ("write_rows", 6, True)], ids=str)
def test_the_rule_holds_when_a_server_with_a_replica_dies_in_an_exchange(job, trap):
    def work(servers, rank):
        if rank == 0:
            rpc.rpc_sync(servers.names[0], set_trap, trap)
        results = take_turns(servers, rank)
        assert is_gone(servers.names[0])
        return results

    assert_follows_the_rule(job.train(work, job.fresh() + job.spared[:1], geo_steps=PERIOD, replicas=2))
