"""A small Llama in two stages, beside `torch.distributed.pipelining` on the same model cut by hand."""

import copy
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from timing import in_turns, on_two_ranks, one_process, say
from torch import Tensor, nn
from torch.distributed import pipelining

import oarlock as ol

LAYERS, ROWS, LENGTH, VOCABULARY = 8, 2, 128, 1000
SIZES = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_key_value_heads": 4}
THEIRS = {
    "1F1B": (pipelining.Schedule1F1B, [[0], [1]]),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, [[0, 2], [1, 3]]),
    "interleaved zero bubble": (pipelining.ScheduleInterleavedZeroBubble, [[0, 2], [1, 3]]),
    "zero bubble in a V": (pipelining.ScheduleZBVZeroBubble, [[0, 3], [1, 2]]),
}
OURS = {
    "default": (None, 2),
    "1f1b": ("1f1b", 2),
    "interleaved, 4 stages": ("interleaved", 4),
    "zero_bubble, 4 stages": ("zero_bubble", 4),
}
Step = Callable[[], float]


class Piece(nn.Module):
    def __init__(self, model: nn.Module, stage: int, stages: int) -> None:
        super().__init__()
        body, each = model.model, LAYERS // stages
        self.first = body.embed_tokens if stage == 0 else nn.Identity()
        self.layers, self.rotary = body.layers[stage * each : (stage + 1) * each], body.rotary_emb
        self.last = nn.Sequential(body.norm, model.lm_head) if stage == stages - 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        angles = self.rotary(x, torch.arange(LENGTH)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return self.last(x)


def next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def by_hand(model: nn.Module, ids: Tensor, count: int, name: str, group: dist.ProcessGroup) -> Step:
    (kind, places), model = THEIRS[name], copy.deepcopy(model)
    total = sum(map(len, places))
    pieces = {stage: Piece(model, stage, total) for stage in places[ol.rank()]}
    stages = [
        pipelining.PipelineStage(p, stage, total, torch.device("cpu"), group=group) for stage, p in pieces.items()
    ]
    schedule = kind(stages if total > 2 else stages[0], count, loss_fn=next_token_loss)
    optimizer = torch.optim.AdamW(nn.ModuleList(pieces.values()).parameters(), lr=1e-5, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        losses: list[Tensor] = []
        schedule.step(*[ids] * (0 in pieces), target=ids, losses=losses, return_outputs=False)
        optimizer.step()
        return sum(loss.item() for loss in losses) / count

    return step


def unmodified(model: nn.Module, ids: Tensor, count: int, run: Callable) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        losses = run(lambda x: model(input_ids=x, labels=x, use_cache=False).loss / count, ids.chunk(count))
        optimizer.step()
        return sum(loss.item() for loss in losses)

    return step


def in_a_loop(loss_fn: Callable, microbatches: list[Tensor]) -> list[Tensor]:
    losses = []
    for microbatch in microbatches:
        losses.append(loss_fn(microbatch))
        losses[-1].backward()
    return losses


def pipeline(model: nn.Module, stages: int) -> nn.Module:
    return ol.parallelize(copy.deepcopy(model), ol.init_mesh(pp=2), stages=stages)


def compare(model: nn.Module, count: int, rounds: int, groups: dict[str, dist.ProcessGroup]) -> None:
    ids = torch.randint(VOCABULARY, (count * ROWS, LENGTH))
    plain = unmodified(copy.deepcopy(model), ids, count, in_a_loop)
    steps = {
        f"oarlock, {name}": unmodified(pipeline(model, stages), ids, count, lambda *a, s=s: ol.forward_backward(*a, s))
        for name, (s, stages) in OURS.items()
    }
    want = [plain(), plain()]
    for step in steps.values():
        torch.testing.assert_close([step(), step()], want, rtol=1e-5, atol=0)
    for backend, group in groups.items():
        for name in THEIRS if backend == "gloo" else ["1F1B", "zero bubble in a V"]:
            step = steps[f"pipelining on {backend}, {name}"] = by_hand(model, ids, count, name, group)
            ol.all_reduce(losses := torch.tensor([step(), step()]))
            torch.testing.assert_close(losses.tolist(), want, rtol=1e-4, atol=0)
    seconds = in_turns(one_process(plain) | steps, rounds, warmup=0)
    say(f"Llama, {LAYERS} layers of width 256, {count} microbatches of {ROWS} x {LENGTH}")
    for peer, time in seconds.items():
        say(f"  {peer:46}{time * 1e3:7.0f} ms   the default is {time / seconds['oarlock, default']:5.2f}x as fast")


def peak_bytes(model: nn.Module, count: int, schedule: str) -> int:
    """On the fuller rank, of the activations that autograd keeps at one time."""
    weights = {parameter.to_local().untyped_storage().data_ptr() for parameter in model.parameters()}
    alive, peak = {}, torch.tensor(0)

    def note(tensor: Tensor) -> Tensor:
        if not tensor.is_meta and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            alive[storage.data_ptr()] = torch.multiprocessing.reductions.StorageWeakRef(storage), storage.nbytes()
            peak.clamp_(min=sum(size for reference, size in alive.values() if not reference.expired()))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        batches = [torch.randint(VOCABULARY, (ROWS, LENGTH)) for _ in range(count)]
        ol.forward_backward(lambda x: model(input_ids=x, labels=x, use_cache=False).loss, batches, schedule)
    ol.all_reduce(peak, ol.ReduceOp.MAX)
    return int(peak)


def main(rounds: int = 7) -> None:
    on_two_ranks()
    dist.init_process_group("gloo")
    groups = {"gloo": dist.group.WORLD, "oarlock": dist.new_group(backend="oarlock")}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=LAYERS, **SIZES)
    )
    for count in (8, 4):
        compare(model, count, rounds, groups)
    staged = pipeline(model, 2)
    ol.all_reduce(held := torch.tensor(sum(p.to_local().numel() for p in staged.parameters())), ol.ReduceOp.MAX)
    say(f"The fuller rank holds {held / model.num_parameters():.1%} of the weights")
    few, many = (peak_bytes(staged, count, "1f1b") / 1e6 for count in (8, 32))
    say(f"1F1B's peak activations: {few:.1f} MB with 8 microbatches, {many:.1f} MB with 32")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
