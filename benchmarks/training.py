"""A training step on two ranks, beside DTensor, DistributedDataParallel, hand-split layers and one process.

The arguments "small" and "distilgpt2" each choose one half. The second downloads its model.
"""

import sys
from functools import partial

import small_gpt
import torch
import torch.distributed as dist
from small_gpt import GPT, training_step
from timing import in_turns, on_two_ranks, one_process, report, say

import oarlock as ol


def local_bytes(model: torch.nn.Module) -> int:
    return sum((p.to_local() if ol.is_dist(p) else p).nbytes for p in model.parameters())


def first_step(step) -> tuple[float, int]:
    with ol.record() as log:
        return step().item(), len(log.collectives)


def small(fused: bool, groups: dict[str, dist.ProcessGroup]) -> None:
    batch, optimizer = small_gpt.batch(), "fused AdamW" if fused else "default AdamW"
    splits = {
        "oarlock": small_gpt.split_by_oarlock,
        "hand-split": small_gpt.split_by_hand,
        **{f"DTensor on {name}": partial(small_gpt.split_by_dtensor, group=group) for name, group in groups.items()},
        "one process": lambda model: model,
    }
    steps = {peer: training_step(split(GPT()), *batch, fused=fused) for peer, split in splits.items()}
    losses, counts = zip(*map(first_step, steps.values()), strict=True)
    torch.testing.assert_close(losses, losses[-1:] * len(losses), rtol=1e-5, atol=0)
    steps |= one_process(steps["one process"])
    report(f"small GPT, tensor parallel, {optimizer}", in_turns(steps, rounds=25, calls=2, warmup=3))
    say(f"  collectives a step: oarlock {counts[0]}, hand-split {counts[1]}")

    mesh = ol.init_mesh(dp=2)
    rows = [ol.shard_tensor(t, mesh, [ol.Shard(0)]) for t in batch]
    own = [t.to_local() for t in rows]
    steps = {"oarlock": training_step(ol.shard_layer(GPT(), mesh), *rows, fused=fused)}
    for name, group in groups.items():
        for kind, options in (("tuned", {"gradient_as_bucket_view": True, "static_graph": True}), ("defaults", {})):
            ddp = torch.nn.parallel.DistributedDataParallel(GPT(), process_group=group, **options)
            steps[f"DDP on {name}, {kind}"] = training_step(ddp, *own, fused=fused)
    steps |= one_process(training_step(GPT(), *batch, fused=fused))
    report(f"small GPT, data parallel, {optimizer}", in_turns(steps, rounds=25, calls=2, warmup=3))


class LanguageLoss(torch.nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


def distilgpt2() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    whole, split = LanguageLoss(), LanguageLoss()
    ol.parallelize(split.model, ol.init_mesh(tp=2))
    ids = torch.randint(50257, (4, 64), generator=torch.Generator().manual_seed(0))
    steps = {"oarlock": training_step(split, ids), **one_process(training_step(whole, ids))}
    report("distilgpt2, batch 4 x 64, tensor parallel with a split vocabulary", in_turns(steps, rounds=9, warmup=1))
    say(f"  parameter bytes a rank: {local_bytes(split) / local_bytes(whole):.1%} of one process's")


def main() -> None:
    on_two_ranks()
    dist.init_process_group("gloo")
    chosen = sys.argv[1:] or ["small", "distilgpt2"]
    if "small" in chosen:
        groups = {"Gloo": dist.group.WORLD, '"oarlock"': dist.new_group(backend="oarlock")}
        small(True, groups)
        small(False, groups)
    if "distilgpt2" in chosen:
        distilgpt2()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
