"""Signals: nothing communicates in a handler, and `stop_requested` stops all ranks at one step."""

import functools
import multiprocessing
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oarlock as ol
from oarlock.comm import preemption
from tests.comm.jobs import succeed_by_hand


@pytest.mark.ranks(1, 2)
def test_calls_in_a_handler_are_refused_and_the_job_goes_on(world, tmp_path):
    split = ol.shard_tensor(torch.ones(4), ol.init_mesh(tp=world), [ol.Shard(0)])
    for _ in range(2):
        ol.all_reduce(torch.ones(1))  # the next one like it takes the fast path
    calls = [
        lambda: ol.save_state_dict({"w": split}, tmp_path / "run"),
        lambda: ol.load_state_dict({}, tmp_path / "run"),
        lambda: ol.all_reduce(torch.ones(1)),
        lambda: ol.broadcast(torch.ones(1), 0),
        ol.barrier,
    ]
    if world > 1:
        calls += [split.full_tensor, lambda: ol.send(torch.ones(1), 1)]

    def handle(call, *_):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        call()

    for call in calls if ol.rank() == 0 else ():
        signal.signal(signal.SIGUSR1, handler := functools.partial(handle, call))
        assert signal.getsignal(signal.SIGUSR1) is handler
        with pytest.raises(ol.CommError, match=r"in a signal handler.*ol\.stop_requested"):
            signal.raise_signal(signal.SIGUSR1)
    assert split.sum().item() == 4 and not (tmp_path / "run").exists()


def test_a_handler_that_is_older_than_oarlock_or_loads_it(tmp_path):
    def rank(_):
        import oarlock

        assert "oarlock.comm.group" not in sys.modules
        signal.signal(signal.SIGTERM, lambda *_: oarlock.save_state_dict({"n": 1}, tmp_path))
        for _ in range(2):
            with pytest.raises(oarlock.CommError, match="save_state_dict was called in a signal handler"):
                signal.raise_signal(signal.SIGTERM)
        oarlock.save_state_dict({"n": 1}, tmp_path)

    succeed_by_hand(1, rank)


def test_a_handler_that_interrupts_a_collective_does_not_wait_for_it():
    def rank(number):
        ol.barrier()
        signal.signal(signal.SIGALRM, lambda *_: ol.barrier())
        if number == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(ol.CommError, match="barrier was called in a signal handler"):
            ol.recv(torch.ones(1), 0) if number else ol.all_reduce(torch.ones(1))

    succeed_by_hand(2, rank)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_stops_all_at_one_step(number):
    def train(rank):
        seen, answers = [], []
        signal.signal(signal.SIGTERM, lambda *_: seen.append(True))
        for step in range(5):
            if (rank, step) == (2, 3):
                signal.raise_signal(number)
                signal.raise_signal(number)  # as from a scheduler and the launcher both
            answers.append(ol.stop_requested())
        assert answers == [False, False, False, True, True]
        assert len(seen) == 2 * (rank == 2 and number == signal.SIGTERM)

    succeed_by_hand(3, train)


def test_what_stop_requested_leaves_as_it_was():
    def train(_):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with ThreadPoolExecutor() as threads, pytest.raises(ol.UnsupportedError, match="main thread"):
            threads.submit(ol.stop_requested).result()
        assert not ol.stop_requested()
        fork = multiprocessing.get_context("fork")
        ready = fork.Event()
        worker = fork.Process(target=lambda: (ready.set(), time.sleep(60)))
        worker.start()
        ready.wait()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM
        preemption._ECHO = 0.01
        signal.raise_signal(signal.SIGINT)
        assert ol.stop_requested()
        time.sleep(0.02)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    succeed_by_hand(1, train)


def test_a_traced_function_cannot_ask():
    with pytest.raises(ol.OarlockError, match="between steps"):
        ol.to_static(lambda x: x + ol.stop_requested())(torch.ones(1))
