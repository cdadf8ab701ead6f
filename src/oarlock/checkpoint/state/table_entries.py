"""Recognise a sparse table's entries in a state, without importing `oarlock.sparse` for a program that has none."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

_MODULE = "oarlock.sparse.storage.entries"
Pace = Callable[[Iterable[Any]], Iterable[Any]]
"""Passes on a table's blocks, and keeps the other ranks from timing out meanwhile."""


def is_entry(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get(_MODULE), "Entry", ()))


def table_name(entry: Any, name: str) -> str:
    """For people, from the name of one of the table's entries."""
    return name.removesuffix(entry.key).removesuffix(".") or "the table"


def plain(tensor: Any) -> Tensor:
    """An entry's elements, in memory. Any other tensor as it is."""
    return tensor.value() if is_entry(tensor) else tensor


def references() -> contextlib.AbstractContextManager:
    """In this block, a `state_dict()` costs nothing for its tables."""
    return sys.modules[_MODULE].references() if _MODULE in sys.modules else contextlib.nullcontext()
