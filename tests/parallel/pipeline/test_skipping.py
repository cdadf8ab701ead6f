"""Modules that other stages pass over, and that their own runs on plain tensors."""

import collections
import contextlib
import io
import types

import pytest
import torch
from torch import nn

import oarlock as ol
from tests.parallel.auto.common import gradients
from tests.parallel.pipeline.common import Block, assert_alike, assert_pipelines_alike, line, slowly
from tests.parallel.pipeline.test_faults import assert_refused


@pytest.mark.ranks(2)
def test_a_block_is_dispatched_twice_for_each_shape():
    log = io.StringIO()  # a count in a variable would be an effect

    class Counted(Block):
        def forward(self, x):
            print(self.up.weight.process_mesh.is_here, ol.is_dist(x), file=log)
            return super().forward(x)

    model = ol.parallelize(nn.Sequential(nn.Linear(8, 8), Counted(), Counted()), line(), stages=["2"])
    for _ in range(2):
        ol.forward_backward(lambda x: model(x).sum(), [torch.ones(2 + i % 2, 8) for i in range(6)])
    assert collections.Counter(log.getvalue().splitlines()) == {"True True": 4, "True False": 8, "False True": 4}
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


DEPTH = 0


class Sharing(Block):
    """Each kind leaves something for the next block, outside any module's own attributes."""

    def __init__(self, kind, state):
        super().__init__()
        self.kind, self.state = kind, state

    def forward(self, x):
        global DEPTH
        state = self.state
        if self.kind == "global":
            scale = DEPTH = DEPTH % 7 + 1
        elif self.kind == "item":
            scale = state.table["depth"] = state.table["depth"] % 7 + 1
        elif self.kind == "tensor":
            scale = state.count.add_(0.1).clone()
        else:
            scale = torch.rand(8, generator=state.generator)
        return super().forward(x) * scale / 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["global", "item", "tensor", "generator"])
def test_a_block_that_changes_what_blocks_share_is_not_skipped(kind):
    def program(model, run):
        global DEPTH
        DEPTH = 0
        return run(lambda x: model(x).square().mean(), batches), gradients(model)

    state = types.SimpleNamespace(table={"depth": 0}, count=torch.zeros(()), generator=torch.Generator().manual_seed(0))
    batches = [torch.randn(2, 8) for _ in range(5)]
    assert_alike(nn.Sequential(*(Sharing(kind, state) for _ in range(2))), program)


@pytest.mark.ranks(2)
def test_blocks_that_read_an_earlier_stage_s_value_from_a_global():
    class Conditioned(Block):
        def forward(self, x):
            return super().forward(x) * state["condition"]

    def loss_of(model, x):
        with torch.no_grad():
            state["condition"] = model[0].norm(x)
        return model(x).square().mean()

    state, plain = {}, nn.Sequential(Block(), Conditioned(), Conditioned())
    assert_pipelines_alike(plain, list(torch.randn(4, 2, 8)), line(), loss_of=loss_of, steps=1, stages=["1"])


@pytest.mark.ranks(2)
def test_a_block_that_begins_to_read_a_weight_is_refused():
    verbose = []

    class Logging(Block):
        def forward(self, x):
            return super().forward(x) * (model[0].up.bias[0].item() if verbose else 1)

    model, batches = ol.parallelize(nn.Sequential(Block(), Logging()), line()), [torch.ones(2, 8)] * 3
    ol.forward_backward(lambda x: model(x).sum(), batches)
    verbose.append(True)
    assert_refused("its arguments and its own attributes", lambda x: model(x).sum(), batches)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", [slowly("attribute"), "global", "count"])
def test_forwards_do_not_pause_if_a_known_block_would_read_another_s_state(where):
    class Scaled(Block):
        scale = 1.0

        def forward(self, x):
            return super().forward(x) * self.scale * state["scale"]

    def program(model, run):
        def loss_fn(batch):
            if where != "count":
                (vars(reader) if where == "attribute" else state)["scale"] = batch[0, 0].item()
            loss = model(batch).square().mean()
            state["scale"] += 0.1 * (where == "count")
            return loss

        state["scale"], reader = 1.0, model[3]
        return [run(loss_fn, batches) for _ in range(2)], gradients(model)

    state, batches = {}, list(torch.randn(3, 2, 8))
    blocks = [Block(), Block(), Block(), Scaled()]
    assert_alike(nn.Sequential(*(blocks[::-1] if where == "count" else blocks)), program, stages=4)


@pytest.mark.ranks(2)
def test_state_that_begins_to_change_while_forwards_pause_is_refused():
    class Scaled(Block):
        def forward(self, x):
            return super().forward(x) * state["scale"]

    def loss_fn(scale):
        state["scale"] = scale
        return model(torch.ones(2, 8)).sum()

    state, model = {"scale": 2.0}, ol.parallelize(nn.Sequential(Block(), Block(), Block(), Scaled()), line(), stages=4)
    ol.forward_backward(loss_fn, [2.0] * 3)
    assert_refused("one stage a rank", loss_fn, [2.0, 3.0, 4.0])


@pytest.mark.ranks(2)
def test_a_backward_hook_that_a_known_block_is_given_runs_on_every_rank():
    def program(model, run):
        seen = []
        run(lambda x: model(x).sum(), batches)
        model[1].up.register_full_backward_pre_hook(lambda module, grads: seen.append(grads[0].norm().item()))
        run(lambda x: model(x).sum(), batches)
        return seen

    batches = list(torch.randn(2, 2, 8))
    assert_alike(nn.Sequential(Block(), Block()), program)


@pytest.mark.ranks(2)
def test_a_reentrant_checkpoint_around_a_block_that_another_stage_skips():
    class Model(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self[1], self[0](x), use_reentrant=True).square().mean()

    assert_pipelines_alike(Model(Block(), Block(8, nn.Softmax(-1))), list(torch.randn(4, 2, 8)), line(), steps=1)


@pytest.mark.ranks(2)
def test_a_hook_in_a_block_that_reads_another_microbatch_s_state_is_refused():
    def loss_fn(scale):
        state["scale"] = scale
        return model(torch.ones(2, 8)).sum()

    state, model = {}, ol.parallelize(nn.Sequential(*(Block() for _ in range(4))), line(), stages=4)
    model[3].up.register_forward_hook(lambda module, args, output: output * state["scale"])
    ol.forward_backward(loss_fn, [2.0, 3.0])
    assert_refused("one stage a rank", loss_fn, [2.0, 3.0])
