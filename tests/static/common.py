"""Small models, and the comparison of a static function with the same code run eagerly."""

import random

import torch
from torch import nn
from torch.testing import assert_close

import oarlock as ol


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(dropout), nn.Linear(8, 3))


def batches(count, rows=6):
    return torch.randn(count, rows, 4, generator=torch.Generator().manual_seed(1)).unbind()


def trainer(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss

    return step


def same(got, want):
    assert_close(got, want, rtol=0, atol=0)


def both(run, check=same):
    """`run(wrap)` gives the same, bit for bit, whether `wrap` is `to_static` or does nothing."""
    results = []
    for wrap in (ol.to_static, lambda function: function):
        torch.manual_seed(3)
        random.seed(3)
        results.append((run(wrap), torch.rand(2)))
    check(*results)
