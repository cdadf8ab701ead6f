"""Reading and writing by index. The dimensions that are indexed must be whole, and the others pass through."""

from collections.abc import Hashable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from oarlock.rules.call import Call
from oarlock.rules.factors import Factors, Labels, all_but, broadcast
from oarlock.rules.table import rule_for


def _subscript(x: Tensor, index: Any) -> tuple[Labels, Labels, dict[Tensor, Labels]] | None:
    """The labels of `x`, of `x[index]` and of the index tensors."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(map(_is_known, items)) or sum(item is ... for item in items) > 1:
        return None
    if not any(item is ... for item in items):
        items.append(...)
    rest = x.ndim - sum(item is not None and item is not ... for item in items)
    source: list[Hashable] = []
    result: list[Hashable] = []
    arrays: list[int] = []  # where each index array stands in the result
    for item in items:
        dim = len(source)
        if item is ...:
            source += range(dim, dim + rest)
            result += range(dim, dim + rest)
        elif item is None:
            result.append(None)
        elif isinstance(item, slice):
            start, stop, step = item.indices(x.shape[dim])
            source.append(dim if (start, stop, step) == (0, x.shape[dim], 1) else None)
            result.append(source[-1])
        else:
            source.append(None)
            arrays += [] if isinstance(item, Integral) else [len(result)]
    tensors = [item for item in items if isinstance(item, Tensor)]
    lists = [(len(item),) for item in items if isinstance(item, list)]
    shape = torch.broadcast_shapes(*(t.shape for t in tensors), *lists)
    picked: list[Hashable] = [("index", dim) for dim in range(len(shape))]
    if lists:
        picked[-1] = None  # a list cannot be split
    # Index arrays that stand side by side leave their dimensions there, and others put them first.
    at = arrays[0] if len(set(arrays)) == 1 else 0
    return source, result[:at] + picked + result[at:], {t: broadcast(t.shape, shape, picked) for t in tensors}


def _is_known(item: Any) -> bool:
    if isinstance(item, Tensor):
        # A mask's count is data, and a scalar tensor selects a view.
        return item.ndim > 0 and item.dtype in (torch.int64, torch.int32)
    if isinstance(item, list):
        return all(type(i) is int for i in item)
    return item is None or item is ... or (isinstance(item, slice | Integral) and not isinstance(item, bool))


def _index_of(call: Call) -> Any:
    if call.name.startswith("__"):
        return call.args[1]
    return tuple(slice(None) if item is None else item for item in call["indices"])


@rule_for("__getitem__ index")
def getitem(call: Call) -> Factors | None:
    if (found := _subscript(call.x, _index_of(call))) is None:
        return None
    source, result, indices = found
    return Factors({call.x: source, **indices}, [result], linear=[call.x], empty_ok=not indices)


@rule_for("__setitem__ index_put")
def setitem(call: Call) -> Factors | None:
    index = _index_of(call)
    if (found := _subscript(call.x, index)) is None:
        return None
    source, region, _ = found
    value = call.args[2] if call.name.startswith("__") else call["values"]
    if not isinstance(value, Tensor):
        return None if isinstance(value, list | tuple) else Factors({call.x: source}, [source])
    return Factors({call.x: source, value: broadcast(value.shape, call.x[index].shape, region)}, [source])


@rule_for("index_select")
def index_select(call: Call) -> Factors:
    labels = all_but(call.x.ndim, call.dims("dim"))
    result = ["index" if dim is None else dim for dim in labels]
    return Factors({call.x: labels, call["index"]: ["index"] * call["index"].ndim}, [result], linear=[call.x])


@rule_for("gather take_along_dim")
def gather(call: Call) -> Factors | None:
    x, index = call.tensors
    if call["dim"] is None or x.ndim != index.ndim:
        return None
    return Factors({x: all_but(x.ndim, call.dims("dim")), index: range(x.ndim)}, [range(x.ndim)])


@rule_for("scatter scatter_add scatter_reduce")
def scatter(call: Call) -> Factors | None:
    labels = all_but(call.x.ndim, call.dims("dim"))
    same_rank = all(t.ndim == call.x.ndim for t in call.operands)
    return Factors(dict.fromkeys(call.operands, labels), [labels]) if same_rank else None


@rule_for("index_add index_copy index_fill index_reduce slice_scatter select_scatter")
def write_along(call: Call) -> Factors:
    labels = all_but(call.x.ndim, call.dims("dim"))
    inputs: dict[Tensor, Labels] = {call.x: labels}
    if (source := call.get("source", call.get("src"))) is not None:
        written = [dim for dim in labels if dim is not None] if call.name == "select_scatter" else labels
        if source.ndim != len(written):
            return Factors({}, [[None] * call.x.ndim])
        inputs[source] = written
    return Factors(inputs, [labels])


@rule_for("bucketize take isin")
def look_up(call: Call) -> Factors:
    """Each element of one operand is looked up in the other."""
    keys = next(call[name] for name in ("index", "elements", "element", "self") if name in call.arguments)
    return Factors({keys: range(keys.ndim)} if isinstance(keys, Tensor) else {}, [range(call.out.ndim)])


@rule_for("searchsorted")
def searchsorted(call: Call) -> Factors:
    batch = all_but(call.x.ndim, [call.x.ndim - 1])
    inputs = {t: range(t.ndim) if t is call["self"] else batch for t in call.operands}
    return Factors(inputs, [range(call.out.ndim)])


@rule_for("one_hot")
def one_hot(call: Call) -> Factors | None:
    return Factors({call.x: range(call.x.ndim)}, [[*range(call.x.ndim), None]]) if call["num_classes"] > 0 else None
