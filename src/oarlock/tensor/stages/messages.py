"""What neighbouring stages send each other: a header with a fingerprint, then a tensor, no tensor, or an error.

Sends never wait, so a schedule can be stuck only in a receive.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from oarlock import comm
from oarlock.comm.pairing.signature import name_ranks, site
from oarlock.errors import CommError

_NOTHING, _TENSOR = 0, -1
"""Any other kind is the length of an error's text."""
_reached: weakref.WeakKeyDictionary[comm.Group, set[int]] = weakref.WeakKeyDictionary()


def _post(group: comm.Group, tensor: Tensor, rank: int, tag: int) -> None:
    # The first message may have to connect. In the background, it would read the tensor after the program went on.
    reached = _reached.setdefault(group, set())
    group.send(tensor, group.ranks.index(rank), tag, async_op=rank in reached)
    reached.add(rank)


def _header(fingerprint: int, kind: int) -> Tensor:
    return torch.tensor([fingerprint, kind], device="cpu")


def send(group: comm.Group, tensor: Tensor | None, rank: int, tag: int, fingerprint: int) -> None:
    with comm.unrecorded():
        _post(group, _header(fingerprint, _NOTHING if tensor is None else _TENSOR), rank, tag)
    if tensor is not None:
        _post(group, tensor, rank, tag)


def receive(group: comm.Group, blank: Callable[[], Tensor], rank: int, tag: int, fingerprint: int) -> Tensor | None:
    index, header = group.ranks.index(rank), _header(0, 0)
    with comm.unrecorded():
        group.recv_(header, index, tag)
    theirs, kind = header.tolist()
    if kind > 0:
        group.recv_(text := torch.empty(kind, dtype=torch.uint8, device="cpu"), index, tag)
        raise CommError(text.numpy().tobytes().decode(errors="replace"))
    if theirs != fingerprint:
        raise CommError(
            f"{site()}: {name_ranks([rank, comm.rank()])}, on two stages of a pipeline, disagree on how a value that "
            "passes between them was made. Every rank must run the same calls on the same whole batches, and read a "
            "stage's tensors together. Look for a DistributedSampler, a seed that differs by rank, or code that only "
            "some ranks run. With two stages on a rank, also for state that one microbatch's forward leaves to the "
            "next: cut the model into one stage a rank then."
        )
    if kind == _NOTHING:
        return None
    group.recv_(tensor := blank(), index, tag)
    return tensor


def send_error(group: comm.Group, text: str, ranks: Iterable[int], tags: Iterable[int]) -> None:
    """Whichever of these messages a rank waits for, it raises instead."""
    data = torch.frombuffer(bytearray(text.encode(errors="replace")), dtype=torch.uint8)
    for rank in ranks:
        with contextlib.suppress(CommError), comm.unrecorded():  # it may have ended
            for tag in tags:
                _post(group, _header(0, len(data)), rank, tag)
                _post(group, data, rank, tag)
