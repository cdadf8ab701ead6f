"""This rank's sparse tables in a save: what it reports of them, their snapshots, and their files."""

import contextlib
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.checkpoint.format import commit, index
from oarlock.checkpoint.format.values import Node
from oarlock.checkpoint.state.save_plan import TableItem
from oarlock.checkpoint.state.table_entries import Pace, table_name
from oarlock.sparse.storage import contents, import_export, increments, moments
from oarlock.sparse.storage.entries import Entry, TableState


@dataclass
class _Held:
    name: str
    table: Any
    """None if it has been closed."""
    backend: Any
    fixed: TableState | None
    """Has the rows, unless they are the table's present ones. Only those can be saved as an increment."""
    unsure: TableState | None
    """Takes the place of `fixed`, unless every trainer is in the save and none has pushed since its `state_dict()`."""

    @property
    def is_current(self) -> bool:
        return self.fixed is None


@dataclass
class _Begun:
    now: contents.Contents
    earlier: list[dict[str, Any]]
    snapshot: contextlib.ExitStack


class LocalTables:
    def __init__(self, incremental: bool, background: bool) -> None:
        self._incremental, self._background = incremental, background
        self._held: list[_Held] = []
        # Weak, or a background save would keep the snapshot of a state dict that it does not need.
        self._of_states: weakref.WeakKeyDictionary[TableState, int] = weakref.WeakKeyDictionary()
        self._of_rows: dict[Any, int] = {}
        self._begun: dict[int, _Begun] = {}

    def node(self, entry: Entry, name: str) -> Node:
        """Modules that share a table get one number for it."""
        if (state := entry.state) not in self._of_states:
            name, is_current = table_name(entry, name), state.is_current()
            is_unsure = is_current and not state.follows and state.is_shared
            rows = state.table if is_current and not is_unsure else state.moment or state
            number = self._of_states[state] = self._of_rows.setdefault(rows, len(self._held))
            if number == len(self._held):
                table = state.table if state.table is not None and state.table.is_open else None
                backend = None if table is None else table.backend
                self._held.append(
                    _Held(name, table, backend, None if is_current else state, state if is_unsure else None)
                )
        return {"table": [self._of_states[state], entry.key]}

    def report(self, is_alone: bool, is_quick: bool, pace: Pace) -> list[dict[str, Any]]:
        """Equal identities mean equal rows. If `is_quick`, copies are compared only by what changed since a save."""
        return [
            {
                "name": held.name,
                "is_current": held.is_current,
                "pushers": held.backend.trainers if held.unsure else 1,
                "identity": _identity(held, is_alone, is_quick, pace),
            }
            for held in self._held
        ]

    def begin(
        self, items: list[TableItem], member: int, folder: Path, save: str, ending: contextlib.ExitStack, pace: Pace
    ) -> None:
        """Fix what is saved. The snapshots last until they are written, or else until `ending`."""
        self._of_rows.clear()
        for place, item in enumerate(items):
            if member not in item.holders:
                continue
            held, name = self._held[item.holders[member]], index.table_save_name(save, place)
            if held.unsure:
                held.fixed, held.unsure = None if item.is_current else held.unsure, None
            if member == item.writer:
                snapshot = ending.enter_context(contextlib.ExitStack())
                self._begun[place] = _begin(held, snapshot, folder, name, self._incremental, self._background, pace)
            elif held.is_current and held.backend.trainers == 1:
                # The copy notes this save too, so that it knows what has changed by the next.
                with import_export.snapshot(held.table, True, name=name):
                    pass

    def write(self, folder: Path, like: Path | None, pace: Pace) -> list[tuple[int, dict[str, Any]]]:
        """What the index must say of each table that this rank wrote, by its place there."""
        records = []
        for place, begun in self._begun.items():
            with begun.snapshot, commit.writing_to(folder / f"{index.TABLE_PREFIX}-{begun.now.name}-*"):
                now = begun.now._replace(blocks=pace(begun.now.blocks))
                records.append((place, increments.write(now, begun.earlier, folder, index.TABLE_PREFIX, like)))
        return records

    def remember(self, items: list[TableItem], member: int, folder: Path, records: list[dict[str, Any]]) -> None:
        for item, record in zip(items, records, strict=True):
            if member in item.holders and (held := self._held[item.holders[member]]).is_current:
                increments.remember(held.backend, contents.Chain(folder / index.INDEX, record["saves"]))


def _identity(held: _Held, is_alone: bool, is_quick: bool, pace: Pace) -> str:
    if held.backend is not None and held.backend.trainers > 1:
        held.table.flush()  # the writer's snapshot must hold every trainer's pushes
        return held.backend.identity
    if is_alone:
        return ""
    if held.fixed is not None:
        with import_export.contents_of(held.fixed) as rows:
            return contents.digest(rows._replace(blocks=pace(rows.blocks)))
    newest = increments.known(held.backend)[:is_quick]
    base = increments.last_name(newest[0].saves) if newest else None
    with import_export.snapshot(held.table, False, base) as rows:
        return contents.digest(rows._replace(blocks=pace(rows.blocks))) + f" since {base}" * (not rows.is_whole)


def _begin(
    held: _Held,
    snapshot: contextlib.ExitStack,
    folder: Path,
    name: str,
    incremental: bool,
    background: bool,
    pace: Pace,
) -> _Begun:
    table, earlier = held.table, []
    if (state := held.fixed) is not None:
        now = snapshot.enter_context(import_export.contents_of(state))
        if background and state.tensors is not None:  # the program may write to them
            now = now._replace(blocks=[(ids, None if rows is None else rows.copy()) for ids, rows in now.blocks])
        return _Begun(now._replace(name=name), [], snapshot)
    if incremental:
        chains = increments.known(held.backend, folder)
        earlier = increments.base(chains, table.spec, len(table), folder, index.TABLE_PREFIX, pace)
    if background:
        snapshot.enter_context(moments.watch_of(held.backend).kept_open())
    now = snapshot.enter_context(import_export.snapshot(table, True, increments.last_name(earlier), name))
    return _Begun(now, earlier, snapshot)
