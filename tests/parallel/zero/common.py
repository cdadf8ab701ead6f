"""A small model with every awkward kind of parameter, and a loop that trains it in one process or sharded."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oarlock as ol
from tests.oracle import assert_same, seeded

STAGES = (1, 2, 3)
SPLITS = {"up.*": 0, "down.weight": 1, "embed.weight": 0}
ON_GLOO = os.environ.get("OARLOCK_TRANSPORT") == "gloo"
SLOW_ON_GLOO = [pytest.mark.slow] if ON_GLOO else []
"""For modules that make thousands of small collectives, whatever carries them."""


def slow(*values):
    """Cases for `make test-slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(11, 6), nn.Linear(6, 10), nn.Linear(10, 6)
        self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight
        self.scale, self.one = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.ones(1))
        self.position, self.two = nn.Parameter(torch.randn(1, 4, 6)), nn.Parameter(torch.randn(2))
        self.transposed = nn.Parameter(torch.randn(6, 6).T)
        self.unused, self.frozen = nn.Parameter(torch.randn(5, 2)), nn.Parameter(torch.randn(6, 6), False)
        self.double()

    def forward(self, ids):
        x = self.embed(ids) + self.position[:, : ids.shape[1]]
        x = x + self.down(self.up(x).tanh()) * self.scale + self.two.square().sum()
        return self.head(self.norm(x @ self.frozen @ self.transposed.T) * self.one)


def zero_mesh():
    return ol.init_mesh(dp=2, tp=2) if ol.world_size() == 4 else ol.init_mesh(dp=-1)


def shard(model, splits=SPLITS):
    """Four ranks split these dimensions for tensor parallelism too."""
    mesh = zero_mesh()
    plan = {name: {"tp": ol.Shard(dim)} for name, dim in splits.items()}
    return ol.shard_layer(model, mesh, plan if "tp" in mesh.dim_names else None)


def rows(model, tensor):
    """Split by row, for a sharded model."""
    first = next(model.parameters())
    return ol.reshard(tensor, first.process_mesh, {"dp": ol.Shard(0)}) if ol.is_dist(first) else tensor


def loss_of(model, step=0):
    ids = rows(model, seeded(5, 3, seed=step, dtype=torch.int64).remainder(11))
    return F.cross_entropy(model(ids).flatten(0, 1), ids.flip(1).flatten())


def train(model, optimizer, steps=range(3), loss_of=loss_of):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(loss := loss_of(model, step))
        loss.backward()
        optimizer.step()
    return [loss.detach() for loss in losses]


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05)


def compare(program, stage, make=Net, shard=shard, **tolerances):
    """`program(model, wrap)` must return the same, and leave the same weights, as in one process."""
    model = make()
    sharded = shard(copy.deepcopy(model))
    want = program(model, lambda optimizer: optimizer)
    with ol.record() as log:
        got = program(sharded, lambda optimizer: ol.shard_optimizer(optimizer, stage))
    assert_same([got, sharded.state_dict()], [want, model.state_dict()], f"stage {stage}", **tolerances)
    return log


def held_bytes(tensors):
    """The memory that this rank keeps for them."""
    storages = [(t.to_local() if ol.is_dist(t) else t).untyped_storage() for t in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
