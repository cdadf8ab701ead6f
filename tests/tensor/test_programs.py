"""Random programs of operations, views, writes and reshards, against one process."""

import os
import random

import pytest
import torch

import oarlock as ol
from tests.oracle import check, leaf

MESHES = {2: [[0, 1], [[1], [0]]], 3: [[2, 0, 1], [[0, 1, 2]]], 4: [[[0, 1], [2, 3]], [[3, 1], [0, 2]], [0, 1, 2, 3]]}


def some_dim(rng, x):
    return rng.randrange(x.ndim)


def some_placements(rng, shape, mesh):
    choices = [ol.Replicate(), ol.Partial(), *(ol.Shard(dim) for dim in range(len(shape)) for _ in range(2))]
    placements = rng.choices(choices, k=mesh.ndim)
    if isinstance(first := placements[0], ol.Shard) and shape[first.dim] % 2 == 0 and rng.random() < 0.4:
        placements[0] = ol.Shard(first.dim, **{rng.choice(["groups", "unit"]): 2})
    return placements


def reshaped(rng, x, _):
    sizes, rest = [], x.numel()
    for _ in range(rng.randint(0, 2)):
        sizes.append(rng.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= sizes[-1]
    return x.reshape(*sizes, rest)


def sliced(rng, x, _):
    dim = some_dim(rng, x)
    return x[(slice(None),) * dim + (slice(rng.randrange(x.shape[dim]), None, rng.randint(1, 2)),)]


def assigned(rng, x, y):
    x[(slice(None),) * some_dim(rng, x) + (0,)] = y.mean()
    return x


def like(x, y):
    """Something that broadcasts to `x` and shares no memory with it."""
    return y * 1 if y.shape == x.shape[x.ndim - y.ndim :] else y.sum()


# No step saves for backward a tensor that a later one could write to.
STEPS = [
    reshaped,
    reshaped,
    sliced,
    assigned,
    lambda rng, x, y: x.transpose(some_dim(rng, x), some_dim(rng, x)),
    lambda rng, x, y: x.unsqueeze(some_dim(rng, x)).select(-1, 0),
    lambda rng, x, y: x.chunk(2, some_dim(rng, x))[-1] * 1,
    lambda rng, x, y: x.contiguous(),
    lambda rng, x, y: x + like(x, y),
    lambda rng, x, y: (x * 1).sin() * like(x, y),
    lambda rng, x, y: (x * 1) @ (x * 0.3).transpose(-1, max(x.ndim - 2, 0)) + torch.zeros(1),
    lambda rng, x, y: x.sum(some_dim(rng, x), keepdim=True),
    lambda rng, x, y: x.mean(some_dim(rng, x), keepdim=True),
    lambda rng, x, y: x.softmax(some_dim(rng, x)) * 2,
    lambda rng, x, y: x.cumsum(some_dim(rng, x)),
    lambda rng, x, y: torch.cat([x, x * 2], some_dim(rng, x)),
    lambda rng, x, y: x.unsqueeze(0).expand(2, *x.shape) - 1,
    lambda rng, x, y: x.mul_(1.5),
    lambda rng, x, y: x.add_(like(x, y)),
    lambda rng, x, y: x.copy_(like(x, y)),
    lambda rng, x, y: x.masked_fill_(x > 0.5123, 0.25),
]


def run(seed, mesh, *inputs):
    rng, values = random.Random(seed), [t * 1 for t in inputs]
    for _ in range(14):
        x, y = rng.choice(values[-4:]), rng.choice(values)
        if rng.random() < 0.2:
            placements = some_placements(rng, x.shape, mesh)
            values.append(ol.reshard(x, mesh, placements) if any(map(ol.is_dist, inputs)) else x.clone())
        else:
            values.append(rng.choice(STEPS)(rng, x, y))
    return values


@pytest.mark.ranks(2, 3, 4)
def test_random_programs(world):
    for seed in range(world, 3 * int(os.environ.get("RANDOM_PROGRAMS", "25")), 3):
        rng = random.Random(seed)
        mesh = ol.ProcessMesh(rng.choice(MESHES[world]))
        inputs = [leaf(*rng.choices([1, 2, 3, 4, 5, 6], k=rng.randint(1, 3)), seed=i) for i in range(3)]
        layouts = [some_placements(rng, t.shape, mesh) for t in inputs[:2]] + [None]
        rng.shuffle(order := [0, 1, 2])
        try:
            check(lambda *t, s=seed, m=mesh: run(s, m, *t), *([x[i] for i in order] for x in (inputs, layouts)), mesh)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
