"""Recomputed blocks give what they gave before, whatever they write to, and save less."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import oarlock as ol
from oarlock.parallel.auto import recompute
from tests.oracle import assert_same
from tests.parallel.auto import tiny
from tests.parallel.auto.common import CLOSE, gradients, stirred


class Restless(nn.Module):
    """Its result depends on everything that a second run could get wrong."""

    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
        self.norm, self.drop = nn.BatchNorm1d(6, momentum=None), nn.Dropout(0.3)
        self.register_buffer("average", torch.ones(6))
        self.calls, self.seen = 0, []

    def forward(self, x, notes):
        self.calls += 1
        self.seen.append(len(x))
        notes.append(self.calls)
        scale = self.average * (self.calls + len(self.seen) + len(notes) + random.random() + np.random.rand())
        self.average.mul_(0.9)
        return self.drop(self.norm(self.linear(x))).mul(scale).sin()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Restless() for _ in range(3))

    def forward(self, x):
        notes = []
        for block in self.blocks:
            x = block(x, notes)
        return x * len(notes)


def recomputed(model, asked):
    recompute.install(model, recompute.modules_for(model, [], asked))
    return model


def overlapping_steps(model, batches):
    """All forwards come before any backward, as in a pipeline, and the mode changes in between."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)
    losses = [model(batch).square().mean() for batch in batches]
    model.eval()
    for loss in losses:
        loss.backward()
    counts = [(block.calls, block.seen) for block in model.blocks]
    return losses, gradients(model), dict(model.named_buffers()), counts, (torch.rand(1), random.random())


def test_a_second_run_reads_what_the_first_did_and_leaves_no_trace():
    plain, batches = Stack(), torch.randn(3, 5, 6)
    model = recomputed(copy.deepcopy(plain), "blocks.*")
    torch.testing.assert_close(overlapping_steps(model, batches), overlapping_steps(plain, batches), rtol=0, atol=0)


def saved_bytes(model, batch):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        model(batch)
    return sum(sizes)


def test_only_the_inputs_are_saved_by_the_model_and_its_copies():
    def block():
        return nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 4))

    model, batch = recomputed(nn.Sequential(block(), block()), "*"), torch.ones(8, 4)
    assert saved_bytes(model, batch) == saved_bytes(copy.deepcopy(model), batch) == 2 * batch.nbytes
    assert b"oarlock" not in pickle.dumps(model)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(batch), model(batch))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "mamba", "gemma2"])
def test_a_cache_is_filled_once(family):
    plain, batch = stirred(tiny.causal_model(family)), tiny.text()
    model = recomputed(copy.deepcopy(plain), ["*.h" if family == "gpt2" else "*.layers"])

    def run(model):
        output = model(**batch, use_cache=True)
        output.loss.backward()
        cache = {key: value for key, value in output.items() if key in ("past_key_values", "cache_params")}
        with torch.no_grad():
            return output.loss, gradients(model), model(batch["input_ids"][:, :1], **cache).logits

    assert_same(run(model), run(plain), family, **CLOSE)


def test_gradients_pass_through_the_cache_of_an_earlier_call():
    plain, ids = stirred(tiny.causal_model("llama")), tiny.text()["input_ids"]

    def run(model):
        cache = model(ids[:, :4], use_cache=True).past_key_values
        model(ids[:, 4:], past_key_values=cache).logits.square().mean().backward()
        return gradients(model), torch.tensor(cache.get_seq_length())

    assert_same(run(recomputed(copy.deepcopy(plain), "*.layers")), run(plain), "llama", **CLOSE)


def test_a_block_that_overwrites_what_it_needs_is_refused():
    model = recomputed(nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ELU(inplace=True), nn.Linear(4, 4))), "1")
    with pytest.raises(ol.UnsupportedError, match=r"1 cannot be recomputed: it writes in place"):
        model(torch.ones(2, 4))
    model = recomputed(nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.GELU())), "0")
    loss = model(torch.ones(2, 4)).sum()
    model[0][0].bias.detach().add_(1)
    with pytest.raises(ol.UnsupportedError, match="has since been written to"):
        loss.backward()


@pytest.mark.parametrize(
    ("asked", "names"),
    [
        (True, "0 1 2"),
        (False, ""),
        (1, "0"),
        (2, "0 1"),
        ("blocks", "0 1 2"),
        (["blocks.1*", "*.norm"], "0.norm 1 2.norm"),
    ],
)
def test_what_is_asked_for(asked, names):
    found = recompute.modules_for(Stack(), [f"blocks.{i}" for i in range(3)], asked)
    assert found == tuple(f"blocks.{name}" for name in names.split())


@pytest.mark.parametrize(
    ("asked", "said"),
    [(4, "has 3 blocks"), (-1, "from 0 to 3"), (0.5, "Give True"), ([1], "Give True"), ("block.1", "mean 'blocks.1'")],
)
def test_what_cannot_be_asked_for(asked, said):
    with pytest.raises(ol.PlanError, match=said):
        recompute.modules_for(Stack(), [f"blocks.{i}" for i in range(3)], asked)
