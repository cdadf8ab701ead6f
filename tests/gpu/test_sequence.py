"""Attention over a split sequence on the device: by heads with two of them, and round a ring with three."""

import pytest
import torch
import torch.nn.functional as F

import oarlock as ol
from tests.gpu.common import never_waiting
from tests.oracle import assert_same, seeded, spread, traffic

LENGTH = 16


@pytest.mark.ranks(2)
@pytest.mark.parametrize("heads", [2, 3])
@pytest.mark.parametrize(("dropout", "is_causal"), [(0.0, False), (0.25, True)])
def test_backward_drops_what_forward_dropped_and_the_host_never_waits(heads, dropout, is_causal):
    """With the identity as values, the result shows which weights were kept."""
    mesh, device, shape = ol.init_mesh(cp=2), ol.device(), (2, heads, LENGTH, LENGTH)
    whole = [*(seeded(*shape, seed=seed).float() for seed in (0, 1)), torch.eye(LENGTH).expand(shape)]
    whole = [t.to(device).clone().requires_grad_() for t in whole]
    shards = [spread(t, mesh, [ol.Shard(2)]) for t in whole]
    cotangent = seeded(*shape, seed=2).float().to(device)
    sees = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device).tril()
    with ol.record() as log, never_waiting():
        result = F.scaled_dot_product_attention(*shards, None if is_causal else sees, dropout, is_causal)
        result.backward(cotangent)
    assert set(traffic(log)) == {"all_to_all"}

    kept = result.full_tensor().detach() != 0
    assert abs(kept.sum().item() / (2 * heads * sees.sum().item()) - (1 - dropout)) < 0.08
    assert not dropout or not torch.equal(kept[:, 0], kept[:, -1])
    weights = (whole[0] @ whole[1].mT / LENGTH**0.5).masked_fill(~sees, -torch.inf).softmax(-1)
    want = (weights * kept / (1 - dropout)) @ whole[2]
    want.backward(cotangent)
    assert_same([result, *(t.grad for t in shards)], [want, *(t.grad for t in whole)], atol=1e-4, rtol=1e-4)
