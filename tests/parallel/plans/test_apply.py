"""Planned models on real ranks: against one process, and against what the plan predicted."""

import collections
import copy
import dataclasses
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from oarlock.parallel.plans.records import Site
from tests.oracle import assert_same, job_mesh, traffic
from tests.parallel.planner.common import Stack, held, least_memory, quick_links, sent, state_bytes
from tests.parallel.test_transformers import CLOSE, NAMES, gradients


def step(model, args=(), kwargs=None):
    model.zero_grad()
    torch.manual_seed(3)
    output = model(*args, **(kwargs or {}))
    loss = getattr(output, "loss", output)
    loss.backward()
    return loss, gradients(model)


def follow(model, mesh, args=(), kwargs=None, exact=True, **options):
    """Plan a copy of the model, and hold it to one process and to the prediction."""
    plan = ol.plan(model, mesh, args, kwargs, **options)
    sharded = ol.shard_layer(copy.deepcopy(model), mesh, plan)
    with ol.record() as log:
        got, memory = held(sharded, lambda: step(sharded, args, kwargs))
    assert_same(got, step(copy.deepcopy(model), args, kwargs), str(plan), **CLOSE)
    if exact and ol.rank() == 0:
        assert sent(log.collectives) == sent(plan.prediction.collectives)
        assert memory == pytest.approx(plan.prediction.memory, rel=0.01)
    return sharded, plan


def family(name):
    from tests.parallel.families import FAMILIES

    made = FAMILIES[name]()
    for module in made.model.train().modules():
        for key, value in vars(module).items():
            if type(value) is float and (key == "p" or "dropout" in key):
                setattr(module, key, 0.0)
    return made


def check_family(name, smallest):
    made, mesh = family(name), job_mesh()
    memory = least_memory(made.model, mesh, kwargs=made.batch) if smallest else None
    options = {"exact": name != "mixtral", "memory": memory, "speeds": quick_links()}
    sharded, plan = follow(made.model, mesh, (), made.batch, **options)
    assert plan.prediction.collectives and plan.prediction.memory <= (memory or float("inf"))
    if made.prompt:
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, **made.prompt}
        made.model.config.output_router_logits = sharded.config.output_router_logits = False
        assert_same(sharded.eval().generate(**options), made.model.eval().generate(**options))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_planned_models_match_one_process_and_the_prediction(name):
    check_family(name, smallest=False)


@pytest.mark.slow
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("smallest", [False, True], ids=["fastest", "smallest"])
@pytest.mark.parametrize("name", NAMES)
def test_every_family(name, smallest):
    check_family(name, smallest)


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize(("name", "smallest"), [("gpt2", False), ("llama", True), ("resnet", True)])
def test_a_mesh_of_two_dimensions(name, smallest):
    check_family(name, smallest)


@pytest.mark.slow
@pytest.mark.ranks(3, 4)
def test_every_cap_is_kept_on_other_meshes():
    test_every_cap_is_kept()


@pytest.mark.ranks(2)
def test_every_cap_is_kept():
    model, x, mesh = Stack(), torch.randn(8, 6, 16), job_mesh()
    least, most = least_memory(model, mesh, x), held(model, lambda: model(x))[1]
    for memory in (least, (least + most) // 2):
        sharded, _ = follow(model, mesh, (x,), memory=memory)
        assert held(sharded, lambda: sharded(x))[1] <= memory  # noqa: B023


@pytest.mark.ranks(2)
def test_the_model_places_its_inputs_however_they_come():
    model, x, mesh = Stack(), torch.randn(512, 16), job_mesh()
    sharded, plan = follow(model, mesh, (x,), speeds=quick_links())
    assert plan.inputs == {"x": [ol.Shard(0)]}
    for rows in (512, 5, 1):
        want = model(x[:rows])
        assert_same(sharded(x=x[:rows]), want)
        for placement in (ol.Shard(0), ol.Shard(1), ol.Replicate()):
            assert_same(sharded(ol.shard_tensor(x[:rows], mesh, [placement])), want)
    mine, theirs = (x.clone().requires_grad_() for _ in range(2))
    step(sharded, (mine,)), step(model, (theirs,))
    assert not ol.is_dist(mine.grad)
    assert_same(mine.grad, theirs.grad)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("foreseen", [False, True])
def test_a_write_to_an_input_reaches_the_caller(foreseen):
    class Writing(Stack):
        def forward(self, batch, write):
            if write:
                batch["rows"].append(batch.pop("label"))
                batch["rows"][0][:, :3].clamp_(max=0.5)
            return super().forward(batch["rows"][0])

    model, x, label, mesh = Writing(), torch.randn(512, 16), torch.zeros(512), job_mesh()
    batch, want = {"rows": [x], "label": label}, torch.cat([x[:, :3].clamp(max=0.5), x[:, 3:]], 1)
    plan = ol.plan(model, mesh, (batch, foreseen), speeds=quick_links())
    assert plan.inputs["batch.rows.0"] == [ol.Replicate() if foreseen else ol.Shard(0)]
    rows = batch["rows"]
    ol.shard_layer(model, mesh, plan)(batch, True)
    assert list(batch) == ["rows"] and batch["rows"] is rows and rows[0] is x and rows[1] is label
    assert torch.equal(x, want)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    seen: object = None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [Batch, collections.OrderedDict, collections.UserDict])
def test_inputs_are_found_in_the_containers_that_a_sharded_loader_opens(kind):
    def fields(batch):
        return vars(batch) if kind is Batch else batch

    class Opening(Stack):
        def forward(self, batch):
            assert type(batch) is kind
            x = fields(batch)["x"]
            fields(batch)["seen"] = getattr(x, "placements", None)
            return super().forward(x)

    model, x, mesh = Opening(), torch.randn(512, 16), job_mesh()
    batch = kind(x=x)
    sharded, plan = follow(model, mesh, (batch,), speeds=quick_links())
    assert plan.inputs == {"batch.x": [ol.Shard(0)]}
    (loaded,) = ol.shard_dataloader([batch], mesh, "tp")
    assert_same([sharded(loaded), sharded(batch)], [model(kind(x=x))] * 2)
    assert fields(batch)["x"] is x and fields(batch)["seen"] == [ol.Shard(0)]


@pytest.mark.ranks(2)
def test_a_tensor_in_a_closure_caches_nothing_from_a_dry_run():
    whole, mesh = torch.randn(4, 4), job_mesh()
    held_apart = ol.reshard(whole, mesh, [ol.Shard(1)]) * 1

    class Closing(nn.Linear):
        def forward(self, x):
            return super().forward(x) + held_apart.softmax(1)

    plain, x = Closing(4, 4), torch.randn(4, 4)
    model = ol.shard_layer(copy.deepcopy(plain), mesh)
    ol.explain(model, x)
    assert_same(model(x), nn.Linear.forward(plain, x) + whole.softmax(1))


def gathering_plan(model, mesh, x):
    """Eager dispatch would reshard the few rows, not the weight."""
    plan = ol.plan(model, mesh, x)
    plan.inputs["x"], plan.parameters["blocks.0.up.weight"] = [ol.Shard(0)], [ol.Shard(0)]
    plan.moves = {Site("blocks.0.up", "linear", 0): [[ol.Shard(0)], [ol.Replicate()], [ol.Replicate()]]}
    return plan


@pytest.mark.ranks(2)
def test_a_planned_reshard_overrules_eager_dispatch_in_copies_too_until_another_plan_comes():
    model, x, mesh = Stack(depth=1), torch.randn(2, 16), job_mesh()
    plan, weight = gathering_plan(model, mesh, x), model.blocks[0].up.weight.nbytes

    def gathers_weight(model):
        with ol.record() as log:
            model(x)
        return ("all_gather", weight // 2) in sent(log.collectives)

    sharded = ol.shard_layer(copy.deepcopy(model), mesh, plan)
    assert all(map(gathers_weight, [sharded, copy.deepcopy(sharded)]))
    plan.moves = {}
    assert not gathers_weight(ol.shard_layer(sharded, mesh, plan))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("seed", range(3))
def test_no_edit_to_a_plan_changes_an_answer(seed):
    model, x, mesh, rng = Stack(width=6), torch.randn(5, 3, 6), job_mesh(), random.Random(seed)
    shapes = {name: p.shape for name, p in model.named_parameters()}
    plan = ol.Plan(dict(zip(mesh.dim_names, mesh.shape, strict=True)), {}, shapes)

    def anything(ndim, *others):
        return [rng.choice([ol.Replicate(), *map(ol.Shard, range(ndim)), *others]) for _ in mesh.shape]

    plan.inputs["x"] = anything(3)
    plan.parameters = {name: anything(len(shape)) for name, shape in plan.shapes.items()}
    odd = (ol.Partial(), ol.Partial("max"), ol.Shard(0, groups=2), ol.Shard(5))
    for name, _ in model.named_modules():
        for op, ndims in {
            "linear": (3, 2, 1),
            "layer_norm": (3, 1, 1),
            "add": (3, 3),
            "relu": (3,),
            "mean": (3, 3),
        }.items():
            plan.moves[Site(name, op, 0)] = [anything(ndim, *rng.sample(odd, rng.random() < 0.3)) for ndim in ndims]
    assert_same(step(ol.shard_layer(copy.deepcopy(model), mesh, plan), (x,)), step(model, (x,)), **CLOSE)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_code_is_resharded_alike_both_times(reentrant):
    class Checkpointed(Stack):
        def forward(self, x):
            def part(x):
                return self.blocks[0](x) @ self.blocks[1].up.weight.T

            return checkpoint(part, x, use_reentrant=reentrant).square().mean()

    model, x, mesh = Checkpointed(), torch.randn(2, 16, requires_grad=True), job_mesh()
    plan = gathering_plan(model, mesh, x)
    plan.moves[Site("", "matmul", 0)] = [[ol.Shard(1)], [ol.Shard(0)]]
    assert_same(step(ol.shard_layer(copy.deepcopy(model), mesh, plan), (x,)), step(model, (x,)), **CLOSE)


@pytest.mark.ranks(2)
def test_an_error_in_forward_leaves_no_hint_behind():
    from oarlock.tensor.dispatch.hooks import overridden

    model, x, mesh = Stack(depth=1), torch.randn(2, 16), job_mesh()
    ol.shard_layer(model, mesh, gathering_plan(model, mesh, x))
    with pytest.raises(RuntimeError):
        model.blocks[0].up(torch.randn(2, 3))
    assert not overridden


@pytest.mark.ranks(2)
def test_ranks_with_different_plans_are_refused():
    model, x, mesh = Stack(depth=1), torch.randn(2, 16), job_mesh()
    plan = gathering_plan(model, mesh, x)
    plan.moves = plan.moves if ol.rank() else {}
    with pytest.raises(ol.CommError, match="plan's inputs and moves differs between ranks"):
        ol.shard_layer(model, mesh, plan)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
def test_a_planned_model_trains_under_zero_and_to_static(stage):
    plain, x, mesh = Stack(), torch.randn(512, 16), ol.init_mesh(dp=2)
    model = ol.shard_layer(copy.deepcopy(plain), mesh, ol.plan(plain, mesh, x, speeds=quick_links()))
    assert_same(ol.to_static(model)(x), plain(x))
    optimizers = ol.shard_optimizer(torch.optim.Adam(model.parameters()), stage), torch.optim.Adam(plain.parameters())
    for _ in range(2):
        assert_same(step(model, (x,))[0], step(plain, (x,))[0])
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.ranks(2)
def test_torchs_own_layers_and_a_result_that_is_no_loss():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model, x, mesh = nn.Sequential(layer, nn.GRU(16, 8, batch_first=True)), torch.randn(2, 3, 16), job_mesh()
    sharded = ol.shard_layer(copy.deepcopy(model), mesh, ol.plan(model, mesh, x, memory=0.9 * state_bytes(model)))
    assert_same(sharded(x), model(x), **CLOSE)


@pytest.mark.ranks(4)
def test_a_batch_split_over_two_dimensions_stays_split_when_flattened():
    x = torch.randn(8, 3, 5)
    with ol.record() as log:
        flat = ol.reshard(x, job_mesh(), [ol.Shard(0), ol.Shard(0)]).view(-1, 5)
        back = flat.view(8, 3, 5)
    assert not traffic(log) and back.placements == [ol.Shard(0), ol.Shard(0)]
    assert_same([flat, back], [x.view(-1, 5), x])


@pytest.mark.ranks(2, 4)
def test_measured_speeds_are_the_same_on_every_rank():
    mesh = job_mesh()
    speeds = ol.Speeds.measure(mesh)
    own = torch.tensor([speeds.flops, speeds.memory_bandwidth, *speeds.latency.values(), *speeds.bandwidth.values()])
    first = own.clone()
    ol.broadcast(first, 0)
    assert torch.equal(own, first) and list(speeds.latency) == mesh.dim_names
    follow(nn.Sequential(Stack(depth=0)), mesh, (torch.randn(4, 16, requires_grad=True),), speeds=speeds)
