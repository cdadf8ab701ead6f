"""Start and watch the ranks of `oarlock run` with torchrun's agent, and say briefly how a job failed."""

import contextlib
import gc
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from oarlock import _torch
from oarlock._torch import elastic
from oarlock._util import launch as launchers
from oarlock._util import net, secret
from oarlock.cli import run_hosts
from oarlock.cli.run_command import Command, UsageError
from oarlock.errors import CommError

_RANK_PROGRAM = str(Path(__file__).with_name("run_rank.py"))
_SHUTDOWN = 10  # seconds between asking a rank to stop and killing it
_MEETING = 600  # seconds for which hosts wait for each other, as in torchrun
_STATIC_PORT, _C10D_PORT = 29500, 29400
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_GIVE_ADDRESS = "Give a free port, and an address of this host. Behind NAT, add its own with --local-addr."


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
    _torch.versions.add_shutdown_timeout(parser)
    parser.error, parser.allow_abbrev = refuse, False
    words = [name if value is None else f"{name}={value}" for name, value in command.flags.items()]
    options = parser.parse_args([*words, "script"])
    given = options.shutdown_timeout
    grace = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", _SHUTDOWN) if given is None else given
    if not str(grace).strip().isdecimal():
        raise UsageError(f"--shutdown-timeout is {grace!r}. Give a number of seconds, 0 or more.")
    options.shutdown_timeout = int(grace)
    # The agent expands $local_rank and $$ in arguments, and argparse would drop a "--".
    script, *arguments = (word.replace("$", "$$") for word in (command.script, *command.arguments))
    options.training_script, options.training_script_args = script, arguments
    if options.run_path or not options.no_python:
        options.training_script = _RANK_PROGRAM.replace("$", "$$")
        options.training_script_args = ["module" if options.module else "path", script, *arguments]
        options.module = options.run_path = options.no_python = False
    return options


class _Supervisor(elastic.Hooks):
    """What the launcher adds to the agent, for one attempt. `folder` holds the ranks' markers."""

    def __init__(self, options: Any, folder: Path, grace: float) -> None:
        self._options, self._folder, self._grace = options, folder, grace
        self._deadline: float | None = None
        self._asked: set[int] = set()  # the ranks that were running when the launcher began to stop them
        self._exits: dict[int, int] = {}  # the statuses that ranks had given to `sys.exit` by then

    def after_rendezvous(self, store: dist.Store, host: int, hosts: int) -> None:
        self._deadline, self._asked = None, set()
        for kind in ("exited", "spare", "lost"):
            for marker in self._folder.glob(f"{kind}-*"):
                marker.unlink()
        # A dynamic rendezvous says only now who the hosts are, and may find others at each restart.
        if self._options.rdzv_backend != "static":
            run_hosts.meet(store, host, hosts, _meeting_time(self._options))

    def serve_store(self, address: str, port: int) -> dist.Store:
        return run_hosts.serve(address, port, _GIVE_ADDRESS)

    def status(self, rank: int, process: subprocess.Popen) -> int | None:
        status, spare = subprocess.Popen.poll(process), self._folder / f"spare-{rank}"
        if not spare.exists():
            return status
        # A frozen server that the job has given up would keep the launcher waiting for ever.
        if status is None and (self._folder / f"lost-{spare.read_text()}").exists():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        # The trainers say that it has gone, and fail if they cannot do without it.
        return status and max(status, 0)

    def may_have_lost_a_host(self) -> bool:
        return any(self._folder.glob("lost-*"))

    def stop(self, ranks: dict[int, subprocess.Popen], number: int) -> None:
        # A second signal to the launcher leads here again, and gives the ranks no more time.
        if self._deadline is None:
            self._deadline = time.monotonic() + self._grace
            markers = self._folder.glob("exited-*")
            self._exits = {int(path.name.removeprefix("exited-")): int(path.read_text() or 0) for path in markers}
        for rank, process in ranks.items():
            if process.poll() is None and rank not in self._asked:
                self._asked.add(rank)
                alone = (self._folder / f"stops-itself-{process.pid}").exists()
                with contextlib.suppress(ProcessLookupError):
                    (os.kill if alone else os.killpg)(process.pid, number)
        late = {rank: process for rank, process in ranks.items() if not _ends_by(process, self._deadline)}
        for rank, process in late.items():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            _say(f"killed rank {rank}, which had not stopped after {self._grace:g} s. --shutdown-timeout allows more.")
        for process in late.values():
            _ends_by(process, time.monotonic() + _SHUTDOWN)

    def root_cause(self, error: ChildFailedError) -> tuple[str, int]:
        """What ended the job, and the exit status that stands for it."""
        folder = self._folder
        markers = [path.read_text().split() for path in folder.glob("failed")]
        raiser, kind = (int(markers[0][0]), markers[0][1]) if markers and markers[0] else (None, "")
        # A rank that ended without a traceback is the cause of the errors that name it, unless the launcher ended it.
        ended = [
            (rank, failure.exitcode)
            for rank, failure in error.failures.items()
            if rank not in self._asked and not (folder / f"raised-{rank}").exists()
        ]
        # One that had left its script may have been stopped while it waited for the others.
        ended += [(rank, status % 256) for rank, status in self._exits.items() if status % 256]
        if raiser is not None and (kind == "own" or not ended):
            left = f", after rank {min(self._exits)} had called sys.exit" if kind != "own" and self._exits else ""
            return f"rank {raiser} failed with the error above{left}", 1
        rank, status = ended[0] if ended else (min(error.failures), 1)
        if status > 0:
            return f"rank {rank} exited with status {status}", status
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        return f"rank {rank} was killed by {name}" + " (is the host out of memory?)" * (name == "SIGKILL"), 128 - status


def _ends_by(process: subprocess.Popen, deadline: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(deadline - time.monotonic(), 0))
    return process.returncode is not None


def _meeting_time(options: Any) -> float:
    try:
        return float(elastic.rendezvous_settings(options.rdzv_conf).get("timeout", _MEETING))
    except ValueError as error:
        raise UsageError(f"--rdzv-conf is {options.rdzv_conf!r}: {error}") from None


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
        supervisor = _Supervisor(options, folder, options.shutdown_timeout)
        try:
            elastic.launch(config, program, arguments, supervisor)
        except ChildFailedError as error:
            _kill_orphans(folder)
            return supervisor.root_cause(error)
        except SignalException:
            _kill_orphans(folder)
            raise
        return "", 0


def _on_one_host(options: Any) -> tuple[str, int]:
    os.environ[secret.VARIABLE] = secret.of_job() or secrets.token_hex(32)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK)
    options.rdzv_backend, options.rdzv_endpoint, options.node_rank = "static", "", 0
    # The agent would restart on the same store, where torch's process groups find their predecessors' addresses.
    restarts, port, count = options.max_restarts, options.master_port or 0, 0
    options.max_restarts = min(restarts, 0)
    while True:
        os.environ["OARLOCK_RUN_ATTEMPT"] = f"{count} {restarts}"
        gc.collect()  # the last attempt's agent holds the last store, and so its port
        store = run_hosts.serve("127.0.0.1", port, "Leave --master-port out for a free one.")
        options.master_addr, options.master_port = store.host, store.port
        run_hosts.challenge(store, 1)
        reason, status = _attempt(options)
        del store
        if not status or count == restarts:
            return reason, status
        count += 1
        _say(f"{reason}. Starting again, restart {count} of {restarts}.")


def _on_several_hosts(options: Any, hosts: int) -> tuple[str, int]:
    static = options.rdzv_backend == "static"
    if static and not 0 <= options.node_rank < hosts:
        raise UsageError(f"--node-rank is {options.node_rank}. Give a number from 0 to {hosts - 1}.")
    options.master_port = options.master_port or _STATIC_PORT
    try:
        endpoint = torchrun.get_rdzv_endpoint(options)
        master, port = parse_rendezvous_endpoint(endpoint, _STATIC_PORT if static else _C10D_PORT)
    except ValueError as error:
        raise UsageError(str(error)) from None
    os.environ[secret.VARIABLE] = secret.of_job() or secret.of_user()
    if master in ("localhost", "127.0.0.1") and not options.local_addr:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK)
    store = None
    if static:
        # Before the agent starts, which would give a stranger the place that it asks for.
        if options.node_rank == 0:
            store = run_hosts.serve(options.local_addr or master, port, _GIVE_ADDRESS)
        else:
            store = run_hosts.connect(master, port, options.node_rank, _meeting_time(options))
        run_hosts.meet(store, options.node_rank, hosts, _meeting_time(options))
    elif options.rdzv_backend == "c10d" and "store_type=file" not in options.rdzv_conf:
        # As in torchrun, the first launcher that can listen at the endpoint serves it.
        with contextlib.suppress(UsageError):
            store = run_hosts.serve(master, port, _GIVE_ADDRESS)
        with contextlib.suppress(OSError):
            options.local_addr = options.local_addr or net.address_towards(master)
    outcome = _attempt(options)
    del store
    return outcome


def _join_tasks(command: Command) -> None:
    """Where `srun` or `mpirun` started one launcher for each host, give the flags that make them one job."""

    def given(flag: str) -> str | None:
        return command.flags.get(f"--{flag}", os.environ.get(f"PET_{flag.upper().replace('-', '_')}"))

    try:
        task = launchers.task()
        if task is None or "--standalone" in command.flags or given("nnodes") not in (None, str(task.size)):
            return
        command.flags["--nnodes"] = str(task.size)
        if given("rdzv-backend") in (None, "static"):
            command.flags["--node-rank"] = given("node-rank") or str(task.rank)
        if not given("rdzv-endpoint") and not given("master-addr"):
            command.flags["--master-addr"] = task.master_address()
            command.flags["--master-port"] = given("master-port") or str(task.master_port())
            if given("rdzv-backend") == "c10d":
                command.flags["--rdzv-endpoint"] = f"{command.flags['--master-addr']}:{command.flags['--master-port']}"
    except CommError as error:
        raise UsageError(str(error)) from None


def launch(command: Command) -> int:
    """Run the job, and return the exit status."""
    _join_tasks(command)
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
    # A set of strings has an order of its own in each process, and ranks that loop over one would part ways.
    if os.environ.get("PYTHONHASHSEED", "") in ("", "random"):
        os.environ["PYTHONHASHSEED"] = "0"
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
            reason, status = _on_several_hosts(options, hosts)
    except SignalException as error:
        reason, status = f"stopped by {error.sigval.name}", 128 + error.sigval
    except KeyboardInterrupt:
        reason, status = "stopped by SIGINT", 128 + signal.SIGINT
    except CommError as error:
        reason, status = str(error).removesuffix("."), 1
    except (dist.DistError, RendezvousError) as error:
        reason, status = f"could not meet the other hosts: {type(error).__name__}: {error}", 1
    except FileNotFoundError as error:
        raise UsageError(f"cannot run {error.filename!r}: {error.strerror}.") from None
    if status:
        _say(f"{reason}.")
    return status


def _names_master(command: Command) -> bool:
    return "--master-addr" in command.flags or "PET_MASTER_ADDR" in os.environ
