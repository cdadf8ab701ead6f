"""Workers that die, stall or leave, and the end of a job."""

import ctypes
import gc
import os
import signal
import threading
import time

import pytest
import torch

from oarlock import rpc
from oarlock.rpc import autograd, state
from oarlock.rpc.transport import link
from tests.pool import freeze
from tests.rpc.jobs import TRANSPORTS, Process, echo, eventually, free_endpoint, job, serve

both_transports = pytest.mark.parametrize("extra", TRANSPORTS.values(), ids=TRANSPORTS)

trail = []


def note(value):
    trail.append(value)


def fork_a_sleeper():
    if (child := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    return child


@both_transports
def test_a_killed_worker_fails_its_calls_and_no_others(extra):
    with job(3, extra, heartbeat_timeout=2) as (victim, survivor):
        rref = rpc.remote("w1", torch.ones, (1 << 16,))
        fetched = rref.to_here()
        # A child that outlives its parent, as a DataLoader's may, must not hide the death.
        child = rpc.rpc_sync("w1", fork_a_sleeper)
        direct = rpc.rpc_async("w1", time.sleep, (600,), timeout=30)
        relayed = rpc.rpc_async("w2", rpc.rpc_sync, ("w1", time.sleep, (600,)), timeout=30)
        threading.Timer(0.2, victim.kill).start()
        try:
            for use in (lambda: rpc.rpc_sync("w1", time.sleep, (600,), timeout=30), direct.wait, relayed.wait):
                with pytest.raises(rpc.WorkerLostError, match=r"sleep failed: worker 'w1' \(rank 1\) is gone"):
                    use()
        finally:
            os.kill(child, signal.SIGKILL)
        for use in (rref.to_here, rpc.rpc_async("w1", echo, (1,)).wait, rpc.remote("w1", list).to_here):
            with pytest.raises(rpc.WorkerLostError, match="'w1'"):
                use()
        assert rpc.rpc_sync("w2", echo, (fetched,)).sum() == 1 << 16
        rpc.shutdown(timeout=30)
        assert survivor.outcome() == "done"


def leave_abruptly(endpoint):
    rpc.init_rpc("w0", 0, 3, endpoint)
    rpc.rpc_sync("w1", echo, (1,))
    rpc.rpc_sync("w2", echo, (1,))
    os.kill(os.getpid(), signal.SIGKILL)


def test_shutdown_returns_when_rank_0_is_killed():
    endpoint = free_endpoint()
    with (
        Process(leave_abruptly, endpoint),
        Process(serve, "w1", 1, 3, endpoint) as one,
        Process(serve, "w2", 2, 3, endpoint) as two,
    ):
        assert one.outcome() == two.outcome() == "done"


def die_in_backward(x):
    y = x * 2
    y.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    return y


def test_a_death_in_backward_is_an_error_everywhere():
    with job(3) as (_, survivor):
        with autograd.context() as context_id:
            hidden = rpc.rpc_sync("w2", torch.sin, (torch.ones(2, requires_grad=True),))
            loss = rpc.rpc_sync("w1", die_in_backward, (hidden,)).sum()
            with pytest.raises(rpc.WorkerLostError, match="'w1'"):
                autograd.backward(context_id, [loss])
        rpc.shutdown(timeout=30)
        assert survivor.outcome() == "done"


def test_a_stopped_worker_times_out_and_comes_back():
    with job(2) as (other,):
        freeze(other.pid)
        with pytest.raises(TimeoutError, match="echo on worker 'w1'"):
            rpc.rpc_sync("w1", echo, (bytes(8 << 20),), timeout=0.2)  # more than the socket holds
        os.kill(other.pid, signal.SIGCONT)
        assert rpc.rpc_sync("w1", len, (bytes(8 << 20),)) == 8 << 20


@pytest.mark.parametrize("has_call", [False, True])
def test_shutdown_gives_up_a_frozen_worker_and_names_it(has_call):
    with job(3, heartbeat_timeout=0.5) as (frozen, other):
        rpc.rpc_sync("w2", echo, (1,))  # it has joined, for which it needed w1
        freeze(frozen.pid)
        if has_call:
            rpc.remote("w1", list)
        with pytest.raises(rpc.WorkerLostError, match=r"'w1'.*frozen"):
            rpc.shutdown()
        assert not rpc.is_initialized() and "'w1'" in other.outcome()


def test_between_hosts_a_stopped_worker_is_lost_and_a_busy_one_is_not():
    with job(2, TRANSPORTS["tcp"], heartbeat_timeout=0.7) as (other,):
        held = rpc.rpc_async("w1", hold_the_interpreter, (2,))
        assert rpc.rpc_sync("w1", len, (bytes(24 << 20),)) == 24 << 20  # more than the socket holds
        assert held.wait() == 0
        freeze(other.pid)
        with pytest.raises(rpc.WorkerLostError, match=r"'w1'.*silent for 0.7 s"):
            rpc.rpc_sync("w1", echo, (1,), timeout=30)
        os.kill(other.pid, signal.SIGCONT)
        assert other.outcome() == "done"


def test_shutdown_waits_for_a_worker_that_is_only_busy():
    with job(2, heartbeat_timeout=0.1) as (other,):
        held = rpc.rpc_async("w1", hold_the_interpreter)
        rpc.shutdown()
        assert (held.wait(), other.outcome()) == (0, "done")


def hold_the_interpreter(seconds=1):
    return ctypes.PyDLL(None).sleep(seconds)


def hop(left):
    """Nobody waits for this: each call outlives the one that made it, and its caller's timeout."""
    time.sleep(0.03)
    rank = rpc.get_worker_info().rank
    rpc.rpc_async(3 - rank, hop, (left - 1,), timeout=0.001) if left else rpc.rpc_async("w0", note, ("end",))


@both_transports
def test_shutdown_waits_for_work_that_work_spawns(extra):
    trail.clear()
    with job(3, extra) as others:
        rpc.rpc_async("w1", hop, (8,), timeout=0.001)
        rpc.rpc_async("w2", time.sleep, (0.1,)).then(lambda _: rpc.rpc_async("w0", note, ("callback",)))
        rpc.shutdown()
        assert sorted(trail) == ["callback", "end"]
        assert [other.outcome() for other in others] == ["done", "done"]


def test_shutdown_that_does_not_wait():
    with job(2):
        with pytest.raises(rpc.RpcError, match="would wait for itself"):
            rpc.rpc_sync("w0", rpc.shutdown)
        future, rref = rpc.rpc_async("w1", time.sleep, (600,)), rpc.remote("w1", list)
        with pytest.raises(TimeoutError, match="had not ended"):
            rpc.shutdown(timeout=0.1)
        with pytest.raises(rpc.WorkerLostError, match="shut down in this process"):
            future.wait()
    with job(1), pytest.raises(rpc.RpcError, match="job that has been shut down"):
        rref.to_here()


@both_transports
def test_the_size_limit(extra):
    with job(3, extra, max_message_bytes=1 << 20):
        with pytest.raises(ValueError, match=r"argument of echo.*past the limit of 1,048,576.*max_message_bytes"):
            rpc.rpc_async("w1", echo, (torch.zeros(1).expand(1 << 40),))
        with pytest.raises(ValueError, match=r"result of zeros.*past the limit"):
            rpc.rpc_sync("w1", torch.zeros, (1 << 20,))
        with pytest.raises(rpc.RpcError, match="xxx"):
            rpc.rpc_sync("w1", lambda: {}["x" * (2 << 20)])
        assert rpc.rpc_sync("w1", torch.ones, (1000,)).sum() == 1000
        # A sender that skips its own check is cut off before anything is allocated.
        state.agent().connections.links[1]._write([link.HEADER.pack(link.PART, 0, 0, 0, 1 << 60)])
        eventually(lambda: rpc.rpc_sync("w2", rpc.rpc_sync, ("w1", why_lost, (0,))))
        assert "more than max_message_bytes" in rpc.rpc_sync("w2", rpc.rpc_sync, ("w1", why_lost, (0,)))
        with pytest.raises(rpc.WorkerLostError, match="'w1'"):
            rpc.rpc_sync("w1", echo, (1,))


def why_lost(rank):
    return state.agent().connections.links[rank].lost


def test_a_job_leaves_no_threads_or_descriptors():
    def usage():
        gc.collect()
        names = [thread.name for thread in threading.enumerate()]
        kinds = ("oarlock-rpc", "oarlock-rpc-timer", "oarlock-rpc-heartbeat")
        return len(os.listdir("/proc/self/fd")), sum(map(names.count, kinds))

    def run(size, extra):
        with job(size, extra):
            assert rpc.rpc_async(size - 1, echo, (torch.ones(1 << 16),)).wait().sum() == 1 << 16
            rpc.shutdown()

    run(2, TRANSPORTS["tcp"])  # the store and the fork server keep descriptors from their first use
    before = usage()
    for size in (1, 1, 2):
        run(size, TRANSPORTS["tcp"])
    assert all(now <= then for now, then in zip(usage(), before, strict=True))
