"""The sparse tables that a load will fill. Their rows are checked and staged before anything changes."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oarlock.checkpoint.format import reader, regions
from oarlock.checkpoint.format.index import Index
from oarlock.checkpoint.format.reader import StoredTensor
from oarlock.checkpoint.state.table_entries import Pace
from oarlock.errors import CheckpointError
from oarlock.sparse.errors import TableError, TableFileError
from oarlock.sparse.storage import contents, import_export
from oarlock.sparse.storage.contents import STATE_KEYS, Block, Contents
from oarlock.sparse.storage.entries import Entry, TableState

Saved = int | tuple[StoredTensor, ...]
"""A place in the index's tables, or the three tensors in which format 1 holds a table."""


@dataclass
class _Wanted:
    name: str
    parts: dict[str, Any] = field(default_factory=dict)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (TableError, TableFileError) as error:
        raise CheckpointError(f"{name}: {error}") from error


class TableTargets:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._wanted: dict[TableState, _Wanted] = {}
        self._staged: list[tuple[str, Any, Contents]] = []
        self._tensors: dict[int, dict[str, Tensor]] = {}
        self._entries: dict[int, dict[str, Tensor]] = {}

    def add(self, entry: Entry, saved: list[Any] | StoredTensor, name: str) -> None:
        """`saved` is the contents of a table's node, or a tensor."""
        if entry.state.table is None or (isinstance(saved, list) and saved[1] != entry.key):
            raise CheckpointError(f"{name} is not saved as the same entry of a table. Keep the keys of state_dict().")
        wanted = self._wanted.setdefault(entry.state, _Wanted(name.removesuffix(entry.key).removesuffix(".")))
        wanted.parts[entry.key] = saved[0] if isinstance(saved, list) else saved

    def stored(self, number: int, key: str) -> StoredTensor:
        """An entry as any other tensor, for a state that has no table in its place. The table is read into memory."""
        if number not in self._tensors:
            with _naming(self._index.tables[number]["name"]):
                self._tensors[number] = contents.as_tensors(self._contents(number))
        value = self._tensors[number][key]
        compute = functools.partial(_copy, value)
        return StoredTensor(value.dtype, tuple(value.shape), [], compute)

    def entry(self, number: int, key: str) -> Tensor:
        """An entry that stands for the files, for a module that loads with code of its own."""
        if number not in self._entries:
            check(self._index, number)
            self._entries[number] = TableState(None, lambda: contextlib.nullcontext(self._contents(number))).entries()
        return self._entries[number][key]

    def _contents(self, saved: Saved) -> Contents:
        if isinstance(saved, int):
            return contents.of_files(self._index.path, self._index.tables[saved])
        ids, rows, settings = saved
        spec, steps = contents.read_header(_read(settings, regions.whole(settings.shape)))
        contents.require_shapes(spec, ids, rows)

        def blocks() -> Iterator[Block]:
            for start in range(0, ids.shape[0], size := import_export.rows_per_block(spec)):
                span = ((start, min(size, ids.shape[0] - start)),)
                yield _read(ids, (span,)).numpy(), _read(rows, (span, ((0, spec.width),))).numpy()

        return Contents(spec, steps, ids.shape[0], blocks())

    def stage(self, ranks: int, pace: Pace, ending: contextlib.ExitStack) -> None:
        """`ranks` take part in the load. `ending` frees what has not been committed by then."""
        chosen: dict[int, tuple[str, Any, Saved]] = {}
        for state, wanted in self._wanted.items():
            name, saved = wanted.name or "the table", _saved(wanted)
            first_name, _, first = chosen.setdefault(id(state.table), (name, state.table, saved))
            with _naming(name):
                if saved != first and contents.digest(self._contents(saved)) != contents.digest(self._contents(first)):
                    raise CheckpointError(f"{first_name} and {name} are one table here, but differ as saved.")
        for name, table, saved in chosen.values():
            with _naming(name):
                rows = self._contents(saved)
                try:
                    import_export.require_fit(table, rows.spec)
                except TableError as error:
                    raise CheckpointError(f"{name} is saved with another width or optimizer. {error}") from None
                self._staged.append((name, table, rows._replace(blocks=pace(rows.blocks))))
        ending.callback(self._end)
        for name, table, rows in self._staged:
            with _naming(name):
                # Trainers that take part hear of a failure from the load itself.
                import_export.stage(table.backend, rows, str(self._index.path), ranks < table.backend.trainers)

    def commit(self) -> None:
        """By name, since trainers wait for each other."""
        for state in self._wanted:  # first, or the old rows would be kept for them
            state.follow()
            state.is_being_loaded = True
        self._staged.sort(key=lambda staged: staged[0], reverse=True)
        while self._staged:
            _, table, rows = self._staged[-1]
            import_export.adopt(table, rows)
            self._staged.pop()

    def _end(self) -> None:
        for _, table, _ in self._staged:
            import_export.abandon(table.backend)
        for state in self._wanted:
            state.is_being_loaded = False


def check(index: Index, number: int) -> Contents:
    """Compare the checksums of all of a table's files."""
    with _naming(index.tables[number]["name"]):
        rows = contents.of_files(index.path, index.tables[number])
        for _ in rows.blocks:
            pass
    return rows


def _saved(wanted: _Wanted) -> Saved:
    parts = tuple(wanted.parts.get(key) for key in STATE_KEYS)
    if all(isinstance(part, StoredTensor) for part in parts):
        return parts  # type: ignore[return-value]
    if isinstance(parts[0], int) and len(set(parts)) == 1:
        return parts[0]
    raise CheckpointError(
        f"{wanted.name or 'the state'} is a sparse table, whose ids, rows and settings load together. "
        "Give all three, as they were saved, or none."
    )


def _read(stored: StoredTensor, region: regions.Region) -> Tensor:
    reader.verify(stored, region, "a table's entry")
    reader.read(stored, region, values := torch.empty(regions.shape_of(region), dtype=stored.dtype, device="cpu"))
    return values


def _copy(value: Tensor, region: regions.Region, target: Tensor) -> None:
    regions.copy(value, regions.whole(value.shape), target, region)
