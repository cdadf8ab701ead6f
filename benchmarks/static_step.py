"""The small GPT's tensor-parallel training step as a static program, beside hand-split layers and compiled DTensor.

The arguments "step", "tracing" and "inductor" each choose one part. The last needs a C++ compiler, and takes minutes
while Inductor's cache is cold.
"""

import sys
import time

import small_gpt
import torch
import torch.distributed as dist
from small_gpt import GPT, training_step
from timing import in_turns, on_two_ranks, say

import oarlock as ol


def compare(title: str, steps: dict) -> None:
    """The first peer is the yardstick. All must reach the same loss."""
    losses = [[step().item() for _ in range(3)][-1] for step in steps.values()]
    torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-4, atol=0)
    seconds = in_turns(steps, rounds=25, calls=2)
    say(title)
    for peer, taken in seconds.items():
        say(f"  {peer:44}{taken * 1e3:8.1f} ms   {taken / next(iter(seconds.values())):.2f}x")


def by_oarlock(fused: bool = True, layers: int = 4):
    return training_step(small_gpt.split_by_oarlock(GPT(layers)), *small_gpt.batch(), fused=fused)


def by_hand(fused: bool = True):
    return training_step(small_gpt.split_by_hand(GPT()), *small_gpt.batch(), fused=fused)


def step() -> None:
    for fused in (True, False):
        steps = {"hand-split, eager": by_hand(fused), "oarlock, eager": by_oarlock(fused)}
        compare(f"{'fused' if fused else 'default'} AdamW", steps | {"to_static": ol.to_static(by_oarlock(fused))})


def tracing() -> None:
    say("a call that traces: recording, the check, the passes and one run")
    seconds = {}
    for layers in (4, 40):
        train, times = by_oarlock(layers=layers), []
        train()
        for _ in range(3):
            ol.barrier()
            start = time.perf_counter()
            (static := ol.to_static(train))()
            times.append(time.perf_counter() - start)
        seconds[layers] = sorted(times)[1]
        say(f"  {layers:2} layers, {len(static.program.ops):5} operations {seconds[layers]:8.2f} s")
    say(f"  10x the layers take {seconds[40] / seconds[4]:.1f}x the time")


def inductor() -> None:
    dist.init_process_group("gloo")
    groups = {"Gloo": dist.group.WORLD, '"oarlock"': dist.new_group(backend="oarlock")}
    models = {name: torch.compile(small_gpt.split_by_dtensor(GPT(), g), fullgraph=True) for name, g in groups.items()}
    steps = {
        **{f"DTensor on {name}, torch.compile": training_step(m, *small_gpt.batch()) for name, m in models.items()},
        "hand-split, eager": by_hand(),
        'to_static, backend="inductor"': ol.to_static(by_oarlock(), backend="inductor"),
    }
    compare("fused AdamW, compiled", steps)
    dist.destroy_process_group()


def main() -> None:
    on_two_ranks()
    for part in (step, tracing, inductor):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()


if __name__ == "__main__":
    main()
