"""The `generation_config` of a `transformers` model, with its stop tokens, which no `state_dict` holds."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from oarlock.checkpoint.format.values import Keys, name_of
from oarlock.checkpoint.state import stateful

Settings = dict[str, dict[str, Any]]
"""For each model that generates, by its name in the state, the fields that are set."""


def generators(module: nn.Module, keys: Keys) -> Iterator[tuple[str, Any]]:
    """The outermost models in `module` that generate."""
    if stateful.is_transformer(module) and getattr(module, "generation_config", None) is not None:
        yield name_of(keys), module
        return
    for name, child in module.named_children():
        yield from generators(child, (*keys, name))


def settings_of(module: nn.Module, keys: Keys) -> Settings:
    return {name: _fields(model.generation_config) for name, model in generators(module, keys)}


def _fields(config: Any) -> dict[str, Any]:
    return json.loads(config.to_json_string())


def restorers(module: nn.Module, keys: Keys, saved: Settings) -> Iterator[Callable[[], None]]:
    """A saved field wins, unless it only repeats the model's `config`, and so says nothing of what is wanted."""
    for name, model in generators(module, keys):
        if name in saved:
            kind = type(model.generation_config)
            usual = _fields(kind.from_model_config(model.config))
            fields = {key: value for key, value in saved[name].items() if value != usual.get(key)}
            if fields.keys() - {"transformers_version", "_from_model_config"}:
                config = kind.from_dict(model.generation_config.to_dict() | fields | {"_from_model_config": False})
                yield functools.partial(setattr, model, "generation_config", config)
