"""Ranks that disagree get an error that names the line, and ranks that agree get none."""

import contextlib
import copy
import dataclasses
import gc
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oarlock as ol
from oarlock.tensor.dispatch import totals
from tests.oracle import assert_same, job_mesh, seeded

PLAN = {"0.*": {"tp": ol.Shard(0)}, "2.weight": {"tp": ol.Shard(1)}}
BATCHES = [seeded(4, 3, seed=seed) for seed in range(4)]
PLAIN, NUMBERS, CALLS = "a plain tensor that differs.*shard_dataloader", "the numbers", "same calls"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2)).double()


def split(tensor, dim=0):
    return ol.shard_tensor(tensor, job_mesh(), {"tp": ol.Shard(dim)})


def is_odd():
    return ol.rank() % 2


def own():
    return BATCHES[is_odd()]


@contextlib.contextmanager
def caught(*patterns, error=ol.CommError):
    """The job must stay usable."""
    with pytest.raises(error, match="(?s)" + ".*".join(patterns)):
        yield
    assert split(torch.ones(4)).sum().item() == 4


def step(model, optimizer, x):
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    optimizer.step()
    return loss.detach()


@pytest.mark.ranks(2, 3, 4)
def test_the_error_names_the_first_line_that_differed():
    x = split(BATCHES[0])
    with caught(r"test_fingerprints.py:\d+\n    shifted = x \+ own\(\)", PLAIN):
        shifted = x + own()
        shifted.tanh().sum()
    with caught(r"scaled = x \*", r"numbers \[-1\] on rank \d, and \[-2\] on rank \d"):
        scaled = x * (-1 - is_odd())
        scaled.tolist()
    with caught(r"rank \d: square at.*rank \d: abs at", CALLS):
        (x.abs() if is_odd() else x.square()).sum()


@pytest.mark.ranks(2)
def test_every_way_for_an_operand_to_differ():
    def write(change):
        change(x := split(BATCHES[0]))
        return x

    x, rank, large = split(BATCHES[0]), ol.rank(), torch.zeros(5 << 20)
    ids = ol.shard_tensor(torch.arange(4), job_mesh(), [ol.Shard(0)])
    large[ids].sum()
    large.numpy()[:] = rank  # a write that torch does not count
    joined = [ol.from_local(own(), job_mesh(), [ol.Shard(0)]) for _ in range(2)]
    mistakes = [
        lambda: x.add(1, alpha=np.float32(rank)),
        lambda: x[:, rank : rank + 1],
        lambda: x.unbind(1)[rank],
        lambda: x + own().T.contiguous().T,
        lambda: x + own()[0].expand(4, 3),
        lambda: large[ids],
        lambda: joined[rank],
        lambda: ol.reshard(own(), job_mesh(), [ol.Shard(0)]),
        lambda: ol.reshard(x * rank, job_mesh(), [ol.Shard(1)]),
        lambda: copy.deepcopy(x * rank),
        lambda: torch._foreach_mul([x, x], [1.0, float(rank)])[1],
        lambda: write(lambda t: t.data[:, 0].mul_(rank)),
        lambda: write(lambda t: rank and t.zero_()),
        lambda: write(lambda t: torch.add(x, rank, out=t)),
        lambda: write(lambda t: torch._foreach_add_([t], rank)),
        lambda: write(lambda t: setattr(t, "data", own())),
    ]
    for mistake in mistakes:
        with caught("first differed"):
            mistake().full_tensor()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("plan", [PLAN, {}], ids=["split", "replicated"])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_nothing_is_stepped_on_after_ranks_part(plan, stage):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor

    model, twin = ol.shard_layer(network(), job_mesh(), plan), network()
    optimizer, twins = (torch.optim.AdamW(m.parameters(), 0.1) for m in (model, twin))
    if stage:
        ol.shard_optimizer(optimizer, stage, "tp")
    for x in BATCHES:
        step(model, optimizer, x), step(twin, twins, x)
    with caught(r"model\(x\).square", PLAIN):
        step(model, optimizer, Batch(own()).x)
    optimizer.param_groups[0]["lr"] /= 1 + ol.rank()
    with caught(r"optimizer.step\(\)", r"numbers \[0.1,.*\[0.05,", "scheduler"):
        step(model, optimizer, BATCHES[0])
    optimizer.param_groups[0]["lr"] = 0.1
    with caught("first differed"):
        model(BATCHES[0]).sum().backward()
        if ol.rank() == 0:
            model[2].bias.grad.clamp_(-0.1, 0.1)
        optimizer.step()
    step(model, optimizer, BATCHES[0]), step(twin, twins, BATCHES[0])
    assert_same(list(model.parameters()), list(twin.parameters()))


@pytest.mark.ranks(2)
def test_a_batch_that_one_rank_skips_is_caught():
    model = ol.shard_layer(network(), job_mesh())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with caught("first differed", "skipped"):
        for number, x in enumerate([split(x) for x in BATCHES]):
            with contextlib.suppress(torch.OutOfMemoryError):
                if (number, ol.rank()) == (1, 1):
                    raise torch.OutOfMemoryError
                step(model, optimizer, x)


@pytest.mark.ranks(2)
def test_threads_that_share_a_model_get_their_own_answer_or_an_error():
    model, outcomes = ol.shard_layer(network(), job_mesh(), PLAN), {}

    @torch.no_grad()
    def serve(number):
        try:
            outcomes[number] = model(BATCHES[number]).full_tensor()
        except ol.CommError as error:
            outcomes[number] = str(error)

    for number in (ol.rank(), 1 - ol.rank(), 2):
        (thread := threading.Thread(target=serve, args=[number])).start()
        thread.join()
    assert "threads" in outcomes[0] and "threads" in outcomes[1]
    assert_same(outcomes[2], network()(BATCHES[2]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("has_torch_group", [False, True])
def test_gradients_that_differ_are_caught_however_backward_starts(has_torch_group):
    def total_in_plain_tensor(model):
        total = torch.zeros(2, dtype=torch.float64)
        loss, (first, second) = model(own()).sum(), (total[0], total[1])
        with mock.patch.object(totals, "dist", mock.Mock(is_initialized=lambda: has_torch_group)):
            first.add_(model(BATCHES[0]).sum().detach())
            second.add_(loss)
        assert ol.is_dist(total) == has_torch_group
        total.sum().backward()

    def noisy_hook(model):
        (out := model(BATCHES[0])).register_hook(lambda grad: grad + own()[:, :2])
        out.sum().backward()

    def own_use_of_a_parameter(model):
        (model[2].bias.to_local() * ol.rank()).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    mistakes = {
        "first differed": [
            total_in_plain_tensor,
            noisy_hook,
            lambda model: model(BATCHES[0]).backward(own()[:, :2]),
            lambda model: model(own()).full_tensor().sum().backward(),
        ],
        "grad_placements": [
            own_use_of_a_parameter,
            lambda model: (model(BATCHES[0]).to_local() * ol.rank()).sum().backward(),
            lambda model: model(split(BATCHES[0])).full_tensor()[ol.rank()].sum().backward(),
        ],
    }
    for pattern, functions in mistakes.items():
        for mistake in functions:
            with caught(pattern):
                mistake(ol.shard_layer(network(), job_mesh()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("plan", [PLAN, {}], ids=["split", "replicated"])
def test_a_static_step_is_checked_at_each_replay(plan):
    model, twin = ol.shard_layer(network(), job_mesh(), plan), network()
    optimizer, twins = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, twin))
    static, forward = ol.to_static(lambda x: step(model, optimizer, x.tanh())), ol.to_static(model)
    for x in BATCHES:
        assert_same(static(x), step(twin, twins, x.tanh()))
    with caught(r"static\(own\(\)\)", PLAIN):
        static(own())
    with caught(PLAIN):
        forward(own()).sum().backward()
    optimizer.param_groups[0]["lr"] /= 1 + ol.rank()
    with caught(NUMBERS):
        static(BATCHES[0])
    assert_same(list(model.parameters()), list(twin.parameters()))


@pytest.mark.ranks(2)
def test_a_static_function_may_take_own_values_that_it_makes_alike():
    x = split(BATCHES[0])

    @ol.to_static
    def total(part):
        summed = part.clone()
        ol.all_reduce(summed.view(-1))
        return (x * summed).sum(), part * 2

    for _ in range(2):
        assert_same(total(own()), ((BATCHES[0] * (BATCHES[0] + BATCHES[1])).sum(), own() * 2))


@pytest.mark.ranks(2)
def test_shards_that_were_made_differently_are_not_saved(tmp_path):
    state = {"w": split(BATCHES[0]) * (1 + ol.rank())}
    for save in (ol.save_state_dict, ol.save_pretrained):
        with caught("w, on ranks", r"state = \{", NUMBERS, error=ol.CheckpointError):
            save(state, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(2, 4)
def test_what_one_rank_does_alone_changes_no_fingerprint():
    model, twin = ol.shard_layer(network(), job_mesh(), {"0.*": {"tp": ol.Shard(0)}}), network()
    whole = ol.shard_layer(network(), job_mesh())
    optimizers = [torch.optim.Adam(m.parameters(), 0.1) for m in (model, twin, whole)]
    for x in BATCHES:
        loss, want, _ = (step(m, optimizer, x) for m, optimizer in zip((model, twin, whole), optimizers, strict=True))
        if ol.rank() == 0:
            assert (loss.float().cpu() * 2).item() == pytest.approx(2 * want.item())
            for p in (*model.parameters(), *whole.parameters()):
                assert repr(p) and p.detach().data.to_local().isfinite().all() and p.grad.to_local().isfinite().all()
            with torch.no_grad():
                assert_same(whole(own() + 1), twin(own() + 1))
            gc.collect(0)
        assert_same(loss + 1, want + 1)
    assert_same(list(model.parameters()), list(twin.parameters()))


@pytest.mark.ranks(2)
def test_values_that_a_call_does_not_read_may_differ():
    x, junk = split(seeded(2, 3, 3)), seeded(2, 3, 3, seed=ol.rank())
    want = seeded(2, 3, 3)
    assert_same(torch.baddbmm(junk, x, x, beta=0), want @ want)
    assert_same(x.type_as(junk).view_as(junk).to(junk), want)
    assert_same(junk.clone().add_(x), junk + want)
    assert_same(F.pad(x, (0, 1), value=float("nan")), F.pad(want, (0, 1), value=float("nan")))
    assert_same(x.mul_(ol.rank()).copy_(want), want)


@pytest.mark.ranks(4)
def test_replicas_on_sub_meshes_must_take_the_same_step():
    mesh = job_mesh()
    x, replicas = BATCHES[ol.rank() // 2], [ol.new_group([0, 2]), ol.new_group([1, 3])][is_odd()]
    model, twin = ol.shard_layer(network(), mesh["tp"], PLAN), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with caught("no gradient crosses", "whole mesh"):
        step(model, optimizer, x)
    for p in model.parameters():
        ol.all_reduce(p.grad.to_local(), ol.ReduceOp.AVG, group=replicas)
    optimizer.step()
    step(twin, torch.optim.SGD(twin.parameters(), 0.1), torch.cat(BATCHES[:2]))
    assert_same(list(model.parameters()), list(twin.parameters()))


@pytest.mark.ranks(2)
def test_a_plain_parameter_beside_a_smaller_mesh_is_refused():
    x, weight = ol.shard_tensor(BATCHES[0], ol.ProcessMesh([0]), [ol.Replicate()]), seeded(3).requires_grad_()
    with caught("ranks outside", error=ol.UnsupportedError):
        x * weight
    assert (x * weight.detach()).shape == x.shape


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_gradients_that_one_rank_dropped(stage):
    def two_passes(between):
        model = ol.shard_layer(network(), job_mesh())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = ol.shard_optimizer(optimizer, stage, "tp") if stage else optimizer
        for _ in range(2):
            between(optimizer)
            model(split(BATCHES[0])).sum().backward()
        return model, optimizer

    with caught(CALLS):
        two_passes(lambda optimizer: is_odd() or optimizer.zero_grad())[1].step()
    if stage:
        with caught():
            two_passes(lambda optimizer: is_odd() or optimizer.zero_grad())[0][0].weight.grad.norm().item()
    # Dropping them twice is dropping them once.
    model, optimizer = two_passes(lambda optimizer: [optimizer.zero_grad() for _ in range(1 + is_odd())])
    optimizer.step()
    (plain := network())(BATCHES[0]).sum().backward()
    assert_same(model[0].weight, plain[0].weight - 0.1 * plain[0].weight.grad)


@pytest.mark.ranks(2)
def test_grad_modes_step_counts_and_arrays_that_differ():
    model = ol.shard_layer(network(), job_mesh())
    out = model(split(BATCHES[0]))
    with caught("tripled = out", CALLS):
        with torch.set_grad_enabled(not is_odd()):
            tripled = out * 3
        (out + tripled).sum().backward()
    step(model, optimizer := torch.optim.Adam(model.parameters()), split(BATCHES[0]))
    optimizer.state[model[0].bias]["step"] += is_odd()
    with caught("optimizer.step"):
        step(model, optimizer, split(BATCHES[0]))
    model[2].bias.detach().numpy()[:] = ol.rank()
    with caught(r"numpy\(\)\[:\] = ol.rank", PLAIN):
        model(split(BATCHES[0])).sum().item()
