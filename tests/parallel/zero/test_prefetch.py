"""Stage 3 gathers weights together and ahead of their use, and a wrong guess never changes a value."""

import contextlib
import copy
import gc
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from oarlock.parallel.zero.stage3 import packing
from tests.oracle import assert_same, seeded
from tests.parallel.zero.common import gradients, rows, slow, train, zero_mesh

WIDTH, DEPTH = 10, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 14)
        self.down = nn.Parameter(torch.randn(WIDTH, 14) / 4)

    def forward(self, x):
        return x + self.up(self.norm(x)).tanh() @ self.down.T


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(12, WIDTH), nn.ModuleList(Block() for _ in range(DEPTH))

    def forward(self, ids, order=range(DEPTH), call=lambda block, x: block(x)):
        x = self.embed(ids)
        for i in order:
            x = call(self.blocks[i], x)
        return F.linear(x, self.embed.weight)


def pair(dtype=torch.float64, mesh=None, dim="dp"):
    plain = Stack().to(dtype)
    model = ol.shard_layer(copy.deepcopy(plain), mesh or zero_mesh())
    ol.shard_optimizer(sgd(model), 3, dim)
    return model, plain


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02)


def batch(model, step=0):
    return rows(model, seeded(6, 3, seed=step, dtype=torch.int64).remainder(12))


def gathers(log):
    return [c.nbytes for c in log.collectives if c.op == "all_gather"]


@contextlib.contextmanager
def link(overlaps, large=packing.LARGE_BYTES):
    """As on a network or not, whatever the transport. Weights from `large` bytes on travel alone."""
    with (
        mock.patch.object(packing, "overlaps", lambda *_: overlaps),
        mock.patch.multiple(packing, LARGE_BYTES=large, LARGE_ON_HOST_BYTES=large),
    ):
        yield


@pytest.mark.ranks(2)
def test_autocast_gathers_half_the_bytes_in_one_call_a_layer():
    model, plain = pair(torch.float32)
    ids = batch(plain)
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16), ol.record() as log:
            logits = model(ids)
        with ol.record() as backward:
            logits.float().square().mean().backward()
    with torch.autocast("cpu", torch.bfloat16):
        # To the bit, which it would not be if the norms or the lookup in the tied table got rounded weights.
        assert_same(logits, plain(ids), rtol=0, atol=0)
    products = DEPTH * (2 * WIDTH * 14 + 14) + 12 * WIDTH
    others = DEPTH * 2 * WIDTH + 12 * WIDTH
    assert len(gathers(log)) == DEPTH + 1 >= len(gathers(backward))
    assert 0 <= sum(gathers(log)) - (2 * products + 4 * others) / 2 <= 2 * (DEPTH + 1)  # rows are padded to 4 bytes


LOWERED = {
    "conv": (lambda x, w: F.conv1d(x, w), (4, 4, 3)),
    "transposed conv": (lambda x, w: F.conv_transpose1d(x, w), (4, 4, 3)),
    "bmm": (torch.bmm, (2, 6, 4)),
    "baddbmm": (lambda x, w: torch.baddbmm(w[:, :4], x, w), (2, 6, 4)),
    "addbmm": (lambda x, w: torch.addbmm(x[0, :, :4], x, w), (2, 6, 4)),
    "addmm": (lambda x, w: torch.addmm(x[0, :, :4], x[1], w), (6, 4)),
    "in place": (lambda x, w: x[0, :, :4].clone().addmm_(x[1], w), (6, 4)),
    "switched off": (torch.autocast("cpu", enabled=False)(torch.matmul), (6, 4)),
    "einsum": (lambda x, w: torch.einsum("abc,cd->ab", x, w), (6, 4)),
}


@pytest.mark.ranks(2)
def test_a_weight_is_rounded_only_where_autocast_would_round_it():
    for name, (function, shape) in LOWERED.items():
        plain, x = nn.ParameterList([seeded(*shape).float()]), seeded(2, 4, 6).float()
        model = ol.shard_layer(copy.deepcopy(plain), zero_mesh())
        ol.shard_optimizer(sgd(model), 3)
        with torch.autocast("cpu", torch.bfloat16):
            got, want = function(ol.shard_tensor(x, zero_mesh(), [ol.Replicate()]), model[0]), function(x, plain[0])
        assert_same(got, want, name, rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("overlaps", [False, True])
def test_the_next_layer_is_on_its_way_only_where_that_can_help(overlaps):
    model, plain = pair()
    started = []

    def call(block, x):
        started.append(len(gathers(log)))
        return block(x)

    with link(overlaps):
        train(model, sgd(model), loss_of=lambda *_: model(batch(model)).sum() * 0)
        with ol.record() as log:
            logits = model(batch(model), call=call)
    assert started == [i + 1 + overlaps for i in range(DEPTH)]
    assert_same(logits, plain(batch(plain)))


@pytest.mark.ranks(2)
def test_a_sum_goes_on_beside_backward_and_is_there_when_it_is_read():
    model, plain = pair()
    seen = {}

    def run(model):
        last = model.blocks[-1].up.weight

        def look(grad):
            seen[model] = (ol.is_dist(last) and last.to_local().grad, last.grad.clone())

        def call(block, x):
            if block is model.blocks[0]:
                x.register_hook(look)
            return block(x)

        model(batch(model), call=call).sum().backward()
        return seen[model][1], gradients(model)

    with link(True, large=1000):
        assert_same(run(model), run(plain))
    assert seen[model][0] is None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("overlaps", [False, True])
def test_the_last_weight_of_forward_serves_backward_unless_it_has_changed(overlaps):
    def run(model):
        results, sent = [], []
        for step in range(4):
            model.zero_grad()
            loss = model(batch(model)).sin().sum()
            if step == 3:
                model.embed.weight.data.mul_(2)
            with ol.record() as log:
                loss.backward()
            results.append(gradients(model))
            sent.append(sum(gathers(log)))
        return results, sent

    model, plain = pair()
    with link(overlaps):
        (got, sent), (want, _) = run(model), run(plain)
    assert_same(got, want)
    assert [sent[0] - each for each in sent] == [0, *[plain.embed.weight.nbytes / 2] * 2, 0]


def _scale(weight):
    weight.mul_(0.9)


def _scale_data(weight):
    weight.data.T.mul_(0.9)


def _assign(weight):
    weight.data = weight.data * 0.9


def _scale_shard(weight):
    (weight.to_local() if ol.is_dist(weight) else weight).detach().numpy()[:] *= 0.9


def _scale_dtensor(weight):
    (weight.data.to_dtensor() if ol.is_dist(weight) else weight).mul_(0.9)


def _step(weight):
    earlier, weight.grad = weight.grad, weight * 0.1
    torch.optim.SGD([weight], lr=1, fused=True).step()
    weight.grad = earlier


WRITES = [_scale, _scale_data, _assign, _scale_shard, _step]


def _wander(model, seed):
    """Mostly the same layers in the same order, so that there are guesses to be wrong."""
    rng, optimizer, results = random.Random(seed), sgd(model), []
    order = list(range(DEPTH))
    for step in range(9):
        if step > 2 and rng.random() < 0.4:
            order = rng.choice([order[::-1], order[1:] + order[:2], rng.sample(range(DEPTH), 3), list(range(DEPTH))])
        mode = rng.choice(["plain", "recomputed", "reentrant", "evaluated", "written"]) if step > 1 else "plain"

        def call(block, x, mode=mode):
            if mode == "written":
                rng.choice(WRITES)(rng.choice([p for p in model.blocks.parameters() if p.ndim == 2]))
            recomputed = mode in ("recomputed", "reentrant")
            return checkpoint(block, x, use_reentrant=mode == "reentrant") if recomputed else block(x)

        with torch.set_grad_enabled(mode not in ("evaluated", "written")):
            results.append(loss := model(batch(model, step), order, call).sin().mean())
        if loss.requires_grad:
            loss.backward()
            if rng.random() < 0.7:
                optimizer.step()
                optimizer.zero_grad()
    return results, gradients(model), model.state_dict()


@pytest.mark.ranks(3, *slow(2, 4))
@pytest.mark.parametrize("overlaps", [*slow(False), True])
def test_any_order_of_layers_writes_and_recomputation(overlaps, world):
    for seed, large in enumerate([1000, packing.LARGE_BYTES], 10 * world + 2 * overlaps):
        model, plain = pair()
        with link(overlaps, large):
            assert_same(_wander(model, seed), _wander(plain, seed), f"seed {seed}")


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dim", ["dp", *slow(("outer", "dp"))], ids=["hybrid", "nested"])
def test_two_mesh_dimensions(dim):
    model, plain = pair(mesh=(mesh := ol.init_mesh(outer=2, dp=2)), dim=dim)

    def loss_of(each, step):
        ids = batch(plain, step)
        return each(ids if each is plain else ol.shard_tensor(ids, mesh, [ol.Shard(0)] * 2)).sin().mean()

    with link(True, large=1000):
        got, want = (train(each, sgd(each), range(4), loss_of) for each in (model, plain))
    assert_same([got, model.state_dict()], [want, plain.state_dict()])


@pytest.mark.ranks(2)
def test_what_one_rank_does_alone_between_passes():
    """It collects a layer that the other still holds, makes a dry run, and writes to its own shard."""
    model, plain = pair()
    with link(True), torch.no_grad():
        for _ in range(3):
            model(batch(model))
        garbage = model.blocks.pop(2)
        del plain.blocks[2]
        plain.embed.weight[:6] = 0.5
        if ol.rank() == 0:
            del garbage
            gc.collect()
            ol.explain(model, (batch(plain), range(2)))
            model.embed.weight.to_local().data.fill_(0.5)
        assert_same(model(batch(model), range(4)), plain(batch(plain), range(4)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_shard_that_one_rank_holds_may_be_written_to_at_any_time(overlaps):
    def run(model):
        weights, results = [model.blocks[1].norm.weight, model.embed.weight], []
        for step in range(5):
            if step == 2:
                own = [w.to_local() if ol.is_dist(w) else w[: len(w) // 2] for w in weights if holds]
            arrays = [shard.detach().numpy() for shard in own] if step > 1 else []

            def write(arrays=arrays):
                for array in arrays:
                    array += 0.25

            def call(block, x):
                if block is model.blocks[1]:
                    write()
                return block(x)

            results.append(loss := model(batch(model), call=call).sin().mean())
            loss.backward()
        return results, gradients(model), generate(model, between=write)

    model, plain = pair()
    with link(overlaps):
        holds = ol.rank() == 0
        got = run(model)
    holds = True
    assert_same(got, run(plain))


@pytest.mark.ranks(2)
def test_a_first_to_local_and_a_write_by_one_rank_in_the_middle_of_a_pass_is_an_error_on_both():
    model, plain = pair()

    def call(block, x):
        if ol.rank() == 0 and block is model.blocks[1]:
            block.norm.weight.to_local().add_(1)
        return block(x)

    with link(False), torch.no_grad():
        for _ in range(3):
            model(batch(model))
        with pytest.raises(ol.CommError, match="has just been written to"):
            model(batch(model), call=call)
        plain.blocks[1].norm.weight[:5] += 1
        for _ in range(3):
            assert_same(model(batch(model)), plain(batch(plain)))


@torch.no_grad()
def generate(model, count=4, between=lambda: None):
    ids, logits = batch(model), []
    for _ in range(count):
        logits.append(model(ids))
        ids = logits[-1].argmax(-1)
        between()
    return logits


def model_bytes(model):
    return sum(p.nbytes for p in model.parameters()) / 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("overlaps", [False, True])
def test_generate_gathers_each_weight_once(overlaps):
    model, plain = pair()
    with link(overlaps):
        other, _ = pair()
        other(batch(other))
        for _ in range(3):
            with ol.record() as log:
                got = generate(model)
            assert_same(got, generate(plain))
            assert sum(gathers(log)) == model_bytes(plain)
            for each in (model, plain):
                train(each, sgd(each), [0], lambda each, _: each(batch(each)).sin().mean())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("write", [*WRITES, *slow(_scale_dtensor)])
def test_generate_sees_every_write(write):
    def run(model):
        return generate(model, 3, lambda: write(model.blocks[1].up.weight))

    assert_same(*map(run, pair()))


@pytest.mark.ranks(2)
def test_ranks_may_reach_a_pass_through_different_functions():
    """As where one rank serves requests, and the others follow it."""
    model, plain = pair()

    def twice(model, tokens):
        return [tokens(model, 2) for _ in range(2)]

    def follow(model, count):
        ids, logits = batch(model), []
        for _ in range(count):
            logits.append(model(ids))
            ids = logits[-1].argmax(-1)
        return logits

    def serve(model, tokens):
        def generate():
            return twice(model, tokens)

        return generate()

    with torch.inference_mode(), link(True):
        for tokens in (follow, generate):
            assert_same((twice if ol.rank() else serve)(model, tokens), twice(plain, follow))


@pytest.mark.ranks(2)
def test_generate_keeps_what_the_poorest_rank_has_room_for():
    model, plain = pair()
    generate(model, 2)
    whole, sent = 2 * model_bytes(plain), []
    for room in (0, int(whole / 2)):
        setting = {"OARLOCK_GENERATE_BYTES": str(room if ol.rank() else 1 << 30)}
        with mock.patch.dict("os.environ", setting), link(True):
            marks = []
            with ol.record() as log:
                got = generate(model, between=lambda: marks.append(sum(gathers(log))))  # noqa: B023
        assert_same(got, generate(plain))
        sent.append(2 * (marks[-1] - marks[-2]))
    assert sent[0] >= whole and whole / 2 <= sent[1] < 0.6 * whole
    with mock.patch.dict("os.environ", OARLOCK_GENERATE_BYTES="1GB"), pytest.raises(ol.LayoutError, match="whole num"):
        generate(model)
