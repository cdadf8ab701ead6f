"""How much memory a shard may take, and the folder where its other rows live."""

import dataclasses
import os
from typing import Any

from oarlock.sparse.engine.spec import check_integer
from oarlock.sparse.errors import TableError


@dataclasses.dataclass(frozen=True)
class Budget:
    folder: str
    memory: int

    @staticmethod
    def checked(folder: Any, memory: Any) -> "Budget | None":
        if folder is None and memory is None:
            return None
        if folder is None or memory is None:
            raise TableError("Table: give both folder= and memory=, to keep cold rows on disk, or neither.")
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TableError(f"Table: folder is {folder!r}. Give the path of a folder on a local disk.")
        return Budget(os.fspath(folder), check_integer("Table: memory", memory, 1, 2**63 - 1))
