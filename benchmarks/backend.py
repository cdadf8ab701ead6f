"""Unchanged DDP, DTensor and fully_shard programs on `init_process_group("oarlock")`, against the same on Gloo.

Run `python benchmarks/backend.py`. Two ranks of one thread each; the two backends take turns in the same processes.
"""

import os
import statistics
import subprocess
import sys
import time

ROUNDS, STEPS = 7, 5
LAYERS, WIDTH, TOKENS = 4, 128, 256


def measure() -> None:
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    dist.init_process_group("oarlock")
    groups = {"oarlock": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}

    def all_reduce(size):
        def prepare(group):
            tensor = torch.zeros(size // 4)
            return lambda: dist.all_reduce(tensor, group=group) or tensor

        return prepare

    def training(split, rows):
        def prepare(group):
            torch.manual_seed(0)
            blocks = [(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(LAYERS)]
            model = nn.Sequential(*(nn.Sequential(*block) for block in blocks))
            # Meshes of the same ranks and names are equal to DTensor's caches, which would use one group for both.
            model = split(model, dist.DeviceMesh.from_group(group, "cpu", mesh_dim_names=(group.name(),)))
            optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(rows, WIDTH)

            def step():
                optimizer.zero_grad()
                loss = model(batch).square().mean()
                loss.backward()
                optimizer.step()
                return loss.detach()

            return step

        return prepare

    def ddp(model, mesh):
        return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group())

    def tensor_parallel(model, mesh):
        return parallelize_module(model, mesh, {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()})

    def sharded(model, mesh):
        for block in model:
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    works = {
        "all_reduce, 4 KB": (all_reduce(4 << 10), 20),
        "all_reduce, 256 KB": (all_reduce(256 << 10), 20),
        "all_reduce, 16 MB": (all_reduce(16 << 20), 1),
        "DDP step": (training(ddp, TOKENS // 2), 1),
        "DTensor tensor-parallel step": (training(tensor_parallel, TOKENS), 1),
        "fully_shard step": (training(sharded, TOKENS // 2), 1),
    }
    for label, (prepare, more) in works.items():
        calls = {name: prepare(group) for name, group in groups.items()}
        times, results = {name: [] for name in calls}, {}
        for _ in range(ROUNDS):
            for name, call in calls.items():
                dist.barrier()
                for _ in range(STEPS * more):
                    start = time.perf_counter()
                    results[name] = call()
                    times[name].append(time.perf_counter() - start)
        torch.testing.assert_close(results["oarlock"], results["Gloo"])
        ours, gloo = (statistics.median(times[name]) * 1e3 for name in groups)
        if dist.get_rank() == 0:
            print(f"{label:<30} oarlock {ours:8.3f} ms   Gloo {gloo:8.3f} ms   ({gloo / ours:.2f}x)")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        measure()
    else:
        command = [sys.executable, "-c", "from oarlock.cli import main; main()", "run", "-n", "2", __file__]
        sys.exit(subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}).returncode)
