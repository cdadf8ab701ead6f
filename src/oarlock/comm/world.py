"""Start oarlock in this process: from torch's process group if there is one, or the environment, or alone.

Oarlock never creates torch's default process group, so a program is free to do so before or after.
"""

import collections
import contextlib
import os
import socket
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from oarlock.comm.group import Group
from oarlock.comm.job import Job, own_address
from oarlock.comm.settings import settings, to_seconds
from oarlock.errors import CommError

_BACKENDS = ("gloo", "nccl", "oarlock", "cpu:gloo,cuda:nccl", "cuda:nccl,cpu:gloo")
_LAUNCH = "Start the script with `oarlock run` or torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."


class World:
    def __init__(self, job: Job | None) -> None:
        self.job = job
        self.rank, self.size = (job.rank, job.size) if job else (0, 1)
        self.groups: dict[tuple[int, ...], Group] = {}
        self.made: collections.Counter[tuple[int, ...]] = collections.Counter()
        self.everyone = self.groups[tuple(range(self.size))] = Group(job, self.rank, tuple(range(self.size)), "")


_world: World | None = None
_starting = threading.Lock()


def store_prefix() -> str:
    # A launcher may keep one store over restarts, with the last attempt's addresses still in it.
    return f"oarlock/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"


def store_host(store: Any) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _integer(name: str, low: int, high: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text.isdecimal() or not low <= int(text) <= high:
        found = f"is {text!r}, not a number from {low} to {high}" if text else "is not set"
        raise CommError(f"{name} {found}. {_LAUNCH}")
    return int(text)


def _serve_store(address: str, master: str, port: int, timeout: timedelta) -> dist.Store:
    """Shared (`multi_tenant`) with a later `init_process_group`, which would otherwise find the port taken."""
    options: dict[str, Any] = {"is_master": True, "timeout": timeout, "wait_for_workers": False, "multi_tenant": True}
    if master in ("localhost", "127.0.0.1"):
        # Torch listens on every interface unless it is handed a socket. This process may be serving the port already.
        with contextlib.suppress(OSError):
            options["master_listen_fd"] = socket.create_server((address, port), backlog=1024).detach()
    return dist.TCPStore(master, port, **options)


def _job_from_environment() -> Job | None:
    if not os.environ.get("WORLD_SIZE") or (size := _integer("WORLD_SIZE", 1, 1 << 20)) == 1:
        return None
    rank, port = _integer("RANK", 0, size - 1), _integer("MASTER_PORT", 1, 65535)
    if not (master := os.environ.get("MASTER_ADDR")):
        raise CommError(f"MASTER_ADDR is not set. {_LAUNCH}")
    hosts_store = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    timeout = timedelta(seconds=settings.timeout)
    try:
        if hosts_store:
            store = _serve_store("127.0.0.1", master, port, timeout)
        else:
            store = dist.TCPStore(master, port, timeout=timeout)
    except dist.DistError as error:
        problem = "cannot listen on" if hosts_store else "cannot reach rank 0 at"
        raise CommError(f"rank {rank} {problem} {master}:{port}. Check MASTER_ADDR and MASTER_PORT. {error}") from None
    return Job(dist.PrefixStore(store_prefix(), store), rank, size, own_address(master, size), hosts_store)


def _job_from_torch() -> Job | None:
    rank, size = dist.get_rank(), dist.get_world_size()
    if size == 1:
        return None
    store = dist.distributed_c10d._get_default_store()
    host = store_host(store)
    hosts_store = rank == 0 and host is not None and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return Job(dist.PrefixStore(store_prefix(), store), rank, size, own_address(host, size), hosts_store)


def current() -> World:
    world = _world
    # A process that began alone may have joined others through torch since.
    if world is None or (world.job is None and dist.is_initialized() and dist.get_world_size() > 1):
        return _start()
    return world


def _start() -> World:
    global _world
    with _starting:
        if _world is None or _world.job is None:
            settings.load()
            _world = World(_job_from_torch() if dist.is_initialized() else _job_from_environment())
        return _world


def init(backend: str | None = None, timeout: float | timedelta | None = None) -> None:
    """Join the job. Optional, since first use does it, and harmless to repeat.

    `backend` names the engine for what shared memory cannot carry: by default Gloo for CPU tensors and NCCL for CUDA
    tensors, and with "gloo" Gloo for both. `timeout`, in seconds or as a timedelta, bounds every wait from now on.
    """
    settings.load()
    if backend is not None:
        if str(backend).lower() not in _BACKENDS:
            raise CommError(f"init: there is no backend {backend!r}. Use 'gloo' or 'nccl', or leave it out.")
        if str(backend).lower() == "nccl" and not (dist.is_nccl_available() and torch.cuda.is_available()):
            raise CommError("init: 'nccl' needs a CUDA build of torch and a GPU. Leave the backend out to use the CPU.")
        settings.nccl = str(backend).lower() != "gloo"
    if timeout is not None:
        settings.timeout = to_seconds(timeout, "init: timeout")
    current()


def rank() -> int:
    """This process's number in the job, from 0."""
    return current().rank


def world_size() -> int:
    """The number of processes in the job: 1 under plain `python`."""
    return current().size


def checking() -> bool:
    """Whether OARLOCK_CHECK=1 asks for the checks that cost traffic."""
    if not settings.loaded:
        settings.load()
    return settings.checking


def set_checking(enabled: bool) -> None:
    """Override OARLOCK_CHECK. Every rank must do so at the same point."""
    settings.load()
    settings.checking = enabled


def check_ranks(name: str, ranks: tuple[int, ...], size: int) -> None:
    if not ranks or len(set(ranks)) < len(ranks) or not all(0 <= rank < size for rank in ranks):
        raise CommError(f"{name}: got ranks {list(ranks)}. Give one or more of the ranks 0 to {size - 1}, each once.")


def group_of(ranks: tuple[int, ...]) -> Group:
    """The one group of `ranks`, in that order. It needs nobody else, and connects when it first communicates."""
    world = current()
    if (group := world.groups.get(ranks)) is None:
        check_ranks("a group", ranks, world.size)
        if world.rank not in ranks:
            raise CommError(f"rank {world.rank} is not among ranks {list(ranks)}, and cannot communicate as one.")
        group = world.groups.setdefault(ranks, Group(world.job, world.rank, ranks, ""))
    return group


def _disconnect_child() -> None:
    """A forked child that used its parent's segment would corrupt the parent's calls."""
    for group in _world.groups.values() if _world else ():
        group._links.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disconnect_child)
