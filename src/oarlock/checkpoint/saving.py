"""`save_state_dict`: each rank reports what it holds, all agree on who writes what, and the first rank commits."""

import contextlib
import itertools
import os
import secrets
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.checkpoint import async_save as in_background
from oarlock.checkpoint.coordinator import Team
from oarlock.checkpoint.format import commit, index, safetensors_io, values
from oarlock.checkpoint.format.safetensors_io import bytes_of
from oarlock.checkpoint.format.values import Keys, Node, name_of
from oarlock.checkpoint.state import shards, stateful
from oarlock.checkpoint.state.save_plan import Merger
from oarlock.comm import rank
from oarlock.errors import CheckpointError
from oarlock.tensor import DistTensor


def save_state_dict(
    state: Any, path: str | os.PathLike, *, background: bool = False, group: Any = None
) -> "Future[None] | None":
    """Save `state` in the folder `path`, replacing an earlier checkpoint only once this one is whole.

    Every rank of `group`, by default all, must call it. `state` nests dicts, lists and tuples of tensors, plain values,
    random generators, and objects with `state_dict`. With `background`, it returns a future once the state is copied.
    """
    team, own = Team("save_state_dict", group), _Own()
    team.step(in_background.wait)
    folder = team.require_one_folder(path)
    team.step(lambda: own.collect(state))
    reports = team.step(own.report)
    try:
        merged = Merger(reports, team.ranks)
    except CheckpointError as error:
        raise CheckpointError(f"{team.name}: {error}") from None
    if names := merged.differing:
        warnings.warn(
            f"save_state_dict: {', '.join(names[:3])}{' and more' * (len(names) > 3)} differ{'s' * (len(names) == 1)} "
            f"between ranks. Each rank's is saved, and only a job of {len(team.ranks)} ranks can load it.",
            stacklevel=2,
        )
    tensors = {write.name: own.locals[write.number] for write in merged.writes[team.index]}
    if not background:
        _write(team, folder, merged, tensors)
        return None
    team = Team(team.name, in_background.group_for(team.ranks))
    team.step(lambda: tensors.update({name: _snapshot(tensor) for name, tensor in tensors.items()}))
    return in_background.start(lambda: _write(team, folder, merged, tensors))


def _snapshot(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


class _Own:
    """This rank's state, as a tree of nodes and a list of distinct tensors."""

    def __init__(self) -> None:
        self._numbers: dict[tuple, int] = {}
        self._tensors: list[tuple[str, Tensor]] = []
        self.locals: dict[int, Tensor] = {}

    def collect(self, state: Any) -> None:
        if not isinstance(state, Mapping | list | tuple | Tensor) and stateful.access(state) is None:
            raise CheckpointError(f"the state is a {type(state).__name__}. Give a dict, and then the folder.")
        try:
            self._state = values.encode(state, (), self._encode)
        except RecursionError:
            raise CheckpointError("the state holds itself, or is nested too deeply. Give a tree.") from None

    def _encode(self, value: Any, keys: Keys) -> Node:
        if isinstance(value, Tensor):
            tensor = shards.ours(value, name := name_of(keys))
            if shards.is_meta(tensor):
                raise CheckpointError(f"{name} is on the meta device, and has no values. Call ol.materialize first.")
            number = self._numbers.setdefault(shards.identity(tensor), len(self._tensors))
            if number == len(self._tensors):
                self._tensors.append((name, tensor))
            return {"tensor": number}
        if type(value) in (np.ndarray, np.memmap) and values.is_plain(value.dtype):
            data = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
            return {"array": [value.dtype.str, list(value.shape), self._encode(data, keys)]}
        if (access := stateful.access(value)) is not None:
            return values.encode(access.get(), keys, self._encode)
        return values.refuse(value, keys)

    def report(self) -> dict[str, Any]:
        # By name, since settling may communicate, and ranks may have filled their dicts in different orders.
        numbers = sorted(range(len(self._tensors)), key=lambda number: self._tensors[number][0])
        facts = {number: self._describe(number, shards.reduced(self._tensors[number][1])) for number in numbers}
        return {"state": self._state, "tensors": [facts[number] for number in sorted(facts)]}

    def _describe(self, number: int, tensor: Tensor) -> dict[str, Any]:
        mesh = sorted(tensor._spec.layout.mesh.ranks) if isinstance(tensor, DistTensor) else [rank()]
        facts = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), "mesh": mesh}
        if (part := shards.part_of(tensor)) is None:
            return {**facts, "checksums": []}
        self.locals[number] = part.local
        return {**facts, "region": part.region, "checksums": safetensors_io.chunk_checksums(bytes_of(part.local))}


def _write(team: Team, folder: Path, merged: Merger, tensors: dict[str, Tensor]) -> None:
    save = team.on_first(lambda: secrets.token_hex(8))
    with contextlib.ExitStack() as lock:
        lock.callback(tensors.clear)  # a future's error would keep the snapshot alive

        def prepare() -> list[str]:
            with commit.writing_to(folder):
                commit.make(folder)
                lock.enter_context(commit.locked(folder, writing=True))
                commit.remove_leftovers(folder, save)
                return commit.shards_in(folder)

        old = team.on_first(prepare)[team.index :: len(team.ranks)]
        try:
            commit.uncache(folder, old)
            written = team.step(lambda: _write_shard(folder / index.shard_name(save, team.index), tensors))
            team.on_first(lambda: _commit(folder, save, merged, written))
        except BaseException:
            if team.index == 0:
                with contextlib.suppress(OSError):
                    commit.remove_leftovers(folder, save)
            raise
        team.step(lambda: commit.remove(folder, old))


def _write_shard(path: Path, tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, int]] | None:
    if not tensors:
        return None
    head, offsets = safetensors_io.header({name: (t.dtype, t.shape) for name, t in tensors.items()}, {})
    with commit.writing_to(path):
        size = safetensors_io.write_file(path, itertools.chain([head], (bytes_of(tensors[name]) for name in offsets)))
    return {"bytes": size, "header_bytes": len(head), "header_checksum": safetensors_io.checksum(head)}, offsets


def _commit(folder: Path, save: str, merged: Merger, written: list[Any]) -> None:
    files = {}
    for member, writes in enumerate(merged.writes):
        if writes:
            name = index.shard_name(save, member)
            files[name], offsets = written[member]
            if not (folder / name).is_file():
                raise CheckpointError(f"the first rank cannot see {folder / name}. Give a folder that all ranks share.")
            for write in writes:
                write.piece.update(file=name, offset=offsets[write.name])
    fields = {"ranks": len(written), "files": files, "tensors": merged.tensors, "state": merged.state}
    with commit.writing_to(folder / index.INDEX):
        commit.commit(folder, index.to_bytes(fields))
