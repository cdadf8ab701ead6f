"""An open export, and a table's rows as a stack of them: the newest file that names an id decides."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from oarlock.sparse.engine.batch import Keys, take
from oarlock.sparse.engine.spec import MAX_DIM, as_int64, check_integer
from oarlock.sparse.reading.source import first_values
from oarlock.sparse.serving import index
from oarlock.sparse.serving.container import VERSION, Reader
from oarlock.sparse.storage.backend import Backend

DTYPES = {"float32": "<f4", "float16": "<f2"}


class Layer:
    """One table's part of one file. `mark` is what the training table remembers the export by."""

    def __init__(self, reader: Reader, entry: dict[str, Any]) -> None:
        self.reader, self.mark, self.is_whole = reader, str(entry["mark"]), bool(entry["whole"])
        self.count = check_integer("count", entry["count"], 0, 2**63 - 1)
        self.dim = check_integer("dim", entry["dim"], 1, MAX_DIM)
        missing = entry["missing"]
        self.missing = missing and (as_int64("seed", missing["seed"]), float(missing["range"]))
        self.rows = reader.array(entry["rows"][0], DTYPES[entry["dtype"]], entry["rows"][1], self.dim)
        self.index = reader.array(entry["index"][0], np.int64, entry["index"][1], 2)


class Export:
    """One file of `export_weights`."""

    def __init__(self, path: str | os.PathLike) -> None:
        reader = self._reader = Reader(path)
        self.path, self.id, told = reader.path, reader.id, reader.description
        try:
            self.base = told["base"] and (int(told["base"]["id"]), str(told["base"]["file"]))
            self.handles = {str(name): int(entry["handle"]) for entry in told["tables"] for name in entry["names"]}
            self.layers = {int(entry["handle"]): Layer(reader, entry) for entry in told["tables"]}
            self._dense = reader.array(told["dense"][0], np.uint8, told["dense"][1])
        except (LookupError, TypeError, ValueError):
            raise reader.damaged("its description is not one of weights") from None

    def dense(self) -> dict[str, Tensor]:
        self._reader.check_unchanged()
        return safetensors.torch.load(self._dense.whole().tobytes())

    def describe(self) -> Iterator[str]:
        """Facts for people, after checking every page."""
        self._reader.check_all()
        yield f"Exported weights: format version {VERSION}, {self.path.stat().st_size:,} bytes, checksums correct"
        yield f"Base: {self.base[1]!r}" if self.base else "Base: none"
        yield "Tables:"
        for handle, layer in self.layers.items():
            names, rows = [repr(name) for name, own in self.handles.items() if own == handle], layer.rows.unchecked
            changes = f", of which {len(rows):,} changed; {len(layer.index.unchecked) - len(rows):,} evicted"
            size = f"{layer.count:,} rows of {rows.dtype}[{layer.dim}]"
            yield f"  {', '.join(names)}: {size}{'' if layer.is_whole else changes}"
        dense = self.dense()
        yield f"Dense: {len(dense):,} tensors, {sum(tensor.numel() for tensor in dense.values()):,} numbers"


class Stack(Backend):
    """It never changes, so a lookup needs no lock. `layers` has the newest first."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers

    def pull(self, keys: Keys, create: bool, counted: bool, expand: bool) -> np.ndarray:
        ids, newest = keys.distinct, self.layers[0]
        sought, wanted = np.arange(len(ids)), index.keys_of(ids)
        owners, parts = [], []  # for each source of rows, which ids it has, and their rows
        for layer in self.layers:
            layer.reader.check_unchanged()
            places = index.find(layer.index, wanted)
            hits, rest = np.flatnonzero(places >= 0), np.flatnonzero(places == index.ABSENT)
            owners.append(sought.take(hits))
            # NumPy widens float16 one number at a time.
            parts.append(torch.from_numpy(layer.rows.take(places.take(hits))).float().numpy())
            sought, wanted = sought.take(rest), wanted.take(rest)
            if not len(sought):
                break
        known, numbers = np.concatenate(owners), np.full(len(ids), -1, np.int32)
        numbers[known] = np.arange(len(known), dtype=np.int32)
        if newest.missing and len(unknown := np.flatnonzero(numbers < 0)):
            numbers[unknown] = np.arange(len(known), len(ids), dtype=np.int32)
            parts.append(first_values(ids[unknown], newest.dim, *newest.missing))
        rows = np.concatenate(parts) if len(parts) > 1 else parts[0]
        return take(rows, keys.inverse, newest.dim, numbers) if expand else take(rows, numbers, newest.dim)
