"""One trainer's batches of a log, and their position."""

import functools
import itertools
import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from oarlock.sparse.errors import ClickLogError
from oarlock.sparse.logs import files, order
from oarlock.sparse.logs.parts import Part, Span
from oarlock.sparse.logs.rows import joined, starts_of
from oarlock.sparse.logs.workers import TakesTurns, own_turns

_FORMAT = 1


class Batch(NamedTuple):
    """This trainer's rows of one batch of a `ClickLog`.

    Attributes:
        labels: float32 [rows], 0 or 1. With a list of labels, [rows, labels].
        dense: float32 [rows, dense columns].
        ids: int64 [rows, slots], or flat if a slot may hold many.
        offsets: With flat ids, [rows, slots]: the start of each bag, as `EmbeddingBag` takes them. Else None.
        total: The rows of the batch over all trainers.
    """

    labels: Tensor
    dense: Tensor
    ids: Tensor
    offsets: Tensor | None
    total: int

    @property
    def weights(self) -> None:
        """None, since each id counts once. A `WeightedBatch` has them."""
        return None


class WeightedBatch(NamedTuple):
    """A `Batch` of libsvm lines. `weights` is float32, one for each id: `EmbeddingBag`'s `per_sample_weights`."""

    labels: Tensor
    dense: Tensor
    ids: Tensor
    offsets: Tensor
    total: int
    weights: Tensor


class Position(NamedTuple):
    epoch: int
    batch: int


class Share(NamedTuple):
    """All that decides a trainer's batches. A worker process gets a copy."""

    parts: Sequence[Part]
    order: order.Order
    epochs: range
    rank: int
    size: int
    has_one_label: bool

    def turns(self, start: Position) -> Iterator[tuple[Position, list[Span]]]:
        """Each batch, with the position after it."""
        for epoch in range(start.epoch, self.epochs.stop):
            skip = start.batch if epoch == start.epoch else 0
            for number, spans in enumerate(order.batches(self.parts, self.order, epoch, skip), skip + 1):
                yield Position(epoch, number), spans

    def own(self, spans: list[Span]) -> list[Span]:
        return list(order.between(spans, *order.bounds(order.size(spans), self.rank, self.size)))

    def read(self, spans: list[Span]) -> Any:
        total, rows = order.size(spans), joined(order.read(self.own(spans)) or [self.parts[0].schema.no_rows()])
        labels = rows.labels.reshape(-1) if self.has_one_label else rows.labels
        offsets = None if rows.lengths is None else starts_of(rows.lengths)
        fields: list = [x if x is None else torch.from_numpy(x) for x in (labels, rows.dense, rows.ids, offsets)]
        if rows.weights is None:
            return Batch._make([*fields, total])
        return WeightedBatch._make([*fields, total, torch.from_numpy(rows.weights)])


class _ForWorkers(IterableDataset):
    def __init__(self, share: Share, start: Position) -> None:
        self._share, self._start = share, start

    def __iter__(self) -> Iterator[tuple[Position, Batch] | ClickLogError]:
        worker: Any = get_worker_info()
        turns = itertools.islice(self._share.turns(self._start), worker.id, None, worker.num_workers)
        try:
            yield from ((position, self._share.read(spans)) for position, spans in turns)
        except ClickLogError as error:
            yield error  # the loader would bury its message in a traceback, and leave its workers to the collector


def _from_workers(share: Share, start: Position, workers: int) -> Iterator[tuple[Position, Batch]]:
    for part in () if share.order.is_plain else share.parts:
        part.counts()  # once, and not in each worker
    # With a generator of its own, the loader leaves the program's random numbers as they are without workers.
    for item in DataLoader(
        _ForWorkers(share, start), batch_size=None, num_workers=workers, generator=torch.Generator()
    ):
        if isinstance(item, ClickLogError):
            raise item
        yield item


class Batches(TakesTurns):
    """The iterator that `ClickLog.batches` returns. Put it in a checkpoint to save its position.

    Attributes:
        epoch: The epoch of the batch that was taken last.

    >>> from pathlib import Path
    >>> path = Path(f"visits-{ol.rank()}.csv")
    >>> _ = path.write_text("label,user\\n1,ann\\n0,bob\\n0,eve")
    >>> first, second = (ol.sparse.ClickLog(path).batches(2, shuffle=True) for _ in range(2))
    >>> next(first).total
    2
    >>> second.load_state_dict(first.state_dict())
    >>> [batch.total for batch in second]
    [1]
    """

    def __init__(self, share: Share, workers: int, split_workers: bool | None, has_own_rank: bool) -> None:
        self._share, self._workers, self._split, self._has_own_rank = share, workers, split_workers, has_own_rank
        self._position, self._turn = Position(share.epochs.start, 0), 0
        self._stream: Iterator[tuple[Position, Batch]] | None = None
        # A forked process shares this byte, and sets it as it takes a batch.
        self._process, self._is_read_elsewhere = os.getpid(), mmap.mmap(-1, 1)

    @property
    def epoch(self) -> int:
        return min(self._position.epoch, self._share.epochs.stop - 1)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Batch:
        if os.getpid() != self._process:
            self._is_read_elsewhere[0] = 1
        # Put back only on success: after an error, the next call starts again from the position.
        stream, self._stream = self._open() if self._stream is None else self._stream, None
        if (taken := next(stream, None)) is None:
            self._position, self._stream = Position(self._share.epochs.stop, 0), iter(())
            raise StopIteration
        (self._position, batch), self._stream = taken, stream
        return batch

    def _open(self) -> Iterator[tuple[Position, Batch]]:
        return _from_workers(self._share, self._position, self._workers) if self._workers else self._read_here()

    def _read_here(self) -> Iterator[tuple[Position, Batch]]:
        share = self._share
        turns = enumerate(share.turns(self._position), self._turn)
        mine = own_turns(turns, lambda turn: len(share.own(turn[1])) > 0, self._split, self._has_own_rank)
        for number, (position, spans) in mine:
            batch, self._turn = share.read(spans), number + 1
            yield position, batch

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        parts = self._share.parts
        sizes = repr([(part.path.name, files.version(part.path)[0]) for part in parts])
        settings = {
            "format": _FORMAT,
            "files": xxhash.xxh3_64_hexdigest(sizes.encode()),
            "skip_bad_lines": parts[0].skips,
        }
        return settings | self._share.order._asdict()

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch that was taken last. It is the same on all trainers.

        Raises:
            ClickLogError: The batches are taken in a DataLoader's workers, so this process cannot know.
        """
        if self._is_read_elsewhere[0] and os.getpid() == self._process:
            raise ClickLogError(
                "These batches are taken in a DataLoader's workers, so their position is not known here. "
                "Pass workers= to batches(), in place of the DataLoader."
            )
        # A loader that saves each worker's state also restores whose turn it is. Any other starts with its first.
        turn = {"turn": self._turn} if get_worker_info() is not None else {}
        return self._settings | self._position._asdict() | turn

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, on any number of trainers and workers.

        Raises:
            ClickLogError: It was saved for other files, or with other settings.
        """
        settings, epochs = self._settings, self._share.epochs
        if missing := [key for key in (*settings, *Position._fields) if key not in state]:
            raise ClickLogError(f"This is not the position of a click log's batches: it has no {missing[0]!r}.")
        for key in (key for key in settings if state[key] != settings[key]):
            saved = "for files of other names or sizes" if key == "files" else f"with {key}={state[key]!r}"
            raise ClickLogError(
                f"The position was saved {saved}, so rows would be repeated or lost. "
                "Open the same files, and call batches() as it was called then."
            )
        position = Position(state["epoch"], state["batch"])
        if not (epochs.start, 0) <= position <= (epochs.stop, 0) or position.batch < 0:
            raise ClickLogError(
                f"The position is in epoch {position.epoch}, and these batches are of epochs {epochs.start} to "
                f"{epochs.stop - 1}. Pass epoch= and epochs= that include it."
            )
        self._position, self._turn, self._stream = position, state.get("turn", 0), None
