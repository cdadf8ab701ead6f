"""Time the export of a table's weights, and lookups in the file against lookups in the training table.

`python benchmarks/serving.py [ROWS]`. Everything has one thread, and the lookups take turns.
"""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from oarlock import sparse

SLOTS, BATCH, DIM, DELTAS, BATCHES, ROUNDS = 26, 512, 16, 8, 20, 5


def seconds(function, *args, **options):
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


def main(folder, count):
    generator, table = np.random.default_rng(0), sparse.Table(DIM)
    ids = torch.from_numpy(generator.integers(-(2**63), 2**63 - 1, count))
    for part in ids.split(1 << 18):
        table.pull(part)

    def batch():
        return ids[(generator.zipf(1.05, (BATCH, SLOTS)) - 1) % count]

    paths = [folder / f"{number}.weights" for number in range(DELTAS + 1)]
    sparse.export_weights(table, folder / "half.weights", dtype=torch.float16)
    print(f"export: {count / seconds(sparse.export_weights, table, paths[0]) / 1e6:.1f} million rows a second")
    for base, path in itertools.pairwise(paths):
        table.push(batch(), torch.ones(BATCH, SLOTS, DIM))
        sparse.export_weights(table, path, base=base)
    print(f"open: {1e3 * seconds(sparse.open_weights, paths[0]):.1f} ms")
    files = {"float32": paths[:1], "float16": [folder / "half.weights"], f"{DELTAS} deltas": paths}
    tables = {"training table": table} | {name: sparse.open_weights(*own)["table"] for name, own in files.items()}
    modules = {name: sparse.Embedding(each).eval() for name, each in tables.items()}
    batches, times = [batch() for _ in range(BATCHES)], {name: [] for name in modules}
    with torch.no_grad():
        for each in batches * ROUNDS:
            for name, module in modules.items():
                times[name].append(seconds(module, each))
    for name, own in times.items():
        ratio = statistics.median(own) / statistics.median(times["training table"])
        print(f"lookup, {name}: {1e3 * statistics.median(own):.2f} ms ({ratio:.1f}x)")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), int(sys.argv[1]) if sys.argv[1:] else 4_000_000)
