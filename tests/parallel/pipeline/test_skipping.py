"""Modules that other stages pass over, and that their own runs on plain tensors."""

import collections
import contextlib

import pytest
import torch
from torch import nn

import oarlock as ol
from tests.parallel.pipeline.common import Block, assert_pipelines_alike
from tests.parallel.pipeline.test_training import line


@pytest.mark.ranks(2)
def test_a_block_is_dispatched_twice_for_each_shape():
    calls = collections.Counter()

    class Counted(Block):
        def forward(self, x):
            calls[self.up.weight.process_mesh.is_here, ol.is_dist(x)] += 1
            return super().forward(x)

    model = ol.parallelize(nn.Sequential(nn.Linear(8, 8), Counted(), Counted()), line(), stages=["2"])
    for _ in range(2):
        ol.forward_backward(lambda x: model(x).sum(), [torch.ones(2 + i % 2, 8) for i in range(6)])
    assert calls == {(True, True): 4, (True, False): 8, (False, True): 4}
    assert not any("forward" in vars(module) for module in model[1].modules())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stages", [2, 4])
def test_a_language_model_trains_alike_once_its_blocks_are_known(stages):
    from tests.parallel.auto import tiny

    for family, use_cache in (("llama", False), ("gpt2", True)):
        config = tiny.config_of(family, num_hidden_layers=4, n_layer=4, use_cache=use_cache)
        plain = tiny.hf.AutoModelForCausalLM.from_config(config)
        assert_pipelines_alike(plain, [tiny.text() for _ in range(3)], line(), stages=stages)


@pytest.mark.ranks(2)
def test_a_block_that_begins_to_draw_is_refused_and_then_studied_again():
    noise = []

    class Noisy(Block):
        def forward(self, x):
            return super().forward(x) * (torch.rand(()) if noise else 1)

    model, batches = ol.parallelize(nn.Sequential(Block(), Noisy()), line()), [torch.ones(2, 8)] * 3
    ol.forward_backward(lambda x: model(x).sum(), batches)
    noise.append(True)
    with pytest.raises((ol.UnsupportedError, ol.CommError), match="drew random numbers"):
        ol.forward_backward(lambda x: model(x).sum(), batches)
    torch.manual_seed(0)
    ol.forward_backward(lambda x: model(x).sum(), batches)
    assert torch.rand(()) == torch.rand(4, generator=torch.manual_seed(0))[3]


class Effects(Block):
    """Each kind is something that a rank would miss by skipping it."""

    def __init__(self, kind, kept):
        super().__init__()
        self.kind, self.kept, self.steps = kind, kept, 0
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, task):
        y = super().forward(x)
        if self.kind == "keeps":
            self.kept.append(y.square().mean())
        self.steps += self.kind == "counts"
        if self.kind == "writes":
            self.count.add_(1)
        if self.kind == "writes unseen":
            self.count.data.add_(1)
        if self.kind == "draws":
            return y if torch.rand(()) < 0.5 else x * 2
        return y if self.kind != "routes" or task.item() else x * 2


class WithEffects(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kept = []
        self.blocks = nn.ModuleList(Effects(kind, self.kept) for _ in range(4))
        self.shift = nn.Parameter(torch.zeros(8))

    def forward(self, batch):
        (x, task), first = batch, self.blocks[0]
        self.kept.clear()
        x = x + self.shift
        for block in self.blocks:
            x = block(x, task)
        return x.square().mean() * (1 + first.steps + first.count) + sum(self.kept)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["keeps", "counts", "writes", "writes unseen", "draws", "routes"])
def test_a_block_with_an_effect_is_not_skipped(kind):
    batches = [(torch.randn(2, 8), torch.tensor(i // 4)) for i in range(8)]
    assert_pipelines_alike(WithEffects(kind), batches, line(), steps=1)


@pytest.mark.ranks(4)
def test_a_stage_s_ranks_compare_what_happens_inside_its_blocks():
    class Uneven(Block):
        def forward(self, x):
            return super().forward(x) * (1 + ol.rank() % 2)

    model = ol.parallelize(nn.Sequential(Uneven(), Block()), ol.init_mesh(pp=2, dp=2), zero=0)
    with pytest.raises(ol.CommError, match="the numbers") if ol.rank() < 2 else contextlib.nullcontext():
        ol.forward_backward(lambda x: model(x).sum(), [torch.ones(2, 8)] * 2)
