"""A `state_dict()` that is a copy, so that filling it does not change the object that gave it.

A scheduler is known by the lists that it shares with its dict, and is handed the dict. An optimizer or a gradient
scaler cannot be told from its like, so the program must do that, and the next step is refused if it has not.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from oarlock import _torch
from oarlock.checkpoint.state.owners import Owners
from oarlock.errors import CheckpointError

_unapplied: weakref.WeakKeyDictionary[Optimizer, list[str]] = weakref.WeakKeyDictionary()
"""The name of a loaded `state_dict()`. Optimizers that might each have given it share one list, which any can clear."""
_scalers: list[tuple[str, dict[str, Any], list[weakref.ref]]] = []
"""The name of each loaded `state_dict()`, what it held before, and the scalers that might have given it."""


def handing_back(owners: Owners, state: Mapping[Any, Any], name: str, fill: Callable[[], Any]) -> Callable[[], Any]:
    """`fill`, which fills `state`, and then whatever its owner needs."""
    owner = owners.sharing(state, name)
    before, scalers = dict(state), [weakref.ref(scaler) for scaler in owners.scalers(state)]

    def finish() -> Any:
        fill()
        if owner is not None:
            owner.load_state_dict(state)
        elif scalers and state != before:
            _watch_scalers()
            _scalers.append((name, before, scalers))
        return state

    return finish


def _not_handed_back(name: str, kind: str) -> CheckpointError:
    return CheckpointError(
        f"load_state_dict: {name} was loaded into a copy from {kind}.state_dict(), and this step would go on without "
        f"it. Hand it to {kind}.load_state_dict, or put the {kind} itself in the state."
    )


@functools.cache
def _watch_scalers() -> None:
    _torch.patches.before_every_step(_require_scalers_applied)


def _require_scalers_applied(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    while _scalers:
        name, before, candidates = _scalers.pop()
        if _are_unchanged(candidates, before):
            gc.collect()  # so that ranks agree, whenever each collects
            if _are_unchanged(candidates, before):
                raise _not_handed_back(name, "scaler")


def _are_unchanged(scalers: list[weakref.ref], before: dict[str, Any]) -> bool:
    states = [scaler.state_dict() for ref in scalers if (scaler := ref()) is not None]
    return bool(states) and all(state == before for state in states)


def expect_optimizer_load(optimizers: list[Optimizer], name: str) -> None:
    """Refuse a step of one of them before any has had `load_state_dict`."""
    shared = [name]
    for optimizer in optimizers:
        if optimizer not in _unapplied:
            optimizer.register_load_state_dict_post_hook(_mark_applied)
            optimizer.register_step_pre_hook(_require_applied)
        _unapplied[optimizer] = shared


def _mark_applied(optimizer: Optimizer) -> None:
    _unapplied.get(optimizer, []).clear()


def _require_applied(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if names := _unapplied.get(optimizer):
        raise _not_handed_back(names.pop(), "optimizer")
