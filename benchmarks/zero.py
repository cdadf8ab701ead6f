"""A training step of distilgpt2 on two data-parallel ranks: ZeRO's stages beside `fully_shard` and one process.

The arguments "memory" and "time" each choose one half. For its peak memory, each peer gets a job of its own.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from timing import alone, in_turns, say
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import oarlock as ol

BATCH, LENGTH = 4, 64
ALONE, OURS = "one process", "stage 3"
STAGES = {"stage 1": 1, "stage 2": 2, OURS: 3}
FULLY_SHARD = {"fully_shard": True, "fully_shard, kept gathered": False}
"""Whether a block's weights are freed after its forward."""


class Trainer:
    def __init__(self, peer: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.model = model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # out of the mapped file, whose pages would count as memory
        self.ids = torch.randint(50257, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
        if peer in STAGES:
            mesh = ol.init_mesh(dp=2)
            ol.shard_layer(model, mesh)
            self.ids = ol.shard_tensor(self.ids, mesh, [ol.Shard(0)])
        elif peer in FULLY_SHARD:
            mesh = dist.init_device_mesh("cpu", (2,))
            for block in model.transformer.h:
                fully_shard(block, mesh=mesh, reshard_after_forward=FULLY_SHARD[peer])
            fully_shard(model, mesh=mesh)
            self.ids = self.ids.chunk(2)[ol.rank()]
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        if peer in STAGES:
            self.optimizer = ol.shard_optimizer(self.optimizer, STAGES[peer])

    def step(self) -> float:
        self.optimizer.zero_grad()
        loss = self.model(input_ids=self.ids, labels=self.ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def held_bytes(self) -> int:
        """Of parameters, gradients and the optimizer's state."""
        parameters = list(self.model.parameters())
        state = [tensor for each in self.optimizer.state.values() for tensor in each.values()]
        tensors = [*parameters, *(p.grad for p in parameters), *state]
        storages = [(t.to_local() if ol.is_dist(t) or isinstance(t, DTensor) else t).untyped_storage() for t in tensors]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def measure_memory(peer: str) -> None:
    trainer = Trainer(peer)
    for _ in range(3):
        trainer.step()
    figures = torch.tensor([trainer.held_bytes(), peak_bytes()])
    ol.all_reduce(figures, ol.ReduceOp.MAX)
    say(json.dumps(figures.tolist()))


def mean_loss(step: Callable[[], float]) -> float:
    loss = torch.tensor(step())
    ol.all_reduce(loss)
    return loss.item() / 2


def measure_time(peers: list[str]) -> None:
    steps: dict[str, Callable] = {peer: Trainer(peer).step for peer in peers}
    for _ in range(2):
        losses = [mean_loss(step) for step in steps.values()]
        torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-5, atol=0)
    if ALONE in steps:
        steps[ALONE] = alone(steps[ALONE])
    seconds = in_turns(steps, rounds=7, warmup=0)
    for peer, time in seconds.items():
        say(f"  {peer:28}{time * 1e3:8.0f} ms   {time / seconds[OURS]:.2f}x stage 3's time")


def job(ranks: int, *arguments: str, transport: str | None = None) -> str:
    command = [sys.executable, "-c", "from oarlock.cli import main; main()", "run", "-n", str(ranks), __file__]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **({"OARLOCK_TRANSPORT": transport} if transport else {})}
    return subprocess.run([*command, *arguments], env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def report_memory() -> None:
    print("memory of the fuller rank: parameters, gradients and state, and the process's peak since it started")
    runs = [(ALONE, None), *((peer, None) for peer in STAGES), (OURS, "gloo"), ("fully_shard", None)]
    whole = 0
    for peer, transport in runs:
        held, peak = json.loads(job(1 if peer == ALONE else 2, "memory", peer, transport=transport).splitlines()[-1])
        whole, name = whole or held, f"{peer} on Gloo" if transport else peer
        print(f"  {name:28}{held / 1e6:8.0f} MB {held / whole:7.1%}   peak {peak / 1e6:5.0f} MB", flush=True)


def report_time() -> None:
    print("a step, with fully_shard on Gloo and oarlock on shared memory")
    print(job(2, "time", ALONE, *STAGES, *FULLY_SHARD), end="")
    print("a step, with both on Gloo")
    print(job(2, "time", OURS, *FULLY_SHARD, transport="gloo"), end="")


def main() -> None:
    if "RANK" not in os.environ:
        print(f"distilgpt2, batch {BATCH} x {LENGTH}, fused AdamW")
        for half in sys.argv[1:] or ["memory", "time"]:
            {"memory": report_memory, "time": report_time}[half]()
        return
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    if sys.argv[1] == "memory":
        measure_memory(sys.argv[2])
    else:
        measure_time(sys.argv[2:])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
