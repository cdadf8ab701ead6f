"""Keep the ranks of a save or a load in lockstep: a step that fails on one of them raises on all."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from oarlock import comm
from oarlock._util import waits
from oarlock._util.signals import refuse_in_handler
from oarlock.checkpoint.format.index import as_path
from oarlock.comm.world import current
from oarlock.errors import CheckpointError, CommError
from oarlock.tensor.ops.agreement import disagreement


class Coordinator:
    """`name` is the public function's, for errors. `index` is this rank's position in `group`."""

    def __init__(self, name: str, group: Any) -> None:
        refuse_in_handler(name)
        if isinstance(group, dist.ProcessGroup):
            group = comm.group_of(tuple(dist.get_process_group_ranks(group)))
        if group is not None and not (isinstance(group, comm.Group) and group.index >= 0):
            raise CheckpointError(f"{name}: group is {group!r}. Give a group that holds this rank, or None for all.")
        self.name, self.group = name, group or current().everyone
        self.ranks, self.index = self.group.ranks, self.group.index

    def step(self, action: Callable[[], Any]) -> list[Any]:
        """Run `action` on every rank, and all-gather the results as JSON."""
        result, failure, problem, self._last_heard = None, None, None, time.monotonic()
        try:
            result = action()
        except CommError:
            raise  # the others are not at the end of this step, and have been told
        except Exception as error:
            failure = error
            problem = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        while None in (replies := self.group.gather_json([result, problem])):
            pass  # a rank is still at work
        results, problems = zip(*replies, strict=True)
        if (first := next(filter(None, problems), None)) is not None:
            where = f" (Seen by rank {self.ranks[problems.index(first)]}.)" * (len(set(problems)) > 1)
            raise CheckpointError(f"{self.name}: {first}{where}") from failure
        return list(results)

    def paced(self, blocks: Iterable[Any]) -> Iterator[Any]:
        """For an action that may outlast the timeout: between blocks, tell the ranks that wait that it goes on."""
        for block in blocks:
            yield block
            if time.monotonic() > self._last_heard + waits.limits.timeout / 4:
                self.group.gather_json(None)
                self._last_heard = time.monotonic()

    def on_first(self, action: Callable[[], Any]) -> Any:
        """Run `action` on the first rank, and broadcast its result."""
        return self.step(action if self.index == 0 else lambda: None)[0]

    def require_agreement(self, tensors: Mapping[str, Tensor]) -> None:
        """Shards are saved with no collective, which would have shown that the ranks made them differently."""
        if problem := disagreement(self.group, tensors):
            raise CheckpointError(f"{self.name}: {problem}")

    def require_one_folder(self, path: Any) -> Path:
        """Absolute, since a background save outlives a change of the working directory."""
        paths = self.step(lambda: str(as_path(path)))
        for rank, theirs in zip(self.ranks, paths, strict=True):
            if theirs != paths[0]:
                raise CheckpointError(
                    f"{self.name}: rank {self.ranks[0]} was given {paths[0]}, and rank {rank} {theirs}. "
                    "Give every rank the same folder, on a file system that they share."
                )
        return Path(paths[0])
