"""The memory that the planner predicts, against what the allocator hands out on real ranks."""

import ctypes
import gc

import pytest
import torch
import transformers as hf

import oarlock as ol
from oarlock.parallel.auto.choosing.cluster import Cluster
from oarlock.parallel.explain.advice import advise
from tests.parallel.zero.common import held_bytes

ROWS, LENGTH = 8, 128


class Heap(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2)]
    _fields_ += [("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)


def allocated():
    """By all threads, unlike the figures of torch's profiler. A pipeline's microbatches may each have one."""
    _mallinfo.restype = Heap
    heap = _mallinfo()
    return heap.mapped + heap.used


def sees_tensors():
    before, tensor = _mallinfo and allocated(), torch.empty(1 << 20)
    return bool(_mallinfo) and allocated() - before > tensor.nbytes / 2


pytestmark = pytest.mark.skipif(not sees_tensors(), reason="torch does not allocate through glibc here")


def build(family):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6, "vocab_size": 128}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": family == "qwen2"}
    sizes |= {"num_local_experts": 4, "intermediate_size": 128} if family == "mixtral" else {}
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **sizes))


def peak_of(model, step, is_one_call):
    """Of the fullest rank, whenever a module returns, in a later step."""
    optimizer, samples = torch.optim.Adam(model.parameters()), []
    # Experts whose parts have hooks are not run as one call.
    for module in (module for name, module in model.named_modules() if "experts." not in name):
        module.register_forward_hook(lambda *_: samples.append(allocated()))
    for _ in range(2):  # the second is the first to interleave, and its threads get buffers that stay
        step()
    optimizer.step()
    # The prediction has room for gradients beside activations, as whenever a step has several backward passes.
    optimizer.zero_grad(set_to_none=not is_one_call)
    state = [t for p in model.parameters() for t in (p, p.grad, *optimizer.state[p].values()) if ol.is_dist(t)]
    gc.collect()
    samples[:] = [allocated()]
    step()
    peak = torch.tensor(held_bytes(t for t in state if not t.to_local().is_meta) + max(samples) - samples[0])
    ol.all_reduce(peak, ol.ReduceOp.MAX)
    return peak.item()


def predicted_and_real(case):
    """The layout runs by the very lines that `oarlock plan` prints for it."""
    family, *items = case.split()
    layout = {"zero": 0, "microbatches": 1, "recompute": 0}
    layout |= {name: int(value) if value.isdigit() else value for name, value in (item.split("=") for item in items)}
    ids = torch.randint(128, (ROWS, LENGTH))
    with torch.device("meta"):
        unborn = build(family)
    sample, cluster = {"input_ids": ids[:2], "labels": ids[:2]}, Cluster.usual(8, is_accelerator=False)
    advice = advise(unborn, sample, ROWS, ol.world_size(), 1 << 40, cluster, [layout], shown=0)
    first, *rest = [line.strip() for line in str(advice).splitlines() if " = ol." in line]
    microbatches = [{"input_ids": part, "labels": part} for part in ids.chunk(layout["microbatches"])]
    names = {"ol": ol, "model": build(family), "microbatches": microbatches}
    exec(first, names)
    step = rest[0] if rest else "model(**microbatches[0]).loss.backward()"
    return advice.own[0].need.total, peak_of(names["model"], lambda: exec(step, names), not rest)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "case",
    [
        "llama dp=2 zero=3 microbatches=2",
        "llama tp=2 recompute=3",
        "llama pp=2 stages=2 microbatches=4 schedule=zero_bubble",
        *slow("llama dp=2", "llama dp=2 zero=1 microbatches=4", "llama dp=2 zero=2", "llama tp=2", "llama cp=2"),
        *slow("mixtral ep=2", "mixtral dp=2 zero=3", "qwen2 dp=2 recompute=6", "llama dp=2 zero=3 recompute=6"),
        *slow("llama pp=2 stages=4 microbatches=4 schedule=interleaved", "llama pp=2 microbatches=4 schedule=1f1b"),
        *slow("llama pp=2 stages=4 microbatches=4", "llama pp=2 stages=2 microbatches=4 recompute=6"),
    ],
)
def test_on_two_ranks(case):
    predicted, real = predicted_and_real(case)
    assert predicted == pytest.approx(real, rel=0.1)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "case",
    [
        "mixtral ep=2 cp=2 zero=1",
        *slow("llama dp=2 tp=2 zero=2", "llama cp=4", "llama cp=2 tp=2", "llama dp_replicate=2 dp=2 zero=3"),
        *slow("llama pp=4 microbatches=8", "llama pp=2 tp=2 stages=2 microbatches=4", "mixtral ep=2 tp=2"),
        *slow("mixtral pp=2 ep=2 stages=2 microbatches=2 zero=1"),
    ],
)
def test_on_four_ranks(case):
    predicted, real = predicted_and_real(case)
    assert predicted == pytest.approx(real, rel=0.1)
