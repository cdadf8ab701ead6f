"""What training loops do around an optimizer, against the same loop in one process."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from tests.oracle import assert_same, seeded
from tests.parallel.zero.common import (
    SLOW_ON_GLOO,
    STAGES,
    Net,
    adam,
    compare,
    gradients,
    loss_of,
    rows,
    shard,
    slow,
    train,
    zero_mesh,
)

pytestmark = [pytest.mark.parametrize("stage", STAGES), *SLOW_ON_GLOO]

SCHEDULERS = [
    lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 2)),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("before", [False, True])
def test_schedulers(stage, before):
    def program(model, wrap):
        results = []
        for make in SCHEDULERS:
            optimizer = adam(model)
            scheduler = make(optimizer) if before else None
            optimizer = wrap(optimizer)
            scheduler = scheduler or make(optimizer)
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            for step in range(2):
                results += train(model, optimizer, [step])
                with warnings.catch_warnings(action="error"):
                    scheduler.step()
                plateau.step(results[-1])
        return results

    compare(program, stage)


@pytest.mark.ranks(2, *slow(4))
def test_closures_and_step_hooks(stage):
    def program(model, wrap):
        optimizer, seen = wrap(adam(model)), []
        optimizer.register_step_pre_hook(lambda *_: seen.append(model.up.weight.detach().clone()))
        optimizer.register_step_post_hook(lambda *_: seen.append(model.up.weight.detach().clone()))

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            return loss

        return optimizer.step(closure), optimizer.step(closure=closure), seen

    compare(program, stage)


CLIPS = [
    lambda params: nn.utils.clip_grad_norm_(params, 0.1),
    lambda params: nn.utils.clip_grad_norm_(params, 0.1, foreach=False, error_if_nonfinite=True),
    lambda params: nn.utils.clip_grad_norm_(params, 0.1, norm_type=1),
    lambda params: nn.utils.clip_grad_norm_(params, 0.1, norm_type="inf"),
    lambda params: nn.utils.clip_grad_value_(params, 0.01),
    lambda params: nn.utils.clip_grad_value_(params, 0.01, foreach=False),
]


@pytest.mark.ranks(2, *slow(3, 4))
def test_clipping(stage):
    def program(model, wrap):
        optimizer, results = wrap(optim.SGD(model.parameters(), lr=0.5)), []
        for step, clip in enumerate(CLIPS):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            results.append((clip(model.parameters()), gradients(model)))
            optimizer.step()
        return results

    assert not compare(program, stage).fallbacks


@pytest.mark.ranks(2, *slow(4))
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation(stage, set_to_none):
    def program(model, wrap):
        optimizer, results = wrap(adam(model)), []
        for step, owner in enumerate([optimizer, model, optimizer]):
            for part in range(2):
                (loss_of(model, 2 * step + part) / 2).backward()
            optimizer.step()
            results.append(gradients(model))
            owner.zero_grad(set_to_none=set_to_none)
            results.append(gradients(model))
        return results

    compare(program, stage)


@pytest.mark.ranks(2, *slow(4))
def test_parameters_that_join_later(stage):
    def program(model, wrap):
        optimizer = wrap(optim.Adam([*model.up.parameters(), model.frozen], lr=0.05))
        losses = train(model, optimizer, range(2))
        optimizer.add_param_group({"params": model.down.parameters(), "lr": 0.01})
        model.frozen.requires_grad_()
        model.up.bias.requires_grad_(False)
        return losses, train(model, optimizer), gradients(model), optimizer.state_dict()["state"]

    compare(program, stage)


@pytest.mark.ranks(2, *slow(4))
@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_in_the_middle_of_a_step(stage, fused):
    def program(model, wrap):
        optimizer = optim.Adam(model.parameters(), lr=0.05, fused=fused)
        train(model, optimizer, range(2))
        loss_of(model).backward()
        wrap(optimizer).step()
        return train(model, optimizer), optimizer.state_dict()["state"]

    compare(program, stage)


@pytest.mark.ranks(2, *slow(4))
def test_parameters_that_are_split_over_the_dimension_already(stage):
    def program(model, wrap):
        return train(model, wrap(adam(model)))

    def split(model):
        splits = {"up.weight": ol.Shard(1), "down.*": ol.Shard(0)}
        return ol.shard_layer(model, zero_mesh(), {name: {"dp": how} for name, how in splits.items()})

    compare(program, stage, shard=split)


@pytest.mark.ranks(2)
def test_plain_parameters_beside_sharded_ones(stage):
    def program(model, wrap):
        weight = nn.Parameter(seeded(4))
        optimizer = wrap(optim.Adam([weight, *model.parameters()], lr=0.05))
        optimizer.add_param_group({"params": [late := nn.Parameter(seeded(2))]})
        losses = train(model, optimizer, loss_of=lambda *args: loss_of(*args) * weight.norm() * late.norm())
        optimizer.load_state_dict(optimizer.state_dict())
        return losses, weight, late

    compare(program, stage)


@pytest.mark.ranks(2)
def test_two_optimizers_and_a_replaced_one(stage):
    def program(model, wrap):
        params = list(model.parameters())
        first, second = wrap(optim.Adam(params[::2], lr=0.05)), optim.SGD(params[1::2], lr=0.1, momentum=0.9)
        for step in range(2):
            model.zero_grad()
            loss_of(model, step).backward()
            first.step()
            second.step()
        return train(model, wrap(adam(model))), train(model, adam(model))

    compare(program, stage)


def _scale(model, optimizer):
    with torch.no_grad():
        for p in model.parameters():
            p.mul_(0.9).clamp_(-1, 1)


def _write_rows(model, optimizer):
    with torch.no_grad():
        model.embed.weight[3] = 0.5
        model.up.weight[:, 1].zero_()
        model.transposed.T[2:4] += 1
        model.down.weight /= model.down.weight.norm(dim=1, keepdim=True)


def _assign_data(model, optimizer):
    model.up.weight.data = seeded(10, 6)
    model.down.weight.data = model.down.weight.data * 0.5
    model.position.data.copy_(seeded(1, 4, 6))


def _reload(model, optimizer):
    model.load_state_dict({name: seeded(*p.shape, seed=1) for name, p in model.state_dict().items()})


def _initialise(model, optimizer):
    with ol.exact_rng():
        torch.manual_seed(1)
        model.up.reset_parameters()


def _round_trip(model, optimizer):
    model.float().double()


def _edit_gradients(model, optimizer):
    model.up.weight.grad = seeded(10, 6)
    model.unused.grad = torch.ones_like(model.unused)
    model.down.bias.grad = None
    for p in model.parameters():
        if p.grad is not None:
            p.grad.data.mul_(0.5)
            p.grad += 0.01 * p.detach()


def _set_rate(model, optimizer):
    optimizer.param_groups[0]["lr"] *= 0.5


def _evaluate(model, optimizer):
    model.eval()
    with torch.no_grad():
        first = loss_of(model, 9)
    with torch.inference_mode():
        second = loss_of(model, 8).item()
    model.train()
    return first, second


def _penalise(model, optimizer):
    (sum(p.square().sum() for p in model.parameters()) + model.up.weight.norm()).backward()


def _differentiate(model, optimizer):
    return torch.autograd.grad(loss_of(model), [model.up.weight, model.norm.bias])


def _penalise_gradients(model, optimizer):
    grads = torch.autograd.grad(loss_of(model), [model.up.weight, model.down.weight], create_graph=True)
    sum(grad.square().sum() for grad in grads).mul(0.01).backward()


def _backward_twice(model, optimizer):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    loss.backward(inputs=[model.up.weight, model.norm.weight])


def _flatten(model, optimizer):
    return nn.utils.parameters_to_vector(p.contiguous() for p in model.parameters()).detach()


ACTIONS = [
    *(_scale, _write_rows, _assign_data, _reload, _initialise, _round_trip, _edit_gradients, _set_rate, _evaluate),
    *(_penalise, _differentiate, _penalise_gradients, _backward_twice, _flatten),
    lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
]


@pytest.mark.ranks(2, *slow(3, 4))
def test_whatever_happens_between_steps(stage, world):
    def program(model, wrap):
        optimizer, results = wrap(optim.SGD(model.parameters(), lr=0.01, momentum=0.5)), []
        for step, action in enumerate(random.Random(stage + 3 * world).sample(ACTIONS, len(ACTIONS))):
            loss_of(model, step).backward()
            results += [action(model, optimizer), gradients(model)]
            optimizer.step()
            if step % 3:
                optimizer.zero_grad()
        return results

    compare(program, stage)


@pytest.mark.ranks(2)
def test_gradient_hooks(stage):
    def program(model, wrap):
        seen = []
        handle = model.up.weight.register_hook(lambda grad: grad * 2)
        model.up.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        optimizer = wrap(adam(model))
        model.embed.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        model.down.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        model.down.register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
        losses = train(model, optimizer, range(2))
        handle.remove()
        return losses, train(model, optimizer, [2]), [tensor.norm() for tensor in seen]

    compare(program, stage)


@pytest.mark.ranks(2)
def test_stepping_inside_backward(stage):
    def program(model, wrap):
        optimizers = {id(p): wrap(optim.Adam([p], lr=0.05)) for p in model.parameters()}

        def step(p):
            optimizers[id(p)].step()
            optimizers[id(p)].zero_grad()

        for p in model.parameters():
            if p.requires_grad:
                p.register_post_accumulate_grad_hook(step)
        for number in range(2):
            loss_of(model, number).backward()

    compare(program, stage)


@pytest.mark.ranks(2, *slow(4))
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(stage, reentrant):
    def recomputed(model, step):
        x = rows(model, seeded(5, 6, seed=step)) * model.scale
        for _ in range(2):
            x = checkpoint(lambda x: model.norm(model.down(model.up(x).tanh())), x, use_reentrant=reentrant)
        return model.head(x).sin().mean()

    compare(lambda model, wrap: train(model, wrap(adam(model)), loss_of=recomputed), stage)


@pytest.mark.ranks(2)
def test_autocast_is_as_close_to_float32_as_one_process(stage):
    def run(model, wrap, enabled=True):
        wrap(adam(model)).zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            loss = loss_of(model)
        loss.backward()
        return torch.cat([grad.flatten() for grad in gradients(model).values()])

    plain = Net().float()
    got = run(shard(copy.deepcopy(plain)), lambda optimizer: ol.shard_optimizer(optimizer, stage))
    want, exact = (run(plain, lambda optimizer: optimizer, enabled) for enabled in (True, False))
    assert got.dtype == torch.float32
    assert 0.1 * (want - exact).norm() < (got - exact).norm() < 2 * (want - exact).norm()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_step_on_every_rank(stage, fused):
    def program(model, wrap):
        optimizer, scales = wrap(optim.SGD(model.parameters(), lr=0.1, fused=fused)), []
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            if step == 1:
                model.up.weight.grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, gradients(model)

    compare(program, stage, lambda: Net().float())


@pytest.mark.ranks(2)
def test_copies_and_averages(stage):
    def program(model, wrap):
        optimizer = wrap(adam(model))
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        for step in range(2):
            train(model, optimizer, [step])
            average.update_parameters(model)
        copied, copied_optimizer = copy.deepcopy((model, optimizer))
        return loss_of(average.module), train(copied, copied_optimizer), copied.state_dict(), train(model, optimizer)

    compare(program, stage)


@pytest.mark.ranks(2, *slow(4))
@pytest.mark.parametrize("filled_first", [False, True])
def test_a_model_from_the_meta_device(stage, filled_first):
    plain = Net()
    with torch.device("meta"):
        model = Net()
    shard(model)
    if filled_first:
        model.to_empty(device="cpu").load_state_dict(plain.state_dict())
    optimizer = ol.shard_optimizer(adam(model), stage)
    if not filled_first:
        model.to_empty(device="cpu").load_state_dict(plain.state_dict())
    assert_same(train(model, optimizer), train(plain, adam(plain)))
    for tensor in (optimizer.state[model.up.weight]["exp_avg"], model.up.weight.grad, model.up.weight)[:stage]:
        assert tensor.to_local().numel() == 60 // ol.world_size()


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_static_model(stage):
    def program(model, wrap):
        optimizer = wrap(adam(model))
        return train(ol.to_static(model) if ol.is_dist(model.one) else model, optimizer)

    compare(program, stage)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_static_step(stage):
    def program(model, wrap):
        optimizer = wrap(adam(model))

        def step(ids):
            optimizer.zero_grad()
            (loss := model(ids).sin().mean()).backward()
            optimizer.step()
            return loss.detach()

        step = ol.to_static(step) if ol.is_dist(model.one) else step
        return [step(rows(model, torch.arange(seed, seed + 8).view(4, 2))) for seed in range(3)]

    if stage == 2:
        with pytest.raises(ol.UnsupportedError, match="use stage 1 or 3"):
            compare(program, stage)
    else:
        compare(program, stage)
