"""Ring attention: each rank keeps its queries, and meets every rank's keys and values in turn.

Softmax is merged tile by tile from each row's running maximum and sum. Backward computes each tile again, and the
gradients of keys and values travel round with them. Where torch's fused kernel can, it takes a chunk for a tile.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch
from oarlock.errors import UnsupportedError
from oarlock.tensor.sequence.exchange import Ring, Runs, length_of, placed_runs
from oarlock.tensor.sequence.products import RingProducts

TILE = 256
"""Queries, and keys, in one tile on the CPU. It fits a core's cache."""
DEVICE_TILE = 2048


def dealt(length: int, parts: int) -> list[Runs]:
    """An early chunk and a late one for each rank, so that all have as much causal work at every step (zigzag)."""
    chunks = [range(i * length // (2 * parts), (i + 1) * length // (2 * parts)) for i in range(2 * parts)]
    return [[chunks[i], chunks[-1 - i]] for i in range(parts)]


def _tiles(runs: Runs, like: Tensor) -> Iterator[tuple[slice, range]]:
    """Where each lies in the rank's tensor, and in the sequence."""
    for offset, run in placed_runs(runs):
        side = TILE if like.is_cpu else DEVICE_TILE
        if _torch.compiler.is_fake(like) and not _torch.dispatch.is_recorded():
            side = max(len(run), 1)  # a dry run pays for each call, and nothing for its size
        for start in range(0, len(run), side):
            positions = run[start : start + side]
            yield slice(offset + start, offset + start + len(positions)), positions


@dataclass
class RingAttention:
    """`queries` are the positions of this rank's, and `keys` those of each rank's. A mask has this rank's rows."""

    ring: Ring
    queries: Runs
    keys: Sequence[Runs]
    scale: float
    is_causal: bool = False
    is_grouped: bool = False
    dropout: float = 0.0

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *, seed: int = 0
    ) -> Tensor:
        """`seed` is for dropout."""
        if mask is not None:
            # A copy, since one process does not mind a later write to a boolean mask.
            mask = torch.atleast_2d(~mask if mask.dtype is torch.bool else mask)
        if _torch.autograd.tracks_tangents():
            return self.spelled_out(query, key, value, mask)
        return _differentiable(query, key, value, mask, self, seed)

    def spelled_out(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """For derivatives other than the first in reverse. It keeps this rank's rows of the scores."""
        if self.dropout:
            raise UnsupportedError(
                "scaled_dot_product_attention: with dropout, attention round a ring has only its first derivative. Set "
                "the dropout to 0, or split the sequence over a number of ranks that divides the heads."
            )
        products = RingProducts(self.ring, self.keys)
        scores = products.scores(query * self.scale, self._spread(key, query))
        if self.is_causal:
            scores = scores + torch.cat([_future(run, range(scores.shape[-1]), scores) for run in self.queries])
        if mask is not None:
            scores = scores.masked_fill(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
        return products.mix(_torch.dispatch.safe_softmax(scores, -1).to(value.dtype), self._spread(value, query))

    def _spread(self, tensor: Tensor, query: Tensor) -> Tensor:
        """A key or value head for each of the query's."""
        if not self.is_grouped or tensor.shape[-3] in (1, query.shape[-3]):
            return tensor
        return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)

    def _add_to(self, total: Tensor, grad: Tensor) -> None:
        """The transpose of `_spread`, and of broadcasting."""
        if self.is_grouped:
            grad = grad.unflatten(-3, (total.shape[-3], -1)).sum(-3)
        total += grad.sum_to_size(total.shape)

    def _scores(
        self, scaled: Tensor, key: Tensor, mask: Tensor | None, positions: range
    ) -> Iterator[tuple[slice, Tensor]]:
        """For one tile of keys, each tile of queries that sees any of them."""
        for rows, own in _tiles(self.queries, scaled):
            if self.is_causal and positions[0] > own[-1]:
                continue
            scores = scaled[..., rows, :] @ key.mT
            if self.is_causal and positions[-1] > own[0]:
                scores += _future(own, positions, scores)
            if mask is not None:
                part = _part(mask, rows, positions)
                scores.masked_fill_(part, -math.inf) if mask.dtype is torch.bool else scores.add_(part)
            yield rows, scores

    def _fuses(self, scaled: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
        """The kernel's own causal mask is a diagonal, so queries and keys must have been dealt alike."""
        if mask is not None or self.dropout or _torch.compiler.is_fake(scaled) or _torch.dispatch.is_recorded():
            return False
        fits = scaled.is_cpu and scaled.ndim == 4 and key.shape[-1] == value.shape[-1]
        return fits and not (self.is_causal and self.queries != self.keys[self.ring.index])

    def _chunks(
        self, owner: int, blocks: list[Tensor], scaled: Tensor
    ) -> Iterator[tuple[slice, slice, list[Tensor], dict[str, Any]]]:
        """For the fused kernel: the rows and columns of each pair of chunks that meet, its operands and its options."""
        for start, keys in placed_runs(self.keys[owner]):
            columns = slice(start, start + len(keys))
            pieces = (self._spread(block[..., columns, :].to(scaled.dtype), scaled).contiguous() for block in blocks)
            k, v = (piece.expand(*scaled.shape[:2], -1, -1) for piece in pieces)
            for offset, own in placed_runs(self.queries):
                if keys and own and not (self.is_causal and keys[0] > own[-1]):
                    rows, is_diagonal = slice(offset, offset + len(own)), self.is_causal and keys == own
                    options = {"dropout_p": 0.0, "is_causal": is_diagonal, "scale": 1.0}
                    yield rows, columns, [scaled[..., rows, :], k, v], options

    def _fused_forward(self, scaled: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the log of each row's sum."""
        total, log = torch.zeros_like(scaled), scaled.new_full((*scaled.shape[:-1], 1), torch.finfo(scaled.dtype).min)
        for owner, blocks in self.ring.circulate([key, value], self.keys):
            for rows, _, operands, options in self._chunks(owner, blocks, scaled):
                part, own = _torch.dispatch.cpu_attention(*operands, **options)
                total[..., rows, :].lerp_(part, (own[..., None] - log[..., rows, :]).sigmoid_())
                log[..., rows, :] = torch.logaddexp(log[..., rows, :], own[..., None])
        return total, log

    def _fused_backward(self, grad: Tensor, scaled: Tensor, saved: Sequence[Any]) -> list[Tensor]:
        _, key, value, _, result, peak, mass = saved
        grad, result, log = grad.to(scaled.dtype).contiguous(), result.to(scaled.dtype), peak + mass.log()
        to_query, totals = torch.zeros_like(scaled), [scaled.new_zeros(t.shape) for t in (key, value)]
        for owner, blocks in self.ring.circulate([key, value], self.keys):
            for rows, columns, operands, options in self._chunks(owner, blocks, scaled):
                own, *parts = _torch.dispatch.cpu_attention_backward(
                    grad[..., rows, :], *operands, result[..., rows, :], log[..., rows, 0], **options
                )
                to_query[..., rows, :].add_(own)
                for total, part in zip(totals, parts, strict=True):
                    self._add_to(total[..., columns, :], part)
            totals = [self.ring.pass_on(total, length_of(self.keys[owner - 1])) for total in totals]
        return [to_query.mul_(self.scale), *totals]

    def _noise(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        kept = torch.empty_like(like).bernoulli_(1 - self.dropout, generator=generator)
        return kept.div_(1 - self.dropout) if self.dropout < 1 else kept

    def _start(self, query: Tensor, key: Tensor, value: Tensor, seed: int) -> tuple[Tensor, torch.Generator | None]:
        """The scaled queries, in the result's batch shape and in float32 at least, and dropout's generator."""
        kept = 3 if self.is_grouped else 2
        batch = torch.broadcast_shapes(*(t.shape[:-kept] for t in (query, key, value)))
        scaled = query.to(torch.promote_types(query.dtype, torch.float32)) * self.scale
        draws = self.dropout and not _torch.compiler.is_fake(query)
        generator = torch.Generator(query.device).manual_seed(seed) if draws else None
        return scaled.expand(*batch, *query.shape[-kept:]).contiguous(), generator

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, seed: int) -> tuple[Tensor, ...]:
        """The result, and each row's largest score and sum. Apart, since a mask's huge number would absorb a log."""
        scaled, generator = self._start(query, key, value, seed)
        if self._fuses(scaled, key, value, mask):
            total, log = self._fused_forward(scaled, key, value)
            return total.to(query.dtype), log, torch.ones_like(log)
        total = scaled.new_zeros((*scaled.shape[:-1], value.shape[-1]))
        # A finite start, so that a row that is masked throughout gives zeros.
        peak = scaled.new_full((*scaled.shape[:-1], 1), torch.finfo(scaled.dtype).min)
        mass = torch.zeros_like(peak)
        for owner, blocks in self.ring.circulate([key, value], self.keys):
            for columns, positions in _tiles(self.keys[owner], scaled):
                k, v = (self._spread(block[..., columns, :].to(scaled.dtype), scaled) for block in blocks)
                for rows, scores in self._scores(scaled, k, mask, positions):
                    top = torch.maximum(peak[..., rows, :], scores.amax(-1, keepdim=True))
                    decay, weights = (peak[..., rows, :] - top).exp_(), scores.sub_(top).exp_()
                    peak[..., rows, :].copy_(top)
                    mass[..., rows, :].mul_(decay).add_(weights.sum(-1, keepdim=True))
                    if self.dropout:
                        weights *= self._noise(weights, generator)
                    total[..., rows, :].mul_(decay).add_(weights @ v)
        mass.masked_fill_(mass == 0, 1)
        return total.div_(mass).to(query.dtype), peak, mass

    def backward(self, grad: Tensor, saved: Sequence[Any], seed: int, to_mask: bool) -> tuple[Tensor | None, ...]:
        query, key, value, mask, result, peak, mass = saved
        scaled, generator = self._start(query, key, value, seed)
        if self._fuses(scaled, key, value, mask):
            return *self._fused_backward(grad, scaled, saved), None
        grad = grad.to(scaled.dtype) / mass
        expected = (grad * result).sum(-1, keepdim=True)
        to_query, to_bias = torch.zeros_like(scaled), scaled.new_zeros(mask.shape) if to_mask else None
        totals = [scaled.new_zeros(t.shape) for t in (key, value)]
        for owner, blocks in self.ring.circulate([key, value], self.keys):
            for columns, positions in _tiles(self.keys[owner], scaled):
                k, v = (self._spread(block[..., columns, :].to(scaled.dtype), scaled) for block in blocks)
                for rows, scores in self._scores(scaled, k, mask, positions):
                    used = weights = scores.sub_(peak[..., rows, :]).exp_()
                    to_scores = grad[..., rows, :] @ v.mT
                    if self.dropout:
                        noise = self._noise(weights, generator)
                        used, to_scores = weights * noise, to_scores.mul_(noise)
                    to_scores.sub_(expected[..., rows, :]).mul_(weights)
                    to_query[..., rows, :].add_(to_scores @ k)
                    self._add_to(totals[0][..., columns, :], to_scores.mT @ scaled[..., rows, :])
                    self._add_to(totals[1][..., columns, :], used.mT @ grad[..., rows, :])
                    if to_bias is not None:
                        part = _part(to_bias, rows, positions)
                        part += to_scores.sum_to_size(part.shape)
            totals = [self.ring.pass_on(total, length_of(self.keys[owner - 1])) for total in totals]
        # Autograd casts each gradient to its operand's dtype.
        return to_query.mul_(self.scale).sum_to_size(query.shape), *totals, to_bias


def _future(queries: range, keys: range, like: Tensor) -> Tensor:
    """Minus infinity where the key comes after the query."""
    return like.new_full((len(queries), len(keys)), -math.inf).triu_(queries.start - keys.start + 1)


def _part(mask: Tensor, rows: slice, keys: range) -> Tensor:
    columns = slice(keys.start, keys.stop)
    return mask[..., rows if mask.shape[-2] > 1 else slice(None), columns if mask.shape[-1] > 1 else slice(None)]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, attention: RingAttention, seed: int
    ) -> Tensor:
        ctx.attention, ctx.seed = attention, seed
        with _torch.dispatch.outside_selective_checkpoint(), _torch.dispatch.no_autocast():
            result, peak, mass = attention.forward(query, key, value, mask, seed)
        ctx.save_for_backward(query, key, value, mask, result, peak, mass)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        with _torch.dispatch.no_autocast():
            if not torch.is_grad_enabled():
                return *ctx.attention.backward(grad, saved, ctx.seed, needed[3]), None, None
            # Views, since one tensor may be query, key and value, and each has its own gradient.
            operands = [t if t is None else t.view_as(t) for t in saved[:4]]
            inputs = [t for t, is_needed in zip(operands, needed, strict=False) if is_needed and t is not None]
            grads = iter(torch.autograd.grad(ctx.attention.spelled_out(*operands), inputs, grad, create_graph=True))
        return tuple(next(grads) if is_needed else None for is_needed in needed)


_differentiable = _torch.autograd.native_apply(_Attend)
