"""Random numbers that do not depend on the layout.

An operation draws one seed from torch's generator, and each element is a hash (SplitMix64) of that seed and of its
position in the global tensor. So replicas agree, shards differ, and a rank computes its own elements only.

On a GPU that would cost dropout fifteen kernels, and attention its fused one. There, both run torch's own kernel with a
seed for each shard, so their masks do depend on the layout.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import _torch, comm
from oarlock._torch.tree import map_tensors, tensors_in
from oarlock.layout import REPLICATE, Layout, Shard
from oarlock.tensor.dispatch.dispatcher import dispatch, op_for
from oarlock.tensor.dispatch.fallback import fallback, run_whole
from oarlock.tensor.dispatch.op import Op, handles
from oarlock.tensor.dist_tensor import DistTensor, wrap
from oarlock.tensor.generators import draws_alike
from oarlock.tensor.ops.decompositions import bind
from oarlock.tensor.replica_check import checksum_of
from oarlock.tensor.spec import contiguous_strides, spec_for

_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_BLOCK = 1 << 18
"""Elements that an initialiser draws at a time. Their 64-bit scratch would otherwise outweigh the whole weight."""


class _Mode:
    exact = False


_exact_draws: dict[str, None] = {}
"""The generator's state before each of the latest exact draws."""
_REMEMBERED_DRAWS = 4096


@contextlib.contextmanager
def exact_rng() -> Iterator[None]:
    """Make random operations on DistTensors draw the very numbers that one plain process draws.

    Every rank enters the block, and draws each whole tensor, so it costs more than the default.

    >>> x = ol.shard_tensor(torch.zeros(4), ol.init_mesh(dp=2), [ol.Shard(0)])
    >>> _ = torch.manual_seed(0)
    >>> with ol.exact_rng():
    ...     drawn = torch.rand_like(x).full_tensor()
    >>> torch.equal(drawn, torch.rand(4, generator=torch.manual_seed(0)))
    True
    """
    before, _Mode.exact = _Mode.exact, True
    try:
        yield
    finally:
        _Mode.exact = before


def _is_exact(device: torch.device) -> bool:
    if not _Mode.exact and not _exact_draws:
        return False
    # Checkpointing repeats a draw during backward, which may run after the `with` block has ended.
    with _torch.dispatch.unobserved():
        state = checksum_of(_torch.devices.default_generator(device).get_state())
    if _torch.autograd.backward_id() >= 0:
        return state in _exact_draws or _Mode.exact
    _exact_draws.pop(state, None)
    if _Mode.exact:
        _exact_draws[state] = None
        if len(_exact_draws) > _REMEMBERED_DRAWS:
            del _exact_draws[next(iter(_exact_draws))]
    return _Mode.exact


@functools.lru_cache(maxsize=256)
def _counters(layout: Layout, coordinate: tuple[int, ...]) -> list[np.ndarray]:
    """For each dimension, what each local position adds to the generator's state."""
    steps = [np.uint64(stride * _GAMMA % 2**64) for stride in contiguous_strides(layout.shape)]
    return [(layout.indices(d, coordinate).astype(np.uint64) * step).view(np.int64) for d, step in enumerate(steps)]


def _local_draw(
    layout: Layout, device: torch.device, generator: Any, transform: Callable[[Tensor], Tensor], in_blocks: bool
) -> Tensor:
    """`transform` of uniform int64s, for this rank's part of the layout."""
    source = generator.device if generator else "cpu" if device.type == "meta" else device
    state = torch.randint(-(2**63), 2**63 - 1, (), generator=generator, device=source)
    mesh = layout.mesh
    if (coordinate := mesh.coordinate(comm.rank())) is None:
        # One real element tells the dtype sooner than meta kernels do.
        return torch.empty(layout.shape, dtype=transform(state.new_zeros(1)).dtype, device="meta")
    if any(parts > 1 and p == REPLICATE for parts, p in zip(mesh.shape, layout.placements, strict=True)):
        with comm.unrecorded():  # copies must agree even if their ranks were seeded differently
            comm.group_of(mesh.ranks).broadcast_(state, 0)
    state, counters = state.to(device), _counters(layout, coordinate)
    shape = [len(counter) for counter in counters]
    if not in_blocks or math.prod(shape) <= _BLOCK:
        return transform(_bits(state, counters))
    dim = shape.index(max(shape))
    length = max(_BLOCK * shape[dim] // math.prod(shape), 1)
    for start in range(0, shape[dim], length):
        block = transform(_bits(state, [*counters[:dim], counters[dim][start : start + length], *counters[dim + 1 :]]))
        if start == 0:
            local = block.new_empty(shape)
        local.narrow(dim, start, block.shape[dim]).copy_(block)
    return local


def _bits(state: Tensor, counters: list[np.ndarray]) -> Tensor:
    for counter in counters:
        state = state.unsqueeze(-1) + _torch.devices.upload(counter, state.device)
    for shift, multiplier in _ROUNDS:
        state.bitwise_xor_((state >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(multiplier)
    return state


def _draw(
    like: DistTensor,
    generator: Any,
    transform: Callable[[Tensor], Tensor],
    layout: Layout | None = None,
    in_blocks: bool = False,
) -> Any:
    layout = layout or like._spec.layout.reduced()
    if _torch.compiler.is_fake(like._local):
        local = transform(like._local.new_empty(layout.local_shape(like._spec.coordinate or ()), dtype=torch.int64))
    else:
        local = _local_draw(layout, like.device, generator, transform, in_blocks)
    return wrap(local, spec_for(layout, local.dtype, like.device))


def _open_unit(bits: Tensor) -> Tensor:
    """Uniform float64s strictly between 0 and 1."""
    return (bits >> 12).double().add_(2**51 + 0.5).mul_(2.0**-52)


def _uniform(bits: Tensor, dtype: torch.dtype, low: float, high: float) -> Tensor:
    # No more bits than the dtype has, or rounding would reach the upper end.
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    unit = (
        (bits >> 64 - digits).add_(2 ** (digits - 1)).to(torch.promote_types(dtype, torch.float32)).mul_(2.0**-digits)
    )
    values = unit.mul_(high - low).add_(low).to(dtype)
    return values.masked_fill_(values >= high, low)


def _normal(bits: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return torch.special.ndtri(_open_unit(bits)).mul_(std).add_(mean)


# From uniform bits, the result's dtype and the call's arguments, to samples.
_DISTRIBUTIONS: dict[str, Callable[[Tensor, torch.dtype, dict[str, Any]], Tensor]] = {
    "uniform": lambda bits, dtype, a: _uniform(bits, dtype, a["from"], a["to"]),
    "rand_like": lambda bits, dtype, a: _uniform(bits, dtype, 0.0, 1.0),
    "normal": lambda bits, dtype, a: _normal(bits, a["mean"], a["std"]),
    "randn_like": lambda bits, dtype, a: _normal(bits),
    "log_normal": lambda bits, dtype, a: _normal(bits, a["mean"], a["std"]).exp_(),
    "exponential": lambda bits, dtype, a: _open_unit(bits).log_().div_(-a["lambd"]),
    "cauchy": lambda bits, dtype, a: _open_unit(bits).sub_(0.5).mul_(math.pi).tan_().mul_(a["sigma"]).add_(a["median"]),
    "geometric": lambda bits, dtype, a: _open_unit(bits).log_().div_(math.log1p(-a["p"])).ceil_(),
    "bernoulli": lambda bits, dtype, a: _open_unit(bits) < a["p"],
    "randint_like": lambda bits, dtype, a: (bits >> 1).remainder_(a["high"] - a.get("low", 0)).add_(a.get("low", 0)),
}
NAMES = frozenset({*_DISTRIBUTIONS, "dropout", "feature_dropout"})


@handles(*_DISTRIBUTIONS)
def _sample(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    if _is_exact(tensors_in((args, kwargs))[0].device):
        return run_whole(op, args, kwargs)
    bound = bind(op, args, kwargs) or {}
    tensors = [value for value in bound.values() if isinstance(value, Tensor)]
    if not tensors or any(t.is_complex() for t in tensors) or (bound.get("dtype") or torch.int8).is_complex:
        return fallback(op, args, kwargs)
    like, generator = tensors[0], bound.get("generator")
    if op.name == "bernoulli" and isinstance(p := bound.get("p", like), Tensor):
        return _bernoulli(op, like, p, generator) if isinstance(like, DistTensor) else run_whole(op, args, kwargs)
    if op.name == "normal" and not op.inplace:
        return _normal_of_tensors(bound["mean"], bound["std"], generator)
    if len(tensors) > 1:
        return fallback(op, args, kwargs)
    # Torch itself judges the arguments, on one element, and says what the result is like.
    with torch.random.fork_rng(devices=[]), _torch.dispatch.unobserved():
        small_args, small_kwargs = map_tensors(lambda t: torch.zeros(1, dtype=t.dtype), (args, kwargs))
        dropped = ("generator", "device", "memory_format")
        probe = op.func(*small_args, **{k: v for k, v in small_kwargs.items() if k not in dropped})
    sample = _DISTRIBUTIONS[op.name]
    values = _draw(like, generator, lambda bits: sample(bits, probe.dtype, bound).to(probe.dtype), None, op.inplace)  # type: ignore[arg-type]
    if op.inplace:
        return like.copy_(values)
    options = {name: bound[name] for name in ("device", "memory_format") if bound.get(name) is not None}
    result = torch.zeros_like(like, dtype=probe.dtype, **options).copy_(values)
    return result.requires_grad_(probe.requires_grad)


def _bernoulli(op: Op, like: DistTensor, p: Tensor, generator: Any) -> Tensor:
    if not ((p >= 0) & (p <= 1)).all():
        raise RuntimeError("bernoulli: every probability must be between 0 and 1")
    values = _draw(like, generator, _open_unit) < p
    return like.copy_(values) if op.inplace else values.to(like.dtype)


def _normal_of_tensors(mean: Any, std: Any, generator: Any) -> Tensor:
    if not (std >= 0).all() if isinstance(std, Tensor) else not std >= 0:
        raise RuntimeError("normal: every standard deviation must be 0 or more")
    # The product has the result's shape and layout, and the zero gradient that torch gives.
    like = (mean + std) * 0
    noise = _draw(like, generator, lambda bits: _normal(bits).to(like.dtype))
    mean, std = (value.detach() if isinstance(value, Tensor) else value for value in (mean, std))
    return noise * std + mean + like.nan_to_num()


def _is_fused(x: Tensor) -> bool:
    """A static program cannot hold a seed that is computed on the host."""
    if not (isinstance(x, DistTensor) and x._spec.is_on_gpu):
        return False
    mesh = x.process_mesh
    if len(mesh.ranks) == 1:
        return True
    return not _torch.dispatch.is_recorded() and draws_alike(getattr(mesh, "whole", mesh), x.device)


@handles("native_dropout")
def _native_dropout(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    x = tensors_in((args, kwargs))[0]
    return (dispatch if _is_fused(x) and not _is_exact(x.device) else fallback)(op, args, kwargs)


@handles("dropout feature_dropout")
def _dropout(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    bound = bind(op, args, kwargs)
    if bound is None or not 0 <= bound["p"] <= 1:
        return fallback(op, args, kwargs)
    x, p = next(iter(bound.values())), bound["p"]
    if p == 0 or not bound["train"] or x.shape.numel() == 0:
        return x
    if _is_exact(x.device) or not x.dtype.is_floating_point or (op.name == "feature_dropout" and x.ndim < 2):
        return run_whole(op, args, kwargs)
    if op.name == "dropout" and p < 1 and _is_fused(x):
        dropped = dispatch(op_for(torch.native_dropout), (torch.ones_like(x) if op.inplace else x, p, True), {})[0]
        return x.mul_(dropped) if op.inplace else dropped
    noise: Any = 0.0
    if p < 1:
        layout, threshold = x._spec.layout.reduced(), min(round(p * 2**64), 2**64 - 1) - 2**63
        if op.name == "feature_dropout":
            kept = layout.map(lambda at: at if isinstance(at, Shard) and at.dim < 2 else REPLICATE)
            layout = Layout(kept.mesh, (*x.shape[:2], *[1] * (x.ndim - 2)), kept.placements, kept.order)
        noise = _draw(x, None, lambda bits: (bits >= threshold).to(x.dtype).div_(1 - p), layout)
    return x.mul_(noise) if op.inplace else x * noise


@handles("alpha_dropout feature_alpha_dropout")
def _alpha_dropout(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    bound = bind(op, args, kwargs)
    if bound is not None and 0 <= bound["p"] <= 1 and not (bound["p"] and bound["train"]):
        return next(iter(bound.values()))
    return fallback(op, args, kwargs)


@handles("scaled_dot_product_attention")
def _attention(op: Op, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """With dropout and no fused kernel, the steps are spelled out, or every shard would draw the same mask."""
    if not (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
        return dispatch(op, args, kwargs)
    bound = bind(op, args, kwargs)
    if bound is None or _is_exact(bound["query"].device) or (bound["is_causal"] and bound["attn_mask"] is not None):
        return run_whole(op, args, kwargs)
    if _is_fused(next(t for t in tensors_in((args, kwargs)) if isinstance(t, DistTensor))):
        return dispatch(op, args, kwargs)
    query, key, value, mask = (bound[name] for name in ("query", "key", "value", "attn_mask"))
    if bound["enable_gqa"]:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], dim=-3) for t in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if bound["scale"] is None else bound["scale"])) @ key.mT
    if bound["is_causal"]:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = _torch.dispatch.safe_softmax(scores, -1)
    return torch.dropout(weights, bound["dropout_p"], True).to(value.dtype) @ value
