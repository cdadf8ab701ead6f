"""Views, writes, and cached reshards."""

import gc
import weakref

import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same, check, job_mesh, leaf, seeded, sweep

pytestmark = pytest.mark.ranks(2)
VIEWS = [
    lambda x: x[1:4],
    lambda x: x[:, 1],
    lambda x: x.T[1:][:, 2],
    lambda x: x.view(-1)[3:9:2],
    lambda x: x.diagonal(),
    lambda x: x[2, 1],
    lambda x: x.narrow(0, 1, 2).unsqueeze(0),
    lambda x: x.as_strided((2, 2), (3, 1), 2),
    lambda x: x.reshape(3, 5),
]


@pytest.mark.parametrize("view", range(len(VIEWS)))
def test_writes_reach_the_base_and_every_view(view):
    def program(x):
        base = x.clone()
        first, second = VIEWS[view](base), VIEWS[view](base)
        first.mul_(3)
        seen = second + 0
        base.add_(1)
        return base, first, seen, second

    sweep(program, leaf(5, 3), fallback=True)


def test_copies_stay_copies_though_a_shard_could_be_viewed():
    def program(x):
        for copy in (x[:, :2].contiguous(), x[:, :2].reshape(-1), x.T.flatten()):
            copy.zero_()
        return x

    sweep(program, seeded(2, 3))


def test_writes_that_autograd_must_not_see():
    def program(x):
        y = x * 1
        with torch.no_grad():
            y.clamp_(min=0)
        y[1:3].detach().add_(1)
        y.data[0] = 4
        return y * y

    sweep(program, leaf(4, 3), fallback=True)


def test_shapes_changed_in_place():
    def program(x):
        y = x * 1
        row = y[1]
        y.t_().unsqueeze_(0).mul_(2)
        return y, row

    sweep(program, leaf(4, 3))


def test_a_write_that_cannot_reach_its_base_raises():
    local = seeded(2, 6)[:, :3]  # it has gaps, which the global tensor is taken not to have
    flat = ol.from_local(local, job_mesh(), [ol.Shard(0)]).view(-1)
    with pytest.raises(ol.UnsupportedError, match="write would be lost"):
        flat.zero_()
    with pytest.raises(ol.UnsupportedError, match="on the base"):
        ol.shard_tensor(seeded(4, 3), job_mesh(), [ol.Shard(0)])[:, 1:].as_strided((2,), (1,), 0)


def fused_step(x):
    parameter = torch.nn.Parameter(x)
    parameter.grad = torch.ones_like(x)
    torch.optim.SGD([parameter], lr=1, fused=True).step()


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.data.sub_(1),
        lambda x: x.T.sub_(1),
        lambda x: torch._foreach_sub_([x], 1),
        lambda x: torch.sub(x, 1, out=x),
        lambda x: x.to_local().sub_(1),
        lambda x: setattr(x, "data", x - 1),
        fused_step,
    ],
)
def test_a_cached_reshard_is_dropped_after_any_write(write):
    x = ol.shard_tensor(seeded(4, 3), job_mesh(), [ol.Shard(0)])
    assert_same(x.cumsum(0), seeded(4, 3).cumsum(0))
    write(x)
    assert_same(x.cumsum(0), (seeded(4, 3) - 1).cumsum(0))


def test_writes_are_counted_in_inference_mode():
    def program(x):
        with torch.inference_mode():
            y = x + 0
            before, row = y.cumsum(0), y[1]
            y.mul_(2)
            y[2].zero_()
            return before, y.cumsum(0), row + 0

    sweep(program, seeded(4, 3), fallback=True)


def test_a_reshard_made_without_gradients_is_not_reused_with_them():
    def program(x):
        y = x * 2
        with torch.no_grad():
            y.cumsum(0)
        return y.cumsum(0)

    sweep(program, leaf(4, 3))


def test_a_plain_operand_written_between_two_uses():
    def program(x, weight):
        h = x * 1
        first = h + weight
        h.mul_(3)
        return first, h + weight

    check(program, [leaf(3), leaf(4, 3)], [None, [ol.Shard(0)]])


def test_nothing_needs_the_garbage_collector():
    gc.disable()
    try:
        x = ol.shard_tensor(leaf(4, 3), job_mesh(), [ol.Shard(0)])
        weight = ol.shard_tensor(leaf(3), job_mesh(), {})
        hidden = weight.sin()
        y = x * hidden * weight
        kept = [y.cumsum(0), y[1], y.T, y.T]
        y.sum().backward()
        references = [weakref.ref(t) for t in (x, weight, hidden, y, y.to_local(), weight.to_local(), x.grad, *kept)]
        del x, weight, hidden, y, kept
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def test_writes_through_the_shard_of_a_users_own_tensor_are_seen():
    own = seeded(4, 3).chunk(2)[ol.rank()].clone()
    x, want = ol.from_local(own.data, job_mesh(), [ol.Shard(0)]), seeded(4, 3)
    x.cumsum(0)
    if ol.rank() == 0:
        own.numpy()[:] = 0
    want[:2] = 0
    assert_same(x.cumsum(0), want.cumsum(0))


def test_resolving_a_conjugate_copies():
    sweep(lambda x: x.conj().resolve_conj().add_(1), torch.complex(seeded(4, 3), seeded(4, 3, seed=1)))


def test_as_strided_of_a_view_that_covers_its_base():
    sweep(lambda x: x.view(4, 3, 2).transpose(1, 2).as_strided((4, 5, 2), (6, 1, 1)), leaf(4, 6), fallback=True)
