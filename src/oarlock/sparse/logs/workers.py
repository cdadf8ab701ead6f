"""Deal a log's batches to the workers of a DataLoader, each of which runs the whole of an IterableDataset."""

from collections.abc import Iterator
from typing import TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from oarlock import _torch
from oarlock.sparse.errors import ClickLogError

Item = TypeVar("Item")


class _Program:
    knows_its_worker = get_worker_info() is not None
    """Whether it may have split the work itself. Of a worker that ran before this import, nothing is known."""


def _note_read(name: str) -> None:
    _Program.knows_its_worker |= name in ("id", "num_workers", "dataset")


_torch.patches.on_worker_info_read(_note_read)


def own_turns(items: Iterator[Item], split: bool | None, has_own_rank: bool) -> Iterator[Item]:
    """A DataLoader asks its workers in turn, so it gives these in their order."""
    knew, worker = _Program.knows_its_worker, get_worker_info()
    turn, turns = (worker.id, worker.num_workers) if worker and isinstance(worker.dataset, IterableDataset) else (0, 1)
    _Program.knows_its_worker = knew
    if split is False or (split is None and knew and has_own_rank):
        turn, turns = 0, 1
    for number, item in enumerate(items):
        if split is None and turns > 1 and _Program.knows_its_worker:
            raise ClickLogError(
                "batches: this DataLoader worker may have chosen its own rows, by get_worker_info(). Pass "
                "split_workers=False if it has, or split_workers=True to have each worker take its turn."
            )
        if number % turns == turn:
            yield item
