"""Find the line of the user's code that led to a call."""

import sys
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = frozenset({"oarlock", "torch", "contextlib"})


def package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return package_of(frame) not in _LIBRARIES


def frames(until: FrameType | None = None) -> Iterator[FrameType]:
    """This thread's frames from the caller's outwards, stopping short of `until`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not until:
        yield frame
        frame = frame.f_back


def user_line() -> str | None:
    """Such as "train.py:12", or None on a thread that runs nothing of the user's."""
    return next((f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames() if is_users(frame)), None)


def user_stacklevel() -> int:
    """The `stacklevel` at which the caller's warning points to the user's line."""
    for level, frame in enumerate(frames()):
        if is_users(frame) or frame.f_back is None:
            return level
    return 1
