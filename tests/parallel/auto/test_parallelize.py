"""`ol.parallelize` on plain modules: the roles of mesh dimensions, batches, and optimizers that follow."""

import copy
import inspect
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oarlock as ol
from oarlock.parallel.auto import parallelism_of
from tests.oracle import assert_same, seeded
from tests.parallel.auto.common import assert_trains_alike, held, printed, train
from tests.parallel.zero.common import Net

R, ROW, COLUMN = ol.Replicate(), ol.Shard(0), ol.Shard(1)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).double()


def squares(model, x):
    return model(x).square().mean()


def tokens(rows=5, length=4):
    return seeded(rows, length, dtype=torch.int64).remainder(11)


def next_token(model, ids):
    return F.cross_entropy(model(ids).flatten(0, 1), ids.flip(1).flatten())


def moments(optimizer):
    return [state["exp_avg"] for state in optimizer.state.values()]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("seed", range(10))
def test_random_meshes_stages_and_batches_match_one_process(seed):
    draw = random.Random(seed)
    names = draw.sample(["dp", "dp_replicate", "tp", "cp"], 2)
    mesh = ol.init_mesh(**dict(zip(names, draw.choice([(2, 2), (2, 2), (4, 1)]), strict=True)))
    ids = tokens(draw.choice([1, 2, 3, 5, 8]), draw.choice([1, 3, 4]))
    assert_trains_alike(Net(), ids, mesh, next_token, zero=seed % 4, example=draw.choice([None, ids]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("when", ["after", "before", "before, and stepped"])
def test_a_plain_optimizer_follows_the_stage(stage, when):
    plain, x = mlp(), seeded(6, 8)
    model = copy.deepcopy(plain)
    own = torch.optim.AdamW(plain.parameters(), lr=0.05)
    optimizer = None if when == "after" else torch.optim.AdamW(model.parameters(), lr=0.05)
    if "stepped" in when:
        train(plain, x, squares, optimizer=own), train(model, x, squares, optimizer=optimizer)
    ol.parallelize(model, ol.init_mesh(dp=2), zero=stage)
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.05)
    for steps in (1, 2):
        assert_same(train(model, x, squares, steps, optimizer), train(plain, x, squares, steps, own))
        shares = held(moments(optimizer)), held(p.grad for p in model.parameters()), held(model.parameters())
        assert shares == tuple(0.5 if stage >= least else 1 for least in (1, 2, 3))


@pytest.mark.ranks(2)
def test_one_optimizer_follows_two_models_at_different_stages():
    plain, x = nn.Sequential(mlp(), mlp(), mlp()), seeded(6, 8)
    model = copy.deepcopy(plain)
    for part, stage in zip(model, (0, 2, 3), strict=True):
        ol.parallelize(part, ol.init_mesh(dp=2), zero=stage)
    own, optimizer = (torch.optim.Adam(each[0].parameters()) for each in (plain, model))
    own.add_param_group({"params": plain[1:].parameters()})
    optimizer.add_param_group({"params": model[1:].parameters()})
    assert_same(train(model, x, squares, 2, optimizer), train(plain, x, squares, 2, own))
    shares = [held(optimizer.state[p]["exp_avg"] for p in part.parameters()) for part in model]
    assert shares == [1, 0.5, 0.5]


@pytest.mark.ranks(2)
def test_an_optimizer_that_cannot_follow_is_refused():
    model = ol.parallelize(mlp(), ol.init_mesh(dp=2), zero=1)
    with pytest.raises(ol.UnsupportedError, match=r"differentiable=True.*zero=0"):
        train(model, seeded(6, 8), squares, optimizer=torch.optim.SGD(model.parameters(), differentiable=True))
    optimizer = torch.optim.Adam(model.parameters())
    assert ol.shard_optimizer(optimizer, 1) is optimizer
    with pytest.raises(ol.UnsupportedError, match="give the stage to parallelize as zero=3"):
        ol.shard_optimizer(optimizer, 3)


@pytest.mark.ranks(2)
def test_stage_three_shards_frozen_weights():
    model = mlp()
    model[0].requires_grad_(False)
    model = assert_trains_alike(model, seeded(6, 8), ol.init_mesh(dp=2), squares, zero=3)
    assert held(model.parameters()) == 0.5


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(("outer", "share"), [("dp_replicate", 1 / 2), ("cp", 1 / 4)])
def test_hybrid_sharding(stage, outer, share):
    plain, x, mesh = mlp(), seeded(8, 2, 8), ol.init_mesh(**{outer: 2, "dp": 2})
    model = ol.parallelize(copy.deepcopy(plain), mesh, zero=stage)
    own, optimizer = (torch.optim.AdamW(each.parameters(), lr=0.05) for each in (plain, model))
    assert_same(train(model, x, squares, 3, optimizer), train(plain, x, squares, 3, own))
    assert held(moments(optimizer)) == share
    assert held([model(x)]) == 1 / 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("example", [seeded(6, 8), (seeded(6, 8),), {"input": seeded(6, 8)}, None])
def test_tp_splits_a_pair_of_layers_by_column_and_then_by_row(example):
    model = ol.parallelize(mlp(), ol.init_mesh(tp=2), example=example)
    assert held([model[0].weight]) == held([model[2].weight]) == 0.5
    model(seeded(6, 8))
    assert [p.placements for p in model.parameters()] == [[ROW], [ROW], [COLUMN], [R]]
    with ol.record() as log:
        squares(model, seeded(6, 8)).backward()
    assert [c.op for c in log.collectives] == ["all_reduce"]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", range(4))
def test_state_that_is_loaded_before_the_first_call_follows_the_new_layouts(stage, tmp_path):
    plain, x = mlp(), seeded(6, 8)
    own = torch.optim.AdamW(plain.parameters(), lr=0.05)
    train(plain, x, squares, optimizer=own)
    ol.save_state_dict({"model": plain, "optimizer": own}, tmp_path / "saved")
    with torch.device("meta"):
        model = mlp()
    ol.parallelize(model, ol.init_mesh(dp=2, tp=2), zero=stage)
    assert all(p.is_meta for p in model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    ol.load_state_dict({"model": model, "optimizer": optimizer}, tmp_path / "saved")
    with torch.inference_mode():
        model(x)
    assert_same(train(model, x, squares, 2, optimizer), train(plain, x, squares, 2, own))
    assert model[2].weight.placements[1] == optimizer.state[model[2].weight]["exp_avg"].placements[1] == COLUMN


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dim", "stage"), [("dp", 1), ("dp", 3), ("tp", 0)])
def test_a_model_on_meta_is_initialised_after_its_optimizer_is_made(dim, stage):
    results = []
    for is_spread in (True, False):
        with torch.device("meta"):
            model = mlp()
        if is_spread:
            ol.parallelize(model, ol.init_mesh(**{dim: 2}), zero=stage)
            optimizer = torch.optim.Adagrad(model.parameters())
        torch.manual_seed(1)
        with ol.exact_rng():
            ol.materialize(model)
        optimizer = optimizer if is_spread else torch.optim.Adagrad(model.parameters())
        results.append(train(model, seeded(6, 8), squares, optimizer=optimizer))
    assert_same(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dim", "stage"), [("dp", 2), ("tp", 0)])
def test_a_first_call_inside_a_closure_lays_out_new_layers(dim, stage):
    plain, x, results = nn.Sequential(mlp()), seeded(6, 8), []
    model, added = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(**{dim: 2}), zero=stage), mlp()
    for each in (model.append(copy.deepcopy(added)), plain.append(added)):
        optimizer = torch.optim.Adam(each[1].parameters(), lr=0.05)
        for _ in range(3):
            optimizer.step(lambda each=each: (each.zero_grad(), squares(each, x).backward()))
        results.append(moments(optimizer))
    assert_same([results[0], model.state_dict()], [results[1], plain.state_dict()])
    assert held(results[0]) < 0.6


@pytest.mark.ranks(2)
def test_a_graph_that_leads_to_the_first_call_is_kept():
    def through_weights(model, x):
        return squares(model, x @ model[0].weight.T @ model[0].weight) + squares(model, x)

    assert_trains_alike(mlp(), seeded(6, 8), ol.init_mesh(tp=2), through_weights)
    model = ol.parallelize(mlp(), ol.init_mesh(tp=2))
    model(mlp()(seeded(6, 8)))
    assert model[2].weight.placements == [COLUMN]


class Arguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, x, rest=None):
        self.seen = [t.placements if ol.is_dist(t) else None for t in (x, *(rest or {}).values())]
        return x * self.weight[0]


@pytest.mark.ranks(4)
def test_which_arguments_are_split():
    mesh = ol.init_mesh(dp=2, cp=2)
    model, x = ol.parallelize(Arguments(), mesh), torch.ones(4, 6)
    model(x, {"mask": x > 0, "labels": torch.ones(4), "table": torch.ones(3, 6), "scale": torch.tensor(2.0)})
    assert model.seen == [[ROW, COLUMN], [ROW, COLUMN], [ROW, R], None, None]
    model(next(iter(ol.shard_dataloader([x], mesh))), {"mask": x > 0})
    assert model.seen == [[ROW, COLUMN]] * 2
    model.forward(ol.shard_tensor(x, mesh, [COLUMN, ROW]))
    assert model.seen == [[COLUMN, ROW]]


@pytest.mark.ranks(2)
def test_a_short_batch_is_split_along_its_sequence_or_the_user_is_told_once():
    model = ol.parallelize(Arguments(), ol.init_mesh(dp=2))
    with printed() as lines:
        model(tokens(1))
        assert model.seen == [[COLUMN]]
        with torch.no_grad():
            model(torch.ones(1, 4))
    assert lines == []
    with printed() as lines:
        model(torch.ones(1, 4)), model(torch.ones(1, 4))
    assert ["idle" in line for line in lines] == [True] * (ol.rank() == 0)


@pytest.mark.ranks(2)
def test_inputs_get_gradients_and_writes():
    plain = nn.Sequential(nn.ReLU(inplace=True), mlp())
    results = []
    for model in (ol.parallelize(copy.deepcopy(plain), ol.init_mesh(dp=2)), plain):
        written, tracked = seeded(6, 8), seeded(6, 8).requires_grad_()
        model(written), squares(model, tracked * 1).backward()
        results.append([written, tracked.grad])
    assert_same(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_copy_is_parallel_too_and_on_its_own(stage):
    plain, x = mlp(), seeded(6, 8)
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(dp=2), zero=stage)
    before, copied = plain(x), copy.deepcopy(model)
    own, optimizer = (torch.optim.AdamW(each.parameters(), lr=0.05) for each in (plain, copied))
    assert_same(train(copied, x, squares, 2, optimizer), train(plain, x, squares, 2, own))
    assert held(moments(optimizer)) == held([copied(x)]) == 0.5
    assert parallelism_of(copied) == parallelism_of(model)
    assert inspect.signature(copied.forward) == inspect.signature(plain.forward)
    assert_same(model(x), before)


@pytest.mark.ranks(2)
def test_a_pickled_model_is_plain():
    plain, x = mlp(), seeded(6, 8)
    pickled = pickle.dumps(ol.parallelize(copy.deepcopy(plain), ol.init_mesh(dp=2), zero=1))
    model = pickle.loads(pickled)
    assert b"oarlock." not in pickled and parallelism_of(model) is None and not ol.is_dist(model(x))
    assert_trains_alike(model, x, ol.init_mesh(tp=2), squares)


@pytest.mark.ranks(2)
def test_other_tools_take_a_parallelized_model():
    plain, x, mesh = mlp(), seeded(6, 8), ol.init_mesh(dp=2)
    model = ol.parallelize(copy.deepcopy(plain), mesh)
    assert [c.op for c in ol.explain(model, x).collectives] == ["all_reduce"]
    assert ol.plan(model, ol.init_mesh(dp=1, tp=2), x).parameters
    static = ol.to_static(model)
    assert_same([static(x), static(x + 1)], [plain(x), plain(x + 1)])
    assert held([static(x)]) == 0.5
    doubled = {name: 2 * p for name, p in plain.named_parameters()}
    assert_same(*(torch.func.functional_call(each, doubled, x) for each in (model, plain)))


@pytest.mark.ranks(2)
def test_layers_that_were_sharded_by_hand_stay_so():
    model, mesh = mlp(), ol.init_mesh(tp=2)
    ol.shard_layer(model[2], mesh, {"weight": [ROW]})
    ol.parallelize(model, example=seeded(6, 8))
    assert parallelism_of(nn.Sequential(model)).mesh == mesh
    assert model[2].weight.placements == [ROW] and held([model[0].weight]) == 0.5


def test_one_process_keeps_plain_tensors():
    model = assert_trains_alike(mlp(), seeded(6, 8), None, squares, zero=3)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
    assert parallelism_of(model).mesh.shape == (1,) and parallelism_of(mlp()) is None


MISTAKES = {
    r"named 'DP'.*'dp' .*'tp' .*'cp' .*'pp' .*'ep' .*Did you mean 'dp'": lambda: {"mesh": ol.init_mesh(DP=2)},
    "named 'd0'": lambda: {"mesh": ol.ProcessMesh([0, 1])},
    "the mesh is 2": lambda: {"mesh": 2},
    "zero is 4": lambda: {"zero": 4},
    "zero is True": lambda: {"zero": True},
    "memory is '8GB'": lambda: {"memory": "8GB"},
    "failed on the example": lambda: {"example": seeded(6, 7)},
    "same arguments": lambda: {"zero": ol.rank()},
    "does not fit": lambda: {"memory": 100},
}


@pytest.mark.ranks(2)
def test_a_refusal_changes_nothing():
    model = mlp()
    for message, arguments in MISTAKES.items():
        with pytest.raises(ol.OarlockError, match=message):
            ol.parallelize(model, **arguments())
        assert parallelism_of(model) is None and not any(map(ol.is_dist, model.parameters()))
    with pytest.raises(ol.LayoutError, match="not a Tensor"):
        ol.parallelize(torch.ones(2))
    with pytest.raises(ol.UnsupportedError, match=r"call torch\.compile on the result"):
        ol.parallelize(torch.compile(mlp(), backend="eager"))
    ol.parallelize(model, ol.init_mesh(dp=2, pp=1, ep=1), zero=1)
    with pytest.raises(ol.MeshError, match="sharded already"):
        ol.parallelize(model, ol.init_mesh(tp=2))
    with pytest.raises(ol.LayoutError, match="already, with zero=1"):
        ol.parallelize(model, zero=3)


class Scaled(nn.Linear):
    scale = 1

    def forward(self, x):
        return super().forward(x) * self.scale


@pytest.mark.ranks(2)
def test_a_shallow_copy_runs_on_its_own_attributes():
    model, x = ol.parallelize(Scaled(3, 2).double(), ol.init_mesh(dp=2)), seeded(4, 3)
    twin = copy.copy(model)
    twin.scale = 2
    assert_same(twin(x), model(x).full_tensor() * 2)
