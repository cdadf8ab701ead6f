"""`to_static` in one process, against the same code run eagerly."""

import collections
import copy
import dataclasses
import functools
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
from oarlock.static import TraceError
from tests.static.common import batches, both, network, same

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
