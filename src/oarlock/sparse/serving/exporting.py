"""Write a model's weights, without optimizer state, a block of rows at a time."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from oarlock._util.files import locked, remove_drafts, replacing
from oarlock.errors import UnsupportedError
from oarlock.sparse.errors import TableError, TableFileError
from oarlock.sparse.serving import index
from oarlock.sparse.serving.container import Writer
from oarlock.sparse.serving.layers import DTYPES, Export
from oarlock.sparse.serving.parts import parts_of
from oarlock.sparse.storage import import_export
from oarlock.sparse.table import Table


def export_weights(
    model: nn.Module | Mapping[str, Table],
    path: str | os.PathLike,
    *,
    base: str | os.PathLike | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write a model's tables and dense weights to one file, for `open_weights`. One trainer calls it.

    The file holds no optimizer state, and replaces an earlier one atomically. Training may go on meanwhile.

    Args:
        model: A module, a table, or a dict of tables by name.
        path: The file.
        base: An earlier export of these tables. The file is then a delta, with the rows changed or evicted since.
        dtype: Of the rows in the file: `torch.float32` or `torch.float16`.

    Raises:
        TableError: The model has no table, or a weight does not fit `dtype`.
        TableFileError: The file cannot be written, or `base` is an export of other tables.

    >>> import tempfile
    >>> table = ol.sparse.Table(2)
    >>> table.assign([7], [[0.5, 2.0]])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ol.sparse.export_weights(table, f"{folder}/weights", dtype=torch.float16)
    ...     with ol.sparse.open_weights(f"{folder}/weights") as weights:
    ...         weights["table"].pull([7]).tolist()
    [[0.5, 2.0]]
    """
    path, kind = Path(path), str(dtype).removeprefix("torch.")
    if kind not in DTYPES:
        raise TableError(f"export_weights: dtype is {dtype!r}. Give torch.float32 or torch.float16.")
    if path.is_dir():
        raise TableFileError(f"Cannot export weights to {path}: it is a folder. Give the name of a file.")
    named, dense = parts_of(model)
    tables = {name: table for name, table in named.items() if isinstance(table, Table)}
    if not tables or len(tables) < len(named):
        raise TableError("export_weights needs a model with tables that train, and none that is served.")
    earlier = None if base is None else _open_base(Path(base), path, tables)
    marks = {handle: layer.mark for handle, layer in earlier.layers.items()} if earlier else {}
    dense_bytes = _pack(dense)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent), contextlib.ExitStack() as stack:
            remove_drafts(path)
            writer = Writer(stack.enter_context(stack.enter_context(replacing(path)).open("wb")))
            # All begin now, so that the last table is not newer than the first by the time it takes to write that.
            snapshots = {
                table: stack.enter_context(import_export.snapshot(table, True, marks.get(table.handle)))
                for table in dict.fromkeys(tables.values())
            }
            entries = []
            for table, now in snapshots.items():
                names = [name for name, other in tables.items() if other is table]
                rows = _write_table(writer, now, names[0], kind, path.parent)
                entries.append({"names": names, "handle": table.handle, **rows})
            dense_place = [writer.start_array(), len(dense_bytes)]
            writer.write(dense_bytes)
            is_delta = not all(now.is_whole for now in snapshots.values())
            origin = {"id": earlier.id, "file": earlier.path.name} if earlier and is_delta else None
            writer.finish({"base": origin, "tables": entries, "dense": dense_place})
    except OSError as error:
        raise TableFileError(f"Cannot export weights to {path}: {error}. Any earlier file is whole.") from error


def _open_base(base: Path, path: Path, tables: Mapping[str, Table]) -> Export:
    earlier = Export(base)
    if path.exists() and path.samefile(base):
        raise TableFileError(f"A delta cannot replace its base, {base}. Give it a path of its own.")
    if earlier.handles != {name: table.handle for name, table in tables.items()}:
        raise TableFileError(
            f"{base} is an export of other tables, so it cannot be the base of {path}. Export without base=, as a"
            " trainer must once after each start, and let one trainer make all the exports."
        )
    return earlier


def _pack(dense: Mapping[str, Tensor]) -> bytes:
    if spread := [name for name, x in dense.items() if type(x) is not Tensor and hasattr(x, "is_dist")]:
        raise UnsupportedError(
            f"export_weights: {spread[0]} is a DistTensor, which one trainer cannot read alone. Give a dict of the"
            " model's tables, and save the dense part with ol.save_state_dict."
        )
    form = {"copy": True, "memory_format": torch.contiguous_format}
    return safetensors.torch.save({name: x.detach().to("cpu", **form) for name, x in dense.items()})  # type: ignore[call-overload]


def _write_table(writer: Writer, now: import_export.Contents, name: str, kind: str, folder: Path) -> dict[str, Any]:
    spec, rows_at, count, pairs = now.spec, writer.start_array(), 0, 0
    with tempfile.TemporaryFile(dir=folder) as scratch:
        sorter = index.Sorter(scratch)
        for ids, rows in now.blocks:
            if rows is None:
                sorter.add(ids, index.EVICTED)
                continue
            writer.write(_narrowed(ids, rows[:, spec.layout.columns["weight"]], name, kind))
            sorter.add(ids, np.arange(count, count + len(ids)))
            count += len(ids)
        index_at = writer.start_array()
        for block in sorter.merged():
            writer.write(block)
            pairs += len(block)
    return {
        "mark": now.name,
        "whole": now.is_whole,
        "count": now.count,
        "dim": spec.dim,
        "dtype": kind,
        "missing": None if spec.accessor else {"seed": spec.seed, "range": spec.initial_range},
        "rows": [rows_at, count],
        "index": [index_at, pairs],
    }


def _narrowed(ids: np.ndarray, weights: np.ndarray, name: str, kind: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = weights.astype(DTYPES[kind])
    if not np.isfinite(narrow).all():
        row, column = np.argwhere(~np.isfinite(narrow))[0]
        value = weights[row, column]
        fix = "float16 ends at 65504: export as float32" if np.isfinite(value) else "Training has diverged"
        raise TableError(f"The table {name!r} has the weight {value:g} for id {ids[row]}. {fix}. Nothing was exported.")
    return narrow
