"""Which RPC workers hold a table's rows and which train it, and how the ranks of one job take those roles."""

import atexit
import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Any

from oarlock import _torch, comm, rpc
from oarlock._util import launch
from oarlock.sparse.engine.budget import Budget
from oarlock.sparse.engine.spec import check_integer
from oarlock.sparse.errors import ServerError, TableError
from oarlock.sparse.optimizers import check_number
from oarlock.sparse.ps import joining
from oarlock.sparse.ps.client import RemoteBackend, close_all
from oarlock.sparse.ps.geo import GeoBackend
from oarlock.sparse.ps.ring import Ring

_MAX_SERVERS = 2**16 - 1

joining.install()


def _names(role: str, workers: Any) -> tuple[str, ...]:
    workers = [workers] if isinstance(workers, str | rpc.WorkerInfo) else workers
    names = tuple(rpc.get_worker_info(worker).name for worker in workers)
    if not 0 < len(set(names)) == len(names) <= _MAX_SERVERS:
        raise TableError(f"Servers: the {role} are {list(names)}. Name one or more RPC workers, each once.")
    return names


def _checked(owner: str, servers: int, timeout: Any, replicas: Any, geo_steps: Any) -> dict[str, Any]:
    replicas = check_integer(f"{owner}: replicas", replicas, 1, _MAX_SERVERS)
    if replicas > max(servers, 1):
        raise TableError(
            f"{owner}: replicas={replicas} keeps each row on {replicas} servers, and the job has {servers}."
            " Give it more servers."
        )
    geo_steps = None if geo_steps is None else check_integer(f"{owner}: geo_steps", geo_steps, 1, 2**31)
    timeout = check_number(owner, "timeout", timeout, least=1e-3)
    return {"timeout": timeout, "replicas": replicas, "geo_steps": geo_steps}


@dataclasses.dataclass(frozen=True, init=False)
class Servers:
    """RPC workers that act as a table's parameter servers. Every trainer makes the same one; servers run no code.

    Args:
        names: The workers that hold the rows between them.
        trainers: The workers that train. By default all the others, or all if there are no others.
        synchronous: Whether a push waits for every trainer's, and they make one update.
        timeout: Seconds until a request is retried. A server that then ignores a ping for as long counts as dead.
        replicas: How many servers hold each row. The job goes on without a server while every row has a copy left.
        geo_steps: Paddle's geo mode, which is never synchronous: each trainer steps a copy of the table, and
            exchanges differences with the servers after this many pushes.

    Raises:
        ServerError: RPC is not running.
        TableError: There are fewer servers than replicas, or a setting is out of range.
    """

    names: tuple[str, ...]
    trainers: tuple[str, ...]
    synchronous: bool
    timeout: float
    replicas: int
    geo_steps: int | None

    def __init__(
        self,
        names: Sequence[Any],
        trainers: Sequence[Any] | None = None,
        *,
        synchronous: bool = True,
        timeout: float = 5.0,
        replicas: int = 1,
        geo_steps: int | None = None,
    ) -> None:
        if not rpc.is_initialized():
            raise ServerError("Servers are RPC workers. Call sparse.start_servers(count) or rpc.init_rpc(name) first.")
        names = _names("servers", names)
        if trainers is None:
            workers = [worker.name for worker in rpc.get_all_worker_infos()]
            trainers = [name for name in workers if name not in names] or workers
        vars(self).update(_checked("Servers", len(names), timeout, replicas, geo_steps))
        vars(self).update(names=names, trainers=_names("trainers", trainers), synchronous=synchronous and not geo_steps)
        if self.replicas > 1:
            Ring(self.names, self.trainers, self.replicas).prepare(self.timeout)


_started: tuple[int, list[str], list[str]] | None = None


def start_servers(
    count: int, *, synchronous: bool = True, timeout: float = 5.0, replicas: int = 1, geo_steps: int | None = None
) -> Servers:
    """Make the job's last ranks parameter servers. Every rank calls it, before any other use of the job's ranks.

    The servers stay in this call until the trainers end, and then exit. The other ranks are the trainers, and from
    here on the whole world to `ol.world_size()`, meshes and `torch.distributed`.

    Args:
        count: How many ranks serve. With 0, the trainers hold the rows between them.
        synchronous, timeout, replicas, geo_steps: As for `Servers`.

    Returns:
        On trainers, the `servers` for a `Table`.

    Raises:
        ServerError: No rank is left to train, RPC is running already, or the ranks have formed a world already.
        TableError: There are fewer servers than replicas, or a setting is out of range.
    """
    global _started
    count = check_integer("start_servers: count", count, 0, _MAX_SERVERS)
    options = _checked("start_servers", count, timeout, replicas, geo_steps)
    if _started is None or not rpc.is_initialized():
        _started = count, *_take_role(count)
    if _started[0] != count:
        raise TableError(f"start_servers({count}): this job has started {_started[0]} servers already.")
    return Servers(*_started[1:], synchronous=synchronous, **options)


def _take_role(count: int) -> tuple[list[str], list[str]]:
    launch.export()
    rank, size = launch.position()
    if size <= count:
        raise ServerError(
            f"start_servers({count}) needs a trainer too, but the job has {size} rank{'s' * (size > 1)}."
            f" Start the script with `oarlock run -n {count + 1}` or more."
        )
    if rpc.is_initialized():
        raise ServerError("start_servers: RPC is running already. Name the workers instead: servers=['ps0', 'ps1'].")
    trainers, servers = [f"trainer{n}" for n in range(size - count)], [f"server{n}" for n in range(count)]
    # Each trainer can keep a few threads of a server waiting for the others.
    options = rpc.RpcBackendOptions(num_worker_threads=16 + 4 * len(trainers))
    rpc.init_rpc((trainers + servers)[rank], rank, size, rpc_backend_options=options)
    if rank >= len(trainers):
        rpc.shutdown()
        sys.exit(0)
    os.environ["WORLD_SIZE"] = str(len(trainers))
    if {"LOCAL_RANK", "LOCAL_WORLD_SIZE"} <= os.environ.keys():
        after_this_host = rank - int(os.environ["LOCAL_RANK"]) + int(os.environ["LOCAL_WORLD_SIZE"])
        local_servers = max(after_this_host - len(trainers), 0)
        os.environ["LOCAL_WORLD_SIZE"] = str(int(os.environ["LOCAL_WORLD_SIZE"]) - local_servers)
    # Exit handlers run last first, so ranks stuck in a collective hear that this one ended before it waits for them.
    atexit.register(_finish, os.getpid())
    if comm.world_size() != len(trainers):
        raise ServerError(
            "start_servers: the ranks have formed a world already, servers included. Call it before ol.init,"
            " ol.rank, a mesh or torch.distributed.init_process_group."
        )
    return servers or trainers, trainers


def _finish(process: int) -> None:
    """Flush the last pushes, and keep serving until the other workers have ended."""
    if os.getpid() == process and rpc.is_initialized() and getattr(sys, "last_value", None) is None:
        _torch.distributed.hang_up_gloo()  # the other trainers may be waiting for this one, under DDP
        close_all()
        rpc.shutdown()


def connect(servers: Any, spec: dict[str, Any], table_id: int | None, budget: Budget | None) -> RemoteBackend:
    """Open a table on `servers`, in any form that `Table` takes."""
    if not isinstance(servers, Servers):
        servers = start_servers(servers) if hasattr(servers, "__index__") else Servers(servers)
    return (GeoBackend if servers.geo_steps else RemoteBackend)(servers, spec, table_id, budget)
