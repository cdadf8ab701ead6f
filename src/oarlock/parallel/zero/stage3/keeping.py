"""ZeRO-3: keep gathered weights for the length of a call to `generate`, which uses each again for every token.

The call is known by its frame, so that any model's `generate` counts and none is wrapped. The frame owns the copies,
and so frees them when it ends. They are used only while it runs: when it is collected may differ between ranks.
"""

import os
from typing import Any

import torch
from torch import Tensor

from oarlock import comm
from oarlock._util import callsite
from oarlock.errors import LayoutError
from oarlock.parallel.zero.stage3 import memory

_SETTING = "OARLOCK_GENERATE_BYTES"
_LOCAL = "<oarlock's gathered weights>"


class Kept:
    """The copies that one group of ranks keeps, first come, first served. All its members make it together."""

    def __init__(self, group: comm.Group, room: int) -> None:
        self._room = min(group.gather_json(room, "generate"))
        self._copies: dict[Any, tuple[Any, Tensor]] = {}

    def get(self, key: Any, stamp: Any) -> Tensor | None:
        made, copy = self._copies.get(key, (None, None))
        return copy if made == stamp else None

    def offer(self, key: Any, stamp: Any, copy: Tensor, nbytes: int) -> None:
        """`nbytes` must be the same on every member."""
        if key not in self._copies:
            if nbytes > self._room:
                return
            self._room -= nbytes
        self._copies[key] = stamp, copy


def kept_by(owner: Any, group: comm.Group, device: torch.device) -> Kept | None:
    """What `owner` keeps during the outermost running `generate`, or None outside one."""
    calls = [frame for frame in callsite.frames() if frame.f_code.co_name == "generate"]
    if not calls:
        return None
    everyone: dict[Any, Kept] = calls[-1].f_locals.setdefault(_LOCAL, {})
    if owner not in everyone:
        # Each further group gets half as much, so that a third is always left for activations and their cache.
        everyone[owner] = Kept(group, _room(device) >> len(everyone))
    return everyone[owner]


def _room(device: torch.device) -> int:
    if not (text := os.environ.get(_SETTING, "").strip()):
        return memory.free(device) // 3
    if not text.isdecimal():
        raise LayoutError(f"{_SETTING} is {text!r}. Set it to a whole number of bytes, or 0 to keep none, or unset it.")
    return int(text)
