"""`ClickLog`: stream a log's files as batches of tensors, with each batch split among the trainers."""

import functools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock.comm import world
from oarlock.sparse.engine.spec import check_integer
from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import files, kernels
from oarlock.sparse.logs.batches import Batch, Batches, Share
from oarlock.sparse.logs.opening import open_parts
from oarlock.sparse.logs.order import Order
from oarlock.sparse.logs.parts import Part
from oarlock.sparse.logs.schema import SEPARATOR, Column, Options
from oarlock.sparse.logs.text.slots import ORDERS

__all__ = ["Batch", "ClickLog"]  # released pickles look for both here

_LAYOUTS = ("columns", *ORDERS, "libsvm")
_MAX_COUNT = 2**62
_MAX_STREAMS = 1 << 12

Paths = str | os.PathLike | Iterable[str | os.PathLike]


def _columns(option: str, chosen: Any) -> list[Column] | None:
    if chosen is None:
        return None
    items = [chosen] if isinstance(chosen, str) or not isinstance(chosen, Iterable) else list(chosen)
    if not all(isinstance(item, str) or hasattr(item, "__index__") for item in items):
        raise ClickLogError(f"ClickLog: {option} is {chosen!r}. Give columns by name or position.")
    return [str(item) if isinstance(item, str) else operator.index(item) for item in items]


def _separators(lists: Any) -> dict[Column, str]:
    columns = _columns("lists", lists) or []
    marks = list(lists.values()) if isinstance(lists, Mapping) else [SEPARATOR] * len(columns)
    for mark in marks:
        if not (isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark != '"'):
            raise ClickLogError(f"ClickLog: lists has the separator {mark!r}. Give one ASCII character, such as '|'.")
    return dict(zip(columns, marks, strict=True))


class ClickLog:
    """Stream a click log. Each trainer opens it for itself, and nothing is communicated. `len` counts its rows.

    Args:
        path: A file, a folder, a glob, or a list of these. Files are Parquet, or text that may be gzipped: CSV,
            Criteo's layout, PaddleRec's slots or libsvm.
        label, dense, slots: Choose columns by name or position, or slots by name. By default they are inferred. A list
            of labels gives batches a column for each.
        lists: The slots whose cells hold many values, parted by `|`, or a dict with each one's separator. Parquet's
            lists need no mention.
        typed: The slots whose text stands for booleans, times or nulls, however spelled, as in `TRUE` or `NA`. They
            get the ids that Parquet gives those values.
        names: The columns' names, for a file without a header. Ids depend on them, so give a part file its siblings'.
        decimal: "." or ",", the mark before decimals. The other may part thousands. By default it is inferred.
        layout: For text: "columns", "slot:id", "id:slot" or "libsvm". By default it is inferred from the first lines.
        skip_bad_lines: Leave out malformed rows. The attribute `skipped` counts those met so far.

    Attributes:
        paths: The files, in the order of reading.
        labels, dense, slots: The names of a batch's columns.

    Raises:
        ClickLogError: A file cannot be read, is not a click log, or has other columns than it should.

    >>> from pathlib import Path
    >>> path = Path(f"clicks-{ol.rank()}.csv")
    >>> _ = path.write_text("label,user,I1\\n1,ann,3\\n0,bob,5")
    >>> log = ol.sparse.ClickLog(path)
    >>> log.slots, log.dense, [batch.total for batch in log.batches(2)]
    (['user'], ['I1'], [2])
    """

    def __init__(
        self,
        path: Paths,
        *,
        label: int | str | Sequence[int | str] | None = None,
        dense: Sequence[int | str] | None = None,
        slots: Sequence[int | str] | None = None,
        lists: Sequence[int | str] | Mapping[int | str, str] | None = None,
        typed: Sequence[int | str] | None = None,
        names: Sequence[str] | None = None,
        decimal: str | None = None,
        layout: str | None = None,
        skip_bad_lines: bool = False,
    ) -> None:
        if layout is not None and layout not in _LAYOUTS:
            raise ClickLogError(f"ClickLog: layout is {layout!r}. Give one of {_LAYOUTS}, or None.")
        if decimal not in (None, ".", ","):
            raise ClickLogError(f"ClickLog: decimal is {decimal!r}. Give '.' or ',', or None.")
        if names is not None and (isinstance(names, str) or {type(name) for name in names} != {str}):
            raise ClickLogError(f"ClickLog: names is {names!r}. Give a list with a string for each column.")
        if (labels := _columns("label", label)) == []:
            raise ClickLogError("ClickLog: label is an empty list. Name one or more columns.")
        chosen = labels, _columns("dense", dense), _columns("slots", slots), _separators(lists)
        names, typed = None if names is None else list(names), _columns("typed", typed) or ()
        self._options = Options(*chosen, names, decimal, layout, bool(skip_bad_lines), typed)
        self._has_one_label = isinstance(label, str) or not isinstance(label, Iterable)
        given = path if isinstance(path, str | bytes | os.PathLike) or not isinstance(path, Iterable) else list(path)
        self.paths = files.find(given)
        self.path = self.paths[0] if isinstance(given, list) else Path(given)
        self._is_one_file = not isinstance(given, list) and self.paths == [self.path]
        self._parts = self._open()  # not through the property, whose frame a warning would name
        schema = self._parts[0].schema
        self.labels, self.dense, self.slots = list(schema.labels), schema.dense_names(), list(schema.slots)

    def _open(self) -> list[Part]:
        return open_parts(self.paths, self._options, reads_folders=not self._is_one_file)

    _parts = functools.cached_property(_open)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if layout := state.pop("_layout", None):  # as 0.1 pickled it; the file is opened when it is first read
            old, skips = vars(layout), state["_skips"]
            if "_names" in old:
                label = old["_names"][old["_columns"][:, 0].tolist().index(kernels.LABEL)]
                options = Options([label], old["dense"], old["slots"], {}, old["_names"], None, "columns", skips)
            else:
                label, order = old["_label"], ORDERS[old["_side"]]
                options = Options([label], list(old["_dense_starts"]), old["slots"], layout=order, skips=skips)
            state = {name: state[name] for name in ("path", "dense", "slots")}
            state |= {"paths": [state["path"]], "labels": [label], "_options": options}
            state |= {"_has_one_label": True, "_is_one_file": True}
        vars(self).update(state)

    @property
    def skipped(self) -> int:
        """The malformed rows that this process has met so far."""
        return sum(part.skipped for part in self._parts)

    def __len__(self) -> int:
        return sum(sum(part.counts()) for part in self._parts)

    def batches(
        self,
        batch_size: int,
        start: int = 0,
        stop: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        epoch: int = 0,
        epochs: int = 1,
        streams: int | None = None,
        buffer_rows: int = 500_000,
        workers: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        split_workers: bool | None = None,
    ) -> Batches:
        """Iterate over this trainer's share of each batch. Together the trainers see the batches of one process.

        All trainers get the same number of batches, and a share of an epoch's last may be empty.

        Args:
            batch_size: Rows over all trainers.
            start, stop: The range of rows, in the files' order. By default, all.
            shuffle, seed: Give the rows in an order that the seed and the epoch decide. By default it is the files'.
            epoch, epochs: The number of the first pass over the rows, and how many passes to make.
            streams: The rows are cut into so many runs, and each batch takes from all. A trainer reads only the runs
                that its share comes from. By default 1, or up to 8 with `shuffle`.
            buffer_rows: How many rows shuffling holds, over all streams.
            workers: Processes that read ahead. By default this one reads.
            rank, world_size: This trainer's number, and how many there are. By default, the job's ranks.
            split_workers: True gives each worker of a DataLoader only its own turns, and False every batch. By default
                the loader gives what it would without workers, unless the dataset has looked at `get_worker_info()`.

        Raises:
            ClickLogError: A row is malformed, or a file is damaged. The message has the file and the row's number.
        """
        if (rank is None) != (world_size is None):
            raise ClickLogError("batches: give both rank and world_size, or neither.")
        if not isinstance(shuffle, bool):
            raise ClickLogError(f"batches: shuffle is {shuffle!r}. Give True or False, and a seed as seed=.")
        given = None if rank is None else (rank, world_size)
        rank, size = given or world.position()
        size = check_integer("world_size", size, 1, _MAX_COUNT)
        rank = check_integer("rank", rank, 0, size - 1)
        order = Order(
            check_integer("batch_size", batch_size, 1, _MAX_COUNT),
            check_integer("start", start, 0, _MAX_COUNT),
            _MAX_COUNT if stop is None else check_integer("stop", stop, 0, _MAX_COUNT),
            shuffle,
            check_integer("seed", seed, 0, 2**64 - 1),
            None if streams is None else check_integer("streams", streams, 1, _MAX_STREAMS),
            check_integer("buffer_rows", buffer_rows, 1, _MAX_COUNT),
        )
        first = check_integer("epoch", epoch, 0, 2**31)
        passes = range(first, first + check_integer("epochs", epochs, 1, 2**31))
        share = Share(self._parts, order, passes, rank, size, self._has_one_label)
        has_own_rank = given is not None and size > world.position()[1]
        return Batches(share, check_integer("workers", workers, 0, 1024), split_workers, has_own_rank)
