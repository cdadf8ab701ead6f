"""Find the module, optimizer or scheduler whose `state_dict()` gave a dict.

The dict alone is not always enough. A meta parameter cannot be given memory through its entry, and an optimizer that
has not stepped says nothing of its parameters but their number. Torch keeps no link back, so this searches the heap.
"""

import gc
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from oarlock import _torch
from oarlock.checkpoint.state import shards, table_entries
from oarlock.errors import CheckpointError


class Owners:
    """For one load, which searches the heap once at most, and only if it has to."""

    @cached_property
    def _live(self) -> list[Any]:
        # By type, since isinstance would wake lazy modules and proxies.
        objects = gc.get_objects()
        kinds = {id(kind): kind for kind in map(type, objects)}
        wanted = {key for key, kind in kinds.items() if any("load_state_dict" in vars(base) for base in kind.__mro__)}
        return [found for found in objects if id(type(found)) in wanted]

    def collect(self) -> None:
        """Forget objects that only a cycle kept alive."""
        vars(self).pop("_live", None)
        gc.collect()

    def module(self, state: Mapping[Any, Any]) -> nn.Module | None:
        own = {key: shards.identity(v) for key, v in state.items() if isinstance(v, Tensor) and isinstance(key, str)}
        own = {key: identity for key, identity in own.items() if not key.endswith("_extra_state")}
        own = {key: identity for key, identity in own.items() if not table_entries.is_entry(state[key])}
        for module in self._live if own else ():
            if isinstance(module, nn.Module) and all(_identity_at(module, key) == own[key] for key in own):
                return module
        return None

    def optimizers(self, state: Mapping[str, Any]) -> list[Optimizer]:
        """Those that might have given it: optimizers with equal groups cannot be told apart."""
        return [found for found in self._live if isinstance(found, Optimizer) and _might_give(found, state)]

    def scalers(self, state: Mapping[Any, Any]) -> list[GradScaler]:
        """Those that might have given it."""
        if "growth_interval" not in state:
            return []
        return [found for found in self._live if isinstance(found, GradScaler) and found.state_dict() == state]

    def sharing(self, state: Mapping[Any, Any], name: str) -> Any:
        """The object whose attributes `state` is a copy of, as a scheduler's is: they hold the very same lists."""
        lists = {key: value for key, value in state.items() if isinstance(key, str) and type(value) is list}

        def likeliest() -> list[Any]:
            scored = [(_shared(found, state, lists), found) for found in self._live]
            best = max((score for score, _ in scored), default=0)
            return [found for score, found in scored if score == best > 0]

        if not lists:
            return None
        if len(likeliest()) > 1:
            self.collect()
        if len(found := likeliest()) > 1:
            raise CheckpointError(
                f"{name} is a copy from state_dict(), and several {type(found[0]).__name__}s might have given it. "
                "Put the object itself in the state."
            )
        return next(iter(found), None)


def _shared(found: Any, state: Mapping[Any, Any], lists: dict[str, list]) -> int:
    own = {} if isinstance(found, nn.Module | Optimizer) else getattr(found, "__dict__", {})
    count = sum(own.get(key) is value for key, value in lists.items())
    # The program may have built the dict by hand, from some of an object's attributes.
    given = found.state_dict() if count and hasattr(found, "state_dict") else None
    return count if isinstance(given, Mapping) and given.keys() == state.keys() else 0


def _identity_at(module: nn.Module, key: str) -> tuple | None:
    """Through the module's own tables, since `getattr` would run the code of unrelated modules."""
    found: Any = module
    for name in key.split("."):
        if not isinstance(found, nn.Module) or "training" not in vars(found):  # its __init__ may have failed
            return None
        tables = (_torch.modules.children_table(found), *_torch.modules.tensor_tables(found))
        found = next((table[name] for table in tables if name in table), None)
    return shards.identity(found) if isinstance(found, Tensor) else None


def _might_give(optimizer: Optimizer, state: Mapping[str, Any]) -> bool:
    groups = vars(optimizer).get("param_groups", ())
    if len(groups) != len(state["param_groups"]):
        return False
    for group, packed in zip(groups, state["param_groups"], strict=True):
        if len(group["params"]) != len(packed["params"]) or group.keys() - packed.keys():
            return False
        for key, value in group.items():
            if key != "params" and value is not packed[key] and repr(value) != repr(packed[key]):
                return False
    return True
