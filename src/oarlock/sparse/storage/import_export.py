"""Export and import all of a table's rows, a block at a time, as files or as the tensors of a state dict."""

import contextlib
import itertools
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock.errors import OarlockError
from oarlock.sparse.engine.batch import Keys, Update
from oarlock.sparse.engine.spec import Spec
from oarlock.sparse.errors import TableError, TableFileError
from oarlock.sparse.storage import files
from oarlock.sparse.storage.backend import Backend

BLOCK_BYTES = 16 << 20
STATE_KEYS = ("ids", "rows", "settings")
Block = tuple[np.ndarray, np.ndarray | None]  # ids with their stored rows, or with None if they were removed


class Contents(NamedTuple):
    spec: Spec
    steps: int
    count: int  # type: ignore[assignment]
    blocks: Iterable[Block]
    name: str | None = None  # of the save that a later one may add to
    is_whole: bool = True


def _rows_per_block(spec: Spec) -> int:
    return max(BLOCK_BYTES // (4 * spec.width + 8), 1)


@contextlib.contextmanager
def snapshot(table: Any, is_save: bool = False, base: str | None = None) -> Iterator[Contents]:
    """The table as it is now, or what has changed since the save `base`. Training may go on meanwhile."""
    backend, name = table.backend, secrets.token_hex(8)

    def blocks() -> Iterator[Block]:
        for shard in range(backend.shards):
            while update := backend.call("read_snapshot", name, _rows_per_block(spec), only=shard)[0]:
                yield update.ids, update.values

    try:
        with table.lock:
            table.flush()
            spec = Spec.from_json(table.spec.to_json())
            infos = backend.snapshot(name, is_save, base)
            if len({info.removed is None for info in infos}) > 1:  # only some shards remember `base`
                infos = backend.snapshot(name, is_save, None)
        removed = [(m.removed, None) for m in infos if m.removed is not None and len(m.removed)]
        count, is_whole = sum(info.count for info in infos), infos[0].removed is None
        yield Contents(spec, infos[0].steps, count, itertools.chain(removed, blocks()), name, is_whole)
    finally:
        with contextlib.suppress(OarlockError):
            backend.call("end_snapshot", name)


def replace(backend: Backend, contents: Contents, source: str) -> None:
    """Replace every row, or none if anything fails."""
    stage(backend, contents, source)
    commit(backend, contents)


def stage(backend: Backend, contents: Contents, source: str) -> None:
    """The first trainer does the reading for all."""
    if backend.is_first:
        try:
            backend.call("begin_load", contents.spec.to_json())
            for ids, rows in contents.blocks:
                if len(Keys.of(ids).distinct) < len(ids):
                    raise TableFileError(f"{source} is damaged: it holds an id twice.")
                if rows is None:
                    backend.call("load_removals", Update(ids, np.empty((len(ids), 0), np.float32)))
                else:
                    backend.call("load_rows", Update(ids, rows))
            if (count := sum(backend.call("loaded"))) != contents.count:
                raise TableFileError(f"{source} is damaged: it holds {count:,} rows, not {contents.count:,}.")
        except Exception as error:
            backend.abort_step(str(error), collective=True)
            with contextlib.suppress(OarlockError):
                backend.call("begin_load", None)
            raise


def commit(backend: Backend, contents: Contents) -> None:
    """Waits for every trainer, so it must not run under a folder's lock, which one that is still saving needs."""
    backend.step("finish_load", contents.steps, contents.name, collective=True)


def save(table: Any, folder: Path, incremental: bool) -> None:
    with files.lock_folder(folder, writing=True):
        earlier = []
        if incremental:
            with contextlib.suppress(TableFileError):  # there is nothing sound to add to
                index = files.read_index(folder)
                files.check_sizes(folder, index)
                earlier = index["saves"]
        with snapshot(table, True, earlier[-1]["name"] if earlier else None) as now:
            index = {"table_id": table.table_id, "settings": now.spec.to_json(), "rows": now.count, "steps": now.steps}
            blocks = ({"ids": ids} if rows is None else {"ids": ids, "rows": rows} for ids, rows in now.blocks)
            files.write(folder, {**index, "saves": [] if now.is_whole else earlier}, str(now.name), blocks)


def _read_spec(settings: Any, source: object) -> Spec:
    try:
        return Spec.from_json(settings)
    except (LookupError, TypeError, ValueError) as error:
        raise TableFileError(f"{source} is damaged: its settings are not those of a table ({error}).") from None


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[tuple[Contents, files.Index]]:
    with files.lock_folder(folder, writing=False):
        index = files.read_index(folder)
        spec = _read_spec(index["settings"], folder / files.INDEX)

        def blocks() -> Iterator[Block]:
            files.check_sizes(folder, index)
            for part in files.parts_of(index):
                yield files.read_part(folder, part, spec.width)

        yield Contents(spec, index["steps"], index["rows"], blocks(), index["saves"][-1]["name"]), index


def describe(path: str | Path) -> dict[str, str]:
    """Facts about a saved table, for people, after checking every file of it."""
    folder = Path(path).parent if Path(path).name == files.INDEX else Path(path)
    with opened(folder) as (contents, index):
        for _ in contents.blocks:
            pass
    spec, parts = contents.spec, files.parts_of(index)
    return {
        "Sparse table": f"format version {index['version']}",
        "Table id": repr(index["table_id"]),
        "Rows": f"{contents.count:,}",
        "Dimension": str(spec.dim),
        "Optimizer": repr(spec.optimizer),
        "Accessor": repr(spec.accessor),
        "Seed": str(spec.seed),
        "Steps": f"{contents.steps:,}",
        "Columns": ", ".join(f"{name}[{part.stop - part.start}]" for name, part in spec.layout.columns.items()),
        "Saves": f"1 whole, {len(index['saves']) - 1} incremental",
        "Files": f"{len(parts)}, {sum(part['bytes'] for part in parts):,} bytes, checksums correct",
    }


def to_tensors(table: Any) -> dict[str, Tensor]:
    """Ids in ascending order, their stored rows, and the settings as the bytes of JSON."""
    with snapshot(table) as now:
        ids, rows, start = np.empty(now.count, np.int64), np.empty((now.count, now.spec.width), np.float32), 0
        for block_ids, block_rows in now.blocks:
            ids[start : start + len(block_ids)], rows[start : start + len(block_ids)] = block_ids, block_rows
            start += len(block_ids)
    order = np.argsort(ids)
    text = json.dumps({"version": files.VERSION, "steps": now.steps, "settings": now.spec.to_json()})
    arrays = ids[order], rows[order], np.frombuffer(text.encode(), np.uint8).copy()
    return {key: torch.from_numpy(array) for key, array in zip(STATE_KEYS, arrays, strict=True)}


def from_tensors(state: Mapping[str, Tensor]) -> Contents:
    try:
        ids, rows, text = (state[key].numpy(force=True) for key in STATE_KEYS)
        header = json.loads(text.tobytes())
        version, steps, settings = header["version"], int(header["steps"]), header["settings"]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise TableError("The table's state is damaged: its entries are not those that state_dict() made.") from None
    if version != files.VERSION:
        raise TableError(f"The table's state has version {version!r}, and this oarlock reads {files.VERSION}.")
    spec = _read_spec(settings, "The table's state")
    if (ids.dtype, ids.ndim, rows.dtype, rows.shape) != (np.int64, 1, np.float32, (ids.size, spec.width)):
        raise TableError(
            f"The table's state has ids of {ids.dtype}{list(ids.shape)} and rows of {rows.dtype}{list(rows.shape)},"
            f" not int64[n] and float32[n, {spec.width}]. Do not cast or edit these entries."
        )
    size = _rows_per_block(spec)
    blocks = ((ids[start : start + size].copy(), rows[start : start + size]) for start in range(0, len(ids), size))
    return Contents(spec, steps, len(ids), blocks)


def state_of(table: Any) -> dict[str, Tensor]:
    """The table's entries in a module's `state_dict`."""
    return to_tensors(table)


def load_state(table: Any, state: Mapping[str, Any], prefix: str, missing: list[str], unexpected: list[str]) -> None:
    own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    unexpected.extend(prefix + key for key in own if key not in STATE_KEYS)
    if absent := [prefix + key for key in STATE_KEYS if key not in own]:
        missing.extend(absent)
    else:
        restore(table, from_tensors(own))


def restore(table: Any, contents: Contents) -> None:
    saved = contents.spec
    forms = [(spec.layout.columns, spec.paddle, type(spec.optimizer)) for spec in (saved, table.spec)]
    if forms[0] != forms[1]:
        raise TableError(
            f"The state is of Table({saved.dim}, {saved.optimizer}, {saved.accessor}), and does not fit {table}."
            " Make the table with the same dimension, kind of optimizer and accessor."
        )
    with table.lock:
        replace(table.backend, contents, "The table's state")
        table.optimizer.param_groups[0].update(saved.optimizer.settings())
        table.spec = Spec(saved.dim, table.optimizer, saved.accessor, saved.seed, saved.initial_range)
        table.forget_prefetches()
