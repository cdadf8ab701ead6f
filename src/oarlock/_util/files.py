"""Replace a file in one step, and lock a folder against other processes."""

import contextlib
import fcntl
import os
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path

DRAFT_PREFIX = ".oarlock-"
"""Starts the name of a file that is still being written. Only a killed process leaves one behind."""


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names outlive a loss of power."""
    with contextlib.suppress(OSError):  # some file systems cannot sync a folder
        _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _draft_prefix(target: Path) -> str:
    return f"{DRAFT_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}"


def remove_drafts(target: Path) -> None:
    """Remove what killed writers of `target` left. Other files' drafts stay, since their writers may hold no lock."""
    for draft in target.parent.glob(_draft_prefix(target) + "*"):
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def replacing(target: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a new path beside `target`. The file that the block writes there then takes the target's place.

    Whatever interrupts it, the target is the old file or the new one, whole. With `durable` that includes a loss of
    power, and the files written to the folder before it are listed there first, so the target may be their index.
    """
    draft = target.parent / (_draft_prefix(target) + secrets.token_hex(8))
    try:
        yield draft
        if durable:
            _sync(draft)
            sync_folder(target.parent)
        os.replace(draft, target)
        if durable:
            sync_folder(target.parent)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(target: Path, content: bytes) -> None:
    with replacing(target) as draft:
        draft.write_bytes(content)


_held: set[int] = set()


@contextlib.contextmanager
def locked(folder: str | Path, exclusive: bool = True) -> Iterator[None]:
    """Hold a folder's advisory lock: alone, or shared with other readers."""
    descriptor, owner = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), os.getpid()
    _held.add(descriptor)
    try:
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        if os.getpid() == owner:
            _held.discard(descriptor)
            with contextlib.suppress(OSError):  # a child forked outside Python shares the lock: closing is not enough
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _release_in_child() -> None:
    """A data loader's worker, forked during a save, would keep the lock after its parent was killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_release_in_child)
