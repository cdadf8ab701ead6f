"""Time click logs from a file to batches, against pandas reading and hashing the same file.

`python benchmarks/click_logs.py [ROWS]`. Everything has one thread, and peers take turns, so that a busy moment hits
all of them. The last table counts the bytes that one of four trainers reads.
"""

import functools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from oarlock import sparse

BATCH, PARTS, REPEATS, TRAINERS = 4096, 8, 3, 4
DENSE, SLOTS = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]


def criteo(rows):
    """Counts and codes with long tails, and 15% of the cells empty. The codes are integers."""
    generator = np.random.default_rng(0)

    def zipf(exponent, size):
        weights = np.arange(1, size + 1) ** -exponent
        return np.searchsorted(np.cumsum(weights / weights.sum()), generator.random(rows))

    columns = {name: zipf(1.5, 10**5) - 1 for name in DENSE}
    sizes = np.geomspace(4, 10**6, len(SLOTS)).astype(int)
    columns |= {name: (zipf(1.05, size) + 1) * 2654435761 % 2**32 for name, size in zip(SLOTS, sizes, strict=True)}
    gaps = {name: pd.arrays.IntegerArray(values, generator.random(rows) < 0.15) for name, values in columns.items()}
    return pd.DataFrame({"label": (generator.random(rows) < 0.25).astype(np.int8), **gaps})


def in_hexadecimal(column):
    codes, values = pd.factorize(column)
    return pd.array([f"{value:08x}" for value in values.tolist()], "str").take(codes, allow_fill=True)


def write_parts(frame, folder):
    folder.mkdir()
    for number in range(PARTS):
        part = frame[len(frame) * number // PARTS : len(frame) * (number + 1) // PARTS]
        part.to_parquet(folder / f"part-{number}.parquet", index=False)
    return folder


def ours(path, **options):
    return sum(len(batch.labels) for batch in sparse.ClickLog(path).batches(BATCH, **options))


def with_pandas(read, path):
    frame = read(path)
    ids = np.stack([pd.util.hash_pandas_object(frame[name], index=False).to_numpy() for name in SLOTS], axis=1)
    labels, dense = (frame[names].to_numpy(np.float32, copy=True, na_value=0) for names in ("label", DENSE))
    batches = zip(*(torch.from_numpy(x).split(BATCH) for x in (labels, dense, ids.view(np.int64))), strict=True)
    return sum(len(batch[0]) for batch in batches)


def compare(title, path, rows, read):
    readers = {
        "oarlock": ours,
        "oarlock, shuffled": functools.partial(ours, shuffle=True),
        "pandas": functools.partial(with_pandas, read),
    }
    times = {name: [] for name in readers}
    for _ in range(REPEATS):
        for name, reader in readers.items():
            start = time.process_time()
            assert reader(path) == rows
            times[name].append(time.process_time() - start)
    print(f"\n{title}, {rows:,} rows")
    for name, taken in times.items():
        print(f"  {name:20} {rows / min(taken):11,.0f} rows/s {min(taken) / min(times['oarlock']):6.2f}x the time")


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def shares(folder):
    print(f"\nWhat one of {TRAINERS} trainers takes of the Parquet folder, against one process")
    for name, options in {"in order": {}, "streams=4": {"streams": 4}, "shuffled": {"shuffle": True}}.items():
        costs = []
        for rank, size in ((0, 1), (1, TRAINERS)):
            start = np.array([bytes_read(), time.process_time()])
            ours(folder, rank=rank, world_size=size, **options)
            costs.append([bytes_read(), time.process_time()] - start)
        print("  {:20} {:4.0%} of the bytes, {:4.0%} of the time".format(name, *costs[1] / costs[0]))


def main(rows, folder):
    integers = criteo(rows)
    strings = integers.assign(**{name: in_hexadecimal(integers[name]) for name in SLOTS})
    read_parquet = functools.partial(pd.read_parquet, use_threads=False)
    compare("Parquet, slots of strings", write_parts(strings, folder / "strings"), rows, read_parquet)
    compare("Parquet, slots of integers", write_parts(integers, folder / "integers"), rows, read_parquet)
    strings[: rows // 2].to_csv(folder / "day_0.txt", sep="\t", header=False, index=False)
    types = dict.fromkeys(["label", *DENSE], np.float32) | dict.fromkeys(SLOTS, "str")
    read_csv = functools.partial(pd.read_csv, sep="\t", names=list(types), dtype=types)
    compare("Criteo's text", folder / "day_0.txt", rows // 2, read_csv)
    shares(folder / "strings")


if __name__ == "__main__":
    torch.set_num_threads(1)
    pa.set_cpu_count(1)
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]) if sys.argv[1:] else 98 * BATCH, Path(folder))
