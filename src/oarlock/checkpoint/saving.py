"""`save_state_dict`: each rank reports what it holds, all agree on who writes what, and the first rank commits."""

import contextlib
import functools
import itertools
import os
import secrets
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from oarlock._util import files
from oarlock._util.progress import progress
from oarlock.checkpoint import async_save
from oarlock.checkpoint.coordinator import Coordinator
from oarlock.checkpoint.format import commit, index, safetensors_io, values
from oarlock.checkpoint.format.safetensors_io import bytes_of
from oarlock.checkpoint.format.values import Keys, Node, name_of
from oarlock.checkpoint.state import generation, shards, sparse, stateful, table_entries
from oarlock.checkpoint.state.ages import Ages
from oarlock.checkpoint.state.save_plan import SavePlan
from oarlock.comm import rank
from oarlock.comm.pairing import sketches
from oarlock.errors import CheckpointError
from oarlock.tensor import DistTensor
from oarlock.tensor.local import layout_of, reduced, spec_of
from oarlock.tensor.replica_check import summary_of

if TYPE_CHECKING:
    from oarlock.checkpoint.state.table_saving import LocalTables


def save_state_dict(
    state: Any, path: str | os.PathLike, *, background: bool = False, incremental: bool = False, group: Any = None
) -> "Future[None] | None":
    """Save `state` in a folder, replacing an earlier checkpoint there only once this one is complete.

    Every rank of `group` must call it. Each writes its own shards, and replicas and tied tensors are written once.
    So is a sparse table, whose rows are streamed a block at a time.

    Args:
        state: Nested dicts, lists and tuples of tensors, plain values, random generators, and objects that have
            `state_dict` and `load_state_dict`. Nothing is pickled.
        path: The folder, which all ranks must share. It is made if it is missing.
        background: Return as soon as the state is copied, and write it on another thread.
        incremental: Of each sparse table, write only the rows that have changed since it was saved or loaded. The
            earlier files are hard-linked into this folder, so the folder that they came from may be deleted.
        group: The ranks that save, by default all.

    Returns:
        With `background`, a future whose `result()` waits for the save. Otherwise None.

    Raises:
        CheckpointError: On every rank, if a value cannot be saved, replicas differ, a table's rows are older than the
            parameters, a file cannot be written, or an earlier background save failed unnoticed.

    Example:
        >>> w = ol.shard_tensor(torch.arange(4.0), ol.init_mesh(tp=2), [ol.Shard(0)])
        >>> ol.save_state_dict({"w": w, "step": 7}, "run")
        >>> ol.checkpoint.exists("run")
        True
    """
    coordinator, local = Coordinator("save_state_dict", group), _LocalState(incremental, background)
    coordinator.step(async_save.wait)
    folder = coordinator.require_one_folder(path)
    coordinator.step(lambda: local.collect(state))
    coordinator.require_agreement(dict(local.tensors))
    reports = coordinator.step(local.report)
    plan = _plan(coordinator, local, reports)
    if names := plan.differing:
        warnings.warn(
            f"save_state_dict: {', '.join(names[:3])}{' and more' * (len(names) > 3)} differ{'s' * (len(names) == 1)} "
            f"between ranks. Each rank's is saved, and only a job of {len(coordinator.ranks)} ranks can load it.",
            stacklevel=2,
        )
    tensors = {write.name: local.shards[write.number] for write in plan.writes[coordinator.index]}
    if not background:
        with progress(f"saving {folder}", first=coordinator.index == 0):
            _Save(coordinator, folder, plan, local.tables).write(tensors)
        return None
    coordinator = Coordinator(coordinator.name, async_save.group_for(coordinator.ranks))
    coordinator.step(lambda: tensors.update({name: _snapshot(tensor) for name, tensor in tensors.items()}))
    save = _Save(coordinator, folder, plan, local.tables)
    if plan.tables:  # their snapshots must begin before training goes on, and their bases be linked to
        with save.ending:
            save.begin()
            ending = save.ending.pop_all()
        save.ending = ending
    return async_save.start(functools.partial(save.write, tensors))


def _plan(coordinator: Coordinator, local: "_LocalState", reports: list[dict[str, Any]]) -> SavePlan:
    """Copies of a table are compared by their changes, and whole only if those differ: their bases may."""
    for is_quick in (True, False):
        if any(report["has_tables"] for report in reports):
            compare = functools.partial(local.report_tables, coordinator, is_quick)
            reports = [
                {**own, "tables": tables} for own, tables in zip(reports, coordinator.step(compare), strict=True)
            ]
        try:
            plan = SavePlan(reports, coordinator.ranks)
        except CheckpointError as error:
            raise CheckpointError(f"{coordinator.name}: {error}") from None
        if not plan.tables_differ:
            break
    return plan


def _snapshot(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


class _LocalState:
    """This rank's state, as a tree of nodes and a list of distinct tensors, and its sparse tables if it has any."""

    def __init__(self, incremental: bool, background: bool) -> None:
        self._options = incremental, background
        self.tables: LocalTables | None = None
        self._numbers: dict[tuple, int] = {}
        self.tensors: list[tuple[str, Tensor]] = []
        self._generation: generation.Settings = {}
        self.shards: dict[int, Tensor] = {}
        self._ages = Ages()

    def collect(self, state: Any) -> None:
        if not isinstance(state, Mapping | list | tuple | Tensor) and stateful.access(state) is None:
            raise CheckpointError(f"the state is a {type(state).__name__}. Give a dict, and then the folder.")
        try:
            with table_entries.references():
                self._state = values.encode(state, (), self._encode)
        except RecursionError:
            raise CheckpointError("the state holds itself, or is nested too deeply. Give a tree.") from None
        self._ages.require_same()

    def _encode(self, value: Any, keys: Keys) -> Node:
        if table_entries.is_entry(value):
            from oarlock.checkpoint.state.table_saving import LocalTables

            self.tables = self.tables or LocalTables(*self._options)
            self._ages.note(value, name := name_of(keys))
            return self.tables.node(value, name)
        if isinstance(value, Tensor) and sparse.is_sparse(value):
            *kind, parts = sparse.taken_apart(value)
            return {"sparse": [*kind, values.encode(parts, keys, self._encode)]}
        if isinstance(value, Tensor):
            self._ages.note(value, name := name_of(keys))
            tensor = shards.normalized(value, name)
            if shards.is_meta(tensor):
                raise CheckpointError(f"{name} is on the meta device, and has no values. Call ol.materialize first.")
            number = self._numbers.setdefault(shards.identity(tensor), len(self.tensors))
            if number == len(self.tensors):
                self.tensors.append((name, tensor))
            return {"tensor": number}
        if type(value) in (np.ndarray, np.memmap) and values.is_plain(value.dtype):
            data = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
            return {"array": [value.dtype.str, list(value.shape), self._encode(data, keys)]}
        if isinstance(value, nn.Module):
            self._generation |= generation.settings_of(value, keys)
        if (access := stateful.access(value)) is not None:
            return values.encode(access.get(), keys, self._encode)
        return values.refuse(value, keys)

    @torch.no_grad()
    def report(self) -> dict[str, Any]:
        # By name, since reducing communicates, and ranks may have filled their dicts in different orders.
        numbers = sorted(range(len(self.tensors)), key=lambda number: self.tensors[number][0])
        metadata = {number: self._describe(number, reduced(self.tensors[number][1])) for number in numbers}
        tensors = [metadata[number] for number in sorted(metadata)]
        return {
            "state": self._state,
            "tensors": tensors,
            "generation": self._generation,
            "has_tables": bool(self.tables),
        }

    def report_tables(self, coordinator: Coordinator, is_quick: bool) -> list[dict[str, Any]]:
        return self.tables.report(len(coordinator.ranks) == 1, is_quick, coordinator.paced) if self.tables else []

    def _describe(self, number: int, tensor: Tensor) -> dict[str, Any]:
        mesh = sorted(layout_of(tensor).mesh.ranks) if isinstance(tensor, DistTensor) else [rank()]
        mesh = tensor.ranks if isinstance(tensor, shards.Part) else mesh
        metadata = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), "mesh": mesh}
        if (part := shards.local_shard(tensor)) is None:
            return {**metadata, "checksums": []}
        self.shards[number] = part.local
        if sketches.is_sketched(part.local) and (not isinstance(tensor, DistTensor) or spec_of(tensor).has_replicas):
            metadata["summary"] = summary_of(part.local)
        return {**metadata, "region": part.region, "checksums": safetensors_io.chunk_checksums(bytes_of(part.local))}


class _Save:
    """This rank's part in writing a planned checkpoint. `ending` holds the folder's lock and the tables' snapshots."""

    def __init__(self, coordinator: Coordinator, folder: Path, plan: SavePlan, tables: "LocalTables | None") -> None:
        self._coordinator, self._folder, self._plan, self._tables = coordinator, folder, plan, tables
        self.ending, self._name = contextlib.ExitStack(), ""

    def begin(self) -> None:
        coordinator, folder = self._coordinator, self._folder
        self._name = coordinator.on_first(lambda: secrets.token_hex(8))
        self._earlier = coordinator.on_first(self._prepare)
        if self._plan.tables:
            arguments = self._plan.tables, coordinator.index, folder, self._name, self.ending, coordinator.paced
            coordinator.step(lambda: self._tables.begin(*arguments) if self._tables else None)

    def _prepare(self) -> list[str]:
        with commit.writing_to(self._folder):
            commit.make(self._folder)
            self.ending.enter_context(files.locked(self._folder))
            self.ending.push(self._undo)
            commit.remove_uncommitted(self._folder, self._name)
            return commit.shards_in(self._folder)

    def _undo(self, failure: Any, *_: object) -> None:
        if failure is not None:
            with contextlib.suppress(OSError):
                commit.remove_uncommitted(self._folder, self._name)

    def write(self, tensors: dict[str, Tensor]) -> None:
        coordinator, folder, member = self._coordinator, self._folder, self._coordinator.index
        with self.ending:
            self.ending.callback(tensors.clear)  # a future's error would keep the snapshot alive
            if not self._name:
                self.begin()
            old = list(filter(index.SHARD.fullmatch, self._earlier))[member :: len(coordinator.ranks)]
            commit.uncache(folder, old)
            like = files.most_private(folder / name for name in self._earlier)
            written = coordinator.step(
                lambda: _write_shard(folder / index.shard_name(self._name, member), tensors, like)
            )
            tables = self._write_tables(like)
            coordinator.on_first(lambda: _commit(folder, self._name, self._plan, written, tables))
            if self._tables:
                self._tables.remember(self._plan.tables, member, folder, tables)
            coordinator.step(lambda: commit.remove(folder, old))
            if tables or any(map(index.TABLE_PART.fullmatch, self._earlier)):
                coordinator.on_first(lambda: commit.remove_uncommitted(folder, self._name))

    def _write_tables(self, like: Path | None) -> list[dict[str, Any]]:
        if not self._plan.tables:
            return []
        coordinator, own = self._coordinator, self._tables
        written = coordinator.step(lambda: own.write(self._folder, like, coordinator.paced) if own else [])
        records = dict(itertools.chain.from_iterable(written))
        return [{"name": item.name, **records[place]} for place, item in enumerate(self._plan.tables)]


def _write_shard(
    path: Path, tensors: dict[str, Tensor], like: Path | None
) -> tuple[dict[str, Any], dict[str, int]] | None:
    if not tensors:
        return None
    head, offsets = safetensors_io.header({name: (t.dtype, t.shape) for name, t in tensors.items()}, {})
    with commit.writing_to(path), files.creating(path, like):
        size = safetensors_io.write_file(path, itertools.chain([head], (bytes_of(tensors[name]) for name in offsets)))
    return {"bytes": size, "header_bytes": len(head), "header_checksum": safetensors_io.checksum(head)}, offsets


def _commit(folder: Path, save: str, plan: SavePlan, written: list[Any], tables: list[dict[str, Any]]) -> None:
    listed = {}
    for member, writes in enumerate(plan.writes):
        if writes:
            name = index.shard_name(save, member)
            listed[name], offsets = written[member]
            for write in writes:
                write.piece.update(file=name, offset=offsets[write.name])
    for name in (*listed, *index.files_of(tables)):
        if not (folder / name).is_file():
            raise CheckpointError(f"the first rank cannot see {folder / name}. Give a folder that all ranks share.")
    fields = {"ranks": len(written), "files": listed, "tensors": plan.tensors, "state": plan.state}
    fields |= {"generation": plan.generation} if plan.generation else {}
    fields |= {"tables": tables} if tables else {}
    with commit.writing_to(folder / index.INDEX):
        files.write_atomically(folder / index.INDEX, index.to_bytes(fields))
