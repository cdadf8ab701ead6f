"""Find the store through which the ranks of a job meet, and the part of it that belongs to this attempt."""

import contextlib
import json
import os
import secrets
import socket
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from oarlock.comm.control.job import Job, check_reachable, host_identity, own_address
from oarlock.comm.control.sockets import listen
from oarlock.comm.settings import settings
from oarlock.errors import CommError

_LAUNCH = "Start the script with `oarlock run` or torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
# Seconds for which a finished rank 0 waits for ranks that have not joined: those that may still be starting, and
# those that torch has met already.
_LATE_START, _LATE_USE = 30.0, 2.0
_beacons: list[socket.socket] = []


def _integer(name: str, low: int, high: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text.isdecimal() or not low <= int(text) <= high:
        found = f"is {text!r}, not a number from {low} to {high}" if text else "is not set"
        raise CommError(f"{name} {found}. {_LAUNCH}")
    return int(text)


def _launcher_has_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _serve(master: str, port: int, timeout: timedelta) -> dist.Store:
    """Shared (`multi_tenant`) with a later `init_process_group`, which would otherwise find the port taken."""
    options: dict[str, Any] = {"is_master": True, "timeout": timeout, "wait_for_workers": False, "multi_tenant": True}
    if master in ("localhost", "127.0.0.1"):
        # Torch listens on every interface unless it is handed a socket. This process may be serving the port already.
        with contextlib.suppress(OSError):
            options["master_listen_fd"] = listen("127.0.0.1", port).detach()
    return dist.TCPStore(master, port, **options)


def _await_port(master: str, port: int, rank: int) -> None:
    """Torch's own retries are slow to notice a late start, say nothing useful, and cannot be interrupted."""
    start, notice = time.monotonic(), settings.notice
    while True:
        try:
            socket.create_connection((master, port), 2.0).close()
            return
        except OSError as error:
            problem = f"rank 0 at {master}:{port} ({error}). Check that it runs, and MASTER_ADDR and MASTER_PORT."
        waited = time.monotonic() - start
        if waited > settings.timeout:
            raise CommError(f"rank {rank} timed out after {settings.timeout:g} s waiting for {problem}")
        if waited > notice:
            notice *= 4
            settings.say(f"rank {rank} has waited {waited:.0f} s for {problem}")
        time.sleep(0.02)


def join_from_environment() -> Job | None:
    """None stands for a world of one."""
    if not os.environ.get("WORLD_SIZE") or (size := _integer("WORLD_SIZE", 1, 1 << 20)) == 1:
        return None
    rank, port = _integer("RANK", 0, size - 1), _integer("MASTER_PORT", 1, 65535)
    if not (master := os.environ.get("MASTER_ADDR")):
        raise CommError(f"MASTER_ADDR is not set. {_LAUNCH}")
    timeout = timedelta(seconds=settings.timeout)
    try:
        if rank == 0 and not _launcher_has_store():
            store = _serve(master, port, timeout)
        else:
            _await_port(master, port, rank)
            store = dist.TCPStore(master, port, timeout=timeout)
        return join_through(store, rank, size, "world")
    except dist.DistError as error:
        raise CommError(f"rank {rank} cannot use {master}:{port}. Check MASTER_ADDR and MASTER_PORT. {error}") from None


def join_through(store: dist.Store, rank: int, size: int, purpose: str) -> Job | None:
    """Join the ranks that share `store`, apart from those who use it for another `purpose`."""
    if size == 1:
        return None
    inner: Any = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    master = inner.host if isinstance(inner, dist.TCPStore) else None
    address, needed = own_address(master, size), rank == 0 and master is not None and not _launcher_has_store()
    # A launcher keeps one store over restarts, with the addresses of the last attempt still in it.
    store = dist.PrefixStore(f"oarlock/{purpose}", store)
    if _launcher_has_store() and os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
        attempt, needed = _attempt_of_rank_zero(store, rank, address), rank == 0
    else:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    # It also outlives a destroy_process_group.
    start = store.add(f"{attempt}/starts/{rank}", 1)
    linger = (_LATE_START if purpose == "world" else _LATE_USE) if needed else 0.0
    return Job(dist.PrefixStore(f"{attempt}/{start}", store), rank, size, address, linger)


def _attempt_of_rank_zero(store: dist.Store, rank: int, address: str) -> str:
    """Launchers on different hosts count restarts differently, so rank 0 names the attempt.

    Beside the name it gives a port that is open while it lives, which tells its entry from a dead predecessor's.
    """
    if rank == 0:
        _beacons.append(listen(address))
        port = _beacons[-1].getsockname()[1]
        entry = {"name": secrets.token_hex(8), "address": address, "port": port, "host": host_identity()}
        store.set("attempt", json.dumps(entry))
        return entry["name"]
    deadline = time.monotonic() + settings.timeout
    while time.monotonic() < deadline:
        if store.check(["attempt"]):
            entry = json.loads(store.get("attempt"))
            check_reachable(0, entry)
            with contextlib.suppress(OSError):
                socket.create_connection((entry["address"], entry["port"]), 2.0).close()
                return entry["name"]
        time.sleep(0.02)
    raise CommError(f"rank {rank} timed out after {settings.timeout:g} s waiting for rank 0 to start oarlock.")
