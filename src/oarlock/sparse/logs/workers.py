"""Deal a log's batches to the workers of a DataLoader, each of which runs the whole of an IterableDataset."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from oarlock import _torch
from oarlock.sparse.errors import ClickLogError

Item = TypeVar("Item")


class TakesTurns:
    """An iterator of the batches that `own_turns` deals."""


class _Program:
    knows_its_worker = get_worker_info() is not None
    """Whether it may have split the work itself. Of a worker that ran before this import, nothing is known."""
    passes_log_on = False
    """Whether the dataset's iterator is the log's own."""
    is_own_turn = True
    """Whether the batch that the dataset took last is this worker's."""
    outputs = 0


def _note_read(name: str) -> None:
    _Program.knows_its_worker |= name in ("id", "num_workers", "dataset")


def _check_not_split() -> None:
    if _Program.knows_its_worker:
        raise ClickLogError(
            "batches: this DataLoader worker may have chosen its own rows, by get_worker_info(). Pass "
            "split_workers=False if it has, or split_workers=True to have each worker take its turn."
        )


def _keeps(_: Any) -> bool:
    _Program.outputs += 1
    if not _Program.is_own_turn:
        _check_not_split()
    return _Program.is_own_turn


def _own_outputs(iterator: Iterator[Any]) -> Iterator[Any]:
    _Program.passes_log_on = isinstance(iterator, TakesTurns)
    return filter(_keeps, iterator)


_torch.patches.on_worker_info_read(_note_read)
_torch.patches.around_dataset_iterators(_own_outputs)


def own_turns(
    items: Iterator[tuple[int, Item]], has_rows: Callable[[Item], bool], split: bool | None, has_own_rank: bool
) -> Iterator[tuple[int, Item]]:
    """A DataLoader asks its workers in turn, so it gives these numbered batches in their order.

    A dataset may count the batches, as `islice` does. Unless it has asked for a split it therefore gets them all, and
    what it makes of another worker's is dropped on the way to the loader.
    """
    knew, worker = _Program.knows_its_worker, get_worker_info()
    turn, turns = (worker.id, worker.num_workers) if worker and isinstance(worker.dataset, IterableDataset) else (0, 1)
    _Program.knows_its_worker = knew
    if split is False or (split is None and knew and has_own_rank):
        turn, turns = 0, 1
    is_unasked = split is None and turns > 1
    for number, item in items:
        if is_unasked:
            _check_not_split()
        if is_unasked and not _Program.passes_log_on:
            outputs, _Program.is_own_turn = _Program.outputs, number % turns == turn
            yield number, item
            # Workers shuffle differently, so what comes out later cannot be told to be of one batch.
            if _Program.outputs == outputs and has_rows(item):
                raise ClickLogError(
                    "batches: this dataset skips or holds back batches, which a DataLoader's workers would each do "
                    "differently. To skip rows, pass start=. To filter or shuffle within each worker's own batches, "
                    "pass split_workers=True."
                )
        elif number % turns == turn:
            yield number, item
