"""Collectives and distributed tensors in static programs, on real ranks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import oarlock as ol
from oarlock.static import TraceError, trace

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def own(rank, *shape, dtype=torch.float64, turn=0):
    values = torch.randint(5, shape, generator=torch.Generator().manual_seed(100 * turn + rank))
    return (values % 2 if dtype is torch.bool else values).to(dtype)


def names(function):
    return [op.name for op in function.program.ops if "communicates" in op.effects]


def same(got, want):
    assert_close(got, want, rtol=0, atol=0)


@pytest.mark.ranks(3)
def test_broadcast_is_in_place_for_every_dtype_in_a_subgroup():
    rank = ol.rank()
    for members, src, dtypes in [([0, 1, 2], 1, [torch.int64]), ([1, 2], 2, [torch.bool]), ([1, 2], 1, DTYPES)]:
        if rank not in members:
            continue
        group = ol.new_group(members)

        @ol.to_static
        def f(x, group=group, src=src):
            before, view = x.clone(), x[1]
            ol.broadcast(x, src, group)
            return before, view.clone(), view, x.clone()

        for dtype in dtypes:
            for turn in range(2):
                x, old, new = (own(r, 3, 4, dtype=dtype, turn=turn) for r in (rank, rank, src))
                same([*f(x), x], [old, new[1], new[1], new, new])
        (op,) = [op for op in f.program.ops if op.effects]
        assert (op.name, op.attributes) == ("broadcast_", {"group": members, "src": src})


@pytest.mark.ranks(2)
def test_a_broadcast_into_a_view_reaches_its_base():
    @ol.to_static
    def f(x):
        y = x * 2
        ol.broadcast(y[:, 1], 1)
        return y + 1

    for turn in range(2):
        want = own(ol.rank(), 3, 2, turn=turn)
        want[:, 1] = own(1, 3, 2, turn=turn)[:, 1]
        same(f(own(ol.rank(), 3, 2, turn=turn)), want * 2 + 1)


def every_collective(x, members, group):
    """Everything that each collective leaves behind. The root is the last member."""
    index, size, root = members.index(ol.rank()), len(members), members[-1]
    total, largest, reduced = x.clone(), x.t().clone(), x.clone()
    ol.all_reduce(total, group=group, async_op=True).wait()
    ol.all_reduce(largest[1:], ol.ReduceOp.MAX, group)
    ol.reduce(reduced, root, ol.ReduceOp.MIN, group)
    rows = x.new_zeros(size, *x.shape)
    ol.all_gather(list(rows.unbind()), x, group)
    ol.all_gather(uneven := [x.new_zeros(i, 4) for i in range(size)], x[:index], group)
    ol.reduce_scatter(piece := x.new_zeros(4), list(x[:size]), group=group)
    ol.reduce_scatter(ragged := x.new_zeros(index), [x[i, :i] for i in range(size)], ol.ReduceOp.MAX, group)
    ol.all_to_all(swapped := [x.new_zeros(i + 1) for i in range(size)], [x[i, : index + 1] for i in range(size)], group)
    gathered = [torch.zeros_like(x) for _ in members] if ol.rank() == root else None
    ol.gather(x, gathered, root, group)
    ol.scatter(scattered := x.new_zeros(4), list(x[:size]) if ol.rank() == root else None, root, group)
    ol.barrier(group)
    work = ol.recv(early := torch.zeros_like(x), members[index - 1], group, async_op=True)
    ol.send(x, members[(index + 1) % size], group)
    work.wait()
    ol.send(total, members[index - 1], group, tag=3)
    sender = ol.recv(late := torch.zeros_like(x), members[(index + 1) % size], group, tag=3)
    return total, largest, reduced, rows, uneven, piece, ragged, swapped, gathered, scattered, early, late, sender


@pytest.mark.ranks(3)
def test_every_collective_equals_eager(tmp_path):
    for members in ([0, 1, 2], [1, 2]):
        if ol.rank() in members:
            group, f = ol.new_group(members), ol.to_static(every_collective)
            for dtype in (torch.bool, torch.float64):
                for turn in range(2):
                    x = own(ol.rank(), 3, 4, dtype=dtype, turn=turn)
                    same(got := f(x, members, group), every_collective(x, members, group))
            same(got[0], sum(own(rank, 3, 4, turn=1) for rank in members))
            f.program.check_pairing(group)
            f.program.save(path := tmp_path / f"rank{ol.rank()}.program")
            same(ol.Program.load(path)(x), got)


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.dropout = nn.Embedding(11, 6), nn.LayerNorm(6), dropout
        self.up, self.down, self.head = nn.Linear(6, 10), nn.Linear(10, 6), nn.Linear(6, 11)

    def forward(self, ids):
        x = self.embed(ids)
        x = x + F.dropout(self.down(F.dropout(F.gelu(self.up(self.norm(x))), self.dropout)), self.dropout)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


SPLIT = {"up.*": {"tp": ol.Shard(0)}, "down.weight": {"tp": ol.Shard(1)}, "[eh]*.*": {"tp": ol.Shard(0)}}


def train(mesh, whole_step, dropout=0.0):
    """`whole_step` says what is static: True for the step, False for the model alone, None for nothing."""
    model = Net(dropout).double()
    if mesh is not None:
        ol.shard_layer(model, mesh, SPLIT)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    forward = ol.to_static(model) if whole_step is False else model

    def step(ids):
        optimizer.zero_grad()
        (loss := forward(ids)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    run, losses = ol.to_static(step) if whole_step else step, []
    for turn in range(3):
        ids = own(0, 5, 3, dtype=torch.int64, turn=turn) * 2
        losses.append(run(ids if mesh is None else ol.shard_tensor(ids, mesh, {"dp": ol.Shard(0)})).item())
        optimizer.param_groups[0]["lr"] *= 0.7
    return losses, [p.full_tensor() if ol.is_dist(p) else p for p in model.parameters()]


@pytest.mark.ranks(2, 4)
def test_distributed_training_equals_one_process(world):
    want = train(None, None)
    for tp in (1, 2) if world == 2 else (2,):
        for whole_step in (True, False) if world == 2 else (True,):
            assert_close(train(ol.init_mesh(dp=-1, tp=tp), whole_step), want, rtol=1e-9, atol=1e-9)


@pytest.mark.ranks(2)
def test_dropout_draws_afresh_and_as_eager_does():
    mesh = ol.init_mesh(dp=1, tp=2)
    assert_close(train(mesh, True, 0.3), train(mesh, None, 0.3), rtol=1e-9, atol=1e-9)
    f, x = ol.to_static(lambda x: F.dropout(x, 0.5)), ol.shard_tensor(torch.ones(64), mesh, {"tp": ol.Shard(0)})
    assert len({tuple(f(x).tolist()) for _ in range(3)}) == 3


@pytest.mark.ranks(2)
def test_new_layouts_trace_again_and_cached_reshards_are_not_reused():
    mesh, full = ol.init_mesh(tp=2), own(0, 5, 5)
    weight = ol.shard_tensor(full, mesh, [ol.Shard(1)])
    f, programs = ol.to_static(lambda x: x @ weight.softmax(1) + weight.cumsum(1)), set()
    for placement in [ol.Shard(0), ol.Shard(1), ol.Replicate(), ol.Partial()] * 2:
        x = ol.shard_tensor(own(1, 5, 5), mesh, [placement])
        eager, out = f.__wrapped__(x), f(x)
        assert out.placements == eager.placements
        assert_close(out.full_tensor(), own(1, 5, 5) @ full.softmax(1) + full.cumsum(1))
        programs.add(f.program)
        weight.mul_(0.5), full.mul_(0.5)
    assert len(programs) == 4


@pytest.mark.ranks(2)
def test_tensors_made_inside_and_reshards_between_meshes():
    mesh, first, second = ol.init_mesh(tp=2), ol.ProcessMesh([0], ["tp"]), ol.ProcessMesh([1], ["tp"])

    @ol.to_static
    def f(x, part):
        joined = ol.shard_tensor(x * 2, mesh, [ol.Shard(0)]) + ol.from_local(part + 1, mesh, [ol.Shard(0)])
        staged = ol.reshard(ol.reshard(joined, first, [ol.Replicate()]).sin(), second, [ol.Replicate()]).cos()
        return ol.reshard(staged, mesh, [ol.Shard(1)])

    for turn in range(2):
        x, parts = own(0, 4, 3, turn=turn), [own(rank, 2, 3, turn=turn) for rank in range(2)]
        assert_close(f(x, parts[ol.rank()]).full_tensor(), (x * 2 + torch.cat(parts) + 1).sin().cos())


@pytest.mark.ranks(2)
def test_one_rank_may_trace_again_alone():
    torch.manual_seed(0)
    layer = nn.Linear(3, 2).double()
    reference = copy.deepcopy(layer)

    def step(layer, x):
        layer.zero_grad()
        layer(x).square().sum().backward()
        for parameter in layer.parameters():
            ol.all_reduce(parameter.grad)

    f = ol.to_static(step)
    for rows in (4, 4, 4 - ol.rank(), 4):
        f(layer, x := own(ol.rank(), rows, 3))
        step(reference, x)
        assert_close([p.grad for p in layer.parameters()], [p.grad for p in reference.parameters()])


def other_operation(x):
    ol.all_reduce(x) if ol.rank() else ol.broadcast(x, 0)


def other_source(x):
    ol.broadcast(x, ol.rank())


def other_shape(x):
    ol.all_reduce(x[ol.rank() :])


def one_more(x):
    for _ in range(1 + ol.rank()):
        ol.all_reduce(x)


def none_at_all(x):
    if ol.rank():
        ol.all_reduce(x)


def crossed_groups(x):
    for members in [[0, 1], [0, 1, 2]][:: -1 if ol.rank() == 1 else 1]:
        if ol.rank() in members:
            ol.all_reduce(x, group=ol.new_group(members))


@pytest.mark.ranks(3)
def test_collectives_that_do_not_pair_up_are_found_before_anything_runs():
    for function in (other_operation, other_source, other_shape, one_more, none_at_all, crossed_groups):
        x = torch.ones(3)
        with ol.record() as log, pytest.raises(ol.CommError, match="do not pair up") as caught:
            ol.to_static(lambda x, function=function: function(x.mul_(2)))(x)
        assert f"{__file__}:" in str(caught.value) and "rank 0" in str(caught.value)
        assert not log.collectives and x.tolist() == [1, 1, 1]


@pytest.mark.ranks(2)
def test_sends_and_receives_are_checked_on_request():
    x, other = torch.ones(2), 1 - ol.rank()
    trace(lambda: (ol.send(x, other), ol.recv(x, other))).check_pairing()
    for function in (
        lambda: (ol.recv(x, other), ol.send(x, other)),
        lambda: ol.send(x, other) if other else None,
        lambda: ol.send(x, other) if other else ol.recv(x[1:], other),
    ):
        with pytest.raises(ol.CommError, match="do not pair up"):
            trace(function).check_pairing()


@pytest.mark.ranks(3)
def test_a_receive_needs_its_sender():
    with pytest.raises(TraceError, match="Give recv a src"):
        ol.to_static(ol.recv)(torch.ones(1))
