"""Which tensors share memory: strides, `.data`, `.grad`, copies and NumPy arrays."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import oarlock as ol
from tests.oracle import assert_same, check, job_mesh, leaf, seeded, sweep

pytestmark = pytest.mark.ranks(2)
ROWS, COLUMNS, WHOLE = [ol.Shard(0)], [ol.Shard(1)], [ol.Replicate()]


def placed(value, placements=ROWS):
    return ol.shard_tensor(value, job_mesh(), placements)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: F.conv2d(channels_last(x), seeded(4, 4, 2, 2)),
        lambda x: F.conv_transpose2d(x, channels_last(seeded(4, 2, 2, 2))),
        lambda x: F.conv2d(x[0], channels_last(seeded(4, 4, 2, 2))),
        lambda x: F.group_norm(channels_last(x), 2),
        lambda x: F.pad(channels_last(x), (1, 1, 1, 1), "reflect"),
        lambda x: F.pixel_shuffle(channels_last(x), 2),
        lambda x: F.logsigmoid(channels_last(x)),
        lambda x: F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3),
        lambda x: torch.xlogy(x.mT.abs(), x.mT.abs()),
        lambda x: x.mT + x.cumsum(0).mT,
    ],
)
def test_results_have_one_processs_strides(layer):
    def program(x):
        y = layer(x)
        y.contiguous().mul_(2)
        y.flatten(1).add_(1)
        return y, torch.tensor(y.stride())

    for placements in (ROWS, COLUMNS):
        check(program, [seeded(3, 4, 3, 3)], [placements])


def test_from_local_keeps_the_order_of_strides():
    x = ol.from_local(seeded(3, 2).T, job_mesh(), ROWS)
    x.contiguous().zero_()
    assert x.stride() == (1, 4)
    assert_same(x, seeded(3, 2).T.repeat(2, 1))


@pytest.mark.parametrize("hook", [lambda g: g.mul_(3), lambda g: (g.mul_(3), None)[1], lambda g: g.view(-1).view(4, 3)])
def test_the_gradient_of_a_mean_is_dense(hook):
    def program(x):
        h = x * 2
        h.register_hook(hook)
        return h.mean()

    sweep(program, leaf(4, 3))


def test_contiguous_copies_a_broadcast_gradient():
    def program(x):
        h = x * 2
        h.register_hook(lambda g: g.contiguous().index_fill_(1, torch.tensor([0]), 0))
        return h.sum(1)

    sweep(program, leaf(4, 3), fallback=True)


def test_a_slice_keeps_its_hook_and_its_memory():
    def program(x):
        h = x * 2
        part = h[1:4]
        part.register_hook(torch.sin)
        before = part * 3
        h.data.neg_()
        h.data = h.data + 5
        return before, part, h

    sweep(program, leaf(5, 3), fallback=True)


def test_slices_follow_requires_grad_and_backward():
    def program(x):
        w = x.clone()
        early = w[1:3]
        w.requires_grad_().sin().sum().backward()
        part = w.grad.data[1:3]
        w.cos().sum().backward()
        return part, torch.tensor(early.requires_grad)

    sweep(program, seeded(4, 3))


def test_results_and_gradients_keep_their_layouts_under_new_data():
    def program(x, value):
        w = x.detach().clone().requires_grad_()
        for _ in range(2):
            h = w * 2
            h.data = value + 1
            h.sin().sum().backward()
            w.grad.data = w.grad + value
        return w.grad

    for layouts in ([ROWS, COLUMNS], [WHOLE, [ol.Partial()]], [COLUMNS, None], [[ol.Partial()], ROWS]):
        check(program, [seeded(4, 4), seeded(4, 4, seed=1)], layouts)


@pytest.mark.parametrize("layouts", [[ROWS, WHOLE], [ROWS, ROWS], [WHOLE, None], [WHOLE, COLUMNS]])
def test_an_assigned_gradient_shares_memory(layouts):
    def program(x, buffer):
        w = x.clone().requires_grad_()
        w.grad = buffer
        w.sin().sum().backward()
        buffer.mul_(2)
        return w.grad

    check(program, [seeded(4, 3), seeded(4, 3, seed=1)], layouts)


def test_a_replicated_tensor_shares_a_flat_buffer_and_a_sharded_one_refuses():
    flat, w = torch.zeros(8), placed(torch.ones(2, 2), WHOLE)
    w.data = flat[4:].view(2, 2)
    w.add_(1)
    assert flat.tolist() == [0] * 4 + [1] * 4
    w = placed(torch.ones(2, 2))
    for name, buffer in [("data", flat), ("data", placed(flat)), ("grad", flat), ("grad", placed(flat, WHOLE))]:
        with pytest.raises(ol.UnsupportedError, match="clone"):
            setattr(w, name, buffer[4:].view(2, 2))
    torch.nn.utils.vector_to_parameters(flat, [w])
    w.data = w.data[:1]
    assert_same(w, torch.zeros(1, 2))


def test_backward_uses_the_data_that_a_replicated_weight_has_by_then():
    def program(x, w):
        y = x * w
        w.data = w.data.sign()
        return y

    check(program, [leaf(4, 3), leaf(3)], [ROWS, WHOLE])


@pytest.mark.parametrize(
    "use", [lambda h: h.cumprod(0), lambda h: h[1:3].sin(), lambda h: torch.dist(h, seeded(4, 3, seed=1))]
)
@pytest.mark.parametrize("write", [lambda h: h.data.zero_(), lambda h: setattr(h, "data", h.data * 2)])
@pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")
def test_backward_never_uses_an_outdated_copy(use, write):
    h = placed(leaf(4, 3)) * 2
    loss = use(h).sum()
    write(h)
    with pytest.raises(ol.UnsupportedError, match="only a copy"):
        loss.backward()


def test_backward_refuses_a_leaf_that_was_placed_anew():
    w = placed(leaf(4, 4))
    loss = (w * 2).sum()
    w.data = placed(seeded(4, 4), COLUMNS)
    with pytest.raises(ol.UnsupportedError, match="Run forward again"):
        loss.backward()
    (w * 2).sum().backward()
    assert_same(w.grad, torch.full_like(seeded(4, 4), 2))


def test_copies_of_parameters():
    w = placed(torch.nn.Parameter(seeded(4, 3)))
    w.sum().backward()
    shallow, deep = copy.copy(w), copy.deepcopy(w)
    w.data.add_(1)
    assert all(isinstance(t, torch.nn.Parameter) and t.requires_grad and t.grad is None for t in (shallow, deep))
    assert_same([shallow, deep], [seeded(4, 3) + 1, seeded(4, 3)])


def test_a_deep_copy_keeps_views_tied():
    def program(x):
        base, part, inner = copy.deepcopy([x, x[1:], x[1:][:2, 1]])
        base.add_(1)
        inner.mul_(2)
        return base, part, inner

    sweep(program, seeded(4, 3), fallback=True)


def test_a_functions_view_of_a_slice_is_a_view_of_the_base():
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))

    def program(x):
        view = Same.apply(x[1:3])
        x.add_(1)
        return view.mul_(2)

    sweep(program, seeded(4, 3), fallback=True)


def test_an_operator_that_writes_to_raw_memory():
    with torch.library._scoped_library("aliases", "FRAGMENT") as library:
        library.define("add_into(Tensor x, Tensor(a!) total) -> ()")
        library.impl("add_into", lambda x, total: total.numpy().__iadd__(x.numpy()) is None or None, "CPU")
        sweep(lambda x: torch.ops.aliases.add_into(x * 2, x), seeded(4, 3), fallback=True)


def test_the_local_part_of_a_linked_view_is_read_only():
    x = placed(leaf(4, 3))
    local = (x * 1)[1:3].to_local()
    assert_same(local + 0, seeded(4, 3)[1:3])
    local.sum().backward()
    assert x.grad.sum().item() == 6
    for write in (torch.Tensor.zero_, lambda t: t.data[0].add_(1), lambda t: t.__iadd__(1), torch.nn.init.ones_):
        with pytest.raises(ol.UnsupportedError, match="view itself"):
            write(x.detach()[1:3].to_local())


@pytest.mark.parametrize("write", [lambda local: local.data.add_(1), lambda local: local.numpy().__iadd__(1)])
def test_uncounted_writes_to_a_local_part_are_seen(write):
    x = placed(seeded(4, 3)) + 0
    local, part = x.to_local(), x[1:3]
    for step in (1, 2):
        x.cumsum(0)
        write(local if step == 1 else x.to_local())
        assert_same([x.cumsum(0), part], [(seeded(4, 3) + step).cumsum(0), seeded(4, 3)[1:3] + step])


def test_writes_to_an_array_reach_its_tensor():
    def program(x):
        array = x.detach().numpy()
        array[array < 0] = 0
        array[1:] *= 2
        array.T[0].fill(7)
        np.copyto(array[0], 3.0)
        np.clip(array, 0, 5, out=array)
        assert {type(a) for a in (array + 1, array.copy(), pickle.loads(pickle.dumps(array)))} == {np.ndarray}
        return torch.tensor(array), torch.tensor(array.mean())

    sweep(program, seeded(4, 3))


def test_an_outdated_array_is_refused():
    x = placed(seeded(4, 3))
    array = x.numpy()
    x.add_(1)
    with pytest.raises(ol.UnsupportedError, match=r"numpy\(\) again"):
        array.sum()


@pytest.mark.parametrize("autocast", [False, True])
def test_float16_terms_do_not_overflow(autocast):
    def program(x, w, bias):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            return F.linear(x, w, bias)

    dtype = torch.float32 if autocast else torch.float16
    values = ([[400.0, 400.0]], [[400.0, -398.0]], [1.0])
    check(program, [torch.tensor(v, dtype=dtype, requires_grad=True) for v in values], [COLUMNS, COLUMNS, WHOLE])
