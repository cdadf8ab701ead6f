"""Start and watch the ranks of `oarlock run` with torchrun's agent, and say briefly how a job failed."""

import contextlib
import gc
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher.api import elastic_launch

from oarlock._util import net
from oarlock.cli.run_command import Command, UsageError

_RANK_PROGRAM = str(Path(__file__).with_name("run_rank.py"))
_SHUTDOWN = 10  # seconds between asking a rank to stop and killing it


def _say(text: str) -> None:
    print(f"oarlock run: {text}", file=sys.stderr, flush=True)


def usable_cores() -> int:
    """Physical cores that this process may use, within its container's quota."""
    processors = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = len(processors)
    with contextlib.suppress(OSError):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(topology.format(number)).read_text() for number in processors})
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period)
    return max(cores, 1)


def _options(command: Command) -> Any:
    def refuse(message: str) -> NoReturn:
        raise UsageError(f"{message}. See `oarlock run --help` and `torchrun --help`.")

    parser: Any = torchrun.get_args_parser()
    parser.error, parser.allow_abbrev = refuse, False
    words = [name if value is None else f"{name}={value}" for name, value in command.flags.items()]
    options = parser.parse_args([*words, "script"])
    if options.shutdown_timeout is None and "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" not in os.environ:
        options.shutdown_timeout = _SHUTDOWN
    # The agent expands $local_rank and $$ in arguments, and argparse would drop a "--".
    script, *arguments = (word.replace("$", "$$") for word in (command.script, *command.arguments))
    options.training_script, options.training_script_args = script, arguments
    if not options.no_python:
        options.training_script = _RANK_PROGRAM.replace("$", "$$")
        options.training_script_args = ["module" if options.module else "path", script, *arguments]
        options.module = options.run_path = False
    return options


@contextlib.contextmanager
def _loopback_store(options: Any, port: int) -> Iterator[None]:
    """Serve the store here, where the agent will find and share it. The agent's own would listen everywhere."""
    gc.collect()  # the last attempt's agent holds the last store, and so its port
    try:
        listener = net.listen("127.0.0.1", port)
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on port {port} ({error}). Leave --master-port out for a free one.") from None
    options.master_addr, options.master_port = listener.getsockname()
    options.rdzv_backend, options.rdzv_endpoint, options.node_rank = "static", "", 0
    store = net.serve_store(options.master_addr, options.master_port, listener)
    yield
    del store


def _root_cause(error: ChildFailedError, folder: Path) -> tuple[str, int]:
    """What ended the job, and the exit status that stands for it."""
    markers = [path.read_text().split() for path in folder.glob("failed")]
    raiser, kind = (int(markers[0][0]), markers[0][1]) if markers and markers[0] else (None, "")
    quiet = {int(path.name.removeprefix("raised-")) for path in folder.glob("raised-*")}
    # A rank that died without a traceback is the cause of the errors that name it. SIGTERM is how the agent stops one.
    ended = [(rank, failure.exitcode) for rank, failure in error.failures.items() if rank not in quiet]
    ended.sort(key=lambda item: item[1] == -signal.SIGTERM)
    if raiser is not None and (kind == "own" or not ended or ended[0][1] == -signal.SIGTERM):
        return f"rank {raiser} failed with the error above", 1
    rank, status = ended[0] if ended else (min(error.failures), 1)
    if status > 0:
        return f"rank {rank} exited with status {status}", status
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"rank {rank} was killed by {name}" + " (is the host out of memory?)" * (name == "SIGKILL"), 128 - status


def _kill_orphans(folder: Path) -> None:
    """Each rank led a process group, where children that it started may remain."""
    for path in folder.glob("rank-*"):
        with contextlib.suppress(OSError, ValueError):
            leader = int(path.read_text())
            try:
                os.kill(leader, 0)  # our ranks have been reaped, so a process of this number is not ours
            except ProcessLookupError:
                os.killpg(leader, signal.SIGKILL)


def _attempt(options: Any) -> tuple[str, int]:
    """Run the ranks once: the reason for a failure, and an exit status."""
    with tempfile.TemporaryDirectory(prefix="oarlock-run-", ignore_cleanup_errors=True) as name:
        folder, chosen_logs = Path(name), options.log_dir
        os.environ["OARLOCK_RUN_FOLDER"] = name
        # Left alone, the agent makes a folder of its own and never removes it.
        options.log_dir = chosen_logs or str(folder / "logs")
        try:
            config, program, arguments = torchrun.config_from_args(options)
        except (ValueError, AssertionError) as error:
            raise UsageError(str(error)) from None
        options.log_dir = chosen_logs
        try:
            elastic_launch(config, program)(*arguments)
        except ChildFailedError as error:
            _kill_orphans(folder)
            return _root_cause(error, folder)
        except SignalException:
            _kill_orphans(folder)
            raise
        return "", 0


def _on_one_host(options: Any) -> tuple[str, int]:
    os.environ[net.SECRET_VARIABLE] = net.job_secret() or secrets.token_hex(32)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    # The agent would restart on the same store, where torch's process groups find their predecessors' addresses.
    restarts, port, count = options.max_restarts, options.master_port or 0, 0
    options.max_restarts = min(restarts, 0)
    while True:
        os.environ["OARLOCK_RUN_ATTEMPT"] = f"{count} {restarts}"
        with _loopback_store(options, port):
            reason, status = _attempt(options)
        if not status or count == restarts:
            return reason, status
        count += 1
        _say(f"{reason}. Starting again, restart {count} of {restarts}.")


def launch(command: Command) -> int:
    """Run the job, and return the exit status."""
    options = _options(command)
    try:
        hosts = torchrun.parse_min_max_nnodes(options.nnodes)[1]
    except (ValueError, RuntimeError):
        raise UsageError(f"--nnodes is {options.nnodes!r}. Give a number, or MIN:MAX.") from None
    try:
        ranks = torchrun.determine_local_world_size(options.nproc_per_node)
    except ValueError as error:
        raise UsageError(f"-n {options.nproc_per_node}: {error}") from None
    os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // ranks, 1)))
    os.environ["OARLOCK_RUN_LAUNCHER"] = str(os.getpid())
    os.environ.pop("OARLOCK_RUN_ATTEMPT", None)
    if "LOGLEVEL" not in os.environ:
        logging.disable(logging.ERROR)  # the agent's account of a failure buries the traceback
    try:
        if hosts == 1:
            reason, status = _on_one_host(options)
        else:
            if options.rdzv_backend == "static" and not options.rdzv_endpoint and not _names_master(command):
                raise UsageError(f"--nnodes {options.nnodes} needs --master-addr, the address of the first host.")
            options.master_port = options.master_port or 29500
            reason, status = _attempt(options)
    except SignalException as error:
        reason, status = f"stopped by {error.sigval.name}", 128 + error.sigval
    except (dist.DistError, RendezvousError) as error:
        reason, status = f"could not meet the other hosts: {type(error).__name__}: {error}", 1
    except FileNotFoundError as error:
        raise UsageError(f"cannot run {error.filename!r}: {error.strerror}.") from None
    if status:
        _say(f"{reason}.")
    return status


def _names_master(command: Command) -> bool:
    return "--master-addr" in command.flags or "PET_MASTER_ADDR" in os.environ
