"""`hash_ids`: a log's ids for values that come from elsewhere."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oarlock.sparse.errors import TableTypeError
from oarlock.sparse.logs import arrow
from oarlock.sparse.logs.cells import Cells, salt_of


def _is_null(item: Any) -> bool:
    pandas = sys.modules.get("pandas")
    is_pandas_null = pandas is not None and (item is pandas.NA or item is pandas.NaT)
    return item is None or is_pandas_null or (isinstance(item, float) and item != item)


def _is_column(value: Any) -> bool:
    """Whether it is Arrow's or pandas', neither of which this imports."""
    kinds: list[type] = []
    if pyarrow := sys.modules.get("pyarrow"):
        kinds += pyarrow.Array, pyarrow.ChunkedArray
    if pandas := sys.modules.get("pandas"):
        kinds += pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray
    return isinstance(value, tuple(kinds))


def hash_ids(strings: Iterable[str | None], column: str = "") -> Tensor:
    """The int64 ids that `ClickLog` gives these values, the same in every process and on every machine.

    Args:
        strings: The cells' text. Spaces and tabs at either end are ignored, and `17.0` counts as `17`. A null has the
            id of an empty cell. A column of Arrow or pandas may also hold numbers, booleans or dates.
        column: The column's name, in any case. It salts the hash.

    Raises:
        TableTypeError: A value is not a string, or a column is of a type that has no ids.

    >>> ol.sparse.hash_ids(["Oslo", ""], "city").equal(ol.sparse.hash_ids([" Oslo", None], "City"))
    True
    """
    if _is_column(strings) and arrow.is_installed():
        from oarlock.sparse.logs.arrow import values

        return torch.from_numpy(values.column_ids(strings, salt_of(column)))
    is_many = isinstance(strings, Iterable) and not isinstance(strings, str) and getattr(strings, "ndim", 1) == 1
    items: list = [x if isinstance(x, str) or not _is_null(x) else "" for x in strings] if is_many else [None]
    if not all(isinstance(item, str) for item in items):
        raise TableTypeError(
            "hash_ids takes a list of strings, or one column of Arrow or pandas. Integers are ids already: "
            "for those that ClickLog gives a column of integers, pass map(str, values)."
        )
    return torch.from_numpy(Cells.of(items).ids(salt_of(column)))
