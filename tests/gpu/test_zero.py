"""ZeRO-3's gathers and sums run on a stream of their own, and the host waits for none of them."""

import copy
from unittest import mock

import pytest
import torch

import oarlock as ol
from oarlock.parallel.zero.stage3 import packing
from tests.gpu.common import never_waiting
from tests.oracle import assert_same
from tests.parallel.zero.test_prefetch import Stack, gathers, model_bytes, sgd


@torch.no_grad()
def generate(model, ids):
    return [model(ids + shift) for shift in range(3)]


@pytest.mark.ranks(2)
def test_prefetched_and_kept_weights():
    plain, ids = Stack().to(ol.device()), torch.arange(8).view(4, 2).to(ol.device())
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(dp=2), zero=3)

    def step(each):
        each.zero_grad()
        each(ids).sin().mean().backward()
        sgd(each).step()

    with mock.patch.object(packing, "LARGE_BYTES", 500):
        for each in (plain, model) * 2:
            step(each)
        with never_waiting():
            step(model)
        step(plain)
        with ol.record() as log:
            got = generate(model, ids)
    assert_same(got, generate(plain, ids), rtol=1e-3, atol=1e-3)
    assert sum(gathers(log)) == model_bytes(plain)
