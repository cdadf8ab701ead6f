"""No wait is endless, and its error names the rank at fault."""

import os
import re
import signal
import sys
import threading
import time

import pytest
import torch

import oarlock as ol
from tests.comm.jobs import by_hand, here, succeed_by_hand

both_transports = pytest.mark.parametrize("transport", ["shm", "gloo"])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ValueError("bad batch")


@both_transports
@pytest.mark.parametrize(
    ("culprit", "end", "message"),
    [
        (0, die, "rank 0 died"),
        (2, fail, "rank 2 raised ValueError: bad batch"),
        (0, sys.exit, "rank 0 exited without making this call"),
    ],
)
def test_the_others_name_a_rank_that_ends(transport, culprit, end, message):
    def train(rank):
        ol.all_reduce(torch.ones(3))
        if rank == culprit:
            end()
        ol.all_reduce(torch.ones(3))

    for rank, outcome in enumerate(by_hand(3, train, OARLOCK_TRANSPORT=transport)):
        if rank != culprit:
            assert outcome.status == 1 and message in outcome.output, outcome.output
            assert "was waiting in all_reduce(float32[3], sum) at " in outcome.output


@both_transports
def test_a_death_in_the_middle_of_a_transfer(transport):
    def train(rank):
        x = torch.zeros(4 << 20)
        ol.all_reduce(x)
        if rank == 1:
            threading.Timer(0.1, die).start()
        while True:
            ol.all_reduce(x)

    first, _, *others = by_hand(4, train, OARLOCK_TRANSPORT=transport)
    for outcome in (first, *others):
        assert outcome.status == 1 and "rank 1 died" in outcome.output, outcome.output


def test_news_crosses_groups_and_reaches_a_rank_that_never_connected():
    def train(rank):
        ol.init()
        if rank == 2:
            fail()
        ol.barrier(ol.new_group([1, 2] if rank == 1 else [0, 1]))

    for outcome in by_hand(3, train)[:2]:
        assert outcome.status == 1 and "rank 2 raised ValueError: bad batch" in outcome.output, outcome.output


def test_a_forked_child_neither_communicates_nor_hides_its_parents_death():
    def train(rank):
        ol.broadcast(watcher := torch.tensor(os.getpid()), 0)
        if rank == 1:
            done, finish = os.pipe()
            if not os.fork():
                with pytest.raises(ol.CommError, match="forked child"):
                    ol.all_reduce(torch.ones(1))
                os.write(finish, b"!")
                while os.path.exists(f"/proc/{watcher.item()}"):
                    time.sleep(0.05)
                os._exit(0)
            os.close(finish)
            assert os.read(done, 1) == b"!"
            die()
        ol.recv(torch.ones(1), 1)

    first, second = by_hand(2, train)
    assert "rank 1 died" in first.output and second.status == -signal.SIGKILL


@both_transports
def test_a_long_wait_is_reported_and_then_ended(transport):
    def train(rank):
        ol.init(timeout=60)
        ol.barrier()
        if rank == 0:
            ol.init(timeout=1)
            started = time.process_time()
            with pytest.raises(ol.CommError, match="timed out after 1 s waiting for rank 1"):
                ol.all_reduce(torch.ones(2))
            assert time.process_time() - started < 0.5  # processor time: it slept
            with pytest.raises(ol.CommError, match="earlier failure: timed out"):
                ol.barrier()
            ol.send(torch.ones(1), 1, ol.new_group())
        else:
            ol.recv(torch.ones(1), 0, ol.new_group())
            with pytest.raises(ol.CommError, match="rank 0 gave up: timed out"):
                for _ in range(2):
                    ol.all_reduce(torch.ones(2))

    output = succeed_by_hand(2, train, OARLOCK_TRANSPORT=transport, OARLOCK_NOTICE="0.3")[0]
    assert re.search(r"rank 0 has waited \d+ s in all_reduce\(float32\[2\], sum\) at \S+:\d+ for rank 1", output)


def test_ranks_that_wait_for_each_other_in_different_groups():
    def train(rank):
        ol.barrier()
        with pytest.raises(ol.CommError, match="ranks 0, 1 and 2 wait for each other") as raised:
            if rank == 2:
                ol.recv(torch.ones(1), 0)
            else:
                ol.all_reduce(torch.ones(1), group=ol.new_group([rank, rank + 1]))
        assert f"rank 1: all_reduce(float32[1], sum) at {here()}" in str(raised.value)
        assert f"rank 2: recv(float32[1], src=0) at {here()}" in str(raised.value)

    succeed_by_hand(3, train)


@both_transports
def test_ctrl_c_interrupts_a_wait(transport):
    def train(rank):
        side = ol.new_group()
        ol.barrier()
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        ol.barrier(side if rank else None)

    assert "rank 0 raised KeyboardInterrupt" in by_hand(2, train, OARLOCK_TRANSPORT=transport)[1].output


@both_transports
def test_ranks_may_finish_at_different_times(transport):
    def train(rank):
        x = torch.full((500_000,), float(rank))
        ol.broadcast(x, 0)
        if rank == 0:
            ol.send(x + 1, 1)
            return
        time.sleep(0.3)
        if rank == 1:
            ol.recv(x, 0)
        ol.all_reduce(x, group=ol.new_group([1, 2]))  # formed through the store of a rank 0 that has finished
        assert (x == 1).all()

    assert succeed_by_hand(3, train, OARLOCK_TRANSPORT=transport) == ["", "", ""]
