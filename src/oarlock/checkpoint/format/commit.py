"""Change a checkpoint's folder so that, whenever it is interrupted, it holds the old checkpoint or the new one.

Each save writes files of new names. Renaming the index commits it, and only then are the old files removed.
Saves and loads hold the folder's lock, so that another job's save cannot remove files under them.
"""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from oarlock._util import files
from oarlock.checkpoint.format import index
from oarlock.errors import CheckpointError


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
        files.sync_folder(path.parent)


def shards_in(folder: Path) -> list[str]:
    """The files of checkpoints, committed or not: those of ranks, and those of sparse tables."""
    return sorted(
        name for name in os.listdir(folder) if index.SHARD.fullmatch(name) or index.TABLE_PART.fullmatch(name)
    )


def remove(folder: Path, names: Collection[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):  # the next save tries again
            (folder / name).unlink()


def uncache(folder: Path, names: Collection[str]) -> None:
    """Drop these old files from the page cache, so that the files that replace them evict nothing else."""
    for name in names if hasattr(os, "posix_fadvise") else ():
        with contextlib.suppress(OSError), open(os.open(folder / name, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove_uncommitted(folder: Path, save: str) -> None:
    """Free the space of saves that never finished. Beside an index that cannot be read, only that of `save`."""
    shards = shards_in(folder)
    try:
        saved = index.read(folder) if index.exists(folder) else None
        kept = {*saved.files, *saved.table_files} if saved else set()
    except (CheckpointError, OSError):
        kept = {name for name in shards if save[:-5] not in name}
    remove(folder, [name for name in shards if name not in kept])
    files.remove_drafts(folder / index.INDEX)
