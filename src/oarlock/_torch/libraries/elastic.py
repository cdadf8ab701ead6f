"""torchrun's agent, with hooks where it has none. Only the launcher's process imports this."""

import abc
import contextlib
import functools
import signal
import subprocess
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import _TERMINAL_STATE_SYNC_ID, RunResult, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.rendezvous.utils import _parse_rendezvous_config
from torch.distributed.elastic.utils.store import _barrier_nonblocking
from torch.distributed.launcher import api

from oarlock._torch.patches.replacing import require_lookup

_REGROUPING = "oarlock/regrouping"
_WAIT_FOR_LOST_HOST = 15  # seconds at the exit barrier, where the agent's own are 300

rendezvous_settings = _parse_rendezvous_config
"""The value of `--rdzv-conf`, as a dict."""


class Hooks(abc.ABC):
    @abc.abstractmethod
    def after_rendezvous(self, store: dist.Store, host: int, hosts: int) -> None:
        """Runs before each start of this host's ranks."""

    @abc.abstractmethod
    def serve_store(self, address: str, port: int) -> dist.Store:
        """The store that a dynamic rendezvous gives the ranks. The agent's own would listen everywhere."""

    @abc.abstractmethod
    def status(self, rank: int, process: subprocess.Popen) -> int | None:
        """Takes the place of `process.poll`. Anything but None or 0 ends the job."""

    @abc.abstractmethod
    def may_have_lost_a_host(self) -> bool:
        """Whether the job has gone on without some rank, whose launcher may never reach the exit barrier."""

    @abc.abstractmethod
    def stop(self, ranks: dict[int, subprocess.Popen], number: int) -> None:
        """End these processes, asking with the signal `number`. After a failure the agent ignores its own timeout."""


def launch(config: api.LaunchConfig, program: Any, arguments: list[str], hooks: Hooks) -> None:
    """As `elastic_launch`, for a `program` that is a command."""

    class Agent(LocalElasticAgent):
        def _rendezvous(self, worker_group: Any) -> None:
            handler = worker_group.spec.rdzv_handler
            handler._create_tcp_store_server = hooks.serve_store
            # Left alone, old hosts keep the first round's store, and a host that joins waits to be told of a new one.
            handler._bootstrap_store_info = None
            super()._rendezvous(worker_group)
            hooks.after_rendezvous(worker_group.store, worker_group.group_rank, worker_group.group_world_size)

        def _start_workers(self, worker_group: Any) -> dict[int, Any]:
            pids = super()._start_workers(worker_group)
            context: Any = self._pcontext
            ranks = {w.global_rank: context.subprocess_handlers[w.local_rank].proc for w in worker_group.workers}
            context._close = lambda death_sig=signal.SIGTERM, timeout=None: hooks.stop(ranks, death_sig)
            for rank, process in ranks.items():
                process.poll = functools.partial(hooks.status, rank, process)
            return pids

        def _exit_barrier(self) -> None:
            if hooks.may_have_lost_a_host():
                self._exit_barrier_timeout = _WAIT_FOR_LOST_HOST
            super()._exit_barrier()

        def _restart_workers(self, worker_group: Any) -> None:
            if worker_group.state == WorkerState.HEALTHY:
                with contextlib.suppress(dist.DistError):
                    worker_group.store.set(_REGROUPING, "")
            super()._restart_workers(worker_group)

        def _monitor_workers(self, worker_group: Any) -> RunResult:
            result = super()._monitor_workers(worker_group)
            # Ranks end when another host stops its own to let a new host in. That is neither failure nor success.
            if result.state != WorkerState.HEALTHY and config.min_nodes < config.max_nodes:
                with contextlib.suppress(dist.DistError):
                    if worker_group.store.check([_REGROUPING]):
                        return RunResult(WorkerState.HEALTHY)
            return result

        def run(self, role: str = "default") -> Any:
            try:
                return super().run(role)
            except SignalException:
                # Hosts whose ranks stopped in good order would wait five minutes for this one at the exit barrier.
                if self._store is not None and (hosts := self._worker_group.group_world_size or 1) > 1:
                    with contextlib.suppress(dist.DistError):
                        _barrier_nonblocking(self._store, hosts, _TERMINAL_STATE_SYNC_ID)
                raise

    require_lookup(api, "LocalElasticAgent", api.launch_agent)
    for caller, names in [
        (LocalElasticAgent._initialize_workers, ("_rendezvous", "_start_workers")),
        (LocalElasticAgent._invoke_run, ("_monitor_workers", "_restart_workers")),
    ]:
        for name in names:
            require_lookup(LocalElasticAgent, name, caller)
    setattr(api, "LocalElasticAgent", Agent)  # noqa: B010
    api.elastic_launch(config, program)(*arguments)
