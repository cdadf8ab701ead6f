"""Plain Python values as JSON, exactly and with no pickle.

None, booleans, strings and small integers are themselves. Anything else is a node `{tag: contents}`.
"""

import base64
import collections
import datetime
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from oarlock.errors import CheckpointError

Node = Any
Keys = tuple[Any, ...]
"""The path from the top of a state to one of its values."""

_LARGEST_JSON_INTEGER = 2**53
DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def _to_text(data: Any) -> str:
    return base64.b64encode(data).decode()


def _from_numpy(value: np.generic) -> list[str]:
    return [value.dtype.str, _to_text(value.tobytes())]


def to_array(dtype: str, shape: Any, data: Any) -> np.ndarray:
    if not is_plain(np.dtype(dtype)):
        raise CheckpointError(f"the index is damaged: it has an array of {dtype}.")
    return np.ndarray(shape, dtype, data)


def is_plain(dtype: np.dtype) -> bool:
    """Whether the bytes are the value, with no pointer and no field."""
    return dtype.kind in "biufcSUMm"


# For each tag its type, its encoder and its decoder.
_ATOMS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "numpy": (np.generic, _from_numpy, lambda pair: to_array(pair[0], (), base64.b64decode(pair[1]))[()]),
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, _to_text, base64.b64decode),
    "bytearray": (bytearray, _to_text, lambda text: bytearray(base64.b64decode(text))),
    "range": (range, lambda value: [value.start, value.stop, value.step], lambda bounds: range(*bounds)),
    "path": (pathlib.PurePath, str, pathlib.Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "version": (TorchVersion, str, TorchVersion),
    "dtype": (torch.dtype, lambda value: str(value).removeprefix("torch."), DTYPES.__getitem__),
    "device": (torch.device, str, torch.device),
    "size": (torch.Size, list, torch.Size),
}
MAPPINGS: dict[str, type] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}
SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
_SETS: dict[str, type] = {"set": set, "frozenset": frozenset}


def name_of(keys: Keys) -> str:
    return ".".join(map(str, keys)) or "the state"


def split(node: Node) -> tuple[str, Any]:
    """The tag, which is empty for a value that is itself, and the contents."""
    return next(iter(node.items())) if isinstance(node, dict) else ("", node)


def encode(value: Any, keys: Keys, other: Callable[[Any, Keys], Node]) -> Node:
    """`other` encodes what is no plain value, or refuses it."""
    kind = type(value)
    if value is None or kind in (bool, str) or (kind is int and abs(value) <= _LARGEST_JSON_INTEGER):
        return value
    if isinstance(value, torch.Tensor | np.void) or hasattr(kind, "load_state_dict"):
        return other(value, keys)
    for tag, (base, write, _) in _ATOMS.items():
        # A subclass of a built-in, such as an IntEnum, would come back as something else.
        if kind is base or (tag in ("numpy", "path") and isinstance(value, base)):
            return {tag: write(value)}
    if isinstance(value, Mapping):
        tag = next((tag for tag, base in MAPPINGS.items() if isinstance(value, base)), "dict")
        return {tag: [[encode(k, keys, refuse), encode(item, (*keys, k), other)] for k, item in value.items()]}
    if isinstance(value, list | tuple | collections.deque):
        items = [encode(item, (*keys, number), other) for number, item in enumerate(value)]
        if isinstance(value, collections.deque):
            return {"deque": [value.maxlen, {"list": items}]}
        return {"list" if isinstance(value, list) else "tuple": items}
    if kind in _SETS.values():  # sorted, since each process hashes strings in its own way
        return {kind.__name__: sorted((encode(item, keys, refuse) for item in value), key=repr)}
    return other(value, keys)


def refuse(value: Any, keys: Keys) -> Node:
    raise CheckpointError(
        f"{name_of(keys)} holds a {type(value).__name__}, which cannot be saved without pickle. Give tensors and plain "
        "values, such as its vars(), or an object with state_dict and load_state_dict."
    )


def decode(node: Node, keys: Keys, inner: Callable[[Node, Keys], Any] | None = None) -> Any:
    """`inner` decodes the items of a container, which may be tensors."""
    tag, contents = split(node)
    inner = inner or decode
    if not tag:
        return node
    if tag in MAPPINGS:
        return MAPPINGS[tag]({key: inner(item, (*keys, key)) for key, item in items_of(contents).items()})
    if tag in SEQUENCES or tag in _SETS:
        return (SEQUENCES | _SETS)[tag](inner(item, (*keys, number)) for number, item in enumerate(contents))
    if tag == "deque":
        return collections.deque(inner(contents[1], keys), contents[0])
    if tag not in _ATOMS:
        raise CheckpointError(f"{name_of(keys)} is saved as a {tag!r}, which is unknown. Upgrade oarlock.")
    return _ATOMS[tag][2](contents)


def items_of(contents: list[list[Node]]) -> dict[Any, Node]:
    return {decode(key, ()): item for key, item in contents}


def holds_tensor(node: Node) -> bool:
    if isinstance(node, dict):
        return "tensor" in node or "table" in node or holds_tensor(split(node)[1])
    return isinstance(node, list) and any(map(holds_tensor, node))
