"""Small models to plan, and the measurements that a plan's promises are held to."""

import re

import pytest
import torch
from torch import nn

import oarlock as ol


def line(parts=2):
    return ol.ProcessMesh(list(range(parts)), ["tp"])


def quick_links():
    """Speeds at which even a tiny model is worth splitting."""
    return ol.Speeds(latency=1e-7, bandwidth=2e9, flops=1e8, memory_bandwidth=1e9)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, width=16, depth=2):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def state_bytes(model):
    return 4 * sum(p.numel() * p.element_size() for p in model.parameters())


def least_memory(*args, **kwargs):
    with pytest.raises(ol.PlanError, match="least memory") as caught:
        ol.plan(*args, **kwargs, memory=1)
    return int(re.search(r"would do is (\d+) bytes", str(caught.value))[1])


def held(model, run):
    """What `run` returns, and this rank's bytes for a step, counted through torch's own hooks."""

    def local(tensor):
        return tensor.to_local() if ol.is_dist(tensor) else tensor

    state = {local(t).untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers())}
    saved = {}

    def pack(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in state:
            saved[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = run()
    own = sum(local(p).nbytes * (4 if p.requires_grad else 1) for p in model.parameters())
    return result, own + sum(local(b).nbytes for b in model.buffers()) + sum(s.nbytes() for s in saved.values())


def sent(collectives):
    return [(collective.op, collective.nbytes) for collective in collectives]
