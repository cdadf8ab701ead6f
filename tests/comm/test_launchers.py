"""Tasks that `srun` or `mpirun` started join one job or are refused, and a script that runs once stays alone."""

import itertools
import os
import random
import secrets
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import oarlock as ol
from oarlock import rpc
from oarlock._util import launch
from tests.comm.jobs import by_hand
from tests.rpc.jobs import eventually

_TORCHRUNS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def srun(rank, size, job="7", nodes="node1", counts=None, node=0, local=None):
    return {
        "SLURM_JOB_ID": job,
        "SLURM_NTASKS": str(size),
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank if local is None else local),
        "SLURM_NODEID": str(node),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_STEP_TASKS_PER_NODE": counts or str(size),
    }


def open_mpi(rank, size, job="7", local_size=None):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % (local_size or size), "LOCAL_SIZE": local_size or size}
    return {"PMIX_NAMESPACE": job} | {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


def hydra(rank, size, local_size=None):
    local = {"MPI_LOCALRANKID": str(rank % (local_size or size)), "MPI_LOCALNRANKS": str(local_size or size)}
    return {"PMI_RANK": str(rank), "PMI_SIZE": str(size), **local}


def only(environment):
    return mock.patch.dict(os.environ, environment, clear=True)


def as_tasks(size, variables, function, **environment):
    def run(rank):
        for name in _TORCHRUNS:
            os.environ.pop(name, None)
        os.environ.update(variables(rank), GLOO_SOCKET_IFNAME="lo")
        function(rank)

    return by_hand(size, run, **environment)


@pytest.mark.parametrize("launcher", [srun, open_mpi])
def test_tasks_train_together(launcher):
    def train(rank):
        x = torch.arange(7.0)
        with pytest.raises(ol.MeshError):
            ol.ProcessMesh([0, 1, 2, 3])
        split = ol.shard_tensor(x, ol.init_mesh(dp=-1), [ol.Shard(0)])
        assert (ol.rank(), ol.world_size(), split.sum().item()) == (rank, 3, x.sum().item())
        assert len(split.to_local()) < 7
        dist.init_process_group("gloo")  # as a library does, from torchrun's variables
        assert (dist.get_rank(), dist.get_world_size(), os.environ["LOCAL_RANK"]) == (rank, 3, str(rank))

    job = secrets.token_hex(4)
    outcomes = as_tasks(3, lambda rank: launcher(rank, 3, job), train)
    assert [outcome.status for outcome in outcomes] == [0] * 3, outcomes


def test_tasks_are_rpc_workers():
    def work(rank):
        rpc.init_rpc(f"w{rank}")
        assert rpc.rpc_sync(f"w{1 - rank}", os.getenv, ("SLURM_PROCID",)) == str(1 - rank)
        rpc.shutdown()

    job = secrets.token_hex(4)
    outcomes = as_tasks(2, lambda rank: srun(rank, 2, job), work)
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes


def test_two_jobs_that_derive_one_port_do_not_mix():
    def port(job):
        with only(srun(0, 2, job)):
            return launch.task().master_port()

    first = secrets.token_hex(4)
    wanted = port(first)
    jobs = first, next(job for job in map(str, itertools.count()) if _port_of(job) == wanted)
    assert port(jobs[1]) == wanted
    outcomes = as_tasks(2, lambda rank: srun(rank, 2, jobs[rank]), lambda _: ol.barrier(), OARLOCK_TIMEOUT="2")
    assert all(outcome.status and "CommError" in outcome.output for outcome in outcomes), outcomes


def _port_of(job):
    return launch.Task("srun", 0, 2, job=f"slurm.{job}.0").master_port()


@pytest.mark.parametrize(
    ("environment", "want"),
    [
        ({}, (0, 1, 0)),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, (0, 1, 0)),  # sbatch
        (srun(0, 1), (0, 1, 0)),
        (srun(3, 4) | {"WORLD_SIZE": "1"}, (0, 1, 0)),
        (srun(3, 4, local=1), (3, 4, 1)),
        (srun(3, 4, local=1) | {"WORLD_SIZE": "4"}, (3, 4, 1)),
        (srun(3, 4, local=1) | {"PMI_RANK": "3", "PMI_SIZE": "4"}, (3, 4, 1)),
        (srun(1, 2) | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "3"}, (5, 8, 3)),
        (srun(1, 2) | {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "x"}, (0, 2, 0)),
        (srun(0, 2) | open_mpi(5, 8, local_size=4), (5, 8, 1)),
        (srun(1, 2) | hydra(0, 1), (0, 1, 0)),
        (hydra(5, 8, local_size=4), (5, 8, 1)),
        ({"PMI_RANK": "2", "PMI_SIZE": "4"}, (2, 4, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_position(environment, want):
    with only(environment):
        assert (*launch.position(), launch.local_rank()) == want
        assert dict(os.environ) == environment


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (open_mpi(1, 4, local_size=2), "mpirun started 4 tasks.*Give every task MASTER_ADDR"),
        (hydra(1, 4, local_size=2), "mpirun started 4 tasks.*Give every task MASTER_ADDR"),
        ({"PMI_RANK": "2", "PMI_SIZE": "4"}, "set WORLD_SIZE=1"),
        (srun(1, 4, nodes="localhost,other", counts="2(x2)"), "'localhost', which is a loopback address"),
        (srun(1, 2) | {"RANK": "0"}, "task 1 of 2, but RANK is 0"),
        (srun(1, 2) | {"SLURM_PROCID": "one"}, "SLURM_PROCID is 'one'"),
    ],
)
def test_tasks_that_cannot_meet_are_refused(environment, message):
    with only(environment), pytest.raises(ol.CommError, match=message):
        launch.export()


def test_every_task_of_a_random_allocation_finds_its_place():
    generator = random.Random(0)
    for _ in range(30):
        counts = [generator.randint(1, 3) for _ in range(generator.randint(2, 6))]
        runs = [(count, len(list(same))) for count, same in itertools.groupby(counts)]
        text = ",".join(f"{count}(x{repeats})" if repeats > 1 else str(count) for count, repeats in runs)
        places = [(node, local) for node, count in enumerate(counts) for local in range(count)]
        masters = set()
        for rank, (node, local) in enumerate(places):
            with only(srun(rank, len(places), "7", f"192.0.2.[1-{len(counts)}]", text, node, local)):
                launch.export()
                *numbers, address, port = (os.environ[name] for name in _TORCHRUNS)
            assert list(map(int, numbers)) == [rank, len(places), local, counts[node]]
            masters.add((address, port))
        assert masters == {("192.0.2.1", str(_port_of("7")))}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("b,a", "b"), ("gpu-[007-012,20]", "gpu-007"), ("r[2-3]n[07,11],x[1-2]", "r2n07"), ("x,y[1,2]", "x")],
)
def test_the_first_host_of_a_list(nodes, first):
    assert launch.first_host(nodes) == first


@pytest.mark.parametrize(
    ("command", "size"),
    [(["sh"], 1), (["sh", "-c", "read line; exit"], 4), ([sys.executable, "-cinput()"], 4)],
)
def test_a_command_typed_into_a_steps_shell_runs_alone(command, size):
    with subprocess.Popen(command, stdin=subprocess.PIPE) as task:
        # Popen may return before the kernel has given the process its arguments.
        eventually(lambda: Path(f"/proc/{task.pid}/cmdline").read_text().split("\0")[:-1] == command)
        with only(srun(0, 4) | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(task.pid)}):
            assert launch.position() == (0, size)
        task.communicate(b"\n")


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash to name a process")
@pytest.mark.parametrize(("step", "size"), [("batch", 1), ("0", 4)])
def test_a_batch_script_that_a_step_submitted_runs_alone(step, size):
    script = "SLURM_TASK_PID=$$ exec \"$0\" -c 'from oarlock._util import launch; print(launch.position()[1])'"
    command = [f"slurmstepd: [8.{step}]", "-c", 'sh -c "$0" "$1"; exit', script, sys.executable]
    done = subprocess.run(command, executable="bash", env=os.environ | srun(0, 4), capture_output=True, text=True)
    assert done.stdout == f"{size}\n", done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_a_real_mpirun():
    script = "import os, torch, oarlock as ol; ol.all_reduce(x := torch.ones(1)); os.write(1, b'%d' % x.item())"
    allowed = ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe")
    command, environment = ["mpirun", "-n", "2", sys.executable, "-c", script], os.environ | dict.fromkeys(allowed, "1")
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout == "22", done.stderr
