"""Find a table that trains in this process, by the `table_id` that its user gave it or by its random handle."""

import weakref
from typing import TYPE_CHECKING

from oarlock.sparse.errors import TableError

if TYPE_CHECKING:
    from oarlock.sparse.table import Table

_by_id: dict[int, "Table | None"] = {}  # None once served weights have taken the table's place
by_handle: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()


def register(table: "Table") -> None:
    """Have its `table_id` find it. A load does this last, so that one that fails leaves the id to its holder."""
    if table.table_id is not None:
        _by_id[table.table_id] = table


def name_of(table: "Table") -> int:
    """What `find_table` knows the table by."""
    return table.table_id if table.table_id is not None and _by_id.get(table.table_id) is table else table.handle


def release_id(table: "Table") -> None:
    _by_id.pop(name_of(table), None)


def note_served(table: "Table") -> None:
    """Operators that went on finding the table by its id would read untrained rows."""
    if (name := name_of(table)) in _by_id:
        _by_id[name] = None


def find_table(table_id: int) -> "Table":
    if (table := _by_id.get(table_id, by_handle.get(table_id))) is not None:
        return table
    if table_id in _by_id:
        raise TableError(
            f"load_into has replaced the table with table_id={table_id}, and Paddle's operators cannot read a served"
            " one. Serve this model as a program of torch.export."
        )
    raise TableError(
        f"There is no table with table_id={table_id}; there are {sorted(_by_id)}."
        f" Make it first: sparse.Table(dim, table_id={table_id if table_id >= 0 else '...'})."
    )
