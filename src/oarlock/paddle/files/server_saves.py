"""Find and parse the text in which Paddle's servers save a table: a line for each id, in a file for each shard.

Since Paddle 2.3 the files are `TABLE_ID/part-SERVER-SHARD`, perhaps gzipped. Before, they were `NAME.blockSHARD.txt`,
each with a `.meta` that names its columns. What the numbers mean is left to `table_import`.
"""

import gzip
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oarlock.paddle.description import PaddleFileError, shown

BLOCK_CHARACTERS = 2 << 20
MAX_LINE = 8 << 20
_PART = re.compile(r"part-(?:.+-)?(\d{5,})(?:\.gz)?|.+\.block(\d+)\.txt(?:\.gz)?")
_DENSE_PART = re.compile(r"part-\d{3}(\.gz)?")
_TABLE_ID = re.compile("[0-9]{3}")
_GZIP = b"\x1f\x8b"
_MAX_META = 1 << 16
_ENOUGH_TO_TELL = 32


class Meta(NamedTuple):
    columns: tuple[tuple[str, int], ...]  # names and widths
    lines: int


class Lines(NamedTuple):
    """Lines of one file that are equally long."""

    file: Path
    numbers: np.ndarray  # of the lines
    ids: np.ndarray  # uint64
    values: np.ndarray

    def error(self, place: int, problem: str) -> PaddleFileError:
        return PaddleFileError(f"{self.file}, line {self.numbers[place]}: {problem}.")


class Save(NamedTuple):
    path: Path
    files: list[Path]  # by shard
    metas: list[Meta]  # by shard too, or none
    table_id: int | None


def _parts(folder: Path) -> list[tuple[int, Path]]:
    found = []
    for file in sorted(folder.iterdir()):
        if (match := _PART.fullmatch(file.name)) and not file.name.startswith("."):
            found.append((int(match[1] or match[2]), file))
    return sorted(found)


def _tables(path: Path) -> list[Path]:
    return [folder for folder in sorted(path.iterdir()) if folder.is_dir() and _parts(folder)]


def count_tables(path: Path) -> int:
    """How many the job had that saved to `path`, at least."""
    return max((int(folder.name) + 1 for folder in _tables(path) if _TABLE_ID.fullmatch(folder.name)), default=0)


def _table_folder(path: Path, table_id: int | None) -> Path:
    if _parts(path):
        return path
    tables = _tables(path)
    numbered = {int(folder.name): folder for folder in tables if _TABLE_ID.fullmatch(folder.name)}
    if table_id in numbered:
        return numbered[table_id]
    if len(tables) == 1 and (table_id is None or not numbered):
        return tables[0]
    if tables:
        names = ", ".join(folder.name for folder in tables)
        raise PaddleFileError(f"{path} holds the sparse tables {shown(names)}. Give the folder of one.")
    if any(_DENSE_PART.fullmatch(file.name) for file in path.iterdir()):
        raise PaddleFileError(
            f"{path} holds a dense table, whose weights have no names. Save those with fleet.save_inference_model."
        )
    raise PaddleFileError(f"{path} holds no sparse table: no file such as part-000-00000, or NAME.block0.txt.")


def _meta(file: Path) -> Meta:
    path = file.with_name(file.name.removesuffix(".gz")).with_suffix(".meta")
    with path.open(encoding="utf-8-sig", errors="replace") as text:
        pairs = [line.partition("=") for line in text.read(_MAX_META).splitlines()]
    fields = {key.strip(): value.strip() for key, _, value in pairs}
    try:
        widths = map(int, fields["row_dims"].split(","))
        return Meta(tuple(zip(fields["row_names"].split(","), widths, strict=True)), int(fields["count"]))
    except (KeyError, ValueError):
        raise PaddleFileError(f"{path} is damaged: it must give row_names, as many row_dims, and a count.") from None


def _all_parts(folder: Path) -> list[Path]:
    parts = _parts(folder)
    files = [file for _, file in parts]
    for file in set(folder.glob("part-*")) - set(files):
        if file.suffix not in (".meta", ".crc"):
            raise PaddleFileError(f"{file} is not named as Paddle names a table's parts. Rename it, or move it away.")
    for place, (shard, file) in enumerate(parts):
        if shard < place:
            raise PaddleFileError(f"{files[place - 1]} and {file.name} are one shard, of two saves. Remove the older.")
        if shard > place:
            raise PaddleFileError(f"{folder} lacks the part of shard {place}. Bring the parts of all servers together.")
    return files


def find(path: Path, table_id: int | None) -> Save:
    """`path` is a table's folder, the folder above it, or one part alone."""
    try:
        is_part = path.is_file()
        path = path if is_part else _table_folder(path, table_id)
        files = [path] if is_part else _all_parts(path)
        metas = [_meta(file) for file in files if (match := _PART.fullmatch(file.name)) and match[2]]
    except OSError as error:
        raise PaddleFileError(f"{error.filename}: {error.strerror}.") from None
    if metas and (len(metas) != len(files) or len({meta.columns for meta in metas}) > 1):
        raise PaddleFileError(f"{path} holds parts of several tables: their columns differ.")
    name = files[0].absolute().parent.name
    return Save(path, files, metas, int(name) if _TABLE_ID.fullmatch(name) else None)


def _parsed(lines: list[str], width: int) -> np.ndarray:
    with warnings.catch_warnings():
        # Some releases of NumPy only warn as they round an id that is written as a float.
        warnings.simplefilter("error", DeprecationWarning)
        return np.loadtxt(lines, [("id", np.uint64), ("values", np.float32, (width,))], comments=None, ndmin=1)


def _is_parsed(lines: list[str], width: int) -> bool:
    try:
        _parsed(lines, width)
    except (ValueError, DeprecationWarning):
        return False
    return True


def _by_length(file: Path, first: int, lines: list[str]) -> Iterator[Lines]:
    fields = np.fromiter(map(len, map(str.split, lines)), np.int64, len(lines))
    for count in np.unique(fields[fields > 0])[::-1].tolist():
        places = np.flatnonzero(fields == count)
        chosen = [lines[place] for place in places.tolist()]
        try:
            parsed = _parsed(chosen, count - 1)
        except (ValueError, DeprecationWarning):
            bad = next(place for place, line in enumerate(chosen) if not _is_parsed([line], count - 1))
            raise PaddleFileError(
                f"{file}, line {first + places[bad]}: {shown(chosen[bad].strip())} is not an unsigned 64-bit id and"
                " then numbers. A binary save, or one that went through a converter, cannot be imported."
            ) from None
        yield Lines(file, first + places, parsed["id"], parsed["values"])


def _lines(file: Path, has_commas: bool) -> Iterator[Lines]:
    first = 1
    try:
        with file.open("rb") as raw:
            start = raw.read(2)
        if not start and file.suffix == ".gz":  # a shard without rows still has gzip's header
            raise EOFError("it is empty")
        with (gzip.open if start == _GZIP else open)(file, "rt", encoding="utf-8-sig", errors="replace") as text:
            while block := text.read(BLOCK_CHARACTERS) + text.readline(MAX_LINE):
                *lines, rest = (block.replace(",", " ") if has_commas else block).split("\n")
                yield from _by_length(file, first, lines)
                first += len(lines)
                if rest.strip():
                    raise PaddleFileError(
                        f"{file}, line {first}: it has no line end, so the file was cut short, or is not a table's."
                        " Copy it again or, if you have edited it, end its last line."
                    )
    except (OSError, EOFError, zlib.error) as error:
        raise PaddleFileError(f"{file} cannot be read from line {first}: {error}.") from None


def read(save: Save) -> Iterator[Lines]:
    """Every line, a block at a time. The end raises if parts or lines turn out to be missing."""
    # An id's shard is its remainder by the number of shards. So that number divides this, and no file names it.
    multiple, evidence = 0, 0
    for shard, file in enumerate(save.files):
        count = 0
        for lines in _lines(file, bool(save.metas)):
            gaps = lines.ids - np.uint64(shard)
            multiple = int(np.gcd.reduce(gaps, initial=np.uint64(multiple)))
            count, evidence = count + len(gaps), evidence + int(np.count_nonzero(gaps))
            yield lines
        if save.metas and count != save.metas[shard].lines:
            raise PaddleFileError(f"{file} has {count:,} lines, but its .meta says {save.metas[shard].lines:,}.")
    if 1 < len(save.files) < multiple and evidence >= _ENOUGH_TO_TELL:
        raise PaddleFileError(
            f"{save.path} has {len(save.files)} parts, but its ids were split into {multiple}. Bring the parts of all"
            " servers together. To import only these, give a list of the files."
        )
