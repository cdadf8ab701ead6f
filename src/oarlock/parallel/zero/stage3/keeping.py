"""ZeRO-3: keep gathered weights for the length of a call to `generate`, which uses each again for every token.

The call is known by its frame, so that any model's `generate` counts and none is wrapped. The frame owns the copies,
and so frees them when it ends. Ranks may reach the same pass through different functions, so they compare their calls.
"""

import os
from typing import Any

import torch
from torch import Tensor

from oarlock._util import callsite
from oarlock.errors import LayoutError
from oarlock.parallel.zero.stage3 import memory

_SETTING = "OARLOCK_GENERATE_BYTES"
_LOCAL = "<oarlock's gathered weights>"


class Kept:
    """The copies that one group of ranks keeps during one rank's call, first come, first served."""

    def __init__(self, allowed: int) -> None:
        self._allowed = allowed
        self.since: int | None = None
        """Names the moment at which the members last started afresh."""
        self._room = 0
        self._copies: dict[Any, tuple[Any, Tensor]] = {}

    def report(self) -> tuple[int | None, int]:
        return self.since, self._allowed

    def agree(self, reports: list[Any], now: int) -> "Kept | None":
        """Given each member's `report`, or None for one that is in no call. Their calls need not begin together."""
        if None in reports:
            self.since, self._copies = None, {}
            return None
        if self.since is None or any(since != self.since for since, _ in reports):
            self.since, self._copies, self._room = now, {}, min(allowed for _, allowed in reports)
        return self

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


def kept_by(owner: Any, device: torch.device) -> Kept | None:
    """What `owner` keeps during the outermost running `generate`, or None outside one."""
    calls = [frame for frame in callsite.frames() if frame.f_code.co_name == "generate"]
    if not calls:
        return None
    everyone: dict[Any, Kept] = calls[-1].f_locals.setdefault(_LOCAL, {})
    if owner not in everyone:
        # Each further group gets half as much, so that a third is always left for activations and their cache.
        everyone[owner] = Kept(_room(device) >> len(everyone))
    return everyone[owner]


def _room(device: torch.device) -> int:
    if not (text := os.environ.get(_SETTING, "").strip()):
        return memory.free(device) // 3
    if not text.isdecimal():
        raise LayoutError(f"{_SETTING} is {text!r}. Set it to a whole number of bytes, or 0 to keep none, or unset it.")
    return int(text)
