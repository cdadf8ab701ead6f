"""The public collectives, as a user of torch.distributed would call them."""

import inspect
import time

import pytest
import torch
import torch.distributed as dist

import oarlock as ol
from tests.comm.test_group import DTYPES, reduced, same, sample


def finish(work, async_op):
    assert (work is not None) == async_op
    if async_op:
        assert work.wait() and work.is_completed()


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.ranks(1, 3)
def test_columns_of_a_matrix_leave_their_neighbours_alone(world, async_op):
    me, last = ol.rank(), world - 1
    for dtype in DTYPES:
        for rows in (0, 5):
            xs = [sample(rank, (rows, 4), dtype) for rank in range(world)]
            firsts, total = [x[:, 0] for x in xs], reduced(xs, "sum")

            def check(call, columns, xs=xs, async_op=async_op):
                x, want = xs[me].clone(), xs[me].clone()
                finish(call(x, async_op=async_op), async_op)
                for column, value in columns.items():
                    want[:, column] = value
                same(x, want)

            def others(x):
                return [x[:, 1 + rank] for rank in range(world)]

            check(lambda x, **k: ol.all_reduce(x[:, 0], **k), {0: total[:, 0]})
            check(lambda x, **k: ol.broadcast(x[:, 0], last, **k), {0: firsts[last]})
            check(lambda x, **k: ol.reduce(x[:, 0], last, **k), {0: total[:, 0]} if me == last else {})
            check(lambda x, **k: ol.all_gather(others(x), x[:, 0], **k), dict(enumerate(firsts, 1)))
            check(lambda x, **k: ol.reduce_scatter(x[:, 0], others(x), **k), {0: total[:, 1 + me]})
            check(
                lambda x, **k: ol.all_to_all(others(x), others(x), **k), {1 + r: xs[r][:, 1 + me] for r in range(world)}
            )
            check(
                lambda x, **k: ol.gather(x[:, 0], others(x) if me == last else None, last, **k),
                dict(enumerate(firsts, 1)) if me == last else {},
            )
            check(lambda x, **k: ol.scatter(x[:, 0], others(x) if me == 0 else None, **k), {0: xs[0][:, 1 + me]})
            check(lambda x, **k: ol.barrier(**k), {})


@pytest.mark.ranks(2)
def test_reductions_by_every_spelling(world):
    expected = {"SUM": 11, "PRODUCT": 30, "MAX": 6, "MIN": 5, "BAND": 4, "BOR": 7, "BXOR": 3}
    for name, want in expected.items():
        theirs = getattr(dist.ReduceOp, name)
        for op in (ol.ReduceOp[name], theirs, dist.ReduceOp(theirs), ol.ReduceOp[name].value):
            for dtype in (torch.int64, torch.uint16, torch.uint64):
                x = torch.tensor(5 + ol.rank(), dtype=dtype)
                ol.all_reduce(x, op)
                assert x.item() == want
    x = torch.tensor([1, 2**63 + 1][ol.rank()], dtype=torch.uint64)
    ol.all_reduce(x, ol.ReduceOp.MAX)
    assert x.item() == 2**63 + 1
    x = torch.tensor(5.0 + ol.rank())
    ol.all_reduce(x, op=dist.ReduceOp.AVG)
    assert x.item() == 5.5


@pytest.mark.ranks(2)
def test_expanded_tensors(world):
    x = torch.tensor([1.0, 2.0]).mul(ol.rank() + 1).expand(3, 2)
    outs = [torch.empty(3, 2), torch.empty(3, 2)]
    ol.all_gather(outs, x)
    assert [out.tolist() for out in outs] == [[[1, 2]] * 3, [[2, 4]] * 3]
    ol.all_reduce(x)
    assert x.tolist() == [[3, 6]] * 3
    if ol.rank() == 0:
        ol.broadcast(torch.arange(6.0).view(3, 2), 0)
    else:
        with pytest.raises(ol.CommError, match="expanded"):
            ol.broadcast(x, 0)
    ol.barrier()


@pytest.mark.ranks(2)
def test_autograd(world):
    weight = torch.nn.Parameter(torch.ones(2))
    ol.all_reduce(weight)
    assert weight.tolist() == [2, 2] and weight.is_leaf
    saved = weight.exp()
    ol.all_reduce(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    (lazy_zeros,) = torch.autograd.grad(weight.sgn().sum(), weight)
    outs = [torch.ones(2), torch.ones(2)]
    ol.all_gather(outs, lazy_zeros)
    assert torch.cat(outs).tolist() == [0] * 4


@pytest.mark.ranks(3)
def test_subgroups_take_global_ranks(world):
    group, x = ol.new_group([2, 1]), torch.tensor([ol.rank()])
    if ol.rank() == 0:
        with pytest.warns(UserWarning, match="not in the group"):
            ol.all_reduce(x, group=group)
        assert x.item() == 0
        return
    outs = [torch.empty(rank, dtype=torch.int64) for rank in (1, 2)]
    ol.all_gather(outs, x.repeat(ol.rank()), group)
    assert [out.tolist() for out in outs] == [[1], [2, 2]]
    y = x.clone()
    ol.broadcast(x, 1, group)
    ol.broadcast(y, group=group, group_src=1)
    assert (x.item(), y.item()) == (1, 2)
    with pytest.raises(ol.CommError, match=r"src=0 is not in Group\(ranks=\[1, 2\]\)"):
        ol.broadcast(x, 0, group)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("attempt", range(6))  # which group connects first is a race
def test_async_calls_do_not_wait_for_the_other_rank(world, attempt):
    groups = [ol.new_group(), ol.new_group()]
    for _ in range(2):  # before and after the groups have connected
        xs, token = [torch.full((3,), value) for value in (1.0, 10.0, 100.0)], torch.zeros(1)
        if ol.rank() == 1:
            ol.recv(token, 0)
        order = (0, 1) if ol.rank() == 0 else (1, 0)
        works = [ol.all_reduce(xs[index], group=groups[index], async_op=True) for index in order]
        if ol.rank() == 0:
            assert not works[0].is_completed()
            with pytest.raises(ol.CommError, match="has not finished"):
                works[0].wait(0.01)
            ol.send(token, 1)
        ol.all_reduce(xs[2], group=groups[0])
        assert xs[0][0] == 2  # a later call on the group comes after it
        torch.futures.wait_all([work.get_future() for work in works])
        assert [x[0] for x in xs] == [2, 20, 200]


@pytest.mark.ranks(3)
def test_send_and_recv(world):
    me = ol.rank()
    for dtype in DTYPES:
        for rows in (0, 1, 20_000):
            x = torch.zeros(rows, 2, dtype=dtype)
            ol.send(sample(me, (rows, 2), dtype)[:, 1], (me + 1) % 3)
            assert ol.recv(x[:, 0], (me - 1) % 3) == (me - 1) % 3
            same(x[:, 0], sample((me - 1) % 3, (rows, 2), dtype)[:, 1])
            assert not x[:, 1].any()
    x = torch.zeros(())
    if me:
        for tag in (7, 8):
            ol.send(torch.tensor(10.0 * me + tag), 0, tag=tag)
    else:
        for tag in (8, 7):
            assert {(ol.recv(x, tag=tag), x.item()) for _ in range(2)} == {(1, 10 + tag), (2, 20 + tag)}


@pytest.mark.ranks(2)
def test_a_sender_cannot_run_far_ahead(world):
    big, small = torch.full((9 << 20,), float(ol.rank())), torch.zeros(1)
    if ol.rank() == 0:
        works = [ol.send(big, 1, async_op=True) for _ in range(2)]
        time.sleep(0.1)
        assert not works[1].is_completed()
        ol.send(small, 1, tag=1)
    else:
        ol.recv(small, 0, tag=1)
        works = [ol.recv(big, 0, async_op=True) for _ in range(2)]
    assert all(work.wait() for work in works) and not big.any()


@pytest.mark.ranks(2)
def test_mismatches_name_each_call_and_line(world):
    x, pair = torch.ones(2, 3), [torch.ones(2, 3), torch.ones(2, 3)]
    cases = [
        (lambda: ol.all_reduce(x), "all_reduce(float32[2, 3], sum)"),
        (lambda: ol.all_reduce(x.view(3, 2)), "all_reduce(float32[3, 2], sum)"),
        (lambda: ol.all_reduce(x.half()), "all_reduce(float16[2, 3], sum)"),
        (lambda: ol.all_reduce(x, "avg"), "all_reduce(float32[2, 3], avg)"),
        (lambda: ol.all_reduce(torch.ones(300_000), async_op=True).wait(), "all_reduce(float32[300000], sum)"),
        (lambda: ol.broadcast(x, 0), "broadcast(float32[2, 3], src=0)"),
        (lambda: ol.broadcast(x, 1), "broadcast(float32[2, 3], src=1)"),
        (lambda: ol.barrier(), "barrier()"),
        (lambda: ol.all_gather(pair, x), "all_gather(float32)"),
        (lambda: ol.all_gather([y.t() for y in pair], x.t()), "all_gather(float32)"),
        (lambda: ol.reduce_scatter(x, pair), "reduce_scatter(float32, sum)"),
        (lambda: ol.reduce_scatter(x[0], [y[0] for y in pair]), "reduce_scatter(float32, sum)"),
    ]
    ol.all_reduce(x.clone())  # so that the first case takes the path of a repeated call
    for first, case in enumerate(cases):
        for other in cases[first + 1 :]:
            with pytest.raises(ol.CommError) as raised:
                (case, other)[ol.rank()][0]()
            for rank, (call, text) in enumerate((case, other)):
                assert f"rank {rank}: {text} at {__file__}:{call.__code__.co_firstlineno}" in str(raised.value)
    ol.all_reduce(x)
    assert x.tolist() == [[2] * 3] * 2


@pytest.mark.ranks(3)
def test_a_bystander_of_a_mismatch_fails_too(world):
    ins, outs = [torch.ones(2) for _ in range(3)], [torch.zeros(2) for _ in range(3)]
    if ol.rank() == 1:
        ins[2] = torch.ones(5)
    with pytest.raises(ol.CommError, match=r"rank 1: all_to_all.*sending \[2\] \[2\] \[5\] and expecting \[2\] \[2\] "):
        ol.all_to_all(outs, ins)
    assert not torch.cat(outs).any()


@pytest.mark.ranks(2)
def test_a_recv_that_does_not_fit(world):
    line = inspect.currentframe().f_lineno
    if ol.rank() == 0:
        ol.send(torch.ones(2, 3), 1)
    else:
        with pytest.raises(ol.CommError, match=rf"rank 0: send\(float32\[2, 3\], dst=1\) at .*:{line + 2}\n"):
            ol.recv(torch.ones(3, 2), 0)


@pytest.mark.ranks(2)
def test_bad_arguments(world):
    class Distributed(torch.Tensor):
        def is_dist(self):
            return True

    x = torch.ones(2)
    spread = x.as_subclass(Distributed)
    for call, message in [
        (lambda: ol.all_reduce(spread), r"to_local\(\).*reshard"),
        (lambda: ol.all_gather([x, spread], x), r"to_local\(\)"),
        (lambda: ol.all_reduce(3.0), "got a float"),
        (lambda: ol.all_reduce(x.to_sparse()), "to_dense"),
        (lambda: ol.all_reduce(x.to("meta")), "meta device"),
        (lambda: ol.all_reduce(x, "mean"), "not a supported reduction"),
        (lambda: ol.all_reduce(x, ol.ReduceOp.BOR), "needs integers"),
        (lambda: ol.all_reduce(x, group=[0, 1]), "new_group"),
        (lambda: ol.all_gather([], x), "has 0 items"),
        (lambda: ol.all_gather([x.double(), x.double()], x), "same dtype"),
        (lambda: ol.broadcast(x), "give either src"),
        (lambda: ol.send(x, ol.rank()), "itself"),
        (lambda: ol.new_group([0, 2]), "ranks 0 to 1"),
        (lambda: ol.new_group([1, 1]), "each once"),
        (lambda: ol.init("mpi"), "no backend"),
        (lambda: ol.init(timeout=-1), "positive number"),
    ]:
        with pytest.raises(ol.CommError, match=message):
            call()
    with ol.record() as log:
        ol.all_reduce(x)
        ol.reduce(x, 0)
    assert [(c.op, c.nbytes) for c in log.collectives] == [("all_reduce", 8), ("reduce", 8)]
