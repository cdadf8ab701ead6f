"""Find and replace the leaves of nested arguments, batches and results.

A container is whatever torch's pytree opens, classes that libraries register included, and also any list, tuple,
mapping or dataclass. Lists, tuples and dicts skip the registry, since dispatch walks them for many of its calls.
"""

import copy
import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

IsLeaf = Callable[[Any], bool] | None
_SCALARS = frozenset({int, float, bool, str, type(None), slice, torch.dtype, torch.device, torch.Size})


def _registered(value: Any) -> tuple[list[Any], Any]:
    return _pytree.tree_flatten(value, lambda part: part is not value)


def _fields(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module)


def _children(value: Any) -> Iterable[Any] | None:
    kind = type(value)
    if kind in _SCALARS or isinstance(value, Tensor):
        return None
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if kind in _pytree.SUPPORTED_NODES:
        return _registered(value)[0]
    return [getattr(value, name) for name in _fields(value)] if _is_record(value) else None


def _with_children(value: Any, items: list[Any]) -> Any:
    kind = type(value)
    if isinstance(value, list | tuple):
        return kind(*items) if hasattr(value, "_make") else kind(items)
    if isinstance(value, Mapping):
        # A copy keeps the class, such as a tokenizer's, with its methods and attributes.
        result: Any = copy.copy(value) if kind is not dict and isinstance(value, MutableMapping) else {}
        for key, item in zip(value, items, strict=True):
            result[key] = item
        return result
    if kind in _pytree.SUPPORTED_NODES:
        return _pytree.tree_unflatten(items, _registered(value)[1])
    result = copy.copy(value)
    for name, item in zip(_fields(value), items, strict=True):
        object.__setattr__(result, name, item)
    return result


def leaves(value: Any, is_leaf: IsLeaf = None, _inside: tuple[int, ...] = ()) -> list[Any]:
    """Every leaf, in order. A container met again inside itself counts as one."""
    items = None if is_leaf is not None and is_leaf(value) else _children(value)
    if items is None or id(value) in _inside:
        return [value]
    found, _inside = [], (*_inside, id(value))
    for item in items:
        if isinstance(item, Tensor) or type(item) in _SCALARS:
            found.append(item)
        else:
            found += leaves(item, is_leaf, _inside)
    return found


def map_leaves(change: Callable[[Any], Any], value: Any, is_leaf: IsLeaf = None, _inside: tuple[int, ...] = ()) -> Any:
    """Visits leaves in the order of `leaves`, and keeps the containers' types.

    Lists, tuples and dicts are always made anew. Any other container is copied only if something in it changed.
    """
    items = None if is_leaf is not None and is_leaf(value) else _children(value)
    if items is None or id(value) in _inside:
        return change(value)
    kind, _inside = type(value), (*_inside, id(value))
    changed = [change(x) if isinstance(x, Tensor) else map_leaves(change, x, is_leaf, _inside) for x in items]
    if kind is list or kind is tuple:
        return kind(changed)
    unchanged = kind is not dict and all(new is old for new, old in zip(changed, items, strict=True))
    return value if unchanged else _with_children(value, changed)


def tensors_in(value: Any, objects: int = 0) -> list[Tensor]:
    """With `objects`, also those in the attributes of so many levels of other objects, such as a distribution."""
    found = []
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif objects and not callable(leaf):
            found += tensors_in(dict(getattr(leaf, "__dict__", ())), objects - 1)
    return found


def _if_tensor(change: Callable[[Any], Any], leaf: Any) -> Any:
    return change(leaf) if isinstance(leaf, Tensor) else leaf


def map_tensors(change: Callable[[Any], Any], value: Any, is_leaf: IsLeaf = None) -> Any:
    return map_leaves(functools.partial(_if_tensor, change), value, is_leaf)


def replace_tensors(value: Any, tensors: Iterable[Any]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def _entries(value: Any) -> dict[Any, Any] | None:
    """Children by key, position or attribute, of a container that can be copied and then updated from its copy."""
    if isinstance(value, dict | UserDict):
        return dict(value.items())
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return dict(enumerate(value))
    if _is_record(value):
        return {name: getattr(value, name) for name in _fields(value)} | getattr(value, "__dict__", {})
    return None


def _assign(container: Any, entries: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = entries.values()
    elif isinstance(container, dict | UserDict):
        container.clear()
        for key, item in entries.items():
            container[key] = item
    else:
        for name, item in entries.items():
            object.__setattr__(container, name, item)


def map_named(
    change: Callable[[str, Tensor], Any], name: str, value: Any, copies: list | None, _inside: tuple[int, ...] = ()
) -> Any:
    """Change each tensor, given its dotted path from `name`, in the arguments of a callee that may write to them.

    Only a container in which something changed is copied, and `copies` receives it with its copy, for `write_back`.
    """
    if isinstance(value, Tensor):
        return change(name, value)
    if not (old := _entries(value)) or id(value) in _inside:
        return value
    new = {key: map_named(change, f"{name}.{key}", item, copies, (*_inside, id(value))) for key, item in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, tuple):
        copied = getattr(value, "_make", tuple)(new.values())
    else:
        _assign(copied := copy.copy(value), new)
    if copies is not None:
        copies.append((value, copied))
    return copied


def write_back(copied: Any, container: Any, restore: Callable[[Any], Any]) -> None:
    """Give `container` the children that its copy from `map_named` has by now, each passed through `restore`."""
    old, new = _entries(container) or {}, {key: restore(item) for key, item in (_entries(copied) or {}).items()}
    if old.keys() != new.keys() or any(old[key] is not new[key] for key in old):
        _assign(container, new)


class Structure(NamedTuple):
    """Containers without their leaves, which can be compared and filled again.

    A leaf has no `kind`. Any other is tuple, list, dict, a class, or pytree's description of one container.
    """

    kind: Any = None
    keys: tuple | None = None
    children: tuple["Structure", ...] = ()

    def fill(self, values: Iterator[Any], plain: bool = False) -> Any:
        """With `plain`, only tuples, lists and dicts are made."""
        kind, keys = self.kind, self.keys
        if kind is None:
            return next(values)
        items = [child.fill(values, plain) for child in self.children]
        if kind is tuple or kind is list:
            return kind(items)
        if kind is dict or plain:
            return tuple(items) if keys is None else dict(zip(keys, items, strict=True))
        if not isinstance(kind, type):
            return _pytree.tree_unflatten(items, kind)
        record: Any = object.__new__(kind)
        vars(record).update(zip(keys or (), items, strict=True))
        return record

    def paths(self, prefix: str = "") -> Iterator[str]:
        """For each leaf, the keys that lead to it."""
        if self.kind is None:
            yield prefix.removeprefix(".")
        for i, child in enumerate(self.children):
            yield from child.paths(prefix if self.keys is None else f"{prefix}.{self.keys[i]}")


_LEAF = Structure()


def flatten(value: Any, whole: tuple[type, ...] = ()) -> tuple[list[Any], Structure]:
    """Leaves and their structure, which must be all that it takes to make the value again.

    So every attribute of a dataclass or a UserDict is a child, and a container with state that cannot be listed stays
    a leaf, as do instances of `whole`.
    """
    found: list[Any] = []
    return found, _flatten(value, found, (Tensor, torch.Size, *whole))


def _flatten(value: Any, found: list[Any], whole: tuple[type, ...]) -> Structure:
    kind: Any = type(value)
    keys, items = None, None
    if kind is tuple or kind is list:
        items = value
    elif kind is dict:
        keys, items = tuple(value), value.values()
    elif kind not in _SCALARS and not isinstance(value, whole):
        parts, tree = _registered(value)
        if not tree.is_leaf():
            kind, keys, items = tree, tuple(value) if isinstance(value, Mapping) else None, parts
        elif hasattr(value, "__dict__") and (_is_record(value) or isinstance(value, UserDict)):
            keys, items = tuple(vars(value)), vars(value).values()
    if items is None:
        found.append(value)
        return _LEAF
    return Structure(kind, keys, tuple([_flatten(item, found, whole) for item in items]))
