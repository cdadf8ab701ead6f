"""Gradient bucketing, as in DDP: reduce in a few large collectives that overlap with backward, then add to `.grad`."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.comm import world
from oarlock.comm.intercept import active_interceptor
from oarlock.comm.pairing import signature, trail
from oarlock.layout import Layout
from oarlock.tensor.resharding import lent_grads
from oarlock.tensor.resharding.steps import Cut

BUCKET_BYTES = 25 << 20
SMALL_BYTES = 32 << 10
"""Up to this size, tensors share a reduce-scatter or all-gather. Larger ones go at once, so that none waits whole."""
SCATTER_BYTES = 256 << 10


class GradStore:
    """A hook of a leaf that keeps the gradient in `layout`, in place of the leaf's `.grad`."""

    layout: Layout
    grad: Any
    """A DistTensor in that layout, or None."""

    def add(self, piece: Tensor, shared: bool = False) -> None:
        """With `shared`, the piece's memory is not the store's to keep."""
        raise NotImplementedError


def store_of(leaf: Tensor) -> GradStore | None:
    hooks = _torch.autograd.gradient_hooks(leaf)
    return next((hook for hook in hooks if isinstance(hook, GradStore)), None) if hooks else None


def _like(leaf: Tensor, grad: Tensor) -> Tensor:
    return torch.empty_like(leaf, dtype=grad.dtype).copy_(grad)


def _accumulate(leaf: Any, dense: Tensor) -> None:
    if leaf.grad.is_sparse:
        leaf.grad = _like(leaf, dense).add_(leaf.grad)
    else:
        leaf.grad.add_(dense)


@dataclass
class _Bucket:
    group: comm.Group
    leaves: list[Tensor] = field(default_factory=list)
    grads: dict[int, Tensor] = field(default_factory=dict)
    """By the leaf's id, since a tensor's own hash is a Python call."""
    nbytes: int = 0


@dataclass
class _Scatter:
    """Small gradients that share a reduce-scatter."""

    entries: list[tuple[Tensor, Tensor, Cut]] = field(default_factory=list)
    nbytes: int = 0

    def run(self) -> None:
        group, rows = self.entries[0][2].group, [cut.pieces(grad) for _, grad, cut in self.entries]
        flats = [torch.cat([piece.reshape(-1) for piece in pieces]) for pieces in zip(*rows, strict=True)]
        total = torch.empty_like(flats[group.index])
        group.reduce_scatter_into(total, flats)
        pieces = total.split([row[group.index].numel() for row in rows])
        for (leaf, _, cut), piece in zip(self.entries, pieces, strict=True):
            if store := store_of(leaf):
                store.add(piece.view(cut.shape), shared=True)
            elif leaf.grad is None:
                leaf.grad = _like(leaf, piece.view(cut.shape))
            else:
                _accumulate(leaf, piece.view(cut.shape))


class _Backward:
    """The buckets of one backward pass. If the pass raises, they wait until one of their gradients is touched."""

    def __init__(self) -> None:
        self.open: dict[tuple, _Bucket] = {}
        self.started: list[tuple[Any, Tensor, list[Tensor]]] = []
        self.scatters: dict[tuple, _Scatter] = {}
        self.leaf_ids: set[int] = set()

    def _note(self, leaf: Tensor) -> None:
        if not self.leaf_ids and not _torch.dispatch.is_recorded():  # a trace that fails leaves nothing behind
            unfinished[self] = None
        self.leaf_ids.add(id(leaf))

    def scatter(self, leaf: Tensor, grad: Tensor, cut: Cut) -> None:
        self._note(leaf)
        key = (cut.group, grad.dtype, grad.is_cpu)
        bucket = self.scatters.setdefault(key, _Scatter())
        bucket.entries.append((leaf, grad, cut))
        bucket.nbytes += cut.elements * grad.itemsize
        if bucket.nbytes >= SCATTER_BYTES:
            self.scatters.pop(key).run()

    def add(self, leaf: Tensor, grad: Tensor, group: comm.Group, elements: int) -> None:
        """`elements` is that of the largest shard, so that all ranks close their buckets at the same parameter."""
        self._note(leaf)
        dtype = grad.dtype
        key = (group, dtype, grad.is_cpu)
        bucket = self.open.get(key) or self.open.setdefault(key, _Bucket(group))
        if (place := id(leaf)) in (grads := bucket.grads):
            grads[place] = grads[place] + grad
            return
        bucket.leaves.append(leaf)
        grads[place] = grad
        bucket.nbytes += elements * dtype.itemsize
        if bucket.nbytes >= BUCKET_BYTES:
            self._start(self.open.pop(key), overlap=True)

    def _start(self, bucket: _Bucket, overlap: bool) -> None:
        # Autograd may have handed the same gradient to other nodes, so the sum needs memory of its own.
        grads = list(bucket.grads.values())
        flat = _torch.tensors.flatten(grads) if len(grads) > 1 else grads[0].flatten().clone()
        self.started.append((bucket.group.all_reduce_(flat, async_op=overlap), flat, bucket.leaves))

    @torch.no_grad()
    def finish(self) -> None:
        unfinished.pop(self, None)
        self.leaf_ids.clear()
        for key in list(self.scatters):
            self.scatters.pop(key).run()
        for bucket in self.open.values():
            self._start(bucket, overlap=False)
        for work, flat, leaves in self.started:
            if work is not None:
                work.wait()
            for leaf, total in zip(leaves, _torch.tensors.unflatten(flat, leaves), strict=True):
                total = total if total.numel() else total.view(leaf.shape)  # an empty piece loses its shape
                if leaf.grad is not None:
                    _accumulate(leaf, total)
                else:
                    # Fused optimizers assume that a gradient has its parameter's strides.
                    leaf.grad = total.data if leaf.is_contiguous() else _like(leaf, total)
        self.open, self.started = {}, []


@dataclass
class _Term:
    leaf: Tensor
    total: Tensor
    elements: int
    count: int = 1


class _Terms:
    """This rank's terms of the gradients that one group is to sum, added up over many backward passes."""

    def __init__(self, group: comm.Group, axes: frozenset[int]) -> None:
        self.group, self.axes = group, axes
        self.leaf_ids: dict[int, _Term] = {}

    def add(self, leaf: Tensor, grad: Tensor, elements: int) -> None:
        if (term := self.leaf_ids.get(id(leaf))) is not None:
            term.total.add_(grad)
            term.count += 1
            return
        # The gradient's memory may be another node's too, or a buffer that the program fills again.
        self.leaf_ids[id(leaf)] = _Term(leaf, grad.clone(memory_format=torch.contiguous_format), elements)
        if not _torch.dispatch.is_recorded():
            unfinished[self] = None

    def finish(self) -> None:
        unfinished.pop(self, None)
        terms, self.leaf_ids = self.leaf_ids, {}
        if not terms:
            return
        # An exception may have stopped the members after different numbers of passes.
        counts = [term.count for term in terms.values()]
        sizes = hash(tuple([term.elements for term in terms.values()]))
        leaves, buckets = [term.leaf for term in terms.values()], _Backward()
        with signature.Fingerprinted(trail.note("the sum of accumulated gradients", sizes, (), counts)):
            with torch.no_grad():
                for leaf in leaves:
                    term = terms.pop(id(leaf))  # so that each is freed once its bucket has a copy
                    buckets.add(leaf, term.total, self.group, term.elements)
            buckets.finish()
            for call in after_accumulation:
                call(leaves, self.axes)


class _Accumulation:
    def __init__(self) -> None:
        self.interceptor = active_interceptor()
        self.terms: dict[tuple[comm.Group, frozenset[int]], _Terms] = {}


_accumulations: list[_Accumulation] = []
_running: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()
unfinished: dict[_Backward | _Terms, None] = {}
"""Whatever owes gradients, oldest first."""
world.on_change.append(unfinished.clear)
after_accumulation: list[Callable[[list[Tensor], frozenset[int]], None]] = []
"""Each is given the leaves whose terms were just summed, and the mesh dimensions of the sum."""


@contextlib.contextmanager
def accumulating() -> Iterator[None]:
    """DDP's `no_sync`: backward passes, on any thread, keep their terms of replicated parameters' gradients.

    The terms are summed once, when the block ends. A `.grad` that is read or set before then, or after an exception,
    is summed first. A parameter with a hook is summed in every pass, since the hook must see each whole gradient.
    """
    if _accumulations and _accumulations[-1].interceptor is active_interceptor():
        yield
        return
    _accumulations.append(own := _Accumulation())
    try:
        with lent_grads.watching():
            yield
    finally:
        _accumulations.remove(own)
    _sum_terms(own.terms.values())


def _sum_terms(owed: Iterable[_Terms]) -> None:
    # In one order on all ranks, whichever groups each is in and whatever order its passes had.
    for terms in sorted(owed, key=lambda terms: (terms.group.ranks, sorted(terms.axes))):
        terms.finish()


def flush_accumulated() -> None:
    """Before code that may read or replace any shard's `.grad` unseen, as a static program does."""
    if unfinished and not active_interceptor():
        _sum_terms([each for each in unfinished if isinstance(each, _Terms)])


def add(leaf: Tensor, grad: Tensor, group: comm.Group, axes: frozenset[int], elements: int) -> None:
    """Have `group`, which spans these mesh dimensions, sum this term of a leaf's gradient later."""
    # A dry run or a trace that starts inside the block must be complete in itself.
    if _accumulations and (own := _accumulations[-1]).interceptor is active_interceptor():
        terms = own.terms.get((group, axes)) or own.terms.setdefault((group, axes), _Terms(group, axes))
        terms.add(leaf, grad, elements)
    else:
        running().add(leaf, grad, group, elements)


def can_wait(leaf: Tensor, node: Any) -> bool:
    """Whether nothing needs this leaf's summed gradient while backward still runs."""
    if torch.is_grad_enabled() or not leaf.requires_grad or not _torch.autograd.accumulates(node):
        return False
    hooks = _torch.autograd.gradient_hooks(leaf)
    return not hooks or all(isinstance(hook, GradStore) for hook in hooks)


def running() -> _Backward:
    if (backward := _running.get(_torch.autograd.backward_id())) is None:
        backward = _running[_torch.autograd.backward_id()] = _Backward()
        _torch.autograd.after_backward(backward.finish)
    return backward


def flush(leaf: Tensor) -> None:
    """This gradient is about to be read or replaced: by a hook, inside `accumulating`, or after an exception."""
    for backward in list(dict.fromkeys([*unfinished, *_running.values()])):
        if id(leaf) in backward.leaf_ids:
            backward.finish()
