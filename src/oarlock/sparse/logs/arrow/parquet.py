"""A Parquet file, whose pieces are its row groups. Only the chosen columns are read."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import files, kernels
from oarlock.sparse.logs.arrow import values
from oarlock.sparse.logs.cells import respelled, salt_of
from oarlock.sparse.logs.folders import FolderValues
from oarlock.sparse.logs.parts import SAMPLE_ROWS, Part, Span
from oarlock.sparse.logs.rows import Held, Problems, Rows, ranges, starts_of, with_bags
from oarlock.sparse.logs.schema import Chooser, Header, folded, listed, shown

BLOCK_ROWS = 1 << 14
_READ_BYTES = 1 << 16  # without it, Arrow would hold a row group's whole columns
_FEW_BYTES = 2 << 20
_IS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__").fullmatch


@contextlib.contextmanager
def _reading(path: Path, group: int | None = None) -> Iterator[None]:
    try:
        yield
    except ClickLogError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        where = "" if group is None else f", in row group {group}"
        raise ClickLogError(f"{path} is damaged or cannot be read as Parquet{where}: {error}") from error


@functools.lru_cache(16)
def _footer(path: Path, version: tuple[int, int]) -> Any:
    """Each row group opens the file anew, and a footer grows with their number."""
    return pq.read_metadata(path)


def has_rows(path: Path) -> bool:
    with _reading(path):
        footer = _footer(path.absolute(), files.version(path))
        return bool(footer.num_rows or any(footer.row_group(i).num_rows for i in range(footer.num_row_groups)))


def _columns(schema: Any) -> list[str]:
    """As `DataFrame.to_csv` has them: an index that has a name comes first, and one without is no column."""
    index = [name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)]
    return [name for name in sorted(schema.names, key=lambda name: name not in index) if not _IS_INDEX(name)]


def _of_few_strings(group: Any, columns: Sequence[str]) -> list[str]:
    """These are fastest as dictionaries. Of any other, Arrow would build a dictionary that grows with the row group."""
    chunks = (group.column(i) for i in range(group.num_columns))
    strings = (chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY" and chunk.path_in_schema in columns)
    return [x.path_in_schema for x in strings if x.total_uncompressed_size < min(3 * group.num_rows, _FEW_BYTES)]


class ParquetPart(Part):
    def __init__(self, path: Path, chooser: Chooser, partitions: Mapping[str, str]) -> None:
        super().__init__(path, chooser.options.skips)
        self._version, self.decimal = files.version(path), chooser.options.decimal or "."
        self._good: list[int] | None = None
        with _reading(path):
            footer = _footer(path.absolute(), self._version)
            self._sizes = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
            stored = footer.schema.to_arrow_schema()
            names, kinds = _columns(stored), dict(zip(stored.names, stored.types, strict=True))
        if sum(self._sizes) != footer.num_rows or min(self._sizes, default=0) < 0:
            raise ClickLogError(f"{path} is damaged: its row groups do not add up to its {footer.num_rows:,} rows.")
        if (given := chooser.options.names) is not None and list(map(folded, given)) != list(map(folded, names)):
            raise ClickLogError(f"{path} has the columns {listed(names)}, and names= is {listed(given)}. Leave it out.")
        own = {folded(name): name for name in names}
        # A folder's name spells a value of any type. A null has a name of its own there, so `NA` is a word.
        outside = {name: respelled(value) or value for name, value in partitions.items() if folded(name) not in own}

        def may_be_label(name: str) -> bool:
            if name in outside or not values.has_numbers(kinds[name]):
                return False
            first = (values.numbers_of(batch[name], ".") for batch in itertools.islice(self._sample([name]), 1))
            return all(np.isin(numbers, (-1, 0, 1)).all() for numbers in first)

        lists = {name: functools.partial(self._width, name) for name in names if values.is_list(kinds[name])}
        self.schema = schema = chooser.schema_of(Header(str(path), [*names, *outside], may_be_label, lists))
        self.outside = FolderValues(str(path), outside, schema)
        used = (*schema.labels, *schema.dense, *schema.slots)
        self.stored = {name: own[folded(name)] for name in used if folded(name) in own}
        """This file's spelling of the schema's names."""
        for name, kind in ((name, kinds[spelling]) for name, spelling in self.stored.items()):
            item = kind if name in schema.labels else values.item_type(kind)
            if not (values.has_ids(item) if name in schema.slots else values.has_numbers(item)):
                role = "a slot" if name in schema.slots else "dense" if name in schema.dense else "a label"
                raise ClickLogError(
                    f"{path}: {shown(name)} holds {kind}, so it cannot be {role}. "
                    "Choose the columns with label=, dense= and slots=."
                )
        single = (name for name in schema.slots if name in self.stored and name not in schema.lists)
        self.typed_slots = [name for name in single if values.is_typed(kinds[self.stored[name]])]

    def _read(self, group: int, columns: Sequence[str], size: int) -> Iterator[Any]:
        if files.version(self.path) != self._version:
            raise self.changed()
        count, options = 0, {"buffer_size": _READ_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        with _reading(self.path, group):
            footer = _footer(self.path.absolute(), self._version)
            repeating = _of_few_strings(footer.row_group(group), columns)
            with pq.ParquetFile(self.path, metadata=footer, read_dictionary=repeating, **options) as file:
                for batch in file.iter_batches(size, [group], list(columns), use_threads=False):
                    count += len(batch)
                    yield batch
            if count != self._sizes[group]:
                raise ValueError(f"it has {count:,} rows, not {self._sizes[group]:,}")

    def _sample(self, columns: Sequence[str]) -> Iterator[Any]:
        return (batch for group in range(len(self._sizes)) for batch in self._read(group, columns, SAMPLE_ROWS))

    def _width(self, name: str) -> int:
        lengths = (values.items(batch[name])[1] for batch in self._sample([name]))
        if (found := next((each for each in lengths if each.any()), None)) is None:
            raise ClickLogError(f"{self.path}: {shown(name)} has no list with numbers, so its width is unknown.")
        return int(np.bincount(found[found > 0]).argmax())

    def _blocks(self, group: int, names: Sequence[str], size: int) -> Iterator["_Block"]:
        row = sum(self._sizes[:group])
        for batch in self._read(group, [self.stored[name] for name in names if name in self.stored], size):
            yield _Block(self, batch, row)
            row += len(batch)

    def counts(self) -> list[int]:
        if not self.skips:
            return self._sizes
        if self._good is None:
            names, groups = [*self.schema.labels, *self.schema.dense], range(len(self._sizes))
            self._good = [sum(len(x.kept) for x in self._blocks(group, names, BLOCK_ROWS)) for group in groups]
            self.skipped = sum(self._sizes) - sum(self._good)
        return self._good

    def blocks(self, piece: int) -> Iterator[Span]:
        for block in self._blocks(piece, list(self.stored), BLOCK_ROWS):
            yield Span(block, 0, len(block.kept if self.skips else block.batch))

    def labels(self) -> Iterator[np.ndarray]:
        for group in range(len(self._sizes)):
            yield from (block.written_labels() for block in self._blocks(group, self.schema.labels, SAMPLE_ROWS))


class _Block:
    """Decoded rows. `row` is the number in the file of the first."""

    def __init__(self, part: ParquetPart, batch: Any, row: int) -> None:
        self._part, self.batch, self._row = part, batch, row

    def _own(self, names: Sequence[str]) -> Iterator[tuple[int, str, Any]]:
        stored = self._part.stored
        return ((place, name, self.batch[stored[name]]) for place, name in enumerate(names) if name in stored)

    def written_labels(self) -> np.ndarray:
        labels = np.empty((len(self.batch), len(self._part.schema.labels)))
        for place, _, array in self._own(self._part.schema.labels):
            labels[:, place] = values.numbers_of(array, self._part.decimal)
        self._part.outside.fill(labels)
        return labels

    def _vectors(self, array: Any, width: int) -> np.ndarray:
        """A row of another length is infinite, and so refused."""
        flat, lengths = values.items(array)
        numbers, fits = np.zeros((len(array), width)), lengths == width
        places = ranges(starts_of(lengths)[fits], lengths[fits])
        numbers[fits] = values.numbers_of(flat, self._part.decimal)[places].reshape(-1, width)
        numbers[~fits & (lengths > 0)] = np.inf
        return numbers.T

    @functools.cached_property
    def _numbers(self) -> tuple[np.ndarray, np.ndarray, Problems]:
        """The labels, and the dense numbers with a row for each column."""
        part, schema = self._part, self._part.schema
        labels, dense = self.written_labels(), np.empty((len(schema.dense_names()), len(self.batch)), np.float32)
        problems: Problems = {}

        def note(is_bad: Any, name: str, wanted: str) -> None:
            for i in np.flatnonzero(is_bad).tolist():
                # A row that is skipped needs no words.
                cell = None if part.skips else self.batch[part.stored[name]][i].as_py()
                problems.setdefault(i, f"{shown(name)} is {'null' if cell is None else shown(str(cell))}, not {wanted}")

        for place, name in enumerate(schema.labels):
            note(is_bad := (labels[:, place] != 0) & (abs(labels[:, place]) != 1), name, "0 or 1")
            labels[is_bad, place] = 1
        for _, name, array in self._own(schema.dense):
            width, start = schema.widths.get(name), schema.dense_start(name)
            numbers = self._vectors(array, width) if width else values.numbers_of(array, part.decimal)[None]
            if kernels.store_dense(numbers.ravel(), dense[start : start + len(numbers)].reshape(-1)):
                wanted = f"{width} finite numbers" if width else "a finite number"
                note((abs(numbers) >= kernels.LARGEST).any(0), name, wanted)
        part.outside.fill(labels, dense.T)
        return labels, dense, part.signs.settle(labels, schema.labels) | problems

    @functools.cached_property
    def kept(self) -> np.ndarray:
        return np.delete(np.arange(len(self.batch)), list(self._numbers[2]))

    @functools.cached_property
    def _columns(self) -> tuple[np.ndarray, np.ndarray, dict[int, values.Hasher], dict[int, values.Bagger]]:
        (labels, dense, _), schema, hashers, baggers = self._numbers, self._part.schema, {}, {}
        for place, name, array in self._own(schema.slots):
            if name in schema.lists:
                baggers[place] = values.bagger(array, schema.lists[name], salt_of(name))
            else:
                hashers[place] = values.hasher(array, salt_of(name), name in schema.typed)
        return labels.astype(np.float32), np.ascontiguousarray(dense.T), hashers, baggers

    def _between(self, first: int, last: int) -> Rows:
        labels, dense, hashers, baggers = self._columns
        labels, dense = labels[first:last], dense[first:last]
        ids = np.empty((last - first, len(self._part.schema.slots)), np.int64)
        for place, fill in hashers.items():
            fill(first, ids[:, place])
        self._part.outside.fill(labels[:0], dense[:0], ids)
        return with_bags(labels, dense, ids, {place: bags(first, last) for place, bags in baggers.items()})

    def rows(self, first: int, last: int) -> list[Rows]:
        part, problems = self._part, self._numbers[2]
        if part.skips and problems:
            kept = self.kept[first:last]
            return [Held(self._between(kept[0], kept[-1] + 1)).take(kept - kept[0])]
        if bad := [i for i in problems if first <= i < last]:
            raise ClickLogError(
                f"{part.path}, row {self._row + min(bad) + 1}: {problems[min(bad)]}. "
                "Mend the row, or ask to skip bad lines."
            )
        return [self._between(first, last)]
