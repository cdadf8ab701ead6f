"""Ranks started by hand, with no launcher and no store but rank 0's, that may fail in any way."""

import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

import tests.pool  # noqa: F401 (it has the fork server preload torch)
from tests.ports import free_port


@dataclass
class Outcome:
    status: int
    output: str


def here():
    """The caller's file as its rank knows it: pickling a function may change the name."""
    return sys._getframe(1).f_code.co_filename


def _rank(function, environment, log):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(environment)
    import torch

    torch.set_num_threads(1)
    cloudpickle.loads(function)(int(environment["RANK"]))


def by_hand(size, function, **environment):
    """Run `function(rank)` on each rank, and return how each process ended and what it wrote."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size), **environment}
    with tempfile.TemporaryDirectory() as folder:
        logs, processes = [Path(folder, str(rank)) for rank in range(size)], []
        try:
            for rank, log in enumerate(logs):
                log.touch()
                arguments = (cloudpickle.dumps(function), {**shared, "RANK": str(rank)}, log)
                processes.append(multiprocessing.get_context("forkserver").Process(target=_rank, args=arguments))
                processes[-1].start()
            for process in processes:
                process.join(90)
                assert process.exitcode is not None, f"a rank hangs: {[log.read_text() for log in logs]}"
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [Outcome(process.exitcode, log.read_text()) for process, log in zip(processes, logs, strict=True)]


def succeed_by_hand(size, function, **environment):
    outcomes = by_hand(size, function, **environment)
    assert [outcome.status for outcome in outcomes] == [0] * size, "\n".join(o.output for o in outcomes)
    return [outcome.output for outcome in outcomes]
