"""Load optimizer state. Before its first step an optimizer has no state to fill, so the load allocates it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oarlock import _torch
from oarlock.checkpoint.format.reader import StoredTensor
from oarlock.checkpoint.state import shards
from oarlock.checkpoint.state.owners import Owners
from oarlock.checkpoint.state.targets import empty_shard
from oarlock.errors import CheckpointError
from oarlock.tensor import DistTensor
from oarlock.tensor.local import layout_of, strides_of
from oarlock.tensor.spec import spec_for

ADDED_LATER = ("initial_lr", "param_names")
"""Keys that a group of parameters may have here, and not have had when it was saved."""
_DECOUPLED = "decoupled_weight_decay"


def is_optimizer_state(state: Any) -> bool:
    if not isinstance(state, Mapping) or not isinstance(state.get("state"), Mapping):
        return False
    groups = state.get("param_groups")
    return isinstance(groups, list) and all(isinstance(group, Mapping) and "params" in group for group in groups)


def add_tables(own: Mapping[str, Any], saved: Any, candidates: Callable[[], list[Optimizer]]) -> dict[Any, Any]:
    """Put sparse tables' parameters into groups that 0.1 saved without them. Returns the others' keys, by saved key."""
    sizes = [len(group["params"]) for group in saved]
    for optimizer in candidates() if sizes != [len(group["params"]) for group in own["param_groups"]] else ():
        tables = {k for k, p in parameters_of(optimizer, own).items() if _torch.optim.owner_of_stand_in(p) is not None}
        dense = [[key for key in group["params"] if key not in tables] for group in own["param_groups"]]
        if list(map(len, dense)) != sizes:
            continue
        renamed: dict[Any, Any] = {}
        for group, theirs, keys in zip(own["param_groups"], saved, dense, strict=True):
            renamed.update(zip(theirs["params"], keys, strict=True))
            theirs["params"] = list(group["params"])
            for i, key in enumerate(group["params"]):
                if key in tables and "param_names" in theirs:
                    theirs["param_names"].insert(i, group["param_names"][i] if "param_names" in group else "table")
        return renamed
    return {}


def require_same_groups(own: list[dict[str, Any]], saved: Any, name: str) -> None:
    sizes = [[len(group["params"]) for group in groups] for groups in (own, saved)]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            f"{name} has groups of {sizes[0]} parameters, and was saved with groups of {sizes[1]}. "
            "Give it the same parameters in the same order."
        )
    for number, (group, theirs) in enumerate(zip(own, saved, strict=True)):
        for key in ("params", "param_names"):
            if other := next(((a, b) for a, b in zip(group.get(key, ()), theirs.get(key, ())) if a != b), None):  # noqa: B905
                raise CheckpointError(
                    f"{name} has the parameter {other[0]!r} where it was saved with {other[1]!r}. "
                    "Give it the same parameters in the same order."
                )
        if missing := [key for key in group if key not in theirs and key not in ADDED_LATER]:
            raise CheckpointError(
                f"the checkpoint has no key {name}.param_groups.{number}.{missing[0]}. "
                "Use the kind of optimizer and scheduler that it was saved with."
            )
        others = [key for key in theirs if key not in group and key in _settings()]
        # AdamW turns this on whatever was saved, and the run would go on by another rule.
        if group.get(_DECOUPLED) and theirs.get("weight_decay") and not theirs.get(_DECOUPLED, True):
            others.append(_DECOUPLED)
        if others:
            raise CheckpointError(
                f"{name} was saved by another kind of optimizer, with {others[0]}={theirs[others[0]]!r}. "
                "Use that kind, or leave the optimizer out of the state."
            )


@functools.cache
def _settings() -> set[str]:
    """The keys that torch's optimizers give their groups. Schedulers and users add others, at any time."""
    kinds = [kind for kind in vars(torch.optim).values() if isinstance(kind, type) and issubclass(kind, Optimizer)]
    return {name for kind in kinds for name in inspect.signature(kind).parameters}


def require_same_fields(own: Mapping[Any, Any], saved: Mapping[Any, Any], name: str) -> None:
    """Of one parameter's state. A setting such as `amsgrad` adds a field, and only another optimizer trades one."""
    if own.keys() - saved.keys() and saved.keys() - own.keys():
        raise CheckpointError(
            f"{name} has {list(own)}, and was saved with {list(saved)}, by another kind of optimizer. "
            "Use that kind, or leave the optimizer out of the state."
        )


def differ(own: list[dict[str, Any]], saved: list[dict[str, Any]]) -> bool:
    """Whether the groups have other settings. A rate that is a tensor counts as another."""
    pairs = [(group.get(key), value) for group, theirs in zip(own, saved, strict=True) for key, value in theirs.items()]
    return any(isinstance(value, Tensor) or repr(mine) != repr(value) for mine, value in pairs)


def parameters_of(optimizer: Optimizer, state: Mapping[str, Any]) -> dict[Any, Tensor]:
    """By the keys that they have in its `state_dict()`."""
    pairs = zip(state["param_groups"], optimizer.param_groups, strict=True)
    return {key: p for packed, group in pairs for key, p in zip(packed["params"], group["params"], strict=True)}


def fits(parameter: Tensor, stored: StoredTensor) -> bool:
    """State of as many dimensions as its parameter has its shape, or is a summary that broadcasts to it."""
    pairs = zip(stored.shape, parameter.shape, strict=False)
    return len(stored.shape) != parameter.ndim or all(size in (1, wanted) for size, wanted in pairs)


def find(
    owners: Owners,
    state: Mapping[str, Any],
    absent: list[tuple[Any, StoredTensor]],
    is_loaded: Callable[[Tensor], bool],
    name: str,
) -> Optimizer | None:
    """The optimizer that gave `state`, or one that would place the `absent` tensors as it does."""
    hints: list[Callable[[Optimizer, dict[Any, Tensor]], bool]] = [
        lambda _, own: all(fits(own[key], stored) for key, stored in absent),
        lambda one, own: {key for key, p in own.items() if p in one.state} == state["state"].keys(),
        lambda _, own: any(map(is_loaded, own.values())),
    ]

    def by_layout() -> list[Optimizer]:
        found = [(one, parameters_of(one, state)) for one in owners.optimizers(state)]
        for hint in hints:
            found = [pair for pair in found if hint(*pair)] or found
        return list({tuple(_place(one, p) for p in own.values()): one for one, own in found}.values())

    if len(by_layout()) > 1:
        owners.collect()
    if len(candidates := by_layout()) <= 1:
        return next(iter(candidates), None)
    raise CheckpointError(
        f"{name} is the state_dict() of an optimizer that has not stepped, and several optimizers with different "
        "layouts would give the same. Put the optimizer itself in the state, in place of its state_dict()."
    )


def _place(optimizer: Optimizer, parameter: Tensor) -> tuple:
    tensor = shards.normalized(parameter, "a parameter")
    return type(parameter), tensor.shape, tensor.device, _layout(optimizer, tensor)


def _layout(optimizer: Optimizer, parameter: Tensor) -> Any:
    if not isinstance(parameter, DistTensor):
        return None
    return getattr(optimizer, "state_layout", lambda p: layout_of(p).reduced())(parameter)


def empty_state(optimizer: Optimizer, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Memory for state of the parameter's shape, where the optimizer would have put it."""
    if not isinstance(parameter, DistTensor):
        return shards.empty_like(parameter, dtype=dtype)
    device = shards.real_device() if shards.is_meta(parameter) else parameter.device
    return empty_shard(spec_for(_layout(optimizer, parameter), dtype, device, strides_of(parameter)))
