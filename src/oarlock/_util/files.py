"""Replace a file in one step, keeping its permissions, and lock a folder against other processes."""

import contextlib
import fcntl
import os
import secrets
import stat
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

DRAFT_PREFIX = ".oarlock-"
"""Starts the name of a file that is still being written. Only a killed process leaves one behind."""
_ACL = "system.posix_acl_access"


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


def most_private(paths: Iterable[Path]) -> Path | None:
    """Of a save's old files, the one whose permissions its new files take, since those have other names."""
    found = [path for path in paths if path.is_file()]
    return min(found, key=lambda path: (path.stat().st_mode & 0o77).bit_count(), default=None)


@contextlib.contextmanager
def creating(path: Path, like: Path | None = None) -> Iterator[None]:
    """Make an empty file for the block to write. It ends with the permissions of `like`, or else the umask's."""
    like = like if like is not None and like.is_file() else None
    path.touch(0o600 if like else 0o666, exist_ok=False)  # what replaces a private file is never open to others
    old = (like or path).stat()
    yield
    mode = stat.S_IMODE(old.st_mode)
    for owner in (old.st_uid, -1):
        with contextlib.suppress(OSError):  # only root gives a file away, and only members give it to a group
            os.chown(path, owner, old.st_gid)
            break
    if path.stat().st_gid != old.st_gid:
        mode &= ~0o070 | mode << 3  # another group gets no more than everyone has
    if like and hasattr(os, "getxattr"):
        with contextlib.suppress(OSError):  # most files have no access control list
            os.setxattr(path, _ACL, os.getxattr(like, _ACL))
    with contextlib.suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


@contextlib.contextmanager
def replacing(target: Path, durable: bool = True, like: Path | None = None) -> Iterator[Path]:
    """Yield a new file beside `target`, which then takes its place, with its permissions or those of `like`.

    Whatever interrupts it, the target is the old file or the new one, whole. With `durable` that includes a loss of
    power, and the files written to the folder before it are listed there first, so the target may be their index.
    """
    draft = target.parent / (_draft_prefix(target) + secrets.token_hex(8))
    try:
        with creating(draft, like or target):
            yield draft
            if durable:
                _sync(draft)
        if durable:
            sync_folder(target.parent)
        os.replace(draft, target)
        if durable:
            sync_folder(target.parent)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(target: Path, content: bytes, like: Path | None = None) -> None:
    with replacing(target, like=like) as draft:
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
