"""The tensors `ids`, `rows` and `settings` that stand for a table in a `state_dict`. They are made when first used.

So a checkpoint, which knows these entries, can stream the rows, and fill the table that they came from.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from oarlock._torch.deferred import OnDemand
from oarlock.sparse.storage.contents import STATE_KEYS, Contents, as_tensors, header_of
from oarlock.sparse.storage.moments import Moment, watch_of

Source = Callable[[], contextlib.AbstractContextManager[Contents]]
wants_references: ContextVar[bool] = ContextVar("wants_references", default=False)


@contextlib.contextmanager
def references() -> Iterator[None]:
    """In this block, `state_dict()` takes no snapshot: its entries follow their tables, as a parameter's does."""
    token = wants_references.set(True)
    try:
        yield
    finally:
        wants_references.reset(token)


class TableState:
    """What one call's three entries share. Their rows are `tensors` once read, or else `moment`'s, or else `source`'s.

    With a `table`, `source` gives that table's present rows.
    """

    def __init__(self, table: Any, source: Source, moment: Moment | None = None) -> None:
        self.table, self.source, self.moment = table, source, moment
        self.tensors: dict[str, Tensor] | None = None
        self.is_being_loaded = False
        """Whether a checkpoint has just filled the table, and is handing these entries to the module."""
        if table is not None:
            self._watch = watch_of(table.backend)
            self._changes = self._watch.changes
        if moment is not None:
            moment.holders.add(self)

    def entries(self) -> dict[str, Tensor]:
        facts = self.moment and self.moment.facts
        shapes: Any = [(0,), (0, 0), (0,)]
        if facts:
            shapes = [(facts.count,), (facts.count, facts.spec.width), (len(header_of(facts)),)]
        made = {}
        for key, shape, dtype in zip(STATE_KEYS, shapes, (torch.int64, torch.float32, torch.uint8), strict=True):
            made[key] = entry = Entry.hollow(shape, dtype)
            entry.state, entry.key = self, key
        return made

    def read(self) -> dict[str, Tensor]:
        if self.tensors is None:
            opened = self.moment.contents(is_last=True) if self.moment else self.source()
            with opened as contents, torch.inference_mode(False):
                self.tensors = as_tensors(contents)
            if self.moment is None and self.table is not None:
                self._changes = self._watch.changes
            self._drop_moment()
        return self.tensors

    def _drop_moment(self) -> None:
        if self.moment is not None:
            self.moment.holders.discard(self)
        self.moment = None

    def follow(self) -> None:
        """Stand for the table as it is whenever the entries are next used."""
        self._drop_moment()
        self.tensors = None

    @property
    def follows(self) -> bool:
        return self.table is not None and self.tensors is None and self.moment is None

    @property
    def is_shared(self) -> bool:
        """Whether other trainers can change the table without this one."""
        return self.table.backend.trainers > 1 and not self.table.backend.is_synchronous

    def is_outdated(self) -> bool:
        """Whether this trainer has changed the table since the rows were fixed."""
        if self.table is None or self.follows:
            return False
        if self._is_reachable:
            # A step may have been put off. `Table.flush` would also evict for other trainers' pushes, and count that.
            self.table.backend.flush()
        return self._watch.changes != self._changes

    @property
    def _is_reachable(self) -> bool:
        return self.table.is_open and not self._watch.has_closed

    def is_current(self) -> bool:
        """Whether the table's present rows can take the place of these, apart from what other trainers have done."""
        if self.moment is None:
            return self.follows
        table, facts = self.table, self.moment.facts
        if not self._is_reachable or self.is_outdated() or facts.spec.to_json() != table.spec.to_json():
            return False
        # A lookup makes rows, and is no step. Counting them may evict, which is one.
        return table.backend.trainers > 1 or (len(table) == facts.count and not self.is_outdated())


class Entry(OnDemand):
    state: TableState
    key: str

    @property
    def is_sized(self) -> bool:  # type: ignore[override]
        return self.state.moment is not None

    def value(self) -> Tensor:
        return self.state.read()[self.key]

    def has_value(self) -> bool:
        return self.state.tensors is not None


def unread_state(own: Mapping[str, Any]) -> TableState | None:
    """The state whose entries these are, if nothing has used or replaced them."""
    state = getattr(own["ids"], "state", None)
    is_same = all(isinstance(own[key], Entry) and (own[key].state, own[key].key) == (state, key) for key in STATE_KEYS)
    return state if is_same and state and state.tensors is None else None
