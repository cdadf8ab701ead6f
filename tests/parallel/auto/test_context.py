"""Unmodified models on a split sequence, under "cp" and under "tp", against themselves in one process."""

import copy

import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same, traffic
from tests.parallel.auto.common import CLOSE, assert_trains_alike, gradients, stirred
from tests.parallel.auto.test_families import causal_families
from tests.tensor.test_sequence import saved_bytes

QUICK = ["bloom", "gemma2"]
pytestmark = pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")


def model_of(family, attention=None, **special):
    from transformers import AutoModelForCausalLM

    from tests.parallel.auto import tiny

    return stirred(AutoModelForCausalLM.from_config(tiny.config_of(family, **special), attn_implementation=attention))


def batch_of(kind, rows, length):
    from tests.parallel.auto import tiny

    batch = tiny.text(rows, length)
    if kind == "padded":
        return batch
    positions = {"position_ids": (torch.arange(length) % 5).expand(rows, -1), "use_cache": False}
    return {"input_ids": batch["input_ids"], "labels": batch["labels"]} | (positions if kind == "packed" else {})


def step(model, batch):
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    return output.loss, output.logits, gradients(model)


def assert_steps_alike(model, plain, batch):
    """Returns the log of the parallel step."""
    with ol.record() as log:
        got = step(model, batch)
    assert_same(got, step(plain, batch), **CLOSE)
    return log


def gathered(model, batch):
    """The largest piece that forward gathers. Backward also gathers the gradient of a table of positions."""
    with ol.record() as log:
        model(**batch)
    return max((c.nbytes for c in log.collectives if c.op == "all_gather"), default=0)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("family", "attention"),
    [("mistral", "sdpa"), ("gpt2", "eager"), pytest.param("deepseek_v3", "sdpa", marks=pytest.mark.slow)],
)
def test_no_keys_or_logits_are_gathered(family, attention):
    plain = model_of(family, attention, first_k_dense_replace=2)
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(cp=-1), zero=0)
    for kind in ("plain", "padded", "packed"):
        log = assert_steps_alike(model, plain, batch := batch_of(kind, 2, 23))
        assert not log.fallbacks
        # Only ids and masks: one head's keys would be four times as large.
        assert gathered(model, batch) <= batch["input_ids"].nbytes * 2 / ol.world_size(), kind


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_rows_and_sequence_stay_split_together(family):
    plain, batch = model_of(family), batch_of("padded", 4, 15)
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(dp=2, cp=2), zero=0)
    assert_steps_alike(model, plain, batch)
    assert gathered(model, batch) <= batch["input_ids"].nbytes


@pytest.mark.ranks(2)
def test_convolutions_with_sharded_weights():
    assert_trains_alike(model_of("mamba2"), batch_of("padded", 2, 11), ol.init_mesh(cp=2), zero=3)


@pytest.mark.ranks(2)
def test_generation_and_recomputation_on_a_split_sequence():
    plain, batch = model_of("mistral"), batch_of("padded", 2, 11)
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(cp=2), zero=3)
    for is_reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        assert_steps_alike(model, plain, batch)
    prompt = {"input_ids": batch["input_ids"][:, :7], "max_new_tokens": 3, "do_sample": False}
    assert_same(model.eval().generate(**prompt), plain.eval().generate(**prompt))


def saved_share(model, plain, batch):
    own, whole = (saved_bytes(lambda each=each: each(**batch))[0] for each in (model, plain))
    return own / whole


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["plain", "padded"])
def test_a_rank_saves_about_its_share(kind):
    plain = model_of("llama")
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(cp=2), zero=0)
    assert saved_share(model, plain, batch_of(kind, 2, 256)) < 0.55


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_tp_splits_norms_and_residuals_of_long_batches(family):
    plain, batch = model_of(family), batch_of("plain", 5, 61)
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(tp=2))
    log = assert_steps_alike(model, plain, batch)
    tokens = 5 * (31 - ol.rank()) * 32 * 4

    def assert_gathers_tokens_and_no_weight(log):
        assert {c.nbytes for c in log.collectives if c.op == "all_gather"} <= {tokens, 3 * 5 * 61 * 4}  # or the loss's
        assert traffic(log).count("reduce_scatter") >= 8

    assert_gathers_tokens_and_no_weight(log)
    assert model(**batch, output_hidden_states=True).hidden_states[1].placements == [ol.Shard(1)]
    assert saved_share(model, plain, batch) < 0.63
    for is_reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        assert_gathers_tokens_and_no_weight(assert_steps_alike(model, plain, batch))
    model.gradient_checkpointing_disable()
    assert "reduce_scatter" not in traffic(assert_steps_alike(model, plain, batch_of("plain", 2, 8)))


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_tp_splits_the_stream_of_torch_s_own_encoder_and_of_a_copy():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    plain, x = torch.nn.TransformerEncoder(layer, 2), torch.randn(2, 130, 8)
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(tp=2), example=x)
    for each in (model, copy.deepcopy(model)):
        assert_same(result := each(x), plain(x), **CLOSE)
        assert result.placements == [ol.Shard(1)]


@pytest.mark.ranks(2)
def test_flex_attention_is_refused_before_anything_is_sharded():
    model = model_of("llama", "flex_attention")
    with pytest.raises(ol.UnsupportedError, match=r"flex_attention .* model\.set_attn_implementation\('sdpa'\)"):
        ol.parallelize(model, ol.init_mesh(cp=2))
    model.set_attn_implementation("sdpa")
    assert_trains_alike(model, batch_of("padded", 2, 8), ol.init_mesh(cp=2))


@pytest.mark.slow
@pytest.mark.ranks(8)
@pytest.mark.parametrize(("family", "zero", "length"), [("llama", 3, 66), ("gpt2", 1, 64), ("mistral", 2, 13)])
def test_dp_cp_and_tp_with_zero(family, zero, length):
    with ol.record() as log:
        mesh = ol.init_mesh(dp=2, cp=2, tp=2)
        assert_trains_alike(model_of(family), batch_of("padded", 4, length), mesh, zero=zero)
    assert not log.fallbacks
    assert "all_to_all" in traffic(log)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in causal_families()]
)
def test_causal_language_models(family):
    from tests.parallel.auto import tiny

    plain = stirred(tiny.causal_model(family))
    model = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(cp=2), zero=0)
    log = assert_steps_alike(model, plain, tiny.text(2, 12 if family == "reformer" else 11))
    # One family picks rows of the batch by a mask, for the adapter of each language.
    assert set(log.fallbacks) <= ({"__getitem__", "__setitem__"} if family == "xmod" else set())
