"""Calls that read across a split sequence, against one process: values, gradients, traffic and what is saved."""

import copy
import functools
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import oarlock as ol
from oarlock.layout import Layout, Mesh
from oarlock.tensor.sequence import reshapes, ring_attention
from oarlock.tensor.sequence.exchange import Ring, runs_of
from tests.oracle import assert_same, check, leaf, seeded, spread, traffic, value_and_grads

ROWS, HEADS, SEQUENCE = ol.Shard(0), ol.Shard(1), ol.Shard(2)
sdpa = F.scaled_dot_product_attention


def eager(q, k, v, mask=None):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return (scores if mask is None else scores + mask).softmax(-1) @ v


def mask_of(kind, rows, heads, queries, keys):
    ahead = torch.arange(queries)[:, None] - torch.arange(keys)
    if kind == "window":
        return (ahead >= 0) & (ahead < 3)
    if kind == "padded":  # on the left, so that some queries see nothing
        return (ahead >= 0) & (torch.arange(keys) >= torch.arange(rows).view(-1, 1, 1, 1) + 1)
    if kind == "packed":
        return (ahead >= 0) & (torch.arange(queries)[:, None] // 5 == torch.arange(keys) // 5)
    if kind == "keys":
        return (torch.arange(keys) % 4 > 0).expand(rows, 1, 1, keys)
    return leaf(1, heads, queries, keys, seed=5) if kind == "bias" else None


def saved_bytes(run):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = run()
    return sum(storages.values()), result


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("rounds", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_attention_of_any_heads_lengths_and_masks(rounds):
    draw, mesh = random.Random(ol.world_size() * rounds), ol.init_mesh(cp=-1)
    ring_attention.TILE, tile = 3, ring_attention.TILE
    try:
        for kind in ["causal", "none", "window", "padded", "packed", "keys", "bias", "causal"] * rounds:
            heads, key_heads = draw.choice([(12, 12), (12, 2), (12, 1), (4, 2), (1, 1), (5, 5), (6, 3)])
            queries = draw.choice([ol.world_size(), 11, 12, 19])
            keys = draw.choice([queries, queries, 14])
            operands = [leaf(2, heads, queries, 4), leaf(2, key_heads, keys, 4, seed=1)]
            operands += [leaf(2, key_heads, keys, draw.choice([4, 3]), seed=2)]
            masks = [mask] if (mask := mask_of(kind, 2, heads, queries, keys)) is not None else []

            def attend(*tensors, kind=kind):
                result = sdpa(*tensors, is_causal=kind == "causal", enable_gqa=True)
                assert not ol.is_dist(result) or result.placements == [SEQUENCE]
                return result

            log = check(attend, operands + masks, [[SEQUENCE]] * 3 + [None] * len(masks), mesh)
            assert not log.fallbacks
            assert kind == "bias" or set(traffic(log)) == {"all_to_all"}, (kind, heads, key_heads)
    finally:
        ring_attention.TILE = tile


@pytest.mark.ranks(3)
def test_the_fused_kernel_round_the_ring():
    """One key head or groups of them, empty chunks, and keys that are broadcast or lie otherwise in memory."""
    mesh = ol.ProcessMesh([2, 0, 1], ["cp"])
    for length, keys, is_causal in (3, (2, 1), True), (13, (2, 2), True), (8, (1, 1), True), (8, (2, 2), False):
        operands = [leaf(2, 4, length, 4), leaf(*keys, 4, length, seed=1), leaf(*keys, length, 4, seed=2)]

        def attend(q, k, v, is_causal=is_causal):
            return sdpa(q * 3, k.mT, v, is_causal=is_causal, enable_gqa=True)

        check(attend, operands, [[SEQUENCE], [ol.Shard(3)], [SEQUENCE]], mesh)
    with torch.profiler.profile() as profile:
        attend(*(spread(t, mesh, [ol.Shard(dim)]) for t, dim in zip(operands, (2, 3, 2), strict=True)))
    assert sum("flash_attention" in event.name for event in profile.events()) == 3


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "other", [HEADS, SEQUENCE, *(pytest.param(p, marks=pytest.mark.slow) for p in (ROWS, ol.Replicate(), ol.Partial()))]
)
def test_attention_beside_another_mesh_dimension(other):
    for mesh, placements in (
        (ol.init_mesh(tp=2, cp=2), [other, SEQUENCE]),
        (ol.init_mesh(cp=2, tp=2), [SEQUENCE, other]),
    ):
        for heads, key_heads in (8, 2), (6, 6), (3, 3):
            operands = [leaf(3, heads, 11, 4), leaf(3, key_heads, 11, 4, seed=1), leaf(3, key_heads, 11, 4, seed=2)]
            check(lambda *t: sdpa(*t, is_causal=True, enable_gqa=True), operands, [placements] * 3, mesh)
            operands.append(leaf(3, heads, 11, 11))
            check(lambda *t: sdpa(*t, enable_gqa=True), operands, [placements] * 4, mesh)
        check(eager, operands, [placements] * 4, mesh)


@pytest.mark.ranks(2)
def test_attention_broadcasts_and_takes_keywords():
    mesh = ol.init_mesh(cp=2)
    for shapes in [(7, 4)] * 3, [(3, 7, 4), (1, 5, 4), (2, 1, 5, 4)], [(2, 1, 7, 4), (2, 5, 4), (2, 5, 4)]:
        operands = [leaf(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        placements = [[ol.Shard(len(shape) - 2)] for shape in shapes]
        check(lambda q, k, v: sdpa(value=v, key=k, query=q, scale=0.3), operands, placements, mesh)
        check(sdpa, operands, [None, *placements[1:]], mesh)


@pytest.mark.ranks(3)
def test_attention_that_is_spelled_out_gathers_nothing():
    mesh, operands = ol.init_mesh(cp=3), [leaf(2, 2, 11, 4, seed=seed) for seed in range(3)]
    log = check(eager, [*operands, seeded(11, 11)], [[SEQUENCE]] * 3 + [None], mesh)
    assert set(traffic(log)) == {"all_to_all"}

    def with_bias(q, k, v, bias, beta):
        return torch.bmm(torch.baddbmm(bias, q[0], k[0].mT, beta=beta, alpha=0.5).softmax(-1), v[1])

    for beta, bias in (2, leaf(2, 1, 11)), (1, leaf(11, 11)), (0, torch.full((1, 11, 11), math.nan).double()):
        check(lambda *t, beta=beta: with_bias(*t, beta), [*operands, bias], [[SEQUENCE]] * 3 + [None], mesh)


@pytest.mark.ranks(2)
def test_second_and_forward_derivatives():
    mesh, plain = ol.init_mesh(cp=2), leaf(1, 3, 9, 4)

    def shifted(x):
        return F.conv1d(F.pad(x[0, :, 1:].mT, (2, -1), value=3.0), seeded(2, 4, 3), padding=1) * x[0, 0, :1].sum()

    def derivatives(function, x):
        (grad,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        with torch.autograd.forward_ad.dual_level():
            dual = function(torch.autograd.forward_ad.make_dual(x.detach(), x.detach().cos()))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return grad, torch.autograd.grad(grad.square().sum(), x), tangent

    for function in lambda x: sdpa(x, x, x, is_causal=True), lambda x: sdpa(x, x, x), lambda x: eager(x, x, x), shifted:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            assert_same(derivatives(function, spread(plain, mesh, [SEQUENCE])), derivatives(function, plain))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("heads", [1, 2])
def test_attention_under_autocast_and_recomputation(heads):
    mesh, mask = ol.init_mesh(cp=2), mask_of("window", 1, heads, 9, 9)
    operands = [leaf(1, heads, 9, 8, seed=seed, dtype=torch.float32) for seed in range(3)]
    for attend in lambda *t: sdpa(*t, mask), lambda *t: sdpa(*t, is_causal=True), eager:
        check(lambda *t, f=attend: checkpoint(f, *t, use_reentrant=False), operands, [[SEQUENCE]] * 3, mesh)
        check(torch.autocast("cpu")(attend), operands, [[SEQUENCE]] * 3, mesh, atol=0.06, rtol=0.03)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("heads", [2, 3])
def test_dropout_draws_as_it_does_on_whole_values(heads):
    mesh, results = ol.init_mesh(cp=3), []
    for placement in (ol.Replicate(), SEQUENCE):
        x = spread(leaf(2, heads, 11, 4), mesh, [placement])
        torch.manual_seed(3)
        with ol.record() as log:
            result = sdpa(x, x.cos(), x.sin(), dropout_p=0.4, is_causal=True)
            result.square().sum().backward()
        results.append((result.full_tensor(), x.grad.full_tensor()))
    assert "all_gather" not in traffic(log)
    assert_same(*results)


@pytest.mark.ranks(2)
def test_backward_round_the_ring_drops_what_forward_dropped():
    """A GPU takes this path. With the identity as values, the result shows which weights were kept."""
    layout = Layout(ol.init_mesh(cp=2), (8, 8), (ROWS,))
    ring, runs = Ring(layout, [0]), runs_of(layout, 0, [0])
    attend = ring_attention.RingAttention(ring, runs[ring.index], runs, 0.5, dropout=0.25)
    whole = [leaf(8, 4), leaf(8, 4, seed=1), torch.eye(8, dtype=torch.float64, requires_grad=True)]
    own = [t.detach().chunk(2)[ring.index].requires_grad_() for t in whole]
    result = attend(*own, seed=ol.rank())
    result.backward(seeded(8, 8).chunk(2)[ring.index])
    kept = ol.from_local(result.detach() != 0, layout.mesh, [ROWS]).full_tensor()
    assert 0.55 < kept.double().mean() < 0.95
    want = ((whole[0] @ whole[1].T * 0.5).softmax(-1) * kept / 0.75) @ whole[2]
    want.backward(seeded(8, 8))
    assert_same([result, *(t.grad for t in own)], [t.chunk(2)[ring.index] for t in (want, *(t.grad for t in whole))])


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("heads", "key_heads"), [(4, 4), (2, 2), (4, 1)])
def test_a_rank_saves_its_share(heads, key_heads):
    mesh = ol.init_mesh(cp=4)
    plain = [leaf(1, count, 64, 16, dtype=torch.float32) for count in (heads, key_heads, key_heads)]
    for options in {"is_causal": True}, {"attn_mask": mask_of("window", 1, 1, 64, 64)}:
        whole, _ = saved_bytes(lambda: sdpa(*plain, enable_gqa=True, **options))  # noqa: B023
        shards = [spread(t, mesh, [SEQUENCE]) for t in plain]
        assert saved_bytes(lambda: sdpa(*shards, enable_gqa=True, **options))[0] < 0.27 * whole  # noqa: B023


@pytest.mark.ranks(4)
def test_causal_work_round_the_ring_is_even():
    layout = Layout(ol.init_mesh(cp=4), (64, 8), (ROWS,))
    ring, runs, x = Ring(layout, [0]), ring_attention.dealt(64, 4), seeded(16, 8)
    with FlopCounterMode(display=False) as counter:
        ring_attention.RingAttention(ring, runs[ring.index], runs, 1.0, is_causal=True)(x, x, x)
    # Of the 8 x 8 chunks of scores, 36 are not masked throughout.
    assert counter.get_total_flops() == 4 * 8 * 8 * 8 * 36 // 4


@pytest.mark.ranks(2, 3, 4)
def test_slices_padding_and_convolutions():
    draw = random.Random(ol.world_size())
    mesh = ol.init_mesh(dp=2, cp=2) if ol.world_size() == 4 else ol.init_mesh(cp=-1)
    for _ in range(10):
        length = draw.randint(5, 14)
        placements = [draw.choice([ROWS, HEADS, SEQUENCE, ol.Partial()]), SEQUENCE][-mesh.ndim :]
        start, stop = draw.choice([None, 1, 2, -1, -3]), draw.choice([None, None, -1, 1, 4])
        amounts = [draw.randint(-2, 7) for _ in range(2)] + [draw.randint(0, 1), 0]
        options = {"stride": draw.randint(1, 3), "padding": draw.randint(0, 4), "dilation": draw.randint(1, 2)}
        groups = draw.choice([1, 4])

        def calls(x, weight, bias, start=start, stop=stop, amounts=amounts, options=options, groups=groups):
            sliced = x[..., start:stop], x[1, None, 1:, start:stop], x.narrow(2, -4, 3), x[:, :, ::2]
            return *sliced, F.pad(x, amounts, value=2.5), F.conv1d(x, weight, bias, groups=groups, **options)

        operands = [leaf(3, 4, length), leaf(4, 4 // groups, 3), leaf(4)]
        assert not check(calls, operands, [placements, None, None], mesh).fallbacks


@pytest.mark.ranks(3)
def test_shifted_labels_exchange_a_token_and_logits_stay():
    mesh, logits, labels = ol.init_mesh(cp=3), leaf(2, 24, 50), torch.arange(48).view(2, 24)

    def sliced(logits, labels):
        return F.cross_entropy(logits[:, :-1].reshape(-1, 50), labels[:, 1:].reshape(-1))

    def padded(logits, labels):
        return F.cross_entropy(logits.view(-1, 50), F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous().view(-1))

    for loss in (sliced, padded):
        log = check(loss, [logits, labels], [[ol.Shard(1)]] * 2, mesh)
        assert max(collective.nbytes for collective in log.collectives) <= 2 * labels[:, 0].nbytes


@pytest.mark.ranks(2)
def test_a_shifted_view_and_its_base_see_each_other_s_writes():
    def writes(x):
        x = x * 1
        later, earlier, last = x[:, 1:], x[:, :-1], x[:, -1:]
        later.mul_(2)
        earlier[0].add_(1)
        x[1] += 5
        return x, later, earlier, last

    check(writes, [leaf(2, 8)], [[ol.Shard(1)]], ol.init_mesh(cp=2))


@pytest.mark.ranks(3, 4)
def test_a_recurrence_fills_its_result_in_place():
    mesh = ol.init_mesh(dp=2, cp=2) if ol.world_size() == 4 else ol.init_mesh(cp=3)

    def scan(x):
        result, state = torch.zeros_like(x), 0
        for t in range(x.shape[1]):
            result[:, t] = state = (x[:, t] + state).tanh()
        result[..., 2:4, 0] = 7
        result[:, -1] = x[:1, :1].sum(1)
        result[:, 5:2] = 1
        return result

    assert not check(scan, [leaf(2, 7, 3)], [[ROWS, ol.Shard(1)][-mesh.ndim :]], mesh).fallbacks


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("rows", "length"), [(4, 6), (2, 7), (4, 7), (3, 6)])
def test_rows_and_sequence_flatten_into_tokens_in_place(rows, length):
    def through_tokens(x):
        return (x.view(-1, 4) @ seeded(4, 5)).view(rows, length, 5)

    for placements in [ROWS, ol.Shard(1)], [ol.Shard(1), ROWS]:
        assert not check(through_tokens, [leaf(rows, length, 4)], [placements], ol.init_mesh(dp=2, cp=2)).collectives


def test_a_carried_layout_holds_the_same_elements_in_the_same_order():
    draw, mesh, carried = random.Random(0), Mesh(torch.arange(6).view(2, 3)), 0

    def held(layout, coordinate):
        values = torch.arange(math.prod(layout.shape)).view(layout.shape)
        for dim in range(values.ndim):
            values = values.index_select(dim, torch.from_numpy(layout.indices(dim, coordinate)))
        return values.flatten().tolist()

    for _ in range(600):
        a, b, c = (draw.choice([2, 3, 4, 5, 6, 12]) for _ in range(3))
        old, new = draw.sample([(a, b, c), (a * b, c), (a, b * c), (a * b * c,), (b, a, c), (a, 1, c, b)], 2)
        shards = [ol.Shard(draw.randrange(len(old)), draw.choice([1, 1, 2, a]), draw.choice([1, 1, c])) for _ in "xy"]
        source = Layout(mesh, old, tuple(shards), order := draw.choice([(0, 1), (1, 0)]))
        if not (source.misfit() or source.has_empty_shard) and (result := reshapes._carry(source, new, order)):
            carried += 1
            assert not result.misfit()
            for coordinate in itertools.product(range(2), range(3)):
                assert held(result, coordinate) == held(source, coordinate), (source, result)
    assert carried > 50


@pytest.mark.ranks(3)
def test_a_rank_outside_the_mesh_gets_the_layouts():
    mesh, plain = ol.ProcessMesh([0, 2], ["cp"]), leaf(1, 3, 8, 4)
    x = ol.shard_tensor(plain.detach(), mesh, [SEQUENCE], requires_grad=True)

    def model(x):
        return eager(*[sdpa(x, x, x, is_causal=True)] * 3)[:, :, 1:]

    result = model(x)
    result.sum().backward()
    model(plain).sum().backward()
    assert result.placements == [SEQUENCE]
    if ol.rank() != 1:
        assert_same([result, x.grad], [model(plain), plain.grad])


@pytest.mark.ranks(2)
def test_flex_attention_is_refused_by_name():
    from torch.nn.attention.flex_attention import flex_attention

    x = spread(seeded(1, 2, 16, 16, dtype=torch.float32), ol.init_mesh(cp=2), [SEQUENCE])
    for attend in (flex_attention, torch.compile(flex_attention, backend="eager")):
        with pytest.raises(ol.UnsupportedError, match=r"flex_attention .* Use F\.scaled_dot_product_attention"):
            attend(x, x, x)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_static_programs_dry_runs_and_selective_checkpoints():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            one = x[:, :1]
            return (eager(sdpa(x, one, one, is_causal=True), x, sdpa(x, x, x, window)))[:, :, 1:].sin().sum()

    mesh, window, plain = ol.init_mesh(cp=2), mask_of("window", 1, 1, 8, 8), Layer(4, 4).double()
    model, x = ol.shard_layer(copy.deepcopy(plain), mesh), leaf(2, 2, 8, 4)
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    want, static = value_and_grads(plain, [x]), ol.to_static(model)
    for run in static, static, functools.partial(checkpoint, model, use_reentrant=False, context_fn=policy):
        assert_same(value_and_grads(run, [spread(x, mesh, [SEQUENCE])]), want)
    assert "all_to_all" in str(ol.explain(model, (spread(x, mesh, [SEQUENCE]),))).replace("-", "_")
