"""Warn of an optimizer that steps without the state that was loaded for it.

Its `state_dict()` is partly a copy, so a load into that dict is lost unless the dict is handed back.
"""

import warnings
import weakref
from typing import Any

from torch.optim import Optimizer

from oarlock._util.callsite import user_stacklevel

_unclaimed: weakref.WeakKeyDictionary[Optimizer, list[str]] = weakref.WeakKeyDictionary()
"""The name of the loaded dict. Twins that might each have given it share one list, so that any of them can claim it."""


def expect_state(optimizers: list[Optimizer], name: str) -> None:
    shared = [name]
    for optimizer in optimizers:
        if optimizer not in _unclaimed:
            optimizer.register_load_state_dict_post_hook(_claim)
            optimizer.register_step_pre_hook(_remind)
        _unclaimed[optimizer] = shared


def _claim(optimizer: Optimizer) -> None:
    _unclaimed.get(optimizer, []).clear()


def _remind(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if names := _unclaimed.get(optimizer):
        warnings.warn(
            f"load_state_dict: {names.pop()} was loaded into a copy from optimizer.state_dict(), and the optimizer "
            "steps without it. Hand it to optimizer.load_state_dict, or put the optimizer itself in the state.",
            stacklevel=user_stacklevel(),
        )
