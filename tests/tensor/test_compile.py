"""`torch.compile` of functions on DistTensors, against plain PyTorch in one process."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from tests.oracle import assert_same, check, full, job_mesh, layouts_of, seeded, traffic


class Backend:
    """Keeps the graphs that it is given."""

    def __init__(self, inner="eager"):
        torch.compiler.reset()
        self.graphs, self.inner = [], torch._dynamo.lookup_backend(inner)

    def __call__(self, module, inputs):
        self.graphs.append(module)
        return self.inner(module, inputs)


def rows(tensor):
    return ol.shard_tensor(tensor, job_mesh(), [ol.Shard(0)])


def on_dist_tensors(function, **options):
    """The oracle's own run, on plain tensors, stays eager."""
    compiled = torch.compile(function, **options)
    return lambda *args: (compiled if any(map(ol.is_dist, args)) else function)(*args)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mixes", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_one_graph_serves_every_layout(mixes):
    def program(x, w):
        a, b = F.linear(x.sin() * 2, w).chunk(2, -1)
        y = (F.silu(a) * b).t().contiguous().reshape(-1)
        return y.view(3, -1).softmax(-1) + 1, (y - y.mean()).square().sum(), x.max(0).values.exp()

    backend, operands = Backend(), [seeded(4, 5), seeded(6, 5, seed=1)]
    compiled = on_dist_tensors(program, backend=backend, fullgraph=True)
    pairs = [[a, b] for a in layouts_of(operands[0], job_mesh()) for b in layouts_of(operands[1], job_mesh())]
    for layouts in random.Random(mixes).sample(pairs[1:], mixes):
        check(compiled, operands, layouts)
    assert backend.graphs


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_lengths_share_compiled_code_and_make_eager_codes_collectives():
    def program(x, up, down):
        heads = F.linear(x, up).view(*x.shape[:2], -1, 2).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads)[:, :, : x.shape[1] - 1]
        return F.linear(mixed.transpose(1, 2).flatten(2), down).tanh().square().mean()

    backend, mesh, weights = Backend("aot_eager"), job_mesh(), [seeded(8, 4), seeded(4, 8, seed=1)]
    compiled = torch.compile(program, backend=backend, fullgraph=True, dynamic=True)
    plain = [nn.Parameter(weight) for weight in weights]
    sharded = [nn.Parameter(ol.shard_tensor(weight, mesh, [ol.Shard(dim)])) for dim, weight in enumerate(weights)]
    counts = []
    for length in (7, 9, 12, 30, 9):
        x, seen = seeded(3, length, 4, seed=length), []
        for function, own in ((program, plain), (program, sharded), (compiled, sharded)):
            with ol.record() as log:
                loss = function(x, *own)
                seen.append(((loss, torch.autograd.grad(loss, own)), traffic(log)))
        assert_same(seen[2][0], seen[0][0])
        assert seen[2][1] == seen[1][1] != []
        counts.append(len(backend.graphs))
    assert counts == counts[:1] * 5 and counts[0] > 0


@pytest.mark.ranks(2)
def test_writes_reach_views_and_bases():
    def program(x, scale):
        y = x.cos() * scale + 1
        scale.mul_(2)
        across, same, z = y[1:3], y.to(y.dtype), y.t()
        across.zero_()
        x.t().add_(y.t() * scale * 3)
        return y, same, z, z.contiguous().exp().neg(), x.view(-1)

    def run(function, x):
        y, same, z, fresh, flat = function(x, scale := torch.ones((), dtype=x.dtype))
        z.add_(1), flat.mul_(2), fresh.sub_(1)
        assert y is same
        return x, scale, y, z, fresh, flat

    compiled = torch.compile(program, backend=(backend := Backend("aot_eager")), fullgraph=True)
    for _ in range(2):
        assert_same(run(compiled, rows(seeded(4, 3))), run(program, seeded(4, 3)))
    assert backend.graphs


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.cumsum(0)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


@pytest.mark.ranks(2)
def test_what_no_graph_can_hold_runs_eagerly():
    programs = [
        lambda x: Doubled.apply(x.sin()) + 1,
        lambda x: torch.vmap(lambda column: column / column.sum(), in_dims=1)(x.exp()),
        lambda x: x.sin() * 2 if x.sum() > 0 else x.cos() * 2,
        lambda x: x[x.exp() > 1].sin() * x.sum().item(),
        lambda x: (x * 2).full_tensor() + 1 if hasattr(x * 2, "placements") else x * 2 + 1,
    ]
    for program in programs:
        check(on_dist_tensors(program, backend=Backend()), [seeded(4, 3)], [[ol.Shard(0)]])


@pytest.mark.ranks(2)
def test_a_checkpoint_runs_its_compiled_body_again_with_the_same_draws():
    def body(t):
        return (F.dropout(t.cos().cumsum(0).sin() * 2, 0.5).exp() + 1).square()

    def program(x):
        return checkpoint(body, x * 2, use_reentrant=False).sum()

    backend, seen = Backend(), []
    for function in (lambda x: body(x * 2).sum(), program, torch.compile(program, backend=backend, fullgraph=True)):
        torch.manual_seed(0)
        with ol.record() as log:
            loss = function(x := rows(seeded(4, 3)).requires_grad_())
            loss.backward()
        seen.append((full((loss, x.grad)), len(log.collectives)))
    assert_same(seen[2][0], seen[0][0])
    assert seen[0][1] < seen[1][1] == seen[2][1] and backend.graphs


@pytest.mark.ranks(2)
def test_compiled_code_sees_that_a_tensor_is_distributed():
    questions = [
        lambda x: isinstance(x + 1, ol.DistTensor),
        lambda x: isinstance(x, ol.DistTensor),
        lambda x: ol.is_dist(x + 1),
        lambda x: (x + 1).placements == [ol.Shard(0)],
        lambda x: len((x + 1).to_local()) == 2,
        lambda x: ol.reshard(x + 1, x.process_mesh, [ol.Replicate()]).to_local().shape == (4, 3),
    ]
    x = rows(seeded(4, 3))
    for place, question in enumerate(questions):
        assert torch.compile(question, backend=Backend())(x) is True, place
    total = torch.compile(lambda t: t * t.item(), backend=Backend(), fullgraph=True)
    for value in (x.sum(), x.exp().sum()):
        assert_same(total(value), value.full_tensor() ** 2)


@pytest.mark.ranks(2)
def test_a_whole_training_step():
    def train(model, wrap):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)

        @wrap
        def step(x, rate):
            optimizer.zero_grad()
            loss = (model(x) * rate - x).square().mean()
            loss.backward()
            norm = sum(p.grad.square().sum() for p in model.parameters() if p.grad is not None)
            optimizer.step()
            return loss, norm

        return [step(seeded(6, 4, seed=turn), 1.5 + turn) for turn in range(3)], list(model.parameters())

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4), nn.Tanh(), nn.BatchNorm1d(4)).double()
    model, backend = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(tp=2), example=seeded(6, 4)), Backend()
    assert_same(train(model, torch.compile(backend=backend)), train(plain, lambda step: step))
    assert backend.graphs
    assert_same(copy.deepcopy(model).state_dict(), plain.state_dict())


@pytest.mark.ranks(2)
def test_random_numbers_and_autocast_are_eager_codes():
    def program(x, w):
        with torch.autocast("cpu"):
            y = F.linear(F.dropout(x.sin() * 2, 0.5), w).relu()
        pooled = F.fractional_max_pool2d(x.expand(2, 2, 4, 3).cos(), 1, (2, 2))
        return y, y.float() * torch.rand(3) + torch.randn_like(y), pooled

    x, w = rows(seeded(4, 3, dtype=torch.float32)), seeded(3, 3, dtype=torch.float32)
    seen = []
    for function in (program, *[torch.compile(program, backend=Backend("aot_eager"), fullgraph=True)] * 2):
        torch.manual_seed(0)
        seen.append(function(x, w))
    assert seen[1][0].dtype is torch.bfloat16
    assert_same(seen[1:], full(seen[:1] * 2))


@pytest.mark.ranks(2)
def test_layers_share_a_plan_only_if_they_are_alike():
    def layer(x, w, power=2):
        return ((x * w).sin() ** power).cumsum(0)

    def program(x, w, v):
        x = layer(layer(layer(x, w), v), w, power=3)
        with torch.no_grad():
            untracked = layer(x, w)
        return layer(layer(layer(x, x), untracked), v.flip(0))

    compiled = on_dist_tensors(program, backend=Backend("aot_eager"), fullgraph=True)
    operands = [seeded(4, 4, seed=seed) for seed in range(3)]
    for layouts in [[ol.Shard(0)], None, None], [[ol.Shard(0)], None, None], [[ol.Shard(0)], [ol.Shard(1)], None]:
        check(compiled, operands, layouts)


def local_then_summed(x, w):
    return (x * w + 1).sin().sum()


@pytest.mark.ranks(2)
def test_ranks_keep_step_whatever_each_has_compiled():
    compiled, w = torch.compile(local_then_summed, backend=Backend("aot_eager")), seeded(3).requires_grad_()
    for length in (4, 6, 8):
        want = local_then_summed(seeded(length, 3), w)
        got = compiled(rows(seeded(length, 3)), w)
        assert_same((got, torch.autograd.grad(got, w)), (want, torch.autograd.grad(want, w)))
        if ol.rank() == 0:  # so that this rank's graph is static where the other's is dynamic
            torch.compiler.reset()


@pytest.mark.ranks(2)
def test_a_segment_is_compiled_past_torchs_limit():
    backend = Backend()
    compiled = torch.compile(lambda x: x.sin() + 1, backend=backend, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for length in (6, 3):  # the second leaves one rank a single row
            assert_same(compiled(rows(seeded(length, 5))), seeded(length, 5).sin() + 1)
    assert len(backend.graphs) == 1 + ol.rank()


@pytest.mark.ranks(2)
def test_ranks_that_differ_are_caught():
    compiled, x = torch.compile(local_then_summed, backend=Backend()), rows(seeded(4, 3))
    other = torch.compile(lambda x, w: (x * w + 2).sin().sum(), backend="eager")
    for differing in (
        lambda: compiled(x, seeded(3, seed=ol.rank())),
        lambda: compiled(x + ol.rank(), seeded(3)),
        lambda: (compiled, other)[ol.rank()](x, seeded(3)),
        lambda: (compiled, local_then_summed)[ol.rank()](x, seeded(3)),
    ):
        with pytest.raises(ol.CommError, match=r"compiled code|add"):
            differing()


def test_a_program_without_dist_tensors_is_one_graph():
    layers = nn.ModuleList([nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)]).double()
    ol.rank()  # starts the job

    def program(x):
        for layer in layers[:2]:
            x = layer(x)
        return x * ol.world_size() + ol.rank()

    assert_same(torch.compile(program, backend=Backend(), fullgraph=True)(seeded(2, 3)), program(seeded(2, 3)))


@pytest.mark.ranks(2)
def test_export_is_refused():
    layer = ol.shard_layer(nn.Linear(4, 4), job_mesh(), {"weight": [ol.Shard(0)]})
    with pytest.raises(Exception, match=r"torch\.export cannot trace a DistTensor"):
        torch.export.export(layer, (torch.ones(2, 4),), strict=True)


@pytest.mark.ranks(2)
def test_no_gradient_comes_back_from_what_the_graph_detaches():
    def program(x, w, teacher):
        distance, target = (x * w).square().sqrt(), (x * teacher).tanh()
        student = (x * w).sin()
        return (student.cumsum(0) - target.detach().cumsum(0)).square().sum() * distance.argmax(0).sum()

    def run(function, place):
        x = seeded(4, 3).relu()  # at whose zeros a root's gradient is infinite
        weights = [place(seeded(4, 3, seed=seed)).requires_grad_() for seed in (1, 2)]
        function(place(x), *weights).backward()
        return [weight.grad for weight in weights]

    backend = Backend("aot_eager")
    assert_same(run(torch.compile(program, backend=backend, fullgraph=True), rows), run(program, Tensor.clone))
    assert backend.graphs


@pytest.mark.ranks(2)
def test_a_pipeline_may_call_what_was_compiled_for_another_mesh():
    compiled, x = torch.compile(lambda t: (t.sin() * 2).exp(), backend=Backend()), seeded(4, 3)
    plain = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
    with torch.no_grad():
        for mesh in ol.init_mesh(dp=2), ol.init_mesh(pp=2):
            model = ol.parallelize(copy.deepcopy(plain), mesh)
            assert_same(compiled(model(x)), (plain(x).sin() * 2).exp())


@pytest.mark.ranks(2)
def test_a_gradient_comes_back_through_writes():
    def program(x):
        total, first = x.new_zeros(x.shape), x.new_zeros(x.shape)
        total.t().add_((x.sin() * 2).t())
        first[:1] = (x.cos() * 3)[:1]
        return total, first

    check(on_dist_tensors(program, backend=Backend(), fullgraph=True), [seeded(4, 3)], [[ol.Shard(0)]])
