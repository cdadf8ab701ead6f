"""Time a step through two parameter servers with replicas, and in geo mode, against the same without.

`python benchmarks/sparse_servers.py [ROUNDS]`. One trainer and two servers have a thread each, and the modes take
turns. CPU time is that of all three processes.
"""

import multiprocessing
import random
import socket
import statistics
import sys
import time

import numpy as np
import torch

from oarlock import rpc, sparse

SLOTS, BATCH, DIM, IDS_A_SLOT, EXPONENT = 26, 4096, 16, 100_000, 1.05
BATCHES, GEO_STEPS = 12, 12
SERVERS = ["server1", "server2"]


def zipf_batches():
    generator = np.random.default_rng(0)
    weights = np.arange(1, IDS_A_SLOT + 1, dtype=np.float64) ** -EXPONENT
    ranks = np.searchsorted(np.cumsum(weights / weights.sum()), generator.random((BATCHES, BATCH, SLOTS)))
    return list((torch.from_numpy(ranks) + torch.arange(SLOTS) * IDS_A_SLOT) * 0x2545F4914F6CDD1D)


def serve(rank, endpoint):
    torch.set_num_threads(1)
    assert sparse.Servers  # imported before a call can arrive
    rpc.init_rpc(f"server{rank}", rank, 3, endpoint)
    rpc.shutdown()


def clocks():
    cpu = time.process_time() + sum(rpc.rpc_sync(name, time.process_time) for name in SERVERS)
    return np.array([time.perf_counter(), cpu])


def milliseconds(rows, batches, grad):
    """Wall and CPU time of a step."""
    start = clocks()
    for ids in batches:
        rows(ids).backward(grad)
    rows.table.flush()
    return (clocks() - start) * 1000 / len(batches)


def main(rounds):
    torch.set_num_threads(1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=serve, args=(rank, endpoint), daemon=True) for rank in (1, 2)]
    for process in processes:
        process.start()
    rpc.init_rpc("trainer", 0, 3, endpoint)
    modes = {
        "synchronous": ({}, "synchronous"),
        "synchronous, replicas=2": ({"replicas": 2}, "synchronous"),
        "asynchronous": ({"synchronous": False}, "asynchronous"),
        "asynchronous, replicas=2": ({"synchronous": False, "replicas": 2}, "asynchronous"),
        f"geo_steps={GEO_STEPS}": ({"geo_steps": GEO_STEPS}, "asynchronous"),
    }
    tables = {
        name: sparse.Embedding(
            sparse.Table(
                DIM,
                servers=sparse.Servers(SERVERS, timeout=60, **options),
            )
        )
        for name, (options, _) in modes.items()
    }
    batches, grad, times = zipf_batches(), torch.randn(BATCH, SLOTS, DIM), {name: [] for name in modes}
    for rows in tables.values():
        milliseconds(rows, batches, grad)
    for _ in range(rounds):
        for name in random.sample(list(modes), len(modes)):
            times[name].append(milliseconds(tables[name], batches, grad))
    print(f"Pull and push of {SLOTS} x {BATCH} ids through two servers, Adagrad, Zipf exponent {EXPONENT}")
    for name, (_, base) in modes.items():
        wall, cpu = (statistics.median(column) for column in np.transpose(times[name]))
        ratios = np.median(np.divide(times[name], times[base]), axis=0)
        print(f"  {name:26} {wall:6.2f} ms {ratios[0]:5.2f}x the time   {cpu:6.2f} ms of CPU {ratios[1]:5.2f}x")
    rpc.shutdown()
    for process in processes:
        process.join()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 15)
