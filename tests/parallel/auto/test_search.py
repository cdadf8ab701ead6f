"""The search over arrangements, in one process: against trying them all, and on what any cost model must get right."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
import transformers as hf

from oarlock.parallel.auto.choosing import workload as workloads
from oarlock.parallel.auto.choosing.cluster import Cluster
from oarlock.parallel.auto.choosing.estimate import Arrangement, Estimator
from oarlock.parallel.auto.choosing.search import Fixed, Search, sizes_from
from oarlock.parallel.auto.choosing.workload import Workload
from oarlock.parallel.auto.weights import Weights
from oarlock.parallel.dry_run.run import Example

LENGTH, WIDTH, LAYERS = 1024, 1024, 8
CLUSTER = Cluster.usual(2, is_accelerator=True)._replace(flops=2e13)


def workload_of(family="llama", rows=16, length=LENGTH, **fields):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS, "vocab_size": 4096}
    config = hf.AutoConfig.for_model(family, **sizes, num_attention_heads=8, num_key_value_heads=8, **fields)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    ids = torch.ones(2, length, dtype=torch.long)
    return Workload(Weights(model, Example((), {"input_ids": ids, "labels": ids})), True, None, (), rows)


@pytest.fixture(scope="module")
def llama():
    return workload_of()


def test_arithmetic_is_six_operations_a_weight_and_token_and_causal_attention(llama):
    weights = sum(p.numel() for name, p in llama.parameters.items() if p.ndim == 2 and "embed" not in name)
    want = 2 * LENGTH * 6 * (weights + LAYERS * LENGTH * WIDTH)
    for tp in (1, 2):
        assert sum(each.flops.sum() for each in llama.figures(tp).passes) == pytest.approx(want / tp, rel=1e-3)


def test_blocks_that_are_skipped_cost_what_they_would_have(monkeypatch):
    def run():
        kinds = ["full_attention", "sliding_attention"] * 3 + ["full_attention"] * 2
        figures = workload_of("gemma2", length=64, layer_types=kinds, sliding_window=8, head_dim=128).figures(1)
        ran = {call.origin.site.module.split(".")[2] for part in figures.parts if part.block for call in part.work}
        return len(ran), figures.part_of, np.array([*figures.passes[0], figures.saved, figures.kept, figures.again])

    count, parts, skipping = run()
    monkeypatch.setattr(workloads, "_SHALLOW", LAYERS)
    whole = run()
    assert count < LAYERS
    assert whole[:2] == (LAYERS, parts)
    np.testing.assert_allclose(skipping, whole[2])


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_what_trying_everything_does(llama, seed):
    draw = random.Random(seed)
    estimator = Estimator(llama, CLUSTER._replace(network=10 ** draw.uniform(8.5, 10.5)))
    cap, times = draw.uniform(0.4, 1.2) * 2**30, []
    for pp, cp, tp in itertools.product((1, 2, 4), (1, 2, 4), (1, 2)):
        for zero, count, blocks in itertools.product(range(4), (1, 2, 4, 8, 16), range(0, LAYERS + 1, 2)):
            if pp * cp * tp <= 4 and (dp := 4 // (pp * cp * tp)) * count <= 16:
                sizes = sizes_from(pp=pp, dp=dp, cp=cp, tp=tp)
                way = Arrangement(sizes, zero, count, recomputed=estimator.recomputable(tp, blocks))
                times += [estimator.seconds(way)] if estimator.need(way).total <= cap else []
    found = Search(estimator, 4, Fixed()).fastest(cap, 3)
    assert len({each.arrangement.sizes for each in found}) == len(found) > 0
    assert all(each.need.total <= cap and math.prod(dict(each.arrangement.sizes).values()) == 4 for each in found)
    assert found[0].seconds <= 1.05 * min(times)


def test_a_slow_network_carries_only_a_pipeline(llama):
    def best(network):
        return Search(Estimator(llama, CLUSTER._replace(network=network)), 4, Fixed()).fastest(math.inf)[0].arrangement

    assert best(CLUSTER.bandwidth).sizes == (("dp", 4),)
    assert best(3e8).sizes[0] == ("pp", 2)
    assert best(3e8).microbatches > 2


def test_a_group_is_as_fast_as_its_slowest_link():
    cluster, sizes = Cluster.usual(8, True), {"pp": 2, "dp": 4, "cp": 2, "tp": 4}
    found = [cluster.link(sizes, names) for names in (["tp"], ["cp"], ["dp", "cp"], ["pp"])]
    assert [(link.ranks, link.bandwidth == cluster.network) for link in found] == [
        *((4, False), (2, False)),
        *((8, True), (2, True)),
    ]


def test_one_long_row_is_split_along_the_sequence_without_a_real_mask():
    workload = workload_of("mistral", rows=1, length=1 << 17, sliding_window=4096)
    assert (
        Search(Estimator(workload, CLUSTER._replace(per_host=1)), 4, Fixed())
        .fastest(math.inf)[0]
        .arrangement.size("cp")
        == 4
    )


def test_experts_are_spread_where_gathering_them_would_cost_more():
    estimator = Estimator(workload_of("mixtral", rows=4, length=256), CLUSTER._replace(per_host=1))
    assert Search(estimator, 4, Fixed(microbatches=1)).fastest(math.inf)[0].arrangement.size("ep") > 1
    assert estimator.seconds(Arrangement(sizes_from(ep=4))) < estimator.seconds(Arrangement(sizes_from(dp=4))) / 2
