"""Time peers in turns on two ranks of one thread each, so that a noisy moment costs them all alike."""

import os
import random
import statistics
import sys
import time
from collections.abc import Callable

import torch

import oarlock as ol


def on_two_ranks() -> None:
    """Start this script again under `oarlock run`, unless it is one of the ranks already."""
    if "RANK" not in os.environ:
        command = [sys.executable, "-c", "from oarlock.cli import main; main()", "run", "-n", "2", *sys.argv]
        os.execve(sys.executable, command, {**os.environ, "OMP_NUM_THREADS": "1"})
    torch.set_num_threads(1)


def in_turns(peers: dict[str, Callable[[], object]], rounds: int, calls: int = 1, warmup: int = 2) -> dict[str, float]:
    """Each peer's median seconds a call, on the slower rank.

    The order changes each round, since a peer is slower after one whose threads still spin, or that left a rank idle.
    """
    order, shuffler = list(enumerate(peers.values())), random.Random(0)
    seconds = torch.zeros(rounds, len(peers), dtype=torch.float64)
    for run in peers.values():
        for _ in range(warmup):
            run()
    for turn in range(rounds):
        shuffler.shuffle(order)
        for column, run in order:
            ol.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            seconds[turn, column] = (time.perf_counter() - start) / calls
    ol.all_reduce(seconds, ol.ReduceOp.MAX)
    return dict(zip(peers, map(statistics.median, seconds.T.tolist()), strict=True))


def alone(run: Callable[[], object], threads: int = 1) -> Callable[[], object]:
    """For the one-process peer: rank 0 runs it while the other rests."""

    def call() -> None:
        if ol.rank() == 0:
            torch.set_num_threads(threads)
            run()
            torch.set_num_threads(1)

    return call


def one_process(run: Callable[[], object]) -> dict[str, Callable[[], object]]:
    """With a rank's one thread, and with both cores, as a user of this host would run it."""
    return {"one process": alone(run), "one process, both cores": alone(run, threads=2)}


def report(title: str, seconds: dict[str, float]) -> None:
    say(title)
    for peer, taken in seconds.items():
        say(f"  {peer:28}{taken * 1e3:8.1f} ms   {taken / seconds['oarlock']:.2f}x oarlock's time")


def say(line: str = "") -> None:
    if ol.rank() == 0:
        print(line, flush=True)
