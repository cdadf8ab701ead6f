"""The passes over one loader, and the position in them that a checkpoint keeps."""

import collections
import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch

from oarlock import comm
from oarlock.comm.pairing.signature import digest, name_ranks
from oarlock.errors import CheckpointError, CommError, LayoutError, MeshError
from oarlock.layout import Mesh
from oarlock.parallel.loading import parts
from oarlock.parallel.loading.generators import Generators, States
from oarlock.parallel.loading.parts import AT_END, END
from oarlock.parallel.loading.rows import RowLoader, RowPass, has_rows
from oarlock.parallel.loading.splits import Split
from oarlock.tensor.generators import share_random_state

LOADS = ("auto", "own", "all", "split")


@dataclasses.dataclass(frozen=True)
class Position:
    """A pass is repeated by starting it from the same random state, and skipping the batches that were taken."""

    passes: int = 0
    """How many began before this one."""
    batches: int = 0
    start: States | None = None
    """None between passes."""
    workers_start: States | None = None
    """That of the earlier pass that started the workers, if they persist."""
    workers_drew: bool = False
    parts: int = 1
    seed: int | None = None
    """For the rows' own random numbers. It is taken at the first pass, so a loader that is made anew gets another."""


def sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


class Source:
    def __init__(self, loader: Any, mesh: Mesh, load: str) -> None:
        if load not in LOADS:
            raise LayoutError(f"shard_dataloader: load is {load!r}. Use one of {list(LOADS)}.")
        if load == "own" and not has_rows(loader):
            raise LayoutError(
                'shard_dataloader: load="own" needs a DataLoader that batches a map-style dataset. For a stream of '
                'which each rank reads its own part, use load="split".'
            )
        if load == "split" and comm.rank() not in mesh.ranks:
            raise MeshError(
                f'shard_dataloader: rank {comm.rank()} is outside {mesh}, so load="split" has no part for it.'
            )
        self.loader: Any = loader
        self.mesh, self.load, self.position = mesh, load, Position()
        self._rows = RowLoader(self.loader, load == "all") if load != "split" and has_rows(loader) else None
        self._is_resuming, self._passes = False, 0
        self._workers_start: States | None = None
        self._seed: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Workers stay with the original."""
        rows = self._rows and RowLoader(self.loader, self._rows.reads_all)
        return {**vars(self), "_rows": rows, "_workers_start": None}

    @property
    def joins_loaders(self) -> bool:
        """Whether each rank has a loader of its own, here or inside the sharded loader that this one reads."""
        inner = getattr(self.loader, "_source", None)
        return self.load == "split" or (isinstance(inner, Source) and inner.joins_loaders)

    def generators(self, device: torch.device) -> Generators:
        return Generators(device, loader=self.loader)

    def batches(self, split: Split) -> Iterator[Any]:
        """It starts the pass at once, as `iter` of the loader does, and so draws random numbers in the same order."""
        generators, at = self.generators(split.device), self._begin(split)
        if self._seed is None and self.load == "own":
            own = filter(None, [torch.default_generator, self.loader.generator])
            self._seed = digest("".join(generator.get_state().numpy().tobytes().hex() for generator in own)) % 2**53
        if at.start is None:
            at = Position(self._passes, 0, generators.states(), self._workers_start, parts=split.parts, seed=self._seed)
            fetch = self._open(split, at)
        else:
            with generators.unchanged():
                self._restart_workers(split, at, generators)
                generators.restore(at.start)
                fetch = self._open(split, at)
        if getattr(self.loader, "persistent_workers", False):
            self._workers_start = self._workers_start or at.start
        self._passes = at.passes + 1
        return self._rest(fetch, at)

    def _rest(self, fetch: Callable[[int], Any], at: Position) -> Iterator[Any]:
        for number in itertools.count(at.batches):
            batch = fetch(number)
            drew = self._rows is not None and self._rows.workers_drew
            if batch is END:
                self.position = Position(self._passes, workers_start=self._workers_start, parts=at.parts, seed=at.seed)
                return
            self.position = dataclasses.replace(at, batches=number + 1, workers_drew=drew)
            yield batch

    def _begin(self, split: Split) -> Position:
        """Have all ranks shuffle alike, and return where to start."""
        owners = () if self.joins_loaders else (self.loader, sampler_of(self.loader))
        generators = [getattr(owner, "generator", None) for owner in owners]
        share_random_state(self.mesh, [g for g in generators if isinstance(g, torch.Generator)])
        own, self._is_resuming = vars(self.position) if self._is_resuming else None, False
        fields = (
            own if self.load == "split" else next(iter(parts.gather(split, own if self._is_first() else 0).values()))
        )
        if not fields:
            return Position()
        at = Position(**fields)
        if self.load == "split" and at.batches and at.parts != split.parts:
            raise CheckpointError(
                f"shard_dataloader: the position is that of {at.parts} loaders, and there are {split.parts} now. "
                f'With load="split", resume with {at.parts} ranks that split the batch.'
            )
        self._passes, self._seed = at.passes, at.seed
        if at.start is None:
            with (all_generators := self.generators(split.device)).unchanged():
                self._restart_workers(split, at, all_generators)
        return at

    def _restart_workers(self, split: Split, at: Position, generators: Generators) -> None:
        """Starting workers draws a seed. A pass that found them running drew none, and so shuffled otherwise."""
        if at.workers_start and not self._workers_start and getattr(self.loader, "persistent_workers", False):
            generators.restore(at.workers_start)
            iter(self._rows.inner(split.device) if self._rows else self.loader)
            self._workers_start = at.workers_start

    def _open(self, split: Split, at: Position) -> Any:
        if self._rows is not None:
            self._rows.workers_drew |= at.workers_drew
            if at.batches and isinstance(self.loader.batch_sampler, Sized):
                _require_length(len(self.loader.batch_sampler), at)
            seed = hash((self._seed or 0, at.passes)) if self.load == "own" else None
            return RowPass(self._rows, split, at.batches, seed).fetch
        batches = iter(self.loader)
        skipped = collections.deque(enumerate(itertools.islice(batches, at.batches), 1), 1)
        if self.load == "split":
            return lambda number: parts.join_streams(split, next(batches, END), number)
        _require_length(min(parts.gather(split, skipped[0][0] if skipped else 0).values()) if at.batches else 0, at)
        return lambda number: self._whole(split, next(batches, END), number)

    def _whole(self, split: Split, batch: Any, number: int) -> Any:
        # A rank whose loader is longer meets this with its next batch, instead of waiting for ever.
        reports = parts.gather(split, AT_END if batch is END else parts.summary(batch))
        ended = [rank for rank, report in reports.items() if report == AT_END]
        fix = f'{parts.FIX} If each rank is meant to read a part of its own, pass load="split".'
        if 0 < len(ended) < len(reports):
            raise CommError(
                f"shard_dataloader: the loader ended after {number} batch{'es' * (number != 1)} on "
                f"{name_ranks(ended)}, and has more on {name_ranks(reports.keys() - ended)}. {fix}"
            )
        parts.require_equal(f"batch {number}", reports, fix)
        return END if batch is END else split.whole_batch(batch)

    def _is_first(self) -> bool:
        return comm.rank() == self.mesh.ranks[0] or comm.rank() not in self.mesh.ranks

    def state_dict(self, position: Position, now: States) -> dict[str, Any]:
        # A checkpoint unites the ranks' keys in a dict that holds a tensor. So the first rank's random state stands for
        # all, as it does at the start of each pass, and the position loads on any number of ranks.
        state: dict[str, Any] = {"batches": torch.tensor(position.batches, device="cpu")}
        if self.load == "split" or comm.rank() == self.mesh.ranks[0]:
            state["random"] = json.dumps([vars(position), now])
        return state

    def read_state(self, state: Any) -> tuple[Position, States]:
        try:
            fields, now = json.loads(state["random"]) if "random" in state else ({}, {})
            return Position(**fields | {"batches": int(state["batches"])}), dict(now)
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"shard_dataloader: this is not a loader's position ({error!r}). Give what its state_dict() returned."
            ) from None

    def resume(self, position: Position, now: States, device: torch.device) -> None:
        self.position, self._is_resuming = position, True
        unmade = now.keys() - self.generators(device).states().keys()
        if self._rows is not None and any(name.startswith(("loader.dataset", "loader.collate_fn")) for name in unmade):
            self._make_generators()
        self.generators(device).restore(now)

    def _make_generators(self) -> None:
        """A dataset or a collate function may make its generator at its first call."""
        with contextlib.suppress(Exception):  # a batch of one row need not be valid
            self.loader.collate_fn([self.loader.dataset[0]])


def _require_length(length: int, at: Position) -> None:
    if length < at.batches:
        raise CheckpointError(
            f"shard_dataloader: the position was saved after {at.batches} batches, but the loader has only {length}. "
            "Resume with the data and the batch size that it was saved with."
        )
