"""Calls, their errors and their timeouts, and that no pattern of them deadlocks."""

import dataclasses
import errno
import functools
import gc
import json
import pickle
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from oarlock import rpc
from oarlock.rpc.transport import link
from tests.rpc.jobs import echo, eventually, resident_bytes

pytestmark = pytest.mark.usefixtures("workers")

gate = threading.Event()
waiting = []


def whoami():
    return rpc.get_current_worker_info().name


def close_gate():
    gate.clear()
    waiting.clear()


def open_gate():
    gate.set()


def at_gate(*_):
    waiting.append(None)
    return gate.wait(120)


def count_waiting():
    return len(waiting)


def ask_aside(to, fn):
    """Call from inside a call, which has threads of its own and so gets past a full pool."""
    return rpc.rpc_sync("w2", rpc.rpc_sync, (to, fn))


def test_workers_are_found_by_name_rank_or_info(workers):
    infos = rpc.get_all_worker_infos()
    assert [(info.name, info.id, info.rank, info.ip) for info in infos] == [
        (f"w{rank}", rank, rank, "127.0.0.1") for rank in range(3)
    ]
    assert all(bool(info.port) == (workers == "tcp") for info in infos)
    assert rpc.get_worker_info() == rpc.get_current_worker_info() == infos[0]
    assert rpc.rpc_sync(1, rpc.get_all_worker_infos) == infos
    for to in ("w2", 2, np.int64(2), rpc.get_worker_info("w2")):
        assert rpc.rpc_sync(to, whoami) == "w2"
    assert rpc.rpc_sync("w0", func=whoami) == rpc.rpc_async(to=0, fn=whoami).wait() == "w0"


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (("w9", whoami), ValueError, r"Unknown worker 'w9'. The workers are 'w0' \(rank 0\)"),
        ((-1, whoami), ValueError, "Unknown worker -1"),
        ((1.0, whoami), TypeError, "name, its rank or its WorkerInfo"),
        ((1, "whoami"), TypeError, "must be callable"),
        ((1, echo, torch.ones(2)), TypeError, r"args=\(x,\)"),
        ((1, echo, (), [1]), TypeError, "kwargs must be a dict"),
        ((1, whoami, (), {}, float("nan")), ValueError, "timeout must be"),
    ],
)
def test_bad_calls_fail_at_once(arguments, kind, message):
    for call in (rpc.rpc_sync, rpc.rpc_async, rpc.remote):
        with pytest.raises(kind, match=message):
            call(*arguments)


def test_futures_are_pytorchs():
    future = rpc.rpc_async("w1", torch.add, (torch.ones(2), 1))
    assert isinstance(future, torch.futures.Future)
    assert future.then(lambda done: rpc.rpc_sync("w2", torch.neg, (done.value(),))).wait().tolist() == [-2, -2]
    assert [done.wait() for done in torch.futures.collect_all([rpc.rpc_async(1, whoami)]).wait()] == ["w1"]
    failed = rpc.rpc_async("w1", {}.pop, ("key",))
    for use in (failed.wait, failed.value, failed.then(lambda done: done.wait()).wait):
        with pytest.raises(KeyError, match="key"):
            use()
    with pytest.raises(KeyError, match="key"):
        torch.futures.wait_all([future, failed])


class OutOfStock(Exception):
    def __init__(self, item, *, left):
        super().__init__(f"only {left} of {item}")
        self.left, self.lock = left, threading.Lock()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    left: int

    def __str__(self):
        return f"{self.left} left"


class Final(Exception):
    def __init_subclass__(cls):
        raise TypeError("no subclasses")


def fail(make):
    raise make()


def raised(call):
    with pytest.raises(Exception) as caught:
        call()
    return caught.value


@pytest.mark.parametrize(
    ("make", "is_exact"),
    [
        (lambda: KeyError("missing"), True),
        (lambda: KeyError(7), True),
        (lambda: ValueError("bad", 2.5), True),
        (lambda: OutOfStock("oars", left=3), True),
        (lambda: FileNotFoundError(errno.ENOENT, "no such file", "a.txt"), True),
        (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), True),
        (lambda: json.JSONDecodeError("bad", "{", 1), True),
        (lambda: AssertionError(), False),
        (lambda: Frozen(3), False),
        (lambda: np.exceptions.AxisError(3, 2), False),
        (lambda: StopIteration([1]), False),
    ],
)
def test_an_exception_keeps_its_type_and_attributes_and_prints_its_traceback(make, is_exact):
    want = make()
    for call in (
        lambda: rpc.rpc_sync("w1", fail, (make,)),
        rpc.rpc_async("w2", rpc.rpc_sync, (1, fail, (make,))).then(lambda done: done.wait()).wait,
        rpc.remote("w1", fail, (make,)).to_here,
    ):
        got = raised(call)
        assert isinstance(got, type(want))
        assert (got.__class__, type(got).__name__, got.args) == (type(want), type(want).__name__, want.args)
        assert type(got) is type(want) or not is_exact
        for name in ("left", "errno", "filename", "reason", "lineno", "axis", "value"):
            assert f"{getattr(got, name, None)}" == f"{getattr(want, name, None)}"
        assert str(got).startswith(str(want).removesuffix(")"))
        for text in (str(got), "".join(traceback.format_exception(got))):
            assert text.count("Raised by fail on worker 'w1':\nTraceback") == text.count("raise make()") == 1


def test_unusual_exceptions_print_their_traceback_too():
    group = raised(lambda: rpc.rpc_sync(1, fail, (lambda: ExceptionGroup("both", [KeyError(1), ValueError(2)]),)))
    assert [type(member) for member in group.exceptions] == [KeyError, ValueError]
    assert "raise make()" in str(group)
    for make in (Final, lambda: SyntaxError("bad", ("a.py", 1, 1, "?"))):
        got = raised(lambda make=make: rpc.rpc_sync(2, rpc.rpc_sync, (1, fail, (make,))))
        assert isinstance(got, type(make()))
        assert "".join(traceback.format_exception(got)).count("raise make()") == 1


def test_a_remote_exception_can_be_pickled():
    for make in (lambda: KeyError("missing"), AssertionError):
        copy = pickle.loads(pickle.dumps(raised(lambda make=make: rpc.rpc_sync(1, fail, (make,)))))
        assert (copy.__class__, copy.args) == (type(make()), make().args)


class ExitsWhenLoaded:
    def __reduce__(self):
        return sys.exit, (3,)


def test_exit_in_a_callback_or_a_result_fails_the_future():
    futures = [rpc.rpc_async("w1", whoami).then(lambda _: sys.exit(3)), rpc.rpc_async("w1", ExitsWhenLoaded)]
    for future in futures:
        eventually(future.done)
        with pytest.raises(rpc.RpcError, match=r"SystemExit\(3\) was raised"):
            future.wait()


def test_exit_in_a_call_ends_neither_worker():
    with pytest.raises(rpc.RpcError, match=r"SystemExit\(3\) was raised by exit on worker 'w1'"):
        rpc.rpc_sync("w1", sys.exit, (3,))
    assert rpc.rpc_sync("w1", whoami) == "w1"


def test_a_timeout_leaves_the_worker_usable():
    rpc.rpc_sync("w1", close_gate)
    message = r"at_gate on worker 'w1' timed out after 0.1 s.*may still run"
    with pytest.raises(TimeoutError, match=message):
        rpc.rpc_sync("w1", at_gate, timeout=0.1)
    with pytest.raises(TimeoutError, match=message):
        rpc.rpc_async("w1", at_gate, timeout=0.1).wait()
    rpc.rpc_sync("w1", open_gate)
    assert [rpc.rpc_sync("w1", echo, (n,)) for n in range(20)] == list(range(20))


def bounce(depth, how):
    if depth == 0:
        return 0
    to = 1 - rpc.get_worker_info().rank
    if how == "sync":
        return 1 + rpc.rpc_sync(to, bounce, (depth - 1, how))
    return 1 + torch.futures.wait_all([rpc.rpc_async(to, bounce, (depth - 1, how))])[0]


@pytest.mark.parametrize("how", ["sync", "wait_all"])
def test_two_workers_call_each_other_deeper_than_their_pools(how):
    futures = [rpc.rpc_async(n % 2, bounce, (12, how)) for n in range(10)]
    assert torch.futures.wait_all(futures) == [12] * 10


def test_many_threads_get_their_own_answers():
    def calls(seed):
        sizes = [(seed * 7919 + n * 4001) % 20_000 + 1 for n in range(60)]
        return all(rpc.rpc_sync(n % 3, echo, (torch.full((n,), seed),)).sum() == n * seed for n in sizes)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(calls, range(8)))


def test_the_pool_runs_as_many_calls_at_once_as_it_has_threads():
    rpc.rpc_sync("w1", close_gate)
    futures = [rpc.rpc_async("w1", at_gate) for _ in range(10)]
    eventually(lambda: ask_aside("w1", count_waiting) >= 4)
    time.sleep(0.1)
    assert ask_aside("w1", count_waiting) == 4
    ask_aside("w1", open_gate)
    assert all(torch.futures.wait_all(futures))


batch = []
batch_lock = threading.Lock()


@rpc.functions.async_execution
def join_batch(size, x):
    future = torch.futures.Future()
    with batch_lock:
        batch.append((future, x))
        full = [batch.pop() for _ in range(size)] if len(batch) == size else []
    total = sum(x for _, x in full)
    for each, x in full:
        each.set_result(total + x)
    return future


def test_pending_async_execution_calls_hold_no_thread(workers):
    size = link.WINDOW // link.OVERHEAD + 500 if workers == "direct" else 1000  # more than a caller may have queued
    futures = [rpc.rpc_async("w1", join_batch, (size, n)) for n in range(size)]
    assert torch.futures.wait_all(futures) == [sum(range(size)) + n for n in range(size)]


class Relay:
    @staticmethod
    @rpc.functions.async_execution
    def forward(to, fn, *args):
        return rpc.rpc_async(to, fn, args).then(lambda done: done.wait() + 1)

    @rpc.functions.async_execution
    def broken(self):
        return 3


def test_async_execution_chains_and_fails_clearly():
    assert rpc.rpc_sync("w1", Relay.forward, ("w2", echo, 1)) == 2
    assert rpc.remote("w1", functools.partial(Relay.forward, "w2"), (echo, 2)).to_here() == 3
    reshard_to = rpc.remote("w1", Relay)
    assert reshard_to.rpc_sync().forward("w2", echo, 3) == reshard_to.remote().forward("w0", echo, 3).to_here() == 4
    with pytest.raises(ZeroDivisionError):
        rpc.rpc_sync("w1", Relay.forward, ("w2", divmod, 1, 0))
    with pytest.raises(TypeError, match=r"Relay.broken is marked async_execution.*returned int"):
        reshard_to.rpc_sync().broken()


def test_a_fast_caller_is_slowed():
    rpc.rpc_sync("w1", close_gate)
    megabyte, futures = torch.zeros(1 << 18), [rpc.rpc_async("w1", at_gate) for _ in range(4)]
    with pytest.raises(TimeoutError, match="without being sent: worker 'w1'"):
        for _ in range(1000):
            futures.append(rpc.rpc_async("w1", at_gate, (megabyte,), timeout=0.5))
    assert len(futures) - 4 <= link.WINDOW >> 20
    ask_aside("w1", open_gate)
    assert all(torch.futures.wait_all([rpc.rpc_async("w1", at_gate, (megabyte,)) for _ in range(40)]))


def memory():
    gc.collect()  # which also empties the free lists
    return resident_bytes(), sys.getallocatedblocks()


@pytest.mark.parametrize("count", [15_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_is_flat_over_many_calls(workers, count):
    def calls(count):
        for _ in range(count // 500):
            torch.futures.wait_all([rpc.rpc_async("w1", echo, (x,)) for _ in range(450)])
            for _ in range(50):
                rpc.rpc_sync("w1", echo, ([x],))
        return np.array([memory(), rpc.rpc_sync("w1", memory)])

    x, count = torch.ones(4), count if workers == "direct" else count // 10
    before = calls(2000)
    nbytes, objects = (calls(count) - before).max(axis=0)
    assert nbytes < 3 << 20
    assert objects < 1000
