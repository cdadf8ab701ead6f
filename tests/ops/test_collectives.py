"""The registry's collectives on real ranks, against the same arithmetic in one process."""

import pytest
import torch

import oarlock as ol
from oarlock.ops import registry

ops = torch.ops.oarlock


def seeded(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def exchanged(xs, me):
    return torch.cat([x.chunk(len(xs))[me] for x in xs])


# name: (arguments after the group, what member `me` gets, given every member's input). Member 1 is the root.
ORACLES = {
    "broadcast": (lambda group: [group[1]], lambda xs, me: xs[1]),
    "all_reduce": (lambda group: ["avg"], lambda xs, me: sum(xs) / len(xs)),
    "reduce": (lambda group: [group[1]], lambda xs, me: sum(xs) * (me == 1)),
    "all_gather": (lambda group: [-1], lambda xs, me: torch.cat(xs, -1)),
    "reduce_scatter": (lambda group: [1], lambda xs, me: sum(xs).chunk(len(xs), 1)[me]),
    "all_to_all": (lambda group: [], exchanged),
}


@pytest.mark.ranks(3)
def test_values_and_gradients_match_one_process():
    for group in ([0, 1, 2], [2, 0]):
        if ol.rank() not in group:
            continue
        me = group.index(ol.rank())
        for name, (arguments, oracle) in ORACLES.items():
            xs = [seeded(rank, 12, 6).t().requires_grad_() for rank in group]
            want = [oracle(xs, member) for member in range(len(group))]
            cotangents = [seeded(10 + member, *out.shape) for member, out in enumerate(want)]
            got = getattr(ops, name)(xs[me], group, *arguments(group))
            torch.testing.assert_close(got, want[me], msg=name)
            torch.testing.assert_close(
                torch.autograd.grad(got, xs[me], cotangents[me]),
                torch.autograd.grad(want, xs[me], cotangents, materialize_grads=True),
                msg=name,
            )


@pytest.mark.ranks(2)
def test_a_split_layer_has_the_gradients_of_the_whole():
    group, x, up, down = [0, 1], seeded(0, 3, 4).requires_grad_(), seeded(1, 4, 6), seeded(2, 6, 4)
    want = (x @ up).tanh().sin() @ down
    hidden = ops.join_shards((ops.fan_out(x, group) @ up.chunk(2, 1)[ol.rank()]).tanh(), group, 1).sin()
    got = ops.sum_partial(ops.keep_shard(hidden, group, 1) @ down.chunk(2)[ol.rank()], group)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, seeded(3, 3, 4)) for out in (got, want)))


@pytest.mark.ranks(2)
def test_uneven_exchange_and_point_to_point():
    rank, group = ol.rank(), [0, 1]
    x = (torch.arange(3.0) + 10 * rank).requires_grad_()
    out = ops.all_to_all(x, group, *[([1, 2], [1, 0]), ([0, 3], [2, 3])][rank])
    assert out.tolist() == [[0], [1, 2, 10, 11, 12]][rank]
    torch.testing.assert_close(torch.autograd.grad(out, x, out.detach())[0], x)
    ops.barrier(group)
    if rank == 1:
        ops.send(x, group, 0, 7)
        ops.send(x * 2, group, 0)
    else:
        target = torch.zeros(3)
        assert ops.recv(target, group, 1, 7).tolist() == [10, 11, 12]
        assert not target.any()
        ops.recv_(target, group, 1)
        assert target.tolist() == [20, 22, 24]


@pytest.mark.ranks(2)
def test_in_place_writes_are_seen_by_views_and_by_autograd():
    base = torch.full((2, 2), float(ol.rank()))
    ops.broadcast_(base[:, 0], [0, 1], 1)
    assert base.tolist() == [[1, ol.rank()]] * 2
    x = torch.ones(2, requires_grad=True)
    stale = (x * base[0]).sum()
    ops.all_reduce_(base, [0, 1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    y = x * 3
    ops.all_reduce_(y, [0, 1])
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([6, 6], [6, 6])


@pytest.mark.ranks(2)
def test_opcheck_passes():
    group, x = [0, 1], seeded(ol.rank(), 4, 2)
    for name, op in registry.items():
        if op.provider == "oarlock.comm.operators" and name not in ("send", "recv", "recv_"):
            values = {"x": x.clone().requires_grad_(op.backward is not None), "group": group, "src": 1, "dst": 1}
            pieces = [x, x + 1] if ol.rank() == 1 or name not in ("gather", "scatter") else []
            values |= {"xs": pieces, "like": x if "scatter" in name else pieces}
            torch.library.opcheck(registry.operators[name], [values[a.name] for a in op.args if a.name in values])
    for name in ("recv", "recv_"):
        torch.library.opcheck(registry.operators[name if ol.rank() else "send"], (x, group, 1 - ol.rank()))


@pytest.mark.ranks(2)
def test_bad_calls_name_the_cause():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(ol.CommError, match="rank 2 is not in"):
        ops.broadcast(x, [0, 1], 2)
    with pytest.raises(ol.OarlockError, match=r"reduce_scatter: dimension 0 of shape \[3\] does not divide"):
        ops.reduce_scatter(x, [0, 1])
    with pytest.raises(ol.UnsupportedError, match="no backward for reduction='max'"):
        ops.all_reduce(x, [0, 1], "max").sum().backward()
