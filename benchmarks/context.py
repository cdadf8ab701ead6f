"""One long sequence through an unmodified Llama, split over two ranks, against one process: time and saved memory."""

import argparse
import copy

import torch
from timing import in_turns, on_two_ranks, one_process, say

import oarlock as ol


def saved_bytes(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> int:
    """What this rank keeps for backward, weights aside."""
    sizes = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = model(**batch).loss
    loss.backward()
    weights = {(p.to_local() if ol.is_dist(p) else p).untyped_storage().data_ptr() for p in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    on_two_ranks()
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    ids = torch.randint(1024, (1, options.length))
    batch = {"input_ids": ids, "labels": ids}
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2, "vocab_size": 1024}

    def step(model: torch.nn.Module) -> None:
        model.zero_grad()
        model(**batch).loss.backward()

    say(f"Llama, 2 layers of width 256, one sequence of {options.length:,}, forward and backward")
    say(f"{'':<34}{'ms':>8}{'over one thread':>17}{'over both cores':>17}{'saved':>8}")
    for label, dim, key_heads in [
        ("cp, by heads", "cp", 4),
        ("cp, one key head, round a ring", "cp", 1),
        ("tp", "tp", 4),
    ]:
        heads = {"num_attention_heads": 8, "num_key_value_heads": key_heads}
        plain = LlamaForCausalLM(LlamaConfig(**sizes, **heads, max_position_embeddings=options.length))
        model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(**{dim: 2}), zero=0)
        share = saved_bytes(model, batch) / saved_bytes(plain, batch)
        peers = {"split": lambda model=model: step(model), **one_process(lambda plain=plain: step(plain))}
        split, one, both = in_turns(peers, options.rounds, warmup=0).values()
        say(f"{label:<34}{split * 1e3:>8.0f}{one / split:>16.2f}x{both / split:>16.2f}x{share:>8.0%}")


if __name__ == "__main__":
    main()
