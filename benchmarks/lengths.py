"""What dispatch costs a tiny Llama's step when lengths vary, and when the model has many parameter tensors.

An argument gives the number of lengths in place of 512.
"""

import ctypes
import gc
import mmap
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from timing import in_turns, on_two_ranks, say

import oarlock as ol

BATCH, SHORTEST, VOCABULARY = 2, 16, 256


def llama_step(role: str, layers: int = 2) -> Callable[[int], None]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, use_cache=False, **sizes)
    model = ol.parallelize(transformers.LlamaForCausalLM(config), ol.init_mesh(**{role: 2}))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(length: int) -> None:
        ids, mask = torch.randint(VOCABULARY, (BATCH, length)), torch.ones(BATCH, length, dtype=torch.int64)
        mask[0, -3:] = 0
        optimizer.zero_grad()
        model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
        optimizer.step()

    return step


def over_a_repeat(step: Callable[[int], None], lengths: list[int], every: int = 1) -> float:
    """Step at each length. Some steps are made again at once, as at a fixed length, and the times are compared."""
    seconds = []
    for turn, length in enumerate(lengths):
        times = [time.perf_counter()]
        for _ in range(1 if turn % every else 2):
            step(length)
            times.append(time.perf_counter())
        if not turn % every:
            seconds.append((times[1] - times[0]) / (times[2] - times[1]))
    return statistics.median(seconds)


def resident() -> int:
    """In bytes, without what the allocator has kept of the activations."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def lengths(role: str, count: int) -> None:
    step, short = llama_step(role), random.Random(0).sample(range(33, 63), 30)
    for length in (30, 31):
        step(length)
    say(f"{role}: a length never seen, from {min(short)} to {max(short)}: {over_a_repeat(step, short):.2f}x a repeat")
    many, memory = random.Random(0).sample(range(SHORTEST, SHORTEST + count), count), [resident()]
    for half in (many[: count // 2], many[count // 2 :]):
        for length in half:
            step(length)
        memory.append(resident())
    ratio = over_a_repeat(step, many[: count // 2], every=2)
    say(f"{role}: among {count} lengths from {SHORTEST} up, all seen before: {ratio:.2f}x a repeat")
    grown = [f"{(after - memory[0]) / 1e6:+.0f} MB" for after in (*memory[1:], resident())]
    say(f"{role}: memory after half of them {grown[0]}, after all {grown[1]}, and later {grown[2]}")


def parameters(role: str) -> None:
    """A layer has 9 tensors. A turn has several steps, so that it pays its share of garbage collection."""
    few, many = llama_step(role, layers=13), llama_step(role, layers=133)
    seconds = in_turns({"120": lambda: few(SHORTEST), "1,200": lambda: many(SHORTEST)}, rounds=3, calls=3, warmup=2)
    say(f"{role}: 1,200 parameter tensors take {seconds['1,200'] / seconds['120']:.1f}x the time of 120")


if __name__ == "__main__":
    on_two_ranks()
    for role in ("tp", "dp"):
        lengths(role, int(sys.argv[1]) if sys.argv[1:] else 512)
    parameters("dp")
