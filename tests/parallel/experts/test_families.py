"""Every tiny causal family that has experts, under "ep" and "dp", against itself in one process."""

import copy
import importlib.util
import re
from pathlib import Path

import pytest

import oarlock as ol
from oarlock.parallel.experts import stacks_of
from tests.parallel.auto.common import assert_trains_alike, held, stirred
from tests.parallel.auto.test_families import causal_families

QUICK = ["gpt_oss", "llama4_text"]
UNROUTED = {"jetmoe", "llama4", "llama4_text"}
"""Their experts modules do not declare how they work, so the usual rules serve."""
DENSE = {"gemma4", "gemma4_text"}
"""Their experts are optional, and off by default."""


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
    import transformers

    from tests.parallel.auto import tiny

    if family in DENSE:
        config = tiny.config_of(family, enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=16)
        plain = stirred(transformers.AutoModelForCausalLM.from_config(config))
    else:
        plain = stirred(tiny.causal_model(family))
    batch = tiny.text() | {"output_router_logits": True}
    for name in ("dp", "ep"):
        with ol.record() as log:
            model = assert_trains_alike(copy.deepcopy(plain), batch, ol.init_mesh(**{name: 2}), zero=0)
        assert not log.fallbacks
    assert held(stacks_of(model)) == 0.5
    assert family in UNROUTED or any(collective.op == "all_to_all" for collective in log.collectives)
