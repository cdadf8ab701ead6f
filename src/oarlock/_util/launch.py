"""Where this process stands in its job, by the variables of whichever launcher started it.

torchrun's variables rule. Those of `srun` and `mpirun` fill in what is missing, and `export` translates them for the
libraries that know only torchrun's.
"""

import contextlib
import os
import re
import socket
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

from oarlock._util import net
from oarlock.errors import CommError

_JOB_NAME = "OARLOCK_RUN_JOB"  # set where the port was derived from the name, since two jobs may derive the same
_PORTS = range(20000, 29000)  # below torchrun's own, and those that the kernel hands out
_USUAL_PORT = 29500
_ALONE = "If each task is meant to run alone, set WORLD_SIZE=1."
# Rank, size, local rank and local size. Within an allocation mpirun starts its daemons with srun, so it comes first.
_MPI = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # Hydra, which MPICH and Intel MPI use
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
]


@dataclass(frozen=True)
class Task:
    """One of the processes that `srun` or `mpirun` started. What the launcher does not tell is None or empty."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None = None
    local_size: int | None = None
    first_host: str = ""
    job: str = ""

    def master_address(self) -> str:
        if address := os.environ.get("MASTER_ADDR"):
            return address
        if self.local_size == self.size:
            return "127.0.0.1"
        problem = "does not tell them where the first one runs"
        if self.first_host:
            try:
                if not net.is_loopback(net.resolve(self.first_host)):
                    return self.first_host
                problem = f"names the first host {self.first_host!r}, which is a loopback address here"
            except (OSError, UnicodeError):
                problem = f"names the first host {self.first_host!r}, which has no address here"
        raise CommError(
            f"{self.launcher} started {self.size} tasks, and {problem}. Give every task MASTER_ADDR, an address of"
            f" rank 0's host that the others can reach. {_ALONE}"
        )

    def master_port(self) -> int:
        """One that jobs which share a host are unlikely to share."""
        if os.environ.get("MASTER_PORT"):
            return _number("MASTER_PORT")
        return _PORTS[zlib.crc32(self.job.encode()) % len(_PORTS)] if self.job else _USUAL_PORT


def position() -> tuple[int, int]:
    """This process's rank and the job's size, which are 0 and 1 under plain `python`."""
    if found := _task_as_rank():
        return found.rank, found.size
    return _number("RANK", 0), _number("WORLD_SIZE", 1)


def local_rank() -> int:
    """This process's number on its host. Where no launcher tells, its rank."""
    found = _task_as_rank()
    return _number("LOCAL_RANK", position()[0] if found is None or found.local_rank is None else found.local_rank)


def export() -> None:
    """Under `srun` or `mpirun`, set those of torchrun's variables that are missing. Elsewhere, do nothing."""
    if not (found := _task_as_rank()):
        return
    values = {
        "RANK": found.rank,
        "WORLD_SIZE": found.size,
        "LOCAL_RANK": found.local_rank,
        "LOCAL_WORLD_SIZE": found.local_size,
        "MASTER_ADDR": found.master_address(),
        "MASTER_PORT": found.master_port(),
        _JOB_NAME: None if os.environ.get("MASTER_PORT") else found.job,
    }
    os.environ.update({name: str(new) for name, new in values.items() if new is not None and not os.environ.get(name)})


def attempt() -> str:
    """Goes into keys, since a launcher keeps one store over restarts, with the last attempt's addresses in it."""
    return os.environ.get(_JOB_NAME, "") + os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def leave_marker(name: str, text: str = "") -> None:
    """Tell this host's `oarlock run` something. Under another launcher, do nothing."""
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ["OARLOCK_RUN_FOLDER"], name).write_text(text)


def task() -> Task | None:
    """This process as one of several tasks. None if it is not one, or torchrun started it, or it is to run alone."""
    if "TORCHELASTIC_RUN_ID" in os.environ or _number("WORLD_SIZE", 0) == 1:
        return None
    found = _of_mpirun() or _of_srun() or _of_other_pmi()
    return found if found and found.size > 1 else None


def _task_as_rank() -> Task | None:
    """The task, unless RANK and WORLD_SIZE describe another job."""
    if not (found := task()) or _number("WORLD_SIZE", found.size) != found.size:
        return None
    if (rank := _number("RANK", found.rank)) == found.rank:
        return found
    if os.environ.get("WORLD_SIZE"):
        return None
    raise CommError(
        f"{found.launcher} started this process as task {found.rank} of {found.size}, but RANK is {rank} and"
        f" WORLD_SIZE is not set. Unset RANK. {_ALONE}"
    )


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "").strip()
    if not text and default is not None:
        return default
    if not re.fullmatch(r"-?[0-9]+", text):
        raise CommError(f"{name} {f'is {text!r}' if text else 'is not set'}. Set it to a whole number.")
    return int(text)


def _of_mpirun() -> Task | None:
    for names in _MPI:
        if all(os.environ.get(name) for name in names):
            rank, size, local, local_size = (_number(name) for name in names)
            job = os.environ.get("PMIX_NAMESPACE") or (_hydra_proxy() if local_size == size else "")
            return Task("mpirun", rank, size, local, local_size, job=job)
    return None


def _hydra_proxy() -> str:
    """Hydra names no job, but the tasks of one host hold sockets to one process."""
    try:
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as copy:
            return f"hydra.{struct.unpack('3i', copy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]}"
    except (KeyError, ValueError, OSError, AttributeError):
        return ""


def _of_other_pmi() -> Task | None:
    for rank, size, *_ in _MPI:
        if os.environ.get(rank) and os.environ.get(size):
            return Task("mpirun", _number(rank), _number(size))
    return None


def _of_srun() -> Task | None:
    # A batch script and salloc's shell have SLURM_NTASKS too, but run once. Only srun makes a step.
    if not os.environ.get("SLURM_STEP_NUM_TASKS"):
        return None
    if _runs_once():
        return Task("srun", 0, 1)
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = dict(enumerate(int(count) for count, repeats in runs for _ in range(int(repeats or 1))))
    return Task(
        "srun",
        _number("SLURM_PROCID"),
        _number("SLURM_STEP_NUM_TASKS"),
        _number("SLURM_LOCALID"),
        counts.get(_number("SLURM_NODEID", -1)),
        first_host(os.environ.get("SLURM_STEP_NODELIST", "")),
        f"slurm.{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}",
    )


def _runs_once() -> bool:
    """Whether a step's variables have reached a command that only one process runs."""
    try:
        process = Path("/proc", os.environ["SLURM_TASK_PID"])
        program, *arguments = (process / "cmdline").read_bytes().rstrip(b"\0").split(b"\0")
        parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1].decode()
        # A batch script inherits them if a step submitted it.
        if re.match(rb"slurmstepd: \[\d+\.batch", Path("/proc", parent, "cmdline").read_bytes()):
            return True
    except (KeyError, OSError):
        return False
    # Under `srun -n 8 --pty bash`, only the first task's shell reads commands.
    return "SLURM_PTY_PORT" in os.environ and program.endswith(b"sh") and all(word[:1] == b"-" for word in arguments)


def first_host(nodes: str) -> str:
    """The first name in one of SLURM's lists, such as "rack[2-3]gpu[07,11-14],login"."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes).partition(",")[0]
