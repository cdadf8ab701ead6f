"""A training step of a small Mixtral on two ranks, beside one process: its time, and the activations that it saves."""

import copy
import sys

import torch
import transformers
from timing import in_turns, on_two_ranks, one_process, say

import oarlock as ol

BATCH, LENGTH, VOCABULARY = 8, 256, 1000
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
ALONE = "one process"


class Trainer:
    def __init__(self, model: torch.nn.Module, ids: torch.Tensor) -> None:
        self.model, self.ids = model, ids
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def loss(self) -> torch.Tensor:
        return self.model(input_ids=self.ids, labels=self.ids, use_cache=False, output_router_logits=True).loss

    def step(self) -> float:
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def saved_bytes(self) -> int:
        """On the fuller rank, of all that autograd keeps but the weights."""
        storages = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.loss()
        for parameter in self.model.parameters():
            storages.pop((parameter.to_local() if ol.is_dist(parameter) else parameter).untyped_storage().data_ptr(), 0)
        total = torch.tensor(sum(storage.nbytes() for storage in storages.values()))
        ol.all_reduce(total, ol.ReduceOp.MAX)
        return int(total)


def main(rounds: int = 9) -> None:
    on_two_ranks()
    torch.manual_seed(0)
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, num_hidden_layers=2, num_local_experts=8, **SIZES)
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(VOCABULARY, (BATCH, LENGTH))
    trainers = {
        f"{name}=2": Trainer(ol.parallelize(copy.deepcopy(model), ol.init_mesh(**{name: 2}), zero=0), ids)
        for name in ("ep", "dp")
    }
    trainers = {ALONE: Trainer(model, ids), **trainers}
    saved = {peer: trainer.saved_bytes() for peer, trainer in trainers.items()}
    for _ in range(2):
        losses = [trainer.step() for trainer in trainers.values()]
        torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-5, atol=0)
    steps = {peer: trainer.step for peer, trainer in trainers.items()} | one_process(trainers[ALONE].step)
    seconds = in_turns(steps, rounds, warmup=0)
    say(f"Mixtral, 2 layers of width 256, 8 experts, batch {BATCH} x {LENGTH}, with the balancing loss")
    for peer, time in seconds.items():
        speed, size = seconds[ALONE] / time, saved.get(peer, saved[ALONE])
        say(f"  {peer:24}{time * 1e3:7.0f} ms {speed:6.2f}x   saves {size / 1e6:5.0f} MB {size / saved[ALONE]:5.0%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
