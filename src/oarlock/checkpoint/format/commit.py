"""Change a checkpoint's folder so that, whenever it is interrupted, it holds the old checkpoint or the new one.

Each save writes files of new names. Renaming the index commits it, and only then are the old files removed.
"""

import contextlib
import fcntl
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from oarlock.checkpoint.format import index
from oarlock.checkpoint.format.safetensors_io import write_file
from oarlock.errors import CheckpointError

_PENDING = f"{index.INDEX}.new"


@contextlib.contextmanager
def locked(folder: Path, writing: bool) -> Iterator[None]:
    """Keep another job's save from removing files under this save or load."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        _held.add(descriptor)
        yield
    finally:
        _held.discard(descriptor)
        os.close(descriptor)


_held: set[int] = set()


def _release_in_child() -> None:
    """A data loader's worker, forked during a background save, would hold the lock for as long as it lives."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_release_in_child)


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror or error}. Any earlier save is whole.") from error


def make(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, and a save needs a folder. Give another path.")
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)


def sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def shards_in(folder: Path) -> list[str]:
    return sorted(filter(index.SHARD.fullmatch, os.listdir(folder)))


def remove(folder: Path, names: Collection[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):  # the next save tries again
            (folder / name).unlink()


def uncache(folder: Path, names: Collection[str]) -> None:
    """Hand these files' pages to the ones that replace them, which would otherwise push others' out of memory."""
    for name in names if hasattr(os, "posix_fadvise") else ():
        with contextlib.suppress(OSError), open(os.open(folder / name, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove_leftovers(folder: Path, save: str) -> None:
    """Free the space of saves that never finished. Beside an index that cannot be read, only that of `save`."""
    shards = shards_in(folder)
    try:
        kept = index.read(folder).files.keys() if index.exists(folder) else set()
    except (CheckpointError, OSError):
        kept = {name for name in shards if save not in name}
    remove(folder, [_PENDING, *(name for name in shards if name not in kept)])


def commit(folder: Path, text: bytes) -> None:
    write_file(folder / _PENDING, [text])
    sync(folder)
    os.replace(folder / _PENDING, folder / index.INDEX)
    sync(folder)
