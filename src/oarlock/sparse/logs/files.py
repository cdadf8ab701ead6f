"""Find a log's files, from paths, folders and globs, and the columns that Hive keeps in their folders' names."""

import glob
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oarlock.sparse.errors import ClickLogError

_IS_PARTITION = re.compile(r"[^=.][^=]*=[^=]*").fullmatch
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_NO_DATA = re.compile(r"[._].*|readme(\..*)?|.*(\.crc|\.md|\.json|\.ya?ml|\$folder\$)", re.IGNORECASE).fullmatch
# Their folders keep the files of earlier versions too, so reading all would repeat rows.
_TABLE_FORMATS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}


def _natural(path: Path) -> list[Any]:
    """`part-2` comes before `part-10`."""
    pieces = [re.split(r"([0-9]+)", name) for name in path.parts]
    return [([int(x) if i % 2 else x for i, x in enumerate(split)], split) for split in pieces]


def _holds_data(path: Path) -> bool:
    return not _NO_DATA(path.name) or bool(_IS_PARTITION(path.name) and path.is_dir())


def _check_no_table(folder: Path) -> None:
    """Of a partition, the table is above."""
    folder = folder.resolve()
    root = next(step for step in [folder, *folder.parents] if not _IS_PARTITION(step.name))
    if kind := next((kind for sign, kind in _TABLE_FORMATS.items() if any(root.glob(sign))), None):
        raise ClickLogError(f"{root} is {kind} table, which also keeps old rows. Give the list of its current files.")


def _within(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    _check_no_table(path)
    for entry in filter(_holds_data, sorted(path.iterdir(), key=_natural)):
        yield from _within(entry)


def _matches(pattern: Path) -> Iterator[Path]:
    fixed = len(list(itertools.takewhile(lambda name: not glob.has_magic(name), pattern.parts)))
    paths = sorted(map(Path, glob.glob(str(pattern), recursive=True)), key=_natural)
    for folder in dict.fromkeys(path.parent for path in paths):
        _check_no_table(folder)
    for path in paths:
        if all(_holds_data(step) for step in [path, *path.parents][: len(path.parts) - fixed]):
            yield from _within(path)


def _once_each(paths: list[Path]) -> list[Path]:
    """A link such as `latest` would repeat the rows of the folder that it names."""
    ways: dict[str, list[Path]] = {}
    for path in dict.fromkeys(paths):
        ways.setdefault(os.path.realpath(path), []).append(path)
    by_links = (sorted(same, key=lambda x: sum(map(Path.is_symlink, [x, *x.parents]))) for same in ways.values())
    repeats = {path for same in by_links for path in same[1:]}
    return [path for path in dict.fromkeys(paths) if path not in repeats]


def _expand(given: Any) -> list[Path]:
    if not isinstance(given, str | os.PathLike):
        raise ClickLogError(f"ClickLog: {given!r} is no path. Give a file, a folder, a glob, or a list of them.")
    if re.match(r"\w\w+://", os.fspath(given)):
        raise ClickLogError(f"ClickLog: {given} is not on this machine. Copy it here, or mount it.")
    try:
        path = Path(given)
        is_glob = glob.has_magic(str(path)) and not path.exists()
        found = _once_each(list(_matches(path) if is_glob else _within(path)))
    except OSError as error:
        raise ClickLogError(f"Cannot read {given}: {error}") from error
    if not found:
        raise ClickLogError(f"{given} {'matches' if is_glob else 'holds'} no file of data.")
    return found


def find(given: Any) -> list[Path]:
    """A list keeps its order. Folders and globs are sorted."""
    if not (paths := [path for each in (given if isinstance(given, list) else [given]) for path in _expand(each)]):
        raise ClickLogError("ClickLog: the list of files is empty.")
    return paths


def partitions(path: Path) -> dict[str, str]:
    """The values of the folders such as `day=1` that lie directly around a file, from the outermost."""
    folders = itertools.takewhile(_IS_PARTITION, reversed(Path(os.path.abspath(path)).parent.parts))
    pairs = [map(urllib.parse.unquote, folder.split("=")) for folder in folders]
    return {name: "" if value == _HIVE_NULL else value for name, value in reversed(pairs)}


def version(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise ClickLogError(f"Cannot read {path}: {error}") from error
    return status.st_size, status.st_mtime_ns


def is_parquet(path: Path) -> bool:
    """By its name too, so that one with a damaged start is not taken for text. Hive's have no suffix."""
    if not path.is_file():
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4) in (b"PAR1", b"PARE") or path.suffix.lower() in (".parquet", ".parq", ".pq")
    except OSError as error:
        raise ClickLogError(f"Cannot read {path}: {error}") from error
