import pytest
import torch
from torch import optim

import oarlock as ol
from tests.oracle import assert_same, traffic
from tests.parallel.zero.common import SLOW_ON_GLOO, STAGES, Net, compare, loss_of, shard, slow, train

pytestmark = SLOW_ON_GLOO

ELEMENTWISE = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Adadelta": {},
    "Adamax": {},
    "ASGD": {"t0": 1},
    "NAdam": {},
    "RAdam": {"maximize": True},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Rprop": {},
}


def modes(kind):
    return [
        {},
        {"foreach": False},
        {"foreach": True},
        *[{"fused": True}] * (kind in ("SGD", "Adam", "AdamW", "Adagrad")),
    ]


def stepping(kind, mode):
    def program(model, wrap):
        params = list(model.parameters())
        groups = [{"params": params[::2], "lr": 0.02}, {"params": params[1::2]}]
        optimizer = wrap(getattr(optim, kind)(groups, lr=0.01, **ELEMENTWISE[kind], **mode))
        return train(model, optimizer), [p.grad for p in params], optimizer.state_dict()["state"]

    return program


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_every_elementwise_optimizer(kind):
    for stage, mode in zip(STAGES, modes(kind)[::-1], strict=False):
        assert not compare(stepping(kind, mode), stage).fallbacks


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_every_mode_at_every_stage(kind):
    for stage in STAGES:
        for mode in modes(kind):
            assert not compare(stepping(kind, mode), stage).fallbacks


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("mode", [{}, *slow({"fused": True}, {"foreach": False})], ids=str)
def test_other_meshes(stage, mode):
    assert not compare(stepping("AdamW", mode), stage).fallbacks


@pytest.mark.ranks(2, *slow(4))
@pytest.mark.parametrize("stage", STAGES)
def test_a_step_only_shares_the_new_weights(stage):
    for kind in ELEMENTWISE:
        model = shard(Net())
        optimizer = ol.shard_optimizer(
            getattr(optim, kind)(model.parameters(), weight_decay=0.1)
            if kind != "Rprop"
            else optim.Rprop(model.parameters()),
            stage,
        )
        loss_of(model).backward()
        with ol.record() as log:
            optimizer.step()
        assert traffic(log) == ["all_gather"] * (stage < 3), kind


class Lamb(optim.Optimizer):
    """Scales by whole norms, and is written in the old style."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            average = self.state[p].setdefault("average", torch.zeros_like(p.data))
            average.mul_(0.5).add_(p.grad.data.mul_(2))
            p.data = p.data - self.param_groups[0]["lr"] * p.data.norm() / average.norm() * average


@pytest.mark.ranks(2, *slow(4))
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("kind", [Lamb, optim.Adafactor], ids=lambda kind: kind.__name__)
def test_optimizers_that_are_not_elementwise(kind, stage):
    def program(model, wrap):
        return train(model, wrap(kind(model.parameters()))), [p.grad for p in model.parameters()]

    compare(program, stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_lbfgs(stage):
    def program(model, wrap):
        params = [*model.up.parameters(), *model.down.parameters(), model.scale]
        optimizer = wrap(optim.LBFGS(params, max_iter=3, line_search_fn="strong_wolfe"))

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            return loss

        return [optimizer.step(closure).detach() for _ in range(2)]

    compare(program, stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_parameters_on_different_meshes(stage):
    def run(params, wrap):
        optimizer = wrap(optim.Adam(params, lr=0.1))
        for _ in range(2):
            optimizer.zero_grad()
            for p in params:
                p.sin().sum().backward()
            optimizer.step()
        return params

    plain = [torch.nn.Parameter(torch.randn(5, 3)) for _ in range(3)]
    meshes = [ol.ProcessMesh(ranks, ["dp"]) for ranks in ([0], [1], [1, 0])]
    apart = [ol.shard_tensor(p, mesh, {}) for p, mesh in zip(plain, meshes, strict=True)]
    got = run(apart, lambda optimizer: ol.shard_optimizer(optimizer, stage))
    assert_same([ol.reshard(p, meshes[2], {}) for p in got], run(plain, lambda optimizer: optimizer))
