"""A saved table: a folder of safetensors files, and an index that names them with their checksums.

Replacing the index is what commits a save. A checkpoint holds the same files under another prefix, and lists them
in its own index. docs/saving-tables.md describes the format.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from oarlock._util.files import DRAFT_PREFIX, creating, locked, most_private, sync_folder, write_atomically
from oarlock.sparse.errors import TableFileError

FORMAT, VERSION = "oarlock.sparse.Table", 2
"""The newest. Version 2 adds optimizers' settings, and a table without those is written as version 1."""
INDEX, PREFIX = "table.json", "rows"
_PART = re.compile(PREFIX + r"-[0-9a-f]{16}-\d{5,}\.safetensors")
_LARGEST_INDEX = 128 << 20

Index = dict[str, Any]


@contextlib.contextmanager
def lock_folder(folder: Path, writing: bool) -> Iterator[None]:
    """Keep a save from removing files under a load or another save, and name the folder in any system error."""
    try:
        if writing:
            folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, exclusive=writing):
            yield
    except OSError as error:
        if writing:
            raise TableFileError(f"Cannot save a table in {folder}: {error}. Any earlier save is whole.") from error
        raise TableFileError(f"Cannot load a table from {folder}: {error}. Give the folder of a save.") from error


def _digest(index: Index) -> str:
    covered = {key: value for key, value in index.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def parts_of(index: Index) -> list[dict[str, Any]]:
    return [part for save in index["saves"] for part in save["parts"]]


def read_index(folder: Path) -> Index:
    path = folder / INDEX
    if not path.is_file():
        raise TableFileError(f"{path} is missing, so no save of a table was finished in {folder}.")
    damaged = TableFileError(f"{path} is damaged. Restore it from a copy.")
    try:
        index = json.loads(path.read_bytes()) if path.stat().st_size <= _LARGEST_INDEX else None
    except (ValueError, RecursionError):
        raise damaged from None
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise damaged
    if index.get("version") not in (1, VERSION):
        raise TableFileError(
            f"{path} has format version {index.get('version')!r}, and this oarlock reads {VERSION}. Upgrade oarlock."
        )
    if index.get("sha256") != _digest(index):
        raise damaged
    try:
        is_sound = all(type(number) is int and number >= 0 for number in (index["rows"], index["steps"]))
        is_sound &= all(_PART.fullmatch(p["file"]) and p["sha256"] and p["bytes"] > 0 for p in parts_of(index))
        is_sound &= isinstance(index["saves"][-1]["name"], str) and {"settings", "table_id"} <= index.keys()
    except (LookupError, TypeError):
        is_sound = False
    if not is_sound:
        raise damaged
    return index


def check_sizes(folder: Path, index: Index) -> None:
    for part in parts_of(index):
        path = folder / part["file"]
        if not path.is_file():
            raise TableFileError(f"{path} is missing. Restore it from a copy.")
        if (size := path.stat().st_size) != part["bytes"]:
            raise TableFileError(f"{path} is damaged: it has {size:,} bytes, not {part['bytes']:,}.")


def is_intact(folder: Path, part: dict[str, Any]) -> bool:
    with open(folder / part["file"], "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == part["sha256"]


def read_part(folder: Path, part: dict[str, Any], width: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Ids with their rows, or with None if they were removed."""
    path = folder / part["file"]
    try:
        content = path.read_bytes()
    except OSError as error:
        raise TableFileError(f"{path} cannot be read: {error.strerror}. Restore it from a copy.") from error
    if hashlib.sha256(content).hexdigest() != part["sha256"]:
        raise TableFileError(f"{path} is damaged: its checksum is wrong. Restore it from a copy.")
    with contextlib.suppress(safetensors.SafetensorError, KeyError):
        tensors = safetensors.numpy.load(content)
        ids, rows = tensors["ids"], tensors.get("rows")
        fits = rows is None or (rows.dtype == np.float32 and rows.shape == (ids.size, width))
        if fits and ids.dtype == np.int64 and ids.ndim == 1:
            return np.array(ids), rows
    raise TableFileError(f"{path} is damaged: it does not hold rows of this table.")


def write_parts(
    folder: Path, stem: str, blocks: Iterable[dict[str, np.ndarray]], like: Path | None
) -> list[dict[str, Any]]:
    """A new file for each block, with the permissions of `like`. They count only once an index lists them."""
    parts: list[dict[str, Any]] = []
    for block in blocks:
        content, path = safetensors.numpy.save(block), folder / f"{stem}-{len(parts):05}.safetensors"
        parts.append({"file": path.name, "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()})
        with creating(path, like), open(path, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    sync_folder(folder)
    return parts


def permissions_in(folder: Path) -> Path:
    return most_private(path for path in folder.iterdir() if _PART.fullmatch(path.name)) or folder / INDEX


def versioned(settings: dict[str, Any]) -> dict[str, Any]:
    """The fields `version` and `settings`, in the oldest format that can hold them."""
    optimizer = {key: value for key, value in settings["optimizer"].items() if key != "weight_decay" or value}
    is_new = optimizer["name"] == "Ftrl" or "weight_decay" in optimizer
    return {"version": VERSION if is_new else 1, "settings": {**settings, "optimizer": optimizer}}


def write_index(folder: Path, index: Index) -> None:
    index = {"format": FORMAT, **index, **versioned(index["settings"])}
    text = json.dumps({**index, "sha256": _digest(index)}, indent=1).encode()
    if len(text) > _LARGEST_INDEX:
        raise TableFileError(f"{folder / INDEX} would exceed {_LARGEST_INDEX:,} bytes. Use ol.save_state_dict.")
    write_atomically(folder / INDEX, text)


@contextlib.contextmanager
def tidy(folder: Path) -> Iterator[None]:
    """Remove the files that the index does not list: first what killed saves left, and then what the block did.

    The index is read again at the end, since an interrupt may arrive just after it has been replaced.
    """
    before = set(os.listdir(folder))

    def remove_unlisted() -> None:
        try:
            kept = {part["file"] for part in parts_of(read_index(folder))} if (folder / INDEX).exists() else set()
        except TableFileError:
            kept = before  # someone may yet mend that index
        for name in set(os.listdir(folder)) - kept:
            if name.startswith(DRAFT_PREFIX) or _PART.fullmatch(name):
                with contextlib.suppress(OSError):  # the next save tries again
                    (folder / name).unlink()

    remove_unlisted()
    try:
        yield
    finally:
        remove_unlisted()
