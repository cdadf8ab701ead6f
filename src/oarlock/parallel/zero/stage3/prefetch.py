"""ZeRO-3: gather weights a layer at a time and a layer ahead, in the order in which they were used the last time.

A wrong guess costs traffic and never a value: a copy serves only the use that it was made for, and only if the weight
has not been written to since. Every decision follows from the sequence of uses, which the members of a group share.
None follows from a local shape, from what has arrived, or from which weights the garbage collector has taken. What one
member may know alone, they tell each other when a forward pass begins.
"""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm import world
from oarlock.comm.intercept import active_interceptor
from oarlock.comm.pairing import trail
from oarlock.comm.pairing.signature import Fingerprinted, digest, origin
from oarlock.parallel.zero.stage3 import keeping, packing
from oarlock.parallel.zero.stage3.packing import Pack, Tiling
from oarlock.tensor.local import counter_of_whole, shard_of
from oarlock.tensor.resharding.grad_buckets import SMALL_BYTES
from oarlock.tensor.writes import WriteCounter

_LONGEST_LAYER = 64
"""In weights."""
_LAST_OPERANDS = 3
"""How many weights a pass's last operation may have."""
_FIRST = -1

_weights: "weakref.WeakKeyDictionary[WriteCounter, dict[tuple, _Source]]" = weakref.WeakKeyDictionary()
"""A weight is known by its write counter, which its views share, and which it loses with its memory."""


def weight_of(operand: Tensor) -> WriteCounter | None:
    """None for what is not worth predicting, such as a value that each step computes anew from a parameter."""
    if active_interceptor():  # a dry run or a trace, which one rank may make alone
        return None
    if (counter := counter_of_whole(operand)) is None or counter in _weights:
        return counter
    _weights[counter] = {}
    base = _torch.tensors.base_of(shard_of(operand))
    # A view of a frozen parameter looks like any value, until it is met again.
    return counter if isinstance(operand, torch.nn.Parameter) or (base.is_leaf and base.requires_grad) else None


def gather(
    weight: WriteCounter, name: str, may_keep: bool, shard: Tensor, tiling: Tiling, dtype: torch.dtype
) -> Tensor:
    """The weight's whole value in `dtype`, for the operation `name`. The caller must not write to it."""
    group, device = tiling.group, shard.device
    prefetcher = _prefetchers.get((group, device))
    # After a mismatch, the members have not learned the same.
    if prefetcher is None or prefetcher.mismatches != group.mismatches:
        prefetcher = _prefetchers[group, device] = _Prefetcher(group, device)
    sources, key = _weights[weight], (tiling.key, shard.dtype, dtype)
    source = sources.get(key)
    if source is None or source.owner() is not prefetcher or not _torch.tensors.shares_storage(shard, source.shard):
        source = sources[key] = _Source(prefetcher, weight, shard)
    return prefetcher.take(source, tiling, dtype, name, may_keep)


class _Source:
    """A weight's shard, to be gathered in one layout and dtype."""

    def __init__(self, owner: "_Prefetcher", weight: WriteCounter, shard: Tensor) -> None:
        self.owner, self.shard, self._weight = weakref.ref(owner), shard.detach(), weakref.ref(weight)
        self.number = owner.enrol(self)
        self.uses: dict[tuple[str, str], _Use] = {}
        self.rounds: dict[str, int] = {}
        """By operation: the latest round that made it, or `_FIRST` if a round has begun with it."""
        self.held: tuple[Any, Tensor] | None = None
        """A stamp and a copy, from the end of a forward pass to the start of its backward."""
        weight.has_kept_copies = True  # so that it notices a write through a first `to_local()`

    @property
    def is_lent(self) -> bool:
        return (weight := self._weight()) is not None and weight.is_lent

    def stamp(self) -> tuple[int, int] | None:
        weight = self._weight()
        return None if weight is None else (weight.total(), _torch.tensors.version(self.shard))


class _Use:
    """A source's gather for one operation, in one phase. It holds no tensor, and may outlive the weight."""

    def __init__(self, number: int, source: _Source, tiling: Tiling, dtype: torch.dtype) -> None:
        self.number, self.source, self.tiling, self.dtype = number, weakref.ref(source), tiling, dtype
        self.source_number = source.number
        self.nbytes, self.casts = tiling.elements * dtype.itemsize, dtype is not source.shard.dtype
        self.last_pass, self.layer = -1, 1
        self.starts_pass = self.starts_backward = False
        """The second says that it ends a forward pass, and that backward began with the same weight."""
        self.followed_by: _Use | None = None
        self.expects: _Use | None = None
        """What followed it, unless that has just changed."""


class _Arrival:
    """A copy that is expected, and may be on its way."""

    def __init__(self, use: _Use, like: Tensor) -> None:
        self.use, source = use, use.source()
        self.stamp: Any = None
        # A weight that is gone here will be used nowhere, but other ranks may still send their part of it.
        self._shard = like.new_empty(use.tiling.shapes[use.tiling.group.index]) if source is None else source.shard
        self._place: Any = None
        self.work: Any = None

    @staticmethod
    def start(arrivals: "list[_Arrival]", async_op: bool) -> None:
        """As one collective."""
        first, group = arrivals[0], arrivals[0].use.tiling.group
        for each in arrivals:
            each.stamp = (source := each.use.source()) and source.stamp()
        if len(arrivals) == 1:
            first._place, first.work = first.use.tiling.gather(first._shard.to(first.use.dtype), async_op)
            return
        pack = Pack([(each.use.tiling, each.use.dtype) for each in arrivals], first._shard)
        for i, each in enumerate(arrivals):
            pack.piece(i, group.index).copy_(each._shard)
        work = group.all_gather_into(pack.rows, pack.rows[group.index], async_op)
        for i, each in enumerate(arrivals):
            each._place, each.work = (pack, i), work

    @property
    def is_started(self) -> bool:
        return self._place is not None

    def wait(self) -> None:
        if self.work is not None:
            self.work.wait()

    def value(self) -> Tensor:
        self.wait()
        if isinstance(self._place, Tensor):
            return self._place
        (pack, i), whole = self._place, self._shard.new_empty(self.use.tiling.shape, dtype=self.use.dtype)
        for packed, piece in pack.pairs(i, whole):
            piece.copy_(packed)
        return whole


class _Prefetcher:
    """That of one group. A pass is a forward or a backward: it ends with its phase, or when a use comes round again.

    Nothing is gathered for the next forward, before which the program may do anything to its weights. A round is a
    forward pass with the uses that `generate` has kept copies for, which a pass leaves out.
    """

    def __init__(self, group: comm.Group, device: torch.device) -> None:
        self._group, self._device, self.mismatches = group, device, group.mismatches
        self._numbers, self._passes = itertools.count(), 0
        self._phase, self._overlaps = "", False
        self._pass: list[_Use] = []
        self._holding: list[_Use] = []
        self._has_news = False
        self._batches: deque[deque[_Arrival]] = deque()
        self._newest: _Use | None = None
        self._sources: weakref.WeakSet[_Source] = weakref.WeakSet()
        self._lent: set[int] = set()
        """The sources whose shard some member has handed out. It may write to that unseen, so no copy is made."""
        self._round, self._is_in_round = 0, False
        self._kept: weakref.ref[keeping.Kept] | None = None

    def enrol(self, source: _Source) -> int:
        self._sources.add(source)
        return next(self._numbers)

    def take(self, source: _Source, tiling: Tiling, dtype: torch.dtype, name: str, may_keep: bool) -> Tensor:
        phase = self._phase_now(source, name, may_keep)
        stamp = None if source.number in self._lent else source.stamp()
        kept = self._kept() if phase == "generate" and stamp and self._kept else None
        if kept is not None and (copy := kept.get(source, stamp)) is not None:
            return copy
        if (use := source.uses.get((name, phase))) is None:
            use = source.uses[name, phase] = _Use(next(self._numbers), source, tiling, dtype)
        held, source.held = source.held, None
        self._learn(use, phase)
        if held is not None and held[0] == stamp and phase == "backward":
            self._newest, copy = use, held[1]
            self._look_ahead(source.shard)
        else:
            copy = self._gathered(use, source, stamp)
        if kept is not None:
            kept.offer(source, stamp, copy, use.nbytes)
        elif use.starts_backward and stamp and not may_keep:
            source.held, self._holding = (stamp, copy), [*self._holding, use]
        return copy

    def _gathered(self, use: _Use, source: _Source, stamp: Any) -> Tensor:
        if not self._skip_to(use):
            self._start(use, source.shard)
        self._look_ahead(source.shard)
        if (arrival := self._pop()).is_started and stamp and arrival.stamp == stamp:
            copy = arrival.value()
        else:
            arrival.wait()
            with _signed("gathering a weight" + " that has just been written to" * arrival.is_started, [use]):
                copy, _ = use.tiling.gather(source.shard.to(use.dtype))
        # Only now is the transport sure to have been chosen.
        self._overlaps = packing.overlaps(self._group, self._device)
        return copy

    def _look_ahead(self, like: Tensor) -> None:
        if self._overlaps and len(self._batches) < 2 and self._newest and self._newest.expects:
            self._start(self._newest.expects, like)

    def _phase_now(self, source: _Source, name: str, may_keep: bool) -> str:
        if _torch.autograd.backward_id() >= 0:
            self._is_in_round = False
            return "backward"
        last = source.rounds.get(name)
        is_first = not self._is_in_round or last in (_FIRST, self._round)
        self._round, self._is_in_round = self._round + is_first, True
        source.rounds[name] = _FIRST if is_first else self._round
        if is_first or (last is None and may_keep):  # a new weight may be the first of another model's `generate`
            self._confer(may_keep)
        if may_keep and self._kept is not None:
            return "generate"
        return "inference" if torch.is_inference_mode_enabled() else "forward"

    def _confer(self, may_keep: bool) -> None:
        lent = [source.number for source in self._sources if source.is_lent and source.number not in self._lent]
        kept = keeping.kept_by(self, self._device) if may_keep else None
        reports = self._group.gather_json([lent, kept and kept.report()], "gathering weights")
        self._lent.update(number for numbers, _ in reports for number in numbers)
        now = next(self._numbers)
        kept = kept and kept.agree([report for _, report in reports], now)
        if kept and kept.since == now:
            self._phase = ""  # a new call begins a pass, though the last one ended in the same phase
        self._kept = weakref.ref(kept) if kept else None

    def _learn(self, use: _Use, phase: str) -> None:
        last = self._pass[-1] if self._pass else None
        if last is None or phase != self._phase or use.starts_pass or use.last_pass == self._passes:
            if last is not None:
                last.followed_by = last.expects = None
            for late in self._pass[-_LAST_OPERANDS:]:
                late.starts_backward = phase == "backward" != self._phase and late.source() is use.source()
            self._end_pass()
            self._phase, use.starts_pass = phase, True
        else:
            self._has_news |= last.followed_by is not use
            last.expects = use if last.followed_by in (None, use) else None
            last.followed_by = use
        use.last_pass = self._passes
        self._pass.append(use)

    def _end_pass(self) -> None:
        if self._has_news:
            layer = _period([use.tiling.key for use in self._pass])
            for use in self._pass:
                use.layer = layer
        for holder in self._holding:
            if (source := holder.source()) is not None:
                source.held = None
        self._pass, self._holding, self._passes, self._has_news = [], [], self._passes + 1, False
        self._skip_to(None)

    def _skip_to(self, use: _Use | None) -> bool:
        """Drop the copies that were expected before this use's. False if it has none."""
        while self._batches and self._batches[0][0].use is not use:
            self._pop().wait()
        return bool(self._batches)

    def _pop(self) -> _Arrival:
        arrival = self._batches[0].popleft()
        if not self._batches[0]:
            self._batches.popleft()
        return arrival

    def _start(self, first: _Use, like: Tensor) -> None:
        uses = list(_batch_from(first))
        batch = deque(_Arrival(use, like) for use in uses)
        calls: dict[int, list[_Arrival]] = {}
        for i, arrival in enumerate(batch):
            if arrival.use.source_number in self._lent:
                continue
            large = packing.LARGE_BYTES if self._overlaps or arrival.use.casts else packing.LARGE_ON_HOST_BYTES
            if arrival.use.nbytes < large:
                calls.setdefault(-1, []).append(arrival)
            elif self._overlaps:  # otherwise nothing is gained by holding it early
                calls[i] = [arrival]
        # Handing a call to a thread is of no use if it is waited for at once.
        async_op = self._overlaps and (bool(self._batches) or len(calls) > 1)
        with _signed("gathering weights", uses):
            for arrivals in calls.values():
                _Arrival.start(arrivals, async_op)
        self._batches.append(batch)
        self._newest = uses[-1]


def _batch_from(first: _Use) -> Iterator[_Use]:
    """A layer's worth of the uses that are expected, as far as memory allows."""
    seen: set[_Use] = set()
    use: _Use | None = first
    total = 0
    while use is not None and use not in seen:
        total += use.nbytes
        fits = len(seen) < first.layer and (total <= packing.BATCH_BYTES or use.nbytes <= SMALL_BYTES)
        if seen and not fits:
            return
        seen.add(use)
        yield use
        use = use.expects


def _period(shapes: list[str]) -> int:
    """How many weights make a layer: the shift under which most shapes repeat."""
    shifts = range(1, min(len(shapes) // 2, _LONGEST_LAYER) + 1)
    return max(shifts, key=lambda shift: sum(map(str.__eq__, shapes, shapes[shift:])), default=len(shapes))


def _signed(name: str, uses: list[_Use]) -> contextlib.AbstractContextManager:
    """Layers are alike in size, so ranks that gather different ones must be told apart by more than that."""
    state, numbers = origin.state, hash(tuple(use.number for use in uses))
    return Fingerprinted(trail.note(name, hash((digest(name), numbers)), (state.fingerprint,)), state.is_inside)


_prefetchers: dict[tuple[comm.Group, torch.device], _Prefetcher] = {}
world.on_change.append(_prefetchers.clear)
