"""Time sparse tables against nn.Embedding and FBGEMM, and measure their memory and pauses as they grow.

`python benchmarks/sparse_tables.py [growth] [steps]` runs the parts named, or both. Everything has one thread, and
peers take turns, so that a busy moment hits all of them. FBGEMM is left out if it is not installed.
"""

import multiprocessing
import os
import socket
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch

from oarlock import rpc, sparse

SLOTS, BATCH, DIM, IDS_A_SLOT = 26, 4096, 16, 100_000
EXPONENTS = (1.05, 1.2)
BATCHES, ROUNDS, LR = 12, 5, 0.05


def zipf_batches(exponent, size, count=BATCHES):
    """Batches of [BATCH, SLOTS] numbers below `size`, with the popular ones scattered, as real ids are."""
    generator = np.random.default_rng(0)
    weights = np.arange(1, size + 1, dtype=np.float64) ** -exponent
    ranks = np.searchsorted(np.cumsum(weights / weights.sum()), generator.random((count, BATCH, SLOTS)))
    return list(torch.from_numpy(generator.permutation(size)[ranks.clip(max=size - 1)]))


def as_ids(numbers, size):
    """Ids from all over int64, distinct among slots."""
    return (numbers + torch.arange(SLOTS) * size) * 0x2545F4914F6CDD1D


# Each contender is a function that prepares a batch, which is not timed, and one that takes a step.


def ours(optimizer, size=IDS_A_SLOT, **options):
    embedding = sparse.Embedding(sparse.Table(DIM, optimizer(lr=LR), **options))
    grad, clicks = torch.randn(BATCH, SLOTS, DIM), (torch.rand(BATCH) < 0.25).float()
    return (
        lambda numbers: as_ids(numbers, size),
        lambda ids: embedding(ids, clicks=clicks).backward(grad),
        embedding.table,
    )


def torch_embedding():
    embedding = torch.nn.Embedding(SLOTS * IDS_A_SLOT, DIM, sparse=True)
    optimizer, grad = torch.optim.Adagrad(embedding.parameters(), lr=LR), torch.randn(BATCH, SLOTS, DIM)

    def step(ids):
        optimizer.zero_grad()
        embedding(ids).backward(grad)
        optimizer.step()

    return lambda numbers: numbers + torch.arange(SLOTS) * IDS_A_SLOT, step


def fbgemm(optimizer):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(IDS_A_SLOT, DIM, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * SLOTS,
        optimizer=getattr(tbe.OptimType, optimizer),
        learning_rate=LR,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        stochastic_rounding=False,
    )
    offsets, grad = torch.arange(SLOTS * BATCH + 1), torch.randn(BATCH, SLOTS * DIM)
    return lambda numbers: numbers.T.flatten(), lambda ids: tables(ids, offsets).backward(grad)


def milliseconds(contenders, batches):
    """The median time of a step, after a round that makes the rows."""
    times = {name: [] for name in contenders}
    for turn in range(ROUNDS + 1):
        for name, (prepare, step, *_) in contenders.items():
            for ids in [prepare(numbers) for numbers in batches[name]]:
                start = time.perf_counter()
                step(ids)
                times[name] += [1e3 * (time.perf_counter() - start)] * (turn > 0)
    return {name: statistics.median(values) for name, values in times.items()}


def serve(endpoint):
    torch.set_num_threads(1)
    rpc.init_rpc("server", 1, 2, endpoint)
    rpc.shutdown()


def steps():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(endpoint,), daemon=True)
    server.start()
    rpc.init_rpc("trainer", 0, 2, endpoint)
    contenders = {
        "oarlock, Adagrad": ours(sparse.Adagrad),
        "oarlock, Adagrad, one server": ours(sparse.Adagrad, servers=["server"]),
        "oarlock, Adagrad, accessor": ours(sparse.Adagrad, accessor=sparse.CtrAccessor()),
        "oarlock, Adagrad, all admitted": ours(sparse.Adagrad, accessor=sparse.CtrAccessor(embedx_threshold=0)),
        "oarlock, row-wise": ours(sparse.RowwiseAdagrad),
        "nn.Embedding, Adagrad": torch_embedding(),
    }
    try:
        contenders |= {"FBGEMM, Adagrad": fbgemm("EXACT_ADAGRAD"), "FBGEMM, row-wise": fbgemm("EXACT_ROWWISE_ADAGRAD")}
    except ImportError:
        print("FBGEMM is left out. To add it: pip install --no-deps fbgemm-gpu-cpu==1.8.0")
    for exponent in EXPONENTS:
        batches = zipf_batches(exponent, IDS_A_SLOT)
        distinct = len(as_ids(batches[0], IDS_A_SLOT).unique()) / (SLOTS * BATCH)
        print(f"\nPull and push of {SLOTS} x {BATCH} ids, Zipf exponent {exponent}, {distinct:.0%} distinct")
        times = milliseconds(contenders, dict.fromkeys(contenders, batches))
        for name, taken in times.items():
            base = times["oarlock, row-wise" if "row-wise" in name else "oarlock, Adagrad"]
            print(
                f"  {name:30} {taken:6.2f} ms {SLOTS * BATCH / taken / 1e3:5.1f} M ids/s {taken / base:6.2f}x the time"
            )
    rpc.shutdown()
    server.join()


def resident(field="VmRSS"):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def growth():
    contenders, batches, payload = {}, {}, 2 * 4 * DIM
    print(f"\nAdagrad rows of {payload} bytes")
    prepare, step, _ = ours(sparse.Adagrad)
    for numbers in zipf_batches(EXPONENTS[0], IDS_A_SLOT, 2):
        step(prepare(numbers))  # loading the kernels takes time and memory too
    grad = torch.randn(BATCH, SLOTS, DIM)
    for rows in (1_000_000, 10_000_000):
        size, name = rows // SLOTS, f"{rows:,} rows"
        contenders[name], batches[name] = ours(sparse.Adagrad, size=size), zipf_batches(EXPONENTS[0], size)
        table, before, pushes = contenders[name][2], resident(), []
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        for numbers in torch.arange(size).split(BATCH):
            ids, start = as_ids(numbers[:, None], size), time.perf_counter()
            table.push(ids, grad[: len(ids)])
            pushes.append(1e3 * (time.perf_counter() - start))
        now, peak = ((resident(field) - before) / len(table) for field in ("VmRSS", "VmHWM"))
        median, worst = statistics.median(pushes), max(pushes)
        print(f"  {name:16} {now:.0f} bytes a row, at peak {peak:.0f}")
        print(
            f"  {name:16} a push of new ids {median:.1f} ms, at worst {worst:.1f} ms {worst / median:5.2f}x the median"
        )
    times = milliseconds(contenders, batches)
    for name, taken in times.items():
        print(f"  {name:16} {taken:6.2f} ms a step {taken / min(times.values()):5.2f}x")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for part in (growth, steps):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
