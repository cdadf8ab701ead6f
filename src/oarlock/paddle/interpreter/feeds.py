"""Check the inputs of a call against the variables that the program declares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch
from oarlock.paddle.description import FeedError, Variable, offsets_name, shown
from oarlock.paddle.interpreter.steps import Scope


def _tensor(feed: Variable, value: Any, device: torch.device | None) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.tensor(np.ascontiguousarray(value).reshape(np.shape(value)), device=device)
        if feed.dtype and feed.dtype.is_floating_point:
            value = value.to(feed.dtype)
    shape = value.shape
    if feed.dtype is None:
        return value
    if (
        len(shape) != len(feed.shape)
        or any(declared >= 0 and declared != size for declared, size in zip(feed.shape, shape, strict=True))
        or value.is_floating_point() != feed.dtype.is_floating_point
    ):
        raise FeedError(f"The model takes {feed}, and got {str(value.dtype).removeprefix('torch.')}{list(shape)}.")
    # Floats keep their width, since the module may have been converted as well.
    return value if value.dtype == feed.dtype or value.is_floating_point() else value.to(feed.dtype)


def _offsets(feed: Variable, given: Any, values: Tensor) -> Tensor:
    offsets = torch.as_tensor(given, device=values.device)
    if offsets.dim() == 2 and len(offsets) == 1:  # Paddle's own form has a list for each level
        offsets = offsets[0]
    problem = f"The offsets of {shown(feed.name)} must be integers that rise from 0 to the number of its rows"
    if offsets.dim() != 1 or not offsets.numel() or offsets.is_floating_point():
        raise FeedError(f"{problem}, and are {shown(offsets.tolist())}.")
    valid = (offsets[0] == 0) & (offsets[-1] == values.shape[0]) & (offsets.diff() >= 0).all()
    if torch.compiler.is_exporting() or _torch.dispatch.is_withheld(valid):
        _torch.compiler.assert_async(valid, "Sequence offsets must rise from 0 to the number of rows.")
    elif not valid:
        raise FeedError(f"{problem}, {len(values)}, and are {shown(offsets.tolist())}.")
    return offsets.long()


def bind_feeds(
    feeds: Sequence[Variable],
    needed: set[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    device: torch.device | None,
) -> Scope:
    names = [feed.name for feed in feeds]
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or sorted([*given, *kwargs]) != sorted(names):
        got = [f"{len(args)} by position", *kwargs]
        raise FeedError(f"The model takes the inputs {shown(', '.join(names))}, and got {', '.join(got)}.")
    given.update(kwargs)
    scope = {}
    for feed in feeds:
        value, offsets = given[feed.name], None
        if isinstance(value, Tensor) and value.is_nested:
            rows = value.unbind()
            value, offsets = torch.cat(rows), np.cumsum([0, *map(len, rows)])
        elif isinstance(value, tuple) and len(value) == 2 and feed.lod_level:
            value, offsets = value
        scope[feed.name] = _tensor(feed, value, device)
        if offsets is not None:
            scope[offsets_name(feed.name)] = _offsets(feed, offsets, scope[feed.name])
        elif offsets_name(feed.name) in needed:
            raise FeedError(f"{shown(feed.name)} holds sequences. Give a pair (values, offsets), or a nested tensor.")
    return scope
