"""Flatten a state and a checkpoint's index to dotted names, by which PyTorch pairs them whatever their nesting."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from oarlock.checkpoint.format import values
from oarlock.checkpoint.format.index import Index


def slots(container: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """For each leaf of a state: its name, what holds it, and its key there."""
    for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
        if _is_branch(value):
            yield from slots(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", container, key


def _is_branch(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, Tensor) or _is_branch(item) for item in value)
    return isinstance(value, Mapping)


def saved_leaves(node: values.Node, name: str | None = None) -> Iterator[tuple[str, values.Node]]:
    """The same, for what an index holds."""
    if not _is_saved_branch(node):
        yield name or "", node
        return
    tag, contents = first_variant(node)
    for key, item in values.items_of(contents).items() if tag in values.MAPPINGS else enumerate(contents):
        yield from saved_leaves(item, str(key) if name is None else f"{name}.{key}")


def first_variant(node: values.Node) -> tuple[str, Any]:
    tag, contents = values.split(node)
    return values.split(contents[0][1]) if tag == "by_rank" else (tag, contents)


def _is_saved_branch(node: values.Node) -> bool:
    tag, contents = first_variant(node)
    if tag == "list":
        return any(first_variant(item)[0] == "tensor" or _is_saved_branch(item) for item in contents)
    return tag in values.MAPPINGS


def flattened(saved: Index) -> Index:
    return dataclasses.replace(saved, state={"dict": [list(pair) for pair in saved_leaves(saved.state)]})
