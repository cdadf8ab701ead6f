"""Unmodified `transformers` models as pipelines, against themselves in one process."""

import copy
from unittest import mock

import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same
from tests.parallel.auto.common import CLOSE, held, stirred
from tests.parallel.auto.test_families import OTHERS, causal_families
from tests.parallel.pipeline.common import Stack, assert_pipelines_alike, in_a_loop, scheduled, tokens, train

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")
QUICK = ["gpt2", "mixtral"]


def tiny(family, **special):
    from tests.parallel.auto import tiny

    model = tiny.hf.AutoModelForCausalLM.from_config(tiny.config_of(family, **special))
    return stirred(model), [tiny.text(3, 8), tiny.text(3, 8), tiny.text(4, 6)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", [pytest.param(n, marks=[] if n in QUICK else slow) for n in causal_families()])
def test_causal_language_models(family):
    plain, batches = tiny(family)
    # One family's router draws noise, and another family seeds itself from the clock.
    with ol.record() as log, ol.exact_rng(), mock.patch("torch.seed", return_value=0):
        model = assert_pipelines_alike(plain, batches[:2], ol.init_mesh(pp=2), steps=1)
    assert not log.fallbacks
    assert 0 < held(model.parameters()) < 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n == "bart" else slow) for n in OTHERS])
def test_encoder_decoders_and_models_of_images_and_speech(name):
    plain, batch, loss_of = OTHERS[name]()
    assert_pipelines_alike(stirred(plain), [batch, batch], ol.init_mesh(pp=2), loss_of=loss_of, steps=1, example=batch)


@slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["mt5", "bart"])
def test_an_interleaved_encoder_decoder_generates(name):
    plain, batch, _ = OTHERS[name]()
    assert_pipelines_alike(stirred(plain), [batch] * 4, ol.init_mesh(pp=2), stages=4)
    model, ask = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(pp=2), stages=4), {"max_new_tokens": 3}
    assert_same(model.eval().generate(batch["input_ids"], **ask), plain.eval().generate(batch["input_ids"], **ask))


@pytest.mark.ranks(2)
def test_generation():
    plain, (batch, *_) = tiny("llama", tie_word_embeddings=True)
    model, prompt = ol.parallelize(copy.deepcopy(plain), ol.init_mesh(pp=2)).eval(), batch["input_ids"][:, :4]
    for options in ({"do_sample": False}, {"do_sample": True}, {"num_beams": 2}):
        found = []
        for each in (model, plain.eval()):
            torch.manual_seed(0)
            with ol.record() as log, ol.exact_rng():
                found.append(each.generate(prompt, max_new_tokens=3, **options))
            assert all(sent.nbytes < plain.lm_head.weight.nbytes for sent in log.collectives)
        assert_same(*found, options)


@pytest.mark.ranks(2)
def test_dropout_under_the_model_s_own_gradient_checkpointing():
    plain, batches = tiny("gpt2")
    for module in plain.modules():
        module.p = 0.1
    plain.gradient_checkpointing_enable()
    with ol.exact_rng():
        assert_pipelines_alike(plain, batches, ol.init_mesh(pp=2))


@slow
@pytest.mark.ranks(2, 4)
def test_a_balancing_loss():
    plain, batches = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    assert_pipelines_alike(plain, batches, ol.init_mesh(pp=2, dp=-1), steps=1)


@slow
@pytest.mark.ranks(8)
@pytest.mark.parametrize(
    ("family", "mesh", "zero"),
    [
        ("llama", {"pp": 2, "dp": 2, "tp": 2}, 1),
        ("llama", {"dp": 2, "tp": 2, "pp": 2}, 3),
        ("gpt2", {"pp": 2, "cp": 2, "tp": 2}, 2),
        ("mixtral", {"pp": 2, "ep": 2, "dp": 2}, 0),
        ("mixtral", {"pp": 2, "dp": 2, "ep": 2}, 3),
    ],
    ids=str,
)
def test_three_kinds_at_once(family, mesh, zero):
    plain, batches = tiny(family, **{"output_router_logits": True} if family == "mixtral" else {})
    model = assert_pipelines_alike(plain, batches, ol.init_mesh(**mesh), zero=zero)
    assert held(model.parameters()) < 0.45


@pytest.mark.ranks(2)
def test_an_adapter_that_is_added_later():
    import peft

    (plain, batches), found = tiny("llama"), []
    for model, run in ((ol.parallelize(copy.deepcopy(plain), ol.init_mesh(pp=2)), scheduled(None)), (plain, in_a_loop)):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
        found.append(train(model, batches, run))
    assert_same(*found, **CLOSE)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("zero", [pytest.param(0, marks=slow), 1])
def test_a_checkpoint_loads_at_any_other_cut(tmp_path, zero):
    def start(model):
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)}

    def step(state):
        state["optimizer"].zero_grad()
        ol.forward_backward(state["model"], batches)
        state["optimizer"].step()

    batches, want = tokens(2), start(Stack(4, lambda: torch.nn.BatchNorm1d(3)))
    batches = [ids[:, :3] for ids in batches]
    state = start(
        ol.parallelize(copy.deepcopy(want["model"]), ol.init_mesh(pp=2, dp=2), zero=zero, stages=["blocks.1"])
    )
    for i, (mesh, stages) in enumerate([({"pp": 4}, None), ({"tp": 2, "pp": 2}, 4), ({"dp": 4}, None)]):
        step(want), step(state)
        ol.save_state_dict(state, tmp_path / str(i))
        with torch.device("meta"):
            model = Stack(4, lambda: torch.nn.BatchNorm1d(3))
        state = start(ol.parallelize(model, ol.init_mesh(**mesh), stages=stages))
        ol.load_state_dict(state, tmp_path / str(i))
        assert_same(model.state_dict(), want["model"].state_dict(), mesh, rtol=1e-3, atol=1e-4)


@pytest.mark.ranks(2)
def test_from_the_meta_device_and_from_pretrained(tmp_path):
    plain, batches = tiny("llama", tie_word_embeddings=True)
    ol.save_pretrained(ol.parallelize(copy.deepcopy(plain), ol.init_mesh(pp=2)), tmp_path)
    model = ol.from_pretrained(tmp_path, ol.init_mesh(pp=2), stages=["model.layers.1"]).train()
    assert held(model.model.layers[ol.rank()].parameters()) == 1
    assert held(model.model.layers[1 - ol.rank()].parameters()) == 0
    assert_same(train(model, batches, scheduled(None)), train(plain, batches, in_a_loop), **CLOSE)
    born = []
    for mesh in (ol.init_mesh(pp=2), ol.init_mesh(dp=2)):
        with torch.device("meta"):
            born.append(ol.parallelize(type(plain)(plain.config), mesh))
        torch.manual_seed(0)
        ol.materialize(born[-1])
    assert_same(train(born[0], batches, scheduled(None))[0], train(born[1], batches, in_a_loop)[0], **CLOSE)


@pytest.mark.ranks(4)
def test_a_write_to_a_pending_sum_crosses_stages():
    class Writer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(8, 32), torch.nn.Linear(32, 8, bias=False)

        def forward(self, x):
            return self.down(self.up(x).tanh()).relu_()

    batches, mesh = [torch.randn(3, 8)] * 2, ol.init_mesh(pp=2, tp=2)
    plain = torch.nn.Sequential(Writer(), Writer())
    assert_pipelines_alike(plain, batches, mesh, loss_of=lambda model, x: model(x).sum(), steps=1, example=batches[0])
