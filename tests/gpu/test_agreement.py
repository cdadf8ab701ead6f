"""Ranks that differ on a GPU get an error, and replicas that differ by rounding do not."""

import contextlib
import itertools
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oarlock as ol
from oarlock.comm.pairing import sketches
from oarlock.tensor.local import shard_of
from oarlock.tensor.resharding.grad_buckets import accumulating
from tests.comm.jobs import by_hand, here
from tests.gpu.common import kernels_of, nccl_calls, needs_standin, never_waiting, on_all_ranks, succeeds

DIFFERS = "got a plain tensor that differs"


def split_mlp(mesh):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), nn.LayerNorm(4)).to(ol.device())
    plan = {"0.*": {"tp": ol.Shard(0)}, "2.weight": {"tp": ol.Shard(1)}}
    return ol.shard_layer(model, mesh, plan if "tp" in mesh.dim_names else None)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.bool]
)
def test_a_sketch_tells_a_change_from_rounding(dtype):
    def agree(one, other):
        return sketches.are_close(*(sketches.sketch(t).tolist() for t in (one, other)), sketches.tolerance(dtype))

    for size in (7, 3000, (1 << 20) + 500):
        x = (torch.randn(size) * 9).clamp(min=0).to(ol.device(), dtype)
        x[0], x[-2], x[-1] = 0, 0, 1
        assert agree(x, x.clone()) and not agree(x, x.flip(0)) and not agree(x, x[:-1].roll(1))
        assert not agree(x, torch.cat([x[:-2], x[-2:].flip(0)])) or (dtype is torch.bfloat16 and size > 7)
        if x.is_floating_point():
            rounded = torch.where(torch.rand(size, device=x.device) < 0.1, x * (1 + torch.finfo(dtype).eps), x)
            assert agree(x, rounded)
            x[0] = rounded[0] = -torch.inf
            assert agree(x, rounded) and not agree(x, torch.cat([x[:1], x[1:].flip(0)]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("read", [lambda y: y.sum().item(), lambda y: y.full_tensor(), lambda y: y.tolist()])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_value_is_read_from_inputs_that_differ(read, mode):
    model = split_mlp(ol.init_mesh(tp=2))
    with mode(), pytest.raises(ol.CommError, match=f"There linear {DIFFERS}") as caught:
        read(model(torch.full((2, 4), 1.0 + ol.rank(), device=ol.device())))
    assert here() in str(caught.value)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dim", ["dp", "tp"])
def test_a_batch_that_differs_is_found_before_a_save_with_no_wait_in_the_step(dim, tmp_path):
    model = split_mlp(ol.init_mesh(**{dim: 2}))
    with pytest.raises(ol.OarlockError, match=DIFFERS):
        with never_waiting():
            for microbatch in range(3):
                model(torch.full((2, 4), 1.0 + ol.rank() * (microbatch == 2), device="cuda")).square().sum().backward()
        ol.save_state_dict(model, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.ranks(2)
def test_parts_that_should_be_copies_are_compared():
    mesh, own = ol.init_mesh(dp=2), torch.full((4,), float(ol.rank()), device=ol.device())
    with pytest.raises(ol.CommError, match=DIFFERS):
        ol.shard_tensor(own, mesh, [ol.Shard(0)]).sum().item()
    with pytest.raises(ol.CommError, match="replicated part differs"):
        ol.from_local(own, mesh, [ol.Replicate()]).tolist()
    pair = [ol.shard_tensor(torch.full_like(own, i), mesh, [ol.Shard(0)]) for i in range(2)]
    with pytest.raises(ol.CommError, match="first differed"):
        pair[ol.rank()].sum()
    leaf = pair[1].requires_grad_()
    with pytest.raises(ol.CommError, match=r"used the result of full_tensor\(\) differently"):
        (leaf.full_tensor() * own).sum().backward()
        leaf.grad.tolist()


def used_before(w, xs):
    assert [(w * x).sum().item() for x in xs] == [4, 8]
    return w * xs[ol.rank()]


def refilled(w, xs):
    (w * xs[0]).sum().item()
    ol.comm.group_of((0, 1)).scatter_into(xs[0], [xs[0].clone(), xs[1]], 0)
    return w * xs[0]


MIXES = {
    "results": lambda w, xs: [w * x for x in xs][ol.rank()],
    "reshards": lambda w, xs: [ol.reshard(x, w.process_mesh, w.placements) for x in xs][ol.rank()],
    "batches": lambda w, xs: list(ol.shard_dataloader(xs, w.process_mesh, device=ol.device()))[ol.rank()],
    "one more call": lambda w, xs: [w * x for x in xs[: ol.rank() + 1]][-1],
    "used before": used_before,
    "refilled": refilled,
}
READS = {
    "cpu": lambda y: y.cpu().sum().item(),
    "equal": lambda y: torch.equal(y, y),
    "copy": lambda y: torch.empty(4, device=y.device).copy_(y),
    "tracked": lambda y: y.requires_grad_().full_tensor(),
    "local": lambda y: y.sum().to_local(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", [*MIXES, *READS])
def test_shards_of_two_values_are_never_read_as_one(case):
    w = ol.shard_tensor(torch.ones(4, device=ol.device()), ol.init_mesh(dp=2), [ol.Shard(0)])
    xs = [torch.full((4,), float(n), device=ol.device()) for n in (1, 2)]
    with pytest.raises(ol.CommError, match="first differed"):
        READS[case](w * xs[ol.rank()]) if case in READS else MIXES[case](w, xs).sum().item()
    assert (w * xs[1]).sum().item() == 8


@needs_standin
@pytest.mark.ranks(2)
def test_a_table_that_every_layer_uses_is_sent_once():
    x, table = ol.shard_tensor(torch.ones(4).cuda(), ol.init_mesh(tp=2), [ol.Shard(0)]), torch.ones(4).cuda()
    nccl_calls()
    for _ in range(3):
        (x * table[:]).sum()
    assert [name for name, *_ in nccl_calls()] == ["allgather", "allreduce", "allreduce", "allreduce"]


@pytest.mark.ranks(2)
def test_one_rank_alone_may_compute_what_it_logs():
    weight = ol.shard_tensor(
        torch.ones(4, device=ol.device()), ol.init_mesh(dp=2), [ol.Replicate()], requires_grad=True
    )
    for step in range(3):
        with torch.no_grad():
            assert ol.rank() or (weight * torch.full((4,), 9.0, device="cuda")).sum().item() == 36
        (weight * torch.full((4,), float(step), device="cuda")).sum().backward()
    assert weight.grad.tolist() == [3] * 4


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "way", ["optimizer", "by hand", "accumulated", "plain loss", "both losses", "zero 1", "zero 2", "zero 3"]
)
def test_replicas_do_not_drift(way):
    mesh = ol.init_mesh(dp=-1, tp=2)
    model, x = split_mlp(mesh), torch.randn(4, 4).to(ol.device())
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    if way.startswith("zero"):
        optimizer = ol.shard_optimizer(optimizer, int(way[-1]))
    for _ in range(3):
        optimizer.zero_grad()
        if way == "both losses":
            model(x).sum().backward()
        y = model(ol.reshard(x, mesh, {"dp": ol.Shard(0)}))
        shard_of(y).register_hook(lambda grad: grad * (1 + ol.rank() * 2**-22))  # as atomic adds would
        with accumulating() if way == "accumulated" else contextlib.nullcontext():
            (y.full_tensor() if "loss" in way else y).mul(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if way == "by hand":
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= parameter.grad
        else:
            optimizer.step()
    for name, parameter in model.named_parameters():
        first, *others = on_all_ranks(parameter.full_tensor())
        assert all(torch.equal(first, other) for other in others), name


@pytest.mark.ranks(2)
def test_gradients_keep_their_owners_where_the_ranks_graphs_differ():
    mesh = ol.init_mesh(dp=2)
    pair = ol.shard_layer(nn.ParameterList([torch.ones(3, device=ol.device()) for _ in range(2)]), mesh)
    first, second = pair[0] * 1, pair[1] * 2
    deeper = second if ol.rank() else first
    deeper._local = deeper._local.clone().clone()
    (first + second).sum().backward()
    assert [p.grad.tolist() for p in pair] == [[1] * 3, [2] * 3]


@needs_standin
@pytest.mark.ranks(2)
def test_summed_gradients_are_not_sent_again():
    model = split_mlp(mesh := ol.init_mesh(dp=2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss = model(ol.reshard(torch.ones(4, 4, device=ol.device()), mesh, [ol.Shard(0)])).sum()
    with ol.record() as log:
        loss.backward()
        optimizer.step()
    assert [collective.op for collective in log.collectives] == ["all_reduce"]


@pytest.mark.ranks(2)
def test_a_save_takes_replicas_that_differ_by_rounding_and_no_others(tmp_path):
    mesh, value = ol.init_mesh(dp=2), torch.randn(50).to(ol.device())
    state = {"replicated": ol.shard_tensor(value, mesh, [ol.Replicate()]), "buffer": value.clone()}
    for tensor in (state["replicated"].to_local(), state["buffer"]):
        tensor.mul_(1 + ol.rank() * 2**-22)
    ol.save_state_dict(state, tmp_path)
    ol.load_state_dict(loaded := {name: torch.empty(50) for name in state}, tmp_path)
    assert all(torch.equal(tensor, value.cpu()) for tensor in loaded.values())
    state["replicated"].to_local()[0] += ol.rank() * 0.01
    with pytest.raises(ol.CheckpointError, match="hold different values"):
        ol.save_state_dict(state, tmp_path)


@pytest.mark.parametrize("starts_early", [False, True])
def test_unseeded_ranks_share_the_devices_generator(starts_early):
    def run(rank):
        if starts_early:
            torch.rand(rank + 1, device=ol.device())
        ol.init_mesh(dp=2)
        assert torch.equal(*on_all_ranks(torch.rand(5, device="cuda")))

    succeeds(by_hand(2, run))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["dropout", "in place", "attention"])
def test_dropout_agrees_on_replicas_and_differs_on_shards_and_calls(kind):
    torch.manual_seed(ol.rank() % 2)  # replicas agree all the same
    mesh = ol.init_mesh(dp=2, tp=2)
    x = ol.shard_tensor(torch.ones(3, 2, 16, 8, device=ol.device()), mesh, {"dp": ol.Shard(0)}, requires_grad=True)
    drop = {
        "dropout": lambda: F.dropout(x, 0.25),
        "in place": lambda: F.dropout(x.clone(), 0.25, inplace=True),
        "attention": lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.25),
    }[kind]
    with ol.record() as log, never_waiting():
        first, second = drop(), drop()
    assert not log.collectives and first.placements == x.placements
    one, *others = on_all_ranks(first.full_tensor())
    assert all(torch.equal(one, other) for other in others) and abs(one.mean() - 1) < 0.08
    assert not any(itertools.starmap(torch.equal, itertools.combinations([*one, *second.full_tensor().cpu()], 2)))
    assert len(set(map(int, on_all_ranks(torch.tensor(torch.cuda._get_rng_state_offset()))))) == 1
    state = torch.cuda.get_rng_state()
    drop().square().sum().backward()
    want, x.grad = x.grad.full_tensor(), None
    torch.cuda.set_rng_state(state)
    torch.utils.checkpoint.checkpoint(lambda _: drop().square(), x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(x.grad.full_tensor(), want)


@pytest.mark.ranks(2)
def test_dropout_and_attention_run_the_kernels_of_one_process():
    plain = torch.ones(4, 2, 16, 8, device=ol.device(), dtype=torch.bfloat16)
    x = ol.shard_tensor(plain, ol.init_mesh(dp=2), [ol.Shard(0)])
    for run in (F.dropout, lambda t: F.scaled_dot_product_attention(t, t, t, dropout_p=0.5, is_causal=True)):
        run(x)
        assert kernels_of(lambda run=run: run(x)) == kernels_of(lambda run=run: run(plain[:2]))


@needs_standin
def test_replicas_on_cards_of_two_kinds_get_one_mask():
    def run(rank):
        os.environ["STANDIN_NAME"] = f"kind {rank}"
        x = ol.shard_tensor(torch.ones(50, device=ol.device()), ol.init_mesh(dp=2), [ol.Replicate()])
        assert "native_dropout" not in kernels_of(lambda: F.dropout(x))
        assert torch.equal(*on_all_ranks(F.dropout(x).to_local()))

    succeeds(by_hand(2, run))
