"""Whole mixtures: with other kinds of parallelism, written by hand, saved and loaded, and in dry runs."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import oarlock as ol
from oarlock.errors import MeshError
from oarlock.parallel.experts import stacks_of
from oarlock.static.errors import TraceError
from tests.oracle import assert_same, traffic
from tests.parallel.auto.common import CLOSE, assert_trains_alike, gradients, held, stirred, train
from tests.parallel.zero.test_memory import Allocations, lets_go_at_once

slow = pytest.mark.slow


def mixtral(**sizes):
    from tests.parallel.auto import tiny

    torch.manual_seed(0)
    config = tiny.config_of("mixtral", output_router_logits=True, router_aux_loss_coef=0.5, **sizes)
    return stirred(tiny.hf.MixtralForCausalLM(config))


def text(rows=4, length=8):
    from tests.parallel.auto import tiny

    return tiny.text(rows, length)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["dp", "ep", pytest.param("cp", marks=slow), pytest.param("tp", marks=slow)])
@pytest.mark.parametrize("is_padded", [False, True])
def test_the_balancing_loss_is_one_processs(name, is_padded):
    plain, batch = mixtral(num_hidden_layers=1), text(3)
    batch = batch if is_padded else {"input_ids": batch["input_ids"]}
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(**{name: 2}))
    with ol.record() as log:
        losses = [each(**batch).aux_loss for each in (model, plain)]
        for loss in losses:
            loss.backward()
    assert_same((losses[0], gradients(model)), (losses[1].detach(), gradients(plain)), **CLOSE)
    assert not log.fallbacks


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("names", "zero", "share"),
    [
        ("dp ep", 3, 1 / 4),
        pytest.param("ep tp", 1, 1 / 4, marks=slow),
        pytest.param("dp ep", 0, 1 / 2, marks=slow),
        pytest.param("dp ep", 1, 1 / 2, marks=slow),
        pytest.param("ep dp", 2, 1 / 2, marks=slow),
        pytest.param("tp ep", 3, 1 / 4, marks=slow),
        pytest.param("ep cp", 3, 1 / 4, marks=slow),
        pytest.param("cp ep", 0, 1 / 2, marks=slow),
        pytest.param("dp_replicate ep", 3, 1 / 2, marks=slow),
        pytest.param("dp tp", 3, 1 / 4, marks=slow),
    ],
)
def test_two_kinds_of_parallelism(names, zero, share):
    with ol.record() as log:
        model = assert_trains_alike(mixtral(), text(), ol.init_mesh(**dict.fromkeys(names.split(), 2)), zero=zero)
    assert held(stacks_of(model)) == share and not log.fallbacks


@slow
@pytest.mark.ranks(4)
def test_experts_in_a_pipeline():
    plain, batches = mixtral(), [text(2), text(3, 5), text(4)]
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(pp=2, ep=2), example=batches[0])
    got, want = (ol.forward_backward(lambda batch, m=m: m(**batch).loss, batches) for m in (model, plain))
    assert [loss.item() for loss in got] == pytest.approx([loss.item() for loss in want], rel=1e-5)
    ours = {name: p.grad for name, p in model.named_parameters()}
    assert_same(ours, {name: plain.get_parameter(name).grad for name in ours}, **CLOSE)


@slow
@pytest.mark.ranks(3)
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_a_rank_with_no_expert_trains_and_generates(zero):
    plain = mixtral()
    model = assert_trains_alike(plain, text(), ol.init_mesh(ep=3), zero=zero)
    assert held(stacks_of(model)) == [0.5, 0.5, 0][ol.rank()]
    for rows in (1, 3):
        prompt = {"input_ids": text(rows)["input_ids"][:, :4], "max_new_tokens": 3, "do_sample": False}
        model.config.output_router_logits = plain.config.output_router_logits = False
        assert_same(model.eval().generate(**prompt), plain.eval().generate(**prompt))


@slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    plain = mixtral()
    plain.config.output_router_logits = plain.config.use_cache = False
    plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(plain, text(), ol.init_mesh(ep=2), zero=3)


@slow
@pytest.mark.ranks(2)
def test_adapters_on_the_experts():
    import peft

    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    plain = stirred(peft.get_peft_model(mixtral(), config))
    with ol.record() as log:
        assert_trains_alike(plain, text(), ol.init_mesh(ep=2))
    assert "all_to_all" in traffic(log) and not log.fallbacks


@lets_go_at_once
@pytest.mark.ranks(2)
def test_zero_3_keeps_no_gathered_experts():
    model, batch = (
        ol.parallelize(mixtral(intermediate_size=512, num_local_experts=16), ol.init_mesh(dp=2), zero=3),
        text(2, 4),
    )
    layer = sum(stack.numel() * 4 for stack in stacks_of(model)) / 2
    model(**batch).loss.backward()
    with Allocations() as memory:
        loss = model(**batch).loss
    # At the peak there is one layer, and a buffer that its last stack arrived in.
    assert memory.live < 0.1 * layer and layer < memory.peak < 1.5 * layer
    loss.backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ep", pytest.param("dp", marks=slow)])
def test_a_dry_run_needs_no_values_and_counts_what_a_real_run_does(name):
    from oarlock.parallel.dry_run.run import DryRun, Example

    model, batch, saved = ol.parallelize(mixtral(), ol.init_mesh(**{name: 2})), text(8, 32), {}
    dry = DryRun(model, Example((), batch), concrete=False)
    dry.run()

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with ol.record() as log:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model(**batch).loss
        loss.backward()
    for parameter in model.parameters():
        saved.pop(parameter.to_local().untyped_storage().data_ptr(), None)
    sent = [collective.nbytes for collective in log.collectives if collective.op == "all_to_all"]
    predicted = [event.traffic.nbytes for event in dry.events if event.traffic.op == "all_to_all"]
    assert len(sent) == len(predicted) == (10 if name == "ep" else 0)
    # Routing is not even, but what one rank has too much, the other lacks.
    totals = torch.tensor([sum(sent), sum(storage.nbytes() for storage in saved.values())])
    ol.all_reduce(totals)
    assert totals[0] == 2 * sum(predicted)
    assert totals[1].item() == pytest.approx(2 * sum(each.nbytes for each in dry.saved if each.is_new), rel=0.05)


@slow
@pytest.mark.ranks(3)
def test_checkpoints_open_under_any_split(tmp_path):
    plain, batch = mixtral(), text()
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(ep=3), zero=1)
    other = ol.parallelize(mixtral(), ol.init_mesh(dp=3), zero=3)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in (plain, model, other)]
    train(plain, batch, steps=1, optimizer=optimizers[0])
    train(model, batch, steps=1, optimizer=optimizers[1])
    for step, (source, target) in enumerate([(1, 2), (2, 1)]):
        states = [{"model": (plain, model, other)[i], "optimizer": optimizers[i]} for i in (source, target)]
        ol.save_state_dict(states[0], tmp_path / str(step))
        ol.load_state_dict(states[1], tmp_path / str(step))
        want = train(plain, batch, steps=1, optimizer=optimizers[0])
        assert_same(train(states[1]["model"], batch, steps=1, optimizer=optimizers[target]), want, **CLOSE)


@slow
@pytest.mark.ranks(3)
def test_from_pretrained_and_save_pretrained(tmp_path):
    plain, batch = mixtral().eval(), text()
    if ol.rank() == 0:
        plain.save_pretrained(tmp_path / "theirs")
    ol.barrier()
    model = ol.from_pretrained(tmp_path / "theirs", ol.init_mesh(ep=3))
    assert held(stacks_of(model)) == [0.5, 0.5, 0][ol.rank()]
    assert_same(model(**batch).loss, plain(**batch).loss, **CLOSE)
    ol.save_pretrained(model, tmp_path / "ours")
    assert_same(type(plain).from_pretrained(tmp_path / "ours").state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_a_deep_copy_runs_on_its_own_weights():
    plain, batch = mixtral(num_hidden_layers=1), text()
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(ep=2))
    copied = copy.deepcopy(model)
    train(model, batch, steps=1)
    assert_same(copied(**batch).loss, plain(**batch).loss, **CLOSE)


@slow
@pytest.mark.ranks(2)
def test_a_static_program_follows_the_routing_but_cannot_hold_the_exchange():
    plain = mixtral(num_hidden_layers=1).model.layers[0].mlp
    plain.experts.config._experts_implementation = "batched_mm"
    static = ol.to_static(ol.parallelize(copy.deepcopy(plain), ol.init_mesh(dp=2)))
    for x in torch.randn(3, 4, 5, 32):
        assert_same(static(x), plain(x), **CLOSE)
    with pytest.raises(TraceError, match="move this line out of the static function"):
        ol.to_static(ol.parallelize(plain, ol.init_mesh(ep=2)))(x)


class Listed(nn.Module):
    """The usual mixture by hand, with a capacity, which makes each token's result depend on the others."""

    def __init__(self, capacity=4):
        super().__init__()
        self.router, self.capacity = nn.Linear(8, 4), capacity
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(4))

    def forward(self, x):
        gates, index = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, choice = (found[: self.capacity] for found in torch.where(index == number))
            if len(rows):
                out.index_add_(0, rows, expert(x[rows]) * gates[rows, choice, None])
        return out


class Stacked(nn.Module):
    def __init__(self, loops):
        super().__init__()
        self.router, self.num_experts, self.loops = nn.Linear(8, 4), 4, loops
        self.up, self.down = nn.Parameter(torch.randn(4, 8, 16) / 3), nn.Parameter(torch.randn(4, 16, 8) / 4)

    def forward(self, x):
        gates = self.router(x).softmax(-1)
        if self.loops:
            return sum(F.gelu(x @ self.up[e]) @ self.down[e] * gates[:, e, None] for e in range(4))
        return torch.einsum("etd,te->td", F.gelu(torch.einsum("td,edf->etf", x, self.up)) @ self.down, gates)


def _squares(model, x):
    return model(x).square().mean()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")
def test_a_list_of_experts_is_right_under_dp_and_refused_under_ep():
    torch.manual_seed(0)
    for zero in (0, 3):
        assert_trains_alike(Listed(), torch.randn(9, 8), ol.init_mesh(dp=2), _squares, zero=zero)
    with pytest.raises(MeshError, match=r"ep=2, but the experts in experts are separate modules.*to 'dp'"):
        ol.parallelize(Listed(), ol.init_mesh(ep=2))


def share_of_arithmetic(model, plain, *args, **kwargs):
    flops = []
    for each in (model, plain):
        with FlopCounterMode(display=False) as counter:
            each(*args, **kwargs)
        flops.append(counter.get_total_flops())
    return flops[0] / flops[1]


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")
@pytest.mark.parametrize("zero", [0, 3])
def test_ranks_share_the_rows_that_a_mixture_picks(zero):
    torch.manual_seed(0)
    plain, x = Listed(capacity=12), torch.randn(64, 8)
    recomputed = functools.partial(checkpoint, _squares, use_reentrant=False)
    model = assert_trains_alike(plain, x, ol.init_mesh(dp=2), recomputed if zero else _squares, zero=zero)
    assert share_of_arithmetic(model, plain, x) == share_of_arithmetic(copy.deepcopy(model), plain, x) == 0.5
    if zero == 0:
        pickled = pickle.dumps(model)
        assert b"oarlock." not in pickled
        assert_same(pickle.loads(pickled)(x), plain(x), **CLOSE)


@slow
@pytest.mark.ranks(2, 4)
def test_experts_that_declare_nothing_are_not_repeated():
    from tests.parallel.auto import tiny

    torch.manual_seed(0)
    plain, batch = stirred(tiny.causal_model("jetmoe")), text(4, 32)
    model = assert_trains_alike(plain, batch, ol.init_mesh(dp=2, cp=-1), zero=3)
    assert share_of_arithmetic(model, plain, **batch) < 1.1 / ol.world_size()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loops", [False, True])
def test_stacks_by_hand_are_split(loops):
    torch.manual_seed(0)
    model = assert_trains_alike(Stacked(loops), torch.randn(9, 8), ol.init_mesh(ep=2), _squares)
    assert model.up.placements == model.down.placements == [ol.Shard(int(loops))]


@pytest.mark.ranks(2)
def test_a_model_with_no_experts_is_refused():
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(4, 4))
    with pytest.raises(MeshError, match=r"ep=2, but the model has no experts.*Give those ranks to 'dp'"):
        ol.parallelize(model, ol.init_mesh(ep=2))
    assert not any(map(ol.is_dist, model.parameters()))
    ol.parallelize(model, ol.init_mesh(dp=2, ep=1))
