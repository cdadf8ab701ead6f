"""Calls that skip `__torch_function__` get the full value or an error: never a bare shard, never a lost gradient."""

import numpy as np
import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same, job_mesh, leaf, seeded, sweep

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("ignore:To copy construct")]


@pytest.mark.parametrize(
    "program",
    [
        lambda x: torch.tensor(x),
        lambda x: torch.as_tensor(x, dtype=torch.float32) * 2,
        lambda x: torch.as_tensor(x) * 2,
        lambda x: torch.ones(1).new_tensor(x),
        lambda x: torch.tensor([x[0, 0], x[3, 1]]),
        lambda x: torch.full((2,), x.detach().sum()),
        lambda x: torch.ones(9)[: (x > 0).sum()],
        lambda x: torch.vmap(torch.sum)(x),
        lambda x: torch.vmap(lambda row: row.view(3, 1) * row)(x.detach()),
        lambda x: torch.Tensor(x.detach().float()),
        lambda x: torch.func.grad(lambda t: t.sin().sum())(x),
        lambda x: torch.from_numpy(np.array(x.detach())),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.stack(list(x)),
    ],
)
def test_the_full_value_arrives(program):
    sweep(program, leaf(4, 3), fallback=True)


@pytest.mark.parametrize(
    ("program", "text"),
    [
        (lambda x: setattr(torch.ones(4, 3), "data", x), "full_tensor"),
        (torch.utils.dlpack.to_dlpack, "Cannot access data pointer"),
        (torch.from_dlpack, "full_tensor"),
        (torch.distributed.all_reduce, "to_local"),
        (lambda x: torch.Tensor(x.float().requires_grad_()), "full_tensor"),
        (lambda x: x.data_ptr(), "full_tensor"),
        (lambda x: x.untyped_storage(), "full_tensor"),
        (lambda x: torch.ones(1).double().set_(x), "full_tensor"),
        (lambda x: x.set_(torch.ones(3)), "full_tensor"),
        (lambda x: torch.vmap(lambda row: row * x)(seeded(2, 3)), "full_tensor"),
        (lambda x: torch.func.grad(lambda t: (t * x).sum())(seeded(3)), "full_tensor"),
        (lambda x: np.asarray(x).fill(0), "read-only"),
    ],
)
def test_what_cannot_work_raises(program, text):
    with pytest.raises((RuntimeError, ValueError), match=text):
        program(ol.shard_tensor(seeded(4, 3), job_mesh(), [ol.Shard(0)]))


def test_a_distributed_cotangent_for_a_plain_result():
    x = leaf(4, 3)
    x.sin().backward(ol.shard_tensor(seeded(4, 3), job_mesh(), [ol.Shard(0)]))
    assert not ol.is_dist(x.grad)
    assert_same(x.grad, x.cos() * x)
