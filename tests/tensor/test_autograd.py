"""Hooks, `.grad`, higher derivatives, custom Functions and checkpointing."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from oarlock.tensor.resharding import grad_buckets
from tests.oracle import assert_same, check, full, job_mesh, leaf, seeded, sweep, traffic

pytestmark = pytest.mark.ranks(2)
R, S0 = [ol.Replicate()], [ol.Shard(0)]


def test_hooks_see_and_replace_whole_gradients():
    def centre(parameter):
        parameter.grad.sub_(parameter.grad.mean())

    def program(x, weight):
        y = x @ weight
        y.register_hook(lambda grad: grad.cumsum(0))
        weight.register_hook(lambda grad: full(grad) / full(grad).norm())
        x.register_post_accumulate_grad_hook(centre)
        return y.sin()

    sweep(program, leaf(3, 4), leaf(4, 2))


def test_retained_gradients_and_backward_into_some_inputs():
    def program(x, weight):
        y = x @ weight
        y.retain_grad()
        y.square().sum().backward(inputs=[x, y])
        assert weight.grad is None
        return y.grad

    sweep(program, leaf(3, 4), leaf(4, 2))


def test_autograd_grad_leaves_dot_grad_alone_and_differentiates_again():
    def program(x, weight):
        (plain_first,) = torch.autograd.grad(full((x @ weight).tanh()).sum(), weight)
        first = torch.autograd.grad((x @ weight).tanh().square().mean(), [x, weight], create_graph=True)
        assert x.grad is None and weight.grad is None
        return plain_first, first[0].square().sum() + first[1].sin().sum()

    sweep(program, leaf(3, 4), leaf(4, 2))


def test_second_derivatives_through_a_split_vocabulary():
    def program(table):
        ids = torch.tensor([4, 0, 2])
        loss = torch.nn.functional.cross_entropy(torch.nn.functional.embedding(ids, table) @ table.T, ids)
        return torch.autograd.grad(loss, table, create_graph=True)

    sweep(program, leaf(5, 3))


def test_forward_mode():
    def program(x, weight):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x))
            return forward_ad.unpack_dual((dual @ weight).softmax(0)).tangent

    sweep(program, seeded(3, 4), seeded(4, 2), fallback=True)


@pytest.mark.parametrize(("bucket_bytes", "sums"), [(1 << 20, 1), (100, 3)])
def test_parameters_gradients_are_summed_in_buckets(bucket_bytes, sums):
    before, grad_buckets.BUCKET_BYTES = grad_buckets.BUCKET_BYTES, bucket_bytes
    try:
        weights = [leaf(4, 4, seed=i) for i in range(3)]
        log = check(lambda x, a, b, c: x @ a @ b @ c @ a, [seeded(6, 4), *weights], [S0, R, R, R])
    finally:
        grad_buckets.BUCKET_BYTES = before
    assert traffic(log) == ["all_reduce"] * sums


def test_a_backward_that_raises_owes_nothing_to_the_next():
    def fail(grad):
        raise KeyError("stop")

    x, weight = ol.shard_tensor(leaf(4, 3), job_mesh(), S0), ol.shard_tensor(leaf(3), job_mesh(), R)
    hidden = x * 1
    hidden.register_hook(fail)
    with pytest.raises(KeyError):
        (hidden * weight).sum().backward()
    weight.grad = None
    (x * weight).sum().backward()
    assert_same(weight.grad, seeded(4, 3).sum(0))


def test_backward_of_a_non_scalar_raises_though_each_shard_is_one_number():
    with pytest.raises(RuntimeError, match="only for real scalar"):
        ol.shard_tensor(leaf(2), job_mesh(), S0).sin().backward()


def test_to_local_of_a_replica_that_each_rank_uses_differently():
    x = ol.shard_tensor(leaf(3), job_mesh(), R)
    (x.to_local(grad_placements=[ol.Partial()]) * (ol.rank() + 1)).sum().backward()
    assert_same(x.grad, torch.full((3,), 3.0, dtype=torch.float64))


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, scale=1.0):
        y = (x * weight * scale).softmax(0)
        order = y.argsort(0)
        ctx.save_for_backward(x, weight, y)
        ctx.mark_non_differentiable(order)
        ctx.scale = scale
        return y, order

    @staticmethod
    def backward(ctx, grad, _):
        x, weight, y = ctx.saved_tensors
        inner = y * (grad - (grad * y).sum(0)) * ctx.scale
        return inner * weight, inner * x if ctx.needs_input_grad[1] else None, None


normalise = Normalise.apply  # bound before oarlock patched anything


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.mul_(3)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return full(grad) * 3


def test_custom_functions():
    def program(x, weight):
        y, order = normalise(x, weight, 2.0)
        second = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        tripled = y + 0
        Triple.apply(tripled)
        return order, second, tripled

    sweep(program, leaf(3, 4), leaf(4))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_with_weights_that_the_function_closes_over(reentrant):
    def program(x, weight):
        return checkpoint(lambda h: (h @ weight).tanh().softmax(0), x.sin(), use_reentrant=reentrant)

    sweep(program, leaf(3, 4), leaf(4, 2))


def test_module_backward_hooks():
    def program(x):
        layer = torch.nn.Tanh()
        layer.register_full_backward_pre_hook(lambda module, out: (out[0].flip(0),))
        layer.register_full_backward_hook(lambda module, given, out: (given[0] / out[0].norm(),))
        return layer(x * 2)

    sweep(program, leaf(3, 4))


def test_a_sparse_gradient_can_be_clipped():
    table = ol.shard_tensor(leaf(5, 2), job_mesh(), R)
    torch.nn.functional.embedding(torch.tensor([1, 1]), table, sparse=True).sum().backward()
    torch.nn.utils.clip_grad_value_([table], 0.5)
    assert table.grad.sum().item() == 1


def test_a_hook_reads_a_later_layers_gradient_while_backward_runs():
    def program(x, weight):
        hidden, seen = x * 2, []
        hidden.register_hook(lambda _: seen.append(weight.grad.clone()))
        (hidden.sin() @ weight).square().sum().backward()
        return seen

    check(program, [leaf(3, 4), leaf(4, 2)], [S0, R])


def test_a_retained_gradient_survives_a_write():
    def program(x, weight):
        y = x @ weight
        y.retain_grad()
        y.relu_().square().sum().backward()
        return y.grad

    sweep(program, leaf(3, 4), leaf(4, 2))
