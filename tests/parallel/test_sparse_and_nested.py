"""Sparse gradients, nested inputs, and the encoder's fast path, which uses nested tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import oarlock as ol
from tests.oracle import assert_same, job_mesh, seeded

pytestmark = pytest.mark.ranks(2)
IDS = torch.tensor([[[0, 6], [1, 1], [3, 0]], [[3, 2], [2, 5], [5, 5]], [[0, 0], [6, 4], [1, 2]]])
PLACEMENTS = [ol.Replicate(), ol.Shard(0), ol.Shard(1)]
OPTIMIZERS = [optim.SparseAdam, optim.Adagrad, lambda parameters, lr: optim.SGD(parameters, lr, momentum=0.5)]


def rows(tensor, shard=True):
    return ol.shard_tensor(tensor, job_mesh(), [ol.Shard(0)]) if shard else tensor


def tables(placement, kind=nn.Embedding):
    sharded, plain = (kind(7, 3, sparse=True, _weight=seeded(7, 3)) for _ in range(2))
    return ol.shard_layer(sharded, job_mesh(), {"weight": [placement]}), plain


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_optimizers(kind, placement):
    for make in OPTIMIZERS:
        results = []
        for table in tables(placement, kind):
            optimizer, scaler = make(table.parameters(), 0.1), torch.amp.GradScaler("cpu")
            for step, ids in enumerate(IDS):
                optimizer.zero_grad(set_to_none=step != 2)
                for part in (ids, ids[:, :1]):
                    # The first sample's rows get a gradient of zero, and SparseAdam moves them all the same.
                    scaler.scale(table(rows(part, ol.is_dist(table.weight)))[1:].sin().sum()).backward()
                assert table.weight.grad.is_sparse
                scaler.step(optimizer)
                scaler.update()
            results.append(table.weight)
        assert_same(*results)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_sparse_and_a_dense_gradient_add_up(placement):
    results = []
    for table in tables(placement):
        ids = rows(IDS[0], ol.is_dist(table.weight))
        (asked,) = torch.autograd.grad(table(ids).sin().sum(), table.weight)
        assert table.weight.grad is None
        table(ids).sin().sum().backward()
        F.linear(table(ids) * ids[..., None], table.weight).sin().sum().backward()
        results.append([asked.to_dense() if asked.is_sparse else asked, table.weight.grad])
        if ol.is_dist(table.weight):
            with pytest.raises(ol.UnsupportedError, match="gradient is dense"):
                optim.SparseAdam(table.parameters()).step()
    assert_same(*results)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_sharded_optimizer_takes_sparse_gradients(stage):
    sharded, plain = tables(ol.Replicate())
    zero = ol.shard_optimizer(optim.Adagrad(sharded.parameters()), stage, "tp")
    for table, optimizer in ((sharded, zero), (plain, optim.Adagrad(plain.parameters()))):
        for ids in IDS:
            table(ids).sin().sum().backward()
            optimizer.step()
    assert_same(sharded.weight, plain.weight)


@pytest.mark.parametrize("placement", PLACEMENTS[:2])
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_nested_input(layout, placement):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 2)).double()
    results = []
    for model in (ol.shard_layer(copy.deepcopy(plain), job_mesh(), {"*": [placement]}), plain):
        x = torch.nested.nested_tensor([seeded(2, 3), seeded(4, 3, seed=1)], layout=layout)
        out = torch.nested.to_padded_tensor(model(x), 0.0)
        out.sin().sum().backward()
        results.append([out, *(p.grad for p in model.parameters())])
    assert_same(*results)


@pytest.mark.parametrize("sharded", ["model", "input", "both"])
def test_an_encoder_at_inference_fills_padding_as_one_process_does(sharded):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    plain = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4)).double().eval()
    nn.init.normal_(plain.norm.bias)
    model = copy.deepcopy(plain)
    if sharded != "input":
        ol.shard_layer(model, job_mesh(), {"*linear1.weight": [ol.Shard(0)]})
    x, last = seeded(3, 5, 4), torch.arange(5) >= torch.tensor([[4], [1], [3]])
    as_floats = torch.zeros(3, 5).double().masked_fill(last, -torch.inf)
    holed = last.index_fill(1, torch.tensor(2), True)
    for padding, grad, check in [(last, 0, 1), (as_floats, 0, 1), (last, 1, 1), (holed, 0, 1), (holed, 0, 0)]:
        model.mask_check = plain.mask_check = bool(check)
        with torch.set_grad_enabled(bool(grad)):
            got = model(rows(x, sharded != "model"), None, rows(padding, sharded == "both"))
            assert_same(got, plain(x, src_key_padding_mask=padding))


def test_a_plain_encoder_can_still_be_scripted():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 1).double().eval()
    assert_same(torch.jit.script(model)(seeded(3, 5, 4)), model(seeded(3, 5, 4)))
