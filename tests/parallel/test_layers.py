import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import oarlock as ol
from tests.oracle import assert_same, job_mesh, seeded

pytestmark = pytest.mark.ranks(2)
PLAN = {"embed.weight": [ol.Shard(0)], "mlp.0.*": [ol.Shard(0)], "mlp.2.weight": {"tp": ol.Shard(1)}}
IDS = torch.tensor([1, 6, 3])


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.mlp = nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.Linear(5, 4))
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.randn(4))

    def forward(self, ids):
        return self.head(self.mlp(self.embed(ids) + self.offset))


def train(model, optimizer):
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(IDS), IDS).backward()
        optimizer.step()
    return dict(model.state_dict())


def test_ranks_get_the_firsts_weights_and_its_random_state_unless_they_were_seeded_apart():
    def run(seed, shard, extra_draws=0):
        np.random.seed(seed)
        random.seed(seed)
        model = Model(seed)
        for _ in range(extra_draws):
            torch.rand(1), random.random()
        model = ol.shard_layer(model, job_mesh(), PLAN) if shard else model
        return dict(model.state_dict()), (torch.rand(1).item(), np.random.rand(), random.random())

    assert_same(run(0, True, extra_draws=ol.rank()), run(0, False), rtol=0, atol=0)
    assert_same(run(ol.rank(), True), (run(0, False)[0], run(ol.rank(), False)[1]), rtol=0, atol=0)


def test_ties_frozen_weights_hooks_and_an_earlier_optimizer_survive():
    results = []
    for shard in (True, False):
        model = Model()
        model.mlp[2].bias.requires_grad_(False)
        model.mlp[0].weight.register_hook(lambda grad: grad.flip(0))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        if shard:
            assert ol.shard_layer(model, job_mesh(), PLAN) is model
            assert model.head.weight is model.embed.weight and model.head.weight.placements == [ol.Shard(0)]
            assert model.mlp[2].bias.placements == [ol.Replicate()]
            assert all(isinstance(p, nn.Parameter) for p in model.parameters())
        results.append(train(model, optimizer))
    assert_same(*results)


def test_a_function_as_plan_then_a_new_dtype_and_loaded_weights():
    model = ol.shard_layer(Model(), job_mesh(), lambda name, p: [ol.Shard(-1)] if p.ndim == 2 else None)
    model(IDS).sum().backward()
    model.double().load_state_dict(Model(1).state_dict())
    plain = Model(1).double()
    assert_same(*(train(m, torch.optim.SGD(m.parameters(), lr=0.5)) for m in (model, plain)))
    assert model.mlp[0].weight.placements == [ol.Shard(1)]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.TransformerEncoderLayer])
def test_torchs_own_layers(kind):
    results = []
    for shard in (True, False):
        torch.manual_seed(0)
        model, x = kind(4, 2, dropout=0.0, batch_first=True).double(), seeded(3, 5, 4)
        if shard:
            ol.shard_layer(model, job_mesh(), {"*weight*": [ol.Shard(0)]})
            x = ol.shard_tensor(x, job_mesh(), [ol.Shard(0)])
        model(x)[0].sin().sum().backward()
        with torch.no_grad():
            results.append([model.eval()(x), *(p.grad for p in model.parameters())])
    assert_same(*results)


@pytest.mark.parametrize(
    ("plan", "text"),
    [
        ({"*.0.wieght": [ol.Shard(0)]}, r"'\*.0.wieght' matches no parameter. The nearest are \['mlp.0.weight'"),
        ({"embed": [ol.Shard(0)]}, r"nearest are \['embed.weight'"),
        (PLAN | {"mlp.2.bias": [ol.Shard(1)]}, r"mlp.2.bias: Shard\(1\) is out of range"),
        (PLAN | {"head.weight": [ol.Shard(1)]}, "embed.weight and head.weight are one tied parameter"),
    ],
)
def test_a_bad_plan_is_refused_and_changes_nothing(plan, text):
    model = Model()
    with pytest.raises(ol.LayoutError, match=text):
        ol.shard_layer(model, job_mesh(), plan)
    assert not any(map(ol.is_dist, model.parameters()))


def test_ranks_with_different_models_are_told_so():
    with pytest.raises(ol.CommError, match=r"weight differs between ranks.*\[2, 3\].*\[2, 4\]"):
        ol.shard_layer(nn.Linear(3 + ol.rank(), 2), job_mesh())


def test_parameters_that_share_memory_without_being_tied_are_refused():
    model = Model()
    model.mlp[2].weight = nn.Parameter(model.mlp[0].weight.t())
    with pytest.raises(ol.LayoutError, match=r"mlp.0.weight and mlp.2.weight share memory"):
        ol.shard_layer(model, job_mesh())


def test_a_model_built_on_the_meta_device_is_filled_after_sharding():
    with torch.device("meta"):
        model = nn.Linear(4, 5)
    ol.shard_layer(model, job_mesh(), {"weight": [ol.Shard(0)]}).to_empty(device="cpu")
    plain = nn.Linear(4, 5)
    model.load_state_dict(plain.state_dict())
    for each in (model, plain):
        each(torch.ones(2, 4)).square().sum().backward()
    assert_same(model.weight.grad, plain.weight.grad)


def test_distributed_data_parallel_is_refused():
    model = ol.shard_layer(Model(), job_mesh())
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ol.UnsupportedError, match="shard_dataloader"):
            nn.parallel.DistributedDataParallel(model)
    finally:
        torch.distributed.destroy_process_group()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def test_hooks_and_their_handles_outlast_each_sharding():
    results = []
    for shard in (True, False):
        model, calls = Model(), []
        weight, bias = model.mlp[0].weight, model.mlp[0].bias
        weight.register_hook(lambda grad: grad / grad.norm())
        handles = [weight.register_hook(torch.neg), weight.register_post_accumulate_grad_hook(calls.append)]
        bias.register_hook(lambda grad: grad.flip(0))
        bias.requires_grad_(False)
        if shard:
            ol.shard_layer(ol.shard_layer(model, job_mesh(), PLAN), job_mesh(), {"mlp.0.weight": [ol.Shard(1)]})
        bias.requires_grad_()
        train(model, sgd(model))
        for handle in handles:
            handle.remove()
        results.append(train(model, sgd(model)))
        assert len(calls) == 2 and calls[0] is weight
    assert_same(*results)


@pytest.mark.parametrize("stage", [None, 3])
@pytest.mark.parametrize("plan", [None, PLAN])
def test_earlier_state_dicts_follow_training(plan, stage):
    model, plain = Model(), Model()
    first = model.state_dict()
    second = ol.shard_layer(model, job_mesh(), plan).state_dict()
    optimizer = sgd(model) if stage is None else ol.shard_optimizer(sgd(model), stage, "tp")
    train(model, optimizer)
    want = train(plain, sgd(plain))
    assert_same([dict(first), dict(second)], [want, want])
    for state in (first, want):
        state["mlp.0.weight"].mul_(2)
    assert_same(model(IDS), plain(IDS))


def test_views_and_graphs_that_sharding_left_behind_are_refused():
    model = Model()
    row, scaled = model.mlp[0].weight.detach()[1], model.mlp[2].bias * 2
    part = ol.shard_layer(model, job_mesh(), PLAN).mlp[2].bias.detach()[1:]
    with pytest.raises(ol.UnsupportedError, match="no longer follows"):
        row + 1
    with pytest.raises(ol.UnsupportedError, match="before the parameter was sharded"):
        scaled.sum().backward()
    ol.shard_optimizer(sgd(model), 3, "tp")
    with pytest.raises(ol.UnsupportedError, match="no longer follows"):
        part.sum()


def test_parameters_that_cannot_become_dist_tensors_are_refused():
    class Tagged(nn.Parameter):
        pass

    odd = {
        "is a Tagged": Tagged(torch.ones(2)),
        "no shape yet": nn.UninitializedParameter(),
        "not dense": nn.Parameter(torch.eye(2).to_sparse()),
    }
    for text, parameter in odd.items():
        model = Model()
        model.head.extra = parameter
        with pytest.raises(ol.OarlockError, match=f"head.extra .*{text}"):
            ol.shard_layer(model, job_mesh())
        assert not any(map(ol.is_dist, model.parameters()))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_is_kept_and_must_agree(layout):
    def make(scale):
        model = Model()
        model.register_buffer("graph", (torch.ones(3, 3).tril() * scale).to_sparse(layout=layout))
        return model

    results = []
    for model in (ol.shard_layer(make(1), job_mesh(), PLAN), make(1)):
        (model.graph @ model(IDS)).square().sum().backward()
        results.append([p.grad for p in model.parameters()])
    assert_same(*results)
    with pytest.raises(ol.CommError, match="graph differs"):
        ol.shard_layer(make(1 + ol.rank()), job_mesh())


REPARAMETRIZATIONS = {
    "tanh": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
}


@pytest.mark.parametrize("kind", REPARAMETRIZATIONS)
def test_a_parametrization_is_added_and_removed_after_sharding(kind):
    results = []
    for shard in (True, False):
        model = ol.shard_layer(Model().double(), job_mesh(), PLAN) if shard else Model().double()
        torch.manual_seed(1)
        with ol.exact_rng():
            REPARAMETRIZATIONS[kind](model.mlp[0])
        train(model, sgd(model))
        parametrize.remove_parametrizations(model.mlp[0], "weight")
        results.append(train(model, sgd(model)))
    assert_same(*results)
