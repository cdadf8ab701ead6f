"""The rules that models lean on: their values and gradients, and the traffic that they need."""

import pytest
import torch
import torch.nn.functional as F

import oarlock as ol
from tests.oracle import assert_same, check, job_mesh, leaf, seeded, sweep, traffic

R, S0, S1, S2 = [ol.Replicate()], [ol.Shard(0)], [ol.Shard(1)], [ol.Shard(2)]
IDS = torch.tensor([[6, 0, 3], [3, -100, 1]])


@pytest.mark.ranks(2)
def test_column_then_row_costs_one_sum_each_way():
    def attention(x, fused, bias, down):
        h = x.sin()
        q, k, v = (t.view(2, 5, -1, 2).transpose(1, 2) for t in (h @ fused).split(6, dim=2))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(2, 5, 6)
        return x + F.linear(mixed, down, bias)

    three_heads = [[ol.Shard(1, groups=3, unit=2)], R, [ol.Shard(1, unit=2)]]
    log = check(attention, [leaf(2, 5, 4), leaf(4, 18), leaf(4), leaf(4, 6)], [R, *three_heads])
    assert traffic(log) == ["all_reduce", "all_reduce"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("layout", "want"), [(R, ["all_reduce"]), (None, ["all_reduce"]), (S0, ["all_gather", "reduce_scatter"])]
)
def test_three_projections_of_one_input_share_their_reshard(layout, want):
    def project(x, *weights):
        h = x.sin()
        return [F.linear(h, weight) for weight in weights]

    assert traffic(check(project, [leaf(2, 4), *(leaf(8, 4, seed=i) for i in range(3))], [layout, S0, S0, S0])) == want


@pytest.mark.ranks(2)
def test_reshapes_of_uneven_shards_move_nothing():
    x = ol.shard_tensor(seeded(3, 5, 4), job_mesh(), S0)
    with ol.record() as log:
        flat = x.flatten(0, 1)
        back = flat.view(3, 5, 2, 2).permute(2, 0, 1, 3).reshape(-1, 2).unflatten(0, (2, 3, 5))
    assert (flat.placements, back.placements, log.collectives) == ([ol.Shard(0, unit=5)], S1, [])


@pytest.mark.ranks(2, 3, 4)
def test_reshapes():
    for old, new in [
        ((6, 4), (4, 6)),
        ((12,), (3, 4)),
        ((1, 5), (5,)),
        ((2, 3, 4), (6, 1, 4)),
        ((1, 1), ()),
        ((0, 3), (3, 0)),
    ]:
        sweep(lambda x, new=new: x.reshape(new), leaf(*old))


@pytest.mark.ranks(2, 3, 4)
def test_embedding_over_a_split_vocabulary():
    sweep(lambda table, ids: F.embedding(ids, table, padding_idx=3), leaf(7, 4), IDS.clamp(min=0))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_over_split_classes_and_padded_batches(reduction):
    for options in ({}, {"label_smoothing": 0.2, "weight": seeded(7).abs()}):
        sweep(lambda x, y, o=options: F.cross_entropy(x, y, reduction=reduction, **o), leaf(2, 7, 3), IDS)


@pytest.mark.ranks(2)
def test_cross_entropy_at_its_edges():
    masked = seeded(2, 6).masked_fill(torch.arange(6) >= 3, -torch.inf).requires_grad_()
    log = check(F.cross_entropy, [masked, torch.tensor([0, 2])], [S1, None])
    assert traffic(log) == ["all_gather"] and log.collectives[0].nbytes == 2 * 3 * 8
    for layout in (S0, S1):
        check(F.cross_entropy, [leaf(2, 6), torch.tensor([-100, -100])], [layout, None])
    table = ol.shard_tensor(seeded(6, 6), job_mesh(), S0)
    for bad in (6, -1):
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([bad]), table)
        with pytest.raises(IndexError):
            F.cross_entropy(table.T, torch.full((6,), bad))


@pytest.mark.ranks(2, 4)
def test_attention_with_grouped_heads_and_a_mask():
    def attend(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k.cos(), mask, enable_gqa=True)

    for heads in (1, 3):
        sweep(attend, leaf(2, 6, 3, 4), leaf(2, heads, 5, 4), seeded(2, 1, 3, 5) > -1)


@pytest.mark.ranks(2, 3)
def test_batch_norm_uses_the_whole_batch():
    def normalise(x, weight, mean):
        variance = torch.ones(3, dtype=x.dtype)
        return F.batch_norm(x, mean, variance, weight, None, training=True), variance

    sweep(normalise, leaf(2, 3, 4), leaf(3), seeded(3))


@pytest.mark.ranks(3)
def test_reductions_over_uneven_and_empty_shards():
    def reduce(x):
        return x.mean(), x.mean(0), x.amax(1), x.norm(), x.logsumexp(1), x.var(1), (x > 0).any(1), x.prod(), x.max()

    for x in (seeded(2, 7), seeded(2, 7).round().requires_grad_()):
        sweep(reduce, x)


@pytest.mark.ranks(2)
def test_halves_are_added_in_float32():
    check(torch.sum, [torch.tensor([4e4, 4e4, -4e4, -4e4]).half().requires_grad_()], [S0])
    check(lambda x: x.sum(0), [torch.tensor([[256], [1], [-256], [0]]).bfloat16()], [S0])
    assert_same(ol.shard_tensor(torch.full((8,), 6e4).half(), job_mesh(), S0).mean(), torch.tensor(6e4).half())


@pytest.mark.ranks(2, 4)
def test_indexing():
    def read(x, rows):
        return x[rows], x[:, rows, None], x[rows, :, rows], x[0, :, rows], x[..., [0, 2]], x[:, 1:, :9], x[None, -1]

    sweep(lambda x, row: x[row, 1:], leaf(3, 4, 3), torch.tensor(2))

    def write(x, value):
        y = x.clone()
        y[:, 1], y[..., [2, 0]] = value, 5.0
        y[y < 0] = -1
        return y

    sweep(read, leaf(3, 4, 3), torch.tensor([[2, 0], [1, 2]]))
    sweep(write, leaf(3, 4, 3), leaf(3, 1), fallback=True)
