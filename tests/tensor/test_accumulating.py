"""Gradients over many backward passes, summed once."""

import random
import threading

import pytest
import torch
from torch import nn

import oarlock as ol
from oarlock.tensor.resharding import grad_buckets
from oarlock.tensor.resharding.grad_buckets import accumulating
from tests.oracle import assert_same, job_mesh, leaf, seeded, traffic
from tests.parallel.zero.common import slow

R, S0 = ol.Replicate(), ol.Shard(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.frozen, self.unused, self.rare, self.last = (nn.Linear(4, 4).double() for _ in range(5))
        self.frozen.requires_grad_(False)

    def forward(self, x, rare=False):
        x = self.first(self.frozen(self.first(x).tanh()))
        return self.last(self.rare(x) if rare else x).square().mean()


def build(mesh, plan=None):
    """A model and its batches, the first of which leaves a rank of three with no rows."""
    batches = [seeded(2 + i, 4, seed=i) for i in range(4)]
    if mesh is None:
        return Model(), batches
    placements = [S0] + [R] * (mesh.ndim - 1)
    return ol.shard_layer(Model(), mesh, plan), [ol.shard_tensor(x, mesh, placements) for x in batches]


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


def on_a_thread(call):
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()


@pytest.mark.ranks(3, 4, *slow(2))
@pytest.mark.parametrize("seed", [0, 1, *slow(2, 3)])
def test_passes_in_any_order_are_summed_once(seed, world):
    def run(mesh):
        model, batches = build(mesh, {"last.weight": [R, S0]} if world == 4 else None)
        model(batches[1]).backward()
        choices = random.Random(seed)
        with ol.record() as log, accumulating():
            losses, silent = [], True
            for i, x in enumerate(batches):
                losses.append(model(x, rare=i == 2))
                while losses and (i == 3 or choices.random() < 0.5):
                    before = len(log.collectives)
                    backward = losses.pop(choices.randrange(len(losses))).backward
                    on_a_thread(backward) if seed % 2 else backward()
                    silent &= i == 0 or len(log.collectives) == before
            before = len(log.collectives)
        return grads(model), silent, traffic(log)[before:]

    got, silent, at_exit = run(job_mesh())
    assert_same(got, run(None)[0])
    assert world == 4 or (silent and set(at_exit) == {"all_reduce"} and len(at_exit) <= 2)


@pytest.mark.ranks(2)
def test_terms_fill_several_buckets_and_own_their_memory():
    def run(mesh):
        weights = [leaf(4, 3, seed=i) for i in range(3)]
        x, buffer = seeded(2, 4, 3), torch.zeros(2, 4, 3, dtype=torch.float64)
        if mesh:
            weights = [ol.shard_tensor(weight, mesh, [R]) for weight in weights]
            x, buffer = (ol.shard_tensor(t, mesh, [S0]) for t in (x, buffer))
        with ol.record() as log, accumulating(), accumulating():
            for i in range(3):
                buffer.copy_(seeded(2, 4, 3, seed=i))
                (x + weights[0] + weights[1] + weights[2]).backward(buffer)
        return [weight.grad for weight in weights], traffic(log)

    before, grad_buckets.BUCKET_BYTES = grad_buckets.BUCKET_BYTES, 150
    try:
        got, sums = run(job_mesh())
    finally:
        grad_buckets.BUCKET_BYTES = before
    assert_same(got, run(None)[0])
    assert sums == ["all_reduce"] * 2


@pytest.mark.ranks(2)
def test_a_weights_gradient_may_be_put_off():
    x, weight = seeded(5, 4), leaf(4, 3)
    (x @ weight).sum().backward()
    rows, copy = ol.shard_tensor(x, job_mesh(), [S0]), ol.shard_tensor(leaf(4, 3), job_mesh(), [R])
    with accumulating():
        in_use = copy.to_local(grad_placements=[ol.Partial()])
        for _ in range(2):
            torch.autograd.backward(in_use, rows.to_local().sum(0)[:, None].expand(4, 3))
        (rows @ copy).sum().backward()
    assert_same(copy.grad, 3 * weight.grad)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("touch", ["read", "zero", "raise", "hook", "grad"])
def test_no_half_summed_gradient_can_be_read(touch):
    def run(mesh):
        model, batches = build(mesh)
        seen = []
        try:
            with accumulating():
                for i, x in enumerate(batches):
                    if i == 2 and touch == "read":
                        seen.append(model.last.bias.grad.clone())
                    elif i == 2 and touch == "zero":
                        model.first.zero_grad()
                    elif i == 2 and touch == "hook":
                        model.last.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
                    elif i == 2 and touch == "grad":
                        seen.append(torch.autograd.grad(model(x), model.last.bias))
                    elif i == 2:
                        raise KeyError
                    model(x).backward()
        except KeyError:
            model(batches[3]).backward()
        return seen, grads(model)

    assert_same(run(job_mesh()), run(None))


@pytest.mark.ranks(2)
def test_a_static_program_sees_the_terms_of_earlier_passes():
    def run(mesh):
        model, batches = build(mesh)

        def take():
            total = model.last.bias.grad * 2
            model.last.bias.grad = None
            return total

        take, seen = ol.to_static(take) if mesh else take, []
        with accumulating():
            for x in batches:
                model(x).backward()
                seen.append(take())
        return seen, grads(model)

    assert_same(run(job_mesh()), run(None))


@pytest.mark.ranks(2)
def test_ranks_that_stopped_after_different_passes_get_an_error():
    model, _ = build(job_mesh())
    parts = [model.last.bias.to_local(grad_placements=[ol.Partial()]) for _ in range(2)]
    with pytest.raises(ol.CommError, match="sum of accumulated gradients"), accumulating():
        for part in parts[: ol.rank() + 1]:
            part.sum().backward()
    assert model.last.bias.grad is None


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_training_under_zero_and_on_a_sub_mesh(stage):
    def run(mesh):
        model, batches = build(mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if mesh and stage:
            optimizer = ol.shard_optimizer(optimizer, stage=stage, dim=0)
        for _ in range(2):
            optimizer.zero_grad()
            with accumulating():
                for x in batches:
                    model(x).backward()
            optimizer.step()
        return list(model.parameters())

    got = run(ol.ProcessMesh([0, 1]))
    if ol.rank() < 2:
        assert_same(got, run(None))
