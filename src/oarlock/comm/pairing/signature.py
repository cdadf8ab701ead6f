"""The signature of a collective call: a hash that ranks compare, and a description for errors."""

import functools
import hashlib
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from oarlock._util.callsite import user_line
from oarlock.errors import CommError

# (collective, reduction or other detail, dtype, shape or shapes): what all members must pass alike.
Call = tuple[str, str, torch.dtype | None, Any]


class Mismatch(Exception):
    """Members made different calls. All of them find out at once, before any data is written."""


class LocalError(CommError):
    """This rank's own arguments were wrong. The group is still in step."""


class _State:
    __slots__ = ("fingerprint", "is_inside", "is_stepping")

    def __init__(self) -> None:
        self.fingerprint = 0
        """Of the values that this thread's collectives are about. It is a part of their signatures."""
        self.is_inside = False
        """Whether a call on DistTensors is running, whose fingerprint also stands for the calls that it makes."""
        self.is_stepping = False
        """Whether one of torch's optimizers is in its step."""


class _Origin(threading.local):
    site: str | None = None

    def __init__(self) -> None:
        self.state = _State()  # its attributes are quicker than a thread-local's own


# A background thread has no frame of the user's, so it is told where its job came from.
origin = _Origin()


class Fingerprinted:
    """A `with` block whose collectives match only those that other ranks make under the same fingerprint."""

    def __init__(self, fingerprint: int, is_inside: bool = True) -> None:
        self._other = fingerprint, is_inside

    def __enter__(self, *_: object) -> None:
        state = origin.state
        self._other, (state.fingerprint, state.is_inside) = (state.fingerprint, state.is_inside), self._other

    __exit__ = __enter__


def site() -> str:
    """The file and line of the user's code that led here."""
    return origin.site or user_line() or "a thread of torch's"


def _shapes(shape: Any) -> str:
    if isinstance(shape, torch.Size):
        return str(list(shape))
    return " ".join(map(_shapes, shape))


def describe(call: Call) -> str:
    name, detail, dtype, shape = call
    tensor = str(dtype or "").removeprefix("torch.") + ("" if shape is None else _shapes(shape))
    return f"{name}({', '.join(part for part in (tensor, detail) if part)})"


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """What two shapes must share for the elements of one to land in their places in the other."""
    return (0,) if 0 in shape else tuple([size for size in shape if size != 1])


def digest(text: str) -> int:
    """63 bits that are the same in every process, which `hash` of a string is not."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


@functools.lru_cache(maxsize=1024)
def call_digest(call: Call) -> int:
    return digest(describe(call))


def signature(call: Call) -> int:
    return call_digest(call) ^ origin.state.fingerprint


def name_ranks(ranks: Iterable[int]) -> str:
    *others, last = sorted(ranks)
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def mismatch_report(ranks: Sequence[int], descriptions: Sequence[str]) -> str:
    callers: dict[str, list[int]] = {}
    for rank, description in sorted(zip(ranks, descriptions, strict=True)):
        callers.setdefault(description, []).append(rank)
    return "\n".join(
        [
            f"{name_ranks(ranks)} made calls that do not match:",
            *(f"  {name_ranks(who)}: {description}" for description, who in callers.items()),
            "Every rank of a group must make the same collective calls in the same order, with matching shapes, dtypes"
            " and reductions. Look for code that only some ranks run.",
        ]
    )
