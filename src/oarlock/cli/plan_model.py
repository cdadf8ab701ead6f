"""Build a `transformers` model on the meta device from its config alone, with a sample of its batches."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.checkpoint.format import index
from oarlock.checkpoint.hf import hub
from oarlock.checkpoint.hf.read import CONFIG
from oarlock.errors import PlanError
from oarlock.parallel.dry_run.run import quietly

_LENGTH = 4096
"""Of a row, unless the caller gave one or the model's positions end sooner."""
_MOST = 10_000
"""Of layers or labels. Each is a Python object, even on the meta device."""
_DTYPES = {name: getattr(torch, name) for name in ("float64", "float32", "bfloat16", "float16")}
_IGNORED = re.compile(r"auto_map|quantization_config|.*implementation.*|.*kernel_config|use_kernels")
"""Fields that can name code to fetch, or that say how the files store the weights."""
_ATTENTION_DROPOUT = re.compile(r"(attention|attn)\w*drop\w*")
_OTHERS = "Give any other model to ol.parallelize, with an example."


def described(
    name: str, rows: int, length: int | None, dtype: str | None, is_accelerator: bool
) -> tuple[nn.Module, dict[str, Tensor]]:
    if dtype is not None and dtype not in _DTYPES:
        raise PlanError(f"--dtype is {dtype!r}. Give one of {', '.join(_DTYPES)}.")
    try:
        import transformers
    except ImportError:
        raise PlanError("this needs transformers. Install it with: pip install 'oarlock[hf]'") from None
    name = os.path.expanduser(name)
    path = Path(name) if os.path.isfile(name) else hub.Repository(name, {}).find(CONFIG, True)
    if path is None:
        raise PlanError(f"{name} has no {CONFIG}. {_OTHERS}")
    fields = index.read_json(path)
    if not isinstance(family := fields.get("model_type"), str) or family not in transformers.CONFIG_MAPPING:
        raise PlanError(
            f"{path} has the model_type {family!r:.80}, which this transformers lacks, and no model's own code is run. "
            f"Upgrade transformers. {_OTHERS}"
        )
    try:
        with quietly(), torch.device("meta"):
            config = transformers.CONFIG_MAPPING[family].from_dict(_cleaned(fields, is_accelerator))
            wanted = _DTYPES[dtype] if dtype else config.dtype if config.dtype in _DTYPES.values() else torch.float32
            model = _class_of(transformers, config)(config).to(wanted).train()
    except PlanError:
        raise
    except Exception as error:
        raise PlanError(f"{path} describes no model: {type(error).__name__}: {str(error)[:400]}") from error
    return model, _sample(model, rows, length)


def _cleaned(fields: dict[str, Any], is_accelerator: bool) -> dict[str, Any]:
    cleaned = {}
    for key, value in fields.items():
        if type(value) is int and value > _MOST and re.search(r"(layers?|blocks|labels)$", key):
            raise PlanError(f"the config's {key!r:.80} is {value}. Give at most {_MOST}.")
        # An accelerator's attention drops out inside its kernel, and keeps no more for it. The dry run's would.
        if is_accelerator and _ATTENTION_DROPOUT.fullmatch(key) and isinstance(value, float):
            value = 0.0
        if not _IGNORED.fullmatch(key):
            cleaned[key] = _cleaned(value, is_accelerator) if isinstance(value, dict) else value
    return cleaned


def _class_of(transformers: Any, config: Any) -> Any:
    """The one that was saved, or else the family's language model."""
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    tasks = ["SEQ_TO_SEQ_CAUSAL_LM"] if config.is_encoder_decoder else ["MASKED_LM", "CAUSAL_LM"]
    tables = [*(getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in tasks), transformers.MODEL_MAPPING]
    return next(table[type(config)] for table in tables if type(config) in table)


def _sample(model: Any, rows: int, length: int | None) -> dict[str, Tensor]:
    config, name = model.config, type(model).__name__
    if model.main_input_name == "pixel_values" and isinstance(side := getattr(config, "image_size", None), int):
        shape = rows, getattr(config, "num_channels", 3), side, side
        return {"pixel_values": torch.empty(shape, dtype=model.dtype, device="meta")}
    if model.main_input_name != "input_ids":
        raise PlanError(f"{name} takes {model.main_input_name}, whose shape its config does not give. {_OTHERS}")
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    length = length or min(positions if isinstance(positions, int) and positions > 0 else _LENGTH, _LENGTH)
    keys = ["input_ids"] + ["decoder_input_ids"] * bool(config.is_encoder_decoder)
    keys += ["labels"] * bool(re.search("LM|Generation|TokenClassification", name))
    return {key: torch.full((rows, length), 3) for key in keys}
