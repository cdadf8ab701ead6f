"""Tokens travel between cards, and the host waits once for each exchange."""

import copy
import warnings

import pytest
import torch

import oarlock as ol
from tests.gpu.common import hazards
from tests.oracle import assert_same
from tests.parallel.auto.common import CLOSE
from tests.parallel.experts.test_operation import ROWS, experts_module, routing


def _gradients(module, tokens, index, gates):
    module.zero_grad()
    module(tokens, index, gates).square().sum().backward()
    return {name: p.grad for name, p in module.named_parameters()}


@pytest.mark.ranks(2)
def test_experts_on_two_cards():
    torch.manual_seed(0)
    plain, mesh = experts_module("ergo", 3, "batched_mm").to(ol.device()), ol.init_mesh(ep=2)
    module = ol.parallelize(copy.deepcopy(plain), mesh)
    for among in ([0, 1], [0, 1, 2]):
        operands = [t.to(ol.device()) for t in routing(7, 2, among)]
        spread = [ol.shard_tensor(t, mesh, [ROWS]) for t in operands]
        assert_same(_gradients(module, *spread), _gradients(plain, *operands), **CLOSE)
    assert not hazards()
    if torch.cuda.device_count() >= 2:
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                _gradients(module, *spread)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [
            f"{each.filename}:{each.lineno} {each.message}" for each in caught if "a synchroniz" in str(each.message)
        ]
        assert len(waits) == 1, waits
