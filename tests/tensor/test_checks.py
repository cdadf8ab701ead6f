"""OARLOCK_CHECK=1, users' rules, and the bound on the plan cache."""

import contextlib
import gc
import sys

import pytest
import torch

import oarlock as ol
from oarlock import comm
from tests.oracle import assert_same, check, job_mesh, leaf, seeded, traffic


@contextlib.contextmanager
def checking():
    before = comm.checking()
    comm.set_checking(True)
    try:
        yield
    finally:
        comm.set_checking(before)


@pytest.mark.ranks(2, 4)
def test_operands_that_differ_between_ranks_are_caught():
    mesh, own = job_mesh(), seeded(3, seed=ol.rank())
    x, unequal = ol.shard_tensor(seeded(4, 3), mesh, {"tp": ol.Shard(0)}), ol.shard_tensor(seeded(3), mesh, {})
    unequal.to_local().copy_(own)
    mistakes = {
        "add: plain operand 1 differs between ranks.*rank 0.*rank 1.*shard_dataloader": lambda: x + own,
        "kron: plain operand 0 differs": lambda: torch.kron(own, x),
        "mul: replicated operand 1 differs": lambda: x * unequal,
        "mul: the list of numbers differs": lambda: x * (ol.rank() + 1),
        "from_local: the replicated part differs": lambda: ol.from_local(own, mesh, {}),
        "shard_tensor: the data differs": lambda: ol.shard_tensor(own, mesh, {}),
        "reshard: the plain tensor differs": lambda: ol.reshard(own, mesh, {}),
    }
    with checking():
        for text, mistake in mistakes.items():
            with pytest.raises(ol.CommError, match=text):
                mistake()
        log = check(lambda a, b: (a @ b).sum() * torch.nan, [leaf(4, 3), leaf(3, 2)], [[ol.Shard(0)] * mesh.ndim, None])
        assert set(traffic(log)) == {"all_reduce"}
        assert_same(torch.empty(4, 3).double().copy_(x), seeded(4, 3))


def define(name, function):
    op = torch.library.custom_op(
        f"checks_test::{name}", function, mutates_args=(), schema="(Tensor x, Tensor w) -> Tensor"
    )
    op.register_autograd(
        lambda ctx, grad: torch.func.vjp(function, *ctx.saved_tensors)[1](grad),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


@pytest.mark.ranks(2)
def test_a_rule_in_one_line_and_its_check_in_one_call():
    op, x, w = define("project", lambda x, w: x.sin() @ w), leaf(2, 5, 3), leaf(3, 4)
    with pytest.raises(ol.LayoutError, match="took the fallback"):
        ol.check_rule(op, x, w)
    ol.add_rule(op, "... k, k n -> ... n", summed="k")
    ol.check_rule(op, x, w=w)
    assert traffic(check(op, [x, w], [[ol.Shard(2)], [ol.Shard(0)]])) == []


@pytest.mark.ranks(2)
def test_a_wrong_rule_fails_its_check():
    op = define("normalise", lambda x, w: (x * w).softmax(-1))
    ol.add_rule(op, "... c, c -> ... c")
    with pytest.raises(ol.LayoutError, match=r"\[Replicate\(\), Shard\(0\)\], it differs from one process"):
        ol.check_rule(op, leaf(3, 4), leaf(4))
    ol.add_rule(op, "... c, c -> ... c", whole="c")
    ol.check_rule(op, leaf(3, 4), leaf(4))


@pytest.mark.ranks(2)
def test_a_rule_for_an_autograd_function():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert not ol.is_dist(x)
            ctx.save_for_backward(x)
            return torch.from_numpy(x.detach().numpy() ** 3)

        @staticmethod
        def backward(ctx, grad):
            return 3 * ctx.saved_tensors[0] ** 2 * grad

    ol.add_rule(Cube, "... -> ...")
    ol.check_rule(Cube, leaf(3, 4))
    with pytest.raises(ol.UnsupportedError, match="custom_op"):
        ol.add_rule(lambda x: x, "... -> ...")


def test_memory_stays_flat_while_shapes_and_numbers_keep_changing():
    x, blocks = ol.shard_tensor(torch.ones(10_000), ol.init_mesh(x=1), {}), []
    for step in range(10_000):
        x.narrow(0, 0, step)
        x.add_(step + 0.5, alpha=step)
        if step in (4_999, 9_999):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 5_000
