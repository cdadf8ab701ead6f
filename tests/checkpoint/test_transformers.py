"""Hugging Face's files, read and written, with `transformers` itself as the judge."""

import copy
import json
import os
import warnings

import pytest
import safetensors.torch
import torch
import transformers as hf

import oarlock as ol
from tests.checkpoint.common import assert_same_state, on_first, refused, whole
from tests.checkpoint.test_faults import files_of_at_most
from tests.parallel.families import FAMILIES

QUICK = [
    pytest.param(name, marks=[pytest.mark.slow] * (name in ("t5", "vit", "resnet", "whisper"))) for name in FAMILIES
]


def meta_model(family):
    with torch.device("meta"):
        model = type(family.model)(copy.deepcopy(family.model.config))
    return ol.shard_layer(model, ol.init_mesh(tp=-1), {name: [shard] for name, shard in family.plan.items()}).eval()


def loss(model, family):
    with torch.no_grad():
        return model.eval()(**family.batch).loss.item()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::oarlock.FallbackWarning")
@pytest.mark.parametrize("name", QUICK)
def test_there_and_back(world, tmp_path, name):
    family = FAMILIES[name]()
    on_first(lambda: family.model.save_pretrained(tmp_path / "in", max_shard_size="5KB" if len(name) % 2 else "1GB"))
    model = meta_model(family)
    with ol.record() as log:
        ol.load_state_dict(model.state_dict() if name in ("gpt2", "llama", "vit") else model, tmp_path / "in")
    assert not log.collectives
    assert_same_state(model, family.model)
    torch.testing.assert_close(dict(model.named_buffers()), dict(family.model.named_buffers()), rtol=0, atol=0)
    assert loss(model, family) == pytest.approx(loss(family.model, family), rel=1e-5)

    ol.save_pretrained(model, tmp_path / "out")
    opened, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and opened.config.architectures == [type(model).__name__]
    assert_same_state(opened, family.model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", QUICK)
def test_materialize_gives_the_models_own_distributions(world, name):
    family = FAMILIES[name]()
    model, reference = ol.materialize(meta_model(family)), family.model
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()
    for (key, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        got = whole(got).detach()
        if want.unique().numel() == 1:
            assert torch.equal(got, want), key
        elif want.numel() > 200:
            assert 0.7 < got.std() / want.std() < 1.4, key
            assert torch.equal(got.flatten(1).any(1), want.flatten(1).any(1)), key  # a padding row stays zero


def test_a_tied_head_has_the_embeddings_first_values():
    sizes = {"vocab_size": 99, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "pad_token_id": 0}
    with torch.device("meta"):
        model = hf.ModernBertForMaskedLM(hf.ModernBertConfig(**sizes))
        layers = torch.nn.Sequential(torch.nn.Embedding(99, 16, padding_idx=3), torch.nn.Linear(16, 99))
    layers[1].weight = layers[0].weight
    torch.manual_seed(0)
    want = hf.ModernBertForMaskedLM(model.config).decoder.weight.std().item()
    assert ol.materialize(model).decoder.weight.std().item() == pytest.approx(want, rel=0.1)
    assert ol.materialize(layers)[1].weight.std().item() == pytest.approx(1, rel=0.1) and not layers[1].weight[3].any()


@pytest.mark.ranks(2)
def test_to_empty_and_then_init_weights_or_a_load(world, tmp_path):
    family = FAMILIES["llama"]()
    want = family.model.model.rotary_emb.inv_freq
    model = meta_model(family).to_empty(device="cpu")
    model.init_weights()
    assert torch.equal(model.model.rotary_emb.inv_freq, want)
    assert whole(model.lm_head.weight).std().item() == pytest.approx(0.02, rel=0.1)
    on_first(lambda: family.model.save_pretrained(tmp_path))
    model = meta_model(family).to_empty(device="cpu")
    ol.load_state_dict(model.state_dict(), tmp_path)
    assert torch.equal(model.model.rotary_emb.inv_freq, want)


def test_files_as_the_hub_has_them(tmp_path):
    saved, file = FAMILIES["gpt2"]().model.bfloat16(), tmp_path / "weights.safetensors"
    base = saved.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8)}
    safetensors.torch.save_file(base, file)
    # Early files have no padding after the header, so their tensors are not aligned.
    data = file.read_bytes()
    size = int.from_bytes(data[:8], "little")
    file.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    for path in (file, tmp_path):
        model = hf.GPT2LMHeadModel(saved.config).float()
        ol.load_state_dict({"model": model.state_dict()}, path)
        assert_same_state(model, copy.deepcopy(saved).float())
    saved.save_pretrained(tmp_path)
    ol.load_state_dict(model := hf.GPT2Model(saved.config).bfloat16(), tmp_path)
    assert_same_state(model, saved.transformer)
    with refused("no key score.weight"):
        ol.load_state_dict(hf.GPT2ForSequenceClassification(saved.config), tmp_path)

    saved = FAMILIES["bert"]().model.bert
    old = {key.replace("Norm.weight", "Norm.gamma"): value + 1 for key, value in saved.state_dict().items()}
    safetensors.torch.save_file(old, file)
    ol.load_state_dict(saved.state_dict(), file)
    assert torch.equal(saved.embeddings.LayerNorm.weight, old["embeddings.LayerNorm.gamma"])


def test_what_the_model_has_no_place_for(tmp_path):
    def layers(count):
        return torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(count)))

    file, saved = tmp_path / "model.safetensors", layers(2).state_dict()
    safetensors.torch.save_file(saved | {"head.weight": torch.ones(2)}, file)
    ol.load_state_dict(layers(2), file)
    ol.load_state_dict(layers(1).state_dict(), file)
    with refused("more layers than the model, such as 1.bias"):
        ol.load_state_dict(layers(1), file)
    with refused("more weights than the model, such as 1.bias"):
        ol.load_state_dict(layers(1).append(torch.nn.Linear(2, 2, bias=False)), file)
    quantized = {"0.weight": saved["0.weight"].to(torch.float8_e4m3fn), "0.weight_scale_inv": torch.ones(1)}
    safetensors.torch.save_file(saved | quantized, file)
    with refused("is quantized: 0.weight is float8_e4m3fn"):
        ol.load_state_dict(layers(2), file)


def test_bad_files_are_named(tmp_path):
    folder, state = tmp_path / "model", {"a": torch.zeros(2), "b": torch.zeros(2)}
    folder.mkdir()
    for path in (folder / "a.safetensors", folder / "b.safetensors", tmp_path / "b.safetensors"):
        safetensors.torch.save_file({path.stem: torch.ones(2)}, path)
    with refused("and no index"):
        ol.load_state_dict(state, folder)
    (folder / "link.safetensors").symlink_to(tmp_path / "b.safetensors")
    os.truncate(folder / "b.safetensors", 70)
    (folder / "lfs.safetensors").write_text("version 1\noid sha256:0\nsize 9\n")
    cases = {
        "../b.safetensors": "outside its folder",
        str(tmp_path / "b.safetensors"): "outside its folder",
        "link.safetensors": "outside its folder",
        "gone.safetensors": "gone.safetensors is missing",
        "b.safetensors": "b.safetensors is truncated",
        "lfs.safetensors": "no safetensors file",
        "a.safetensors": "a.safetensors has no key b",
        None: "no weight_map",
    }
    for file, message in cases.items():
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {"a": "a.safetensors", "b": file}})
        )
        with refused(message):
            ol.load_state_dict(state, folder)
    listing = folder / "model.safetensors.index.json"
    listing.write_text(json.dumps({"weight_map": {"a": "a.safetensors", "b": "link.safetensors"}}))
    listing.symlink_to(listing.rename(folder / "listing"))
    with refused("outside its folder"):
        ol.load_state_dict(state, folder)
    listing.unlink()
    listing.symlink_to((folder / "listing").rename(tmp_path / "listing"))  # as in a download cache
    ol.load_state_dict(cached := {"b": torch.zeros(2)}, folder)
    assert cached["b"].tolist() == [1, 1]
    torch.save(state, tmp_path / "pytorch_model.bin")
    with refused("Pickles are not read"):
        ol.load_state_dict(state, tmp_path / "pytorch_model.bin")
    assert not state["a"].any()


@pytest.mark.ranks(3)
def test_export_of_any_layout_and_onto_a_full_disk(world, tmp_path):
    mesh, full = ol.init_mesh(tp=3), torch.randn(6, 50)
    state = {
        "elsewhere": ol.shard_tensor(full, ol.ProcessMesh([2, 1]), [ol.Shard(0, groups=3)]),
        "sum": ol.shard_tensor(full, mesh, [ol.Partial()]),
        "plain": full,
        "tied": full,
    }
    ol.save_pretrained(state, tmp_path)
    with files_of_at_most(2000), refused("File too large"):
        ol.save_pretrained({key: value * 2 for key, value in state.items()}, tmp_path)
    ol.barrier()  # the first rank clears up
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == {"elsewhere", "sum", "plain"}
    ol.load_state_dict(loaded := {key: torch.zeros(6, 50) for key in state}, tmp_path)
    torch.testing.assert_close(loaded, dict.fromkeys(state, full), rtol=0, atol=0)
    with refused("own differs between ranks"):
        ol.save_pretrained({"own": full + ol.rank()}, tmp_path)
    assert "plain" in safetensors.torch.load_file(tmp_path / "model.safetensors")


@pytest.mark.ranks(2)
def test_stop_tokens_survive_a_load_a_checkpoint_and_an_export(world, tmp_path):
    family = FAMILIES["llama"]()
    source = copy.deepcopy(family.model)
    source.generation_config.update(eos_token_id=[2, 7], repetition_penalty=1.5)
    on_first(lambda: source.save_pretrained(tmp_path / "hub"))
    for view in (lambda model: model, lambda model: model.state_dict()):
        first, second = meta_model(family), meta_model(family)
        first.generation_config.max_new_tokens = 5
        ol.load_state_dict(view(first), tmp_path / "hub")
        ol.save_state_dict({"model": first}, tmp_path / "run")
        ol.load_state_dict({"model": view(second)}, tmp_path / "run")
        ol.save_pretrained(second, tmp_path / "out")
        got = hf.GenerationConfig.from_pretrained(tmp_path / "out")
        assert (got.eos_token_id, got.repetition_penalty, got.max_new_tokens) == ([2, 7], 1.5, 5)
    ol.save_state_dict(family.model, tmp_path / "run")
    ol.load_state_dict(second, tmp_path / "run")
    assert second.generation_config.eos_token_id == [2, 7]


def test_generation_settings_of_an_old_configuration(tmp_path):
    model = FAMILIES["gpt2"]().model
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"num_beams": 4}))
    ol.load_state_dict(loaded := copy.deepcopy(model), tmp_path)
    assert loaded.generation_config.num_beams == 4


def test_an_adapter_that_starts_at_zero_is_not_drawn_at_random():
    class Adapter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = torch.nn.Linear(2, 2, bias=False)
            torch.nn.init.zeros_(self.up.weight)

    config = FAMILIES["llama"]().model.config
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config)
        model.model.layers[0].mlp.adapter = Adapter()
    with refused("mlp.adapter.up.weight got its value by"):
        ol.materialize(model)


@pytest.mark.parametrize("early", [False, True])
def test_post_init_overwrites_only_what_came_before_it(early):
    class Headed(hf.LlamaPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.head = torch.nn.Linear(4, 4)
            steps = [self.post_init, self.head.weight.data.zero_]
            for step in reversed(steps) if early else steps:
                step()

    config = FAMILIES["llama"]().model.config
    with torch.device("meta"):
        model = Headed(config)
    assert Headed(config).head.weight.any() == early
    if early:
        assert ol.materialize(model).head.weight.all()
    else:
        with refused("head.weight got its value by"):
            ol.materialize(model)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name, kind",
    [
        ("distilbert/distilgpt2", "GPT2LMHeadModel"),
        ("google-bert/bert-base-uncased", "BertForMaskedLM"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
        ("google/vit-base-patch16-224", "ViTForImageClassification"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM"),
    ],
)
def test_published_models(world, name, kind):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    reference = getattr(hf, kind).from_pretrained(folder, dtype=torch.float32)
    with torch.device("meta"):
        model = type(reference)(reference.config)
    ol.shard_layer(model, ol.init_mesh(tp=2), lambda name, p: [ol.Shard(p.shape[0] % 3 % p.ndim)])
    with warnings.catch_warnings(action="error", category=UserWarning):
        ol.load_state_dict(model, folder)
    assert_same_state(model, reference)
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)
