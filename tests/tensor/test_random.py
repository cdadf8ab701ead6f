import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import oarlock as ol
from tests.oracle import assert_same, full, job_mesh, layouts_of, leaf, spread
from tests.pool import Pool

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in place": lambda x: F.dropout(x, 0.6, inplace=True),
    "dropout1d": lambda x: F.dropout1d(x.unsqueeze(-1).expand(-1, -1, 2), 0.3),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True),
    "uniform": lambda x: x.uniform_(-2, 3),
    "normal": lambda x: nn.init.normal_(x, 1, 2),
    "normal of tensors": lambda x: torch.normal(x, x * 2),
    "kaiming": nn.init.kaiming_uniform_,
    "truncated": nn.init.trunc_normal_,
    "exponential": lambda x: x.exponential_(2),
    "log_normal": lambda x: x.log_normal_(0, 0.5),
    "cauchy": lambda x: x.cauchy_(1, 2),
    "geometric": lambda x: x.geometric_(0.3),
    "bernoulli": lambda x: x.bernoulli_(0.2),
    "bernoulli of tensor": lambda x: torch.bernoulli(x * 0.7),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, -3, 4),
    "generator": lambda x: x.normal_(generator=torch.Generator().manual_seed(4)),
}


def drawn(name, x):
    torch.manual_seed(11)
    return full([DRAWS[name](x), torch.rand(2)])


@pytest.mark.ranks(3, 4)
def test_numbers_depend_on_neither_mesh_nor_placements():
    alone, ones = ol.ProcessMesh([ol.rank()]), torch.ones(5, 6)
    for name in DRAWS:
        want = drawn(name, ol.shard_tensor(ones, alone, {}))
        for placements in [*layouts_of(ones, job_mesh())[1::2], {"tp": ol.Shard(1, groups=2)}]:
            with ol.record() as log:
                assert_same(drawn(name, ol.shard_tensor(ones, job_mesh(), placements)), want, name)
            assert not log.fallbacks, name


@pytest.mark.ranks(2)
def test_exact_rng_draws_one_processs_bits():
    for name in DRAWS:
        for placements in layouts_of(torch.ones(5, 6), job_mesh())[1:]:
            with ol.exact_rng():
                got = drawn(name, spread(torch.ones(6, 5), job_mesh(), placements).T)
            assert_same(got, drawn(name, torch.ones(6, 5).T), name, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in DRAWS if name != "attention"])
def test_samples_follow_torchs_distribution(name):
    ones = torch.ones(200, 200)
    got, want = (drawn(name, x)[0] for x in (ol.shard_tensor(ones, ol.init_mesh(x=1), {}), ones))
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = (t.flatten().double() for t in (got, want))
    # Kolmogorov and Smirnov's distance, which exceeds 0.02 by chance once in millions.
    points = torch.cat([got, want]) + 1e-6
    ranks = [torch.searchsorted(t.sort().values, points) / len(t) for t in (got, want)]
    assert (ranks[0] - ranks[1]).abs().max() < 0.02
    order = got.argsort().argsort().double() if name == "cauchy" else got
    for lag in (2, 400):
        assert torch.corrcoef(torch.stack([order[:-lag], order[lag:]]))[0, 1].abs() < 0.03


@pytest.mark.ranks(2)
def test_replicas_agree_and_shards_differ_even_with_different_seeds():
    for placement, equal in ((ol.Replicate(), True), (ol.Shard(0), False)):
        for seed in (0, ol.rank()):
            x = ol.shard_tensor(torch.ones(2, 64), job_mesh(), [placement])
            torch.manual_seed(seed)
            masks = ol.comm.group_of((0, 1)).gather_json(F.dropout(x).to_local().tolist())
            assert (masks[0] == masks[1]) == equal
    with pytest.raises(ol.CommError, match=r"multinomial draws random numbers.*manual_seed"):
        torch.multinomial(x, 1)


@pytest.mark.ranks(4)
def test_a_rank_touches_no_more_than_its_shard():
    class Largest(TorchDispatchMode):
        elements, per_rank = 0, True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta:
                self.elements = max(self.elements, result.numel())
            return result

    x = ol.shard_tensor(torch.ones(64, 64), job_mesh(), [ol.Shard(0), ol.Shard(1)])
    with Largest() as seen:
        F.dropout(x.normal_())
    assert seen.elements == 32 * 32


@pytest.mark.ranks(2)
def test_checkpointing_repeats_an_exact_draw_after_the_block_has_ended():
    x = ol.shard_tensor(leaf(4, 8), job_mesh(), [ol.Shard(0)])
    with ol.exact_rng():
        y = checkpoint(F.dropout, x, use_reentrant=True)
    F.dropout(x)
    y.sum().backward()
    assert_same(x.grad * x, y.full_tensor())


def test_unseeded_ranks_draw_the_same_plain_numbers_once_they_have_a_mesh():
    def draw():
        torch.seed()
        ol.init_mesh(dp=2)
        return torch.rand(3).tolist()

    with Pool(2) as pool:
        first, second = pool.run(draw)
    assert first == second
