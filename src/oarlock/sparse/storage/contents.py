"""A table's rows as a stream of blocks, which is what saves, loads and state dicts hand to each other."""

import collections
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock.sparse.engine.spec import Spec
from oarlock.sparse.errors import TableError, TableFileError
from oarlock.sparse.storage import files

STATE_KEYS = ("ids", "rows", "settings")
Block = tuple[np.ndarray, np.ndarray | None]  # ids with their stored rows, or with None if they were removed
_HASHED_AT_ONCE = 1 << 16


class Chain(NamedTuple):
    """A whole save and the incremental ones after it, and the index that lists them, beside their files."""

    listed_in: Path
    saves: list[dict[str, Any]]

    @property
    def folder(self) -> Path:
        return self.listed_in.parent


class Contents(NamedTuple):
    spec: Spec
    steps: int
    count: Any  # the rows of the whole table, or None where a source cannot tell
    blocks: Iterable[Block]
    name: str | None = None  # of the save that a later one may add to
    is_whole: bool = True
    chain: Chain | None = None  # that it is read from


def read_spec(settings: Any, source: object) -> Spec:
    try:
        return Spec.from_json(settings)
    except (LookupError, TypeError, ValueError) as error:
        raise TableFileError(f"{source} is damaged: its settings are not those of a table ({error}).") from None


def of_files(path: Path, index: files.Index) -> Contents:
    """`index` is a table's, or a checkpoint's record of one, and was read from `path`."""
    folder, spec = path.parent, read_spec(index["settings"], path)

    def blocks() -> Iterable[Block]:
        files.check_sizes(folder, index)
        for part in files.parts_of(index):
            yield files.read_part(folder, part, spec.width)

    chain = Chain(path.absolute(), index["saves"])
    return Contents(spec, index["steps"], index["rows"], blocks(), index["saves"][-1]["name"], chain=chain)


def require_count(contents: Contents, count: int, source: str) -> None:
    if contents.count is not None and count != contents.count:
        raise TableFileError(f"{source} is damaged: it holds {count:,} rows, not {contents.count:,}.")


def header_of(contents: Contents) -> bytes:
    return json.dumps({"steps": contents.steps, **files.versioned(contents.spec.to_json())}).encode()


def read_header(settings: Any) -> tuple[Spec, int]:
    """The settings and the count of steps, from the entry `settings` of a state."""
    try:
        header = json.loads(settings.numpy(force=True).tobytes())
        version, steps, fields = header["version"], int(header["steps"]), header["settings"]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise TableError("The table's state is damaged: its entries are not those that state_dict() made.") from None
    if version not in (1, files.VERSION):
        raise TableError(f"The table's state has version {version!r}, and this oarlock reads {files.VERSION}.")
    return read_spec(fields, "The table's state"), steps


def require_shapes(spec: Spec, ids: Any, rows: Any) -> None:
    """Of the entries of a state, or of anything with their `dtype` and `shape`."""
    found = [f"{getattr(x, 'dtype', type(x).__name__)}{list(getattr(x, 'shape', ()))}" for x in (ids, rows)]
    count = next(iter(getattr(ids, "shape", ())), None)
    if found != [f"torch.int64[{count}]", f"torch.float32[{count}, {spec.width}]"]:
        raise TableError(
            f"The table's state has ids of {found[0]} and rows of {found[1]},"
            f" not int64[n] and float32[n, {spec.width}]. Do not cast or edit these entries."
        )


def as_tensors(contents: Contents) -> dict[str, Tensor]:
    """Ids in ascending order, their stored rows, and the settings as the bytes of JSON."""
    blocks = collections.deque(contents.blocks)
    every = np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in blocks)])
    is_row = np.repeat(np.array([rows is not None for _, rows in blocks], np.bool_), [len(ids) for ids, _ in blocks])
    # The last block that names an id decides.
    kept = len(every) - 1 - np.unique(every[::-1], return_index=True)[1]
    kept = kept[is_row[kept]]
    require_count(contents, len(kept), "The table's state")
    places, rows = np.full(len(every), -1), np.empty((len(kept), contents.spec.width), np.float32)
    places[kept] = np.arange(len(kept))
    while blocks:
        block_ids, block_rows = blocks.popleft()
        own, places = places[: len(block_ids)], places[len(block_ids) :]
        if block_rows is not None:
            rows[own[own >= 0]] = block_rows[own >= 0]
    arrays = every[kept], rows, np.frombuffer(header_of(contents), np.uint8).copy()
    return {key: torch.from_numpy(array) for key, array in zip(STATE_KEYS, arrays, strict=True)}


def _mixed(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def digest(contents: Contents) -> str:
    """Equal for contents with the same bits. It sums a hash of each row, since shards give rows in any order."""
    weights, total = _mixed(np.arange(1, contents.spec.width + 1, dtype=np.uint64)) | np.uint64(1), 0
    size = max(_HASHED_AT_ONCE // contents.spec.width, 1)
    for ids, rows in contents.blocks:
        for start in range(0, len(ids), size):
            hashes = _mixed(ids[start : start + size].view(np.uint64))
            if rows is not None:
                hashes += rows[start : start + size].view(np.uint32) @ weights + np.uint64(1)
            total += int(_mixed(hashes).sum())
    return f"{total % 2**64:016x} {contents.count} {header_of(contents).decode()}"
