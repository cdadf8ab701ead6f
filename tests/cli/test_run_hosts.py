"""Who may join a job across hosts. A host is a launcher on loopback, or a thread that stands for one."""

import os
import secrets
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import oarlock as ol
from oarlock._util import secret
from oarlock.cli import run_hosts
from tests.cli.launchers import finish
from tests.comm.jobs import by_hand
from tests.comm.test_launchers import srun
from tests.ports import free_port

REPORT = "import os; print(os.environ['PYTHONHASHSEED'], hash('layer'), os.environ['OARLOCK_SECRET'])"


def host(number, port):
    return f"--nnodes=2 --node-rank={number} --master-addr=127.0.0.1 --master-port={port} job.py".split()


def test_a_stranger_is_refused_and_the_right_host_then_joins(start, tmp_path):
    port = free_port()
    first = start(REPORT, *host(0, port), PYTHONHASHSEED="7")
    status, out, err = finish(start(REPORT, *host(1, port), OARLOCK_SECRET="another"))
    assert (status, out) == (1, "") and "the first holds another secret" in err
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))
    (by_itself,) = by_hand(1, lambda _: join_as_rank_one(port))
    assert "rank 1 was refused" in by_itself.output
    second, first = finish(start(REPORT, *host(1, port), PYTHONHASHSEED="8")), finish(first)
    assert (first[0], second[0]) == (0, 0) and first[1] == second[1], (first, second)
    seed, _, shared = first[1].split()
    assert seed == "7" and shared == (tmp_path / ".oarlock" / "secret").read_text().strip()
    assert "refused a launcher that claims --node-rank 1" in first[2]


def join_as_rank_one(port):
    os.environ.update(RANK="1", WORLD_SIZE="2", MASTER_PORT=str(port))
    ol.init()


@pytest.mark.slow
@pytest.mark.parametrize("held", [("one", "one"), ("one", "two")])
def test_a_dynamic_rendezvous_asks_for_the_secret_too(start, held):
    source = "import oarlock; oarlock.barrier(); print(hash('layer'))"
    words = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "job.py"]
    launchers = [start(source, *words, OARLOCK_SECRET=own, PYTHONHASHSEED=str(n)) for n, own in enumerate(held)]
    outcomes = list(map(finish, launchers))
    for status, out, err in outcomes:
        if len(set(held)) == 1:
            assert status == 0 and out == outcomes[0][1] != "", err
        else:
            assert (status, out) == (1, "") and "another secret" in err


def test_launchers_that_srun_started_make_one_job(start):
    source, job = "import os; print(os.environ['RANK'], os.environ['WORLD_SIZE'])", secrets.token_hex(4)
    launchers = [start(source, "-n", "2", "job.py", **srun(task, 2, job)) for task in range(2)]
    alone = start(source, "--standalone", "job.py", **srun(1, 2, job))
    outcomes = [finish(launcher) for launcher in (*launchers, alone)]
    lines = [sorted(out.splitlines()) for _, out, _ in outcomes]
    assert lines == [["0 4", "1 4"], ["2 4", "3 4"], ["0 1"]], outcomes


GROWING = """
import sys, time, torch, oarlock as ol
hosts, polite, told = int(sys.argv[1]), sys.argv[2] == "polite", False
while not (polite and ol.stop_requested()):
    ol.all_reduce(total := torch.ones(1))
    if not told:
        print(int(total))
        told = True
    if total == hosts:
        break
    time.sleep(0.01)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "manner"), [(2, "abrupt"), (3, "abrupt"), (3, "polite")])
def test_an_elastic_job_takes_in_each_host_that_joins(start, hosts, manner):
    words = [f"--nnodes=1:{hosts}", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    words += ["--rdzv-conf=last_call_timeout=4", "job.py", str(hosts), manner]
    launchers = []
    for size in range(1, hosts + 1):
        launchers.append(start(GROWING, *words, OARLOCK_SECRET="ours"))
        assert [launcher.stdout.readline() for launcher in launchers] == [f"{size}\n"] * size
    outcomes = list(map(finish, launchers))
    assert [status for status, _, _ in outcomes] == [0] * hosts, outcomes


PREEMPTED = """
import torch, oarlock as ol
for step, _ in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=1)):
    if ol.stop_requested():
        break
    if step == 0:
        print("training")
ol.barrier()
print("stopped at", step)
"""


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_signal_to_one_host_stops_all_at_one_step(start, victim):
    port = free_port()
    launchers = [start(PREEMPTED, *host(number, port)) for number in range(2)]
    assert [launcher.stdout.readline() for launcher in launchers] == ["training\n"] * 2
    launchers[victim].send_signal(signal.SIGTERM)
    outcomes = list(map(finish, launchers))
    assert (outcomes[victim][0], outcomes[1 - victim][0]) == (143, 0), outcomes
    assert outcomes[0][1] == outcomes[1][1] and outcomes[0][1].startswith("stopped at"), outcomes


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("OARLOCK_SECRET", "ours")
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    return dist.HashStore()


def test_a_missing_host_is_named(store):
    with pytest.raises(ol.CommError, match="waiting for the launchers with --node-rank 1, 2"):
        run_hosts.meet(store, 0, 3, 0.01)
    with pytest.raises(ol.CommError, match="--nnodes is 2 here, and 3 on the first host"):
        run_hosts.meet(store, 1, 2, 0.01)


def test_a_place_is_given_once_and_old_answers_do_not_count(store):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda number: run_hosts.meet(store, number, 2, 30), range(2)))
    with pytest.raises(ol.CommError, match="another host has --node-rank 1"):
        run_hosts.meet(store, 1, 2, 30)
    with pytest.raises(ol.CommError, match="timed out"):
        run_hosts.meet(store, 0, 2, 0.01)


def test_the_first_host_gives_up_some_time_after_a_refusal(store, monkeypatch):
    run_hosts.challenge(store, 2)
    monkeypatch.setenv("OARLOCK_SECRET", "theirs")
    with pytest.raises(ol.CommError, match="this host was refused"):
        run_hosts.meet(store, 1, 2, 30)
    monkeypatch.setenv("OARLOCK_SECRET", "ours")
    monkeypatch.setattr(run_hosts, "_WAIT_AFTER_REFUSAL", 0.01)
    with pytest.raises(ol.CommError, match="--node-rank 1 holds another secret"):
        run_hosts.meet(store, 0, 2, 30)


def test_the_users_secret_is_made_once_and_kept_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as threads:
        (made,) = set(threads.map(lambda _: secret.of_user(), range(8)))
    (path,) = (tmp_path / ".oarlock").iterdir()
    assert len(made) == 64 and path.stat().st_mode & 0o777 == 0o600
    path.write_text("\n")
    with pytest.raises(ol.CommError, match="holds no secret"):
        secret.of_user()
    path.chmod(0o644)
    with pytest.raises(ol.CommError, match="chmod 600"):
        secret.of_user()
    monkeypatch.setenv("HOME", str(path))
    with pytest.raises(ol.CommError, match="cannot keep a secret"):
        secret.of_user()
