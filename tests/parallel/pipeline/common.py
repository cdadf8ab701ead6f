"""Compare a pipeline with the loop of one process over the same microbatches."""

import copy

import pytest
import torch
from torch import nn

import oarlock as ol
from tests.oracle import assert_same
from tests.parallel.auto.common import CLOSE, gradients

SCHEDULES = ["1f1b", "interleaved", "zero_bubble"]


def slowly(*values):
    """A case that mostly repeats another."""
    return pytest.param(*values, marks=pytest.mark.slow)


class Block(nn.Module):
    def __init__(self, width=8, middle=None):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 16), nn.Linear(16, width)
        self.middle = middle or nn.Tanh()

    def forward(self, x):
        return x + self.down(self.middle(self.up(self.norm(x))))


class Stack(nn.Module):
    """A language model whose table is tied to its head."""

    def __init__(self, layers=4, middle=lambda: None):
        super().__init__()
        self.table, self.blocks = nn.Embedding(11, 8), nn.ModuleList(Block(8, middle()) for _ in range(layers))
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids.roll(1, 1).flatten())


def tokens(count, rows=4):
    return [torch.randint(11, (rows + i % 2, 3 + i % 3)) for i in range(count)]


def call(model, batch):
    return model(**batch).loss if isinstance(batch, dict) else model(batch)


def in_a_loop(loss_fn, microbatches):
    losses = []
    for microbatch in microbatches:
        (loss := loss_fn(microbatch)).backward()
        losses.append(loss.detach())
    return losses


def train(model, microbatches, run, loss_of=call, steps=2):
    """Each step's losses, gradient norm and next random number, the last gradients, and the state afterwards."""
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    torch.manual_seed(1)
    for _ in range(steps):
        optimizer.zero_grad()
        losses = run(lambda microbatch: loss_of(model, microbatch) / len(microbatches), microbatches)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        history.append(torch.tensor([*map(float, losses), norm.item(), torch.rand(()).item()]))
        optimizer.step()
    return history, gradients(model), {name: value.clone() for name, value in model.state_dict().items()}


def scheduled(schedule):
    return in_a_loop if schedule == "loop" else lambda *args: ol.forward_backward(*args, schedule)


def assert_pipelines_alike(plain, microbatches, mesh, schedules=(None,), loss_of=call, steps=2, **options):
    """Returns the last parallelized copy. `plain` is left as it is."""
    want = train(copy.deepcopy(plain), microbatches, in_a_loop, loss_of, steps)
    assert all(step.isfinite().all() for step in want[0])
    for schedule in schedules:
        model = ol.parallelize(copy.deepcopy(plain), mesh, **options)
        assert_same(
            train(model, microbatches, scheduled(schedule), loss_of, steps), want, f"{mesh} {schedule}", **CLOSE
        )
    return model


def line():
    return ol.init_mesh(pp=-1)


def assert_alike(plain, program, schedule=None, **options):
    """`program` takes a model, and a function like `ol.forward_backward`."""
    model = ol.parallelize(copy.deepcopy(plain), line(), **options)
    assert_same(program(model, scheduled(schedule)), program(copy.deepcopy(plain), in_a_loop), **CLOSE)
