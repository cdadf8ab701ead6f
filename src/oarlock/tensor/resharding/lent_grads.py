"""Have `p.to_local().grad` do first what `p.grad` does: sum the terms that ranks still keep, or refuse.

`to_local` cannot do that itself, since one rank alone may call it, and its result may be kept.
"""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from oarlock._torch.patches.calls import noting_uses
from oarlock._util.callsite import package_of

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The DistTensors whose leaves the program has been given, by the leaf's id."""
_blocks: list[contextlib.ExitStack] = []
"""Those of `watching` that do not watch yet. It would slow every use of `.grad`, and few programs need it."""


def lend(owner: Any, leaf: Tensor) -> None:
    _owners[id(leaf)] = owner
    _begin()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        _blocks.append(stack)
        try:
            if _owners:
                _begin()
            yield
        finally:
            if stack in _blocks:
                _blocks.remove(stack)


def _begin() -> None:
    if _blocks:
        _blocks.pop().enter_context(noting_uses("grad", _note))


def _note(leaf: Tensor) -> None:
    owner = _owners.get(id(leaf))
    if owner is not None and owner._local is leaf and package_of(sys._getframe(2)) != "oarlock":
        _ = owner.grad
