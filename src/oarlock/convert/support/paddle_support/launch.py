"""Start ranks, and translate between PyTorch's environment variables and Paddle's."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
from collections.abc import Callable
from typing import Any

_PADDLES = {"RANK": "PADDLE_TRAINER_ID", "WORLD_SIZE": "PADDLE_TRAINERS_NUM", "LOCAL_RANK": "PADDLE_LOCAL_RANK"}


def export_ranks() -> None:
    for name, paddles in _PADDLES.items():
        if paddles in os.environ:
            os.environ.setdefault(name, os.environ[paddles])
    hosts = [endpoint.rpartition(":")[0] for endpoint in os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")]
    if hosts[0] and (rank := int(os.environ.get("RANK", len(hosts)))) < len(hosts):
        os.environ.setdefault("LOCAL_RANK", str(hosts[:rank].count(hosts[rank])))
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(hosts.count(hosts[rank])))


def setting(name: str, given: int | None) -> int:
    """RANK or WORLD_SIZE: an argument wins over the environment, and Paddle is told."""
    if given is None or given < 0:
        if name not in os.environ:
            raise ValueError(f"{name.lower()} is not known: pass it, or set {_PADDLES[name]} or {name}")
        given = int(os.environ[name])
    os.environ[_PADDLES[name]] = str(given)
    return given


def master(init_method: str | None = None, shift: int = 0) -> str:
    if init_method and init_method.startswith("tcp://"):
        return init_method[len("tcp://") :].partition("?")[0].replace("localhost:", "127.0.0.1:")
    if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
        raise ValueError("Paddle's ranks meet at a host and a port: set MASTER_ADDR and MASTER_PORT")
    return master(f"tcp://{os.environ['MASTER_ADDR']}:{int(os.environ['MASTER_PORT']) + shift}")


def spawn(
    fn: Callable[..., Any], args: tuple = (), nprocs: int = 1, *, daemon: bool = False, start_method: str = "spawn"
) -> None:
    """Run `fn(index, *args)` in each process. The first to fail ends the others."""
    context: Any = multiprocessing.get_context(start_method)
    processes = [context.Process(target=fn, args=(index, *args), daemon=daemon) for index in range(nprocs)]
    running = {}
    try:
        for process in processes:
            process.start()
            running[process.sentinel] = process
        while running:
            for sentinel in multiprocessing.connection.wait(list(running)):
                process = running.pop(sentinel)
                process.join()
                if process.exitcode:
                    raise RuntimeError(f"process {processes.index(process)} ended with exit code {process.exitcode}")
    finally:
        for process in running.values():
            process.kill()
            process.join()
