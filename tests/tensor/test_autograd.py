"""Hooks, `.grad`, higher derivatives, custom Functions and checkpointing."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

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
            return forward_ad.unpack_dual((dual @ weight).sin().cumsum(0)).tangent

    sweep(program, leaf(3, 4), leaf(4, 2), fallback=True)


def test_a_functions_own_jvp():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_forward(x, weight)
            return x @ weight

        @staticmethod
        def jvp(ctx, first, second):
            x, weight = ctx.saved_tensors
            return (first @ weight + x @ second).cumsum(0)

    def program(x, weight):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(t, t.cos()) for t in (x, weight)]
            return forward_ad.unpack_dual(Product.apply(*duals))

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


@pytest.mark.parametrize("placed", [None, R])
def test_gradients_that_were_finished_outlast_an_exception(placed):
    def fail(grad):
        raise KeyError("stop")

    def program(x, weight):
        hidden = x * 1
        hidden.register_hook(fail)
        with pytest.raises(KeyError):
            (hidden * weight).sum().backward()

    check(program, [leaf(4, 3), leaf(3)], [S0, placed])


@pytest.mark.parametrize("placed", [None, R])
def test_a_hook_replaces_a_later_layers_gradient(placed):
    def program(x, weight):
        hidden = x * 2
        hidden.register_hook(lambda _: setattr(weight, "grad", torch.ones_like(weight)))
        return hidden @ weight

    check(program, [leaf(3, 4), leaf(4, 2)], [S0, placed])


def test_the_accumulator_of_a_plain_operand_gets_its_whole_gradient():
    def program(x, weight):
        nodes.append(torch.autograd.graph.get_gradient_edge(weight).node)
        nodes[-1].register_prehook(lambda grads: (grads[0].cumsum(0),))
        return x @ weight

    nodes = []
    check(program, [leaf(3, 4), leaf(4, 2)], [S0, None])


@pytest.mark.parametrize("placed", [None, R, S0, [ol.Shard(1)]])
def test_gradients_have_their_grad_dtype(placed):
    def program(x, weight):
        (x @ weight).sum().backward()
        weight.grad, weight.grad_dtype = None, torch.float64
        (x @ weight).square().sum().backward()
        return x @ weight

    check(
        program,
        [seeded(5, 4, dtype=torch.int64).float(), leaf(4, 2, dtype=torch.float32)],
        [S0, placed],
        atol=1e-3,
        rtol=1e-5,
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_grad_dtype_under_zero(stage):
    def gradients(mesh):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(4, 6), seeded(5, 4, dtype=torch.int64).float()
        if mesh:
            ol.shard_optimizer(torch.optim.SGD(ol.shard_layer(model, mesh).parameters()), stage=stage, dim=0)
            x = ol.shard_tensor(x, mesh, S0)
        for parameter in model.parameters():
            parameter.grad_dtype = torch.float64
        for _ in range(2):
            model(x).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_same(gradients(job_mesh()), gradients(None))


def test_the_graph_can_be_read_and_hands_out_no_shards():
    x = ol.shard_tensor(leaf(4, 3), job_mesh(), S0)
    y = x.sin()
    assert y.grad_fn is y.grad_fn and y.grad_fn.name() == type(y.grad_fn).__name__ == "SinBackward0"
    layer, edge = torch.nn.Tanh(), torch.autograd.graph.get_gradient_edge(y)
    layer.register_backward_hook(print)
    for use in (
        lambda: y.grad_fn.register_hook(print),
        lambda: y.grad_fn.next_functions[0][0].register_prehook(print),
        lambda: y.grad_fn._saved_self,
        lambda: layer(y),
        lambda: torch.autograd.grad(y.sum(), edge),
        lambda: torch.autograd.grad(edge, x, torch.ones(4, 3)),
        lambda: y.sum().backward(inputs=[edge]),
    ):
        with pytest.raises(ol.UnsupportedError, match="this rank's part"):
            use()


def test_a_hook_on_several_gradients():
    def program(x, weight):
        hidden, seen = x * 2, []
        torch.autograd.graph.register_multi_grad_hook([hidden, weight], seen.extend)
        (hidden @ weight).square().sum().backward()
        return seen

    check(program, [leaf(3, 4), leaf(4, 2)], [S0, R])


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


def test_a_function_writes_to_a_partial_value():
    class Clamp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.clamp_(min=0))
            return x

    check(lambda x: Clamp.apply(x.sum(0)), [seeded(4, 3)], [S0])


def test_selective_checkpointing_that_keeps_every_result():
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.PREFER_RECOMPUTE if op.is_view or op._schema.is_mutable else CheckpointPolicy.MUST_SAVE

    def program(x, table):
        def loss(hidden):
            ids = torch.tensor([4, 0, 2])
            mixed = (hidden.softmax(0) + torch.nn.functional.embedding(ids, table)).roll(1, 0).tanh()
            return torch.nn.functional.cross_entropy(mixed @ table.T, ids) + torch.linalg.svdvals(mixed).sum()

        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(loss, x.sin(), use_reentrant=False, context_fn=contexts)

    sweep(program, leaf(3, 4), leaf(5, 4), fallback=True)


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
