"""A checkpoint's JSON index, which names its files and holds every checksum. docs/checkpoints.md has the format."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oarlock.checkpoint.format import regions, values
from oarlock.checkpoint.format.reader import Piece, StoredTensor
from oarlock.checkpoint.format.safetensors_io import CHUNK, checksum
from oarlock.checkpoint.format.values import Node
from oarlock.errors import CheckpointError

FORMAT, VERSION = "oarlock.checkpoint", 2
"""The newest. Version 2 adds sparse tables, and a checkpoint without any is written as version 1."""
INDEX = "checkpoint.oarlock.json"
SHARD = re.compile(r"shard-[0-9a-f]{16}-[0-9]{5,}\.safetensors")
TABLE_PREFIX = "table"
TABLE_PART = re.compile(TABLE_PREFIX + r"-[0-9a-f]{16}-[0-9]{5,}\.safetensors")
LARGEST_INDEX = 1 << 30
_RESTORE = "Restore it from a copy."


@dataclass
class Index:
    path: Path
    checksum: str
    ranks: int
    state: Node
    tensors: list[StoredTensor]
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    generation: dict[str, dict[str, Any]] = field(default_factory=dict)
    tables: list[dict[str, Any]] = field(default_factory=list)
    version: int = 1

    @property
    def table_files(self) -> dict[str, dict[str, Any]]:
        return files_of(self.tables)


def files_of(tables: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {part["file"]: part for table in tables for save in table["saves"] for part in save["parts"]}


def as_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise CheckpointError(f"the path is {path!r:.80}. Give the state first, and then a folder.")
    return Path(os.fsdecode(path)).expanduser().absolute()


def exists(path: str | os.PathLike) -> bool:
    """Whether a save was ever finished in a folder. It says nothing of damage, which a load reports.

    Any rank may call it alone.

    Args:
        path: The folder, which need not exist.
    """
    return (as_path(path) / INDEX).is_file()


def shard_name(save: str, member: int) -> str:
    return f"shard-{save}-{member:05}.safetensors"


def table_save_name(save: str, place: int) -> str:
    """It starts as the name of the checkpoint's save does."""
    return f"{save[:-5]}{place:05x}"


def _compact(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()


def to_bytes(fields: dict[str, Any]) -> bytes:
    fields = {**fields, "format": FORMAT, "version": VERSION if "tables" in fields else 1}
    text = _compact({**fields, "checksum": checksum(_compact(fields))})
    if len(text) > LARGEST_INDEX:
        raise CheckpointError(f"the index would exceed {LARGEST_INDEX:,} bytes. Hold large values in tensors.")
    return text


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_INDEX:
        raise CheckpointError(f"{path} is larger than an index can be, {LARGEST_INDEX:,} bytes. {_RESTORE}")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error}. {_RESTORE}") from None
    if not isinstance(fields, dict):
        raise CheckpointError(f"{path} is damaged: it is no JSON object. {_RESTORE}")
    return fields


def read(folder: Path) -> Index:
    path = folder / INDEX
    if not path.is_file():
        raise CheckpointError(f"{path} is missing, so no save was finished in {folder}.")
    fields = read_json(path)
    if fields.get("format") == FORMAT and type(version := fields.get("version")) is int and version > VERSION:
        raise CheckpointError(f"{path} has format version {version}, and this oarlock reads {VERSION}. Upgrade it.")
    claimed = fields.pop("checksum", None)
    if claimed != checksum(_compact(fields)):
        raise CheckpointError(f"{path} is damaged or was edited: its checksum is wrong. {_RESTORE}")
    try:
        _require(fields["format"] == FORMAT and fields["version"] in (1, VERSION), "its format is unknown")
        for name, metadata in (files := fields["files"]).items():
            _require(SHARD.fullmatch(name), f"{name!r} is not the name of a shard inside its folder")
            _require(
                0 < metadata["header_bytes"] <= metadata["bytes"] and metadata["header_checksum"], "a size is wrong"
            )
        paths = {name: folder / name for name in files}
        tensors = [_stored(tensor, files, paths) for tensor in fields["tensors"]]
        generation, tables = dict(fields.get("generation", {})), list(map(_table, fields.get("tables", ())))
        return Index(
            path, claimed, fields["ranks"], fields["state"], tensors, files, generation, tables, fields["version"]
        )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{path} is damaged: {error}. {_RESTORE}") from None


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _table(fields: dict[str, Any]) -> dict[str, Any]:
    _require(all(type(fields[key]) is int and fields[key] >= 0 for key in ("rows", "steps")), "a count is wrong")
    _require(fields["name"] and fields["settings"] and fields["saves"], "a table is incomplete")
    for save in fields["saves"]:
        _require(isinstance(save["name"], str), "a table's save has no name")
        for part in save["parts"]:
            _require(
                TABLE_PART.fullmatch(part["file"]), f"{part['file']!r} is not the name of a file inside its folder"
            )
            _require(part["bytes"] > 0 and part["sha256"], "a size is wrong")
    return fields


def _stored(fields: dict[str, Any], files: dict[str, Any], paths: dict[str, Path]) -> StoredTensor:
    dtype, shape, pieces = values.DTYPES[fields["dtype"]], tuple(fields["shape"]), []
    for piece in fields["pieces"]:
        region = regions.from_json(piece["region"])
        size = regions.size_of(region) * dtype.itemsize
        inside = all(0 <= a <= a + n <= end for runs, end in zip(region, shape, strict=True) for a, n in runs)
        _require(inside and 0 <= piece["offset"] <= files[piece["file"]]["bytes"] - size, "a piece is out of range")
        _require(len(piece["checksums"]) == -(-size // CHUNK), "checksums are missing")
        pieces.append(Piece(paths[piece["file"]], piece["offset"], region, piece["checksums"]))
    covered = sum(map(regions.size_of, {piece.region for piece in pieces}))
    _require(covered == regions.size_of(regions.whole(shape)), "a tensor's pieces do not cover it")
    return StoredTensor(dtype, shape, pieces)


def require_inside(index: Path, path: Path) -> None:
    """In a download cache every file links out, the index too. Elsewhere a link must not lead out of the folder."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. {_RESTORE}")
    folder = index.parent.resolve()
    if index.resolve().is_relative_to(folder) and not path.resolve().is_relative_to(folder):
        raise CheckpointError(f"{path} is a link to a file outside its folder. Put the file itself there.")


def check_files(index: Index, names: Iterable[str]) -> None:
    """Of shards and of tables' files: everything but the tensors' own bytes."""
    listed = index.files | index.table_files
    for name in names:
        path, metadata = index.path.with_name(name), listed[name]
        require_inside(index.path, path)
        if (size := path.stat().st_size) != metadata["bytes"]:
            how = "truncated" if size < metadata["bytes"] else "damaged"
            raise CheckpointError(f"{path} is {how}: it has {size:,} bytes, not {metadata['bytes']:,}. {_RESTORE}")
        with open(path, "rb") as file:
            if name in index.files and checksum(file.read(metadata["header_bytes"])) != metadata["header_checksum"]:
                raise CheckpointError(f"{path} is damaged: the checksum of its header is wrong. {_RESTORE}")
