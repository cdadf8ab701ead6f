"""Unmodified models of many families under `ol.parallelize`, against themselves in one process."""

import copy
import functools
import importlib.util
import re
from pathlib import Path

import pytest
import torch

import oarlock as ol
from tests.oracle import assert_same
from tests.parallel.auto.common import assert_trains_alike, held, own_loss, stirred

QUICK = ["bloom", "gemma2", "mamba2", "phi3", "qwen3_moe"]
NOT_TINY = """blt cohere_compass_text dbrx dory dots3_note dots3_note_text gemma3n gemma4_assistant
gemma4_unified_assistant git musicgen musicgen_melody qwen4_exp qwen4_exp_text"""
"""In one plain process, these need more than a small config and a batch of text."""
pytestmark = pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")


def causal_families():
    """Read from the source, since importing `transformers` would slow down every collection."""
    source = Path(importlib.util.find_spec("transformers").origin).parent / "models/auto/modeling_auto.py"
    table = re.search(r"^MODEL_FOR_CAUSAL_LM_MAPPING_NAMES = (.*?)^\)", source.read_text(), re.M | re.S)[1]
    return [name for name in re.findall(r'\(\s*"([^"]+)",', table) if name not in NOT_TINY.split()]


def assert_right_under_dp_and_tp(plain, batch, loss_of=own_loss):
    spread = []
    for mesh, zero in ((ol.init_mesh(dp=2), 3), (ol.init_mesh(tp=2), None)):
        trained = copy.deepcopy(plain)
        model = assert_trains_alike(trained, batch, mesh, loss_of, zero=zero)
        assert held(model.parameters()) < 0.65
        spread.append((model, trained))
    return spread


def test_the_table_of_families_is_read_whole():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    assert sorted(causal_families() + NOT_TINY.split()) == sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in causal_families()]
)
def test_causal_language_models(family):
    from tests.parallel.auto import tiny

    with ol.record() as log:
        spread = assert_right_under_dp_and_tp(stirred(tiny.causal_model(family)), tiny.text())
    # One family picks rows of the batch by a mask, for the adapter of each language.
    assert set(log.fallbacks) <= ({"__getitem__", "__setitem__"} if family == "xmod" else set())
    prompt = {"input_ids": tiny.text()["input_ids"][:, :4], "max_new_tokens": 3, "do_sample": False}
    for model, plain in spread if family in QUICK else ():
        assert_same(model.eval().generate(**prompt), plain.eval().generate(**prompt))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dim", "rows"), [("dp", 1), ("cp", 2)])
def test_a_split_sequence(dim, rows):
    from tests.parallel.auto import tiny

    batch = tiny.text(rows, 7)
    if rows == 1:  # two documents, packed
        batch = {"input_ids": batch["input_ids"], "labels": batch["labels"], "use_cache": False}
        batch["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    model = assert_trains_alike(stirred(tiny.causal_model("mistral")), batch, ol.init_mesh(**{dim: 2}), zero=2)
    assert model(**batch).logits.placements == [ol.Shard(1)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_tp_communicates_no_more_than_a_hand_plan(name):
    from tests.parallel.families import FAMILIES

    family, mesh, sizes = FAMILIES[name](), ol.init_mesh(tp=2), []
    by_hand = ol.shard_layer(copy.deepcopy(family.model), mesh, {key: [shard] for key, shard in family.plan.items()})
    for model in (ol.parallelize(family.model, mesh), by_hand):
        with ol.record() as log:
            model(**family.batch).loss.backward()
        sizes.append(sum(collective.nbytes for collective in log.collectives))
    assert sizes[0] <= sizes[1]


@pytest.mark.ranks(2)
def test_tp_leaves_the_residual_stream_of_an_image_model_whole():
    model, batch, _ = _vision_model("vit", num_hidden_layers=6)
    ol.parallelize(model, ol.init_mesh(tp=2))(**batch)
    with ol.record() as log:
        model(**batch).loss.backward()
    assert [collective.op for collective in log.collectives] == ["all_reduce"] * 4 * 6


def _text_model(auto, family, **special):
    from tests.parallel.auto import tiny

    config = tiny.config_of(family, is_decoder=False, decoder_start_token_id=0, **special)
    return getattr(tiny.hf, auto).from_config(config), tiny.text(), own_loss


def _vision_model(family, **special):
    from tests.parallel.auto import tiny

    config = tiny.config_of(family, image_size=16, patch_size=4, **special)
    batch = {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 1, 1])}
    return tiny.hf.AutoModelForImageClassification.from_config(config), batch, own_loss


def _speech_model(family):
    from tests.parallel.auto import tiny

    convolutions = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 2), "num_conv_pos_embeddings": 4}
    config = tiny.config_of(family, **convolutions, num_conv_pos_embedding_groups=2, apply_spec_augment=False)
    batch = {"input_values": torch.randn(3, 80), "labels": tiny.text(3, 5)["labels"]}
    return tiny.hf.AutoModelForCTC.from_config(config), batch, own_loss


def _listed(name):
    from tests.parallel.families import FAMILIES

    family = FAMILIES[name]()
    return family.model, family.batch, own_loss


def _denoising_loss(model, batch):
    return (model(**batch).sample[:, :4] - 0.5).square().mean()


def _unet():
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "block_out_channels": (8, 16)}
    blocks |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), "layers_per_block": 1}
    model = UNet2DConditionModel(**blocks, norm_num_groups=4, cross_attention_dim=8, attention_head_dim=2)
    batch = {"sample": torch.randn(3, 4, 8, 8), "timestep": torch.tensor([1, 50, 700])}
    return model, batch | {"encoder_hidden_states": torch.randn(3, 5, 8)}, _denoising_loss


def _dit():
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=4, attention_head_dim=4, num_layers=2, sample_size=8)
    batch = {"hidden_states": torch.randn(3, 4, 8, 8), "timestep": torch.tensor([1, 50, 700])}
    return model, batch | {"class_labels": torch.tensor([3, 0, 9])}, _denoising_loss


_STAGES = {"depths": [1, 1], "out_features": None, "out_indices": None}
OTHERS = {
    **{
        name: functools.partial(_text_model, "AutoModelForMaskedLM", name)
        for name in ("albert", "deberta-v2", "distilbert", "modernbert", "roberta")
    },
    **{name: functools.partial(_text_model, "AutoModelForSeq2SeqLM", name) for name in ("bart", "mt5")},
    "dinov2": functools.partial(_vision_model, "dinov2", stage_names=None, out_features=None, out_indices=None),
    "convnext": functools.partial(_vision_model, "convnext", **_STAGES, num_stages=2, hidden_sizes=[8, 16]),
    "swin": functools.partial(_vision_model, "swin", **_STAGES, num_heads=[2, 4], window_size=2),
    **{name: functools.partial(_speech_model, name) for name in ("hubert", "wav2vec2")},
    **{name: functools.partial(_listed, name) for name in ("resnet", "t5", "vit", "whisper")},
    "unet": _unet,
    "dit": _dit,
}
QUICK_OTHERS = ["modernbert", "convnext", "wav2vec2", "dit"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK_OTHERS else pytest.mark.slow) for n in OTHERS])
def test_encoder_vision_speech_and_diffusion_models(name):
    model, batch, loss_of = OTHERS[name]()
    assert_right_under_dp_and_tp(stirred(model), batch, loss_of)
