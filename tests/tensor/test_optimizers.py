import copy
import functools

import pytest
import torch
from torch import optim

import oarlock as ol
from tests.oracle import assert_same, full, job_mesh, seeded, traffic

SHAPES = [(5, 3), (1, 4), (3,), (), (4, 2), (2, 3)]
OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "adamw": optim.AdamW,
}


def parameters(distributed):
    """Uneven, empty, replicated and plain ones."""
    values = [seeded(*shape, seed=i, dtype=torch.float32) for i, shape in enumerate(SHAPES)]
    if distributed:
        mesh = job_mesh()
        placements = [[ol.Shard(0)] * mesh.ndim, {"tp": ol.Shard(0)}, {}, {}, {"tp": ol.Shard(1)}]
        values[:5] = [ol.shard_tensor(t, mesh, p) for t, p in zip(values, placements, strict=False)]
    return [torch.nn.Parameter(t) for t in values]


def backward(params, step):
    for i, p in enumerate(params):
        p.backward(seeded(*p.shape, seed=step + i, dtype=p.dtype))


def train(params, optimizer, steps=range(3)):
    for step in steps:
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        backward(params, step)
        optimizer.step()
    return params


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("mode", [{}, {"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_match_one_process_without_traffic(name, mode):
    results = []
    for params in (parameters(True), parameters(False)):
        groups = [{"params": params[:2]}, {"params": params[2:]}]
        optimizer = OPTIMIZERS[name](groups, lr=0.1, **mode)
        with ol.record() as log:
            results.append(train(params, optimizer))
        assert not log.collectives and not log.fallbacks
        assert optimizer.param_groups[0]["foreach"] == mode.get("foreach")
    assert_same(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", ["Adagrad", "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "Rprop", "Adafactor"])
def test_other_optimizers(kind, foreach):
    assert_same(*(train(p, getattr(optim, kind)(p, foreach=foreach)) for p in (parameters(True), parameters(False))))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("gathered", [False, True])
def test_resuming_from_a_state_dict(mode, gathered):
    def run(params):
        first, second = optim.AdamW(params, **mode), optim.AdamW(params, **mode)
        train(params, first)
        second.load_state_dict(full(first.state_dict()) if gathered else copy.deepcopy(first.state_dict()))
        return train(params, second, range(3, 5))

    assert_same(run(parameters(True)), run(parameters(False)))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("order", [2, 1, float("inf")])
@pytest.mark.parametrize("foreach", [None, False])
def test_clipping(order, foreach, world):
    results = []
    for params in (parameters(False), parameters(True)):
        backward(params, 0)
        with ol.record() as log:
            norm = torch.nn.utils.clip_grad_norm_(params, 0.5, order, error_if_nonfinite=True, foreach=foreach)
            torch.nn.utils.clip_grad_value_(params, 0.1, foreach=foreach)
        results.append([norm, *(p.grad for p in params)])
    assert_same(results[1], results[0])
    assert not log.fallbacks
    assert foreach is False or world > 2 or traffic(log).count("all_gather") <= 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_parameters_on_different_meshes(mode):
    plain = parameters(False)[:2]
    apart = [ol.shard_tensor(p, ol.ProcessMesh([rank]), {}) for rank, p in enumerate(plain)]
    got, want = (train(params, optim.Adam(params, **mode)) for params in (apart, plain))
    assert_same([ol.reshard(p, job_mesh(), {}) for p in got], want)
