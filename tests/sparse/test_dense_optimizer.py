"""A table beside a dense optimizer, against `nn.Embedding` in its place."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import oarlock as ol
from oarlock import sparse
from tests.sparse import recipes
from tests.sparse.recipes import LR, RECIPES, Net, follow

IDS = torch.tensor([1, 4, 4, 7])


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


def test_saved_state_knows_nothing_of_the_tables_parameter():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    follow(recipes.plain, model, optimizer)
    torch.optim.Adam(model.head.parameters()).load_state_dict(optimizer.state_dict())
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
