"""An open export, and a table's rows as a stack of them: the newest file that names an id decides."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from oarlock.sparse.engine.batch import Keys, take
from oarlock.sparse.engine.spec import MAX_DIM, as_int64, check_integer
from oarlock.sparse.reading.source import first_values
from oarlock.sparse.serving import index
from oarlock.sparse.serving.container import Reader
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


class Stack(Backend):
    """It never changes, so a lookup needs no lock. `layers` has the newest first."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers

    def pull(self, keys: Keys, create: bool, counted: bool, expand: bool) -> np.ndarray:
        ids, newest = keys.distinct, self.layers[0]
        rows = np.zeros((len(ids), newest.dim), np.float32)
        sought, has_row = np.arange(len(ids)), np.zeros(len(ids), np.bool_)
        for layer in self.layers:
            layer.reader.check_unchanged()
            places = index.find(layer.index, ids[sought])
            found = sought[places >= 0]
            rows[found], has_row[found] = layer.rows.take(places[places >= 0]), True
            if not len(sought := sought[places == index.ABSENT]):
                break
        if newest.missing and not has_row.all():
            rows[~has_row] = first_values(ids[~has_row], newest.dim, *newest.missing)
        return take(rows, keys.inverse, newest.dim) if expand else rows
