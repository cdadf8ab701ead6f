"""Tables on real RPC workers, against the same work on a table in one process."""

import os
import signal
import threading
import time

import pytest
import torch

import oarlock as ol
from oarlock import rpc, sparse
from oarlock.sparse.ps import server
from oarlock.sparse.ps.ring import Ring
from oarlock.sparse.storage import import_export
from tests.pool import Pool, RankError, freeze
from tests.sparse.common import assert_same, pushes, trained

WORKERS = ["w0", "w1", "w2", "w3"]
ACCESSOR = sparse.CtrAccessor(embedx_threshold=2, delete_threshold=0.3, max_rows=35)


def join():
    """Pickled by name, so a worker has finished importing before a call can arrive."""
    rpc.init_rpc(f"w{os.environ['RANK']}")


def start(size):
    pool = Pool(size)
    pool.run(join)
    return pool


@pytest.fixture(scope="module")
def on():
    """Run `function(servers, index of the trainer)` on the first `trainers` workers, with the last ones as servers."""
    pools = [start(len(WORKERS))]

    def run(trainers, servers, function, **options):
        def work():
            if (rank := rpc.get_worker_info().rank) < trainers:
                return function(sparse.Servers(WORKERS[-servers:], WORKERS[:trainers], **options), rank)
            return None

        try:
            return pools[0].run(work)[:trainers]
        except RankError:
            pools[0].close()
            pools[0] = start(len(WORKERS))
            raise

    yield run
    pools[0].close()


def train(servers, rank, make, trainers=1):
    table = sparse.Table(5, make(lr=0.1), ACCESSOR if make is sparse.RowwiseAdagrad else None, servers=servers)
    pulled = []
    for step, (ids, grads) in enumerate([*pushes(5), *pushes(5, count=2, size=1)]):
        pulled.append(table.pull(ids))
        own_ids, own_grads = ids.tensor_split(trainers)[rank], grads.tensor_split(trainers)[rank]
        table.push(own_ids, own_grads, clicks=own_ids % 3 == 0)
        table.optimizer.lr *= 0.9
        if step == 3:
            table.end_day()
            pulled.append(table.shrink())
    return pulled, table.export()


@pytest.mark.parametrize("make", [sparse.Adam, sparse.RowwiseAdagrad])
@pytest.mark.parametrize(("trainers", "servers"), [(1, 1), (1, 3), (2, 2), (3, 1), (4, 4)])
def test_synchronous_training_gives_the_one_process_result(on, trainers, servers, make):
    want = train(None, 0, make)
    for got in on(trainers, servers, lambda servers, rank: train(servers, rank, make, trainers)):
        torch.testing.assert_close(got, want)


def test_a_step_is_one_request_to_each_server(on):
    def work(servers, rank):
        rows, sent, originals = sparse.Embedding(sparse.Table(4, servers=servers)), [], (rpc.rpc_async, rpc.rpc_sync)
        rpc.rpc_async = lambda to, fn, args, **kw: sent.append((to, args[1])) or originals[0](to, fn, args, **kw)
        rpc.rpc_sync = None
        try:
            torch.cat(rows([torch.arange(50), torch.arange(9)])).sum().backward()
        finally:
            rpc.rpc_async, rpc.rpc_sync = originals
        return sent, [count for count, _ in rows.table.backend.call("status")]

    ((sent, counts),) = on(1, 2, work, timeout=100)
    assert sent == [("w2", "pull"), ("w3", "pull"), ("w2", "step"), ("w3", "step")]
    assert sum(counts) == 50 and min(counts) > 10


def counting_table(servers):
    """Each weight counts the pushes of its id."""
    return sparse.Table(2, sparse.SGD(lr=1), initial_range=0, servers=servers)


def count_up(table, times, ids=64):
    for _ in range(times):
        table.push(torch.arange(ids), -torch.ones(ids, 2))


def test_asynchronous_trainers_lose_no_push_and_saves_cut_between_them(on, tmp_path):
    def work(servers, rank):
        table, saved = counting_table(servers), []
        count_up(table, 1)
        trainer = threading.Thread(target=count_up, args=(table, 99))
        trainer.start()
        while rank < 2 and (trainer.is_alive() or not saved):
            table.save(tmp_path / str(rank), incremental=True)
            copy = sparse.Table.load(tmp_path / str(rank))
            saved.append((copy.steps, copy.pull(torch.arange(64)).unique().tolist()))
        trainer.join()
        table.flush()
        ol.barrier(ol.new_group([0, 1, 2]))
        return saved, table.pull(torch.arange(64)).unique().tolist()

    for saved, final in on(3, 3, work, synchronous=False):
        assert final == [300]
        assert all(values == [steps] for steps, values in saved)


def slow_down(seconds):
    """On a server: make the next step late, first before it is applied and then after."""
    step, calls = server.ServerTable.step, []

    def late(self, *args):
        calls.append(is_first := not calls)
        time.sleep(seconds * is_first)
        result = step(self, *args)
        time.sleep(seconds * (len(calls) == 2))
        return result

    server.ServerTable.step, server.restore = late, lambda: setattr(server.ServerTable, "step", step) or len(calls)


@pytest.mark.parametrize("synchronous", [True, False])
def test_a_push_that_is_sent_again_is_applied_once(on, synchronous):
    def work(servers, rank):
        table = counting_table(servers)
        count_up(table, 1)
        table.flush()
        rpc.rpc_sync("w3", slow_down, (2.0,))
        # Only the requests are impatient, so that a loaded machine's late ping is not taken for a death.
        table.backend._timeout, ping = 0.2, Ring.expel_silent
        Ring.expel_silent = lambda self, names, timeout: ping(self, names, 60)
        count_up(table, 1)
        table.flush()
        table.backend._timeout, Ring.expel_silent = 60, ping
        time.sleep(1.5)
        count_up(table, 1)
        return table.pull(torch.arange(64)).unique().tolist(), rpc.rpc_sync("w3", lambda: server.restore())

    ((values, requests),) = on(1, 2, work, synchronous=synchronous)
    assert values == [3] and requests >= 4


def test_asynchronous_calls_do_not_wait_for_the_server(on):
    def work(servers, rank):
        rows, ids = sparse.Embedding(table := counting_table(servers)), torch.arange(6).view(2, 3)
        rows.prefetch(ids)
        table.prefetcher.wait()
        rpc.rpc_sync("w3", server.call, (table.backend._keys[0], "fence", "test"))
        rows(ids).sum().neg().backward()  # returns although the server applies nothing
        rows.prefetch(ids)
        table.prefetcher.wait()
        limits = {"w0": 0}
        rpc.rpc_sync("w3", server.call, (table.backend._keys[0], "snapshot", "test", limits, False, None))
        table.flush()
        return rows(ids).sum().item(), rows(ids).sum().item()

    assert on(1, 1, work, synchronous=False) == [(0, 12)]


def test_an_asynchronous_table_keeps_its_cap_and_shrinks_once(on):
    def work(servers, rank):
        table = sparse.Table(2, accessor=sparse.CtrAccessor(max_rows=50, delete_threshold=0), servers=servers)
        for step in range(10):
            table.push(torch.arange(20) + 20 * step + 1000 * rank, torch.ones(20, 2))
        table.flush()
        table.shrink()
        return table.export()["show"].flatten().tolist()

    for shows in on(2, 2, work, synchronous=False):
        assert 25 <= len(shows) <= 50 and shows == pytest.approx([0.98] * len(shows))


def test_a_save_loads_onto_any_number_of_servers(on, tmp_path):
    def resume(servers, rank):
        import_export.BLOCK_BYTES = 1000
        table = sparse.Table.load(tmp_path, servers=servers)
        ids, grads = pushes(5, seed=1)[0]
        table.push(*((ids[:0], grads[:0]) if rank else (ids + 1, grads)))
        if rank == 0:
            table.save(tmp_path, incremental=True)

    want = trained(accessor=ACCESSOR)
    want.save(tmp_path)
    for trainers, servers in ((1, 3), (2, 2), (2, 1)):
        on(trainers, servers, resume)
        ids, grads = pushes(5, seed=1)[0]
        want.push(ids + 1, grads)
        assert_same(sparse.Table.load(tmp_path), want)
    assert import_export.describe(tmp_path)["Saves"] == "1 whole, 3 incremental"


def test_state_dicts_travel_to_and_from_servers(on):
    def work(servers, rank):
        table = sparse.Table(5, sparse.Adam(), servers=servers)
        table.pull([rank + 99])
        table.load_state_dict(trained(seed=3).state_dict())
        return table.state_dict()

    for state in on(2, 2, work):
        torch.testing.assert_close(state, trained(seed=3).state_dict(), rtol=0, atol=0)


def test_one_trainers_fault_is_every_trainers_error(on, tmp_path):
    trained().save(tmp_path)
    next(tmp_path.glob("rows-*")).write_bytes(b"")

    def work(servers, rank):
        table, other = counting_table(servers), counting_table(servers)
        with pytest.raises(sparse.TableError, match="NaN"):
            rows = [sparse.Embedding(each)(torch.arange(4)).sum() for each in (table, other)]
            (rows[0] + rows[1] * (torch.nan if rank else 1)).backward()
        with pytest.raises(sparse.TableError, match="must be integers"):
            table.push([1.5 if rank else 1], torch.ones(1, 2))
        with pytest.raises(sparse.TableError, match="out of step"):
            table.assign([1], torch.ones(1, 2)) if rank else count_up(table, 1)
        with pytest.raises(sparse.TableError, match="optimizers differ"):
            table.optimizer.lr = 1 + rank
            count_up(table, 1)
        with pytest.raises(ol.OarlockError, match=r"rows-.*is damaged"):
            sparse.Table.load(tmp_path, servers=servers)
        table.optimizer.lr = 1
        count_up(table, 1)
        assert table.pull(torch.arange(64)).unique().tolist() == [2] and (table.steps, other.steps) == (1, 0)
        if rank:
            table.close()
        else:
            with pytest.raises(sparse.ServerError, match="'w1' has finished with the table"):
                count_up(table, 1)

    on(2, 2, work)


def test_trainers_must_make_the_same_table(on):
    def work(servers, rank):
        try:
            return sparse.Table(4 + rank, table_id=41, servers=servers).dim
        except sparse.TableError as error:
            return "same tables in the same order" in str(error)

    assert on(2, 1, work) in ([4, True], [True, 5])


def test_a_stopped_or_dead_worker_is_an_error():
    def work():
        if rpc.get_worker_info().rank:
            return
        pids = {name: rpc.rpc_sync(name, os.getpid) for name in ("w1", "w2")}
        table = counting_table(sparse.Servers(["w1"], ["w0"], timeout=60))
        count_up(table, 1)
        freeze(pids["w1"])
        table.backend._timeout = 0.3
        with pytest.raises(sparse.ServerError, match="'w1' has not answered"):
            count_up(table, 1)
        os.kill(pids["w1"], signal.SIGCONT)
        table.backend._timeout = table.backend._in_flight[0][1][0]._timeout = 60
        assert table.steps == 2 and table.pull(torch.arange(64)).unique().tolist() == [2]

        shared = counting_table(sparse.Servers(["w1"], ["w0", "w2"]))
        os.kill(pids["w2"], signal.SIGKILL)
        with pytest.raises(sparse.ServerError, match="trainer 'w2' has died"):
            count_up(shared, 1)
        os.kill(pids["w1"], signal.SIGKILL)
        for call in (lambda: table.pull([1]), lambda: count_up(table, 1), lambda: len(table)):
            with pytest.raises(sparse.ServerError, match="server 'w1' has died"):
                call()

    def after_the_others_have_answered():
        time.sleep(0 if rpc.get_worker_info().rank else 1)
        work()

    with start(3) as pool:
        pool.run(after_the_others_have_answered)


def test_servers_need_a_job():
    with pytest.raises(sparse.ServerError, match="oarlock run -n 3"):
        sparse.Table(4, servers=2)
    with pytest.raises(sparse.ServerError, match="init_rpc"):
        sparse.Table(4, servers=["ps0"])


def test_one_trainer_loads_while_a_slower_one_has_yet_to_save(on, tmp_path):
    def save_and_load(servers, rank):
        table = sparse.Table(3, servers=servers)
        rows = table.pull(torch.arange(4))
        time.sleep(rank)
        table.save(tmp_path)
        return torch.equal(sparse.Table.load(tmp_path, servers=servers).pull(torch.arange(4)), rows)

    assert on(2, 2, save_and_load) == [True, True]
