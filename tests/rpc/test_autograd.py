"""Gradients across calls, against the same code in one process."""

import random

import pytest
import torch
from torch import nn

from oarlock import rpc
from oarlock.rpc import autograd, state
from tests.rpc.jobs import eventually
from tests.sparse.recipes import LR, Net

# Nothing here depends on the transport; test_hosts.py has a backward pass between hosts.
pytestmark = pytest.mark.parametrize("workers", ["direct"], indirect=True)


def here(_, fn, args):
    return fn(*args)


def leaves(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_() for shape in shapes]


def check(program, *inputs):
    """`program(call, *inputs)` gives the same loss and gradients with real calls as with plain ones."""
    want_loss = program(here, *inputs)
    want = torch.autograd.grad(want_loss, inputs, allow_unused=True)
    with autograd.context() as context_id:
        loss = program(rpc.rpc_sync, *inputs)
        autograd.backward(context_id, [loss])
        gradients = autograd.get_gradients(context_id)
    torch.testing.assert_close([loss, *map(gradients.get, inputs)], [want_loss, *want])
    assert all(x.grad is None for x in inputs)


def count_contexts():
    return len(state.agent().contexts)


@pytest.fixture(autouse=True)
def contexts_are_released(workers):
    yield
    eventually(lambda: not any(rpc.rpc_sync(rank, count_contexts) for rank in range(3)), 20)


def random_program(call, seed, depth, values):
    """Mixes values here and on other workers, which do the same. Some results go unused."""
    chance, values = random.Random(seed), list(values)
    for _ in range(4):
        a, b = chance.choice(values), chance.choice(values)
        if depth and chance.random() < 0.7:
            values += call(chance.randrange(3), random_program, (call, chance.random(), depth - 1, [a, b]))
        else:
            values.append(torch.tanh(a * b + a))
    return [values[-1], chance.choice(values)]


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_over_three_workers(seed):
    cotangent = leaves(5, seed=9)[0].detach()
    check(lambda call, *xs: sum(random_program(call, seed, 2, xs)) @ cotangent, *leaves(5, 5, 5, seed=seed))


def test_each_node_runs_once_in_a_residual_chain():
    """A hook that is not linear would give another answer if a gradient came in instalments."""
    runs = []

    def program(call, x):
        for step in range(30):
            x = x + call(1 + step % 2, torch.sin, (x,))
            x.register_hook(lambda gradient: runs.append(1) or gradient.clamp(-0.5, 0.5))
        return x.square().sum()

    check(program, *leaves(6))
    assert len(runs) == 2 * 30


def test_modules_in_place_writes_and_detached_results():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2)).double()

    def program(call, x, *_):
        hidden = call(1, model, (x * 2,))
        with torch.no_grad():
            scale = call(2, torch.sum, (x,)).detach()
        return (hidden.mul_(scale) * call(2, lambda t: t.detach().sum(), (x,))).sum()

    check(program, *leaves((4, 3)), *model.parameters())


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


def test_a_gradient_that_is_none_stays_none():
    check(lambda call, x, y: (call(1, lambda t: NoGradient.apply(t), (x,)) * y).sum(), *leaves(3, 3))


@rpc.functions.async_execution
def reshard_to(x):
    return rpc.rpc_async("w2", torch.exp, (x,)).then(lambda done: rpc.rpc_sync("w0", torch.sin, (done.wait(),)) * x)


def test_futures_references_and_several_backward_passes():
    (x,) = leaves(4)
    (want,) = torch.autograd.grad((x.exp().sin() * x).sum() + 2 * x.cos().sum() + x.square().sum(), x)
    with autograd.context() as context_id:
        first, second = rpc.rpc_async("w1", reshard_to, (x,)), rpc.remote("w2", torch.cos, (x,)).to_here().sum()
        third = rpc.remote("w1", lambda t: t.square().sum(), (x,))
        autograd.backward(context_id, [first.wait().sum()])
        autograd.backward(context_id, [second], retain_graph=True)
        autograd.backward(context_id, [second])
        third.backward(context_id)
        torch.testing.assert_close(autograd.get_gradients(context_id)[x], want)
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            autograd.backward(context_id, [second])


def stage(seed, inputs, outputs):
    generator = torch.Generator().manual_seed(seed)
    layer = nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh()).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5, generator=generator)
    return layer


def parameter_rrefs(module):
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters()]


def test_a_split_model_trains_as_in_one_process():
    shapes = [(0, 3, 8), (1, 8, 8), (2, 8, 1)]
    x, y = (leaf.detach() for leaf in leaves((16, 3), (16, 1)))
    whole = nn.Sequential(*(stage(*shape) for shape in shapes))
    plain = torch.optim.Adam(whole.parameters(), lr=0.05)
    stages = [rpc.remote(rank, stage, shape) for rank, shape in zip((1, 2, 0), shapes, strict=True)]
    rrefs = [rref for module in stages for rref in rpc.rpc_sync(module.owner(), parameter_rrefs, (module,))]
    optimizer = rpc.optim.DistributedOptimizer(torch.optim.Adam, rrefs, lr=0.05)
    for _ in range(10):
        plain.zero_grad()
        want = (whole(x) - y).square().mean()
        want.backward()
        plain.step()
        with autograd.context() as context_id:
            # Micro-batches run on several threads, and go from stage to stage by reference.
            halves = [stages[0].remote().forward(half) for half in x.chunk(2)]
            halves = [rpc.rpc_async(2, lambda m, h: m.local_value()(h.to_here()), (stages[1], h)) for h in halves]
            loss = (stages[2].local_value()(torch.cat(torch.futures.wait_all(halves))) - y).square().mean()
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        torch.testing.assert_close(loss, want)
    torch.testing.assert_close([rref.to_here() for rref in rrefs], list(whole.parameters()))


def test_a_table_steps_with_a_distributed_optimizer():
    models, ids = (Net(), Net(dense=True)), torch.tensor([1, 4, 4])
    for model in models:
        optimizer = rpc.DistributedOptimizer(torch.optim.SGD, [rpc.RRef(p) for p in model.parameters()], lr=LR)
        for _ in range(3):
            with autograd.context() as context_id:
                autograd.backward(context_id, [model(ids)])
                optimizer.step(context_id)
    torch.testing.assert_close(*(model.weights() for model in models))


def explode_in_backward(x):
    y = x * 2
    y.register_hook(lambda _: {}["no gradient today"])
    return y


def test_an_error_in_a_remote_backward_reaches_the_caller():
    (x,) = leaves(3)
    with autograd.context() as context_id:
        loss = rpc.rpc_sync(1, explode_in_backward, (rpc.rpc_sync(2, torch.sin, (x,)),)).sum()
        with pytest.raises(KeyError, match="no gradient today"):
            autograd.backward(context_id, [loss])


def test_misuse_is_a_clear_error():
    (x,) = leaves(3)
    with autograd.context() as context_id:
        y = rpc.rpc_sync(1, torch.sin, (x,))
        with pytest.raises(rpc.RpcError, match=r"Use oarlock.rpc.autograd.backward"):
            y.sum().backward(retain_graph=True)
        with pytest.raises(ValueError, match=r"root 0 has shape \[3\]"):
            autograd.backward(context_id, [y])
        with pytest.raises(TypeError, match=r"such as \[loss\]"):
            autograd.backward(context_id, y.sum())
        with pytest.raises(rpc.RpcError, match="cannot be nested"), autograd.context():
            pass
    with pytest.raises(rpc.RpcError, match="no autograd context"):
        autograd.get_gradients(context_id)
    with autograd.context() as context_id, pytest.raises(rpc.RpcError, match="another autograd context"):
        autograd.backward(context_id, [y.sum()])
    with pytest.raises(TypeError, match=r"RRef\(parameter\)"):
        rpc.DistributedOptimizer(torch.optim.SGD, [x], lr=0.1)


def test_torchs_own_grad_refuses_only_inputs_that_lie_beyond_a_call(workers):
    x, w = leaves((3,), (3,))
    with autograd.context():
        hidden = x * 2
        far = rpc.rpc_sync("w1", torch.sin, (hidden,))
        loss = (far * w + hidden).sum()
        for beyond in (x, hidden, [w, x]):
            with pytest.raises(rpc.RpcError, match="cannot follow"):
                torch.autograd.grad(loss, beyond, retain_graph=True)
            with pytest.raises(rpc.RpcError, match="cannot follow"):
                loss.backward(inputs=beyond, retain_graph=True)
        rpc.rpc_sync("w1", torch.cos, (w,))
        torch.testing.assert_close(torch.autograd.grad(loss, [w, far], retain_graph=True), (hidden.sin(), w))
    with pytest.raises(rpc.RpcError, match="cannot follow"):
        torch.autograd.grad(loss, x)
