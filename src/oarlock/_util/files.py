"""Replace a file in one step, keeping its permissions, and lock a folder against other processes."""

import contextlib
import fcntl
import os
import secrets
import stat
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from oarlock._util import waits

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
_FROZEN = 10.0  # seconds for which a lock's holder may be stopped
_SHARE_OF_TIMEOUT = 0.8  # the ranks that wait for this one should hear of the lock before their own time is up


@contextlib.contextmanager
def locked(folder: str | Path, exclusive: bool = True) -> Iterator[None]:
    """Hold a folder's advisory lock: alone, or shared with other readers. Raises TimeoutError, naming the holder."""
    descriptor, owner = os.open(folder, os.O_RDONLY | os.O_DIRECTORY), os.getpid()
    _held.add(descriptor)
    try:
        _acquire(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH, folder)
        yield
    finally:
        if os.getpid() == owner:
            _held.discard(descriptor)
            with contextlib.suppress(OSError):  # a child forked outside Python shares the lock: closing is not enough
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _acquire(descriptor: int, mode: int, folder: str | Path) -> None:
    def awaited() -> str:
        holders = [f"process {pid}{' (stopped)' * _is_stopped(pid)}" for pid in _holders(descriptor)]
        return f"the lock on {folder}, held by {' and '.join(holders) or 'a process on another host or container'}"

    running_at = 0.0
    for waited in waits.attempts(f"process {os.getpid()}", awaited, _SHARE_OF_TIMEOUT * waits.limits.timeout):
        try:
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if not any(map(_is_stopped, _holders(descriptor))):
                running_at = waited
            elif waited > running_at + _FROZEN:
                break
        except OSError:
            return None  # some file systems have no locks
    raise TimeoutError(f"gave up after {waited:.0f} s waiting for {awaited()}. End that job, or use another folder")


def _holders(descriptor: int) -> list[int]:
    """The processes that hold this file's lock, as far as Linux shows them."""
    status = os.fstat(descriptor)
    file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    try:
        rows = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
    except OSError:
        return []
    return sorted({int(row[4]) for row in rows if row[1] == "FLOCK" and row[5] == file and int(row[4]) > 0})


def _is_stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"Tt"
    except (OSError, IndexError):
        return False


def _release_in_child() -> None:
    """A data loader's worker, forked during a save, would keep the lock after its parent was killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_release_in_child)
