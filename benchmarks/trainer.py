"""A `Trainer` step on two ranks: `hf.Trainer` at ZeRO-3 beside the stock `Trainer` on a model under `fully_shard`.

The arguments are a model's name, which is downloaded, and the number of turns.
"""

import itertools
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import transformers
from timing import on_two_ranks, say
from zero import FULLY_SHARD, fully_shard_blocks

import oarlock as ol
from oarlock import hf

ROWS, LENGTH, STEPS = 2, 64, 4
OURS = "hf.Trainer, zero=3"


class Clock(transformers.TrainerCallback):
    """From the end of one step to the end of the next, so that loading and logging count."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(time.perf_counter())


class Peer:
    def __init__(self, name: str, peer: str) -> None:
        if peer == OURS:
            self.kind, self.model = (
                hf.Trainer,
                ol.from_pretrained(name, ol.init_mesh(dp=2), zero=3, dtype=torch.float32),
            )
        else:
            self.kind = transformers.Trainer
            self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            blocks = [m for m in self.model.modules() if type(m).__name__ in self.model._no_split_modules]
            fully_shard_blocks(self.model, blocks, peer)
        ids = torch.randint(1000, (2 * ROWS * STEPS, LENGTH), generator=torch.Generator().manual_seed(0))
        self.rows = [{"input_ids": row, "labels": row} for row in ids]

    def turn(self, folder: str) -> tuple[list[float], list[float]]:
        """The steps' losses, and the seconds of each but the first, which makes the optimizer's state."""
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=ROWS,
            max_steps=STEPS,
            learning_rate=1e-5,
            optim="adamw_torch_fused",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = self.kind(self.model, args, train_dataset=self.rows, callbacks=[clock := Clock()])
        # accelerate applies FSDP on GPUs alone. With this, Trainer takes the model as sharded, and adds no DDP.
        trainer.is_distributed_loading_by_transformers = self.kind is transformers.Trainer
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        losses = [logs["loss"] for logs in trainer.state.log_history[:STEPS]]
        return losses, [end - start for start, end in itertools.pairwise(clock.ends)]


def main() -> None:
    on_two_ranks()
    name, turns = [*sys.argv[1:], *["HuggingFaceTB/SmolLM2-135M", "2"][len(sys.argv) - 1 :]]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    peers = {peer: Peer(name, peer) for peer in (OURS, *FULLY_SHARD)}
    seconds: dict[str, list[float]] = {peer: [] for peer in peers}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(int(turns)):
            results = {peer: each.turn(folder) for peer, each in peers.items()}
            for peer, (losses, times) in results.items():
                torch.testing.assert_close(losses, results[OURS][0], rtol=1e-3, atol=0)
                seconds[peer] += times
    medians = torch.tensor([statistics.median(times) for times in seconds.values()])
    ol.all_reduce(medians, ol.ReduceOp.MAX)
    say(f"{name}, {ROWS} x {LENGTH} tokens a rank, fused AdamW, clipping, fully_shard on Gloo unless said")
    for peer, median in zip(peers, medians.tolist(), strict=True):
        say(f"  {peer:28}{median * 1e3:8.0f} ms   {median / medians[0]:.2f}x hf.Trainer's time")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
