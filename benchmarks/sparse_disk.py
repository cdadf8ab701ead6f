"""Time a table five times its memory budget against the same table in memory, and measure its resident memory.

`python benchmarks/sparse_disk.py [ROWS [STEPS]]`. Every batch is new, and times are means, so merges count. The folder
is a temporary one, and the system's page cache serves most reads.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sparse_tables import BATCH, DIM, SLOTS, as_ids, ours, resident

from oarlock import sparse

EXPONENT, TIMES_THE_BUDGET, TURN = 1.05, 5, 20


def batches(size):
    generator, weights = np.random.default_rng(0), np.arange(1, size + 1, dtype=np.float64) ** -EXPONENT
    # Drawing from a large sample is as good as from the law, and much quicker.
    ranks = np.searchsorted(np.cumsum(weights / weights.sum()), (np.arange(1 << 23) + 0.5) / (1 << 23))
    sample = generator.permutation(size).astype(np.int32)[ranks]
    while True:
        yield as_ids(torch.from_numpy(sample[generator.integers(len(sample), size=(BATCH, SLOTS))]), size)


def filled(size, **options):
    torch.manual_seed(0)
    _, step, table = ours(sparse.Adagrad, size, **options)
    for numbers in torch.arange(size).split(BATCH):
        table.pull(as_ids(numbers[:, None], size))
    return step, table


def main(rows=10_000_000, steps=500):
    size, budget = rows // SLOTS, rows * 2 * 4 * DIM // TIMES_THE_BUDGET
    stream, seconds = batches(size), {"in memory": [], "with a budget": []}
    with tempfile.TemporaryDirectory() as folder:
        step, table = filled(BATCH, folder=folder, memory=1 << 20)
        for _ in range(20):
            step(next(stream))  # the kernels and a batch's buffers take memory too
        table.close()
        empty, contenders = resident(), {"in memory": filled(size)}
        before = resident()
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        contenders["with a budget"] = filled(size, folder=folder, memory=budget)
        for _ in range(steps // TURN):
            for name, (step, _) in contenders.items():
                for _ in range(TURN):
                    ids, start = next(stream), (time.perf_counter(), time.process_time())
                    step(ids)
                    seconds[name].append((time.perf_counter() - start[0], time.process_time() - start[1]))
        peak = resident("VmHWM") - before
    print(f"{rows:,} Adagrad rows of {2 * 4 * DIM} bytes, a budget of {budget / 1e6:.0f} MB, Zipf exponent {EXPONENT}")
    print(f"  peak resident memory {peak / 1e6:.0f} MB, {peak / budget:.2f}x the budget")
    print(f"  without a budget {(before - empty) / 1e6:,.0f} MB")
    times = {name: 1e3 * np.array(taken[steps // 5 :]) for name, taken in seconds.items()}  # once the cache is warm
    for name, taken in times.items():
        (wall, cpu), (ratio, cpu_ratio) = taken.mean(0), taken.mean(0) / times["in memory"].mean(0)
        print(
            f"  {name:14} {wall:6.2f} ms a step {ratio:5.2f}x, at worst {taken[:, 0].max():4.0f} ms;"
            f" CPU of all threads {cpu:6.2f} ms {cpu_ratio:5.2f}x"
        )


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    main(*map(int, sys.argv[1:]))
