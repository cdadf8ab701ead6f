"""Random programs of operations, views and writes, on sharded parameters."""

import os
import random

import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same, leaf, spread, value_and_grads
from tests.parallel.zero.common import slow, zero_mesh
from tests.tensor.test_programs import run


@pytest.mark.ranks(2, *slow(3, 4))
def test_random_programs(world):
    mesh = zero_mesh()
    for seed in range(world, 3 * int(os.environ.get("RANDOM_PROGRAMS", "10")), 3):
        rng = random.Random(seed)
        plain = [leaf(*rng.choices(range(1, 7), k=rng.randint(1, 3)), seed=i) for i in range(3)]
        splits = [[ol.Shard(rng.randrange(t.ndim)), ol.Replicate()] for t in plain]
        *weights, batch = (
            spread(t, mesh, [ol.Replicate() if i < 2 else splits[i][0], rng.choice(splits[i])][: mesh.ndim])
            for i, t in enumerate(plain)
        )
        ol.shard_optimizer(torch.optim.SGD(weights), rng.choice([2, 3, 3]))

        def program(first, second, x, seed=seed):
            return run(seed, mesh, first, (x * second.flatten()[-1]).sin(), second)

        assert_same(value_and_grads(program, [*weights, batch]), value_and_grads(program, plain), f"seed {seed}")
