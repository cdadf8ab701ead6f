"""A whole training step under `to_static`, against the same step run eagerly."""

import copy
import math

import pytest
import torch
from torch import nn

from oarlock.static import RetraceWarning, TraceError
from tests.static.common import batches, both, network, trainer

OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01, nesterov=True),
    "Adam": lambda p: torch.optim.Adam(p, 0.1, amsgrad=True, weight_decay=0.01),
    "AdamW fused": lambda p: torch.optim.AdamW(p, 0.1, fused=True),
    "SGD fused": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, fused=True),
    "Adagrad fused": lambda p: torch.optim.Adagrad(p, 0.1, lr_decay=0.1, fused=True),
    "AdamW foreach": lambda p: torch.optim.AdamW(p, 0.1, foreach=True),
    "RMSprop": lambda p: torch.optim.RMSprop(p, 0.1, momentum=0.5, centered=True),
    "NAdam": lambda p: torch.optim.NAdam(p, 0.1),
    "Adagrad": lambda p: torch.optim.Adagrad(p, 0.1, lr_decay=0.1),
    "Adadelta": lambda p: torch.optim.Adadelta(p, 0.1),
    "Adamax": lambda p: torch.optim.Adamax(p, 0.1),
    "SGD with a tensor rate": lambda p: torch.optim.SGD(p, torch.tensor(0.1), momentum=0.9),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_training_step_follows_its_scheduler_without_tracing_again(name):
    programs = []

    def run(wrap):
        model = network(dropout=0.3)
        optimizer = OPTIMIZERS[name](model.parameters())
        cycle = not name.startswith(("Adagrad", "Adadelta"))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=9, cycle_momentum=cycle)
        step, seen = wrap(trainer(model, optimizer)), []
        for x in batches(6):
            loss = step(x).detach()
            scheduler.step()
            grads = [p.grad for p in model.parameters()]
            seen.append(copy.deepcopy([loss, model.state_dict(), grads, optimizer.state_dict()["state"]]))
            programs.append(getattr(step, "program", None))
        return seen

    both(run)
    assert len(set(programs[1:6])) == 1
    programs[5].verify()


def test_a_scheduler_inside_the_step_is_right_and_warns_that_it_is_slow():
    def run(wrap):
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        scheduler, train = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), trainer(model, optimizer)
        step = wrap(lambda x: (train(x), scheduler.step())[0].detach())
        return [step(x) for x in batches(8)], model.state_dict(), scheduler.get_last_lr()

    with pytest.warns(RetraceWarning, match="step the scheduler outside"):
        both(run)


def test_a_setting_that_the_optimizer_branches_on_is_followed():
    def run(wrap):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.0)
        train = trainer(model, optimizer)
        step, seen = wrap(lambda x: (train(x).detach(), math.sqrt(optimizer.param_groups[0]["lr"]))), []
        for x, decay, rate in zip(batches(5), [0.0, 0.0, 0.0, 0.5, 0.5], [0.1, 0.1, 0.1, 0.1, 0.4], strict=True):
            optimizer.param_groups[0].update(weight_decay=decay, lr=rate)
            seen.append(step(x))
        return seen, model.state_dict()

    both(run)


def test_gradients_accumulate_across_calls():
    def run(wrap):
        model, seen = network(), []
        step = wrap(lambda x: model(x).square().sum().backward())
        for i, x in enumerate(batches(7)):
            step(x)
            seen.append([p.grad.clone() for p in model.parameters()])
            if i % 3 == 2:
                model.zero_grad()
        return seen

    both(run)


@pytest.mark.parametrize(("fused", "inside"), [(False, False), (True, True), (False, True)])
def test_a_grad_scaler_is_traced_or_else_left_as_it_was(fused, inside):
    def run(wrap):
        model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu", growth_interval=2)
        nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)

        def step(x):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            if inside:
                scaler.step(optimizer)
                scaler.update()

        call = wrap(step)
        for number, x in enumerate(batches(6)):
            x = x * (math.inf if number == 3 else 1)
            if inside and not fused and call is not step:
                with pytest.raises(TraceError, match="depends on data"):
                    call(x)
                step(x)
            else:
                call(x)
            if not inside:
                scaler.step(optimizer)
                scaler.update()
        return model.weight.detach(), scaler.get_scale()

    both(run)
