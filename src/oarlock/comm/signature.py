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


class _Origin(threading.local):
    site: str | None = None


# A background thread has no frame of the user's, so it is told where its job came from.
origin = _Origin()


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
def signature(call: Call) -> int:
    return digest(describe(call))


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
