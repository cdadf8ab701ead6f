"""Plain and distributed operands in every position, dtype and spelling."""

import pytest
import torch
import torch.nn.functional as F

import oarlock as ol
from tests.oracle import assert_same, check, job_mesh, leaf, seeded, sweep

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: torch.sub(other=b, input=a, alpha=2),
    lambda a, b: a * b[0],
    lambda a, b: a @ b.T,
    lambda a, b: torch.cat([a, b, a], dim=1),
    lambda a, b: torch.stack(tensors=(b, a)),
    lambda a, b: torch.where(a > 0, other=b, input=a),
    lambda a, b: a.clone().mul_(b),
    lambda a, b: F.linear(a, bias=b[:, 0], weight=b),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_forward_and_backward(dtype):
    # Small integers, whose products every dtype holds exactly.
    a, b = (seeded(3, 4, seed=i).mul(2).round().to(dtype).requires_grad_(dtype.is_floating_point) for i in (0, 1))
    for function in BINARY:
        for placement in (ol.Shard(0), ol.Shard(1), ol.Replicate(), ol.Partial()):
            for layouts in ([None, [placement]], [[placement], None]):
                assert not check(function, [a, b], layouts, rtol=0, atol=0).fallbacks


@pytest.mark.ranks(2, 3, 4)
def test_every_layout():
    for function in BINARY:
        sweep(function, leaf(3, 4), leaf(3, 4, seed=1))


@pytest.mark.ranks(2)
def test_operators_with_numbers_and_other_objects():
    sweep(lambda x: (2 - x, 2 / x, x // 2, 2**x, x % 3, -x, abs(x), x > 0, ~(x > 0) & (x < 1), x * True), seeded(3, 2))
    x = ol.shard_tensor(torch.arange(4), job_mesh(), [ol.Shard(0)])
    assert [(x + number).dtype for number in (1, 1.0, True)] == [torch.int64, torch.float32, torch.int64]
    with ol.record() as log:
        assert x != None and x not in [None]  # noqa: E711
        with pytest.raises(TypeError):
            x + "text"
    assert not log.collectives


@pytest.mark.ranks(2)
def test_a_write_into_a_plain_tensor_leaves_it_plain():
    def write(x):
        plain = torch.zeros(4, 3, dtype=x.dtype)
        plain[1:] = x
        plain += x[0]
        plain[x[:, 0].argmax()] *= 2
        assert not ol.is_dist(plain)
        return plain

    sweep(write, leaf(3, 3), fallback=True)


@pytest.mark.ranks(2)
def test_shapes_that_do_not_fit_raise_torchs_own_error_though_the_shards_would():
    x = ol.shard_tensor(torch.ones(2, 3), job_mesh(), [ol.Shard(0)])
    with pytest.raises(RuntimeError, match=r"size of tensor a \(2\) must match the size of tensor b \(4\)"):
        x + ol.shard_tensor(torch.ones(4, 3), job_mesh(), [ol.Shard(0)])


@pytest.mark.ranks(2)
def test_partial_is_linear_only():
    inf = float("inf")

    def linear(x):
        return x * 2, x / 4, -x, x + x, x.T, x.sum(0)

    sweep(lambda x: (*linear(x), x + 1, x > 0, x * x, x * inf, x / 0, x.half(), x.int(), x.relu()), seeded(3, 4))
    terms = ol.shard_tensor(seeded(3, 4), job_mesh(), [ol.Partial()])
    assert all(result.placements == [ol.Partial()] for result in linear(terms))


@pytest.mark.ranks(2)
def test_an_operation_without_a_rule_warns_once_and_is_logged_each_time():
    @torch.library.custom_op("mixing_test::scale", mutates_args=("x",))
    def scale(x: torch.Tensor) -> None:
        x.mul_(x.sum())

    x = ol.shard_tensor(torch.ones(3), job_mesh(), [ol.Shard(0)])
    with ol.record() as log, pytest.warns(ol.FallbackWarning, match="mixing_test::scale") as caught:
        scale(x)
        with torch.inference_mode():
            scale(x)
    assert len(caught) == 1 and caught[0].filename == __file__ and log.fallbacks == ["mixing_test::scale"] * 2
    assert_same(x, torch.full((3,), 27.0))
