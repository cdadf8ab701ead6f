"""`oarlock run`, as a user types it. Scripts import torch only where the test needs it, since that takes seconds."""

import json
import signal
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from oarlock.cli import app
from oarlock.cli.run_command import parse
from tests.cli.launchers import OARLOCK, finish
from tests.ports import free_port


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_all_end(pids):
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))


REPORT = """
import json, os, sys, torch, oarlock as ol, torch.distributed as dist
ours, theirs = torch.ones(1), torch.ones(1)
ol.all_reduce(ours)
dist.init_process_group("gloo")
dist.all_reduce(theirs)
sockets = set()
for pid in (os.getpid(), os.getppid()):
    paths = [f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")]
    sockets |= {os.path.realpath(path).rpartition("/")[2] for path in paths}
rows = [line.split() for path in ("/proc/net/tcp", "/proc/net/tcp6") if os.path.exists(path) for line in open(path)]
listening = [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
print(json.dumps({
    "rank": ol.rank(), "sums": [ours.item(), theirs.item()], "argv": sys.argv, "path": sys.path[0], "name": __name__,
    "listening": listening, "threads": torch.get_num_threads(), "secret": os.environ["OARLOCK_SECRET"],
    "numba": "numba" in sys.modules, "hash": hash("layer"),
}))
dist.destroy_process_group()
"""


def test_a_job_on_one_host(start, tmp_path):
    from oarlock.cli.run_launcher import usable_cores
    from oarlock.comm.transport.shm import jit

    jit.load()
    arguments = ["-n", "3", "--", "--r", "--help", "$$ ${local_rank}", "", "é"]
    status, out, err = finish(start(REPORT, "-n", "2", "job.py", *arguments))
    assert (status, err) == (0, "")
    reports = sorted(map(json.loads, out.splitlines()), key=lambda report: report["rank"])
    assert [report["rank"] for report in reports] == [0, 1]
    for report in reports:
        assert report["sums"] == [2, 2] and not report["numba"]
        assert (report["argv"], report["path"], report["name"]) == (["job.py", *arguments], str(tmp_path), "__main__")
        assert len(report["listening"]) >= 3 and set(report["listening"]) == {"0100007F"}
        assert report["hash"] == reports[0]["hash"]
        assert report["threads"] == max(usable_cores() // 2, 1)
        assert report["secret"] == reports[0]["secret"] and len(report["secret"]) == 64
    assert not list((tmp_path / "tmp").glob("oarlock-run-*")) and not list((tmp_path / "tmp").glob("torchelastic*"))


RESTARTS = """
import os, signal, sys, time
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
if attempt == 0:
    raise ValueError("every rank fails")
if attempt == 1:
    time.sleep(100) if rank != 1 else os.kill(os.getpid(), signal.SIGKILL)
if attempt == 2:
    time.sleep(100) if rank != 2 else sys.exit(7)
print("done", os.environ["OARLOCK_SECRET"], os.environ["MASTER_PORT"])
"""


def test_each_failure_is_shown_once_and_restarts_follow(start, tmp_path):
    port = free_port()
    words = ["-n3", "--max-restarts", "3", f"--master_port={port}", "-m", "job"]
    status, out, err = finish(start(RESTARTS, *words, OARLOCK_SECRET="mine"))
    assert (status, out) == (0, f"done mine {port}\n" * 3), err
    trace, killed, exited = err.split("oarlock run: ", 1)[0], *err.splitlines()[-2:]
    assert trace.splitlines()[:2] == [
        "Traceback (most recent call last):",
        f'  File "{tmp_path / "job.py"}", line 5, in <module>',
    ]
    assert err.count("Traceback") == err.count("ValueError: every rank fails") == 1
    assert "rank 1 was killed by SIGKILL" in killed
    assert exited == "oarlock run: rank 2 exited with status 7. Starting again, restart 3 of 3."


def test_a_rank_that_leaves_before_it_starts_oarlock(start):
    source = "import os\nif os.environ['RANK'] == '0':\n    import oarlock\n    oarlock.barrier()\n"
    status, out, err = finish(start(source, "-n", "2", "job.py"))
    assert (status, out) == (1, "")
    assert "rank 1 ended before it started oarlock" in err and "job.py:4" in err
    assert err.endswith("oarlock run: rank 0 failed with the error above.\n")


DEAF = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.environ["RANK"] == "0":
    open("ready", "w").close()
    time.sleep(25)
    print("outlived the shutdown timeout")
while not os.path.exists("ready"):
    time.sleep(0.01)
raise type("CommError", (Exception,), {})("timed out waiting for rank 0")
"""


def test_a_rank_that_ignores_the_request_to_stop_is_killed_and_not_blamed(start):
    status, out, err = finish(start(DEAF, "-n", "2", "--shutdown-timeout", "1", "job.py"))
    assert (status, out) == (1, "") and "memory" not in err
    assert "killed rank 0, which had not stopped after 1 s" in err
    assert err.endswith("rank 1 failed with the error above.\n")


QUITTER = """
import sys, torch, oarlock as ol, torch.distributed as dist
from oarlock import sparse
sparse.start_servers(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
try:
    for step in range(4):
        if step == 2 and ol.rank() == 1:
            sys.exit(int(sys.argv[1]))
        model(torch.ones(1, 2)).sum().backward()
finally:
    if sys.argv[1] == "0":
        dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("given", "message"), [(3, "rank 1 exited with status 3"), (0, "rank 1 had called sys.exit")])
def test_a_trainer_that_exits_under_ddp_ends_the_job(start, given, message):
    status, _, err = finish(start(QUITTER, "-n", "3", "job.py", str(given)))
    assert status == (given or 1) and message in err, err


SLEEPER = """
import os, subprocess, sys, time
deaf = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); print(flush=True); time.sleep(100)"
children = [subprocess.Popen([sys.executable, "-c", deaf], stdout=subprocess.PIPE) for _ in sys.argv[1:]]
print(os.getpid(), *[child.pid for child in children if child.stdout.readline()])
time.sleep(100)
"""


def test_ctrl_c_leaves_no_process(start):
    process = start(SLEEPER, "-n", "2", "job.py", "with a child")
    pids = [int(pid) for _ in range(2) for pid in process.stdout.readline().split()]
    process.send_signal(signal.SIGINT)
    status, _, err = finish(process)
    assert status == 130 and len(pids) == 4 and err.endswith("oarlock run: stopped by SIGINT.\n")
    assert_all_end(pids)


def test_ranks_end_with_a_killed_launcher(start):
    process = start(SLEEPER, "-n", "2", "job.py")
    pids = [int(process.stdout.readline()) for _ in range(2)]
    process.kill()
    assert_all_end(pids)


def test_plain_torchrun_names_the_rank_that_raised(start):
    source = """
import signal, torch, oarlock as ol
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or torchrun may stop this rank before it has spoken
ol.barrier()
assert ol.rank() == 0, "bad batch"
ol.all_reduce(torch.ones(1))
"""
    words = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "job.py"]
    status, _, err = finish(start(source, *words, launcher=[sys.executable, "-m", "torch.distributed.run"]))
    assert status == 1 and "CommError: rank 1 raised AssertionError: bad batch" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no script"),
        (["-n"], "-n needs a value"),
        (["-n", "0", __file__], "-n is '0'"),
        (["-n", __file__], "Give the number of processes"),
        (["-n", "2", "absent.py"], "no file 'absent.py'"),
        (["--nodes", "2", __file__], "unrecognized arguments: --nodes=2"),
        (["--max-restarts", "some", __file__], "invalid int value"),
        (["--nnodes", "many", __file__], "--nnodes is 'many'"),
        (["--nnodes", "2", __file__], "needs --master-addr"),
        (["--nnodes", "2", "--master-addr", "127.0.0.1", "--node-rank", "2", __file__], "from 0 to 1"),
    ],
)
def test_a_wrong_command_line(words, message):
    result = CliRunner().invoke(app, ["run", *words])
    assert result.exit_code == 2 and message in result.output


def test_flags_end_at_the_script():
    command = parse(["--nnodes", "2", "--standalone", "--node_rank=1", "-n4", "a.py", "--nnodes", "-m"])
    assert command.flags == {"--nnodes": "2", "--standalone": None, "--node-rank": "1", "--nproc-per-node": "4"}
    assert (command.script, command.arguments) == ("a.py", ["--nnodes", "-m"])


def test_help_needs_no_torch(start):
    launcher = [sys.executable, "-c", "import sys; sys.modules['torch'] = None; " + OARLOCK[2], "run"]
    status, out, _ = finish(start("", "--help", launcher=launcher))
    assert status == 0 and "--max-restarts" in out
