"""A run that is saved, and resumed in any other way, gives the losses of one that never stopped."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import oarlock as ol
from tests.checkpoint.common import PLAN, alone, assert_same_state, network, refused, train, whole
from tests.comm.jobs import succeed_by_hand


def build(shape=None, stage=0, seed=0, kind=torch.optim.AdamW, meta=False, dropout=0.3):
    with torch.device("meta") if meta else contextlib.nullcontext():
        model = network(dropout, seed)
    if shape is not None:
        ol.shard_layer(model, ol.init_mesh(dp=shape[0], tp=shape[1]), PLAN)
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    optimizer = kind(groups, lr=0.05)
    optimizer = ol.shard_optimizer(optimizer, stage) if stage else optimizer
    return model, optimizer, lr_scheduler.MultiStepLR(optimizer, [1 + seed, 3, 3], 0.5)


def state_of(model, optimizer, scheduler):
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "random": torch.default_generator}


def load_by_dicts(model, optimizer, scheduler, path, **options):
    dicts = {"optimizer": optimizer.state_dict(), "model": model.state_dict(), "scheduler": scheduler.state_dict()}
    ol.load_state_dict(dicts | {"random": torch.default_generator}, path, **options)
    optimizer.load_state_dict(dicts["optimizer"])
    scheduler.load_state_dict(dicts["scheduler"])


def load_directly(model, optimizer, scheduler, path, **options):
    ol.load_state_dict(state_of(model, optimizer, scheduler), path, **options)


@pytest.mark.ranks(4)
def test_across_meshes_stages_and_world_sizes(world, tmp_path):
    ways = [((2, 2), 3), ((1, 4), 0), ((4, 1), 1), (None, 0), ((2, 2), 2), ((4, 1), 3), ((2, 2), 0)]
    model, optimizer, scheduler = build()
    want = train(model, optimizer, range(len(ways) + 1), scheduler)
    got = []
    for step, (shape, stage) in enumerate(ways):
        model, optimizer, scheduler = run = build(shape, stage, seed=step, meta=step > 3)
        if step:
            load = load_by_dicts if step % 2 else load_directly
            load(*run, tmp_path, group=None if shape else alone())
            for parameter in model.parameters() if shape else ():
                layout = optimizer.state_layout(parameter) if stage else parameter._spec.layout
                assert optimizer.state[parameter]["exp_avg"]._spec.layout == layout
        with ol.exact_rng():
            got += train(model, optimizer, [step], scheduler)
        ol.save_state_dict(state_of(*run), tmp_path)
    assert got == pytest.approx(want[:-1], rel=1e-10)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["Adam", "SGD", "Adagrad", "RMSprop", "Adafactor"])
def test_resuming_is_exact_with_dropout(world, tmp_path, name):
    def kind(groups, lr):
        return getattr(torch.optim, name)(
            groups, lr, **{"SGD": {"momentum": 0.9}, "Adam": {"fused": True}}.get(name, {})
        )

    model, optimizer, scheduler = run = build((1, 2), kind=kind)
    train(model, optimizer, range(2), scheduler)
    ol.save_state_dict(state_of(*run), tmp_path)
    want = train(model, optimizer, range(2, 5), scheduler)
    for load, (model, optimizer, scheduler) in ((load_by_dicts, build((1, 2), 0, 5, kind)), (load_directly, run)):
        load(model, optimizer, scheduler, tmp_path)
        assert train(model, optimizer, range(2, 5), scheduler) == want


def test_going_back_to_before_the_first_step_drops_the_moments(tmp_path):
    model, optimizer, scheduler = run = build()
    ol.save_state_dict(state_of(*run), tmp_path)
    want = train(model, optimizer, range(3), scheduler)
    load_by_dicts(*run, tmp_path)
    assert not optimizer.state and train(model, optimizer, range(3), scheduler) == want


@pytest.mark.ranks(2)
def test_a_fresh_optimizer_is_told_from_others_like_it_or_refused(world, tmp_path):
    model, optimizer, _ = run = build((1, 2))
    train(model, optimizer, range(1))
    ol.save_state_dict(state_of(*run), tmp_path)
    plain, split = build(), build((1, 2))
    with refused("several optimizers with different layouts"):
        ol.load_state_dict({"optimizer": split[1].state_dict()}, tmp_path)
    for model, optimizer, scheduler in (plain, split):
        load_by_dicts(model, optimizer, scheduler, tmp_path)
        for parameter, saved in zip(model.parameters(), run[0].parameters(), strict=True):
            moment = optimizer.state[parameter]["exp_avg"]
            assert ol.is_dist(moment) == ol.is_dist(parameter)
            assert torch.equal(whole(moment), whole(run[1].state[saved]["exp_avg"]))


def test_another_model_or_optimizer_is_refused(tmp_path):
    model, optimizer, _ = run = build()
    train(model, optimizer, range(1))
    ol.save_state_dict(state_of(*run), tmp_path)
    wide = network(hidden=12)
    cases = {
        r"groups of \[4\] parameters, and was saved with groups of \[2, 2\]": torch.optim.AdamW(model.parameters()),
        "no key optimizer.param_groups.0.momentum": build(kind=torch.optim.SGD)[1],
        r"optimizer.state.0.exp_avg is saved as float64\[11, 6\]": torch.optim.AdamW(
            [{"params": [p for p in wide.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
        ),
        "is on the meta device. Load the model too": build(meta=True)[1],
    }
    for message, other in cases.items():
        for given in (other, other.state_dict()):
            with refused(message):
                ol.load_state_dict({"optimizer": given}, tmp_path)
        assert not other.state
    with refused("has model.3.weight and 1 more, which the module lacks"):
        ol.load_state_dict({"model": network()[:1]}, tmp_path)


class Counting(nn.Linear):
    seen = torch.zeros(0)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_a_module_gets_its_extra_state(tmp_path):
    saved, fresh = Counting(2, 2), Counting(2, 2)
    saved.seen = torch.arange(3.0)
    ol.save_state_dict(saved, tmp_path)
    ol.load_state_dict(fresh, tmp_path)
    assert_same_state(fresh, saved)


def test_fully_shard(tmp_path):
    def rank(_):
        from torch.distributed.fsdp import fully_shard

        def sharded(device):
            with torch.device(device):
                model = fully_shard(network(), mesh=mesh)
            return model, torch.optim.AdamW(model.parameters(), 0.05)

        dist.init_process_group("gloo")
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        model, optimizer = sharded("cpu")
        train(model, optimizer, range(2))
        ol.save_state_dict({"model": model, "optimizer": optimizer}, tmp_path)
        want = train(model, optimizer, range(2, 4))
        plain = network(seed=1)
        for model, optimizer in (sharded("meta"), (plain, torch.optim.AdamW(plain.parameters()))):
            ol.load_state_dict({"model": model, "optimizer": optimizer}, tmp_path)
            assert train(model, optimizer, range(2, 4)) == pytest.approx(want, rel=1e-12)
        dist.destroy_process_group()

    succeed_by_hand(2, rank)


@pytest.mark.ranks(2)
def test_adagrad_may_be_sharded_before_its_model_has_values(world, tmp_path):
    kind = functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1)
    reference, plain, _ = build(kind=kind, dropout=0.0)
    ol.save_state_dict(reference, tmp_path)
    want = train(reference, plain, range(3))
    for stage in (1, 3):
        model, optimizer, _ = build((2, 1), stage, kind=kind, meta=True, dropout=0.0)
        ol.load_state_dict(model, tmp_path)
        torch.testing.assert_close(train(model, optimizer, range(3)), want)


def test_an_optimizer_that_was_not_handed_its_dict_refuses_to_step(tmp_path):
    model, optimizer, scheduler = build()
    train(model, optimizer, range(2), scheduler)
    ol.save_state_dict({"optimizer": optimizer}, tmp_path)
    optimizer.param_groups[0]["lr"] = 0.5
    fresh, other = build(), build()
    for run in (fresh, (model, optimizer)):
        ol.load_state_dict({"optimizer": run[1].state_dict()}, tmp_path)
        with refused("optimizer was loaded into a copy"):
            train(*run[:2], range(1))
    fresh = build()
    ol.load_state_dict(state := {"optimizer": fresh[1].state_dict()}, tmp_path)
    fresh[1].load_state_dict(state["optimizer"])
    for run in (fresh, other):
        train(*run[:2], range(1))


SCHEDULERS = [
    lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.1),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 10),
    lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 4)], [3]
    ),
]


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_schedulers_dict_reaches_that_scheduler_alone(tmp_path, schedule):
    def start():
        optimizer = torch.optim.Adam((model := network()).parameters())
        return model, optimizer, schedule(optimizer)

    first, second, twin = start(), start(), start()
    train(*first[:2], range(2), first[2])
    ol.save_state_dict(state_of(*first), tmp_path)
    ol.load_state_dict(state_of(*second[:2], second[2].state_dict()), tmp_path)
    assert train(*second[:2], range(2, 7), second[2]) == train(*first[:2], range(2, 7), first[2])
    assert twin[2].last_epoch == 0


def test_a_scaler_that_was_not_handed_its_dict_stops_the_step(tmp_path):
    ol.save_state_dict({"scaler": torch.amp.GradScaler("cpu", 8.0)}, tmp_path)
    scaler, (model, optimizer, _) = torch.amp.GradScaler("cpu"), build()
    ol.load_state_dict({"scaler": scaler.state_dict()}, tmp_path)
    with refused("scaler was loaded into a copy"):
        train(model, optimizer, range(1))
    ol.load_state_dict(state := {"scaler": scaler.state_dict()}, tmp_path)
    scaler.load_state_dict(state["scaler"])
    train(model, optimizer, range(1))
    assert scaler.get_scale() == 8


def test_no_optimizer_takes_the_state_of_another_kind(tmp_path):
    names = ["Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "SGD"]
    for saved in names:
        model = network()
        train(model, optimizer := getattr(torch.optim, saved)(model.parameters(), weight_decay=0.1), range(1))
        ol.save_state_dict(optimizer, tmp_path)
        for name in names:
            other = getattr(torch.optim, name)(model.parameters())
            # Adam with AdamW's settings is AdamW.
            fits = name == saved or (saved, name) == ("AdamW", "Adam")
            with contextlib.nullcontext() if fits else refused("kind of optimizer"):
                ol.load_state_dict(other, tmp_path)


@pytest.mark.ranks(2)
def test_a_module_that_adapts_what_it_loads_sees_its_old_state(world, tmp_path):
    def blend(module, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "gain") * 0.25 + module.weight.detach() * 0.75

    def rename(module, state, prefix, _):
        state[prefix + "gain"] = state.pop(prefix + "weight")

    def pair():
        old, new = network(), network(seed=1)
        old[0].register_state_dict_post_hook(rename)
        new[0].register_load_state_dict_pre_hook(blend)
        new[3].register_load_state_dict_pre_hook(lambda module, state, *_: state["3.bias"].add_(module.bias.detach()))
        for model in (old, new):
            model.append(torch.ao.quantization.PerChannelMinMaxObserver())
        old[4](torch.arange(6.0).view(3, 2))
        return old, new

    old, want = pair()
    want.load_state_dict(copy.deepcopy(old.state_dict()))
    old, new = (ol.shard_layer(model, ol.init_mesh(tp=2), PLAN) for model in pair())
    ol.save_state_dict(old, tmp_path)
    ol.load_state_dict(new, tmp_path)
    assert_same_state(new, want)


@pytest.mark.ranks(2)
def test_sparse_momentum_and_buffers(world, tmp_path):
    def start(size):
        rows = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=True)
        rows.register_buffer("coo", (torch.eye(3) * (torch.arange(3) < size)).to_sparse())
        rows.register_buffer("csr", rows.coo.to_sparse_csr())
        return {"rows": rows, "optimizer": torch.optim.SGD(rows.parameters(), 0.5, momentum=0.5)}

    def step(rows, optimizer):
        optimizer.zero_grad()
        rows(torch.tensor([1, 3, 1])).square().sum().backward()
        optimizer.step()
        return rows.weight, rows.coo.to_dense(), rows.csr.to_dense()

    step(**(saved := start(3)))
    ol.save_state_dict(saved, tmp_path)
    ol.load_state_dict(loaded := start(1), tmp_path)
    torch.testing.assert_close(step(**loaded), step(**saved))


def test_an_object_gets_all_that_it_saved(tmp_path):
    class Trainer:
        def __init__(self, model, names):
            self.model, self.averages = model, {name: torch.rand(2) for name in names}

        def state_dict(self):
            return {"model": self.model.state_dict(), "averages": self.averages}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"])
            self.averages = state["averages"]

    ol.save_state_dict({"trainer": (saved := Trainer(network(), "ab"))}, tmp_path)
    ol.load_state_dict({"trainer": (loaded := Trainer(network(seed=1), "a"))}, tmp_path)
    torch.testing.assert_close(loaded.averages, saved.averages, rtol=0, atol=0)
    shorter = Trainer(network(seed=1)[:1], "ab")
    with refused("has trainer.model.3.weight and 1 more, which the module lacks"):
        ol.load_state_dict({"trainer": shorter}, tmp_path)
    assert_same_state(shorter.model, network(seed=1)[:1])


@pytest.mark.ranks(2)
def test_a_rate_that_is_a_tensor_is_resumed_and_gathers_no_state(world, tmp_path):
    for optimizer in (torch.optim.SGD, torch.optim.Adam):

        def kind(groups, lr, optimizer=optimizer):
            return optimizer(groups, lr=torch.tensor(lr, dtype=torch.float64))

        model, plain, scheduler = run = build(kind=kind, dropout=0.0)
        train(model, plain, range(2), scheduler)
        ol.save_state_dict(state_of(*run), tmp_path)
        resumed = build((2, 1), 3, kind=kind, dropout=0.0)
        ol.load_state_dict(state_of(*resumed), tmp_path)
        with ol.record() as log:
            got = train(*resumed[:2], range(2, 5), resumed[2])
        torch.testing.assert_close(got, train(model, plain, range(2, 5), scheduler))
        assert not log.fallbacks


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_a_state_dict_from_before_sharding_is_saved_and_loaded_as_the_model(world, tmp_path, stage):
    def start(seed):
        state = (model := network(seed=seed)).state_dict()
        optimizer = torch.optim.SGD(ol.shard_layer(model, ol.init_mesh(dp=2, tp=1), PLAN).parameters(), 0.1)
        return state, model, ol.shard_optimizer(optimizer, stage) if stage else optimizer

    train(want := network(), torch.optim.SGD(want.parameters(), 0.1), range(2))
    state, *run = start(0)
    train(*run, range(2))
    ol.save_state_dict(state, tmp_path)
    state, model, _ = start(1)
    ol.load_state_dict(state, tmp_path)
    torch.testing.assert_close([whole(p) for p in model.parameters()], list(want.parameters()))
