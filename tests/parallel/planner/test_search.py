"""What the planner finds, in one process with no weights."""

import collections
import copy
import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from oarlock.parallel.planner.ilp import Edge, Ilp, Reader
from tests.parallel.planner.common import Block, Stack, least_memory, line, quick_links, state_bytes

R, ROW, COLUMN = ol.Replicate(), ol.Shard(0), ol.Shard(1)


def on_meta(name, layers=2):
    import transformers as hf

    tokens = {"vocab_size": 512, "bos_token_id": 0, "eos_token_id": 0}
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": layers, "num_attention_heads": 8}
    with torch.device("meta"):
        if name == "gpt2":
            return hf.GPT2LMHeadModel(hf.GPT2Config(**tokens, n_embd=256, n_layer=layers, n_head=8, n_positions=64))
        if name == "llama":
            return hf.LlamaForCausalLM(hf.LlamaConfig(**tokens, **sizes, num_key_value_heads=4))
        return hf.BertForMaskedLM(hf.BertConfig(**tokens, **sizes, max_position_embeddings=64))


def text(rows, length):
    ids = torch.ones(rows, length, dtype=torch.long)
    return {"input_ids": ids, "labels": ids}


EXPERT = {
    "gpt2": {"c_attn": ol.Shard(1, groups=3), "c_fc": COLUMN, "c_proj": ROW},
    "llama": {"q_proj k_proj v_proj gate_proj up_proj": ROW, "o_proj down_proj": COLUMN},
    "bert": {"query key value intermediate.dense": ROW, "output.dense": COLUMN},
}


@pytest.mark.parametrize("name", EXPERT)
def test_a_small_batch_and_a_tight_cap_give_column_then_row(name):
    model = on_meta(name)
    plan = ol.plan(model, line(), kwargs=text(2, 16), memory=0.6 * state_bytes(model))
    for endings, shard in EXPERT[name].items():
        for ending in endings.split():
            found = [p for parameter, p in plan.parameters.items() if parameter.endswith(f"{ending}.weight")]
            assert found and all(placements == [shard] for placements in found), (ending, plan)
    # Two sums a layer each way, and a few for the embeddings, the head and the loss.
    assert len(plan.prediction.collectives) <= 2 * 4 + 5


@pytest.mark.parametrize("name", EXPERT)
def test_a_big_batch_and_room_give_data_parallel(name):
    plan = ol.plan(on_meta(name), line(), kwargs=text(64, 64))
    assert all(placements == [R] for placements in plan.parameters.values())
    assert plan.inputs == {"input_ids": [ROW], "labels": [ROW]}
    assert {collective.op for collective in plan.prediction.collectives} == {"all_reduce"}


def test_single_layers_in_a_row_alternate():
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(512, 512, bias=False), nn.ReLU())))
    plan = ol.plan(model, line(), torch.randn(4, 512), memory=0.52 * state_bytes(model))
    assert list(plan.parameters.values()) == [[ROW], [COLUMN], [ROW], [COLUMN]]


def test_heads_that_do_not_divide_stay_whole():
    import transformers as hf

    config = hf.GPT2Config(vocab_size=64, n_embd=384, n_layer=1, n_head=3, bos_token_id=0, eos_token_id=0)
    with torch.device("meta"):
        model = hf.GPT2LMHeadModel(config)
    plan = ol.plan(model, line(), kwargs=text(1, 16), speeds=ol.Speeds(latency=1e-3), memory=0.58 * state_bytes(model))
    assert plan.parameters["transformer.h.0.attn.c_attn.weight"] == [ol.Shard(1, groups=3, unit=128)]


def test_repeated_layers_are_solved_once(monkeypatch):
    sizes, solve = [], Ilp.fastest
    monkeypatch.setattr(Ilp, "fastest", lambda self, cap: sizes.append(len(self.seconds)) or solve(self, cap))
    for depth in (3, 12):
        ol.plan(Stack(depth=depth), line(), torch.randn(4, 16))
    assert len(sizes) == 2 and len(set(sizes)) == 1


def test_the_least_memory_would_do_and_less_would_not():
    model, x = Stack(), torch.randn(8, 16)
    least = least_memory(model, line(), x)
    assert least == least_memory(model, line(), x, speeds=quick_links())
    assert state_bytes(model) / 2 < ol.plan(model, line(), x, memory=least).prediction.memory == least
    with pytest.raises(ol.PlanError, match=f"{least} bytes"):
        ol.plan(model, line(), x, memory=least - 1)


def test_frozen_parameters_count_once():
    model, x = Stack(width=64), torch.randn(1, 64)
    trained = least_memory(model, line(), x)
    assert least_memory(model.requires_grad_(False), line(), x) == state_bytes(model) // 8 < trained / 4


def test_a_pin_holds_and_its_partner_follows():
    model, x = Stack(width=256), torch.randn(4, 256)
    plan = ol.plan(model, line(), x, pin={"blocks.0.up.weight": [R], "blocks.1.up.weight": [ol.Shard(0, groups=2)]})
    assert plan.parameters["blocks.0.up.weight"] == [R]
    assert plan.parameters["blocks.1.down.weight"] == [ol.Shard(1, groups=2)]
    with pytest.raises(ol.LayoutError, match=r"plan: the pattern '\*.upp.weight' matches no parameter"):
        ol.plan(model, line(), x, pin={"*.upp.weight": [R]})


def test_slow_links_are_avoided():
    model, x = Stack(width=256), torch.randn(4, 256)
    assert ol.plan(model, line(), x).prediction.collectives
    assert not ol.plan(model, line(), x, speeds=ol.Speeds(latency=1.0)).prediction.collectives
    mesh, speeds = ol.ProcessMesh([[0, 1], [2, 3]], ["a", "b"]), ol.Speeds(latency={"a": 1e-5, "b": 1.0})
    assert {c.over for c in ol.plan(Block(256), mesh, x, speeds=speeds).prediction.collectives} == {("a",)}


@pytest.mark.parametrize("names", [("dp", "tp"), ("tp", "dp")])
def test_the_batch_goes_on_dp_where_the_dimensions_are_alike(names):
    mesh, pin = ol.ProcessMesh([[0, 1], [2, 3]], names), {"norm.*": [R, R]}
    with torch.device("meta"):
        plan = ol.plan(Block(512), mesh, torch.empty(2, 2048, 512), memory=40 << 20, pin=pin)
    assert dict(zip(names, plan.inputs["x"], strict=True))["dp"] == ROW
    assert dict(zip(names, plan.parameters["up.weight"], strict=True)) == {"dp": R, "tp": ROW}


def test_three_mesh_dimensions_are_all_used():
    model, mesh = nn.Sequential(nn.Linear(64, 64, bias=False)), ol.ProcessMesh(np.arange(8).reshape(2, 2, 2))
    plan = ol.plan(model, mesh, torch.randn(1, 64), memory=state_bytes(model) / 7)
    assert R not in plan.parameters["0.weight"]


def test_planning_changes_nothing():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
            self.seen, self.table, self.last = [], torch.zeros(4), None

        def forward(self, x):
            self.last = self.layers(x.mul_(2) + torch.rand(4))
            self.seen.append(self.table.add_(1))
            return self.last

    model, x = Stateful(), torch.randn(8, 4)
    before, parameters = copy.deepcopy((model.state_dict(), x, torch.get_rng_state())), list(model.parameters())
    with ol.record() as log:
        ol.explain(model, x, plan=ol.plan(model, line(), x, speeds=quick_links()))
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert (model.seen, model.last, model.table.sum(), log.collectives) == ([], None, 0, [])
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("reads_values", [False, True])
def test_nothing_changes_however_it_is_reached(reads_values):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        cache: dict

    class Indirect(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
            self.listed, self.seen = [[self.a.weight]], collections.defaultdict(collections.deque)
            self.closure = lambda x, bias=self.b.bias: x + bias + outside

        def forward(self, batch):
            y = batch.cache["y"] = self.closure(self.b(batch.x.mul_(2)) @ self.listed[0][0]) * random.random()
            self.seen["y"].append(y)
            return y.sum() * (y.sum().item() if reads_values else 1)

    leaf = torch.ones(4, requires_grad=True)
    model, batch, outside, state = Indirect(), Batch(torch.ones(8, 4), {}), leaf.exp(), random.getstate()
    ol.explain(model, batch, plan=ol.plan(model, line(), batch, speeds=quick_links()))
    assert all(p.grad is None and p.requires_grad for p in (*model.parameters(), leaf))
    assert (batch.x.sum(), batch.cache, model.seen, random.getstate()) == (32, {}, {}, state)
    outside.sum().backward()
    torch.testing.assert_close(leaf.grad, outside)


def test_a_plan_depends_on_no_weight_and_no_seed():
    class Routed(Stack):
        def forward(self, x):
            y = self.blocks[0](x)
            return self.blocks[1](y[y[:, 0] > torch.rand(()) * random.random()])

    x, plans = torch.randn(64, 16), []
    for seed in range(2):
        torch.manual_seed(seed), random.seed(seed)
        plans.append(ol.plan(Routed(), line(), x, speeds=quick_links()))
    assert plans[0] == plans[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_inputs_of_checkpointed_blocks_are_counted(reentrant):
    class Checkpointed(Stack):
        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x.sum()

    model, x = Checkpointed(depth=3), torch.randn(1024, 16, requires_grad=True)
    assert ol.plan(model, line(1), x).prediction.memory == state_bytes(model) + 3 * x.nbytes


def test_backward_starts_from_a_tensor_inside_a_returned_object():
    class Policy(Block):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0, validate_args=False)

    plan = ol.plan(Policy(16), line(), torch.randn(4096, 16))
    assert [(c.op, c.nbytes) for c in plan.prediction.collectives] == [("all_reduce", state_bytes(Block(16)) // 4)]


def test_a_second_reader_pays_for_its_own_copy():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.left, self.right = (nn.Linear(8, 8, bias=False) for _ in range(3))

        def forward(self, x):
            y = self.first(x).relu()
            return (self.left(y) + self.right(y)).sum()

    model, x = Forked(), torch.randn(4096, 8)
    assert least_memory(model, line(), x) <= ol.plan(model, line(), x).prediction.memory


def test_the_iterations_of_a_loop_are_solved_once(monkeypatch):
    class Recurrent(Block):
        def forward(self, x):
            h = x[0]
            for row in x:
                h = (super().forward(h) + self.norm(row)).tanh()
            return h

    sizes, solve = [], Ilp.fastest
    monkeypatch.setattr(Ilp, "fastest", lambda self, cap: sizes.append(len(self.seconds)) or solve(self, cap))
    for turns in (8, 20):
        ol.plan(Recurrent(16), line(), torch.randn(turns, 4, 16))
    assert len(sizes) == 2 and len(set(sizes)) == 1


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_that_branches_on_its_values_is_planned(device):
    class Branching(Stack):
        def forward(self, x):
            y = self.blocks[0](x)
            return self.blocks[1](y[y[:, 0] > 0] if y.abs().sum() > 0 else y)

    with torch.device(device):
        model = Branching()
    assert ol.plan(model, line(), torch.randn(8, 16)).parameters.keys() == dict(model.named_parameters()).keys()


def test_inputs_have_their_arguments_names():
    class Nested(Block):
        def forward(self, batch, scale, *more):
            return super().forward(batch["pair"][1] + more[0]) * scale

    x = torch.randn(4, 16)
    plan = ol.plan(Nested(16), line(), ({"pair": [None, x]}, torch.tensor(2.0), x + 1))
    assert list(plan.inputs) == ["batch.pair.1", "2"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": torch.relu}, "takes an nn.Module"),
        ({"model": nn.LazyLinear(3)}, "weight has no shape yet"),
        ({"model": torch.compile(nn.ReLU(), backend="eager")}, "compiled or scripted"),
        ({"mesh": 2}, "expected a ProcessMesh"),
        ({"memory": "16GB"}, "Give a number of bytes"),
        ({"memory": -5}, "least memory"),
        ({"args": ()}, "failed on the example, with TypeError"),
        ({"args": torch.zeros(2, 3)}, "failed on the example"),
        ({"kwargs": [1]}, "Give a dict"),
        ({"speeds": {"flops": 1}}, "Give an ol.Speeds"),
        ({"speeds": ol.Speeds(latency={"dp": 1.0})}, r"Give one for each of \['tp'\]"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ol.OarlockError, match=message):
        ol.plan(**{"model": Block(16), "mesh": line(), "args": torch.zeros(2, 16)} | change)


def test_a_sparse_table_is_not_touched():
    table = ol.sparse.Table(4)
    with pytest.raises(ol.PlanError, match="reads a sparse table"):
        ol.plan(nn.Sequential(ol.sparse.Embedding(table), nn.Linear(4, 4)), line(), torch.tensor([1, 2]))
    assert len(table) == 0


@pytest.mark.parametrize("seed", range(12))
def test_the_ilp_finds_what_trying_everything_finds(seed):
    rng, strategies = np.random.default_rng(seed), [3, 2, 4, 3, 3]

    def edge():
        source, *readers = rng.integers(5, size=rng.integers(2, 5))
        tables = [
            Reader(r, rng.integers(3, size=strategies[r]), rng.random((2, 3)), rng.random() < 0.7) for r in readers
        ]
        return Edge(source, rng.integers(2, size=strategies[source]), *rng.random((2, 2, 3)), tables)

    ilp = Ilp(*([rng.random(n) for n in strategies] for _ in range(2)), [edge() for _ in range(5)])
    costs = np.array([ilp.cost(list(picks)) for picks in itertools.product(*map(range, strategies))])
    least = costs[:, 1].min()
    assert ilp.cost(ilp.smallest())[1] == pytest.approx(least, rel=1e-4)
    assert ilp.fastest(least * 0.99) is None
    for cap in (np.inf, *np.quantile(costs[:, 1], [0.05, 0.4])):
        seconds, memory = ilp.cost(ilp.fastest(cap))
        assert memory <= cap * (1 + 1e-6) and seconds == pytest.approx(costs[costs[:, 1] <= cap, 0].min(), rel=5e-3)
