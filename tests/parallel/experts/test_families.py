"""Every tiny causal family that has experts, under "ep", against itself in one process."""

import copy
import importlib.util
import re
from pathlib import Path

import pytest

import oarlock as ol
from oarlock.parallel.experts import stacks_of
from tests.oracle import assert_same
from tests.parallel.auto.common import CLOSE, assert_trains_alike, held, stirred, train
from tests.parallel.auto.test_families import causal_families

QUICK = ["gpt_oss", "llama4_text"]
UNROUTED = {"jetmoe", "llama4", "llama4_text"}
"""Their experts modules do not declare how they work, so the usual rules serve."""
_SWITCHED_ON = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
SPECIAL = {
    **dict.fromkeys(["gemma4", "gemma4_text"], _SWITCHED_ON),
    "flint": {"mlp_only_layers": [0]},
    "kolibri1_1": {"mlp_only_layers": [0]},
}
"""With the usual tiny config these have only dense layers, so the sweeps of "dp", "cp" and "tp" miss their experts."""


def families_with_experts():
    models = Path(importlib.util.find_spec("transformers").origin).parent / "models"

    def has_experts(family):
        name = family.replace("-", "_").removesuffix("_text")
        source = models / name / f"modeling_{name}.py"
        return source.exists() and re.search(r"^class \w+Experts\(", source.read_text(), re.M)

    return list(filter(has_experts, causal_families()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in families_with_experts()]
)
def test_causal_language_models(family):
    from tests.parallel.auto import tiny

    plain = stirred(tiny.hf.AutoModelForCausalLM.from_config(tiny.config_of(family, **SPECIAL.get(family, {}))))
    batch = tiny.text() | {"output_router_logits": True}
    for name in ("dp", "cp", "tp") * (family in SPECIAL):
        model, results = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(**{name: 2}), zero=0), []
        for each in (model, copy.deepcopy(plain)):
            with ol.record() as log:
                results.append(train(each, batch, steps=1))
            assert not log.fallbacks
        assert_same(*results, name, **CLOSE)
    with ol.record() as log:
        model = assert_trains_alike(plain, batch, ol.init_mesh(ep=2), zero=0)
    assert not log.fallbacks
    assert held(stacks_of(model)) == 0.5
    assert family in UNROUTED or any(collective.op == "all_to_all" for collective in log.collectives)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")
def test_experts_that_lie_one_below_the_other():
    from tests.parallel.auto import tiny

    attention = tiny.hf.models.dbrx.configuration_dbrx.DbrxAttentionConfig(clip_qkv=8.0)
    attention.rope_theta = 10000.0
    experts = {"hidden_size": 32, "ffn_hidden_size": 16, "moe_top_k": 2}
    sizes = {"d_model": 32, "n_heads": 4, "n_layers": 1, "vocab_size": tiny.VOCABULARY}
    plain = stirred(tiny.hf.DbrxForCausalLM(tiny.hf.DbrxConfig(attn_config=attention, ffn_config=experts, **sizes)))
    assert held(stacks_of(assert_trains_alike(plain, tiny.text(), ol.init_mesh(ep=2)))) == 0.5
