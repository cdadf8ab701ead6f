"""References: their methods, passing them on, and freeing."""

import copy
import gc
import pickle
import queue
import random
import threading
import time
import weakref

import pytest
import torch

from oarlock import rpc
from oarlock.rpc import state
from oarlock.rpc.runtime.refcounts import Handle, RefCounter
from tests.rpc.jobs import echo, eventually, resident_bytes

pytestmark = pytest.mark.usefixtures("workers")

alive = weakref.WeakSet()
shelf = []
gate = threading.Event()


class Counter:
    def __init__(self, start=0):
        self.count = start
        alive.add(self)

    def add(self, amount, *, times=1):
        self.count += amount * times
        return self.count

    def __call__(self):
        return self.count


def census():
    return len(alive), len(state.agent().refcounts.owned)


def nothing_is_left():
    return all(rpc.rpc_sync(rank, census) == (0, 0) for rank in range(3))


def shelve(*rrefs):
    shelf[:] = rrefs


def after_gate():
    gate.wait(120)
    gate.clear()
    return Counter(7)


def open_gate():
    gate.set()


@pytest.fixture(autouse=True)
def everything_is_freed(workers):
    yield
    gc.collect()
    eventually(nothing_is_left, 20)


def test_methods_and_proxies():
    rref = rpc.remote("w1", Counter, kwargs={"start": 1})
    assert (rref.owner(), rref.owner_name(), rref.is_owner()) == (rpc.get_worker_info("w1"), "w1", False)
    assert rref.rpc_sync().add(2, times=2) == 5
    assert rref.rpc_async().add(1).wait() == 6
    result = rref.remote().add(1)
    assert (result.to_here(), result.owner_name(), rref.to_here().count, rref.rpc_sync()()) == (7, "w1", 7, 7)
    assert rpc.rpc_sync("w1", lambda r: (r.is_owner(), r.local_value().count), (rref,)) == (True, 7)
    assert copy.deepcopy([rref])[0].rpc_sync().add(0) == 7
    with pytest.raises(rpc.RpcError, match="only on the RRef's owner, worker 'w1'"):
        rref.local_value()
    with pytest.raises(AttributeError, match="subtract"):
        rref.rpc_sync().subtract(1)
    with pytest.raises(TypeError, match="only as part of a call"):
        pickle.dumps(rref)


def test_a_local_value_is_shared_by_reference():
    counter = Counter()
    rref = rpc.RRef(counter)
    assert rref.local_value() is rref.to_here() is counter
    assert rpc.rpc_sync("w1", lambda r: r.rpc_sync().add(3), (rref,)) == counter.count == 3
    assert rpc.remote("w0", Counter, (4,)).local_value().count == 4
    assert rpc.rpc_sync("w1", lambda: rpc.RRef(Counter(5))).to_here().count == 5


def test_a_third_worker_waits_for_the_value_and_keeps_it_alive():
    rref = rpc.remote("w1", after_gate)
    uses = [rpc.rpc_async("w2", use, (rref,)) for use in (lambda r: r.to_here().count, lambda r: r.rpc_sync()()) * 5]
    rpc.rpc_sync("w2", shelve, (rref,))
    del rref
    rpc.rpc_sync("w1", open_gate)
    assert torch.futures.wait_all(uses) == [7] * 10
    time.sleep(0.2)
    assert rpc.rpc_sync("w1", census) == (1, 1)
    assert rpc.rpc_sync("w2", first_on_shelf).rpc_sync().add(1) == 8
    rpc.rpc_sync("w2", shelve)


def first_on_shelf():
    return shelf[0]


def test_an_error_in_the_making_reaches_every_use():
    rref = rpc.remote("w1", {}.pop, ("key",))
    for use in (rref.to_here, rref.rpc_sync().anything, rref.remote().anything().to_here):
        with pytest.raises(KeyError, match="key"):
            use()
    for rank in (1, 2):
        with pytest.raises(KeyError, match="key"):
            rpc.rpc_sync(rank, lambda r: r.to_here(), (rref,))


def test_timeouts():
    rref = rpc.remote("w1", after_gate)
    with pytest.raises(TimeoutError, match=r"to_here on worker 'w1'"):
        rref.to_here(timeout=0.05)
    with pytest.raises(TimeoutError, match="not ready"):
        rpc.rpc_sync("w1", lambda r: r.to_here(0.05), (rref,))
    rpc.rpc_sync("w1", open_gate)
    assert rref.to_here().count == 7
    with pytest.raises(TimeoutError, match="after_gate on worker 'w1'"):
        rpc.remote("w1", after_gate, timeout=0.05).to_here()
    rpc.rpc_sync("w1", open_gate)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_references_in_failed_and_late_messages_are_freed():
    rref = rpc.remote("w1", Counter)
    with pytest.raises(TypeError, match="lock"):
        rpc.rpc_sync("w2", echo, ([rref, threading.Lock()],))
    with pytest.raises(ValueError, match="no number"):
        rpc.remote("w2", echo, ([Unloadable(), rref],)).to_here()
    with pytest.raises(TimeoutError):
        rpc.rpc_sync("w2", lambda r: after_gate() and r, (rref,), timeout=0.05)
    rpc.rpc_sync("w2", open_gate)
    failed = rpc.rpc_async("w2", lambda r: 1 / 0, (rref,))
    with pytest.raises(ZeroDivisionError):
        failed.wait()
    with pytest.raises(ZeroDivisionError):
        torch.futures.wait_all([failed])


def test_memory_is_flat_over_dropped_references(workers):
    def drop(count):
        for _ in range(count // 100):
            rrefs = [rpc.remote("w1", torch.ones, (2000,)) for _ in range(100)]
            assert rrefs[-1].to_here().sum() == 2000
        del rrefs
        eventually(nothing_is_left)
        return torch.tensor([resident_bytes(), rpc.rpc_sync("w1", resident_bytes)])

    before = drop(1000)
    assert (drop(10_000 if workers == "direct" else 500) - before).max() < 8 << 20


def test_the_count_is_right_in_any_order_of_news():
    chance = random.Random(0)
    for _ in range(200):
        refcounts = RefCounter(0)
        held, drops = [refcounts.new_handle(0)], []
        key = held[0].key
        refcounts.entry(key)
        while held or drops:
            assert key in refcounts.owned
            move = chance.random()
            if held and move < 0.3:
                index = chance.randrange(len(held))
                refcounts.count_sent([held[index]])
                held.append(Handle(refcounts, 0, key, held[index].generation + 1))
            elif held and move < 0.7:
                del held[chance.randrange(len(held))]
                drops += refcounts.take_dropped()[0]
            elif drops:
                refcounts.apply_drops([drops.pop(chance.randrange(len(drops)))])
        assert not refcounts.owned


def test_two_threads_can_take_the_dropped_handles_at_once():
    class Contested(queue.SimpleQueue):
        def qsize(self):
            return super().qsize() + 1  # as if another thread took one just after it was counted

    refcounts, taken = RefCounter(0), []
    refcounts.dropped = Contested()
    key = refcounts.new_handle(1).key
    threading.Thread(target=lambda: taken.append(refcounts.take_dropped()), daemon=True).start()
    eventually(lambda: taken, 20)
    assert taken == [{1: [(key, 0, 0)]}]
