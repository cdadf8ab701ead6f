"""Objects that give their state and take it back: modules, optimizers, schedulers and random generators."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate"))


class Access(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], Any]


def access(value: Any) -> Access | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Access(lambda: bits.state, lambda state: setattr(bits, "state", state))
    for names in _METHODS:
        if not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in names):
            return Access(*(getattr(value, name) for name in names))
    return None


def has_transformers() -> bool:
    return "transformers.modeling_utils" in sys.modules


def is_transformer(model: Any) -> bool:
    """Whether it is a model of the `transformers` library, which this does not import."""
    return isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))
