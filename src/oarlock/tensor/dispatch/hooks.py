"""Where other packages plug into dispatch, which names none of them.

- `op_adapters` replace how an operation runs, when it is first met.
- `plan_rewriters` replace the plan of a call, when it is first made. Both results are cached.
- A placement hint overrides the solver's greedy choice at one call. The call is known by the innermost running module,
  the operation's name, and how many of that name came before it there. A hint changes where operands are resharded to
  and never a value, so one that meets another call than it was made for is safe.
- An `Observer` sees every call of its thread.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any, Protocol

from oarlock import _torch
from oarlock.layout import Layout, Placement, Shard

op_adapters: list[Callable[[Any], None]] = []
"""Each is given an `Op`, and may replace its `run`."""
plan_rewriters: list[Callable[[Any], Any]] = []
"""Each is given a `PlanRequest`, and returns an `OpPlan`, None for the fallback, or NotImplemented to pass.

A plan is cached by its operands' specs, so a rewriter must be added before there is any spec that it acts on.
"""


class PlacementHint:
    """The placements from which a call's layouts are to be chosen, for each operand. It hashes by identity."""

    def __init__(self, operands: tuple[tuple[Placement, ...], ...]) -> None:
        self.operands = operands

    def layouts(self, actual: Sequence[Layout]) -> list[Layout] | None:
        """None if it was made for operands of another kind."""
        if len(actual) != len(self.operands):
            return None
        hinted = [fitted(at, placements) for at, placements in zip(actual, self.operands, strict=True)]
        return [layout for layout in hinted if layout] if all(hinted) else None


hint_for = functools.cache(PlacementHint)
"""Equal hints are one object, so that repeated layers share their cached plans."""


def fitted(like: Layout, placements: tuple[Placement, ...]) -> Layout | None:
    """A tensor of that shape, on that mesh, under these placements, if they give every rank a piece of it."""
    dims = [p.dim for p in placements if isinstance(p, Shard)]
    if len(placements) != like.mesh.ndim or not all(0 <= dim < len(like.shape) for dim in dims):
        return None
    layout = Layout(like.mesh, like.shape, placements)
    return None if layout.misfit() or layout.has_empty_shard else layout


Hints = Mapping[tuple[str, int], PlacementHint]


class Observer(Protocol):
    def watch(self, op: Any, args: tuple, kwargs: dict[str, Any], run: Callable[[], Any], whole: bool) -> Any:
        """Return `run()`, which dispatches the call, or with `whole` makes it on whole values."""

    def note_fallback(self, name: str) -> None: ...

    def counts_as_sharded(self, layout: Layout) -> bool:
        """Whether a whole tensor is to be decomposed as a sharded one would be."""


class _Frame:
    def __init__(self, owner: Any, hints: Hints) -> None:
        self.owner, self.hints = owner, hints
        self.counts: Counter[str] = Counter()
        self.hooks = _torch.autograd.saving_hooks() if hints else None

    def next_hint(self, name: str) -> PlacementHint | None:
        count = self.counts[name]
        self.counts[name] = count + 1
        hint = self.hints.get((name, count))
        # A checkpointed function runs again in backward, outside this frame, and must save the same shards then.
        return hint if hint is not None and _torch.autograd.saving_hooks() == self.hooks else None


class Overrides:
    """One thread's state. It is in `overridden` only while there is something to do."""

    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.observer: Observer | None = None

    def run(self, dispatch: Callable[..., Any], op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        hint = self.frames[-1].next_hint(op.name) if self.frames and self.frames[-1].hints else None
        if self.observer is None:
            return dispatch(op, args, kwargs, hint)
        return self.observer.watch(op, args, kwargs, lambda: dispatch(op, args, kwargs, hint), False)


overridden: dict[int, Overrides] = {}


def enter(owner: Any, hints: Hints) -> None:
    """A module begins to run. With no hints, it only keeps its calls out of the count of the one around it."""
    if hints or get_ident() in overridden:
        _own().frames.append(_Frame(owner, hints))


def leave(owner: Any) -> None:
    """Also drops the frames above it, which an interrupt may have left."""
    if (overrides := overridden.get(get_ident())) is not None:
        places = [i for i, frame in enumerate(overrides.frames) if frame.owner is owner]
        del overrides.frames[places[-1] if places else len(overrides.frames) :]
        _tidy(overrides)


def observer() -> Observer | None:
    overrides = overridden.get(get_ident())
    return None if overrides is None else overrides.observer


def is_whole(layout: Layout) -> bool:
    """What a decomposition asks before it takes a shortcut for whole tensors."""
    return layout.is_whole and not ((watching := observer()) and watching.counts_as_sharded(layout))


def observe(new: Observer | None) -> None:
    overrides = _own()
    overrides.observer = new
    _tidy(overrides)


def _own() -> Overrides:
    return overridden.get(get_ident()) or overridden.setdefault(get_ident(), Overrides())


def _tidy(overrides: Overrides) -> None:
    if not overrides.frames and overrides.observer is None:
        del overridden[get_ident()]


def outside_kernel(op: Any, site: Any, device: Any) -> Callable[..., Any] | None:
    """What a rank outside the mesh runs in place of `op.func` on meta tensors, if the mesh has something for that."""
    make = getattr(site.choice.inputs[0].mesh, "outside_kernel", None)
    return make and make(op, site, device)
