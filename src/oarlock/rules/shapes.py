"""Operations that rearrange elements without computing anything: views, repeats, joins and splits."""

import math
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor

from oarlock.layout import Shard
from oarlock.rules.call import Call
from oarlock.rules.factors import Factors, Labels, Option, Within, all_but, broadcast
from oarlock.rules.table import rule, rule_for


def rearranged(call: Call, source: Labels, result: Labels, kernel: str | None = None) -> Factors:
    return Factors({call.x: source}, [result], linear=[call.x], kernel=kernel, empty_ok=True)


def carried_splits(old: Sequence[int], new: Sequence[int], shard: Shard, parts: int) -> Iterator[tuple[Shard, Shard]]:
    """Splits like `shard` that a reshape leaves in place, each with what it becomes."""
    shard = shard.canonical(old[shard.dim], parts)
    repeats = math.prod(old[: shard.dim]) * shard.groups
    period, stride = math.prod(old) // repeats, math.prod(old[shard.dim + 1 :])
    indivisible = period == shard.unit * stride
    for dim, size in enumerate(new):
        groups, misaligned = divmod(repeats, math.prod(new[:dim]))
        if misaligned or size % groups:
            continue
        new_stride = math.prod(new[dim + 1 :])
        unit = math.lcm(shard.unit * stride, new_stride)
        if unit < period or indivisible:
            before, after = Shard(shard.dim, shard.groups, unit // stride), Shard(dim, groups, unit // new_stride)
            yield before.canonical(old[shard.dim], parts), after.canonical(size, parts)


class Reshape(Factors):
    """Dimensions merge and divide, so a split is carried by where it cuts the flat sequence of elements."""

    def options(self, call: Call, operand: Tensor, shard: Shard, parts: int) -> Iterator[Option]:
        if operand.numel() > 0:
            for before, after in carried_splits(operand.shape, call.out.shape, shard, parts):
                yield Option((before,), (after,))

    def options_giving(self, call: Call, result: int, shard: Shard, parts: int) -> Iterator[Option]:
        back = Call(call.name, (), (), {}, [call.out], [call.x])
        return (Option(option.outputs, option.inputs) for option in self.options(back, call.out, shard, parts))


@rule_for(
    """view reshape _unsafe_view flatten unflatten ravel squeeze unsqueeze atleast_1d atleast_2d atleast_3d
    view_copy squeeze_copy unsqueeze_copy"""
)
def reshape(call: Call) -> Factors | None:
    if len(call.operands) > 1 or not isinstance(call.args[0] if call.args else call.x, Tensor):
        return None
    if call.out.dtype != call.x.dtype:
        labels = all_but(call.x.ndim, [] if call.out.shape == call.x.shape else [call.x.ndim - 1])
        return Factors({call.x: labels}, [labels])
    return Reshape({}, [], linear=[call.x], kernel="reshape", empty_ok=True)


@rule_for("contiguous")
def contiguous(call: Call) -> Factors:
    return rearranged(call, range(call.x.ndim), range(call.x.ndim), kernel="contiguous")


@rule_for("permute permute_copy transpose transpose_copy swapaxes swapdims t t_copy T H mT mH adjoint movedim moveaxis")
def permute(call: Call) -> Factors:
    order = list(range(call.x.ndim))
    if len(order) < 2:
        pass
    elif call.name in ("T", "H", "t", "t_copy"):
        order.reverse()
    elif call.name.startswith("permute"):
        order = [dim % len(order) for dim in call["dims"]]
    elif call.name.startswith("move"):
        sources, destinations = ([d % len(order) for d in _listed(call[key])] for key in ("source", "destination"))
        order = [dim for dim in order if dim not in sources]
        for destination, source in sorted(zip(destinations, sources, strict=True)):
            order.insert(destination, source)
    else:
        a, b = (-1, -2) if call.name in ("mT", "mH", "adjoint") else list(call.arguments.values())[1:3]
        order[a], order[b] = order[b], order[a]
    return rearranged(call, range(call.x.ndim), order)


def _listed(value: int | list[int]) -> list[int]:
    return list(value) if isinstance(value, list | tuple) else [value]


@rule_for("expand expand_copy broadcast_to")
def expand(call: Call) -> Factors:
    return rearranged(call, broadcast(call.x.shape, call.out.shape), range(call.out.ndim), kernel="expand")


@rule_for("repeat tile")
def repeat(call: Call) -> Factors | None:
    if call.out.numel() == 0:
        return None
    new = call.out.ndim - call.x.ndim
    copies = [Within(dim, outer=call.out.shape[new + dim] // size) for dim, size in enumerate(call.x.shape)]
    return rearranged(call, range(call.x.ndim), [*[None] * new, *copies])


@rule_for("repeat_interleave")
def repeat_interleave(call: Call) -> Factors | None:
    if len(call.operands) > 1 or (call.get("dim") is None and call.x.ndim != 1) or not call["repeats"]:
        return None
    if call["output_size"] is not None:  # which is that of the whole dimension
        return rearranged(call, range(call.x.ndim), all_but(call.x.ndim, call.dims("dim")))
    labels = [Within(d, inner=call["repeats"]) if d in call.dims("dim") else d for d in range(call.x.ndim)]
    return rearranged(call, range(call.x.ndim), labels)


_AXES = {
    "hsplit": 1,
    "vsplit": 0,
    "dsplit": 2,
    "hstack": 1,
    "vstack": 0,
    "row_stack": 0,
    "dstack": 2,
    "column_stack": 1,
}


def _cut_dim(call: Call, ndim: int) -> int:
    return min(_AXES[call.name], ndim - 1) if call.name in _AXES else call["dim"] % max(ndim, 1)


@rule_for(
    """split split_copy unsafe_split split_with_sizes split_with_sizes_copy unsafe_split_with_sizes chunk unsafe_chunk
    tensor_split hsplit vsplit dsplit"""
)
def split(call: Call) -> Factors:
    dim, labels = _cut_dim(call, call.x.ndim), list(range(call.x.ndim))
    source: list[Hashable] = list(labels)
    size = call.out.shape[dim]
    # Equal pieces are the groups of a fused weight's output, such as query, key and value.
    equal = all(t.shape[dim] == size for t in call.outputs) and 0 < size * len(call.outputs) == call.x.shape[dim]
    source[dim] = Within(dim, outer=len(call.outputs)) if equal else None
    return rearranged(call, source, labels, kernel="split" if equal else None)


@rule_for("cat concat concatenate hstack vstack row_stack dstack column_stack")
def cat(call: Call) -> Factors:
    ndim = call.out.ndim
    dim = _cut_dim(call, ndim)
    # cat skips an operand of shape [0], and the stacks add dimensions to one that has too few.
    skipped = [t for t in call.operands if t.ndim != ndim]
    if call.name in _AXES and skipped:
        return Factors({}, [[None] * ndim])
    joined = [t for t in call.operands if t.ndim == ndim]
    result: list[Hashable] = list(range(ndim))
    result[dim] = Within(dim, outer=len(joined))  # it is whole unless the operands are equally long
    return Factors(dict.fromkeys(joined, range(ndim)), [result], linear=call.operands, empty_ok=ndim > 1)


@rule_for("stack")
def stack(call: Call) -> Factors:
    result: list[Hashable] = list(range(call.x.ndim))
    result.insert(call["dim"] % call.out.ndim, None)
    return Factors(dict.fromkeys(call.operands, range(call.x.ndim)), [result], linear=call.operands, empty_ok=True)


@rule_for("narrow narrow_copy slice slice_copy select select_copy unbind unbind_copy")
def cut(call: Call) -> Factors:
    labels = all_but(call.x.ndim, call.dims("dim"))
    return rearranged(call, labels, labels if call.out.ndim == len(labels) else [d for d in labels if d is not None])


@rule_for("unfold unfold_copy")
def unfold(call: Call) -> Factors:
    labels = all_but(call.x.ndim, call.dims("dimension"))
    return rearranged(call, labels, [*labels, None])


@rule_for("diagonal diagonal_copy linalg_diagonal")
def diagonal(call: Call) -> Factors:
    labels = all_but(call.x.ndim, call.dims("dim1", "dim2"))
    return rearranged(call, labels, [*(dim for dim in labels if dim is not None), None])


@rule_for("diag_embed")
def diag_embed(call: Call) -> Factors:
    new = {call[name] % call.out.ndim for name in ("dim1", "dim2")}
    batch = iter(range(call.x.ndim))
    result = [None if dim in new else next(batch) for dim in range(call.out.ndim)]
    return rearranged(call, all_but(call.x.ndim, [call.x.ndim - 1]), result)


@rule_for("pad constant_pad_nd")
def pad(call: Call) -> Factors:
    ndim, amounts = call.x.ndim, call["pad"]
    constant = call.get("mode", "constant") == "constant"
    padded = [ndim - 1 - i // 2 for i, amount in enumerate(amounts) if amount or not constant]
    return Factors({call.x: all_but(ndim, padded)}, [all_but(ndim, padded)])


rule("view_as_real", "... -> ... _")
rule("view_as_complex", "... _ -> ...")
rule("tril triu", "... _ _ -> ... _ _")
rule("pixel_shuffle pixel_unshuffle", "... _ _ _ -> ... *")
rule("channel_shuffle native_channel_shuffle", "n * -> n *")
