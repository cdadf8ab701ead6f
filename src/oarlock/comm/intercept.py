"""Let another object answer for every `Group` for a while, so that code can be traced without communicating.

All of oarlock's traffic passes through a Group's methods. They are replaced only meanwhile, so eager calls pay nothing.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oarlock import _torch
from oarlock.comm.group import Group

_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def intercepting(other: Any, applies: Callable[[], bool]) -> Iterator[None]:
    """Each public method of `other` takes the calls of its namesake, with the group first, whenever `applies()`."""

    def stand_in(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(group: Group, *args: Any, **kwargs: Any) -> Any:
            if not applies():
                return original(group, *args, **kwargs)
            with _torch.dispatch.unobserved(), torch.no_grad():
                return getattr(other, name)(group, *args, **kwargs)

        return method

    with _one_at_a_time:
        originals = {name: vars(Group)[name] for name in vars(type(other)) if not name.startswith("_")}
        try:
            for name, original in originals.items():
                setattr(Group, name, stand_in(name, original))
            yield
        finally:
            for name, original in originals.items():
                setattr(Group, name, original)
