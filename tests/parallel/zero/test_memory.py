"""What each stage keeps and what it sends, at the end of a step and in the middle of one."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from tests.oracle import assert_same, full, seeded, traffic
from tests.parallel.zero.common import ON_GLOO, STAGES, adam, compare, held_bytes, rows, shard, train

WIDTH, DEPTH = 192, 8
LAYER = WIDTH * WIDTH * 4
lets_go_at_once = pytest.mark.skipif(ON_GLOO, reason="Gloo packs small pieces, and its threads let go of tensors late")


class Allocations(TorchDispatchMode):
    """Follows the memory that operations return, until it is freed."""

    per_rank = True

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {id(storage) for storage in self.storages((args, kwargs))}
        for storage in self.storages(result):
            if id(storage) not in given and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
        self.peak = max(self.peak, self.live)
        return result

    @staticmethod
    def storages(tree):
        return [t.untyped_storage() for t in tree_leaves(tree) if type(t) is torch.Tensor and not t.is_meta]

    @property
    def live(self):
        return sum(self.sizes.values())


class Layer(nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(WIDTH, WIDTH) / 14), nn.Parameter(torch.zeros(WIDTH))
        self.function = apply

    def forward(self, x):
        return self.function(x, self.weight, self.bias).tanh()


SPELLINGS = {
    "linear": nn.functional.linear,
    "addmm": lambda x, w, b: torch.addmm(b, x, w),
    "transposed": lambda x, w, b: x @ w.T + b,
    "einsum": lambda x, w, b: torch.einsum("bi,oi->bo", x, w) + b,
    "scaled": lambda x, w, b: x @ (w * 0.5) + b,
    "cast": lambda x, w, b: (x.double() @ w.double()).float() + b,
    "convolution": lambda x, w, b: torch.conv1d(x.unsqueeze(2), w.unsqueeze(2), b).squeeze(2),
}


def stack(stage, apply=nn.functional.linear, batch=4):
    model = shard(nn.Sequential(*(Layer(apply) for _ in range(DEPTH))), {})
    optimizer = ol.shard_optimizer(adam(model), stage)
    return model, optimizer, rows(model, torch.randn(batch, WIDTH)).requires_grad_()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_keeps_its_share(stage, world):
    model, optimizer, x = stack(stage)
    model(x).sum().backward()
    optimizer.step()
    params, whole = list(model.parameters()), DEPTH * (LAYER + WIDTH * 4)
    kinds = [[optimizer.state[p]["exp_avg"] for p in params], [p.grad for p in params], params]
    assert [held_bytes(kind) for kind in kinds] == [whole // world] * stage + [whole] * (3 - stage)


@pytest.mark.ranks(4)
def test_stage_3_splits_inside_a_tensor_parallel_shard():
    model = shard(nn.Linear(8, 12), {"*": 0})
    optimizer = ol.shard_optimizer(adam(model), 3)
    with ol.record() as log:
        model(rows(model, torch.randn(4, 8))).sum().backward()
    optimizer.step()
    assert held_bytes([model.weight]) == held_bytes([optimizer.state[model.weight]["exp_avg"]]) == 8 * 12
    line = tuple(model.weight.process_mesh["dp"].process_ids)
    assert {c.ranks for c in log.collectives if c.op in ("all_gather", "reduce_scatter")} == {line}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
@lets_go_at_once
def test_whole_gradients_last_no_longer_than_their_layer(stage):
    model, _, x = stack(stage)
    loss = model(x).sum()
    with Allocations() as memory:
        loss.backward()
    assert (memory.peak < (DEPTH / 2 + 3) * LAYER) == (stage > 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("spelling", SPELLINGS)
@lets_go_at_once
def test_stage_3_frees_weights_and_gathers_them_again(spelling):
    model, optimizer, x = stack(3, SPELLINGS[spelling])
    scale = 2 if spelling == "cast" else 1
    with Allocations() as memory, ol.record() as forward:
        loss = model(x).sum()
    # A weight that is computed from a parameter rests as that does, in halves.
    sharded = DEPTH * scale / 2 if spelling in ("scaled", "cast") else 0
    assert memory.live < (sharded + 0.5) * LAYER and memory.peak < (sharded + 2.5 * scale) * LAYER
    with ol.record() as backward:
        loss.backward()
    for log in (forward, backward):
        large = [c.nbytes for c in log.collectives if c.op == "all_gather" and c.nbytes > LAYER / 4]
        assert large == [scale * LAYER / 2] * DEPTH
    assert sum(c.op == "reduce_scatter" and c.nbytes >= LAYER for c in backward.collectives) == DEPTH
    with ol.record() as step:
        optimizer.step()
    assert not traffic(step)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)], ids=["eval", "cast"])
@lets_go_at_once
def test_stage_3_frees_weights_in_other_modes(mode):
    model, _, x = stack(3)
    with Allocations() as memory, mode():
        output = model(x)
        assert memory.live < LAYER / 2 and output.shape == x.shape


@pytest.mark.ranks(2)
def test_stage_3_frees_weights_under_a_users_hooks_for_saved_tensors():
    model, _, x = stack(3)
    saved, want = [], torch.autograd.grad(model(x).sum(), [x, *model.parameters()])
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.clone()) or -len(saved), lambda i: saved[~i]
    ):
        loss = model(x).sum()
    assert_same(torch.autograd.grad(loss, [x, *model.parameters()]), full(want))
    assert max(t.nbytes for t in saved) == LAYER / 2


@pytest.mark.ranks(2)
def test_checkpointing_costs_no_third_gather():
    model, _, x = stack(3)
    with ol.record() as log:
        checkpoint(model[0], x, use_reentrant=False).sum().backward()
    assert sum(c.op == "all_gather" and c.nbytes == LAYER / 2 for c in log.collectives) == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
@lets_go_at_once
def test_nothing_outlives_a_model(stage):
    with Allocations() as memory:
        model, optimizer, x = stack(stage)
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
        assert memory.live > DEPTH * LAYER
        del model, optimizer, x
    assert memory.live < LAYER


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_the_meta_device_needs_no_whole_model(stage):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))
    ol.shard_optimizer(adam(shard(model, {})), stage)
    with Allocations() as memory:
        for layer in model.to_empty(device="cpu"):
            layer.reset_parameters()
    assert (memory.peak < DEPTH * LAYER) == (stage == 3)


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("split", [0, 1])
def test_stage_3_looks_rows_up_without_gathering_a_large_table(split):
    ids = seeded(5, 3, dtype=torch.int64).mul(1009).remainder(4099)
    placements = []

    def loss_of(model, step):
        found = model(rows(model, ids) if step else ids)
        placements.extend([found.placements[0]] if ol.is_dist(found) else [])
        return (found * seeded(5, 3, 256)).sin().sum()

    def make():
        return nn.Embedding(4099, 256, padding_idx=int(ids[0, 0])).double()

    def program(model, wrap):
        return train(model, wrap(adam(model)), range(2), loss_of)

    log = compare(program, 3, make, lambda model: shard(model, {"weight": split}))
    assert placements == [ol.Replicate(), ol.Shard(0)]
    assert max(c.nbytes for c in log.collectives) <= 5 * 3 * 256 * 8


@pytest.mark.ranks(2)
def test_a_large_weight_travels_without_extra_copies():
    model = shard(nn.Linear(512, 512, bias=False))
    ol.shard_optimizer(adam(model), 3)
    x, size = rows(model, torch.ones(2, 512)), model.weight.nbytes
    with Allocations() as memory:
        model(x).sum().backward()
    # Its whole gradient, this rank's half of the sum, and with Gloo the gathered weight, which may linger.
    assert 1.5 * size <= memory.peak < 3.1 * size


@pytest.mark.ranks(2)
@lets_go_at_once
def test_later_steps_hold_no_more_than_the_first():
    model, optimizer, x = stack(3)
    peaks = []
    for _ in range(3):
        optimizer.zero_grad()
        with Allocations() as memory:
            model(x).sum().backward()
        peaks.append(memory.peak)
    assert max(peaks) < (DEPTH / 2 + 2.5) * LAYER


@pytest.mark.ranks(2)
@lets_go_at_once
def test_generate_frees_its_weights_when_it_returns():
    model, _, x = stack(3)

    @torch.no_grad()
    def generate():
        model(model(x))
        return memory.live

    with Allocations() as memory:
        assert generate() > DEPTH * LAYER and memory.live < LAYER / 2
