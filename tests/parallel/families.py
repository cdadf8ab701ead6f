"""Tiny `transformers` models, each with a padded batch of three and a tensor-parallel plan."""

from dataclasses import dataclass

import torch
import transformers as hf

import oarlock as ol

VOCABULARY = 37
ROW, COLUMN = ol.Shard(0), ol.Shard(1)


@dataclass
class Family:
    model: torch.nn.Module
    batch: dict
    plan: dict
    prompt: dict | None = None


def _text(left=False):
    ids = torch.randint(3, VOCABULARY, (3, 7))
    mask = (torch.arange(7) < torch.tensor([[7], [4], [6]])).long()
    mask = mask.flip(1) if left else mask
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _prompt():
    return {key: value for key, value in _text(left=True).items() if key != "labels"}


def _linears(model, first, second, unit=1):
    """Split by output the Linear layers whose names end in `first`, and by input those that end in `second`."""
    plan = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name.endswith(first):
            plan[f"{name}.*"] = ol.Shard(0, unit=unit)
        elif isinstance(module, torch.nn.Linear) and name.endswith(second):
            plan[f"{name}.weight"] = ol.Shard(1, unit=unit)
    return plan


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 6}


def gpt2():
    config = hf.GPT2Config(**_TOKENS, n_positions=16, n_embd=24, n_layer=2, n_head=3)
    plan = {
        "*.c_attn.*": ol.Shard(-1, groups=3, unit=8),
        "*.attn.c_proj.weight": ol.Shard(0, unit=8),
        "*.c_fc.*": ol.Shard(-1),
        "*.mlp.c_proj.weight": ROW,
        "*.wte.weight": ROW,
    }
    return Family(hf.GPT2LMHeadModel(config), _text(), plan, _prompt())


def _like_llama(model):
    plan = _linears(model, ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head"), ("o_proj", "down_proj"))
    return Family(model, _text(), plan | {"*.embed_tokens.weight": ROW}, _prompt())


def llama():
    """Three key heads on two ranks, split with no regard for them."""
    return _like_llama(hf.LlamaForCausalLM(hf.LlamaConfig(**_TOKENS, **_SIZES, num_key_value_heads=3)))


def mixtral():
    config = hf.MixtralConfig(
        **_TOKENS, **_SIZES, num_key_value_heads=2, num_local_experts=4, output_router_logits=True
    )
    family = _like_llama(hf.MixtralForCausalLM(config))
    family.plan |= {"*.experts.gate_up_proj": ol.Shard(1, groups=2), "*.experts.down_proj": ol.Shard(2)}
    return family


def bert():
    model = hf.BertForMaskedLM(hf.BertConfig(**_TOKENS, **_SIZES, max_position_embeddings=16))
    plan = _linears(model, ("query", "key", "value", "intermediate.dense"), "output.dense")
    return Family(model, _text(), plan | {"*.word_embeddings.weight": ROW, "cls.predictions.bias": ROW})


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 20, "num_layers": 1, "num_heads": 4}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**_TOKENS, **sizes, decoder_start_token_id=0))
    plan = _linears(model, (".q", ".k", ".v", ".wi"), (".o", ".wo"))
    return Family(model, _text(), plan | {"shared.weight": ROW, "*.relative_attention_bias.weight": COLUMN}, _prompt())


def _images():
    return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 4, 2])}


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(**_SIZES, image_size=16, patch_size=8, num_labels=5))
    first = ("query", "key", "value", "q_proj", "k_proj", "v_proj", "intermediate.dense", "fc1", "classifier")
    return Family(model, _images(), _linears(model, first, ("output.dense", "o_proj", "fc2")))


def resnet():
    config = hf.ResNetConfig(embedding_size=6, hidden_sizes=[8, 12], depths=[1, 1], layer_type="basic", num_labels=5)
    plan = {
        "*.layer.0.convolution.weight": ROW,
        "*.layer.0.normalization.*": ROW,
        "*.layer.1.convolution.weight": COLUMN,
    }
    return Family(hf.ResNetForImageClassification(config), _images(), plan)


def whisper():
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("ffn_dim", 20))}
    sizes |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "d_model": 16, "num_mel_bins": 5}
    lengths = {"max_source_positions": 6, "max_target_positions": 16}
    config = hf.WhisperConfig(**_TOKENS, **sizes, **lengths, decoder_start_token_id=1, begin_suppress_tokens=None)
    model, sound = hf.WhisperForConditionalGeneration(config), {"input_features": torch.randn(3, 5, 12)}
    plan = _linears(model, ("q_proj", "k_proj", "v_proj", "fc1"), ("out_proj", "fc2"))
    return Family(model, sound | {"labels": _text()["labels"]}, plan | {"*.embed_tokens.weight": ROW}, sound)


FAMILIES = {make.__name__: make for make in (gpt2, llama, bert, t5, vit, resnet, whisper, mixtral)}
