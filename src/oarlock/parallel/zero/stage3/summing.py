"""ZeRO-3: reduce-scatter the gradients of gathered weights while backward goes on, and then add them to `.grad`.

Sizes alone decide when a sum is started and when it is waited for, so that all ranks make the same calls.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock.parallel.zero.stage3 import memory, packing
from oarlock.parallel.zero.stage3.packing import Pack, Tiling
from oarlock.tensor.resharding import grad_buckets


class Term(NamedTuple):
    """This rank's term of a leaf's gradient."""

    leaf: Tensor
    grad: Tensor
    tiling: Tiling
    back: list[int] | None
    """The permutation that takes its dimensions from the tiling's order to the leaf's."""


class _Sum:
    """A reduce-scatter, and with hybrid sharding an all-reduce of its result among the `replicas`."""

    def __init__(self, terms: list[Term], dtype: torch.dtype, replicas: comm.Group | None, async_op: bool) -> None:
        first, group = terms[0], terms[0].tiling.group
        self.nbytes = sum(term.tiling.elements for term in terms) * dtype.itemsize
        self.replicas = replicas
        memory.make_room(self.nbytes // group.size, first.grad.device)
        if len(terms) == 1:
            rows = first.tiling.pieces(first.grad.to(dtype))
            self._total = rows[0].new_empty(first.tiling.shapes[group.index])
            pieces = [self._total]
        else:
            pack = Pack([(term.tiling, dtype) for term in terms], first.grad)
            for i, term in enumerate(terms):
                for packed, piece in pack.pairs(i, term.grad):
                    packed.copy_(piece)
            rows, self._total = pack.rows, torch.empty_like(pack.rows[group.index])
            pieces = [pack.piece(i, group.index, self._total) for i in range(len(terms))]
        self._results = [(t.leaf, p.permute(t.back) if t.back else p) for t, p in zip(terms, pieces, strict=True)]
        self._work: Any = group.reduce_scatter_into(self._total, rows, async_op=async_op)

    def wait(self) -> None:
        if self._work is not None:
            self._work.wait()

    def add_replicas(self, replicas: comm.Group) -> None:
        self.wait()
        self._work = replicas.all_reduce_(self._total, async_op=True)

    def deliver(self) -> None:
        self.wait()
        for leaf, piece in self._results:
            if leaf.grad is not None:
                leaf.grad = piece + leaf.grad if leaf.grad.is_sparse else leaf.grad.add_(piece)
            elif len(self._results) == 1 and piece.stride() == leaf.stride():
                leaf.grad = piece.data
            else:  # fused optimizers assume that a gradient has its parameter's strides
                leaf.grad = torch.empty_like(leaf, dtype=piece.dtype).copy_(piece)


class _Backward:
    """The sums of one backward pass. `grad_buckets.flush` finishes them early if one of their gradients is touched."""

    def __init__(self) -> None:
        self.leaf_ids: set[int] = set()
        self._largest = 0, torch.device("cpu")
        self._open: dict[tuple, list[Term]] = {}
        self._scattering: deque[_Sum] = deque()
        self._replicating: deque[_Sum] = deque()

    def add(self, term: Term, dtype: torch.dtype, replicas: comm.Group | None) -> None:
        self.leaf_ids.add(id(term.leaf))
        grad_buckets.unfinished[self] = None  # type: ignore[index]
        group, device = term.tiling.group, term.grad.device
        if term.grad.nbytes > self._largest[0]:
            self._largest = term.grad.nbytes, device
        overlaps = packing.overlaps(group, device)
        # A call costs far more on a network than in shared memory, so there larger gradients are worth packing.
        joins = packing.LARGE_BYTES if overlaps else grad_buckets.SMALL_BYTES
        full = 2 * packing.LARGE_BYTES if overlaps else grad_buckets.SCATTER_BYTES
        terms, key = [term], (group, replicas, dtype, device)
        if term.tiling.elements * dtype.itemsize <= joins:
            (terms := self._open.setdefault(key, [])).append(term)
            if sum(each.tiling.elements for each in terms) * dtype.itemsize < full:
                return
            del self._open[key]
        self._scattering.append(_Sum(terms, dtype, replicas, overlaps))
        self._settle(_is_long if overlaps else bool, _is_long)

    def _settle(self, scattering: Callable[[deque], bool], replicating: Callable[[deque], bool]) -> None:
        """Wait for the oldest sums of each kind while its test holds."""
        while scattering(self._scattering):
            if (oldest := self._scattering.popleft()).replicas is None:
                oldest.deliver()
            else:
                oldest.add_replicas(oldest.replicas)
                self._replicating.append(oldest)
        while replicating(self._replicating):
            self._replicating.popleft().deliver()

    @torch.no_grad()
    def finish(self) -> None:
        grad_buckets.unfinished.pop(self, None)  # type: ignore[call-overload]
        self.leaf_ids.clear()
        buckets, self._open = self._open, {}
        try:
            for (_, replicas, dtype, _), terms in buckets.items():
                self._scattering.append(_Sum(terms, dtype, replicas, False))
            self._settle(bool, bool)
            memory.make_room(*self._largest)  # for the optimizer's step
        finally:
            self._scattering.clear()
            self._replicating.clear()


def _is_long(sums: deque[_Sum]) -> bool:
    """Each holds a whole gradient, so a slow link must hold backward up."""
    return len(sums) > 1 and sum(each.nbytes for each in sums) > 2 * packing.BATCH_BYTES


_running: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()


def add(term: Term, dtype: torch.dtype, replicas: comm.Group | None) -> None:
    """Have the running backward pass sum it in `dtype`."""
    if (backward := _running.get(_torch.autograd.backward_id())) is None:
        backward = _running[_torch.autograd.backward_id()] = _Backward()
        _torch.autograd.after_backward(backward.finish)
    backward.add(term, dtype, replicas)
