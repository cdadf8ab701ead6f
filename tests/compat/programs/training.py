"""A small model and its training loop."""

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def build(mesh=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}) if mesh else model


def train(model, optimizer=None, seed=0, steps=2):
    optimizer, losses = optimizer or torch.optim.AdamW(model.parameters(), lr=0.05), []
    torch.manual_seed(seed)
    for _ in range(steps):
        losses.append(model(torch.randn(2, 4)).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses
