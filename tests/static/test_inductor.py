"""One small training step through Inductor, with all that it would get wrong if left to itself."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import oarlock as ol
from tests.pool import Pool

# Trying out the CPU's vector instructions, and precompiling headers, would take longer than all the rest.
QUICK_COMPILER = {
    "ATEN_CPU_CAPABILITY": "default",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def train(wrap):
    torch.manual_seed(0)
    layer = ol.shard_layer(nn.Linear(4, 3, bias=False), ol.init_mesh(tp=2), {"weight": [ol.Shard(1)]})
    optimizer, seen = torch.optim.SGD(layer.parameters(), 0.1), []

    @wrap
    def step(x):
        before = x[0] + 1
        ol.broadcast(x, 1)
        ol.all_reduce(before[:1].clone(), ol.ReduceOp.MAX)
        layer(F.dropout(x, 0.5)).full_tensor().square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return before, x[0] + 1

    for turn in range(3):
        x = torch.arange(8.0).view(2, 4) / (2 + turn + ol.rank())
        with ol.record() as log:
            results = step(x)
        seen.append((results, x, layer.weight.full_tensor(), len(log.collectives)))
        optimizer.param_groups[0]["lr"] /= 2
    return seen


def compare():
    from torch._inductor import metrics

    assert_close(train(ol.to_static(backend="inductor")), train(lambda step: step))
    assert metrics.generated_kernel_count > 0


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_a_compiled_step_keeps_its_effects_random_numbers_and_learning_rate():
    with Pool(2, QUICK_COMPILER) as pool:
        pool.run(compare)
