"""`to_static` in one process, against the same code run eagerly."""

import collections
import copy
import dataclasses
import functools
import inspect
import math
import random
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from oarlock.static import RetraceWarning, TraceError


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(dropout), nn.Linear(8, 3))


def batches(count, rows=6):
    return torch.randn(count, rows, 4, generator=torch.Generator().manual_seed(1)).unbind()


def trainer(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss

    return step


def same(got, want):
    assert_close(got, want, rtol=0, atol=0)


def both(run, check=same):
    """`run(wrap)` gives the same, bit for bit, whether `wrap` is `to_static` or does nothing."""
    results = []
    for wrap in (ol.to_static, lambda function: function):
        torch.manual_seed(3)
        random.seed(3)
        results.append((run(wrap), torch.rand(2)))
    check(*results)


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


SCALE = 1.0


def test_python_state_is_never_stale(monkeypatch):
    @dataclasses.dataclass
    class Settings:
        shift: float = 0.0

    def run(wrap):
        model, settings, offsets, power = network(dropout=0.5), Settings(), [torch.zeros(3)], 1
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        f = wrap(lambda x: (model(x) * SCALE + settings.shift + sum(offsets)) ** power)

        def raise_power():
            nonlocal power
            power = 2

        changes = [
            model.eval,
            lambda: setattr(model[4], "weight", nn.Parameter(torch.ones(3, 8))),
            lambda: setattr(model[0].bias, "data", torch.ones(8)),
            lambda: model.load_state_dict(network().state_dict()),
            lambda: model.__setitem__(2, nn.Tanh()),
            lambda: model[0].register_forward_hook(lambda module, args, out: out * 2),
            model.train,
            lambda: setattr(model[3], "p", 0.1),
            lambda: setattr(settings, "shift", 2.0),
            lambda: offsets.append(torch.ones(3)),
            lambda: offsets[0].add_(1),
            lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
            raise_power,
            lambda: model.requires_grad_(False),
        ]
        (x,), seen = batches(1), []
        for change in changes:
            f(x)
            change()
            seen.append((out := f(x), out.requires_grad))
        return seen

    both(run)


def test_a_function_that_changes_python_state_runs_its_python_each_time():
    class Counting(nn.Module):
        calls, last = 0, None

        def forward(self, x):
            self.calls += 1
            out = x * self.calls + (0 if self.last is None else self.last) + random.random()
            self.last = out.sin()
            return out

    def run(wrap):
        f, losses, stream = wrap(Counting()), [], iter(batches(3))
        log, draw = wrap(lambda x: losses.append(x.sum())), wrap(lambda: next(stream) * 2)
        return [(f(x), log(x), draw()) for x in batches(3)], losses

    both(run)


def test_only_new_shapes_dtypes_and_constants_trace_again():
    f, programs = ol.to_static(lambda x, scale=2: x.reshape(-1) * scale), set()
    calls = [(torch.rand(2, 3),), (torch.rand(3, 2).T,), (torch.rand(4),), (torch.arange(4),), (torch.arange(4), 2.0)]
    for args in calls * 2:
        same(f(*args), args[0].reshape(-1) * (args[1:] or [2])[0])
        programs.add(f.program)
    assert len(programs) == len(calls)


def test_arguments_and_results_keep_their_structure_and_identity():
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: object

    @ol.to_static
    def f(pair, *, extra):
        pair.left.add_(1)
        return {"same": pair.left, "pair": Pair(pair.right * extra["k"], "text"), "number": pair.right.sum().item() * 2}

    for value in (1.0, 2.0):
        left, right = torch.zeros(2), torch.full((2,), value)
        out = f(Pair(left, right), extra={"k": torch.tensor(3.0)})
        assert out["same"] is left and left.tolist() == [1, 1]
        assert (out["pair"].left.tolist(), out["pair"].right, out["number"]) == ([3 * value] * 2, "text", 4 * value)


def test_arguments_that_share_memory_are_told_from_those_that_do_not():
    def run(wrap):
        known = torch.ones(3)
        f = wrap(lambda a, b: (a.add_(1), b * known)[1])
        x, y = torch.ones(3), torch.ones(3)
        return [f(*pair) for pair in [(x, x), (x, y), (x, x[:]), (known, y), (y, x), (x, x)]], x, y, known

    both(run)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


class TwoHeads(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.body, self.used, self.unused, self.reentrant = network(0.4), nn.Linear(3, 2), nn.Linear(3, 2), reentrant

    def forward(self, x):
        h = Reversed.apply(checkpoint(self.body, x, use_reentrant=self.reentrant))
        return self.used(h).tanh(), self.unused(h)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_static_module_trains_inside_eager_code(reentrant):
    def run(wrap):
        first, module, seen = nn.Linear(4, 4), TwoHeads(reentrant), []
        module.used.weight.register_hook(lambda grad: grad * 2)
        whole = nn.Sequential(first, wrap(module))
        optimizer = torch.optim.AdamW(whole.parameters(), 0.1)
        for x in batches(3):
            optimizer.zero_grad()
            loss = whole(x)[0].sum() + whole(x * 2)[0].square().sum()
            seen.append(torch.rand(1))
            loss.backward()
            assert module.unused.weight.grad is None
            optimizer.step()
        return seen, whole.state_dict(), whole.eval()(x), module.training

    both(run)


def test_backward_notices_a_weight_that_changed_and_refuses_a_second_derivative():
    layer, x = nn.Linear(2, 2), torch.ones(1, 2, requires_grad=True)
    f = ol.to_static(layer)
    with pytest.raises(TraceError, match="create_graph"):
        torch.autograd.grad(f(x).sum(), x, create_graph=True)
    out = f(x)
    layer.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_random_numbers_are_eagers_however_they_are_seeded():
    def run(wrap):
        lasting = torch.Generator().manual_seed(5)

        def draw():
            torch.rand(3)
            found = [torch.randn(2), torch.rand(2, generator=lasting)]
            with torch.random.fork_rng():
                torch.manual_seed(3)
                found.append(torch.randperm(5))
            return *found, torch.rand(2, generator=torch.Generator().manual_seed(1)), torch.rand(1)

        f = wrap(draw)
        return [f() for _ in range(3)]

    both(run)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")])
def test_common_layers_in_each_mode(mode):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.conv = nn.Embedding(9, 8), nn.Conv1d(8, 8, 3, padding=1)
            self.gru, self.block = nn.GRU(8, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

        def forward(self, ids):
            x = self.conv((self.embed(ids) + F.one_hot(ids, 9)[..., :8]).mT).mT
            x[:, 0] = 1.0
            scale = int(torch.tensor([4.0]).sqrt()) + torch.arange(3).tolist()[1]
            return torch.add(self.block(x), scale), self.gru(x)[0].detach().mul(2).transpose_(0, 1)

    def run(wrap):
        module = Mixed()
        f, seen = wrap(module), []
        for _ in range(2):
            with mode():
                seen.append(f(torch.randint(9, (2, 5))))
            module.conv.weight.detach().mul_(2)
        return seen

    both(run, assert_close)


def branches(x):
    return x if x.sum() > 0 else -x


def branches_on_item(x):
    return x if x.sum().item() > 0 else -x


def catches(x):
    try:
        return x * int(x[0])
    except RuntimeError:
        return x


def masks(x):
    return x[x > 0]


def lists(x):
    return x * x.tolist()[0]


def through_numpy(x):
    return torch.from_numpy((x * 2).numpy())


def packs(x):
    return torch.tensor([x.sum(), x[0]])


def takes_a_root(x):
    return x / math.sqrt(x.sum().item())


def assigns_data(x):
    x.data = x * 2


@pytest.mark.parametrize(
    "function", [branches, branches_on_item, catches, masks, lists, through_numpy, packs, takes_a_root, assigns_data]
)
def test_what_depends_on_data_is_refused_with_the_users_line(function):
    lines, first = inspect.getsourcelines(function)
    offset = 2 if function is catches else 1
    with pytest.raises(TraceError) as caught:
        ol.to_static(function)(torch.ones(3))
    assert f"{__file__}:{first + offset}: " in str(caught.value) and lines[offset].strip() in str(caught.value)


def test_a_failed_trace_changes_nothing():
    model = network()
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    train, generator, log = trainer(model, optimizer), torch.get_rng_state(), {}
    for step in (lambda x: bool(train(x) > 0), lambda x: log.update(loss=train(x).item())):
        with pytest.raises(TraceError, match="depends on data"):
            ol.to_static(step)(*batches(1))
        same([model.state_dict(), torch.get_rng_state()], [before, generator])
        assert not log and not optimizer.state and optimizer.param_groups[0]["lr"] == 1e-3
        assert all(p.grad is None for p in model.parameters())


def test_what_a_program_cannot_repeat_is_refused():
    weight = torch.ones(2, requires_grad=True)
    outside = weight * 2
    with pytest.raises(TraceError, match="Pass it as an argument"):
        ol.to_static(lambda: outside.sum())()
    with pytest.raises(TraceError, match="computed outside it"):
        ol.to_static(lambda x: x.sum().backward())(outside)
    with pytest.raises(TraceError, match="changes a list or dict"):
        ol.to_static(lambda batch: batch.pop("x"))({"x": weight})
    with pytest.raises(ol.OarlockError, match="no backend 'xla'"):
        ol.to_static(abs, backend="xla")
    with pytest.raises(ol.OarlockError, match="Call it once first"):
        ol.to_static(abs).program  # noqa: B018


def test_methods_nesting_and_copies():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = ol.to_static(nn.Linear(2, 2))

        @ol.to_static
        def forward(self, x):
            return self.inner(x) * 2

    one, x = Scaled(), torch.ones(2)
    other = copy.deepcopy(one)
    nn.init.zeros_(other.inner.weight)
    with warnings.catch_warnings(action="error"):
        for module in (one, other) * 5:
            same(module(x), F.linear(x, module.inner.weight, module.inner.bias) * 2)
    assert one.inner.weight.any() and "mul" in [op.name for op in one.forward.program.ops]


def test_a_trace_that_never_runs_leaves_no_uninitialised_tensor_in_a_cache():
    @functools.cache
    def mask(size):
        return torch.ones(size, size).triu_()

    ol.static.trace(lambda x: x @ mask(2), torch.ones(2))
    with pytest.raises(TraceError):
        ol.to_static(lambda x: bool((x @ mask(3)).sum()))(torch.ones(3))
    same([mask(2), mask(3)], [torch.ones(2, 2).triu(), torch.ones(3, 3).triu()])


def test_variables_that_are_only_added_to_are_guarded():
    def run(wrap):
        bias, seen, results = None, [], []
        shift, log = wrap(lambda x: bias.add(x)), wrap(lambda x: seen.append(x))
        for bias in batches(3):
            results.append((shift(torch.ones(4)), log(bias)))
        return results, seen

    both(run)


def test_lstm_gradients():
    def run(wrap):
        f, x = wrap(lstm := nn.LSTM(4, 3)), batches(1)[0]
        for _ in range(2):
            f(x)[0].square().sum().backward()
        return [p.grad for p in lstm.parameters()]

    both(run, assert_close)


def test_attributes_of_functions_and_chained_dicts_are_never_stale():
    def helper(x):
        return x * helper.scale

    @ol.to_static
    def static(x):
        return helper(x) + static.shift + settings["extra"]

    helper.scale, static.shift, settings = 2, 0, collections.ChainMap({"extra": 0})
    x = torch.ones(1)
    assert static(x).item() == 2
    helper.scale = 3
    assert static(x).item() == 3
    static.shift = 10
    assert static(x).item() == 13
    settings["extra"] = 100
    assert static(x).item() == 113


def test_a_module_of_settings_is_never_stale(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("scale = 2\n")
    monkeypatch.syspath_prepend(tmp_path)

    @ol.to_static
    def imports(x):
        from late_settings import scale

        return x * scale

    class Holds(nn.Module):
        def forward(self, x):
            return x * self.settings.scale

    x, holds = torch.ones(1), ol.to_static(Holds())
    try:
        assert imports(x).item() == 2
        holds.settings = sys.modules["late_settings"]
        for scale in (3, 4):
            holds.settings.scale = scale
            assert imports(x).item() == holds(x).item() == scale
        programs = imports.program, holds.program
        imports(x), holds(x)
        assert (imports.program, holds.program) == programs
    finally:
        sys.modules.pop("late_settings", None)


def test_a_large_array_argument_that_is_refilled_is_never_stale():
    static, batch = ol.to_static(lambda batch: torch.from_numpy(batch).sum()), np.zeros(200_000)
    assert static(batch).item() == 0
    batch[100_000] = 1
    assert static(batch).item() == 1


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
