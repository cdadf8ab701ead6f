"""A table beside a dense optimizer, against `nn.Embedding` in its place."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import oarlock as ol
from oarlock import sparse
from tests.sparse import recipes
from tests.sparse.recipes import LR, RECIPES, Net, follow

IDS = torch.tensor([1, 4, 4, 7])
OPTIMIZERS = [x for x in vars(torch.optim).values() if hasattr(x, "step") and x is not torch.optim.Optimizer]


def frozen_for_a_step(model, optimizer, losses, scaler):
    for trains in (False, True):
        optimizer.zero_grad()
        model.rows.requires_grad_(trains)
        recipes.plain(model, optimizer, losses, scaler)


def edited_by_hand(model, optimizer, losses, scaler):
    next(losses).backward(inputs=list(model.parameters()))
    total = sum((p.grad.detach() ** 2).sum() for p in model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.grad / total
        parameter.grad.data.clamp_(-0.01, 0.01)
    optimizer.step()
    return float(total)


def stepped_inside_accumulate(model, optimizer, losses, scaler):
    with sparse.accumulate():
        recipes.clipped_by_norm(model, optimizer, losses, scaler)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("recipe", [*RECIPES, frozen_for_a_step, edited_by_hand, stepped_inside_accumulate])
def test_a_table_in_the_optimizer(recipe, fused):
    model = Net()
    got = follow(recipe, model, torch.optim.SGD(model.named_parameters(), lr=LR, fused=fused))
    assert_close(got, follow(recipe, Net(dense=True)))


def clipped_once(model, optimizer, losses, scaler):
    next(losses).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    model.zero_grad(set_to_none=False)
    return float(norm)


@pytest.mark.parametrize("recipe", [clipped_once, recipes.scaled_with_overflow, frozen_for_a_step, edited_by_hand])
def test_a_table_that_no_optimizer_holds(recipe):
    model = Net()
    got = follow(recipe, model, torch.optim.SGD(model.head.parameters(), lr=LR))
    assert_close(got, follow(recipe, Net(dense=True)))


def test_an_update_written_by_hand():
    models = Net(), Net(dense=True)
    for model in models:
        model(IDS).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= LR * parameter.grad
        model.zero_grad()
        model(IDS).backward()
        for parameter in model.parameters():
            parameter.data = parameter.data - LR * parameter.grad
    assert_close(*(model.weights() for model in models))


def test_an_overflow_in_the_table_alone_lowers_the_scale():
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(model.head.weight.sum() + model.rows(IDS).sum() * 1e38).backward()
    scaler.step(torch.optim.SGD(model.head.parameters()))
    scaler.update()
    assert (scaler.get_scale(), model.rows.table.steps) == (4.0, 0)


def test_a_bad_gradient_stops_the_whole_step():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    (model(IDS) * torch.nan).backward()
    with pytest.raises(sparse.TableError, match="NaN"):
        optimizer.step()
    assert_close(model.weights(), Net().weights())


def test_clipping_after_the_update_is_refused():
    (model := Net())(IDS).backward()
    assert model.rows.table.steps == 1
    with pytest.raises(sparse.TableError, match="no longer be clipped"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_of_torchs_optimizers_leaves_the_table_to_its_own(kind):
    model = Net()
    model.head.requires_grad_(False)
    optimizer = kind([*model.rows.parameters(), model.head.weight], **{"max_iter": 1} if "LBFGS" in str(kind) else {})
    got = follow(recipes.with_a_closure, model, optimizer)
    (dense := Net(dense=True)).head.requires_grad_(False)
    assert_close(got, follow(recipes.with_a_closure, dense))
    optimizer.load_state_dict(optimizer.state_dict())


def test_a_step_that_calls_another_is_one_step():
    class Nested(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    for recipe in (recipes.plain, recipes.with_a_closure):
        want, model = follow(recipe, Net(dense=True)), Net()
        assert_close(follow(recipe, model, Nested(model.parameters(), lr=LR)), want)


@pytest.mark.parametrize("named", [False, True])
def test_an_optimizers_state_loads_with_or_without_the_tables_parameter(named):
    def made(model, parts):
        parts = nn.ModuleList([getattr(model, part) for part in parts])
        return torch.optim.Adam(parts.named_parameters() if named else parts.parameters())

    for parts in (["head"], ["rows", "head"]):
        first, second = Net(), Net()
        saved, loaded = made(first, parts), made(second, ["rows", "head"])
        follow(recipes.plain, first, saved)
        loaded.load_state_dict(saved.state_dict())
        assert_close(loaded.state[second.head.weight], saved.state[first.head.weight])
        assert not named or len(loaded.param_groups[0]["param_names"]) == 3


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copied_optimizer_holds_the_copied_table(copied, order):
    model = Net()
    twin, optimizer = copied((model, torch.optim.SGD(model.parameters(), lr=LR))[::order])[::order]
    twin(IDS).backward()
    assert_close(follow(recipes.discarded, twin, optimizer), follow(recipes.discarded, Net(dense=True)))
    assert model.rows.table.steps == 0


def test_a_waiting_gradient_survives_a_load():
    models = Net(), Net(dense=True)
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=LR)
        model(IDS).backward()
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        optimizer.step()
    assert_close(*(model.weights() for model in models))


@pytest.mark.parametrize(
    "write",
    [
        lambda own, other: own.lerp_(other, 0.5),
        lambda own, other: own.data.mul_(0.9),
        lambda own, other: own.data.copy_(0.9 * own + 0.1 * other),
        lambda own, other: own.copy_(torch.zeros_like(own).add_(other)),
        lambda own, other: setattr(own, "data", other.data.clone()),
        lambda own, other: torch._foreach_lerp_([torch.ones(2), own], [torch.ones(2), other], 0.5),
        lambda own, other: torch.add(own, other, out=own),
        lambda own, other: own.add_(0.05 * own.grad),
    ],
)
def test_arithmetic_on_a_tables_parameter_is_refused(write):
    model = Net()
    follow(recipes.plain, model)
    with torch.no_grad(), pytest.raises(ol.UnsupportedError, match=r"table\.assign"):
        write(model.rows.table.proxy, Net().rows.table.proxy)


def test_an_averaged_model_is_refused():
    with pytest.raises(ol.UnsupportedError, match="cannot average"):
        torch.optim.swa_utils.AveragedModel(model := Net()).update_parameters(model)


def test_initialisation_and_casts_pass_over_a_table():
    model = Net()
    with torch.no_grad():
        for parameter in model.rows.parameters():
            for init in (nn.init.xavier_uniform_, nn.init.trunc_normal_, nn.init.zeros_, nn.init.normal_):
                init(parameter)
            parameter.data.normal_().mul_(0.02)
            parameter.copy_(torch.randn_like(parameter) / 2)
            parameter.data = parameter.data.float()
    model.rows.to("meta").to_empty(device="cpu").share_memory()
    assert_close(follow(recipes.plain, model), follow(recipes.plain, Net(dense=True)))


def test_autograd_grad_and_hooks_are_refused():
    model = Net()
    rows, *head = model.rows.table.proxy, *model.head.parameters()
    own, *others = torch.autograd.grad(model(IDS) + model(IDS), [rows, *head])
    dense = Net(dense=True)
    assert_close(others, list(torch.autograd.grad(2 * dense(IDS), list(dense.head.parameters()))))
    for use in (lambda: setattr(rows, "grad", own), own.norm, lambda: rows - LR * own):
        with pytest.raises(ol.UnsupportedError, match="Call backward"):
            use()
    for register in (rows.register_hook, rows.register_post_accumulate_grad_hook):
        with pytest.raises(ol.UnsupportedError, match="Hook the result"):
            register(print)


def test_a_models_state_knows_nothing_of_the_tables_parameter():
    model = Net()
    assert [key for key in model.state_dict() if "table" in key] == [
        f"rows.table.{key}" for key in ("ids", "rows", "settings")
    ]
    assert not copy.deepcopy(model.requires_grad_(False)).rows.table.proxy.requires_grad


def test_a_waiting_gradient_survives_a_change_of_dtype():
    models = Net(), Net(dense=True)
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=LR)
        model(IDS).backward()
        model.double().float()
        optimizer.step()
    assert_close(*(model.weights() for model in models))


@pytest.mark.parametrize("recipe", [recipes.scaled_and_clipped, recipes.discarded, frozen_for_a_step])
def test_a_static_model(recipe):
    model = Net()
    assert_close(follow(recipe, model, run=ol.to_static(model)), follow(recipe, Net(dense=True)))


def whole_step(model, between=lambda: None, scale=lambda loss: loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)

    def step(ids):
        model(ids + 1).backward()
        optimizer.zero_grad()
        model(ids).backward()
        scale(model(ids - 1)).backward()
        between()
        optimizer.step()

    return step


def test_a_static_step():
    model, dense = Net(), Net(dense=True)
    for step in (ol.to_static(whole_step(model)), whole_step(dense)):
        for _ in range(4):
            step(IDS)
    assert_close(model.weights(), dense.weights())
    assert model.rows.table.steps == 4


def test_a_static_step_refuses_to_clip_or_scale():
    model = Net()
    with pytest.raises(ol.UnsupportedError, match="cannot clip"):
        ol.to_static(whole_step(model, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1)))(IDS)
    (scaler := torch.amp.GradScaler("cpu")).scale(torch.ones(()))
    with pytest.raises(ol.UnsupportedError, match="under a GradScaler"):
        ol.to_static(whole_step(model, scale=scaler.scale))(IDS)


def test_clipping_inside_a_step_is_refused():
    class Clipped(torch.optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
            super().step()

    with pytest.raises(ol.UnsupportedError, match="Clip before step"):
        follow(recipes.plain, model := Net(), Clipped(model.parameters(), lr=LR))
