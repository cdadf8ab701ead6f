"""No wait is endless, and its error names the rank at fault."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oarlock as ol
from oarlock._util.waits import IN_TURN
from oarlock.comm.control import watchdog
from oarlock.comm.control.job import Job
from oarlock.comm.control.sockets import Endpoint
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


def test_threads_that_run_in_the_main_ones_stead_find_a_deadlock():
    def train(rank):
        ol.barrier()
        watchdog._IDLE = 1000
        threading.Thread(target=time.sleep, args=(1000,), name=IN_TURN, daemon=True).start()
        with ThreadPoolExecutor(initializer=lambda: setattr(threading.current_thread(), "name", IN_TURN)) as pool:
            error = pool.submit(ol.recv, torch.ones(1), 1 - rank).exception()
        assert "ranks 0 and 1 wait for each other" in str(error)

    succeed_by_hand(2, train, OARLOCK_TIMEOUT="40")


def test_an_idle_thread_does_not_hide_a_deadlock():
    def train(rank):
        watchdog._IDLE = 0.5
        threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()
        ol.barrier()
        with pytest.raises(ol.CommError, match="ranks 0 and 1 wait for each other"):
            ol.recv(torch.ones(1), 1 - rank)

    succeed_by_hand(2, train)


@pytest.mark.slow
@pytest.mark.parametrize("has_sent", [True, False])
def test_a_thread_that_is_busy_or_has_communicated_may_yet_end_a_wait(has_sent):
    def train(rank):
        def send_late():
            if has_sent:
                ol.send(torch.ones(1), 1, tag=1)
                time.sleep(6)
            while not has_sent and time.thread_time() < 5:
                pass
            ol.send(torch.ones(1), 1)

        watchdog._IDLE, watchdog._IDLE_WORK = 1.0, 0.1
        ol.barrier()
        if rank == 0:
            threading.Thread(target=send_late).start()
        ol.recv(x := torch.zeros(1), 1 - rank)
        if rank == 1:
            ol.send(x, 0)
        assert x == 1

    succeed_by_hand(2, train)


def test_a_rank_that_holds_the_store_does_not_keep_the_others_waiting_in_gloo():
    def train(rank):
        torch.distributed.init_process_group("gloo")
        ol.barrier()
        if rank == 1:
            with pytest.raises(RuntimeError, match="by peer"):
                torch.distributed.all_reduce(torch.ones(1))

    succeed_by_hand(2, train, GLOO_SOCKET_IFNAME="lo")


def test_ranks_with_different_secrets_do_not_join():
    def train(rank):
        os.environ["OARLOCK_SECRET"] = f"secret {rank}"
        with pytest.raises(ol.CommError, match=r"another secret|lost the store" if rank else "rank 1 was refused"):
            ol.barrier()

    succeed_by_hand(2, train)


def test_a_stranger_that_comes_and_goes_between_two_looks_is_named(monkeypatch):
    monkeypatch.setenv("OARLOCK_SECRET", "ours")
    job = Job(store := torch.distributed.HashStore(), 0, 2, "127.0.0.1")

    def first_look(key):
        del job._look_up
        monkeypatch.setenv("OARLOCK_SECRET", "theirs")
        Job(store, 1, 2, "127.0.0.1").leave(at_exit=False)
        return b""

    job._look_up = first_look
    is_connected = job.try_connect(1)
    job.leave(at_exit=False)
    assert not is_connected and "another secret" in job.exit_reason(1)


def test_what_the_store_shows_is_not_enough_to_connect(monkeypatch):
    monkeypatch.setenv("OARLOCK_SECRET", "ours")
    server, friend = Endpoint(0, 3, "127.0.0.1"), Endpoint(1, 3, "127.0.0.1")
    monkeypatch.delenv("OARLOCK_SECRET")
    stranger = Endpoint(2, 3, "127.0.0.1")
    for client in (stranger, friend):
        client.connect(0, server.peer_info, 30)
    with stranger.changed:
        assert stranger.changed.wait_for(lambda: stranger.peers[0].gone, 30)
    with server.changed:
        assert server.changed.wait_for(lambda: server.peers[1].sockets, 30) and not server.peers[2].sockets
    for endpoint in (friend, stranger, server):
        endpoint.close()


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


_ENDS_SLOWLY = """
import atexit, ctypes
atexit.register(hold := ctypes.PyDLL(None).sleep, 4)  # runs last, and holds Python's lock while Gloo gives up
import time, torch, oarlock as ol

group = ol.new_group()
group.all_reduce_(torch.ones(1))
if ol.rank():
    atexit.unregister(hold)
    group._cpu._run = lambda *_: time.sleep(4)
    group.all_reduce_(torch.ones(1))
else:
    ol.init(timeout=0.5)
    try:
        group.all_reduce_(torch.ones(1))
    except ol.CommError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_call_that_gloo_gives_up_during_the_exit_does_not_abort_it(tmp_path):
    (script := tmp_path / "script.py").write_text(_ENDS_SLOWLY)
    command = [sys.executable, "-c", "from oarlock.cli import main; main()", "run", "-n", "2", str(script)]
    environment = os.environ | {"OARLOCK_TRANSPORT": "gloo"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0 and "timed out after 0.5 s" in result.stdout, result
