"""A function that goes by value sees copies of what it captured, and may not write to them."""

import random

import pytest
import torch
from torch import nn

from oarlock import rpc

pytestmark = pytest.mark.parametrize("workers", ["direct"], indirect=True)

log, count = [], 0


def call(fn):
    return fn()


def test_a_write_to_a_copy_is_refused(workers):
    table, weight, norm, draws, steps = {"a": [0]}, torch.zeros(2), nn.BatchNorm1d(2), random.Random(0), 0

    def step():
        nonlocal steps
        steps += 1

    class Tally:
        total = 0

        def add(self):
            Tally.total += 1

        def note(self):
            log.append(1)

    for name, write in [
        ("log", lambda: log.append(1)),
        ("table", lambda: table["a"].append(1)),
        ("weight", lambda: weight.numpy().fill(1)),
        ("norm", lambda: norm(torch.eye(2))),
        ("draws", lambda: draws.random()),
        ("steps", step),
        ("seen", lambda seen=log: seen.append(1)),
        ("total", lambda: Tally().add()),
    ]:
        for fn, args in ((write, ()), (call, (write,))):
            with pytest.raises(rpc.RpcError, match=f"copy of '{name}'.*would be lost"):
                rpc.rpc_sync("w1", fn, args)
    with pytest.raises(rpc.RpcError, match="copy of 'log'"):
        rpc.remote("w1", Tally).rpc_sync().note()


def test_a_function_that_assigns_a_global_is_not_sent(workers):
    def bump():
        global count
        count += 1

    with pytest.raises(rpc.RpcError, match="global 'count' would be lost"):
        rpc.rpc_sync("w1", bump)


def test_reads_and_writes_that_last_are_allowed(workers):
    model, kept = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval(), rpc.remote("w1", list)

    class Counter:
        def __init__(self):
            self.total = len(log)

        def add(self):
            self.total += 1
            return self.total

    assert torch.equal(rpc.rpc_sync("w1", lambda x: model(x.mul_(2)), (torch.eye(2),)), model(torch.eye(2) * 2))
    rpc.rpc_sync("w1", lambda: kept.local_value().append(count))
    assert kept.to_here() == [0]
    counter = rpc.remote("w1", Counter)
    assert [counter.rpc_sync().add() for _ in range(2)] == [1, 2]
