"""Export and import all of a table's rows, a block at a time, as files or as the tensors of a state dict."""

import contextlib
import functools
import itertools
import os
import secrets
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from oarlock.errors import OarlockError
from oarlock.sparse.engine.batch import Keys, Update
from oarlock.sparse.engine.spec import Spec
from oarlock.sparse.errors import TableError, TableFileError
from oarlock.sparse.storage import entries, files, increments
from oarlock.sparse.storage.backend import Backend
from oarlock.sparse.storage.contents import (
    STATE_KEYS,
    Block,
    Chain,
    Contents,
    as_tensors,
    of_files,
    read_header,
    require_count,
    require_shapes,
)
from oarlock.sparse.storage.entries import TableState
from oarlock.sparse.storage.moments import Moment

BLOCK_BYTES = 8 << 20

_last_states: "weakref.WeakKeyDictionary[Backend, weakref.ref[TableState]]" = weakref.WeakKeyDictionary()


def rows_per_block(spec: Spec) -> int:
    return max(BLOCK_BYTES // (4 * spec.width + 8), 1)


@contextlib.contextmanager
def snapshot(table: Any, is_save: bool = False, base: str | None = None, name: str | None = None) -> Iterator[Contents]:
    """The table as it is now, or what has changed since the save `base`. Training may go on meanwhile."""
    backend, name, process = table.backend, name or secrets.token_hex(8), os.getpid()

    def blocks() -> Iterator[Block]:
        read = 0
        for shard in range(backend.shards):
            while update := backend.call("read_snapshot", name, rows_per_block(spec), only=shard)[0]:
                read += len(update.ids)
                yield update.ids, update.values
        if is_whole and read != count:  # a save that cannot be loaded must not replace one that can
            raise TableError(f"The table has {count:,} rows, but {read:,} arrived from its shards. Try again.")

    try:
        with table.lock:
            table.flush()
            spec = Spec.from_json(table.spec.to_json())
            infos = backend.snapshot(name, is_save, base)
            if len({info.removed is None for info in infos}) > 1:  # only some shards remember `base`
                infos = backend.snapshot(name, is_save, None)
        removed = [(m.removed, None) for m in infos if m.removed is not None and len(m.removed)]
        count, is_whole = sum(info.count for info in infos), infos[0].removed is None
        yield Contents(spec, infos[0].steps, count, itertools.chain(removed, blocks()), name, is_whole)
    finally:
        if os.getpid() == process:  # a forked child must not end its parent's
            with contextlib.suppress(OarlockError, KeyError):  # the servers may have dropped the whole table
                backend.call("end_snapshot", name)


def stage(backend: Backend, contents: Contents, source: str, tell_others: bool = True) -> None:
    """Fill shards that `commit` puts in the table's place. The first trainer does the reading for all.

    With `tell_others` a failure here fails their `commit`, and waits for them to call it.
    """
    if backend.is_first:
        try:
            backend.call("begin_load", contents.spec.to_json())
            for ids, rows in contents.blocks:
                if len(Keys.of(ids).distinct) < len(ids):
                    raise TableFileError(f"{source} is damaged: it holds an id twice.")
                if rows is None:
                    backend.call("load_removals", Update(ids, np.empty((len(ids), 0), np.float32)))
                else:
                    backend.call("load_rows", Update(ids, rows))
            require_count(contents, sum(backend.call("loaded")), source)
        except Exception as error:
            if tell_others:
                backend.abort_step(str(error), collective=True)
            abandon(backend)
            raise


def abandon(backend: Backend) -> None:
    """Free what `stage` has filled."""
    if backend.is_first:
        with contextlib.suppress(OarlockError):
            backend.call("begin_load", None)


def commit(backend: Backend, contents: Contents) -> None:
    """Waits for every trainer, so it must not run under a folder's lock, which one that is still saving needs."""
    backend.step("finish_load", contents.steps, contents.name, collective=True)
    if contents.chain is not None:
        increments.remember(backend, contents.chain)


def require_fit(table: Any, saved: Spec) -> None:
    forms = [(spec.layout.columns, spec.paddle, type(spec.optimizer)) for spec in (saved, table.spec)]
    if forms[0] != forms[1]:
        raise TableError(
            f"The state is of Table({saved.dim}, {saved.optimizer}, {saved.accessor}), and does not fit {table}."
            " Make the table with the same dimension, kind of optimizer and accessor."
        )


def adopt(table: Any, contents: Contents) -> None:
    """Commit staged rows, with their settings."""
    saved = contents.spec
    with table.lock:
        commit(table.backend, contents)
        table.optimizer.param_groups[0].update(saved.optimizer.settings())
        table.spec = Spec(saved.dim, table.optimizer, saved.accessor, saved.seed, saved.initial_range)
        table.forget_prefetches()


def restore(table: Any, contents: Contents) -> None:
    """Replace every row, or none if anything fails."""
    require_fit(table, contents.spec)
    with table.lock:
        stage(table.backend, contents, "The table's state")
        adopt(table, contents)


def save(table: Any, folder: Path, incremental: bool) -> None:
    backend, folder, earlier = table.backend, folder.absolute(), []
    with files.lock_folder(folder, writing=True), files.tidy(folder):
        like = files.permissions_in(folder)
        if incremental:
            chains = increments.known(backend, folder)
            if all(chain.folder == folder for chain in chains[:1]):  # another trainer may have saved here since
                with contextlib.suppress(TableFileError):
                    chains.insert(0, Chain(folder / files.INDEX, files.read_index(folder)["saves"]))
            earlier = increments.base(chains, table.spec, len(table), folder, files.PREFIX)
        with snapshot(table, True, increments.last_name(earlier)) as now:
            index = increments.write(now, earlier, folder, files.PREFIX, like)
        files.write_index(folder, {"table_id": table.table_id, **index})
        increments.remember(backend, Chain(folder / files.INDEX, index["saves"]))


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[tuple[Contents, files.Index]]:
    with files.lock_folder(folder, writing=False):
        index = files.read_index(folder)
        yield of_files(folder / files.INDEX, index), index


def describe(path: str | Path) -> dict[str, str]:
    """Facts about a saved table, for people, after checking every file of it."""
    folder = Path(path).parent if Path(path).name == files.INDEX else Path(path)
    with opened(folder) as (contents, index):
        for _ in contents.blocks:
            pass
    spec, parts = contents.spec, files.parts_of(index)
    return {
        "Sparse table": f"format version {index['version']}",
        "Table id": repr(index["table_id"]),
        "Rows": f"{contents.count:,}",
        "Dimension": str(spec.dim),
        "Optimizer": repr(spec.optimizer),
        "Accessor": repr(spec.accessor),
        "Seed": str(spec.seed),
        "Steps": f"{contents.steps:,}",
        "Columns": ", ".join(f"{name}[{part.stop - part.start}]" for name, part in spec.layout.columns.items()),
        "Saves": f"1 whole, {len(index['saves']) - 1} incremental",
        "Files": f"{len(parts)}, {sum(part['bytes'] for part in parts):,} bytes, checksums correct",
    }


def to_tensors(table: Any) -> dict[str, Tensor]:
    """Ids in ascending order, their stored rows, and the settings as the bytes of JSON."""
    with snapshot(table) as now:
        return as_tensors(now)


def from_tensors(state: Mapping[str, Tensor]) -> Contents:
    spec, steps = read_header(state["settings"])
    require_shapes(spec, state["ids"], state["rows"])
    ids, rows, size = state["ids"].numpy(force=True), state["rows"].numpy(force=True), rows_per_block(spec)
    parts = [slice(start, start + size) for start in range(0, len(ids), size)]
    return Contents(spec, steps, len(ids), ((ids[part].copy(), np.ascontiguousarray(rows[part])) for part in parts))


def contents_of(state: TableState) -> contextlib.AbstractContextManager[Contents]:
    """The rows that a state's entries hold, with no more of them in memory than are there already."""
    if state.tensors is not None:
        return contextlib.nullcontext(from_tensors(state.tensors))
    if state.moment is None or (state.is_current() and state.table.backend.trainers == 1):
        return state.source()
    return state.moment.contents()


def state_of(table: Any, beside: Mapping[str, Any]) -> dict[str, Tensor]:
    """The table's entries in a module's `state_dict`, which holds `beside` so far."""
    backend, source, moment = table.backend, functools.partial(snapshot, table), None
    if not entries.wants_references.get():
        # Modules that share a table each ask for it, and must get the same rows whatever other trainers do meanwhile.
        last = _last_states.get(backend, lambda: None)()
        if last and last.moment and last.is_current():
            is_same_call = any(isinstance(x, entries.Entry) and x.state is last for x in beside.values())
            if is_same_call or (last.moment.facts.count, last.moment.facts.steps) == (len(table), table.steps):
                moment = last.moment
        moment = moment or Moment(backend, source(), BLOCK_BYTES)
    state = TableState(table, source, moment)
    _last_states[backend] = weakref.ref(state)
    return state.entries()


def load_state(table: Any, state: Mapping[str, Any], prefix: str, missing: list[str], unexpected: list[str]) -> None:
    own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    unexpected.extend(prefix + key for key in own if key not in STATE_KEYS)
    if absent := [prefix + key for key in STATE_KEYS if key not in own]:
        missing.extend(absent)
    elif (given := entries.unread_state(own)) is None:
        restore(table, from_tensors(own))
    # Trainers must all take the step or all skip it, and one of them may have read its entries.
    elif not (given.table is table and given.follows and (given.is_being_loaded or table.backend.trainers == 1)):
        with contents_of(given) as contents:
            restore(table, contents._replace(name=contents.chain and contents.name))
