"""What runs on the shards, for the few rules under which the operation itself would not do.

Each builder is called once for a plan, and returns a function of the local operands, or None for the operation itself.
"""

import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oarlock import _torch, rules
from oarlock._torch.tree import map_tensors, replace_tensors, tensors_in
from oarlock.layout import REPLICATE, SUM, Layout, Placement, Shard
from oarlock.rules.losses import MEAN, NONE
from oarlock.tensor.generators import seeded_by_shard
from oarlock.tensor.resharding.resharder import Resharder, resharder

Kernel = Callable[..., Any]
_AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
SUIT_ANY_SIZE = ("contiguous", "cross_entropy", "embedding", "wide_terms")
"""The kernels that know no size but that of a vocabulary, and so serve all calls of one form: see `templates`."""


@dataclass
class Site:
    """A call with its layouts chosen, as one rank sees it."""

    func: Callable[..., Any]
    call: rules.Call
    result: Any
    kernel: str | Callable[["Site"], Kernel | None] | None
    choice: rules.Choice
    coordinate: Any
    _combiners: dict[tuple, Resharder] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.choice.outputs[0].local_shape(self.coordinate)

    @property
    def is_view(self) -> bool:
        return _torch.tensors.shares_storage(self.call.out, self.call.x)

    def layout(self, operand: Tensor) -> Layout:
        return self.choice.inputs[self.call.position(operand)]

    def axes(self, factors: Collection[Hashable]) -> list[int]:
        """The axes that really split one of these factors."""
        sizes = self.choice.inputs[0].mesh.shape
        return [axis for axis, factor in enumerate(self.choice.factors) if factor in factors and sizes[axis] > 1]

    def apply(self, *locals_: Tensor) -> Any:
        args, kwargs = replace_tensors((self.call.args, self.call.kwargs), locals_)
        return self.func(*args, **kwargs)

    def _combine(self, local: Tensor, shape: tuple[int, ...], placement: Placement, axes: list[int]) -> Tensor:
        # Only ranks along these axes exchange, and they agree on the local shape, so it can serve as the global one.
        if (how := self._combiners.get(key := (placement is SUM, len(shape), *axes))) is None:
            source = whole = Layout.replicated(self.choice.inputs[0].mesh, shape)
            for axis in axes:
                source = source.with_placement(axis, placement)
            how = self._combiners[key] = resharder(source, whole)
        return how.resized(shape)(local)

    def add_up(self, local: Tensor, axes: list[int]) -> Tensor:
        return self._combine(local, tuple(local.shape), SUM, axes)

    def stack(self, local: Tensor, axes: list[int]) -> Tensor:
        """The values of all ranks along these axes, in a new first dimension."""
        count = math.prod(self.choice.inputs[0].mesh.shape[axis] for axis in axes)
        return self._combine(local.unsqueeze(0), (count, *local.shape), Shard(0), axes)

    def positions(self, operand: Tensor, dim: int) -> Callable[[Tensor], Tensor]:
        """A function from global indices along `dim` to local ones, or -1. It raises for an index out of range."""
        with _torch.dispatch.unobserved(), torch.inference_mode(False):
            own = torch.from_numpy(self.layout(operand).indices(dim, self.coordinate))
            table = torch.full((operand.shape[dim],), -1, device="cpu").index_copy_(0, own, torch.arange(len(own)))
        tables = {table.device: table}

        def look_up(indices: Tensor) -> Tensor:
            if indices.device not in tables:
                tables[indices.device] = _torch.devices.upload(table, indices.device)
            return tables[indices.device].index_select(0, indices.reshape(-1)).view(indices.shape)

        return look_up


def build_kernel(site: Site) -> Kernel | None:
    """What to call in place of the operation, with the same arguments."""
    if site.kernel == "wide_terms":
        return _wide_terms(site)
    build = _BUILDERS[site.kernel] if isinstance(site.kernel, str) else site.kernel
    if build is None or (kernel := build(site)) is None:
        return None
    if len(site.call.operands) == 1 and site.call.args and site.call.args[0] is site.call.operands[0]:
        return lambda x, *_, **__: kernel(x)
    return lambda *args, **kwargs: kernel(*tensors_in((args, kwargs)))


def _unaliased(result: Tensor, x: Tensor) -> Tensor:
    """One process would have copied, though this shard's strides allow a view."""
    return result.clone() if _torch.tensors.shares_storage(result, x) else result


def _writable(result: Tensor) -> Tensor:
    """Selective checkpointing may have kept this result, for which it must stay as it is."""
    if not _torch.autograd.is_checkpointing() or not _torch.dispatch.is_traced():
        return result
    with _torch.dispatch.outside_selective_checkpoint():
        return result.clone()


def _reshape(site: Site) -> Kernel:
    shape = site.out_shape
    return (lambda x: x.reshape(shape)) if site.is_view else (lambda x: _unaliased(x.reshape(shape), x))


def _expand(site: Site) -> Kernel:
    shape = site.out_shape
    return (lambda x: x.expand(shape)) if site.is_view else (lambda x: x.expand(shape).clone())


def _contiguous(site: Site) -> Kernel:
    return lambda x: _unaliased(site.apply(x), x)


def _split(site: Site) -> Kernel | None:
    changed = [dim for dim, size in enumerate(site.call.x.shape) if size != site.call.out.shape[dim]]
    if not site.axes(range(site.call.x.ndim)):
        return None
    dim, container = (changed or [0])[0], type(site.result)
    sizes = [site.out_shape[dim]] * len(site.call.outputs)
    if site.is_view:
        return lambda x: container(x.split_with_sizes(sizes, dim))
    return lambda x: container(piece.clone() for piece in x.split_with_sizes(sizes, dim))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _mean(site: Site) -> Kernel | None:
    call = site.call
    dims, dtype = sorted(call.dims("dim")), call.out.dtype
    if not site.axes(dims):
        return None
    count, keepdim = math.prod(call.x.shape[dim] for dim in dims), call.get("keepdim", False)
    return lambda x: x.sum(dims, keepdim, dtype=dtype) / count


def _wide_total(site: Site) -> Kernel | None:
    call = site.call
    dims, dtype = sorted(call.dims("dim")), call.out.dtype
    if not (axes := site.axes(dims)):
        return None
    count = math.prod(call.x.shape[dim] for dim in dims) if call.name == "mean" else 1
    add, keepdim = torch.nansum if call.name == "nansum" else torch.sum, call.get("keepdim", False)
    return lambda x: (site.add_up(add(x.to(dtype), dims, keepdim, dtype=torch.float32), axes) / count).to(dtype)


def _wide_terms(site: Site) -> Kernel | None:
    """A product's terms can overflow float16 where their sum does not, so they are made and added in float32."""
    result = site.choice.outputs[0]
    axes = [axis for axis in site.axes(set(site.choice.factors) - {None}) if result.placements[axis] == SUM]
    if not axes or not isinstance(site.result, Tensor) or site.result.dtype not in _AUTOCAST_DTYPES:
        return None
    total = result
    for axis in axes:
        total = total.with_placement(axis, REPLICATE)
    as_term = resharder(total, result)

    func, is_half = site.func, site.result.dtype is torch.float16

    def call(*args: Any, **kwargs: Any) -> Tensor:
        if not is_half or _torch.dispatch.any_autocast():
            # Only autocast knows whether it lowers this operation.
            term = func(*args, **kwargs)
            if term.dtype is not torch.float16:
                return term
        args, kwargs = map_tensors(lambda t: t.half().float() if t.is_floating_point() else t, (args, kwargs))
        with _torch.dispatch.no_autocast():
            return as_term(site.add_up(func(*args, **kwargs), axes).half())

    return call


def _weigh_mean(site: Site) -> Kernel | None:
    """A shard's mean counts by its share of the batch."""
    share = 1.0
    for factor in {factor for factor in site.choice.factors if factor is not None}:
        axis = site.choice.factors.index(factor)
        layout, dim = next((at, p.dim) for at in site.choice.inputs if isinstance(p := at.placements[axis], Shard))
        share *= layout.local_shape(site.coordinate)[dim] / max(layout.shape[dim], 1)
    return lambda *locals_: site.apply(*locals_) * share


_SECOND_STAGE: dict[str, Any] = {"max": torch.amax, "min": torch.amin, "special_logsumexp": torch.logsumexp}


def _reduce_twice(site: Site) -> Kernel | None:
    call, source = site.call, site.choice.inputs[0]
    if not (axes := site.axes(call.dims("dim"))):
        return None
    whole = source
    for axis in site.axes(range(call.x.ndim)):
        whole = whole.with_placement(axis, REPLICATE) if axis in axes else whole
    gather = resharder(source, whole)

    def kernel(x: Tensor) -> Tensor:
        # In two stages, ties and zeros would share the gradient out differently.
        if (
            (x.requires_grad and torch.is_grad_enabled())
            or x.dtype != _wide(x.dtype)
            or _torch.autograd.tracks_tangents()
        ):
            return site.apply(gather(x))
        parts = site.stack(site.apply(x), axes)
        if call.name == "linalg_vector_norm":
            return torch.linalg.vector_norm(parts, call["ord"], dim=0)
        return (_SECOND_STAGE.get(call.name) or getattr(torch, call.name))(parts, 0).to(parts.dtype)

    return kernel


def _embedding(site: Site) -> Kernel | None:
    call = site.call
    if not site.axes(["vocabulary"]):
        return None
    first, second = (call.position(t) for t in call.tensors)
    positions = site.positions(call.x, 0)
    with _torch.dispatch.unobserved():
        padding = call["padding_idx"]
        padding = int(positions(torch.tensor([padding], device="cpu"))) if 0 <= padding < len(call.x) else -1

    def kernel(*locals_: Tensor) -> Tensor:
        rows = positions(locals_[second])
        found = _writable(torch.embedding(locals_[first], rows.clamp(min=0), padding))
        return found.masked_fill_(rows.unsqueeze(-1) < 0, 0)

    return kernel


def _draws(site: Site) -> Kernel | None:
    mesh = site.choice.outputs[0].mesh
    if len(getattr(mesh, "whole", mesh).ranks) == 1:
        return None

    def kernel(*locals_: Tensor) -> Any:
        if _torch.compiler.is_fake(locals_[0]):
            return site.apply(*locals_)
        with seeded_by_shard(site.choice.outputs[0], locals_[0].device):
            return site.apply(*locals_)

    return kernel


def _cross_entropy(site: Site) -> Kernel | None:
    call = site.call
    reduction, ignored = call["reduction"], call["ignore_index"]
    class_axes, batch_axes = site.axes(["classes"]), site.axes(range(call.x.ndim))
    if not class_axes and (reduction == NONE or not batch_axes):
        return None
    slots = [None if call[name] is None else call.position(call[name]) for name in ("self", "target", "weight")]
    smoothing = call.get("label_smoothing", 0.0)
    by_row = _over_split_classes(site, class_axes) if class_axes else None

    def kernel(*locals_: Tensor) -> Tensor:
        logits, target, weight = (None if slot is None else locals_[slot] for slot in slots)
        assert logits is not None and target is not None
        if by_row is None:
            losses = site.func(logits, target, weight, NONE, ignored, *([smoothing] if smoothing else []))
        else:
            losses = by_row(logits, target, weight)
        if reduction == NONE:
            return losses
        wide = _wide(losses.dtype)
        if target.is_floating_point():
            count = losses.new_full((), losses.numel(), dtype=wide)
        else:
            # Ranks hold different numbers of ignored labels, so the mean's divisor is a sum too.
            kept = target != ignored
            count = (kept if weight is None else weight[target.long() * kept] * kept).sum(dtype=wide)
        total, count = site.add_up(torch.stack([losses.sum(dtype=wide), count]), batch_axes)
        if reduction == MEAN:
            # With no label left the loss is NaN, and its gradient zero.
            total = total / count.detach().where(count != 0, 1) + (count.detach() * 0).where(count != 0, torch.nan)
        return total.to(losses.dtype, copy=True)

    return kernel


def _over_split_classes(site: Site, axes: list[int]) -> Kernel:
    """Each row's loss from a few numbers a rank, instead of from the gathered logits."""
    call = site.call
    dim, ignored, smoothing = min(1, call.x.ndim - 1), call["ignore_index"], call["label_smoothing"]
    classes, positions = call.x.shape[dim], site.positions(call.x, dim)
    own = site.layout(call.x).indices(dim, site.coordinate)

    def losses(logits: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
        dtype = _wide(logits.dtype) if torch.is_autocast_enabled(logits.device.type) else logits.dtype
        logits, kept = logits.to(_wide(dtype)), target != ignored
        target = target.long() * kept
        column = positions(target)
        # A shard that is all -inf must add nothing, not NaN.
        peak = logits.detach().amax(dim, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
        picked = logits.gather(dim, column.clamp(min=0).unsqueeze(dim)).squeeze(dim).where(column >= 0, 0)
        terms = [peak.squeeze(dim), _writable(logits - peak).exp_().sum(dim), picked]
        if smoothing:
            scale = 1 if weight is None else weight[own].view(-1, *[1] * (logits.ndim - dim - 1))
            terms.append((logits * scale).sum(dim))
        peaks, masses, picks, *sums = site.stack(torch.stack(terms), axes).unbind(1)
        top = peaks.detach().amax(0)
        log_mass = (masses * (peaks.detach() - top).exp()).sum(0).log()
        loss = ((top - picks.sum(0)) + log_mass) * (1 if weight is None else weight[target])
        if smoothing:
            spread = (top + log_mass) * (classes if weight is None else weight.sum()) - sums[0].sum(0)
            loss = (1 - smoothing) * loss + smoothing / classes * spread
        return loss.where(kept, 0).to(dtype)

    return losses


_BUILDERS: dict[str, Callable[[Site], Kernel | None]] = {
    "contiguous": _contiguous,
    "cross_entropy": _cross_entropy,
    "draws": _draws,
    "embedding": _embedding,
    "expand": _expand,
    "mean": _mean,
    "reduce_twice": _reduce_twice,
    "reshape": _reshape,
    "split": _split,
    "weigh_mean": _weigh_mean,
    "wide_total": _wide_total,
}
