"""A small Llama's tensor-parallel forward and backward on padded batches of varying length, under `torch.compile`.

DTensor's backward fails to compile with a length that varies, so all are also timed at one length, for which it is
compiled. It needs a C++ compiler, and most of its time goes to compiling while Inductor's cache is cold.
"""

import itertools
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
import transformers
from timing import in_turns, on_two_ranks, say
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import oarlock as ol

BATCH, VOCABULARY, LENGTH = 4, 512, 60
BACKENDS = ("gloo", "oarlock")
OTHER_LENGTHS = [length for length in range(45, 76) if length != LENGTH]


def llama() -> nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=4, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def by_oarlock() -> nn.Module:
    return ol.parallelize(llama(), ol.init_mesh(tp=2))


def by_dtensor(backend: str) -> nn.Module:
    plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    mesh = dist.DeviceMesh.from_group(dist.new_group(backend=backend), "cpu", mesh_dim_names=(backend,))
    return parallelize_module(llama(), mesh, plan)


def blocks_compiled(model: nn.Module, dynamic: bool) -> nn.Module:
    for block in model.model.layers:
        block.compile(dynamic=dynamic)
    return model


def stepper(model: nn.Module, lengths: Sequence[int]) -> Callable[[], torch.Tensor]:
    """Each call takes the next length."""
    coming = itertools.cycle(lengths)

    def step() -> torch.Tensor:
        length = next(coming)
        ids = torch.randint(VOCABULARY, (BATCH, length), generator=torch.Generator().manual_seed(length))
        mask = (torch.arange(length) < length - 5 * torch.arange(BATCH)[:, None]).long()
        model.zero_grad()
        loss = model(input_ids=ids, attention_mask=mask, labels=ids.where(mask == 1, -100)).loss
        loss.backward()
        return loss

    return step


def graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def main() -> None:
    on_two_ranks()
    dist.init_process_group("gloo")
    ours = {
        "oarlock, eager": by_oarlock(),
        "oarlock, model compiled": torch.compile(by_oarlock(), dynamic=True),
        "oarlock, blocks compiled": blocks_compiled(by_oarlock(), dynamic=True),
    }
    peers = {f"DTensor on {name}, blocks compiled": blocks_compiled(by_dtensor(name), False) for name in BACKENDS}
    steps, losses, firsts = {name: stepper(model, [LENGTH]) for name, model in (ours | peers).items()}, [], {}
    for name, step in steps.items():
        start = time.perf_counter()
        losses.append(step().item())
        firsts[name] = time.perf_counter() - start
    torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-4, atol=0)
    say(f"at length {LENGTH}")
    for name, taken in (seconds := in_turns(steps, rounds=15, calls=2)).items():
        ratio = taken / seconds["oarlock, eager"]
        say(f"  {name:38}{taken * 1e3:8.1f} ms   {ratio:.2f}x   first step {firsts[name]:.0f} s")

    # Lengths of its own for each, since the models share dispatch's plans.
    steps = {name: stepper(model, OTHER_LENGTHS[i :: len(ours)]) for i, (name, model) in enumerate(ours.items())}
    compiled = graphs_compiled()
    for title in ("at lengths never seen", "at those lengths again"):
        seconds = in_turns(steps, rounds=len(OTHER_LENGTHS) // len(ours), warmup=0)
        say(f"{title}, for which {graphs_compiled() - compiled} graphs were compiled")
        for name, taken in seconds.items():
            say(f"  {name:38}{taken * 1e3:8.1f} ms   {taken / seconds['oarlock, eager']:.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
