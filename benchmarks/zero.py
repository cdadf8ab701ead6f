"""ZeRO beside `fully_shard` and one process. Each argument chooses a part, and with none all run.

- "memory", "time": a training step of distilgpt2 on two ranks. For its peak memory, each peer gets a job of its own.
- "hosts": that step on two hosts, which are network namespaces, on a cable of full speed and on a slower one.
- "gathers": SmolLM2's all-gathers under autocast, and in `generate`.
- "peak": the resident memory of four ranks that train twelve large layers.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from hosts import CABLE, on_two_hosts
from timing import in_turns, one_process, say
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import oarlock as ol
from oarlock.parallel.zero.stage3 import packing

BATCH, LENGTH = 4, 64
ALONE, OURS, SERIAL = "one process", "stage 3", "stage 3, nothing overlapped"
STAGES = {"stage 1": 1, "stage 2": 2, OURS: 3}
FULLY_SHARD = {
    "fully_shard": ("gloo", True),
    "fully_shard, kept gathered": ("gloo", False),
    'fully_shard on "oarlock"': ("oarlock", True),
}
"""The backend, and whether a block's weights are freed after its forward."""
SLOW_CABLE = "2gbit"


def pretrained(name: str) -> nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def fully_shard_blocks(model: nn.Module, blocks: Iterable[nn.Module], peer: str) -> None:
    backend, frees = FULLY_SHARD[peer]
    # Meshes of the same ranks and names are equal to DTensor's caches, which would use one group for both.
    mesh = dist.DeviceMesh.from_group(dist.new_group(backend=backend), "cpu", mesh_dim_names=(peer,))
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=frees)
    fully_shard(model, mesh=mesh)


class Trainer:
    def __init__(self, peer: str) -> None:
        self.model = model = pretrained("distilbert/distilgpt2")
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # out of the mapped file, whose pages would count as memory
        self.ids = torch.randint(50257, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
        if peer in STAGES:
            mesh = ol.init_mesh(dp=2)
            ol.shard_layer(model, mesh)
            self.ids = ol.shard_tensor(self.ids, mesh, [ol.Shard(0)])
        elif peer in FULLY_SHARD:
            fully_shard_blocks(model, model.transformer.h, peer)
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


def status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure_memory(peer: str) -> None:
    trainer = Trainer(peer)
    for _ in range(3):
        trainer.step()
    figures = torch.tensor([trainer.held_bytes(), status("VmHWM")])
    ol.all_reduce(figures, ol.ReduceOp.MAX)
    say(json.dumps(figures.tolist()))


def mean_loss(step: Callable[[], float]) -> float:
    loss = torch.tensor(step())
    ol.all_reduce(loss)
    return loss.item() / 2


def checked_steps(*peers: str) -> dict[str, Callable]:
    steps: dict[str, Callable] = {peer: Trainer(peer).step for peer in peers}
    for _ in range(2):
        losses = [mean_loss(step) for step in steps.values()]
        torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-5, atol=0)
    return steps


def compare(steps: dict[str, Callable], rounds: int) -> None:
    seconds = in_turns(steps, rounds, warmup=0)
    for peer, taken in seconds.items():
        say(f"  {peer:28}{taken * 1e3:8.0f} ms   {taken / seconds[OURS]:.2f}x stage 3's time")


def measure_time(*peers: str) -> None:
    steps = checked_steps(*peers)
    if ALONE in steps:
        steps |= one_process(steps[ALONE])
    compare(steps, rounds=5)


def measure_hosts() -> None:
    steps = checked_steps(OURS, *(peer for peer, (_, frees) in FULLY_SHARD.items() if frees))
    steps[SERIAL] = mock.patch.object(packing, "overlaps", lambda *_: False)(steps[OURS])
    say("a step on two hosts, where Gloo carries the bytes of every peer")
    compare(steps, rounds=3)
    # Each rank slows its own end, inside its own namespace.
    limit = f"tc qdisc add dev {CABLE} root tbf rate {SLOW_CABLE} burst 1mb latency 100ms"
    subprocess.run(limit.split(), check=True)
    say(f"the same on a cable of {SLOW_CABLE}/s")
    compare({peer: steps[peer] for peer in (OURS, SERIAL, "fully_shard")}, rounds=2)


def measure_gathers() -> None:
    plain = pretrained(name := "HuggingFaceTB/SmolLM2-135M")
    model = ol.parallelize(pretrained(name), ol.init_mesh(dp=2), zero=3)
    ids = torch.randint(49152, (2, 16), generator=torch.Generator().manual_seed(0))

    def show(label: str, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        start = time.perf_counter()
        with ol.record() as log:
            result = run()
        sizes, taken = [c.nbytes for c in log.collectives if c.op == "all_gather"], time.perf_counter() - start
        say(f"  {label:36}{len(sizes):6} all-gathers {sum(sizes) / 1e6:7.0f} MB from a rank {taken * 1e3:8.0f} ms")
        return result.full_tensor() if ol.is_dist(result) else result

    say(f"SmolLM2, of {model.config.num_hidden_layers} layers, at stage 3")
    for label, lowered in [("first forward", False), ("forward", False), ("", True), ("forward under autocast", True)]:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=lowered):
            if not label:
                model(ids)
                continue
            logits = show(label, lambda: model(ids).logits)
            torch.testing.assert_close(logits, torch.cat([plain(row[None]).logits for row in ids]))
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    want = plain.generate(ids, **options)
    model.generate(ids, **options)
    for label, room in [("generate, 8 tokens", ""), ("the same with no room to keep any", "0")]:
        with mock.patch.dict(os.environ, OARLOCK_GENERATE_BYTES=room):
            torch.testing.assert_close(show(label, lambda: model.generate(ids, **options)), want)


def measure_peak() -> None:
    mesh = ol.init_mesh(dp=-1)

    def train(depth: int, width: int) -> int:
        model = ol.shard_layer(nn.Sequential(*(nn.Linear(width, width, device="meta") for _ in range(depth))), mesh)
        optimizer = ol.shard_optimizer(torch.optim.AdamW(model.parameters(), lr=1e-6), 3)
        for parameter in model.to_empty(device="cpu").parameters():
            nn.init.constant_(parameter, 1 / width)
        for _ in range(4):
            optimizer.zero_grad()
            model(ol.shard_tensor(torch.ones(8, width), mesh, [ol.Shard(0)])).square().mean().backward()
            optimizer.step()
        return 4 * sum(p.nbytes for p in model.parameters()) // ol.world_size()

    train(2, 64)  # loads the code that a step needs
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    ideal, peak = train(12, 2048), torch.tensor(status("VmHWM") - before)
    ol.all_reduce(peak, ol.ReduceOp.MAX)
    say("twelve layers of width 2,048 with AdamW, at stage 3 on four ranks")
    say(f"  the fullest rank grows by {peak.item() / 2**20:.0f} MiB, for {ideal / 2**20:.0f} MiB of state")


def job(ranks: int, *arguments: str, transport: str | None = None) -> str:
    command = [sys.executable, "-c", "from oarlock.cli import main; main()", "run", "-n", str(ranks), __file__]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **({"OARLOCK_TRANSPORT": transport} if transport else {})}
    return subprocess.run([*command, *arguments], env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def report_memory() -> None:
    print(f"distilgpt2, batch {BATCH} x {LENGTH}, fused AdamW")
    print("memory of the fuller rank: parameters, gradients and state, and the process's peak since it started")
    runs = [(ALONE, None), *((peer, None) for peer in STAGES), (OURS, "gloo"), ("fully_shard", None)]
    whole = 0
    for peer, transport in runs:
        held, peak = json.loads(job(1 if peer == ALONE else 2, "memory", peer, transport=transport).splitlines()[-1])
        whole, name = whole or held, f"{peer} on Gloo" if transport else peer
        print(f"  {name:28}{held / 1e6:8.0f} MB {held / whole:7.1%}   peak {peak / 1e6:5.0f} MB", flush=True)


def report_time() -> None:
    print("a step, with fully_shard on Gloo unless said, and oarlock on shared memory")
    print(job(2, "time", ALONE, *STAGES, *FULLY_SHARD), end="", flush=True)


def report_hosts() -> None:
    if sys.argv[1:] == ["hosts"]:
        pretrained("distilbert/distilgpt2")  # into the cache, since the hosts reach only each other
        os.environ["HF_HUB_OFFLINE"] = "1"
        on_two_hosts(1)
    subprocess.run([sys.executable, __file__, "hosts"], check=True)


PARTS: dict[str, tuple[Callable[[], None], Callable[..., None]]] = {
    "memory": (report_memory, measure_memory),
    "time": (report_time, measure_time),
    "hosts": (report_hosts, measure_hosts),
    "gathers": (lambda: print(job(2, "gathers"), end="", flush=True), measure_gathers),
    "peak": (lambda: print(job(4, "peak"), end="", flush=True), measure_peak),
}
"""What starts each part's jobs, and what their ranks run."""


def main() -> None:
    if "RANK" not in os.environ:
        for part in sys.argv[1:] or PARTS:
            PARTS[part][0]()
        return
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    PARTS[sys.argv[1]][1](*sys.argv[2:])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
