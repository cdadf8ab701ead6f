import itertools
import random

import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same, check, job_mesh, leaf, seeded, traffic

PLACEMENTS = [ol.Replicate(), ol.Shard(0), ol.Shard(1), ol.Shard(2), ol.Shard(1, groups=2), ol.Shard(1, unit=2)]
PLACEMENTS += [ol.Partial(op) for op in ("sum", "avg", "max", "min")]
SHAPE = (5, 12, 1)


def is_valid(mesh, placements):
    try:
        ol.reshard(torch.empty(SHAPE, device="meta"), mesh, placements)
    except ol.LayoutError:
        return False
    return True


@pytest.mark.ranks(2, 3, 4)
def test_any_layout_to_any_other_keeps_value_and_gradient():
    mesh = job_mesh()
    layouts = [list(p) for p in itertools.product(PLACEMENTS, repeat=mesh.ndim) if is_valid(mesh, p)]
    pairs = list(itertools.product(layouts, repeat=2))
    for source, target in random.Random(0).sample(pairs, 100):
        check(lambda x, to=target: ol.reshard(x, mesh, to) if ol.is_dist(x) else x.clone(), [leaf(*SHAPE)], [source])
        moved = ol.reshard(ol.shard_tensor(seeded(*SHAPE), mesh, source), mesh, target)
        assert moved.placements == target


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("source", "target", "forward", "backward"),
    [
        (ol.Shard(0), ol.Shard(1), ["all_to_all"], ["all_to_all"]),
        (ol.Partial(), ol.Shard(0), ["reduce_scatter"], ["all_gather"]),
        (ol.Partial(), ol.Replicate(), ["all_reduce"], []),
        (ol.Shard(0), ol.Replicate(), ["all_gather"], []),
        (ol.Replicate(), ol.Shard(0), [], ["all_gather"]),
    ],
)
def test_traffic(source, target, forward, backward):
    x = ol.shard_tensor(leaf(4, 6), job_mesh(), [source])
    with ol.record() as log:
        y = ol.reshard(x, job_mesh(), [target])
    assert traffic(log) == forward
    with ol.record() as log:
        y.backward(seeded(4, 6))
    assert traffic(log) == backward


@pytest.mark.ranks(2)
def test_the_result_never_shares_memory_with_its_source():
    for source, target in itertools.product(PLACEMENTS[:2] + PLACEMENTS[6:7], repeat=2):
        x = ol.shard_tensor(seeded(4, 6), job_mesh(), [source])
        ol.reshard(x, job_mesh(), [target]).zero_()
        assert_same(x, seeded(4, 6))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("first", "second"),
    [([0, 1], [2, 3]), ([0, 1, 2], [3, 1]), ([[0, 1], [2, 3]], [3, 2, 1, 0]), ([2], [[0, 2], [1, 3]]), ([0], [1])],
)
def test_a_pipeline_over_two_meshes_trains_as_one_process(first, second):
    first, second, everyone = ol.ProcessMesh(first), ol.ProcessMesh(second), ol.ProcessMesh([0, 1, 2, 3])
    rng, choices = random.Random(1), [ol.Replicate(), ol.Shard(0), ol.Shard(1), ol.Partial()]
    want = leaf(5, 3), leaf(3, 4, seed=1)
    want_loss = (want[0].sin() @ want[1]).square().mean()
    want_loss.backward()
    for _ in range(5):
        a, b = (
            ol.shard_tensor(t, m, rng.choices(choices, k=m.ndim)) for t, m in zip(want, (first, second), strict=True)
        )
        loss = (ol.reshard(a.sin(), second, rng.choices(choices, k=second.ndim)) @ b).square().mean()
        loss.backward()
        found = [ol.reshard(t, everyone, {}) for t in (loss, a.grad, b.grad)]
        assert_same(found, [want_loss, want[0].grad, want[1].grad])


@pytest.mark.ranks(2)
def test_a_rank_outside_the_mesh_holds_nothing():
    x = ol.shard_tensor(leaf(4), ol.ProcessMesh([0]), [ol.Shard(0)])
    (x * 2).to_local().sum().backward()
    if ol.rank() == 0:
        assert_same(x.grad, torch.full_like(seeded(4), 2))
    else:
        assert x.to_local().numel() == 0 and "none on this rank" in repr(x)
        for read in (lambda: x.sum().item(), x.nonzero, lambda: torch.zeros(4).copy_(x)):
            with pytest.raises(ol.UnsupportedError, match="rank 1 is outside its mesh"):
                read()


@pytest.mark.ranks(4)
def test_sub_meshes():
    mesh, rank = job_mesh(), ol.rank()
    assert (mesh["tp"].process_ids, mesh["dp"].process_ids) == (
        [rank // 2 * 2, rank // 2 * 2 + 1],
        [rank % 2, rank % 2 + 2],
    )
    own = ol.shard_tensor(seeded(5, 3, seed=rank // 2), mesh["tp"], [ol.Shard(0)])
    assert_same(own.mean(0), seeded(5, 3, seed=rank // 2).mean(0))
    with pytest.raises(ol.CommError, match="on each sub-mesh differs"):
        ol.reshard(own, mesh, {})

    def there_and_back(x):
        for to, placements in ((mesh, [ol.Shard(1), ol.Shard(0)]), (mesh["dp"], [ol.Shard(0)]), (mesh["tp"], {})):
            x = (ol.reshard(x, to, placements) if ol.is_dist(x) else x).sin()
        return x

    check(there_and_back, [leaf(5, 3)], [[ol.Shard(1)]], mesh["tp"])
