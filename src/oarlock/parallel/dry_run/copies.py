"""Copy what a forward might write to, so that running it leaves the originals as they are."""

import copy
from collections import deque
from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor

_ATOMS = frozenset({int, float, bool, str, type(None)})


class Copies:
    """Each tensor is replaced by `substitute(tensor)`. What is met twice is copied once."""

    def __init__(self, substitute: Callable[[Tensor], Tensor]) -> None:
        self._replace = substitute
        self._made: dict[int, Any] = {}

    def of(self, value: Any, objects: int = 0) -> Any:
        """A container's copy, with its tensors substituted. So too for `objects` levels of objects, as in a cache."""
        if type(value) in _ATOMS:
            return value
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, Tensor):
            return self._made.setdefault(id(value), self._replace(value))
        if type(value) is tuple or hasattr(type(value), "_make"):
            return getattr(value, "_make", tuple)([self.of(item, objects) for item in value])
        is_object = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType | Enum)
        holds = is_object and (objects > 0 or any(isinstance(field, Tensor) for field in vars(value).values()))
        if not (holds or isinstance(value, dict | list | set | deque)):
            return value
        try:
            copied = self._made[id(value)] = copy.copy(value)
            if isinstance(value, dict | list | deque):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if (other := self.of(item, objects)) is not item:
                        copied[key] = other
        except TypeError:  # it is frozen, or holds a handle
            self._made[id(value)] = copied = value
        if holds and copied is not value:
            vars(copied).update({name: self.of(field, max(objects - 1, 0)) for name, field in vars(value).items()})
        return copied
