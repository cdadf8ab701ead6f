"""Automatic plans beside hand-written ones on two ranks, and the time to plan 70 billion parameters for 64.

The arguments "70b", "gpt2", "llama", "bert", "t5" and "vit" each choose one part. Nothing is downloaded.
"""

import copy
import resource
import subprocess
import sys
import time

import torch
import transformers as hf
from timing import in_turns, on_two_ranks, say

import oarlock as ol

WIDTH, HEADS, LAYERS, VOCABULARY = 512, 8, 4, 8192
ROW, COLUMN = ol.Shard(0), ol.Shard(1)
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 4 * WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}


def linears(model: torch.nn.Module, columns: tuple[str, ...], rows: tuple[str, ...]) -> dict:
    names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    plan = {f"{name}.*": [ROW] for name in names if name.endswith(columns)}
    return plan | {f"{name}.weight": [COLUMN] for name in names if name.endswith(rows)}


def gpt2() -> tuple[torch.nn.Module, dict, dict]:
    """The model, an expert's plan for its layers, and the addition that splits its vocabulary."""
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**TOKENS, n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS, n_positions=128))
    layers = {"*.c_attn.*": [ol.Shard(-1, groups=3)], "*.c_fc.*": [ol.Shard(-1)], "*.c_proj.weight": [ROW]}
    return model, layers, {"*.wte.weight": [ROW]}


def llama() -> tuple[torch.nn.Module, dict, dict]:
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**TOKENS, **SIZES, num_key_value_heads=HEADS // 2))
    layers = linears(model, ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj"))
    return model, layers, {"*.embed_tokens.weight": [ROW], "lm_head.weight": [ROW]}


def bert() -> tuple[torch.nn.Module, dict, dict]:
    model = hf.BertForMaskedLM(hf.BertConfig(**TOKENS, **SIZES, max_position_embeddings=128))
    layers = linears(model, ("query", "key", "value", "intermediate.dense"), ("output.dense",))
    return model, layers, {"*.word_embeddings.weight": [ROW], "cls.predictions.bias": [ROW]}


def t5() -> tuple[torch.nn.Module, dict, dict]:
    sizes = {"d_model": WIDTH, "d_kv": WIDTH // HEADS, "d_ff": 4 * WIDTH, "num_layers": LAYERS // 2, "num_heads": HEADS}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**TOKENS, **sizes, decoder_start_token_id=0))
    layers = linears(model, (".q", ".k", ".v", ".wi"), (".o", ".wo")) | {"*.relative_attention_bias.weight": [COLUMN]}
    return model, layers, {"shared.weight": [ROW]}


def vit() -> tuple[torch.nn.Module, dict, dict]:
    model = hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=64, patch_size=8, num_labels=1000))
    columns = ("query", "key", "value", "q_proj", "k_proj", "v_proj", "intermediate.dense", "fc1")
    return model, linears(model, columns, ("output.dense", "o_proj", "fc2")), {"classifier.*": [ROW]}


FAMILIES = {make.__name__: make for make in (gpt2, llama, bert, t5, vit)}


def example(name: str, rows: int) -> dict[str, torch.Tensor]:
    if name == "vit":
        return {"pixel_values": torch.randn(rows, 3, 64, 64), "labels": torch.randint(1000, (rows,))}
    ids = torch.randint(3, VOCABULARY, (rows, 64))
    return {"input_ids": ids, "labels": ids}


def stepper(model: torch.nn.Module, batch: dict):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss

    return step


def compare(name: str, rows: int) -> None:
    torch.manual_seed(0)
    (model, layers, vocabulary), batch, mesh = FAMILIES[name](), example(name, rows), ol.init_mesh(x=2)
    plan = ol.plan(model.eval(), mesh, kwargs=batch)
    plans = {"automatic": plan, "tensor": layers, "tensor and vocabulary": layers | vocabulary, "data": None}
    split = {key: ol.shard_tensor(value, mesh, [ROW]) for key, value in batch.items()}
    steps = {
        label: stepper(ol.shard_layer(copy.deepcopy(model), mesh, own), batch if own else split)
        for label, own in plans.items()
    }
    losses = [step().item() for step in steps.values()]
    torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-5, atol=0)
    seconds = in_turns(steps, rounds=45 if rows < 8 else 11, warmup=1)
    automatic = seconds.pop("automatic")
    say(
        f"{name:6} batch {rows:2}: automatic {automatic * 1e3:5.0f} ms "
        f"(predicted {plan.prediction.seconds * 1e3:.0f}), {automatic / min(seconds.values()):.2f}x the best of "
        + ", ".join(f"{label} {own * 1e3:.0f}" for label, own in seconds.items())
    )


def llama_70b() -> tuple[torch.nn.Module, ol.ProcessMesh, dict]:
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=128256, **sizes, num_key_value_heads=8)).bfloat16()
    ids = torch.zeros(8, 2048, dtype=torch.long)
    return model, ol.ProcessMesh(torch.arange(64).view(8, 8), ["dp", "tp"]), {"input_ids": ids, "labels": ids}


def plan_70b() -> None:
    model, mesh, batch = llama_70b()
    speeds = ol.Speeds(latency=3e-5, bandwidth={"dp": 2.5e10, "tp": 2e11}, flops=4e14, memory_bandwidth=2e12)
    start = time.perf_counter()
    plan = ol.plan(model, mesh, kwargs=batch, memory=72 << 30, speeds=speeds)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{plan}\nLlama 70B on 8 x 8: planned in {seconds:.1f} s, at a peak of {peak / 2**20:.2f} GiB")


def main() -> None:
    hf.logging.set_verbosity_error()
    chosen = sys.argv[1:] or ["70b", *FAMILIES]
    if chosen == ["70b"]:
        plan_70b()
        return
    if "70b" in chosen and ol.world_size() == 1:
        subprocess.run([sys.executable, __file__, "70b"], check=True)
    on_two_ranks()
    for name in FAMILIES:
        for rows in (2, 32) if name in chosen else ():
            compare(name, rows)


if __name__ == "__main__":
    main()
