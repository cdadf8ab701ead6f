"""`load_state_dict`: match the state with what is saved, check every byte that will be used, and only then write."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from oarlock._util import files
from oarlock._util.progress import progress
from oarlock.checkpoint import async_save
from oarlock.checkpoint.coordinator import Coordinator
from oarlock.checkpoint.format import index, reader
from oarlock.checkpoint.hf import read
from oarlock.checkpoint.load_plan import LoadPlan
from oarlock.checkpoint.state import table_entries
from oarlock.checkpoint.state.owners import Owners
from oarlock.errors import CheckpointError

View = Callable[[index.Index], index.Index]


def load_state_dict(state: Any, path: str | os.PathLike, *, group: Any = None) -> None:
    """Fill `state` in place, resharding what was saved to the layouts that `state` has.

    Every rank of `group` must call it. Tensors are written to, plain values are replaced in their containers, and
    objects get a call of their `load_state_dict`. A model on the meta device gets memory for this rank's shards only.
    A sparse table's rows are streamed into it, on any number of servers.

    Args:
        state: A module, or a nested state as for `save_state_dict`. Its keys choose what is loaded.
        path: A checkpoint's folder, or Hugging Face's safetensors: a file, an index, or a folder with either.
        group: The ranks that load, by default all.

    Raises:
        CheckpointError: On every rank, if a key is missing, a shape differs, or a file is damaged. All of those are
            checked before anything changes.

    Example:
        >>> ol.save_state_dict({"w": torch.arange(4.0), "step": 7}, "run")
        >>> state = {"w": ol.shard_tensor(torch.zeros(4), ol.init_mesh(tp=2), [ol.Shard(0)]), "step": 0}
        >>> ol.load_state_dict(state, "run")
        >>> state["w"].full_tensor(), state["step"]
        (tensor([0., 1., 2., 3.]), 7)
    """
    load(state, path, group, any_rank=False)


def load(state: Any, path: Any, group: Any, any_rank: bool, view: View | None = None) -> None:
    """With `any_rank`, a job of another size takes the first rank's value where each rank saved its own.

    `view` rearranges the saved values before they are matched.
    """
    coordinator = Coordinator("load_state_dict", group)
    with contextlib.ExitStack() as lock:
        loading = _Loading(coordinator, state, path, any_rank, view)
        coordinator.step(lambda: loading.lock(lock))
        sources = coordinator.step(loading.open)
        for rank, (checksum, theirs) in zip(coordinator.ranks, sources, strict=True):
            if checksum != sources[0][0]:
                raise CheckpointError(
                    f"{coordinator.name}: rank {coordinator.ranks[0]} found one checkpoint at {sources[0][1]}, "
                    f"and rank {rank} another at {theirs}. Give every rank the same one."
                )
        with progress(f"loading {sources[0][1]}", 1, first=coordinator.index == 0) as advance:
            coordinator.step(lambda: loading.check(lock))
            coordinator.step(lambda: loading.fill(advance))
            coordinator.step(loading.finish)


class _Loading:
    def __init__(self, coordinator: Coordinator, state: Any, path: Any, any_rank: bool, view: View | None) -> None:
        self._view = view
        self._coordinator, self._state, self._given, self._any_rank = coordinator, state, path, any_rank

    def lock(self, held: contextlib.ExitStack) -> None:
        async_save.wait()
        path = index.as_path(self._given)
        self._path = path.parent if path.name == index.INDEX else path
        if self._coordinator.index == 0 and self._path.is_dir():
            held.enter_context(files.locked(self._path, exclusive=False))

    def open(self) -> tuple[str, str]:
        path, coordinator = self._path, self._coordinator
        self._files = None if index.exists(path) else read.SafetensorsFiles(read.place_for(self._state, path))
        if self._files is not None:
            return self._files.checksum, str(path)
        self._index = index.read(path)
        names = [*self._index.files, *self._index.table_files]
        index.check_files(self._index, names[coordinator.index :: len(coordinator.ranks)])
        return self._index.checksum, str(path)

    def check(self, held: contextlib.ExitStack) -> None:
        with table_entries.references():
            self._match(held)
        self._plan.targets.verify()
        if self._plan.has_tables:
            self._plan.tables.stage(len(self._coordinator.ranks), self._coordinator.paced, held)

    def _match(self, held: contextlib.ExitStack) -> None:
        owners = Owners()
        if self._files is not None:
            self._state = self._files.part_of(self._state, held)
        saved = self._index if self._files is None else self._files.index_for(self._state, owners)
        member = (
            self._coordinator.index if saved.ranks == len(self._coordinator.ranks) else 0 if self._any_rank else None
        )
        self._plan = LoadPlan(self._view(saved) if self._view else saved, owners, member)
        self._apply = self._plan.match_state(self._state)

    def fill(self, advance: Callable[[float], None]) -> None:
        with reader.reporting(lambda count: advance(count / max(self._plan.elements, 1))):
            self._plan.targets.fill()
        for fill in self._plan.buffers:
            fill()

    def finish(self) -> None:
        self._plan.targets.fill_by_resharding()
        if self._plan.has_tables:
            self._plan.tables.commit()
        self._apply()
