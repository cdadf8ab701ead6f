"""Jobs under `oarlock run` that lose a server."""

import pytest

from tests.cli.conftest import start  # noqa: F401
from tests.cli.launchers import finish

JOB = """
import os, signal, sys, torch, torch.distributed as dist
from oarlock import rpc, sparse

name, when, victims = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
servers = sparse.start_servers(2, replicas=2)
dist.init_process_group("gloo")

def fault(step):
    if step == when and dist.get_rank() == 0:
        for pid in [rpc.rpc_sync(victim, os.getpid) for victim in victims]:
            os.kill(pid, getattr(signal, name))

fault(-1)
table = sparse.Table(1, sparse.SGD(1), initial_range=0, servers=servers)
for step in range(6):
    fault(step)
    table.push(torch.arange(64), -torch.ones(64, 1))
print(table.pull(torch.arange(64)).unique().tolist())
dist.barrier()
fault(6)
"""

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "when"), [("SIGKILL", -1), ("SIGSTOP", 6)])
def test_the_job_ends_well_and_says_once_what_it_lost(start, name, when):  # noqa: F811
    status, out, err = finish(start(JOB, "-n", "4", "job.py", name, str(when), "server0"))
    assert (status, out.split()) == (0, ["[12.0]"] * 2), err
    (line,) = (line for line in err.splitlines() if "waits for" not in line)
    assert line.startswith("oarlock: The server 'server0' is lost: ") and "goes on" in line


def test_the_job_fails_when_no_copy_is_left(start):  # noqa: F811
    status, out, err = finish(start(JOB, "-n", "3", "job.py", "SIGKILL", "3", "server0", "server1"))
    assert (status, out) == (1, "") and "has died or left. Restart the job from its last save." in err
