"""The columns that a file does not hold, since its folders' names do: `day=1/`."""

from collections.abc import Mapping

import numpy as np

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs.cells import Cells, salt_of
from oarlock.sparse.logs.kernels import LARGEST
from oarlock.sparse.logs.schema import Schema, folded, shown


class FolderValues:
    def __init__(self, file: str, values: Mapping[str, str], schema: Schema) -> None:
        texts = {folded(name): text for name, text in values.items()}
        self._values: list[tuple[int, int, float | int]] = []
        for role, names in enumerate((schema.labels, schema.dense, schema.slots)):
            for name in (name for name in names if folded(name) in texts):
                cells = Cells.of([text := texts[folded(name)]])
                found = f"{file}: its folder says that {shown(name)} is {shown(text)}"
                if name in schema.lists or name in schema.widths:
                    raise ClickLogError(f"{found}, which cannot be a list.")
                if names is schema.slots:
                    ids = cells.typed_ids if name in schema.typed else cells.ids
                    self._values.append((role, names.index(name), int(ids(salt_of(name))[0])))
                elif names is schema.labels:
                    if (label := cells.numbers()[0]) not in (-1, 0, 1):
                        raise ClickLogError(f"{found}, not 0 or 1. Leave that folder out.")
                    self._values.append((role, names.index(name), label))
                elif abs(number := cells.numbers()[0]) >= LARGEST:
                    raise ClickLogError(f"{found}, not a finite number.")
                else:
                    self._values.append((role, schema.dense_start(name), np.nan_to_num(number)))

    def fill(self, *arrays: np.ndarray) -> None:
        """The labels, and then the dense numbers and the ids, if those are given too."""
        for role, place, value in self._values:
            if role < len(arrays):
                arrays[role][:, place] = value
