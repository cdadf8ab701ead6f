"""One model whose halves lie on two sub-meshes, as a pipeline's stages do, and one optimizer that holds them all."""

import copy

import pytest
import torch
from torch import nn, optim

import oarlock as ol
from tests.oracle import assert_same, seeded
from tests.parallel.zero.common import SLOW_ON_GLOO, gradients, held_bytes, slow
from tests.parallel.zero.test_prefetch import Stack, link

pytestmark = SLOW_ON_GLOO


class Own(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.5)
            p.sub_(mean / mean.norm(), alpha=0.1)


OPTIMIZERS = {
    "adam": lambda params: optim.AdamW(params, lr=0.05),
    "loop": lambda params: optim.SGD(params, lr=0.05, momentum=0.9, foreach=False),
    "fused": lambda params: optim.AdamW(params, lr=0.05, fused=True),
    "own": Own,
}


def halves():
    half = ol.world_size() // 2
    return [ol.ProcessMesh(list(range(start, start + half)), ["dp"]) for start in (0, half)]


def run(model, optimizer, place):
    for step in range(3):
        optimizer.zero_grad(set_to_none=step != 1)
        for part in range(2):
            x = seeded(5, 6, seed=2 * step + part)
            for i, half in enumerate(model):
                x = half(place(x, i))
            x.sin().mean().backward()
        optimizer.step()
        if step == 1:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [*slow(1, 3), 2])
def test_each_rank_trains_its_share_of_its_half(stage, world):
    meshes, own = halves(), ol.rank() * 2 // world
    for name, make in OPTIMIZERS.items():
        plain = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)) for _ in meshes).double()
        model = copy.deepcopy(plain)
        for half, mesh in zip(model, meshes, strict=True):
            ol.shard_layer(half, mesh)
        optimizer = ol.shard_optimizer(make(model.parameters()), stage)
        run(model, optimizer, lambda x, i: ol.reshard(x, meshes[i], [ol.Shard(0)]))
        run(plain, make(plain.parameters()), lambda x, i: x)
        assert_same(model[own].state_dict(), plain[own].state_dict(), name)

        weight, other = model[own][0].weight, model[1 - own][0].weight
        assert held_bytes([other, other.grad]) == 0
        moment = next(t for t in optimizer.state[weight].values() if t.ndim)
        shares = [held_bytes([t]) * (world // 2) == weight.nbytes for t in (moment, weight.grad, weight)]
        assert all(shares[:stage]), name
        # Ranks that disagreed on a placeholder's layout would plan different calls on it.
        assert (other.placements, other.grad.placements) == (weight.placements, weight.grad.placements), name


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [*slow(1, 2), 3])
def test_a_pipeline_whose_gathers_overlap(stage):
    plain = Stack().double()
    batches = [seeded(4, 3, seed=seed, dtype=torch.int64).remainder(12) for seed in range(3)]
    mesh = ol.init_mesh(pp=2, dp=2)
    model = ol.parallelize(copy.deepcopy(plain), mesh, example=batches[0], zero=stage, stages=["blocks.2"])

    def train(model):
        optimizer, norms = optim.AdamW(model.parameters(), lr=0.05), []
        for _ in range(3):
            optimizer.zero_grad()
            if model is plain:
                for ids in batches:
                    model(ids).sin().mean().backward()
            else:
                ol.forward_backward(lambda ids: model(ids).sin().mean(), batches)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
        moments = [optimizer.state[p]["exp_avg"] for p in model.parameters()]
        return norms, gradients(model), moments, model.state_dict()

    with link(True, large=1000):
        assert_same(train(model), train(plain))
