"""Random programs of operations, views, strides, hooks, writes and reshards, against one process."""

import os
import random

import pytest
import torch

import oarlock as ol
from tests.oracle import check, leaf, seeded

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


def restrided(rng, x, _=None):
    order = rng.sample(range(x.ndim), x.ndim)
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def convolved(rng, x, _):
    images = x.reshape(*[1] * (4 - x.ndim), *x.shape) if x.ndim < 4 else x.flatten(0, -4)
    images = images.clone(memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))
    return torch.conv2d(images, seeded(2, images.shape[1], 2, 2) / 2, padding=1)


def hooked(rng, x, _):
    hook = rng.choice([lambda g: g / (1 + g.norm()), lambda g: g.reshape(-1).flip(0).view(g.shape)])
    if x.requires_grad:
        x.register_hook(lambda g: g if g is None else hook(g))
    return x


def data_replaced(rng, x, y):
    """The slice keeps the old memory."""
    base = x * 1
    old = sliced(rng, base, y)
    base.data = torch.empty_like(base).copy_(like(x, y)).detach()
    return rng.choice([old, base])


# No step saves for backward a tensor that a later one could write to.
STEPS = [
    reshaped,
    reshaped,
    sliced,
    assigned,
    restrided,
    restrided,
    convolved,
    hooked,
    hooked,
    data_replaced,
    lambda rng, x, y: (x.data.mul_(0.7), x)[1],
    lambda rng, x, y: (sliced(rng, x.data, y).add_(1), x)[1],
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
    return values, [torch.tensor([s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1]) for t in values]


@pytest.mark.ranks(2, 3, 4)
def test_random_programs(world):
    for seed in range(world, 3 * int(os.environ.get("RANDOM_PROGRAMS", "25")), 3):
        rng = random.Random(seed)
        mesh = ol.ProcessMesh(rng.choice(MESHES[world]))
        inputs = [leaf(*rng.choices([1, 2, 3, 4, 5, 6], k=rng.randint(1, 3)), seed=i) for i in range(3)]
        inputs = [restrided(rng, t).detach().requires_grad_() for t in inputs]
        layouts = [some_placements(rng, t.shape, mesh) for t in inputs[:2]] + [None]
        rng.shuffle(order := [0, 1, 2])
        try:
            check(lambda *t, s=seed, m=mesh: run(s, m, *t), *([x[i] for i in order] for x in (inputs, layouts)), mesh)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
