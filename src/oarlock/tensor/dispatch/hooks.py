"""Overrule dispatch's greedy choice at the calls that a plan names, and let a rehearsal watch every call.

A call is known by the innermost running module, the operation's name, and how many of that name came before it there.
Steering changes where operands move and never a value, so a wish that meets another call than it was made for is safe.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any, Protocol

from oarlock import _torch
from oarlock.layout import Layout, Placement, Shard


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
"""Equal wishes are one object, so that repeated layers share their cached plans."""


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
    """One thread's state. It is in `steered` only while there is something to do."""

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
    """A module begins to run. With no wishes, it only keeps its calls out of the count of the one around it."""
    if hints or get_ident() in overridden:
        _own().frames.append(_Frame(owner, hints))


def leave(owner: Any) -> None:
    """Also drops the frames above it, which an interrupt may have left."""
    if (steering := overridden.get(get_ident())) is not None:
        places = [i for i, frame in enumerate(steering.frames) if frame.owner is owner]
        del steering.frames[places[-1] if places else len(steering.frames) :]
        _tidy(steering)


def observer() -> Observer | None:
    steering = overridden.get(get_ident())
    return None if steering is None else steering.observer


def observe(new: Observer | None) -> None:
    steering = _own()
    steering.observer = new
    _tidy(steering)


def _own() -> Overrides:
    return overridden.get(get_ident()) or overridden.setdefault(get_ident(), Overrides())


def _tidy(steering: Overrides) -> None:
    if not steering.frames and steering.observer is None:
        del overridden[get_ident()]
