"""`load_state_dict`: match the state with what is saved, check every byte that will be used, and only then write."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from oarlock.checkpoint import async_save
from oarlock.checkpoint.coordinator import Team, as_path
from oarlock.checkpoint.format import commit, index
from oarlock.checkpoint.hf import read
from oarlock.checkpoint.load_plan import Matcher
from oarlock.checkpoint.state.owners import Owners
from oarlock.errors import CheckpointError

View = Callable[[index.Index], index.Index]


def load_state_dict(state: Any, path: str | os.PathLike, *, group: Any = None) -> None:
    """Fill `state` in place and in its own layout, from a checkpoint or from Hugging Face's safetensors files.

    Every rank of `group`, by default all, must call it. Tensors are written to, plain values are replaced in their
    dicts, and objects get a call of their `load_state_dict`. An error is raised on every rank, with nothing changed.
    """
    load(state, path, group, any_rank=False)


def load(state: Any, path: Any, group: Any, any_rank: bool, view: View | None = None) -> None:
    """With `any_rank`, a job of another size takes the first rank's value where each rank saved its own.

    `view` rearranges the saved values before they are matched.
    """
    team = Team("load_state_dict", group)
    with contextlib.ExitStack() as lock:
        loading = _Loading(team, state, path, any_rank, view)
        team.step(lambda: loading.lock(lock))
        sources = team.step(loading.open)
        for rank, (checksum, theirs) in zip(team.ranks, sources, strict=True):
            if checksum != sources[0][0]:
                raise CheckpointError(
                    f"{team.name}: rank {team.ranks[0]} found one checkpoint at {sources[0][1]}, and rank {rank} "
                    f"another at {theirs}. Give every rank the same one."
                )
        team.step(loading.check)
        team.step(loading.fill)
        team.step(loading.finish)


class _Loading:
    def __init__(self, team: Team, state: Any, path: Any, any_rank: bool, view: View | None) -> None:
        self._view = view
        self._team, self._state, self._given, self._any_rank = team, state, path, any_rank

    def lock(self, held: contextlib.ExitStack) -> None:
        async_save.wait()
        path = as_path(self._given)
        self._path = path.parent if path.name == index.INDEX else path
        if self._team.index == 0 and self._path.is_dir():
            held.enter_context(commit.locked(self._path, writing=False))

    def open(self) -> tuple[str, str]:
        path, team = self._path, self._team
        self._files = None if index.exists(path) else read.Files(path)
        if self._files is not None:
            return self._files.checksum, str(path)
        self._index = index.read(path)
        index.check_files(self._index, list(self._index.files)[team.index :: len(team.ranks)])
        return self._index.checksum, str(path)

    def check(self) -> None:
        owners = Owners()
        saved = self._index if self._files is None else self._files.index_for(self._state, owners)
        member = self._team.index if saved.ranks == len(self._team.ranks) else 0 if self._any_rank else None
        self._matcher = Matcher(self._view(saved) if self._view else saved, owners, member)
        self._later = self._matcher.plan(self._state)
        self._matcher.targets.verify()

    def fill(self) -> None:
        self._matcher.targets.fill()
        for fill in self._matcher.buffers:
            fill()

    def finish(self) -> None:
        self._matcher.targets.fill_by_moving()
        self._later()
